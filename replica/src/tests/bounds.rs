//! Neither a hung disk nor a large store may make memory grow, or a step take long.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use entente_txn::Operations;
use entente_txn::internal::Key;
use openraft::LogIdOptionExt;

use super::setup::three;
use super::stepper::{SECOND, Stepper};
use crate::Replica;
use crate::protocol::{Cursor, Event, Message, Request};

/// How many entries a node has in memory.
fn entries(stepper: &Stepper, id: u64) -> u64 {
    stepper.consensus(id).metrics(|it| it.last_log_index.unwrap() + 1 - it.purged.next_index())
}

/// The ids of the transfers of snapshots that there have been messages of since the last call.
fn take_transfers(stepper: &mut Stepper) -> BTreeSet<String> {
    let transfer = |(_, bytes): (u64, Vec<u8>)| {
        let text = format!("{:?}", postcard::from_bytes::<Message>(&bytes).unwrap());
        Some(text.split_once("transfer: ")?.1.split_once(',')?.0.to_owned())
    };
    stepper.messages.drain(..).filter_map(transfer).collect()
}

fn revision(stepper: &Stepper, id: u64) -> u64 {
    stepper.consensus(id).applied().state.data.revision
}

#[test]
fn no_log_grows_while_a_disk_hangs_whether_it_is_the_leaders_or_a_followers() {
    for hung in [1, 2] {
        let mut stepper = Stepper::new(3, 0);
        assert!(stepper.consensus(1).term_as_leader().is_some());
        stepper.hung.insert(hung);
        stepper.write_for(3, 40);
        assert_eq!(revision(&stepper, 3), 400);
        let sizes = [1, 2, 3].map(|id| entries(&stepper, id));
        assert!(sizes.iter().all(|size| *size < 200), "the logs have {sizes:?} entries");

        let begun = take_transfers(&mut stepper);
        stepper.hung.clear();
        stepper.pass(3 * SECOND);
        assert_eq!(revision(&stepper, hung), 400);
        let later = take_transfers(&mut stepper);
        assert!(!later.is_empty() && later.is_disjoint(&begun), "a snapshot was kept for the hung disk");
    }
}

/// The old leader's Raft waits for ever to sync its vote for the new one, which keeps sending heartbeats.
#[test]
fn calls_do_not_pile_up_behind_a_vote_that_is_never_synced() {
    let mut stepper = Stepper::new(3, 0);
    stepper.hung.insert(1);
    stepper.write_for(3, 3);
    let mut tasks_later = || {
        stepper.pass(30 * SECOND);
        stepper.consensus(1).tasks()
    };
    assert_eq!(tasks_later(), tasks_later());
}

#[test]
fn a_leader_that_nobody_can_replace_takes_no_entries_while_its_disk_is_overdue() {
    let mut stepper = Stepper::new(1, 0);
    stepper.hung.insert(1);
    stepper.write_for(1, 3);
    let before = entries(&stepper, 1);
    stepper.write_for(1, 10);
    assert_eq!(entries(&stepper, 1), before);

    stepper.hung.clear();
    stepper.write_for(1, 1);
    assert!(revision(&stepper, 1) >= 10);
}

#[test]
fn a_long_entry_is_applied_in_several_steps() {
    let mut stepper = Stepper::without_compaction();
    // The first write keeps the others waiting, so that they gather into large entries.
    stepper.hung.insert(1);
    (0..40).for_each(|_| stepper.write(1));
    stepper.hung.clear();
    stepper.input(1, entente_core::internal::Input::Tick);
    assert!((1..=8).contains(&revision(&stepper, 1)), "one step made {} revisions", revision(&stepper, 1));
    stepper.pass(Duration::from_millis(1));
    assert_eq!(revision(&stepper, 1), 40);
}

#[test]
fn many_watches_are_answered_in_several_steps() {
    let (mut stepper, alive) = (Stepper::new(1, 0), Arc::new(()));
    let cursor = Cursor { after: 0, span: Key::everything(), watch: Arc::downgrade(&alive), told: None };
    (0..200).for_each(|_| stepper.request(1, Request::Changes(cursor.clone())));
    stepper.events.clear();
    let responses =
        |stepper: &Stepper| stepper.events.iter().filter(|it| matches!(it, Event::Response(..))).count();
    stepper.write(1);
    assert!((2..50).contains(&responses(&stepper)), "{} were answered at once", responses(&stepper));
    stepper.pass(Duration::from_millis(2));
    assert_eq!(responses(&stepper), 201);
}

#[test]
fn what_a_snapshot_replaces_is_left_to_the_host_to_drop() {
    let mut stepper = Stepper::new(1, 0);
    stepper.write(1);
    let first = Arc::downgrade(&stepper.consensus(1).applied().state.history.revisions[0]);
    stepper.write_for(1, 3);
    // The log's entry and the old snapshots have references to that revision's writes.
    let with_garbage = first.strong_count();
    stepper.events.clear();
    assert!(
        first.strong_count() + 2 < with_garbage,
        "{with_garbage} references became {}",
        first.strong_count()
    );
}

/// It has the default failover time and timeout, so a step that takes a second fails it.
#[test]
#[ignore = "it takes minutes without optimization, and needs a machine that keeps up"]
fn many_commits_that_each_scanned_a_large_table_go_through_under_one_leader() {
    let replicas = three(|_| Replica::builder());
    for batch in 0..300_u32 {
        let keys = || (0..1000).map(|row| (batch * 1000 + row).to_be_bytes());
        replicas[0].transact(|txn| keys().try_for_each(|key| txn.put("large", key, "v"))).unwrap();
    }
    let scan = |number: usize| {
        let mut txn = replicas[number % 3].begin();
        assert_eq!(txn.scan("large", ..).unwrap().len(), 300_000);
        txn.put("results", number.to_string(), "v").unwrap();
        txn
    };
    let transactions: Vec<_> = (0..250).map(scan).collect();
    let leader = || {
        replicas[0].instance.copy().unwrap().turn(|turn| match turn.protocol() {
            crate::protocol::Replication::Running(running, _) => running.consensus.leader(),
            _ => None,
        })
    };
    let before = leader();
    let commits: Vec<_> = transactions.into_iter().map(|txn| txn.commit_async()).collect();
    commits.into_iter().for_each(|commit| entente_core::wait::block_on(commit).unwrap());
    assert!(before.is_some() && leader() == before);
}

#[test]
fn a_leader_keeps_the_entries_that_a_slow_follower_lacks_but_only_up_to_a_limit() {
    let mut stepper = Stepper::new(3, 0);
    stepper.write_for(1, 4);
    stepper.hung.insert(2);
    let (stuck_at, mut most_kept) = (stepper.consensus(2).metrics(|it| it.last_log_index), 0);
    let snapshot = |stepper: &Stepper| stepper.consensus(1).metrics(|it| it.snapshot.index());
    while stepper.consensus(1).metrics(|it| it.purged.index()) <= stuck_at {
        most_kept = snapshot(&stepper).unwrap().saturating_sub(stuck_at.unwrap());
        assert!(entries(&stepper, 1) < 1000);
        stepper.write(1);
        stepper.pass(SECOND / 100);
    }
    assert!(most_kept > 10, "it kept {most_kept} entries that a snapshot covered");
}

#[test]
fn snapshots_grow_rarer_as_the_state_grows() {
    let mut stepper = Stepper::new(1, 0);
    let mut snapshots_in_200_writes = || {
        let latest = |_| {
            stepper.write(1);
            stepper.pass(SECOND / 10);
            stepper.consensus(1).metrics(|it| it.snapshot.index())
        };
        std::collections::BTreeSet::from_iter((0..200).map(latest)).len()
    };
    // It is the history that grows.
    let counts = [(); 2].map(|()| snapshots_in_200_writes());
    assert!(counts[0] >= 10 && (2..=5).contains(&counts[1]), "{counts:?}");
}
