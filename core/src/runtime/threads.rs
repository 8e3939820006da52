//! The runtime on real threads.

#![expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "this is the real world")]

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io, ptr};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::context::as_node;
use super::pool::Pool;
use super::{Runtime, Task, TaskKind, TimerId, Timers};
use crate::sync::thread;
use crate::wait::{Parker, wake};
use crate::{Clock, Time};

/// The system's timers may stand still while the [`Clock`] runs, so it is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// A dedicated task whose last wait was shorter than [`BUSY_GAP`] yields the core this many times before it
/// sleeps. Its next work tends to come meanwhile, which saves waking it. An idle node's tasks sleep at once.
const YIELDS: u32 = if cfg!(entente_loom) { 0 } else { 16 };
const BUSY_GAP: Duration = Duration::from_millis(1);

/// The [`Runtime`] that a node has unless it is given another.
///
/// A dedicated task has a thread of its own. Quick tasks share one thread, and blocking tasks a pool of at
/// most [`MAX_BLOCKING`](Self::MAX_BLOCKING). Threads that are shared exist only while they have work.
pub struct Threads {
    clock: Arc<dyn Clock>,
    quick: Arc<Pool>,
    blocking: Arc<Pool>,
    /// The timers of all but dedicated tasks, which wait for their own.
    timers: Arc<SharedTimers>,
    timer_thread: Pool,
}

#[derive(Default)]
struct SharedTimers {
    /// The timers, and whether a thread is waiting for them.
    state: Mutex<(Timers, bool)>,
    earlier: Condvar,
}

/// A dedicated task, while its thread polls it.
#[derive(Clone, Copy)]
struct Polled {
    clock: *const (),
    waker: *const (),
    /// The earliest timer that it has set during this poll.
    deadline: Time,
}

crate::sync::thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no `const`")]
    static POLLED: Cell<Option<Polled>> = Cell::new(None);
}

impl Threads {
    /// The most blocking tasks that are polled at once.
    pub const MAX_BLOCKING: usize = 256;

    /// Threads whose timers follow `clock`.
    pub fn new(clock: impl Clock) -> Self {
        Self {
            clock: Arc::new(clock),
            quick: Arc::new(Pool::new("entente-tasks", 1)),
            blocking: Arc::new(Pool::new("entente-worker", Self::MAX_BLOCKING)),
            timers: Arc::default(),
            timer_thread: Pool::new("entente-timers", 1),
        }
    }
}

impl Default for Threads {
    /// Threads on [`Instant`], which will do for timeouts. Leases need a [`Clock`] that counts a suspend.
    fn default() -> Self {
        struct Since(Instant);

        impl Clock for Since {
            fn now(&self) -> Time {
                Time::ZERO + self.0.elapsed()
            }
        }

        Self::new(Since(Instant::now()))
    }
}

impl Clock for Threads {
    #[inline]
    fn now(&self) -> Time {
        self.clock.now()
    }
}

impl Runtime for Threads {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }

    fn set_timer(&self, timer: TimerId, waker: &Waker) {
        let is_this_task = |it: &Polled| it.waker == waker.data() && ptr::addr_eq(it.clock, &*self.clock);
        if let Some(polled) = POLLED.with(Cell::get).filter(is_this_task) {
            return POLLED
                .with(|it| it.set(Some(Polled { deadline: polled.deadline.min(timer.at), ..polled })));
        }
        let waker = waker.clone();
        let mut state = self.timers.state.lock();
        let (timers, is_served) = &mut *state;
        if timers.deadline().is_none_or(|first| timer.at < first) {
            self.timers.earlier.notify_one();
        }
        let _dropped_once_unlocked = timers.set(timer, waker);
        if !std::mem::replace(is_served, true) {
            let (timers, clock) = (self.timers.clone(), self.clock.clone());
            self.timer_thread.run(move || as_node(|| timers.serve(&*clock)));
        }
        drop(state);
    }

    fn cancel_timer(&self, timer: TimerId) {
        let _dropped_once_unlocked = self.timers.state.lock().0.cancel(timer);
    }

    fn spawn(&self, kind: TaskKind, task: Task) -> io::Result<()> {
        let yields = if matches!(kind, TaskKind::Dedicated(_)) { YIELDS } else { 0 };
        let (pool, is_quick) = match kind {
            TaskKind::Dedicated(name) | TaskKind::Timers(name) => {
                let clock = self.clock.clone();
                let run = move || as_node(|| run_dedicated(task, &*clock, yields));
                return thread::Builder::new().name(name).spawn(run).map(drop);
            }
            TaskKind::Quick => (self.quick.clone(), true),
            TaskKind::Blocking => (self.blocking.clone(), false),
        };
        let schedule = move |task: async_task::Runnable| {
            pool.run(move || _ = if is_quick { as_node(|| task.run()) } else { task.run() });
        };
        let (runnable, output) = async_task::spawn(task, schedule);
        output.detach();
        runnable.schedule();
        Ok(())
    }
}

/// The thread sleeps until the task's own timers are due, so that no second thread has to wake it.
fn run_dedicated(mut task: Task, clock: &dyn Clock, yields: u32) {
    let parker = Arc::new(Parker::default());
    let waker = parker.clone().waker();
    let polled = Polled { clock: ptr::from_ref(clock).cast(), waker: waker.data(), deadline: Time::MAX };
    let mut is_busy = false;
    loop {
        POLLED.with(|it| it.set(Some(polled)));
        if task.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            return;
        }
        let (deadline, idle_since) =
            (POLLED.with(Cell::take).map_or(Time::MAX, |it| it.deadline), clock.now());
        for _ in 0..if is_busy { yields } else { 0 } {
            if parker.is_woken() || clock.now() >= deadline {
                break;
            }
            thread::yield_now();
        }
        parker.park((deadline < Time::MAX).then(|| LONGEST_SLEEP.min(deadline - clock.now())));
        is_busy = clock.now() - idle_since < BUSY_GAP;
    }
}

impl SharedTimers {
    /// Fires timers until none is left.
    fn serve(&self, clock: &dyn Clock) {
        let mut state = self.state.lock();
        while let Some(deadline) = state.0.deadline() {
            let now = clock.now();
            match state.0.pop_due(now) {
                Some((_, waker)) => MutexGuard::unlocked(&mut state, || wake(waker)),
                None => _ = self.earlier.wait_for(&mut state, LONGEST_SLEEP.min(deadline - now)),
            }
        }
        state.1 = false;
    }
}

impl fmt::Debug for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Threads").finish_non_exhaustive()
    }
}
