//! A value whose changes can be awaited.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use entente_core::sync::Mutex;
use entente_core::wait::After;

pub(crate) struct Watch<T>(Mutex<State<T>>);

struct State<T> {
    value: T,
    watchers: u64,
    wakers: BTreeMap<u64, Waker>,
}

impl<T: Clone> Watch<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(State { value, watchers: 0, wakers: BTreeMap::new() }))
    }

    pub(crate) fn get(&self) -> T {
        self.0.lock().value.clone()
    }

    pub(crate) fn set(&self, value: T, after: &mut After) {
        let mut state = self.0.lock();
        state.value = value;
        std::mem::take(&mut state.wakers).into_values().for_each(|waker| after.wake(waker));
    }
}

/// One party that waits on a [`Watch`]. Dropping it leaves nothing behind.
pub(crate) struct Watcher<T> {
    watch: Arc<Watch<T>>,
    key: u64,
}

impl<T> Watcher<T> {
    pub(crate) fn new(watch: Arc<Watch<T>>) -> Self {
        let mut state = watch.0.lock();
        state.watchers += 1;
        let key = state.watchers;
        drop(state);
        Self { watch, key }
    }

    /// Ready once `pick` finds what it wants in the value.
    pub(crate) fn poll<R>(&self, cx: &Context<'_>, pick: impl FnOnce(&T) -> Option<R>) -> Poll<R> {
        // Wakers are cloned and dropped outside the lock, since both run the user's code.
        let (waker, _replaced);
        waker = cx.waker().clone();
        let mut state = self.watch.0.lock();
        if let Some(found) = pick(&state.value) {
            return Poll::Ready(found);
        }
        _replaced = state.wakers.insert(self.key, waker);
        Poll::Pending
    }
}

impl<T> Drop for Watcher<T> {
    fn drop(&mut self) {
        let _dropped_once_unlocked = self.watch.0.lock().wakers.remove(&self.key);
    }
}
