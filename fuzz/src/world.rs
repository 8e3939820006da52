use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, SystemTime};
use std::{io, iter, mem};

use entente_core::runtime::{Runtime, Task, TaskKind, TimerId};
use entente_core::{Clock, Inbox, NodeId, Time, Transport, TransportError};

use crate::{NODES, Script};

/// How many packets are delivered in a row. Forged ones may well start an exchange that never ends.
const BURST: usize = 100;

// Tags in the header of a packet.
const TRAFFIC: u8 = 2;
const SIGNAL: u8 = 1;
const DATA: u8 = 2;

/// A sender, a receiver and the bytes.
type Packet = (NodeId, NodeId, Vec<u8>);

#[derive(Default)]
struct Shared {
    now: Time,
    draws: u64,
    spawned: Vec<(NodeId, Task)>,
    /// By machine. A client's id is not its machine's.
    inboxes: BTreeMap<NodeId, Inbox>,
    in_flight: VecDeque<Packet>,
}

/// The runtime and the transport of one machine. Every task is polled when time passes, so no timer is needed.
#[derive(Clone)]
pub struct System(Arc<Mutex<Shared>>, NodeId);

impl Clock for System {
    fn now(&self) -> Time {
        self.0.lock().unwrap().now
    }
}

impl Runtime for System {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + (self.now() - Time::ZERO)
    }

    fn random(&self) -> u64 {
        let mut shared = self.0.lock().unwrap();
        shared.draws += 1;
        shared.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn set_timer(&self, _: TimerId, _: &Waker) {}

    fn cancel_timer(&self, _: TimerId) {}

    fn spawn(&self, _: TaskKind, task: Task) -> io::Result<()> {
        self.0.lock().unwrap().spawned.push((self.1, task));
        Ok(())
    }
}

impl Transport for System {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let _dropped_once_unlocked = self.0.lock().unwrap().inboxes.insert(self.1, inbox);
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        let shared = &mut *self.0.lock().unwrap();
        shared.in_flight.extend(shared.inboxes.get(&self.1).map(|own| (own.id(), to, packet.to_vec())));
    }

    fn max_packet(&self) -> usize {
        64 << 10
    }

    fn peers(&self) -> Vec<NodeId> {
        NODES.into_iter().filter(|id| *id != self.1).collect()
    }

    fn address(&self) -> Option<String> {
        Some(self.1.to_string())
    }
}

struct IsWoken(AtomicBool);

impl Wake for IsWoken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Machines that run real tasks on one thread, and a network in which a script spoils and forges packets.
pub struct World {
    shared: Arc<Mutex<Shared>>,
    tasks: Vec<(NodeId, Task, Arc<IsWoken>)>,
    /// Whether packets begin with their channel, as those of a whole node do.
    has_channels: bool,
    /// The last few packets of each length that had messages, which keeps rare kinds among the heartbeats.
    seen: BTreeMap<usize, VecDeque<Packet>>,
}

impl World {
    pub fn new(has_channels: bool) -> Self {
        Self { shared: Arc::default(), tasks: Vec::new(), has_channels, seen: BTreeMap::new() }
    }

    pub fn system(&self, machine: NodeId) -> System {
        System(self.shared.clone(), machine)
    }

    pub fn spawn(&self, machine: NodeId, task: impl Future<Output = ()> + Send + 'static) {
        self.shared.lock().unwrap().spawned.push((machine, Box::pin(task)));
    }

    /// Cuts a machine off, and drops its tasks.
    pub fn halt(&mut self, machine: NodeId) {
        let inbox = self.shared.lock().unwrap().inboxes.remove(&machine);
        drop(inbox);
        // Dropping a task may spawn another.
        while {
            self.adopt_tasks();
            self.tasks.extract_if(.., |(owner, ..)| *owner == machine).count() > 0
        } {}
    }

    fn adopt_tasks(&mut self) {
        let spawned = mem::take(&mut self.shared.lock().unwrap().spawned).into_iter();
        self.tasks.extend(spawned.map(|(machine, task)| (machine, task, Arc::new(IsWoken(true.into())))));
    }

    /// Polls the tasks that are woken, often enough for a packet to be handled, synced and answered.
    pub fn poll(&mut self) {
        for _ in 0..8 {
            self.adopt_tasks();
            self.tasks.retain_mut(|(_, task, is_woken)| {
                !is_woken.0.swap(false, Relaxed)
                    || task.as_mut().poll(&mut Context::from_waker(&is_woken.clone().into())).is_pending()
            });
        }
    }

    fn deliver(&mut self, count: usize) {
        for _ in 0..count {
            let mut shared = self.shared.lock().unwrap();
            let Some((from, to, packet)) = shared.in_flight.pop_front() else { return };
            let inbox = shared.inboxes.values().find(|inbox| inbox.id() == to).cloned();
            drop(shared);
            inbox.inspect(|inbox| inbox.deliver(from, &packet));
            self.poll();
            if self.split(&packet).is_some() {
                let alike = self.seen.entry(packet.len()).or_default();
                alike.push_front((from, to, packet));
                alike.truncate(4);
            }
        }
    }

    fn pass(&mut self, millis: u64) {
        self.shared.lock().unwrap().now += Duration::from_millis(millis);
        self.tasks.iter().for_each(|(.., is_woken)| is_woken.0.store(true, Relaxed));
        self.poll();
    }

    /// Runs with no fault.
    pub fn run_for(&mut self, millis: u64) {
        for _ in 0..millis / 50 {
            self.deliver(BURST);
            self.pass(50);
        }
    }

    /// Makes the one move of the network or the clock that the script says.
    pub fn play(&mut self, script: &mut Script) {
        match script.below(12) {
            0..=2 => self.deliver(1),
            3 => self.deliver(BURST),
            4 => self.pass(script.pick(&[1, 60, 300, 1100, 20_000])),
            5 => self.run_for(300),
            6 => drop(self.shared.lock().unwrap().in_flight.pop_front()),
            7 => {
                let in_flight = &mut self.shared.lock().unwrap().in_flight;
                let at = script.below(in_flight.len());
                in_flight.get_mut(at).into_iter().for_each(|(.., packet)| script.spoil(packet));
            }
            _ => _ = self.forge(script),
        }
    }

    /// Hands in a spoiled copy of a message. It goes as a signal, which lies outside the link's stream and so
    /// may have any length.
    fn forge(&mut self, script: &mut Script) -> Option<()> {
        let mut shared = self.shared.lock().unwrap();
        let packets: Vec<_> = match script.flag() {
            true => shared.in_flight.iter().collect(),
            false => self.seen.values().flatten().collect(),
        };
        let (from, to, packet) = packets.get(script.below(packets.len()))?;
        let (start, messages) = self.split(packet)?;
        let mut message = script.pick(&messages).to_vec();
        script.spoil(&mut message);
        let forged = (*from, *to, [start, &[0, SIGNAL], &message].concat());
        shared.in_flight.push_front(forged);
        drop(shared);
        self.deliver(1);
        Some(())
    }

    /// The start of a packet, up to its acknowledgement, and its messages if it has any. `docs/formats.md` has the
    /// layout.
    fn split<'a>(&self, packet: &'a [u8]) -> Option<(&'a [u8], Vec<&'a [u8]>)> {
        let link = match packet.first()? {
            _ if !self.has_channels => 0,
            0 => 1,
            _ => 9,
        };
        let (start, rest) = packet.split_at_checked(link + 18).filter(|_| packet[link + 1] == TRAFFIC)?;
        let ((_ack, kind), payload) = postcard::take_from_bytes::<(u64, u8)>(rest).ok()?;
        let messages: Vec<_> = match kind {
            SIGNAL => vec![payload],
            DATA => {
                let ((_offset, _floor), mut stream) =
                    postcard::take_from_bytes::<(u64, u64)>(payload).ok()?;
                let next = || {
                    let length = u32::from_le_bytes(*stream.split_off(..4)?.first_chunk()?);
                    stream.split_off(..length as usize)
                };
                iter::from_fn(next).collect()
            }
            _ => return None,
        };
        (!messages.is_empty()).then_some((start, messages))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.adopt_tasks();
        let mut machines = BTreeSet::from_iter(self.tasks.iter().map(|(machine, ..)| *machine));
        machines.extend(self.shared.lock().unwrap().inboxes.keys());
        machines.into_iter().for_each(|machine| self.halt(machine));
    }
}
