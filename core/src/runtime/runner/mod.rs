//! A driver on a [`Runtime`](super::Runtime).
//!
//! Waking a thread costs more than a packet does, so there is no thread in the middle. A caller steps
//! the driver and sends the packets itself, and whichever thread reads a packet steps the driver with it.
//! The runner has two tasks of its own: one fires timers, and one writes the log. Neither the transport,
//! the log nor a user's waker is ever called under the lock.

mod blocking;
mod tasks;
mod turn;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, mem};

pub use self::turn::Turn;
use super::context::{as_node, may_block};
use super::cork::{Cork, Stepper};
use super::mailbox::Mailbox;
use super::{Environment, Failure, Handle, TaskKind};
use crate::sync::{Mutex, MutexGuard};
use crate::wait::{After, Watch, block_on};
use crate::{
    Driver, Inbox, Input, NodeId, Packets, PeerEvent, Protocol, Receiver, StartError, StorageError, Time,
    Transport,
};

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

/// Runs a [`Protocol`] until it is stopped or dropped, or its log fails.
pub struct Runner<P: Protocol, H: Host<P>> {
    shared: Arc<Shared<P, H>>,
}

/// A handle that doesn't keep its [`Runner`] running, for hosts and wakers to come back with.
pub struct WeakRunner<P: Protocol, H: Host<P>>(Weak<Shared<P, H>>);

struct Shared<P: Protocol, H> {
    state: Mutex<State<P, H>>,
    transport: Arc<dyn Transport>,
    runtime: Handle,
    /// Where packets wait for the timer task, if the transport's thread must not step the driver.
    mailbox: Option<Mailbox>,
    /// How many of the runner's tasks are yet to end.
    tasks: Arc<Watch<usize>>,
    /// When the write that is under way began. It has its own lock, so that asking waits for no step.
    write_began: parking_lot::Mutex<Option<Time>>,
}

struct State<P: Protocol, H> {
    driver: Driver<P>,
    host: H,
    running: bool,
    transport_up: bool,
    /// A step or the transport has panicked, so nothing more is sent.
    panicked: bool,
    now: Time,
    /// The buffer for ordered packets. While a thread is out sending with it, others leave theirs to
    /// that thread, which keeps them in order and lets them leave together.
    packets: Option<Packets>,
    cork: Cork,
    /// The timer task while it sleeps, and when it will wake by itself.
    timer_task: Option<(Waker, Time)>,
    /// The disk task while it has nothing to write.
    disk_task: Option<Waker>,
}

impl<P: Protocol, H> State<P, H> {
    fn deadline(&self) -> Time {
        self.driver.deadline().unwrap_or(Time::MAX).min(self.cork.deadline())
    }
}

impl<P, H> Runner<P, H>
where
    P: Protocol<Message: Send, Event: Send, Timer: Send> + Send + 'static,
    H: Host<P>,
{
    /// Recovers `protocol` from its log and starts it as a new incarnation.
    pub fn start(protocol: P, host: H, environment: Environment<'_>) -> Result<Self, StartError> {
        let Environment { me, transport, runtime, storage, log: name, settings, own_thread, pooled } =
            environment;
        let cluster = settings.cluster().to_owned();
        let (driver, log) = Driver::open(me, protocol, settings, transport.max_packet(), storage, name)?;
        let state = Mutex::new(State {
            driver,
            host,
            running: true,
            now: Time::ZERO,
            transport_up: false,
            panicked: false,
            packets: Some(Packets::default()),
            cork: Cork::new(),
            timer_task: None,
            disk_task: None,
        });
        let (mailbox, tasks) = (own_thread.then(Mailbox::default), Arc::new(Watch::new(0)));
        let shared = Arc::new(Shared { state, transport, runtime, mailbox, tasks, write_began: None.into() });

        // The protocol starts before a packet can reach it, and its own leave once the transport is up.
        let mut after = After::new();
        shared.begin(&mut shared.state.lock(), &mut after, Stepper::Other).input(Input::Start);
        shared.transport.start(Inbox::new(me.id, &cluster, Arc::new(WeakRunner(Arc::downgrade(&shared)))))?;
        shared.turn(|turn| turn.state.transport_up = true);

        let runner = Self { shared: shared.clone() };
        let kind = if own_thread { TaskKind::Dedicated } else { TaskKind::Timers };
        let [timer, disk] = match pooled {
            true => [TaskKind::Quick, TaskKind::Quick],
            false => [kind(format!("{name}-timer")), TaskKind::Dedicated(format!("{name}-disk"))],
        };
        runner.spawn(timer, shared.clone().fire_timers())?;
        runner.spawn(disk, shared.write_batches(log))?;
        Ok(runner)
    }

    fn spawn(
        &self,
        kind: TaskKind,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), StartError> {
        let counted = tasks::Counted::new(&self.shared.tasks);
        let task = async move {
            let _counted_until_the_log_is_dropped = counted;
            task.await;
        };
        let spawned = self.shared.runtime.spawn(kind, task);
        spawned.map_err(|error| StartError::Thread(error.to_string()))
    }
}

impl<P: Protocol, H: Host<P>> Runner<P, H> {
    /// Hands the protocol a request.
    pub fn request(&self, request: P::Request) {
        self.turn(|turn| turn.request(request));
    }

    /// Runs `work` under the runner's lock, and then carries out what it caused.
    pub fn turn<R>(&self, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        self.shared.turn_of(Stepper::Caller, work)
    }

    /// Says that a caller has got its [answer](super::Pending::answer_in_batch). Until all have that were answered
    /// together, callers' packets wait so that they leave together, for 1 ms at most.
    pub fn resumed(&self) {
        self.shared.turn_of(Stepper::ResumedCaller, |_| ());
    }

    /// A handle that doesn't keep it running.
    pub fn downgrade(&self) -> WeakRunner<P, H> {
        WeakRunner(Arc::downgrade(&self.shared))
    }

    /// How long the write that is under way has taken so far, or zero if there is none.
    pub fn writing_for(&self) -> Duration {
        let began = *self.shared.write_began.lock();
        began.map_or(Duration::ZERO, |began| self.shared.runtime.now() - began)
    }

    /// Stops the protocol and the transport. It doesn't wait for the log to be [closed](Self::stopped).
    pub fn halt(&self) {
        self.shared.turn(|turn| turn.stop(None));
        if self.shared.turn(|turn| mem::take(&mut turn.state.transport_up)) {
            self.shared.transport.stop();
        }
    }

    /// A future that is ready once it has stopped, for any reason, and its log is closed.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + use<P, H> {
        self.shared.tasks.until(|tasks| (*tasks == 0).then_some(()))
    }

    /// [Halts](Self::halt), and waits until the log is closed if this thread [may](may_block).
    pub fn stop(&self) {
        self.halt();
        if may_block() {
            block_on(self.stopped());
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
        Some(self.0.upgrade()?.turn_of(Stepper::Helper, work))
    }
}

impl<P: Protocol, H: Host<P>> Shared<P, H> {
    fn begin<'a>(
        &self,
        state: &'a mut State<P, H>,
        after: &'a mut After,
        stepper: Stepper,
    ) -> Turn<'a, P, H> {
        state.now = state.now.max(self.runtime.now());
        Turn { state, after, stepper }
    }

    fn turn<R>(&self, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        self.turn_of(Stepper::Other, work)
    }

    /// A panic fails the node, and goes no further: the transport's thread must live on to be stopped.
    fn turn_for_transport(&self, work: impl FnOnce(&mut Turn<'_, P, H>)) {
        let _ = as_node(|| catch_unwind(AssertUnwindSafe(|| self.turn(work))));
    }

    /// A panic may leave the protocol between two states, so it stops the runner and fails the node.
    #[inline]
    fn turn_of<R>(&self, stepper: Stepper, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        catch_unwind(AssertUnwindSafe(|| self.unguarded_turn(stepper, work))).unwrap_or_else(|panic| {
            self.runtime.fail(Failure::of_panic(&*panic));
            let mut after = After::new();
            let mut state = self.state.lock();
            state.panicked = true;
            Turn { state: &mut state, after: &mut after, stepper }.stop(None);
            drop((state, after));
            resume_unwind(panic)
        })
    }

    #[inline]
    fn unguarded_turn<R>(&self, stepper: Stepper, work: impl FnOnce(&mut Turn<'_, P, H>) -> R) -> R {
        let mut after = After::new();
        let mut state = self.state.lock();
        let mut turn = self.begin(&mut state, &mut after, stepper);
        let result = work(&mut turn);
        let State { driver, cork, now, running, .. } = turn.state;
        let held = cork.holds(*now, turn.stepper, turn.after.answers, driver.has_packets());
        let held = held && *running;
        self.carry_out(state, held);
        result
    }

    fn carry_out(&self, mut state: MutexGuard<'_, State<P, H>>, held: bool) {
        if state.driver.has_batch()
            && let Some(disk_task) = state.disk_task.take()
        {
            disk_task.wake();
        }
        while state.transport_up && !state.panicked {
            let mut packets = if !held && state.driver.has_packets() { state.packets.take() } else { None };
            if let Some(packets) = &mut packets {
                let now = state.now;
                state.driver.flush(now, packets);
            }
            let urgent = state.driver.urgent();
            let deadline = state.deadline();
            if let Some((timer_task, _)) = state.timer_task.take_if(|(_, wakes)| deadline < *wakes) {
                timer_task.wake();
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
}

impl<P, H> Receiver for WeakRunner<P, H>
where
    P: Protocol<Message: Send, Event: Send, Timer: Send> + Send + 'static,
    H: Host<P>,
{
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let Some(shared) = self.0.upgrade() else { return };
        if let Some(mailbox) = &shared.mailbox {
            return mailbox.post(from, packets);
        }
        shared.turn_for_transport(|turn| packets.for_each(|packet| turn.receive(from, packet)));
    }

    fn admitted(&self, peer: NodeId) {
        let Some(shared) = self.0.upgrade() else { return };
        match &shared.mailbox {
            Some(mailbox) => mailbox.post_admission(peer),
            None => shared.turn_for_transport(|turn| turn.state.driver.greet(peer)),
        }
    }

    fn gone(&self, client: NodeId) {
        let Some(shared) = self.0.upgrade() else { return };
        match &shared.mailbox {
            Some(mailbox) => mailbox.post_departure(client),
            None => shared.turn_for_transport(|turn| turn.input(Input::Peer(client, PeerEvent::Gone))),
        }
    }

    fn refused(&self, peer: NodeId, reason: &str) {
        let Some(shared) = self.0.upgrade() else { return };
        shared.turn_for_transport(|turn| turn.state.driver.refused(peer, reason));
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
    Runner[P: Protocol, H: Host<P>][P, H],
    WeakRunner[P: Protocol, H: Host<P>][P, H],
    Turn[P: Protocol, H]['_, P, H]
);
