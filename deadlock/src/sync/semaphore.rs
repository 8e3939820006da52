//! A counting semaphore that reports deadlock.

use std::panic::Location;
use std::sync::Arc;

use super::label::Label;
use super::lockable::Parts;
use super::owner::Owner;
use super::raw::{Hold, RawLock};
use super::request::lock_all;
use crate::{Error, Need};

/// A fixed number of permits. A wait for some is a deadlock only if too many of them are held by owners
/// that are deadlocked themselves.
#[derive(Debug)]
pub struct Semaphore {
    raw: Arc<RawLock>,
    permits: u32,
}

impl Semaphore {
    /// A semaphore with `permits` permits, all free.
    pub fn new(label: impl Into<Label>, permits: u32) -> Self {
        Self { raw: label.into().into_lock(permits.into()), permits }
    }

    /// Blocks until this thread has `count` permits, or is aborted to break a deadlock. A count above the
    /// semaphore's total is refused at once with [`Error::TooMany`].
    #[track_caller]
    pub fn acquire(&self, count: u32) -> Result<Permit, Error> {
        lock_all(self.permits(count))
    }

    /// `count` permits, as a [`Lockable`](super::Lockable).
    pub fn permits(&self, count: u32) -> Permits<'_> {
        Permits { semaphore: self, count }
    }
}

/// Some permits of a [`Semaphore`], as a [`Lockable`](super::Lockable).
#[derive(Debug)]
#[must_use = "nothing is taken until this is given to `lock_all` or `Owner::lock`"]
pub struct Permits<'a> {
    semaphore: &'a Semaphore,
    count: u32,
}

impl Parts for Permits<'_> {
    type Output = Permit;

    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
        if self.count > 0 {
            each(&self.semaphore.raw, Need::Units { count: self.count, of: self.semaphore.permits });
        }
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Permit {
        Permit((self.count > 0).then(next))
    }
}

/// Permits of a [`Semaphore`], which go back when this is dropped.
#[derive(Debug)]
#[must_use = "the permits go back when this is dropped"]
pub struct Permit(Option<Hold>);

impl Permit {
    /// Says that `owner` is the one who will drop this, as when a producer fills a slot that a consumer
    /// will free. Without that, a producer that waits for one more slot seems to wait for itself.
    #[track_caller]
    pub fn pass_to(&mut self, owner: &Owner) {
        if let Some(hold) = &mut self.0 {
            hold.hand_over(owner, Location::caller());
        }
    }
}
