//! Reporting what this node holds, so that the algorithm's state can be rebuilt.
//!
//! Among peers, each member reports to all the others in each new view. Once a node has every report, it asks
//! its fresh algorithm again for its waiters. Under a coordinator, a node reports to it alone: when there is a
//! new one, and when the two have lost touch. It asks again once the coordinator says that it is ready. Either
//! way survivors keep their locks, and whatever was only cached or wanted is forgotten.
//!
//! Reports can't conflict. A node stops granting before it reports, nothing is granted until all who may have
//! a lease have reported, and a node whose names were freed has seen its lease lapse.
//!
//! A node may hold millions of names, and heartbeats must not wait for them. So it goes through them in slices.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;

use super::announcements::Announcements;
use super::contention::Watchers;
use super::entry::Entry;
use super::{Announcement, Cx, Held, Locks, Message, Ticket, Timer};
use crate::{Algorithm, Name};

/// The most names that one step deals with. Even with the longest names and announcements, a message about
/// this many fits the link's limit.
pub(super) const SLICE: usize = 1024;
/// The time between slices, in which other threads get the node's mutex.
pub(super) const SLICE_PAUSE: Duration = Duration::from_micros(50);
/// The most messages that a recovering node keeps from members that have finished sooner. Beyond that it
/// asks for a new view.
const MAX_DEFERRED: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recovery<M> {
    /// How many reports this node has begun.
    reports: u64,
    /// Among peers: the members whose reports are not complete yet.
    awaited: BTreeSet<NodeId>,
    /// The parts that have come of a longer list of announcements.
    pub(super) announcements: Announcements,
    /// Among peers: messages that will be handled once every report is in.
    deferred: Vec<(NodeId, Message<M>)>,
    /// Once it runs again: the first name whose waiters are yet to be asked for.
    unasked: Option<Name>,
    /// At a client: the last subscription that it has renewed, while more are to follow its answer.
    pub(super) resubscribed: Option<(Name, Ticket)>,
}

impl<M> Default for Recovery<M> {
    fn default() -> Self {
        let (awaited, announcements, deferred) = Default::default();
        Self { reports: 0, awaited, announcements, deferred, unasked: None, resubscribed: None }
    }
}

impl<M> Recovery<M> {
    pub(super) fn has_overflowed(&self) -> bool {
        self.deferred.len() >= MAX_DEFERRED
    }

    pub(super) fn abandon(&mut self) {
        *self = Self { reports: self.reports, ..Self::default() };
    }
}

/// What `node` reports of a name, if it holds it.
fn held(node: NodeId, name: &Name, entry: &Entry) -> Option<Held> {
    let (mut modes, mut announcement) = (BTreeMap::new(), None);
    for holder in &entry.holders {
        *modes.entry(holder.mode).or_default() += 1;
        let token = holder.token;
        announcement =
            holder.announce.clone().map(|text| Announcement { node, token, text }).or(announcement);
    }
    (!modes.is_empty()).then(|| Held { name: name.clone(), modes: modes.into_iter().collect(), announcement })
}

impl<A: Algorithm> Locks<A> {
    /// Stops granting, and begins a report in place of any that is under way.
    pub(super) fn report(&mut self, cx: &mut Cx<'_, A>) {
        self.table.stop();
        self.recovery.abandon();
        self.contention.watchers = Watchers::default();
        self.table.unreported = Some(Name::least());
        if self.table.coordinated {
            self.recovery.reports += 1;
            self.table.tell_coordinator(Message::Reporting(self.recovery.reports), cx);
        } else {
            self.recovery.awaited = self.table.view.iter().flat_map(|view| view.ids()).collect();
        }
        self.recover_slice(cx);
    }

    /// Reports the next slice of names or, once this node runs again, asks for their waiters.
    pub(super) fn recover_slice(&mut self, cx: &mut Cx<'_, A>) {
        let (Self { entries, table, recovery, contention, .. }, mut holds) = (self, Vec::new());
        let cursor = if table.running { &mut recovery.unasked } else { &mut table.unreported };
        let Some(first) = cursor.take().filter(|_| table.view.is_some()) else { return };
        let (mut rest, mut idle) = (entries.range_mut(first..), Vec::new());
        for (name, entry) in rest.by_ref().take(SLICE) {
            if table.running {
                table.advance(name, entry, cx);
                contention.ask(name, table, cx);
            } else {
                entry.detach();
                if !table.algorithm.shares() {
                    table.end_shared_claims(name, entry, cx);
                }
                // This node ignores its coordinator for now, and so may miss that the name is wanted.
                entry.wanted = table.coordinated && entry.is_held_exclusively();
                holds.extend(held(cx.id(), name, entry));
            }
            idle.extend(entry.is_idle().then(|| name.clone()));
        }
        let next = rest.next().map(|(name, _)| name.clone());
        idle.iter().for_each(|name| drop(entries.remove(name)));
        if next.is_some() {
            cx.set_timer(Timer::Recover, SLICE_PAUSE);
        }
        if table.running {
            recovery.unasked = next;
            return;
        }
        let send = |message: &dyn Fn() -> Message<A::Message>, cx: &mut Cx<'_, A>| match table.coordinated {
            true => table.tell_coordinator(message(), cx),
            false => table.broadcast(cx, message),
        };
        if !holds.is_empty() {
            send(&|| Message::Report(holds.clone()), cx);
        }
        if next.is_none() {
            send(&|| Message::Reported, cx);
        }
        table.unreported = next;
    }

    /// Handles a peer's message during recovery, and starts granting again once every member has reported.
    pub(super) fn recover_with(&mut self, from: NodeId, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        let Self { recovery, table, .. } = self;
        if recovery.awaited.is_empty() || recovery.has_overflowed() {
            return;
        }
        match message {
            Message::Report(holds) => {
                for Held { name, modes, announcement } in holds {
                    for mode in modes.into_iter().flat_map(|(mode, n)| (0..n.min(1 << 16)).map(move |_| mode))
                    {
                        let unused = &mut Entry::default();
                        table.call(&name, unused, cx, |algorithm, step| algorithm.restore(from, mode, step));
                    }
                    recovery.announcements.extend(announcement.map(|announcement| (name, announcement)));
                }
            }
            Message::Reported => drop(recovery.awaited.remove(&from)),
            other => recovery.deferred.push((from, other)),
        }
        if recovery.awaited.is_empty() {
            self.run_again(cx);
        }
    }

    /// Handles the coordinator's message after a report. All that it sent before it had that report is ignored.
    pub(super) fn await_coordinator(&mut self, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        let is_current = |report| report == self.recovery.reports && self.table.unreported.is_none();
        match message {
            Message::Announcements(report, some) if is_current(report) => {
                self.recovery.announcements.extend(some);
            }
            Message::Ready(report) if is_current(report) => self.run_again(cx),
            _ => {}
        }
    }

    fn run_again(&mut self, cx: &mut Cx<'_, A>) {
        self.table.running = true;
        if cx.id().is_client() {
            self.subscribe_again(cx);
        } else {
            self.announcements.replace(std::mem::take(&mut self.recovery.announcements), cx);
        }
        std::mem::take(&mut self.table.announced_in_recovery)
            .iter()
            .for_each(|it| self.announce_again(it, cx));
        self.sync_again(cx);
        for (name, mode) in std::mem::take(&mut self.table.released_in_recovery) {
            self.with_entry(&name, |table, entry| {
                entry.wanted = table.coordinated && mode.is_exclusive();
                table.put_back(&name, mode, entry, cx);
            });
        }
        self.recovery.unasked = Some(Name::least());
        self.recover_slice(cx);
        self.finish_step(cx);
        for (from, message) in std::mem::take(&mut self.recovery.deferred) {
            self.handle(from, message, cx);
        }
    }
}
