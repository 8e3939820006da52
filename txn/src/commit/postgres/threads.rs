//! Threads for the blocking driver's calls, and a limit on how many a silent server can keep.
//!
//! A call that is given up keeps its thread until the operating system ends its connection. That is one thread
//! for each connection that was in use. Trying new connections could add threads without end, so once a new one
//! has met silence, further tries are spaced out, and are refused in between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use entente_core::wait::{After, Answer, oneshot};
use parking_lot::Mutex;

use super::pool::Pool;

/// The pause between tries starts at one timeout, and doubles this many times.
const DOUBLINGS: u32 = 3;
/// The most tries in a row that may all be stuck. With the default timeout they take nearly three hours, by
/// when the driver's default keepalives have ended the first, unless its peer is alive and still says nothing.
const MAX_TRIES: u32 = 128;

#[derive(Clone, Default)]
pub(super) struct DriverThreads {
    pool: Pool,
    /// It is `Some` while new connections get no answer.
    backoff: Arc<Mutex<Option<Backoff>>>,
}

struct Backoff {
    tries: u32,
    next: Instant,
}

impl Backoff {
    fn admits(&mut self, now: Instant, timeout: Duration) -> bool {
        let admitted = now >= self.next && self.tries < MAX_TRIES;
        if admitted {
            self.next = now + timeout * (1 << self.tries.min(DOUBLINGS));
            self.tries += 1;
        }
        admitted
    }
}

#[expect(clippy::disallowed_methods, reason = "it spaces out real connections")]
impl DriverThreads {
    /// Starts a call. Its answer is `None` if it panics.
    pub(super) fn run<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> Answer<T> {
        let ((reply, answer), threads) = (oneshot(), self.clone());
        self.pool.run(move || {
            if reply.send(call(), &mut After::new()).is_err() {
                threads.end_backoff();
            }
        });
        answer
    }

    /// Starts a call that nobody waits for.
    pub(super) fn detach(&self, call: impl FnOnce() + Send + 'static) {
        self.pool.run(call);
    }

    /// Whether a new connection may be tried now.
    pub(super) fn may_connect(&self, timeout: Duration) -> bool {
        self.backoff.lock().as_mut().is_none_or(|backoff| backoff.admits(Instant::now(), timeout))
    }

    /// Notes that a new connection got no answer.
    pub(super) fn back_off(&self) {
        self.backoff.lock().get_or_insert_with(|| Backoff { tries: 0, next: Instant::now() });
    }

    /// Notes that the server responds again: a new connection was answered or refused, or a call that was
    /// given up has returned.
    pub(super) fn end_backoff(&self) {
        *self.backoff.lock() = None;
    }

    /// Ends each thread once it has nothing to do.
    pub(super) fn close(&self) {
        self.pool.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "any instant will do")]
    fn a_week_of_silence_costs_a_bounded_number_of_threads() {
        let (start, timeout) = (Instant::now(), Duration::from_secs(10));
        let mut backoff = Backoff { tries: 0, next: start };
        let admitted = |second: &u64| backoff.admits(start + Duration::from_secs(*second), timeout);
        let tries: Vec<_> = (0..7 * 86_400).filter(admitted).collect();
        assert_eq!((&tries[..6], tries.len()), (&[0, 10, 30, 70, 150, 230][..], MAX_TRIES as usize));
    }
}
