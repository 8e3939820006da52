//! Restored clusters: their tokens, their revisions and their watches.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use entente::io::{LocalNetwork, MemoryStorage};
use entente::replica::WatchError;
use entente::{Backup, Builder, FencingToken, LocalCluster, Node};

use super::{get, patient, put, replicated};
use crate::support::{PATIENCE, eventually, together};

const DAY: u64 = 86_400;
const YEAR: u64 = 365 * DAY;

/// So many seconds into the year 2030.
fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000 + seconds)
}

fn samples() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/replica/tests/samples"))
}

fn backup_of_one_write() -> Backup {
    let cluster = replicated(1);
    put(&cluster[0], "k", "v");
    cluster[0].backup().unwrap()
}

/// Each voter's wall clock is ten seconds ahead of the last one's.
fn restore(size: usize, backup: &Backup, time: SystemTime) -> LocalCluster {
    let backup = backup.clone();
    let configure = move |builder: Builder| {
        let skew = Duration::from_secs(10 * (builder.id().0 - 1));
        patient(builder).restore_at(backup.clone(), time + skew)
    };
    Node::local_cluster_with(size, configure).unwrap()
}

fn token(node: &Node) -> FencingToken {
    node.lock_timeout("ledger", PATIENCE).unwrap().token()
}

fn revision(node: &Node) -> u64 {
    node.replica().unwrap().begin().revision().unwrap()
}

#[track_caller]
fn assert_refuses(node: &Node, after: u64) {
    let first = node.replica().unwrap().watch("t", .., after).unwrap().wait();
    assert!(matches!(first, Err(WatchError::Compacted { .. })), "a watch from {after} gave {first:?}");
}

#[test]
fn a_watch_from_before_a_restore_is_told_to_read_again() {
    let old = replicated(1);
    put(&old[0], "k", "v");
    let backup = old[0].backup().unwrap();
    (0..20).for_each(|_| put(&old[0], "k", "lost"));
    assert_eq!(revision(&old[0]), 21);

    let mut new = Node::local_cluster_with(3, move |it| patient(it).restore(backup.clone())).unwrap();
    (0..30).for_each(|_| put(&new[0], "k", "new"));
    new.restart(2).unwrap();
    new.iter().for_each(|node| assert_refuses(node, 21));
}

#[test]
fn a_second_restore_of_one_backup_outranks_the_first_in_tokens_and_revisions() {
    let released = Backup::open(samples().join("v1/backup")).unwrap();
    let chained = restore(1, &backup_of_one_write(), at(0))[0].backup().unwrap();
    for backup in [backup_of_one_write(), released, chained] {
        let mut first = restore(1, &backup, at(59));
        for _ in 0..3 {
            token(&first[0]);
            put(first.restart(1).unwrap(), "k", "first");
        }
        let last = (token(&first[0]), revision(&first[0]));

        let second = restore(3, &backup, at(59 + 180));
        for node in second.iter() {
            let next = (token(node), revision(node));
            assert!(next.0 > last.0 && next.1 > last.1, "{next:?} came after {last:?}");
        }
    }
}

#[test]
fn fifty_restores_in_a_row_each_outrank_the_last() {
    let (mut backup, mut last) = (backup_of_one_write(), (0, 0));
    for link in 0..50 {
        let cluster = restore(1, &backup, at(link * 30 * DAY));
        backup = cluster[0].backup().unwrap();
        put(&cluster[0], "k", "after the backup");
        let next = (token(&cluster[0]).get(), revision(&cluster[0]));
        assert!(next.0 > last.0 && next.1 > last.1, "{next:?} came after {last:?}");
        last = next;
    }
}

#[test]
fn later_starts_ignore_the_backup_and_the_clock_even_on_a_wiped_voter() {
    let (backup, network) = (backup_of_one_write(), LocalNetwork::new(1..=3));
    let storages = [(); 3].map(|()| MemoryStorage::new());
    let start = |id: u64, storage: &MemoryStorage, time| {
        let builder = patient(Node::builder(id)).transport(network.transport(id)).storage(storage.clone());
        builder.restore_at(backup.clone(), time).start().unwrap()
    };
    let mut nodes = [1, 2, 3].map(|id| start(id, &storages[id as usize - 1], at(0)));
    put(&nodes[0], "k", "later");
    assert!(nodes.iter().all(|node| get(node, "k").unwrap() == "later"));
    let before = (token(&nodes[0]).epoch(), revision(&nodes[0]));

    let wiped = MemoryStorage::new();
    let restarts = [(&storages[0], SystemTime::UNIX_EPOCH), (&storages[1], at(YEAR)), (&wiped, at(YEAR))];
    for (index, (storage, time)) in restarts.into_iter().enumerate() {
        together(&nodes);
        nodes[index].shutdown();
        nodes[index] = start(index as u64 + 1, storage, time);
        // A year would add a million epochs.
        assert!(token(&nodes[index]).epoch() < before.0 + 1000);
        assert_eq!(revision(&nodes[index]), before.1);
    }
}

#[test]
fn a_restore_under_an_absurd_clock_is_refused_and_can_be_repeated() {
    let chained = restore(1, &backup_of_one_write(), at(DAY))[0].backup().unwrap();
    let expected = token(&restore(1, &chained, at(2 * DAY))[0]).epoch();
    let storage = MemoryStorage::new();
    let start =
        |time| patient(Node::builder(1)).storage(storage.clone()).restore_at(chained.clone(), time).start();
    let cases = [
        (SystemTime::UNIX_EPOCH, "before 2026"),
        (SystemTime::UNIX_EPOCH - Duration::from_secs(1), "before 2026"),
        (at(30 * YEAR), "after 2049"),
        (at(8000 * YEAR), "after 2049"),
        (at(0), "1440 minutes before"),
    ];
    for (time, words) in cases {
        let refusal = start(time).unwrap_err().to_string();
        assert!(refusal.contains(words) && refusal.contains("set the clock"), "{refusal}");
    }
    assert!((expected - 10..expected + 10).contains(&token(&start(at(2 * DAY)).unwrap()).epoch()));
}

#[test]
fn no_token_is_granted_until_the_voters_agree_on_the_time() {
    let (backup, wrong) = (backup_of_one_write(), Arc::new(Mutex::new(at(10 * YEAR))));
    let expected = token(&restore(1, &backup, at(0))[0]).epoch();
    let clock = wrong.clone();
    let mut cluster = Node::local_cluster_with(3, move |builder| {
        let time = if builder.id().0 == 3 { *clock.lock().unwrap() } else { at(0) };
        patient(builder).restore_at(backup.clone(), time)
    })
    .unwrap();
    eventually("node 3 is named", || cluster[0].status().to_string().find("that of 3"));
    assert!(cluster[0].lock_timeout("ledger", 3 * cluster[0].lease()).is_err());

    *wrong.lock().unwrap() = at(0);
    cluster.restart(3).unwrap();
    assert!((expected - 10..expected + 10).contains(&token(&cluster[0]).epoch()));
}

/// Nothing in this sample's store shows that it was restored. The epoch of its node's tokens does.
#[test]
fn a_cluster_that_was_restored_in_format_1_refuses_the_revisions_that_it_shares_with_its_original() {
    let data = tempfile::tempdir().unwrap();
    let restored_floor = backup_of_one_write().token_floor();
    let node = Node::builder(1).data_dir(data.path()).token_floor(restored_floor).start().unwrap();
    token(&node);
    node.shutdown();
    let sample = samples().join("v1-restored/overwritten-and-compacted");
    for file in std::fs::read_dir(sample).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), data.path().join(file.file_name())).unwrap();
    }

    let node = patient(Node::builder(1)).data_dir(data.path()).start().unwrap();
    assert_refuses(&node, 21);
    assert_eq!(get(&node, "k").unwrap(), "v");
}
