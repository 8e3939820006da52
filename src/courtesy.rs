//! Giving other nodes the chance to ask for a lock that they have just been asking for.
//!
//! A thread that takes a cached lock again and again never blocks. With no core to spare it keeps the
//! transport's thread from reading the next request for a whole time slice, thousands of grants. So when a
//! lock has had to be fetched back, releases that leave it in the cache yield the core for a short while.

use std::time::Duration;

use entente_core::Time;
use entente_mutex_algos::Name;

/// A time and not a count, so that on a busy machine one hand-over costs one slice at most.
const WHILE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Courtesy {
    /// The name that was released last.
    last: Option<Name>,
    /// It is being fetched back. The while begins only once it is here, since that may take a slice.
    fetched: bool,
    until: Time,
}

impl Courtesy {
    /// Whether `name` is the one that was released last.
    pub(crate) fn follows(&self, name: &Name) -> bool {
        self.last.as_ref() == Some(name)
    }

    /// That name is wanted again, and another node has it.
    pub(crate) fn on_fetch(&mut self) {
        self.fetched = true;
    }

    /// Whether the thread that has released `name` should yield.
    #[inline]
    pub(crate) fn after_release(&mut self, now: Time, name: Name, passed_on: bool) -> bool {
        if !self.follows(&name) {
            *self = Self { last: Some(name), ..Self::default() };
        } else if std::mem::take(&mut self.fetched) {
            self.until = now + WHILE;
        }
        !passed_on && now < self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn yields(courtesy: &mut Courtesy, after: Duration, name: &str, passed_on: bool) -> bool {
        courtesy.after_release(Time::ZERO + after, Name::new(name).unwrap(), passed_on)
    }

    #[test]
    fn a_name_that_was_fetched_back_is_worth_a_yield_for_a_while() {
        let courtesy = &mut Courtesy::default();
        assert!(!yields(courtesy, Duration::ZERO, "a", false));
        assert!(!yields(courtesy, Duration::ZERO, "a", false));
        courtesy.on_fetch();
        assert!(yields(courtesy, 5 * WHILE, "a", false));
        assert!(!yields(courtesy, 5 * WHILE, "a", true));
        assert!(yields(courtesy, 5 * WHILE + WHILE / 2, "a", false));
        assert!(!yields(courtesy, 6 * WHILE, "a", false));
    }

    #[test]
    fn another_name_ends_the_while() {
        let courtesy = &mut Courtesy::default();
        yields(courtesy, Duration::ZERO, "a", false);
        courtesy.on_fetch();
        assert!(!yields(courtesy, Duration::ZERO, "b", false));
        assert!(!yields(courtesy, Duration::ZERO, "a", false));
    }
}
