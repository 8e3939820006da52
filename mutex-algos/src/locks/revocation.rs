//! Ending holds against their holders' will.
//!
//! It is done at the holder's own node, which ends the guard and then releases as usual. So no algorithm needs to know
//! of it, and the guard has ended before anyone else can be granted the name.

use std::ops::RangeInclusive;

use entente_core::FencingToken;

use super::entry::Entry;
use super::recovery::SLICE;
use super::table::Table;
use super::{Cx, Event, Failure};
use crate::{Algorithm, Name};

impl<A: Algorithm> Table<A> {
    /// Ends the first slice of the holds with these tokens.
    pub(super) fn revoke(
        &mut self,
        name: &Name,
        tokens: &RangeInclusive<FencingToken>,
        entry: &mut Entry,
        cx: &mut Cx<'_, A>,
    ) {
        let revoked = entry.holders.iter().filter(|holder| tokens.contains(&holder.token));
        for ticket in Vec::from_iter(revoked.map(|holder| holder.ticket).take(SLICE)) {
            cx.emit(Event::Revoked(ticket));
            self.release(name, ticket, entry, cx);
        }
    }

    /// Ends the holds and waits that an earlier algorithm took, and that this one can't know of. It comes before the
    /// name is reported.
    pub(super) fn end_shared_claims(&mut self, name: &Name, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        while let Some(holder) = entry.holders.pop_back_if(|holder| !holder.mode.is_exclusive()) {
            cx.emit(Event::Revoked(holder.ticket));
            self.end_hold(name, &holder);
        }
        let shared = entry.waiters.iter().filter(|waiter| !waiter.mode.is_exclusive());
        for ticket in Vec::from_iter(shared.map(|waiter| waiter.ticket)) {
            self.fail(name, ticket, Failure::Unsupported, entry, cx);
        }
    }
}
