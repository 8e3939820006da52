//! Decides whether to poll for the next packet before sleeping.
//!
//! Waking a thread on another core costs several times what TCP does over loopback, so in a rapid
//! exchange it pays to poll for a moment before sleeping. At all other times it is waste, or worse:
//! it may take the core from the very thread that would answer. So the reader polls only
//!
//! - if its last wait was short, which an idle node's never is;
//! - if the process has more than one core;
//! - yielding between polls, so that any thread that has work goes first;
//! - while it has credit. A poll that finds a packet earns a little, and one that doesn't is charged
//!   all the time that it took, with any that was yielded. When polling doesn't work, it is tried
//!   only as often as the slow refill of credit allows.

use std::thread;
use std::time::{Duration, Instant};

/// The credit, in nanoseconds, for a poll that finds a packet. It is less than the cheapest wake-up that
/// the poll saves.
const REWARD: i64 = 10_000;
const MAX_CREDIT: i64 = 1_000_000;

/// Credit grows by one part in this many of the time that passes.
const REFILL_DIVISOR: u32 = 200;

/// Packets that come closer together than this are a rapid exchange, for a spinner with this limit.
pub(super) fn rapid_gap(limit: Duration) -> Duration {
    2 * limit
}

pub(super) struct Spinner {
    limit: Duration,
    credit: i64,
    credited: Instant,
    /// Whether the last wait was short.
    rapid: bool,
    /// Whether the process had more than one core, and when that was checked. It can be pinned to one at
    /// any time.
    cores: Option<(bool, Instant)>,
}

impl Spinner {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, credit: MAX_CREDIT, credited: Instant::now(), rapid: false, cores: None }
    }

    /// Calls `poll` until it finds something, if that is worth it and for no longer than the limit.
    pub(super) fn spin(&mut self, began: Instant, mut poll: impl FnMut() -> bool) -> bool {
        if !self.is_worth_it(began) {
            return false;
        }
        loop {
            thread::yield_now();
            let (found, spent) = (poll(), began.elapsed());
            if found || spent >= self.limit {
                self.settle(spent);
                return found;
            }
        }
    }

    /// Records how long the last wait took, polling and sleeping together.
    pub(super) fn waited(&mut self, span: Duration) {
        self.rapid = span < rapid_gap(self.limit);
    }

    /// Skips the polling before the next wait.
    pub(super) fn rest(&mut self) {
        self.rapid = false;
    }

    fn is_worth_it(&mut self, now: Instant) -> bool {
        if !self.rapid {
            return false;
        }
        self.credit =
            MAX_CREDIT.min(self.credit + ((now - self.credited) / REFILL_DIVISOR).as_nanos() as i64);
        self.credited = now;
        self.cores.take_if(|(_, asked)| now - *asked > Duration::from_secs(1));
        let ask = || (thread::available_parallelism().is_ok_and(|cores| cores.get() > 1), now);
        self.credit > 0 && self.cores.get_or_insert_with(ask).0
    }

    /// Adds the reward for a poll that ended in time, or charges one that didn't.
    fn settle(&mut self, spent: Duration) {
        // A pause of the whole process says little about polling, so the debt is capped.
        let charge = spent.min(Duration::from_millis(10)).as_nanos() as i64;
        self.credit += if spent < self.limit { REWARD } else { -charge };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(100);

    /// The share of a second of waits, each `gap` long, that goes on polling in vain.
    fn waste(gap: Duration, many_cores: bool) -> f64 {
        let (mut spinner, mut wasted) = (Spinner::new(LIMIT), Duration::ZERO);
        let start = spinner.credited;
        spinner.cores = Some((many_cores, start));
        for wait in 0..(1.0 / gap.as_secs_f64()) as u32 {
            if spinner.is_worth_it(start + gap * wait) {
                spinner.settle(LIMIT);
                wasted += LIMIT;
            }
            spinner.waited(gap);
        }
        wasted.as_secs_f64()
    }

    #[test]
    fn polling_in_vain_takes_under_a_hundredth_of_the_time() {
        assert!((0.001..0.01).contains(&waste(LIMIT * 3 / 2, true)));
    }

    #[test]
    fn a_quiet_node_and_one_with_one_core_never_poll() {
        assert_eq!(waste(Duration::from_millis(1), true), 0.0);
        assert_eq!(waste(LIMIT / 2, false), 0.0);
    }
}
