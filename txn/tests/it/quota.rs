//! The limit on the size of a store's data.

use entente_io::MemoryStorage;
use entente_txn::internal::StoreSteps;
use entente_txn::limits::ROW_OVERHEAD;
use entente_txn::{Error, Operations, Store};

use crate::support::{PumpedStore, SCHEDULERS, builder, contents, pumped, put};

/// What a row of the table `t` counts, with a key and a value of one byte each.
const ROW: u64 = ROW_OVERHEAD + 4;

#[test]
fn at_the_quota_only_commits_that_grow_the_data_are_refused() {
    for concurrency in SCHEDULERS {
        let store = builder(concurrency).quota(2 * ROW).in_memory();
        put(&store, "a", "1").and(put(&store, "b", "1")).unwrap();
        assert_eq!(store.size(), 2 * ROW);
        let refusal = put(&store, "c", "1").unwrap_err();
        assert!(
            matches!(refusal, Error::QuotaExceeded { size, quota } if (size, quota) == (3 * ROW, 2 * ROW))
        );
        assert!(refusal.to_string().contains("quota") && !refusal.is_conflict(), "{refusal}");
        assert!(matches!(put(&store, "a", "10"), Err(Error::QuotaExceeded { .. })));

        put(&store, "a", "2").unwrap();
        store.transact(|txn| txn.delete("t", "b").and(txn.put("t", "c", "2"))).unwrap();
        store.transact(|txn| txn.delete("t", "a")).and_then(|()| put(&store, "d", "2")).unwrap();
        assert_eq!((contents(&store).as_str(), store.size()), ("c=2 d=2", 2 * ROW));
    }
}

#[test]
fn a_store_that_is_over_its_quota_opens_whole_and_can_be_shrunk() {
    let storage = MemoryStorage::new();
    let open = |quota| Store::builder().quota(quota).open(storage.clone()).unwrap();
    let store = open(u64::MAX);
    ["a", "b", "c"].iter().for_each(|key| put(&store, key, "1").unwrap());
    store.checkpoint().and_then(|()| put(&store, "d", "1")).and_then(|()| store.close()).unwrap();

    let store = open(ROW);
    assert_eq!((contents(&store).as_str(), store.size()), ("a=1 b=1 c=1 d=1", 4 * ROW));
    assert!(matches!(put(&store, "e", "1"), Err(Error::QuotaExceeded { .. })));
    store.transact(|txn| txn.delete("t", "a")).and_then(|()| put(&store, "b", "")).unwrap();
    assert_eq!((contents(&store).as_str(), store.size()), ("b= c=1 d=1", 3 * ROW - 1));
}

#[test]
fn a_prepared_branch_keeps_its_room_across_a_restart_and_its_commit_is_never_refused() {
    for (concurrency, commits) in SCHEDULERS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let storage = MemoryStorage::new();
        let open = |quota| PumpedStore::open(builder(concurrency).quota(quota), storage.clone()).unwrap();
        let prepare = |store: &PumpedStore, key: &str| {
            let attempt = store.attempt(None);
            let mut branch = store.branch(attempt);
            branch.put("t", key, "1").unwrap();
            pumped(store, |cx| branch.poll_prepare(cx, b"")).map(|_| attempt.id)
        };
        let store = open(ROW);
        let id = prepare(&store, "a").unwrap();
        assert!(matches!(prepare(&store, "b"), Err(Error::QuotaExceeded { .. })));

        storage.power_cut();
        let store = open(if commits { 0 } else { ROW });
        assert!(matches!(prepare(&store, "b"), Err(Error::QuotaExceeded { .. })));
        drop(if commits { store.commit_prepared(id) } else { store.abort_prepared(id) });
        store.pump().unwrap();
        assert_eq!(
            (store.size(), prepare(&store, "b").is_ok()),
            if commits { (ROW, false) } else { (0, true) }
        );
    }
}
