//! Nodes whose wall clocks differ or jump. Each has a clock of its own, which stands still until it is set.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use entente_core::{Inbox, NodeId, Receiver, Transport};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;

use super::Tls;
use crate::Tcp;

/// The time at which each test begins, in seconds since 1970.
const START: u64 = 1_900_000_000;
const YEAR: u64 = 365 * 86_400;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority() -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A node's wall clock, and what its transport has told it.
#[derive(Debug, Default)]
struct Host {
    seconds: AtomicU64,
    readings: AtomicU64,
    /// Makes the next reading on the connector thread panic.
    panics: AtomicBool,
    last_packet: Mutex<Vec<u8>>,
    refusals: Mutex<String>,
}

impl TimeProvider for Host {
    fn current_time(&self) -> Option<UnixTime> {
        if thread::current().name() == Some("entente-connect") && self.panics.swap(false, SeqCst) {
            panic!("the wall clock is broken");
        }
        let seconds = self.seconds.load(SeqCst);
        self.readings.fetch_add(1, SeqCst);
        Some(UnixTime::since_unix_epoch(Duration::from_secs(seconds)))
    }
}

impl Receiver for Host {
    fn receive(&self, _: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        *self.last_packet.lock() = packets.last().unwrap_or_default().to_vec();
    }

    fn refused(&self, _: NodeId, reason: &str) {
        self.refusals.lock().push_str(reason);
    }
}

struct Node {
    id: NodeId,
    host: Arc<Host>,
    tls: Tls,
    tcp: Tcp,
}

/// Loads a certificate that is valid from one second to another.
fn load(authority: &Authority, id: NodeId, host: &Arc<Host>, [from, to]: [u64; 2]) -> Tls {
    let mut params = CertificateParams::new([format!("node-{id}.entente")]).unwrap();
    params.not_before = (UNIX_EPOCH + Duration::from_secs(from)).into();
    params.not_after = (UNIX_EPOCH + Duration::from_secs(to)).into();
    let key = KeyPair::generate().unwrap();
    let pem = [authority.pem(), params.signed_by(&key, authority).unwrap().pem(), key.serialize_pem()];
    Tls::load(pem[0].as_bytes(), pem[1].as_bytes(), pem[2].as_bytes(), host.clone()).unwrap()
}

/// Two connected nodes, whose certificates expire at `end`. Only the second has the other's address.
fn pair(authority: &Authority, end: u64) -> [Node; 2] {
    let nodes = [NodeId(1), NodeId(2)].map(|id| {
        let host = Arc::new(Host { seconds: START.into(), ..Host::default() });
        let tls = load(authority, id, &host, [START - 60, end]);
        let tcp = Tcp::listen("127.0.0.1:0").timeout(Duration::from_secs(1)).tls(tls.clone());
        tcp.start(Inbox::new(id, "test", host.clone())).unwrap();
        Node { id, host, tls, tcp }
    });
    let [one, two] = &nodes;
    two.tcp.set_address(one.id, Some(&one.tcp.local_addr().unwrap().to_string()));
    exchange(&nodes, "at first");
    nodes
}

#[track_caller]
fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let happened = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        done()
    });
    assert!(happened, "never happened: {what}");
}

#[track_caller]
fn exchange([one, two]: &[Node; 2], when: &str) {
    for (from, to) in [(two, one), (one, two)] {
        eventually(&format!("a packet arrives {when}"), || {
            from.tcp.send(to.id, when.as_bytes());
            *to.host.last_packet.lock() == when.as_bytes()
        });
    }
}

/// Waits until a node has checked a certificate twice, so that it has acted on the first check.
fn await_checks(node: &Node) {
    let before = node.host.readings.load(SeqCst);
    eventually("certificates are checked", || node.host.readings.load(SeqCst) >= before + 2);
}

#[test]
fn a_connection_outlasts_a_new_certificate_that_is_ahead_of_the_peers_clock() {
    let authority = authority();
    for renewed in [0, 1] {
        let nodes = pair(&authority, START + YEAR);
        let (node, peer) = (&nodes[renewed], &nodes[1 - renewed]);
        node.host.seconds.store(START + 5, SeqCst);
        node.tls.replace(&load(&authority, node.id, &node.host, [START + 5, START + YEAR])).unwrap();
        await_checks(node);
        exchange(&nodes, "while the peer's clock is behind");

        // A node can offer its new certificate only to a peer whose address it has.
        node.tcp.set_address(peer.id, Some(&peer.tcp.local_addr().unwrap().to_string()));
        eventually("it is refused", || !node.host.refusals.lock().is_empty());
        exchange(&nodes, "after the refusal");

        peer.host.seconds.store(START + 5, SeqCst);
        let shared = &node.tcp.running.get().unwrap().shared;
        eventually("the new certificate is in use", || !shared.peers.needs_connection(peer.id));
        exchange(&nodes, "on the new connection");
    }
}

#[test]
fn a_connection_outlasts_a_jump_of_the_wall_clock_either_way() {
    let nodes = pair(&authority(), START + YEAR);
    nodes[0].host.seconds.store(START - YEAR, SeqCst);
    nodes[1].host.seconds.store(START + 2 * YEAR, SeqCst);
    nodes.iter().for_each(await_checks);
    exchange(&nodes, "after the jumps");
    assert!(nodes.iter().all(|node| node.host.refusals.lock().is_empty()));
}

#[test]
fn a_new_authority_shuts_out_a_connected_peer_whatever_the_wall_clock_did() {
    let [one, two] = pair(&authority(), START + YEAR);
    one.host.seconds.store(START + 2 * YEAR, SeqCst);
    one.tls.replace(&load(&authority(), one.id, &one.host, [START, START + 3 * YEAR])).unwrap();
    let shared = &one.tcp.running.get().unwrap().shared;
    eventually("it is disconnected", || shared.peers.outbox(two.id).is_none());
    // Its own side is closed with a reason, whether or not the peer closes too.
    eventually("it is refused", || {
        one.host.refusals.lock().contains("the certificate shown for node 2 is refused")
    });
}

#[test]
fn a_certificate_still_expires_on_a_connection_whose_wall_clock_has_jumped_back() {
    let [one, _two] = pair(&authority(), START + 2);
    one.host.seconds.store(START - YEAR, SeqCst);
    eventually("it expires", || one.host.refusals.lock().contains("certificate expired"));
}

#[test]
fn a_panic_during_a_dial_does_not_end_the_thread_that_makes_connections() {
    let authority = authority();
    let [one, two] = pair(&authority, START + YEAR);
    two.host.panics.store(true, SeqCst);
    // A new certificate makes the node dial again.
    two.tls.replace(&load(&authority, two.id, &two.host, [START, START + YEAR])).unwrap();
    let shared = &two.tcp.running.get().unwrap().shared;
    eventually("a later dial succeeds", || !shared.peers.needs_connection(one.id));
    assert!(!two.host.panics.load(SeqCst), "nothing panicked");
}
