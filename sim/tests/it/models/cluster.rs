//! Machines that run `Views` in rounds, and the judge of all that they do.
//!
//! In a round, every message on an open link arrives and every write on a sound disk completes. Time
//! moves on, to the next timer, only when a round has nothing to do. So all lateness comes from faults.
//!
//! The first three machines are members. Any others are clients, which have links only to the members.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::mem;
use std::ops::Range;
use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, PeerEvent, Protocol, Service, Time};
use entente_election::AnyElection;
use entente_election::views::{Config, Event, HardState, Message, Request, Views};
use entente_mutex_algos::locks;
use entente_sim::locks::Checker;
use entente_sim::{Happening, Violation, demand};

use super::explore::{NODES, member};

pub(super) const LEASE: Duration = Config::DEFAULT_LEASE;
/// The time between heartbeats, of which a model has four to a lease.
pub(super) const BEAT: Duration = Duration::from_millis(250);

pub(super) fn next_beat(time: Time) -> Time {
    let beat = BEAT.as_nanos() as u64;
    Time::from_nanos((time.as_nanos() / beat + 1) * beat)
}

pub(super) fn true_time(time: Time) -> Duration {
    time - Time::ZERO
}

/// What stateright needs of each part of a state.
pub(super) trait State: Clone + Debug + PartialEq + Hash + Send + Sync + 'static {}

impl<T: Clone + Debug + PartialEq + Hash + Send + Sync + 'static> State for T {}

/// A service that a model runs inside views.
pub(super) trait Subject: Service<Event = locks::Event, Message: State, Timer: State> + State {
    fn new() -> Self;

    /// Checks what the checker of locks doesn't know of, after a step of `node`.
    fn judge(cluster: &Cluster<Self>, node: usize) -> Result<(), Violation>;
}

type Stack<S> = Views<AnyElection, S>;

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Node<S: Subject> {
    machine: Machine<Stack<S>>,
    config: Config,
    /// The incarnation at each other machine that its link leads to.
    met: Vec<Option<Member>>,
    writing: Vec<HardState>,
    pub(super) disk: Option<HardState>,
    pub(super) paused: bool,
    pub(super) disk_stalled: bool,
    /// It starts again when all is mended.
    pub(super) has_left: bool,
    /// How many locks this incarnation has granted.
    pub(super) grants: u64,
}

#[derive(Clone, Debug, PartialEq, Hash)]
enum Packet<S: Subject> {
    Hello(Member),
    Gap,
    Message(<Stack<S> as Protocol>::Message),
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Link<S: Subject> {
    /// Each with the incarnation that it is meant for.
    packets: Vec<(Member, Packet<S>)>,
    pub(super) held: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Cluster<S: Subject> {
    pub(super) now: Time,
    pub(super) nodes: Vec<Node<S>>,
    /// By sender and then receiver.
    pub(super) links: Vec<Vec<Link<S>>>,
    pub(super) checker: Checker,
    /// When each incarnation's lease ends. One that has crashed keeps its lease.
    pub(super) leases: BTreeMap<Member, Time>,
    pub(super) newest_epoch: u64,
    /// A flaw to plant: the first machine counts on each lease for this much longer than it is given.
    pub(super) overstay: Duration,
    election: &'static str,
    /// Rounds since time last moved.
    rounds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// Messages from the first machine to the second wait.
    Hold(usize, usize),
    /// The same both ways.
    Sever(usize, usize),
    /// What is on its way from the first machine to the second is lost, and both are told.
    Gap(usize, usize),
    Isolate(usize),
    Restart(usize),
    Wipe(usize),
    Leave(usize),
    Pause(usize),
    StallDisk(usize),
    Mend,
}

/// What a machine runs after it has been restarted so many times. A client has a new id each time.
fn incarnation(node: usize, restarts: u64) -> Member {
    let id = NodeId::client(10 * restarts + node as u64);
    if NODES.contains(&node) {
        member(node, restarts)
    } else {
        Member { id, incarnation: Incarnation(restarts) }
    }
}

impl<S: Subject> Node<S> {
    fn new(me: Member, config: Config, election: &str, disk: Option<HardState>, machines: usize) -> Self {
        let mut views = Views::new(config.clone(), election.parse().unwrap(), S::new());
        disk.iter().for_each(|term| views.recover(Box::new(term.clone())));
        let (machine, met, writing) = (Machine::new(me, views), vec![None; machines], Vec::new());
        let (paused, disk_stalled, has_left) = (false, false, false);
        Self { machine, config, met, writing, disk, paused, disk_stalled, has_left, grants: 0 }
    }

    pub(super) fn me(&self) -> Member {
        self.machine.me()
    }

    pub(super) fn views(&self) -> &Stack<S> {
        self.machine.protocol()
    }

    fn can_write(&self) -> bool {
        !(self.writing.is_empty() || self.paused || self.disk_stalled)
    }
}

impl<S: Subject> Cluster<S> {
    pub(super) fn start(configs: &[Config], election: &'static str) -> Result<Self, Violation> {
        let count = configs.len();
        let node = |at: usize| Node::new(incarnation(at, 0), configs[at].clone(), election, None, count);
        let mut cluster = Self {
            now: Time::ZERO,
            nodes: (0..count).map(node).collect(),
            links: vec![vec![Link { packets: Vec::new(), held: false }; count]; count],
            checker: Checker::default(),
            leases: BTreeMap::new(),
            newest_epoch: 0,
            election,
            overstay: Duration::ZERO,
            rounds: 0,
        };
        for node in cluster.machines() {
            cluster.machines().for_each(|peer| cluster.greet(node, peer));
            cluster.step(node, Input::Start)?;
        }
        Ok(cluster)
    }

    fn machines(&self) -> Range<usize> {
        0..self.nodes.len()
    }

    fn greet(&mut self, from: usize, to: usize) {
        if from != to && NODES.contains(&from.min(to)) {
            self.links[from][to].packets.push((self.nodes[to].me(), Packet::Hello(self.nodes[from].me())));
        }
    }

    /// Cuts a node's power and starts it again. What its last incarnation sent may still arrive.
    fn restart(&mut self, node: usize) -> Result<(), Violation> {
        self.observe(node, &Happening::Crashed)?;
        let (count, old) = (self.nodes.len(), &mut self.nodes[node]);
        let me = incarnation(node, old.me().incarnation.0 + 1);
        *old = Node::new(me, old.config.clone(), self.election, old.disk.take(), count);
        for peer in self.machines() {
            self.links[peer][node].packets.clear();
            self.greet(node, peer);
            self.greet(peer, node);
        }
        self.step(node, Input::Start)
    }

    pub(super) fn strike(&mut self, fault: Fault) -> Result<(), Violation> {
        match fault {
            Fault::Hold(from, to) => self.links[from][to].held = from != to,
            Fault::Sever(a, b) => (self.links[a][b].held, self.links[b][a].held) = (a != b, a != b),
            Fault::Gap(from, to) => {
                let Some(peer) = self.nodes[from].met[to] else { return Ok(()) };
                self.links[from][to].packets.retain(|(_, it)| matches!(it, Packet::Hello(_)));
                self.links[from][to].packets.push((peer, Packet::Gap));
                self.step(from, Input::Peer(peer.id, PeerEvent::Gap))?;
            }
            Fault::Isolate(node) => {
                self.machines().try_for_each(|peer| self.strike(Fault::Sever(node, peer)))?
            }
            Fault::Restart(node) => self.restart(node)?,
            Fault::Wipe(node) => {
                self.nodes[node].disk = None;
                self.observe(node, &Happening::Wiped)?;
                self.restart(node)?;
            }
            Fault::Leave(node) => {
                self.nodes[node].has_left = true;
                self.step(node, Input::Request(Request::Leave))?;
            }
            Fault::Pause(node) => self.nodes[node].paused = true,
            Fault::StallDisk(node) => self.nodes[node].disk_stalled = true,
            Fault::Mend => {
                self.links.iter_mut().flatten().for_each(|link| link.held = false);
                self.nodes.iter_mut().for_each(|node| (node.paused, node.disk_stalled) = (false, false));
                for node in self.machines() {
                    if self.nodes[node].has_left {
                        self.restart(node)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Only a minority may be without its storage.
    pub(super) fn may_wipe(&self, node: usize) -> bool {
        self.checker.blank().iter().all(|blank| blank.0 == node as u64)
    }

    pub(super) fn are_linked(&self, a: usize, b: usize) -> bool {
        !self.links[a][b].held && !self.links[b][a].held
    }

    /// Whether two members that have been in a view have nothing wrong with them or between them.
    pub(super) fn has_sound_majority(&self) -> bool {
        let is_sound = |node: usize| {
            let (it, id) = (&self.nodes[node], NodeId(node as u64));
            !(it.paused || it.disk_stalled || it.has_left || it.views().status(id).blank.contains(&id))
        };
        [(0, 1), (0, 2), (1, 2)].into_iter().any(|(a, b)| is_sound(a) && is_sound(b) && self.are_linked(a, b))
    }

    pub(super) fn observe(
        &mut self,
        node: usize,
        happening: &Happening<entente_sim::locks::Event>,
    ) -> Result<(), Violation> {
        let (me, overstay) = (self.nodes[node].me(), if node == 0 { self.overstay } else { Duration::ZERO });
        let happening = match happening {
            Happening::Event(Event::Leased(until)) => &Happening::Event(Event::Leased(*until + overstay)),
            other => other,
        };
        match happening {
            Happening::Event(Event::Leased(until)) => drop(self.leases.insert(me, *until)),
            Happening::Event(Event::Lapsed) => drop(self.leases.remove(&me)),
            Happening::Event(Event::Started(view)) => {
                demand!(view.epoch() >= self.newest_epoch, "{view:?} started after a later view");
                self.newest_epoch = view.epoch();
            }
            Happening::Event(Event::Service(locks::Event::Granted(..))) => self.nodes[node].grants += 1,
            Happening::Event(Event::Outlived) => demand!(false, "{me:?} takes its cluster for another"),
            _ => {}
        }
        self.checker.observe(true_time(self.now), me.id, happening, true_time)
    }

    pub(super) fn step(&mut self, node: usize, input: Input<Stack<S>>) -> Result<(), Violation> {
        let Node { machine, met, writing, .. } = &mut self.nodes[node];
        let (mut events, mut forgotten) = (Vec::new(), Vec::new());
        let find = |met: &[Option<Member>], id| {
            (0..).zip(met).find_map(|(at, it)| Some((at, it.filter(|it| it.id == id)?)))
        };
        machine.step(self.now, input, &mut |output| match output {
            Output::Send(to, message) | Output::Signal(to, message) => {
                if let Some((at, peer)) = find(met, to) {
                    self.links[node][at].packets.push((peer, Packet::Message(message)));
                }
            }
            Output::Event(event) => events.push(Happening::Event(event)),
            Output::Compact(mut terms) => writing.extend(terms.pop().map(|term| *term)),
            Output::Forget(peer) => forgotten.extend(find(met, peer).inspect(|(at, _)| met[*at] = None)),
            other => panic!("the model doesn't know of {other:?}"),
        });
        // A client that is forgotten dials again, and learns that messages were lost.
        for (at, peer) in forgotten {
            if peer.id.is_client() && self.nodes[at].me() == peer && !self.nodes[at].has_left {
                self.greet(at, node);
                self.links[node][at].packets.push((peer, Packet::Gap));
            }
        }
        events.iter().try_for_each(|event| self.observe(node, event))?;
        self.leases.retain(|_, until| self.now < *until);
        S::judge(self, node)
    }

    fn open_links(&self) -> impl Iterator<Item = (usize, usize)> {
        let links = self.machines().flat_map(|to| self.machines().map(move |from| (from, to)));
        links.filter(|&(from, to)| !self.links[from][to].held && !self.nodes[to].paused)
    }

    /// Whether the next round has more to do than deliver heartbeats, or those of clients and their answers.
    pub(super) fn is_busy(&self) -> bool {
        let mut packets = self.open_links().flat_map(|(from, to)| &self.links[from][to].packets);
        let is_routine = |packet: &Packet<S>| {
            matches!(packet, Packet::Message(Message::Heartbeat(_) | Message::Ping(_) | Message::Pong(_)))
        };
        self.nodes.iter().any(Node::can_write) || packets.any(|(_, it)| !is_routine(it))
    }

    /// Plays one round, or else moves the time on towards `limit`. Returns false if it is there already.
    pub(super) fn advance(&mut self, limit: Time) -> Result<bool, Violation> {
        let links = self.open_links().filter(|&(from, to)| !self.links[from][to].packets.is_empty());
        let links: Vec<_> = links.collect();
        if links.is_empty() && !self.nodes.iter().any(Node::can_write) {
            return self.fire_timers(limit);
        }
        let take = |(from, to): (usize, usize)| (from, to, mem::take(&mut self.links[from][to].packets));
        let arriving: Vec<_> = links.into_iter().map(take).collect();
        self.rounds += 1;
        demand!(self.rounds < 100, "the nodes talk without end: {arriving:?}");
        for node in NODES {
            if self.nodes[node].can_write() {
                let Node { writing, disk, .. } = &mut self.nodes[node];
                let syncs = writing.len();
                *disk = mem::take(writing).pop();
                self.step(node, Input::Synced(syncs))?;
            }
        }
        for (from, to, packets) in arriving {
            let receiver = self.nodes[to].me();
            for (_, packet) in packets.into_iter().filter(|(meant_for, _)| *meant_for == receiver) {
                let input = match (packet, &mut self.nodes[to].met[from]) {
                    (Packet::Hello(it), met) => {
                        Input::Peer(met.insert(it).id, PeerEvent::Met(it.incarnation))
                    }
                    (Packet::Gap, Some(sender)) => Input::Peer(sender.id, PeerEvent::Gap),
                    (Packet::Message(message), Some(sender)) => Input::Message(sender.id, message),
                    (_, None) => continue,
                };
                self.step(to, input)?;
            }
        }
        Ok(true)
    }

    fn fire_timers(&mut self, limit: Time) -> Result<bool, Violation> {
        let deadline = |it: &Node<S>| it.machine.deadline().filter(|_| !it.paused);
        let next = self.nodes.iter().filter_map(deadline).min().filter(|next| *next < limit);
        (self.now, self.rounds) = (self.now.max(next.unwrap_or(limit)), 0);
        for node in self.machines() {
            if next.is_some() && deadline(&self.nodes[node]) == next {
                self.step(node, Input::Tick)?;
            }
        }
        Ok(next.is_some())
    }
}
