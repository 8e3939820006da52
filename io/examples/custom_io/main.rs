//! A transport, a clock and storage of your own, each checked by its conformance suite.
//!
//!     cargo run -p entente-io --example custom_io
//!
//! The example `custom_io_cluster` runs three nodes on them. A program that depends on `entente` finds
//! `entente_core` as `entente::protocol`, and `entente_io` as `entente::io`.

mod clock;
mod storage;
mod transport;

use std::error::Error;
use std::time::Duration;

use entente_core::NodeId;
use entente_sim::conformance::{check_clock, check_storage, check_transport_with_clients};

use self::clock::SkippingClock;
use self::storage::Redb;
use self::transport::Udp;

fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("scratch.redb");
    check_storage(move || Redb::open(&file))?;

    check_transport_with_clients(Udp::on_loopback([1, 2, 3].map(NodeId)))?;

    let clock = SkippingClock::default();
    clock.skip(Duration::from_secs(5));
    check_clock(clock)?;

    println!("The storage on redb, the UDP transport and the clock keep every rule.");
    Ok(())
}
