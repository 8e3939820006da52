//! Choosing members that all hear each other.

use std::collections::BTreeSet;

use entente_core::NodeId;

/// The problem is NP-hard, so the search stops after this many dead ends or results. That is enough
/// to be exact for any 9 nodes, and for any number of nodes with up to 8 broken links.
const BUDGET: usize = 256;

/// The subset of `nodes` with no `missing` link inside it that has the highest `score`.
///
/// `score` is `None` for a set that won't do. It must not rise when a node is taken out.
pub(super) fn best<S: Ord>(
    nodes: Vec<NodeId>,
    missing: &BTreeSet<(NodeId, NodeId)>,
    score: impl Fn(&[NodeId]) -> Option<S>,
) -> Option<Vec<NodeId>> {
    let mut best: Option<(S, Vec<NodeId>)> = None;
    let (mut open, mut budget) = (vec![nodes], BUDGET);
    while let Some(nodes) = open.pop().filter(|_| budget > 0) {
        let has = |id: &NodeId| nodes.binary_search(id).is_ok();
        let promising = score(&nodes).filter(|score| best.as_ref().is_none_or(|best| *score > best.0));
        let Some(points) = promising else {
            budget -= 1;
            continue;
        };
        // Branch on the node with the most missing links: either it goes, or all those others do.
        let conflicts: Vec<_> = missing.iter().filter(|(a, b)| has(a) && has(b)).collect();
        let degree = |id: &NodeId| conflicts.iter().filter(|(a, b)| a == id || b == id).count();
        let Some(worst) = nodes.iter().copied().filter(|_| !conflicts.is_empty()).max_by_key(degree) else {
            best = Some((points, nodes));
            budget -= 1;
            continue;
        };
        let fits = |id: &NodeId| !missing.contains(&(worst.min(*id), worst.max(*id)));
        open.push(nodes.iter().copied().filter(fits).collect());
        open.push(nodes.iter().copied().filter(|id| *id != worst).collect());
    }
    best.map(|(_, nodes)| nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_largest_clique_of_every_graph_of_five_nodes() {
        let pairs: Vec<_> = (0..5).flat_map(|a| (a + 1..5).map(move |b| (NodeId(a), NodeId(b)))).collect();
        for graph in 0..1 << pairs.len() {
            let cut = pairs.iter().enumerate().filter(|(bit, _)| graph >> bit & 1 == 1);
            let missing: BTreeSet<_> = cut.map(|(_, pair)| *pair).collect();
            let is_clique = |set: &u32| missing.iter().all(|(a, b)| set >> a.0 & set >> b.0 & 1 == 0);
            let largest = (0..32).filter(is_clique).map(u32::count_ones).max().unwrap();

            let found = best((0..5).map(NodeId).collect(), &missing, |nodes| Some(nodes.len())).unwrap();
            assert!(is_clique(&found.iter().map(|id| 1 << id.0).sum()));
            assert_eq!(found.len() as u32, largest, "{missing:?}");
        }
    }
}
