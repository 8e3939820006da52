//! Giving other nodes the chance to ask for a lock that they have just been asking for.
//!
//! A thread that takes a cached lock again and again never blocks. With no core to spare it keeps the
//! transport's thread from reading the next request for a whole time slice, thousands of grants. So for a
//! short while after a lock was passed on, a release that leaves it in the cache yields the core.

use std::time::Duration;

use entente_core::Time;
use entente_mutex_algos::Name;

/// A time and not a count, so that on a busy machine one hand-over costs one slice at most.
const WHILE: Duration = Duration::from_millis(1);

/// The last name that was passed on, and when its while ends.
#[derive(Default)]
pub(crate) struct Courtesy(Option<(Name, Time)>);

impl Courtesy {
    /// Whether the thread that has released `name` should yield.
    #[inline]
    pub(crate) fn after_release(&mut self, now: Time, name: Name, passed_on: bool) -> bool {
        if passed_on {
            self.0 = Some((name, now + WHILE));
            return false;
        }
        self.0.as_ref().is_some_and(|(contested, until)| now < *until && *contested == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_was_just_passed_on_is_worth_a_yield() {
        let mut courtesy = Courtesy::default();
        let mut release = |after: Duration, name, passed_on| {
            courtesy.after_release(Time::ZERO + after, Name::in_space(0, name).unwrap(), passed_on)
        };
        assert!(!release(Duration::ZERO, "a", false));
        assert!(!release(Duration::ZERO, "a", true));
        assert!(release(WHILE / 2, "a", false));
        assert!(!release(WHILE / 2, "b", false));
        assert!(!release(WHILE, "a", false));
    }
}
