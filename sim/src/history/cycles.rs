//! Finding a cycle, and naming it by the kinds of its edges.

use std::collections::{BTreeMap, VecDeque};

use super::AnomalyKind;
use super::edges::Dependency::{self, Outdates, Overwrites, Phantom, Reads};
use super::edges::Edge;

/// Each anomaly, the kinds of one edge on its cycle, and the kinds of the rest.
const CYCLES: [(AnomalyKind, &[Dependency], &[Dependency]); 5] = [
    (AnomalyKind::G0, &[Overwrites], &[Overwrites]),
    (AnomalyKind::G1c, &[Reads], &[Overwrites, Reads]),
    (AnomalyKind::GSingle, &[Outdates, Phantom], &[Overwrites, Reads]),
    (AnomalyKind::G2Item, &[Outdates], &[Overwrites, Reads, Outdates]),
    (AnomalyKind::G2, &[Phantom], &[Overwrites, Reads, Outdates, Phantom]),
];

/// Finds a cycle of the gravest kind. It takes linear time when there is no cycle.
pub(super) fn find<'a, 'k, K>(
    txns: usize,
    edges: &'a [Edge<'k, K>],
) -> Option<(AnomalyKind, Vec<&'a Edge<'k, K>>)> {
    let edges = peel(txns, edges.iter().collect(), |edge| (edge.from, edge.to));
    let edges = peel(txns, edges, |edge| (edge.to, edge.from));
    CYCLES.into_iter().find_map(|(anomaly, first, rest)| {
        let mut out = vec![Vec::new(); txns];
        edges.iter().filter(|edge| rest.contains(&edge.kind)).for_each(|edge| out[edge.from].push(*edge));
        let cycle =
            edges.iter().filter(|edge| first.contains(&edge.kind)).find_map(|edge| close(edge, &out))?;
        Some((anomaly, cycle))
    })
}

/// Takes away, again and again, the edges from vertices that no edge leads to. Those are on no cycle.
fn peel<E>(txns: usize, mut edges: Vec<E>, ends: impl Fn(&E) -> (usize, usize)) -> Vec<E> {
    let (mut out, mut incoming) = (vec![Vec::new(); txns], vec![0_usize; txns]);
    for (from, to) in edges.iter().map(&ends) {
        out[from].push(to);
        incoming[to] += 1;
    }
    let mut free: Vec<usize> = (0..txns).filter(|&txn| incoming[txn] == 0).collect();
    while let Some(txn) = free.pop() {
        for &to in &out[txn] {
            incoming[to] -= 1;
            free.extend((incoming[to] == 0).then_some(to));
        }
    }
    edges.retain(|edge| incoming[ends(edge).0] > 0);
    edges
}

/// The shortest cycle that starts with `first` and goes on along `out`.
fn close<'a, 'k, K>(first: &'a Edge<'k, K>, out: &[Vec<&'a Edge<'k, K>>]) -> Option<Vec<&'a Edge<'k, K>>> {
    let (mut reached_by, mut next) = (BTreeMap::from([(first.to, first)]), VecDeque::from([first.to]));
    while !reached_by.contains_key(&first.from) {
        for &edge in &out[next.pop_front()?] {
            reached_by.entry(edge.to).or_insert_with(|| {
                next.push_back(edge.to);
                edge
            });
        }
    }
    let back = |edge: &&Edge<'k, K>| (edge.to != first.to).then(|| reached_by[&edge.from]);
    let mut cycle: Vec<_> = std::iter::successors(Some(reached_by[&first.from]), back).collect();
    cycle.reverse();
    Some(cycle)
}
