//! Taking part, for this node's store.
//!
//! Until its vote leaves, a branch may abort by itself, and does when its coordinator falls silent. After
//! that it never guesses. It asks the coordinator and, if that is no help, the other participants. One of
//! those that hasn't voted can abort and say so; one that has forgotten says nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;

use super::{Cx, Event, Job, OVERDUE, Report, Timer, TwoPhase, flawed};
use crate::TransactionId;
use crate::commit::message::{Failure, Message, Reply, Then, Work};
use crate::commit::{Doubt, Outcome, Site};
use crate::ledger::Ledger;

/// The most branches that a store has open or prepared for coordinators.
const MAX_BRANCHES: usize = 1 << 16;
/// How long a commit waits for another write to take it to the disk. Only its acknowledgement waits too.
const FLUSH_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Cohort {
    pub(super) branches: BTreeMap<TransactionId, Held>,
    /// Recent outcomes, for other participants that ask.
    pub(super) committed: Ledger,
    aborted: Ledger,
    flushing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Held {
    Open,
    /// With the stores that take part.
    Voting(Vec<NodeId>),
    Alone,
    Prepared {
        stores: Vec<NodeId>,
        age: u8,
        no_record: bool,
    },
}

impl Cohort {
    pub(super) fn new(prepared: impl IntoIterator<Item = (TransactionId, Vec<NodeId>)>) -> Self {
        let held = |(id, stores)| (id, Held::Prepared { stores, age: OVERDUE, no_record: false });
        Self { branches: prepared.into_iter().map(held).collect(), ..Self::default() }
    }

    pub(super) fn forget(&mut self) {
        self.committed.age();
        self.aborted.age();
    }
}

fn refuse(id: TransactionId, failure: Failure, cx: &mut Cx<'_>) {
    cx.send_now(id.origin.id, Message::Reply { id, call: 0, time: 0, reply: failure.into() });
}

impl TwoPhase {
    pub(super) fn on_work(&mut self, from: NodeId, work: Work, cx: &mut Cx<'_>) {
        let (id, me, ours, theirs) = (work.attempt.id, cx.id(), self.config.concurrency, work.concurrency);
        let refusal = match self.cohort.branches.get(&id) {
            _ if from != id.origin.id => return,
            Some(Held::Open) => None,
            Some(_) => return,
            None if work.call > 0 || self.cohort.aborted.has(id) => {
                Some(Failure::interrupted(me, "it has given up on the transaction, or restarted"))
            }
            None if ours != theirs => Some(Failure::Invalid(format!(
                "the concurrency control is {ours:?} on node {me} but {theirs:?} on node {from}"
            ))),
            None if self.config.diskless => {
                Some(Failure::Invalid(format!("node {me} has no disk, and so no store")))
            }
            None if self.leaving => Some(Failure::at(me, "it is shutting down")),
            None if self.cohort.branches.len() >= MAX_BRANCHES => {
                Some(Failure::at(me, &format!("it has {MAX_BRANCHES} transactions open, which is the limit")))
            }
            None => None,
        };
        if let Some(failure) = refusal {
            return refuse(id, failure, cx);
        }
        let held = match &work.then {
            Then::Reply => Held::Open,
            Then::Prepare(stores) => Held::Voting(stores.clone()),
            Then::Release => Held::Voting(Vec::new()),
            Then::Commit => Held::Alone,
        };
        self.cohort.branches.insert(id, held);
        cx.emit_now(Event::Store(Job::Work(work)));
        self.keep_ticking(cx);
    }

    pub(super) fn on_report(&mut self, report: Report, cx: &mut Cx<'_>) {
        match report {
            Report::Reply { id, call, time, reply } => {
                // If it was aborted meanwhile, the store is about to hear so, and its vote must not leave.
                let Some(held) = self.cohort.branches.get_mut(&id) else { return };
                match (&reply, &mut *held) {
                    (Reply::Value(_) | Reply::Rows(..) | Reply::Done, _) => {}
                    (Reply::Prepared, Held::Voting(stores)) => {
                        *held = Held::Prepared { stores: std::mem::take(stores), age: 0, no_record: false };
                    }
                    (Reply::Failed(_), _) => self.drop_branch(id),
                    _ => drop(self.cohort.branches.remove(&id)),
                }
                cx.send_now(id.origin.id, Message::Reply { id, call, time, reply });
            }
            Report::Applied(id, to) => cx.send_now(to, Message::Ack(id)),
            Report::Recalled(id, outcome) => {
                if outcome == Outcome::Aborted && self.cohort.branches.get(&id) == Some(&Held::Alone) {
                    self.drop_branch(id);
                }
                cx.send_now(id.origin.id, Message::Recalled(id, outcome));
            }
            Report::Blocked => {}
        }
    }

    fn drop_branch(&mut self, id: TransactionId) {
        self.cohort.branches.remove(&id);
        self.cohort.aborted.add(id);
    }

    /// Applies a decision. A commit for a branch that is gone is a repeat, and is acknowledged again.
    pub(super) fn learn(&mut self, id: TransactionId, commit: bool, ack: Option<NodeId>, cx: &mut Cx<'_>) {
        self.check_forced(id, commit, cx);
        match (commit, self.cohort.branches.get(&id)) {
            (_, Some(Held::Alone)) | (true, Some(Held::Open | Held::Voting(_))) => {}
            (true, _) => {
                self.cohort.branches.remove(&id);
                self.cohort.committed.add(id);
                let job = Event::Store(Job::Commit(id, ack));
                // The acknowledgement ends the repeats, so the report of a wrongly forced abort is synced first.
                if self.memory.forced.get(&id).is_some_and(|forced| !forced.commit) {
                    cx.emit(job);
                } else {
                    cx.emit_now(job);
                }
                if !std::mem::replace(&mut self.cohort.flushing, true) {
                    cx.set_timer(Timer::Flush, FLUSH_DELAY);
                }
            }
            (false, Some(_)) => {
                self.drop_branch(id);
                cx.emit_now(Event::Store(Job::Abort(id)));
            }
            // So that a prepare which it has overtaken is refused.
            (false, None) => self.cohort.aborted.add(id),
        }
    }

    pub(super) fn flush(&mut self, cx: &mut Cx<'_>) {
        self.cohort.flushing = false;
        cx.emit_now(Event::Store(Job::Flush));
    }

    /// An operator's word is a guess, so it is not passed on to others. Returns whether there was a branch.
    pub(super) fn force_branch(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) -> bool {
        let prepared = matches!(self.cohort.branches.get(&id), Some(Held::Prepared { .. }));
        if prepared {
            self.cohort.branches.remove(&id);
            cx.emit_now(Event::Store(if commit { Job::Commit(id, None) } else { Job::Abort(id) }));
            cx.emit_now(Event::Store(Job::Flush));
        }
        prepared
    }

    fn abort_unvoted(&mut self, id: TransactionId, reason: &str, cx: &mut Cx<'_>) {
        match self.cohort.branches.get(&id) {
            Some(Held::Open | Held::Voting(_)) => {
                self.learn(id, false, None, cx);
                refuse(id, Failure::interrupted(cx.id(), reason), cx);
            }
            Some(Held::Prepared { .. }) if flawed!(self, DoubtIsGuessed) => self.learn(id, false, None, cx),
            Some(Held::Prepared { .. } | Held::Alone) | None => {}
        }
    }

    /// Frees what a coordinator holds here, as far as that is still ours to do.
    pub(super) fn abandon(&mut self, coordinator: NodeId, cx: &mut Cx<'_>) {
        let its = self.cohort.branches.iter().filter(|(id, _)| id.origin.id == coordinator);
        for (id, alone) in its.map(|(id, held)| (*id, *held == Held::Alone)).collect::<Vec<_>>() {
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
        let forgotten = flawed!(self, ForgottenMeansAborted) && !self.cohort.branches.contains_key(&id);
        if self.cohort.committed.has(id) {
            cx.send_now(to, Message::Commit(id));
        } else if self.cohort.aborted.has(id) || forgotten {
            cx.send_now(to, Message::Abort(id));
        }
    }

    pub(super) fn on_no_record(&mut self, from: NodeId, id: TransactionId) {
        if let Some(Held::Prepared { no_record, .. }) = self.cohort.branches.get_mut(&id) {
            *no_record |= from == id.origin.id;
        }
    }

    /// Each overdue branch, with why it waits and the stores that take part.
    fn overdue(&self) -> impl Iterator<Item = (TransactionId, Doubt, &[NodeId])> {
        self.cohort.branches.iter().filter_map(|(id, held)| match held {
            Held::Prepared { stores, age: OVERDUE.., no_record } => {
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
        for (id, why, stores) in self.overdue().filter(|_| !flawed!(self, NoInquiry)) {
            if peer == id.origin.id || (why != Doubt::Undecided && stores.contains(&peer)) {
                cx.send_now(peer, Message::Inquire(id));
            }
        }
    }

    pub(super) fn tick_cohort(&mut self, peers: &mut BTreeSet<NodeId>, cx: &mut Cx<'_>) {
        let coordinators: BTreeSet<_> = self.cohort.branches.keys().map(|id| id.origin.id).collect();
        for coordinator in coordinators {
            if self.is_silent(coordinator) {
                self.abandon(coordinator, cx);
            }
        }
        for (id, held) in &mut self.cohort.branches {
            peers.insert(id.origin.id);
            if let Held::Prepared { age, .. } = held {
                *age = OVERDUE.min(*age + 1);
            }
        }
        let mut orphans = Vec::new();
        for (id, _, stores) in self.overdue().filter(|(_, why, _)| *why != Doubt::Undecided) {
            peers.extend(stores.iter().filter(|&&store| store != cx.id()));
            orphans.push(id);
        }
        orphans.into_iter().for_each(|id| self.settle(id, cx));
    }

    pub(super) fn doubts(&self, me: NodeId) -> impl Iterator<Item = (TransactionId, Site, Doubt)> {
        self.overdue().map(move |(id, why, _)| (id, me.into(), why))
    }
}
