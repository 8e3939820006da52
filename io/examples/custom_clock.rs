//! A clock of your own: one that a test can push forward, to run out a lease without waiting.
//!
//!     cargo run -p entente-io --example custom_clock

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use entente_core::{Clock, Time};
use entente_io::SystemClock;

#[derive(Default)]
struct SkippingClock {
    skipped_nanos: AtomicU64,
}

impl SkippingClock {
    /// To the node, it looks as if it had been paused for this long.
    fn skip(&self, span: Duration) {
        self.skipped_nanos.fetch_add(span.as_nanos() as u64, Ordering::SeqCst);
    }
}

impl Clock for SkippingClock {
    fn now(&self) -> Time {
        SystemClock.now() + Duration::from_nanos(self.skipped_nanos.load(Ordering::SeqCst))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // An `Arc` of a clock is a clock, so the node gets one handle and the test keeps another.
    let clock = Arc::new(SkippingClock::default());
    entente_sim::conformance::check_clock(clock.clone())?;
    println!("Left alone, the clock keeps every rule.");

    let before = clock.now();
    clock.skip(Duration::from_secs(60));
    println!("After a skip, {:.0?} have passed.", clock.now() - before);
    Ok(())
}
