//! What release 0.1 stored opens whole.
//!
//! That release wrote `tests/samples/v0.1`, which must never be written again: the data directories of three
//! replicated nodes, a backup, and the last token that they granted. Node 2's store has a checkpoint, and
//! node 3 was not shut down. In the replicated store the orders are revision 1, and the counter then went
//! from 10 to 12.

mod rows;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use entente::io::{FileStorage, LocalNetwork};
use entente::{Backup, Builder, Node, Recovery, Storage, StoredNode, Table};
use tempfile::TempDir;

use self::rows::{COUNTERS, ORDERS, orders};
use crate::support::{PATIENCE, eventually, together, until};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/v0.1").join(name)
}

fn copy_of_the_directories() -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for node in ["node-1", "node-2", "node-3"] {
        fs::create_dir(copy.path().join(node)).unwrap();
        for file in fs::read_dir(sample(node)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(node).join(file.file_name())).unwrap();
        }
    }
    copy
}

fn start_one(
    id: u64,
    network: &LocalNetwork,
    data: &TempDir,
    configure: impl Fn(Builder) -> Builder,
) -> Node {
    let builder = Node::builder(id).transport(network.transport(id));
    let builder = builder.data_dir(data.path().join(format!("node-{id}")));
    configure(builder.replica(|replica| replica.timeout(PATIENCE))).start().unwrap()
}

fn start(data: &TempDir, configure: impl Fn(Builder) -> Builder) -> Vec<Node> {
    let network = LocalNetwork::new(1..=3_u64);
    let nodes = Vec::from_iter((1..=3).map(|id| start_one(id, &network, data, &configure)));
    together(&nodes);
    nodes
}

fn tokens_go_on(node: &Node) {
    let last: u64 = fs::read_to_string(sample("last-token")).unwrap().trim().parse().unwrap();
    assert!(node.lock("report").unwrap().token().get() > last);
}

fn has_the_replicated_rows(node: &Node) {
    let replica = node.replica().unwrap();
    assert_eq!(replica.read(|txn| ORDERS.scan(txn, .., None)).unwrap(), orders(0));
    assert_eq!(replica.read(|txn| COUNTERS.scan(txn, .., None)).unwrap(), [("visits".into(), 12)]);
}

fn has_every_row(nodes: &[Node]) {
    for (node, id) in nodes.iter().zip(1..) {
        assert_eq!(nodes[0].transact(|txn| ORDERS.scan(&mut txn.on(id), .., None)).unwrap(), orders(id));
        assert_eq!(node.store().read(|txn| COUNTERS.get(txn, "visits")).unwrap(), Some(10 * id));
        has_the_replicated_rows(node);
    }
}

#[test]
fn the_data_directories_open_whole_and_their_tables_can_be_rewritten() {
    let data = copy_of_the_directories();
    let nodes = start(&data, |it| it);
    has_every_row(&nodes);
    tokens_go_on(&nodes[1]);

    for node in &nodes {
        assert_eq!([node.store().rewrite(ORDERS).unwrap(), node.store().rewrite(COUNTERS).unwrap()], [12, 1]);
    }
    let replica = nodes[2].replica().unwrap();
    assert_eq!([replica.rewrite(ORDERS).unwrap(), replica.rewrite(COUNTERS).unwrap()], [12, 1]);
    nodes.iter().for_each(Node::shutdown);

    let nodes = start(&data, |it| it);
    has_every_row(&nodes);
    let (signed, replica) = (Table::<String, i64>::new("counters"), nodes[0].replica().unwrap());
    assert_eq!(nodes[0].store().read(|txn| signed.get(txn, "visits")).unwrap(), Some(10));
    assert_eq!(replica.read(|txn| signed.get(txn, "visits")).unwrap(), Some(12));
}

#[test]
fn the_data_directories_adopt_one_identity_and_keep_it() {
    let data = copy_of_the_directories();
    let network = LocalNetwork::new(1..=3_u64);
    let majority = [1, 2].map(|id| start_one(id, &network, &data, |it| it));
    together(&majority);
    let id = eventually("the cluster has an id", || majority[0].status().cluster);
    let late = start_one(3, &network, &data, |it| it);
    together(majority.iter().chain([&late]));
    has_the_replicated_rows(&late);
    drop((majority, late));

    let alone = |node| start_one(node, &network, &data, |it| it).status().cluster;
    assert_eq!([1, 2, 3].map(alone), [(); 3].map(|()| Some(id.clone())));
}

#[test]
fn a_cluster_that_was_never_upgraded_refuses_a_released_directory() {
    let (old, new) = (copy_of_the_directories(), tempfile::tempdir().unwrap());
    drop(start(&new, |it| it));
    let network = LocalNetwork::new(1..=3_u64);
    let ours = [1, 2].map(|id| start_one(id, &network, &new, |it| it));
    let stray = start_one(3, &network, &old, |it| it);
    together(&ours);
    for node in [&ours[0], &stray] {
        until("it is refused by name", || node.status().summary.contains("a cluster with no id"));
    }
    assert!(!stray.is_ready());
    drop((ours, stray));
    has_every_row(&start(&old, |it| it));
}

#[test]
fn a_watch_and_a_swap_read_the_old_rows() {
    let data = copy_of_the_directories();
    let nodes = start(&data, |it| it);
    let replica = nodes[1].replica().unwrap();
    let first = replica.table(ORDERS).watch(.., 0).unwrap().wait().unwrap();
    assert!(first.writes.into_iter().eq(orders(0).into_iter().map(|(key, order)| (key, Some(order)))));

    let counters = replica.table(COUNTERS);
    let mut watch = counters.watch(.., 2).unwrap();
    assert!(counters.compare_and_set("visits", Some(&12), Some(&13)).unwrap());
    for (revision, count) in [(3, 11), (4, 12), (5, 13)] {
        let change = watch.wait().unwrap();
        assert_eq!((change.revision, change.writes), (revision, vec![("visits".into(), Some(count))]));
    }
}

#[test]
fn the_backup_restores_whole() {
    let data = tempfile::tempdir().unwrap();
    let nodes = start(&data, |it| it.restore(Backup::open(sample("backup")).unwrap()));
    nodes.iter().for_each(has_the_replicated_rows);
    tokens_go_on(&nodes[0]);
    assert_eq!(nodes[0].replica().unwrap().rewrite(ORDERS).unwrap(), 12);
    has_the_replicated_rows(&nodes[1]);
}

/// Node 3 was not shut down, and has never been opened by a later release.
#[test]
fn one_released_directory_founds_the_cluster_again_and_two_phase_commits_work() {
    let data = copy_of_the_directories();
    let survivor = data.path().join("node-3");
    let stored = StoredNode::inspect(&survivor).unwrap();
    assert_eq!((stored.id.0, stored.voters.len(), stored.cluster), (3, 3, None));
    assert!(stored.token_floor > fs::read_to_string(sample("last-token")).unwrap().trim().parse().unwrap());
    assert_eq!(stored.settings.unwrap().mutex, "centralized");
    Recovery::from_survivor(&survivor).unwrap().carry_out().unwrap();

    let (network, empty) = (LocalNetwork::new(1..=3_u64), tempfile::tempdir().unwrap());
    let founder = start_one(3, &network, &data, |it| it);
    has_the_replicated_rows(&founder);
    tokens_go_on(&founder);
    assert_eq!(founder.store().read(|txn| COUNTERS.get(txn, "visits")).unwrap(), Some(30));

    let stray = start_one(2, &network, &data, |it| it);
    until("it is refused by name", || stray.status().summary.contains("a cluster with no id"));
    drop(stray);
    let others = [1, 2].map(|id| start_one(id, &network, &empty, |it| it));
    for node in &others {
        eventually("it gets a vote", || founder.add_voter(node.id()).ok());
    }
    others[0].transact(|txn| (1..=3).try_for_each(|id| COUNTERS.put(&mut txn.on(id), "new", &id))).unwrap();
    assert_eq!(founder.store().read(|txn| COUNTERS.get(txn, "new")).unwrap(), Some(3));
    founder.shutdown();
    has_the_replicated_rows(&others[1]);
}

#[test]
fn a_restore_spares_a_directory_that_has_only_a_copy_of_the_store() {
    let data = copy_of_the_directories();
    let storage = FileStorage::open(data.path().join("node-1")).unwrap();
    for log in storage.list().unwrap().into_iter().filter(|log| log != "replica") {
        storage.remove(&log).unwrap();
    }
    let plan = Recovery::from_backup_into(
        Backup::open(sample("backup")).unwrap(),
        storage,
        1,
        "entente",
        SystemTime::now(),
    );
    assert!(plan.is_err_and(|why| why.to_string().contains("stored something there already")));
}

#[test]
fn the_backup_restores_offline_and_two_phase_commits_work() {
    let (data, network) = (tempfile::tempdir().unwrap(), LocalNetwork::new(1..=3_u64));
    let backup = Backup::open(sample("backup")).unwrap();
    Recovery::from_backup(backup, data.path().join("node-2"), 2, "entente").unwrap().carry_out().unwrap();
    let nodes = [2, 1].map(|id| start_one(id, &network, &data, |it| it));
    eventually("it gets a vote", || nodes[0].add_voter(1).ok());
    nodes.iter().for_each(has_the_replicated_rows);
    tokens_go_on(&nodes[1]);
    nodes[1].transact(|txn| (1..=2).try_for_each(|id| COUNTERS.put(&mut txn.on(id), "new", &id))).unwrap();
    assert_eq!(nodes[0].store().read(|txn| COUNTERS.get(txn, "new")).unwrap(), Some(2));
}
