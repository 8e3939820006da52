//! The waiting requests at this node that were made through an `Owner`.

use std::collections::{BTreeMap, BTreeSet};

use entente_mutex_algos::locks::Ticket;
use entente_mutex_algos::{Mode, Name};
use entente_txn::internal::Profile;

pub(super) struct Wait {
    pub(super) owner: u64,
    pub(super) name: Name,
    pub(super) mode: Mode,
    /// The owner as it was when it asked.
    pub(super) profile: Profile,
}

/// Waits, found by their ticket or by their owner.
#[derive(Default)]
pub(super) struct Waits {
    by_ticket: BTreeMap<Ticket, Wait>,
    by_owner: BTreeSet<(u64, Ticket)>,
}

impl Waits {
    pub(super) fn insert(&mut self, ticket: Ticket, wait: Wait) {
        self.by_owner.insert((wait.owner, ticket));
        self.by_ticket.insert(ticket, wait);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.by_ticket.is_empty()
    }

    #[inline]
    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Wait> {
        if self.is_empty() {
            return None;
        }
        let wait = self.by_ticket.remove(&ticket)?;
        self.by_owner.remove(&(wait.owner, ticket));
        Some(wait)
    }

    pub(super) fn get(&self, ticket: Ticket) -> Option<&Wait> {
        self.by_ticket.get(&ticket)
    }

    /// The waits of `owner`, oldest first.
    pub(super) fn of(&self, owner: u64) -> impl DoubleEndedIterator<Item = (Ticket, &Wait)> {
        let its = self.by_owner.range((owner, Ticket(0))..=(owner, Ticket(u64::MAX)));
        its.map(|(_, ticket)| (*ticket, &self.by_ticket[ticket]))
    }
}
