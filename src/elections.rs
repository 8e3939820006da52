//! Named elections, and observing who leads.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_core::{FencingToken, NodeId};
use entente_election::views;
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::Announcement;

use crate::acquire::Space;
use crate::desk::Post;
use crate::watch::{Watch, Watcher};
use crate::{Error, Guard, LockRequest, Node};

/// A post that one of those who campaign for it holds at a time. The first to get its lock wins.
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
    pub(crate) node: Node,
    pub(crate) name: String,
}

impl Election {
    /// The most bytes that a campaign's value may have.
    pub const MAX_VALUE: usize = 4096;

    fn request(&self, value: &str) -> LockRequest {
        let request = LockRequest::new(&self.node, Space::Election, &self.name);
        if value.len() > Self::MAX_VALUE {
            return request.refuse(format!(
                "a value of {} bytes is too long: the limit is {}",
                value.len(),
                Self::MAX_VALUE
            ));
        }
        request.with(|it| it.announce = Some(value.into()))
    }

    /// Blocks until this campaign has won. Observers are then shown `value`, such as an address.
    pub fn campaign(&self, value: &str) -> Result<Term, Error> {
        self.request(value).wait().map(Term)
    }

    /// Like [`campaign`](Self::campaign), but gives up after `timeout`.
    pub fn campaign_timeout(&self, value: &str, timeout: Duration) -> Result<Term, Error> {
        self.request(value).timeout(timeout).wait().map(Term)
    }

    /// [`campaign`](Self::campaign) as a future. Dropping it withdraws.
    pub fn campaign_async(&self, value: &str) -> impl Future<Output = Result<Term, Error>> + Send + use<> {
        let request = self.request(value);
        async move { request.await.map(Term) }
    }

    /// [`campaign_timeout`](Self::campaign_timeout) as a future.
    pub fn campaign_timeout_async(
        &self,
        value: &str,
        timeout: Duration,
    ) -> impl Future<Output = Result<Term, Error>> + Send + use<> {
        let request = self.request(value).timeout(timeout);
        async move { request.await.map(Term) }
    }

    /// Who holds the post, as far as this node has heard.
    pub fn leader(&self) -> Result<Option<Leader>, Error> {
        self.post()?.get()
    }

    /// Follows who holds the post.
    pub fn observe(&self) -> Result<Observer, Error> {
        self.post().map(Observer::new)
    }

    fn post(&self) -> Result<Arc<Watch<Post>>, Error> {
        let name = Name::in_space(Space::Election as u8, &self.name)?;
        Ok(self.node.runner().turn(|turn| {
            let current = turn.driver().protocol().service().announcement(&name).cloned();
            turn.host().post(&name, current)
        }))
    }
}

/// A won [`Election`]. It is a [`Guard`], and dropping it resigns.
#[derive(Debug)]
#[must_use = "dropping a term resigns"]
pub struct Term(Guard);

impl Term {
    /// Hands the post to the next who campaigns, as dropping does.
    pub fn resign(self) {}
}

impl Deref for Term {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.0
    }
}

/// The holder of a post, as a node has heard of it. The news may be old: only a guard proves anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    node: NodeId,
    token: FencingToken,
    value: Arc<str>,
}

impl Leader {
    /// Its node.
    pub fn node(&self) -> NodeId {
        self.node
    }

    /// The token of its term. For the cluster's own leader, a node that joined it later may show a
    /// higher token than the leader's guard has, though still lower than the next leader's.
    pub fn token(&self) -> FencingToken {
        self.token
    }

    /// The value that it campaigned with. The cluster's own leader has an empty one.
    pub fn value(&self) -> &str {
        &self.value
    }

    pub(crate) fn of_post(Announcement { node, token, text, .. }: Announcement) -> Self {
        Self { node, token, value: text }
    }

    pub(crate) fn of_cluster(leader: views::Leader) -> Self {
        Self { node: leader.id, token: leader.token, value: "".into() }
    }
}

/// Follows who holds a post. It keeps no history: one that falls behind skips to the present.
pub struct Observer {
    post: Watcher<Post>,
    seen: Option<Leader>,
}

impl Observer {
    pub(crate) fn new(post: Arc<Watch<Post>>) -> Self {
        Self { post: Watcher::new(post), seen: None }
    }

    /// Blocks until the holder differs from the one that this last returned, and returns it. The
    /// first call returns as soon as there is any. `None` means that this node knows of none.
    pub fn changed(&mut self) -> Result<Option<Leader>, Error> {
        block_on(self.changed_async())
    }

    /// [`changed`](Self::changed) as a future. Dropping it loses nothing.
    pub async fn changed_async(&mut self) -> Result<Option<Leader>, Error> {
        let is_news = |post: &&Post| post.as_ref().ok() != Some(&self.seen);
        self.seen = poll_fn(|cx| self.post.poll(cx, |post| Some(post).filter(is_news).cloned())).await?;
        Ok(self.seen.clone())
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").field("seen", &self.seen).finish_non_exhaustive()
    }
}
