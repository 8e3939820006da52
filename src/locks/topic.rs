//! Topics: locks whose holders show a value, and can be listed together.

use std::future::poll_fn;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_mutex_algos::Name;

use super::acquire::LockRequest;
use super::guard::Guard;
use super::holder::{Holder, TopicObserver};
use super::kind::LockKind;
use super::subscription::Subscription;
use crate::error::Error;
use crate::node::Node;

/// How much longer than its timeout a call may wait for a round trip, so that a short timeout does no harm.
const ROUND_TRIP: Duration = Duration::from_secs(1);

/// A set of locks, each under a key, whose holders show a value to anyone who asks.
///
/// It is what [groups](crate::Group), [shards](crate::Shards) and priorities in elections are built on. It needs no
/// store, and works under every algorithm. A key stays listed through failovers for as long as its guard is valid.
///
/// ```
/// # let cluster = entente::Node::local_cluster(2)?;
/// let _partition = cluster[0].topic("partitions").hold("7", "10.0.0.1:80")?;
/// let holders = cluster[1].topic("partitions").holders()?;
/// assert_eq!((holders[0].key(), holders[0].value()), ("7", "10.0.0.1:80"));
/// # Ok::<(), entente::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Topic {
    node: Node,
    kind: LockKind,
    name: String,
    timeout: Option<Duration>,
}

impl Node {
    /// The topic called `name`. It has nothing to do with the lock of that name.
    pub fn topic(&self, name: &str) -> Topic {
        Topic::new(self, LockKind::Topic, name)
    }
}

/// Refuses a value that is too long for a holder to show.
pub(super) fn check_value(value: &str) -> Result<(), Error> {
    match (value.len(), Topic::MAX_VALUE) {
        (size, limit) if size > limit => {
            Err(Error::Invalid(format!("a value of {size} bytes is too long: the limit is {limit}")))
        }
        _ => Ok(()),
    }
}

impl Topic {
    /// The most bytes that a value may have.
    pub const MAX_VALUE: usize = 4096;
    /// The most keys of one topic that may be held at once. The last place may go to several who ask for it together.
    pub const MAX_HOLDERS: usize = 4096;

    pub(super) fn new(node: &Node, kind: LockKind, name: &str) -> Self {
        Self { node: node.clone(), kind, name: name.into(), timeout: None }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes each call give up after this long, or up to a second longer if the cluster doesn't answer. Unless it is
    /// set, [`hold`](Self::hold) waits for ever and the others for three leases.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Blocks until this call holds `key`, and every later listing on any node shows it with `value`.
    ///
    /// A key has up to 64 bytes, and no slash.
    pub fn hold(&self, key: &str, value: &str) -> Result<Guard, Error> {
        block_on(self.hold_async(key, value))
    }

    /// [`hold`](Self::hold) as a future.
    pub async fn hold_async(&self, key: &str, value: &str) -> Result<Guard, Error> {
        check_value(value)?;
        let name = Name::in_topic(self.kind as u8, &self.name, key)?;
        let hold = async {
            loop {
                let request = LockRequest::of(&self.node, Ok(name.clone()));
                let guard =
                    request.with(|it| (it.announce, it.timeout) = (Some(value.into()), self.timeout)).await?;
                if self.round_trip(name.clone()).await? > Self::MAX_HOLDERS {
                    return Err(Error::TooManyHolders { name: self.name.clone() });
                } else if guard.is_valid() {
                    return Ok(guard);
                }
            }
        };
        within(&self.node, self.timeout.unwrap_or(Duration::MAX), hold).await
    }

    /// Changes the value that `guard`, which came from [`hold`](Self::hold), shows. It doesn't wait: see
    /// [`sync`](Self::sync).
    pub fn announce(&self, guard: &Guard, value: &str) -> Result<(), Error> {
        check_value(value)?;
        if guard.hold().1.observed_as() != self.whole()? {
            let (key, topic) = (guard.name().escape_debug(), self.name.escape_debug());
            Err(Error::Invalid(format!("`{key}` is no key of the topic `{topic}`")))
        } else if guard.is_valid() {
            guard.announce(value)
        } else {
            Err(Error::Lost { name: guard.name().into() })
        }
    }

    /// Blocks until every later listing, on any node, shows what this node has announced and released so far.
    pub fn sync(&self) -> Result<(), Error> {
        block_on(self.sync_async())
    }

    /// [`sync`](Self::sync) as a future.
    pub async fn sync_async(&self) -> Result<(), Error> {
        within(&self.node, self.patience(), self.round_trip(self.whole()?)).await.map(drop)
    }

    /// Asks the cluster who holds its keys. The oldest holder comes first.
    pub fn holders(&self) -> Result<Vec<Holder>, Error> {
        block_on(self.holders_async())
    }

    /// [`holders`](Self::holders) as a future.
    pub async fn holders_async(&self) -> Result<Vec<Holder>, Error> {
        within(&self.node, self.patience(), self.observe()?.changed_async()).await
    }

    /// Follows who holds its keys, and their values.
    pub fn observe(&self) -> Result<TopicObserver, Error> {
        Ok(TopicObserver::new(&self.node, self.whole()?))
    }

    pub(super) fn node(&self) -> &Node {
        &self.node
    }

    fn whole(&self) -> Result<Name, Error> {
        Ok(Name::in_topic(self.kind as u8, &self.name, "")?)
    }

    fn patience(&self) -> Duration {
        self.timeout.unwrap_or(3 * self.node.lease())
    }

    /// Gives the number of holders that the topic had once `name` had come.
    async fn round_trip(&self, name: Name) -> Result<usize, Error> {
        let mut asked = Subscription::round_trip(&self.node, name);
        poll_fn(|cx| asked.poll_answered(cx)).await
    }
}

/// Awaits the cluster's answer for `timeout`, and a round trip more.
pub(super) async fn within<T>(
    node: &Node,
    timeout: Duration,
    answer: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let answer = node.runtime().timeout(timeout.saturating_add(ROUND_TRIP), answer).await;
    answer.unwrap_or_else(|| Err(node.why_no_view()))
}
