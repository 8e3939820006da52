//! Spoiling the records of a store's log, behind the storage's checksums.

use std::future::poll_fn;

use entente_core::Storage;
use entente_core::wait::block_on;
use entente_io::MemoryStorage;
use entente_txn::internal::StoreSteps;
use entente_txn::{Concurrency, Error, Operations, Store, print_log};

use crate::Script;

pub const SCHEDULERS: [Concurrency; 3] =
    [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];

/// A log's records, and the index of the first.
#[derive(Clone)]
pub struct Records(u64, Vec<Vec<u8>>);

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
        let (mut first, mut records) = (None, Vec::new());
        let mut keep = |index, record: &[u8]| {
            first.get_or_insert(index);
            records.push(record.to_vec());
            Ok(())
        };
        storage.open("store", &mut keep).unwrap();
        Records(first.unwrap(), records)
    })
}

/// A spoiled log is refused, or gives a store that works and reads the same after a checkpoint.
pub fn check(samples: &[Records], script: &mut Script) {
    let (Records(first, mut records), concurrency) = (script.pick(samples), script.pick(&SCHEDULERS));
    while !script.is_over() {
        let (at, other) = (script.below(records.len()), script.below(records.len()));
        match script.below(6) {
            0 if records.len() > 1 => drop(records.remove(at)),
            1 => records.insert(at, records[other].clone()),
            _ => script.spoil(&mut records[at]),
        }
    }
    let storage = MemoryStorage::new();
    let mut log = storage.open("store", &mut |_, _| Ok(())).unwrap();
    for record in std::iter::repeat_n(&Vec::new(), first as usize).chain(&records) {
        log.append(record).unwrap();
    }
    log.sync().and(log.trim(first)).unwrap();
    drop(log);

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
