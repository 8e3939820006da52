//! The replicated store from nodes that keep no copy, under real threads and with blocking calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use entente::txn::Error;
use entente::{LocalCluster, Node, Operations, Table};

use super::{get, patient, put};
use crate::support::{eventually, together};
use crate::tapped::Tapped;

const COUNTS: Table<String, u64> = Table::new("counts");

/// Three voters with copies. The nodes that are added to it have none.
fn three_copies() -> LocalCluster {
    Node::local_cluster_with(3, |node| if node.id().0 <= 3 { patient(node) } else { node }).unwrap()
}

#[test]
fn clients_count_together_and_a_watch_sees_each_step_though_its_voter_dies() {
    let mut cluster = three_copies();
    put(&cluster[0], "k", "v");
    let clients = [(); 3].map(|()| cluster.client().unwrap());
    let watcher = clients[0].replica().unwrap();
    let start = eventually("it is read", || watcher.begin().revision().ok());
    let mut watch = watcher.table(COUNTS).watch(.., start).unwrap();
    std::thread::scope(|scope| {
        for client in &clients {
            scope.spawn(|| {
                let replica = client.replica().unwrap();
                eventually("it is read", || replica.begin().revision().ok());
                for _ in 0..20 {
                    let add = replica.transact(|txn| {
                        let count = COUNTS.get(txn, "n")?.unwrap_or(0);
                        COUNTS.put(&mut *txn.nested()?, "undone", &0)?;
                        COUNTS.put(txn, "n", &(count + 1))
                    });
                    add.unwrap();
                }
            });
        }
        for count in 1..=60 {
            assert_eq!(watch.wait().unwrap().writes, [("n".into(), Some(count))]);
            if count == 10 {
                cluster.crash(eventually("it has a voter", || watcher.status().unwrap().through));
            }
        }
    });
    assert!(watcher.table(COUNTS).compare_and_set("n", Some(&60), None).unwrap());
    assert!(!watcher.has_copy() && clients[0].status().replica.is_some_and(|it| it.through.is_some()));
}

#[test]
fn a_member_with_no_copy_and_an_operator_take_a_backup_and_a_client_may_not() {
    let mut cluster = three_copies();
    let replica = cluster[0].replica().unwrap();
    for table in ["a", "t"] {
        replica.transact(|txn| (0..40).try_for_each(|key| txn.put(table, [key], [key; 10_000]))).unwrap();
    }
    let member = cluster.join(4).unwrap().clone();
    together(cluster.iter());
    let bytes = |node: &Node| {
        let mut bytes = Vec::new();
        eventually("it is taken", || node.replica().unwrap().backup().ok()).write_to(&mut bytes).unwrap();
        bytes
    };
    assert!(bytes(&member) == bytes(&cluster[0]));
    assert!(eventually("it is taken", || member.backup().ok()).token_floor() > 0);

    let refusal = cluster.client().unwrap().backup().unwrap_err();
    assert!(refusal.to_string().contains("only a member or an operator may take a backup"), "{refusal}");
    assert!(bytes(&cluster.operator().unwrap()) == bytes(&cluster[0]));
}

#[test]
fn a_client_that_has_shut_down_says_so_whether_or_not_it_had_used_the_store() {
    let mut cluster = three_copies();
    put(&cluster[0], "k", "v");
    let [used, unused] = [(); 2].map(|()| cluster.client().unwrap());
    eventually("it is read", || used.replica().unwrap().begin().revision().ok());
    assert_eq!(get(&used, "k").as_deref(), Some("v"));
    assert!(unused.status().replica.is_none());
    for client in [used, unused] {
        client.shutdown();
        assert!(matches!(client.replica().unwrap().begin().get("t", "k"), Err(Error::Closed)));
    }
}

/// Any greeting of a voter's would be answered, so this covers both directions.
#[test]
fn a_client_that_only_locks_sends_nothing_on_the_channels_of_the_stores() {
    let (cluster, count) = (three_copies(), Arc::new(AtomicUsize::new(0)));
    put(&cluster[0], "k", "v");
    let counter = count.clone();
    // The first byte is the channel, and that of the locks is 0.
    let tap = move |packet: &[u8]| _ = counter.fetch_add(usize::from(packet[0] != 0), Ordering::Relaxed);
    let client = Node::client(Tapped(cluster.network().client(), tap)).start().unwrap();
    drop((client.lock("x").unwrap(), client.status(), client.replica().unwrap()));
    put(&cluster[0], "k", "again");
    assert_eq!(count.load(Ordering::Relaxed), 0);
    eventually("it is read", || client.replica().unwrap().begin().revision().ok());
    assert!(count.load(Ordering::Relaxed) > 0);
}
