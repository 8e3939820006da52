//! A mutex that reports deadlock.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::cell::{Cell, Hold};
use super::{Claim, Label, lock_all};
use crate::table::LOCK;
use crate::{Error, Need};

/// A value that one owner uses at a time.
pub struct Mutex<T> {
    cell: Arc<Cell>,
    /// The guard takes the box away and brings it back, which needs no `unsafe`.
    value: parking_lot::Mutex<Option<Box<T>>>,
}

impl<T> Mutex<T> {
    /// Wraps `value`.
    pub fn new(label: impl Into<Label>, value: T) -> Self {
        Self { cell: Cell::new(label.into(), LOCK), value: parking_lot::Mutex::new(Some(Box::new(value))) }
    }

    /// Blocks until this thread has the lock, or is told to give way.
    #[track_caller]
    pub fn lock(&self) -> Result<MutexGuard<'_, T>, Error> {
        lock_all(self)
    }

    /// Unwraps the value.
    ///
    /// # Panics
    /// If a guard was leaked, since the value went with it.
    pub fn into_inner(self) -> T {
        *self.value.into_inner().expect("a guard was leaked")
    }
}

impl<'a, T> Claim for &'a Mutex<T> {
    type Guard = MutexGuard<'a, T>;

    fn parts(&self, each: &mut impl FnMut(&Arc<Cell>, Need)) {
        each(&self.cell, Need::Exclusive);
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Guard {
        MutexGuard { mutex: self, value: self.value.lock().take(), _hold: next() }
    }
}

impl<T> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mutex").field(&self.cell).finish()
    }
}

/// The use of a [`Mutex`]'s value, until it is dropped.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    value: Option<Box<T>>,
    _hold: Hold,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("the only holder has the value")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("the only holder has the value")
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        *self.mutex.value.lock() = self.value.take();
    }
}
