//! Four of five nodes elect a leader with no `Node`, terms or leases: only an election and a transport.
//!
//! ```sh
//! cargo run -p entente-election --example bare_election -- ring
//! ```
//!
//! A bare election has no failure detector: you say when a leader is needed. Under a partition there
//! can be two.

use std::error::Error;
use std::sync::mpsc;
use std::time::Duration;

use entente_core::{Environment, NodeId, Runner};
use entente_election::{AnyElection, Call, Candidate, Elected, Electorate};
use entente_io::{LocalNetwork, MemoryStorage, SystemClock};

fn main() -> Result<(), Box<dyn Error>> {
    let election = std::env::args().nth(1).map_or(Ok(AnyElection::default()), |name| name.parse());
    let election = election.map_err(|unknown| unknown.to_string())?;

    // Any `Transport` of your own can stand in for this one.
    let network = LocalNetwork::new(1..=5);
    let electorate = Electorate::new((1..=5).map(Candidate::new), Duration::from_millis(500));
    let mut nodes = Vec::new();
    for id in (1..=4).map(NodeId) {
        let (storage, (events, inbox)) = (MemoryStorage::new(), mpsc::channel());
        let environment = Environment::new(id, network.transport(id), SystemClock, &storage);
        let runner = Runner::start(election.clone(), events, environment)?;
        runner.request(Call::Electorate(electorate.clone()));
        nodes.push((id, runner, inbox));
    }

    println!("node 5 is dead, and node 1 starts an election");
    nodes[0].1.request(Call::Start);
    for (id, _, inbox) in &nodes {
        let Elected(winner) = inbox.recv()?;
        println!("node {id} knows that node {winner} has won");
    }
    Ok(())
}
