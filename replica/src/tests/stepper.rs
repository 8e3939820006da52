//! A few replicas that are stepped by hand, for tests that look inside one or at its messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, Time};
use entente_txn::internal::Key;
use entente_txn::{Attempt, TransactionId};

use crate::limits::Tuning;
use crate::protocol::{Event, Plan, Replication, Request, RequestId};
use crate::raft::Consensus;
use crate::state::{Command, Footprint, Roster};

pub(super) const SECOND: Duration = Duration::from_secs(1);

/// Messages arrive at once and writes are synced at once, except at the nodes in `hung`.
#[derive(Default)]
pub(super) struct Stepper {
    now: Time,
    /// Each with the number of its records that are yet to be synced.
    nodes: BTreeMap<u64, (Machine<Replication>, usize)>,
    inputs: VecDeque<(u64, Input<Replication>)>,
    requests: u64,
    is_compaction_off: bool,
    pub(super) hung: BTreeSet<u64>,
    /// A node whose messages are all lost, in both directions.
    pub(super) isolated: Option<u64>,
    /// Every message that was sent, with its sender.
    pub(super) messages: Vec<(u64, Vec<u8>)>,
    pub(super) events: Vec<Event>,
}

impl Stepper {
    /// A group of `size` voters with small limits, which has a leader.
    pub(super) fn new(size: u64, seed: u64) -> Self {
        Self::with_plans(size, seed, |_, plan| plan)
    }

    /// Like [`new`](Self::new), but `change` is given each node's id and plan. It may have no leader.
    pub(super) fn with_plans(size: u64, seed: u64, change: impl Fn(u64, Plan) -> Plan) -> Self {
        Self::default().found(size, seed, change)
    }

    /// One voter whose log may grow freely, so that no snapshot holds its writes up.
    pub(super) fn without_compaction() -> Self {
        Self { is_compaction_off: true, ..Self::default() }.found(1, 0, |_, plan| plan)
    }

    fn found(mut self, size: u64, seed: u64, change: impl Fn(u64, Plan) -> Plan) -> Self {
        for id in 1..=size {
            let roster = Roster { version: 0, voters: (1..=size).map(NodeId).collect() };
            self.start(id, seed + id, change(id, Plan { roster, ..Plan::default() }));
        }
        self.pass(2 * SECOND);
        self
    }

    /// Starts a node with empty storage, in the place of any that has its id.
    pub(super) fn start(&mut self, id: u64, incarnation: u64, plan: Plan) {
        let me = Member { id: NodeId(id), incarnation: Incarnation(incarnation << 32) };
        let mut tuning = Tuning::default().with_small_limits();
        if self.is_compaction_off {
            tuning.compact_at = Tuning::default().compact_at;
        }
        let protocol = Replication::new(plan, tuning);
        self.nodes.insert(id, (Machine::new(me, protocol), 0));
        self.inputs.push_back((id, Input::Start));
    }

    pub(super) fn consensus(&self, id: u64) -> &Consensus {
        let Replication::Running(running, _) = self.nodes[&id].0.protocol() else {
            panic!("node {id} has stopped")
        };
        &running.consensus
    }

    /// For how many proxies a node keeps anything, and how many calls and snapshots those have together.
    pub(super) fn load(&self, id: u64) -> [usize; 3] {
        let Replication::Running(_, gateway) = self.nodes[&id].0.protocol() else {
            panic!("node {id} has stopped")
        };
        gateway.load()
    }

    /// A number that no request has had.
    pub(super) fn next_number(&mut self) -> u64 {
        self.requests += 1;
        self.requests
    }

    /// Hands a node an input, and handles all that follows from it while no time passes.
    pub(super) fn input(&mut self, id: u64, input: Input<Replication>) {
        self.inputs.push_back((id, input));
        while let Some((id, input)) = self.inputs.pop_front() {
            let Some((node, unsynced)) = self.nodes.get_mut(&id) else { continue };
            node.step(self.now, input, &mut |output| match output {
                Output::Send(to, message) | Output::Signal(to, message) => {
                    self.messages.push((id, postcard::to_stdvec(&message).unwrap()));
                    if self.isolated.is_none_or(|it| it != id && it != to.0) {
                        self.inputs.push_back((to.0, Input::Message(NodeId(id), message)));
                    }
                }
                Output::Event(event) => self.events.push(event),
                Output::Forget(_) => {}
                _ => *unsynced += 1,
            });
            if *unsynced > 0 && !self.hung.contains(&id) {
                self.inputs.push_back((id, Input::Synced(std::mem::take(unsynced))));
            }
        }
    }

    pub(super) fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while self.now < end {
            let deadline = self.nodes.values().filter_map(|(node, _)| node.deadline()).min();
            self.now = deadline.unwrap_or(self.now).clamp(self.now, end);
            (1..=self.nodes.len() as u64).for_each(|id| self.input(id, Input::Tick));
        }
    }

    pub(super) fn request(&mut self, id: u64, request: Request) {
        self.requests += 1;
        self.input(
            id,
            Input::Request((RequestId { number: self.requests, decides: None, proxy: None }, request)),
        );
    }

    /// Has a node begin to commit a write of one key.
    pub(super) fn write(&mut self, id: u64) {
        let attempt = Attempt::new(TransactionId { time: self.requests, origin: self.nodes[&id].0.me() });
        let writes = Arc::new([(Key::new("t", b"k").unwrap(), Some(b"v"[..].into()))].into());
        let footprint = Arc::new(Footprint { writes, ..Footprint::default() });
        self.request(id, Request::Submit(Command::Commit(attempt, footprint)));
    }

    /// Has a node commit ten writes a second.
    pub(super) fn write_for(&mut self, id: u64, seconds: u64) {
        for _ in 0..10 * seconds {
            self.write(id);
            self.pass(SECOND / 10);
        }
    }
}
