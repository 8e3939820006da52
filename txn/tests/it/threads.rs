//! Real threads, blocking and with futures.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_io::MemoryStorage;
use entente_sim::history::{History, Outcome, Record};
use entente_txn::internal::{PollOperations, StoreSteps};
use entente_txn::{Concurrency, Error, Operations, Policy, Store, Table, Transaction};
use fastrand::Rng;

use crate::support::{SCHEDULERS, builder, contents, put, setups};

const CELLS: Table<u8, u64> = Table::new("cells");

async fn shuffle(txn: &mut Transaction, record: &mut Record<u8>, rng: &mut Rng) -> Result<(), Error> {
    *record = Record::new(txn.id());
    if rng.u8(..4) == 0 {
        record.scan(.., CELLS.scan_async(txn, .., None).await?);
    }
    for key in [rng.u8(..12), rng.u8(..12)] {
        record.read(key, CELLS.get_async(txn, &key).await?);
        thread::yield_now();
        let value = rng.u64(..);
        CELLS.put_async(txn, &key, &value).await?;
        record.write(key, Some(value));
    }
    Ok(())
}

#[test]
fn concurrent_histories_are_serializable_and_durable() {
    for (concurrency, policy) in setups() {
        let storage = MemoryStorage::new();
        let store =
            builder(concurrency).deadlock_policy(policy).checkpoint_slack(500).open(storage.clone()).unwrap();
        let client = |seed: u64| {
            let (store, mut rng) = (store.clone(), Rng::with_seed(seed));
            let run = move |_| {
                let mut record = Record::new("");
                match rng.bool() {
                    true => store.transact(|txn| block_on(shuffle(txn, &mut record, &mut rng))),
                    false => {
                        let seed = rng.u64(..);
                        let tried = store.transact_async(async |txn| {
                            let mut record = Record::new("");
                            shuffle(txn, &mut record, &mut Rng::with_seed(seed)).await.map(|()| record)
                        });
                        block_on(tried).map(|last| record = last)
                    }
                }
                .map(|()| record)
            };
            thread::spawn(|| (0..60).map(run).collect::<Result<Vec<_>, _>>())
        };
        let mut history = History::new();
        for client in [0, 1, 2, 3].map(client) {
            client
                .join()
                .unwrap()
                .unwrap()
                .into_iter()
                .for_each(|record| history.add(record, Outcome::Committed));
        }
        history.check().unwrap_or_else(|anomaly| panic!("{concurrency:?}, {policy:?}: {anomaly}"));
        let all = |store: &Store| store.read(|txn| CELLS.scan(txn, .., None)).unwrap();
        let before = all(&store);
        storage.power_cut();
        assert_eq!(all(&Store::builder().open(storage).unwrap()), before);
    }
}

/// After each of its steps, a short transaction on another thread gets time to spoil what it has read.
/// No-wait is left out: it has no ages, and relies on luck.
#[test]
fn a_long_transaction_finishes_among_short_ones() {
    for (concurrency, policy) in setups().filter(|(_, policy)| !matches!(policy, Policy::NoWait)) {
        let (store, done) =
            (builder(concurrency).deadlock_policy(policy).in_memory(), AtomicBool::new(false));
        let bump = |txn: &mut Transaction, key: u8| {
            CELLS.get(txn, &key).and_then(|count| CELLS.put(txn, &key, &(count.unwrap_or(0) + 1)))
        };
        let mut tries = 0;
        thread::scope(|scope| {
            scope.spawn(|| {
                for key in (0..8).cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                    store.transact(|txn| bump(txn, 7 - key).and(bump(txn, key))).unwrap();
                    thread::sleep(Duration::from_micros(10));
                }
            });
            let finished = store.transact(|txn| {
                tries += 1;
                (0..16).try_for_each(|step| {
                    thread::sleep(Duration::from_millis(1));
                    if step < 8 { CELLS.get(txn, &step).map(drop) } else { bump(txn, step - 8) }
                })
            });
            done.store(true, Ordering::Relaxed);
            finished.unwrap();
        });
        // It can lose to an older short transaction for as long as that one's thread is kept from running.
        assert!(tries < 200, "{concurrency:?}, {policy:?}: {tries} tries");
    }
}

#[test]
fn a_wait_times_out_and_frees_what_the_waiter_held() {
    for concurrency in [Concurrency::Locking, Concurrency::Timestamp] {
        let store = builder(concurrency).timeout(Duration::from_millis(10)).in_memory();
        let (mut holder, mut waiter) = (store.begin(), store.begin());
        holder.put("t", "x", "1").and(waiter.put("t", "y", "1")).unwrap();
        assert!(matches!(waiter.get("t", "x"), Err(Error::TimedOut)));
        put(&store, "y", "2").unwrap();
        assert!(matches!(waiter.commit(), Err(Error::TimedOut)));
    }
}

fn eventually(holds: impl Fn() -> bool) {
    assert!(
        (0..60_000).any(|_| holds() || (thread::sleep(Duration::from_millis(1)), false).1),
        "it never happened"
    );
}

#[test]
fn a_commit_whose_future_is_dropped_finishes_even_if_it_has_to_wait() {
    let storage = MemoryStorage::new();
    let builder = Store::builder().constraint("reads", "t", |check| Ok(check.get("u", "gate").map(drop)?));
    let store = builder.open(storage.clone()).unwrap();
    let (mut gate, mut txn) = (store.begin(), store.begin());
    gate.put("u", "gate", "shut").and(txn.put("t", "x", "1")).unwrap();
    drop(txn.commit_async());
    drop(gate);
    assert_eq!(contents(&store), "x=1");
}

#[test]
fn the_logs_task_syncs_a_commit_that_nobody_waits_for() {
    let disk = entente_io::SimulatedDisk::new(0);
    let store = Store::builder().open(disk.mount().unwrap()).unwrap();
    let (mut txn, syncs) = (store.begin(), disk.syncs());
    txn.put("t", "x", "1").unwrap();
    drop(txn.commit_async());
    eventually(|| disk.syncs() > syncs);
}

#[test]
fn closing_ends_every_wait_and_refuses_what_follows() {
    for concurrency in SCHEDULERS {
        let store = builder(concurrency).open(MemoryStorage::new()).unwrap();
        let mut holder = store.branch(store.attempt(None));
        holder.put("t", "x", "1").unwrap();
        block_on(std::future::poll_fn(|cx| holder.poll_prepare(cx, b""))).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| store.read(|txn| txn.get("t", "x")));
            eventually(|| !store.waits().is_empty());
            store.close().unwrap();
            assert!(matches!(waiter.join().unwrap(), Err(Error::Closed)));
        });
        assert!(matches!(put(&store, "y", "1"), Err(Error::Closed)));
        assert!(matches!(store.commit_prepared(holder.attempt().id).wait(), Err(Error::Closed)));
    }
}

#[test]
fn futures_can_be_sent_to_another_thread() {
    let store = Store::builder().open(MemoryStorage::new()).unwrap();
    let task = async move {
        let key = 7;
        store.transact_async(async move |txn| CELLS.put_async(txn, &key, &1).await).await?;
        let table = String::from("cells");
        store.read_async(async |txn| txn.scan_async(&table, ..).await).await
    };
    let rows = thread::spawn(move || block_on(task)).join().unwrap().unwrap();
    assert!(
        rows.iter().map(|(key, value)| (&key[..], CELLS.decode_value(value).unwrap())).eq([(&[7][..], 1)])
    );
}

#[test]
fn a_waker_that_panics_stops_neither_the_log_nor_another_transaction() {
    struct Panics;

    impl std::task::Wake for Panics {
        fn wake(self: std::sync::Arc<Self>) {
            panic!("the executor is broken");
        }
    }

    let store = crate::support::PumpedStore::open(Store::builder(), MemoryStorage::new()).unwrap();
    let waker = std::task::Waker::from(std::sync::Arc::new(Panics));
    let cx = &mut std::task::Context::from_waker(&waker);
    let [mut writer, mut reader] = [(); 2].map(|()| store.branch(store.attempt(None)));
    writer.put("t", "x", "1").unwrap();
    // The commit wakes the reader, and the log's task then wakes the writer.
    assert!(reader.poll_get(cx, "t", b"x").is_pending() && writer.poll_commit(cx).is_pending());
    store.pump().unwrap();
    assert!(matches!(writer.poll_commit(cx), std::task::Poll::Ready(Ok(()))));
    let mut next = store.branch(store.attempt(None));
    next.put("t", "y", "2").and(crate::support::pumped(&store, |cx| next.poll_commit(cx))).unwrap();
}
