//! What a node sees of the simulated world: its runtime and its transport.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, SystemTime};

use entente_core::runtime::{Runtime, Task, TaskKind, TimerId, Timers};
use entente_core::{Clock, Inbox, NodeId, Time, Transport, TransportError};

use super::time::Sleep;
use super::world::{Packet, Process, ProcessId, Scheduled, World};
use crate::clock::DriftingClock;

/// When each run begins by the wall clock: 1 June 2026, in seconds since 1970.
const FIRST_DATE: Duration = Duration::from_secs(1_780_272_000);
/// The most by which the wall clocks of two processes differ.
const WALL_CLOCK_SKEW: Duration = Duration::from_secs(20);
/// How often a write looks whether its disk still stalls.
const STALL_CHECK: Duration = Duration::from_millis(20);

/// The [`Runtime`] and the [`Transport`] of one process. Once the process has ended it does nothing, but its
/// clock runs on.
#[derive(Clone)]
pub(super) struct System {
    world: Arc<World>,
    pub(super) id: ProcessId,
    clock: DriftingClock,
    wall_clock_origin: SystemTime,
    peers: Vec<NodeId>,
}

impl System {
    /// Adds a process on `machine` to the world.
    pub(super) fn boot(world: &Arc<World>, machine: NodeId, peers: Vec<NodeId>) -> Self {
        let mut state = world.lock();
        let id = ProcessId { machine, number: state.next_number() };
        let (clock, skew) =
            (DriftingClock::random(&mut state.rng), state.rng.span(Duration::ZERO..=WALL_CLOCK_SKEW));
        let process = Process {
            id,
            node: machine,
            clock,
            timers: Timers::default(),
            tick_at: None,
            inbox: None,
            addresses: peers.iter().copied().collect(),
            writers: Default::default(),
            paused: None,
            dying: false,
        };
        state.processes.insert(machine, process);
        let wall_clock_origin = SystemTime::UNIX_EPOCH + FIRST_DATE + skew;
        Self { world: world.clone(), id, clock, wall_clock_origin, peers }
    }

    /// Runs `work` on the process, unless it has ended. The result is dropped with the world unlocked.
    fn with<R>(&self, work: impl FnOnce(&mut Process) -> R) -> Option<R> {
        self.world.lock().process(self.id).map(work)
    }

    fn transmit(&self, to: NodeId, packet: &[u8], urgent: bool) {
        assert!(packet.len() <= self.max_packet(), "a packet of {} bytes is too large", packet.len());
        let state = &mut *self.world.lock();
        let Some(from) = state.process(self.id).filter(|it| !it.dying).map(|it| it.node) else { return };
        state.traffic.count += 1;
        state.traffic.bytes += packet.len() as u64;
        let Some(machine) = state.machine_of(to) else { return state.traffic.to_ended_clients += 1 };
        // As under TCP, two nodes are connected if either has the other's address.
        let is_dialled = state.processes.get(&machine).is_some_and(|peer| peer.addresses.contains(&from));
        let Some(process) = state.process(self.id).filter(|it| is_dialled || it.addresses.contains(&to))
        else {
            return;
        };
        let (link, packet) = ((self.id.machine, machine), Packet { from, to, bytes: packet.to_vec() });
        if let Some(waiting) = &mut process.paused {
            waiting.push(Scheduled::Send(link, packet));
        } else if state.network.admit(link, &packet, urgent) {
            state.inject(self.world.now(), link, packet);
        }
    }
}

impl Clock for System {
    fn now(&self) -> Time {
        self.clock.read(self.world.now())
    }
}

impl Runtime for System {
    fn wall_clock(&self) -> SystemTime {
        self.wall_clock_origin + self.world.now()
    }

    fn random(&self) -> u64 {
        self.world.lock().rng.number(0..=u64::MAX)
    }

    fn set_timer(&self, timer: TimerId, waker: &Waker) {
        let _replaced = self.with(|process| process.timers.set(timer, waker.clone()));
        self.world.lock().schedule_tick(self.world.now(), self.id);
    }

    fn cancel_timer(&self, timer: TimerId) {
        self.with(|process| process.timers.cancel(timer));
    }

    fn spawn(&self, _: TaskKind, task: Task) -> io::Result<()> {
        let mut state = self.world.lock();
        if state.process(self.id).is_some() {
            state.spawned.push((self.id, task));
        }
        Ok(())
    }

    fn disk_delay(&self) -> Option<Task> {
        Some(Box::pin(wait_for_disk(self.world.clone(), self.id)))
    }
}

/// Waits for as long as a write takes. If the process crashes meanwhile, it is ready at once, so that the
/// write is made while the power fails.
async fn wait_for_disk(world: Arc<World>, id: ProcessId) {
    let begun = {
        let state = &mut *world.lock();
        let (task, delay) = (state.polling, state.disks.entry(id.machine).or_default().delay.clone());
        let delay = state.rng.span(delay);
        let process = state.process(id).filter(|process| !process.dying);
        process.map(|process| process.writers.insert(task)).map(|_| (task, delay))
    };
    let Some((task, delay)) = begun else { return pending().await };
    let is_stalled =
        || world.lock().disks.get(&id.machine).is_some_and(|it| it.is_hung || world.now() < it.stalled_until);
    let mut written = pin!(async {
        Sleep::new(world.clone(), delay).await;
        while is_stalled() {
            Sleep::new(world.clone(), STALL_CHECK).await;
        }
    });
    let is_dying = || world.lock().process(id).is_some_and(|process| process.dying);
    poll_fn(|cx| if is_dying() { Poll::Ready(()) } else { written.as_mut().poll(cx) }).await;
    world.lock().process(id).map(|process| process.writers.remove(&task));
}

impl Transport for System {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let node = inbox.id();
        let started = self.with(|process| {
            process.node = node;
            process.inbox.replace(inbox)
        });
        if started.is_some() && node.is_client() {
            self.world.lock().clients.insert(node, self.id.machine);
        }
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.transmit(to, packet, false);
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        self.transmit(to, packet, true);
    }

    fn max_packet(&self) -> usize {
        self.world.max_packet
    }

    fn peers(&self) -> Vec<NodeId> {
        self.peers.clone()
    }

    fn address(&self) -> Option<String> {
        Some(format!("node-{}", self.id.machine))
    }

    fn address_of(&self, node: NodeId) -> Option<String> {
        self.with(|process| process.addresses.contains(&node))?.then(|| format!("node-{node}"))
    }

    fn set_address(&self, node: NodeId, address: Option<&str>) {
        self.with(|process| match address {
            Some(_) => process.addresses.insert(node),
            None => process.addresses.remove(&node),
        });
    }

    fn stop(&self) {
        self.with(|process| process.inbox.take());
    }
}
