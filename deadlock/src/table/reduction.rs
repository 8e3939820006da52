//! Graph reduction: finds deadlock among resources that have several units.
//!
//! There a cycle is not enough, since a holder off the cycle may free what is needed. So play the
//! future at its most hopeful. An owner that waits for nothing finishes and gives back all that it has;
//! the queues move; more owners wait for nothing. Whoever is left when nothing moves is deadlocked.
//! Giving back never hinders anyone, so the order of play doesn't matter.
//!
//! Only what the new waiter reaches is played, and each hold and wait in it is looked at a fixed number
//! of times, however long the queues are.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::ops::Bound;

use super::{Pool, ResourceTable, Stake};
use crate::{Deadlock, Ticket, Wait};

/// The owner that the search starts from.
const START: usize = 0;

struct Player<'a, O> {
    owner: &'a O,
    /// Each wait, as a heap and a place in its queue.
    waits: Vec<(usize, usize)>,
    ungranted: usize,
    /// Heaps and units of them, which grow with the grants of the play.
    holds: Vec<(usize, u64)>,
}

struct Heap<'a, O, R> {
    resource: &'a R,
    pool: &'a Pool<O>,
    free: u64,
    /// The holders, then the queue as far as it was reached. Those before `head` hold.
    line: Vec<(usize, Stake)>,
    head: usize,
    reached: Option<Ticket>,
}

struct Game<'a, O, R> {
    players: Vec<Player<'a, O>>,
    heaps: Vec<Heap<'a, O, R>>,
}

/// A cycle through `start` among deadlocked owners, supposing that the `doomed` had no waits.
pub(super) fn deadlock<O: Clone + Ord + Hash, R: Clone + Ord + Hash>(
    table: &ResourceTable<O, R>,
    start: &O,
    doomed: &BTreeSet<O>,
) -> Option<Deadlock<O, R>> {
    if doomed.contains(start) {
        return None;
    }
    let mut game = Game::reach(table, start, doomed);
    game.play();
    game.cycle()
}

impl<'a, O: Clone + Ord + Hash, R: Clone + Ord + Hash> Game<'a, O, R> {
    fn reach(table: &'a ResourceTable<O, R>, start: &'a O, doomed: &BTreeSet<O>) -> Self {
        let (mut players, mut heaps) = (Vec::new(), Vec::<Heap<'a, O, R>>::new());
        let (mut player_of, mut heap_of) = (HashMap::new(), HashMap::new());
        let mut enrol = |players: &mut Vec<Player<'a, O>>, owner: &'a O| {
            *player_of.entry(owner).or_insert_with(|| {
                players.push(Player { owner, waits: Vec::new(), ungranted: 0, holds: Vec::new() });
                players.len() - 1
            })
        };
        enrol(&mut players, start);
        let mut next = START;
        while let Some(&Player { owner, .. }) = players.get(next) {
            next += 1;
            for (&ticket, resource) in table.parties[owner].waits.iter().filter(|_| !doomed.contains(owner)) {
                let at = *heap_of.entry(resource).or_insert_with(|| {
                    let pool = &table.pools[resource];
                    let mut line = Vec::new();
                    for (holder, &stake) in &pool.holders {
                        let player = enrol(&mut players, holder);
                        players[player].holds.push((heaps.len(), stake.units));
                        line.push((player, stake));
                    }
                    heaps.push(Heap {
                        resource,
                        pool,
                        free: pool.free,
                        head: line.len(),
                        line,
                        reached: None,
                    });
                    heaps.len() - 1
                });
                let heap = &mut heaps[at];
                if heap.reached >= Some(ticket) {
                    continue;
                }
                let from = heap.reached.replace(ticket).map_or(Bound::Unbounded, Bound::Excluded);
                let ahead = heap.pool.queue.range((from, Bound::Included(ticket)));
                for (_, (waiter, stake)) in ahead.filter(|(_, (waiter, _))| !doomed.contains(waiter)) {
                    let player = enrol(&mut players, waiter);
                    players[player].waits.push((at, heap.line.len()));
                    players[player].ungranted += 1;
                    heap.line.push((player, *stake));
                }
            }
        }
        Self { players, heaps }
    }

    fn play(&mut self) {
        let mut finished: Vec<usize> =
            (0..self.players.len()).filter(|&p| self.players[p].ungranted == 0).collect();
        // A queue may move at once, if its head was doomed.
        (0..self.heaps.len()).for_each(|at| self.serve(at, &mut finished));
        while let Some(player) = finished.pop() {
            for (at, units) in std::mem::take(&mut self.players[player].holds) {
                self.heaps[at].free += units;
                self.serve(at, &mut finished);
            }
        }
    }

    fn serve(&mut self, at: usize, finished: &mut Vec<usize>) {
        let heap = &mut self.heaps[at];
        while let Some(&(next, stake)) =
            heap.line.get(heap.head).filter(|(_, stake)| stake.units <= heap.free)
        {
            heap.head += 1;
            heap.free -= stake.units;
            let player = &mut self.players[next];
            player.holds.push((at, stake.units));
            player.ungranted -= 1;
            if player.ungranted == 0 {
                finished.push(next);
            }
        }
    }

    /// Searches breadth first among those who are left. A wait leads to the holders if they keep too
    /// much for it, and only otherwise to the head of its queue, so that an owner who merely queues is
    /// not aborted for nothing.
    fn cycle(&self) -> Option<Deadlock<O, R>> {
        // For each player, the heap and the two places in its line by which the search first came to it.
        let mut via = vec![None; self.players.len()];
        let mut expanded = vec![false; self.heaps.len()];
        let (mut frontier, mut next) = (vec![START], 0);
        while let Some(&from) = frontier.get(next).filter(|_| via[START].is_none()) {
            next += 1;
            for &(at, place) in &self.players[from].waits {
                let heap = &self.heaps[at];
                if place < heap.head {
                    continue;
                }
                let wanted = heap.line[place].1.units;
                let holds = self.players[from].holds.iter().filter(|(held, _)| *held == at);
                let in_own_way =
                    from == START && holds.map(|(_, units)| units).sum::<u64>() + wanted > heap.pool.capacity;
                let places = match (wanted > heap.free, expanded[at]) {
                    (false, _) => heap.head..heap.head + 1,
                    (true, false) => 0..heap.head,
                    (true, true) => continue,
                };
                // The start passes over its own hold, which the next to come here must not.
                expanded[at] |= wanted > heap.free && from != START;
                for blocker in places {
                    let to = heap.line[blocker].0;
                    if (to == from) == in_own_way && self.players[to].ungranted > 0 && via[to].is_none() {
                        via[to] = Some((at, place, blocker));
                        frontier.push(to);
                    }
                }
            }
        }
        let (mut waits, mut player) = (Vec::new(), START);
        while waits.is_empty() || player != START {
            let (at, place, blocker) = via[player]?;
            let Heap { resource, line, .. } = &self.heaps[at];
            player = line[place].0;
            waits.push(Wait {
                asked_at: Some(line[place].1.site.to_string()),
                taken_at: Some(line[blocker].1.site.to_string()),
                ..Wait::new(self.players[player].owner.clone(), (*resource).clone())
            });
        }
        waits.reverse();
        Deadlock::new(waits)
    }
}
