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

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Account {
    pub(super) stage: Stage,
    /// The names that it holds, caches or waits for, each with the size of what it announces.
    names: BTreeMap<Name, usize>,
    /// The same from before its last report, less those that the report has mentioned.
    stale: BTreeMap<Name, usize>,
    subscribed: BTreeSet<Name>,
    /// The size of all those names and announcements.
    bytes: usize,
}

impl Account {
    #[inline]
    pub(super) fn add(&mut self, name: Name) {
        self.names.entry(name).or_insert_with_key(|name| {
            self.bytes += name.len();
            0
        });
    }

    #[inline]
    pub(super) fn remove(&mut self, name: &Name) {
        self.bytes -= self.names.remove(name).map_or(0, |announced| name.len() + announced);
    }

    /// Counts the size of an announcement, and says whether its name is this node's.
    pub(super) fn note_announcement(&mut self, name: &Name, text: &str) -> bool {
        let Some(announced) = self.names.get_mut(name) else { return false };
        self.bytes = self.bytes - mem::replace(announced, text.len()) + text.len();
        true
    }

    pub(super) fn subscribe(&mut self, name: Name) {
        let size = name.len();
        self.bytes += if self.subscribed.insert(name) { size } else { 0 };
    }

    pub(super) fn unsubscribe(&mut self, name: &Name) {
        self.bytes -= if self.subscribed.remove(name) { name.len() } else { 0 };
    }

    /// Makes all its names stale, and ends its subscriptions, which it returns.
    pub(super) fn begin_anew(&mut self, stage: Stage) -> BTreeSet<Name> {
        self.stage = stage;
        self.stale.append(&mut self.names);
        self.bytes -= self.subscribed.iter().map(Name::len).sum::<usize>();
        mem::take(&mut self.subscribed)
    }

    /// Says whether `name` was stale, which it no longer is.
    pub(super) fn take_stale(&mut self, name: &Name) -> bool {
        self.stale.remove(name).inspect(|announced| self.bytes -= name.len() + announced).is_some()
    }

    pub(super) fn pop_stale(&mut self) -> Option<Name> {
        let (name, announced) = self.stale.pop_first()?;
        self.bytes -= name.len() + announced;
        Some(name)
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
        let count = self.names.len() + self.stale.len() + self.subscribed.len();
        count > 2 * MAX_CLIENT_TICKETS || self.bytes > 2 * MAX_CLIENT_BYTES
    }
}
