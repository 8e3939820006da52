//! One resource: its units, who holds them and who queues for them.
//!
//! A lock is a pool too. It has more units than could ever be shared out: a reader takes one, a writer
//! takes them all, and an upgrade takes all but the one that it has.

use std::collections::BTreeMap;
use std::panic::Location;

use super::Ticket;

/// The capacity of a lock, which no counted resource can have.
pub(crate) const LOCK: u64 = 1 << 48;

/// Some units, and the line that asked for them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stake {
    pub(crate) units: u64,
    pub(crate) site: &'static Location<'static>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pool<O> {
    pub(super) capacity: u64,
    pub(super) free: u64,
    pub(super) holders: BTreeMap<O, Stake>,
    /// Served strictly in order, so that a writer or a large request is never starved.
    pub(super) queue: BTreeMap<Ticket, (O, Stake)>,
}

impl<O: Clone + Ord> Pool<O> {
    pub(crate) fn new(capacity: u64) -> Self {
        Self { capacity, free: capacity, holders: BTreeMap::new(), queue: BTreeMap::new() }
    }

    /// Gives `owner` the units if they are free, whoever queues.
    pub(crate) fn take(&mut self, owner: &O, stake: Stake) -> bool {
        let Some(free) = self.free.checked_sub(stake.units) else { return false };
        self.free = free;
        self.holders.entry(owner.clone()).and_modify(|held| held.units += stake.units).or_insert(stake);
        true
    }

    /// Takes back up to `units` from `owner`, and returns how many that was.
    pub(crate) fn give_back(&mut self, owner: &O, units: u64) -> u64 {
        let Some(held) = self.holders.get_mut(owner) else { return 0 };
        let units = units.min(held.units);
        held.units -= units;
        if held.units == 0 {
            self.holders.remove(owner);
        }
        self.free += units;
        units
    }

    /// Those that hold or are queued ahead of `ticket`, but for readers if it is a reader's.
    pub(super) fn blockers(&self, ticket: Ticket) -> impl Iterator<Item = &O> {
        let reads = self.capacity == LOCK && self.queue[&ticket].1.units == 1;
        let ahead = self.queue.range(..ticket).map(|(_, (owner, stake))| (owner, stake));
        let all = self.holders.iter().chain(ahead);
        all.filter(move |(_, stake)| !reads || stake.units >= LOCK - 1).map(|(owner, _)| owner)
    }
}
