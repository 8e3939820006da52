//! The requests that the protocol takes from its own node, and the events that it gives back.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::{Member, NodeId};

use super::decision::Decision;
use crate::commit::deadlocks::{ChaseMessage, Vertex};
use crate::commit::message::{Failure, Finding, Operation, Reply, Work};
use crate::commit::{Heuristic, Outcome, Site};
use crate::{Attempt, TransactionId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Request {
    /// The flag says whether it [holds up its caller](Work::holds_up_caller).
    Begin(Attempt, bool),
    /// Has a node's store take steps. The answer is an [`Event::Answer`], unless another call comes first.
    Call {
        id: TransactionId,
        node: NodeId,
        steps: Vec<Operation>,
        timeout: Option<Duration>,
    },
    /// Commits a transaction with this work at each site. The answer is an [`Event::Answer`].
    Commit {
        id: TransactionId,
        sites: Vec<SiteWork>,
        timeout: Option<Duration>,
    },
    /// Aborts a transaction that hasn't been asked to commit.
    Abort(TransactionId),
    /// Asks how a transaction ended, for a user. The answer is an [`Event::Found`].
    Ask(TransactionId),
    /// Delivers a commit that is in the shared log.
    Adopt(TransactionId, Decision),
    /// From now on a peer may be silent for this long.
    SetTimeout(Duration),
    /// For edge chasing: choose victims by this rule from now on.
    SetVictim(crate::Victim),
    /// These nodes, and no others, have been removed from the cluster.
    Removed(BTreeSet<NodeId>),
    /// Commits or aborts a transaction that is in doubt here, at an operator's request. The answer is an
    /// [`Event::Synced`].
    Force(TransactionId, bool),
    /// Forgets a transaction's heuristic outcomes. Answered by an [`Event::Synced`].
    Repaired(TransactionId),
    /// Begins to shut down: aborts the undecided transactions, and gives an [`Event::Left`] once the decided
    /// ones have been delivered.
    Leave,
    Store(Report),
    /// The result of a [`Call`] to the outside participant with this name.
    Outside(String, Returned),
    /// The shared log has enrolled this incarnation of the node.
    Enrolled,
    /// The decision that stands in the shared log.
    LogDecided(TransactionId, Outcome),
    /// The shared log no longer knows whether this node's proposal to commit was accepted.
    LogForgot(TransactionId),
    /// The shared log takes no commit from this node whose id has a time up to this one, and has refused this one.
    LogRefused(TransactionId, u64),
    /// This node can't be enrolled, since the cluster has no shared log. The text says so.
    NoLog(String),
    /// A call to the shared log has failed for this reason, and is being repeated. If it proposed a commit,
    /// this has the id.
    LogFailed(Option<TransactionId>, String),
    /// For edge chasing: a message that the cluster locks have carried here from this node.
    Chase(NodeId, Box<ChaseMessage>),
    /// For edge chasing: this caller waits for a transaction's answer.
    Probe(Vertex),
}

/// One site's work in a commit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct SiteWork {
    pub(in crate::commit) site: Site,
    pub(in crate::commit) writes: bool,
    /// The steps that it hasn't been sent yet.
    pub(in crate::commit) steps: Vec<Operation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Event {
    /// The answer to a call or a commit, and the latest Lamport time that any store has shown.
    Answer(TransactionId, Reply, u64),
    Found(TransactionId, Finding),
    /// The oldest unanswered request of an operator is durable.
    Synced,
    Left,
    Store(Job),
    Outside(String, Call),
    Log(Proposal),
    /// From edge chasing: a message for the cluster locks to carry to this node.
    Chase(NodeId, Box<ChaseMessage>),
}

/// Something for this node's store to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Job {
    Work(Work),
    /// Commits a prepared branch. Once that is durable, it is acknowledged to the node, if one is given.
    Commit(TransactionId, Option<NodeId>),
    Abort(TransactionId),
    /// Calls off a commit in one phase if it can, and says whether there was one.
    Recall(TransactionId),
    /// Aborts the transaction whose wait has this number, to end a deadlock.
    Victim(u64, Failure),
    /// Syncs the decisions that have been waiting to share another write's sync.
    Flush,
    /// Forgets the older half of the receipts for commits in one phase.
    Forget,
}

/// What this node's store has done.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Report {
    Reply {
        id: TransactionId,
        call: u32,
        time: u64,
        reply: Reply,
    },
    Applied(TransactionId, NodeId),
    Recalled(TransactionId, Outcome),
    /// A branch has to wait for another transaction.
    Blocked,
}

/// A method of a [`Participant`](crate::commit::Participant).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Call {
    Prepare(TransactionId),
    CommitAlone(TransactionId),
    Decide(TransactionId, bool),
    /// Commits the work that has this local id.
    CommitChecked(TransactionId, String),
    Recall(TransactionId),
    List,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Returned {
    Reply(TransactionId, Reply),
    /// A vote to commit, with the participant's local id for the work.
    Prepared(TransactionId, String),
    /// The work had already ended the other way, or in an unknown way, when the decision came.
    Heuristic {
        id: TransactionId,
        commit: bool,
        found: Heuristic,
    },
    /// The result of a commit or an abort. `done` is false if the call failed.
    Decided {
        id: TransactionId,
        commit: bool,
        done: bool,
    },
    Recalled(TransactionId, Outcome),
    Listed(Option<Vec<TransactionId>>),
}

/// A method of a [`DecisionLog`](crate::commit::decision_log::DecisionLog).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Proposal {
    Enrol(Member),
    Commit(TransactionId, Decision),
    /// The flag says whether the transaction is known to have begun in this cluster.
    Abort(TransactionId, bool),
    Finish(TransactionId),
}
