//! Timeouts and pauses for futures on any executor, from one thread that starts when first needed.

#![expect(clippy::disallowed_methods, reason = "only waits with a timeout, and retries, use the real clock")]

use std::collections::BTreeMap;
use std::sync::Once;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Error;

/// A deadline, and a number to tell equal ones apart.
type Alarm = (Instant, u64);

static ALARMS: Mutex<(BTreeMap<Alarm, Waker>, u64)> = Mutex::new((BTreeMap::new(), 0));
static EARLIER: Condvar = Condvar::new();

fn ring() {
    let mut alarms = ALARMS.lock();
    loop {
        match alarms.0.first_entry() {
            None => EARLIER.wait(&mut alarms),
            Some(first) if first.key().0 <= Instant::now() => {
                let waker = first.remove();
                // One task's panicking waker must not stop every other timeout in the process.
                let wake = std::panic::AssertUnwindSafe(|| waker.wake());
                drop(MutexGuard::unlocked(&mut alarms, || std::panic::catch_unwind(wake)));
            }
            Some(first) => {
                let deadline = first.key().0;
                EARLIER.wait_until(&mut alarms, deadline);
            }
        }
    }
}

/// Runs from its first poll until it is stopped.
#[derive(Debug)]
pub(crate) struct Timeout {
    span: Option<Duration>,
    alarm: Option<Alarm>,
}

impl Timeout {
    pub(crate) fn new(span: Option<Duration>) -> Self {
        Self { span, alarm: None }
    }

    pub(crate) fn poll(&mut self, cx: &Context<'_>) -> Poll<Error> {
        let Some(span) = self.span else { return Poll::Pending };
        let now = Instant::now();
        let Some(deadline) = self.alarm.map(|alarm| alarm.0).or(now.checked_add(span)) else {
            return Poll::Pending;
        };
        if deadline <= now {
            return Poll::Ready(Error::TimedOut);
        }
        static START: Once = Once::new();
        START.call_once(|| drop(std::thread::spawn(ring)));
        let (waker, mut alarms) = (cx.waker().clone(), ALARMS.lock());
        alarms.1 += 1;
        let alarm = *self.alarm.get_or_insert((deadline, alarms.1));
        let _replaced = alarms.0.insert(alarm, waker);
        if alarms.0.first_key_value().is_some_and(|(first, _)| *first == alarm) {
            EARLIER.notify_one();
        }
        drop(alarms);
        Poll::Pending
    }

    #[inline]
    pub(crate) fn stop(&mut self) {
        if let Some(alarm) = self.alarm.take() {
            let _waker = ALARMS.lock().0.remove(&alarm);
        }
    }
}

impl Drop for Timeout {
    fn drop(&mut self) {
        self.stop();
    }
}
