//! Waits: beginning and ending them, and telling who is in the way.

use std::task::Waker;

use super::{Active, Engine};
use crate::store::lock::Level;
use crate::store::scheduler::{Blocked, Slot};
use crate::{Error, TransactionId, Wait};

impl Engine {
    pub(crate) fn cancel(&mut self, slot: Slot) {
        if !self.has_ended(slot) {
            self.stop_waiting(slot);
            self.scheduler.cancel(slot, &mut self.signals);
            self.wake_waiters_behind(slot);
            self.apply_signals();
        }
    }

    /// Stores `waker` to be woken when the transaction's wait ends, and leaves the previous one in its place.
    /// Returns `false`, and does nothing, if the wait has already ended.
    pub(crate) fn park(&mut self, slot: Slot, waker: &mut Option<Waker>) -> bool {
        let txn = &mut self.txns[slot];
        txn.wait.is_some() && {
            std::mem::swap(&mut txn.waker, waker);
            true
        }
    }

    pub(super) fn start_waiting(&mut self, slot: Slot, blocked: Blocked) {
        if self.txns[slot].wait.as_ref().is_some_and(|(_, old)| *old == blocked) {
            return;
        }
        self.stop_waiting(slot);
        self.last_wait += 1;
        if let Some(other) = blocked.behind {
            let waiters_behind = &mut self.txns[other].waiters_behind;
            if waiters_behind.len() == waiters_behind.capacity() {
                waiters_behind.retain(|number| self.waiting.contains_key(number));
            }
            waiters_behind.push(self.last_wait);
        }
        self.txns[slot].wait = Some((self.last_wait, blocked));
        self.waiting.insert(self.last_wait, slot);
        self.waiters.insert(self.txns[slot].attempt.id, slot);
    }

    #[inline]
    pub(super) fn stop_waiting(&mut self, slot: Slot) {
        if let Some((number, _)) = self.txns[slot].wait.take() {
            self.waiting.remove(&number);
            self.waiters.remove(&self.txns[slot].attempt.id);
            self.wakers.extend(self.txns[slot].waker.take());
            for outer in self.txns[slot].enclosed_by.drain(..) {
                self.enclosing.remove(&(outer, slot));
            }
        }
    }

    pub(super) fn wake_waiters_behind(&mut self, slot: Slot) {
        if !self.waiting.is_empty() {
            let waiters_behind = self.txns[slot].waiters_behind.drain(..);
            self.signals.woken.extend(waiters_behind.filter_map(|number| self.waiting.get(&number)));
        }
    }

    pub(crate) fn abort_waiter(&mut self, number: u64, why: Error) -> bool {
        let Some(&slot) = self.waiting.get(&number) else { return false };
        self.abort(slot, why);
        self.apply_signals();
        true
    }

    /// The transactions that `slot` waits for, or enough of them to find any deadlock.
    pub(super) fn blockers(&self, slot: Slot, blocked: &Blocked) -> Vec<Slot> {
        match (blocked.behind, &blocked.on) {
            (None, _) => self.scheduler.blockers(slot),
            (Some(other), Level::Record(key)) => vec![self.scheduler.head_of_queue(key).unwrap_or(other)],
            (Some(other), _) => vec![other],
        }
    }

    fn describe_wait(&self, slot: Slot) -> Option<Wait> {
        let Active { attempt, wait, .. } = &self.txns[slot];
        let (number, blocked) = wait.as_ref()?;
        Some(Wait {
            number: *number,
            waiter: *attempt,
            work: self.scheduler.work(slot),
            resource: blocked.on.to_string(),
            blockers: self
                .blockers(slot, blocked)
                .into_iter()
                .map(|other| self.txns[other].attempt)
                .collect(),
        })
    }

    pub(crate) fn waits(&self) -> Vec<Wait> {
        self.waiting.values().filter_map(|&slot| self.describe_wait(slot)).collect()
    }

    pub(crate) fn wait_of(&self, id: TransactionId) -> Option<Wait> {
        self.describe_wait(*self.waiters.get(&id)?)
    }

    pub(crate) fn has_waits(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Says that others may wait for a branch's transaction outside this store.
    pub(crate) fn note_holds_elsewhere(&mut self, slot: Slot) {
        self.txns[slot].holds_elsewhere = true;
    }

    /// Says that a transaction's caller holds things of its own: it is an owner of cluster locks, or another
    /// transaction.
    ///
    /// An abort frees none of those. Retries could then go on for ever behind a transaction that waits for one of
    /// them. So once it is starving it waits, and a cycle shows.
    pub(crate) fn note_holds_up_caller(&mut self, slot: Slot) {
        if self.txns[slot].attempt.is_starving() && !self.has_ended(slot) {
            self.scheduler.wait_for_anyone(slot);
        }
    }

    fn is_waited_for(&self, slot: Slot) -> bool {
        !self.txns[slot].waiters_behind.is_empty() || self.scheduler.is_waited_for(slot)
    }

    /// Whether a transaction waits here, and anyone may be waiting for it.
    pub(crate) fn may_be_on_a_cycle(&self, id: TransactionId) -> bool {
        self.waiters.get(&id).is_some_and(|&slot| self.txns[slot].holds_elsewhere || self.is_waited_for(slot))
    }

    /// Those that may be on a cycle, and whose waits have a number above `last`. That is then raised to the latest.
    pub(crate) fn waiters_since(&self, last: &mut u64) -> Vec<TransactionId> {
        let new = self.waiting.range(std::mem::replace(last, self.last_wait) + 1..);
        new.map(|(_, &slot)| self.txns[slot].attempt.id).filter(|&id| self.may_be_on_a_cycle(id)).collect()
    }

    /// The branches that were granted a lock since the last call, and that now keep others waiting. Such a grant
    /// closes a cycle if the branch's transaction is still waiting elsewhere.
    pub(crate) fn take_new_blockers(&mut self) -> Vec<TransactionId> {
        let is_open = |slot, id| self.txns.get(slot).is_some_and(|txn| txn.attempt.id == id);
        let granted =
            self.granted.iter().filter(|&&(slot, id)| is_open(slot, id) && self.is_waited_for(slot));
        let blockers = granted.map(|&(_, id)| id).collect();
        self.granted.clear();
        blockers
    }
}
