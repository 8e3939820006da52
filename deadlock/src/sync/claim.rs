//! Asking for one lock, or for several at once.

use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_core::wait::block_on;

use super::Owner;
use super::cell::{self, Cell, Hold, Queued};
use crate::acquire::Attempt;
use crate::{Error, Need};

/// What can be asked for: a `&Mutex`, an `RwLock`'s [`shared`](super::RwLock::shared) or
/// [`exclusive`](super::RwLock::exclusive), a `Semaphore`'s [`permits`](super::Semaphore::permits), or
/// a tuple or `Vec` of claims, which yields a tuple or `Vec` of guards.
///
/// Only this crate can implement it.
pub trait Claim {
    /// What the owner gets.
    type Guard;

    #[doc(hidden)]
    fn parts(&self, each: &mut impl FnMut(&Arc<Cell>, Need));

    /// `next` gives a hold for each part, in order.
    #[doc(hidden)]
    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Guard;
}

/// Blocks until this thread has all of `claims`. On an error it has none of them.
///
/// Owners that take all their locks this way never deadlock, in whatever order they name them, and
/// none starves. For a timeout or a future, give the same claims to [`Owner::lock`].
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
pub fn lock_all<C: Claim>(claims: C) -> Result<C::Guard, Error> {
    let mut asking = Asking::new(Owner::thread(), claims, Location::caller());
    block_on(std::future::poll_fn(|cx| asking.poll(cx, true)))
}

impl<C: Claim> Claim for Vec<C> {
    type Guard = Vec<C::Guard>;

    fn parts(&self, each: &mut impl FnMut(&Arc<Cell>, Need)) {
        self.iter().for_each(|claim| claim.parts(each));
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Guard {
        self.into_iter().map(|claim| claim.guard(next)).collect()
    }
}

macro_rules! tuple {
    ($($claim:ident $at:tt),+) => {
        impl<$($claim: Claim),+> Claim for ($($claim,)+) {
            type Guard = ($($claim::Guard,)+);

            fn parts(&self, each: &mut impl FnMut(&Arc<Cell>, Need)) {
                $(self.$at.parts(each);)+
            }

            fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Guard {
                ($(self.$at.guard(next),)+)
            }
        }
    };
}

tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
tuple!(A 0, B 1, C 2, D 3, E 4);
tuple!(A 0, B 1, C 2, D 3, E 4, F 5);

/// A claim on its way to becoming a guard.
pub(super) struct Asking<C> {
    owner: Owner,
    claim: Option<C>,
    site: &'static Location<'static>,
    begun: bool,
    /// The parts that have not been answered, last first.
    queued: Vec<Queued>,
    granted: Vec<Hold>,
}

impl<C: Claim> Asking<C> {
    pub(super) fn new(owner: Owner, claim: C, site: &'static Location) -> Self {
        Self { owner, claim: Some(claim), site, begun: false, queued: Vec::new(), granted: Vec::new() }
    }

    /// Makes the request. Returns the hold if there is only one part and it was free.
    fn begin(&mut self, may_wait: bool) -> Result<Option<Hold>, Error> {
        let Self { owner, claim: Some(claim), site, .. } = &*self else { return Ok(None) };
        let counts =
            |cell: &Cell, need| need != Need::Upgrade && (cell.rank.is_some() || owner.takes_one_at_a_time());
        let (mut counted, mut too_many) = (Vec::new(), None);
        claim.parts(&mut |cell, need| {
            let (asked, limit) = (need.units(), need.capacity());
            if asked > limit {
                too_many = Some(Error::TooMany { resource: cell.name.to_string(), asked, limit });
            } else if counts(cell, need) {
                counted.push((cell.name.clone(), cell.rank));
            }
        });
        too_many.map_or(Ok(()), Err)?;
        if !counted.is_empty() {
            let admitted = owner.state().discipline.admit(&counted);
            admitted.map_err(|violation| Error::Violation(violation.map(|name| name.to_string())))?;
        }
        let (mut first, mut rest) = (None, Vec::new());
        claim.parts(&mut |cell, need| {
            let part = (Hold::new(cell, owner, counts(cell, need)), need);
            if first.is_none() { first = Some(part) } else { rest.push(part) }
        });
        let Some((mut hold, need)) = first else { return Ok(None) };
        if rest.is_empty() && hold.take_quietly(need, site) {
            return Ok(Some(hold));
        }
        rest.insert(0, (hold, need));
        self.queued = cell::enqueue(owner, rest, site, may_wait)?;
        self.queued.reverse();
        Ok(None)
    }
}

impl<C: Claim> Attempt for Asking<C> {
    type Guard = C::Guard;

    fn poll(&mut self, cx: &mut Context<'_>, may_wait: bool) -> Poll<Result<C::Guard, Error>> {
        let only = if std::mem::replace(&mut self.begun, true) { None } else { self.begin(may_wait)? };
        // A victim loses all its waits at once, so there is no need to watch more than one.
        while let Some(part) = self.queued.last_mut() {
            let outcome = ready!(Pin::new(&mut part.answer).poll(cx)).expect("a queued request is answered");
            self.queued.pop();
            self.granted.push(outcome.inspect_err(|_| self.owner.note_abort())?);
        }
        let mut holds = only.into_iter().chain(self.granted.drain(..));
        let claim = self.claim.take().expect("a request finishes once");
        Poll::Ready(Ok(claim.guard(&mut || holds.next().expect("each part has a hold"))))
    }
}

impl<C> Drop for Asking<C> {
    fn drop(&mut self) {
        if !self.queued.is_empty() {
            cell::withdraw(&self.owner, &self.queued);
        }
    }
}
