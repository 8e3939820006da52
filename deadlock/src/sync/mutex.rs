//! A mutex that reports deadlock.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::label::Label;
use super::lockable::Parts;
use super::raw::{Hold, RawLock};
use super::request::lock_all;
use crate::table::LOCK;
use crate::{Error, Need};

/// A value that one owner uses at a time.
pub struct Mutex<T> {
    raw: Arc<RawLock>,
    /// The guard moves the box out and puts it back when it is dropped, so no `unsafe` is needed.
    value: parking_lot::Mutex<Option<Box<T>>>,
}

impl<T> Mutex<T> {
    /// Wraps `value`.
    pub fn new(label: impl Into<Label>, value: T) -> Self {
        Self { raw: label.into().into_lock(LOCK), value: parking_lot::Mutex::new(Some(Box::new(value))) }
    }

    /// Blocks until this thread has the lock, or is aborted to break a deadlock.
    #[track_caller]
    pub fn lock(&self) -> Result<MutexGuard<'_, T>, Error> {
        lock_all(self)
    }

    /// Unwraps the value.
    ///
    /// # Panics
    /// If a guard was leaked, since a guard carries the value.
    pub fn into_inner(self) -> T {
        *self.value.into_inner().expect("a guard was leaked")
    }
}

impl<'a, T> Parts for &'a Mutex<T> {
    type Output = MutexGuard<'a, T>;

    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
        each(&self.raw, Need::Exclusive);
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output {
        MutexGuard { mutex: self, value: self.value.lock().take(), _hold: next() }
    }
}

impl<T> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mutex").field(&self.raw).finish()
    }
}

/// Access to a [`Mutex`]'s value, until it is dropped.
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
