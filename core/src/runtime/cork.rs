//! Holding a caller's packets back, so that later ones share the write, as `TCP_CORK` does.
//!
//! A write to a socket costs several times what a step of a protocol does. Ordered packets wait in three cases:
//!
//! | Case | They leave |
//! |---|---|
//! | Nobody waits for them | With the next packet, as a delayed acknowledgement does, or after [`UNHURRIED`] |
//! | Callers have been answered, and are yet to run | Once the last of those has run, so that a batch stays one |
//! | The caller may be about to make a request, as after a release | With that request |
//!
//! The last is a prediction, so it is acted on only while it has credit. It is right if the next turn comes within
//! [`GAP`]. Callers that don't come straight back use up the credit at once, and are then tried about once in a
//! thousand turns. In the last two cases the packets leave after [`BACKSTOP`] at the latest.
//!
//! A caller that is about to block also leaves its packets for a moment, and sends them once it is ready to read.

use std::mem;
use std::time::Duration;

use crate::Time;

const GAP: Duration = Duration::from_micros(25);
const BACKSTOP: Duration = Duration::from_millis(1);
const UNHURRIED: Duration = Duration::from_millis(20);

/// The most turns that share a write. More would save little, and would keep the peer idle.
const MAX_HELD: u32 = 128;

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
    /// A caller that has just got its answer. It too may make a request next.
    ResumedCaller,
    /// A caller whose messages nobody waits for.
    UnhurriedCaller,
    /// A caller that is sure to take another turn at once.
    BlockingCaller,
    /// Work that a turn has handed out, such as a store's. It leaves held packets as they are.
    Helper,
    /// The transport, a timer or the disk. It never begins to hold packets back.
    Other,
}

pub(crate) struct Cork {
    waking: Waking,
    /// How many turns share the packets that are held.
    turns: u32,
    /// When it was predicted that another turn would come, if packets are held for that reason.
    predicted: Option<Time>,
    credit: i32,
    backstop: Alarm,
    unhurried: Alarm,
}

/// Counts the callers that have been answered and are yet to resume.
///
/// A future that is dropped or never polled doesn't resume. So the count is cleared once it has stood still for the
/// backstop, and while it keeps moving it is kept in two generations, of which the older is forgotten.
#[derive(Default)]
struct Waking {
    newer: usize,
    older: usize,
    changed: Time,
    aged: Time,
}

impl Waking {
    const GENERATION: Duration = Duration::from_millis(4);

    #[inline]
    fn at(&self, now: Time) -> usize {
        if now - self.changed < BACKSTOP { self.newer + self.older } else { 0 }
    }

    #[inline]
    fn add(&mut self, callers: usize, now: Time) {
        if self.at(now) == 0 {
            (self.newer, self.older, self.aged) = (0, 0, now);
        } else if now - self.aged >= Self::GENERATION {
            (self.older, self.aged) = (mem::take(&mut self.newer), now);
        }
        (self.newer, self.changed) = (self.newer + callers, now);
    }

    #[inline]
    fn remove_one(&mut self, now: Time) {
        let generation = if self.newer > 0 { &mut self.newer } else { &mut self.older };
        (*generation, self.changed) = (generation.saturating_sub(1), now);
    }
}

/// A deadline for packets that are held. It keeps going off for as long as it is used, since setting it for each
/// packet would wake the timer's thread each time.
#[derive(Default)]
struct Alarm {
    at: Option<Time>,
    is_used: bool,
}

impl Alarm {
    #[inline]
    fn set(&mut self, now: Time, period: Duration) {
        self.is_used = self.at.is_some();
        self.at.get_or_insert_with(|| now + period);
    }

    /// Is told that nothing is held any more.
    #[inline]
    fn on_flush(&mut self, now: Time, period: Duration) {
        if self.at.is_some_and(|at| at <= now) {
            self.at = mem::take(&mut self.is_used).then(|| now + period);
        }
    }
}

impl Cork {
    /// It begins in debt, so a node that is hardly used never holds anything back on a prediction.
    pub(crate) fn new() -> Self {
        let (waking, turns, predicted, backstop, unhurried) = Default::default();
        Self { waking, turns, predicted, credit: -64, backstop, unhurried }
    }

    /// When the runner must take a turn, so that any packets that are held leave.
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.backstop.at.unwrap_or(Time::MAX).min(self.unhurried.at.unwrap_or(Time::MAX))
    }

    /// Is told of each turn, with the number of callers that it answers. Says whether its packets stay.
    #[inline]
    pub(crate) fn holds(&mut self, now: Time, stepper: Stepper, answers: usize, has_packets: bool) -> bool {
        if stepper == Stepper::ResumedCaller {
            self.waking.remove_one(now);
        }
        let holds = match stepper {
            Stepper::BlockingCaller => true,
            Stepper::UnhurriedCaller => {
                has_packets.then(|| self.unhurried.set(now, UNHURRIED));
                true
            }
            // It has sent nothing itself, so whatever else is there is in no hurry.
            Stepper::ResumedCaller if self.turns == 0 => true,
            Stepper::Helper => self.turns > 0,
            _ => self.holds_briefly(now, stepper, has_packets),
        };
        if answers > 0 {
            self.waking.add(answers, now);
        }
        holds
    }

    /// Whether callers have been answered that are yet to resume.
    #[inline]
    pub(crate) fn is_waking(&self, now: Time) -> bool {
        self.waking.at(now) > 0
    }

    fn holds_briefly(&mut self, now: Time, stepper: Stepper, has_packets: bool) -> bool {
        match self.predicted.take() {
            Some(at) if now - at > GAP => self.credit -= LOST,
            Some(_) if stepper != Stepper::Other => self.credit = MAX_CREDIT.min(self.credit + WON),
            _ => {}
        }
        let may_hold = has_packets && self.turns < MAX_HELD;
        let is_batch_waking = may_hold && self.is_waking(now);
        let holds = match stepper {
            Stepper::Other if is_batch_waking && self.turns > 0 && now < self.deadline() => true,
            Stepper::Other => {
                self.backstop.on_flush(now, BACKSTOP);
                self.unhurried.on_flush(now, UNHURRIED);
                false
            }
            _ if is_batch_waking => true,
            Stepper::ReturningCaller | Stepper::ResumedCaller if may_hold => self.predict(now),
            _ => false,
        };
        self.turns = if holds { self.turns + 1 } else { 0 };
        holds.then(|| self.backstop.set(now, BACKSTOP));
        holds
    }

    fn predict(&mut self, now: Time) -> bool {
        self.predicted = (self.credit > 0).then_some(now);
        self.credit += i32::from(self.predicted.is_none());
        self.predicted.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In each round `callers` are answered. Each takes `delay` to resume, releases, takes `pause`, and asks again.
    /// Returns the writes in each round.
    fn writes(callers: usize, delay: Duration, pause: Duration) -> Vec<usize> {
        let (mut cork, mut now) = (Cork::new(), Time::ZERO);
        let round = |_| {
            assert!(!cork.holds(now, Stepper::Other, callers, false));
            let turns = [
                (Stepper::ResumedCaller, delay, false),
                (Stepper::ReturningCaller, Duration::ZERO, true),
                (Stepper::Caller, pause, true),
            ];
            let mut has_packets = false;
            let written = turns.repeat(callers).into_iter().filter(|&(stepper, pause, sends)| {
                (now, has_packets) = (now + pause, has_packets || sends);
                !cork.holds(now, stepper, 0, has_packets) && mem::take(&mut has_packets)
            });
            let written = written.count();
            assert!(!has_packets, "the last caller leaves nothing behind");
            written
        };
        (0..10_000).map(round).collect()
    }

    #[test]
    fn callers_that_come_straight_back_share_one_write_however_slowly_they_wake() {
        for (callers, delay) in [(1, Duration::ZERO), (20, Duration::ZERO), (20, 4 * GAP)] {
            assert!(
                writes(callers, delay, Duration::from_micros(2))[100..].iter().all(|writes| *writes == 1)
            );
        }
    }

    #[test]
    fn a_caller_that_has_other_work_is_seldom_held_up() {
        assert_eq!(writes(1, Duration::ZERO, 4 * GAP).into_iter().filter(|writes| *writes < 2).count(), 10);
    }

    #[test]
    fn a_crowd_is_not_held_back_whole() {
        assert!(writes(320, Duration::ZERO, Duration::ZERO)[100] >= 640 / MAX_HELD as usize);
    }

    #[test]
    fn a_caller_that_never_resumes_holds_others_up_for_the_backstop_at_most() {
        let mut cork = Cork::new();
        cork.holds(Time::ZERO, Stepper::Other, 1, false);
        assert!(cork.holds(Time::ZERO, Stepper::Caller, 0, true));
        assert_eq!(cork.deadline(), Time::ZERO + BACKSTOP);
        assert!(!cork.holds(cork.deadline(), Stepper::Other, 0, true));
        assert!(!cork.holds(Time::ZERO + BACKSTOP, Stepper::Caller, 0, true));
    }

    #[test]
    fn a_caller_that_never_resumes_is_forgotten_while_others_keep_coming() {
        let mut cork = Cork::new();
        cork.holds(Time::ZERO, Stepper::Other, 1, false);
        let held = (0..1000).map(|round| Time::ZERO + round * BACKSTOP / 10).filter(|&now| {
            cork.holds(now, Stepper::Other, 1, false);
            cork.holds(now, Stepper::ResumedCaller, 0, false);
            cork.holds(now, Stepper::Caller, 0, true)
        });
        assert!(held.last().is_some_and(|last| last < Time::ZERO + 2 * Waking::GENERATION));
    }

    #[test]
    fn an_alarm_stops_once_it_is_no_longer_used() {
        let mut cork = Cork::new();
        (0..10).for_each(|_| assert!(cork.holds(Time::ZERO, Stepper::UnhurriedCaller, 0, true)));
        let alarms = std::iter::from_fn(|| {
            let at = Some(cork.deadline()).filter(|at| *at < Time::MAX)?;
            Some((at, cork.holds(at, Stepper::Other, 0, true)))
        });
        assert!(alarms.eq([1, 2].map(|periods| (Time::ZERO + periods * UNHURRIED, false))));
    }
}
