//! A clock that a test can push forward, to run out a lease without waiting.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use entente_core::{Clock, Time};
use entente_io::SystemClock;

#[derive(Default)]
pub(crate) struct SkippingClock {
    skipped_nanos: AtomicU64,
}

impl SkippingClock {
    /// Moves the clock forward. To the node, it looks as if it had been paused for this long.
    pub(crate) fn skip(&self, span: Duration) {
        self.skipped_nanos.fetch_add(span.as_nanos() as u64, Ordering::SeqCst);
    }
}

impl Clock for SkippingClock {
    fn now(&self) -> Time {
        SystemClock.now() + Duration::from_nanos(self.skipped_nanos.load(Ordering::SeqCst))
    }
}
