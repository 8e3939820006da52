//! Every interleaving of one transaction on a coordinator and two participants, with crashes.
//!
//! The protocol and the machine are the ones that ship. A store is reduced to what it has of the transaction,
//! and may vote either way. Links are ordered, and lose what is in flight when an end crashes.

mod checks;

use std::collections::VecDeque;
use std::sync::Arc;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, PeerEvent, Protocol, Time};

use crate::TransactionId;
use crate::commit::Outcome;
use crate::commit::message::{Failure, Finding, Message, Reply, Then, Work};
use crate::commit::protocol::{Config, Event, Job, Record, Report, Request, TwoPhase};

/// Node 0 coordinates.
const ID: TransactionId =
    TransactionId { time: 1, origin: Member { id: NodeId(0), incarnation: Incarnation(0) } };

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum StoreState {
    #[default]
    Absent,
    Prepared(Vec<NodeId>),
    Committed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Node {
    machine: Machine<TwoPhase>,
    log: Vec<Record>,
    unsynced: Vec<Record>,
    syncs: usize,
    work: Option<Work>,
    /// The branch as it is in memory, and on the disk.
    branch: StoreState,
    durable: StoreState,
    owes_ack: bool,
}

/// What is on a link. `None` is the news that its sender has restarted.
type Link = VecDeque<Option<Message>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    nodes: [Arc<Node>; 3],
    links: [[Link; 3]; 3],
    /// Whether anyone has acted on, or been told of, each outcome.
    committed: bool,
    aborted: bool,
    wiped: bool,
    crashes: u8,
    waits: u8,
    asks: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Deliver(usize, usize),
    Sync(usize),
    Vote(usize, bool),
    Crash(usize),
    Wipe,
    /// Time passes at a node, and its pings are answered by all but this one.
    Wait(usize, Option<usize>),
    Ask,
}

#[derive(Clone)]
struct Commit {
    config: Config,
    /// For nodes 1 and 2, if they take part: whether they write.
    writes: &'static [bool],
    crashes: u8,
    waits: u8,
}

impl State {
    fn step(&mut self, at: usize, input: Input<TwoPhase>) -> Vec<(usize, Message)> {
        let (node, mut outputs, mut signals) = (Arc::make_mut(&mut self.nodes[at]), Vec::new(), Vec::new());
        // Only the order of timers matters, so the clock is read only to fire the next.
        let now = node.machine.deadline().filter(|_| matches!(input, Input::Tick)).unwrap_or(Time::ZERO);
        node.machine.step(now, input, &mut |output| outputs.push(output));
        for output in outputs {
            let node = Arc::make_mut(&mut self.nodes[at]);
            match output {
                Output::Send(NodeId(to), _) if self.links[to as usize][at].contains(&None) => {}
                Output::Send(NodeId(to), message) => self.links[at][to as usize].push_back(Some(message)),
                Output::Signal(to, message) => signals.push((to.0 as usize, message)),
                Output::PersistLazily(record) => node.unsynced.push(record),
                Output::Persist(record) => {
                    node.unsynced.push(record);
                    node.syncs += 1;
                }
                Output::Compact(_) => unreachable!("one transaction doesn't fill a log"),
                Output::Event(Event::Store(job)) => self.serve(at, job),
                Output::Event(
                    Event::Answer(_, Reply::Committed, _) | Event::Found(_, Finding::Is(Outcome::Committed)),
                ) => {
                    self.committed = true;
                }
                Output::Event(
                    Event::Answer(_, Reply::Failed(_), _) | Event::Found(_, Finding::Is(Outcome::Aborted)),
                ) => {
                    self.aborted = true;
                }
                Output::Event(_) | Output::Forget(_) => {}
            }
        }
        signals
    }

    fn report(&mut self, at: usize, report: Report) {
        self.step(at, Input::Request(Request::Store(report)));
    }

    fn serve(&mut self, at: usize, job: Job) {
        let node = Arc::make_mut(&mut self.nodes[at]);
        let prepared = matches!(node.branch, StoreState::Prepared(_));
        match job {
            Job::Work(work) => node.work = Some(work),
            Job::Commit(_, to) => {
                self.committed = true;
                node.owes_ack |= to.is_some();
                if prepared {
                    node.branch = StoreState::Committed;
                }
            }
            Job::Abort(_) if node.work.take().is_some() || prepared => {
                (node.branch, self.aborted) = (StoreState::Absent, true)
            }
            Job::Recall(_) => {
                node.work.take_if(|work| work.then == Then::Commit);
                let receipt = node.durable == StoreState::Committed;
                self.report(at, Report::Recalled(ID, Some(receipt).into()));
            }
            _ => {}
        }
    }

    fn restart(&mut self, at: usize, incarnation: u64, config: &Config) {
        let Node { log, durable, .. } = (*self.nodes[at]).clone();
        self.nodes[at] = Arc::new(Node::new(at, incarnation, config, log, durable));
        self.step(at, Input::Start);
        for peer in (0..3).filter(|&peer| peer != at) {
            (self.links[peer][at], self.links[at][peer]) = (Link::new(), Link::new());
            self.step(at, Input::Peer(NodeId(peer as u64), PeerEvent::Met(Incarnation(0))));
            self.links[at][peer].extend((incarnation > 0).then_some(None));
        }
    }

    fn apply(&mut self, action: Action, config: &Config) {
        match action {
            Action::Deliver(from, to) => {
                let input = match self.links[from][to].pop_front().flatten() {
                    Some(message) => Input::Message(NodeId(from as u64), message),
                    None => Input::Peer(NodeId(from as u64), PeerEvent::Met(Incarnation(1))),
                };
                self.step(to, input);
            }
            Action::Sync(at) => {
                let node = Arc::make_mut(&mut self.nodes[at]);
                node.log.append(&mut node.unsynced);
                node.durable = node.branch.clone();
                let (syncs, owes_ack) = (std::mem::take(&mut node.syncs), std::mem::take(&mut node.owes_ack));
                self.step(at, Input::Synced(syncs));
                if owes_ack {
                    self.report(at, Report::Applied(ID, NodeId(0)));
                }
            }
            Action::Vote(at, yes) => {
                let node = Arc::make_mut(&mut self.nodes[at]);
                let Work { call, then, .. } = node.work.take().expect("it has work");
                let (branch, reply) = match then {
                    _ if !yes => (StoreState::Absent, Failure::TimedOut.into()),
                    Then::Prepare(stores) => (StoreState::Prepared(stores), Reply::Prepared),
                    Then::Commit => (StoreState::Committed, Reply::Committed),
                    Then::Release | Then::Reply => (StoreState::Absent, Reply::ReadOnly),
                };
                (self.committed, self.aborted) =
                    (self.committed || branch == StoreState::Committed, self.aborted || !yes);
                (node.durable, node.branch) = (branch.clone(), branch);
                self.report(at, Report::Reply { id: ID, call, time: 0, reply });
            }
            Action::Crash(at) => {
                self.crashes += 1;
                self.restart(at, self.nodes[at].machine.me().incarnation.0 + 1, config);
            }
            Action::Wipe => {
                Arc::make_mut(&mut self.nodes[0]).log.clear();
                self.wiped = true;
                self.apply(Action::Crash(0), config);
            }
            Action::Wait(at, silent) => {
                self.waits += 1;
                // Long enough for what is overdue to be repeated, or for the one to be found silent.
                for _ in 0..if silent.is_some() { 10 } else { 2 } {
                    if self.nodes[at].machine.deadline() < Some(Time::ZERO + config.retention) {
                        let pings = self.step(at, Input::Tick);
                        for (peer, _) in pings.into_iter().filter(|(peer, _)| Some(*peer) != silent) {
                            if !self.links[peer][at].contains(&None) {
                                self.step(at, Input::Message(NodeId(peer as u64), Message::Pong));
                            }
                        }
                    }
                }
            }
            Action::Ask => {
                self.asks += 1;
                self.step(0, Input::Request(Request::Ask(ID)));
            }
        }
    }

    /// What happens by itself, with no fault.
    fn due(&self) -> impl Iterator<Item = Action> {
        (0..3).flat_map(move |at| {
            let node = &self.nodes[at];
            let arrivals = (0..3).filter(move |&from| !self.links[from][at].is_empty());
            let sync =
                node.syncs > 0 || node.owes_ack || node.branch != node.durable || !node.unsynced.is_empty();
            let own = [sync.then_some(Action::Sync(at)), node.work.as_ref().map(|_| Action::Vote(at, true))];
            arrivals.map(move |from| Action::Deliver(from, at)).chain(own.into_iter().flatten())
        })
    }

    /// Whether, with no more faults, everyone ends with the same outcome and remembers nothing unfinished.
    fn heals(mut self, commit: &Commit) -> bool {
        for _ in 0..3 {
            (0..3).for_each(|at| self.apply(Action::Wait(at, None), &commit.config));
            while let Some(action) = { self.due().next() } {
                self.apply(action, &commit.config);
            }
            if self.nodes.iter().all(|node| node.machine.protocol().is_idle()) {
                let mut writers = self.nodes[1..].iter().zip(commit.writes).filter(|(_, writes)| **writes);
                let end = if self.committed { StoreState::Committed } else { StoreState::Absent };
                return !(self.committed && self.aborted) && writers.all(|(node, _)| node.durable == end);
            }
        }
        false
    }
}

impl Node {
    fn new(at: usize, incarnation: u64, config: &Config, log: Vec<Record>, durable: StoreState) -> Self {
        let prepared =
            if let StoreState::Prepared(stores) = &durable { Some((ID, stores.clone())) } else { None };
        let mut protocol = TwoPhase::new(config.clone(), prepared);
        log.iter().cloned().for_each(|record| protocol.recover(record));
        let machine =
            Machine::new(Member { id: NodeId(at as u64), incarnation: Incarnation(incarnation) }, protocol);
        Self {
            machine,
            log,
            unsynced: Vec::new(),
            syncs: 0,
            work: None,
            branch: durable.clone(),
            durable,
            owes_ack: false,
        }
    }
}
