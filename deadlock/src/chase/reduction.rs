//! Graph reduction: whether the edges that probes have collected amount to a deadlock.

use std::collections::BTreeMap;

use super::Waiter;
use super::message::{Candidate, Observation};
use crate::{Deadlock, Victim, Wait, WaitForGraph};

/// The waits that the reduction has not removed. Waits are numbered from the likeliest victim up, and an
/// owner has the number of its first wait.
#[derive(Clone)]
struct Stuck {
    /// For each wait, by how many units its stuck blockers exceed its slack, or `None` once it is removed.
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
    /// Removes the waits in `ended`, and then every wait that can be served as a result.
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

/// Finds a candidate deadlock in `seen`. An owner that was not seen waiting is taken to be running, so a
/// lost report can hide a deadlock but not invent one.
pub(super) fn find<O: Clone + Ord, R: Clone>(
    mut seen: Vec<&Observation<O, R>>,
    victim: Victim,
) -> Option<Candidate<O, R>> {
    seen.sort_by_cached_key(|&seen| {
        let Waiter { owner, standing, last_resort, .. } = &seen.waiter;
        let rule = if *last_resort { Victim::Youngest } else { victim };
        (*last_resort, rule.rank(owner, standing), seen.wait())
    });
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
        for blocker in wait.iter().flat_map(|observation| &observation.blockers) {
            if let Some(&owner) = owners.get(&blocker.owner) {
                edges.blocks[owner].push((at, blocker.units.into()));
                excess += i128::from(blocker.units);
            }
        }
        stuck.excess.push(Some(excess));
    }
    let free = (0..waits.len()).filter(|&at| stuck.excess[at].is_some_and(|excess| excess <= 0)).collect();
    let mut stuck = Some(stuck.without(free, &edges)).filter(Stuck::any)?;

    // Make the set minimal. The likeliest victims are left out first, so an owner is spared if the others are
    // deadlocked without it: one of them must be aborted anyway, and that may free this owner too.
    for at in 0..waits.len() {
        if stuck.excess[at].is_some() {
            stuck = Some(stuck.clone().without(vec![at], &edges)).filter(Stuck::any).unwrap_or(stuck);
        }
    }
    let mut candidate = Vec::new();
    for (wait, _) in waits.iter().zip(&stuck.excess).filter(|(_, excess)| excess.is_some()) {
        for mut observation in wait.iter().map(|&observation| observation.clone()) {
            observation
                .blockers
                .retain(|blocker| owners.get(&blocker.owner).is_some_and(|&owner| stuck.waits[owner] > 0));
            candidate.extend((!observation.blockers.is_empty()).then_some(observation));
        }
    }
    Some(candidate)
}

/// A shortest cycle through the victim of a candidate, or `None` if the candidate is empty.
pub(super) fn report<O: Clone + Ord, R: Clone>(candidate: &[Observation<O, R>]) -> Option<Deadlock<O, R>> {
    let mut first = BTreeMap::new();
    for (at, observation) in candidate.iter().enumerate() {
        first.entry(&observation.waiter.owner).or_insert(at);
    }
    let mut graph = WaitForGraph::new();
    for (at, observation) in candidate.iter().enumerate() {
        let blockers = observation.blockers.iter().filter_map(|blocker| first.get(&blocker.owner).copied());
        graph.set_wait(first[&observation.waiter.owner], at, blockers);
    }
    // The graph ignores an edge from an owner to itself, so a victim that waits only for itself has no cycle.
    let places = match graph.wait(0, usize::MAX, []) {
        Some(cycle) => cycle.waits().iter().map(|wait| wait.resource).collect(),
        None => vec![0],
    };
    let wait = |Observation { waiter, waits_at, .. }: &Observation<O, R>| Wait {
        node: Some(waits_at.node()),
        ..Wait::new(waiter.owner.clone(), waiter.resource.clone())
    };
    Deadlock::new(places.into_iter().filter_map(|at| candidate.get(at)).map(wait).collect())
}
