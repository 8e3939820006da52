//! What the mutex, the readers-writer lock and the semaphore share: a pool of units in a domain.
//!
//! A lock that nobody waits for can be on no cycle. So it keeps its pool to itself, and is taken and
//! released under a mutex of its own. The first request that has to wait moves the pool into the domain's
//! table, where all the waits of the domain can be examined at once. The pool moves back when its queue is
//! empty. The domain's mutex is always taken before a lock's.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use entente_core::internal::sync::Mutex;
use entente_core::wait::{After, Answer, Reply, oneshot};

use super::name::Name;
use super::owner::Owner;
use crate::table::{Pool, Share};
use crate::{Error, Need, Policy, ResourceTable, Ticket};

/// A set of locks under one [`Policy`]. A cycle is seen only if all its locks are in one domain.
///
/// Locks whose [`Label`](super::Label) names no domain share one for the whole process. Its policy is to
/// detect cycles and abort the youngest owner.
#[derive(Clone)]
pub struct Domain(Arc<Mutex<Contended>>);

/// The locks of a domain that have waiters, and those waiters.
struct Contended {
    table: ResourceTable<Owner, Name>,
    waiters: BTreeMap<Ticket, QueueEntry>,
}

/// The domain's end of a queued request. A grant sends the `Hold` through `reply`, so if the caller has gone
/// away meanwhile, the hold is dropped and the lock is released.
struct QueueEntry {
    reply: Reply<Result<Hold, Error>>,
    hold: Hold,
    units: u64,
}

/// The caller's end of a queued request.
pub(super) struct Queued {
    ticket: Ticket,
    lock: Arc<RawLock>,
    pub(super) answer: Answer<Result<Hold, Error>>,
}

impl Domain {
    /// A domain with no locks yet.
    pub fn new(policy: Policy) -> Self {
        Self(Arc::new(Mutex::new(Contended { table: ResourceTable::new(policy), waiters: BTreeMap::new() })))
    }

    /// Moves the pools of `locks` into the table, runs `change`, answers the requests that were granted or
    /// refused as a result, and moves back the pools that have no queue.
    fn with<T>(&self, locks: &[Arc<RawLock>], change: impl FnOnce(&mut Contended, &mut After) -> T) -> T {
        let mut after = After::new();
        let mut state = self.0.lock();
        for lock in locks {
            if let Some(pool) = lock.own_pool.lock().take() {
                state.table.adopt(&lock.name, pool);
            }
        }
        let result = change(&mut state, &mut after);
        while let Some((ticket, outcome)) = state.table.next_outcome() {
            let Some(QueueEntry { reply, mut hold, units }) = state.waiters.remove(&ticket) else { continue };
            let outcome = match outcome {
                Ok(()) => {
                    hold.units = units;
                    Ok(hold)
                }
                Err(reason) => {
                    // The hold has no units, so dropping it doesn't take the domain's mutex again.
                    drop(hold);
                    Err(reason.map(|owner| owner.to_string(), |name| name.to_string()).into())
                }
            };
            if let Err(unwanted) = reply.send(outcome, &mut after) {
                after.discard(unwanted);
            }
        }
        for lock in locks {
            let mut own_pool = lock.own_pool.lock();
            if own_pool.is_none() {
                *own_pool = state.table.evict(&lock.name, lock.capacity);
            }
        }
        result
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").finish_non_exhaustive()
    }
}

/// A lock or a semaphore, without the value that it guards.
pub struct RawLock {
    pub(super) name: Name,
    pub(super) rank: Option<u64>,
    capacity: u64,
    domain: Domain,
    /// The pool, unless the domain's table has it.
    own_pool: Mutex<Option<Pool<Owner>>>,
}

impl RawLock {
    pub(super) fn new(name: String, rank: Option<u64>, domain: Domain, capacity: u64) -> Arc<Self> {
        let pool = Mutex::new(Some(Pool::new(capacity)));
        Arc::new(Self { name: Name::new(name, |_| ()), rank, capacity, domain, own_pool: pool })
    }
}

impl fmt::Debug for RawLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// An owner's units of a lock. It has none until its request is granted. Dropping it releases them.
#[derive(Debug)]
pub struct Hold {
    pub(super) lock: Arc<RawLock>,
    pub(super) owner: Owner,
    units: u64,
    /// Whether the owner's `Discipline` has recorded it, and so must be told of its release.
    admitted: bool,
}

impl Hold {
    pub(super) fn new(lock: &Arc<RawLock>, owner: &Owner, admitted: bool) -> Self {
        Self { lock: lock.clone(), owner: owner.clone(), units: 0, admitted }
    }

    /// The fast path: takes the units if they are free and nobody queues.
    pub(super) fn take_uncontended(&mut self, need: Need, site: &'static Location) -> bool {
        let share = Share { units: need.units(), site };
        let taken = self.lock.own_pool.lock().as_mut().is_some_and(|pool| pool.take(&self.owner, share));
        self.units = if taken { share.units } else { 0 };
        taken
    }

    /// Takes over the units of another hold of the same owner on the same lock.
    pub(super) fn absorb(&mut self, mut other: Self) {
        self.units += std::mem::take(&mut other.units);
    }

    /// Makes `to` the holder. That can close a cycle, so the policy is applied to `to`.
    pub(super) fn hand_over(&mut self, to: &Owner, site: &'static Location) {
        let Self { lock, owner, units, .. } = &*self;
        lock.domain.with(std::slice::from_ref(lock), |state, _| {
            state.table.hand_over(owner, to, &lock.name, Share { units: *units, site });
            state.table.apply_policy(to, |owner| owner.state().standing);
        });
        self.leave_discipline();
        self.owner = to.clone();
    }

    fn leave_discipline(&mut self) {
        if std::mem::take(&mut self.admitted) {
            self.owner.state().discipline.release(&self.lock.name);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.leave_discipline();
        let Self { lock, owner, units, .. } = &*self;
        if *units == 0 || lock.own_pool.lock().as_mut().map(|pool| pool.give_back(owner, *units)).is_some() {
            return;
        }
        lock.domain.with(std::slice::from_ref(lock), |state, _| {
            state.table.take_back(owner, &lock.name, *units);
            state.table.serve(&lock.name);
        });
    }
}

/// Queues for all of `parts`, of which there is at least one, in one step. Any two such requests are
/// then in the same order in every queue that they share, so they can't wait for each other.
pub(super) fn enqueue(
    owner: &Owner,
    parts: Vec<(Hold, Need)>,
    site: &'static Location,
    may_wait: bool,
) -> Result<Vec<Queued>, Error> {
    let locks: Vec<_> = parts.iter().map(|(hold, _)| hold.lock.clone()).collect();
    let domain = &locks[0].domain;
    if locks.iter().any(|lock| !Arc::ptr_eq(&lock.domain.0, &domain.0)) {
        return Err(Error::MixedDomains);
    }
    let (queued, busy) = domain.with(&locks, |state, after| {
        let mut queued = Vec::with_capacity(parts.len());
        for (hold, need) in parts {
            let ticket = state.table.enqueue(owner, &hold.lock.name, need, site);
            let (reply, answer) = oneshot();
            queued.push(Queued { ticket, lock: hold.lock.clone(), answer });
            state.waiters.insert(ticket, QueueEntry { reply, hold, units: need.units() });
        }
        let busy = !may_wait && queued.iter().any(|part| state.table.is_waiting(owner, part.ticket));
        if busy {
            state.cancel(owner, &queued, after);
        } else {
            state.table.apply_policy(owner, |owner| owner.state().standing);
        }
        (queued, busy)
    });
    if busy { Err(Error::Busy) } else { Ok(queued) }
}

/// Cancels those of an owner's requests that are still queued.
pub(super) fn withdraw(owner: &Owner, queued: &[Queued]) {
    let locks: Vec<_> = queued.iter().map(|part| part.lock.clone()).collect();
    if let Some(first) = locks.first() {
        first.domain.with(&locks, |state, after| state.cancel(owner, queued, after));
    }
}

impl Contended {
    fn cancel(&mut self, owner: &Owner, queued: &[Queued], after: &mut After) {
        for part in queued.iter().rev() {
            if self.table.cancel(owner, part.ticket) {
                after.discard(self.waiters.remove(&part.ticket));
            }
        }
    }
}
