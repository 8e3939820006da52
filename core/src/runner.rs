//! The driver under real threads.
//!
//! Waking a thread costs more than a packet does, so there is no thread in the middle. A caller steps
//! the driver and sends the packets itself; the transport's thread steps it and wakes the caller.
//! The runner's own two threads only wait: one for timers, one for the disk. Neither the transport,
//! the log nor a waker is ever called under the lock.

#![expect(clippy::disallowed_types, reason = "a life's incarnation is drawn here")]

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::cork::{Cork, Visitor};
use crate::sync::{Condvar, Mutex, MutexGuard, thread};
use crate::wait::After;
use crate::{
    Clock, Driver, Inbox, Incarnation, Input, Log, Member, NodeId, Packets, Protocol, Receiver, Settings,
    StartError, Storage, StorageError, Time, Transport,
};

/// The system's timers may stand still while the [`Clock`] runs, so it is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// The user's side of a running protocol. It lives under the runner's lock, so it must be quick and
/// must leave wakers and all other foreign code to the [`After`].
pub trait Host<P: Protocol>: Send + 'static {
    /// Handles an event. Events come in the order of their release.
    fn on_event(&mut self, event: P::Event, after: &mut After);

    /// Is told, once, that no more events will come: because of `failure`, or because it was asked.
    fn on_stop(&mut self, _failure: Option<&StorageError>, _after: &mut After) {}
}

/// The simplest host: a channel of events.
impl<P: Protocol<Event: Send + 'static>> Host<P> for std::sync::mpsc::Sender<P::Event> {
    fn on_event(&mut self, event: P::Event, after: &mut After) {
        if let Err(unwanted) = self.send(event) {
            after.discard(unwanted);
        }
    }
}

/// What a [`Runner`] runs on.
pub struct Environment<'a> {
    id: NodeId,
    transport: Arc<dyn Transport>,
    clock: Arc<dyn Clock>,
    storage: &'a dyn Storage,
    log: &'a str,
    settings: Settings,
}

impl<'a> Environment<'a> {
    /// For node `id`. The runner starts and stops the transport.
    pub fn new(id: NodeId, transport: impl Transport, clock: impl Clock, storage: &'a dyn Storage) -> Self {
        let (transport, clock) = (Arc::new(transport), Arc::new(clock));
        Self { id, transport, clock, storage, log: "protocol", settings: Settings::default() }
    }

    /// The name of the protocol's log, where several protocols share a storage.
    #[must_use]
    pub fn log(mut self, name: &'a str) -> Self {
        self.log = name;
        self
    }

    /// What peers, and later lives of this node, must agree on.
    #[must_use]
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }
}

/// Runs a [`Protocol`] until it is stopped or dropped, or its log fails.
pub struct Runner<P: Protocol, H: Host<P>> {
    shared: Arc<Shared<P, H>>,
    threads: Mutex<Vec<thread::JoinHandle<()>>>,
}

/// A handle that doesn't keep its [`Runner`] running, for hosts and wakers to come back with.
pub struct WeakRunner<P: Protocol, H: Host<P>>(Weak<Shared<P, H>>);

struct Shared<P: Protocol, H> {
    state: Mutex<State<P, H>>,
    transport: Arc<dyn Transport>,
    clock: Arc<dyn Clock>,
    timer_due: Condvar,
    batch_due: Condvar,
}

struct State<P: Protocol, H> {
    driver: Driver<P>,
    host: H,
    running: bool,
    transport_up: bool,
    now: Time,
    /// The buffer for ordered packets. While a thread is out sending with it, others leave theirs to
    /// that thread, which keeps them in order and lets them leave together.
    packets: Option<Packets>,
    cork: Cork,
    /// When the timer thread will look again by itself.
    timer_wakes: Time,
    writing: bool,
}

impl<P: Protocol, H> State<P, H> {
    fn deadline(&self) -> Time {
        self.driver.deadline().unwrap_or(Time::MAX).min(self.cork.deadline().unwrap_or(Time::MAX))
    }
}

/// A runner's protocol and host, while its lock is held.
pub struct Turn<'a, P: Protocol, H> {
    state: &'a mut State<P, H>,
    after: &'a mut After,
    visitor: Visitor,
}

impl<P: Protocol, H: Host<P>> Turn<'_, P, H> {
    /// Hands the protocol a request, unless the runner has stopped. The host has had the events that
    /// follow at once by the time this returns.
    pub fn request(&mut self, request: P::Request) {
        self.input(Input::Request(request));
    }

    /// Fires the timers that are due, which after a pause may not have happened yet.
    pub fn tick(&mut self) {
        self.input(Input::Tick);
    }

    /// Says that the caller may well make a request next, as after a release. If callers have lately
    /// done so within microseconds, this turn's packets wait for that request, for 0.5 ms at most.
    #[doc(hidden)]
    pub fn expect_more(&mut self) {
        self.visitor = Visitor::Passing;
    }

    /// Whether requests are still handled.
    pub fn is_running(&self) -> bool {
        self.state.running
    }

    /// The host.
    pub fn host(&mut self) -> &mut H {
        &mut self.state.host
    }

    /// The host, with the place for what must wait until the lock is released.
    pub fn host_and_after(&mut self) -> (&mut H, &mut After) {
        (&mut self.state.host, self.after)
    }

    /// The driver, to look at it or its protocol.
    pub fn driver(&self) -> &Driver<P> {
        &self.state.driver
    }

    /// The time of this turn.
    pub fn now(&self) -> Time {
        self.state.now
    }

    fn input(&mut self, input: Input<P>) {
        let State { driver, host, running: true, now, .. } = self.state else { return };
        driver.step(*now, input, &mut |event| host.on_event(event, self.after));
    }

    fn stop(&mut self, failure: Option<&StorageError>) {
        if mem::take(&mut self.state.running) {
            self.state.host.on_stop(failure, self.after);
        }
    }
}

impl<P, H> Runner<P, H>
where
    P: Protocol<Message: Send, Event: Send, Timer: Send> + Send + 'static,
    H: Host<P>,
{
    /// Recovers `protocol` from its log and starts it as a new incarnation.
    pub fn start(protocol: P, host: H, environment: Environment<'_>) -> Result<Self, StartError> {
        let Environment { id, transport, clock, storage, log: name, settings } = environment;
        let me = Member { id, incarnation: Incarnation(RandomState::new().hash_one(id)) };
        let cluster = settings.cluster().to_owned();
        let (driver, log) = Driver::open(me, protocol, settings, transport.max_packet(), storage, name)?;
        let state = State {
            driver,
            host,
            running: true,
            now: Time::ZERO,
            transport_up: false,
            packets: Some(Packets::default()),
            cork: Cork::new(),
            timer_wakes: Time::ZERO,
            writing: false,
        };
        let (state, timer_due, batch_due) = (Mutex::new(state), Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { state, transport, clock, timer_due, batch_due });

        // The protocol starts before a packet can reach it, and its own leave once the transport is up.
        let mut after = After::new();
        shared.begin(&mut shared.state.lock(), &mut after, Visitor::Other).input(Input::Start);
        shared.transport.start(Inbox::new(id, &cluster, Arc::new(WeakRunner(Arc::downgrade(&shared)))))?;
        shared.turn(|turn| turn.state.transport_up = true);

        let runner = Self { shared: shared.clone(), threads: Mutex::new(Vec::new()) };
        runner.spawn(format!("{name}-timer"), {
            let shared = shared.clone();
            move || shared.keep_time()
        })?;
        runner.spawn(format!("{name}-disk"), move || shared.write_batches(log))?;
        Ok(runner)
    }

    fn spawn(&self, name: String, work: impl FnOnce() + Send + 'static) -> Result<(), StartError> {
        let thread = thread::Builder::new().name(name).spawn(work);
        self.threads.lock().push(thread.map_err(|error| StartError::Thread(error.to_string()))?);
        Ok(())
    }
}

impl<P: Protocol, H: Host<P>> Runner<P, H> {
    /// Hands the protocol a request.
    pub fn request(&self, request: P::Request) {
        self.turn(|turn| turn.request(request));
    }

    /// Runs `work` under the runner's lock, and then carries out what it caused.
    pub fn turn<R>(&self, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        self.shared.turn_of(Visitor::Caller, work)
    }

    /// A handle that doesn't keep it running.
    pub fn downgrade(&self) -> WeakRunner<P, H> {
        WeakRunner(Arc::downgrade(&self.shared))
    }

    /// Stops the protocol and the transport, and waits until the log is closed.
    pub fn stop(&self) {
        self.shared.turn(|turn| turn.stop(None));
        let threads = mem::take(&mut *self.threads.lock());
        self.shared.timer_due.notify_one();
        self.shared.batch_due.notify_one();
        if !threads.is_empty() {
            self.shared.transport.stop();
        }
        // A waker on one of those threads may be what stops the runner.
        for other in threads.into_iter().filter(|other| other.thread().id() != thread::current().id()) {
            if other.join().is_err() {
                tracing::error!("a thread of the runner had panicked");
            }
        }
    }
}

impl<P: Protocol, H: Host<P>> Drop for Runner<P, H> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<P: Protocol, H: Host<P>> WeakRunner<P, H> {
    /// Like [`Runner::turn`], if the runner is still there.
    pub fn turn<R>(&self, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> Option<R> {
        Some(self.0.upgrade()?.turn(work))
    }
}

impl<P: Protocol, H: Host<P>> Shared<P, H> {
    fn begin<'a>(
        &self,
        state: &'a mut State<P, H>,
        after: &'a mut After,
        visitor: Visitor,
    ) -> Turn<'a, P, H> {
        state.now = state.now.max(self.clock.now());
        Turn { state, after, visitor }
    }

    fn turn<R>(&self, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        self.turn_of(Visitor::Other, work)
    }

    #[inline]
    fn turn_of<R>(&self, visitor: Visitor, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        let mut after = After::new();
        let mut state = self.state.lock();
        let mut turn = self.begin(&mut state, &mut after, visitor);
        let result = work(&mut turn);
        let State { driver, cork, now, .. } = turn.state;
        let held = cork.holds(*now, turn.visitor, turn.after.answers, driver.has_packets());
        self.carry_out(state, held);
        result
    }

    fn carry_out(&self, mut state: MutexGuard<'_, State<P, H>>, held: bool) {
        if state.driver.has_batch() && !mem::replace(&mut state.writing, true) {
            self.batch_due.notify_one();
        }
        while state.transport_up {
            let mut packets = if !held && state.driver.has_packets() { state.packets.take() } else { None };
            if let Some(packets) = &mut packets {
                let now = state.now;
                state.driver.flush(now, packets);
            }
            let urgent = state.driver.urgent();
            if state.deadline() < state.timer_wakes {
                state.timer_wakes = state.deadline();
                self.timer_due.notify_one();
            }
            if urgent.is_some() || packets.as_ref().is_some_and(|packets| !packets.is_empty()) {
                MutexGuard::unlocked(&mut state, || {
                    let (urgent, ordered) = (urgent.iter(), packets.iter());
                    urgent
                        .flat_map(Packets::iter)
                        .for_each(|(to, bytes)| self.transport.send_urgent(to, bytes));
                    ordered.flat_map(Packets::iter).for_each(|(to, bytes)| self.transport.send(to, bytes));
                });
            }
            let Some(mut packets) = packets else { return };
            packets.clear();
            state.packets = Some(packets);
            if !state.driver.has_packets() {
                return;
            }
        }
    }

    fn keep_time(&self) {
        loop {
            self.turn(|turn| {
                // Awake, so nobody needs to notify it.
                turn.state.timer_wakes = Time::ZERO;
                turn.tick();
            });
            let mut state = self.state.lock();
            if !state.running {
                return;
            }
            let now = self.clock.now();
            let wakes = state.deadline().min(now + LONGEST_SLEEP);
            if wakes > now {
                state.timer_wakes = wakes;
                self.timer_due.wait_for(&mut state, wakes - now);
            }
        }
    }

    /// Whatever gathers during one write goes into the next, which is how syncs are grouped.
    fn write_batches(&self, mut log: Box<dyn Log>) {
        loop {
            let mut state = self.state.lock();
            while state.running && !state.driver.has_batch() {
                state.writing = false;
                self.batch_due.wait(&mut state);
            }
            let Some(batch) = state.driver.batch() else { return };
            drop(state);
            match batch.write(&mut *log) {
                Ok(syncs) => self.turn(|turn| turn.input(Input::Synced(syncs))),
                Err(failure) => {
                    tracing::error!(%failure, "stopping, since the log takes no more writes");
                    return self.turn(|turn| turn.stop(Some(&failure)));
                }
            }
        }
    }
}

impl<P, H> Receiver for WeakRunner<P, H>
where
    P: Protocol<Message: Send, Event: Send, Timer: Send> + Send + 'static,
    H: Host<P>,
{
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        self.turn(|Turn { state, after, .. }| {
            let State { driver, host, running: true, now, .. } = state else { return };
            for packet in packets {
                driver.receive(*now, from, packet, &mut |event| host.on_event(event, after));
            }
        });
    }

    fn refused(&self, peer: NodeId, reason: &str) {
        self.turn(|turn| turn.state.driver.refused(peer, reason));
    }
}

impl<P: Protocol, H: Host<P>> Clone for WeakRunner<P, H> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

macro_rules! opaque_debug {
    ($($name:ident[$($parameters:tt)*][$($arguments:tt)*]),*) => {$(
        impl<$($parameters)*> fmt::Debug for $name<$($arguments)*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque_debug!(
    Environment[]['_],
    Runner[P: Protocol, H: Host<P>][P, H],
    WeakRunner[P: Protocol, H: Host<P>][P, H],
    Turn[P: Protocol, H]['_, P, H]
);
