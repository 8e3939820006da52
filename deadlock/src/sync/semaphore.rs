//! A counting semaphore that reports deadlock.

use std::panic::Location;
use std::sync::Arc;

use super::cell::{Cell, Hold};
use super::{Claim, Label, Owner, lock_all};
use crate::{Error, Need};

/// A fixed number of permits. A wait for some is a deadlock only if too many of them are with owners
/// that are deadlocked themselves.
#[derive(Debug)]
pub struct Semaphore {
    cell: Arc<Cell>,
    permits: u32,
}

impl Semaphore {
    /// A semaphore with `permits` permits, all free.
    pub fn new(label: impl Into<Label>, permits: u32) -> Self {
        Self { cell: Cell::new(label.into(), permits.into()), permits }
    }

    /// Blocks until this thread has `count` permits, or is told to give way. More than there are is
    /// refused at once.
    #[track_caller]
    pub fn acquire(&self, count: u32) -> Result<Permit, Error> {
        lock_all(self.permits(count))
    }

    /// A [`Claim`] to `count` permits.
    pub fn permits(&self, count: u32) -> Permits<'_> {
        Permits { semaphore: self, count }
    }
}

/// A [`Claim`] to some permits of a [`Semaphore`].
#[derive(Debug)]
#[must_use = "a claim takes nothing until an owner asks for it"]
pub struct Permits<'a> {
    semaphore: &'a Semaphore,
    count: u32,
}

impl Claim for Permits<'_> {
    type Guard = Permit;

    fn parts(&self, each: &mut impl FnMut(&Arc<Cell>, Need)) {
        if self.count > 0 {
            each(&self.semaphore.cell, Need::Units { count: self.count, of: self.semaphore.permits });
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
