//! Keeps a transport's threads running when code that they call panics.
//!
//! Those threads call code from outside this crate: the receiver of the packets, and the program's
//! `tracing` subscriber, metrics recorder and TLS provider. If a panic there ended the thread, the node
//! would be cut off, and would take its peers for dead.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

/// The pause after a panic, so that one that happens every time doesn't take a whole core.
const PAUSE: Duration = Duration::from_millis(10);

/// Runs a thread's main loop until it returns, and starts it again whenever it panics. Packets that the
/// loop was handling may be lost, which a transport is allowed to do.
pub(crate) fn restart_on_panic(mut main_loop: impl FnMut()) {
    while catch_unwind(AssertUnwindSafe(&mut main_loop)).is_err() {
        // The subscriber may be the very thing that panics.
        let _ = catch_unwind(|| {
            tracing::error!(thread = thread::current().name(), "a transport's thread panicked, and goes on");
        });
        thread::sleep(PAUSE);
    }
}
