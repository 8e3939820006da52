//! Following the changes to a range of keys.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_core::wait::block_on;
use entente_txn::Error;
use entente_txn::internal::{Span, WriteSet};
use futures_util::{FutureExt, Stream};

use crate::host::PendingResponse;
use crate::instance::Instance;
use crate::protocol::{Advance, Cursor, Request, Response};

/// The changes to a range of keys: every one, once, in the order of their commits.
///
/// It reads this node's copy, so it waits while the node is cut off and then catches up. On a node with no copy it
/// reads a voter's, and goes on at another if that one fails. To resume on
/// another node, or after a restart, begin a new watch after the last revision that you handled.
///
/// It is also a [`Stream`], which ends after an error.
pub struct Watch {
    instance: Arc<Instance>,
    /// It stands after the last revision that was fetched.
    cursor: Cursor,
    fetched: VecDeque<(u64, Arc<WriteSet>)>,
    pending: Option<PendingResponse>,
    /// A watch that was refused stays so, even if the store reaches its revision later.
    refusal: Option<WatchError>,
    /// Whether it has given an error as a stream.
    pub(crate) has_failed: bool,
    /// The protocol drops a request for changes once this is gone.
    _alive: Arc<()>,
}

/// What one transaction wrote within a watched range.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change<K = Vec<u8>, V = Vec<u8>> {
    /// The revision that it made.
    pub revision: u64,
    /// The keys in order, each with its new value, or `None` if it was deleted.
    pub writes: Vec<(K, Option<V>)>,
}

/// Why a watch can't go on. It never skips a change instead.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WatchError {
    /// The store doesn't have the changes after the watch's revision. Either that is older than the
    /// [history](crate::Builder::history) that is kept, or it is not from this store at all: it is from the
    /// other side of a [restore](crate::Builder::restore), or the store has never reached it.
    #[error("{}: read the range again, and watch from that revision", why_compacted(*after, *oldest))]
    Compacted {
        /// Where the watch stands.
        after: u64,
        /// The oldest revision that a watch can begin after.
        oldest: u64,
    },
    /// A change doesn't fit the types of a [`TableWatch`](crate::TableWatch), which stays before it. To pass
    /// it by, begin a new watch after its revision.
    #[error("the change at revision {revision} can't be read: {cause}")]
    #[non_exhaustive]
    Unreadable {
        /// The revision that the change made.
        revision: u64,
        /// The table, the key, and what doesn't fit.
        cause: Error,
    },
    /// The replica has stopped. Or this node has no copy, and either the cluster has no store or the node has
    /// too many watches.
    #[error(transparent)]
    Stopped(#[from] Error),
}

fn why_compacted(after: u64, oldest: u64) -> String {
    if after < oldest {
        format!(
            "revision {after} is too old or from before a restore, and only the changes after {oldest} are kept"
        )
    } else {
        format!("this store has never reached revision {after}, which may be from another restore or cluster")
    }
}

impl Watch {
    /// It asks at once, so that its revision is checked before later writes can bring the store up to it.
    pub(crate) fn new(instance: Arc<Instance>, span: Span, after: u64) -> Self {
        let alive = Arc::default();
        let cursor = Cursor { after, span, watch: Arc::downgrade(&alive), told: None };
        let pending = Some(instance.request(Request::Changes(cursor.clone())));
        Self {
            instance,
            cursor,
            fetched: VecDeque::new(),
            pending,
            refusal: None,
            has_failed: false,
            _alive: alive,
        }
    }

    /// Blocks until there is another change.
    pub fn wait(&mut self) -> Result<Change, WatchError> {
        block_on(self.wait_async())
    }

    /// [`wait`](Self::wait) as a future. Dropping it loses no change.
    pub async fn wait_async(&mut self) -> Result<Change, WatchError> {
        poll_fn(|cx| self.poll(cx)).await
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Change, WatchError>> {
        loop {
            self.refusal.clone().map_or(Ok(()), Err)?;
            if let Some((revision, writes)) = self.fetched.pop_front() {
                let within = writes.range(self.cursor.span.clone());
                let writes =
                    within.map(|(key, value)| (key.own().to_vec(), value.as_deref().map(<[u8]>::to_vec)));
                return Poll::Ready(Ok(Change { revision, writes: writes.collect() }));
            }
            let pending = self
                .pending
                .get_or_insert_with(|| self.instance.request(Request::Changes(self.cursor.clone())));
            let response = ready!(pending.poll_unpin(cx));
            self.pending = None;
            match response.unwrap_or(Err(Error::Closed))? {
                Response::Changes(Advance::Changes { changes, seen }) => {
                    (self.fetched, self.cursor.after) = (changes.into(), seen);
                }
                Response::Changes(Advance::Compacted { oldest }) => {
                    self.refusal = Some(WatchError::Compacted { after: self.cursor.after, oldest });
                }
                _ => unreachable!("a watch is answered with changes"),
            }
        }
    }
}

impl Stream for Watch {
    type Item = Result<Change, WatchError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        self.poll(cx).map(|item| Some(item.inspect_err(|_| self.has_failed = true)))
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("range", &self.cursor.span).finish_non_exhaustive()
    }
}
