//! Rebuilding the algorithm's state in a new view.
//!
//! Each member reports what its tickets hold. Once a node has every member's report, it tells its
//! fresh algorithm of those holds and asks again for its waiters. So survivors keep their locks, and
//! whatever the nodes outside the view held, cached or wanted is forgotten.
//!
//! Reports can't conflict. They are made only when the view is installed, by which time every member
//! has stopped granting, and any member that an earlier view left out has seen its lease lapse.

use std::collections::BTreeSet;

use entente_core::{NodeId, View};

use super::announcements::Announcements;
use super::entry::Entry;
use super::{Announcement, Cx, Held, Locks, Message};
use crate::Algorithm;

/// The most holds in one message. Even with the longest names and announcements, this many fit the link's
/// limit.
const REPORT_SIZE: usize = 2048;
/// The most messages that a recovering node keeps from members that have finished sooner. Beyond that it
/// asks for a new view.
const MAX_DEFERRED: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recovery<M> {
    /// The members whose reports are not complete yet.
    awaited: BTreeSet<NodeId>,
    announcements: Announcements,
    /// Messages that will be handled once every report is in.
    deferred: Vec<(NodeId, Message<M>)>,
}

impl<M> Recovery<M> {
    pub(super) fn has_overflowed(&self) -> bool {
        self.deferred.len() >= MAX_DEFERRED
    }
}

impl<A: Algorithm> Locks<A> {
    /// Begins recovery by sending this node's holds to the members of the new view.
    pub(super) fn report(&mut self, view: &View, cx: &mut Cx<'_, A>) {
        let (awaited, node) = (view.ids().collect(), cx.id());
        self.recovery =
            Some(Recovery { awaited, announcements: Announcements::default(), deferred: Vec::new() });
        let holds =
            self.entries.iter().flat_map(|(name, entry)| entry.holders.iter().map(move |it| (name, it)));
        let holds = holds.map(|(name, holder)| {
            let announcement =
                holder.announce.clone().map(|text| Announcement { node, token: holder.token, text });
            Held { name: name.clone(), mode: holder.mode, announcement }
        });
        let all: Vec<Held> = holds.collect();
        let announced: Vec<Held> = all.iter().filter(|held| held.announcement.is_some()).cloned().collect();
        for member in view.ids() {
            let needs_all = member == view.leader() || !self.table.algorithm.is_coordinated();
            for part in if needs_all { &all } else { &announced }.chunks(REPORT_SIZE) {
                cx.send(member, Message::Report(part.to_vec()));
            }
            cx.send(member, Message::Reported);
        }
    }

    /// Handles a message during recovery, and starts granting again once every member has reported.
    pub(super) fn recover_with(&mut self, from: NodeId, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        let Some(recovery) = &mut self.recovery else { return };
        match message {
            Message::Report(holds) => {
                for Held { name, mode, announcement } in holds {
                    let unused = &mut Entry::default();
                    self.table.call(&name, unused, cx, |algorithm, step| algorithm.restore(from, mode, step));
                    recovery.announcements.0.extend(announcement.map(|announcement| (name, announcement)));
                }
            }
            Message::Reported => drop(recovery.awaited.remove(&from)),
            _ if recovery.has_overflowed() => {}
            other => recovery.deferred.push((from, other)),
        }
        let complete = |recovery: &mut Recovery<_>| recovery.awaited.is_empty() && !recovery.has_overflowed();
        let Some(Recovery { announcements, deferred, .. }) = self.recovery.take_if(complete) else { return };

        self.table.running = true;
        self.announcements.replace(announcements, cx);
        for (name, mode) in std::mem::take(&mut self.table.released_in_recovery) {
            self.with_entry(&name, |table, entry| table.put_back(&name, mode, entry, cx));
        }
        self.entries.retain(|name, entry| {
            self.table.advance(name, entry, cx);
            !entry.is_idle()
        });
        self.trim_cache(cx);
        deferred.into_iter().for_each(|(from, message)| self.handle(from, message, cx));
    }
}
