//! One node's running two-phase commit, which its [`Coordinator`](super::Coordinator) and its transactions share.

use std::sync::Arc;
use std::time::Duration;

use entente_core::runtime::{Handle, may_block};
use entente_core::wait::{Answer, block_on};
use entente_core::{Member, Runner};

use super::deadlocks::{Bridge, Transactions};
use super::decision_log::DecisionLogCalls;
use super::host::CommitHost;
use super::message::Reply;
use super::outside_calls::OutsideCalls;
use super::protocol::Request;
use crate::ages::WallAges;
use crate::{Error, Store, TransactionId};

/// Closing waits at most this long for the transactions that are committing.
const LONGEST_CLOSE: Duration = Duration::from_secs(2);

/// The protocol with all that it drives. It closes when it is dropped.
pub(super) struct Service {
    pub(super) me: Member,
    pub(super) runner: Runner<Transactions, CommitHost>,
    pub(super) store: Store,
    pub(super) outside: Arc<OutsideCalls>,
    pub(super) decision_log: Option<Arc<DecisionLogCalls>>,
    pub(super) bridge: Bridge,
    pub(super) ages: WallAges,
    /// How long a peer may be silent.
    pub(super) timeout: Duration,
    /// Whether the user has left that timeout to the node, which takes it from the cluster's lease.
    pub(super) follows_lease: bool,
    pub(super) runtime: Handle,
}

impl Service {
    /// Makes a request whose answer the transaction's caller waits for. If it fails, nothing was done.
    pub(super) fn ask(&self, id: TransactionId, request: Request) -> Result<Answer<(Reply, u64)>, Error> {
        let asked = self.runner.turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.stopped.clone().map_or(Ok(()), Err)?;
            let answer = host.callers.insert(id, after);
            // This node's own store answers at once as a rule.
            if matches!(request, Request::Call { node, .. } if node == self.me.id) {
                turn.expect_more();
            }
            turn.request(request);
            Ok(answer)
        });
        asked.map_err(|error| self.store.explain(error))
    }

    /// Aborts a transaction that its caller has dropped.
    pub(super) fn abort(&self, id: TransactionId) {
        self.runner.turn(|turn| {
            turn.request(Request::Abort(id));
            let (host, after) = turn.host_and_after();
            host.callers.cancel(&id, after);
        });
    }

    /// Why a request got no answer.
    pub(super) fn why_stopped(&self) -> Error {
        self.store.explain(self.runner.turn(|turn| turn.host().stopped.clone()).unwrap_or(Error::Closed))
    }

    /// The error for a commit that got no answer, because the protocol has stopped. One that had not begun has
    /// surely aborted. Its caller must be told so now, since the log may have no record by which to say it later.
    pub(super) fn why_unanswered(&self, id: TransactionId) -> Error {
        match self.runner.turn(|turn| turn.protocol().two_phase.is_queued(id)) {
            true => self.why_stopped(),
            false => Error::Unknown { id, cause: self.why_stopped().to_string() },
        }
    }

    /// Aborts the open transactions, and begins no more. The answer comes once the others have ended.
    fn leave(&self) -> Option<Answer<()>> {
        self.runner.turn(|turn| {
            turn.is_running().then(|| {
                let (host, after) = turn.host_and_after();
                let left = host.await_left(after);
                turn.request(Request::Leave);
                left
            })
        })
    }

    /// Stops at once, without waiting for either log to be closed.
    pub(super) fn halt(&self) {
        self.runner.halt();
        self.store.begin_close();
    }

    /// Lets the commits that are under way end, stops, and waits until both logs are closed.
    pub(super) async fn close(&self) {
        if let Some(left) = self.leave() {
            self.runtime.timeout(self.timeout.min(LONGEST_CLOSE), left).await;
        }
        self.halt();
        self.runner.stopped().await;
        self.store.closed().await;
    }

    /// [Closes](Self::close), but waits for nothing on a thread that may not block.
    pub(super) fn close_from_this_thread(&self) {
        if may_block() {
            block_on(self.close());
        } else {
            drop(self.leave());
            self.halt();
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.close_from_this_thread();
    }
}
