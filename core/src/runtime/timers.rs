//! Wakers in the order of their deadlines.

use std::collections::BTreeMap;
use std::task::Waker;

use crate::Time;

/// Names one timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId {
    /// When it is due.
    pub at: Time,
    /// Tells timers with the same time apart, and puts them in order.
    pub number: u64,
}

/// The timers of an executor.
///
/// It hands back each waker that it lets go of, since waking or dropping one may run a user's code, which
/// must not happen under the executor's lock.
#[derive(Debug, Default)]
pub struct Timers(BTreeMap<TimerId, Waker>);

impl Timers {
    /// Sets a timer, and gives back the waker that it had.
    pub fn set(&mut self, timer: TimerId, waker: Waker) -> Option<Waker> {
        self.0.insert(timer, waker)
    }

    /// Forgets a timer, and gives back its waker.
    pub fn cancel(&mut self, timer: TimerId) -> Option<Waker> {
        self.0.remove(&timer)
    }

    /// When the next timer is due.
    pub fn deadline(&self) -> Option<Time> {
        self.0.first_key_value().map(|(timer, _)| timer.at)
    }

    /// Takes out the earliest timer, if it is due at `now`.
    pub fn pop_due(&mut self, now: Time) -> Option<(TimerId, Waker)> {
        self.0.first_entry().filter(|first| first.key().at <= now).map(|first| first.remove_entry())
    }
}
