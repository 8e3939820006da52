//! What every member says of itself, and settling its transactions from elsewhere.

use std::collections::BTreeMap;

use entente_core::NodeId;
use entente_core::wait::block_on;
use entente_txn::TransactionId;
use entente_txn::commit::{HeuristicOutcome, InDoubt, Outcome};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::calls::{ANSWER_TIMEOUT, Call, RELAY_TIMEOUT};
use crate::Declined;
use crate::error::Error;
use crate::node::Node;

/// What the members of a cluster say of themselves. See [`Node::cluster_status`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Those that answered, in order of id.
    pub members: Vec<MemberStatus>,
    /// The voters, and the members of any view, that didn't.
    pub silent: Vec<NodeId>,
}

/// The part of a member's [`Status`](crate::Status) that others can ask for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberStatus {
    /// The member.
    pub id: NodeId,
    /// Its [process](crate::Builder::process_name).
    pub process: String,
    /// The version of Entente that it runs.
    pub version: String,
    /// Where it says that it can be reached.
    pub address: Option<String>,
    /// The id of its cluster, once it has been in a view.
    pub cluster: Option<String>,
    /// Whether it has a vote, as far as it knows.
    pub votes: bool,
    /// Whether it is [ready](Node::readiness).
    pub ready: bool,
    /// The cluster's leader, as far as it knows.
    pub leader: Option<NodeId>,
    /// The highest epoch that it has accepted.
    pub epoch: u64,
    /// The members of the view that it runs in.
    pub view: Vec<NodeId>,
    /// How many clients' sessions it backs.
    pub sessions: usize,
    /// Its copy of the replicated store, if it keeps one.
    pub replica: Option<CopyStatus>,
    /// Its branches of transactions that are overdue for a decision: the first 1,000.
    pub in_doubt: Vec<InDoubt>,
    /// The transactions that it has found to be half done: the first 1,000.
    pub heuristic_outcomes: Vec<HeuristicOutcome>,
    /// Its status in one line.
    pub summary: String,
}

/// How far a member's copy of the replicated store has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CopyStatus {
    /// The store's leader, unless it is silent.
    pub leader: Option<NodeId>,
    /// Whether this copy has a vote.
    pub votes: bool,
    /// Its revision.
    pub revision: u64,
    /// The size of its data in bytes.
    pub size: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum MemberCall {
    Status,
    Force(TransactionId, Outcome),
    Forget(TransactionId),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum MemberAnswer {
    Status(Box<MemberStatus>),
    Done(Result<(), String>),
}

/// The whole cluster.
impl Node {
    /// Asks every member for its status. It needs no leader and no majority, and takes a second more if one is silent.
    ///
    /// It fails only if this node has stopped, or has reached no member yet.
    pub fn cluster_status(&self) -> Result<ClusterStatus, Error> {
        block_on(self.cluster_status_async())
    }

    /// [`cluster_status`](Self::cluster_status) as a future.
    pub async fn cluster_status_async(&self) -> Result<ClusterStatus, Error> {
        // A client has no link to a member without a vote, so each of those is asked through a voter in its view.
        let first = self.members().voters.into_iter().chain((!self.is_client()).then(|| self.id()));
        let (mut next, mut answers) = (BTreeMap::from_iter(first.map(|id| (id, id))), BTreeMap::new());
        for timeout in [ANSWER_TIMEOUT, RELAY_TIMEOUT] {
            let calls = next.iter().map(async |(&member, &through)| {
                match self.call(through, &Call::Member(member, MemberCall::Status), timeout).await {
                    Some(Some(MemberAnswer::Status(status))) if status.id == member => {
                        (member, Some(*status))
                    }
                    _ => (member, None),
                }
            });
            answers.extend(join_all(Vec::from_iter(calls)).await);
            let named =
                answers.values().flatten().flat_map(|it| it.view.iter().map(|member| (*member, it.id)));
            next = named.filter(|(member, _)| !answers.contains_key(member)).collect();
        }
        let silent = answers.iter().filter(|(_, answer)| answer.is_none()).map(|(id, _)| *id).collect();
        let members: Vec<_> = answers.into_values().flatten().collect();
        if members.is_empty() { Err(self.why_no_view()) } else { Ok(ClusterStatus { members, silent }) }
    }

    /// Has a member [force the outcome](entente_txn::commit::Coordinator::force_outcome_dangerously) of a transaction
    /// that is in doubt there. **A wrong outcome leaves the transaction half done.** Members and operators may ask.
    ///
    /// After [`Declined::Unconfirmed`] the request may still take effect, when the member is next reached.
    pub fn force_outcome_at_dangerously(
        &self,
        member: impl Into<NodeId>,
        id: TransactionId,
        outcome: Outcome,
    ) -> Result<(), Error> {
        block_on(self.force_outcome_at_dangerously_async(member, id, outcome))
    }

    /// [`force_outcome_at_dangerously`](Self::force_outcome_at_dangerously) as a future.
    pub async fn force_outcome_at_dangerously_async(
        &self,
        member: impl Into<NodeId>,
        id: TransactionId,
        outcome: Outcome,
    ) -> Result<(), Error> {
        self.settle_at(member.into(), MemberCall::Force(id, outcome)).await
    }

    /// Has a member [forget a heuristic outcome](entente_txn::commit::Coordinator::forget_heuristic_outcome) that has
    /// been repaired. Members and operators may ask.
    pub fn forget_heuristic_outcome_at(
        &self,
        member: impl Into<NodeId>,
        id: TransactionId,
    ) -> Result<(), Error> {
        block_on(self.forget_heuristic_outcome_at_async(member, id))
    }

    /// [`forget_heuristic_outcome_at`](Self::forget_heuristic_outcome_at) as a future.
    pub async fn forget_heuristic_outcome_at_async(
        &self,
        member: impl Into<NodeId>,
        id: TransactionId,
    ) -> Result<(), Error> {
        self.settle_at(member.into(), MemberCall::Forget(id)).await
    }

    /// The highest epoch that the leader has accepted.
    #[cfg(feature = "replica")]
    pub(crate) async fn leaders_epoch(&self) -> Result<u64, Error> {
        match self.call_leader(|leader| Call::Member(leader, MemberCall::Status)).await? {
            MemberAnswer::Status(status) => Ok(status.epoch),
            MemberAnswer::Done(_) => Err(Error::NoLeader),
        }
    }

    async fn settle_at(&self, member: NodeId, call: MemberCall) -> Result<(), Error> {
        self.check_right_to("settle a transaction")?;
        let through =
            if self.members().voters.contains(&member) { member } else { self.await_leader().await? };
        match self.call(through, &Call::Member(member, call), 2 * RELAY_TIMEOUT).await {
            Some(Some(MemberAnswer::Done(done))) => done.map_err(Error::Invalid),
            _ => Err(Declined::Unconfirmed.into()),
        }
    }

    pub(super) async fn serve_member_call(&self, member: NodeId, call: MemberCall) -> Option<MemberAnswer> {
        let done = match call {
            _ if self.is_client() || member.is_client() => return None,
            _ if member != self.id() => {
                let timeout = if matches!(call, MemberCall::Status) { ANSWER_TIMEOUT } else { RELAY_TIMEOUT };
                return self.call(member, &Call::Member(member, call), timeout).await?;
            }
            MemberCall::Status => return Some(MemberAnswer::Status(Box::new(self.member_status()))),
            MemberCall::Force(id, outcome) => {
                self.coordinator().force_outcome_dangerously_async(id, outcome).await
            }
            MemberCall::Forget(id) => self.coordinator().forget_heuristic_outcome_async(id).await,
        };
        Some(MemberAnswer::Done(done.map_err(|error| error.to_string())))
    }

    fn member_status(&self) -> MemberStatus {
        let status = self.status_without_claims();
        MemberStatus {
            id: status.id,
            process: self.parts().process.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            address: self.parts().address.clone(),
            cluster: status.cluster,
            votes: status.voters.contains(&status.id),
            ready: status.ready,
            leader: status.leader,
            epoch: self.runner().turn(|turn| turn.protocol().epoch()),
            view: status.view.iter().flat_map(|view| view.ids()).collect(),
            sessions: status.sessions,
            replica: cfg_select! {
                feature = "replica" => {
                    status.replica.filter(|it| it.has_copy).map(|it| CopyStatus {
                        leader: it.leader,
                        votes: it.votes,
                        revision: it.revision,
                        size: it.size,
                    })
                }
                _ => { None }
            },
            in_doubt: status.in_doubt,
            heuristic_outcomes: status.heuristic_outcomes,
            summary: status.summary,
        }
    }
}
