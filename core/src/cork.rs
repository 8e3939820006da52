//! When it pays to hold a caller's packets back for the next caller's.
//!
//! A write to a socket costs several times what a step of a protocol does. Callers that were woken
//! together tend to come back together, and one that releases a lock often asks for it again at once.
//! So while a caller that was woken is yet to come back, ordered packets wait for its turn.
//!
//! That is a bet, and it is made only while there is credit. It is won if the next turn comes within
//! [`GAP`]. If it is lost, the packets leave with whatever turn is next, or after [`BACKSTOP`]. Callers
//! that don't come straight back lose credit at once, and are then tried about once in a thousand times.

use std::time::Duration;

use crate::Time;

const GAP: Duration = Duration::from_micros(25);
const BACKSTOP: Duration = Duration::from_micros(500);

/// Past this many turns a write is cheap for each, and the peer may as well begin.
const MAX_HELD: u32 = 64;

/// A bet that isn't made earns 1.
const WON: i32 = 32;
const LOST: i32 = 1024;
const MAX_CREDIT: i32 = 16 * LOST;

/// Whose turn it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visitor {
    /// A caller that will wait now, or go away.
    Caller,
    /// A caller that may well make a request next.
    Passing,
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
    pub(crate) fn holds(&mut self, now: Time, visitor: Visitor, wakes: usize, has_packets: bool) -> bool {
        self.awake = self.awake.saturating_sub(usize::from(visitor == Visitor::Caller));
        let holds = (has_packets || self.held.is_some()) && self.bet(now, visitor, has_packets);
        self.awake += wakes;
        holds
    }

    fn bet(&mut self, now: Time, visitor: Visitor, has_packets: bool) -> bool {
        let held = self.held.take();
        match held {
            Some(held) if now - held.last > GAP => (self.credit, self.awake) = (self.credit - LOST, 0),
            Some(_) if visitor != Visitor::Other => self.credit = MAX_CREDIT.min(self.credit + WON),
            _ => {}
        }
        if visitor == Visitor::Other || self.awake == 0 || !has_packets {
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
            assert!(!cork.holds(now, Visitor::Other, callers, false));
            let turns = [(Visitor::Passing, Duration::ZERO), (Visitor::Caller, pause)].repeat(callers);
            let written = turns.into_iter().filter(|&(visitor, pause)| {
                now += pause;
                !cork.holds(now, visitor, 0, true)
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
