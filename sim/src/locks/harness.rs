//! A healthy cluster to run scripted scenarios on, with the checker watching.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_election::Election;
use entente_election::views::{self, Event as ViewEvent};
use entente_mutex_algos::locks::{Acquire, Event, Failure, Message, Request, Ticket};
use entente_mutex_algos::{Algorithm, Mode, Name};

use super::{Checker, Stack};
use crate::{Happening, Sim, Violation, demand};

pub(super) const LEASE: Duration = views::Config::DEFAULT_LEASE;
/// Long enough for a message to go twice round the largest ring in calm weather.
pub(super) const MOMENT: Duration = Duration::from_millis(40);

/// One wait, and the hold that follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ask {
    pub(super) node: NodeId,
    ticket: Ticket,
    name: &'static str,
}

pub(super) struct Harness<E: Election, A: Algorithm> {
    pub(super) sim: Sim<Stack<E, A>>,
    checker: Checker,
    tickets: u64,
    waiting: BTreeMap<Ticket, Ask>,
    /// The grants that no scenario has taken yet, oldest first.
    pub(super) granted: VecDeque<Ask>,
    pub(super) failed: Vec<Failure>,
    /// The Lamport time on each message that an algorithm has sent.
    pub(super) sent: Rc<RefCell<Vec<u64>>>,
    /// How many times a view has started at a node.
    pub(super) views: u64,
}

impl<E: Election, A: Algorithm> Harness<E, A> {
    pub(super) fn new(mut sim: Sim<Stack<E, A>>, checker: Checker) -> Self {
        let sent = Rc::new(RefCell::new(Vec::new()));
        let log = sent.clone();
        sim.tap(move |traffic| match traffic.message {
            views::Message::Service(_, Message::Algorithm(_, time, _) | Message::Answer(_, time, _))
                if !traffic.arrived =>
            {
                log.borrow_mut().push(*time);
            }
            _ => {}
        });
        let (waiting, granted, failed) = Default::default();
        // Above every ticket that was used under faults.
        Self { sim, checker, tickets: 1 << 32, waiting, granted, failed, sent, views: 0 }
    }

    /// The leader, and the other nodes in a random order.
    pub(super) fn leader_and_others(&mut self) -> (NodeId, Vec<NodeId>) {
        let mut others = self.sim.ids();
        let leader = self.checker.leader(self.sim.now()).map_or(others[0], |(id, _)| id);
        others.retain(|id| *id != leader);
        self.sim.rng().shuffle(&mut others);
        (leader, others)
    }

    pub(super) fn ask(&mut self, node: NodeId, name: &'static str, mode: Mode, priority: u8) -> Ask {
        self.tickets += 1;
        let ask = Ask { node, ticket: Ticket(self.tickets), name };
        let mut acquire = Acquire::new(ask.name(), ask.ticket);
        (acquire.mode, acquire.priority) = (mode, priority);
        self.waiting.insert(ask.ticket, ask);
        self.request(node, Request::Acquire(acquire));
        ask
    }

    /// Asks, and waits for the grant.
    pub(super) fn hold(&mut self, node: NodeId, name: &'static str, mode: Mode) -> Result<Ask, Violation> {
        let ask = self.ask(node, name, mode, 0);
        let granted = self.next_grant()?;
        demand!(granted == ask, "{granted:?} was granted in place of {ask:?}");
        Ok(ask)
    }

    pub(super) fn release(&mut self, ask: Ask) {
        self.waiting.remove(&ask.ticket);
        self.request(ask.node, Request::Release(ask.name(), ask.ticket));
    }

    fn request(&mut self, node: NodeId, request: Request) {
        self.sim.trace(format_args!("{node} is asked {request:?}"));
        self.checker.request(node, &request);
        self.sim.request(node, views::Request::Service(request));
    }

    pub(super) fn is_held(&self, ask: Ask) -> bool {
        self.checker.token(ask.node, ask.ticket, self.sim.now()).is_some()
    }

    pub(super) fn next_grant(&mut self) -> Result<Ask, Violation> {
        let limit = self.sim.now() + 5 * LEASE;
        loop {
            self.observe()?;
            if let Some(ask) = self.granted.pop_front() {
                return Ok(ask);
            }
            demand!(self.sim.step(limit), "not served: {:?}", self.waiting.values());
        }
    }

    /// Serves all that wait, each of which leaves at once, and says in which order.
    pub(super) fn serve_all(&mut self) -> Result<Vec<Ask>, Violation> {
        let mut order = Vec::new();
        while !(self.waiting.is_empty() && self.granted.is_empty()) {
            let ask = self.next_grant()?;
            self.release(ask);
            order.push(ask);
        }
        Ok(order)
    }

    pub(super) fn pass(&mut self, span: Duration) -> Result<(), Violation> {
        let limit = self.sim.now() + span;
        self.observe()?;
        while self.sim.step(limit) {
            self.observe()?;
        }
        Ok(())
    }

    fn observe(&mut self) -> Result<(), Violation> {
        while let Some((node, happening)) = self.sim.next_happening() {
            self.sim.trace(format_args!("{node}: {happening:?}"));
            self.checker.observe(self.sim.now(), node, &happening, |time| self.sim.true_time(node, time))?;
            match happening {
                Happening::Event(ViewEvent::Started(_)) => self.views += 1,
                Happening::Event(ViewEvent::Service(Event::Granted(ticket, _))) => {
                    self.granted.extend(self.waiting.remove(&ticket));
                }
                Happening::Event(ViewEvent::Service(Event::Failed(ticket, why))) => {
                    self.waiting.remove(&ticket);
                    self.failed.push(why);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Ask {
    fn name(self) -> Name {
        Name::new(self.name).expect("the name is short")
    }
}
