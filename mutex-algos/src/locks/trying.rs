//! Failing instead of waiting, under any algorithm.
//!
//! Most algorithms can't say "busy": they just don't answer yet. So a ticket that won't wait asks as
//! any other does, and if the grant isn't back at once it asks every member whether the name is in
//! use. One that is only cached is not. It keeps asking, since another may get in first.

use std::time::Duration;

use entente_core::NodeId;

use super::{Cx, Failure, Locks, Message, Ticket, Timer};
use crate::mode::Load;
use crate::{Algorithm, Name};

/// The wait before the round of queries that follows `round`.
pub(super) fn pause(round: u32) -> Duration {
    Duration::from_micros(500 << round.min(12))
}

impl<A: Algorithm> Locks<A> {
    pub(super) fn query(&mut self, name: Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        let waiter = self.entries.get_mut(&name).and_then(|entry| entry.waiter(ticket));
        let Some((round, load)) = waiter.and_then(|waiter| waiter.trying.as_mut()) else { return };
        if !self.table.running {
            return cx.set_timer(Timer::Query(ticket, name), pause(6));
        }
        (*round, *load) = (round.wrapping_add(1), Load::NONE);
        self.table.tell_all(cx, || Message::Query(name.clone(), ticket, *round));
        cx.set_timer(Timer::Query(ticket, name), pause(*round));
    }

    pub(super) fn on_query(&self, from: NodeId, name: Name, ticket: Ticket, round: u32, cx: &mut Cx<'_, A>) {
        if let Some(load) = self.entries.get(&name).map(|entry| entry.load()).filter(|it| *it != Load::NONE) {
            cx.send(from, Message::InUse(name, ticket, round, load));
        }
    }

    pub(super) fn on_in_use(
        &mut self,
        name: &Name,
        ticket: Ticket,
        round: u32,
        load: Load,
        cx: &mut Cx<'_, A>,
    ) {
        self.with_entry(name, |table, entry| {
            let Some(waiter) = entry.waiter(ticket) else { return };
            let Some((current, sum)) = &mut waiter.trying else { return };
            // Answers add up only within a round, but one that is enough alone counts however late.
            let total = if *current == round { sum.plus(load) } else { load };
            if *current == round {
                *sum = total;
            }
            if !total.with(waiter.mode, 1).fits() {
                table.fail(name, ticket, Failure::Busy, entry, cx);
            }
        });
    }
}
