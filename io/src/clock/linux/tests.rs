//! The clock over a model of the kernel's clocks, since no test may slew or suspend the machine.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use entente_core::{Clock, Time};
use fastrand::Rng;
use rustix::time::ClockId;

use super::{HEADROOM, UNINTERRUPTED, Unslewed};
use crate::SystemClock;

const MILLISECOND: i64 = 1_000_000;
const SECOND: i64 = 1000 * MILLISECOND;

/// chrony's default limit, in parts per million.
const CHRONY: i64 = 83_333;

#[derive(Default)]
struct Kernel {
    raw: Cell<i64>,
    monotonic: Cell<i64>,
    suspended: Cell<i64>,
    slew: Cell<i64>,
    readings: Cell<u64>,
}

impl Kernel {
    fn run(&self, nanos: i64) {
        self.raw.update(|raw| raw + nanos);
        self.monotonic.update(|monotonic| monotonic + nanos + nanos * self.slew.get() / 1_000_000);
    }

    fn suspend(&self, nanos: i64) {
        self.suspended.update(|suspended| suspended + nanos);
    }

    fn true_time(&self) -> i64 {
        self.raw.get() + self.suspended.get()
    }

    fn read(&self, clock: ClockId) -> i64 {
        self.readings.update(|count| count + 1);
        self.run(25);
        let (monotonic, suspended) = (self.monotonic.get(), self.suspended.get());
        match clock {
            ClockId::MonotonicRaw => self.raw.get(),
            ClockId::Monotonic => monotonic,
            ClockId::Boottime => monotonic + suspended,
            ClockId::RealtimeCoarse => monotonic - monotonic % (4 * MILLISECOND) + suspended,
            other => panic!("{other:?} is not modelled"),
        }
    }
}

fn nanos(time: Time) -> i64 {
    time.as_nanos() as i64 - HEADROOM
}

/// The true time that passes while `clock` counts `span`, on a machine that is slewed by `slew`.
fn true_length(span: i64, slew: i64, clock: impl Fn(&Kernel) -> i64) -> i64 {
    let kernel = Kernel { slew: slew.into(), ..Kernel::default() };
    let start = clock(&kernel);
    while clock(&kernel) - start < span {
        kernel.run(MILLISECOND / 10);
    }
    kernel.true_time()
}

/// A holder counts 98% of a lease, and the others wait for all of it before they grant the lock again.
#[test]
fn a_lease_ends_before_it_has_been_waited_out_while_chrony_slews_either_clock() {
    let unslewed = || {
        let clock = Unslewed::new();
        move |kernel: &Kernel| nanos(clock.now(|id| kernel.read(id)))
    };
    let boottime = |kernel: &Kernel| kernel.read(ClockId::Boottime);
    for (holder, others) in [(-CHRONY, 0), (0, CHRONY), (-CHRONY, CHRONY)] {
        let overlap =
            true_length(980 * MILLISECOND, holder, unslewed()) - true_length(SECOND, others, unslewed());
        assert!(overlap < 0, "two guards are valid for {} ms", overlap / MILLISECOND);
        // This is why `CLOCK_BOOTTIME` alone won't do.
        assert!(true_length(980 * MILLISECOND, holder, boottime) > true_length(SECOND, others, boottime));
    }
}

#[test]
fn the_first_reading_after_a_suspend_counts_all_of_it() {
    let (kernel, clock) = (Kernel::default(), Unslewed::new());
    for sleep in [MILLISECOND, SECOND, 86_400 * SECOND] {
        let before = clock.now(|id| kernel.read(id));
        kernel.suspend(sleep);
        assert!(clock.now(|id| kernel.read(id)) - before >= Duration::from_nanos(sleep as u64));
    }
}

/// Between any two readings of the kernel's clocks the machine may be slewed or suspended, the thread
/// may be paused, and other threads may make whole calls.
#[test]
fn it_keeps_true_time_and_never_goes_back_whatever_happens_during_a_call() {
    struct World(Kernel, Unslewed, RefCell<Rng>, Cell<Time>);

    fn call(world: &World, seed: u64, depth: u32) {
        let World(kernel, clock, rng, latest) = world;
        let (began, earlier) = (kernel.true_time(), latest.get());
        let now = clock.now(|id| {
            let event = rng.borrow_mut().u8(..30);
            let span = rng.borrow_mut().i64(1..10 * MILLISECOND);
            match event {
                0 => kernel.slew.set(span % (2 * CHRONY) - CHRONY),
                1 => kernel.suspend(1000 * span),
                2 | 3 => kernel.run(span),
                4..8 if depth < 3 => call(world, seed, depth + 1),
                _ => {}
            }
            kernel.read(id)
        });
        assert!(now >= earlier, "seed {seed}: {now:?} came after {earlier:?}");
        latest.set(now.max(latest.get()));
        // A pause is measured by a slewed clock, and the raw clock makes up for all but the slew.
        let slack = UNINTERRUPTED + (kernel.true_time() - began).min(40 * MILLISECOND) / 10;
        assert!(
            (began - slack..=kernel.true_time()).contains(&nanos(now)),
            "seed {seed}: {now:?} at {began}"
        );
    }

    for seed in 0..20 {
        let world = World(Kernel::default(), Unslewed::new(), Rng::with_seed(seed).into(), Cell::default());
        (0..20_000).for_each(|_| call(&world, seed, 0));
    }
}

#[test]
fn it_runs_in_a_time_namespace_whose_boot_time_is_behind() {
    let kernel =
        Kernel { monotonic: (9 * SECOND).into(), suspended: (-9 * SECOND).into(), ..Kernel::default() };
    let clock = Unslewed::new();
    let before = clock.now(|id| kernel.read(id));
    kernel.run(SECOND);
    assert_eq!((clock.now(|id| kernel.read(id)) - before).as_millis(), 1000);
}

#[test]
fn within_one_tick_of_the_kernel_a_call_reads_only_the_raw_and_the_coarse_clock() {
    let (kernel, clock) = (Kernel::default(), Unslewed::new());
    clock.now(|id| kernel.read(id));
    kernel.readings.set(0);
    (0..1000).for_each(|_| _ = clock.now(|id| kernel.read(id)));
    assert_eq!(kernel.readings.get(), 2000);
}

/// The readings are nested, so a busy machine changes nothing. The kernel slews by a tenth at most.
#[test]
fn the_system_clock_counts_nanoseconds() {
    let (outer, start, inner) = (Instant::now(), SystemClock.now(), Instant::now());
    std::thread::sleep(Duration::from_millis(50));
    let (least, counted, most) = (inner.elapsed(), SystemClock.now() - start, outer.elapsed());
    assert!((least.mul_f64(0.85)..most.mul_f64(1.15)).contains(&counted), "{counted:?} in {least:?}");
}
