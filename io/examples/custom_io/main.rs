//! A transport, a clock and storage of your own: each is checked, and then three nodes run on them.
//!
//!     cargo run -p entente-io --example custom_io

mod clock;
mod storage;
mod transport;

use std::collections::BTreeMap;
use std::error::Error;
use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Duration;

use entente::{Node, NodeId};
use entente_sim::conformance::{check_clock, check_storage, check_transport};

use self::clock::SkippingClock;
use self::storage::Redb;
use self::transport::Udp;

const IDS: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let free = IDS.map(|id| (id, UdpSocket::bind("127.0.0.1:0").expect("a free port")));
    let addresses = BTreeMap::from(free.map(|(id, socket)| (id, socket.local_addr().expect("it is bound"))));
    let udp = move |id| Udp::new(id, addresses.clone()).expect("a free port");

    let scratch = directory.path().join("scratch.redb");
    check_storage(move || Redb::open(&scratch))?;
    check_transport(udp.clone())?;
    check_clock(SkippingClock::default())?;
    println!("The storage on redb, the UDP transport and the clock keep every rule.");

    // An `Arc` of a clock is a clock, so each node gets one handle and we keep another.
    let clock = Arc::new(SkippingClock::default());
    let start = |id| {
        let storage = Redb::open(&directory.path().join(format!("{id}.redb")))?;
        Node::builder(id).transport(udp(id)).storage(storage).clock(clock.clone()).start()
    };
    let nodes = IDS.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
    let first = nodes[0].lock_timeout("ledger", PATIENCE)?;
    println!("Node 1 holds the lock, with token {}.", first.token());

    clock.skip(Duration::from_secs(5));
    assert!(!first.is_valid());
    let second = nodes[1].lock_timeout("ledger", PATIENCE)?;
    assert!(second.token() > first.token());
    println!("The clock skips past its lease, and node 2 gets the lock, with token {}.", second.token());

    // With empty storage, two nodes of three could not start the cluster again.
    while nodes.iter().any(|node| node.status().view.is_none()) {
        std::thread::sleep(Duration::from_millis(10));
    }
    nodes.iter().for_each(Node::shutdown);
    let nodes = [start(IDS[1])?, start(IDS[2])?];
    let third = nodes[1].lock_timeout("ledger", PATIENCE)?;
    assert!(third.token() > second.token());
    println!("All stop, two start again from redb, and node 3 gets token {}.", third.token());
    Ok(())
}
