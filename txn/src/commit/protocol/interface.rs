//! What the protocol hears from its own node, and what it tells it.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::{Member, NodeId};

use super::decision::Decision;
use crate::commit::message::{Finding, Reply, Step, Work};
use crate::commit::{Heuristic, Outcome, Site};
use crate::{Attempt, Reason, TransactionId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Request {
    Begin(Attempt),
    /// Has a node's store take steps. The answer is an [`Event::Answer`], unless another call comes first.
    Call {
        id: TransactionId,
        node: NodeId,
        steps: Vec<Step>,
        timeout: Option<Duration>,
    },
    /// Answered by an [`Event::Answer`].
    Commit {
        id: TransactionId,
        sites: Vec<SiteWork>,
        timeout: Option<Duration>,
    },
    /// Aborts a transaction that hasn't been asked to commit.
    Abort(TransactionId),
    /// Answered by an [`Event::Found`].
    Ask(TransactionId),
    /// Delivers a commit that is in the shared log.
    Adopt(TransactionId, Decision),
    /// These nodes have left the cluster for good.
    Removed(BTreeSet<NodeId>),
    /// Commits or aborts what is in doubt here, on an operator's word. Answered by an [`Event::Synced`].
    Force(TransactionId, bool),
    /// Forgets a transaction's heuristic outcomes. Answered by an [`Event::Synced`].
    Repaired(TransactionId),
    /// Aborts what is undecided, and says [`Event::Left`] once decisions have been passed on.
    Leave,
    Store(Report),
    /// What an outside participant made of a [`Call`].
    Outside(String, Returned),
    /// The shared log has enrolled this life.
    Enrolled,
    /// The decision that stands in the shared log.
    LogDecided(TransactionId, Outcome),
    /// The shared log no longer knows what came of our proposal to commit.
    LogForgot(TransactionId),
    /// A call to the shared log, perhaps to commit this, has failed for this reason. It is being repeated.
    LogFailed(Option<TransactionId>, String),
}

/// One site's share in a commit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct SiteWork {
    pub(in crate::commit) site: Site,
    pub(in crate::commit) writes: bool,
    /// Those that it hasn't been sent yet.
    pub(in crate::commit) steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Event {
    /// The end of a call or a commit, and the latest Lamport time that any store has shown.
    Answer(TransactionId, Reply, u64),
    Found(TransactionId, Finding),
    /// The oldest of an operator's requests that hasn't been answered is durable.
    Synced,
    Left,
    Store(Job),
    Outside(String, Call),
    Log(Proposal),
}

/// Something for this node's store to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Job {
    Work(Work),
    /// Commits a prepared branch. Once that is durable, the node is owed an acknowledgement.
    Commit(TransactionId, Option<NodeId>),
    Abort(TransactionId),
    /// Calls off a commit in one phase if it can, and says whether there was one.
    Recall(TransactionId),
    /// Aborts the transaction whose wait has this number, to end a deadlock.
    Victim(u64, Reason),
    /// Forces the decisions that have been waiting for another write to ride on.
    Flush,
    /// Ages the receipts.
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
    /// The work had ended otherwise when the commit, or the abort, came.
    Heuristic {
        id: TransactionId,
        commit: bool,
        found: Heuristic,
    },
    /// Whether the commit, or the abort, was carried out.
    Decided {
        id: TransactionId,
        commit: bool,
        done: bool,
    },
    Recalled(TransactionId, Outcome),
    Listed(Option<Vec<TransactionId>>),
}

/// A method of a [`DecisionLog`](crate::commit::DecisionLog).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Proposal {
    Enrol(Member),
    Commit(TransactionId, Decision),
    Abort(TransactionId),
    Finish(TransactionId),
}
