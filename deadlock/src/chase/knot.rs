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
    pub(super) fn wait(&self) -> (Member, u64) {
        (self.waits_at, self.waiter.id)
    }

    pub(super) fn is_doubtful(&self) -> bool {
        self.blockers.iter().any(|blocker| !blocker.certain)
    }
}

/// Waits that hold each other up, none of which can be left out, with the victim's first. Among plain
/// locks that is a cycle. With semaphores it includes enough holders to leave each waiter short.
pub(super) type Knot<O, R> = Vec<Sighting<O, R>>;

/// Graph reduction, over waits that are numbered from the likeliest victim up.
#[derive(Clone)]
struct Stuck {
    /// For each wait, unless it can end.
    excess: Vec<Option<Excess>>,
    /// For each owner, how many of its waits are still stuck.
    waits: Vec<usize>,
}

/// By how many units the stuck blockers of a wait exceed its slack.
#[derive(Clone, Copy)]
struct Excess {
    certain: i128,
    /// With those that are perhaps ahead. They count only while every certain blocker is stuck too,
    /// since one that is merely slow would explain why nothing moves.
    doubtful: i128,
}

impl Excess {
    fn can_end(self) -> bool {
        self.certain <= 0 && self.doubtful <= 0
    }

    fn forget(&mut self, units: i128, certain: bool) {
        if certain {
            (self.certain, self.doubtful) = (self.certain - units, 0);
        } else {
            self.doubtful -= units;
        }
    }
}

struct Edges {
    owner_of: Vec<usize>,
    /// For each owner, the waits that it blocks, with how many units, and whether for certain.
    blocks: Vec<Vec<(usize, i128, bool)>>,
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
            for &(blocked, units, certain) in &edges.blocks[owner] {
                if let Some(excess) = &mut self.excess[blocked] {
                    excess.forget(units, certain);
                    ended.extend(excess.can_end().then_some(blocked));
                }
            }
        }
        self
    }

    fn any(&self) -> bool {
        self.excess.iter().any(Option::is_some)
    }
}

/// Finds a knot among `seen`, which may be doubtful only if `in_doubt`. An owner that was not seen
/// waiting is taken to be running, so missing news can hide a deadlock but not invent one.
pub(super) fn find<O: Clone + Ord, R: Clone>(
    mut seen: Vec<&Sighting<O, R>>,
    victim: Victim,
    in_doubt: bool,
) -> Option<Knot<O, R>> {
    seen.sort_by_cached_key(|s| (victim.rank(&s.waiter.owner, &s.waiter.standing), s.wait()));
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
        let blockers = wait.iter().flat_map(|s| &s.blockers).filter(|blocker| blocker.certain || in_doubt);
        let sum = |blockers: &mut dyn Iterator<Item = &Blocker<O>>| {
            blockers.map(|blocker| i128::from(blocker.units)).sum::<i128>() - i128::from(wait[0].waiter.slack)
        };
        let certain = sum(&mut blockers.clone().filter(|blocker| blocker.certain));
        let mut excess = Excess { certain, doubtful: sum(&mut blockers.clone()) };
        for blocker in blockers {
            match owners.get(&blocker.owner) {
                Some(&owner) => edges.blocks[owner].push((at, blocker.units.into(), blocker.certain)),
                None => excess.forget(blocker.units.into(), blocker.certain),
            }
        }
        stuck.excess.push(Some(excess));
    }
    let free = (0..waits.len()).filter(|&at| stuck.excess[at].is_some_and(Excess::can_end)).collect();
    let mut stuck = Some(stuck.without(free, &edges)).filter(Stuck::any)?;

    // Leaving out the likeliest victims first spares those whose cycles another victim would break too.
    for at in 0..waits.len() {
        if stuck.excess[at].is_some() {
            stuck = Some(stuck.clone().without(vec![at], &edges)).filter(Stuck::any).unwrap_or(stuck);
        }
    }
    let mut knot = Vec::new();
    for (wait, excess) in waits.iter().zip(&stuck.excess) {
        let Some(excess) = excess else { continue };
        for mut sighting in wait.iter().map(|&sighting| sighting.clone()) {
            sighting.blockers.retain(|blocker| {
                (blocker.certain || excess.certain <= 0)
                    && owners.get(&blocker.owner).is_some_and(|&owner| stuck.waits[owner] > 0)
            });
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
