//! Three nodes take turns at a lock with no `Node`, views or leases: only an algorithm and a transport.
//!
//! ```sh
//! cargo run -p entente-mutex-algos --example bare_locks -- maekawa
//! ```
//!
//! With no name, it runs each algorithm in turn.
//!
//! Bare locks assume that no node ever fails. The transport may still lose, repeat and reorder.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;

use entente_core::{Environment, Incarnation, Member, NodeId, Runner, View};
use entente_io::{LocalNetwork, MemoryStorage, SystemClock};
use entente_mutex_algos::locks::{Acquire, Config, Event, Request, Ticket};
use entente_mutex_algos::{AnyAlgorithm, Locks, Name};

const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const TURNS: u64 = 3;

/// Each turn reads a counter and writes it back plus one, which is safe only under the lock. Returns the count.
fn take_turns(algorithm: &AnyAlgorithm) -> Result<u64, Box<dyn Error>> {
    // Any `Transport` of your own can stand in for this one.
    let network = LocalNetwork::new(NODES);
    let view = View::new(1, NODES[0], NODES.map(|id| Member { id, incarnation: Incarnation(0) }));
    let (mut runners, mut inboxes) = (Vec::new(), Vec::new());
    for id in NODES {
        let (locks, storage) =
            (Locks::bare(algorithm.clone(), Config::default(), view.clone()), MemoryStorage::new());
        let (events, inbox) = mpsc::channel();
        runners.push(Runner::start(
            locks,
            events,
            Environment::new(id, network.transport(id), SystemClock, &storage),
        )?);
        inboxes.push(inbox);
    }

    // The runners outlive the threads: a node that is done must still answer the others.
    let (name, counter) = (&Name::new("counter")?, &AtomicU64::new(0));
    thread::scope(|scope| {
        for ((id, runner), inbox) in NODES.into_iter().zip(&runners).zip(inboxes) {
            scope.spawn(move || {
                for ticket in (1..=TURNS).map(Ticket) {
                    runner.request(Request::Acquire(Acquire::new(name.clone(), ticket)));
                    let Ok(Event::Granted(_, token)) = inbox.recv() else { return };
                    let count = counter.load(Ordering::Relaxed) + 1;
                    println!("node {id} counts {count}, with fencing token {token}");
                    counter.store(count, Ordering::Relaxed);
                    runner.request(Request::Release(name.clone(), ticket));
                }
            });
        }
    });
    Ok(counter.load(Ordering::Relaxed))
}

fn main() -> Result<(), Box<dyn Error>> {
    let chosen = std::env::args().nth(1);
    for name in chosen.as_deref().map_or(AnyAlgorithm::NAMES.to_vec(), |name| vec![name]) {
        let algorithm = name.parse::<AnyAlgorithm>().map_err(|unknown| unknown.to_string())?;
        let (count, turns) = (take_turns(&algorithm)?, TURNS * NODES.len() as u64);
        println!("{name}: {count} of {turns} turns were counted");
        assert_eq!(count, turns, "two nodes held the lock at once");
    }
    Ok(())
}
