//! Waiting a moment before a sync, so that the threads that the last one served can join it.
//!
//! Threads that commit again and again would otherwise fall into two groups that take turns, and each commit would take
//! two syncs. MySQL and PostgreSQL have a fixed delay for this. Here the wait ends once as many threads wait as did after
//! the last sync, so a lone committer never waits. If they don't come, the next groups don't wait either.

use std::ops::Range;
use std::time::Duration;

use entente_core::Time;

/// The wait ends at the latest this long after the last sync, or after twice the time that it took.
const LONGEST: Duration = Duration::from_millis(1);
/// It also ends after so many looks, in case the clock stands still.
const MAX_LOOKS: u32 = 1024;
/// How many groups don't wait, after one that has waited in vain.
const REST: u32 = 16;

#[derive(Default)]
pub(super) struct Gathering {
    /// How many threads the next leader waits for, besides itself.
    expected: usize,
    until: Time,
    looks: u32,
    rests: u32,
}

impl Gathering {
    /// Takes note of a sync, and of how many threads were waiting at its end.
    pub(super) fn after_sync(&mut self, waiters: usize, sync: Range<Time>) {
        self.rests = self.rests.saturating_sub(1);
        self.expected = if self.rests == 0 { waiters } else { 0 };
        (self.until, self.looks) = (sync.end + LONGEST.min(2 * (sync.end - sync.start)), 0);
    }

    pub(super) fn is_complete(&self, waiters: usize) -> bool {
        waiters >= self.expected
    }

    /// Whether the leader should wait on.
    pub(super) fn goes_on(&mut self, waiters: usize, now: Time) -> bool {
        self.looks += 1;
        if !self.is_complete(waiters) && (now >= self.until || self.looks > MAX_LOOKS) {
            (self.expected, self.rests) = (0, REST + 1);
        }
        !self.is_complete(waiters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Time {
        Time::ZERO + Duration::from_micros(micros)
    }

    #[test]
    fn a_leader_waits_until_the_threads_are_back_and_a_lone_one_not_at_all() {
        let mut gathering = Gathering::default();
        gathering.after_sync(0, at(0)..at(100));
        assert!(!gathering.goes_on(0, at(101)));
        gathering.after_sync(15, at(200)..at(300));
        assert!(gathering.goes_on(14, at(499)) && !gathering.goes_on(15, at(499)));
    }

    #[test]
    fn threads_that_do_not_come_back_are_seldom_waited_for() {
        let mut gathering = Gathering::default();
        let waits = (0..170).filter(|group| {
            gathering.after_sync(3, at(1000 * group)..at(1000 * group + 100));
            gathering.goes_on(0, at(1000 * group + 299)) && !gathering.goes_on(0, at(1000 * group + 300))
        });
        assert_eq!(waits.count(), 10);
    }

    #[test]
    fn the_wait_ends_if_the_clock_stands_still() {
        let mut gathering = Gathering::default();
        gathering.after_sync(1, at(0)..at(100));
        assert!((0..=MAX_LOOKS).any(|_| !gathering.goes_on(0, at(100))));
    }
}
