//! A node's locks, with deadlock detection by edge chasing.
//!
//! The locks run as they would alone, under any algorithm. This layer notes the waits of requests that
//! have an `Owner`, sends a probe for an owner that holds something and has waited for a moment, and ends
//! the wait of a victim. Probes read the lock table when they arrive (`host.rs`), so detection adds nothing
//! to the cost of holding a lock. The node's transactions have the rest of the wait-for graph, and this layer
//! carries the messages between the two.
//!
//! Every step of the locks passes through here, so this is also where a lent hold is recalled before it is needed.

mod host;
mod service;
#[cfg(all(test, not(entente_loom)))]
mod tests;
mod waits;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Context, Effect, Never, NodeId, PeerEvent, Protocol, Service, Settings, Time};
use entente_deadlock::chase::{self, Probes, Verdict};
use entente_deadlock::{Deadlock, Victim};
use entente_mutex_algos::Name;
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::internal::{Lender, Loans, Slots, is_nearly_full};
use entente_mutex_algos::locks::{self, Acquire, Ticket};
pub(crate) use entente_txn::internal::Profile;
use entente_txn::internal::{Callers, ChaseMessage, LOCKS, Vertex, Wanted, report};
use serde::{Deserialize, Serialize};

use self::host::LockHost;
use self::waits::{Wait, Waits};
use super::grant::Lease;

type Locks = entente_mutex_algos::Locks<AnyAlgorithm>;
type Cx<'a> = Context<'a, Detector>;

/// The grace period: how long a wait lasts before it probes. A node can't tell a request that is queued from
/// one whose grant is on the way, so without this delay even a free lock would cost a probe.
const GRACE: Duration = Duration::from_millis(1);

/// How long a client's loans last. They count as holds, and would keep an idle client's session open.
const CLIENT_LOAN: Duration = Duration::from_millis(100);

pub(crate) struct Detector {
    locks: Locks,
    lender: Lender<Arc<Lease>>,
    enabled: bool,
    /// The victim rule that this node was set up with.
    own_victim: Victim,
    /// The names of the owners of tickets, for those that have one.
    labels: BTreeMap<Ticket, Arc<str>>,
    probes: Probes<Vertex, Wanted>,
    waits: Waits,
    callers: Callers,
    /// The waits that are in their grace period, with its end, soonest first. `Timer::Grace` is set unless
    /// this is empty.
    in_grace: VecDeque<(Time, Ticket)>,
}

#[derive(Debug)]
pub(crate) enum Request {
    Locks(locks::Request),
    /// A request that was made through an `Owner`. Only these can be victims.
    Owned(Acquire, Box<Profile>),
    /// Lends this hold to the node's callers, or else releases it.
    Lend(Name, Ticket, Arc<Lease>),
    /// Recalls the loan of this name, or every loan, so that the table can be read.
    Recall(Option<Name>),
    /// A message of this node's transactions, to be carried to a node, which may be this one.
    Carry(NodeId, Box<ChaseMessage>),
}

#[derive(Debug)]
pub(crate) enum Event {
    Locks(locks::Event),
    /// This request was aborted to break a deadlock. Its owner keeps the locks that it holds.
    Deadlock(Ticket, Deadlock),
    /// A message for this node's transactions, from a node.
    ForTransactions(NodeId, Box<ChaseMessage>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Locks(<Locks as Protocol>::Message),
    Chase(Box<ChaseMessage>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Locks(locks::Timer),
    Chase,
    Grace,
    Recall,
}

/// The name under which the settings have the victim rule.
pub(crate) const VICTIM_SETTING: &str = "deadlock victim";

/// The name of a victim rule. It is a setting of the cluster, since nodes with different rules would choose different
/// victims.
pub(crate) fn describe(victim: Victim) -> &'static str {
    match victim {
        Victim::Youngest => "youngest",
        Victim::LeastWork => "least work",
        Victim::LowestPriority => "lowest priority",
        _ => "custom",
    }
}

/// The rule of the library's that `settings` name, unless they name one of the user's own.
pub(crate) fn victim_in(settings: &Settings) -> Option<Victim> {
    let mut rules = [Victim::Youngest, Victim::LeastWork, Victim::LowestPriority].into_iter();
    rules.find(|rule| settings.get(VICTIM_SETTING) == Some(describe(*rule)))
}

impl Detector {
    /// Unless it is `enabled`, it notes no waits, so this node's owners are never found to be on a cycle.
    pub(crate) fn new(locks: Locks, victim: Victim, enabled: bool) -> Self {
        Self {
            locks,
            lender: Lender::default(),
            enabled,
            own_victim: victim,
            labels: BTreeMap::new(),
            probes: Probes::new(victim),
            waits: Waits::default(),
            callers: Callers::default(),
            in_grace: VecDeque::new(),
        }
    }

    /// Makes it follow owners into their transactions.
    pub(crate) fn with_callers(self, callers: Callers) -> Self {
        Self { callers, ..self }
    }

    pub(crate) fn loans(&self) -> Arc<Loans<Arc<Lease>>> {
        self.lender.loans()
    }

    pub(crate) fn has_loans(&self) -> bool {
        !self.lender.is_empty()
    }

    /// The [name](crate::Owner::named) of a ticket's owner.
    pub(crate) fn label(&self, ticket: Ticket) -> Option<&str> {
        self.labels.get(&ticket).map(|label| &**label)
    }

    #[inline]
    fn forget_label(&mut self, ticket: Ticket) {
        if !self.labels.is_empty() {
            self.labels.remove(&ticket);
        }
    }

    /// Runs a step of the locks that may concern any name.
    fn in_locks(&mut self, cx: &mut Cx<'_>, step: impl FnOnce(&mut Locks, &mut Context<'_, Locks>)) {
        self.recall_and_step(Slots::ALL, cx, |locks, _, cx| step(locks, cx));
    }

    #[inline]
    fn ask_locks(&mut self, request: locks::Request, cx: &mut Cx<'_>) -> Option<Ticket> {
        let is_tight = cx.id().is_client() && is_nearly_full(&self.locks);
        let slots = self.lender.slots_for(request.name().filter(|_| !is_tight));
        self.recall_and_step(slots, cx, |locks, _, cx| locks.on_request(request, cx))
    }

    /// Recalls some loans, and runs one step of the locks. Returns the ticket of the last request that was granted or
    /// failed in it.
    #[inline]
    fn recall_and_step(
        &mut self,
        slots: Slots,
        cx: &mut Cx<'_>,
        step: impl FnOnce(&mut Locks, &mut Lender<Arc<Lease>>, &mut Context<'_, Locks>),
    ) -> Option<Ticket> {
        let (mut ended, mut owners) = (None, Vec::new());
        let mut note = |event| {
            if let locks::Event::Granted(ticket, _) | locks::Event::Failed(ticket, _) = event {
                ended = Some(ticket);
                if matches!(event, locks::Event::Failed(..)) && !self.labels.is_empty() {
                    self.labels.remove(&ticket);
                }
                if let Some(wait) = self.waits.remove(ticket) {
                    owners.push(wait.owner);
                }
            }
            Some(Event::Locks(event))
        };
        let lift =
            |effect: Effect<Locks>| effect.lift(Message::Locks, &mut note, |never| never, Timer::Locks);
        let was_running = self.locks.is_running();
        cx.nest(lift, |cx| {
            self.lender.recall(slots, &mut self.locks, cx);
            step(&mut self.locks, &mut self.lender, cx);
        });
        // Until a coordinator's table is rebuilt, it can't pass probes on.
        if !was_running && self.locks.is_running() && self.is_coordinated() {
            self.tell_members(cx);
        }
        for owner in owners {
            self.on_end_of_wait(owner, cx);
        }
        ended
    }

    /// A grant to an owner that waits for something else, here or in a transaction, can close a cycle too.
    fn on_end_of_wait(&mut self, owner: u64, cx: &mut Cx<'_>) {
        self.schedule_probe(owner, cx);
        let owner = Vertex::Owner(cx.id(), owner);
        if self.callers.has_transaction(&owner) {
            self.tell_chase(chase::Request::Granted(owner), cx);
        }
    }

    /// Runs one step of edge chasing over the lock table, and aborts the victims that it names.
    fn chase(
        &mut self,
        cx: &mut Cx<'_>,
        step: impl FnOnce(&mut Probes<Vertex, Wanted>, &LockHost<'_>, &mut Cx<'_>) -> Vec<Verdict<Vertex, Wanted>>,
    ) {
        let host = LockHost { node: cx.id(), locks: &self.locks, waits: &self.waits, callers: &self.callers };
        for verdict in step(&mut self.probes, &host, cx) {
            self.abort(&verdict, cx);
        }
    }

    fn tell_chase(&mut self, request: chase::Request<Vertex>, cx: &mut Cx<'_>) {
        self.chase(cx, |probes, host, cx| probes.on_request(host, request, cx));
    }

    /// Tells edge chasing who the members are now.
    fn tell_members(&mut self, cx: &mut Cx<'_>) {
        let request = match self.locks.view().map(|view| view.ids().collect()) {
            Some(members) if self.is_coordinated() => chase::Request::Coordinated(members),
            members => chase::Request::Members(members.unwrap_or_default()),
        };
        self.tell_chase(request, cx);
    }

    fn acquire(&mut self, acquire: Acquire, profile: Profile, cx: &mut Cx<'_>) {
        let Acquire { ticket, mode, unless_busy, .. } = acquire;
        let (name, owner) = (acquire.name.clone(), acquire.owner.filter(|_| self.enabled));
        self.labels.extend(profile.label.clone().map(|label| (ticket, label)));
        let ended = self.ask_locks(locks::Request::Acquire(acquire), cx);
        let Some(owner) = owner else { return };
        // A request that gives up when the lock is busy can't be part of a deadlock.
        if ended != Some(ticket) && !unless_busy {
            self.waits.insert(ticket, Wait { owner, name, mode, profile });
        }
        self.schedule_probe(owner, cx);
    }

    /// Schedules a probe for `owner` after the grace period, if it both waits and holds something.
    fn schedule_probe(&mut self, owner: u64, cx: &mut Cx<'_>) {
        let Some((ticket, _)) = self.waits.of(owner).next_back() else { return };
        if (LockHost { node: cx.id(), locks: &self.locks, waits: &self.waits, callers: &self.callers })
            .holds(owner)
        {
            if self.in_grace.is_empty() {
                cx.set_timer(Timer::Grace, GRACE);
            }
            self.in_grace.push_back((cx.now() + GRACE, ticket));
        }
    }

    fn end_grace(&mut self, cx: &mut Cx<'_>) {
        let (now, mut blocked) = (cx.now(), Vec::new());
        while let Some((_, ticket)) =
            self.in_grace.pop_front_if(|(end, ticket)| *end <= now || self.waits.get(*ticket).is_none())
        {
            blocked.extend(self.waits.get(ticket).map(|wait| wait.owner));
        }
        if let Some((end, _)) = self.in_grace.front() {
            cx.set_timer_at(Timer::Grace, *end);
        }
        blocked.dedup();
        for owner in blocked {
            self.tell_chase(chase::Request::Blocked(Vertex::Owner(cx.id(), owner)), cx);
        }
    }

    fn abort(&mut self, verdict: &Verdict<Vertex, Wanted>, cx: &mut Cx<'_>) {
        let ticket = Ticket(verdict.wait);
        let Some((wait, cycle)) = self.waits.remove(ticket).zip(report(&verdict.deadlock)) else {
            return;
        };
        tracing::warn!(node = %cx.id(), "{cycle}");
        self.labels.remove(&ticket);
        cx.emit(Event::Deadlock(ticket, cycle));
        self.ask_locks(locks::Request::Release(wait.name, ticket), cx);
        self.schedule_probe(wait.owner, cx);
    }
}

impl Deref for Detector {
    type Target = Locks;

    fn deref(&self) -> &Locks {
        &self.locks
    }
}

impl chase::Parent<Vertex, Wanted> for Detector {
    const TICK: Timer = Timer::Chase;

    fn wrap(message: ChaseMessage) -> Message {
        Message::Chase(Box::new(message))
    }

    fn forward(to: NodeId, message: ChaseMessage, cx: &mut Cx<'_>) {
        match to == cx.id() {
            true => cx.emit_now(Event::ForTransactions(to, Box::new(message))),
            false => cx.send_now(to, Self::wrap(message)),
        }
    }
}

impl Protocol for Detector {
    type Message = Message;
    type Request = Request;
    type Event = Event;
    type Record = Never;
    type Timer = Timer;

    fn start(&mut self, cx: &mut Cx<'_>) {
        self.in_locks(cx, Protocol::start);
    }

    #[inline]
    fn on_request(&mut self, request: Request, cx: &mut Cx<'_>) {
        match request {
            Request::Owned(acquire, profile) => self.acquire(acquire, *profile, cx),
            Request::Carry(to, message) if to == cx.id() => self.on_message(to, Message::Chase(message), cx),
            Request::Carry(to, message) if self.locks.is_running() => {
                cx.send_now(to, Message::Chase(message))
            }
            Request::Carry(..) => {}
            Request::Lend(name, ticket, lease) => {
                if cx.id().is_client() && self.lender.is_empty() {
                    cx.set_timer(Timer::Recall, CLIENT_LOAN);
                }
                self.forget_label(ticket);
                let slots = self.lender.slots_for(Some(&name));
                self.recall_and_step(slots, cx, |locks, it, cx| it.lend((name, ticket), lease, locks, cx));
            }
            Request::Recall(name) => {
                _ = self.recall_and_step(self.lender.slots_for(name.as_ref()), cx, |_, _, _| {})
            }
            Request::Locks(request) => {
                let withdrawn = match request {
                    locks::Request::Release(_, ticket) | locks::Request::ReleaseUncached(_, ticket) => {
                        self.forget_label(ticket);
                        self.waits.remove(ticket)
                    }
                    _ => None,
                };
                self.ask_locks(request, cx);
                // The owner's probe may have been scheduled under this ticket, and it may have other waits.
                if let Some(wait) = withdrawn {
                    self.schedule_probe(wait.owner, cx);
                }
            }
        }
    }

    #[inline]
    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Cx<'_>) {
        match message {
            Message::Locks(message) => {
                let slots = self.lender.slots_for(message.name());
                self.recall_and_step(slots, cx, |locks, _, cx| locks.on_message(from, message, cx));
            }
            Message::Chase(message) if message.manager() != LOCKS => {
                cx.emit_now(Event::ForTransactions(from, message))
            }
            Message::Chase(message) => {
                self.chase(cx, |probes, host, cx| probes.on_message(host, from, *message, cx));
            }
        }
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Cx<'_>) {
        match timer {
            Timer::Locks(timer) => self.in_locks(cx, |locks, cx| locks.on_timer(timer, cx)),
            Timer::Recall => self.in_locks(cx, |_, _| {}),
            Timer::Chase => self.chase(cx, |probes, host, cx| probes.on_tick(host, cx)),
            Timer::Grace => self.end_grace(cx),
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Cx<'_>) {
        self.in_locks(cx, |locks, cx| locks.on_peer(peer, event, cx));
    }
}
