//! `Locks` under a coordinator, given what views promise a coordinated service: every interleaving of
//! requests, releases and deliveries, with a few faults at any point.
//!
//! Node 0 is a client, node 1 a member, and node 2 the first coordinator. What views do about a fault takes
//! several moves, one at each node, and anything may happen between them.

mod views;

use std::collections::VecDeque;

use entente_core::{
    Context, Effect, FencingToken, Incarnation, Member, NodeId, Protocol, Service, SessionEvent, Time,
};
use entente_mutex_algos::algorithms::Centralized;
use entente_mutex_algos::locks::{Acquire, Config, Event, Request, Ticket};
use entente_mutex_algos::{Algorithm, Locks, Mode, Name};
use entente_sim::{Violation, demand};

use super::explore::{NODES, Shared, World, explore, refute};

type Stack = Locks<Centralized>;

const CLIENT: usize = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
struct Bounds {
    /// How many times each node asks for the one name.
    entries: [u8; 3],
    /// How many waits may be given up.
    cancels: u8,
    faults: u8,
    /// Whether nodes 0 and 1 ask for shared holds.
    readers: bool,
    /// Whether holders announce something, which the client observes.
    announces: bool,
    config: Config,
    flaw: Option<Flaw>,
}

/// A breach of what views promise.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Flaw {
    /// Neither end is told of a gap.
    SilentGap,
    /// A node's names are freed while its lease goes on.
    NoLapse,
    /// A new coordinator isn't told of the client.
    ForgottenSession,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum User {
    Idle,
    Waiting,
    Holding(FencingToken),
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Node {
    me: Member,
    locks: Shared<Stack>,
    user: User,
    /// The coordinator that it runs under, unless it is suspended.
    follows: Option<usize>,
    /// Whether it has yet to start in the newest view.
    is_behind: bool,
    /// The incarnation of it that the coordinator serves, if any.
    served: Option<Member>,
    /// Whether the lease under which it is served is over.
    has_lapsed: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Cluster {
    /// What is left of them.
    bounds: Bounds,
    nodes: [Node; 3],
    leader: usize,
    epoch: u64,
    /// Whether the coordinator has been told which sessions it inherits.
    has_inherited: bool,
    /// Sender, receiver and message, in that order and then oldest first. `None` tells of a gap.
    flying: Vec<(usize, usize, Option<<Stack as Protocol>::Message>)>,
    last_token: Option<FencingToken>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    Ask(usize),
    Release(usize),
    Deliver(usize, usize),
    Fault(Fault),
    /// The coordinator learns that the node's lease is over: its session has ended, or a view drops it.
    Dismiss(usize),
    /// The coordinator opens a session for the node, or starts in a view that takes it back.
    Admit(usize),
    /// The node starts in the newest view, or under the newest coordinator.
    Start(usize),
    Inherit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// A new view with the same members, in the same tenure.
    ChangeView,
    /// What is on its way from one node to another is lost. The sender is told now, and the receiver later.
    Gap(usize, usize),
    Lapse(usize),
    Restart(usize),
    /// Node 1 takes over. The old coordinator keeps its lease, or else is left out.
    NewCoordinator {
        old_stays: bool,
    },
}

fn name() -> Name {
    Name::new("x").unwrap()
}

impl Cluster {
    fn new(bounds: Bounds) -> Self {
        let nodes = NODES.map(|node| {
            let id = if node == CLIENT { NodeId::client(0) } else { NodeId(node as u64) };
            let me = Member { id, incarnation: Incarnation(0) };
            let locks = Shared::new(Locks::new(Centralized::new(), bounds.config));
            let (user, served) = (User::Idle, Some(me));
            Node { me, locks, user, follows: None, is_behind: true, served, has_lapsed: false }
        });
        let (flying, last_token) = (Vec::new(), None);
        let mut cluster =
            Self { bounds, nodes, leader: 2, epoch: 1, has_inherited: false, flying, last_token };
        NODES.into_iter().try_for_each(|node| cluster.step(node, Stack::start)).unwrap();
        if bounds.announces {
            cluster.request(CLIENT, Request::Observe(name(), Ticket(0))).unwrap();
        }
        cluster.bounds.flaw = None;
        [Move::Start(2), Move::Inherit, Move::Start(1), Move::Start(CLIENT)]
            .iter()
            .try_for_each(|step| cluster.play(step))
            .unwrap();
        while let Some(&(from, to, _)) = cluster.flying.first() {
            cluster.deliver(from, to).unwrap();
        }
        Self { bounds, ..cluster }
    }

    fn mode(&self, node: usize) -> Mode {
        if self.bounds.readers && node < 2 { Mode::SHARED } else { Mode::EXCLUSIVE }
    }

    /// Steps a node, and hands it at once what it sends itself, as the driver does.
    fn step(
        &mut self,
        node: usize,
        step: impl FnOnce(&mut Stack, &mut Context<'_, Stack>),
    ) -> Result<(), Violation> {
        let (me, mut effects) = (self.nodes[node].me, VecDeque::new());
        let (is_running, mut sent, mut tokens) = (self.nodes[node].follows.is_some(), Vec::new(), Vec::new());
        self.nodes[node].locks.change(|locks| {
            step(locks, &mut Context::new(me, Time::ZERO, &mut |effect| effects.push_back(effect)));
            while let Some(effect) = effects.pop_front() {
                match effect {
                    Effect::Send(..) if !is_running => {}
                    Effect::Send(to, message) if to == me.id => {
                        let sink = &mut |effect| effects.push_back(effect);
                        locks.on_message(to, message, &mut Context::new(me, Time::ZERO, sink));
                    }
                    Effect::Send(to, message) => sent.push((to, message)),
                    Effect::Emit(Event::Granted(_, token)) => tokens.push(token),
                    Effect::Emit(Event::Announced(..) | Event::Observed(_)) => {}
                    other => panic!("the model doesn't know of {other:?}"),
                }
            }
        });
        for (to, message) in sent {
            let to = if to.is_client() { CLIENT } else { to.0 as usize };
            if node != self.leader || self.nodes[to].served.is_some() {
                self.flying.push((node, to, Some(message)));
            }
        }
        self.flying.sort_by_key(|(from, to, _)| (*from, *to));
        tokens.into_iter().try_for_each(|token| self.grant(node, token))
    }

    fn request(&mut self, node: usize, request: Request) -> Result<(), Violation> {
        self.step(node, |locks, cx| locks.on_request(request, cx))
    }

    fn tell_coordinator(&mut self, event: SessionEvent) -> Result<(), Violation> {
        self.step(self.leader, |locks, cx| locks.on_session(event, cx))
    }

    fn holders(&self) -> impl Iterator<Item = usize> {
        NODES.into_iter().filter(|node| matches!(self.nodes[*node].user, User::Holding(_)))
    }

    fn grant(&mut self, node: usize, token: FencingToken) -> Result<(), Violation> {
        demand!(self.nodes[node].user == User::Waiting, "node {node} wasn't waiting");
        self.nodes[node].user = User::Holding(token);
        demand!(Mode::fit(self.holders().map(|node| self.mode(node))), "two holders at once");
        demand!(self.last_token < Some(token) || self.bounds.flaw.is_some(), "the token did not rise");
        demand!(token.epoch() <= self.epoch, "the token is of an epoch that is yet to come");
        if self.mode(node).is_exclusive() {
            self.last_token = Some(token);
        }
        Ok(())
    }

    fn judge_silence(&self) -> Result<(), Violation> {
        let seeks_two_holders = self.bounds.flaw.is_some_and(|flaw| flaw != Flaw::SilentGap);
        if seeks_two_holders || !self.flying.is_empty() || self.owed().next().is_some() {
            return Ok(());
        }
        let served = || self.nodes.iter().filter(|node| node.served.is_some());
        let held = self.nodes.iter().find_map(|node| match node.user {
            User::Holding(token) => Some(token),
            _ => None,
        });
        for Node { me, locks, user, .. } in served() {
            demand!(locks.is_running(), "{} is never served again", me.id);
            demand!(*user != User::Waiting || held.is_some(), "{} waits for a lock that nobody holds", me.id);
            let announced = locks.announcement(&name()).map(|it| it.token);
            demand!(!self.bounds.announces || announced == held, "{} has a stale announcement", me.id);
        }
        let is_kept = self.nodes.iter().any(|node| node.locks.algorithm().names() > 0);
        let leaks = is_kept && served().all(|node| node.locks.names() == 0);
        demand!(!leaks || self.bounds.flaw.is_some(), "an idle name is kept for ever");
        Ok(())
    }
}

impl World for Cluster {
    type Move = Move;

    fn moves(&self) -> Vec<Move> {
        let (mut moves, leader): (Vec<_>, _) = (self.owed().collect(), self.leader);
        let mut faults = vec![Fault::ChangeView, Fault::Restart(3 - leader)];
        for (node, it) in self.nodes.iter().enumerate() {
            moves.extend(match it.user {
                User::Idle => (self.bounds.entries[node] > 0).then_some(Move::Ask(node)),
                User::Waiting => (self.bounds.cancels > 0).then_some(Move::Release(node)),
                User::Holding(_) => Some(Move::Release(node)),
            });
            if it.served.is_none() && (node != CLIENT || self.has_inherited) {
                moves.push(Move::Admit(node));
                // A member may start in the view that takes it back, and the coordinator only in the next.
                moves.extend((node != CLIENT && it.follows.is_none()).then_some(Move::Start(node)));
            }
            if node != leader && it.follows.is_some() {
                faults.extend([Fault::Lapse(node), Fault::Gap(node, leader), Fault::Gap(leader, node)]);
            }
        }
        if leader == 2 {
            faults.extend([false, true].map(|old_stays| Fault::NewCoordinator { old_stays }));
        }
        moves.extend(self.flying.iter().map(|it| Move::Deliver(it.0, it.1)));
        moves.dedup();
        moves.extend(faults.into_iter().filter(|_| self.bounds.faults > 0).map(Move::Fault));
        moves
    }

    fn play(&mut self, step: &Move) -> Result<(), Violation> {
        // A node has one ticket at a time, so it can use the same number again.
        let (ticket, client) = (Ticket(1), self.nodes[CLIENT].me.id);
        match *step {
            Move::Ask(node) => {
                self.bounds.entries[node] -= 1;
                self.nodes[node].user = User::Waiting;
                let mut acquire = Acquire::new(name(), ticket);
                (acquire.mode, acquire.announce) =
                    (self.mode(node), self.bounds.announces.then(|| "".into()));
                self.request(node, Request::Acquire(acquire))?;
            }
            Move::Release(node) => {
                self.bounds.cancels -= u8::from(self.nodes[node].user == User::Waiting);
                self.nodes[node].user = User::Idle;
                self.request(node, Request::Release(name(), ticket))?;
            }
            Move::Deliver(from, to) => self.deliver(from, to)?,
            Move::Fault(fault) => {
                self.bounds.faults -= 1;
                self.strike(fault)?;
            }
            Move::Dismiss(node) | Move::Admit(node) => {
                let (it, admits) = (&mut self.nodes[node], *step == Move::Admit(node));
                (it.served, it.has_lapsed) = (admits.then_some(it.me), false);
                match (node, admits) {
                    (CLIENT, true) => self.tell_coordinator(SessionEvent::Opened(client))?,
                    (CLIENT, false) => self.tell_coordinator(SessionEvent::Ended(client))?,
                    _ => self.change_view()?,
                }
            }
            Move::Start(node) => self.start(node)?,
            Move::Inherit => {
                self.has_inherited = true;
                if self.bounds.flaw == Some(Flaw::ForgottenSession) {
                    self.nodes[CLIENT].served = None;
                }
                let clients = self.nodes[CLIENT].served.iter().map(|it| it.id).collect();
                self.tell_coordinator(SessionEvent::Inherited(clients))?;
            }
        }
        self.judge_silence()
    }

    fn is_complete(&self) -> bool {
        let Bounds { entries, faults, .. } = self.bounds;
        let are_idle = self.nodes.iter().all(|node| node.user == User::Idle);
        self.last_token.is_some() && entries == [0; 3] && faults == 0 && are_idle
    }
}

fn check(bounds: Bounds) {
    let Bounds { entries, cancels, faults, readers, announces, .. } = bounds;
    explore((entries, cancels, faults, readers, announces), Cluster::new(bounds)).unwrap();
}

#[test]
fn the_client_and_a_member_contend_through_a_fault_with_no_cache() {
    check(Bounds { entries: [1, 1, 0], faults: 1, config: Config::default().cache(0), ..Bounds::default() });
}

#[test]
fn a_node_grants_from_its_cache_through_a_fault() {
    for entries in [[2, 1, 0], [0, 2, 1]] {
        check(Bounds { entries, faults: 1, config: Config::default().pass_over(1), ..Bounds::default() });
    }
}

#[test]
fn a_reader_and_a_writer_contend_through_a_cancellation_and_a_fault() {
    check(Bounds { entries: [1, 0, 1], cancels: 1, faults: 1, readers: true, ..Bounds::default() });
}

#[test]
fn announcements_follow_the_holder_through_a_fault() {
    for entries in [[1, 0, 0], [0, 1, 0]] {
        check(Bounds { entries, faults: 1, announces: true, ..Bounds::default() });
    }
}

#[test]
#[ignore = "takes minutes"]
fn two_nodes_contend_through_two_faults() {
    for entries in [[1, 0, 1], [1, 1, 0], [0, 1, 1]] {
        check(Bounds { entries, faults: 2, ..Bounds::default() });
    }
}

#[test]
#[ignore = "takes minutes"]
fn three_nodes_contend_through_a_fault() {
    for readers in [false, true] {
        check(Bounds { entries: [1, 1, 1], faults: 1, readers, ..Bounds::default() });
    }
    check(Bounds { entries: [1, 1, 0], faults: 1, announces: true, ..Bounds::default() });
}

#[test]
fn the_model_fails_when_what_a_coordinator_assumes_is_false() {
    for (flaw, reason) in [
        (Flaw::SilentGap, "waits for a lock that nobody holds"),
        (Flaw::NoLapse, "two holders at once"),
        (Flaw::ForgottenSession, "two holders at once"),
    ] {
        let bounds = Bounds { entries: [1, 1, 0], faults: 1, flaw: Some(flaw), ..Bounds::default() };
        refute(flaw, Cluster::new(bounds), reason);
    }
}
