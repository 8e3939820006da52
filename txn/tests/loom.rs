//! Every interleaving of the lock manager and of group commit, up to a bound on preemptions.

#![cfg(entente_loom)]

use std::sync::{Arc, Mutex};

use entente_core::wait::block_on;
use entente_core::{Log, Storage, StorageError, Visitor};
use entente_txn::lock::{LockManager, Mode, Resource};
use entente_txn::{Error, Operations, Policy, Store, Transaction};
use loom::cell::UnsafeCell;
use loom::thread;

fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(test);
}

/// Two owners read a cell under its table's lock, and upgrade to write it. loom reports an access that
/// the locks don't order, and a thread that is never woken.
#[test]
fn locks_exclude_and_every_waiter_is_woken() {
    for policy in [Policy::default(), Policy::WoundWait, Policy::WaitDie] {
        model(3, move || {
            let (manager, cell) = (LockManager::new(policy), Arc::new(UnsafeCell::new(())));
            let threads = [manager.locker(), manager.locker()].map(|mut locker| {
                let cell = cell.clone();
                thread::spawn(move || {
                    locker.lock(&Resource::table("t")?, Mode::Shared)?;
                    cell.with(|_| ());
                    locker.lock(&Resource::record("t", "x")?, Mode::Exclusive)?;
                    cell.with_mut(|_| ());
                    Ok::<(), Error>(())
                })
            });
            let [older, _] = threads.map(|thread| thread.join().unwrap());
            older.expect("the older owner is never the victim");
        });
    }
}

#[derive(Default)]
struct Bytes {
    records: Vec<Vec<u8>>,
    synced: usize,
    fail_next_sync: bool,
}

/// It uses a plain mutex, since the store must never use it from two threads at once.
#[derive(Clone, Default)]
struct Disk(Arc<Mutex<Bytes>>);

impl Disk {
    fn has(&self, marker: u8) -> bool {
        let bytes = self.0.lock().unwrap();
        bytes.records[..bytes.synced].iter().any(|record| record.contains(&marker))
    }
}

impl Storage for Disk {
    fn open(&self, _: &str, _: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        Ok(Box::new(self.clone()))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        unreachable!()
    }

    fn remove(&self, _: &str) -> Result<(), StorageError> {
        unreachable!()
    }
}

impl Log for Disk {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        let mut bytes = self.0.lock().unwrap();
        bytes.records.push(record.to_vec());
        Ok(bytes.records.len() as u64 - 1)
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        let mut bytes = self.0.lock().unwrap();
        if std::mem::take(&mut bytes.fail_next_sync) {
            return Err(StorageError::io("sync", "no"));
        }
        bytes.synced = bytes.records.len();
        Ok(())
    }

    fn trim(&mut self, _: u64) -> Result<(), StorageError> {
        unreachable!()
    }
}

/// Commits on one thread for each of `blocking`, and says which were acknowledged.
fn commit_together(store: Store, disk: &Disk, blocking: &[bool]) -> Vec<bool> {
    let mut txns: Vec<_> =
        (0xF0..).zip(blocking).map(|(marker, &blocking)| (store.begin(), marker, blocking)).collect();
    txns.iter_mut().for_each(|(txn, marker, _)| txn.put("t", [*marker], "").unwrap());
    let start = |(txn, marker, blocking): (Transaction, u8, bool)| {
        let disk = disk.clone();
        thread::spawn(move || {
            let acknowledged = if blocking { txn.commit() } else { block_on(txn.commit_async()) }.is_ok();
            assert_eq!(acknowledged, disk.has(marker));
            acknowledged
        })
    };
    let threads: Vec<_> = txns.into_iter().map(start).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[test]
fn blocked_committers_lead_for_each_other() {
    model(2, || {
        let disk = Disk::default();
        let store = Store::builder().open(disk.clone()).unwrap();
        assert_eq!(commit_together(store, &disk, &[true; 3]), [true; 3]);
    });
}

#[test]
fn the_logs_task_leads_for_a_future_and_a_failed_sync_acknowledges_nothing() {
    for fails in [false, true] {
        model(2, move || {
            let disk = Disk::default();
            disk.0.lock().unwrap().fail_next_sync = fails;
            let store = Store::builder().open(disk.clone()).unwrap();
            assert_eq!(commit_together(store, &disk, &[true, false]), [!fails; 2]);
        });
    }
}
