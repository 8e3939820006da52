//! Guards: the proof that a lock or the leadership is held, for as long as it is.

use std::fmt;
use std::time::Duration;

use entente_core::FencingToken;
use entente_core::internal::measure::Stopwatch;
use entente_core::runtime::may_block;
use entente_election::views::Request as ViewRequest;
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::{Request, Ticket};

use super::detector;
use super::grant::{Grant, Lost};
use crate::node::Node;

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

impl Node {
    /// Ends a ticket's wait or hold, and lets go of this handle without blocking.
    #[inline]
    pub(super) fn release(self, name: Name, ticket: Ticket) {
        let yields = self.runner().turn(|turn| {
            turn.expect_more();
            let (host, after) = turn.host_and_after();
            host.locks.waiting.cancel(&ticket, after);
            let release = Request::Release(name.clone(), ticket);
            turn.request(ViewRequest::Service(detector::Request::Locks(release)));
            let (now, passed_on) = (turn.now(), turn.has_packets());
            turn.host().locks.yielding.after_release(now, name, passed_on)
        });
        if yields && may_block() {
            std::thread::yield_now();
        }
        self.drop_without_waiting();
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("name", &self.name()).field("token", &self.token().get()).finish()
    }
}

/// The proof that this node is the cluster's leader. At most one node has a valid one.
///
/// Dropping it changes nothing: the node leads for as long as the others follow it. For a role that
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
