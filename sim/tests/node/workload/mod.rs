//! The clients that run on every member.

mod database;
mod locks;
mod replicated;
mod transactions;

use std::rc::Rc;
use std::time::Duration;

use entente::txn::Error as TxnError;
use entente::{Error, Node, Outcome};
use entente_sim::{rng, sleep};

pub(crate) use self::database::Database;
pub(crate) use self::locks::lock_once;
pub(crate) use self::transactions::{Op, ask, kinds, transact, update};
use crate::plan::Role;
use crate::scenario::Scenario;

/// Starts a member's clients, and then checks that the node stops only for a good reason.
pub(crate) async fn serve(scenario: Rc<Scenario>, node: Node, role: Role) {
    let id = node.id();
    let repeat = |work: Work| {
        let scenario = scenario.clone();
        scenario.cluster.clone().spawn(id, async move |node| {
            while scenario.is_working.get() {
                match work {
                    Work::Lock => locks::lock_at_random(&scenario, &node).await,
                    Work::Transact => transactions::transact_at_random(&scenario, &node, role).await,
                    Work::Register => replicated::use_register(&scenario, &node).await,
                }
                think().await;
            }
        });
    };
    [Work::Lock, Work::Lock, Work::Transact, Work::Transact].into_iter().for_each(repeat);
    let shared = scenario.clone();
    scenario.cluster.spawn(id, async move |node| locks::lead(&shared, &node).await);
    if role.has_copy {
        repeat(Work::Register);
        let shared = scenario.clone();
        scenario.cluster.spawn(id, async move |node| replicated::watch(&shared, &node).await);
    }
    match node.stopped().await {
        Error::Storage(error) if error.to_string().contains("no storage space") => {}
        // If it was not meant to be removed, it is missed once the cluster has healed.
        Error::Removed => {}
        why => scenario.cluster.fail(scenario.violation(format_args!("node {id} stopped: {why}"))),
    }
}

#[derive(Clone, Copy)]
enum Work {
    Lock,
    Transact,
    Register,
}

/// Waits between two pieces of work. They come in bursts, so that requests cross on the way.
async fn think() {
    let mut rng = rng();
    let longest = Duration::from_millis(rng.pick(&[2, 20, 2000]));
    sleep(rng.span(Duration::ZERO..=longest)).await;
}

/// What a client may conclude from the result of a commit.
fn outcome_of<T>(result: &Result<T, TxnError>) -> Outcome {
    match result {
        Ok(_) => Outcome::Committed,
        Err(TxnError::Unknown { .. }) => Outcome::Unknown,
        Err(_) => Outcome::Aborted,
    }
}
