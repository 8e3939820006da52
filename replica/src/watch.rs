//! Following the changes to a range of keys.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_core::wait::block_on;
use entente_txn::Error;
use entente_txn::key::Span;
use entente_txn::writes::WriteSet;
use futures_util::FutureExt;

use crate::Replica;
use crate::desk::Pending;
use crate::protocol::{Answer, Ask};

/// The changes to a range of keys: every one, once, in the order of their commits.
///
/// It reads this node's copy, so it waits while the node is cut off and then catches up. To resume on
/// another node, or after a restart, begin a new watch after the last revision that you handled.
pub struct Watch {
    replica: Replica,
    span: Span,
    /// The last revision that was fetched.
    after: u64,
    fetched: VecDeque<(u64, Arc<WriteSet>)>,
    pending: Option<Pending>,
    alive: Arc<()>,
}

/// What one transaction wrote within a watched range.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The revision that it made.
    pub revision: u64,
    /// The keys in order, each with its new value, or `None` if it was deleted.
    pub writes: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// Why a watch can't go on. It never skips a change instead.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WatchError {
    /// The changes are older than the [history](crate::Builder::history) that is kept.
    #[error(
        "the changes after revision {after} are gone, and those after {oldest} are kept: \
         read the range again, and watch from that revision"
    )]
    Compacted {
        /// Where the watch stands.
        after: u64,
        /// The oldest revision that a watch can begin after.
        oldest: u64,
    },
    /// The replica has stopped.
    #[error(transparent)]
    Stopped(#[from] Error),
}

impl Watch {
    pub(crate) fn new(replica: Replica, span: Span, after: u64) -> Self {
        Self { replica, span, after, fetched: VecDeque::new(), pending: None, alive: Arc::default() }
    }

    /// Blocks until there is another change.
    pub fn wait(&mut self) -> Result<Change, WatchError> {
        block_on(self.wait_async())
    }

    /// [`wait`](Self::wait) as a future. Dropping it loses no change.
    pub async fn wait_async(&mut self) -> Result<Change, WatchError> {
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Change, WatchError>> {
        loop {
            if let Some((revision, writes)) = self.fetched.pop_front() {
                let within = writes.range(self.span.clone());
                let writes =
                    within.map(|(key, value)| (key.own().to_vec(), value.as_deref().map(<[u8]>::to_vec)));
                return Poll::Ready(Ok(Change { revision, writes: writes.collect() }));
            }
            let (after, span, watcher) = (self.after, self.span.clone(), Arc::downgrade(&self.alive));
            let pending =
                self.pending.get_or_insert_with(|| self.replica.ask(Ask::Changes { after, span, watcher }));
            let answer = ready!(pending.poll_unpin(cx));
            self.pending = None;
            match answer.unwrap_or(Err(Error::Closed))? {
                Answer::Changes(changes, seen) => (self.fetched, self.after) = (changes.into(), seen),
                Answer::Compacted(oldest) => {
                    return Poll::Ready(Err(WatchError::Compacted { after, oldest }));
                }
                _ => unreachable!("a watch is answered with changes"),
            }
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("range", &self.span).finish_non_exhaustive()
    }
}
