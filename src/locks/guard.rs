//! Guards: the proof that a lock or the leadership is held, for as long as it is.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use entente_core::FencingToken;
use entente_core::internal::measure::Stopwatch;
use entente_core::wait::Watch;
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::{Request, Ticket};
use entente_txn::Fence;

use super::acquire::refusal;
use super::grant::{Grant, Lease, Lost, Wanted};
use super::host::Refusal;
use super::kind::LockKind;
use crate::error::Error;
use crate::node::Node;
use crate::node::host::ask_locks;

/// The methods that every kind of guard has.
macro_rules! guard_methods {
    () => {
        /// The fencing token, which is higher than that of every earlier exclusive holder.
        #[inline]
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
/// down, or if it is [revoked](Node::revoke). It keeps its node running.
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
    /// Whether another waits. It is set when the holder first asks.
    wanted: OnceLock<Arc<Watch<bool>>>,
}

impl Guard {
    #[inline]
    pub(crate) fn new(grant: Grant, node: Node, name: Name, ticket: Ticket) -> Self {
        Self { grant, hold: Some((node, name, ticket)), held: Stopwatch::start(), wanted: OnceLock::new() }
    }

    guard_methods!();

    /// The lock's name.
    pub fn name(&self) -> &str {
        self.hold().1.as_str()
    }

    /// Whether another waits for the lock, here or on any node. It is false again if they all give up.
    ///
    /// The cluster tells only the holders that have asked. So the first call finds only this node's waiters, and the
    /// rest are known a round trip later. Another node's try-lock counts for as long as it takes.
    pub fn is_wanted(&self) -> bool {
        self.is_valid() && self.watch_waiters().get()
    }

    /// A future that is ready once it [is wanted](Self::is_wanted) or is no longer held: either way it is time to
    /// finish. It doesn't borrow the guard.
    ///
    /// ```
    /// # let cluster = entente::Node::local_cluster(2)?;
    /// let (guard, other) = (cluster[0].lock("index")?, cluster[1].clone());
    /// let waiter = std::thread::spawn(move || other.lock("index").map(drop));
    /// guard.wanted().wait();
    /// guard.release();
    /// waiter.join().unwrap()?;
    /// # Ok::<(), entente::Error>(())
    /// ```
    pub fn wanted(&self) -> Wanted {
        Wanted::new(self.watch_waiters().clone(), self.lost())
    }

    fn watch_waiters(&self) -> &Arc<Watch<bool>> {
        if let Some(watch) = self.wanted.get() {
            return watch;
        }
        // Not within `get_or_init`, since a turn ends by waking callers, who may ask this same guard.
        let (node, name, _) = self.hold();
        let watch = node.runner().turn(|turn| {
            let watch = turn.host().locks.wanted.get_or_insert(name, false);
            ask_locks(turn, Request::WatchWaiters(name.clone()));
            watch
        });
        self.wanted.get_or_init(|| watch)
    }

    /// Releases the lock, as dropping does.
    pub fn release(self) {}

    /// Releases the lock while others may still have a reference to the guard, as through an `Arc`. To them it is
    /// lost, before anyone else can have the lock.
    pub fn end(&self) {
        self.grant.end();
        let (node, name, ticket) = self.hold();
        node.end_ticket(name.clone(), *ticket);
    }

    pub(super) fn hold(&self) -> &(Node, Name, Ticket) {
        self.hold.as_ref().expect("it is taken only by `drop`")
    }

    /// Shows `value` to observers for as long as this is held.
    pub(super) fn announce(&self, value: &str) -> Result<(), Error> {
        let (node, name, ticket) = self.hold();
        node.runner().turn(|turn| {
            turn.host().locks.at_once = None;
            ask_locks(turn, Request::Announce(name.clone(), *ticket, value.into()));
            let Some(Err(Refusal::Failed(failure))) = turn.host().locks.at_once.take() else { return Ok(()) };
            refusal(turn.protocol(), name.to_string(), failure).map_or(Ok(()), Err)
        })
    }
}

impl Fence for Guard {
    fn name_and_token(&self) -> Result<(String, FencingToken), entente_txn::Error> {
        let (node, name, _) = self.hold();
        let is_shared = node.runner().turn(|turn| {
            turn.protocol().service().claims_on(name).next().is_some_and(|holder| !holder.mode.is_exclusive())
        });
        let fence = self.grant.fence(format!("{}/{name}", LockKind::describe(name)))?;
        if is_shared {
            let name = name.as_str().escape_debug();
            let why =
                format!("`{name}` is held beside others, whose tokens may be higher, so it can't be a fence");
            return Err(entente_txn::Error::Invalid(why));
        }
        Ok(fence)
    }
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
    pub(crate) fn new(token: FencingToken, lease: Arc<Lease>) -> Self {
        // No lock has this ticket, and nothing under the leader's own lease is revoked.
        Self { grant: Grant::new(token, lease, Ticket(0)) }
    }

    guard_methods!();
}

impl Fence for Leadership {
    fn name_and_token(&self) -> Result<(String, FencingToken), entente_txn::Error> {
        self.grant.fence("leader".into())
    }
}

impl fmt::Debug for Leadership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leadership").field("token", &self.token().get()).finish()
    }
}
