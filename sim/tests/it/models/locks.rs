//! `Locks` with each algorithm, given what views promise: every interleaving of requests, releases
//! and deliveries, with a view change at any point.
//!
//! A coordinated algorithm goes through view changes in another way, which `coordinator` explores.

use std::collections::VecDeque;

use entente_core::{Context, Effect, FencingToken, NodeId, Protocol, Service, Time, View};
use entente_mutex_algos::algorithms::RicartAgrawala;
use entente_mutex_algos::locks::{Acquire, Config, Event, Request, Ticket};
use entente_mutex_algos::{Algorithm, AnyAlgorithm, Locks, Mode, Name};
use entente_sim::{Violation, demand};

use super::explore::{NODES, Shared, World, explore, member, refute};

type Node = Locks<AnyAlgorithm>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
struct Bounds {
    /// How many times each node asks for the one name.
    entries: [u8; 3],
    /// How many waits may be given up.
    cancels: u8,
    /// Whether the view may change: to any two of the nodes, or to all under another leader.
    view_change: bool,
    /// Whether nodes 0 and 1 ask for shared holds.
    readers: bool,
    flaw: Option<Flaw>,
}

/// A breach of what views promise.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Flaw {
    Loss,
    Reordering,
    NoLapse,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Client {
    Idle,
    Waiting,
    Holding,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Cluster {
    /// What is left of them.
    bounds: Bounds,
    nodes: [Shared<Node>; 3],
    clients: [Client; 3],
    /// Sender, receiver and message, in that order and then oldest first.
    flying: Vec<(usize, usize, <Node as Protocol>::Message)>,
    last_token: Option<FencingToken>,
}

#[derive(Clone, Debug, PartialEq)]
enum Move {
    Ask(usize),
    Release(usize),
    Deliver { place: usize, from: usize, to: usize },
    Lose(usize),
    ChangeView { without: Option<usize> },
}

impl Cluster {
    fn new(algorithm: &AnyAlgorithm, config: Config, bounds: Bounds) -> Self {
        let view = View::new(1, NodeId(2), NODES.map(|node| member(node, 0)));
        let nodes = NODES.map(|_| Shared::new(Locks::bare(algorithm.clone(), config, view.clone())));
        let mut cluster =
            Self { bounds, nodes, clients: [Client::Idle; 3], flying: vec![], last_token: None };
        NODES.into_iter().try_for_each(|node| cluster.step(node, Node::start)).unwrap();
        cluster
    }

    fn mode(&self, node: usize) -> Mode {
        if self.bounds.readers && node < 2 { Mode::SHARED } else { Mode::EXCLUSIVE }
    }

    /// Steps a node, and hands it at once what it sends itself, as the driver does.
    fn step(
        &mut self,
        node: usize,
        step: impl FnOnce(&mut Node, &mut Context<'_, Node>),
    ) -> Result<(), Violation> {
        let (me, mut effects, mut tokens) = (member(node, 0), VecDeque::new(), Vec::new());
        self.nodes[node].change(|locks| {
            step(locks, &mut Context::new(me, Time::ZERO, &mut |effect| effects.push_back(effect)));
            while let Some(effect) = effects.pop_front() {
                match effect {
                    Effect::Send(to, message) if to == me.id => {
                        let sink = &mut |effect| effects.push_back(effect);
                        locks.on_message(to, message, &mut Context::new(me, Time::ZERO, sink));
                    }
                    Effect::Send(to, message) => self.flying.push((node, to.0 as usize, message)),
                    Effect::Emit(Event::Granted(_, token)) => tokens.push(token),
                    other => panic!("the model doesn't know of {other:?}"),
                }
            }
        });
        self.flying.sort_by_key(|(from, to, _)| (*from, *to));
        tokens.into_iter().try_for_each(|token| self.grant(node, token))
    }

    fn grant(&mut self, node: usize, token: FencingToken) -> Result<(), Violation> {
        demand!(self.clients[node] == Client::Waiting, "node {node} wasn't waiting");
        self.clients[node] = Client::Holding;
        let holders = NODES.into_iter().filter(|node| self.clients[*node] == Client::Holding);
        demand!(Mode::fit(holders.map(|node| self.mode(node))), "two holders at once");
        demand!(self.last_token < Some(token), "the token did not rise");
        if self.mode(node).is_exclusive() {
            self.last_token = Some(token);
        }
        Ok(())
    }

    /// Nodes suspend and resume one by one, but nothing reaches them in between, so this loses nothing.
    fn change_view(&mut self, without: Option<usize>) -> Result<(), Violation> {
        let members = || NODES.into_iter().filter(|node| Some(*node) != without);
        let leader = NodeId(if without.is_none_or(|node| node == 2) { 1 } else { 2 });
        let view = View::new(2, leader, members().map(|node| member(node, 0)));
        (self.bounds.view_change, self.last_token) = (false, FencingToken::new(1, FencingToken::MAX_TIME));
        NODES.into_iter().try_for_each(|node| self.step(node, Node::suspend))?;
        self.flying.clear();
        if let Some(node) = without.filter(|_| self.bounds.flaw != Some(Flaw::NoLapse)) {
            self.nodes[node] = Shared::new(Locks::new(AnyAlgorithm::default(), Config::default()));
            (self.clients[node], self.bounds.entries[node]) = (Client::Idle, 0);
        }
        members().try_for_each(|node| self.step(node, |locks, cx| locks.resume(&view, cx)))
    }

    fn judge_silence(&self) -> Result<(), Violation> {
        if self.flying.is_empty() && !self.clients.contains(&Client::Holding) {
            let is_stuck = |node: &usize| self.clients[*node] == Client::Waiting;
            let stuck = NODES.into_iter().filter(is_stuck).find(|node| self.nodes[*node].is_running());
            demand!(stuck.is_none(), "node {stuck:?} waits for a lock that nobody holds");
            let kept = |count: fn(&Node) -> usize| self.nodes.iter().any(|node| count(node) > 0);
            let leaks = !kept(Node::names) && kept(|it| it.algorithm().names());
            demand!(!leaks || self.bounds.flaw.is_some(), "an idle name is kept for ever");
        }
        Ok(())
    }
}

impl World for Cluster {
    type Move = Move;

    fn moves(&self) -> Vec<Move> {
        let Bounds { entries, cancels, view_change, flaw, .. } = self.bounds;
        let mut moves = Vec::new();
        for node in NODES {
            moves.extend(match self.clients[node] {
                Client::Idle => (entries[node] > 0).then_some(Move::Ask(node)),
                Client::Waiting => (cancels > 0).then_some(Move::Release(node)),
                Client::Holding => Some(Move::Release(node)),
            });
        }
        for (place, &(from, to, _)) in self.flying.iter().enumerate() {
            let is_first = self.flying[..place].last().is_none_or(|ahead| (ahead.0, ahead.1) != (from, to));
            let may_arrive = is_first || flaw == Some(Flaw::Reordering);
            moves.extend(may_arrive.then_some(Move::Deliver { place, from, to }));
            moves.extend((flaw == Some(Flaw::Loss)).then_some(Move::Lose(place)));
        }
        if view_change {
            moves.extend([None, Some(0), Some(1), Some(2)].map(|without| Move::ChangeView { without }));
        }
        moves
    }

    fn play(&mut self, step: &Move) -> Result<(), Violation> {
        // A node has one ticket at a time, so it can use the same number again.
        let (name, ticket) = (Name::new("x").unwrap(), Ticket(1));
        match *step {
            Move::Ask(node) => {
                self.bounds.entries[node] -= 1;
                self.clients[node] = Client::Waiting;
                let mut acquire = Acquire::new(name, ticket);
                (acquire.mode, acquire.priority) = (self.mode(node), node as u8);
                self.step(node, |locks, cx| locks.on_request(Request::Acquire(acquire), cx))?;
            }
            Move::Release(node) => {
                self.bounds.cancels -= u8::from(self.clients[node] == Client::Waiting);
                self.clients[node] = Client::Idle;
                self.step(node, |locks, cx| locks.on_request(Request::Release(name, ticket), cx))?;
            }
            Move::Deliver { place, from, to } => {
                let (.., message) = self.flying.remove(place);
                self.step(to, |locks, cx| locks.on_message(NodeId(from as u64), message, cx))?;
            }
            Move::Lose(place) => drop(self.flying.remove(place)),
            Move::ChangeView { without } => self.change_view(without)?,
        }
        self.judge_silence()
    }

    fn is_complete(&self) -> bool {
        self.last_token.is_some() && self.bounds.entries == [0; 3] && self.clients == [Client::Idle; 3]
    }
}

fn algorithms() -> Vec<AnyAlgorithm> {
    let options = [RicartAgrawala::new().by_priority(2), RicartAgrawala::new().keep_permissions()];
    AnyAlgorithm::NAMES.iter().map(|name| name.parse().unwrap()).chain(options.map(Into::into)).collect()
}

/// Each algorithm, with nodes that keep what they can and with nodes that give up all at once.
fn check(bounds: Bounds) {
    let fits =
        |it: &&AnyAlgorithm| (it.shares() || !bounds.readers) && !(it.is_coordinated() && bounds.view_change);
    for algorithm in algorithms().iter().filter(fits) {
        for kept in [0, 1] {
            let cluster = Cluster::new(algorithm, Config::default().cache(kept).linger(kept), bounds);
            explore((algorithm.name(), kept, bounds), cluster).unwrap();
        }
    }
}

#[test]
fn three_nodes_contend() {
    check(Bounds { entries: [1, 1, 1], ..Bounds::default() });
}

#[test]
fn two_nodes_contend_through_a_cancellation_and_a_view_change() {
    check(Bounds { entries: [1, 0, 1], cancels: 1, view_change: true, ..Bounds::default() });
}

#[test]
fn readers_and_a_writer_contend_through_a_cancellation() {
    check(Bounds { entries: [1, 1, 1], cancels: 1, readers: true, ..Bounds::default() });
}

#[test]
#[ignore = "takes minutes"]
fn three_nodes_contend_through_a_cancellation_and_a_view_change() {
    check(Bounds { entries: [1, 1, 1], cancels: 1, view_change: true, ..Bounds::default() });
}

#[test]
#[ignore = "takes minutes"]
fn nodes_come_back_for_more() {
    for entries in [[2, 1, 1], [0, 2, 2]] {
        check(Bounds { entries, ..Bounds::default() });
    }
}

#[test]
fn the_model_fails_when_what_the_algorithms_assume_is_false() {
    let flawed = |algorithm: &AnyAlgorithm, flaw, reason| {
        let (view_change, flaw) = (flaw == Flaw::NoLapse, Some(flaw));
        let bounds = Bounds { entries: [1, 1, 0], view_change, flaw, ..Bounds::default() };
        refute(algorithm.name(), Cluster::new(algorithm, Config::default(), bounds), reason);
    };
    for algorithm in algorithms() {
        flawed(&algorithm, Flaw::Loss, "waits for a lock that nobody holds");
        if !algorithm.is_coordinated() {
            flawed(&algorithm, Flaw::NoLapse, "two holders at once");
        }
    }
    flawed(&"lamport".parse().unwrap(), Flaw::Reordering, "");
}
