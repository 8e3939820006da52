//! The store as a participant in two-phase commit.

use std::task::{Context, Poll};

use entente_io::MemoryStorage;
use entente_txn::internal::{Branch, PollOperations, StoreSteps};
use entente_txn::{
    Attempt, Concurrency, Conflict, Error, KeyRange, Operations, Policy, Reason, Store, TransactionId, Vote,
};

use crate::support::{Flag, PumpedStore, SCHEDULERS, builder, contents, member, once, pumped, put};

fn open(concurrency: Concurrency, storage: &MemoryStorage) -> PumpedStore {
    PumpedStore::open(builder(concurrency), storage.clone()).unwrap()
}

fn remote(time: u64) -> Attempt {
    Attempt::new(TransactionId { time, origin: member(9, 9) })
}

fn prepare(store: &PumpedStore, branch: &mut Branch) -> Result<Vote, Error> {
    pumped(store, |cx| branch.poll_prepare(cx, b"ask node 9"))
}

/// Whether a new transaction can write `key` and commit with no wait.
fn can_write(store: &PumpedStore, attempt: Attempt, table: &str, key: &str) -> bool {
    let mut branch = store.branch(attempt);
    matches!(once(|cx| branch.poll_write(cx, table, key.as_bytes(), Some(b"other"))), Poll::Ready(Ok(())))
        && matches!(pumped(store, |cx| branch.poll_commit(cx)), Ok(()))
}

#[test]
fn a_prepared_branch_comes_back_with_its_claims_across_checkpoints_and_restarts() {
    for (concurrency, commit) in
        SCHEDULERS.into_iter().flat_map(|scheduler| [(scheduler, true), (scheduler, false)])
    {
        let storage = MemoryStorage::new();
        let mut store = open(concurrency, &storage);
        put(&store, "x", "old").unwrap();
        let (attempt, mut branch) = (remote(100), store.branch(remote(100)));
        branch
            .get("t", "read")
            .and(branch.scan("scanned", ..).map(drop))
            .and(branch.put("t", "x", "new"))
            .unwrap();
        assert_eq!(prepare(&store, &mut branch).unwrap(), Vote::Prepared);
        drop(branch);
        for restart in 0..4 {
            let prepared = store.prepared();
            assert_eq!(
                (prepared.len(), prepared[0].attempt, &prepared[0].note[..]),
                (1, attempt, &b"ask node 9"[..])
            );
            assert!(once(|cx| store.begin().poll_get(cx, "t", b"x")).is_pending(), "{concurrency:?}");
            // Under timestamp ordering, only an earlier writer could spoil what it read.
            let rival =
                || if concurrency == Concurrency::Timestamp { remote(99) } else { store.attempt(None) };
            for (table, key) in [("t", "x"), ("t", "read"), ("scanned", "phantom")] {
                assert!(!can_write(&store, rival(), table, key), "{concurrency:?} {key} after {restart}");
            }
            assert!(can_write(&store, store.attempt(None), "u", "unrelated"));
            if restart % 2 == 1 {
                store.checkpoint().unwrap();
            }
            storage.power_cut();
            store = open(concurrency, &storage);
        }
        for _ in 0..2 {
            if commit { store.commit_prepared(attempt.id) } else { store.abort_prepared(attempt.id) }
                .wait()
                .unwrap();
            storage.power_cut();
            store = open(concurrency, &storage);
            assert_eq!(
                (store.prepared(), &*contents(&store)),
                (vec![], if commit { "x=new" } else { "x=old" })
            );
        }
    }
}

#[test]
fn polls_leave_the_disk_to_the_logs_task() {
    let store = open(Concurrency::Locking, &MemoryStorage::new());
    let (flag, mut branch) = (Flag::new(), store.branch(remote(1)));
    branch.put("t", "x", "1").unwrap();
    assert!(
        flag.poll(|cx| branch.poll_prepare(cx, b"")).is_pending() && store.needs_pump() && !flag.is_woken()
    );
    store.pump().unwrap();
    assert!(flag.is_woken() && !store.needs_pump());
    assert!(matches!(flag.poll(|cx| branch.poll_prepare(cx, b"")), Poll::Ready(Ok(Vote::Prepared))));
    // A decision that is sent twice is not acknowledged before the first is durable.
    let (first, second) = (store.commit_prepared(remote(1).id), store.commit_prepared(remote(1).id));
    assert!(!first.is_done() && !second.is_done() && !store.needs_pump());
    store.pump().unwrap();
    assert!(first.is_done() && second.is_done());
}

#[test]
fn a_reader_commits_only_once_what_it_saw_is_durable() {
    for (concurrency, value) in
        SCHEDULERS.into_iter().flat_map(|scheduler| [(scheduler, Some(&b"2"[..])), (scheduler, None)])
    {
        let store = open(concurrency, &MemoryStorage::new());
        put(&store, "x", "1").and(put(&store, "y", "1")).unwrap();
        let [mut writer, mut getter, mut scanner, mut other] =
            [(); 4].map(|()| store.branch(store.attempt(None)));
        assert!(
            once(|cx| writer.poll_write(cx, "t", b"x", value)).is_ready()
                && once(|cx| writer.poll_commit(cx)).is_pending()
        );
        assert_eq!(getter.get("t", "x").unwrap().as_deref(), value);
        scanner.scan("t", ..).and(other.get("t", "y")).unwrap();
        assert!(
            once(|cx| getter.poll_commit(cx)).is_pending() && once(|cx| scanner.poll_commit(cx)).is_pending()
        );
        assert!(once(|cx| other.poll_commit(cx)).is_ready());
    }
}

#[test]
fn a_branch_that_only_read_prepares_under_optimistic_control_alone() {
    for (concurrency, vote) in SCHEDULERS.into_iter().zip([Vote::ReadOnly, Vote::Prepared, Vote::ReadOnly]) {
        let store = open(concurrency, &MemoryStorage::new());
        let mut branch = store.branch(remote(1));
        branch.get("t", "x").unwrap();
        assert_eq!(prepare(&store, &mut branch).unwrap(), vote);
    }
}

#[test]
fn a_read_timestamp_is_respected_after_a_restart_and_after_it_is_collected() {
    for restart in [false, true] {
        let storage = MemoryStorage::new();
        let mut store = open(Concurrency::Timestamp, &storage);
        let mut reader = store.branch(remote(100));
        reader.get("t", "x").unwrap();
        assert_eq!(prepare(&store, &mut reader).unwrap(), Vote::ReadOnly);
        if restart {
            store.checkpoint().unwrap();
            storage.power_cut();
            store = open(Concurrency::Timestamp, &storage);
        } else {
            (0..10_000).for_each(|key| drop(store.read(|txn| txn.get("t", key.to_string())).unwrap()));
        }
        let Err(Error::Conflict(conflict)) = store.branch(remote(50)).put("t", "x", "1") else { panic!() };
        let Conflict::TooOld { time } = *conflict else { panic!("{conflict}") };
        assert!(can_write(&store, remote(time + 1), "t", "x"));
    }
}

#[test]
fn a_branch_that_arrives_a_little_late_reads_the_past() {
    let store = builder(Concurrency::Timestamp).in_memory();
    (1..=100).for_each(|value| put(&store, "x", &value.to_string()).unwrap());
    assert_eq!(store.branch(remote(40)).get("t", "x").unwrap().unwrap(), b"40");
}

#[test]
fn a_prepare_that_is_dropped_before_its_vote_holds_nothing() {
    for concurrency in SCHEDULERS {
        let store = open(concurrency, &MemoryStorage::new());
        let mut branch = store.branch(remote(1));
        branch.put("t", "x", "1").unwrap();
        assert!(once(|cx| branch.poll_prepare(cx, b"")).is_pending());
        drop(branch);
        assert!(store.prepared().is_empty() && can_write(&store, store.attempt(None), "t", "x"));
    }
}

#[test]
fn a_prepared_branch_is_never_wounded_or_begun_again() {
    let store =
        PumpedStore::open(Store::builder().deadlock_policy(Policy::WoundWait), MemoryStorage::new()).unwrap();
    let (mut old, mut young) = (store.branch(remote(1)), store.branch(remote(2)));
    young.put("t", "x", "1").and(prepare(&store, &mut young)).unwrap();
    assert!(once(|cx| old.poll_get(cx, "t", b"x")).is_pending());
    assert!(matches!(store.branch(remote(2)).failure(), Some(Error::Invalid(_))));
    store.commit_prepared(remote(2).id).wait().unwrap();
    assert_eq!(old.get("t", "x").unwrap().unwrap(), b"1");
}

#[test]
fn the_scheduler_can_change_only_when_nothing_is_in_doubt() {
    let storage = MemoryStorage::new();
    let store = open(Concurrency::Locking, &storage);
    let mut branch = store.branch(remote(1));
    branch.put("t", "x", "1").and(prepare(&store, &mut branch)).and(store.close()).unwrap();
    let refusal = builder(Concurrency::Timestamp).open(storage.clone()).unwrap_err().to_string();
    assert_eq!(
        refusal,
        "transaction 1.9.9 is in doubt under Locking; resolve it before changing to Timestamp"
    );
    open(Concurrency::Locking, &storage).commit_prepared("1.9.9".parse().unwrap()).wait().unwrap();
    assert_eq!(contents(&open(Concurrency::Timestamp, &storage)), "x=1");
}

#[test]
fn a_wait_is_reported_and_can_be_aborted_only_while_it_lasts() {
    let store = Store::builder().in_memory();
    let [mut holder, mut first, mut second] = [1, 2, 3].map(|time| store.branch(remote(time)));
    holder.put("t", "x", "1").unwrap();
    assert!(store.waits().is_empty() && once(|cx| first.poll_get(cx, "t", b"x")).is_pending());
    let wait = store.waits().remove(0);
    assert_eq!(
        (wait.waiter, &wait.blockers[..], &*wait.resource),
        (remote(2), &[remote(1)][..], r#"t["x"]"#)
    );

    let reason = || Reason::Busy { behind: "1".into(), resource: "x".into() };
    assert!(store.abort_waiter(wait.number, reason()));
    assert!(first.get("t", "y").unwrap_err().is_conflict());
    assert!(store.waits().is_empty());

    assert!(once(|cx| second.poll_scan(cx, "t", &KeyRange::default())).is_pending());
    let number = store.waits()[0].number;
    drop(holder);
    assert!(!store.abort_waiter(number, reason()) && second.scan("t", ..).is_ok());
}

/// `select!` and `join!` poll a future that wasn't woken. If that poll woke it, it would spin for as long as it waits.
#[test]
fn a_needless_poll_neither_wakes_a_waiting_call_nor_renews_its_wait() {
    type Call = fn(&mut Branch, &mut Context<'_>) -> Poll<Result<(), Error>>;
    let calls: [(&str, Call); 7] = [
        ("get", |it, cx| it.poll_get(cx, "t", b"x").map_ok(drop)),
        ("get_for_update", |it, cx| it.poll_get_for_update(cx, "t", b"x").map_ok(drop)),
        ("put", |it, cx| it.poll_write(cx, "t", b"x", Some(b"2"))),
        ("long scan", |it, cx| it.poll_scan(cx, "t", &KeyRange::default()).map_ok(drop)),
        ("short scan", |it, cx| it.poll_scan(cx, "t", &KeyRange::default().limit(1)).map_ok(drop)),
        ("commit", |it, cx| it.poll_commit(cx)),
        ("prepare", |it, cx| it.poll_prepare(cx, b"").map_ok(drop)),
    ];
    for (concurrency, (name, call)) in SCHEDULERS.into_iter().flat_map(|it| calls.map(|call| (it, call))) {
        // Its constraint makes a commit wait too.
        let reads_x = builder(concurrency).constraint("reads x", "u", |check| {
            check.get("t", "x")?;
            Ok(())
        });
        let store = reads_x.in_memory();
        let [mut holder, mut waiter] = [1, 2].map(|time| store.branch(remote(time)));
        holder.put("t", "x", "1").and(waiter.put("u", "y", "1")).unwrap();
        assert!(matches!(once(|cx| holder.poll_prepare(cx, b"")), Poll::Ready(Ok(Vote::Prepared))));

        let flag = Flag::new();
        let mut poll = || flag.poll(|cx| call(&mut waiter, cx));
        if poll().is_ready() {
            assert_eq!((concurrency, name), (Concurrency::Optimistic, "put"), "it didn't wait");
            continue;
        }
        let number = store.waits()[0].number;
        assert!(poll().is_pending() && !flag.is_woken(), "{name} woke itself under {concurrency:?}");
        assert_eq!(store.waits()[0].number, number, "{name} under {concurrency:?}");
        store.commit_prepared(remote(1).id).wait().unwrap();
        assert!(flag.is_woken() && matches!(poll(), Poll::Ready(Ok(()))), "{name} under {concurrency:?}");
    }
}

#[test]
fn a_timestamp_that_no_clock_could_reach_is_refused() {
    let store = builder(Concurrency::Timestamp).in_memory();
    store.observe(u64::MAX);
    assert!(matches!(store.branch(remote(u64::MAX)).failure(), Some(Error::Invalid(_))));
    assert_eq!(store.time(), 0);
}
