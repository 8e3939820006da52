//! A coordinator with no cluster, and participants that misbehave.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use entente_io::{MemoryStorage, SimulatedDisk};
use entente_txn::commit::{Builder, Coordinator, Fault, Outcome, Participant};
use entente_txn::{Error, Operations, TransactionId, Vote};

/// Reports each call but the listings, and does as its name says.
struct Scripted(&'static str, Sender<String>);

impl Scripted {
    fn called(&self, method: &str) -> Result<(), Fault> {
        drop(self.1.send(format!("{method} {}", self.0)));
        assert_ne!(self.0, format!("panics at {method}"));
        if self.0 == format!("fails to {method}") { Err("out of ink".into()) } else { Ok(()) }
    }
}

impl Participant for Scripted {
    fn name(&self) -> &str {
        self.0
    }

    async fn prepare(&self, _: TransactionId) -> Result<Vote, Fault> {
        self.called("prepare").map(|()| if self.0 == "reads" { Vote::ReadOnly } else { Vote::Prepared })
    }

    async fn commit(&self, _: TransactionId) -> Result<(), Fault> {
        self.called("commit")
    }

    async fn abort(&self, _: TransactionId) -> Result<(), Fault> {
        self.called("abort")
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(Vec::new())
    }

    fn commits_alone(&self) -> bool {
        self.0.ends_with("alone")
    }

    async fn commit_alone(&self, _: TransactionId) -> Result<(), Fault> {
        self.called("commit alone")
    }

    async fn recall(&self, _: TransactionId) -> Result<Outcome, Fault> {
        self.called("recall").map(|()| Outcome::Committed)
    }
}

fn builder(names: &[&'static str]) -> (Builder, Receiver<String>) {
    let (calls, called) = channel();
    let builder = Coordinator::builder().patience(Duration::from_secs(60));
    (names.iter().fold(builder, |builder, name| builder.participant(Scripted(name, calls.clone()))), called)
}

fn enlist_all(coordinator: &Coordinator, names: &[&str]) -> Result<(), Error> {
    coordinator.transact(|txn| names.iter().try_for_each(|name| txn.enlist(name)))
}

/// How a transaction over these participants ends, and the calls that they have had by then.
fn run(names: &[&'static str]) -> (Result<(), Error>, String) {
    let (builder, called) = builder(names);
    let end = enlist_all(&builder.open(MemoryStorage::new()).unwrap(), names);
    let mut calls: Vec<_> = called.try_iter().collect();
    calls.sort();
    (end, calls.join(", "))
}

#[test]
fn one_that_only_read_hears_no_decision_and_a_lone_one_may_commit_in_one_phase() {
    assert_eq!(run(&["reads", "writes"]).1, "commit writes, prepare reads, prepare writes");
    assert_eq!(run(&["writes"]).1, "commit writes, prepare writes");
    assert_eq!(run(&["writes alone"]).1, "commit alone writes alone");
}

#[test]
fn a_failure_or_a_panic_at_prepare_aborts_all_and_is_named() {
    for (name, why) in [("fails to prepare", "out of ink"), ("panics at prepare", "panicked")] {
        let (end, calls) = run(&[name, "writes"]);
        assert!(
            matches!(&end, Err(Error::Unavailable(it)) if it.contains(name) && it.contains(why)),
            "{end:?}"
        );
        assert_eq!(calls, format!("abort {name}, abort writes, prepare {name}, prepare writes"));
    }
}

#[test]
fn a_panic_in_one_phase_is_unknown_until_the_participant_is_asked() {
    let name = "panics at commit alone";
    let (builder, _called) = builder(&[name]);
    let coordinator = builder.open(MemoryStorage::new()).unwrap();
    let Err(Error::Unknown { id, .. }) = enlist_all(&coordinator, &[name]) else { panic!("it was known") };
    assert_eq!(coordinator.outcome(id), Outcome::Committed);
}

#[test]
fn a_commit_is_repeated_until_it_succeeds_across_restarts_too() {
    let (name, storage) = ("fails to commit", MemoryStorage::new());
    let (first, _) = builder(&[name]);
    let coordinator = first.patience(Duration::from_millis(100)).open(storage.clone()).unwrap();
    enlist_all(&coordinator, &[name]).unwrap();
    drop(coordinator);
    let (second, called) = builder(&[name]);
    let _coordinator = second.patience(Duration::from_millis(100)).open(storage).unwrap();
    assert!(called.iter().take(3).all(|call| call == "commit fails to commit"));
}

#[test]
fn a_transaction_that_is_dropped_tells_those_it_enlisted() {
    let (builder, called) = builder(&["writes"]);
    let mut txn = builder.open(MemoryStorage::new()).unwrap().begin();
    txn.enlist("writes").unwrap();
    assert!(txn.nested().is_err() && txn.enlist("another").is_err());
    drop(txn);
    assert_eq!(called.recv().unwrap(), "abort writes");
}

#[test]
fn a_participant_that_was_told_to_abort_is_not_enlisted_again() {
    let (builder, called) = builder(&["writes"]);
    let mut txn = builder.open(MemoryStorage::new()).unwrap().begin();
    assert!(txn.nested().unwrap().enlist("writes").is_err());
    assert_eq!(called.recv().unwrap(), "abort writes");
    assert!(txn.enlist("writes").is_err() && txn.commit().is_err());
}

#[test]
fn a_decision_whose_sync_fails_is_unknown_and_is_sent_to_nobody() {
    let (disk, (builder, called)) = (SimulatedDisk::new(1), builder(&["writes"]));
    let coordinator = builder.open(disk.mount().unwrap()).unwrap();
    enlist_all(&coordinator, &["writes"]).unwrap();
    disk.fail_sync_after(0);
    assert!(matches!(enlist_all(&coordinator, &["writes"]), Err(Error::Unknown { .. })));
    assert!(matches!(coordinator.transact(|txn| txn.on(0).get("t", "k")), Err(Error::Storage(_))));
    assert_eq!(called.try_iter().collect::<Vec<_>>(), ["prepare writes", "commit writes", "prepare writes"]);
}

#[test]
fn work_that_a_failed_log_leaves_unprepared_is_aborted() {
    let (disk, (builder, called)) = (SimulatedDisk::new(1), builder(&["reads", "writes alone"]));
    let coordinator = builder.open(disk.mount().unwrap()).unwrap();
    enlist_all(&coordinator, &["reads"]).unwrap();
    assert_eq!(called.recv().unwrap(), "prepare reads");
    // A site's first commit in one phase waits for a record.
    disk.fail_sync_after(0);
    assert!(matches!(enlist_all(&coordinator, &["writes alone"]), Err(Error::Storage(_))));
    assert_eq!(called.recv_timeout(Duration::from_secs(60)).unwrap(), "abort writes alone");
}

#[test]
fn a_name_that_is_empty_or_used_twice_is_refused() {
    for (names, why) in [(&[""][..], "1 to 64 bytes"), (&["twin", "twin"], "two participants are called")] {
        assert!(
            builder(names).0.open(MemoryStorage::new()).is_err_and(|error| error.to_string().contains(why))
        );
    }
}
