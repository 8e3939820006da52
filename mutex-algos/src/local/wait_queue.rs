//! The line of waiters that the semaphore and the buffer share.
//!
//! A waiter waits for one atomic word to change: a count of permits, or an end of the ring. The
//! danger is the lost wake-up, where the word changes between the waiter's last look and its
//! joining the line. So the flag [`WAITING`] lives in that same word. A waiter sets it and takes
//! its last look in one atomic step, with the line locked. Every change to the word comes either
//! before that step, and the waiter sees it, or after, and its author sees the flag and calls the
//! line. While nobody waits, nobody touches the lock, and no fence is needed.
//!
//! Wakers are the user's code, and may come back into the same primitive. They are only ever moved
//! under the lock: never cloned, woken or dropped.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Poll, Waker};

use entente_core::sync::Mutex;
use entente_core::sync::atomic::AtomicU64;

/// Set in the word whenever the line isn't empty. It may stay set until the next call.
pub(super) const WAITING: u64 = 1;

pub(super) struct WaitQueue {
    /// All bits but [`WAITING`] are the owner's, who keeps that one as it is in every update.
    pub(super) word: AtomicU64,
    line: Mutex<Line>,
}

#[derive(Default)]
struct Line {
    /// By ticket, so in order of arrival. A waiter knows that it was called by its entry being gone.
    wakers: BTreeMap<u64, Waker>,
    last_ticket: u64,
}

impl WaitQueue {
    pub(super) fn new(word: u64) -> Self {
        Self { word: AtomicU64::new(word), line: Mutex::new(Line::default()) }
    }

    /// A waiter that hasn't joined the line yet.
    pub(super) fn waiter(&self) -> Waiter<'_> {
        Waiter { queue: self, ticket: None, in_line: false }
    }

    /// Calls the longest waiter, and returns whether there was one.
    #[cold]
    pub(super) fn call_one(&self) -> bool {
        let mut line = self.line.lock();
        let first = line.wakers.pop_first();
        if line.wakers.is_empty() {
            self.word.fetch_and(!WAITING, Relaxed);
        }
        drop(line);
        first.map(|(_, waker)| waker.wake()).is_some()
    }

    pub(super) fn call_all(&self) {
        let wakers = mem::take(&mut self.line.lock().wakers);
        wakers.into_values().for_each(Waker::wake);
    }

    pub(super) fn len(&self) -> usize {
        self.line.lock().wakers.len()
    }
}

/// Why a waiter need wait no longer.
#[derive(PartialEq)]
pub(super) enum Turn {
    Called,
    /// Its last look showed no reason to join the line.
    NeverJoined,
}

/// One caller's place in the line. Its owner must [`leave`](Self::leave) when it is dropped.
pub(super) struct Waiter<'a> {
    queue: &'a WaitQueue,
    /// Kept after a call, so that a waiter who was called in vain gets its old place back.
    ticket: Option<u64>,
    in_line: bool,
}

impl Waiter<'_> {
    /// Whether it has joined the line, and hasn't yet learnt of a call.
    pub(super) fn in_line(&self) -> bool {
        self.in_line
    }

    /// Joins the line if `must_wait` says so of the word or, once in line, looks for a call.
    pub(super) fn poll(&mut self, waker: &Waker, must_wait: impl FnOnce(u64) -> bool) -> Poll<Turn> {
        // Declared before the guard, so that whichever waker ends up here is dropped after it.
        let mut waker = waker.clone();
        let mut line = self.queue.line.lock();
        if self.in_line {
            let Some(stored) = self.ticket.and_then(|ticket| line.wakers.get_mut(&ticket)) else {
                self.in_line = false;
                return Poll::Ready(Turn::Called);
            };
            mem::swap(stored, &mut waker);
        } else {
            if !must_wait(self.queue.word.fetch_or(WAITING, Acquire)) {
                return Poll::Ready(Turn::NeverJoined);
            }
            line.last_ticket += 1;
            let ticket = *self.ticket.get_or_insert(line.last_ticket);
            line.wakers.insert(ticket, waker);
            self.in_line = true;
        }
        Poll::Pending
    }

    /// Gives up waiting. Returns whether a call had come already, which the owner must pass on.
    #[must_use]
    #[inline]
    pub(super) fn leave(&mut self) -> bool {
        let (true, Some(ticket)) = (mem::take(&mut self.in_line), self.ticket) else { return false };
        let waker = self.queue.line.lock().wakers.remove(&ticket);
        waker.is_none()
    }
}
