//! Spoiling the records of a store's log, behind the storage's checksums.

use std::future::poll_fn;

use entente_core::wait::block_on;
use entente_io::MemoryStorage;
use entente_txn::internal::StoreSteps;
use entente_txn::{Concurrency, Error, Operations, Store, print_log};

use crate::{Records, Script};

pub const SCHEDULERS: [Concurrency; 3] =
    [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];

fn open(storage: &MemoryStorage, concurrency: Concurrency) -> Result<Store, Error> {
    Store::builder().concurrency(concurrency).open(storage.clone())
}

/// A log for each scheduler, with commits and with branches committed, aborted and in doubt. With
/// `checkpoints`, it is trimmed down to one checkpoint and ends within another.
pub fn samples(checkpoints: bool) -> [Records; 3] {
    SCHEDULERS.map(|concurrency| {
        let storage = MemoryStorage::new();
        let builder = Store::builder().concurrency(concurrency);
        let store = if checkpoints { builder.checkpoint_slack(200) } else { builder };
        let store = store.open(storage.clone()).unwrap();
        for key in ["a", "b", "c", "d", "a"] {
            store.transact(|txn| txn.put("t", key, key.repeat(9)).and(txn.delete("t", "b"))).unwrap();
        }
        for key in ["c", "d", "e", "f"] {
            let attempt = store.attempt(None);
            let mut branch = store.branch(attempt);
            branch.get("r", key).and(branch.scan("s", "a".."b")).and(branch.put("t", key, "1")).unwrap();
            block_on(poll_fn(|cx| branch.poll_prepare(cx, b"note"))).unwrap();
            match key {
                "c" => drop(store.commit_prepared(attempt.id)),
                "d" => drop(store.abort_prepared(attempt.id)),
                _ => {}
            }
        }
        if checkpoints {
            store.checkpoint().unwrap();
            store.begin_checkpoint();
            store.flush().wait().and(store.transact(|txn| txn.put("t", "a", "2"))).unwrap();
        }
        store.close().unwrap();
        Records::read(&storage, "store")
    })
}

/// A spoiled log is refused, or gives a store that works and reads the same after a checkpoint.
pub fn check(samples: &[Records], script: &mut Script) {
    let (mut records, concurrency) = (script.pick(samples), script.pick(&SCHEDULERS));
    while !script.is_over() {
        records.spoil(script);
    }
    let storage = MemoryStorage::new();
    records.write(&storage);

    let _ = print_log(&storage, "store", &mut std::io::sink());
    let Ok(store) = open(&storage, concurrency) else { return };
    for (nth, prepared) in store.prepared().iter().enumerate() {
        let decide = [Store::commit_prepared, Store::abort_prepared][nth % 2];
        decide(&store, prepared.attempt.id).wait().unwrap();
    }
    let rows = |store: &Store| store.read(|txn| txn.scan("t", ..)).unwrap();
    store.transact(|txn| txn.put("t", "z", "1")).unwrap();
    let before = rows(&store);
    store.checkpoint().and(store.close()).unwrap();
    assert_eq!(rows(&open(&storage, concurrency).unwrap()), before);
}
