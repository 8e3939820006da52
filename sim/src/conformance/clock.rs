//! The rules of [`Clock`].

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use entente_core::{Clock, Time};
use entente_io::SystemClock;

use super::{Broken, Checked, Run, supervise};

pub(super) const FORWARD: &str = "it never goes back, whichever thread reads it";
pub(super) const RATE: &str = "it runs at the true rate, also while the process sleeps";
pub(super) const NO_WALL: &str = "it is not the wall clock";

/// The coarsest tick that passes, which is that of Windows' system timer.
const TICK: Duration = Duration::from_millis(16);

/// Checks a clock, in about two seconds.
///
/// It catches a rate that is off by 2% or more, or ticks much coarser than 16 ms. It can't suspend
/// the machine or slew its clocks: how yours behaves then, you must learn from the documents of its source.
///
/// ```no_run
/// # fn test(my_clock: impl entente_core::Clock) {
/// entente_sim::conformance::check_clock(my_clock).unwrap();
/// # }
/// ```
pub fn check_clock(clock: impl Clock) -> Result<(), Broken> {
    supervise("", move |run| {
        not_the_wall_clock(run, &clock)?;
        never_goes_back(run, &clock)?;
        keeps_the_rate(run, &clock)
    })
}

/// Fails a clock that reads as today's date. A test can't set the date to see whether the clock follows.
fn not_the_wall_clock(run: &mut Run, clock: &impl Clock) -> Checked {
    run.rule(NO_WALL);
    let date = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    run.ensure(
        (clock.now() - Time::ZERO).abs_diff(date) > Duration::from_secs(86_400),
        "it reads as today's date; if it is monotonic and merely starts there, subtract its first reading",
    )
}

fn never_goes_back(run: &mut Run, clock: &impl Clock) -> Checked {
    run.rule(FORWARD);
    let (run, latest) = (&*run, Mutex::new(clock.now()));
    let read = || {
        (0..20_000).try_for_each(|_| {
            let mut latest = run.ok(latest.lock())?;
            let (before, now) = (*latest, clock.now());
            *latest = now;
            run.ensure(now >= before, format_args!("{now:?} came after {before:?}"))
        })
    };
    thread::scope(|scope| {
        let readers = [(); 4].map(|()| scope.spawn(read));
        readers.into_iter().try_for_each(|reader| reader.join().map_err(|_| run.fail("it panicked"))?)
    })
}

/// Compares the clock's rate with `SystemClock`'s, since a time daemon may be slewing `Instant`. Each reading
/// is taken between two of the system's, so a busy machine only makes the check more lenient.
fn keeps_the_rate(run: &mut Run, clock: &impl Clock) -> Checked {
    run.rule(RATE);
    let read = || (SystemClock.now(), clock.now(), SystemClock.now());
    let (earliest, first, latest) = read();
    for _ in 0..20 {
        thread::sleep(Duration::from_millis(97));
        let (before, now, after) = read();
        let (least, most) = ((before - latest).mul_f64(0.99), (after - earliest).mul_f64(1.01));
        let counted = now - first;
        let seen = format_args!("it counted {counted:?} while {:?} passed", before - latest);
        run.ensure((least.saturating_sub(TICK)..=most + TICK).contains(&counted), seen)?;
    }
    Ok(())
}
