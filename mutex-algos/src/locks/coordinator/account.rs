//! What the coordinator knows of one member or client.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use crate::Name;
use crate::locks::{MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// It is new, or messages were lost. It keeps its names, and nothing but a report is heard from it.
    #[default]
    Unreported,
    /// Its report with this number is coming in.
    Reporting(u64),
    /// That report is complete. Its stale names are being freed, or other nodes are yet to report.
    Reported(u64),
    /// It is served.
    Ready,
    /// Its lease is over, and its names are being freed.
    Gone,
}

/// What one name of a node costs the coordinator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Cost {
    /// The modes in which the node holds it, and its wait.
    claims: usize,
    /// The size of the name, and of what the node announces for it.
    bytes: usize,
}

impl Cost {
    /// Has this total count `new` in place of `old`.
    #[inline]
    fn replace(&mut self, old: Self, new: Self) {
        self.claims = self.claims - old.claims + new.claims;
        self.bytes = self.bytes - old.bytes + new.bytes;
    }

    fn of_subscription(name: &Name) -> Self {
        Self { claims: 1, bytes: name.len() }
    }
}

const NONE: Cost = Cost { claims: 0, bytes: 0 };

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Account {
    pub(super) stage: Stage,
    /// The names that it holds, caches or waits for.
    names: BTreeMap<Name, Cost>,
    /// The same from before its last report, less those that the report has mentioned.
    stale: BTreeMap<Name, Cost>,
    subscribed: BTreeSet<Name>,
    total: Cost,
}

impl Account {
    /// Notes that the node has this many claims on a name.
    #[inline]
    pub(super) fn set(&mut self, name: Name, claims: usize) {
        let (size, cost) = (name.len(), self.names.entry(name).or_default());
        let new = Cost { claims, bytes: cost.bytes.max(size) };
        self.total.replace(mem::replace(cost, new), new);
    }

    #[inline]
    pub(super) fn remove(&mut self, name: &Name) {
        self.total.replace(self.names.remove(name).unwrap_or(NONE), NONE);
    }

    /// Counts the size of an announcement, and says whether its name is this node's.
    pub(super) fn note_announcement(&mut self, name: &Name, text: &str) -> bool {
        let Some(cost) = self.names.get_mut(name) else { return false };
        let new = Cost { bytes: name.len() + text.len(), ..*cost };
        self.total.replace(mem::replace(cost, new), new);
        true
    }

    pub(super) fn subscribe(&mut self, name: Name) {
        let cost = Cost::of_subscription(&name);
        if self.subscribed.insert(name) {
            self.total.replace(NONE, cost);
        }
    }

    pub(super) fn unsubscribe(&mut self, name: &Name) {
        if self.subscribed.remove(name) {
            self.total.replace(Cost::of_subscription(name), NONE);
        }
    }

    /// Makes all its names stale, and ends its subscriptions, which it returns.
    pub(super) fn begin_anew(&mut self, stage: Stage) -> BTreeSet<Name> {
        self.stage = stage;
        // The smaller map is moved, so that a report that begins again and again costs no more than its size.
        if self.stale.len() < self.names.len() {
            mem::swap(&mut self.stale, &mut self.names);
        }
        self.stale.extend(mem::take(&mut self.names));
        self.subscribed.iter().for_each(|name| self.total.replace(Cost::of_subscription(name), NONE));
        mem::take(&mut self.subscribed)
    }

    /// Says whether `name` was stale, which it no longer is.
    pub(super) fn take_stale(&mut self, name: &Name) -> bool {
        self.stale.remove(name).inspect(|cost| self.total.replace(*cost, NONE)).is_some()
    }

    pub(super) fn pop_stale(&mut self) -> Option<Name> {
        let (name, cost) = self.stale.pop_first()?;
        self.total.replace(cost, NONE);
        Some(name)
    }

    pub(super) fn has(&self, name: &Name) -> bool {
        self.names.contains_key(name)
    }

    pub(super) fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    pub(super) fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Whether it has twice what a client may. The margin is for its cache, and for releases on their way.
    #[inline]
    pub(super) fn is_over_limits(&self) -> bool {
        self.total.claims > 2 * MAX_CLIENT_TICKETS || self.total.bytes > 2 * MAX_CLIENT_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_and_announcements_count_against_the_limits_until_their_names_are_freed() {
        let (mut account, [x, y]) = (Account::default(), ["x", "y"].map(|it| Name::new(it).unwrap()));
        account.set(x.clone(), 2 * MAX_CLIENT_TICKETS);
        assert!(!account.is_over_limits());
        account.subscribe(y.clone());
        assert!(account.is_over_limits());

        account.set(x.clone(), 1);
        assert!(!account.note_announcement(&y, "not its name") && !account.is_over_limits());
        assert!(account.note_announcement(&x, &"a".repeat(2 * MAX_CLIENT_BYTES)) && account.is_over_limits());

        account.set(y.clone(), 1);
        account.begin_anew(Stage::Gone);
        assert!(account.take_stale(&y) && account.is_over_limits());
        assert_eq!((account.pop_stale(), account.total), (Some(x), NONE));
    }
}
