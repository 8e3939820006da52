//! Named elections, and observing who leads.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use entente_core::runtime::may_block;
use entente_core::wait::{Watch, Watcher, block_on};
use entente_core::{NodeId, Turn};
use entente_mutex_algos::Name;
use futures_util::Stream;

use super::campaign::{Term, campaign};
use super::guard::Leadership;
use super::host::KnownLeader;
use super::kind::LockKind;
use super::leader::Leader;
use super::subscription::Subscription;
use super::topic::Topic;
use crate::error::Error;
use crate::node::Node;
use crate::node::host::{NodeHost, Stack};

/// A post that one of those who campaign for it holds at a time. Among those with the highest
/// [priority](Self::priority), the first to get its lock wins.
///
/// ```
/// # let cluster = entente::Node::local_cluster(2)?;
/// let term = cluster[0].election("scheduler").campaign("10.0.0.1:80")?;
///
/// let mut observer = cluster[1].election("scheduler").observe()?;
/// let leader = observer.changed()?.expect("the first change is to a leader");
/// assert_eq!((leader.value(), leader.token()), ("10.0.0.1:80", term.token()));
///
/// term.resign();
/// assert_eq!(observer.changed()?, None);
/// # Ok::<(), entente::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Election {
    pub(super) node: Node,
    pub(super) name: String,
    pub(super) priority: u8,
}

/// Leaders.
impl Node {
    /// The election called `name`. It has nothing to do with the lock of that name.
    pub fn election(&self, name: &str) -> Election {
        Election { node: self.clone(), name: name.into(), priority: 0 }
    }

    /// The cluster's leader, as far as this node knows. It is this node only while its
    /// [`leadership`](Self::leadership) is valid.
    pub fn leader(&self) -> Option<NodeId> {
        // A tick first: after a pause, the lease may be over with no timer fired yet.
        self.runner().turn(|turn| {
            turn.tick();
            turn.host().locks.leader()
        })
    }

    /// Follows who leads the cluster.
    pub fn observe_leader(&self) -> Observer {
        Observer::new(self.runner().turn(|turn| turn.host().locks.leader.clone()), None)
    }

    /// This node's guard as the cluster's leader, if it has a valid one.
    pub fn leadership(&self) -> Option<Leadership> {
        let (token, lease) = self.runner().turn(|turn| turn.host().locks.leadership.get()).ok()??;
        Some(Leadership::new(token, lease)).filter(Leadership::is_valid)
    }

    /// Blocks until this node is the cluster's leader. A client never is, and gets an error.
    pub fn lead(&self) -> Result<Leadership, Error> {
        block_on(self.lead_async())
    }

    /// [`lead`](Self::lead) as a future.
    pub fn lead_async(&self) -> impl Future<Output = Result<Leadership, Error>> + Send + use<> {
        let leadership = self.runner().turn(|turn| {
            turn.tick();
            turn.host().locks.leadership.clone()
        });
        let elected = leadership.until(|leadership| leadership.clone().transpose());
        let is_client = self.is_client();
        async move {
            if is_client {
                return Err(Error::Invalid(
                    "a client never leads the cluster; campaign in an `election`".into(),
                ));
            }
            let (token, lease) = elected.await?;
            Ok(Leadership::new(token, lease))
        }
    }
}

impl Election {
    /// The most bytes that a campaign's value may have.
    pub const MAX_VALUE: usize = Topic::MAX_VALUE;

    /// Gives the campaigns that are made through this handle a priority, which is 0 unless set.
    ///
    /// A vacancy goes to the highest that is waiting, across failovers too. A leader is never deposed for a higher
    /// one, but it can [learn](Term::is_outranked) that one waits.
    #[must_use]
    pub fn priority(self, priority: u8) -> Self {
        Self { priority, ..self }
    }

    /// Blocks until this campaign has won. Observers are then shown `value`, such as an address.
    pub fn campaign(&self, value: &str) -> Result<Term, Error> {
        block_on(self.campaign_async(value))
    }

    /// Like [`campaign`](Self::campaign), but gives up after `timeout`.
    pub fn campaign_timeout(&self, value: &str, timeout: Duration) -> Result<Term, Error> {
        block_on(self.campaign_timeout_async(value, timeout))
    }

    /// [`campaign`](Self::campaign) as a future. Dropping it withdraws.
    pub fn campaign_async(&self, value: &str) -> impl Future<Output = Result<Term, Error>> + Send + use<> {
        campaign(self.clone(), value.into(), None)
    }

    /// [`campaign_timeout`](Self::campaign_timeout) as a future.
    pub fn campaign_timeout_async(
        &self,
        value: &str,
        timeout: Duration,
    ) -> impl Future<Output = Result<Term, Error>> + Send + use<> {
        campaign(self.clone(), value.into(), Some(timeout))
    }

    /// Who holds the post, as far as this node has heard.
    ///
    /// A member hears of every election, and answers at once. A client has to ask, so it blocks for a round
    /// trip, or for up to three leases if the cluster doesn't answer.
    pub fn leader(&self) -> Result<Option<Leader>, Error> {
        match (self.node.is_client(), may_block()) {
            (false, _) => self.heard_leader(),
            (true, true) => block_on(self.leader_async()),
            (true, false) => Err(Error::Invalid(
                "a client has to ask who holds a post, and may not block here: use `leader_async`".into(),
            )),
        }
    }

    /// [`leader`](Self::leader) as a future.
    pub async fn leader_async(&self) -> Result<Option<Leader>, Error> {
        let mut subscription = self.subscribe()?;
        if let Some(subscription) = &mut subscription {
            let answered = poll_fn(|cx| subscription.poll_answered(cx));
            let answered = self.node.runtime().timeout(3 * self.node.lease(), answered).await;
            answered.ok_or_else(|| self.node.why_no_view())??;
        }
        self.heard_leader()
    }

    /// Follows who holds the post.
    pub fn observe(&self) -> Result<Observer, Error> {
        let name = self.lock_name()?;
        let subscription = self.subscribe()?;
        let watch = self.node.runner().turn(|turn| {
            let current = known_leader(turn, &name);
            turn.host().locks.elections.get_or_insert(&name, current)
        });
        Ok(Observer::new(watch, subscription))
    }

    fn subscribe(&self) -> Result<Option<Subscription>, Error> {
        let name = self.lock_name()?;
        Ok(self.node.is_client().then(|| Subscription::new(&self.node, name)))
    }

    fn lock_name(&self) -> Result<Name, Error> {
        Ok(Name::in_space(LockKind::Election as u8, &self.name)?)
    }

    fn heard_leader(&self) -> KnownLeader {
        let name = self.lock_name()?;
        self.node.runner().turn(|turn| known_leader(turn, &name))
    }
}

fn known_leader(turn: &mut Turn<'_, Stack, NodeHost>, name: &Name) -> KnownLeader {
    turn.host().stopped.clone().map_or(Ok(()), Err)?;
    Ok(turn.protocol().service().announcement(name).cloned().map(Leader::of_election))
}

/// Follows who holds a post. It keeps no history: one that falls behind skips to the present.
///
/// It is also a [`Stream`], which ends after an error.
pub struct Observer {
    leader: Watcher<KnownLeader>,
    seen: Option<Leader>,
    /// It is dropped after `leader`, so that no watch outlives the news for it.
    subscription: Option<Subscription>,
    has_failed: bool,
}

impl Observer {
    fn new(leader: Arc<Watch<KnownLeader>>, subscription: Option<Subscription>) -> Self {
        Self { leader: Watcher::new(leader), seen: None, subscription, has_failed: false }
    }

    /// Blocks until the holder differs from the one that this last returned, and returns it. The
    /// first call returns as soon as there is any. `None` means that this node knows of none.
    pub fn changed(&mut self) -> Result<Option<Leader>, Error> {
        block_on(self.changed_async())
    }

    /// [`changed`](Self::changed) as a future. Dropping it loses nothing.
    pub async fn changed_async(&mut self) -> Result<Option<Leader>, Error> {
        poll_fn(|cx| self.poll_changed(cx)).await
    }

    fn poll_changed(&mut self, cx: &mut Context<'_>) -> Poll<KnownLeader> {
        if let Some(subscription) = &mut self.subscription {
            ready!(subscription.poll_answered(cx))?;
        }
        let is_news = |leader: &&KnownLeader| leader.as_ref().ok() != Some(&self.seen);
        self.seen = ready!(self.leader.poll(cx, |leader| Some(leader).filter(is_news).cloned()))?;
        Poll::Ready(Ok(self.seen.clone()))
    }
}

impl Stream for Observer {
    type Item = Result<Option<Leader>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        self.poll_changed(cx).map(|item| Some(item.inspect_err(|_| self.has_failed = true)))
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").field("seen", &self.seen).finish_non_exhaustive()
    }
}
