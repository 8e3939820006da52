//! The cache: a node stays in the critical section of a name that it has released, until another node wants it.

use super::entry::Entry;
use super::{Cx, Locks, Ticket};
use crate::{Algorithm, Name};

/// What releasing a hold would do with its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// Another node wants it.
    Wanted,
    /// It would not be cached for another reason, or others must hear of the release.
    No,
    /// It would be put in the cache.
    Enters,
    /// It came from the cache, and would go back there.
    Stays,
}

impl<A: Algorithm> Locks<A> {
    /// The entry of a name that only this ticket holds, if releasing it would send nothing and leave it in the cache.
    #[inline]
    pub(super) fn cacheable(&self, name: &Name, ticket: Ticket) -> Option<&Entry> {
        let entry = self.entries.get(name).filter(|_| self.table.running && self.table.caches(name))?;
        let holder = entry.holders.front().filter(|it| it.ticket == ticket && it.announce.is_none())?;
        (holder.mode.is_exclusive() && entry.waiters.is_empty() && !entry.wanted).then_some(&**entry)
    }

    #[inline]
    pub(crate) fn caching(&self, name: &Name, ticket: Ticket) -> Caching {
        match self.cacheable(name, ticket) {
            None if self.entries.get(name).is_some_and(|entry| entry.wanted) => Caching::Wanted,
            None => Caching::No,
            Some(entry) if entry.in_cache_queue => Caching::Stays,
            Some(_) => Caching::Enters,
        }
    }

    /// Gives up the oldest cached names and idle names if there are too many. It takes several at once, so
    /// that their messages share a packet.
    #[inline]
    pub(super) fn trim_cache(&mut self, cx: &mut Cx<'_, A>) {
        let capacity = self.table.config.cache;
        if self.table.cached.len() > capacity {
            while self.table.cached.len() > capacity - capacity / 16
                && let Some(name) = self.table.cached.pop_front()
            {
                self.with_entry(&name, |table, entry| table.evict(&name, entry, cx));
            }
        }
        if self.table.idle.len() > self.table.config.linger {
            self.forget_oldest(cx);
        }
    }
}
