//! The one place where loom stands in for real threads, under `--cfg entente_loom`.
//!
//! It is shared by Entente's crates and is no part of their public interface. Locks have
//! parking_lot's shape either way.

#[cfg(not(entente_loom))]
pub use {
    parking_lot::{Condvar, Mutex, MutexGuard},
    std::{hint, sync::atomic, thread, thread_local},
};

#[cfg(entente_loom)]
pub use {
    self::modelled::{Condvar, Mutex, MutexGuard},
    loom::{hint, sync::atomic, thread, thread_local},
};

#[cfg(entente_loom)]
#[expect(missing_docs, missing_debug_implementations, reason = "these mirror parking_lot")]
mod modelled {
    use std::ops::{Deref, DerefMut};
    use std::time::Duration;

    #[derive(Debug, Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    pub struct MutexGuard<'a, T> {
        mutex: &'a Mutex<T>,
        held: Option<loom::sync::MutexGuard<'a, T>>,
    }

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            MutexGuard { mutex: self, held: Some(self.0.lock().unwrap()) }
        }
    }

    impl<T> MutexGuard<'_, T> {
        pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
            guard.held = None;
            let result = work();
            guard.held = Some(guard.mutex.0.lock().unwrap());
            result
        }
    }

    impl<T> Deref for MutexGuard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            self.held.as_ref().unwrap()
        }
    }

    impl<T> DerefMut for MutexGuard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            self.held.as_mut().unwrap()
        }
    }

    #[derive(Debug, Default)]
    pub struct Condvar(loom::sync::Condvar);

    impl Condvar {
        pub fn new() -> Self {
            Self::default()
        }

        pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
            guard.held = Some(self.0.wait(guard.held.take().unwrap()).unwrap());
        }

        /// Time doesn't pass under loom, so a missed notification shows as a deadlock.
        pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, _timeout: Duration) {
            self.wait(guard);
        }

        pub fn notify_one(&self) {
            self.0.notify_one();
        }

        pub fn notify_all(&self) {
            self.0.notify_all();
        }
    }
}
