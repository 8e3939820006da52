//! Large values that are to be freed on another thread.
//!
//! Dropping a snapshot, or the part of the log that it replaces, takes time in proportion to the data. Within
//! a step of the protocol that would hold up heartbeats. So such values are collected here, and the protocol
//! hands them to its host after each step.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, mem};

use parking_lot::Mutex;

/// The values that wait to be freed. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Garbage(Arc<Mutex<Vec<Box<dyn Send>>>>);

impl Garbage {
    pub(crate) fn add(&self, value: impl Send + 'static) {
        self.0.lock().push(Box::new(value));
    }

    /// Wraps a value so that it is added when it is dropped, wherever that happens.
    pub(crate) fn collect_on_drop<T: Default + Send>(&self, value: T) -> Collected<T> {
        Collected { value, garbage: self.clone() }
    }

    /// Takes out all that has been added.
    pub(crate) fn take(&self) -> Vec<Box<dyn Send>> {
        mem::take(&mut self.0.lock())
    }
}

/// A value that goes to the [`Garbage`] when it is dropped.
pub(crate) struct Collected<T: Default + Send + 'static> {
    value: T,
    garbage: Garbage,
}

impl<T: Default + Send> Drop for Collected<T> {
    fn drop(&mut self) {
        self.garbage.add(mem::take(&mut self.value));
    }
}

impl<T: Default + Send> Deref for Collected<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Default + Send> DerefMut for Collected<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Default + Send> fmt::Debug for Collected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collected").finish_non_exhaustive()
    }
}
