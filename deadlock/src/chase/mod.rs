//! Deadlock across nodes: the edge chasing of Chandy, Misra and Haas, confirmed before anyone is aborted.
//!
//! 1. **Probe.** An owner that holds something and has to wait sends a probe to those in its way. Each
//!    of them that waits passes it on, once. If it comes back, there is a cycle.
//! 2. **Reduce.** The textbook's probe says no more than that, and with semaphores a cycle need not be a
//!    deadlock. So each node that passes a probe on also tells its sender what it saw. The sender reduces
//!    that graph to a *knot*: waits that hold each other up, none of which can be left out.
//! 3. **Confirm.** What was seen at different times may never have been true at once. The victim's node
//!    asks every node of the knot whether the very same waits and holds are still there. If each was
//!    there before the question and after it, all were there when it was asked.
//! 4. **Abort.** All nodes rank owners alike, so all who find a knot name the same victim, whose node
//!    aborts it once. Knots may overlap, so a node that has vouched for a wait doesn't abort it until
//!    that trial is over. A victim ranks lowest in its knot, so trials never wait for each other in a ring.
//!
//! **It guarantees** that a victim was deadlocked after it was accused, and that no other wait of its
//! knot has been aborted since. What an owner gives up after its node has vouched for it goes unnoticed.
//! Once messages make a round trip within two [periods](Probes::period), every deadlock of up to
//! [`MAX_WAITS`] waits is broken.
//!
//! **It assumes** nothing of messages, which may be lost, repeated or late, and keeps nothing on disk.
//!
//! **It costs** nothing for a wait whose owner holds nothing. For others, each wait that the probe reaches
//! costs one message per other member if it is [`anywhere`](Waiter::anywhere), or up to two per blocker
//! that has a [home](Host::home), plus a report from each node that sees an edge. A knot on K nodes costs up
//! to 3(K−1) + 2 more. A cycle of two between two nodes is broken within five message delays, with no
//! timer. A wait that lasts probes again each period, which repairs losses.

mod host;
mod knot;
mod probe;
#[cfg(all(test, not(entente_loom)))]
mod tests;
mod trial;

use std::borrow::BorrowMut;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use entente_core::{Context, Member, Never, NodeId, Protocol, Time};
use serde::{Deserialize, Serialize};

pub use self::host::{Blocker, Host, Waiter};
use self::knot::{Knot, Sighting};
use self::probe::{Probe, Target, Watch};
use self::trial::Trial;
use crate::{Deadlock, Victim};

/// The most waits that one probe collects. Probes go breadth first, so near cycles are found first.
pub const MAX_WAITS: usize = 1024;
/// The most edges that one probe collects.
const MAX_EDGES: usize = 16 * MAX_WAITS;
/// The most entries in a table that peers can fill. What finds it full is dropped, and comes again.
const MAX_ENTRIES: usize = 1 << 16;

/// What the host tells the protocol.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request<O> {
    /// These nodes now work together. Say so at the start, and at every change. Others are ignored.
    Members(Vec<NodeId>),
    /// This owner holds something and waits here. Say so when it begins a wait while it holds anything,
    /// anywhere; when it is granted something while it waits; and when a wait of its gains a blocker that
    /// is not simply served before it. Nothing need be said when a wait ends.
    Blocked(O),
}

/// The protocol's one event: the host must fail this wait, if it is still there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Verdict<O, R> {
    /// The [id](Waiter::id) of a wait at this node.
    pub wait: u64,
    /// The cycle, which starts with that wait.
    pub deadlock: Deadlock<O, R>,
}

/// The protocol's one timer. It runs only while something is going on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Tick;

/// What nodes send each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Message<O, R>(Kind<O, R>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Kind<O, R> {
    Probe(Probe<O>, Target<O, R>),
    /// To a probe's sender: what it met here.
    Report(O, Vec<Sighting<O, R>>),
    /// To the victim's node: the probe of this owner found this knot.
    Accuse(O, Knot<O, R>),
    /// Are these still so?
    Confirm {
        trial: Serial,
        victim: u64,
        claims: Vec<Sighting<O, R>>,
    },
    Confirmed {
        trial: Serial,
        victim: u64,
        still_so: bool,
    },
    /// The trial is over, and no longer relies on these waits.
    Closed {
        trial: Serial,
        waits: Vec<u64>,
    },
    /// To an accuser: the knot is gone, but its owner may be in another.
    Again {
        owner: O,
        aborted: bool,
    },
}

/// Names a probe or a trial, in all lives of all nodes.
type Serial = (Member, u64);

/// The state of edge chasing at one node. All nodes must be given the same victim rule and period.
#[derive(Clone, Debug)]
pub struct Probes<O, R> {
    victim: Victim,
    period: Duration,
    members: BTreeSet<NodeId>,
    open: bool,
    serials: u64,
    ticking: bool,
    /// The owners here that send probes.
    watches: BTreeMap<O, Watch<O, R>>,
    /// Which probe has passed which wait here, and the same in order of time.
    passed: BTreeSet<(Serial, u64, O)>,
    passed_at: VecDeque<(Time, (Serial, u64, O))>,
    /// By the victim's wait.
    trials: BTreeMap<u64, Trial<O, R>>,
    /// Until when a trial relies on a wait here.
    vouched: BTreeMap<(u64, Serial), Time>,
    /// Victims' waits, until the host has ended them.
    condemned: BTreeMap<u64, O>,
    #[cfg(test)]
    flaw: Option<Flaw>,
}

/// A rule left out on purpose, to show that the tests would notice.
#[cfg(test)]
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    NoConfirmation,
    NoVouching,
}

impl<O, R> Probes<O, R> {
    /// The state of a node that has just started.
    pub fn new(victim: Victim) -> Self {
        Self {
            victim,
            period: Duration::from_millis(500),
            members: BTreeSet::new(),
            open: false,
            serials: 0,
            ticking: false,
            watches: BTreeMap::new(),
            passed: BTreeSet::new(),
            passed_at: VecDeque::new(),
            trials: BTreeMap::new(),
            vouched: BTreeMap::new(),
            condemned: BTreeMap::new(),
            #[cfg(test)]
            flaw: None,
        }
    }

    /// Sets how often a lasting wait probes again: half a second unless set, and from a millisecond to an
    /// hour. It should be longer than a round trip.
    #[must_use]
    pub fn period(self, period: Duration) -> Self {
        Self { period: period.clamp(Duration::from_millis(1), Duration::from_secs(3600)), ..self }
    }

    /// Works with any node, so that [`Request::Members`] need not be said. It suits hosts that know all of
    /// a wait's blockers at its own node.
    #[must_use]
    pub fn open(self) -> Self {
        Self { open: true, ..self }
    }

    fn admits(&self, node: NodeId) -> bool {
        self.open || self.members.contains(&node)
    }

    /// Whether it remembers nothing, as it does within a few periods of the last wait.
    pub fn is_idle(&self) -> bool {
        self.watches.is_empty()
            && self.passed.is_empty()
            && self.trials.is_empty()
            && self.vouched.is_empty()
            && self.condemned.is_empty()
    }
}

/// The [`Protocol`]: [`Probes`] joined to a [`Host`].
///
/// It can own both. Or, inside a protocol that has the lock manager as another field, it can borrow both
/// for one step: `EdgeChasing::new(&mut self.probes, &self.locks).on_message(from, message, cx)`.
#[derive(Clone, Debug)]
pub struct EdgeChasing<H: Host, S = Probes<<H as Host>::Owner, <H as Host>::Resource>> {
    probes: S,
    host: H,
}

impl<H: Host, S: BorrowMut<Probes<H::Owner, H::Resource>>> EdgeChasing<H, S> {
    /// Joins them.
    pub fn new(probes: S, host: H) -> Self {
        Self { probes, host }
    }

    fn step(&mut self, cx: &mut Context<'_, Self>, first: impl FnOnce(&mut Step<'_, H>)) {
        let (me, now) = (cx.me(), cx.now());
        let (state, host) = (self.probes.borrow_mut(), &self.host);
        let mut step = Step { state, host, me, now, outbox: VecDeque::new(), verdicts: Vec::new() };
        first(&mut step);
        while let Some((to, kind)) = step.outbox.pop_front() {
            if to == me.id {
                step.receive(to, kind);
            } else if step.state.admits(to) {
                cx.send_now(to, Message(kind));
            }
        }
        step.verdicts.into_iter().for_each(|verdict| cx.emit_now(verdict));
        if !step.state.is_idle() && !std::mem::replace(&mut step.state.ticking, true) {
            cx.set_timer(Tick, step.state.period);
        }
    }
}

impl<H: Host, S: BorrowMut<Probes<H::Owner, H::Resource>>> Protocol for EdgeChasing<H, S> {
    type Message = Message<H::Owner, H::Resource>;
    type Request = Request<H::Owner>;
    type Event = Verdict<H::Owner, H::Resource>;
    type Record = Never;
    type Timer = Tick;

    fn on_request(&mut self, request: Self::Request, cx: &mut Context<'_, Self>) {
        self.step(cx, |step| match request {
            Request::Blocked(owner) => step.probe_afresh(owner),
            Request::Members(members) => {
                step.state.members = members.into_iter().collect();
                // What a node that is now left out has vouched for no longer counts.
                step.close_trials(|_| true);
                let owners: Vec<_> = step.state.watches.keys().cloned().collect();
                owners.into_iter().for_each(|owner| step.probe_afresh(owner));
            }
        });
    }

    fn on_message(&mut self, from: NodeId, Message(kind): Self::Message, cx: &mut Context<'_, Self>) {
        if self.probes.borrow().admits(from) {
            self.step(cx, |step| step.receive(from, kind));
        }
    }

    fn on_timer(&mut self, _: Tick, cx: &mut Context<'_, Self>) {
        self.step(cx, |step| {
            step.state.ticking = false;
            step.tick_trials();
            step.tick_probes();
        });
    }
}

/// One step of the protocol. What it sends to its own node is handled within the step.
struct Step<'a, H: Host> {
    state: &'a mut Probes<H::Owner, H::Resource>,
    host: &'a H,
    me: Member,
    now: Time,
    outbox: VecDeque<(NodeId, KindOf<H>)>,
    verdicts: Vec<Verdict<H::Owner, H::Resource>>,
}

type KindOf<H> = Kind<<H as Host>::Owner, <H as Host>::Resource>;
type WaiterOf<H> = Waiter<<H as Host>::Owner, <H as Host>::Resource>;
type SightingOf<H> = Sighting<<H as Host>::Owner, <H as Host>::Resource>;

impl<H: Host> Step<'_, H> {
    fn receive(&mut self, from: NodeId, kind: KindOf<H>) {
        match kind {
            Kind::Probe(probe, target) => self.on_probe(from, probe, target),
            Kind::Report(owner, sightings) => self.on_report(owner, sightings),
            Kind::Accuse(owner, knot) => self.on_accuse((from, owner), knot),
            Kind::Confirm { trial, victim, claims } => self.on_confirm(trial, victim, &claims),
            Kind::Confirmed { trial, victim, still_so } => self.on_confirmed(from, trial, victim, still_so),
            Kind::Closed { trial, waits } => self.on_closed(trial, waits),
            Kind::Again { owner, aborted } => self.on_again(owner, aborted),
        }
    }

    fn send(&mut self, to: NodeId, kind: KindOf<H>) {
        self.outbox.push_back((to, kind));
    }

    fn serial(&mut self) -> Serial {
        self.state.serials += 1;
        (self.me, self.state.serials)
    }

    /// The waits of `owner` here, but for those that are as good as over.
    fn waits(&self, owner: &H::Owner) -> Vec<WaiterOf<H>> {
        let mut waits = self.host.waits(owner);
        waits.retain(|waiter| !self.state.condemned.contains_key(&waiter.id));
        waits
    }
}
