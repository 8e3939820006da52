//! What the probes saw, and whether it amounts to a deadlock.

use std::collections::BTreeMap;

use entente_core::Member;
use serde::{Deserialize, Serialize};

use super::{Blocker, Waiter};
use crate::{Deadlock, Victim, Wait, WaitForGraph};

/// A wait, and who was in its way at one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Sighting<O, R> {
    pub(super) waiter: Waiter<O, R>,
    pub(super) waits_at: Member,
    pub(super) seen_at: Member,
    pub(super) blockers: Vec<Blocker<O>>,
}

impl<O, R> Sighting<O, R> {
    pub(super) fn wait(&self) -> (Member, u64, &O) {
        (self.waits_at, self.waiter.id, &self.waiter.owner)
    }
}

/// Waits that hold each other up, none of which can be left out, with the victim's first. Among plain
/// locks that is a cycle. With semaphores it includes enough holders to leave each waiter short.
pub(super) type Knot<O, R> = Vec<Sighting<O, R>>;

/// Graph reduction, over waits that are numbered from the likeliest victim up.
#[derive(Clone)]
struct Stuck {
    /// For each wait, unless it can end: by how many units its stuck blockers exceed its slack.
    excess: Vec<Option<i128>>,
    /// For each owner, how many of its waits are still stuck.
    waits: Vec<usize>,
}

struct Edges {
    owner_of: Vec<usize>,
    /// For each owner, the waits that it blocks, and with how many units.
    blocks: Vec<Vec<(usize, i128)>>,
}

impl Stuck {
    /// Lets `ended` end, and all that can end after them.
    fn without(mut self, mut ended: Vec<usize>, edges: &Edges) -> Self {
        while let Some(wait) = ended.pop() {
            let owner = edges.owner_of[wait];
            if self.excess[wait].take().is_none() {
                continue;
            }
            self.waits[owner] -= 1;
            if self.waits[owner] > 0 {
                continue;
            }
            for &(blocked, units) in &edges.blocks[owner] {
                if let Some(excess) = &mut self.excess[blocked] {
                    *excess -= units;
                    ended.extend((*excess <= 0).then_some(blocked));
                }
            }
        }
        self
    }

    fn any(&self) -> bool {
        self.excess.iter().any(Option::is_some)
    }
}

/// Finds a knot among `seen`. An owner that was not seen
/// waiting is taken to be running, so missing news can hide a deadlock but not invent one.
pub(super) fn find<O: Clone + Ord, R: Clone>(
    mut seen: Vec<&Sighting<O, R>>,
    victim: Victim,
) -> Option<Knot<O, R>> {
    seen.sort_by_cached_key(|&s| (victim.rank(&s.waiter.owner, &s.waiter.standing), s.wait()));
    let waits: Vec<_> = seen.chunk_by(|a, b| a.wait() == b.wait()).collect();
    let mut owners = BTreeMap::new();
    let mut edges = Edges { owner_of: Vec::new(), blocks: vec![Vec::new(); waits.len()] };
    let mut stuck = Stuck { excess: Vec::new(), waits: vec![0; waits.len()] };
    for (at, wait) in waits.iter().enumerate() {
        let owner = *owners.entry(&wait[0].waiter.owner).or_insert(at);
        edges.owner_of.push(owner);
        stuck.waits[owner] += 1;
    }
    for (at, wait) in waits.iter().enumerate() {
        let mut excess = -i128::from(wait[0].waiter.slack);
        for blocker in wait.iter().flat_map(|sighting| &sighting.blockers) {
            if let Some(&owner) = owners.get(&blocker.owner) {
                edges.blocks[owner].push((at, blocker.units.into()));
                excess += i128::from(blocker.units);
            }
        }
        stuck.excess.push(Some(excess));
    }
    let free = (0..waits.len()).filter(|&at| stuck.excess[at].is_some_and(|excess| excess <= 0)).collect();
    let mut stuck = Some(stuck.without(free, &edges)).filter(Stuck::any)?;

    // Leaving out the likeliest victims first spares those whose cycles another victim would break too.
    for at in 0..waits.len() {
        if stuck.excess[at].is_some() {
            stuck = Some(stuck.clone().without(vec![at], &edges)).filter(Stuck::any).unwrap_or(stuck);
        }
    }
    let mut knot = Vec::new();
    for (wait, _) in waits.iter().zip(&stuck.excess).filter(|(_, excess)| excess.is_some()) {
        for mut sighting in wait.iter().map(|&sighting| sighting.clone()) {
            sighting
                .blockers
                .retain(|blocker| owners.get(&blocker.owner).is_some_and(|&owner| stuck.waits[owner] > 0));
            knot.extend((!sighting.blockers.is_empty()).then_some(sighting));
        }
    }
    Some(knot)
}

/// A shortest cycle through the victim of a knot. `None` if it is empty.
pub(super) fn report<O: Clone + Ord, R: Clone>(knot: &[Sighting<O, R>]) -> Option<Deadlock<O, R>> {
    let mut first = BTreeMap::new();
    for (at, sighting) in knot.iter().enumerate() {
        first.entry(&sighting.waiter.owner).or_insert(at);
    }
    let mut graph = WaitForGraph::new();
    for (at, sighting) in knot.iter().enumerate() {
        let blockers = sighting.blockers.iter().filter_map(|blocker| first.get(&blocker.owner).copied());
        graph.set_wait(first[&sighting.waiter.owner], at, blockers);
    }
    // An owner that waits only for itself makes no cycle there.
    let places = match graph.wait(0, usize::MAX, []) {
        Some(cycle) => cycle.waits().iter().map(|wait| wait.resource).collect(),
        None => vec![0],
    };
    let wait = |Sighting { waiter, waits_at, .. }: &Sighting<O, R>| Wait {
        node: Some(waits_at.id),
        ..Wait::new(waiter.owner.clone(), waiter.resource.clone())
    };
    Deadlock::new(places.into_iter().filter_map(|at| knot.get(at)).map(wait).collect())
}
