//! Why peers won't talk. Others decide how often there is cause to say so, and what it says.

use std::time::Duration;

use crate::Time;

/// How many warnings about peers are logged in a second.
const WARNINGS: u32 = 10;
/// How long a refusal is shown once it is no longer repeated.
const SHOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Refusal {
    pub(super) reason: String,
    at: Time,
}

impl Refusal {
    /// The reason ends up in logs, where it must not pass for lines of its own.
    pub(super) fn new(at: Time, reason: &str) -> Self {
        let reason = reason.chars().take(400).map(|c| if c.is_control() { ' ' } else { c }).collect();
        Self { reason, at }
    }

    pub(super) fn is_current(&self, now: Time) -> bool {
        now < self.at + SHOWN_FOR
    }
}

#[derive(Debug, Default)]
pub(crate) struct Throttle {
    until: Time,
    left: u32,
}

impl Throttle {
    /// Whether one more warning may be logged.
    pub(crate) fn allows(&mut self, now: Time) -> bool {
        if now >= self.until {
            (self.until, self.left) = (now + Duration::from_secs(1), WARNINGS);
        }
        self.left.checked_sub(1).inspect(|left| self.left = *left).is_some()
    }
}
