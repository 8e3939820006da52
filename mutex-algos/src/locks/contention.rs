//! Telling a holder whether anybody waits for its name.
//!
//! An algorithm says so only of an exclusive hold, and never takes it back. So a holder that wants to know asks for
//! itself: it asks the coordinator, which has the queue, or among peers each member, which has its own waiters. They
//! answer at once and after each change. A name that nobody asks about costs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use entente_core::NodeId;

use super::entry::Entry;
use super::table::Table;
use super::{Cx, Event, Locks, Message};
use crate::{Algorithm, Name};

/// The holders that have asked this node about waiters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Watchers(BTreeMap<(Name, NodeId), Watcher>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Watcher {
    round: u64,
    /// What it was told last.
    told: Option<bool>,
}

fn of(name: &Name) -> RangeInclusive<(Name, NodeId)> {
    (name.clone(), NodeId(0))..=(name.clone(), NodeId(u64::MAX))
}

impl Watchers {
    /// Adds a holder. It is answered by the next [`tell`](Self::tell).
    pub(super) fn insert(&mut self, name: Name, holder: NodeId, round: u64) {
        self.0.insert((name, holder), Watcher { round, told: None });
    }

    #[inline]
    pub(super) fn remove(&mut self, name: &Name, holder: NodeId) {
        if !self.0.is_empty() {
            self.0.remove(&(name.clone(), holder));
        }
    }

    /// Tells the holders of `name` whether it has waiters, if that is news to them.
    #[inline]
    pub(super) fn tell<A: Algorithm>(
        &mut self,
        name: &Name,
        has_waiters: impl Fn() -> bool,
        cx: &mut Cx<'_, A>,
    ) {
        if self.0.is_empty() {
            return;
        }
        let has_waiters = has_waiters();
        for ((_, holder), watcher) in self.0.range_mut(of(name)) {
            if watcher.told.replace(has_waiters) != Some(has_waiters) {
                cx.send(*holder, Message::Waiters(name.clone(), watcher.round, has_waiters));
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Contention {
    /// The names that this node holds and has asked about.
    watched: BTreeMap<Name, Watched>,
    /// How many times it has asked. An answer to an earlier round may be about an earlier hold.
    rounds: u64,
    /// Among peers: those who have asked this node.
    pub(super) watchers: Watchers,
    /// The names that may have gained or lost a waiter in this step.
    touched: Vec<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Watched {
    round: u64,
    /// The nodes that have said that somebody waits.
    elsewhere: BTreeSet<NodeId>,
    /// What the user was told last.
    told: Option<bool>,
}

impl Contention {
    #[inline]
    pub(super) fn touch(&mut self, name: &Name) {
        if !(self.watched.is_empty() && self.watchers.0.is_empty()) {
            self.touched.push(name.clone());
        }
    }

    #[inline]
    pub(super) fn is_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    pub(super) fn is_watched(&self, name: &Name) -> bool {
        self.watched.contains_key(name)
    }

    /// Asks about `name` if it is watched. That is done again after each report, which makes the others forget.
    pub(super) fn ask<A: Algorithm>(&mut self, name: &Name, table: &Table<A>, cx: &mut Cx<'_, A>) {
        if let Some(watched) = self.watched.get_mut(name).filter(|_| table.running) {
            self.rounds += 1;
            watched.round = self.rounds;
            watched.elsewhere.retain(|node| table.keepers().any(|keeper| keeper == *node));
            self.touched.push(name.clone());
            table.keepers().for_each(|node| cx.send(node, Message::WatchWaiters(name.clone(), self.rounds)));
        }
    }

    pub(super) fn on_waiters(&mut self, from: NodeId, name: Name, round: u64, has_waiters: bool) {
        if let Some(Watched { elsewhere, .. }) = self.watched.get_mut(&name).filter(|it| it.round == round) {
            _ = if has_waiters { elsewhere.insert(from) } else { elsewhere.remove(&from) };
            self.touched.push(name);
        }
    }

    /// Every hold of this node has ended.
    pub(super) fn lapse(&mut self) {
        self.watched.clear();
    }
}

impl<A: Algorithm> Locks<A> {
    pub(super) fn watch_waiters(&mut self, name: Name, cx: &mut Cx<'_, A>) {
        let Self { contention, entries, table, .. } = self;
        if let Some(watched) = contention.watched.get_mut(&name) {
            watched.told = None;
        } else if entries.get(&name).is_some_and(|entry| !entry.holders.is_empty()) {
            contention.watched.insert(name.clone(), Watched::default());
            contention.ask(&name, table, cx);
        }
        contention.touched.push(name);
    }

    /// Tells this node's holders, and those who have asked it, of the waiters that have come or gone in this step.
    pub(super) fn tell_of_waiters(&mut self, cx: &mut Cx<'_, A>) {
        let Self { contention: Contention { watched, watchers, touched, .. }, entries, table, .. } = self;
        for name in touched.drain(..) {
            let entry = entries.get(&name).map(Box::as_ref);
            watchers.tell(&name, || entry.is_some_and(Entry::is_waited_for), cx);
            match (watched.get_mut(&name), entry.filter(|entry| !entry.holders.is_empty())) {
                (None, _) => {}
                (Some(Watched { elsewhere, told, .. }), Some(entry)) => {
                    let is_wanted = !elsewhere.is_empty() || entry.is_waited_for();
                    if told.replace(is_wanted) != Some(is_wanted) {
                        cx.emit(Event::Wanted(name, is_wanted));
                    }
                }
                (Some(_), None) => {
                    watched.remove(&name);
                    table.keepers().for_each(|node| cx.send(node, Message::UnwatchWaiters(name.clone())));
                }
            }
        }
    }
}
