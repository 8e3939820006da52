//! Transactions that are conditional on a token.

use entente_core::FencingToken;
use entente_io::MemoryStorage;
use entente_txn::internal::StoreSteps;
use entente_txn::{Concurrency, Error, FENCES, Fence, Operations, Store};

use crate::support::{PumpedStore, SCHEDULERS, builder, contents, pumped};

/// A holder that never finds out that it has been deposed. With the time 0 it knows at once.
struct Holder(&'static str, u64);

impl Fence for Holder {
    fn name_and_token(&self) -> Result<(String, FencingToken), Error> {
        let (name, token) = (self.0.into(), FencingToken::new(1, self.1).unwrap());
        if self.1 == 0 { Err(Error::Fenced { name, token }) } else { Ok((name, token)) }
    }
}

fn write(store: &Store, holder: &Holder, key: &str) -> Result<(), Error> {
    store.transact(|txn| {
        txn.fence(holder)?;
        txn.put("t", key, "")?;
        Ok(())
    })
}

fn is_fenced<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Fenced { .. }))
}

#[test]
fn a_lower_token_is_refused_for_its_own_name_alone_and_after_a_restart() {
    for concurrency in SCHEDULERS {
        let storage = MemoryStorage::new();
        let store = builder(concurrency).open(storage.clone()).unwrap();
        write(&store, &Holder("x", 5), "a").and(write(&store, &Holder("x", 5), "b")).unwrap();
        // A transaction that only reads raises the token too.
        store.transact(|txn| txn.fence(&Holder("x", 7))).and_then(|()| store.close()).unwrap();

        let store = builder(concurrency).open(storage).unwrap();
        let refusal = write(&store, &Holder("x", 6), "c").unwrap_err();
        assert!(refusal.to_string().contains("no longer holds `x`") && !refusal.is_conflict(), "{refusal}");
        write(&store, &Holder("y", 1), "d").unwrap();
        assert_eq!(contents(&store), "a= b= d=");
        assert_eq!(store.read(|txn| FENCES.get(txn, "x")).unwrap(), FencingToken::new(1, 7).map(u64::from));
    }
}

#[test]
fn neither_an_overlooked_error_nor_an_aborted_child_takes_the_fence_away() {
    for concurrency in SCHEDULERS {
        let store = builder(concurrency).in_memory();
        write(&store, &Holder("x", 5), "a").unwrap();
        let mut txn = store.begin();
        let _overlooked = txn.put("t", "b", "").and(txn.fence(&Holder("x", 0)));
        assert!(is_fenced(txn.commit()));

        let mut txn = store.begin();
        txn.nested().unwrap().fence(&Holder("x", 4)).unwrap();
        txn.put("t", "c", "").unwrap();
        assert!(is_fenced(txn.commit()));
        assert!(matches!(store.read(|txn| txn.fence(&Holder("x", 5))), Err(Error::Invalid(_))));
        assert_eq!(contents(&store), "a=");
    }
}

#[test]
fn a_prepared_branch_keeps_its_token_across_a_restart_and_a_higher_one_commits_only_after_it() {
    for concurrency in [Concurrency::Locking, Concurrency::Timestamp] {
        let storage = MemoryStorage::new();
        let open = || PumpedStore::open(builder(concurrency), storage.clone()).unwrap();
        let fenced = |store: &PumpedStore, time| {
            let mut branch = store.branch(store.attempt(None));
            branch.fence(&Holder("x", time)).unwrap();
            branch
        };
        let store = open();
        let mut old = fenced(&store, 5);
        pumped(&store, |cx| old.poll_prepare(cx, b"")).unwrap();
        let id = old.attempt().id;
        drop((old, store));

        let store = open();
        let mut new = fenced(&store, 6);
        assert!(crate::support::once(|cx| new.poll_commit(cx)).is_pending());
        drop(store.commit_prepared(id));
        pumped(&store, |cx| new.poll_commit(cx)).unwrap();
        let mut late = fenced(&store, 5);
        assert!(is_fenced(pumped(&store, |cx| late.poll_prepare(cx, b""))));
    }
}
