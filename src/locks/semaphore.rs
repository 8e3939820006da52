//! Semaphores across the cluster.

use entente_mutex_algos::Mode;

use super::acquire::{Acquiring, LockRequest};
use super::guard::Guard;
use super::kind::LockKind;
use crate::error::Error;
use crate::node::Node;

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
    node: Node,
    name: String,
    limit: u32,
}

impl Node {
    /// The semaphore called `name`, with `permits` in all. It has nothing to do with the lock of that name.
    pub fn semaphore(&self, name: &str, permits: u32) -> Semaphore {
        Semaphore { node: self.clone(), name: name.into(), limit: permits }
    }
}

impl Semaphore {
    /// A request for `permits`, to give options to.
    pub fn request(&self, permits: u32) -> LockRequest {
        let Self { node, name, limit } = self;
        let request = LockRequest::new(node, LockKind::Semaphore, name);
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
