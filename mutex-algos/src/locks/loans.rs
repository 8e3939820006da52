//! Taking a cached lock again without stepping the protocol.
//!
//! A hold that would leave its name in the cache need not be released at all. It can be *lent* to the node's own
//! callers, who pass it among themselves through a slot, with a range of tokens to count up in. To the lock table it
//! stays one exclusive hold of one ticket, so no other node can have the name whatever the callers do.
//!
//! Before a step that concerns the name, the loan is *recalled*. If a caller has it just then, that caller's hold
//! becomes an ordinary one. If not, the ticket is released. So a waiter, a try-lock or a report finds the table as
//! if every grant had gone through it.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{array, fmt};

use crossbeam_utils::CachePadded;
use entente_core::internal::sync::Mutex;
use entente_core::{FencingToken, Protocol, Time};

use super::{Cx, Locks, Request, Ticket};
use crate::{Algorithm, Name};

/// A name has one slot, which it takes from any other name that is there.
const SLOTS: usize = u64::BITS as usize;

fn slot_of(name: &Name) -> usize {
    name.spread() as usize % SLOTS
}

/// The holds that are lent, each with the lease `L` that it stands on. Any thread may use them.
pub struct Loans<L>([CachePadded<Mutex<Option<Loan<L>>>>; SLOTS]);

struct Loan<L> {
    name: Name,
    ticket: Ticket,
    lease: L,
    /// The tokens that are yet to be used.
    tokens: RangeInclusive<u64>,
    /// The token and the time of the last grant.
    last: Option<(FencingToken, Time)>,
    is_held: bool,
}

impl<L: Clone> Loans<L> {
    /// Takes `name` if it is lent and free. `check` is shown the lease, and gives the time unless that has run out.
    #[inline(always)]
    pub fn take(
        &self,
        name: &Name,
        check: impl FnOnce(&L) -> Option<Time>,
    ) -> Option<(Ticket, FencingToken, L)> {
        let mut slot = self.0[slot_of(name)].lock();
        let loan = slot.as_mut().filter(|loan| !loan.is_held && loan.name == *name)?;
        let now = check(&loan.lease)?;
        let token = FencingToken::try_from(loan.tokens.next()?).ok()?;
        (loan.last, loan.is_held) = (Some((token, now)), true);
        Some((loan.ticket, token, loan.lease.clone()))
    }

    /// Ends a hold that is still lent, and says whether it was. If not, its ticket must be released.
    #[inline]
    pub fn put_back(&self, name: &Name, ticket: Ticket) -> bool {
        let mut slot = self.0[slot_of(name)].lock();
        slot.as_mut().filter(|loan| loan.ticket == ticket).map(|loan| loan.is_held = false).is_some()
    }
}

/// Some of the slots, as one bit for each.
#[derive(Clone, Copy, Debug)]
pub struct Slots(u64);

impl Slots {
    /// Every slot.
    pub const ALL: Self = Self(u64::MAX);
}

/// The side of [`Loans`] that is kept with the [`Locks`].
pub struct Lender<L> {
    loans: Arc<Loans<L>>,
    /// The slots that have a loan, so that a step locks no other.
    lent: u64,
}

impl<L> Default for Lender<L> {
    fn default() -> Self {
        Self { loans: Arc::new(Loans(array::from_fn(|_| Mutex::new(None).into()))), lent: 0 }
    }
}

impl<L> Lender<L> {
    /// The callers' side.
    pub fn loans(&self) -> Arc<Loans<L>> {
        self.loans.clone()
    }

    /// Whether nothing is lent.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lent == 0
    }

    /// The slots to recall before a step about `name`, or before one that may be about any name.
    #[inline]
    pub fn slots_for(&self, name: Option<&Name>) -> Slots {
        let Some(name) = name else { return Slots::ALL };
        let (slot, is_it) = (slot_of(name), |loan: &Loan<L>| loan.name == *name);
        let is_lent = self.lent & 1 << slot != 0 && self.loans.0[slot].lock().as_ref().is_some_and(is_it);
        Slots(u64::from(is_lent) << slot)
    }

    /// Lends a hold whose caller is done with it, or releases it if it can't be lent.
    pub fn lend<A: Algorithm>(
        &mut self,
        (name, ticket): (Name, Ticket),
        lease: L,
        locks: &mut Locks<A>,
        cx: &mut Cx<'_, A>,
    ) {
        let slot = slot_of(&name);
        self.recall(Slots(1 << slot), locks, cx);
        let Some(tokens) = locks.tokens_to_lend(&name, ticket) else {
            return locks.on_request(Request::Release(name, ticket), cx);
        };
        *self.loans.0[slot].lock() = Some(Loan { name, ticket, lease, tokens, last: None, is_held: false });
        self.lent |= 1 << slot;
    }

    /// Ends the loans in these slots, and brings the table up to date.
    #[inline]
    pub fn recall<A: Algorithm>(&mut self, slots: Slots, locks: &mut Locks<A>, cx: &mut Cx<'_, A>) {
        while self.lent & slots.0 != 0 {
            self.recall_one((self.lent & slots.0).trailing_zeros() as usize, locks, cx);
        }
    }

    fn recall_one<A: Algorithm>(&mut self, slot: usize, locks: &mut Locks<A>, cx: &mut Cx<'_, A>) {
        self.lent &= !(1 << slot);
        let Some(Loan { name, ticket, last, is_held, .. }) = self.loans.0[slot].lock().take() else { return };
        let holder = locks.entries.get_mut(&name).and_then(|entry| entry.holders.front_mut());
        if let Some((holder, (token, since))) = holder.zip(last) {
            (holder.token, holder.since) = (token, since);
            locks.table.count_token(token);
        }
        if !is_held {
            locks.on_request(Request::Release(name, ticket), cx);
        }
    }
}

impl<A: Algorithm> Locks<A> {
    /// The tokens for a loan of this hold. There are none if anybody wants the name or watches its waiters, or if the
    /// hold has an owner.
    fn tokens_to_lend(&mut self, name: &Name, ticket: Ticket) -> Option<RangeInclusive<u64>> {
        let is_plain = self.cacheable(name, ticket)?.holders[0].owner.is_none();
        (is_plain && !self.contention.is_watched(name)).then(|| self.table.next_tokens())?
    }
}

impl<L> fmt::Debug for Loans<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loans").finish_non_exhaustive()
    }
}

impl<L> fmt::Debug for Lender<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lender").field("lent", &self.lent.count_ones()).finish_non_exhaustive()
    }
}
