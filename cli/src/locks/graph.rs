//! Who waits for whom.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use entente::{Claimant, LockKind, LockState, NodeId};

use crate::output::{line, span, text};

/// A tree is indented this far at most, so that a long chain of waits takes no more room than a list.
const MAX_DEPTH: usize = 32;

/// An owner, or all that a process does without one.
type Party = (NodeId, Option<u64>);

fn party(claimant: &Claimant) -> Party {
    (claimant.node, claimant.owner)
}

fn label(lock: &LockState) -> String {
    let name = text(&lock.name);
    if lock.kind == LockKind::Lock { format!("`{name}`") } else { format!("{} `{name}`", lock.kind) }
}

/// The names that somebody waits for, with their holders and their waiters.
pub(super) struct Graph<'a> {
    locks: Vec<&'a LockState>,
    /// Each party that holds some of those, with their places in `locks`.
    holds: BTreeMap<Party, (&'a Claimant, BTreeSet<usize>)>,
}

enum Branch<'a> {
    /// A party, as the root of a tree or as a waiter.
    Party(&'a Claimant),
    Lock(usize),
}

impl<'a> Graph<'a> {
    pub(super) fn of(locks: &'a [LockState]) -> Self {
        let locks = Vec::from_iter(locks.iter().filter(|lock| !lock.waiters.is_empty()));
        let mut holds = BTreeMap::<_, (_, BTreeSet<_>)>::new();
        for (place, lock) in locks.iter().enumerate() {
            for holder in &lock.holders {
                holds.entry(party(holder)).or_insert((holder, BTreeSet::new())).1.insert(place);
            }
        }
        Self { locks, holds }
    }

    /// Under each party, what it holds; under each name, who waits for it. The roots are those that hold up the rest.
    pub(super) fn tree(&self) -> String {
        let waiting = BTreeSet::from_iter(self.locks.iter().flat_map(|lock| &lock.waiters).map(party));
        let mut holders = Vec::from_iter(self.holds.iter());
        // Those that wait themselves come up under another, unless they are on a cycle.
        holders.sort_by_key(|(party, _)| waiting.contains(party));
        let holders = holders.into_iter().map(|(_, (holder, _))| Branch::Party(holder));
        let roots = holders.chain((0..self.locks.len()).map(Branch::Lock));
        let mut stack = Vec::from_iter(roots.map(|root| (0, root)).rev());

        let (mut tree, mut parties_shown, mut locks_shown) =
            (String::new(), BTreeSet::new(), BTreeSet::new());
        while let Some((depth, branch)) = stack.pop() {
            let (is_new, words, below): (_, _, Vec<_>) = match branch {
                Branch::Party(it) => {
                    let held = self.holds.get(&party(it)).into_iter().flat_map(|(_, places)| places);
                    let waits = if depth > 0 {
                        format!("awaited for {} by ", span(it.duration))
                    } else {
                        String::new()
                    };
                    let is_new = parties_shown.insert(party(it)) || !self.holds.contains_key(&party(it));
                    let below = held.take(if is_new { usize::MAX } else { 0 }).copied().map(Branch::Lock);
                    (is_new, line(&format!("{waits}{it}")), below.collect())
                }
                Branch::Lock(place) => {
                    let (lock, is_new) = (self.locks[place], locks_shown.insert(place));
                    let words = format!(
                        "{} {}",
                        if depth > 0 { "holds" } else { "nobody who answers holds" },
                        label(lock)
                    );
                    (
                        is_new,
                        words,
                        lock.waiters
                            .iter()
                            .take(if is_new { usize::MAX } else { 0 })
                            .map(Branch::Party)
                            .collect(),
                    )
                }
            };
            if is_new || depth > 0 {
                let (indent, again) =
                    ("  ".repeat(depth.min(MAX_DEPTH)), if is_new { "" } else { " (see above)" });
                _ = writeln!(tree, "{indent}{words}{again}");
                stack.extend(below.into_iter().rev().map(|branch| (depth + 1, branch)));
            }
        }
        if tree.is_empty() { "nobody waits".into() } else { tree.trim_end().into() }
    }

    /// An arrow goes from each waiter to its name, and from each name to its holders.
    pub(super) fn dot(&self) -> String {
        let quote = |label: String| label.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let (mut dot, mut parties) = (String::from("digraph waits {\n"), BTreeMap::new());
        for (place, lock) in self.locks.iter().enumerate() {
            _ = writeln!(dot, "  lock{place} [shape=box, label=\"{}\"];", quote(label(lock)));
            for claimant in lock.holders.iter().chain(&lock.waiters) {
                let next = parties.len();
                let number = *parties.entry(party(claimant)).or_insert_with(|| {
                    _ = writeln!(dot, "  party{next} [label=\"{}\"];", quote(line(&claimant.to_string())));
                    next
                });
                let (lock, party, time) =
                    (format!("lock{place}"), format!("party{number}"), span(claimant.duration));
                _ = match claimant.token {
                    Some(_) => writeln!(dot, "  {lock} -> {party} [label=\"held for {time}\"];"),
                    None => writeln!(dot, "  {party} -> {lock} [label=\"waits for {time}\", style=dashed];"),
                };
            }
        }
        dot + "}"
    }
}
