//! The holders of one resource, and those who wait for it.

use std::collections::VecDeque;

use super::Mode;
use crate::store::scheduler::Slot;

#[derive(Default)]
pub(super) struct Lock {
    /// The holders, sorted by slot.
    holders: Vec<(Slot, Mode)>,
    /// How many hold each mode, so that a request need not look at each holder.
    counts: [u32; 5],
    /// The waiters in order, each with the mode that it will hold once it is granted.
    queue: VecDeque<(Slot, Mode)>,
}

impl Lock {
    fn find(&self, owner: Slot) -> Result<usize, usize> {
        self.holders.binary_search_by_key(&owner, |&(holder, _)| holder)
    }

    pub(super) fn mode_of(&self, owner: Slot) -> Option<Mode> {
        self.find(owner).ok().map(|at| self.holders[at].1)
    }

    pub(super) fn waiters(&self) -> impl Iterator<Item = Slot> {
        self.queue.iter().map(|&(waiter, _)| waiter)
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.holders.is_empty() && self.queue.is_empty()
    }

    fn holders_allow(&self, held: Option<Mode>, mode: Mode) -> bool {
        let others = |other: Mode| self.counts[other as usize] - u32::from(held == Some(other));
        Mode::ALL.into_iter().all(|other| mode.is_compatible_with(other) || others(other) == 0)
    }

    /// Where a request joins the queue. A new request goes last. An upgrade goes before the first waiter that
    /// conflicts with the lock that it already holds, since behind that waiter the two would be deadlocked.
    /// It passes no others: a stream of owners who each read a record and then write it would otherwise keep
    /// a scan of the table waiting for ever.
    fn place(&self, held: Option<Mode>) -> usize {
        let blocked = |held: Mode| self.queue.iter().position(|&(_, mode)| !mode.is_compatible_with(held));
        held.and_then(blocked).unwrap_or(self.queue.len())
    }

    /// Grants `mode` to an owner that has `held`, unless it would have to wait.
    pub(super) fn try_grant(&mut self, owner: Slot, held: Option<Mode>, mode: Mode) -> bool {
        let passes =
            || self.queue.range(..self.place(held)).all(|&(_, ahead)| mode.is_compatible_with(ahead));
        let free = self.holders_allow(held, mode) && (self.queue.is_empty() || passes());
        if free {
            self.grant(owner, mode);
        }
        free
    }

    fn grant(&mut self, owner: Slot, mode: Mode) {
        match self.find(owner) {
            Ok(at) => self.counts[std::mem::replace(&mut self.holders[at].1, mode) as usize] -= 1,
            Err(at) => self.holders.insert(at, (owner, mode)),
        }
        self.counts[mode as usize] += 1;
    }

    pub(super) fn enqueue(&mut self, owner: Slot, held: Option<Mode>, mode: Mode) {
        self.queue.insert(self.place(held), (owner, mode));
    }

    pub(super) fn dequeue(&mut self, owner: Slot) {
        self.queue.retain(|&(waiter, _)| waiter != owner);
    }

    pub(super) fn release(&mut self, owner: Slot) {
        if let Ok(at) = self.find(owner) {
            self.counts[self.holders.remove(at).1 as usize] -= 1;
        }
    }

    /// Grants each request that conflicts with no holder and with none before it. `granted` is told the
    /// owner, and whether it is a new holder.
    pub(super) fn serve(&mut self, mut granted: impl FnMut(Slot, bool)) {
        // `ahead` is the join of the requests that stay queued. A mode conflicts with it exactly if it
        // conflicts with one of them.
        let (mut at, mut ahead) = (0, None::<Mode>);
        while let Some(&(owner, mode)) = self.queue.get(at)
            && ahead != Some(Mode::Exclusive)
        {
            let held = self.mode_of(owner);
            if self.holders_allow(held, mode) && ahead.is_none_or(|ahead| ahead.is_compatible_with(mode)) {
                self.queue.remove(at);
                self.grant(owner, mode);
                granted(owner, held.is_none());
            } else {
                ahead = Some(ahead.map_or(mode, |ahead| ahead.join(mode)));
                at += 1;
            }
        }
    }

    /// The owners that a waiter waits for. Waiters before the nearest exclusive request are left out, since
    /// that request waits for them all. Otherwise the edges of a long queue would grow with the square of its
    /// length.
    pub(super) fn blockers(&self, owner: Slot) -> Vec<Slot> {
        let Some(at) = self.waiters().position(|waiter| waiter == owner) else { return Vec::new() };
        let mode = self.queue[at].1;
        let from = self.queue.range(..at).rposition(|&(_, ahead)| ahead == Mode::Exclusive).unwrap_or(0);
        let others = self.holders.iter().chain(self.queue.range(from..at));
        let conflicting =
            others.filter(|&&(other, theirs)| other != owner && !mode.is_compatible_with(theirs));
        let mut blockers: Vec<Slot> = conflicting.map(|&(other, _)| other).collect();
        blockers.sort_unstable();
        blockers.dedup();
        blockers
    }
}
