//! One resource: its units, who holds them and who queues for them.
//!
//! A lock is a pool too. It has more units than there could ever be readers. A reader takes one, a writer
//! takes them all, and an upgrade takes all but the one that its owner already has.

use std::collections::BTreeMap;
use std::panic::Location;

/// The capacity of a lock. It is above `u32::MAX`, so no semaphore can be mistaken for a lock.
pub(crate) const LOCK: u64 = 1 << 48;

/// Identifies one request to a [`ResourceTable`](crate::ResourceTable).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    /// False for an upgrade. A queue is sorted by ticket, so upgrades come before all other requests.
    pub(super) after_upgrades: bool,
    pub(super) number: u64,
}

/// Units that are held or wanted, and the source line that asked for them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub(crate) units: u64,
    pub(crate) site: &'static Location<'static>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pool<O> {
    pub(super) capacity: u64,
    pub(super) free: u64,
    pub(super) holders: BTreeMap<O, Share>,
    /// Served strictly in order, so that a writer or a large request is never starved.
    pub(super) queue: BTreeMap<Ticket, (O, Share)>,
}

impl<O: Clone + Ord> Pool<O> {
    pub(crate) fn new(capacity: u64) -> Self {
        Self { capacity, free: capacity, holders: BTreeMap::new(), queue: BTreeMap::new() }
    }

    /// Gives `owner` the units if they are free, without regard to the queue. Returns whether it did.
    pub(crate) fn take(&mut self, owner: &O, share: Share) -> bool {
        let Some(free) = self.free.checked_sub(share.units) else { return false };
        self.free = free;
        self.holders.entry(owner.clone()).and_modify(|held| held.units += share.units).or_insert(share);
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

    /// The owners that hold units or are queued ahead of `ticket`. Readers don't block a reader.
    pub(super) fn blockers(&self, ticket: Ticket) -> impl Iterator<Item = &O> {
        let reads = self.capacity == LOCK && self.queue[&ticket].1.units == 1;
        let ahead = self.queue.range(..ticket).map(|(_, (owner, share))| (owner, share));
        let all = self.holders.iter().chain(ahead);
        all.filter(move |(_, share)| !reads || share.units >= LOCK - 1).map(|(owner, _)| owner)
    }
}
