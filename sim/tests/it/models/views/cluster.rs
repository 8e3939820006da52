//! Three machines that run `Views` in rounds, and the judge of all that they do.
//!
//! In a round, every message on an open link arrives and every write on a sound disk completes. Time
//! moves on, to the next timer, only when a round has nothing to do. So all lateness comes from faults.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, PeerEvent, Protocol, Time, View};
use entente_election::AnyElection;
use entente_election::views::{Config, Event, HardState, Message, Views};
use entente_sim::locks::Checker;
use entente_sim::{Happening, Violation, demand};

use super::super::explore::{NODES, member};
use super::greeter::Greeter;

pub(super) type Stack = Views<AnyElection, Greeter>;

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Node {
    machine: Machine<Stack>,
    /// The incarnation of each peer that its link leads to.
    met: [Option<Incarnation>; 3],
    writing: Vec<HardState>,
    pub(super) disk: Option<HardState>,
    pub(super) paused: bool,
    pub(super) disk_stalled: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
enum Packet {
    Hello(Incarnation),
    Message(<Stack as Protocol>::Message),
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(super) struct Link {
    /// Each with the incarnation that it is meant for.
    packets: Vec<(Incarnation, Packet)>,
    pub(super) held: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Cluster {
    pub(super) now: Time,
    pub(super) nodes: [Node; 3],
    /// By sender and then receiver.
    pub(super) links: [[Link; 3]; 3],
    pub(super) checker: Checker,
    /// When each incarnation's lease ends. One that has crashed keeps its lease.
    leases: BTreeMap<Member, Time>,
    newest_epoch: u64,
    /// Rounds since time last moved.
    rounds: u32,
}

fn true_time(time: Time) -> Duration {
    time - Time::ZERO
}

impl Node {
    fn new(me: Member, config: &Config, election: &str, disk: Option<HardState>) -> Self {
        let mut views = Views::new(config.clone(), election.parse().unwrap(), Greeter::default());
        disk.iter().for_each(|term| views.recover(Box::new(term.clone())));
        let machine = Machine::new(me, views);
        Self { machine, met: [None; 3], writing: Vec::new(), disk, paused: false, disk_stalled: false }
    }

    pub(super) fn views(&self) -> &Stack {
        self.machine.protocol()
    }

    fn can_write(&self) -> bool {
        !(self.writing.is_empty() || self.paused || self.disk_stalled)
    }
}

impl Cluster {
    pub(super) fn start(configs: &[Config; 3], election: &str) -> Result<Self, Violation> {
        let mut cluster = Self {
            now: Time::ZERO,
            nodes: NODES.map(|node| Node::new(member(node, 0), &configs[node], election, None)),
            links: Default::default(),
            checker: Checker::default(),
            leases: BTreeMap::new(),
            newest_epoch: 0,
            rounds: 0,
        };
        for node in NODES {
            NODES.into_iter().for_each(|peer| cluster.greet(node, peer));
            cluster.step(node, Input::Start)?;
        }
        Ok(cluster)
    }

    fn greet(&mut self, from: usize, to: usize) {
        let incarnation = |node: usize| self.nodes[node].machine.me().incarnation;
        self.links[from][to]
            .packets
            .extend((from != to).then(|| (incarnation(to), Packet::Hello(incarnation(from)))));
    }

    /// Cuts a node's power and starts it again. What its last incarnation sent may still arrive.
    pub(super) fn restart(&mut self, node: usize, config: &Config, election: &str) -> Result<(), Violation> {
        self.observe(node, &Happening::Crashed)?;
        let Node { machine, disk, .. } = &mut self.nodes[node];
        self.nodes[node] =
            Node::new(member(node, machine.me().incarnation.0 + 1), config, election, disk.take());
        for peer in NODES {
            self.links[peer][node].packets.clear();
            self.greet(node, peer);
            self.greet(peer, node);
        }
        self.step(node, Input::Start)
    }

    pub(super) fn observe(
        &mut self,
        node: usize,
        happening: &Happening<entente_sim::locks::Event>,
    ) -> Result<(), Violation> {
        let me = self.nodes[node].machine.me();
        match happening {
            Happening::Event(Event::Leased(until)) => drop(self.leases.insert(me, *until)),
            Happening::Event(Event::Lapsed) => drop(self.leases.remove(&me)),
            Happening::Event(Event::Started(view)) => {
                demand!(view.epoch() >= self.newest_epoch, "{view:?} started after a later view");
                self.newest_epoch = view.epoch();
            }
            _ => {}
        }
        self.checker.observe(true_time(self.now), me.id, happening, true_time)
    }

    pub(super) fn step(&mut self, node: usize, input: Input<Stack>) -> Result<(), Violation> {
        let (Node { machine, met, writing, .. }, mut events) = (&mut self.nodes[node], Vec::new());
        machine.step(self.now, input, &mut |output| match output {
            Output::Send(NodeId(to), message) | Output::Signal(NodeId(to), message) => {
                let packet = met[to as usize].map(|incarnation| (incarnation, Packet::Message(message)));
                self.links[node][to as usize].packets.extend(packet);
            }
            Output::Event(event) => events.push(Happening::Event(event)),
            Output::Compact(mut terms) => writing.extend(terms.pop().map(|term| *term)),
            other => panic!("the model doesn't know of {other:?}"),
        });
        if let Some(complaint) = machine.protocol().service().complaint {
            return Err(Violation::new(format!("at node {node}, {complaint}")));
        }
        events.iter().try_for_each(|event| self.observe(node, event))?;
        if events.is_empty() { Ok(()) } else { self.judge() }
    }

    /// While a service runs under a lease, no later view has started and nobody outside has a lease.
    fn judge(&mut self) -> Result<(), Violation> {
        self.leases.retain(|_, until| self.now < *until);
        for node in self.nodes.iter().filter(|node| self.leases.contains_key(&node.machine.me())) {
            let Some(view) = &node.views().service().view else { continue };
            demand!(view.epoch() == self.newest_epoch, "{view:?} runs beside a later view");
            let outsider = self.leases.keys().find(|holder| !view.contains(**holder));
            demand!(outsider.is_none(), "{view:?} runs while {outsider:?} has a lease");
        }
        Ok(())
    }

    fn open_links(&self) -> impl Iterator<Item = (usize, usize)> {
        let links = NODES.into_iter().flat_map(|to| NODES.map(|from| (from, to)));
        links.filter(|&(from, to)| !self.links[from][to].held && !self.nodes[to].paused)
    }

    /// Whether the next round has more to do than deliver heartbeats.
    pub(super) fn is_busy(&self) -> bool {
        let packets = self.open_links().flat_map(|(from, to)| &self.links[from][to].packets);
        self.nodes.iter().any(Node::can_write)
            || packets.into_iter().any(|(_, it)| !matches!(it, Packet::Message(Message::Heartbeat(_))))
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
            let (sender, incarnation) = (NodeId(from as u64), self.nodes[to].machine.me().incarnation);
            for (_, packet) in packets.into_iter().filter(|(meant_for, _)| *meant_for == incarnation) {
                let input = match packet {
                    Packet::Hello(incarnation) => {
                        self.nodes[to].met[from] = Some(incarnation);
                        Input::Peer(sender, PeerEvent::Met(incarnation))
                    }
                    Packet::Message(message) => Input::Message(sender, message),
                };
                self.step(to, input)?;
            }
        }
        Ok(true)
    }

    fn fire_timers(&mut self, limit: Time) -> Result<bool, Violation> {
        let deadlines = self.nodes.each_ref().map(|it| it.machine.deadline().filter(|_| !it.paused));
        let next = deadlines.into_iter().flatten().min().filter(|next| *next < limit);
        (self.now, self.rounds) = (self.now.max(next.unwrap_or(limit)), 0);
        for node in NODES.into_iter().filter(|node| next.is_some() && deadlines[*node] == next) {
            self.step(node, Input::Tick)?;
        }
        Ok(next.is_some())
    }

    /// The view in which all of its members run and have greeted each other, if there is one.
    pub(super) fn serving(&self) -> Option<&View> {
        let served = |id: NodeId| {
            let node = &self.nodes[id.0 as usize];
            node.views().service().served().filter(|_| !node.paused)
        };
        let (leader, _) = self.checker.leader(true_time(self.now))?;
        served(leader).filter(|view| view.ids().all(|id| served(id) == Some(view)))
    }
}
