//! Owners, which hold several locks, and semaphores, which have several holders.

use std::time::Duration;

use entente_mutex_algos::Mode;

use crate::acquire::Space;
use crate::{Acquiring, Error, Guard, LockRequest, Node};

/// One piece of work that takes several locks. Its clones are the same owner.
///
/// Under async a thread says nothing of who waits for whom, so an owner does. A lock taken straight
/// from a [`Node`] is its own owner.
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
}

impl Owner {
    /// Its number, which is unique within this life of its node.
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

    /// Like [`Node::lock_timeout`], for this owner.
    pub fn lock_timeout(&self, name: &str, timeout: Duration) -> Result<Guard, Error> {
        self.request(name).timeout(timeout).wait()
    }

    /// Like [`Node::lock_async`], for this owner.
    pub fn lock_async(&self, name: &str) -> Acquiring {
        self.request(name).into_future()
    }
}

/// A counting semaphore across the cluster. It needs the centralized algorithm.
///
/// Permits are held by a [`Guard`], and come back when it is dropped or its node dies. If nodes give
/// one name different limits, each holder's own limit is kept to.
///
/// ```
/// # let cluster = entente::Node::local_cluster(2)?;
/// let _two = cluster[0].semaphore("uploads", 3).acquire(2)?;
/// assert!(cluster[1].semaphore("uploads", 3).request(2).unless_busy().wait().is_err());
/// # Ok::<(), entente::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Semaphore {
    pub(crate) node: Node,
    pub(crate) name: String,
    pub(crate) limit: u32,
}

impl Semaphore {
    /// A request for `permits`, to give options to.
    pub fn request(&self, permits: u32) -> LockRequest {
        let Self { node, name, limit } = self;
        let request = LockRequest::new(node, Space::Semaphore, name);
        match Mode::permits(permits, *limit) {
            Some(mode) => request.with(|it| it.mode = mode),
            None => request.refuse(format!("can't take {permits} permits of `{name}`, which has {limit}")),
        }
    }

    /// Blocks until `permits` are free, and takes them.
    pub fn acquire(&self, permits: u32) -> Result<Guard, Error> {
        self.request(permits).wait()
    }

    /// [`acquire`](Self::acquire) as a future.
    pub fn acquire_async(&self, permits: u32) -> Acquiring {
        self.request(permits).into_future()
    }
}
