//! A readers-writer lock that reports deadlock.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::label::Label;
use super::lockable::Parts;
use super::raw::{Hold, RawLock};
use super::request::lock_all;
use crate::table::LOCK;
use crate::{Acquire, Error, Need};

/// A value that many owners read, or one writes.
///
/// A reader queues behind a waiting writer, even if it already has a read guard. That is a
/// deadlock, and is reported as one.
pub struct RwLock<T> {
    raw: Arc<RawLock>,
    /// Readers clone the `Arc`. A writer moves it out, and so has the only reference.
    value: parking_lot::Mutex<Option<Arc<T>>>,
}

impl<T> RwLock<T> {
    /// Wraps `value`.
    pub fn new(label: impl Into<Label>, value: T) -> Self {
        Self { raw: label.into().into_lock(LOCK), value: parking_lot::Mutex::new(Some(Arc::new(value))) }
    }

    /// Blocks until this thread may read, or is aborted to break a deadlock.
    #[track_caller]
    pub fn read(&self) -> Result<ReadGuard<'_, T>, Error> {
        lock_all(self.shared())
    }

    /// Blocks until this thread may write, or is aborted to break a deadlock.
    #[track_caller]
    pub fn write(&self) -> Result<WriteGuard<'_, T>, Error> {
        lock_all(self.exclusive())
    }

    /// Shared access, as a [`Lockable`](super::Lockable).
    pub fn shared(&self) -> Shared<'_, T> {
        Shared(self)
    }

    /// Exclusive access, as a [`Lockable`](super::Lockable).
    pub fn exclusive(&self) -> Exclusive<'_, T> {
        Exclusive(self)
    }

    /// Unwraps the value.
    ///
    /// # Panics
    /// If a guard was leaked, since a guard carries the value.
    pub fn into_inner(self) -> T {
        self.value.into_inner().and_then(Arc::into_inner).expect("a guard was leaked")
    }

    fn write_guard(&self, hold: Hold) -> WriteGuard<'_, T> {
        WriteGuard { lock: self, value: self.value.lock().take(), _hold: hold }
    }
}

impl<T> fmt::Debug for RwLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RwLock").field(&self.raw).finish()
    }
}

/// Shared access to an [`RwLock`], as a [`Lockable`](super::Lockable).
#[derive(Debug)]
#[must_use = "nothing is taken until this is given to `lock_all` or `Owner::lock`"]
pub struct Shared<'a, T>(&'a RwLock<T>);

impl<'a, T> Parts for Shared<'a, T> {
    type Output = ReadGuard<'a, T>;

    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
        each(&self.0.raw, Need::Shared);
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output {
        let value = self.0.value.lock().clone().expect("nobody writes while a reader holds");
        ReadGuard { lock: self.0, value, hold: next() }
    }
}

/// Exclusive access to an [`RwLock`], as a [`Lockable`](super::Lockable).
#[derive(Debug)]
#[must_use = "nothing is taken until this is given to `lock_all` or `Owner::lock`"]
pub struct Exclusive<'a, T>(&'a RwLock<T>);

impl<'a, T> Parts for Exclusive<'a, T> {
    type Output = WriteGuard<'a, T>;

    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
        each(&self.0.raw, Need::Exclusive);
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output {
        self.0.write_guard(next())
    }
}

struct Upgrade<'a, T>(ReadGuard<'a, T>);

impl<'a, T> Parts for Upgrade<'a, T> {
    type Output = WriteGuard<'a, T>;

    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
        each(&self.0.hold.lock, Need::Upgrade);
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output {
        let ReadGuard { lock, value, mut hold } = self.0;
        drop(value);
        hold.absorb(next());
        lock.write_guard(hold)
    }
}

/// The right to read an [`RwLock`]'s value, until it is dropped.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct ReadGuard<'a, T> {
    lock: &'a RwLock<T>,
    /// Dropped before the hold, so that the next writer finds no other reference.
    value: Arc<T>,
    hold: Hold,
}

impl<'a, T: Send + Sync> ReadGuard<'a, T> {
    /// Asks to write, with no other writer in between. Of two readers that both ask, one gets a
    /// deadlock. If the request fails or is dropped, the shared hold is released, so the other goes on.
    #[track_caller]
    pub fn upgrade(guard: Self) -> Acquire<'a, WriteGuard<'a, T>> {
        guard.hold.owner.clone().lock(Upgrade(guard))
    }
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// The right to change an [`RwLock`]'s value, until it is dropped.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct WriteGuard<'a, T> {
    lock: &'a RwLock<T>,
    value: Option<Arc<T>>,
    _hold: Hold,
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("the only holder has the value")
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().and_then(Arc::get_mut).expect("the only holder has the only reference")
    }
}

impl<T> Drop for WriteGuard<'_, T> {
    fn drop(&mut self) {
        *self.lock.value.lock() = self.value.take();
    }
}
