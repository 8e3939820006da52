//! How a thread waits without sleeping.

use entente_core::sync::{hint, thread};

/// Pauses that double in length, and then give the core away.
///
/// Spinning helps only while the thread that we wait for is running. Once the wait is longer than
/// a short critical section, that thread has probably been preempted, and may need this very core.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    pauses: u32,
}

impl Backoff {
    /// Loom explores every schedule anyway, and has to be told of each wait by a yield.
    const SPINS: u32 = if cfg!(entente_loom) { 0 } else { 7 };
    const YIELDS: u32 = if cfg!(entente_loom) { 0 } else { 4 };

    pub(super) fn pause(&mut self) {
        // Loom would let two spinners take turns for ever. From here it schedules them fairly.
        #[cfg(entente_loom)]
        if self.pauses == 3 {
            loom::skip_branch();
        }
        if self.is_spinning() {
            (0..1u32 << self.pauses).for_each(|_| hint::spin_loop());
        } else {
            thread::yield_now();
        }
        self.pauses = self.pauses.saturating_add(1);
    }

    /// Whether the next pause keeps the core.
    pub(super) fn is_spinning(&self) -> bool {
        (0..Self::SPINS).contains(&self.pauses)
    }

    /// Whether a thread that is able to sleep should do so now.
    pub(super) fn is_spent(&self) -> bool {
        !(0..Self::SPINS + Self::YIELDS).contains(&self.pauses)
    }
}
