//! The settings, requests, events and messages of [`Locks`](super::Locks).

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{FencingToken, NodeId, Settings, Time};
use serde::{Deserialize, Serialize};

use crate::mode::Load;
use crate::{Mode, Name};

/// The most waiters that one node queues for one name.
pub const MAX_WAITERS: usize = 1 << 16;
/// The most holds, waits and observations that one client may have at once.
pub const MAX_CLIENT_TICKETS: usize = 1 << 16;
/// The most bytes that the names and announcements of those may have together.
pub const MAX_CLIENT_BYTES: usize = 16 << 20;
/// The most names that a client caches, whatever its [`Config`] says.
pub(super) const MAX_CLIENT_CACHE: usize = 4096;

/// The name under which the [`Settings`] say whether locks are cached: `on` or `off`.
pub const CACHE_SETTING: &str = "lock cache";
/// The name under which the [`Settings`] have the algorithm's [name](crate::Algorithm::name).
pub const ALGORITHM_SETTING: &str = "mutex algorithm";

/// The settings of one node's locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Config {
    pub(super) cache: usize,
    pub(super) linger: usize,
    pub(super) pass_over: u32,
    pub(super) epoch_length: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self { cache: 1024, linger: 1024, pass_over: 0, epoch_length: FencingToken::MAX_TIME - (1 << 32) }
    }
}

impl Config {
    /// How many released locks a node keeps, to grant them again with no message: 1,024 unless set.
    /// Zero turns caching off. That must hold for all nodes or for none, so inside views it is a setting of the
    /// cluster.
    pub fn cache(self, names: usize) -> Self {
        Self { cache: names, ..self }
    }

    /// How many idle names the algorithm may keep a token or permissions for at one node, besides the names
    /// in the cache. The default is 1,024.
    pub fn linger(self, names: usize) -> Self {
        Self { linger: names, ..self }
    }

    /// How many more grants a node may make to its own waiters once it knows that another node waits. The
    /// default is none. More raises throughput on a contended lock, and makes it less fair.
    pub fn pass_over(self, grants: u32) -> Self {
        Self { pass_over: grants, ..self }
    }

    /// See [`internal::with_epoch_length`](crate::internal::with_epoch_length).
    pub(crate) fn epoch_length(self, time: u64) -> Self {
        Self { epoch_length: time.min(Self::default().epoch_length), ..self }
    }

    /// The number that was given to [`cache`](Self::cache).
    pub fn cached_names(&self) -> usize {
        self.cache
    }

    /// Adds what every node must agree on to `settings`.
    pub fn describe(&self, settings: Settings) -> Settings {
        settings.with(CACHE_SETTING, if self.cache > 0 { "on" } else { "off" })
    }
}

/// Identifies one wait for a lock and the hold that follows it. The caller picks the number, and each must
/// be higher than the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

/// A request for a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Acquire {
    /// The name of the lock.
    pub name: Name,
    /// The caller's number for it.
    pub ticket: Ticket,
    /// How to hold it.
    pub mode: Mode,
    /// Who asks, if one owner may hold several names. With `None` the ticket is its own owner.
    pub owner: Option<u64>,
    /// A higher priority is served sooner, if the algorithm has priorities.
    pub priority: u8,
    /// How long to wait for other tickets, or `None` to wait for ever. A free name is granted however short
    /// this is.
    pub timeout: Option<Duration>,
    /// Whether to fail as soon as it is known that another holds the name or waits for it.
    pub unless_busy: bool,
    /// A text to show to other nodes for as long as the name is held.
    pub announce: Option<Arc<str>>,
}

impl Acquire {
    /// An exclusive request that waits for ever.
    pub fn new(name: Name, ticket: Ticket) -> Self {
        let mode = Mode::EXCLUSIVE;
        Self {
            name,
            ticket,
            mode,
            owner: None,
            priority: 0,
            timeout: None,
            unless_busy: false,
            announce: None,
        }
    }
}

/// A request to [`Locks`](super::Locks).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request {
    /// Answered by one [`Event::Granted`] or [`Event::Failed`], unless it is released first.
    Acquire(Acquire),
    /// Cancels the ticket's wait or ends its hold. If it neither waits nor holds, nothing happens.
    Release(Name, Ticket),
    /// Like `Release`, but gives the name back where that would cache it.
    ReleaseUncached(Name, Ticket),
    /// Sets what the ticket announces, if it holds its name exclusively. A client that has no room for the text
    /// gets [`Event::Failed`], and still holds the name.
    Announce(Name, Ticket, Arc<str>),
    /// At a client, which hears only of the names that it observes: follow what the holder of this one
    /// announces, or all the holders if it is a [topic](Name::in_topic). It is answered by [`Event::Observed`] or
    /// [`Event::Failed`].
    Observe(Name, Ticket),
    /// Asks for a round trip to whoever keeps announcements. Then all that this node has announced is known there,
    /// and a member knows all that was known there. It is answered by [`Event::Synced`] or [`Event::Failed`].
    Sync(Name, Ticket),
    /// Ends the ticket's observation, or calls off its round trip.
    Unobserve(Name, Ticket),
    /// Asks for [`Event::Wanted`], now and after each change, for as long as this node holds the name.
    WatchWaiters(Name),
    /// Ends this node's holds of the name that have these tokens, but no more than a thousand at once. Each gets
    /// [`Event::Revoked`].
    Revoke(Name, RangeInclusive<FencingToken>),
}

impl Request {
    /// The one name whose holds it concerns, unless it may concern others too.
    #[inline]
    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Acquire(Acquire { name, .. })
            | Self::Release(name, _)
            | Self::ReleaseUncached(name, _)
            | Self::WatchWaiters(name)
            | Self::Revoke(name, _) => Some(name),
            Self::Announce(..) | Self::Observe(..) | Self::Sync(..) | Self::Unobserve(..) => None,
        }
    }
}

/// What [`Locks`](super::Locks) tells its user.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The ticket holds its name, until it is released or revoked, or the node's lease lapses.
    Granted(Ticket, FencingToken),
    /// The ticket no longer holds its name. Its guard must end at once, since the name is now passed on.
    Revoked(Ticket),
    /// The ticket's wait is over, and it holds nothing.
    Failed(Ticket, Failure),
    /// What the holder of a name announces has changed.
    Announced(Name, Option<Announcement>),
    /// The coordinator has answered this ticket's observation, so what is known of its name is up to date.
    Observed(Ticket),
    /// The ticket's round trip is over. If its name is announced in a topic, the number is how many that had
    /// once it had come.
    Synced(Ticket, usize),
    /// Whether anybody waits for a name whose waiters are watched.
    Wanted(Name, bool),
}

/// Why a wait ended without a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failure {
    /// Another holds the name or waits for it.
    Busy,
    /// The time ran out, and another holds the name or waits for it.
    TimedOut,
    /// The time ran out while this node was in no view, so there was nobody to ask.
    NoView,
    /// Its owner already holds the name or waits for it.
    AlreadyHeld,
    /// The algorithm grants only exclusive holds, and serves no clients.
    Unsupported,
    /// [`MAX_WAITERS`] are queued already.
    TooManyWaiters,
    /// This client has [`MAX_CLIENT_TICKETS`] already, or it would have more than [`MAX_CLIENT_BYTES`].
    SessionFull,
    /// This client has no session, and the cluster has as many as it may.
    TooManyClients,
    /// The time ran out, and a second later there was still neither a grant nor word that the name is in use.
    NoAnswer,
}

/// What the holder of a name shows to other nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Announcement {
    /// The holder's node.
    pub node: NodeId,
    /// The token of its grant.
    pub token: FencingToken,
    /// Its text.
    pub text: Arc<str>,
}

/// A message of [`Locks`](super::Locks), whose algorithm sends `M`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message<M> {
    /// A message of the algorithm about a name, with the sender's Lamport time.
    Algorithm(Name, u64, M),
    /// The same from a coordinator.
    Answer(Name, u64, M),
    /// To the coordinator: my report with this number begins. Until you say `Ready` I ignore you.
    Reporting(u64),
    /// Part of the sender's report: some of the locks that it still holds.
    Report(Vec<Held>),
    /// The sender's report is complete.
    Reported,
    /// From the coordinator: messages between us were lost, so report again.
    ReportAgain,
    /// From the coordinator to a member, in answer to its report with this number: some of what is announced.
    Announcements(u64, Vec<(Name, Announcement)>),
    /// From the coordinator: my table agrees with your report with this number, and I am granting.
    Ready(u64),
    /// Is this name in use? A try-lock or a timed-out ticket asks this.
    Query(Query),
    /// To the coordinator: pass this on to the nodes that are ahead of me.
    Inquire(Query),
    /// The answer to a `Query`: the sum of the sender's holds of the name and its waits for it.
    InUse(Query, Load),
    /// To the coordinator: I hold this name and announce this.
    Publish(Name, Announcement),
    /// To the coordinator: I no longer hold this name under this token.
    Unpublish(Name, FencingToken),
    /// The holder of this name announces this.
    Announce(Name, Announcement),
    /// The name is no longer held under this token.
    Retract(Name, FencingToken),
    /// To the coordinator: tell me what is announced for this name, now and from now on.
    Subscribe(Name, Ticket),
    /// The answer to `Subscribe`.
    Subscribed(Name, Ticket, Option<Announcement>),
    /// To the coordinator: stop telling me of this name.
    Unsubscribe(Name),
    /// Comes before `Subscribed` if the name is a topic: some of what is announced in it.
    Holders(Vec<(Name, Announcement)>),
    /// Answer once you have handled all that I sent before.
    Sync(Name, Ticket),
    /// The answer to `Sync`. A coordinator adds how many holders the name's topic had once that had come.
    Synced(Ticket, usize),
    /// I hold this name: tell me whether anybody waits for it, now and from now on. The number comes back in each
    /// answer.
    WatchWaiters(Name, u64),
    /// The answer to `WatchWaiters`: whether anybody waits at the sender or, if that is the coordinator, anywhere.
    Waiters(Name, u64, bool),
    /// Stop telling me who waits for this name.
    UnwatchWaiters(Name),
    /// The answer to `Subscribe` for a topic that the client is being told of already.
    StillSubscribed(Name, Ticket),
}

impl<M> Message<M> {
    /// The one name whose holds it concerns, unless it may concern others too.
    #[inline]
    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Algorithm(name, ..) | Self::Answer(name, ..) => Some(name),
            Self::Query(query) | Self::Inquire(query) | Self::InUse(query, _) => Some(&query.name),
            _ => None,
        }
    }
}

/// One round of a ticket's asking whether its name is in use.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Query {
    pub(super) asker: NodeId,
    pub(super) name: Name,
    pub(super) ticket: Ticket,
    pub(super) round: u32,
}

/// A name that a node still holds when it reports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Held {
    pub(super) name: Name,
    /// Each mode in which it is held, and how many times.
    pub(super) modes: Vec<(Mode, u32)>,
    pub(super) announcement: Option<Announcement>,
}

/// The timers of [`Locks`](super::Locks).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Timer {
    /// The ticket's timeout has passed, or the grace period after it.
    Timeout(Ticket, Name),
    /// It is time for the ticket to ask whether its name is in use.
    Query(Ticket, Name),
    /// It is time for the next slice of this node's recovery.
    Recover,
    /// It is time for the coordinator to free the next slice of names.
    Purge,
}

/// A ticket that holds a name or waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim<'a> {
    /// The name of the lock.
    pub name: &'a Name,
    /// The ticket.
    pub ticket: Ticket,
    /// Its owner, if it has one.
    pub owner: Option<u64>,
    /// How it holds the name, or wants to.
    pub mode: Mode,
    /// Its token, if it holds the name.
    pub token: Option<FencingToken>,
    /// Whether it waits only until the name is known to be in use.
    pub unless_busy: bool,
    /// When it was granted, or else when it began to wait.
    pub since: Time,
}
