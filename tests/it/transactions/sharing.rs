//! Clusters with the same name, ids and participant names, which share a database.

use std::time::Duration;

use entente::io::MemoryStorage;
use entente::txn::commit::{Coordinator, Doubt};
use entente::{Builder, LocalCluster, Node, Outcome, TransactionId};

use super::database::Database;
use crate::support::{together, until};

const PATIENCE: Duration = Duration::from_millis(200);

/// Its nodes are the database's clients from `base + 1` on.
pub(super) fn cluster(
    database: &Database,
    base: u64,
    configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
) -> LocalCluster {
    let database = database.clone();
    let cluster = Node::local_cluster_with(3, move |it| {
        let client = database.client(base + it.id().0);
        configure(it).participant(client).coordinator(|it| it.patience(PATIENCE))
    });
    cluster.inspect(|cluster| together(cluster.iter())).unwrap()
}

/// Begins a commit that gets no further than its prepared branch in the database.
pub(super) fn leave_prepared(coordinator: &Coordinator, database: &Database) -> TransactionId {
    database.state().withholds_votes = true;
    let mut txn = coordinator.begin();
    txn.enlist("database").unwrap();
    let id = txn.id();
    drop(txn.commit_async());
    until("it is prepared", || database.state().branches.contains_key(&id));
    id
}

#[track_caller]
fn assert_disowns(coordinator: &Coordinator, id: TransactionId) {
    assert_eq!(coordinator.in_doubt(), []);
    assert!(coordinator.unclaimed().iter().map(|it| it.id).eq([id]));
    for outcome in [Outcome::Committed, Outcome::Aborted] {
        assert!(coordinator.force_outcome_dangerously(id, outcome).is_err());
    }
}

/// Node 1 of one cluster dies with a branch prepared, and the other cluster looks on.
fn one_clusters_coordinator_dies(
    configure: fn(Builder) -> Builder,
) -> (LocalCluster, Database, TransactionId) {
    let database = Database::default();
    let [ours, theirs] = [0, 10].map(|base| cluster(&database, base, configure));
    let id = leave_prepared(ours[0].coordinator(), &database);
    database.state().refuses_decisions = true;
    ours.crash(1);
    database.until_seen_by(&[11, 12, 13]);
    theirs.iter().for_each(|node| assert_disowns(node.coordinator(), id));
    (ours, database, id)
}

fn doubts(node: &Node) -> Vec<(TransactionId, Doubt)> {
    node.status().in_doubt.iter().map(|it| (it.id, it.why)).collect()
}

#[test]
fn each_of_two_clusters_lists_and_resolves_only_its_own_branches() {
    let (mut ours, database, id) = one_clusters_coordinator_dies(|it| it);
    database.state().refuses_decisions = false;
    until("its own cluster lists it", || doubts(&ours[1]) == [(id, Doubt::OtherCoordinator)]);
    ours.restart(2).unwrap();
    until("it does after a restart too", || doubts(&ours[1]) == [(id, Doubt::OtherCoordinator)]);
    assert_eq!(database.state().branches[&id], Outcome::Unknown);
    ours.restart(1).unwrap();
    until("it is rolled back", || database.state().branches[&id] == Outcome::Aborted);
}

#[cfg(feature = "replica")]
#[test]
fn each_of_two_replicated_clusters_lists_and_resolves_only_its_own_branches() {
    let (_ours, database, id) = one_clusters_coordinator_dies(Builder::replicated);
    database.state().refuses_decisions = false;
    until("the survivors roll it back", || database.state().branches[&id] == Outcome::Aborted);
}

#[test]
fn each_of_two_lone_coordinators_lists_and_resolves_only_its_own_branches() {
    let (database, storage) = (Database::default(), MemoryStorage::new());
    let open = |client, storage| {
        Coordinator::builder().participant(database.client(client)).patience(PATIENCE).open(storage).unwrap()
    };
    let (ours, theirs) = (open(1, storage.clone()), open(2, MemoryStorage::new()));
    let id = leave_prepared(&ours, &database);
    entente::txn::internal::CoordinatorControl::of(&ours).halt();
    ours.close();
    database.until_seen_by(&[2]);
    assert_disowns(&theirs, id);
    assert_eq!(database.state().branches[&id], Outcome::Unknown);
    let _ours = open(1, storage);
    until("it is rolled back", || database.state().branches[&id] == Outcome::Aborted);
}

#[test]
fn what_a_wiped_coordinator_left_is_listed_by_its_peers_and_can_be_found_on_it_too() {
    let database = Database::default();
    let cluster = cluster(&database, 0, |it| it);
    let id = leave_prepared(cluster[0].coordinator(), &database);
    cluster.crash(1);
    let builder = Node::builder(1).transport(cluster.network().transport(1)).storage(MemoryStorage::new());
    let builder = builder.lease(cluster[1].lease()).participant(database.client(1));
    let wiped = builder.coordinator(|it| it.patience(PATIENCE)).start().unwrap();
    until("a peer knows that nobody will finish it", || doubts(&cluster[1]) == [(id, Doubt::NoRecord)]);
    until("the wiped node has found it", || !wiped.coordinator().unclaimed().is_empty());
    assert!(cluster[1].coordinator().force_unclaimed_dangerously(id, Outcome::Committed).is_err());
    assert_eq!(database.state().branches[&id], Outcome::Unknown);
    wiped.coordinator().force_unclaimed_dangerously(id, Outcome::Committed).unwrap();
    until("it is committed", || database.state().branches[&id] == Outcome::Committed);
}
