//! What an owner can ask for: one lock, or several at once.

use std::sync::Arc;

use super::raw::{Hold, RawLock};
use crate::Need;

/// What can be given to [`lock_all`](super::lock_all) or [`Owner::lock`](super::Owner::lock).
///
/// | This | Yields |
/// |---|---|
/// | A reference to a [`Mutex`](super::Mutex) | a [`MutexGuard`](super::MutexGuard) |
/// | [`RwLock::shared`](super::RwLock::shared) | a [`ReadGuard`](super::ReadGuard) |
/// | [`RwLock::exclusive`](super::RwLock::exclusive) | a [`WriteGuard`](super::WriteGuard) |
/// | [`Semaphore::permits`](super::Semaphore::permits) | a [`Permit`](super::Permit) |
/// | A tuple of two to six of these, or a `Vec` | a tuple or a `Vec` of their guards |
///
/// Only this crate can implement it.
pub trait Lockable: Parts<Output = <Self as Lockable>::Guard> {
    /// What the owner gets.
    type Guard;
}

impl<T: Parts> Lockable for T {
    type Guard = T::Output;
}

/// The methods of [`Lockable`]. This trait is not exported, which keeps other crates from implementing that.
pub trait Parts {
    type Output;

    /// Calls `each` with every lock that is wanted, and with what is wanted of it.
    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need));

    /// Makes the guard. `next` gives the hold for each part, in the order of [`parts`](Self::parts).
    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output;
}

impl<C: Parts> Parts for Vec<C> {
    type Output = Vec<C::Output>;

    fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
        self.iter().for_each(|part| part.parts(each));
    }

    fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output {
        self.into_iter().map(|part| part.guard(next)).collect()
    }
}

macro_rules! tuple {
    ($($part:ident $at:tt),+) => {
        impl<$($part: Parts),+> Parts for ($($part,)+) {
            type Output = ($($part::Output,)+);

            fn parts(&self, each: &mut impl FnMut(&Arc<RawLock>, Need)) {
                $(self.$at.parts(each);)+
            }

            fn guard(self, next: &mut impl FnMut() -> Hold) -> Self::Output {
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
