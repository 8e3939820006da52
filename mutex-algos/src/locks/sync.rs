//! Round trips that bring what is announced up to date.
//!
//! An announcement is sent with no answer. Links keep order, so once a later message has been answered, the other
//! end has the announcement, and this node has all that was sent to it before the answer. The other end is the
//! coordinator, or among peers every member.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::NodeId;

use super::{Cx, Event, Failure, Locks, Message, Ticket};
use crate::{Algorithm, Name};

/// The round trips that are under way.
pub(super) type Syncs = BTreeMap<Ticket, RoundTrip>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RoundTrip {
    name: Name,
    /// The nodes that are yet to answer.
    awaited: BTreeSet<NodeId>,
}

impl<A: Algorithm> Locks<A> {
    pub(super) fn sync(&mut self, name: Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        if self.table.unsupported {
            return cx.emit(Event::Failed(ticket, Failure::Unsupported));
        } else if !self.table.usage.add(cx.id(), &name, None) {
            return cx.emit(Event::Failed(ticket, Failure::SessionFull));
        }
        self.syncs.insert(ticket, RoundTrip { name, awaited: BTreeSet::new() });
        self.send_sync(ticket, cx);
    }

    /// Begins each round trip again, since those of an earlier view or report get no answer.
    pub(super) fn sync_again(&mut self, cx: &mut Cx<'_, A>) {
        Vec::from_iter(self.syncs.keys().copied()).into_iter().for_each(|ticket| self.send_sync(ticket, cx));
    }

    fn send_sync(&mut self, ticket: Ticket, cx: &mut Cx<'_, A>) {
        if let Some(RoundTrip { name, awaited }) = self.syncs.get_mut(&ticket).filter(|_| self.table.running)
        {
            *awaited = self.table.keepers().collect();
            awaited.iter().for_each(|node| cx.send(*node, Message::Sync(name.clone(), ticket)));
        }
    }

    pub(super) fn on_synced(&mut self, from: NodeId, ticket: Ticket, place: usize, cx: &mut Cx<'_, A>) {
        let Some(RoundTrip { name, awaited }) = self.syncs.get_mut(&ticket) else { return };
        if awaited.remove(&from) && awaited.is_empty() {
            let place = if self.table.coordinated { place } else { self.announcements.arrivals.place(name) };
            self.end_sync(ticket);
            cx.emit(Event::Synced(ticket, place));
        }
    }

    pub(super) fn end_sync(&mut self, ticket: Ticket) {
        if let Some(RoundTrip { name, .. }) = self.syncs.remove(&ticket) {
            self.table.usage.remove(&name, None);
        }
    }
}
