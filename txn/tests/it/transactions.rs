//! One transaction at a time: nesting, constraints, limits and types.

use std::pin::pin;

use entente_io::MemoryStorage;
use entente_txn::internal::{PollOperations, StoreSteps};
use entente_txn::limits::{MAX_KEY, MAX_NESTING, MAX_VALUE};
use entente_txn::lock::Resource;
use entente_txn::{Attempt, Concurrency, Error, KeyRange, Operations, Store, Table};

use crate::support::{Flag, SCHEDULERS, builder, contents, once, put, rows};

#[test]
fn a_child_aborts_alone_and_commits_only_into_its_parent() -> Result<(), Error> {
    for (concurrency, commit) in
        SCHEDULERS.into_iter().flat_map(|scheduler| [(scheduler, true), (scheduler, false)])
    {
        let store = builder(concurrency).in_memory();
        let mut txn = store.begin();
        txn.put("t", "a", "parent")?;
        let mut kept = txn.nested()?;
        kept.put("t", "b", "child")?;
        let mut dropped = kept.nested()?;
        dropped.delete("t", "a").and(dropped.put("t", "b", "grandchild"))?;
        assert_eq!(rows(&mut *dropped)?, "b=grandchild");
        drop(dropped);
        kept.commit()?;
        if commit {
            txn.commit()?
        } else {
            drop(txn)
        }
        assert_eq!(contents(&store), if commit { "a=parent b=child" } else { "" });
    }
    Ok(())
}

#[test]
fn a_constraint_over_two_keys_holds_against_concurrent_commits() {
    for concurrency in SCHEDULERS {
        let one_stays = |check: &mut entente_txn::Check<'_>| {
            assert!(
                check.written().iter().all(|(_, value)| value.is_none()) || check.before("t", "x")?.is_none()
            );
            if check.scan("t", ..)?.is_empty() { Err("nobody is left".into()) } else { Ok(()) }
        };
        let store = builder(concurrency).constraint("on call", "t", one_stays).in_memory();
        store.transact(|txn| txn.put("t", "x", "1").and(txn.put("t", "y", "1"))).unwrap();
        let mut both = ["x", "y"].map(|key| (store.branch(store.attempt(None)), key));
        both.iter_mut().for_each(|(txn, key)| txn.delete("t", key).unwrap());
        let mut poll = |at: usize| once(|cx| both[at].0.poll_commit(cx));
        let results = [0, 1, 0, 1].map(&mut poll).map(|poll| poll.map(|result| result.is_ok()));
        assert!(
            results[2].is_ready() && results[3].is_ready() && results[2] != results[3],
            "{concurrency:?}"
        );
        let left = contents(&store);
        let refusal = store.transact(|txn| txn.delete("t", &left[..1])).unwrap_err().to_string();
        assert_eq!(refusal, r#"the transaction breaks the constraint "on call": nobody is left"#);
        assert_eq!(contents(&store), left);
    }
}

#[test]
fn basic_two_phase_locking_frees_reads_early_and_leaks_no_write() -> Result<(), Error> {
    let store = Store::builder().in_memory();
    let (mut txn, mut other) = (store.begin(), store.begin());
    txn.get("t", "x").and(txn.put("t", "y", "1"))?;
    txn.release(&Resource::database())?;
    other.put("t", "x", "2")?;
    assert!(once(|cx| other.poll_get(cx, "t", b"y")).is_pending());
    let refusal = txn.get("t", "z").unwrap_err().to_string();
    assert_eq!(refusal, r#"can't lock t["z"]: two-phase locking allows no new lock after a release"#);
    txn.put("t", "y", "3").and(txn.commit())?;
    assert_eq!(other.get("t", "y")?.unwrap(), b"3");
    Ok(())
}

/// Each try reads x, lets a younger transaction try to change it, and writes it.
#[test]
fn a_transaction_that_keeps_losing_is_given_way_to() {
    for concurrency in [Concurrency::Optimistic, Concurrency::Timestamp] {
        let (store, mut tries) = (builder(concurrency).in_memory(), 0);
        let finished = store.transact(|txn| {
            tries += 1;
            txn.get("t", "x")?;
            let mut rival = store.branch(store.attempt(None));
            if once(|cx| rival.poll_write(cx, "t", b"x", Some(b"short"))).is_ready() {
                assert!(once(|cx| rival.poll_commit(cx)).is_ready());
            }
            txn.put("t", "x", "long")
        });
        assert_eq!(
            (finished.is_ok(), tries, &*contents(&store)),
            (true, Attempt::STARVATION_LIMIT + 1, "x=long")
        );
    }
}

#[test]
fn the_users_error_aborts_without_a_retry_and_retries_can_be_limited() {
    let (store, mut tries) = (builder(Concurrency::Optimistic).retry_limit(2).in_memory(), 0);
    let own = store.try_transact(|txn| -> Result<(), Box<dyn std::error::Error>> {
        txn.put("t", "x", "1")?;
        Err("no funds".into())
    });
    assert_eq!((own.unwrap_err().to_string(), contents(&store)), ("no funds".into(), String::new()));
    let lost = store.transact(|txn| {
        tries += 1;
        txn.get("t", "x").and(put(&store, "x", "rival")).and(txn.put("t", "y", "1"))
    });
    assert!(lost.unwrap_err().is_conflict() && tries == 3);
}

#[test]
fn an_optimistic_transaction_never_sees_a_state_that_did_not_exist() {
    let store = builder(Concurrency::Optimistic).in_memory();
    let mut txn = store.begin();
    txn.get("t", "x").unwrap();
    store.transact(|txn| txn.put("t", "x", "1").and(txn.put("t", "y", "1"))).unwrap();
    assert!(txn.get("t", "y").unwrap_err().is_conflict());
}

#[test]
fn a_reader_under_timestamp_ordering_keeps_its_view_however_much_is_written() {
    let store = builder(Concurrency::Timestamp).in_memory();
    put(&store, "x", "0").and(put(&store, "y", "0")).unwrap();
    let mut reader = store.begin_read_only();
    store.transact(|txn| txn.delete("t", "y").and(txn.put("t", "z", "1"))).unwrap();
    (1..20_000).for_each(|value| put(&store, "x", &value.to_string()).unwrap());
    assert!(matches!(reader.put("t", "x", "1"), Err(Error::Invalid(_))));
    assert_eq!(rows(&mut reader).unwrap(), "x=0 y=0");
    reader.commit().unwrap();
}

#[test]
fn a_long_scan_merges_its_own_writes_and_a_limit_protects_only_what_was_read() -> Result<(), Error> {
    const NUMBERS: Table<u32, ()> = Table::new("numbers");
    for concurrency in SCHEDULERS {
        let store = builder(concurrency).in_memory();
        store.transact(|txn| (0..3000).try_for_each(|n| NUMBERS.put(txn, &(2 * n), &())))?;
        let mut txn = store.begin();
        (0..2000).try_for_each(|n| {
            if n % 2 == 0 { NUMBERS.delete(&mut txn, &(3 * n)) } else { NUMBERS.put(&mut txn, &(3 * n), &()) }
        })?;
        for limit in [0, 1, 511, 512, 513, 2000, 9999] {
            let expected = (0..6000).filter(|n| (n % 2 == 0) != (n % 3 == 0)).take(limit).map(|n| (n, ()));
            assert_eq!(NUMBERS.scan(&mut txn, .., Some(limit))?, Vec::from_iter(expected));
        }
        drop(txn);
        let (mut early, mut scanner) = (store.begin(), store.begin());
        scanner.scan("numbers", KeyRange::from(..).limit(2))?;
        if concurrency != Concurrency::Locking {
            NUMBERS.put(&mut early, &3, &()).and(early.commit()).and(scanner.commit())?;
        }
    }
    Ok(())
}

#[test]
fn what_is_past_a_limit_is_refused_and_changes_nothing() -> Result<(), Error> {
    let storage = MemoryStorage::new();
    let store = Store::builder().open(storage.clone())?;
    let (mut txn, big) = (store.begin(), vec![1; MAX_VALUE + 1]);
    let too_large =
        |result: Result<(), Error>| assert!(matches!(result, Err(Error::TooLarge { .. })), "{result:?}");
    too_large(txn.put("big", &big[..=MAX_KEY], ""));
    too_large(txn.put("big", "x", &big));
    too_large(txn.put(&"n".repeat(256), "x", ""));
    assert!(["", "a\0b"].iter().all(|table| matches!(txn.put(table, "x", ""), Err(Error::Invalid(_)))));
    txn.put("t", &big[..MAX_KEY], "")?;
    assert_eq!(txn.scan("t", ..=&big[..MAX_KEY])?.len(), 1);
    [0, 1, 2, 2].iter().try_for_each(|&key| txn.put("big", [key], &big[1..]))?;
    too_large(txn.put("big", [3], &big[1..]));
    txn.commit()?;
    // The values that a transaction replaces are logged too.
    too_large(store.transact(|txn| (0..2).try_for_each(|key| txn.put("big", [key], &big[2..]))));
    let mut branch = store.branch(store.attempt(None));
    (0..MAX_NESTING).try_for_each(|_| branch.begin_nested())?;
    too_large(branch.begin_nested());
    let lengths = |store: Store| {
        store.read(|txn| txn.scan("big", ..)).map(|rows| Vec::from_iter(rows.iter().map(|row| row.1.len())))
    };
    assert_eq!(lengths(store)?, [MAX_VALUE; 3]);
    storage.power_cut();
    assert_eq!(lengths(Store::builder().open(storage)?)?, [MAX_VALUE; 3]);
    Ok(())
}

#[test]
fn a_dropped_operation_gives_up_its_place_and_leaves_the_transaction_open() {
    let store = Store::builder().in_memory();
    let [mut holder, mut writer, mut reader] = [(); 3].map(|()| store.begin());
    holder.get("t", "x").unwrap();
    let (flag, mut write) = (Flag::new(), Box::pin(writer.put_async("t", "x", "1")));
    assert!(store.waits().is_empty() && once(|cx| write.as_mut().poll(cx)).is_pending());
    let mut read = pin!(reader.get_async("t", "x"));
    assert!(flag.poll(|cx| read.as_mut().poll(cx)).is_pending());
    drop(write);
    assert!(flag.is_woken() && once(|cx| read.poll(cx)).is_ready());
    writer.put("t", "y", "1").and(writer.commit()).unwrap();
    assert_eq!(contents(&store), "y=1");
}
