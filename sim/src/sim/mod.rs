//! One protocol on simulated machines, stepped by hand.

mod faults;
mod node;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::time::Duration;

use entente_core::internal::{Driver, Input, Observer, Packets};
use entente_core::{NodeId, Protocol, Time};
use entente_io::SimulatedDisk;

use self::node::{Due, SimNode};
use crate::agenda::Agenda;
use crate::clock::DriftingClock;
use crate::network::Network;
use crate::{Rng, USUAL_DISK_DELAY};

/// Something that happened at a node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Happening<E> {
    /// The node started, as a new incarnation.
    Started,
    /// The node crashed.
    Crashed,
    /// Its storage was emptied.
    Wiped,
    /// The protocol told its user this.
    Event(E),
}

/// A protocol's message, as it leaves one node or reaches another.
#[derive(Debug)]
#[non_exhaustive]
pub struct Traffic<'a, M> {
    /// The true time.
    pub at: Duration,
    /// The sender.
    pub from: NodeId,
    /// The receiver.
    pub to: NodeId,
    /// The message.
    pub message: &'a M,
    /// False as it leaves, and true as it is handed to the receiver.
    pub arrived: bool,
}

type Tap<M> = Box<dyn FnMut(Traffic<'_, M>)>;

/// A cluster that runs one protocol, on one thread and in simulated time.
///
/// Everything that varies comes from the seed: delays, incarnations, the drift of each clock, and
/// what a crash leaves on a disk. With `ENTENTE_TRACE=1` in the environment it prints each step.
///
/// A partition gives the bare bully algorithm two leaders:
///
/// ```
/// use std::time::Duration;
///
/// use entente_core::NodeId;
/// use entente_election::{Bully, Call, Candidate, Elected, Electorate};
/// use entente_sim::{Happening, Sim};
///
/// let mut sim = Sim::new(7, 1..=3, |_| Bully::new());
/// sim.start_all();
/// sim.partition([3]);
/// for id in sim.ids() {
///     let electorate = Electorate::new((1..=3).map(Candidate::new), Duration::from_millis(500));
///     sim.request(id, Call::Electorate(electorate));
///     sim.request(id, Call::Start);
/// }
/// sim.run_for(Duration::from_secs(10));
///
/// let happenings: Vec<_> = std::iter::from_fn(|| sim.next_happening()).collect();
/// for id in [NodeId(2), NodeId(3)] {
///     assert!(happenings.contains(&(id, Happening::Event(Elected(id)))));
/// }
/// ```
pub struct Sim<P: Protocol> {
    rng: Rng,
    now: Duration,
    agenda: Agenda<(NodeId, Due)>,
    nodes: BTreeMap<NodeId, SimNode<P>>,
    network: Network,
    disk_delay: RangeInclusive<Duration>,
    writes: u64,
    spawn: Box<dyn FnMut(NodeId) -> P>,
    happenings: VecDeque<(NodeId, Happening<P::Event>)>,
    tap: Option<Tap<P::Message>>,
    tracing: bool,
    fingerprint: DefaultHasher,
}

/// Passes on what one step of a driver shows.
struct Watcher<'a, P: Protocol> {
    at: Duration,
    node: NodeId,
    happenings: &'a mut VecDeque<(NodeId, Happening<P::Event>)>,
    tap: &'a mut Option<Tap<P::Message>>,
    tracing: bool,
}

impl<P: Protocol> Observer<P> for Watcher<'_, P> {
    fn event(&mut self, event: P::Event) {
        self.happenings.push_back((self.node, Happening::Event(event)));
    }

    fn sent(&mut self, to: NodeId, message: &P::Message, _ordered: bool) {
        if let Some(tap) = self.tap {
            tap(Traffic { at: self.at, from: self.node, to, message, arrived: false });
        }
    }

    fn received(&mut self, from: NodeId, message: &P::Message) {
        if self.tracing {
            eprintln!("{:>12.6} {from} -> {}: {message:?}", self.at.as_secs_f64(), self.node);
        }
        if let Some(tap) = self.tap {
            tap(Traffic { at: self.at, from, to: self.node, message, arrived: true });
        }
    }
}

impl<P: Protocol> Sim<P> {
    /// Machines with empty disks, on a calm network. None is running: see [`start_all`](Self::start_all).
    /// `spawn` makes the protocol at each start of each node.
    pub fn new(
        seed: u64,
        ids: impl IntoIterator<Item = u64>,
        spawn: impl FnMut(NodeId) -> P + 'static,
    ) -> Self {
        let mut sim = Self {
            rng: Rng::new(seed),
            now: Duration::ZERO,
            agenda: Agenda::default(),
            nodes: BTreeMap::new(),
            network: Network::calm(),
            disk_delay: USUAL_DISK_DELAY,
            writes: 0,
            spawn: Box::new(spawn),
            happenings: VecDeque::new(),
            tap: None,
            tracing: std::env::var_os("ENTENTE_TRACE").is_some(),
            fingerprint: DefaultHasher::new(),
        };
        ids.into_iter().for_each(|id| sim.add(id));
        sim
    }

    /// Adds a machine with an empty disk, and doesn't start it.
    pub fn add(&mut self, id: impl Into<NodeId>) {
        let clock = DriftingClock::random(&mut self.rng);
        let disk = self.new_disk();
        self.nodes.insert(id.into(), SimNode { disk, clock, disk_stalled: Duration::ZERO, process: None });
    }

    fn new_disk(&mut self) -> SimulatedDisk {
        SimulatedDisk::new(self.rng.number(0..=u64::MAX))
    }

    /// The machines, in order.
    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    /// The true time since the simulation began.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The simulation's source of choices.
    pub fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// The true time at which a node's clock shows `time`.
    pub fn true_time(&self, id: NodeId, time: Time) -> Duration {
        self.nodes[&id].clock.reaches(time)
    }

    /// A node's protocol, unless it is down.
    pub fn protocol(&self, id: impl Into<NodeId>) -> Option<&P> {
        Some(self.nodes.get(&id.into())?.process.as_ref()?.driver.protocol())
    }

    /// A node with its present incarnation, unless it is down.
    pub fn member(&self, id: impl Into<NodeId>) -> Option<entente_core::Member> {
        Some(self.nodes.get(&id.into())?.process.as_ref()?.driver.me())
    }

    /// Whether a node is up and not paused, and so takes requests.
    pub fn is_awake(&self, id: impl Into<NodeId>) -> bool {
        self.nodes[&id.into()].process.as_ref().is_some_and(|process| process.paused.is_none())
    }

    /// A hash of every packet so far, with its time. Two runs of one seed have the same.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.finish()
    }

    /// How many writes to disk have begun.
    pub fn writes(&self) -> u64 {
        self.writes
    }

    /// Shows `tap` every message between nodes from now on.
    pub fn tap(&mut self, tap: impl FnMut(Traffic<'_, P::Message>) + 'static) {
        self.tap = Some(Box::new(tap));
    }

    /// The oldest happening that has not been taken yet.
    pub fn next_happening(&mut self) -> Option<(NodeId, Happening<P::Event>)> {
        self.happenings.pop_front()
    }

    /// Prints a line of the trace, if one was asked for.
    pub fn trace(&self, line: fmt::Arguments<'_>) {
        if self.tracing {
            eprintln!("{:>12.6} {line}", self.now.as_secs_f64());
        }
    }

    /// Hands a node a request.
    ///
    /// # Panics
    /// If the node isn't [awake](Self::is_awake).
    pub fn request(&mut self, id: impl Into<NodeId>, request: P::Request) {
        let id = id.into();
        assert!(self.is_awake(id), "node {id} is down or paused");
        self.drive(id, |driver, now, watcher| driver.step(now, Input::Request(request), watcher));
    }

    /// Does the next thing that is due by the true time `limit`. If there is none it moves the time
    /// on to `limit`, and returns false.
    pub fn step(&mut self, limit: Duration) -> bool {
        let Some((at, (id, due))) = self.agenda.pop_by(limit) else {
            self.now = self.now.max(limit);
            return false;
        };
        self.now = at;
        let Some(node) = self.nodes.get_mut(&id) else { return true };
        let Some(process) = &mut node.process else { return true };
        match due {
            _ if process.paused.is_some() => process.paused.get_or_insert_default().push(due),
            Due::Packet(from, packet) => {
                (at, from, id, &packet).hash(&mut self.fingerprint);
                self.drive(id, |driver, now, watcher| driver.receive(now, from, &packet, watcher));
            }
            Due::Tick if process.tick_at.take_if(|due| *due <= at).is_some() => {
                self.drive(id, |driver, now, watcher| driver.step(now, Input::Tick, watcher));
            }
            Due::Tick => {}
            Due::Written(incarnation) if incarnation != process.driver.me().incarnation => {}
            Due::Written(_) if at < node.disk_stalled => {
                let wait = node.disk_stalled - at;
                self.schedule(wait, id, due);
            }
            Due::Written(_) => {
                let batch = process.writing.take().expect("a write was under way");
                let syncs = batch.write(&mut *process.log).expect("the disk fails only in a crash");
                self.drive(id, |driver, now, watcher| driver.step(now, Input::Synced(syncs), watcher));
            }
        }
        true
    }

    /// Runs for a span of true time. Happenings pile up meanwhile.
    pub fn run_for(&mut self, span: Duration) {
        let limit = self.now + span;
        while self.step(limit) {}
    }

    fn schedule(&mut self, after: Duration, id: NodeId, due: Due) {
        self.agenda.add(self.now + after, (id, due));
    }

    /// Steps a node's driver and carries out what it asks for, as a `Runner` does.
    fn drive(&mut self, id: NodeId, step: impl FnOnce(&mut Driver<P>, Time, &mut Watcher<'_, P>)) {
        let Some(SimNode { clock, process: Some(process), .. }) = self.nodes.get_mut(&id) else { return };
        let Self { now: at, happenings, tap, tracing, .. } = self;
        let (driver, now, mut ordered) = (&mut process.driver, clock.read(*at), Packets::default());
        step(driver, now, &mut Watcher { at: *at, node: id, happenings, tap, tracing: *tracing });
        driver.flush(now, &mut ordered);
        let (urgent, incarnation) = (driver.urgent().unwrap_or_default(), driver.me().incarnation);

        let tick = driver.deadline().map(|deadline| clock.reaches(deadline).max(*at));
        let tick = tick.filter(|tick| process.tick_at.is_none_or(|scheduled| *tick < scheduled));
        process.tick_at = tick.or(process.tick_at);
        let writes = process.writing.is_none() && driver.has_batch();
        if writes {
            process.writing = driver.batch();
            self.writes += 1;
            let delay = self.rng.span(self.disk_delay.clone());
            self.schedule(delay, id, Due::Written(incarnation));
        }
        if let Some(tick) = tick {
            self.schedule(tick - self.now, id, Due::Tick);
        }
        for (packets, urgent) in [(urgent, true), (ordered, false)] {
            for (to, packet) in packets.iter() {
                if self.network.admit((id, to), packet, urgent) {
                    self.inject(id, to, packet);
                }
            }
        }
    }

    /// Puts a packet on the network, past any cut.
    fn inject(&mut self, from: NodeId, to: NodeId, packet: &[u8]) {
        for delay in self.network.weather.delays(&mut self.rng).into_iter().flatten() {
            self.schedule(delay, to, Due::Packet(from, packet.to_vec()));
        }
    }

    fn node(&mut self, id: NodeId) -> &mut SimNode<P> {
        self.nodes.get_mut(&id).unwrap_or_else(|| panic!("there is no node {id}"))
    }
}

impl<P: Protocol> fmt::Debug for Sim<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("now", &self.now).field("nodes", &self.ids()).finish_non_exhaustive()
    }
}
