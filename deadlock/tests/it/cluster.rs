//! Edge chasing beside the real cluster locks, in one protocol that lends it the lock table for each step.

use std::time::Duration;

use entente_core::{Context, Effect, Incarnation, Member, Never, NodeId, Protocol, View};
use entente_deadlock::chase::{self, Blocker, EdgeChasing, Host, Probes, Verdict, Waiter};
use entente_deadlock::{Standing, Victim};
use entente_mutex_algos::algorithms::Centralized;
use entente_mutex_algos::locks::{self, Acquire, Claim, Config, Ticket};
use entente_mutex_algos::{Locks, Mode, Name};
use entente_sim::{Happening, Sim};

type Table = Locks<Centralized>;
type Owner = (NodeId, u64);
type Want = (Name, Mode);
type Chasing<'a> = EdgeChasing<Sight<'a>, &'a mut Probes<Owner, Want>>;

struct Sight<'a>(NodeId, &'a Table);

impl Host for Sight<'_> {
    type Owner = Owner;
    type Resource = Want;

    fn waits(&self, owner: &Owner) -> Vec<Waiter<Owner, Want>> {
        let waiter = |Claim { name, ticket, mode, .. }: Claim<'_>| {
            let waiter = Waiter::new(ticket.0, *owner, (name.clone(), mode), Standing::new(owner.0.0));
            waiter.anywhere().units(mode.units().into(), mode.limit().into())
        };
        let its = self.1.claims().filter(|claim| owner.0 == self.0 && claim.owner == Some(owner.1));
        its.filter(|claim| claim.token.is_none()).map(waiter).collect()
    }

    fn blockers(&self, waiter: &Waiter<Owner, Want>, node: NodeId) -> Vec<Blocker<Owner>> {
        let (name, mode) = &waiter.resource;
        let blocker = |claim: Claim<'_>| {
            let units = if Mode::fit([claim.mode, *mode]) { claim.mode.units().into() } else { u64::MAX };
            let blocker = Blocker::new((self.0, claim.owner?), claim.ticket.0).units(units);
            match claim.token {
                _ if *mode == Mode::SHARED && claim.mode == Mode::SHARED => None,
                Some(_) => Some(blocker),
                // Whatever stops those ahead of an exclusive wait stops it too.
                None if mode.is_exclusive() => None,
                None if node == self.0 => (claim.ticket.0 < waiter.id).then_some(blocker),
                None => Some(blocker.perhaps()),
            }
        };
        self.1.claims_on(name).filter_map(blocker).collect()
    }
}

struct Node {
    locks: Table,
    probes: Probes<Owner, Want>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
enum Either<L, C> {
    Locks(L),
    Chase(C),
}

impl Node {
    fn lock(&mut self, cx: &mut Context<'_, Self>, step: impl FnOnce(&mut Table, &mut Context<'_, Table>)) {
        let lift = |e: Effect<Table>| e.lift(Either::Locks, |e| Some(Either::Locks(e)), |r| r, Either::Locks);
        cx.nest(lift, |cx| step(&mut self.locks, cx));
    }

    fn chase<'a>(
        &'a mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(&mut Chasing<'a>, &mut Context<'_, Chasing<'a>>),
    ) {
        let mut chasing = EdgeChasing::new(&mut self.probes, Sight(cx.id(), &self.locks));
        let lift =
            |e: Effect<Chasing<'a>>| e.lift(Either::Chase, |e| Some(Either::Chase(e)), |r| r, Either::Chase);
        cx.nest(lift, |cx| step(&mut chasing, cx));
    }
}

impl Protocol for Node {
    type Message = Either<<Table as Protocol>::Message, chase::Message<Owner, Want>>;
    type Request = locks::Request;
    type Event = Either<locks::Event, Verdict<Owner, Want>>;
    type Record = Never;
    type Timer = Either<locks::Timer, chase::Tick>;

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        self.lock(cx, |locks, cx| locks.start(cx));
        self.chase(cx, |chase, cx| {
            chase.on_request(chase::Request::Members([1, 2, 3].map(NodeId).into()), cx)
        });
    }

    /// Each node has one owner, number 0, which waits for one thing at a time.
    fn on_request(&mut self, request: locks::Request, cx: &mut Context<'_, Self>) {
        self.lock(cx, |locks, cx| locks.on_request(request, cx));
        if self.locks.claims().any(|claim| claim.token.is_some()) {
            self.chase(cx, |chase, cx| chase.on_request(chase::Request::Blocked((cx.id(), 0)), cx));
        }
    }

    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>) {
        match message {
            Either::Locks(message) => self.lock(cx, |locks, cx| locks.on_message(from, message, cx)),
            Either::Chase(message) => self.chase(cx, |chase, cx| chase.on_message(from, message, cx)),
        }
    }

    fn on_timer(&mut self, timer: Self::Timer, cx: &mut Context<'_, Self>) {
        match timer {
            Either::Locks(timer) => self.lock(cx, |locks, cx| locks.on_timer(timer, cx)),
            Either::Chase(timer) => self.chase(cx, |chase, cx| chase.on_timer(timer, cx)),
        }
    }
}

/// Makes the requests in turn. Returns the nodes on each cycle that is reported within `patience`.
fn cycles(requests: &[(u64, &str, Mode)], patience: Duration) -> Vec<Vec<u64>> {
    let view =
        View::new(1, NodeId(1), [1, 2, 3].map(|id| Member { id: NodeId(id), incarnation: Incarnation(0) }));
    let mut sim = Sim::new(0, 1..=3, move |_| Node {
        locks: Locks::bare(Centralized::new(), Config::default(), view.clone()),
        probes: Probes::new(Victim::Youngest),
    });
    sim.start_all();
    for (ticket, &(node, name, mode)) in (1..).zip(requests) {
        sim.run_for(Duration::from_secs(1));
        let mut acquire = Acquire::new(Name::new(name).unwrap(), Ticket(ticket));
        (acquire.mode, acquire.owner) = (mode, Some(0));
        sim.request(node, locks::Request::Acquire(acquire));
    }
    sim.run_for(patience);
    let cycle = |(_, happening): (_, Happening<<Node as Protocol>::Event>)| match happening {
        Happening::Event(Either::Chase(verdict)) => {
            Some(verdict.deadlock.waits().iter().map(|wait| wait.owner.0.0).collect())
        }
        _ => None,
    };
    std::iter::from_fn(|| sim.next_happening()).filter_map(cycle).collect()
}

const WRITE: Mode = Mode::EXCLUSIVE;
const READ: Mode = Mode::SHARED;
const PERMIT: Mode = Mode::permits(1, 2).unwrap();
const SOON: Duration = Duration::from_millis(50);
const LATER: Duration = Duration::from_secs(5);

#[test]
fn two_locks_in_opposite_order_have_one_victim() {
    let requests = [(2, "x", WRITE), (3, "y", WRITE), (2, "y", WRITE), (3, "x", READ)];
    assert_eq!([SOON, LATER].map(|patience| cycles(&requests, patience)), [[[3, 2]]; 2]);
}

#[test]
fn a_reader_behind_another_node_s_writer_is_found() {
    let requests = [(1, "x", READ), (2, "y", WRITE), (1, "y", WRITE), (3, "x", WRITE), (2, "x", READ)];
    assert_eq!(cycles(&requests, LATER), [[3, 1, 2]]);
}

#[test]
fn a_semaphore_is_deadlocked_only_with_its_last_holder() {
    let requests = [
        (1, "x", WRITE),
        (2, "s", PERMIT),
        (3, "s", PERMIT),
        (1, "s", PERMIT),
        (2, "x", WRITE),
        (3, "x", WRITE),
    ];
    assert!(cycles(&requests[..5], LATER).is_empty());
    assert_eq!(cycles(&requests, SOON), [[3, 1]]);
}
