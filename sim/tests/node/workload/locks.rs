//! Tasks that take locks and permits, give up on them, and hold them.

use std::rc::Rc;
use std::time::Duration;

use entente::mutex_algos::Mode;
use entente::{Error, FencingToken, Guard, Node, NodeId, Owner};
use entente_sim::{Violation, now, rng, sleep, timeout};

use super::elections;
use crate::checks::{Hold, Validity};
use crate::plan::LEASE;
use crate::scenario::Scenario;

/// Names that are seldom wanted, so that they stay in a cache for a while.
const CACHED: [&str; 3] = ["cached 1", "cached 2", "cached 3"];

/// A guard that the checker knows of, until this is dropped.
pub(crate) struct Held<'a> {
    scenario: &'a Scenario,
    node: NodeId,
    number: u64,
    /// Owns the guard, and says how long it stays valid.
    remaining: Rc<dyn Fn() -> Duration>,
}

impl<'a> Held<'a> {
    pub(crate) fn new(
        scenario: &'a Scenario,
        node: &Node,
        (name, mode, token): (&str, Mode, FencingToken),
        remaining: impl Fn() -> Duration + 'static,
    ) -> Self {
        if !is_served(scenario, node) {
            scenario.cluster.fail(Violation::new(format!("a peer algorithm granted {name} to a client")));
        }
        let (node, remaining) = (node.id(), Rc::new(remaining));
        let asked = remaining.clone();
        let validity = Validity::Ask(Box::new(move || !asked().is_zero()));
        scenario.cluster.trace(format_args!("holds {name} as {mode:?} with token {token}"));
        let granted = scenario
            .locks
            .borrow_mut()
            .granted(now(), Hold { node, name: name.into(), mode, token, validity });
        let number = granted.inspect_err(|violation| scenario.cluster.fail(violation.clone())).unwrap_or(0);
        Self { scenario, node, number, remaining }
    }

    fn of(scenario: &'a Scenario, node: &Node, mode: Mode, guard: Guard) -> Self {
        let (name, token) = (guard.name().to_owned(), guard.token());
        Self::new(scenario, node, (&name, mode, token), move || guard.remaining())
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut checker = self.scenario.locks.borrow_mut();
        match self.scenario.cluster.try_node(self.node) {
            Some(_) => checker.released(self.number),
            // The node's clock may be 1% fast.
            None => checker.crashed(self.number, now() + (self.remaining)().mul_f64(0.99)),
        }
    }
}

pub(super) async fn lock_at_random(scenario: &Scenario, node: &Node) {
    let (mut rng, shares) = (rng(), scenario.plan.settings.is_centralized());
    let is_long = rng.chance(0.15) && now() < scenario.heals_at.get();
    let (name, longest) = if is_long { ("long", 2 * LEASE) } else { ("busy", LEASE / 50) };
    let (mut request, mode) = match rng.number(0..=11) {
        0 => return lock_two(scenario, node).await,
        1 => return elections::campaign(scenario, node).await,
        2 if shares => (node.request(name).shared(), Mode::SHARED),
        3 if shares => (node.semaphore("pool", 3).request(2), Mode::permits(2, 3).unwrap()),
        4 => return lock_often(scenario, node).await,
        5 => return elections::ask_who_leads(scenario, node).await,
        _ => (node.request(name), Mode::EXCLUSIVE),
    };
    match rng.number(0..=9) {
        0 => request = request.unless_busy(),
        1..4 => request = request.timeout(rng.pick(&[Duration::ZERO, LEASE / 20, LEASE])),
        _ => {}
    }
    let gives_up_after = if rng.chance(0.1) { rng.span(Duration::ZERO..=LEASE / 100) } else { Duration::MAX };
    match timeout(gives_up_after, request).await {
        Ok(Ok(guard)) => {
            let _held = Held::of(scenario, node, mode, guard);
            sleep(rng.span(Duration::ZERO..=longest)).await;
        }
        Ok(Err(error)) => excuse(scenario, node, error),
        Err(_) => {}
    }
}

/// Takes two locks in either order, so that owners deadlock and one of them must give way.
async fn lock_two(scenario: &Scenario, node: &Node) {
    let (owner, mut names, mut held) = (node.owner(), ["left", "right"], Vec::new());
    rng().shuffle(&mut names);
    for name in names {
        let Some(guard) = lock_for(scenario, node, &owner, name).await else { return };
        held.push(guard);
        sleep(LEASE / 20).await;
    }
}

/// Takes a lock for an owner, unless it has it already. It gives `None` if the owner must give up.
pub(super) async fn lock_for<'a>(
    scenario: &'a Scenario,
    node: &Node,
    owner: &Owner,
    name: &str,
) -> Option<Option<Held<'a>>> {
    match owner.lock_async(name).await {
        Ok(guard) => return Some(Some(Held::of(scenario, node, Mode::EXCLUSIVE, guard))),
        Err(Error::AlreadyHeld { .. }) => return Some(None),
        Err(Error::Deadlock(_)) => {}
        Err(error) => excuse(scenario, node, error),
    }
    None
}

/// Takes a lock again and again, mostly from this node's cache, and so with tokens that no other node has seen.
async fn lock_often(scenario: &Scenario, node: &Node) {
    let (name, times) = (rng().pick(&CACHED), rng().pick(&[2, 2, 10, 200]));
    for _ in 0..times {
        match node.lock_async(name).await {
            Ok(guard) => drop(Held::of(scenario, node, Mode::EXCLUSIVE, guard)),
            Err(error) => return excuse(scenario, node, error),
        }
    }
}

/// Holds the cluster's leadership whenever this node has it.
pub(super) async fn lead(scenario: &Scenario, node: &Node) {
    while let Ok(leadership) = node.lead_async().await {
        let (lost, what) = (leadership.lost(), ("the leadership", Mode::EXCLUSIVE, leadership.token()));
        let _held = Held::new(scenario, node, what, move || leadership.remaining());
        lost.await;
        sleep(LEASE / 1000).await;
    }
}

/// Waits for a lock and releases it. It must be granted, or else refused because the algorithm serves no clients.
pub(crate) async fn lock_once(scenario: &Scenario, node: &Node, name: &str) {
    match node.lock_async(name).await {
        Ok(guard) => drop(Held::of(scenario, node, Mode::EXCLUSIVE, guard)),
        Err(Error::Unsupported { .. }) if !is_served(scenario, node) => {}
        Err(error) => scenario.cluster.fail(scenario.violation(format_args!("node {}: {error}", node.id()))),
    }
}

/// Takes each name that any task uses, all to itself.
pub(crate) async fn lock_every_name(scenario: &Scenario, node: &Node) {
    for name in ["busy", "long", "left", "right"].into_iter().chain(CACHED) {
        lock_once(scenario, node, name).await;
    }
    if scenario.plan.settings.is_centralized() {
        let all = node.semaphore("pool", 3).request(3).await;
        scenario.must(all.map(drop).map_err(Violation::from));
    }
}

pub(crate) fn is_served(scenario: &Scenario, node: &Node) -> bool {
    !node.is_client() || scenario.plan.settings.is_centralized()
}

/// Fails the run unless a wait may end with this error.
pub(crate) fn excuse(scenario: &Scenario, node: &Node, error: Error) {
    match error {
        Error::Busy { .. } | Error::Timeout { .. } if is_served(scenario, node) => {}
        Error::Unsupported { .. } if !is_served(scenario, node) => {}
        Error::NoMajority { .. } | Error::NoLeader | Error::Removed | Error::Storage(_) => {}
        other => {
            scenario.cluster.fail(Violation::new(format!("a wait on node {} failed: {other}", node.id())))
        }
    }
}
