//! Giving other nodes the chance to ask for a lock that they have just been asking for.
//!
//! A thread that takes a cached lock again and again never blocks. With no core to spare it keeps the
//! transport's thread from reading the next request for a whole time slice, thousands of grants. So when a
//! lock has had to be fetched back, releases that leave it in the cache yield the core for a short while.

use std::time::Duration;

use entente_core::Time;
use entente_mutex_algos::Name;

/// How long releases yield. It is a time and not a count, since each yield may cost a whole time slice.
const WINDOW: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct YieldPolicy {
    /// The name that was released last.
    last: Option<Name>,
    /// That name is being fetched back. The window opens at its next release, since the fetch itself may take
    /// longer than the window.
    fetched: bool,
    /// When the window closes.
    until: Time,
}

impl YieldPolicy {
    /// Whether `name` is the one that was released last.
    pub(crate) fn follows(&self, name: &Name) -> bool {
        self.last.as_ref() == Some(name)
    }

    /// Notes that the name which was released last is wanted again, and that another node has it.
    pub(crate) fn on_fetch(&mut self) {
        self.fetched = true;
    }

    /// Whether the thread that has released `name` should yield.
    #[inline]
    pub(crate) fn after_release(&mut self, now: Time, name: Name, passed_on: bool) -> bool {
        if !self.follows(&name) {
            *self = Self { last: Some(name), ..Self::default() };
        } else if std::mem::take(&mut self.fetched) {
            self.until = now + WINDOW;
        }
        !passed_on && now < self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn yields(policy: &mut YieldPolicy, after: Duration, name: &str, passed_on: bool) -> bool {
        policy.after_release(Time::ZERO + after, Name::new(name).unwrap(), passed_on)
    }

    #[test]
    fn a_name_that_was_fetched_back_is_worth_a_yield_for_a_while() {
        let policy = &mut YieldPolicy::default();
        assert!(!yields(policy, Duration::ZERO, "a", false));
        assert!(!yields(policy, Duration::ZERO, "a", false));
        policy.on_fetch();
        assert!(yields(policy, 5 * WINDOW, "a", false));
        assert!(!yields(policy, 5 * WINDOW, "a", true));
        assert!(yields(policy, 5 * WINDOW + WINDOW / 2, "a", false));
        assert!(!yields(policy, 6 * WINDOW, "a", false));
    }

    #[test]
    fn another_name_ends_the_window() {
        let policy = &mut YieldPolicy::default();
        yields(policy, Duration::ZERO, "a", false);
        policy.on_fetch();
        assert!(!yields(policy, Duration::ZERO, "b", false));
        assert!(!yields(policy, Duration::ZERO, "a", false));
    }
}
