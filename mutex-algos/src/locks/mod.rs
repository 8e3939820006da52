//! Named locks on top of any [`Algorithm`].
//!
//! The algorithm sees a node that asks for a name, enters and leaves. This layer queues the node's
//! own waiters behind that one request (`table.rs`), stamps each grant with a fencing token (`tokens.rs`),
//! handles try-locks and timeouts (`try_lock.rs`), shares what holders announce (`announcements.rs` and
//! `sync.rs`), tells them of waiters (`contention.rs`), and rebuilds the algorithm's state after a fault
//! (`recovery.rs`). It also keeps released names for reuse (`cache.rs` and `loans.rs`), revokes holds
//! (`revocation.rs`), and changes algorithm with its cluster (`settings.rs`).
//! A [`Ticket`] identifies one caller's wait and the hold that follows it.
//!
//! Under a [coordinated](Algorithm::is_coordinated) algorithm the leader also keeps track of what each
//! member and each client holds (`coordinator/`), so that it can free the names of one and go on serving
//! the rest.

mod announcements;
mod arrivals;
pub(crate) mod cache;
mod contention;
mod coordinator;
mod entry;
mod idle;
mod interface;
pub(crate) mod loans;
mod recovery;
mod revocation;
mod settings;
mod sync;
mod table;
mod tokens;
mod try_lock;
mod usage;

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound;

use entente_core::{Context, Never, NodeId, PeerEvent, Protocol, Service, SessionEvent, Settings, View};

use self::announcements::{Announcements, Observed, Retracted};
use self::contention::Contention;
use self::coordinator::Coordinator;
use self::entry::{Entry, Spares};
use self::interface::MAX_CLIENT_CACHE;
pub use self::interface::{
    ALGORITHM_SETTING, Acquire, Announcement, CACHE_SETTING, Claim, Config, Event, Failure, Held,
    MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS, MAX_WAITERS, Message, Query, Request, Ticket, Timer,
};
use self::recovery::Recovery;
use self::settings::Given;
use self::sync::Syncs;
use self::table::Table;
use crate::{Algorithm, Name};

/// One node's locks, granted by the algorithm `A`.
///
/// It is a [`Protocol`]. Here it runs bare, which means without views, on a single node:
///
/// ```
/// use entente_core::{Environment, Incarnation, Member, NodeId, Runner, View};
/// use entente_io::{LocalNetwork, MemoryStorage, SystemClock};
/// use entente_mutex_algos::algorithms::Lamport;
/// use entente_mutex_algos::locks::{Acquire, Config, Event, Request, Ticket};
/// use entente_mutex_algos::{Locks, Name};
///
/// let (id, storage, (events, inbox)) = (NodeId(1), MemoryStorage::new(), std::sync::mpsc::channel());
/// let view = View::new(1, id, [Member { id, incarnation: Incarnation(0) }]);
/// let environment = Environment::new(id, LocalNetwork::new([id]).transport(id), SystemClock, &storage);
/// let node = Runner::start(Locks::bare(Lamport::new(), Config::default(), view), events, environment)?;
///
/// let name = Name::new("counter")?;
/// node.request(Request::Acquire(Acquire::new(name.clone(), Ticket(1))));
/// assert!(matches!(inbox.recv()?, Event::Granted(Ticket(1), _)));
/// node.request(Request::Release(name, Ticket(1)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Locks<A: Algorithm> {
    /// The names that this node holds, wants or caches.
    entries: BTreeMap<Name, Box<Entry>>,
    spares: Spares,
    table: Table<A>,
    given: Given<A>,
    announcements: Announcements,
    retracted: Retracted,
    observed: Observed,
    syncs: Syncs,
    contention: Contention,
    recovery: Recovery<A::Message>,
    /// At the leader, under a coordinated algorithm.
    coordinator: Option<Coordinator>,
    /// The fixed view, if it runs by itself and not inside views.
    bare: Option<View>,
}

type Cx<'a, A> = Context<'a, Locks<A>>;

impl<A: Algorithm> Locks<A> {
    /// Locks that run as a [`Service`] inside views, and so survive crashes, pauses and partitions.
    pub fn new(algorithm: A, config: Config) -> Self {
        let given = Given { algorithm: None, name: algorithm.name(), cache: config.cache };
        let table = Table::new(algorithm, config);
        Self {
            entries: BTreeMap::new(),
            spares: Spares::default(),
            table,
            given,
            announcements: Announcements::default(),
            retracted: Retracted::default(),
            observed: Observed::new(),
            syncs: Syncs::new(),
            contention: Contention::default(),
            recovery: Recovery::default(),
            coordinator: None,
            bare: None,
        }
    }

    /// Locks that run by themselves among the members of `view`, whose incarnations don't matter. Its
    /// epoch goes into the tokens, so it must be from 1 to [`MAX_EPOCH`](entente_core::FencingToken::MAX_EPOCH).
    ///
    /// This is the textbook's setting: if a member crashes or restarts, locks may be stuck for good,
    /// or granted twice.
    pub fn bare(algorithm: A, config: Config, view: View) -> Self {
        Self { bare: Some(view), ..Self::new(algorithm, config) }
    }

    /// The algorithm and its present state.
    pub fn algorithm(&self) -> &A {
        &self.table.algorithm
    }

    /// The view that it runs in, unless it is suspended.
    pub fn view(&self) -> Option<&View> {
        self.table.view.as_ref()
    }

    /// Whether requests are being passed to the algorithm. If not, they wait for the next view.
    pub fn is_running(&self) -> bool {
        self.table.running
    }

    /// Whether this node is a coordinator that knows of every hold, since all who may have a lease have reported.
    pub fn is_granting(&self) -> bool {
        self.coordinator.as_ref().is_some_and(Coordinator::is_granting)
    }

    /// At a coordinator: the nodes that hold `name`, and the one whose turn is next.
    pub fn ahead(&self, name: &Name) -> Vec<NodeId> {
        self.coordinator.as_ref().map_or_else(Vec::new, |_| self.table.algorithm.ahead(name))
    }

    /// How many names this node holds, wants or caches, plus the idle ones that the algorithm still keeps
    /// state for. No node keeps state for a name unless some node counts it here.
    pub fn names(&self) -> usize {
        self.entries.len() + self.table.idle.len()
    }

    /// Whether it holds and wants half as much as a client may.
    pub(crate) fn is_nearly_full(&self) -> bool {
        self.table.usage.is_nearly_full()
    }

    /// Every hold and every wait at this node.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        self.entries.iter().flat_map(|(name, entry)| entry.claims(name))
    }

    /// This node's holds of one name, and then its waits for that name in order.
    pub fn claims_on(&self, name: &Name) -> impl Iterator<Item = Claim<'_>> {
        self.entries.get_key_value(name).into_iter().flat_map(|(name, entry)| entry.claims(name))
    }

    /// This node's holds of one name, in the order of their tokens.
    pub fn holds_of(&self, name: &Name) -> impl DoubleEndedIterator<Item = Claim<'_>> {
        let entry = self.entries.get_key_value(name);
        entry.into_iter().flat_map(|(name, entry)| entry.holders.iter().map(|holder| holder.claim(name)))
    }

    /// This node's waits for one name, in order.
    pub fn waits_for(&self, name: &Name) -> impl Iterator<Item = Claim<'_>> {
        let entry = self.entries.get_key_value(name);
        entry.into_iter().flat_map(|(name, entry)| entry.waiters.iter().map(|waiter| waiter.claim(name)))
    }

    /// How many holds this node has of one name, and how many waits for it.
    pub fn count_claims(&self, name: &Name) -> (usize, usize) {
        self.entries.get(name).map_or((0, 0), |entry| (entry.holders.len(), entry.waiters.len()))
    }

    /// The names that this node holds, wants or caches, in order from `from` on.
    pub fn names_from(&self, from: Bound<&Name>) -> impl Iterator<Item = &Name> {
        self.entries.range((from, Bound::Unbounded)).map(|(name, _)| name)
    }

    /// The holds and waits whose [`Acquire::owner`] is `owner`.
    pub fn claims_of(&self, owner: u64) -> impl Iterator<Item = Claim<'_>> {
        let its = self.table.owned.range((owner, Name::least())..).take_while(move |(key, _)| key.0 == owner);
        its.filter_map(|((_, name), ticket)| self.entries.get(name)?.claim(name, *ticket))
    }

    /// What the holder of `name` announces, as far as this node has heard.
    pub fn announcement(&self, name: &Name) -> Option<&Announcement> {
        self.announcements.get(name)
    }

    /// What the holders of a [topic](Name::in_topic)'s keys announce, as far as this node has heard.
    pub fn announcements<'a>(
        &'a self,
        topic: &'a Name,
    ) -> impl Iterator<Item = (&'a Name, &'a Announcement)> {
        self.announcements.in_topic(topic)
    }

    /// Runs `work` on the entry of `name`. The entry is created if need be, and removed if it ends up idle.
    #[inline]
    fn with_entry(&mut self, name: &Name, work: impl FnOnce(&mut Table<A>, &mut Entry)) {
        self.contention.touch(name);
        match self.entries.entry(name.clone()) {
            btree_map::Entry::Occupied(mut entry) => {
                work(&mut self.table, entry.get_mut());
                if entry.get().is_idle() {
                    self.spares.put(entry.remove());
                }
            }
            btree_map::Entry::Vacant(vacant) => {
                let mut entry = self.spares.take();
                work(&mut self.table, &mut entry);
                if entry.is_idle() { self.spares.put(entry) } else { _ = vacant.insert(entry) }
            }
        }
    }

    #[inline]
    fn finish_step(&mut self, cx: &mut Cx<'_, A>) {
        self.trim_cache(cx);
        if self.contention.is_touched() {
            self.tell_of_waiters(cx);
        }
    }

    /// Fails every wait and observation of a client that gets no session.
    fn fail_all(&mut self, why: Failure, cx: &mut Cx<'_, A>) {
        let waits: Vec<_> = self.claims().map(|claim| (claim.name.clone(), claim.ticket)).collect();
        for (name, ticket) in waits {
            self.with_entry(&name, |table, entry| table.fail(&name, ticket, why, entry, cx));
        }
        let tickets = self.observed.values().flatten().chain(self.syncs.keys());
        tickets.for_each(|ticket| cx.emit(Event::Failed(*ticket, why)));
    }

    /// Handles a message while this node is running.
    fn handle(&mut self, from: NodeId, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        match message {
            Message::Algorithm(name, time, message) | Message::Answer(name, time, message) => {
                self.with_entry(&name, |table, entry| {
                    table.observe(time);
                    table.call(&name, entry, cx, |algorithm, step| algorithm.on_message(from, message, step));
                    table.advance(&name, entry, cx);
                });
            }
            Message::Query(query) => self.on_query(query, cx),
            Message::InUse(query, load) => self.on_in_use(query, load, cx),
            Message::Announce(name, announcement) if self.retracted.covers(&name, announcement.token) => {}
            Message::Announce(name, announcement) if self.follows(&name, cx) => {
                if !self.table.coordinated {
                    self.table.observe_token(announcement.token);
                }
                self.announcements.announce(name, announcement, cx);
            }
            Message::Retract(name, token) => {
                if !self.table.coordinated {
                    self.retracted.note(&name, token);
                }
                self.announcements.retract(name, token, cx);
            }
            Message::Subscribed(name, ticket, current) => {
                self.on_subscribed(&name, current, cx);
                self.on_observed(&name, ticket, cx);
            }
            Message::StillSubscribed(name, ticket) => self.on_observed(&name, ticket, cx),
            Message::Holders(some) if cx.id().is_client() => self.recovery.announcements.extend(some),
            Message::Synced(ticket, place) => self.on_synced(from, ticket, place, cx),
            Message::Waiters(name, round, any) => self.contention.on_waiters(from, name, round, any),
            // The coordinator answers the rest, if there is one.
            _ if self.table.coordinated => {}
            Message::Sync(_, ticket) => cx.send(from, Message::Synced(ticket, 0)),
            Message::WatchWaiters(name, round) => {
                self.contention.watchers.insert(name.clone(), from, round);
                self.contention.touch(&name);
            }
            Message::UnwatchWaiters(name) => self.contention.watchers.remove(&name, from),
            _ => {}
        }
        self.finish_step(cx);
    }

    /// Under a coordinator, a node takes from others only the answers to its queries.
    #[inline]
    fn on_coordinated_message(&mut self, from: NodeId, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        let message = match &mut self.coordinator {
            Some(coordinator) => coordinator.on_message(from, message, &mut self.table, cx),
            None => Some(message),
        };
        let is_leader = self.table.view.as_ref().is_some_and(|view| view.leader() == from);
        match message {
            Some(Message::ReportAgain) if is_leader => self.report(cx),
            Some(message) if is_leader && !self.table.running => self.await_coordinator(message, cx),
            _ if !self.table.running => {}
            Some(message) if is_leader || from == cx.id() || matches!(message, Message::InUse(..)) => {
                self.handle(from, message, cx);
            }
            _ => {}
        }
    }
}

impl<A: Algorithm> Protocol for Locks<A> {
    type Message = Message<A::Message>;
    type Request = Request;
    type Event = Event;
    type Record = Never;
    type Timer = Timer;

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        self.table.reset_clock(cx.id());
        self.table.view = self.bare.clone();
        self.table.running = self.bare.is_some();
        self.table.coordinated = self.bare.is_none() && self.is_coordinated();
        if cx.id().is_client() {
            self.table.config.cache = self.table.config.cache.min(MAX_CLIENT_CACHE);
        }
    }

    #[inline]
    fn on_request(&mut self, request: Request, cx: &mut Context<'_, Self>) {
        match request {
            Request::Acquire(acquire) => {
                let name = acquire.name.clone();
                self.with_entry(&name, |table, entry| table.acquire(acquire, entry, cx));
            }
            Request::Release(name, ticket) => {
                self.with_entry(&name, |table, entry| table.release(&name, ticket, entry, cx));
            }
            Request::ReleaseUncached(name, ticket) => self.with_entry(&name, |table, entry| {
                entry.wanted |= entry.waiters.is_empty() && entry.is_held_exclusively_by(ticket);
                table.release(&name, ticket, entry, cx);
            }),
            Request::Announce(name, ticket, text) => self.set_announcement(name, ticket, text, cx),
            Request::Observe(name, ticket) => self.observe(name, ticket, cx),
            Request::Sync(name, ticket) => self.sync(name, ticket, cx),
            Request::Unobserve(name, ticket) => self.unobserve(name, ticket, cx),
            Request::WatchWaiters(name) => self.watch_waiters(name, cx),
            Request::Revoke(name, tokens) => {
                self.with_entry(&name, |table, entry| table.revoke(&name, &tokens, entry, cx));
            }
        }
        self.finish_step(cx);
    }

    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>) {
        if self.table.coordinated {
            return self.on_coordinated_message(from, message, cx);
        }
        if self.table.view.as_ref().is_none_or(|view| view.member(from).is_none()) {
            return;
        }
        if self.table.running { self.handle(from, message, cx) } else { self.recover_with(from, message, cx) }
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Context<'_, Self>) {
        match timer {
            Timer::Timeout(ticket, name) => self.time_out(&name, ticket, cx),
            Timer::Query(ticket, name) => self.query(name, ticket, cx),
            Timer::Recover => self.recover_slice(cx),
            Timer::Purge => self.coordinator.iter_mut().for_each(|it| it.purge_slice(&mut self.table, cx)),
        }
        self.finish_step(cx);
    }

    /// Messages between a node and its coordinator were lost, so the node reports again.
    fn on_peer(&mut self, peer: NodeId, _: PeerEvent, cx: &mut Context<'_, Self>) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.on_gap(peer, cx);
        } else if self.table.coordinated && self.table.view.as_ref().is_some_and(|it| it.leader() == peer) {
            self.report(cx);
        }
    }
}

impl<A: Algorithm> Service for Locks<A> {
    fn resume(&mut self, view: &View, cx: &mut Context<'_, Self>) {
        (self.table.view, self.table.coordinated) = (Some(view.clone()), self.is_coordinated());
        self.table.reset_clock(cx.id());
        if self.table.coordinated && view.leader() == cx.id() {
            self.table.begin_epoch(view.epoch());
            self.coordinator = Some(Coordinator::new(view));
        }
        self.report(cx);
    }

    fn suspend(&mut self, _: &mut Context<'_, Self>) {
        self.table.stop();
        self.table.algorithm.reset();
        (self.table.view, self.coordinator) = (None, None);
        self.recovery.abandon();
    }

    fn lapse(&mut self, cx: &mut Context<'_, Self>) {
        self.entries.retain(|name, entry| {
            entry.detach();
            entry.holders.drain(..).for_each(|holder| self.table.end_hold(name, &holder));
            !entry.is_idle()
        });
        self.announcements.lapse(cx);
        self.contention.lapse();
    }

    #[inline]
    fn needs_new_view(&self) -> bool {
        let begins_epochs = !self.table.coordinated || self.coordinator.is_some();
        (begins_epochs && self.table.time_in_epoch() >= self.table.config.epoch_length)
            || self.recovery.has_overflowed()
    }

    fn is_coordinated(&self) -> bool {
        self.table.algorithm.is_coordinated()
    }

    fn change_view(&mut self, view: &View, cx: &mut Context<'_, Self>) {
        let before = self.table.view.replace(view.clone());
        if let Some((coordinator, before)) = self.coordinator.as_mut().zip(before) {
            coordinator.change_view(&before, view, &mut self.table, cx);
        } else if !self.table.running {
            // The leader drops a report that comes before it has started in a view with this node.
            self.report(cx);
        }
    }

    fn on_session(&mut self, event: SessionEvent, cx: &mut Context<'_, Self>) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.on_session(event, &mut self.table, cx);
        } else if event == SessionEvent::Refused {
            self.fail_all(Failure::TooManyClients, cx);
        }
    }

    fn has_reported(&self, client: NodeId) -> bool {
        self.coordinator.as_ref().is_some_and(|coordinator| coordinator.has_reported(client))
    }

    fn is_idle(&self) -> bool {
        self.table.usage.is_zero() || self.table.unsupported
    }

    fn configure(&mut self, settings: &Settings, cx: &mut Context<'_, Self>) {
        self.follow(settings, cx);
    }

    fn is_coordinated_under(&self, settings: &Settings) -> bool {
        self.coordinates_under(settings)
    }

    fn objection_to(&self, settings: &Settings, own: &Settings) -> Option<String> {
        Self::lacks_algorithm(settings, own)
    }
}
