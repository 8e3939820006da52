//! LockRequest for one lock, or for several at once.

use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use entente_core::wait::block_on;

use super::lockable::Lockable;
use super::owner::Owner;
use super::raw::{self, Hold, Queued, RawLock};
use crate::acquire::Acquisition;
use crate::{Acquire, Error, Need};

/// Blocks until this thread has all of `locks`. On an error it has none of them.
///
/// Owners that take all their locks this way never deadlock, in whatever order they name them, and
/// none starves. For a timeout or a future, give the same argument to [`Owner::lock`].
///
/// ```
/// use entente_deadlock::sync::{Mutex, lock_all};
///
/// let (ann, bob) = (Mutex::new("ann", 10), Mutex::new("bob", 0));
/// let (mut from, mut to) = lock_all((&ann, &bob))?;
/// (*from, *to) = (*from - 3, *to + 3);
/// # Ok::<(), entente_deadlock::Error>(())
/// ```
#[track_caller]
pub fn lock_all<C: Lockable>(locks: C) -> Result<C::Guard, Error> {
    let mut request = LockRequest::new(Owner::thread(), locks, Location::caller());
    block_on(std::future::poll_fn(|cx| request.poll(cx, true)))
}

impl Owner {
    /// Asks for a lock, or for all of a tuple or `Vec` of them at once: see [`Lockable`].
    #[track_caller]
    pub fn lock<'a, C: Lockable + Send + 'a>(&self, wanted: C) -> Acquire<'a, C::Guard> {
        Acquire::new(LockRequest::new(self.clone(), wanted, Location::caller()))
    }
}

/// One call of [`lock_all`] or [`Owner::lock`], until it has its guard or its error.
pub(super) struct LockRequest<C> {
    owner: Owner,
    wanted: Option<C>,
    site: &'static Location<'static>,
    begun: bool,
    /// The parts that have not been answered, in reverse order so that the next can be popped.
    queued: Vec<Queued>,
    granted: Vec<Hold>,
}

impl<C: Lockable> LockRequest<C> {
    pub(super) fn new(owner: Owner, wanted: C, site: &'static Location) -> Self {
        Self { owner, wanted: Some(wanted), site, begun: false, queued: Vec::new(), granted: Vec::new() }
    }

    /// Makes the request. Returns the hold if there is only one part and it was free.
    fn begin(&mut self, may_wait: bool) -> Result<Option<Hold>, Error> {
        let Self { owner, wanted: Some(wanted), site, .. } = &*self else { return Ok(None) };
        // The owner's discipline has a say only over ranked locks, or if it takes one lock at a time.
        let counts = |lock: &RawLock, need| {
            need != Need::Upgrade && (lock.rank.is_some() || owner.takes_one_at_a_time())
        };
        let (mut counted, mut too_many) = (Vec::new(), None);
        wanted.parts(&mut |lock, need| {
            let (asked, limit) = (need.units(), need.capacity());
            if asked > limit {
                too_many = Some(Error::TooMany { resource: lock.name.to_string(), asked, limit });
            } else if counts(lock, need) {
                counted.push((lock.name.clone(), lock.rank));
            }
        });
        too_many.map_or(Ok(()), Err)?;
        if !counted.is_empty() {
            let admitted = owner.state().discipline.admit(&counted);
            admitted.map_err(|violation| Error::Violation(violation.map(|name| name.to_string())))?;
        }
        let (mut first, mut rest) = (None, Vec::new());
        wanted.parts(&mut |lock, need| {
            let part = (Hold::new(lock, owner, counts(lock, need)), need);
            if first.is_none() { first = Some(part) } else { rest.push(part) }
        });
        let Some((mut hold, need)) = first else { return Ok(None) };
        if rest.is_empty() && hold.take_uncontended(need, site) {
            return Ok(Some(hold));
        }
        rest.insert(0, (hold, need));
        self.queued = raw::enqueue(owner, rest, site, may_wait)?;
        self.queued.reverse();
        Ok(None)
    }
}

impl<C: Lockable> Acquisition for LockRequest<C> {
    type Guard = C::Guard;

    fn poll(&mut self, cx: &mut Context<'_>, may_wait: bool) -> Poll<Result<C::Guard, Error>> {
        let only = if std::mem::replace(&mut self.begun, true) { None } else { self.begin(may_wait)? };
        // A victim loses all its waits at once, so it is enough to poll one part at a time.
        while let Some(part) = self.queued.last_mut() {
            let outcome = ready!(Pin::new(&mut part.answer).poll(cx)).expect("a queued request is answered");
            self.queued.pop();
            self.granted.push(outcome.inspect_err(|_| self.owner.note_abort())?);
        }
        let mut holds = only.into_iter().chain(self.granted.drain(..));
        let wanted = self.wanted.take().expect("a request finishes once");
        Poll::Ready(Ok(wanted.guard(&mut || holds.next().expect("each part has a hold"))))
    }
}

impl<C> Drop for LockRequest<C> {
    fn drop(&mut self) {
        if !self.queued.is_empty() {
            raw::withdraw(&self.owner, &self.queued);
        }
    }
}
