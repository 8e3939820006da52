//! Three nodes on a transport, a clock and storage of your own.
//!
//!     cargo run --example custom_io_cluster
//!
//! The three are those that the example `custom_io` of `entente-io` checks.

#[path = "../io/examples/custom_io/clock.rs"]
mod clock;
#[path = "../io/examples/custom_io/storage.rs"]
mod storage;
#[path = "../io/examples/custom_io/transport.rs"]
mod transport;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use entente::{Node, NodeId};

use self::clock::SkippingClock;
use self::storage::Redb;
use self::transport::Udp;

const IDS: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let udp = Udp::on_loopback(IDS);

    // An `Arc` of a clock is a clock, so each node gets one handle and we keep another.
    let clock = Arc::new(SkippingClock::default());
    let start = |id| {
        let storage = Redb::open(&directory.path().join(format!("{id}.redb")))?;
        Node::builder(id).transport(udp(Some(id))).storage(storage).clock(clock.clone()).start()
    };
    let nodes = IDS.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
    let first = nodes[0].lock_timeout("ledger", TIMEOUT)?;
    println!("Node 1 holds the lock, with token {}.", first.token());

    clock.skip(Duration::from_secs(5));
    assert!(!first.is_valid());
    let second = nodes[1].lock_timeout("ledger", TIMEOUT)?;
    assert!(second.token() > first.token());
    println!("The clock skips past its lease, and node 2 gets the lock, with token {}.", second.token());

    // With empty storage, two nodes of three could not start the cluster again.
    while !nodes.iter().all(Node::is_ready) {
        std::thread::sleep(Duration::from_millis(10));
    }
    nodes.iter().for_each(Node::shutdown);
    let nodes = [start(IDS[1])?, start(IDS[2])?];
    let third = nodes[1].lock_timeout("ledger", TIMEOUT)?;
    assert!(third.token() > second.token());
    println!("All stop, two start again from redb, and node 3 gets token {}.", third.token());
    Ok(())
}
