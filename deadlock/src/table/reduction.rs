//! Graph reduction: finds deadlock among resources that have several units.
//!
//! With several units a cycle is not enough, since a holder outside the cycle may free what is needed. So
//! the reduction simulates the best that can happen. An owner that waits for nothing finishes and releases
//! all that it holds. That lets the queues move, so more owners wait for nothing. Those that still wait when
//! nothing moves any more are deadlocked. A release never hinders anyone, so the order doesn't matter.
//!
//! Only the part of the graph that the new waiter reaches is reduced, and each hold and wait in it is
//! looked at a fixed number of times, however long the queues are.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::ops::Bound;

use super::ResourceTable;
use super::pool::{Pool, Share, Ticket};
use crate::{Deadlock, Wait};

/// The owner that the search starts from.
const START: usize = 0;

/// An owner that the search has reached.
struct ReachedOwner<'a, O> {
    owner: &'a O,
    /// Each wait, as a pool and a place in that pool's `entries`.
    waits: Vec<(usize, usize)>,
    ungranted: usize,
    /// Each hold, as a pool and a number of units. The grants that the reduction simulates are added.
    holds: Vec<(usize, u64)>,
}

/// A resource that the search has reached.
struct ReachedPool<'a, O, R> {
    resource: &'a R,
    pool: &'a Pool<O>,
    free: u64,
    /// The holders, then the queue as far as it was reached. The entries before `head` hold units.
    entries: Vec<(usize, Share)>,
    head: usize,
    /// The last request of the queue that is in `entries`.
    last: Option<Ticket>,
}

/// The part of the table that the search has reached. Owners and pools refer to each other by index.
struct Reduction<'a, O, R> {
    owners: Vec<ReachedOwner<'a, O>>,
    pools: Vec<ReachedPool<'a, O, R>>,
}

/// A cycle through `start` among deadlocked owners, supposing that the `victims` had no waits.
pub(super) fn deadlock<O: Clone + Ord + Hash, R: Clone + Ord + Hash>(
    table: &ResourceTable<O, R>,
    start: &O,
    victims: &BTreeSet<O>,
) -> Option<Deadlock<O, R>> {
    if victims.contains(start) {
        return None;
    }
    let mut reduction = Reduction::reach(table, start, victims);
    reduction.reduce();
    reduction.cycle()
}

impl<'a, O: Clone + Ord + Hash, R: Clone + Ord + Hash> Reduction<'a, O, R> {
    /// Copies what `start` waits for, directly or through others.
    fn reach(table: &'a ResourceTable<O, R>, start: &'a O, victims: &BTreeSet<O>) -> Self {
        let (mut owners, mut pools) = (Vec::new(), Vec::<ReachedPool<'a, O, R>>::new());
        let (mut owner_index, mut pool_index) = (HashMap::new(), HashMap::new());
        let mut index_of = |owners: &mut Vec<ReachedOwner<'a, O>>, owner: &'a O| {
            *owner_index.entry(owner).or_insert_with(|| {
                owners.push(ReachedOwner { owner, waits: Vec::new(), ungranted: 0, holds: Vec::new() });
                owners.len() - 1
            })
        };
        index_of(&mut owners, start);
        let mut next = START;
        while let Some(&ReachedOwner { owner, .. }) = owners.get(next) {
            next += 1;
            for (&ticket, resource) in table.owners[owner].waits.iter().filter(|_| !victims.contains(owner)) {
                let at = *pool_index.entry(resource).or_insert_with(|| {
                    let pool = &table.pools[resource];
                    let mut entries = Vec::new();
                    for (holder, &share) in &pool.holders {
                        let index = index_of(&mut owners, holder);
                        owners[index].holds.push((pools.len(), share.units));
                        entries.push((index, share));
                    }
                    pools.push(ReachedPool {
                        resource,
                        pool,
                        free: pool.free,
                        head: entries.len(),
                        entries,
                        last: None,
                    });
                    pools.len() - 1
                });
                let reached = &mut pools[at];
                if reached.last >= Some(ticket) {
                    continue;
                }
                let from = reached.last.replace(ticket).map_or(Bound::Unbounded, Bound::Excluded);
                let ahead = reached.pool.queue.range((from, Bound::Included(ticket)));
                for (_, (waiter, share)) in ahead.filter(|(_, (waiter, _))| !victims.contains(waiter)) {
                    let index = index_of(&mut owners, waiter);
                    owners[index].waits.push((at, reached.entries.len()));
                    owners[index].ungranted += 1;
                    reached.entries.push((index, *share));
                }
            }
        }
        Self { owners, pools }
    }

    /// Lets every owner finish that can.
    fn reduce(&mut self) {
        let mut finished: Vec<usize> =
            (0..self.owners.len()).filter(|&at| self.owners[at].ungranted == 0).collect();
        // A queue may move at once, if its head was a victim.
        (0..self.pools.len()).for_each(|at| self.serve(at, &mut finished));
        while let Some(index) = finished.pop() {
            for (at, units) in std::mem::take(&mut self.owners[index].holds) {
                self.pools[at].free += units;
                self.serve(at, &mut finished);
            }
        }
    }

    /// Grants from the head of a pool's queue, and adds the owners that no longer wait to `finished`.
    fn serve(&mut self, at: usize, finished: &mut Vec<usize>) {
        let reached = &mut self.pools[at];
        while let Some(&(next, share)) =
            reached.entries.get(reached.head).filter(|(_, share)| share.units <= reached.free)
        {
            reached.head += 1;
            reached.free -= share.units;
            let owner = &mut self.owners[next];
            owner.holds.push((at, share.units));
            owner.ungranted -= 1;
            if owner.ungranted == 0 {
                finished.push(next);
            }
        }
    }

    /// Finds a cycle through `START` among the owners that still wait, breadth first. A wait leads to the
    /// holders if they leave too few units for it, and only otherwise to the head of its queue. That keeps
    /// an owner that merely queues off the cycle, where aborting it would not help.
    fn cycle(&self) -> Option<Deadlock<O, R>> {
        // How the search first came to each owner: the pool, the waiter's entry in it and the blocker's.
        let mut via = vec![None; self.owners.len()];
        let mut expanded = vec![false; self.pools.len()];
        let (mut frontier, mut next) = (vec![START], 0);
        while let Some(&from) = frontier.get(next).filter(|_| via[START].is_none()) {
            next += 1;
            for &(at, place) in &self.owners[from].waits {
                let reached = &self.pools[at];
                if place < reached.head {
                    continue;
                }
                let wanted = reached.entries[place].1.units;
                let holds = self.owners[from].holds.iter().filter(|(held, _)| *held == at);
                let blocks_itself = from == START
                    && holds.map(|(_, units)| units).sum::<u64>() + wanted > reached.pool.capacity;
                let places = match (wanted > reached.free, expanded[at]) {
                    (false, _) => reached.head..reached.head + 1,
                    (true, false) => 0..reached.head,
                    (true, true) => continue,
                };
                // `START` skips its own hold, so the next waiter for this pool must visit the holders again.
                expanded[at] |= wanted > reached.free && from != START;
                for blocker in places {
                    let to = reached.entries[blocker].0;
                    if (to == from) == blocks_itself && self.owners[to].ungranted > 0 && via[to].is_none() {
                        via[to] = Some((at, place, blocker));
                        frontier.push(to);
                    }
                }
            }
        }
        let (mut waits, mut index) = (Vec::new(), START);
        while waits.is_empty() || index != START {
            let (at, place, blocker) = via[index]?;
            let ReachedPool { resource, entries, .. } = &self.pools[at];
            index = entries[place].0;
            waits.push(Wait {
                asked_at: Some(entries[place].1.site.to_string()),
                taken_at: Some(entries[blocker].1.site.to_string()),
                ..Wait::new(self.owners[index].owner.clone(), (*resource).clone())
            });
        }
        waits.reverse();
        Deadlock::new(waits)
    }
}
