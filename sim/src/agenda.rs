//! What is to happen, in the order of time.

use std::collections::BTreeMap;
use std::time::Duration;

/// Events by their true time. Those with the same time come in the order in which they were added.
#[derive(Debug)]
pub(crate) struct Agenda<T> {
    events: BTreeMap<(Duration, u64), T>,
    added: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { events: BTreeMap::new(), added: 0 }
    }
}

impl<T> Agenda<T> {
    pub(crate) fn add(&mut self, at: Duration, event: T) {
        self.added += 1;
        self.events.insert((at, self.added), event);
    }

    /// The time of the next event.
    pub(crate) fn next_at(&self) -> Option<Duration> {
        self.events.first_key_value().map(|((at, _), _)| *at)
    }

    /// Takes out the next event with its time, if that is no later than `limit`.
    pub(crate) fn pop_by(&mut self, limit: Duration) -> Option<(Duration, T)> {
        let ((at, _), event) = self.events.first_entry().filter(|next| next.key().0 <= limit)?.remove_entry();
        Some((at, event))
    }
}
