//! Transactions that are half done, since someone has ended a branch by hand.

use std::io::Write;
use std::sync::Mutex;

use entente::txn::commit::Heuristic;
use entente::{Node, Operations, Outcome, TransactionId};

use super::database::Database;
use super::sharing::cluster;
use crate::support::{eventually, until};

/// All that this process has traced as an error.
static ERRORS: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Errors;

impl Write for Errors {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        ERRORS.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Commits at node 2 and in the database, which doesn't take the decision yet.
fn commit_undelivered(node: &Node, database: &Database) -> TransactionId {
    database.state().refuses_decisions = true;
    let mut last = None;
    eventually("it commits", || {
        // A try that has failed is cleared away, since the database takes no abort either.
        last.inspect(|id| _ = database.state().branches.remove(id));
        let committed = node.transact(|txn| {
            last = Some(txn.id());
            txn.on(2).put("t", "k", "v").and_then(|()| txn.enlist("database"))
        });
        committed.ok().and(last)
    })
}

/// Ends the branch by hand, and lets decisions through again.
fn end_by_hand(database: &Database, id: TransactionId, outcome: Outcome) {
    let mut state = database.state();
    state.branches.insert(id, outcome);
    state.refuses_decisions = false;
}

fn listed(node: &Node) -> Vec<(TransactionId, Heuristic)> {
    node.status().heuristic_outcomes.iter().map(|it| (it.id, it.found)).collect()
}

#[test]
fn half_a_transaction_is_traced_and_stays_in_the_status_until_it_is_forgotten() {
    tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).with_writer(|| Errors).init();
    let database = Database::default();
    let mut cluster = cluster(&database, 0, |it| it);
    let id = commit_undelivered(&cluster[0], &database);
    end_by_hand(&database, id, Outcome::Aborted);
    until("it is listed", || listed(&cluster[0]) == [(id, Heuristic::RolledBack)]);
    let errors = String::from_utf8(ERRORS.lock().unwrap().clone()).unwrap();
    assert!(errors.lines().any(|it| it.contains("needs repair") && it.contains(&id.to_string())), "{errors}");

    cluster.restart(1).unwrap();
    let line = format!(
        "{id} needs repair: the decision was to commit, but participant \"database\" has rolled back"
    );
    until("it is listed after a restart", || cluster[0].status().summary.contains(&line));
    cluster[0].coordinator().forget_heuristic_outcome(id).unwrap();
    cluster.restart(1).unwrap();
    database.until_seen_by(&[1]);
    assert_eq!(listed(&cluster[0]), []);
}

#[cfg(feature = "replica")]
#[test]
fn the_node_that_adopts_a_dead_coordinators_commit_reports_it_only_if_it_is_half_done() {
    for by_hand in [Outcome::Committed, Outcome::Aborted] {
        let database = Database::default();
        let cluster = cluster(&database, 0, entente::Builder::replicated);
        let id = commit_undelivered(&cluster[0], &database);
        cluster.crash(1);
        end_by_hand(&database, id, by_hand);
        until("a survivor has delivered it", || database.state().commits > 0);
        database.until_seen_by(&[2, 3]);
        let mut all: Vec<_> = cluster[1..].iter().flat_map(listed).collect();
        all.dedup();
        assert_eq!(all, Vec::from_iter((by_hand == Outcome::Aborted).then_some((id, Heuristic::RolledBack))));
    }
}

#[cfg(feature = "replica")]
#[test]
fn what_a_node_with_no_disk_finds_is_also_listed_by_one_that_has_a_disk() {
    let database = Database::default();
    let cluster = cluster(&database, 0, entente::Builder::replicated);
    let builder = Node::builder(4).transport(cluster.network().transport(4).with_peers([1, 2, 3])).join();
    let diskless =
        builder.lease(cluster[0].lease()).replicated().participant(database.client(4)).start().unwrap();
    let id = commit_undelivered(&diskless, &database);
    end_by_hand(&database, id, Outcome::Aborted);
    until("a voter lists it", || cluster.iter().any(|node| listed(node) == [(id, Heuristic::RolledBack)]));
}
