//! Which thread reads the sockets.
//!
//! As a rule it is the transport's own. But if that thread reads the answer to a blocked caller, it must then wake the
//! caller, which costs about as much as the packet did. So one caller at a time may read in its place, as in the
//! leader/followers pattern. Whoever holds the [`Poller`] waits for the sockets' events.
//!
//! The transport's thread keeps the poller until a caller has asked for it. From then on it waits behind a [`Gate`],
//! which a caller shuts while it reads, and takes the poller only for a moment. So it sleeps through a caller's
//! packets, and needs no waking to take over again. Once callers have stopped coming it keeps the poller again, which
//! saves a system call for each packet.
//!
//! The [`Reader`] is not locked while a thread waits. So if a caller gets no core and overstays its turn, the
//! transport's thread can still try every socket now and then, which keeps leases alive.

use std::cell::Cell;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use mio::Events;
use parking_lot::Mutex;

use super::Shared;
use super::gate::Gate;
use super::reader::Reader;
use super::spin::Spinner;
use crate::panics::restart_on_panic;

/// How long one caller reads. After a longer wait, one more wake-up makes no difference.
const CALLERS_TURN: Duration = Duration::from_millis(10);
/// How long the transport's thread waits for a caller, before it reads without the poller.
const PATIENCE: Duration = CALLERS_TURN.saturating_mul(2);
/// After reading this many times with no caller in between, the transport's thread leaves the gate.
const GATED_READS: u32 = 8;

thread_local! {
    static IS_READING_CALLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is a caller that reads for a transport, and so may hold what that transport's thread waits for.
pub(super) fn is_reading_caller() -> bool {
    IS_READING_CALLER.get()
}

pub(super) struct Reading {
    shared: Arc<Shared>,
    poller: Mutex<Poller>,
    reader: Mutex<Reader>,
    gate: Gate,
    /// Whether a caller has asked for the poller since the transport's thread last looked.
    has_callers: AtomicBool,
    /// How many callers have had the poller.
    turns: AtomicU32,
    interrupt: (Arc<Interrupt>, Waker),
}

/// The means to wait for the sockets' events.
pub(super) struct Poller {
    shared: Arc<Shared>,
    poll: mio::Poll,
    pub(super) events: Events,
    spinner: Spinner,
}

impl Poller {
    /// Waits this long for events. If polling fails, the transport stops.
    pub(super) fn poll(&mut self, timeout: Duration) {
        if !super::wait(&mut self.poll, &mut self.events, Some(timeout)) {
            self.shared.stop();
        }
    }

    /// Waits for events until the `deadline`, and gives the time. At first it doesn't sleep, if that is worth it.
    fn wait(&mut self, began: Instant, deadline: Instant) -> Instant {
        if deadline <= began {
            self.poll(Duration::ZERO);
            return began;
        }
        let Self { poll, events, spinner, .. } = self;
        if !spinner.spin(began, || super::wait(poll, events, Some(Duration::ZERO)) && !events.is_empty()) {
            self.poll(deadline - began);
        }
        let woke = Instant::now();
        self.spinner.waited(woke - began);
        woke
    }
}

/// Tells the caller that reads that it should look at what it waits for.
struct Interrupt {
    shared: Arc<Shared>,
    is_woken: AtomicBool,
    /// Whether the caller waits for events or is about to. As a rule it wakes itself, in a delivery, and that needs no
    /// system call.
    is_waiting: AtomicBool,
}

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        if self.is_waiting.load(SeqCst) {
            self.shared.wake_reader();
        }
    }
}

impl Reading {
    pub(super) fn new(
        shared: Arc<Shared>,
        poll: mio::Poll,
        reader: Reader,
        gate: Gate,
        spin: Duration,
    ) -> Self {
        let (events, spinner) = (Events::with_capacity(1024), Spinner::new(spin));
        let poller = Mutex::new(Poller { shared: shared.clone(), poll, events, spinner });
        let interrupt =
            Arc::new(Interrupt { shared: shared.clone(), is_woken: false.into(), is_waiting: false.into() });
        let interrupt = (interrupt.clone(), interrupt.into());
        let (reader, (has_callers, turns)) = (Mutex::new(reader), Default::default());
        Self { shared, poller, reader, gate, has_callers, turns, interrupt }
    }

    /// The work of the transport's own thread.
    pub(super) fn run(&self) {
        struct CloseOnDrop<'a>(&'a Reading);

        impl Drop for CloseOnDrop<'_> {
            fn drop(&mut self) {
                self.0.shared.stop();
                self.0.reader.lock().close_all();
            }
        }

        let _however_it_ends = CloseOnDrop(self);
        restart_on_panic(|| self.serve());
        let mut poller = self.poller.lock();
        self.reader.lock().drain(&mut poller);
    }

    fn serve(&self) {
        self.reader.lock().recover();
        let (mut next_tick, mut poller, mut gated_reads, mut has_work) = (Instant::now(), None, 0_u32, true);
        while !self.shared.is_stopping() {
            let now = Instant::now();
            if now >= next_tick {
                self.reader.lock().tick(now);
                next_tick = now + self.shared.tick();
            }
            if self.has_callers.load(Relaxed) {
                self.has_callers.store(false, Relaxed);
                (poller, gated_reads) = (None, GATED_READS);
            } else if gated_reads == 0 && poller.is_none() {
                poller = self.poller.try_lock();
            }
            has_work = if let Some(poller) = &mut poller {
                let woke = poller.wait(now, if has_work { now } else { next_tick });
                self.read(poller, woke)
            } else {
                gated_reads = gated_reads.saturating_sub(1);
                self.read_behind_gate(now, has_work)
            };
        }
    }

    /// Waits until no caller reads and there are events, unless there is work. Says whether there is more to read.
    fn read_behind_gate(&self, now: Instant, has_work: bool) -> bool {
        let (turns, mut deadline) = (self.turns.load(Relaxed), now);
        if !has_work {
            deadline += PATIENCE.min(self.shared.tick());
            self.gate.wait(deadline - now);
        }
        // The gate is open for a moment before a caller has shut it, and before it has let go of the poller.
        let poller = self.poller.try_lock_until(deadline);
        let mut reader = self.reader.lock();
        match poller {
            Some(mut poller) => {
                poller.poll(Duration::ZERO);
                reader.note(&poller.events);
            }
            None if !has_work && self.turns.load(Relaxed) == turns => reader.recover(),
            None => {}
        }
        reader.read(Instant::now());
        reader.has_work()
    }

    /// Takes one turn at reading what the poller has found, and says whether there is more to read.
    fn read(&self, poller: &mut Poller, now: Instant) -> bool {
        let mut reader = self.reader.lock();
        reader.note(&poller.events);
        if !reader.read(now) {
            poller.spinner.rest();
        }
        reader.has_work()
    }

    /// Reads on the calling thread until `poll` is ready, unless another thread has the poller.
    pub(super) fn read_until(&self, poll: &mut dyn FnMut(&Waker) -> Poll<()>) {
        /// Opens the gate when it is dropped. It is told whether the reader has work, whose events won't come again.
        struct Leave<'a>(&'a Reading, bool);

        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                IS_READING_CALLER.set(false);
                self.0.gate.open();
                if self.1 || self.0.shared.is_stopping() {
                    self.0.shared.wake_reader();
                }
            }
        }

        if !Gate::CAN_SHUT || is_reading_caller() {
            return;
        }
        self.has_callers.store(true, Relaxed);
        let Some(mut poller) = self.poller.try_lock() else { return };
        self.gate.shut();
        self.turns.fetch_add(1, Relaxed);
        IS_READING_CALLER.set(true);
        let (Leave(_, has_work), (interrupt, waker), mut end) =
            (&mut Leave(self, false), &self.interrupt, None);
        loop {
            interrupt.is_woken.store(false, SeqCst);
            if poll(waker).is_ready() {
                return;
            }
            let (now, mut has_panicked) = (Instant::now(), false);
            let end = *end.get_or_insert(now + CALLERS_TURN);
            if now >= end || self.shared.is_stopping() {
                return;
            }
            restart_on_panic(|| {
                if mem::replace(&mut has_panicked, true) {
                    self.reader.lock().recover();
                    return *has_work = true;
                }
                interrupt.is_waiting.store(true, SeqCst);
                let is_busy = *has_work || interrupt.is_woken.load(SeqCst);
                let woke = poller.wait(now, if is_busy { now } else { end });
                interrupt.is_waiting.store(false, SeqCst);
                *has_work = self.read(&mut poller, woke);
            });
        }
    }
}
