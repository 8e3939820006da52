//! Named locks on top of any [`Algorithm`].
//!
//! The algorithm sees a node that asks for a name, enters and leaves. This layer queues the node's
//! own waiters behind that one request (`table.rs`), stamps each grant with a fencing token, handles
//! try-locks and timeouts (`try_lock.rs`), shares what holders announce (`announcements.rs`), and rebuilds
//! the algorithm's state in each new view (`recovery.rs`). A [`Ticket`] identifies one caller's wait and
//! the hold that follows it.
//!
//! A token is the view's epoch and the Lamport time of the grant. Every message of the algorithm
//! carries the sender's time, and a lock passes from one holder to the next by a chain of them, so
//! tokens rise with no counter kept for each name.

mod announcements;
mod entry;
mod idle;
mod interface;
mod recovery;
mod table;
mod try_lock;

use std::collections::BTreeMap;

use entente_core::{Context, LamportClock, Never, NodeId, Protocol, Service, View};

use self::announcements::Announcements;
use self::entry::Entry;
pub use self::interface::{
    Acquire, Announcement, Claim, Config, Event, Failure, Held, MAX_WAITERS, Message, Request, Ticket, Timer,
};
use self::recovery::Recovery;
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
    entries: BTreeMap<Name, Entry>,
    table: Table<A>,
    announcements: Announcements,
    recovery: Option<Recovery<A::Message>>,
    /// The fixed view, if it runs by itself and not inside views.
    bare: Option<View>,
}

type Cx<'a, A> = Context<'a, Locks<A>>;

impl<A: Algorithm> Locks<A> {
    /// Locks that run as a [`Service`] inside views, and so survive crashes, pauses and partitions.
    pub fn new(algorithm: A, config: Config) -> Self {
        let table = Table::new(algorithm, config);
        Self {
            entries: BTreeMap::new(),
            table,
            announcements: Announcements::default(),
            recovery: None,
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

    /// Whether requests are being passed to the algorithm. If not, they wait for the next view.
    pub fn is_running(&self) -> bool {
        self.table.running
    }

    /// How many names this node holds, wants or caches, plus the idle ones that the algorithm still keeps
    /// state for. No node keeps state for a name unless some node counts it here.
    pub fn names(&self) -> usize {
        self.entries.len() + self.table.idle.len()
    }

    /// Every hold and every wait at this node.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        self.entries.iter().flat_map(|(name, entry)| entry.claims(name))
    }

    /// This node's holds of one name, and then its waits for that name in order.
    pub fn claims_on(&self, name: &Name) -> impl Iterator<Item = Claim<'_>> {
        self.entries.get_key_value(name).into_iter().flat_map(|(name, entry)| entry.claims(name))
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

    /// Runs `work` on the entry of `name`. The entry is created if need be, and removed if it ends up idle.
    #[inline]
    fn with_entry(&mut self, name: &Name, work: impl FnOnce(&mut Table<A>, &mut Entry)) {
        if let Some(entry) = self.entries.get_mut(name) {
            work(&mut self.table, entry);
            if entry.is_idle() {
                self.entries.remove(name);
            }
        } else {
            let mut entry = Entry::default();
            work(&mut self.table, &mut entry);
            if !entry.is_idle() {
                self.entries.insert(name.clone(), entry);
            }
        }
    }

    /// Gives up the oldest cached names and idle names if there are too many. It takes several at once, so
    /// that their messages share a packet.
    #[inline]
    fn trim_cache(&mut self, cx: &mut Cx<'_, A>) {
        let capacity = self.table.config.cache;
        if self.table.cached.len() > capacity {
            while self.table.cached.len() > capacity - capacity / 16
                && let Some(name) = self.table.cached.pop_front()
            {
                self.with_entry(&name, |table, entry| table.evict(&name, entry, cx));
            }
        }
        if self.table.idle.len() > self.table.config.linger {
            self.forget_oldest(cx);
        }
    }

    fn handle(&mut self, from: NodeId, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        match message {
            Message::Algorithm(name, time, message) => self.with_entry(&name, |table, entry| {
                table.clock.observe(time);
                table.call(&name, entry, cx, |algorithm, step| algorithm.on_message(from, message, step));
                table.advance(&name, entry, cx);
            }),
            Message::Query(name, ticket, round) => self.on_query(from, name, ticket, round, cx),
            Message::InUse(name, ticket, round, load) => self.on_in_use(&name, ticket, round, load, cx),
            Message::Announce(name, announcement) => self.announcements.announce(name, announcement, cx),
            Message::Retract(name, token) => self.announcements.retract(name, token, cx),
            Message::Report(_) | Message::Reported => {}
        }
        self.trim_cache(cx);
    }
}

impl<A: Algorithm> Protocol for Locks<A> {
    type Message = Message<A::Message>;
    type Request = Request;
    type Event = Event;
    type Record = Never;
    type Timer = Timer;

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        self.table.clock = LamportClock::new(cx.id());
        self.table.view = self.bare.clone();
        self.table.running = self.bare.is_some();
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
        }
        self.trim_cache(cx);
    }

    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>) {
        if self.table.view.as_ref().is_none_or(|view| view.member(from).is_none()) {
            return;
        }
        if self.table.running { self.handle(from, message, cx) } else { self.recover_with(from, message, cx) }
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Context<'_, Self>) {
        match timer {
            Timer::Timeout(ticket, name) => self.time_out(&name, ticket, cx),
            Timer::Query(ticket, name) => self.query(name, ticket, cx),
        }
        self.trim_cache(cx);
    }
}

impl<A: Algorithm> Service for Locks<A> {
    fn resume(&mut self, view: &View, cx: &mut Context<'_, Self>) {
        self.table.clock = LamportClock::new(cx.id());
        self.table.view = Some(view.clone());
        self.report(view, cx);
    }

    fn suspend(&mut self, _: &mut Context<'_, Self>) {
        self.table.suspend();
        self.recovery = None;
        self.entries.retain(|_, entry| {
            entry.detach();
            !entry.is_idle()
        });
    }

    fn lapse(&mut self, cx: &mut Context<'_, Self>) {
        self.entries.retain(|name, entry| {
            entry.holders.drain(..).for_each(|holder| self.table.remove_owned(holder.owner, name));
            !entry.is_idle()
        });
        self.announcements.replace(Announcements::default(), cx);
    }

    #[inline]
    fn needs_new_view(&self) -> bool {
        self.table.clock.time() >= self.table.config.epoch_length
            || self.recovery.as_ref().is_some_and(Recovery::has_overflowed)
    }
}
