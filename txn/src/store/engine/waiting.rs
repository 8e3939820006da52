//! Waits: beginning and ending them, and telling who is in the way.

use std::task::Waker;

use super::{Active, Engine};
use crate::store::scheduler::{Blocked, Slot};
use crate::{Error, Wait};

impl Engine {
    pub(crate) fn cancel(&mut self, slot: Slot) {
        if self.txns[slot].wait.is_some() {
            self.stop_waiting(slot);
            self.scheduler.cancel(slot, &mut self.signals);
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
    }

    #[inline]
    pub(super) fn stop_waiting(&mut self, slot: Slot) {
        if let Some((number, _)) = self.txns[slot].wait.take() {
            self.waiting.remove(&number);
            self.wakers.extend(self.txns[slot].waker.take());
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

    pub(crate) fn waits(&self) -> Vec<Wait> {
        let wait = |&slot: &Slot| {
            let Active { attempt, wait, .. } = &self.txns[slot];
            let (number, blocked) = wait.as_ref()?;
            let blockers = blocked.behind.map_or_else(|| self.scheduler.blockers(slot), |other| vec![other]);
            Some(Wait {
                number: *number,
                waiter: *attempt,
                work: self.scheduler.work(slot),
                resource: blocked.on.to_string(),
                blockers: blockers.into_iter().map(|other| self.txns[other].attempt).collect(),
            })
        };
        self.waiting.values().filter_map(wait).collect()
    }
}
