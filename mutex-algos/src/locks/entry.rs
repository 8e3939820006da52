//! One name at one node: its waiters, its holders, and the state of its request to the algorithm.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use entente_core::{FencingToken, Time};

use super::interface::{Claim, Ticket};
use crate::mode::Load;
use crate::{Mode, Name};

/// How far [`Entry::load`] looks down the queue, so that a long queue that times out all at once takes
/// linear time. The waiters further back are counted when they have moved up.
const WAITERS_COUNTED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    /// Both this and `waiters` are sorted by ticket, since tickets are granted in order.
    pub(super) holders: VecDeque<Holder>,
    pub(super) waiters: VecDeque<Waiter>,
    /// The mode of the outstanding request, and whether it has been withdrawn.
    pub(super) asked: Option<(Mode, bool)>,
    /// Whether the node is in the critical section exclusively while no ticket uses it, as when the lock is
    /// cached.
    pub(super) spare: bool,
    /// Whether this node's exclusive hold must not be cached, as a rule because another node waits for it.
    pub(super) wanted: bool,
    /// How many grants this node has made to its own waiters since `wanted` became true.
    pub(super) passed_over: u32,
    /// Whether the name is in the table's queue of cached names.
    pub(super) in_cache_queue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Holder {
    pub(super) ticket: Ticket,
    pub(super) owner: Option<u64>,
    pub(super) mode: Mode,
    pub(super) token: FencingToken,
    pub(super) since: Time,
    pub(super) announce: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Waiter {
    pub(super) ticket: Ticket,
    pub(super) owner: Option<u64>,
    pub(super) mode: Mode,
    pub(super) priority: u8,
    pub(super) since: Time,
    pub(super) announce: Option<Arc<str>>,
    /// Whether it has timers, which must be cancelled when its wait ends.
    pub(super) has_timers: bool,
    pub(super) unless_busy: bool,
    /// Whether its timeout has passed, so that it waits only to learn whether the name is free.
    pub(super) timed_out: bool,
    /// For a try-lock, or after a timeout: the number of its current round of queries, and the sum of the
    /// answers in that round.
    pub(super) query: Option<(u32, Load)>,
}

impl Entry {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.holders.is_empty() && self.waiters.is_empty() && self.asked.is_none() && !self.spare
    }

    #[inline]
    pub(super) fn is_held_exclusively(&self) -> bool {
        self.holders.front().is_some_and(|holder| holder.mode.is_exclusive())
    }

    #[inline]
    pub(super) fn is_held_exclusively_by(&self, ticket: Ticket) -> bool {
        self.holders.front().is_some_and(|holder| holder.mode.is_exclusive() && holder.ticket == ticket)
    }

    pub(super) fn waiter(&mut self, ticket: Ticket) -> Option<&mut Waiter> {
        let at = self.waiters.binary_search_by_key(&ticket, |waiter| waiter.ticket).ok()?;
        self.waiters.get_mut(at)
    }

    pub(super) fn take_waiter(&mut self, ticket: Ticket) -> Option<Waiter> {
        self.waiters.remove(self.waiters.binary_search_by_key(&ticket, |waiter| waiter.ticket).ok()?)
    }

    #[inline]
    pub(super) fn take_holder(&mut self, ticket: Ticket) -> Option<Holder> {
        self.holders.pop_front_if(|first| first.ticket == ticket).or_else(|| {
            self.holders.remove(self.holders.binary_search_by_key(&ticket, |holder| holder.ticket).ok()?)
        })
    }

    /// Adds up the modes of the holders, and of the waiters whose tickets are below `until`. Other
    /// try-locks don't count, since two that try a free name at once must not both fail.
    pub(super) fn load(&self, until: Ticket) -> Load {
        let ahead = self.waiters.iter().take(WAITERS_COUNTED).take_while(|waiter| waiter.ticket < until);
        let waiting = ahead.filter(|waiter| waiter.query.is_none()).map(|waiter| waiter.mode);
        let mut load = Load::NONE;
        for mode in self.holders.iter().map(|holder| holder.mode).chain(waiting) {
            load = load.with(mode, 1);
            if !load.fits() {
                break;
            }
        }
        load
    }

    /// Whether a ticket of this node waits, other than one that would fit beside the tickets that hold the name.
    pub(super) fn is_waited_for(&self) -> bool {
        match self.holders.front() {
            _ if self.waiters.is_empty() => false,
            None => true,
            // There may be thousands of readers, and they need no adding up.
            Some(Holder { mode: Mode::SHARED, .. }) => self
                .waiters
                .iter()
                .take(WAITERS_COUNTED)
                .any(|it| it.mode != Mode::SHARED && it.query.is_none()),
            Some(_) => !self.load(Ticket(u64::MAX)).fits(),
        }
    }

    /// Clears all that concerns the algorithm, because that has forgotten this node. Holders and waiters stay.
    #[inline]
    pub(super) fn detach(&mut self) {
        (self.asked, self.spare, self.wanted, self.passed_over, self.in_cache_queue) =
            (None, false, false, 0, false);
    }

    pub(super) fn claims<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = Claim<'a>> {
        self.holders.iter().map(|it| it.claim(name)).chain(self.waiters.iter().map(|it| it.claim(name)))
    }

    pub(super) fn claim<'a>(&self, name: &'a Name, ticket: Ticket) -> Option<Claim<'a>> {
        match self.holders.binary_search_by_key(&ticket, |holder| holder.ticket) {
            Ok(at) => Some(self.holders[at].claim(name)),
            Err(_) => Some(
                self.waiters[self.waiters.binary_search_by_key(&ticket, |it| it.ticket).ok()?].claim(name),
            ),
        }
    }
}

/// Idle entries that are kept for the next names, which then need no allocation. They are no part of the state, so a
/// copy has none and all are equal.
#[derive(Debug, Default)]
#[expect(clippy::vec_box, reason = "it is the boxes that are reused")]
pub(super) struct Spares(Vec<Box<Entry>>);

impl Spares {
    const MAX: usize = 64;

    #[inline]
    pub(super) fn take(&mut self) -> Box<Entry> {
        self.0.pop().unwrap_or_default()
    }

    #[inline]
    pub(super) fn put(&mut self, mut entry: Box<Entry>) {
        if self.0.len() < Self::MAX && entry.holders.capacity() + entry.waiters.capacity() <= 8 {
            entry.detach();
            self.0.push(entry);
        }
    }
}

impl Clone for Spares {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PartialEq for Spares {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Spares {}

impl Hash for Spares {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Holder {
    pub(super) fn claim<'a>(&self, name: &'a Name) -> Claim<'a> {
        let Self { ticket, owner, mode, token, since, .. } = *self;
        Claim { name, ticket, owner, mode, token: Some(token), unless_busy: false, since }
    }
}

impl Waiter {
    pub(super) fn claim<'a>(&self, name: &'a Name) -> Claim<'a> {
        let Self { ticket, owner, mode, unless_busy, since, .. } = *self;
        Claim { name, ticket, owner, mode, token: None, unless_busy, since }
    }
}
