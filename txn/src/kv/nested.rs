//! A child of any kind of transaction.

use std::ops::{Deref, DerefMut};

use crate::{Error, Transaction};

/// A function that ends a transaction's innermost child. The flag says whether the child commits.
type End<T> = fn(&mut T, bool) -> Result<(), Error>;

/// A child of a transaction, and used like one. Dropping it aborts the child alone.
///
/// What the child read stays protected until its top-level transaction ends. A conflict ends them both.
#[derive(Debug)]
#[must_use = "a nested transaction that is dropped aborts"]
pub struct Nested<'a, T = Transaction> {
    parent: &'a mut T,
    end: Option<End<T>>,
}

impl<'a, T> Nested<'a, T> {
    /// For a child that `parent` has just begun.
    pub(crate) fn new(parent: &'a mut T, end: End<T>) -> Self {
        Self { parent, end: Some(end) }
    }

    /// Hands its writes to its parent. They last only if every ancestor commits.
    pub fn commit(mut self) -> Result<(), Error> {
        self.end(true)
    }

    /// Undoes its writes.
    pub fn abort(self) {}

    fn end(&mut self, commit: bool) -> Result<(), Error> {
        self.end.take().map_or(Ok(()), |end| end(self.parent, commit))
    }
}

impl<T> Deref for Nested<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.parent
    }
}

impl<T> DerefMut for Nested<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.parent
    }
}

impl<T> Drop for Nested<'_, T> {
    fn drop(&mut self) {
        // This fails only if the whole transaction has ended, and the parent's next call reports that.
        let _ = self.end(false);
    }
}
