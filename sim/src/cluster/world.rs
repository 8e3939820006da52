//! All that the simulated processes share: the true time, the network, and the events that are due.
//!
//! A node's traits are `Send`, so this lies behind a mutex, though only one thread ever takes it. Wakers,
//! tasks and inboxes may call back into it, so none of them is called or dropped while it is locked.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use entente_core::runtime::{Task, Timers};
use entente_core::{Inbox, MIN_PACKET, NodeId, Time};
use parking_lot::{Mutex, MutexGuard};

use super::executor::TaskId;
use crate::agenda::Agenda;
use crate::clock::DriftingClock;
use crate::network::{Link, Network};
use crate::{Rng, USUAL_DISK_DELAY};

pub(super) struct World {
    /// The true time in nanoseconds. It is outside the mutex since clocks are read so often.
    now: AtomicU64,
    /// The size of the largest packet. Half of the runs have the least, so that messages are cut into pieces.
    pub(super) max_packet: usize,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) rng: Rng,
    pub(super) network: Network<Packet>,
    pub(super) traffic: Packets,
    pub(super) agenda: Agenda<Scheduled>,
    /// The sleeps that are in true time.
    pub(super) timers: Timers,
    /// The process on each machine that has one.
    pub(super) processes: BTreeMap<NodeId, Process>,
    /// The machine of each client that is running, by the id that it has drawn.
    pub(super) clients: BTreeMap<NodeId, NodeId>,
    pub(super) disks: BTreeMap<NodeId, DiskSpeed>,
    /// The tasks that nodes have spawned, and that the executor has yet to take over.
    pub(super) spawned: Vec<(ProcessId, Task)>,
    /// The task that is being polled.
    pub(super) polling: TaskId,
    pub(super) fingerprint: DefaultHasher,
    numbers: u64,
}

/// What the nodes of a [`Cluster`](crate::Cluster) have sent since the run began, whether or not it arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packets {
    /// How many packets.
    pub count: u64,
    /// Their size in all.
    pub bytes: u64,
    /// How many of them were for clients whose processes had ended.
    pub to_ended_clients: u64,
}

/// A packet between two nodes. Links are between machines, where a later client may have taken another's place.
#[derive(Clone, Debug)]
pub(super) struct Packet {
    pub(super) from: NodeId,
    pub(super) to: NodeId,
    pub(super) bytes: Vec<u8>,
}

/// One run of a node, from its start to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProcessId {
    pub(super) machine: NodeId,
    pub(super) number: u64,
}

pub(super) struct Process {
    pub(super) id: ProcessId,
    /// The id of its node. That is the machine's, unless the node is a client.
    pub(super) node: NodeId,
    pub(super) clock: DriftingClock,
    /// Its timers, by its own clock.
    pub(super) timers: Timers,
    /// The true time of the earliest [`Scheduled::Tick`] that is on the agenda for it.
    pub(super) tick_at: Option<Duration>,
    pub(super) inbox: Option<Inbox>,
    /// The nodes whose addresses it has.
    pub(super) addresses: BTreeSet<NodeId>,
    /// The tasks that wait for the disk.
    pub(super) writers: BTreeSet<TaskId>,
    /// While it is paused: what has come due for it meanwhile.
    pub(super) paused: Option<Vec<Scheduled>>,
    /// It is crashing, so nothing that it sends leaves, and it begins no more writes.
    pub(super) dying: bool,
}

pub(super) struct DiskSpeed {
    /// How long a write and its sync take.
    pub(super) delay: RangeInclusive<Duration>,
    /// Until this true time, no write completes.
    pub(super) stalled_until: Duration,
    /// No write completes until it is mended. Random stalls come and go without changing this.
    pub(super) is_hung: bool,
}

impl Default for DiskSpeed {
    fn default() -> Self {
        Self { delay: USUAL_DISK_DELAY, stalled_until: Duration::ZERO, is_hung: false }
    }
}

pub(super) enum Scheduled {
    /// A packet arrives.
    Arrive(Link, Packet),
    /// A packet leaves. A paused process was made to send it by code outside that process.
    Send(Link, Packet),
    /// A timer of the process may be due.
    Tick(ProcessId),
    /// A task that was woken earlier gets its turn.
    Poll(TaskId),
}

/// What the executor is to do next, with the world unlocked.
pub(super) enum Work {
    /// Hands a packet to the node on this machine.
    Deliver(Inbox, NodeId, Packet),
    Wake(Waker),
    Poll(TaskId),
}

impl World {
    pub(super) fn new(mut rng: Rng) -> Self {
        let max_packet = rng.pick(&[MIN_PACKET, 64 << 10]);
        let state = State {
            rng,
            network: Network::calm(),
            agenda: Agenda::default(),
            timers: Timers::default(),
            traffic: Packets::default(),
            processes: BTreeMap::new(),
            clients: BTreeMap::new(),
            disks: BTreeMap::new(),
            spawned: Vec::new(),
            polling: 0,
            fingerprint: DefaultHasher::new(),
            numbers: 0,
        };
        Self { now: AtomicU64::new(0), max_packet, state: Mutex::new(state) }
    }

    /// The true time since the run began.
    pub(super) fn now(&self) -> Duration {
        Duration::from_nanos(self.now.load(Ordering::Relaxed))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Moves the time on to the next work and returns it, unless there is none by `limit`.
    pub(super) fn advance(&self, limit: Duration) -> Option<Work> {
        let mut state = self.lock();
        loop {
            let timer = state.timers.deadline().map(|at| Duration::from_nanos(at.as_nanos()));
            let timer = timer.filter(|at| *at <= limit);
            let Some((at, event)) = state.agenda.pop_by(timer.unwrap_or(limit)) else {
                self.now.fetch_max(timer.unwrap_or(limit).as_nanos() as u64, Ordering::Relaxed);
                return state.timers.pop_due(Time::ZERO + self.now()).map(|(_, waker)| Work::Wake(waker));
            };
            self.now.fetch_max(at.as_nanos() as u64, Ordering::Relaxed);
            if let Some(work) = state.handle(self.now(), event) {
                return Some(work);
            }
        }
    }
}

impl State {
    /// A number that no earlier call has given.
    pub(super) fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// A process, unless it has ended.
    pub(super) fn process(&mut self, id: ProcessId) -> Option<&mut Process> {
        self.processes.get_mut(&id.machine).filter(|process| process.id == id)
    }

    /// The machine of a node, unless that is a client that has ended.
    pub(super) fn machine_of(&self, node: NodeId) -> Option<NodeId> {
        if node.is_client() { self.clients.get(&node).copied() } else { Some(node) }
    }

    /// Takes out the process on a machine. It must be dropped with the world unlocked.
    pub(super) fn remove_process(&mut self, machine: NodeId) -> Option<Process> {
        self.processes.remove(&machine).inspect(|process| _ = self.clients.remove(&process.node))
    }

    pub(super) fn is_paused(&self, node: NodeId) -> bool {
        self.processes.get(&node).is_some_and(|process| process.paused.is_some())
    }

    /// Puts a packet on the network, past any obstacle.
    pub(super) fn inject(&mut self, now: Duration, link: Link, packet: Packet) {
        let delays = self.network.weather.delays(&mut self.rng);
        let copies = std::iter::repeat_n(packet, delays.iter().flatten().count());
        for (delay, packet) in delays.into_iter().flatten().zip(copies) {
            self.agenda.add(now + delay, Scheduled::Arrive(link, packet));
        }
    }

    /// Makes sure that a tick is on the agenda for the earliest timer of a process.
    pub(super) fn schedule_tick(&mut self, now: Duration, id: ProcessId) {
        let Some(process) = self.process(id) else { return };
        let Some(at) = process.timers.deadline().map(|at| process.clock.reaches(at).max(now)) else { return };
        if process.tick_at.is_none_or(|scheduled| at < scheduled) {
            process.tick_at = Some(at);
            self.agenda.add(at, Scheduled::Tick(id));
        }
    }

    fn handle(&mut self, now: Duration, event: Scheduled) -> Option<Work> {
        let process = match event {
            Scheduled::Arrive((_, node), _) | Scheduled::Send((node, _), _) => {
                self.processes.get_mut(&node)?
            }
            Scheduled::Tick(id) => self.processes.get_mut(&id.machine).filter(|process| process.id == id)?,
            Scheduled::Poll(task) => return Some(Work::Poll(task)),
        };
        if let Some(waiting) = &mut process.paused {
            waiting.push(event);
            return None;
        }
        match event {
            Scheduled::Arrive(link, packet) => {
                (now, link, &packet.bytes).hash(&mut self.fingerprint);
                let inbox = process.inbox.as_ref().filter(|_| process.node == packet.to)?;
                Some(Work::Deliver(inbox.clone(), link.1, packet))
            }
            Scheduled::Send(link, packet) => {
                if self.network.admit(link, &packet, false) {
                    self.inject(now, link, packet);
                }
                None
            }
            Scheduled::Tick(id) => {
                process.tick_at.take_if(|at| *at <= now)?;
                let due = process.timers.pop_due(process.clock.read(now));
                self.schedule_tick(now, id);
                due.map(|(_, waker)| Work::Wake(waker))
            }
            Scheduled::Poll(task) => Some(Work::Poll(task)),
        }
    }
}
