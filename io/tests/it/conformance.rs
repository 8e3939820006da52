//! Everything here passes the suites that users run on their own implementations.

use std::collections::BTreeMap;

use entente_core::NodeId;
use entente_io::{FileStorage, LocalNetwork, MemoryStorage, SimulatedDisk, SystemClock, Tcp};
use entente_sim::conformance::{
    check_clock, check_storage, check_storage_with_power_cuts, check_transport_with_clients,
};

use crate::authority::Authority;
use crate::sockets::port;

#[test]
fn system_clock() {
    check_clock(SystemClock).unwrap();
}

#[test]
fn memory_storage() {
    let storage = MemoryStorage::new();
    let same = storage.clone();
    check_storage_with_power_cuts(move || Ok(storage.clone()), move || same.power_cut()).unwrap();
}

#[test]
fn file_storage() {
    let directory = tempfile::tempdir().unwrap();
    check_storage(move || FileStorage::open(&directory)).unwrap();
}

#[test]
fn file_storage_on_a_simulated_disk() {
    let disk = SimulatedDisk::new(0).segment_size(20_000);
    let same = disk.clone();
    check_storage_with_power_cuts(move || disk.mount(), move || same.power_cut()).unwrap();
}

#[test]
fn local_network() {
    let network = LocalNetwork::new([1, 2, 3]);
    check_transport_with_clients(move |id| id.map_or_else(|| network.client(), |id| network.transport(id)))
        .unwrap();
}

/// The test holds on to the ports, so that no other can take one during a restart.
fn check_tcp(finish: impl Fn(Option<NodeId>, Tcp) -> Tcp + Send + 'static) {
    let ports = BTreeMap::from([1, 2, 3].map(|id| (NodeId(id), port())));
    let make = move |id| {
        let Some(id) = id else {
            return finish(None, Tcp::connect(ports.values().map(|(_, address)| address)));
        };
        let tcp = Tcp::from_listener(ports[&id].0.try_clone().unwrap());
        let others = ports.iter().filter(|&(&other, _)| other != id);
        finish(Some(id), others.fold(tcp, |tcp, (&other, (_, address))| tcp.peer(other, address)))
    };
    check_transport_with_clients(make).unwrap();
}

#[test]
fn tcp() {
    check_tcp(|_, tcp| tcp);
}

#[test]
fn tcp_with_tls() {
    let authority = Authority::new("ours");
    check_tcp(move |id, tcp| tcp.tls(id.map_or_else(|| authority.client_tls(), |id| authority.tls(id.0))));
}
