//! A value whose changes can be awaited.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::After;
use crate::sync::Mutex;

/// A value whose changes can be awaited.
pub struct Watch<T>(Mutex<State<T>>);

struct State<T> {
    value: T,
    watchers: u64,
    wakers: BTreeMap<u64, Waker>,
}

impl<T> Watch<T> {
    /// One that holds `value`.
    pub fn new(value: T) -> Self {
        Self(Mutex::new(State { value, watchers: 0, wakers: BTreeMap::new() }))
    }

    /// A copy of the value.
    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.0.lock().value.clone()
    }

    /// What `look` makes of the value.
    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.0.lock().value)
    }

    /// Replaces the value, and has every watcher woken.
    pub fn set(&self, value: T, after: &mut After) {
        self.update(after, |old| *old = value);
    }

    /// Changes the value in place, and has every watcher woken.
    pub fn update<R>(&self, after: &mut After, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.0.lock();
        std::mem::take(&mut state.wakers).into_values().for_each(|waker| after.wake(waker));
        change(&mut state.value)
    }

    /// A future that is ready once `pick` finds what it wants in the value.
    pub fn until<R, F>(self: &Arc<Self>, mut pick: F) -> impl Future<Output = R> + use<T, R, F>
    where
        F: FnMut(&T) -> Option<R>,
    {
        let watcher = Watcher::new(self.clone());
        poll_fn(move |cx| watcher.poll(cx, &mut pick))
    }
}

/// One party that waits on a [`Watch`]. Dropping it leaves nothing behind.
pub struct Watcher<T> {
    watch: Arc<Watch<T>>,
    key: u64,
}

impl<T> Watcher<T> {
    /// A new watcher of `watch`.
    pub fn new(watch: Arc<Watch<T>>) -> Self {
        let mut state = watch.0.lock();
        state.watchers += 1;
        let key = state.watchers;
        drop(state);
        Self { watch, key }
    }

    /// Ready once `pick` finds what it wants in the value.
    pub fn poll<R>(&self, cx: &Context<'_>, pick: impl FnOnce(&T) -> Option<R>) -> Poll<R> {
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

impl<T> fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Watcher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
