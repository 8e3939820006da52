//! The log of decisions that nodes share, and the protocol's calls to it.

use std::sync::Arc;
use std::time::Duration;

use entente_core::Member;
use entente_core::runtime::{Handle, TaskKind};

use super::message::Finding;
use super::outcome::Outcome;
use super::participant::Fault;
use super::protocol::{Proposal, Request};
use super::requester::Requester;
use super::tasks::{BoxedCall, catching, spawn};
use crate::{Conflict, Error, TransactionId};

/// The pause before a call that has failed is repeated.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A log of decisions that all nodes share, so that a transaction can end without its coordinator.
///
/// The first decision for an id stands, and every call answers with the one that stands. Calls are repeated
/// after an error. They share a thread with other tasks, and so must never block.
///
/// On a node that has no copy of the log, a call fails with [`Error::Invalid`] if the cluster has no such log.
pub trait DecisionLog: Send + Sync + 'static {
    /// Records that this incarnation of a coordinator keeps its decisions here. For the ids of an incarnation
    /// that isn't enrolled, `abort` must write nothing and answer `Unknown`, unless they are a client's and ours.
    fn enrol(&self, coordinator: Member) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Proposes to commit. `note` is kept for whichever node adopts the commit, to deliver it in its
    /// coordinator's place. `Unknown` says that an earlier call for the id may have stood, and has been forgotten.
    /// [`Conflict::TooOld`] says that it has aborted, and which ids the log still takes.
    fn commit(&self, id: TransactionId, note: &[u8]) -> impl Future<Output = Result<Outcome, Fault>> + Send;

    /// Proposes to abort. Once that has stood, no later `commit` may, however late. `is_ours` says that the
    /// transaction is known to have begun in this cluster.
    fn abort(&self, id: TransactionId, is_ours: bool) -> impl Future<Output = Result<Outcome, Fault>> + Send;

    /// The decision, if there is one.
    fn look_up(&self, id: TransactionId) -> impl Future<Output = Result<Outcome, Fault>> + Send;

    /// Says that every site has the commit, so it need only be kept for users who ask. This call is not
    /// repeated: have some node adopt the commits that stay unfinished.
    fn finish(&self, id: TransactionId) -> impl Future<Output = Result<(), Fault>> + Send;
}

/// A [`DecisionLog`] of any type.
pub(super) trait AnyDecisionLog: Send + Sync {
    /// Makes the call for `proposal`, and gives the request that tells the protocol its result.
    fn propose<'a>(&'a self, proposal: &'a Proposal) -> BoxedCall<'a, Option<Request>>;

    /// Finds the outcome of a transaction of which its coordinator could only say `finding`.
    fn find(&self, id: TransactionId, finding: Finding) -> BoxedCall<'_, Outcome>;
}

impl<L: DecisionLog> AnyDecisionLog for L {
    fn propose<'a>(&'a self, proposal: &'a Proposal) -> BoxedCall<'a, Option<Request>> {
        Box::pin(async move {
            Ok(match proposal {
                Proposal::Enrol(me) => self.enrol(*me).await.map(|()| Some(Request::Enrolled))?,
                Proposal::Commit(id, decision) => Some(match self.commit(*id, &decision.to_note()).await? {
                    Outcome::Unknown => Request::LogForgot(*id),
                    outcome => Request::LogDecided(*id, outcome),
                }),
                Proposal::Abort(id, is_ours) => {
                    Some(Request::LogDecided(*id, self.abort(*id, *is_ours).await?))
                }
                Proposal::Finish(id) => {
                    drop(catching(*id, self.finish(*id)).await);
                    None
                }
            })
        })
    }

    fn find(&self, id: TransactionId, finding: Finding) -> BoxedCall<'_, Outcome> {
        Box::pin(async move {
            // The abort shuts out a commit that is still on its way. Its own answer won't do for a user, since
            // it is also `Aborted` for a commit that the log has forgotten.
            if finding == Finding::UpToTheLog {
                self.abort(id, false).await?;
            }
            self.look_up(id).await
        })
    }
}

/// What the protocol is told of a fault that a repeat of the call would not mend.
fn refusal(proposal: &Proposal, fault: &Fault) -> Option<Request> {
    match (proposal, fault.downcast_ref()?) {
        (Proposal::Enrol(_), Error::Invalid(why)) => Some(Request::NoLog(why.clone())),
        (Proposal::Abort(id, _), Error::Invalid(_)) => Some(Request::LogDecided(*id, Outcome::Unknown)),
        (Proposal::Commit(id, _), Error::Conflict(conflict))
            if let Conflict::TooOld { time } = **conflict =>
        {
            Some(Request::LogRefused(*id, time))
        }
        _ => None,
    }
}

/// Makes the protocol's calls to the shared log. Each is a task that holds no thread while it waits.
pub(super) struct DecisionLogCalls {
    pub(super) log: Arc<dyn AnyDecisionLog>,
    pub(super) requester: Requester,
    pub(super) runtime: Handle,
}

impl DecisionLogCalls {
    /// Repeats the call for `proposal` until it succeeds or the protocol stops.
    pub(super) fn propose(self: Arc<Self>, proposal: Proposal) {
        spawn(&self.runtime.clone(), TaskKind::Quick, async move {
            while self.requester.is_running() {
                let fault = match catching(TransactionId::ZERO, self.log.propose(&proposal)).await {
                    Ok(result) => {
                        self.requester.request(result);
                        return;
                    }
                    Err(fault) if let Some(refusal) = refusal(&proposal, &fault) => {
                        self.requester.request([refusal]);
                        return;
                    }
                    Err(fault) => fault.to_string(),
                };
                tracing::debug!(?proposal, fault, "the log of decisions will be tried again");
                let id = if let Proposal::Commit(id, _) = proposal { Some(id) } else { None };
                self.requester.request([Request::LogFailed(id, fault)]);
                self.runtime.sleep(RETRY_PAUSE).await;
            }
        });
    }

    /// Asks the log for an outcome that the transaction's coordinator couldn't give.
    pub(super) async fn find(&self, id: TransactionId, finding: Finding) -> Outcome {
        catching(id, self.log.find(id, finding)).await.unwrap_or(Outcome::Unknown)
    }
}
