//! Why a call on a semaphore or a buffer failed.

use std::fmt;

/// [`Semaphore::signal`](super::Semaphore::signal) was refused, and changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the semaphore already has the most permits that it can count: look for a signal without a wait")]
#[non_exhaustive]
pub struct Overflow;

/// Why an item didn't enter a [`BoundedBuffer`](super::BoundedBuffer), with that item.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PushError<T> {
    /// There was no room, and the call was one that doesn't wait.
    #[error("the buffer is full")]
    Full(T),
    /// The timeout passed before there was room.
    #[error("timed out waiting for room in the buffer")]
    TimedOut(T),
    /// The buffer will never take another item.
    #[error("the buffer is closed")]
    Closed(T),
}

impl<T> PushError<T> {
    /// The item that was refused.
    pub fn into_inner(self) -> T {
        let (Self::Full(item) | Self::TimedOut(item) | Self::Closed(item)) = self;
        item
    }
}

/// The item is not shown, so that `unwrap` and `?` work even if its type isn't `Debug`.
impl<T> fmt::Debug for PushError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full(_) => "Full(..)",
            Self::TimedOut(_) => "TimedOut(..)",
            Self::Closed(_) => "Closed(..)",
        })
    }
}

/// Why a [`BoundedBuffer`](super::BoundedBuffer) gave no item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PopError {
    /// There was no item, and the call was one that doesn't wait.
    #[error("the buffer is empty")]
    Empty,
    /// The timeout passed before an item came.
    #[error("timed out waiting for an item in the buffer")]
    TimedOut,
    /// The buffer is closed, and its last item has been taken.
    #[error("the buffer is closed and empty")]
    Closed,
}
