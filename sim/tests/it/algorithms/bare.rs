//! Locks with no views, on a network where every message takes the same time.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_mutex_algos::locks::{Acquire, Config, Event, Request, Ticket};
use entente_mutex_algos::{AnyAlgorithm, Locks, Name};
use entente_sim::{Happening, Sim, Weather};

/// The delay of one message.
pub(super) const T: Duration = Duration::from_micros(100);

pub(super) type Grant = (NodeId, Ticket);

pub(super) struct Bare {
    pub(super) sim: Sim<Locks<AnyAlgorithm>>,
    /// How many messages have gone from one node to another.
    pub(super) sent: Rc<Cell<u64>>,
    tickets: u64,
}

impl Bare {
    pub(super) fn new(algorithm: &AnyAlgorithm, config: Config, size: u64) -> Self {
        Self::seeded(algorithm, config, size, 1)
    }

    pub(super) fn seeded(algorithm: &AnyAlgorithm, config: Config, size: u64, seed: u64) -> Self {
        let algorithm = algorithm.clone();
        let mut sim =
            Sim::new(seed, 1..=size, move |_| Locks::bare(algorithm.clone(), config, super::view(size)));
        let sent = Rc::new(Cell::new(0));
        let count = sent.clone();
        sim.tap(move |traffic| count.set(count.get() + u64::from(!traffic.arrived)));
        sim.set_weather(Weather::steady(T));
        sim.start_all();
        // Until the nodes' settings are on disk.
        sim.run_for(Duration::from_millis(10));
        Self { sim, sent, tickets: 0 }
    }

    pub(super) fn ask(&mut self, node: NodeId, name: &Name) {
        self.tickets += 1;
        self.sim.request(node, Request::Acquire(Acquire::new(name.clone(), Ticket(self.tickets))));
    }

    pub(super) fn next_grant(&mut self) -> Grant {
        let limit = self.sim.now() + Duration::from_secs(1);
        loop {
            match self.sim.next_happening() {
                Some((node, Happening::Event(Event::Granted(ticket, _)))) => return (node, ticket),
                Some(_) => {}
                None => assert!(self.sim.step(limit), "nobody is granted anything"),
            }
        }
    }

    pub(super) fn release(&mut self, (node, ticket): Grant, name: &Name) {
        self.sim.request(node, Request::Release(name.clone(), ticket));
    }

    /// Runs until no more messages are sent.
    pub(super) fn settle(&mut self) {
        let mut before = None;
        while before.replace(self.sent.get()) != Some(self.sent.get()) {
            self.sim.run_for(4 * T);
        }
    }

    /// Has one node take a lock and leave it, and says how many messages that took.
    pub(super) fn visit(&mut self, node: NodeId, name: &Name) -> u64 {
        let before = self.sent.get();
        self.ask(node, name);
        let grant = self.next_grant();
        self.release(grant, name);
        self.settle();
        self.sent.get() - before
    }
}
