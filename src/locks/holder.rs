//! Who holds the keys of a topic, and following that.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use entente_core::wait::{Watcher, block_on};
use entente_core::{FencingToken, NodeId};
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::Announcement;
use futures_util::Stream;

use super::subscription::Subscription;
use crate::error::Error;
use crate::node::Node;

/// A member of a [`Group`](crate::Group), or the holder of a key of any [`Topic`](crate::Topic). The news may be
/// old: only a guard proves anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    name: Name,
    node: NodeId,
    token: FencingToken,
    value: Arc<str>,
}

impl Holder {
    /// Its key. A member of a group has a random one, which lasts until it leaves.
    pub fn key(&self) -> &str {
        self.name.topic_and_key().map_or("", |(_, key)| key)
    }

    /// Its node.
    pub fn node(&self) -> NodeId {
        self.node
    }

    /// The token of its guard.
    pub fn token(&self) -> FencingToken {
        self.token
    }

    /// The value that it shows.
    pub fn value(&self) -> &str {
        &self.value
    }
}

/// Follows the members of a group, or the holders in a topic. It is also a [`Stream`], which ends after an error.
///
/// It keeps no history: one that falls behind skips to the present. While its node is cut off, or the cluster has
/// no leader, it reports no change.
pub struct TopicObserver {
    changes: Watcher<u64>,
    subscription: Subscription,
    /// The count of changes when it last looked.
    looked_at: Option<u64>,
    seen: Option<Vec<Holder>>,
    has_failed: bool,
}

impl TopicObserver {
    pub(super) fn new(node: &Node, topic: Name) -> Self {
        let changes =
            Watcher::new(node.runner().turn(|turn| turn.host().locks.topics.get_or_insert(&topic, 0)));
        Self {
            changes,
            subscription: Subscription::new(node, topic),
            looked_at: None,
            seen: None,
            has_failed: false,
        }
    }

    /// Blocks until the holders differ from those that this last returned, and returns them, the oldest first. The
    /// first call returns as soon as the cluster has answered, even if there are none.
    pub fn changed(&mut self) -> Result<Vec<Holder>, Error> {
        block_on(self.changed_async())
    }

    /// [`changed`](Self::changed) as a future. Dropping it loses nothing.
    pub async fn changed_async(&mut self) -> Result<Vec<Holder>, Error> {
        poll_fn(|cx| self.poll_changed(cx)).await
    }

    fn poll_changed(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Holder>, Error>> {
        ready!(self.subscription.poll_answered(cx))?;
        loop {
            let changes = ready!(
                self.changes.poll(cx, |changes| Some(*changes).filter(|it| self.looked_at != Some(*it)))
            );
            let holders = self.holders()?;
            self.looked_at = Some(changes);
            if self.seen.as_ref() != Some(&holders) {
                return Poll::Ready(Ok(self.seen.insert(holders).clone()));
            }
        }
    }

    /// Whether the cluster has refused to tell it anything. Nobody may be waiting for a change.
    pub(super) fn is_refused(&mut self) -> bool {
        matches!(
            self.subscription.poll_answered(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Err(_))
        )
    }

    /// The holders as this node last heard of them.
    pub(super) fn holders(&self) -> Result<Vec<Holder>, Error> {
        let known = self.subscription.runner.turn(|turn| {
            turn.host().stopped.clone().map_or(Ok(()), Err)?;
            let all = turn.protocol().service().announcements(&self.subscription.name);
            let holder = |(name, it): (&Name, &Announcement)| Holder {
                name: name.clone(),
                node: it.node,
                token: it.token,
                value: it.text.clone(),
            };
            Ok(Vec::from_iter(all.map(holder)))
        });
        let mut holders = known.unwrap_or(Err(Error::ShutDown))?;
        holders.sort_by_key(Holder::token);
        Ok(holders)
    }
}

impl Stream for TopicObserver {
    type Item = Result<Vec<Holder>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        self.poll_changed(cx).map(|item| Some(item.inspect_err(|_| self.has_failed = true)))
    }
}

impl fmt::Debug for TopicObserver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicObserver").field("seen", &self.seen).finish_non_exhaustive()
    }
}
