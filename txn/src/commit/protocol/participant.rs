//! The participant's side: the branches that coordinators have on this node's store.
//!
//! Until its vote is sent, a branch may abort by itself, and does when its coordinator falls silent. After
//! that it never guesses. It asks the coordinator and, if that is no help, the other participants. One of
//! those that hasn't voted can abort and say so. One that has forgotten the transaction says nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::NodeId;

use super::interface::{Event, Job, Report};
use super::state::{BranchStage, Cx, OVERDUE, Timer, TwoPhase};
use crate::TransactionId;
use crate::commit::message::{Failure, Message, Reply, Then, Work};
use crate::commit::{Doubt, Outcome, Site};

/// The most branches that a store has open or prepared for coordinators.
const MAX_BRANCHES: usize = 1 << 16;
/// How long a commit waits to share another write's sync before it gets its own. That delays only its
/// acknowledgement.
const FLUSH_DELAY: Duration = Duration::from_millis(10);

fn refuse(id: TransactionId, failure: Failure, cx: &mut Cx<'_>) {
    cx.send_now(id.origin.id, Message::Reply { id, call: 0, time: 0, reply: failure.into() });
}

impl TwoPhase {
    pub(super) fn on_work(&mut self, from: NodeId, work: Work, cx: &mut Cx<'_>) {
        let (id, me, ours, theirs) = (work.attempt.id, cx.id(), self.config.concurrency, work.concurrency);
        let refusal = match self.local.branches.get(&id) {
            _ if from != id.origin.id => return,
            // A prepared branch could never learn its outcome once the client is gone.
            None | Some(BranchStage::Open)
                if from.is_client() && self.config.log.is_none() && matches!(work.then, Then::Prepare(_)) =>
            {
                self.learn(id, false, None, cx);
                Some(Failure::Invalid(format!(
                    "node {me} can't reach the replicated store, so a client can write there only in one phase"
                )))
            }
            Some(BranchStage::Open) => None,
            Some(_) => return,
            None if work.call > 0 || self.local.aborted.has(id) => {
                Some(Failure::interrupted(me, "it has given up on the transaction, or restarted"))
            }
            None if ours != theirs && !from.is_client() => Some(Failure::Invalid(format!(
                "the concurrency control is {ours:?} on node {me} but {theirs:?} on node {from}"
            ))),
            None if self.config.diskless => {
                Some(Failure::Invalid(format!("node {me} has no disk, and so no store")))
            }
            None if self.leaving => Some(Failure::at(me, "it is shutting down")),
            None if self.local.branches.len() >= MAX_BRANCHES => {
                Some(Failure::at(me, &format!("it has {MAX_BRANCHES} transactions open, which is the limit")))
            }
            None => None,
        };
        if let Some(failure) = refusal {
            return refuse(id, failure, cx);
        }
        let stage = match &work.then {
            Then::Reply => BranchStage::Open,
            Then::Prepare(stores) => BranchStage::Voting(stores.clone()),
            Then::Release => BranchStage::Voting(Vec::new()),
            Then::Commit => BranchStage::OnePhase,
        };
        self.local.branches.insert(id, stage);
        cx.emit_now(Event::Store(Job::Work(work)));
        self.keep_ticking(cx);
    }

    pub(super) fn on_report(&mut self, report: Report, cx: &mut Cx<'_>) {
        match report {
            Report::Reply { id, call, time, reply } => {
                // If the branch was aborted meanwhile, the store is about to hear so, and its vote must not
                // be sent.
                let Some(stage) = self.local.branches.get_mut(&id) else { return };
                match (&reply, &mut *stage) {
                    (Reply::Value(_) | Reply::Rows(..) | Reply::Done, _) => {}
                    (Reply::Prepared, BranchStage::Voting(stores)) => {
                        *stage = BranchStage::Prepared {
                            stores: std::mem::take(stores),
                            age: 0,
                            no_record: false,
                        };
                    }
                    (Reply::Failed(_), _) => self.drop_branch(id),
                    _ => drop(self.local.branches.remove(&id)),
                }
                cx.send_now(id.origin.id, Message::Reply { id, call, time, reply });
            }
            Report::Applied(id, to) => cx.send_now(to, Message::Ack(id)),
            Report::Recalled(id, outcome) => {
                if outcome == Outcome::Aborted && self.local.branches.get(&id) == Some(&BranchStage::OnePhase)
                {
                    self.drop_branch(id);
                }
                cx.send_now(id.origin.id, Message::Recalled(id, outcome));
            }
            Report::Blocked => {}
        }
    }

    fn drop_branch(&mut self, id: TransactionId) {
        self.local.branches.remove(&id);
        self.local.aborted.add(id);
    }

    /// Applies a decision. A commit for a branch that is gone is a repeat, and is acknowledged again.
    pub(super) fn learn(&mut self, id: TransactionId, commit: bool, ack: Option<NodeId>, cx: &mut Cx<'_>) {
        self.check_forced(id, commit, cx);
        match (commit, self.local.branches.get(&id)) {
            (_, Some(BranchStage::OnePhase)) | (true, Some(BranchStage::Open | BranchStage::Voting(_))) => {}
            (true, _) => {
                self.local.branches.remove(&id);
                self.local.committed.add(id);
                let job = Event::Store(Job::Commit(id, ack));
                // The coordinator stops repeating the commit once it is acknowledged. So if an operator had
                // wrongly forced an abort here, the record of that is synced first.
                if self.log.forced.get(&id).is_some_and(|forced| !forced.commit) {
                    cx.emit(job);
                } else {
                    cx.emit_now(job);
                }
                if !std::mem::replace(&mut self.local.flushing, true) {
                    cx.set_timer(Timer::Flush, FLUSH_DELAY);
                }
            }
            (false, Some(_)) => {
                self.drop_branch(id);
                cx.emit_now(Event::Store(Job::Abort(id)));
            }
            // The abort is remembered, so that a prepare that arrives after it is refused.
            (false, None) => self.local.aborted.add(id),
        }
    }

    pub(super) fn flush(&mut self, cx: &mut Cx<'_>) {
        self.local.flushing = false;
        cx.emit_now(Event::Store(Job::Flush));
    }

    /// Ends a prepared branch as an operator says, and returns whether there was one. That outcome is a
    /// guess, so it is not passed on to other participants.
    pub(super) fn force_branch(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) -> bool {
        let prepared = matches!(self.local.branches.get(&id), Some(BranchStage::Prepared { .. }));
        if prepared {
            self.local.branches.remove(&id);
            cx.emit_now(Event::Store(if commit { Job::Commit(id, None) } else { Job::Abort(id) }));
            cx.emit_now(Event::Store(Job::Flush));
        }
        prepared
    }

    fn abort_unvoted(&mut self, id: TransactionId, reason: &str, cx: &mut Cx<'_>) {
        match self.local.branches.get(&id) {
            Some(BranchStage::Open | BranchStage::Voting(_)) => {
                self.learn(id, false, None, cx);
                refuse(id, Failure::interrupted(cx.id(), reason), cx);
            }
            Some(BranchStage::Prepared { .. } | BranchStage::OnePhase) | None => {}
        }
    }

    /// Aborts those of a coordinator's branches that this node may still abort by itself.
    pub(super) fn abort_branches_of(&mut self, coordinator: NodeId, cx: &mut Cx<'_>) {
        let its = self.local.branches.iter().filter(|(id, _)| id.origin.id == coordinator);
        for (id, alone) in its.map(|(id, stage)| (*id, *stage == BranchStage::OnePhase)).collect::<Vec<_>>() {
            match alone {
                true => cx.emit_now(Event::Store(Job::Recall(id))),
                false => self.abort_unvoted(id, "it lost touch with the coordinator", cx),
            }
        }
    }

    pub(super) fn answer_as_participant(&mut self, to: NodeId, id: TransactionId, cx: &mut Cx<'_>) {
        if id.origin.id != cx.id() {
            self.abort_unvoted(id, "another participant lost touch with the coordinator", cx);
        }
        if self.local.committed.has(id) {
            cx.send_now(to, Message::Commit(id));
        } else if self.local.aborted.has(id) {
            cx.send_now(to, Message::Abort(id));
        }
    }

    pub(super) fn on_no_record(&mut self, from: NodeId, id: TransactionId) {
        if let Some(BranchStage::Prepared { no_record, .. }) = self.local.branches.get_mut(&id) {
            *no_record |= from == id.origin.id;
        }
    }

    /// Each overdue branch, with why it waits and the stores that take part.
    fn overdue(&self) -> impl Iterator<Item = (TransactionId, Doubt, &[NodeId])> {
        self.local.branches.iter().filter_map(|(id, stage)| match stage {
            BranchStage::Prepared { stores, age: OVERDUE.., no_record } => {
                let why = match no_record {
                    true => Doubt::NoRecord,
                    false if self.is_silent(id.origin.id) => Doubt::CoordinatorSilent,
                    false => Doubt::Undecided,
                };
                Some((*id, why, &stores[..]))
            }
            _ => None,
        })
    }

    /// Asks a peer that has just answered about every branch that it could settle.
    pub(super) fn inquire(&mut self, peer: NodeId, cx: &mut Cx<'_>) {
        for (id, why, stores) in self.overdue() {
            if peer == id.origin.id || (why != Doubt::Undecided && stores.contains(&peer)) {
                cx.send_now(peer, Message::Inquire(id));
            }
        }
    }

    pub(super) fn tick_branches(&mut self, peers: &mut BTreeSet<NodeId>, cx: &mut Cx<'_>) {
        let coordinators: BTreeSet<_> = self.local.branches.keys().map(|id| id.origin.id).collect();
        for coordinator in coordinators {
            if self.is_silent(coordinator) {
                self.abort_branches_of(coordinator, cx);
            }
        }
        for (id, stage) in &mut self.local.branches {
            peers.insert(id.origin.id);
            if let BranchStage::Prepared { age, .. } = stage {
                *age = OVERDUE.min(*age + 1);
            }
        }
        let mut orphans = Vec::new();
        for (id, _, stores) in self.overdue().filter(|(_, why, _)| *why != Doubt::Undecided) {
            peers.extend(stores.iter().filter(|&&store| store != cx.id()));
            orphans.push(id);
        }
        orphans.into_iter().for_each(|id| self.ask_log_to_abort(id, true, cx));
    }

    pub(super) fn doubts(&self, me: NodeId) -> impl Iterator<Item = (TransactionId, Site, Doubt)> {
        self.overdue().map(move |(id, why, _)| (id, me.into(), why))
    }
}
