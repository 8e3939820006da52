//! One member of a cluster.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use entente_core::wait::{block_on, oneshot};
use entente_core::{Multiplexer, NodeId, Runner, Storage};
use entente_election::views::Request as ViewRequest;
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::{Request, Ticket};

use crate::acquire::Space;
use crate::desk::{Desk, Office, Stack};
use crate::detector;
use crate::guard::Grant;
use crate::watch::Watcher;
use crate::{
    Acquiring, Builder, Election, Error, Guard, Leadership, LockRequest, Observer, Owner, Semaphore,
};

/// This process's member of a cluster.
///
/// Clones are cheap and are the same node. It runs until [`shutdown`](Self::shutdown), or until its
/// last clone and its last guard have been dropped, which shuts it down in the same way. Dropping
/// the last clone blocks while it does, so async code should call [`shutdown_async`](Self::shutdown_async).
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) id: NodeId,
    pub(crate) lease: Duration,
    pub(crate) runner: Runner<Stack, Desk>,
    pub(crate) coordinator: entente_txn::commit::Coordinator,
    #[cfg(feature = "replica")]
    pub(crate) replication: Option<crate::replication::Replication>,
    pub(crate) multiplexer: Multiplexer,
    /// Kept open, and so locked, until the node stops.
    pub(crate) storage: parking_lot::Mutex<Option<Arc<dyn Storage>>>,
    pub(crate) owners: AtomicU64,
}

impl Inner {
    fn stop(&self) {
        self.runner.stop();
        self.coordinator.crash();
        #[cfg(feature = "replica")]
        self.replication.iter().for_each(|replication| replication.stop(false));
        self.multiplexer.stop();
        let _closed_once_unlocked = self.storage.lock().take();
    }

    fn shut_down(&self) {
        self.runner.request(ViewRequest::Leave);
        self.coordinator.close();
        #[cfg(feature = "replica")]
        self.replication.iter().for_each(|replication| replication.stop(true));
        self.stop();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl Node {
    /// Begins to set up the node with this id, which no other node of its cluster may have.
    pub fn builder(id: impl Into<NodeId>) -> Builder {
        Builder::new(id.into())
    }

    pub(crate) fn new(inner: Inner) -> Self {
        Self(Arc::new(inner))
    }

    /// Its id.
    pub fn id(&self) -> NodeId {
        self.0.id
    }

    /// The cluster's lease.
    pub fn lease(&self) -> Duration {
        self.0.lease
    }

    /// Blocks until this call holds the lock called `name`, through any faults, for as long as it takes.
    ///
    /// A name is any text of 1 to 1,024 bytes. Locks aren't re-entrant: to be told of asking twice,
    /// and of deadlocks, use an [`owner`](Self::owner).
    #[inline]
    pub fn lock(&self, name: &str) -> Result<Guard, Error> {
        self.request(name).wait()
    }

    /// Takes the lock unless it is [busy](LockRequest::unless_busy).
    pub fn try_lock(&self, name: &str) -> Result<Guard, Error> {
        self.request(name).unless_busy().wait()
    }

    /// Like [`lock`](Self::lock), but gives up after a [`timeout`](LockRequest::timeout) with an error that says why.
    pub fn lock_timeout(&self, name: &str, timeout: Duration) -> Result<Guard, Error> {
        self.request(name).timeout(timeout).wait()
    }

    /// [`lock`](Self::lock) as a future.
    pub fn lock_async(&self, name: &str) -> Acquiring {
        self.request(name).into_future()
    }

    /// [`try_lock`](Self::try_lock) as a future.
    pub fn try_lock_async(&self, name: &str) -> Acquiring {
        self.request(name).unless_busy().into_future()
    }

    /// [`lock_timeout`](Self::lock_timeout) as a future. It needs no timer from the executor.
    pub fn lock_timeout_async(&self, name: &str, timeout: Duration) -> Acquiring {
        self.request(name).timeout(timeout).into_future()
    }

    /// A request for a lock, to give options to: shared, a priority, a timeout, an owner.
    #[inline]
    pub fn request(&self, name: &str) -> LockRequest {
        LockRequest::new(self, Space::Lock, name)
    }

    /// A new owner, for a piece of work that takes several locks.
    pub fn owner(&self) -> Owner {
        Owner::new(self.clone(), self.0.owners.fetch_add(1, Ordering::Relaxed))
    }

    /// The semaphore called `name`, with `permits` in all. It has nothing to do with the lock of that name.
    pub fn semaphore(&self, name: &str, permits: u32) -> Semaphore {
        Semaphore { node: self.clone(), name: name.into(), limit: permits }
    }

    /// The election called `name`. It has nothing to do with the lock of that name.
    pub fn election(&self, name: &str) -> Election {
        Election { node: self.clone(), name: name.into() }
    }

    /// The cluster's leader, as far as this node knows. It is this node only while its
    /// [`leadership`](Self::leadership) is valid.
    pub fn leader(&self) -> Option<NodeId> {
        // A tick first: after a pause, the lease may be over with no timer fired yet.
        self.runner().turn(|turn| {
            turn.tick();
            Some(turn.host().leader.get().ok()??.node())
        })
    }

    /// Follows who leads the cluster.
    pub fn observe_leader(&self) -> Observer {
        Observer::new(self.runner().turn(|turn| turn.host().leader.clone()))
    }

    /// This node's guard as the cluster's leader, if it has a valid one.
    pub fn leadership(&self) -> Option<Leadership> {
        let (token, lease) = self.runner().turn(|turn| turn.host().office.get()).ok()??;
        Some(Leadership::new(Grant::new(token, lease))).filter(Leadership::is_valid)
    }

    /// Blocks until this node is the cluster's leader.
    pub fn lead(&self) -> Result<Leadership, Error> {
        block_on(self.lead_async())
    }

    /// [`lead`](Self::lead) as a future.
    pub fn lead_async(&self) -> impl Future<Output = Result<Leadership, Error>> + Send + use<> {
        let office = Watcher::new(self.runner().turn(|turn| {
            turn.tick();
            turn.host().office.clone()
        }));
        async move {
            let (token, lease) =
                poll_fn(|cx| office.poll(cx, |office: &Office| office.clone().transpose())).await?;
            Ok(Leadership::new(Grant::new(token, lease)))
        }
    }

    /// Leaves the cluster and frees the port and the data directory.
    ///
    /// Every guard of this node ends first, and the others are then told, so they go on at once rather
    /// than after a lease. Waits end with [`Error::ShutDown`]. Finish the work that guards cover before
    /// calling it. It blocks for the disk, and for up to two seconds for transactions that are ending.
    pub fn shutdown(&self) {
        self.0.shut_down();
    }

    /// [`shutdown`](Self::shutdown) as a future. Once it has been polled, dropping it doesn't stop that.
    pub async fn shutdown_async(&self) {
        let (node, (done, ended)) = (self.clone(), oneshot::<()>());
        let started = in_background(move || {
            node.shutdown();
            drop((node, done));
        });
        if !started {
            self.shutdown();
        }
        ended.await;
    }

    /// Stops without a word to the others. The power is cut before the store is closed, since closing syncs it.
    pub(crate) fn crash(&self, cut_the_power: impl FnOnce()) {
        self.0.runner.stop();
        self.0.multiplexer.stop();
        cut_the_power();
        self.0.stop();
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn runner(&self) -> &Runner<Stack, Desk> {
        &self.0.runner
    }

    /// Ends a ticket's wait or hold, and lets go of this handle without blocking.
    #[inline]
    pub(crate) fn release(self, name: Name, ticket: Ticket) {
        let yields = self.runner().turn(|turn| {
            turn.expect_more();
            turn.host().waiting.remove(&ticket);
            let release = Request::Release(name.clone(), ticket);
            turn.request(ViewRequest::Service(detector::Request::Locks(release)));
            let (now, passed_on) = (turn.now(), turn.driver().has_packets());
            turn.host().courtesy.after_release(now, name, passed_on)
        });
        if yields {
            std::thread::yield_now();
        }
        if let Some(last) = Arc::into_inner(self.0) {
            // If there is no thread to be had, the closure is dropped and so shuts it down here.
            in_background(move || drop(last));
        }
    }
}

/// Whether there was a thread for it.
fn in_background(shut_down: impl FnOnce() + Send + 'static) -> bool {
    std::thread::Builder::new().name("entente-shutdown".into()).spawn(shut_down).is_ok()
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.0.id.0).finish()
    }
}
