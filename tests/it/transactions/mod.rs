//! Transactions across nodes.

mod database;
mod faults;
mod forcing;
mod heuristics;
mod owners;
mod queues;
mod sharing;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use entente::txn::{Error, KeyRange, limits};
use entente::{Builder, Concurrency, LocalCluster, Node, Operations, Outcome, Table, block_on};

use crate::support::{PATIENCE, eventually, poll_once, until};

const SCHEDULERS: [Concurrency; 3] = [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];
const MONEY: Table<u8, i64> = Table::new("money");

/// Three nodes that no hiccup of a busy machine makes give up on each other.
fn cluster(configure: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> LocalCluster {
    Node::local_cluster_with(3, move |it| configure(it.coordinator(|it| it.patience(Duration::from_secs(8)))))
        .unwrap()
}

fn read(node: &Node, place: u64, key: &str) -> Option<String> {
    let value = eventually("it can be read", || node.transact(|txn| txn.on(place).get("t", key)).ok());
    value.map(|value| String::from_utf8(value).unwrap())
}

fn keys(node: &Node, place: u64) -> Vec<String> {
    let rows = node.transact(|txn| txn.on(place).scan("t", ..)).unwrap();
    rows.into_iter().map(|(key, _)| String::from_utf8(key).unwrap()).collect()
}

#[test]
fn concurrent_transfers_conserve_the_money_and_every_audit_sees_it_whole() {
    for concurrency in SCHEDULERS {
        let cluster = cluster(move |it| it.concurrency(concurrency));
        let audit = |node: &Node| {
            let accounts = node.transact(|txn| {
                (1..=3).map(|at| MONEY.scan(&mut txn.on(at), .., None)).collect::<Result<Vec<_>, _>>()
            });
            accounts.unwrap().concat().iter().map(|(_, money)| money).sum::<i64>()
        };
        let teller = |nth: u64| {
            for round in 0..40 {
                let (node, from, to) =
                    (&cluster[nth as usize % 3], (nth + round) % 3 + 1, (nth * round) % 3 + 1);
                let moved = node.transact(|txn| {
                    [(from, 0, -7), (to, round as u8 % 2, 7)].into_iter().try_for_each(
                        |(at, account, change)| {
                            let money = MONEY.get(&mut txn.on(at), &account)?.unwrap_or(0);
                            MONEY.put(&mut txn.on(at), &account, &(money + change))
                        },
                    )
                });
                moved.unwrap();
                assert!(round % 8 > 0 || audit(node) == 0, "{concurrency:?}");
            }
        };
        thread::scope(|scope| (0..5).for_each(|nth| drop(scope.spawn(move || teller(nth)))));
        assert_eq!(audit(&cluster[0]), 0);
    }
}

#[test]
fn of_two_that_scan_a_range_over_two_nodes_and_each_insert_into_it_one_aborts() {
    for concurrency in SCHEDULERS {
        let (cluster, scanned) = (cluster(move |it| it.concurrency(concurrency)), Barrier::new(2));
        let insert = |at: u64| {
            let mut txn = cluster.node(at).begin();
            assert!([1, 2].iter().all(|&place| txn.on(place).scan("t", ..).unwrap().is_empty()));
            scanned.wait();
            txn.on(3 - at).put("t", "new", "").and_then(|()| txn.commit())
        };
        let ends = thread::scope(|scope| {
            [1, 2].map(|at| scope.spawn(move || insert(at))).map(|it| it.join().unwrap())
        });
        assert!(
            ends.iter().any(|end| end.as_ref().is_err_and(Error::is_conflict)),
            "{concurrency:?}: {ends:?}"
        );
        let inserted = keys(&cluster[2], 1).len() + keys(&cluster[2], 2).len();
        assert_eq!(inserted, ends.iter().filter(|end| end.is_ok()).count());
    }
}

#[test]
fn a_deadlock_across_nodes_has_one_victim_and_transact_tries_again() {
    let (cluster, both_hold, tries) = (cluster(|it| it), Barrier::new(2), AtomicU32::new(0));
    let cross = |at: u64| {
        cluster.node(at).transact(|txn| {
            txn.on(at).get_for_update("t", "k")?;
            if tries.fetch_add(1, Ordering::SeqCst) < 2 {
                both_hold.wait();
            }
            txn.on(3 - at).get_for_update("t", "k")
        })
    };
    thread::scope(|scope| {
        [1, 2].map(|at| scope.spawn(move || cross(at).unwrap())).map(|it| it.join().unwrap())
    });
    assert!(tries.into_inner() >= 3);
}

#[test]
fn a_node_whose_clock_lags_still_reads_what_has_committed() {
    let cluster = cluster(|it| it.concurrency(Concurrency::Timestamp));
    for round in 0..20 {
        cluster[0].transact(|txn| txn.on(2).put("t", "k", round.to_string())).unwrap();
    }
    assert_eq!(read(&cluster[2], 2, "k").as_deref(), Some("19"));
}

#[test]
fn a_nested_transaction_aborts_alone_on_every_node_that_it_used() {
    let cluster = cluster(|it| it);
    let mut txn = cluster[0].begin();
    txn.on(1).put("t", "parent", "").unwrap();
    for keep in [false, true] {
        let mut child = txn.nested().unwrap();
        let mut grandchild = child.nested().unwrap();
        (1..=3 - u64::from(keep))
            .for_each(|at| grandchild.on(at).put("t", format!("kept {keep}"), "").unwrap());
        assert!(grandchild.on(2).get("t", format!("kept {keep}")).unwrap().is_some());
        grandchild.commit().unwrap();
        if keep {
            child.commit().unwrap();
        }
    }
    txn.commit().unwrap();
    assert_eq!([1, 2, 3].map(|at| keys(&cluster[1], at).join(", ")), ["kept true, parent", "kept true", ""]);
}

#[test]
fn large_transactions_and_scans_go_in_pieces_and_limits_refuse_one_call() {
    let (cluster, largest) = (cluster(|it| it), vec![7; limits::MAX_REMOTE_VALUE + 1]);
    let mut txn = cluster[0].begin();
    (0..5_000_u32)
        .for_each(|key| txn.on(2).put("t", key.to_be_bytes(), &largest[..key as usize % 1000]).unwrap());
    assert!(matches!(txn.on(2).put("t", "large", &largest), Err(Error::TooLarge { .. })));
    assert!(matches!(txn.on(2).get("", "k"), Err(Error::Invalid(_))));
    txn.on(2).put("u", "large", &largest[1..]).and_then(|()| txn.commit()).unwrap();

    let mut txn = cluster[2].begin();
    let rows = txn.on(2).scan("t", ..).unwrap();
    assert!(
        rows.iter()
            .map(|row| (row.0.clone(), row.1.len()))
            .eq((0..5_000_u32).map(|key| (key.to_be_bytes().into(), key as usize % 1000)))
    );
    assert_eq!(txn.on(2).scan("t", KeyRange::from(..).limit(777)).unwrap(), rows[..777]);
    assert!(txn.on(2).get("u", "large").unwrap().is_some_and(|value| value == largest[1..]));
}

#[test]
fn a_users_error_or_a_constraint_on_one_node_aborts_on_all() {
    #[derive(Debug)]
    enum Mine {
        Store(Error),
        SecondThoughts,
    }
    impl From<Error> for Mine {
        fn from(error: Error) -> Self {
            Self::Store(error)
        }
    }
    let cluster =
        cluster(|it| it.store(|store| store.constraint("is closed", "closed", |_| Err("no entry".into()))));
    let attempt = |table, end: fn() -> Result<(), Mine>| {
        cluster[0].try_transact(|txn| {
            txn.on(2).put("t", "k", "v").and_then(|()| txn.on(3).put(table, "k", "v"))?;
            end()
        })
    };
    assert!(matches!(attempt("t", || Err(Mine::SecondThoughts)), Err(Mine::SecondThoughts)));
    assert!(matches!(attempt("closed", || Ok(())), Err(Mine::Store(Error::Violated { .. }))));
    assert_eq!([2, 3].map(|at| read(&cluster[0], at, "k")), [None, None]);
}

#[test]
fn a_slow_constraint_holds_up_no_lock() {
    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = std::sync::Arc::new(std::sync::Mutex::new((entered, released)));
    let cluster = cluster(move |it| {
        let gate = gate.clone();
        it.store(|store| {
            store.constraint("is slow", "t", move |_| {
                let gate = gate.lock().unwrap();
                Ok(gate.0.send(()).map(|()| _ = gate.1.recv())?)
            })
        })
    });
    let mut txn = cluster[0].begin();
    txn.on(2).put("t", "k", "v").unwrap();
    let commit = txn.commit_async();
    has_entered.recv().unwrap();
    cluster.iter().for_each(|node| drop(node.lock_timeout("free", PATIENCE).unwrap()));
    drop(release);
    block_on(commit).unwrap();
}

#[test]
fn futures_are_send_and_a_commit_whose_future_is_dropped_still_finishes() {
    let cluster = cluster(|it| it);
    let node = cluster[0].clone();
    let task = async move {
        let id = node.transact_async(async |txn| {
            MONEY.put_async(&mut txn.on(2), &0, &5).await?;
            txn.on(3).scan_async("t", ..).await?;
            Ok::<_, Error>(txn.id())
        });
        node.outcome_async(id.await.unwrap()).await
    };
    assert_eq!(thread::spawn(|| block_on(task)).join().unwrap(), Outcome::Committed);

    let mut txn = cluster[0].begin();
    [2, 3].into_iter().for_each(|at| txn.on(at).put("t", "k", "v").unwrap());
    let id = txn.id();
    assert_eq!(cluster[1].outcome(id), Outcome::Unknown);
    drop(txn.commit_async());
    until("it has committed", || cluster[1].outcome(id) == Outcome::Committed);
    assert_eq!(read(&cluster[1], 3, "k").as_deref(), Some("v"));
}

#[test]
fn a_read_that_is_dropped_leaves_its_transaction_open_and_one_that_times_out_ends_it() {
    let cluster = cluster(|it| it);
    let (mut holder, mut waiter, mut hasty) = (cluster[0].begin(), cluster[2].begin(), cluster[2].begin());
    holder.on(2).get_for_update("t", "held").unwrap();
    assert!(poll_once(&mut Box::pin(waiter.on(2).get_async("t", "held"))).is_pending());
    waiter.on(2).put("t", "other", "v").and_then(|()| waiter.commit()).unwrap();

    hasty.set_timeout(Some(Duration::from_millis(20)));
    assert!(matches!(hasty.on(2).get("t", "held"), Err(Error::TimedOut)));
    assert!(matches!(hasty.commit(), Err(Error::TimedOut)));

    // A commit in one phase is called off too, so its outcome is known.
    let mut blind = cluster[2].begin();
    blind.set_timeout(Some(Duration::from_millis(20)));
    assert!(matches!(blind.on(2).put("t", "held", "v").and_then(|()| blind.commit()), Err(Error::TimedOut)));
}
