//! Guards: the proof that a lock or the leadership is held, for as long as it is.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use entente_core::measure::Stopwatch;
use entente_core::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use entente_core::wait::{After, block_on};
use entente_core::{Clock, FencingToken, Time};
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::Ticket;

use crate::Node;
use crate::watch::{Watch, Watcher};

/// One unbroken stretch of a node's lease. Once it has ended it is never extended.
pub(crate) struct Lease {
    clock: Arc<dyn Clock>,
    until: AtomicU64,
    ended: Arc<Watch<bool>>,
}

impl Lease {
    pub(crate) fn new(clock: Arc<dyn Clock>, until: Time) -> Arc<Self> {
        Arc::new(Self { clock, until: AtomicU64::new(until.as_nanos()), ended: Arc::new(Watch::new(false)) })
    }

    pub(crate) fn until(&self) -> Time {
        Time::from_nanos(self.until.load(Ordering::Acquire))
    }

    pub(crate) fn extend(&self, until: Time) {
        self.until.store(until.as_nanos(), Ordering::Release);
    }

    pub(crate) fn end(&self, after: &mut After) {
        self.until.store(0, Ordering::Release);
        self.ended.set(true, after);
    }
}

/// A token, and the lease that it stands on.
pub(crate) struct Grant {
    token: FencingToken,
    lease: Arc<Lease>,
    /// A renewal that was in time may be stored just after a check has found the lease over.
    seen_lost: AtomicBool,
    /// Tells of an end that the lease doesn't share. Made by the first `lost`, as most guards have none.
    ended: OnceLock<Arc<Watch<bool>>>,
}

impl Grant {
    pub(crate) fn new(token: FencingToken, lease: Arc<Lease>) -> Self {
        Self { token, lease, seen_lost: AtomicBool::new(false), ended: OnceLock::new() }
    }

    #[inline]
    fn announce_end(&self) {
        if let Some(ended) = self.ended.get() {
            ended.set(true, &mut After::new());
        }
    }

    fn lost(&self) -> Lost {
        let own = self.ended.get_or_init(|| Arc::new(Watch::new(false)));
        if self.remaining().is_zero() {
            self.announce_end();
        }
        Lost([own, &self.lease.ended].map(|ended| Watcher::new(ended.clone())))
    }

    fn remaining(&self) -> Duration {
        // The clock is read last, so a pause in between can only shorten the answer.
        let until = self.lease.until();
        let remaining = until - self.lease.clock.now();
        if remaining.is_zero() {
            self.seen_lost.store(true, Ordering::Relaxed);
            self.announce_end();
        }
        if self.seen_lost.load(Ordering::Relaxed) { Duration::ZERO } else { remaining }
    }
}

/// The methods that every kind of guard has.
macro_rules! guard_methods {
    () => {
        /// The fencing token, which is higher than that of every earlier exclusive holder.
        pub fn token(&self) -> FencingToken {
            self.grant.token
        }

        /// Whether it is still held. It compares the lease with the clock, so it is right even on the
        /// first call after a pause. Once false it stays false.
        ///
        /// The process may pause right after the call. Only the [`token`](Self::token) can protect a
        /// resource from a write that comes late.
        pub fn is_valid(&self) -> bool {
            !self.remaining().is_zero()
        }

        /// How long it stays held if the node loses touch with the others now. In a healthy cluster
        /// that is most of a lease, again and again.
        pub fn remaining(&self) -> Duration {
            self.grant.remaining()
        }

        /// A future that is ready once it is no longer held, whether it was lost or given up. It doesn't
        /// borrow the guard, so another task can wait for it.
        pub fn lost(&self) -> Lost {
            self.grant.lost()
        }
    };
}

/// A held lock. Dropping it releases the lock, and doesn't block.
///
/// It is lost if its node is cut off from the majority, or paused, for most of a lease, or is shut
/// down. It keeps its node running.
///
/// ```
/// # let cluster = entente::Node::local_cluster(3)?;
/// # let write = |_: i64| ();
/// let guard = cluster[0].lock("ledger")?;
/// write(guard.token().as_i64()); // the resource refuses any lower token from now on
///
/// cluster.isolate([1]);
/// guard.lost().wait();
/// assert!(!guard.is_valid());
/// # Ok::<(), entente::Error>(())
/// ```
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct Guard {
    grant: Grant,
    /// Taken only by `drop`.
    hold: Option<(Node, Name, Ticket)>,
    held: Stopwatch,
}

impl Guard {
    pub(crate) fn new(grant: Grant, node: Node, name: Name, ticket: Ticket) -> Self {
        Self { grant, hold: Some((node, name, ticket)), held: Stopwatch::start() }
    }

    guard_methods!();

    /// The lock's name.
    pub fn name(&self) -> &str {
        self.hold.as_ref().map_or("", |(_, name, _)| name.as_str())
    }

    /// Releases the lock, as dropping does.
    pub fn release(self) {}
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if let Some((node, name, ticket)) = self.hold.take() {
            // First, so that it is ready before anyone else can have the lock.
            self.grant.announce_end();
            node.release(name, ticket);
            self.held.record("entente_lock_hold_seconds");
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("name", &self.name()).field("token", &self.token().get()).finish()
    }
}

/// The proof that this node is the cluster's leader. At most one node has a valid one.
///
/// Dropping it changes nothing: the node leads for as long as the others follow it. For a post that
/// can be given up, see [`Node::election`].
///
/// ```
/// let cluster = entente::Node::local_cluster(1)?;
/// let leadership = cluster[0].lead()?;
/// cluster[0].shutdown();
/// assert!(!leadership.is_valid());
/// # Ok::<(), entente::Error>(())
/// ```
pub struct Leadership {
    grant: Grant,
}

impl Leadership {
    pub(crate) fn new(grant: Grant) -> Self {
        Self { grant }
    }

    guard_methods!();
}

impl fmt::Debug for Leadership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leadership").field("token", &self.token().get()).finish()
    }
}

/// A future that is ready once a [`Guard`] has been lost or released, or a [`Leadership`] has ended.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Lost([Watcher<bool>; 2]);

impl Lost {
    /// Blocks until then.
    pub fn wait(self) {
        block_on(self);
    }
}

impl Future for Lost {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let over = self.0.iter().any(|ended| ended.poll(cx, |ended| ended.then_some(())).is_ready());
        if over { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl fmt::Debug for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lost").finish_non_exhaustive()
    }
}
