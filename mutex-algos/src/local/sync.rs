//! What the primitives use and loom must replace, beyond what `entente-core` replaces for all crates.
//!
//! Waiting threads back off with crossbeam's `Backoff`, which spins for twice as long each time and then
//! yields. Once a wait outlasts a short critical section, the awaited thread has probably been preempted,
//! and may need this very core.

#[cfg(not(entente_loom))]
pub(super) use {
    crossbeam_utils::Backoff,
    real::{Cell, LockWord},
};
#[cfg(entente_loom)]
pub(super) use {
    loom::cell::UnsafeCell as Cell,
    modelled::{Backoff, LockWord},
};

#[cfg(not(entente_loom))]
mod real {
    use std::cell::UnsafeCell;

    pub(in crate::local) type LockWord = std::sync::atomic::AtomicU64;

    /// An `UnsafeCell` with the interface of loom's, whose closure shows the model where each access ends.
    pub(in crate::local) struct Cell<T>(UnsafeCell<T>);

    impl<T> Cell<T> {
        pub(in crate::local) fn new(value: T) -> Self {
            Self(UnsafeCell::new(value))
        }

        pub(in crate::local) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

#[cfg(entente_loom)]
mod modelled {
    use std::cell::Cell;
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;

    use loom::sync::atomic::AtomicU64;

    /// Stands in for crossbeam's `Backoff`. Loom explores every schedule anyway, so spinning would add
    /// nothing, but it has to be told of each wait by a yield.
    pub(in crate::local) struct Backoff(Cell<u32>);

    impl Backoff {
        pub(in crate::local) fn new() -> Self {
            Self(Cell::new(0))
        }

        pub(in crate::local) fn snooze(&self) {
            // Loom would let two waiting threads take turns for ever. From here it schedules them fairly.
            if self.0.replace(self.0.get().saturating_add(1)) == 3 {
                loom::skip_branch();
            }
            loom::thread::yield_now();
        }

        /// A thread that can sleep does so at once, since that is where a wake-up could be lost.
        pub(in crate::local) fn is_completed(&self) -> bool {
            true
        }
    }

    /// `lock_api` builds a lock from a constant, and loom's atomics can't be constants. This one
    /// is created at its first use, so a model calls `is_locked` before it shares the lock.
    #[derive(Debug)]
    pub(in crate::local) struct LockWord {
        initial: u64,
        atomic: OnceLock<AtomicU64>,
    }

    impl LockWord {
        pub(in crate::local) const fn new(initial: u64) -> Self {
            Self { initial, atomic: OnceLock::new() }
        }

        /// A swap that changes nothing is modelled as a read. Loom doesn't order it before a later
        /// plain store by another thread, as the language does, and would let it undo an unlock.
        pub(in crate::local) fn swap(&self, value: u64, order: Ordering) -> u64 {
            let changed = self.fetch_update(order, Ordering::Relaxed, |old| (old != value).then_some(value));
            changed.unwrap_or(value)
        }
    }

    impl std::ops::Deref for LockWord {
        type Target = AtomicU64;

        fn deref(&self) -> &AtomicU64 {
            self.atomic.get_or_init(|| AtomicU64::new(self.initial))
        }
    }
}
