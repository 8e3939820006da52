//! The two things that loom needs here beyond `entente_core::sync`.

#[cfg(not(entente_loom))]
pub(super) use real::{Cell, LockWord};
#[cfg(entente_loom)]
pub(super) use {lazy::LockWord, loom::cell::UnsafeCell as Cell};

#[cfg(not(entente_loom))]
mod real {
    use std::cell::UnsafeCell;

    pub(in crate::local) type LockWord = std::sync::atomic::AtomicU64;

    /// An `UnsafeCell` in loom's shape, which tells the model where each access ends.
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
mod lazy {
    use loom::sync::atomic::AtomicU64;
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;

    /// `lock_api` builds a lock from a constant, and loom's atomics can't be constants. This one
    /// comes to life at its first use, so a model calls `is_locked` before it shares the lock.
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
