//! Taking several locks, or none.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_mutex_algos::Name;

use super::guard::Guard;
use super::owner::Owner;
use crate::error::Error;
use crate::node::Node;

/// A request for several locks. Finish it with [`wait`](Self::wait) or `.await`.
///
/// It yields a guard for each distinct name, in the order given, all valid at one moment. If it fails
/// or is dropped, it keeps none. Every node takes names in the same order, so such requests never
/// deadlock with each other, and each has its place in every queue, so none starves.
///
/// ```
/// # use std::time::Duration;
/// # let cluster = entente::Node::local_cluster(2)?;
/// let accounts = cluster[0].lock_all(["bob", "ann"])?;
/// assert_eq!(accounts[0].name(), "bob");
///
/// let refused = cluster[1].request_all(["abe", "ann"]).timeout(Duration::from_millis(50)).wait();
/// assert!(refused.is_err() && cluster[0].try_lock("abe").is_ok());
/// # Ok::<(), entente::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is waited for or awaited"]
pub struct LockAllRequest {
    owner: Owner,
    /// Nobody else has the owner, so it holds only what this request has taken.
    alone: bool,
    /// Each name, with its place among those given.
    names: BTreeMap<String, usize>,
    timeout: Option<Duration>,
}

impl LockAllRequest {
    fn new(owner: Owner, alone: bool, given: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut names = BTreeMap::new();
        for (place, name) in given.into_iter().enumerate() {
            names.entry(name.as_ref().to_owned()).or_insert(place);
        }
        Self { owner, alone, names, timeout: None }
    }

    /// Gives up after this long in all.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Blocks until all the locks are granted or the request fails.
    pub fn wait(self) -> Result<Vec<Guard>, Error> {
        block_on(self.run())
    }

    async fn run(self) -> Result<Vec<Guard>, Error> {
        self.names.keys().try_for_each(|name| Name::new(name).map(drop))?;
        let now = || self.owner.node.runtime().now();
        let began = now();
        'attempt: loop {
            let mut guards = BTreeMap::new();
            for (name, place) in &self.names {
                let request = self.owner.request(name);
                let request = match self.timeout {
                    Some(timeout) => request.timeout(timeout.saturating_sub(now() - began)),
                    None => request,
                };
                match request.await {
                    // Letting go of all that it has is what a victim is asked to do.
                    Err(Error::Deadlock(_)) if self.alone => continue 'attempt,
                    outcome => guards.insert(place, outcome?),
                };
            }
            // The first may have been lost while it waited for the last.
            if guards.values().all(Guard::is_valid) {
                return Ok(guards.into_values().collect());
            }
        }
    }
}

impl IntoFuture for LockAllRequest {
    type Output = Result<Vec<Guard>, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl Node {
    /// Blocks until this call holds all of the locks: see [`LockAllRequest`].
    ///
    /// It never fails with [`Error::Deadlock`]. As the victim of an owner that takes the same locks in
    /// another order, it lets go and starts again.
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Guard>, Error> {
        self.request_all(names).wait()
    }

    /// [`lock_all`](Self::lock_all) as a future.
    pub fn lock_all_async(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Pin<Box<dyn Future<Output = Result<Vec<Guard>, Error>> + Send>> {
        self.request_all(names).into_future()
    }

    /// [`lock_all`](Self::lock_all) as a request, to give a timeout to.
    pub fn request_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> LockAllRequest {
        LockAllRequest::new(self.owner().named("lock_all"), true, names)
    }
}

impl Owner {
    /// Like [`Node::lock_all`], for this owner. Since that may hold other locks, it is told of a deadlock.
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Guard>, Error> {
        self.request_all(names).wait()
    }

    /// [`lock_all`](Self::lock_all) as a future.
    pub fn lock_all_async(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Pin<Box<dyn Future<Output = Result<Vec<Guard>, Error>> + Send>> {
        self.request_all(names).into_future()
    }

    /// [`lock_all`](Self::lock_all) as a request, to give a timeout to.
    pub fn request_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> LockAllRequest {
        LockAllRequest::new(self.clone(), false, names)
    }
}
