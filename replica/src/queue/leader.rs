//! The leader's queues: one for each key that is claimed, in the order in which the claims arrived.
//!
//! A transaction waits for one key at a time, and a key has one holder. So a deadlock is found by following a
//! single chain, which passes through no queue.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::{NodeId, Time};
use entente_txn::internal::{DeadlockWait, Key};
use entente_txn::{Attempt, Conflict, Deadlock, Reason, TransactionId, Victim};

use super::{Claim, MAX_KEYS, ToQueue, Turn};

/// A holder that has been running for this many failover times loses its turns, and those behind it go on
/// without. It may be waiting for one of them, through a lock that the store can't see.
const LONGEST_TURN: u32 = 4;
/// A claim that would wait for a longer chain of holders than this goes on without a turn, and so closes no cycle.
const LONGEST_CHAIN: usize = 256;

struct Queue {
    holder: TransactionId,
    /// By their tickets.
    waiters: BTreeMap<u64, TransactionId>,
}

/// A transaction that has a turn or a place.
struct Claimant {
    attempt: Attempt,
    /// The node that passed its claims on.
    through: NodeId,
    held: Vec<Key>,
    /// Its ticket, and what it waits for.
    waiting: Option<(u64, Claim)>,
    /// When it last stopped waiting.
    running_since: Time,
}

#[derive(Default)]
pub(crate) struct Queues {
    queues: BTreeMap<Key, Queue>,
    claimants: BTreeMap<TransactionId, Claimant>,
    last_ticket: u64,
    /// The answers that are to be sent, each with its node.
    pub(crate) answers: Vec<(NodeId, Turn)>,
}

impl Queues {
    pub(crate) fn on_message(&mut self, from: NodeId, message: ToQueue, now: Time) {
        match message {
            ToQueue::Claim(claim) => self.claim(from, claim, now),
            // A client that has moved to another gateway keeps what it has claimed through that one.
            ToQueue::Leave(id) if self.claimants.get(&id).is_some_and(|it| it.through == from) => {
                self.remove(id, now)
            }
            ToQueue::Leave(_) => {}
        }
    }

    /// Answers a claim that was sent to a node that doesn't lead.
    pub(crate) fn decline(&mut self, from: NodeId, message: &ToQueue) {
        if let ToQueue::Claim(claim) = message {
            self.answers.push((from, claim.answer(None)));
        }
    }

    fn claim(&mut self, through: NodeId, claim: Claim, now: Time) {
        let Claim { attempt, .. } = claim;
        let fresh = || Claimant { attempt, through, held: Vec::new(), waiting: None, running_since: now };
        let claimant = self.claimants.entry(attempt.id).or_insert_with(fresh);
        claimant.through = through;
        if claimant.waiting.as_ref().is_some_and(|(_, waiting)| waiting.key == claim.key) {
            return;
        }
        let needs_no_turn = claimant.held.contains(&claim.key) || claimant.held.len() >= MAX_KEYS;
        self.stop_waiting(attempt.id, None, now);
        if needs_no_turn {
            return self.answers.push((through, claim.answer(None)));
        }
        self.last_ticket += 1;
        let (key, ticket) = (claim.key.clone(), self.last_ticket);
        self.claimants.entry(attempt.id).and_modify(|it| it.waiting = Some((ticket, claim)));
        match self.queues.get_mut(&key) {
            Some(queue) => {
                queue.waiters.insert(ticket, attempt.id);
                self.break_deadlock(attempt.id, now);
            }
            None => self.grant(attempt.id, key, BTreeMap::new(), now),
        }
    }

    fn grant(&mut self, holder: TransactionId, key: Key, waiters: BTreeMap<u64, TransactionId>, now: Time) {
        self.claimants.entry(holder).and_modify(|it| it.held.push(key.clone()));
        self.queues.insert(key, Queue { holder, waiters });
        self.stop_waiting(holder, None, now);
    }

    /// Takes a transaction out of the queue that it is in, if any, and answers its claim.
    fn stop_waiting(&mut self, id: TransactionId, conflict: Option<Conflict>, now: Time) {
        let Some(claimant) = self.claimants.get_mut(&id) else { return };
        let Some((ticket, claim)) = claimant.waiting.take() else { return };
        claimant.running_since = now;
        self.queues.get_mut(&claim.key).and_then(|queue| queue.waiters.remove(&ticket));
        self.answers.push((claimant.through, claim.answer(conflict)));
    }

    /// Forgets a transaction, and gives each of its turns to the next in line.
    fn remove(&mut self, id: TransactionId, now: Time) {
        self.stop_waiting(id, None, now);
        for key in self.claimants.remove(&id).into_iter().flat_map(|claimant| claimant.held) {
            let waiters = self.queues.remove(&key).map(|queue| queue.waiters).unwrap_or_default();
            if let Some((_, &next)) = waiters.first_key_value() {
                self.grant(next, key, waiters, now);
            }
        }
    }

    fn claim_of(&self, id: TransactionId) -> Option<&Claim> {
        self.claimants.get(&id)?.waiting.as_ref().map(|(_, claim)| claim)
    }

    /// Ends the deadlock that a new wait has closed, if there is one. No other cycle exists, so the chain ends.
    fn break_deadlock(&mut self, start: TransactionId, now: Time) {
        let (mut waits, mut at) = (Vec::new(), start);
        let (victim, conflict) = loop {
            let Some((claim, first)) = self.claim_of(at).zip(self.claim_of(start)) else { return };
            waits.push(DeadlockWait::new(self.claimants[&at].attempt, &claim.key));
            at = self.queues[&claim.key].holder;
            if first.enclosing.contains(&at) {
                break (start, Conflict::Reserved { key: claim.key.to_string(), by: at });
            } else if waits.len() > LONGEST_CHAIN {
                return self.stop_waiting(start, None, now);
            } else if at == start {
                let Some(cycle) = Deadlock::new(waits) else { return };
                let cycle = Victim::Youngest.choose(cycle, Attempt::standing);
                let victim = cycle.victim().id;
                break (
                    victim,
                    Conflict::Deadlock(Reason::Deadlock(cycle.map(|it| it.to_string(), Key::to_string))),
                );
            }
        };
        self.stop_waiting(victim, Some(conflict), now);
        self.remove(victim, now);
    }

    /// Forgets the transactions whose claims came through the nodes that `is_gone` picks.
    pub(crate) fn remove_all(&mut self, is_gone: impl Fn(NodeId) -> bool, now: Time) {
        let gone: Vec<_> =
            self.claimants.iter().filter(|(_, it)| is_gone(it.through)).map(|(id, _)| *id).collect();
        gone.iter().for_each(|&id| self.stop_waiting(id, None, now));
        gone.into_iter().for_each(|id| self.remove(id, now));
    }

    /// Lets those go on who have waited too long for one holder. Call it once a heartbeat.
    pub(crate) fn tick(&mut self, failover: Duration, now: Time) {
        let (mut impatient, mut overdue) = (Vec::new(), Vec::new());
        for (&id, holder) in self.claimants.iter().filter(|(_, it)| it.waiting.is_none()) {
            let running_for = now - holder.running_since;
            if running_for >= failover / 2 {
                let is_overdue = running_for >= LONGEST_TURN * failover;
                let behind = holder.held.iter().flat_map(|key| self.queues[key].waiters.values());
                impatient.extend(
                    behind.filter(|&&it| is_overdue || self.claim_of(it).is_some_and(|it| it.briefly)),
                );
                overdue.extend(is_overdue.then_some(id));
            }
        }
        impatient.into_iter().for_each(|id| self.stop_waiting(id, None, now));
        overdue.into_iter().for_each(|id| self.remove(id, now));
    }

    /// Drops everything, since this node no longer leads. The nodes repeat their claims to the next leader.
    pub(crate) fn clear(&mut self) {
        (self.queues, self.claimants) = Default::default();
    }
}
