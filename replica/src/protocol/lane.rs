//! Requests on their way to the leader.
//!
//! One message is under way at a time, and whatever gathers meanwhile goes into the next. So under load
//! many commits share an entry and a sync, and many reads share a round of heartbeats.

use std::collections::VecDeque;

use entente_core::{NodeId, Time};

use super::{Serial, Ticket};

/// A leader and its term.
pub(super) type Route = (NodeId, u64);

pub(super) struct Item<T> {
    /// `None` once it has been answered, or if nobody waits for it.
    pub(super) ticket: Option<Ticket>,
    pub(super) deadline: Time,
    pub(super) load: T,
    pub(super) size: usize,
    /// Whether it was sent before and no verdict came.
    pub(super) doubt: bool,
}

struct Flight<T> {
    serial: Serial,
    route: Route,
    sent: Time,
    items: Vec<Item<T>>,
}

pub(super) struct Lane<T> {
    queue: VecDeque<Item<T>>,
    flight: Option<Flight<T>>,
    /// The leader has declined, and isn't asked again just yet.
    pub(super) resting: bool,
}

impl<T> Lane<T> {
    pub(super) fn new() -> Self {
        Self { queue: VecDeque::new(), flight: None, resting: false }
    }

    pub(super) fn push(&mut self, ticket: Option<Ticket>, deadline: Time, load: T, size: usize) {
        self.queue.push_back(Item { ticket, deadline, load, size, doubt: false });
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.flight.is_none()
    }

    /// The items to send now, if any, up to the one that takes them to `room` bytes.
    pub(super) fn launch(
        &mut self,
        route: Route,
        now: Time,
        mut room: usize,
        serial: impl FnOnce() -> Serial,
    ) -> Option<(Serial, &[Item<T>])> {
        self.recall(|flown, _| flown != route);
        if self.flight.is_some() || self.resting || self.queue.is_empty() {
            return None;
        }
        let mut items = Vec::new();
        while let Some(item) = self.queue.pop_front_if(|_| room > 0) {
            room = room.saturating_sub(item.size);
            items.push(item);
        }
        let flight = self.flight.insert(Flight { serial: serial(), route, sent: now, items });
        Some((flight.serial, &flight.items))
    }

    /// The items that a reply is about, if it is the one that is awaited.
    pub(super) fn land(&mut self, from: NodeId, serial: Serial) -> Option<Vec<Item<T>>> {
        Some(self.flight.take_if(|flight| flight.serial == serial && flight.route.0 == from)?.items)
    }

    /// Gives up on the reply, if `lost` says so of the route and the time of sending.
    pub(super) fn recall(&mut self, lost: impl FnOnce(Route, Time) -> bool) {
        if let Some(flight) = self.flight.take_if(|flight| lost(flight.route, flight.sent)) {
            self.requeue(flight.items, true);
        }
    }

    pub(super) fn requeue(&mut self, items: Vec<Item<T>>, doubt: bool) {
        for item in items.into_iter().rev().filter(|item| item.ticket.is_some()) {
            self.queue.push_front(Item { doubt: item.doubt || doubt, ..item });
        }
    }

    /// Shows `fail` each request whose time is up, with whether it may have reached the log.
    pub(super) fn expire(&mut self, now: Time, mut fail: impl FnMut(Ticket, &T, bool)) {
        for item in self.flight.iter_mut().flat_map(|flight| &mut flight.items) {
            let deadline = item.deadline;
            item.ticket
                .take_if(|_| deadline <= now)
                .into_iter()
                .for_each(|ticket| fail(ticket, &item.load, true));
        }
        while let Some(item) = self.queue.pop_front_if(|item| item.deadline <= now) {
            item.ticket.into_iter().for_each(|ticket| fail(ticket, &item.load, item.doubt));
        }
    }
}
