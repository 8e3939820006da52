//! Load control: threads whose short transactions keep waiting for locks run them one at a time.
//!
//! Waking a thread takes longer than a short transaction does. So once threads sleep in the queues of a few
//! keys, each lock is held for a wake-up, more threads join the queues, and the store thrashes. Such threads do
//! better to wait before they begin, holding nothing. One spins and the rest nap, so that the thread whose turn it is
//! has nobody to wake. That loses no parallel work, since a short transaction spends its time under the store's
//! own mutex anyway.
//!
//! Each thread decides for itself, so one that meets no contention, or whose transactions are long, is never
//! held up. Correctness doesn't rest on any of this: the scheduler still takes every lock.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use entente_core::Time;
use entente_core::internal::sync::thread_local;
use entente_core::runtime::Handle;
use parking_lot::{Mutex, MutexGuard};

/// A transaction that waits adds this to its thread's pressure, and any other takes 1 off.
const PRESSURE_OF_A_WAIT: i32 = 16;
/// At this pressure a thread begins to take turns, and does so for [`TURNS`] transactions.
const THRASHING: i32 = 4 * PRESSURE_OF_A_WAIT;
const TURNS: u32 = 4096;
/// A transaction is long if it takes this long without waiting for a lock.
const LONG: Duration = Duration::from_micros(50);
/// A thread stops taking turns after this many long transactions in a row, and its pressure then starts again
/// from [`RESTED`].
const LONG_IN_A_ROW: u32 = 3;
const RESTED: i32 = -256 * PRESSURE_OF_A_WAIT;
/// A thread naps for the first of these, and for the second more for each thread that naps. So however many they
/// are, they wake at about the same rate together.
const NAP: (Duration, Duration) = (Duration::from_micros(50), Duration::from_micros(25));
/// A thread that is next in line first spins for about as long as a short turn. Its turn then overlaps with the last
/// one's write to the log.
const SPINS: u32 = 400;
/// If one turn lasts this long, the others go ahead without theirs. Its thread may be waiting for them.
const LONGEST_TURN: Duration = Duration::from_millis(10);

/// What a thread's latest transactions were like.
#[derive(Clone, Copy, Default)]
struct Record {
    pressure: i32,
    turns_left: u32,
    long_in_a_row: u32,
}

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no `const` block")]
    static RECORD: Cell<Record> = Cell::new(Record::default());
}

impl Record {
    /// The record after a transaction that took no turn.
    fn after_free_run(self, waited: bool) -> Self {
        match self.pressure + PRESSURE_OF_A_WAIT {
            _ if !waited => Self { pressure: self.pressure - i32::from(self.pressure > 0), ..self },
            THRASHING.. => Self { turns_left: TURNS, ..Self::default() },
            pressure => Self { pressure, ..self },
        }
    }

    fn after_turn(self, was_long: bool) -> Self {
        match if was_long { self.long_in_a_row + 1 } else { 0 } {
            LONG_IN_A_ROW.. => Self { pressure: RESTED, ..Self::default() },
            long_in_a_row => Self { turns_left: self.turns_left - 1, long_in_a_row, ..self },
        }
    }
}

/// It has a cache line to itself, since a thread spins on it.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct LoadControl {
    turn: Mutex<()>,
    /// The one thread that may spin holds this.
    next: Mutex<()>,
    /// How many turns there have been.
    turns: AtomicU64,
    napping: AtomicU32,
}

/// Lets one attempt run, up to the start of its commit.
pub(super) struct Admission<'a> {
    record: Record,
    /// The turn and when it began, if the thread takes turns and has had one.
    turn: Option<(MutexGuard<'a, ()>, Time)>,
}

impl Admission<'_> {
    /// Passes the turn on, and notes whether the attempt has `waited` for a lock.
    #[inline]
    pub(super) fn end(self, clock: &Handle, waited: bool) {
        let record = match self.turn.map(|(_, began)| began) {
            Some(began) => self.record.after_turn(!waited && clock.now() - began >= LONG),
            None if self.record.turns_left > 0 => Record::default(),
            None => self.record.after_free_run(waited),
        };
        _ = RECORD.try_with(|it| it.set(record));
    }
}

impl LoadControl {
    /// Waits for this thread's turn, if it takes turns.
    #[inline]
    pub(super) fn admit(&self, clock: &Handle) -> Admission<'_> {
        // The record is taken out, so that a transaction within this one doesn't wait for this one's turn.
        let record = RECORD.try_with(Cell::take).unwrap_or_default();
        let turn = (record.turns_left > 0).then(|| self.wait_for_turn()).flatten();
        Admission { record, turn: turn.map(|turn| (turn, clock.now())) }
    }

    fn spin_for_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let _is_next = self.next.try_lock()?;
        (0..SPINS).take_while(|_| self.turn.is_locked()).for_each(|_| std::hint::spin_loop());
        self.turn.try_lock()
    }

    /// Gives `None` if one turn has lasted too long.
    fn wait_for_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let (mut turns, mut stuck_for) = (0, Duration::ZERO);
        while stuck_for < LONGEST_TURN {
            if let Some(turn) = self.turn.try_lock().or_else(|| self.spin_for_turn()) {
                self.turns.fetch_add(1, Ordering::Relaxed);
                return Some(turn);
            }
            let nap = NAP.0 + NAP.1 * (self.napping.fetch_add(1, Ordering::Relaxed) + 1);
            #[expect(clippy::disallowed_methods, reason = "the caller asked to block")]
            std::thread::sleep(nap);
            self.napping.fetch_sub(1, Ordering::Relaxed);
            let before = std::mem::replace(&mut turns, self.turns.load(Ordering::Relaxed));
            stuck_for = if before == turns { stuck_for + nap } else { Duration::ZERO };
        }
        None
    }
}

#[cfg(all(test, not(entente_loom)))]
mod tests {
    use entente_core::runtime::Threads;

    use super::*;

    fn waits_until_turns(mut record: Record) -> (usize, Record) {
        let mut waits = 0;
        while record.turns_left == 0 {
            (record, waits) = (record.after_free_run(true), waits + 1);
        }
        (waits, record)
    }

    #[test]
    fn a_thread_takes_turns_only_while_its_transactions_are_short_and_often_wait() {
        let seldom = (0..10_000).fold(Record::default(), |record, at| record.after_free_run(at % 20 == 0));
        assert_eq!(seldom.turns_left, 0);

        let (waits, thrashing) = waits_until_turns(Record::default());
        assert_eq!(waits, 4);
        let interrupted = (0..300).fold(thrashing, |record, at| record.after_turn(at % 3 > 0));
        assert_eq!(interrupted.turns_left, TURNS - 300);
        let long = (0..3).fold(thrashing, |record, _| record.after_turn(true));
        assert_eq!(waits_until_turns(long).0, 260);
    }

    #[test]
    fn a_turn_that_waits_for_another_thread_does_not_keep_that_thread_out() {
        let (control, clock) = (LoadControl::default(), Handle::new(Threads::default()));
        let admit = |work: &dyn Fn() -> bool| {
            RECORD.with(|it| it.set(waits_until_turns(Record::default()).1));
            let _admission = control.admit(&clock);
            work()
        };
        let on_another_thread = || {
            let inner = || admit(&|| control.turn.is_locked());
            std::thread::scope(|scope| scope.spawn(inner).join().unwrap())
        };
        assert!(admit(&on_another_thread));
    }
}
