//! The public interface, under real threads.

#![expect(clippy::disallowed_methods, reason = "real threads are waited for")]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_io::{MemoryStorage, SimulatedDisk};
use entente_sim::Rng;
use entente_txn::{Error, KeyRange, Operations, Table};

use super::setup::{alone, patient, three};
use crate::{Backup, MAX_TRANSACTION, Replica};

#[test]
fn transfers_from_many_threads_conserve_money_and_outlast_a_node() {
    const ACCOUNTS: Table<u32, i64> = Table::new("accounts");
    let replicas = three(|_| patient());
    let transfer = |replica: &Replica, from, to| {
        replica.transact(|txn| {
            let (a, b) = (ACCOUNTS.get(txn, &from)?, ACCOUNTS.get(txn, &to)?);
            ACCOUNTS.put(txn, &from, &(a.unwrap_or(0) - 1))?;
            ACCOUNTS.put(txn, &to, &(b.unwrap_or(0) + 1))
        })
    };
    std::thread::scope(|scope| {
        for (from, replica) in (1..=6).zip(replicas.iter().cycle()) {
            scope.spawn(move || (0..20).for_each(|_| transfer(replica, from, 0).unwrap()));
        }
    });
    replicas[0].close();
    assert!(matches!(replicas[0].begin().get("t", "k"), Err(Error::Closed)));
    let balances = replicas[1].read(|txn| ACCOUNTS.scan(txn, .., None)).unwrap();
    assert_eq!(balances, [(0, 120), (1, -20), (2, -20), (3, -20), (4, -20), (5, -20), (6, -20)]);
}

#[test]
fn reads_writes_scans_and_children_agree_with_a_map() {
    let (replica, mut rng) = (alone(patient(), MemoryStorage::new()).unwrap(), Rng::new(0));
    let mut model = BTreeMap::<Vec<u8>, Vec<u8>>::new();
    for round in 0..150_u8 {
        let mut txn = replica.begin();
        for _ in 0..3 {
            let (mut child, mut inner) = (txn.nested().unwrap(), model.clone());
            for _ in 0..3 {
                let [key, end, limit] = [0; 3].map(|_| rng.number(0..=9) as u8);
                if rng.chance(0.6) {
                    inner.insert(vec![key], vec![round]);
                    child.put("t", [key], [round]).unwrap();
                } else {
                    inner.remove(&vec![key]);
                    child.delete("t", [key]).unwrap();
                }
                let rows = child.scan("t", KeyRange::from([key / 2]..[end]).limit(limit.into())).unwrap();
                let within = inner.clone().into_iter().filter(|(at, _)| (key / 2..end).contains(&at[0]));
                assert_eq!(rows, within.take(limit.into()).collect::<Vec<_>>());
                assert_eq!(child.get("t", [end]).unwrap().as_ref(), inner.get(&vec![end]));
            }
            if rng.chance(0.7) {
                child.commit().unwrap();
                model = inner;
            }
        }
        txn.commit().unwrap();
    }
}

#[test]
fn two_that_scan_a_range_and_insert_into_it_do_not_both_commit() {
    let replica = alone(patient(), MemoryStorage::new()).unwrap();
    let [first, second] = ["a", "b"].map(|key| {
        let mut txn = replica.begin();
        assert_eq!(txn.scan("t", ..).unwrap(), []);
        txn.put("t", key, "v").unwrap();
        txn
    });
    let ids = [first.id(), second.id()];
    first.commit().unwrap();
    assert!(second.commit().unwrap_err().is_conflict());
    assert_eq!(ids.map(|id| replica.has_committed(id).unwrap()), [true, false]);
}

#[test]
fn a_watch_gives_its_range_alone_and_resumes_after_a_restart() {
    let storage = MemoryStorage::new();
    let replica = alone(patient(), storage.clone()).unwrap();
    let mut watch = replica.watch("t", KeyRange::prefix("a"), replica.begin().revision().unwrap()).unwrap();
    replica.transact(|txn| txn.put("t", "a1", "1").and(txn.put("t", "b", "2"))).unwrap();
    replica.transact(|txn| txn.put("other", "a", "3")).unwrap();
    assert!(replica.compare_and_set("t", "a1", Some(b"1"), None).unwrap());
    assert!(!replica.compare_and_set("t", "a1", Some(b"1"), Some(b"4")).unwrap());

    let first = watch.wait().unwrap();
    assert_eq!((first.revision, first.writes), (1, vec![(b"a1".to_vec(), Some(b"1".to_vec()))]));
    replica.close();
    let replica = alone(patient(), storage).unwrap();
    let next = replica.watch("t", KeyRange::prefix("a"), 1).unwrap().wait().unwrap();
    assert_eq!((next.revision, next.writes), (3, vec![(b"a1".to_vec(), None)]));
}

#[test]
fn a_commit_finishes_though_its_future_is_dropped_and_futures_can_change_threads() {
    fn is_send<T: Send>(future: T) -> T {
        future
    }
    let replica = alone(patient(), MemoryStorage::new()).unwrap();
    let mut txn = replica.begin();
    block_on(is_send(txn.put_async("t", "k", "v"))).unwrap();
    drop(txn.commit_async());
    assert_eq!(block_on(is_send(replica.watch("t", .., 0).unwrap().wait_async())).unwrap().revision, 1);
    assert!(block_on(is_send(replica.compare_and_set_async("t", "k", Some(b"v"), None))).unwrap());
    let read = replica.read_async(async |txn| txn.get_async("t", "k").await);
    assert_eq!(block_on(is_send(read)).unwrap(), None);
}

#[test]
fn what_is_too_large_or_not_allowed_is_refused_and_the_rest_commits() {
    let replica = &three(|_| patient())[1];
    let mut txn = replica.begin();
    assert!(matches!(txn.put("t", "k", vec![0; MAX_TRANSACTION]), Err(Error::TooLarge { .. })));
    assert!(matches!(txn.put("", "k", "v"), Err(Error::Invalid(_))));
    assert!(matches!(replica.begin_stale().put("t", "k", "v"), Err(Error::Invalid(_))));
    txn.put("t", "k", vec![7; MAX_TRANSACTION - 100]).unwrap();
    txn.commit().unwrap();
    assert_eq!(replica.begin().get("t", "k").unwrap().unwrap().len(), MAX_TRANSACTION - 100);
}

#[test]
fn the_disk_stays_bounded_and_a_failed_sync_acknowledges_nothing() {
    let (disk, mut builder) = (SimulatedDisk::new(0).segment_size(16 << 10), patient().history(0));
    (builder.tuning.compact_at, builder.tuning.failover) = (20_000, Duration::from_millis(100));
    let replica = alone(builder.clone(), Arc::new(disk.mount().unwrap())).unwrap();
    let size = || disk.files().values().map(Vec::len).sum::<usize>();
    (0..1000).for_each(|_| replica.transact(|txn| txn.put("t", "k", [1; 1000])).unwrap());
    while size() > 200_000 {
        replica.transact(|txn| txn.put("t", "k", [2; 1000])).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        assert!(disk.bytes_written() < 20 << 20, "the log isn't trimmed");
    }

    let revision = replica.begin().revision().unwrap();
    disk.fail_sync_after(0);
    let failed = replica.transact(|txn| txn.put("t", "k", "doubtful"));
    assert!(matches!(failed, Err(Error::Unknown { .. } | Error::Storage(_))), "{failed:?}");
    assert!(matches!(replica.begin().get("t", "k"), Err(Error::Storage(_))));
    replica.close();
    disk.power_cut();
    assert!(alone(builder, disk.mount().unwrap()).unwrap().begin().revision().unwrap() >= revision);
}

#[test]
fn a_backup_is_restored_into_a_new_cluster() {
    let (old, directory) = (alone(patient(), MemoryStorage::new()).unwrap(), tempfile::tempdir().unwrap());
    (0..3_u8).for_each(|key| old.transact(|txn| txn.put("t", [key], vec![key; 200_000])).unwrap());
    let path = directory.path().join("store.backup");
    old.backup().unwrap().save(&path).unwrap();

    let new = three(|_| patient().restore(Backup::open(&path).unwrap()));
    assert_eq!(new[2].read(|txn| txn.scan("t", ..)).unwrap(), old.read(|txn| txn.scan("t", ..)).unwrap());
    assert!(new[1].compare_and_set("t", [0], Some(&[0; 200_000]), None).unwrap());
    let change = new[0].watch("t", .., 3).unwrap().wait().unwrap();
    assert_eq!((change.revision, change.writes), (new[2].begin().revision().unwrap(), vec![(vec![0], None)]));
}

#[test]
fn nodes_that_were_given_different_backups_found_nothing_and_say_why() {
    let backup = alone(patient(), MemoryStorage::new()).unwrap().backup().unwrap();
    let new = three(|id| if id == 3 { patient() } else { patient().restore(backup.clone()) });
    while new[0].status().unwrap().dissenting.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let status = new[0].status().unwrap();
    assert!(!status.founded && status.to_string().contains("another backup were given to 3"), "{status}");
}
