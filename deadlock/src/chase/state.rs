//! What a node remembers between steps, and the step that works on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use entente_core::{NodeId, Time};

use super::message::{Address, Candidate, Kind, Observation, Serial, Site};
use super::{Host, Verdict, Waiter};
use crate::Victim;

/// The state of edge chasing at one node. All nodes must be given the same victim rule and period.
///
/// Either give it to an [`EdgeChasing`](super::EdgeChasing), or make it a field of a
/// [`Parent`](super::Parent).
#[derive(Clone, Debug)]
pub struct Probes<O, R> {
    pub(super) victim: Victim,
    pub(super) period: Duration,
    pub(super) members: BTreeSet<NodeId>,
    /// Whether nodes other than `members` take part, which a coordinator knows of.
    pub(super) coordinated: bool,
    open: bool,
    pub(super) manager: u8,
    last_serial: u64,
    pub(super) timer_is_set: bool,
    /// The blocked owners at this node, which send a probe each period.
    pub(super) initiators: BTreeMap<O, Initiator<O, R>>,
    /// Which probe has passed which wait at this node.
    pub(super) passed: BTreeSet<Pass<O>>,
    /// The entries of `passed`, oldest first, so that they can expire.
    pub(super) passed_at: VecDeque<(Time, Pass<O>)>,
    /// The rounds of confirmation that this node runs, by the id of the victim's wait.
    pub(super) rounds: BTreeMap<u64, Round<O, R>>,
    /// The waits at this node that a round relies on, and until when. No other round may abort them.
    pub(super) pinned: BTreeMap<(u64, Serial), Time>,
    /// The waits that have had a verdict and that the host has not ended yet, with their owners.
    pub(super) aborted: BTreeMap<u64, O>,
}

/// A probe, and the id and the owner of a wait that it has passed.
type Pass<O> = (Serial, u64, O);

/// A blocked owner that sends probes.
#[derive(Clone, Debug)]
pub(super) struct Initiator<O, R> {
    pub(super) last_probe: Time,
    /// How many of its candidates have turned out false in this period.
    pub(super) retries: u8,
    pub(super) collected: Collected<O, R>,
}

/// What an initiator's recent probes have reported. Mixing several probes is safe, since everything is
/// confirmed before anyone is aborted, and it lets a probe that takes longer than a period still count.
#[derive(Clone, Debug)]
pub(super) struct Collected<O, R> {
    pub(super) observations: BTreeMap<WaitAndObserver<O>, (Time, Observation<O, R>)>,
    pub(super) edges: usize,
    /// Whether an edge leads back to the initiator.
    pub(super) came_back: bool,
}

type WaitAndObserver<O> = (Site, u64, O, Site);

impl<O, R> Default for Collected<O, R> {
    fn default() -> Self {
        Self { observations: BTreeMap::new(), edges: 0, came_back: false }
    }
}

/// A round of confirmation, in which the victim's node asks every node of a candidate about it.
#[derive(Clone, Debug)]
pub(super) struct Round<O, R> {
    pub(super) serial: Serial,
    pub(super) candidate: Candidate<O, R>,
    pub(super) unanswered: BTreeSet<Address>,
    pub(super) deadline: Time,
    /// The owners whose probes chose this victim, with their nodes. Each is told when the round ends.
    pub(super) initiators: BTreeSet<(Address, O)>,
}

impl<O, R> Probes<O, R> {
    /// The state of a node that has just started.
    pub fn new(victim: Victim) -> Self {
        Self {
            victim,
            period: Duration::from_millis(500),
            members: BTreeSet::new(),
            coordinated: false,
            open: false,
            manager: 0,
            last_serial: 0,
            timer_is_set: false,
            initiators: BTreeMap::new(),
            passed: BTreeSet::new(),
            passed_at: VecDeque::new(),
            rounds: BTreeMap::new(),
            pinned: BTreeMap::new(),
            aborted: BTreeMap::new(),
        }
    }

    /// Changes the rule that chooses victims. Until every node has the same, a cycle may cost two.
    pub fn set_victim(&mut self, victim: Victim) {
        self.victim = victim;
    }

    /// Sets how often a lasting wait probes again: half a second unless set, and from a millisecond to an
    /// hour. It should be longer than a round trip.
    #[must_use]
    pub fn period(self, period: Duration) -> Self {
        Self { period: period.clamp(Duration::from_millis(1), Duration::from_secs(3600)), ..self }
    }

    /// Makes it exchange messages with any node, so that no [`Request::Members`](super::Request::Members)
    /// is needed. It suits hosts that know all of a wait's blockers at the node of the wait.
    #[must_use]
    pub fn open(self) -> Self {
        Self { open: true, ..self }
    }

    /// Sets the number of its lock manager, which is 0 unless set. A node may have several kinds, each with its
    /// own number and `Probes`. They form one wait-for graph through [`Host::other_manager`] and
    /// [`Parent::forward`](super::Parent::forward).
    #[must_use]
    pub fn manager(self, manager: u8) -> Self {
        Self { manager, ..self }
    }

    /// Whether it remembers nothing, which is so within a few periods after the last wait has ended.
    pub fn is_idle(&self) -> bool {
        self.initiators.is_empty()
            && self.passed.is_empty()
            && self.rounds.is_empty()
            && self.pinned.is_empty()
            && self.aborted.is_empty()
    }

    pub(super) fn admits(&self, node: NodeId) -> bool {
        self.open || self.coordinated || self.members.contains(&node)
    }
}

/// One step of the protocol. Messages that it sends to its own node are handled within the step.
pub(super) struct Step<'a, H: Host> {
    pub(super) state: &'a mut Probes<H::Owner, H::Resource>,
    pub(super) host: &'a H,
    pub(super) me: Site,
    pub(super) now: Time,
    pub(super) outbox: VecDeque<(Address, KindOf<H>)>,
    pub(super) verdicts: Vec<Verdict<H::Owner, H::Resource>>,
}

pub(super) type KindOf<H> = Kind<<H as Host>::Owner, <H as Host>::Resource>;
pub(super) type WaiterOf<H> = Waiter<<H as Host>::Owner, <H as Host>::Resource>;
pub(super) type ObservationOf<H> = Observation<<H as Host>::Owner, <H as Host>::Resource>;

impl<H: Host> Step<'_, H> {
    pub(super) fn send(&mut self, to: Address, kind: KindOf<H>) {
        self.outbox.push_back((to, kind));
    }

    /// The lock manager of this kind on another node.
    pub(super) fn peer(&self, node: NodeId) -> Address {
        Address { node, ..self.me.address }
    }

    pub(super) fn next_serial(&mut self) -> Serial {
        self.state.last_serial += 1;
        (self.me, self.state.last_serial)
    }

    /// The waits of `owner` at this node, except those that already have a verdict.
    pub(super) fn waits(&self, owner: &H::Owner) -> Vec<WaiterOf<H>> {
        let mut waits = self.host.waits(owner);
        waits.retain(|waiter| !self.state.aborted.contains_key(&waiter.id));
        waits
    }
}
