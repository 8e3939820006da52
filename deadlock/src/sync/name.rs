//! The identity of owners and locks.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The next id. It also serves as the logical clock that gives owners their age. Taking a lock only reads
/// it, so threads don't contend for it.
pub(super) static COUNTER: AtomicU64 = AtomicU64::new(0);

/// A shared value with a name to display. Names need not be unique, so it is compared by a unique id.
pub(super) struct Named<T>(Arc<Inner<T>>);

struct Inner<T> {
    id: u64,
    name: String,
    value: T,
}

impl<T> Named<T> {
    /// `value` is given the new id.
    pub(super) fn new(name: String, value: impl FnOnce(u64) -> T) -> Self {
        let id = COUNTER.fetch_add(1, Relaxed);
        Self(Arc::new(Inner { id, name, value: value(id) }))
    }

    pub(super) fn value(&self) -> &T {
        &self.0.value
    }

    pub(super) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl<T> Clone for Named<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> PartialEq for Named<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl<T> Eq for Named<T> {}

impl<T> PartialOrd for Named<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Named<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.id.cmp(&other.0.id)
    }
}

impl<T> Hash for Named<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl<T> fmt::Display for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.name.fmt(f)
    }
}

impl<T> fmt::Debug for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.name.fmt(f)
    }
}

/// The name of a lock.
pub(super) type Name = Named<()>;
