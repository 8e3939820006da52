//! Owners, which hold several locks.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use entente_deadlock::Standing;
use entente_txn::internal::OwnerHandle;
use parking_lot::Mutex;

use super::acquire::{Acquiring, LockRequest, SharedProfile};
use super::detector::Profile;
use super::guard::Guard;
use crate::error::Error;
use crate::node::Node;

const MAX_LABEL: usize = 128;

/// One piece of work that takes several locks, or takes locks and [runs transactions](Self::transact). Its
/// clones are the same owner.
///
/// Under async a thread says nothing of who waits for whom, so an owner does. A lock taken straight
/// from a [`Node`] is its own owner.
///
/// When owners wait for each other in a cycle, on any nodes, one of them gets [`Error::Deadlock`]. An
/// owner is taken to release nothing while it waits, so tasks that run independently need one each.
/// Retry with the same owner: it keeps its age, and is spared once it has given way three times.
///
/// ```
/// # let cluster = entente::Node::local_cluster(1)?;
/// let job = cluster[0].owner();
/// let _guard = job.lock("input")?;
/// assert!(matches!(job.lock("input"), Err(entente::Error::AlreadyHeld { .. })));
/// # Ok::<(), entente::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Owner {
    pub(crate) node: Node,
    pub(crate) id: u64,
    profile: SharedProfile,
}

impl Node {
    /// A new owner, for a piece of work that takes several locks.
    pub fn owner(&self) -> Owner {
        Owner::new(self.clone(), self.parts().owners.fetch_add(1, Ordering::Relaxed))
    }
}

impl LockRequest {
    /// Asks on behalf of `owner`, which must belong to the same node.
    pub fn owner(self, owner: &Owner) -> Self {
        if !owner.node.is(&self.node) {
            return self.refuse("the owner belongs to another node".into());
        }
        Self { profile: Some(owner.profile.clone()), ..self }.with(|it| it.owner = Some(owner.id))
    }
}

impl Owner {
    fn new(node: Node, id: u64) -> Self {
        // Ages are compared across nodes. A wall clock that is off changes only which owner gives way.
        let born = node
            .runtime()
            .wall_clock()
            .duration_since(SystemTime::UNIX_EPOCH)
            .map_or(1, |since| since.as_nanos() as u64);
        let profile = Profile { standing: Standing::new(born), label: None };
        Self { node, id, profile: Arc::new(Mutex::new(profile)) }
    }

    /// Sets what reports of deadlocks call it, in place of its id. They keep the first 128 bytes.
    #[must_use]
    pub fn named(self, label: &str) -> Self {
        self.profile.lock().label = Some(label[..label.floor_char_boundary(MAX_LABEL)].into());
        self
    }

    /// Says how much it matters to [`Victim::LowestPriority`](crate::deadlock::Victim), from its next
    /// request on: 0 unless set. It has no effect on its place in a queue.
    pub fn set_priority(&self, priority: i32) {
        self.profile.lock().standing.priority = priority;
    }

    /// Says how much it has done, in any unit, for [`Victim::LeastWork`](crate::deadlock::Victim), from its
    /// next request on: 0 unless set.
    pub fn set_work(&self, work: u64) {
        self.profile.lock().standing.work = work;
    }

    pub(crate) fn handle(&self) -> OwnerHandle {
        OwnerHandle { id: self.id, profile: self.profile.clone() }
    }

    /// Its number, which is unique within this incarnation of its node.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Like [`Node::request`], for this owner.
    pub fn request(&self, name: &str) -> LockRequest {
        self.node.request(name).owner(self)
    }

    /// Like [`Node::lock`], for this owner.
    pub fn lock(&self, name: &str) -> Result<Guard, Error> {
        self.request(name).wait()
    }

    /// Like [`Node::try_lock`], for this owner.
    pub fn try_lock(&self, name: &str) -> Result<Guard, Error> {
        self.request(name).unless_busy().wait()
    }

    /// Like [`Node::lock_timeout`], for this owner.
    pub fn lock_timeout(&self, name: &str, timeout: Duration) -> Result<Guard, Error> {
        self.request(name).timeout(timeout).wait()
    }

    /// Like [`Node::lock_async`], for this owner.
    pub fn lock_async(&self, name: &str) -> Acquiring {
        self.request(name).into_future()
    }

    /// Like [`Node::try_lock_async`], for this owner.
    pub fn try_lock_async(&self, name: &str) -> Acquiring {
        self.request(name).unless_busy().into_future()
    }

    /// Like [`Node::lock_timeout_async`], for this owner.
    pub fn lock_timeout_async(&self, name: &str, timeout: Duration) -> Acquiring {
        self.request(name).timeout(timeout).into_future()
    }
}
