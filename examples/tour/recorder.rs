//! Writing down what a simulated cluster does.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use entente::NodeId;
use entente::election::AnyElection;
use entente::election::views::{Config, Views};
use entente::mutex_algos::{AnyAlgorithm, Locks, locks};
use entente::protocol::{LamportClock, Protocol};
use entente_sim::locks::Stack;
use entente_sim::{Happening, Sim, Traffic, Weather};

use crate::story::{Entry, Message, Story};

/// How long a message takes.
pub(crate) const DELAY: Duration = Duration::from_millis(1);
pub(crate) const LEASE: Duration = Config::DEFAULT_LEASE;

/// A message as a story shows it: its algorithm, its text, and its Lamport time if it carries one.
pub(crate) type Shown = (&'static str, String, Option<u64>);

/// A running cluster with fixed delays and no clock drift.
pub(crate) fn cluster<P: Protocol>(size: u64, spawn: impl FnMut(NodeId) -> P + 'static) -> Sim<P> {
    let mut sim = Sim::new(0, 1..=size, spawn);
    sim.set_weather(Weather::steady(DELAY));
    sim.set_disk_delay(DELAY..=DELAY);
    (1..=size).for_each(|id| sim.set_drift(id, 0));
    sim.start_all();
    sim
}

/// A cluster in one view, under bully and with caching off, as the textbook has it.
pub(crate) fn cluster_in_view(size: u64, algorithm: AnyAlgorithm) -> Sim<Stack<AnyElection, AnyAlgorithm>> {
    // Pre-emption makes the highest id lead, whoever heard whom first.
    let config = Config::new((1..=size).map(NodeId)).preempt(true);
    let locks = Locks::new(algorithm, locks::Config::default().cache(0));
    let mut sim = cluster(size, move |_| Views::new(config.clone(), AnyElection::default(), locks.clone()));
    sim.run_for(2 * LEASE + LEASE / 20);
    sim
}

pub(crate) struct Recorder<P: Protocol> {
    pub(crate) sim: Sim<P>,
    began: Duration,
    entries: Rc<RefCell<Vec<(Duration, Entry)>>>,
}

impl<P: Protocol<Message: 'static>> Recorder<P> {
    /// Records, from now on, the messages that `show` has a text for. Those that carry no Lamport time
    /// get one from a clock that is kept here for each node.
    pub(crate) fn new(mut sim: Sim<P>, show: impl Fn(&P::Message) -> Option<Shown> + 'static) -> Self {
        while sim.next_happening().is_some() {}
        let (began, entries) = (sim.now(), Rc::new(RefCell::new(Vec::new())));
        let (log, mut clocks) = (entries.clone(), BTreeMap::new());
        sim.tap(move |Traffic { at, from, to, message, arrived, .. }| {
            let Some((algorithm_name, text, time)) = show(message) else { return };
            let (node, mut log) = (if arrived { to } else { from }, log.borrow_mut());
            let clock = clocks.entry(node).or_insert_with(|| LamportClock::new(node));
            if !arrived {
                let time = time.unwrap_or_else(|| clock.tick().time);
                return log.push((
                    at - began,
                    Entry::Message(Message { from, to, algorithm_name, text, time, arrived }),
                ));
            }
            let sent = log.iter_mut().find_map(|(_, entry)| match entry {
                Entry::Message(it) if (it.from, it.to, it.arrived) == (from, to, false) => Some(it),
                _ => None,
            });
            if let Some(sent) = sent {
                sent.arrived = true;
                clock.observe(sent.time);
            }
        });
        Self { sim, began, entries }
    }

    fn add(&self, entry: Entry) {
        self.entries.borrow_mut().push((self.sim.now() - self.began, entry));
    }

    pub(crate) fn action(&self, node: impl Into<NodeId>, action: impl Into<String>) {
        self.add(Entry::Action(node.into(), action.into()));
    }

    pub(crate) fn remark(&self, remark: impl Into<String>) {
        self.add(Entry::Remark(remark.into()));
    }

    pub(crate) fn crash(&mut self, node: impl Into<NodeId> + Copy) {
        self.action(node, "crashes");
        self.sim.crash(node);
    }

    /// Runs until a node tells its user something, or until the true time `limit`.
    pub(crate) fn next_event(&mut self, limit: Duration) -> Option<(NodeId, P::Event)> {
        loop {
            match self.sim.next_happening() {
                Some((node, Happening::Event(event))) => return Some((node, event)),
                None if !self.sim.step(limit) => return None,
                _ => {}
            }
        }
    }

    pub(crate) fn finish(mut self, title: String) -> Story {
        // The last messages arrive.
        self.sim.run_for(20 * DELAY);
        Story { title, nodes: self.sim.ids(), entries: self.entries.take() }
    }
}
