//! The lock table, as a state machine that never blocks. Grants and aborts come out as [`Signals`].

mod escalation;
mod range_set;
mod ranges;
mod victims;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::Display;
use std::hash::Hash;

use entente_deadlock::{Policy, Standing};

use self::range_set::RangeSet;
use super::queue::{Lock, Place};
use super::{Level, Mode};
use crate::Error;
use crate::kv::key::Key;
use crate::store::scheduler::{PerSlot, Signals, Slot};

pub(crate) const DEFAULT_ESCALATION: usize = 4096;

/// How many unused entries are kept allocated, for the next owner to reuse.
const SPARE: usize = 256;

struct Owner<N> {
    name: Option<N>,
    standing: Standing,
    /// Its locks in the order in which it took them, so a table comes before its records.
    held: Vec<Level>,
    waiting: Option<(Level, Mode, Place)>,
    /// A cache that saves taking the intention locks again for each record: the table of the last record that
    /// it locked, and its mode there. It is set only while it holds nothing but intention locks on that table
    /// and on the database.
    within: Option<(Key, Mode)>,
    escalate_at: usize,
    phase: Phase,
    /// Whether it waits where wait-die or no-wait would abort it.
    waits_for_anyone: bool,
    /// Whether its write has had to wait for the reader of a range.
    was_held_up: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Growing,
    Shrinking,
    /// The deadlock policy has chosen it as a victim.
    Aborting,
    /// It has voted to commit, so no policy may abort it. It asks for no more locks.
    Prepared,
}

impl<N> Default for Owner<N> {
    fn default() -> Self {
        let (standing, held) = (Standing::default(), Vec::new());
        Self {
            name: None,
            standing,
            held,
            waiting: None,
            within: None,
            escalate_at: 0,
            phase: Phase::Growing,
            waits_for_anyone: false,
            was_held_up: false,
        }
    }
}

enum Grant {
    Held(Mode),
    Blocked,
}

/// `N` names an owner in reports, and orders owners that were born together.
pub(crate) struct LockTable<N> {
    locks: BTreeMap<Level, Box<Lock>>,
    /// The ranges that are in `locks`.
    ranges: RangeSet,
    owners: PerSlot<Owner<N>>,
    #[expect(clippy::vec_box, reason = "it is the boxes that are reused")]
    spare: Vec<Box<Lock>>,
    policy: Policy,
    escalation: usize,
    /// How many owners [wait for anyone](Self::wait_for_anyone).
    exempt: usize,
}

impl<N: Copy + Ord + Hash + Display> LockTable<N> {
    pub(crate) fn new(policy: Policy, escalation: usize) -> Self {
        let (locks, ranges, owners, spare) = Default::default();
        Self { locks, ranges, owners, spare, policy, escalation, exempt: 0 }
    }

    pub(crate) fn begin(&mut self, slot: Slot, name: N, standing: Standing) {
        let owner = self.owners.reach(slot);
        (owner.name, owner.standing, owner.was_held_up) = (Some(name), standing, false);
        (owner.within, owner.escalate_at, owner.phase) = (None, self.escalation, Phase::Growing);
    }

    /// Takes `target` and the intention locks above it. `Ok(false)` means that the owner must wait for a
    /// signal, and then ask again. Asking for something else gives up the earlier request.
    pub(crate) fn acquire(
        &mut self,
        slot: Slot,
        target: &Level,
        mode: Mode,
        signals: &mut Signals,
    ) -> Result<bool, Error> {
        let step = match self.intend(slot, target, mode, signals)? {
            Some(settled) => settled,
            None => self.step(slot, target, mode, signals)?,
        };
        if let Grant::Blocked = step {
            return Ok(false);
        }
        self.cancel(slot, signals);
        if self.owners[slot].held.len() > self.owners[slot].escalate_at {
            self.escalate(slot, signals);
        }
        Ok(true)
    }

    /// Takes the intention locks above `target`. Returns `None` if `target` itself is still to be locked.
    /// Otherwise the owner either has to wait for one of them, or holds one in a mode that covers `mode`.
    fn intend(
        &mut self,
        slot: Slot,
        target: &Level,
        mode: Mode,
        signals: &mut Signals,
    ) -> Result<Option<Grant>, Error> {
        let table = match (target.key(), &self.owners[slot].within) {
            (Some(key), Some((table, held))) if held.join(mode.intention()) == *held && key.is_in(table) => {
                return Ok(None);
            }
            (Some(key), _) => Some(Level::Table(key.table_start())),
            _ => None,
        };
        self.owners[slot].within = None;
        let above = [(*target != Level::Database).then_some(&Level::Database), table.as_ref()];
        let mut last = None;
        let mut mere_intentions = true;
        for level in above.into_iter().flatten() {
            match self.step(slot, level, mode.intention(), signals)? {
                Grant::Held(held) if !held.covers(mode) => {
                    mere_intentions &= held == held.intention();
                    last = Some(held);
                }
                settled => return Ok(Some(settled)),
            }
        }
        if let (Some(Level::Table(table)), true) = (table, mere_intentions) {
            self.owners[slot].within = last.map(|held| (table, held));
        }
        Ok(None)
    }

    fn step(&mut self, slot: Slot, level: &Level, want: Mode, signals: &mut Signals) -> Result<Grant, Error> {
        let owner = &self.owners[slot];
        if owner.phase != Phase::Growing || owner.waiting.is_some() {
            let held = self.mode_of(slot, level);
            let mode = held.map_or(want, |held| held.join(want));
            let is_awaited = owner.waiting.as_ref().is_some_and(|it| (&it.0, it.1) == (level, mode));
            match owner.phase {
                Phase::Aborting => return Ok(Grant::Blocked),
                _ if held == Some(mode) => return Ok(Grant::Held(mode)),
                Phase::Growing if is_awaited => return Ok(Grant::Blocked),
                Phase::Growing => self.cancel(slot, signals),
                Phase::Shrinking | Phase::Prepared => {
                    let rule = "two-phase locking allows no new lock after a release";
                    return Err(Error::Invalid(format!("can't lock {level}: {rule}")));
                }
            }
        }
        Ok(self.request(slot, level, want, true, signals))
    }

    fn request(&mut self, slot: Slot, level: &Level, want: Mode, wait: bool, signals: &mut Signals) -> Grant {
        if let (Level::Range(range), Mode::Shared) = (level, want) {
            self.open_range(level, range);
        }
        let lock = self.locks.entry(level.clone()).or_insert_with(|| self.spare.pop().unwrap_or_default());
        let held = lock.mode_of(slot);
        let mode = held.map_or(want, |held| held.join(want));
        if held == Some(mode) {
            return Grant::Held(mode);
        }
        let granted = lock.try_grant(slot, held, mode);
        if !granted && wait {
            self.owners[slot].waiting = Some((level.clone(), mode, lock.enqueue(slot, held, mode)));
        } else if granted && held.is_none() {
            self.owners[slot].held.push(level.clone());
        }
        // The waiters that an upgrade has passed may now be waiting for it, which a prevention policy has to
        // judge again. Detection needs no more, since any new cycle runs through the upgrader.
        let passed = held.is_some() && lock.has_waiters() && !matches!(self.policy, Policy::Detect(_));
        let others: Vec<Slot> = if passed { lock.waiters().collect() } else { Vec::new() };
        self.apply_policy(slot, signals);
        for other in others {
            self.apply_policy(other, signals);
        }
        if granted { Grant::Held(mode) } else { Grant::Blocked }
    }

    /// Removes a holder or a waiter from a lock by calling `remove`, and grants the requests that this
    /// unblocks.
    fn leave(&mut self, level: Level, signals: &mut Signals, remove: impl FnOnce(&mut Lock)) {
        let Entry::Occupied(mut entry) = self.locks.entry(level) else { return };
        remove(entry.get_mut());
        entry.get_mut().serve(|slot, is_new| {
            let owner = &mut self.owners[slot];
            let level = owner.waiting.take().map(|(level, ..)| level);
            owner.held.extend(level.filter(|_| is_new));
            signals.woken.push(slot);
        });
        // Every owner locks the database, so that entry stays.
        if entry.get().is_idle() && *entry.key() != Level::Database {
            let (level, lock) = entry.remove_entry();
            if let Level::Range(range) = level {
                self.ranges.remove(&range);
            }
            if self.spare.len() < SPARE {
                self.spare.push(lock);
            }
        }
    }

    pub(crate) fn cancel(&mut self, slot: Slot, signals: &mut Signals) {
        if let Some((level, mode, place)) = self.owners[slot].waiting.take() {
            self.leave(level, signals, |lock| lock.dequeue(mode, place));
        }
    }

    /// Ends the owner's growing phase, and releases each lock at or below `level` that `which` picks, given
    /// its mode.
    pub(crate) fn release(
        &mut self,
        slot: Slot,
        level: &Level,
        which: impl Fn(&Level, Mode) -> bool,
        signals: &mut Signals,
    ) {
        self.cancel(slot, signals);
        if self.owners[slot].phase == Phase::Growing {
            self.owners[slot].phase = Phase::Shrinking;
        }
        (self.owners[slot].within, self.owners[slot].escalate_at) = (None, usize::MAX);
        let mut held = std::mem::take(&mut self.owners[slot].held);
        held.retain(|own| {
            let within = match (level, own.key()) {
                (Level::Database, _) => true,
                (Level::Table(table), Some(key)) => table.table() == key.table(),
                _ => level == own,
            };
            let goes = within && self.mode_of(slot, own).is_some_and(|mode| which(own, mode));
            if goes {
                self.leave(own.clone(), signals, |lock| lock.release(slot));
            }
            !goes
        });
        self.owners[slot].held = held;
    }

    pub(crate) fn prepare(&mut self, slot: Slot) {
        self.owners[slot].phase = Phase::Prepared;
    }

    /// Exempts an owner from wait-die and no-wait. Cycles can then form, and are detected until it ends.
    pub(crate) fn wait_for_anyone(&mut self, slot: Slot) {
        if matches!(self.policy, Policy::WaitDie | Policy::NoWait) {
            self.exempt += usize::from(!std::mem::replace(&mut self.owners[slot].waits_for_anyone, true));
        }
    }

    /// Stops an owner from escalating, so that it takes no more than it asks for.
    pub(crate) fn never_escalate(&mut self, slot: Slot) {
        self.owners[slot].escalate_at = usize::MAX;
    }

    pub(crate) fn finish(&mut self, slot: Slot, signals: &mut Signals) {
        self.cancel(slot, signals);
        while let Some(level) = self.owners[slot].held.pop() {
            self.leave(level, signals, |lock| lock.release(slot));
        }
        self.owners[slot].held.shrink_to(SPARE);
        self.exempt -= usize::from(std::mem::take(&mut self.owners[slot].waits_for_anyone));
    }

    pub(crate) fn mode_of(&self, slot: Slot, level: &Level) -> Option<Mode> {
        self.locks.get(level)?.mode_of(slot)
    }

    pub(crate) fn held(&self, slot: Slot) -> impl Iterator<Item = (&Level, Mode)> {
        self.owners[slot].held.iter().filter_map(move |level| Some((level, self.mode_of(slot, level)?)))
    }

    pub(crate) fn standing(&self, slot: Slot) -> Standing {
        self.owners[slot].standing.with_work(self.owners[slot].held.len() as u64)
    }

    pub(crate) fn awaited(&self, slot: Slot) -> Option<&Level> {
        self.owners[slot].waiting.as_ref().map(|(level, ..)| level)
    }

    pub(crate) fn wait_of(&self, slot: Slot) -> Option<(&Level, Vec<Slot>)> {
        let (level, mode, place) = self.owners[slot].waiting.as_ref()?;
        Some((level, self.locks[level].blockers(slot, *mode, *place)))
    }

    /// Whether another owner waits for a resource that this one holds. If none does, it is on no cycle here.
    pub(crate) fn is_waited_for(&self, slot: Slot) -> bool {
        self.owners[slot].held.iter().any(|level| self.locks[level].waiters().any(|other| other != slot))
    }

    /// Whether a new owner that asked for `level` in `mode` would have to wait.
    pub(crate) fn keeps_out(&self, level: &Level, mode: Mode) -> bool {
        self.locks.get(level).is_some_and(|lock| lock.keeps_out(mode))
    }

    pub(crate) fn is_growing(&self, slot: Slot) -> bool {
        self.owners[slot].phase == Phase::Growing
    }

    pub(crate) fn is_victim(&self, slot: Slot) -> bool {
        self.owners[slot].phase == Phase::Aborting
    }
}
