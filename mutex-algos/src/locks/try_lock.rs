//! Failing instead of waiting, under any algorithm.
//!
//! Most algorithms can't say "busy": they just don't answer yet. So a ticket that won't wait asks as
//! any other does, and if the grant isn't back at once it asks every member whether the name is in
//! use. One that is only cached is not. It keeps asking, since another may get in first.
//!
//! A ticket whose timeout passes does the same from then on. Its timeout may be shorter than a round
//! trip, so the mere lack of a grant doesn't show that the name is another's.

use std::time::Duration;

use entente_core::NodeId;

use super::entry::Waiter;
use super::{Cx, Failure, Locks, Message, Ticket, Timer};
use crate::mode::Load;
use crate::{Algorithm, Name};

/// How long after its timeout a ticket waits for a grant, or for word that the name is in use.
const OVERTIME: Duration = Duration::from_secs(1);

/// The wait before the round of queries that follows `round`.
pub(super) fn pause(round: u32) -> Duration {
    Duration::from_micros(500 << round.min(12))
}

/// How a ticket fails when its name is found to be in use.
fn in_use(unless_busy: bool) -> Failure {
    if unless_busy { Failure::Busy } else { Failure::TimedOut }
}

impl<A: Algorithm> Locks<A> {
    /// Handles the end of a ticket's timeout, and the end of its [`OVERTIME`].
    pub(super) fn time_out(&mut self, name: &Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        self.with_entry(name, |table, entry| {
            let Some(&mut Waiter { mode, overdue, unless_busy, .. }) = entry.waiter(ticket) else { return };
            if !table.running {
                table.fail(name, ticket, Failure::NoView, entry, cx);
            } else if table.is_in_use_here(ticket, mode, entry) {
                table.fail(name, ticket, in_use(unless_busy), entry, cx);
            } else if overdue {
                table.fail(name, ticket, Failure::NoAnswer, entry, cx);
            } else if let Some(waiter) = entry.waiter(ticket) {
                (waiter.overdue, waiter.trying) = (true, waiter.trying.or(Some((0, Load::NONE))));
                cx.set_timer(Timer::Query(ticket, name.clone()), pause(0));
                cx.set_timer(Timer::Timeout(ticket, name.clone()), OVERTIME);
            }
        });
    }

    pub(super) fn query(&mut self, name: Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        let waiter = self.entries.get_mut(&name).and_then(|entry| entry.waiter(ticket));
        let Some(Waiter { trying: Some((round, load)), overdue, .. }) = waiter else { return };
        if !self.table.running {
            if *overdue {
                return self.time_out(&name, ticket, cx);
            }
            return cx.set_timer(Timer::Query(ticket, name), pause(6));
        }
        (*round, *load) = (round.wrapping_add(1), Load::NONE);
        self.table.tell_all(cx, || Message::Query(name.clone(), ticket, *round));
        cx.set_timer(Timer::Query(ticket, name), pause(*round));
    }

    pub(super) fn on_query(&self, from: NodeId, name: Name, ticket: Ticket, round: u32, cx: &mut Cx<'_, A>) {
        // The order of waiters is known only within one node.
        let until = if from == cx.id() { ticket } else { Ticket(u64::MAX) };
        if let Some(load) = self.entries.get(&name).map(|it| it.load(until)).filter(|it| *it != Load::NONE) {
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
                let failure = in_use(waiter.unless_busy);
                table.fail(name, ticket, failure, entry, cx);
            }
        });
    }
}
