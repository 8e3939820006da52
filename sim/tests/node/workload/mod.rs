//! The tasks that run on every member and every client.

mod database;
mod elections;
mod locks;
mod replicated;
mod transactions;

use std::rc::Rc;
use std::time::Duration;

use entente::txn::Error as TxnError;
use entente::{Error, Node, Outcome};
use entente_sim::{rng, sleep};

pub(crate) use self::database::Database;
pub(crate) use self::elections::POST;
pub(crate) use self::locks::{Held, excuse, is_served, lock_every_name, lock_once};
pub(crate) use self::transactions::{Op, ask, kinds, transact, update};
use crate::clients::IDLE_SPELL;
use crate::plan::{LEASE, Role};
use crate::scenario::Scenario;

/// Starts a node's tasks, and [attends](attend) to it.
pub(crate) async fn serve(scenario: Rc<Scenario>, node: Node, role: Role) {
    for work in choose_work(&scenario, &node) {
        let shared = scenario.clone();
        scenario.cluster.spawn(node.id(), async move |node| work.run(&shared, &node, role).await);
    }
    attend(&scenario, &node).await;
}

/// Takes note of a node that has started, and checks that it stops only for a good reason.
pub(crate) async fn attend(scenario: &Scenario, node: &Node) {
    let id = node.id();
    if node.is_client() {
        scenario.clients.borrow_mut().insert(id);
    }
    match node.stopped().await {
        Error::Storage(error) if error.to_string().contains("no storage space") => {}
        // If it was not meant to be removed, it is missed once the cluster has healed.
        Error::Removed if !node.is_client() => {}
        Error::Invalid(why) if why.contains("founded again") && scenario.members.borrow().is_empty() => {}
        why => scenario.cluster.fail(scenario.violation(format_args!("node {id} stopped: {why}"))),
    }
}

/// A member does everything. A client picks some things, so that some hold and want nothing for a while.
fn choose_work(scenario: &Scenario, node: &Node) -> Vec<Work> {
    use Work::*;
    let mut rng = rng();
    let mut work = match node.is_client() {
        false if scenario.plan.is_busy => vec![Lock, Lock, Transact, Transact, Lead, Observe],
        false => vec![Lock, Transact, Lead, Observe],
        true if !scenario.plan.settings.is_centralized() => vec![Lock, Observe],
        true => rng.pick(&[&[Lock, Lock, Observe][..], &[Lock, Observe], &[Lock], &[LockAndIdle]]).to_vec(),
    };
    if scenario.cluster.machine_of(node.id()).is_some_and(|machine| scenario.uses_replica(machine)) {
        work.extend([Register, Watch]);
        work.extend(node.is_client().then_some(Transact));
    }
    work
}

/// What one task does until the work ends.
#[derive(Clone, Copy)]
enum Work {
    Lock,
    /// Takes a few locks, and then none for about as long as it takes a session to close.
    LockAndIdle,
    Transact,
    Register,
    Lead,
    Observe,
    Watch,
}

impl Work {
    async fn run(self, scenario: &Scenario, node: &Node, role: Role) {
        while scenario.is_working.get() {
            match self {
                Self::Lock => locks::lock_at_random(scenario, node).await,
                Self::LockAndIdle => {
                    locks::lock_at_random(scenario, node).await;
                    if rng().chance(0.5) {
                        sleep(rng().span(IDLE_SPELL - 2 * LEASE..=IDLE_SPELL)).await;
                    }
                }
                Self::Transact => transactions::transact_at_random(scenario, node, role).await,
                Self::Register => replicated::use_register(scenario, node).await,
                Self::Lead => return locks::lead(scenario, node).await,
                Self::Observe => return elections::observe(scenario, node).await,
                Self::Watch => return replicated::watch(scenario, node).await,
            }
            think().await;
        }
    }
}

/// Waits between two pieces of work. They come in bursts, so that requests cross on the way.
pub(crate) async fn think() {
    let mut rng = rng();
    let longest = Duration::from_millis(rng.pick(&[2, 20, 2000]));
    sleep(rng.span(Duration::ZERO..=longest)).await;
}

/// What a caller may conclude from the result of a commit.
fn outcome_of<T>(result: &Result<T, TxnError>) -> Outcome {
    match result {
        Ok(_) => Outcome::Committed,
        Err(TxnError::Unknown { .. }) => Outcome::Unknown,
        Err(_) => Outcome::Aborted,
    }
}
