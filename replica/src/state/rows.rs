//! The rows of the store, in a tree that can summarize any range of keys without visiting it.
//!
//! A commit must check that each range that its transaction scanned is unchanged. It is if it has as many
//! rows as it had, and none of them is newer than the scan. Every subtree knows its number of rows and its
//! newest revision, so the check takes logarithmic time however large the range is.
//!
//! The tree is balanced by weight, as in Adams's "Efficient sets: a balancing act". It is persistent: a clone
//! shares all nodes, and a write copies the shared nodes on its path. So a reader keeps its revision for free.

use std::cmp::Ordering;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, iter, mem};

use entente_txn::internal::{Bytes, Key, Span, row_size};
use serde::{Deserialize, Serialize};

/// A node is rotated when one of its sides weighs more than this many times the other.
const MAX_IMBALANCE: u64 = 3;
/// A single rotation will do if the heavy side's inner child weighs less than this many times its outer one.
const SINGLE_ROTATION: u64 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    /// The revision that wrote it.
    pub(crate) revision: u64,
    pub(crate) value: Bytes,
}

/// What is known of a set of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Summary {
    pub(crate) count: u64,
    /// The highest revision of any of them, or 0 if there are none.
    pub(crate) newest: u64,
}

impl Summary {
    fn around(left: Self, row: &Row, right: Self) -> Self {
        Self { count: left.count + 1 + right.count, newest: left.newest.max(row.revision).max(right.newest) }
    }
}

/// All the rows of the store, and their size. Clones are cheap, and don't change with the original.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rows {
    tree: RowTree,
    size: u64,
}

impl Rows {
    /// What they count towards the quota, which is about the memory that they take.
    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Adds a row, or replaces the one that has its key.
    pub(crate) fn insert(&mut self, key: Key, row: Row) {
        self.size += row_size(&key, Some(&row.value));
        self.size -= row_size(&key, self.tree.insert(key.clone(), row).map(|old| old.value).as_ref());
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        self.size -= row_size(key, self.tree.get(key).map(|old| &old.value));
        self.tree.remove(key);
    }
}

impl Deref for Rows {
    type Target = RowTree;

    fn deref(&self) -> &RowTree {
        &self.tree
    }
}

/// An ordered map from keys to rows. Clones are cheap, and don't change with the original.
#[derive(Clone, Default)]
pub(crate) struct RowTree {
    root: Option<Arc<Node>>,
    summary: Summary,
}

#[derive(Clone)]
struct Node {
    key: Key,
    row: Row,
    /// The rows with lower keys, and those with higher keys.
    children: [RowTree; 2],
}

const LEFT: usize = 0;
const RIGHT: usize = 1;

impl RowTree {
    /// The number of rows.
    pub(crate) fn count(&self) -> u64 {
        self.summary.count
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Row> {
        let mut node = self.root.as_deref()?;
        loop {
            node = match key.cmp(&node.key) {
                Ordering::Equal => return Some(&node.row),
                Ordering::Less => node.children[LEFT].root.as_deref()?,
                Ordering::Greater => node.children[RIGHT].root.as_deref()?,
            };
        }
    }

    /// All rows, in the order of their keys.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Key, &Row)> {
        self.iter_from(None)
    }

    /// The rows in a range, in the order of their keys.
    pub(crate) fn scan<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = (&'a Key, &'a Row)> {
        self.iter_from(Some(&span.start)).take_while(|(key, _)| **key < span.end)
    }

    fn iter_from(&self, start: Option<&Key>) -> impl Iterator<Item = (&Key, &Row)> + use<'_> {
        let mut stack = Vec::new();
        self.descend(start, &mut stack);
        iter::from_fn(move || {
            let node = stack.pop()?;
            node.children[RIGHT].descend(None, &mut stack);
            Some((&node.key, &node.row))
        })
    }

    /// Walks to the first row at or after `start`, and stacks each node on the way that is yet to be visited.
    fn descend<'a>(&'a self, start: Option<&Key>, stack: &mut Vec<&'a Node>) {
        let mut tree = self;
        while let Some(node) = tree.root.as_deref() {
            if start.is_some_and(|start| node.key < *start) {
                tree = &node.children[RIGHT];
            } else {
                stack.push(node);
                tree = &node.children[LEFT];
            }
        }
    }

    /// Summarizes the rows in a range. It visits only the nodes on the paths to the range's two ends.
    pub(crate) fn summarize(&self, span: &Span) -> Summary {
        self.summarize_between(Some(&span.start), Some(&span.end))
    }

    fn summarize_between(&self, start: Option<&Key>, end: Option<&Key>) -> Summary {
        let Some(Node { key, row, children: [left, right] }) = self.root.as_deref() else {
            return Summary::default();
        };
        match (start, end) {
            (None, None) => self.summary,
            (Some(start), _) if key < start => right.summarize_between(Some(start), end),
            (_, Some(end)) if key >= end => left.summarize_between(start, Some(end)),
            _ => {
                Summary::around(left.summarize_between(start, None), row, right.summarize_between(None, end))
            }
        }
    }

    /// Adds a row, and gives the one that it replaces.
    fn insert(&mut self, key: Key, row: Row) -> Option<Row> {
        let old = match self.root.as_mut().map(Arc::make_mut) {
            None => {
                self.root = Some(Arc::new(Node { key, row, children: Default::default() }));
                None
            }
            Some(node) => match key.cmp(&node.key) {
                Ordering::Equal => Some(mem::replace(&mut node.row, row)),
                Ordering::Less => node.children[LEFT].insert(key, row),
                Ordering::Greater => node.children[RIGHT].insert(key, row),
            },
        };
        self.rebalance();
        old
    }

    /// Removes the row that has this key, if there is one.
    fn remove(&mut self, key: &Key) {
        let Some(node) = self.root.as_mut().map(Arc::make_mut) else { return };
        match key.cmp(&node.key) {
            Ordering::Less => node.children[LEFT].remove(key),
            Ordering::Greater => node.children[RIGHT].remove(key),
            Ordering::Equal => match node.children[RIGHT].pop_first() {
                Some(successor) => (node.key, node.row) = successor,
                None => *self = mem::take(&mut node.children[LEFT]),
            },
        }
        self.rebalance();
    }

    fn pop_first(&mut self) -> Option<(Key, Row)> {
        let node = Arc::make_mut(self.root.as_mut()?);
        if let Some(first) = node.children[LEFT].pop_first() {
            self.rebalance();
            return Some(first);
        }
        let first = (node.key.clone(), node.row.clone());
        *self = mem::take(&mut node.children[RIGHT]);
        Some(first)
    }

    fn weight(&self) -> u64 {
        self.summary.count + 1
    }

    /// Restores the root's balance and summary after one row below it has been added, changed or removed.
    fn rebalance(&mut self) {
        let Some(node) = self.root.as_deref() else { return };
        let outweighs =
            |side: &usize| node.children[*side].weight() > MAX_IMBALANCE * node.children[1 - side].weight();
        match [LEFT, RIGHT].into_iter().find(outweighs) {
            None => self.update_summary(),
            Some(outer) => {
                let (inner, heavy) = (1 - outer, self.child(outer));
                if heavy.child(inner).weight() >= SINGLE_ROTATION * heavy.child(outer).weight() {
                    heavy.rotate_up(inner);
                }
                self.rotate_up(outer);
            }
        }
    }

    /// Makes the child on `side` the root.
    fn rotate_up(&mut self, side: usize) {
        let mut raised = mem::take(self.child(side));
        *self.child(side) = mem::take(raised.child(1 - side));
        self.update_summary();
        *raised.child(1 - side) = mem::take(self);
        raised.update_summary();
        *self = raised;
    }

    fn child(&mut self, side: usize) -> &mut Self {
        &mut Arc::make_mut(self.root.as_mut().expect("only a tree that has rows is rotated")).children[side]
    }

    fn update_summary(&mut self) {
        if let Some(Node { row, children: [left, right], .. }) = self.root.as_deref() {
            self.summary = Summary::around(left.summary, row, right.summary);
        }
    }
}

impl fmt::Debug for RowTree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RowTree").field(&self.summary).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn key(number: u8) -> Key {
        Key::new("t", &[number]).unwrap()
    }

    fn is_balanced(tree: &RowTree) -> bool {
        tree.root.as_deref().is_none_or(|Node { children: [left, right], .. }| {
            left.weight().max(right.weight()) <= MAX_IMBALANCE * left.weight().min(right.weight())
                && is_balanced(left)
                && is_balanced(right)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(0),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Each edit writes a key at some revision, or removes it. A clone is kept after each.
        #[test]
        fn every_version_of_a_tree_agrees_with_a_map_and_is_balanced(
            edits in vec((0..80_u8, proptest::option::weighted(0.65, 0..1000_u64), 0..82_u8, 0..82_u8), 1..200),
        ) {
            let (mut tree, mut map, mut versions) = (RowTree::default(), BTreeMap::new(), Vec::new());
            for (at, revision, start, end) in edits {
                match revision {
                    Some(revision) => {
                        tree.insert(key(at), Row { revision, value: [at][..].into() });
                        map.insert(key(at), revision);
                    }
                    None => {
                        tree.remove(&key(at));
                        map.remove(&key(at));
                    }
                }
                versions.push((tree.clone(), map.clone(), key(start)..key(end)));
            }
            for (tree, map, span) in versions {
                let within: Vec<_> = map.iter().filter(|(key, _)| span.contains(key)).collect();
                let newest = within.iter().map(|(_, revision)| **revision).max().unwrap_or(0);
                prop_assert_eq!(tree.summarize(&span), Summary { count: within.len() as u64, newest });
                prop_assert!(tree.scan(&span).map(|(key, row)| (key, &row.revision)).eq(within));
                prop_assert!(tree.iter().map(|(key, row)| (key, &row.revision)).eq(&map));
                prop_assert_eq!(tree.get(&span.start).map(|row| &row.revision), map.get(&span.start));
                prop_assert!(is_balanced(&tree));
            }
        }
    }
}
