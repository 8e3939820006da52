//! Clients that lock, give up, hold and release at random.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::NodeId;
use entente_election::Election;
use entente_election::views::{Event as ViewEvent, Request as ViewRequest};
use entente_mutex_algos::locks::{Acquire, Event as LockEvent, Failure, Request, Ticket};
use entente_mutex_algos::{Algorithm, Mode, Name};

use super::{Checker, Event, Stack};
use crate::{Happening, Sim, Violation, Workload, demand};

/// A workload for [`torture`](crate::torture), judged by a [`Checker`].
///
/// Once all is healed it demands, in turn: one view of all the nodes; that everyone who waits is
/// served although others keep asking; and, when all have let go, that nothing is left over. From
/// the first of those on, no lease may lapse and no request may go unanswered. At no time may a request be
/// told that a name is in use when nobody else wanted it.
#[derive(Debug)]
pub struct Clients {
    checker: Checker,
    lease: Duration,
    nodes: usize,
    tickets: u64,
    clients: BTreeMap<(NodeId, Ticket), Client>,
    /// Nodes that have left gracefully, to be restarted.
    left: Vec<NodeId>,
    phase: Phase,
}

#[derive(Debug)]
struct Client {
    name: Name,
    holds_for: Duration,
    /// When it releases, or stops waiting.
    leaves_at: Option<Duration>,
    announces: bool,
    /// Another client has held its name, or waited for it, while it was there.
    has_rival: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Phase {
    Faults,
    /// The faults are over, but packets that they delayed may arrive until this true time.
    Settling(Duration),
    /// Every ticket up to this one must be served.
    Serving(Ticket),
    Draining,
}

const CLIENTS_PER_NODE: usize = 3;

impl Clients {
    /// For a cluster of `nodes` whose lease is `lease`.
    pub fn new(nodes: usize, lease: Duration) -> Self {
        let (checker, clients) = (Checker::default(), BTreeMap::new());
        Self { checker, lease, nodes, tickets: 0, clients, left: Vec::new(), phase: Phase::Faults }
    }

    /// The judge, to see how much it has seen.
    pub fn checker(&self) -> &Checker {
        &self.checker
    }

    fn ask<E: Election, A: Algorithm>(&mut self, sim: &mut Sim<Stack<E, A>>, node: NodeId, request: Request) {
        sim.trace(format_args!("{node} is asked {request:?}"));
        self.checker.request(node, &request);
        sim.request(node, ViewRequest::Service(request));
    }

    fn arrive<E: Election, A: Algorithm>(&mut self, sim: &mut Sim<Stack<E, A>>, node: NodeId) {
        let shares = sim.protocol(node).is_some_and(|it| it.service().algorithm().shares());
        let (now, lease, faulty, rng) = (sim.now(), self.lease, self.phase == Phase::Faults, sim.rng());
        self.tickets += 1;
        let text = match rng.number(0..=9) {
            0..=4 => "busy".to_owned(),
            5..=6 => "long".to_owned(),
            7..=8 => format!("rare-{}", rng.number(0..=5)),
            _ => format!("once-{}", self.tickets),
        };
        let longest = if text == "long" && faulty { 3 * lease } else { lease / 50 };
        let mut acquire = Acquire::new(Name::new(&text).expect("the name is short"), Ticket(self.tickets));
        if shares && rng.chance(0.4) {
            acquire.mode =
                rng.pick(&[Some(Mode::SHARED), Mode::permits(1, 3), Mode::permits(2, 3)]).expect("they fit");
        }
        acquire.priority = rng.number(0..=3) as u8;
        acquire.unless_busy = rng.chance(0.1);
        acquire.timeout =
            rng.chance(0.3).then(|| rng.pick(&[Duration::ZERO, lease / 500, lease / 20, lease]));
        acquire.announce = (acquire.mode.is_exclusive() && rng.chance(0.2)).then(|| "here".into());
        let rivals = self.clients.values_mut().filter(|other| other.name == acquire.name);
        let has_rival = rivals.map(|rival| rival.has_rival = true).count() > 0;
        let client = Client {
            has_rival,
            name: acquire.name.clone(),
            holds_for: rng.span(Duration::ZERO..=longest),
            leaves_at: rng.chance(0.1).then(|| now + rng.span(Duration::ZERO..=lease / 10)),
            announces: acquire.announce.is_some(),
        };
        self.clients.insert((node, acquire.ticket), client);
        self.ask(sim, node, Request::Acquire(acquire));
    }

    fn leftovers<E: Election, A: Algorithm>(&self, sim: &Sim<Stack<E, A>>) -> Option<String> {
        let all = || sim.ids().into_iter().filter_map(|id| Some((id, sim.protocol(id)?.service())));
        let cached: usize = all().map(|(_, locks)| locks.names()).sum();
        all().find_map(|(id, locks)| {
            let announced = ["busy", "long"].iter().find_map(|it| locks.announcement(&Name::new(it).ok()?));
            let kept = locks.algorithm().names();
            (locks.claims().count() > 0 || announced.is_some() || kept > cached).then(|| {
                format!(
                    "node {id} is not idle: it shows {announced:?}, and has {kept} names for {cached} cached"
                )
            })
        })
    }
}

impl<E: Election, A: Algorithm> Workload<Stack<E, A>> for Clients {
    fn act(&mut self, sim: &mut Sim<Stack<E, A>>) -> Duration {
        let is_done = |client: &Client| client.leaves_at.is_some_and(|at| at <= sim.now());
        let done = self.clients.iter().find(|((node, _), client)| is_done(client) && sim.is_awake(*node));
        let ids = sim.ids();
        if let Some((node, ticket)) = done.map(|(key, _)| *key)
            && let Some(client) = self.clients.remove(&(node, ticket))
        {
            self.ask(sim, node, Request::Release(client.name, ticket));
            return sim.rng().span(Duration::ZERO..=self.lease / 1000);
        }
        let node = sim.rng().pick(&ids);
        let has_room = self.clients.keys().filter(|(at, _)| *at == node).count() < CLIENTS_PER_NODE;
        if let Some(left) = self.left.pop() {
            sim.bounce(left);
        } else if sim.is_awake(node) && self.phase == Phase::Faults && sim.rng().chance(0.001) {
            sim.trace(format_args!("{node} leaves"));
            sim.request(node, ViewRequest::Leave);
            self.left.push(node);
        } else if sim.is_awake(node) && has_room && self.phase != Phase::Draining {
            self.arrive(sim, node);
        }
        // Bursts, so that requests cross on the way.
        let longest = self.lease / sim.rng().pick(&[1000, 1000, 10]);
        sim.rng().span(Duration::ZERO..=longest)
    }

    fn observe(
        &mut self,
        sim: &mut Sim<Stack<E, A>>,
        node: NodeId,
        happening: Happening<Event>,
    ) -> Result<(), Violation> {
        sim.trace(format_args!("{node}: {happening:?}"));
        self.checker.observe(sim.now(), node, &happening, |time| sim.true_time(node, time))?;
        match happening {
            Happening::Crashed => self.clients.retain(|(at, _), _| *at != node),
            Happening::Event(ViewEvent::Lapsed) => {
                let calm = matches!(self.phase, Phase::Serving(_) | Phase::Draining);
                demand!(!calm, "node {node} lost its lease in a healthy cluster");
            }
            Happening::Event(ViewEvent::Service(LockEvent::Granted(ticket, token))) => {
                if let Some(client) = self.clients.get_mut(&(node, ticket)) {
                    client.leaves_at = Some(sim.now() + client.holds_for);
                    let is_ahead = |it: &(_, _, &Name)| it.0 == node && it.1 < ticket && *it.2 == client.name;
                    let overtaken = self.checker.waiting().find(is_ahead);
                    demand!(overtaken.is_none(), "{ticket:?} overtook {overtaken:?} at its own node");
                    // If the view ended in the same step, the next one's recovery shows it.
                    let running = sim.protocol(node).map(|it| it.service()).filter(|it| it.is_running());
                    let shown = running.map(|it| it.announcement(&client.name).map(|it| it.token));
                    demand!(
                        !client.announces || shown.is_none_or(|it| it == Some(token)),
                        "{node} shows {shown:?}"
                    );
                }
            }
            Happening::Event(ViewEvent::Service(LockEvent::Failed(ticket, why))) => {
                let client = self.clients.remove(&(node, ticket));
                let is_true = match why {
                    Failure::Busy | Failure::TimedOut => client.as_ref().is_none_or(|it| it.has_rival),
                    Failure::NoAnswer => !matches!(self.phase, Phase::Serving(_) | Phase::Draining),
                    other => other == Failure::NoView,
                };
                demand!(is_true, "{ticket:?} failed with {why:?}, though it was {client:?}");
            }
            _ => {}
        }
        Ok(())
    }

    fn may_wipe(&self, node: NodeId) -> bool {
        self.checker.blank().iter().filter(|id| **id != node).count() < (self.nodes - 1) / 2
    }

    fn healed(&mut self, sim: &mut Sim<Stack<E, A>>) {
        self.phase = Phase::Settling(sim.now() + 2 * self.lease);
        for client in self.clients.values_mut() {
            client.holds_for = client.holds_for.min(self.lease / 50);
        }
    }

    fn unfinished(&mut self, sim: &Sim<Stack<E, A>>) -> Option<String> {
        match self.phase {
            Phase::Faults | Phase::Settling(_) => {
                let views: Vec<_> = sim.ids().into_iter().map(|id| sim.protocol(id)?.view()).collect();
                let whole = views
                    .iter()
                    .all(|it| *it == views[0] && it.is_some_and(|it| it.members().len() == views.len()));
                if whole && matches!(self.phase, Phase::Settling(until) if until <= sim.now()) {
                    self.phase = Phase::Serving(Ticket(self.tickets + 3 * self.nodes as u64));
                }
                Some(format!("the nodes are not all in one view: {views:?}"))
            }
            Phase::Serving(last) => {
                let starving = self.checker.waiting().find(|(_, ticket, _)| *ticket <= last);
                if starving.is_none() && self.tickets >= last.0 {
                    self.phase = Phase::Draining;
                }
                Some(format!("not served: {starving:?}"))
            }
            Phase::Draining if self.clients.is_empty() => self.leftovers(sim),
            Phase::Draining => Some(format!("not finished: {:?}", self.clients)),
        }
    }
}
