//! Rebuilding the algorithm's state in a new view.
//!
//! Each member reports what its tickets hold. Once a node has every member's report, it tells its
//! fresh algorithm of those holds and asks again for its waiters. So survivors keep their locks, and
//! what the dead held, cached or wanted is simply never mentioned again.
//!
//! Reports can't conflict. They are made only when the view is installed, by which time every member
//! has stopped granting, and any member that an earlier view left out has seen its lease lapse.

use std::collections::BTreeSet;

use entente_core::{NodeId, View};

use super::board::Board;
use super::entry::Entry;
use super::{Announcement, Cx, Held, Locks, Message};
use crate::Algorithm;

/// Holds in one message. With the longest names and announcements it stays within the link's limit.
const REPORT_SIZE: usize = 2048;
/// The most messages that are kept from members that have recovered sooner.
const MAX_DEFERRED: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recovery<M> {
    awaited: BTreeSet<NodeId>,
    board: Board,
    deferred: Vec<(NodeId, Message<M>)>,
}

impl<M> Recovery<M> {
    pub(super) fn has_overflowed(&self) -> bool {
        self.deferred.len() >= MAX_DEFERRED
    }
}

impl<A: Algorithm> Locks<A> {
    pub(super) fn report(&mut self, view: &View, cx: &mut Cx<'_, A>) {
        let (awaited, node) = (view.ids().collect(), cx.id());
        self.recovery = Some(Recovery { awaited, board: Board::default(), deferred: Vec::new() });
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

    pub(super) fn recover_with(&mut self, from: NodeId, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        let Some(recovery) = &mut self.recovery else { return };
        match message {
            Message::Report(holds) => {
                for Held { name, mode, announcement } in holds {
                    let unused = &mut Entry::default();
                    self.table.call(&name, unused, cx, |algorithm, step| algorithm.restore(from, mode, step));
                    recovery.board.0.extend(announcement.map(|announcement| (name, announcement)));
                }
            }
            Message::Reported => drop(recovery.awaited.remove(&from)),
            _ if recovery.has_overflowed() => {}
            other => recovery.deferred.push((from, other)),
        }
        let complete = |recovery: &mut Recovery<_>| recovery.awaited.is_empty() && !recovery.has_overflowed();
        let Some(Recovery { board, deferred, .. }) = self.recovery.take_if(complete) else { return };

        self.table.running = true;
        self.board.replace(board, cx);
        for (name, mode) in std::mem::take(&mut self.table.owed) {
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
