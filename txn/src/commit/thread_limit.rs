//! A limit on how many threads of the blocking pool one kind of call can occupy.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Poll, Waker};

use entente_core::runtime::Sleep;
use entente_core::wait::wake;
use parking_lot::Mutex;

/// Lets only so many futures be polled at once. A future that blocks keeps its place for as long as it does,
/// and one that awaits has none meanwhile.
pub(super) struct ThreadLimit(Mutex<Places>);

struct Places {
    free: usize,
    /// The futures that found no free place, by the order in which they began.
    waiting: BTreeMap<u64, Waker>,
    last_number: u64,
}

/// One future's use of a [`ThreadLimit`].
struct Contender<'a> {
    limit: &'a ThreadLimit,
    number: u64,
    has_place: bool,
}

impl ThreadLimit {
    pub(super) fn new(threads: usize) -> Self {
        Self(Mutex::new(Places { free: threads.max(1), waiting: BTreeMap::new(), last_number: 0 }))
    }

    /// Awaits `call` within the limit. If `deadline` passes before its first poll, it gives `None` instead.
    pub(super) async fn run<F: Future>(&self, call: F, mut deadline: Option<Sleep>) -> Option<F::Output> {
        let number = {
            let mut places = self.0.lock();
            places.last_number += 1;
            places.last_number
        };
        let (mut call, mut contender) = (pin!(call), Contender { limit: self, number, has_place: false });
        poll_fn(|cx| {
            if !contender.enter(cx.waker()) {
                return deadline.as_mut().map_or(Poll::Pending, |it| Pin::new(it).poll(cx).map(|()| None));
            }
            deadline = None;
            let polled = call.as_mut().poll(cx);
            contender.leave();
            polled.map(Some)
        })
        .await
    }
}

impl Contender<'_> {
    /// Takes a place, or else has `waker` woken when one is free.
    fn enter(&mut self, waker: &Waker) -> bool {
        let mut places = self.limit.0.lock();
        self.has_place = places.free > 0;
        if self.has_place {
            places.free -= 1;
        } else {
            places.waiting.insert(self.number, waker.clone());
        }
        self.has_place
    }

    /// Gives up its place, or its wait for one, and wakes the next future if a place is free.
    fn leave(&mut self) {
        let mut places = self.limit.0.lock();
        places.free += usize::from(std::mem::take(&mut self.has_place));
        let _dropped_once_unlocked = places.waiting.remove(&self.number);
        let next = if places.free > 0 { places.waiting.pop_first() } else { None };
        drop(places);
        next.into_iter().for_each(|(_, waker)| wake(waker));
    }
}

impl Drop for Contender<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}
