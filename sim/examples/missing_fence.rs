//! The simulator finds a missing fence.
//!
//! Three copies of a service hand out invoice numbers from a counter in a database. Each takes a lock, reads the
//! counter, checks that its guard is still valid, and writes the counter back. That is not enough: a copy can pause
//! after its check, lose the lock, and write late. The database has to refuse such a write by its fencing token.
//!
//! ```sh
//! cargo run -p entente-sim --example missing_fence
//! ```

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use entente::{FencingToken, Node};
use entente_sim::{Cluster, Faults, Violation, demand, sleep};

const LEASE: Duration = Duration::from_secs(1);
/// How long it takes to read the counter, and to prepare an invoice and write it.
const READING: Duration = Duration::from_millis(5);
const WRITING: Duration = Duration::from_millis(200);

/// A model of the database.
#[derive(Default)]
struct Database {
    is_fenced: bool,
    highest_token: Option<FencingToken>,
    counter: u64,
    invoices: Vec<u64>,
}

impl Database {
    /// The fence: once it has seen a token, it refuses every lower one.
    fn admits(&mut self, token: FencingToken) -> bool {
        self.highest_token = self.highest_token.max(Some(token));
        !self.is_fenced || self.highest_token == Some(token)
    }

    fn read(&mut self, token: FencingToken) -> Option<u64> {
        self.admits(token).then_some(self.counter)
    }

    fn issue(&mut self, token: FencingToken, number: u64) {
        if self.admits(token) {
            self.counter = number;
            self.invoices.push(number);
        }
    }
}

/// What each copy of the service does.
async fn issue_invoices(node: Node, database: &RefCell<Database>) {
    while let Ok(guard) = node.lock_async("invoices").await {
        sleep(READING).await;
        let Some(last) = database.borrow_mut().read(guard.token()) else { continue };
        if guard.is_valid() {
            sleep(WRITING).await;
            database.borrow_mut().issue(guard.token(), last + 1);
        }
    }
}

/// Runs the service for 15 simulated seconds, and checks that it gave no number twice.
async fn numbers_are_unique(cluster: Cluster, is_fenced: bool) -> Result<(), Violation> {
    let database = Rc::new(RefCell::new(Database { is_fenced, ..Database::default() }));
    let shared = database.clone();
    cluster.serve(async move |node| issue_invoices(node, &shared).await);
    sleep(15 * LEASE).await;

    let (invoices, mut seen) = (database.take().invoices, BTreeSet::new());
    demand!(!invoices.is_empty(), "no invoice was issued");
    match invoices.into_iter().find(|number| !seen.insert(*number)) {
        Some(number) => Err(Violation::new(format!("invoice {number} was issued twice"))),
        None => Ok(()),
    }
}

fn main() {
    let simulation = entente_sim::cluster(3).faults(Faults::all(LEASE));

    let unfenced = |seed| simulation.run(seed, async |cluster| numbers_are_unique(cluster, false).await);
    let found = (0..1000).find_map(|seed| Some((seed, unfenced(seed).err()?)));
    let (seed, violation) = found.expect("some seed pauses a holder between its check and its write");
    println!("Without a fence, seed {seed} fails {violation}");
    assert!(violation.to_string().contains("issued twice"));
    assert_eq!(unfenced(seed), Err(violation), "the seed replays the failure");

    let count = seed + 20;
    simulation.check(count, async |cluster| numbers_are_unique(cluster, true).await);
    println!("With the fence, the first {count} seeds pass");
}
