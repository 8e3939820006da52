//! Try-locks and timeouts, under any algorithm.
//!
//! Most algorithms can't say "busy": they just don't answer yet. So a try-lock makes an ordinary request,
//! and if the grant doesn't come at once, it asks whether the name is in use: every member, or through a
//! coordinator just the nodes that are ahead of it. A name that is only cached doesn't count as in use. It
//! repeats the query, since another node may get the lock first.
//!
//! A ticket whose timeout has passed does the same from then on. Its timeout may be shorter than a round
//! trip, so the lack of a grant doesn't show that somebody else has the name.

use std::time::Duration;

use super::entry::Waiter;
use super::interface::Query;
use super::{Cx, Failure, Locks, Message, Ticket, Timer};
use crate::mode::Load;
use crate::{Algorithm, Name};

/// How long after its timeout a ticket waits for a grant, or for word that the name is in use.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// How long to wait after round number `round` of queries before the next. It doubles each time, up to
/// about two seconds.
pub(super) fn query_delay(round: u32) -> Duration {
    Duration::from_micros(500 << round.min(12))
}

/// How a ticket fails when its name is found to be in use.
fn in_use(unless_busy: bool) -> Failure {
    if unless_busy { Failure::Busy } else { Failure::TimedOut }
}

impl<A: Algorithm> Locks<A> {
    /// Handles the end of a ticket's timeout, and the end of its [`GRACE_PERIOD`].
    pub(super) fn time_out(&mut self, name: &Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        self.with_entry(name, |table, entry| {
            let Some(&mut Waiter { mode, timed_out, unless_busy, .. }) = entry.waiter(ticket) else { return };
            // A client may have had no session when it asked, which says nothing of the cluster.
            if !table.running && (timed_out || !cx.id().is_client()) {
                table.fail(name, ticket, Failure::NoView, entry, cx);
            } else if table.is_in_use_here(ticket, mode, entry) {
                table.fail(name, ticket, in_use(unless_busy), entry, cx);
            } else if timed_out {
                table.fail(name, ticket, Failure::NoAnswer, entry, cx);
            } else if let Some(waiter) = entry.waiter(ticket) {
                (waiter.timed_out, waiter.query) = (true, waiter.query.or(Some((0, Load::NONE))));
                cx.set_timer(Timer::Query(ticket, name.clone()), query_delay(0));
                cx.set_timer(Timer::Timeout(ticket, name.clone()), GRACE_PERIOD);
            }
        });
    }

    /// Begins a new round of asking whether the ticket's name is in use.
    pub(super) fn query(&mut self, name: Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        let waiter = self.entries.get_mut(&name).and_then(|entry| entry.waiter(ticket));
        let Some(Waiter { query: Some((round, load)), timed_out, .. }) = waiter else { return };
        if !self.table.running {
            if *timed_out && !cx.id().is_client() {
                return self.time_out(&name, ticket, cx);
            }
            return cx.set_timer(Timer::Query(ticket, name), query_delay(6));
        }
        (*round, *load) = (round.wrapping_add(1), Load::NONE);
        let query = Query { asker: cx.id(), name: name.clone(), ticket, round: *round };
        if self.table.coordinated {
            cx.send(cx.id(), Message::Query(query.clone()));
            self.table.tell_coordinator(Message::Inquire(query), cx);
        } else {
            self.table.broadcast(cx, || Message::Query(query.clone()));
        }
        cx.set_timer(Timer::Query(ticket, name), query_delay(*round));
    }

    pub(super) fn on_query(&self, query: Query, cx: &mut Cx<'_, A>) {
        // The order of waiters is known only within one node.
        let until = if query.asker == cx.id() { query.ticket } else { Ticket(u64::MAX) };
        let load = self.entries.get(&query.name).map(|it| it.load(until));
        if let Some(load) = load.filter(|it| *it != Load::NONE) {
            cx.send(query.asker, Message::InUse(query, load));
        }
    }

    pub(super) fn on_in_use(&mut self, query: Query, load: Load, cx: &mut Cx<'_, A>) {
        let Query { ref name, ticket, round, .. } = query;
        self.with_entry(name, |table, entry| {
            let Some(waiter) = entry.waiter(ticket) else { return };
            let Some((current, sum)) = &mut waiter.query else { return };
            // Answers are added up only within one round. A late answer still counts if it alone shows that
            // the name is in use.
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
