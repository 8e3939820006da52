//! A transaction that is begun inside another, on the same thread and store.

use std::sync::{Barrier, mpsc};
use std::thread;

use entente_core::wait::block_on;
use entente_txn::{Concurrency, Error, Operations, Policy, Store};

use crate::support::{POLICIES, builder, contents, put, setups};

#[track_caller]
fn assert_names_the_cause(outcome: Result<impl std::fmt::Debug, Error>) {
    let Err(Error::Deadlock(cycle)) = outcome else { panic!("{outcome:?}") };
    assert!(cycle.to_string().contains("a transaction that was begun inside it"), "{cycle}");
}

#[test]
fn an_inner_transaction_that_needs_a_key_of_the_outer_ends_under_every_scheduler() {
    for (concurrency, policy) in setups() {
        let store = builder(concurrency).deadlock_policy(policy).in_memory();
        let mut inner = None;
        let outer = store.transact(|txn| {
            txn.put("t", "k", "outer")?;
            inner = Some(store.transact(|txn| txn.get_for_update("t", "k")));
            Ok::<_, Error>(())
        });
        match concurrency {
            Concurrency::Optimistic => assert_eq!(inner.unwrap().unwrap(), None, "it has no need to wait"),
            _ => assert_names_the_cause(inner.unwrap()),
        }
        outer.unwrap();
        assert_eq!(contents(&store), "k=outer", "{concurrency:?}, {policy:?}");
    }
}

#[test]
fn an_outer_transaction_that_an_inner_one_spoils_every_time_ends_too() {
    for (concurrency, policy) in setups() {
        let store = builder(concurrency).deadlock_policy(policy).in_memory();
        assert_names_the_cause(store.transact(|txn| {
            txn.get("t", "k")?;
            put(&store, "k", "inner")?;
            txn.put("t", "k", "outer")
        }));
    }
}

#[test]
fn the_same_goes_for_futures() {
    let store = Store::builder().in_memory();
    assert_names_the_cause(block_on(store.transact_async(async |outer| {
        outer.put_async("t", "k", "outer").await?;
        store.transact_async(async |inner| inner.get_async("t", "k").await).await
    })));
}

#[test]
fn a_cycle_through_a_transaction_of_another_thread_is_found() {
    let store = Store::builder().in_memory();
    let mut other = store.begin();
    other.put("t", "b", "other").unwrap();
    let mut other = Some(other);
    thread::scope(|scope| {
        assert_names_the_cause(store.transact(|outer| {
            outer.put("t", "a", "outer")?;
            let mut other = other.take().unwrap();
            scope.spawn(move || other.put("t", "a", "other").and_then(|()| other.commit()).unwrap());
            put(&store, "b", "inner")
        }));
    });
    assert_eq!(contents(&store), "a=other b=other");
}

#[test]
fn an_outer_transaction_that_was_begun_by_hand_counts_too() {
    thread::scope(|scope| {
        for policy in POLICIES {
            scope.spawn(move || {
                let store = Store::builder().deadlock_policy(policy).in_memory();
                let mut outer = store.begin();
                outer.put("t", "k", "outer").unwrap();
                assert_names_the_cause(store.read(|txn| txn.get("t", "k")));
                outer.commit().unwrap();
            });
        }
    });
}

#[test]
fn of_two_threads_whose_inner_transactions_each_need_the_outer_of_the_other_one_gets_the_error() {
    for policy in POLICIES {
        let (store, both_hold) = (Store::builder().deadlock_policy(policy).in_memory(), Barrier::new(2));
        let cross = |[own, other]: [&str; 2]| {
            store.transact(|outer| {
                outer.put("t", own, "outer")?;
                both_hold.wait();
                put(&store, other, "inner")
            })
        };
        let ends = thread::scope(|scope| {
            [["a", "b"], ["b", "a"]].map(|keys| scope.spawn(move || cross(keys))).map(|it| it.join().unwrap())
        });
        let mut errors = Vec::from_iter(ends.into_iter().filter(Result::is_err));
        assert_eq!(errors.len(), 1, "{policy:?}: {errors:?}");
        assert_names_the_cause(errors.remove(0));
    }
}

#[test]
fn an_inner_transaction_may_wait_for_one_that_does_not_enclose_it() {
    let (store, (has_written, written)) = (&Store::builder().in_memory(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut other = store.begin();
            other.put("t", "b", "other").unwrap();
            has_written.send(()).unwrap();
            while store.waits().is_empty() {
                thread::yield_now();
            }
            // The inner one looks for a cycle several times meanwhile.
            thread::sleep(std::time::Duration::from_millis(50));
            other.commit().unwrap();
        });
        written.recv().unwrap();
        store.transact(|outer| outer.put("t", "a", "outer").and_then(|()| put(store, "b", "inner"))).unwrap();
    });
    assert_eq!(contents(store), "a=outer b=inner");
}

#[test]
fn a_transaction_on_another_store_is_not_taken_for_the_outer_one() {
    let [one, other] = [(); 2].map(|()| Store::builder().in_memory());
    assert_ne!(one.begin().id(), other.begin().id());
}

#[test]
fn with_a_limit_on_its_retries_an_inner_transaction_keeps_to_its_policy() {
    let store = Store::builder().deadlock_policy(Policy::NoWait).retry_limit(10).in_memory();
    let outcome =
        store.transact(|outer| outer.put("t", "k", "outer").and_then(|()| put(&store, "k", "inner")));
    assert!(outcome.is_err_and(|error| error.is_conflict()));
}
