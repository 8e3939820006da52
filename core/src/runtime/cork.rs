//! Holding a caller's packets back for a moment, so that the next caller's share the write, as `TCP_CORK` does.
//!
//! A write to a socket costs several times what a step of a protocol does. Callers that were woken
//! together tend to come back together, and one that releases a lock often asks for it again at once.
//! So while a caller that was woken is yet to come back, ordered packets wait for its turn.
//!
//! That prediction can be wrong, so it is acted on only while it has credit. It is right if the next turn
//! comes within [`GAP`]. If it is wrong, the packets leave with whatever turn is next, or after [`BACKSTOP`].
//! Callers that don't come straight back use up the credit at once, and are then tried about once in a
//! thousand turns.

use std::time::Duration;

use crate::Time;

const GAP: Duration = Duration::from_micros(25);
const BACKSTOP: Duration = Duration::from_micros(500);

/// The most turns that share a write. More would save little, and would keep the peer idle.
const MAX_HELD: u32 = 64;

/// The credit that a right prediction earns. A turn that holds nothing back for lack of credit earns 1.
const WON: i32 = 32;
/// The credit that a wrong prediction costs.
const LOST: i32 = 1024;
const MAX_CREDIT: i32 = 16 * LOST;

/// Who steps the driver in a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stepper {
    /// A caller that will wait now, or go away.
    Caller,
    /// A caller that may well make a request next.
    ReturningCaller,
    /// The transport, a timer or the disk.
    Other,
}

pub(crate) struct Cork {
    /// The callers that were woken and are yet to come back.
    awake: usize,
    credit: i32,
    held: Option<Held>,
}

#[derive(Clone, Copy)]
struct Held {
    first: Time,
    last: Time,
    turns: u32,
}

impl Cork {
    /// It begins in debt, so a node that is hardly used never holds anything back.
    pub(crate) fn new() -> Self {
        Self { awake: 0, credit: -64, held: None }
    }

    /// When the packets that are held must leave.
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.held.map(|held| held.first + BACKSTOP)
    }

    /// Is told of each turn, with the number of callers that it wakes. Says whether its packets stay.
    #[inline]
    pub(crate) fn holds(&mut self, now: Time, stepper: Stepper, wakes: usize, has_packets: bool) -> bool {
        self.awake = self.awake.saturating_sub(usize::from(stepper == Stepper::Caller));
        let holds = (has_packets || self.held.is_some()) && self.predict(now, stepper, has_packets);
        self.awake += wakes;
        holds
    }

    fn predict(&mut self, now: Time, stepper: Stepper, has_packets: bool) -> bool {
        let held = self.held.take();
        match held {
            Some(held) if now - held.last > GAP => (self.credit, self.awake) = (self.credit - LOST, 0),
            Some(_) if stepper != Stepper::Other => self.credit = MAX_CREDIT.min(self.credit + WON),
            _ => {}
        }
        if stepper == Stepper::Other || self.awake == 0 || !has_packets {
            return false;
        } else if self.credit <= 0 {
            self.credit += 1;
            return false;
        }
        let (first, turns) = held.map_or((now, 1), |held| (held.first, held.turns + 1));
        self.held = (turns < MAX_HELD && now < first + BACKSTOP).then_some(Held { first, last: now, turns });
        self.held.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In each round `callers` are woken, release, pause, and ask again. Returns the writes in each round.
    fn writes(callers: usize, pause: Duration) -> Vec<usize> {
        let (mut cork, mut now) = (Cork::new(), Time::ZERO);
        let round = |_| {
            assert!(!cork.holds(now, Stepper::Other, callers, false));
            let turns =
                [(Stepper::ReturningCaller, Duration::ZERO), (Stepper::Caller, pause)].repeat(callers);
            let written = turns.into_iter().filter(|&(stepper, pause)| {
                now += pause;
                !cork.holds(now, stepper, 0, true)
            });
            let written = written.count();
            assert_eq!(cork.deadline(), None, "the last caller leaves nothing behind");
            written
        };
        (0..10_000).map(round).collect()
    }

    #[test]
    fn callers_that_come_straight_back_share_one_write() {
        for callers in [1, 20] {
            let writes = writes(callers, Duration::from_micros(2));
            assert_eq!(writes[0], 2 * callers);
            assert!(writes[100..].iter().all(|writes| *writes == 1));
        }
    }

    #[test]
    fn a_caller_that_has_other_work_is_seldom_held_up() {
        assert_eq!(writes(1, 4 * GAP).into_iter().filter(|writes| *writes < 2).count(), 10);
    }

    #[test]
    fn a_crowd_is_not_held_back_whole() {
        assert_eq!(writes(320, Duration::ZERO)[100], 10);
    }
}
