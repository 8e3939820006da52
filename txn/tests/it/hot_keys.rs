//! Many transactions on one key.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::thread;

use entente_txn::internal::PollOperations;
use entente_txn::lock::Resource;
use entente_txn::{Concurrency, Operations, Store, Table, Transaction};

use crate::support::{Flag, builder, once, setups};

const COUNTS: Table<u8, u32> = Table::new("counts");

fn can_read(txn: &mut Transaction) -> bool {
    once(|cx| txn.poll_get(cx, "t", b"k")).map(Result::unwrap).is_ready()
}

/// A store in which two transactions have read the key `k`, and have then both tried to write it.
fn store_with_a_hot_key() -> Store {
    let store = Store::builder().in_memory();
    let [mut first, mut second] = [(); 2].map(|()| store.begin());
    assert!(can_read(&mut first) && can_read(&mut second));
    assert!(once(|cx| first.poll_write(cx, "t", b"k", None)).is_pending());
    assert!(second.delete("t", "k").is_err_and(|error| error.is_conflict()));
    first.delete("t", "k").and_then(|()| first.commit()).unwrap();
    store
}

/// Has two readers wait for a writer of `k`, which then ends.
fn readers_behind_a_writer(store: &Store) -> [Transaction; 2] {
    let mut writer = store.begin();
    writer.put("t", "k", "v").unwrap();
    let mut readers = [(); 2].map(|()| store.begin());
    assert!(!readers.iter_mut().any(can_read));
    readers
}

#[test]
fn readers_that_queue_for_a_hot_key_take_turns_so_that_each_can_write_it() {
    let store = store_with_a_hot_key();
    let [mut first, mut second] = readers_behind_a_writer(&store);
    assert!(can_read(&mut first) && !can_read(&mut second));
    first.put("t", "k", "first").and_then(|()| first.commit()).unwrap();
    assert_eq!(second.get("t", "k").unwrap().as_deref(), Some(&b"first"[..]));
    second.put("t", "k", "second").and_then(|()| second.commit()).unwrap();
}

#[test]
fn readers_share_a_key_that_has_no_writer_or_that_is_not_hot() {
    let store = store_with_a_hot_key();
    assert!([(); 2].map(|()| store.begin()).iter_mut().all(can_read));
    assert!(readers_behind_a_writer(&Store::builder().in_memory()).iter_mut().all(can_read));
}

#[test]
fn read_only_transactions_always_share() {
    let store = store_with_a_hot_key();
    let (mut writer, mut readers) = (store.begin(), [(); 2].map(|()| store.begin_read_only()));
    writer.put("t", "k", "v").unwrap();
    assert!(!readers.iter_mut().any(can_read));
    drop(writer);
    assert!(readers.iter_mut().all(can_read));
}

#[test]
fn a_key_cools_down_when_its_readers_no_longer_write_it() {
    let store = store_with_a_hot_key();
    let are_shared = || {
        let mut readers = readers_behind_a_writer(&store);
        let are_shared = readers.iter_mut().all(can_read);
        readers.into_iter().for_each(|mut reader| assert!(can_read(&mut reader)));
        are_shared
    };
    assert!(matches!([(); 8].map(|()| are_shared()), [false, .., true]));
}

#[test]
fn the_read_of_a_hot_key_can_be_released_like_any_other() {
    let store = store_with_a_hot_key();
    let [mut first, mut second] = readers_behind_a_writer(&store);
    assert!(can_read(&mut first));
    first.release(&Resource::record("t", "k").unwrap()).unwrap();
    assert!(can_read(&mut second));
}

/// With each waiter behind all the earlier ones, this would have 200 million edges, and not end.
#[test]
fn each_of_a_long_queue_has_few_blockers_and_is_woken_once_in_its_turn() {
    let store = Store::builder().in_memory();
    let claim = |(txn, flag): &mut (Transaction, Arc<Flag>)| {
        flag.poll(|cx| txn.poll_get_for_update(cx, "t", b"k")).map(Result::unwrap)
    };
    let mut queue = Vec::from_iter((0..20_000_u32).map(|nth| {
        let mut waiter = (store.begin(), Flag::new());
        // Others could be waiting for it, so the search for a cycle can't be skipped.
        waiter.0.put("own", nth.to_be_bytes(), "").unwrap();
        assert_eq!(claim(&mut waiter).is_ready(), nth == 0);
        waiter
    }));
    assert!(store.waits().iter().all(|wait| wait.blockers.len() <= 2));
    queue.reverse();
    while let Some(mut first) = queue.pop() {
        assert!(first.1.is_woken() && claim(&mut first).is_ready());
        assert!(queue.last().is_none_or(|next| !next.1.is_woken()));
    }
}

#[test]
fn a_cycle_through_the_middle_of_a_long_queue_is_found() {
    let store = Store::builder().in_memory();
    let claim =
        |txn: &mut Transaction, key: &str| once(|cx| txn.poll_get_for_update(cx, "t", key.as_bytes()));
    let mut queue = Vec::from_iter((0..1000).map(|nth| {
        let mut txn = store.begin();
        assert!(claim(&mut txn, &nth.to_string()).is_ready());
        assert_eq!(claim(&mut txn, "hot").is_ready(), nth == 0);
        txn
    }));
    _ = claim(&mut queue[0], "500");
    let is_victim = |txn: &mut Transaction| matches!(claim(txn, "hot"), Poll::Ready(Err(_)));
    assert!(is_victim(&mut queue[500]));
    assert!(!queue[1..500].iter_mut().any(is_victim) && !queue[501..].iter_mut().any(is_victim));
    assert!(matches!(claim(&mut queue[0], "500"), Poll::Ready(Ok(None))));
}

#[test]
fn under_timestamp_ordering_writers_are_blocked_by_the_first_and_go_on_past_one_that_gives_up() {
    let store = builder(Concurrency::Timestamp).in_memory();
    let (mut queue, flag) = ([(); 4].map(|()| store.begin()), Flag::new());
    let write = |txn: &mut Transaction| flag.poll(|cx| txn.poll_write(cx, "t", b"k", None)).is_ready();
    assert_eq!(queue.each_mut().map(write), [true, false, false, false]);
    assert!(store.waits().iter().all(|wait| wait.blockers.iter().map(|it| it.id).eq([queue[0].id()])));

    let [first, mut second, mut third, _] = queue;
    drop(first);
    assert!(!write(&mut third));
    second.cancel();
    assert!(flag.is_woken() && write(&mut third));
}

/// Has 16 threads each add to two of four keys, with `get` and then `put`. It gives the tries for each commit.
fn tries_per_commit(store: &Store) -> f64 {
    const ROUNDS: u32 = 200;
    let tries = AtomicU32::new(0);
    let add = |keys: [u8; 2]| {
        store.transact(|txn| {
            tries.fetch_add(1, Relaxed);
            keys.iter().try_for_each(|key| {
                let count = COUNTS.get(txn, key)?.unwrap_or(0);
                thread::yield_now();
                COUNTS.put(txn, key, &(count + 1))
            })
        })
    };
    thread::scope(|scope| {
        for thread in 0..16 {
            scope.spawn(move || (0..ROUNDS).for_each(|it| add([thread % 2, 2 + it as u8 % 2]).unwrap()));
        }
    });
    let counts = store.read(|txn| COUNTS.scan(txn, .., None)).unwrap();
    assert_eq!(counts, [0, 1, 2, 3].map(|key| (key, 8 * ROUNDS)));
    f64::from(tries.into_inner()) / f64::from(16 * ROUNDS)
}

#[test]
fn sixteen_threads_that_get_and_put_four_keys_lose_no_update_and_by_default_seldom_retry() {
    for (concurrency, policy) in setups() {
        tries_per_commit(&builder(concurrency).deadlock_policy(policy).in_memory());
    }
    let tries = tries_per_commit(&Store::builder().in_memory());
    assert!(tries < 2.0, "{tries} tries for each commit");
}
