//! Deadlocks through both cluster locks and keys.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use entente::deadlock::{Deadlock, Victim};
use entente::txn::Policy;
use entente::{Concurrency, Error, LocalCluster, Node, Operations, Owner};

use super::{cluster, read};
use crate::processes::Processes;
use crate::support::{PATIENCE, until};

/// The node whose store has the key.
const PLACE: u64 = 3;

fn waits_for_the_lock(node: &Node) {
    until("it waits for the lock", || node.status().waiters.iter().any(|claim| claim.name == "lock"));
}

fn waits_for_the_key(cluster: &LocalCluster) {
    until("it waits for the key", || !cluster.node(PLACE).store().waits().is_empty());
}

fn deadlock_of(outcome: Result<(), Error>) -> Option<Deadlock> {
    outcome.err().map(|error| match error {
        Error::Deadlock(cycle) => cycle,
        other => panic!("{other}"),
    })
}

/// One owner holds the key and wants the lock, and the other holds the lock and wants the key. Each first calls its
/// function, once both hold theirs. The result is the report of the one victim.
fn cross([keyed, locked]: [&Owner; 2], [before_lock, before_key]: [&(dyn Fn() + Sync); 2]) -> Deadlock {
    let (both_hold, tries) = (Barrier::new(2), [(); 2].map(|()| AtomicU32::new(0)));
    let key_then_lock = || {
        keyed.try_transact(|txn| {
            txn.on(PLACE).put("t", "key", "keyed")?;
            // A write stays with its coordinator until the next read.
            txn.on(PLACE).get("t", "other")?;
            if tries[0].fetch_add(1, SeqCst) == 0 {
                both_hold.wait();
                before_lock();
            }
            keyed.lock("lock").map(drop)
        })
    };
    let lock_then_key = || {
        let _guard = locked.lock("lock")?;
        both_hold.wait();
        before_key();
        locked.try_transact(|txn| {
            tries[1].fetch_add(1, SeqCst);
            Ok(txn.on(PLACE).get_for_update("t", "key").map(drop)?)
        })
    };
    let ends = thread::scope(|scope| {
        [scope.spawn(key_then_lock), scope.spawn(lock_then_key)].map(|it| it.join().unwrap())
    });
    // A first timestamp may be too early, but nobody tries again because of the cycle.
    assert!(matches!(tries.map(AtomicU32::into_inner), [1, 1..=3]));
    let mut reports = Vec::from_iter(ends.into_iter().filter_map(deadlock_of));
    assert_eq!(reports.len(), 1, "{reports:?}");
    reports.remove(0)
}

fn named(nodes: [&Node; 2]) -> [Owner; 2] {
    [nodes[0].owner().named("keyed"), nodes[1].owner().named("locked")]
}

#[test]
fn when_one_holds_a_key_and_wants_a_lock_and_another_the_reverse_one_gives_way_whichever_waits_last() {
    for concurrency in [Concurrency::Locking, Concurrency::Timestamp] {
        let cluster = cluster(move |it| it.concurrency(concurrency));
        for nodes in [[0, 1], [0, 0], [2, 1], [1, 2], [2, 2]].map(|pair| pair.map(|at| &cluster[at])) {
            let (nothing, key, lock) =
                (|| (), || waits_for_the_key(&cluster), || waits_for_the_lock(nodes[0]));
            for order in
                [[&nothing as _, &nothing as _], [&key as _, &nothing as _], [&nothing as _, &lock as _]]
            {
                let [keyed, locked] = named(nodes);
                let report = cross([&keyed, &locked], order).to_string();
                for part in [r#""keyed" on node"#, r#""locked" on node"#, r#"waits for "lock""#, "key"] {
                    assert!(report.contains(part), "{report}");
                }
            }
        }
    }
}

#[test]
fn the_victim_rule_chooses_between_the_two_owners_and_the_report_has_both_waits() {
    let cluster = cluster(|it| it.deadlock_victim(Victim::LowestPriority));
    let reports = [0, 1].map(|spared| {
        let owners = named([&cluster[0], &cluster[1]]);
        owners[spared].set_priority(1);
        cross(owners.each_ref(), [&|| (), &|| ()]).to_string()
    });
    let keyed = r#""keyed" on node 1 waits for "lock", blocked by "locked""#;
    let locked = r#""locked" on node 3 waits for "t[\"key\"]", blocked by "keyed""#;
    assert_eq!(reports[0], format!(r#""locked" must give way to end a deadlock: {locked}; {keyed}"#));
    assert_eq!(reports[1], format!(r#""keyed" must give way to end a deadlock: {keyed}; {locked}"#));
}

#[test]
fn a_cycle_through_clients_is_found() {
    let mut cluster = cluster(|it| it);
    let clients = [(); 2].map(|()| cluster.client().unwrap());
    for nodes in [[&clients[0], &clients[1]], [&clients[0], &cluster[0]], [&cluster[0], &clients[1]]] {
        assert_eq!(cross(named(nodes).each_ref(), [&|| (), &|| ()]).waits().len(), 2);
    }
}

#[test]
fn an_owner_whose_commit_has_begun_is_never_the_victim() {
    let cluster = cluster(|it| it.deadlock_victim(Victim::LowestPriority));
    let [keyed, locked] = named([&cluster[0], &cluster[1]]);
    keyed.set_priority(1);
    let (guard, mut holder, mut committer) = (locked.lock("lock").unwrap(), keyed.begin(), locked.begin());
    holder.on(PLACE).get_for_update("t", "key").unwrap();
    // It is prepared on node 1, while it waits for the key on the other.
    committer.on(1).put("t", "key", "locked").and(committer.on(PLACE).put("t", "key", "locked")).unwrap();
    let commit = committer.commit_async();
    until("it is prepared", || !cluster[0].store().prepared().is_empty());

    assert_eq!(deadlock_of(keyed.lock_timeout("lock", PATIENCE).map(drop)).unwrap().victim(), "keyed");
    holder.abort();
    entente::block_on(commit).unwrap();
    assert!(guard.is_valid() && read(&cluster[0], PLACE, "key").is_some());
}

#[test]
fn under_a_policy_that_never_waits_a_retry_does_not_spin_while_it_keeps_the_lock() {
    for policy in [Policy::NoWait, Policy::WaitDie, Policy::WoundWait] {
        let cluster = cluster(move |it| it.store(|store| store.deadlock_policy(policy)));
        let ([keyed, locked], tries) = (named([&cluster[0], &cluster[1]]), AtomicU32::new(0));
        let (guard, mut holder) = (locked.lock("lock").unwrap(), keyed.begin());
        holder.on(PLACE).get_for_update("t", "key").unwrap();
        let ends = thread::scope(|scope| {
            let key_then_lock = scope.spawn(|| (keyed.lock("lock").map(drop), drop(holder)).0);
            let lock_then_key = locked.try_transact(|txn| {
                tries.fetch_add(1, SeqCst);
                Ok(txn.on(PLACE).get_for_update("t", "key").map(drop)?)
            });
            drop(guard);
            [key_then_lock.join().unwrap(), lock_then_key]
        });
        assert_eq!(ends.into_iter().filter_map(deadlock_of).count(), 1, "{policy:?}");
        assert!(tries.into_inner() < 10, "{policy:?}");
    }
}

#[test]
fn an_owner_that_waits_for_a_lock_with_a_key_that_the_holder_does_not_want_is_no_victim() {
    let cluster = cluster(|it| it);
    let ([keyed, locked], (holds, held)) = (named([&cluster[0], &cluster[1]]), mpsc::channel());
    let guard = locked.lock("lock").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut txn = keyed.begin();
            txn.on(PLACE).get_for_update("t", "key").unwrap();
            holds.send(()).unwrap();
            keyed.lock("lock").unwrap().release();
        });
        held.recv().unwrap();
        // A bystander queues behind the key, while the lock's holder works elsewhere.
        scope.spawn(|| cluster[1].try_transact(|txn| txn.on(PLACE).get_for_update("t", "key")).unwrap());
        waits_for_the_lock(&cluster[0]);
        waits_for_the_key(&cluster);
        (0..50).for_each(|_| locked.try_transact(|txn| txn.on(PLACE).put("t", "other", "")).unwrap());
        drop(guard);
    });
}

#[test]
fn a_distributed_transaction_inside_another_gets_an_error_where_it_would_hang() {
    let clusters = [Policy::default(), Policy::NoWait]
        .map(|policy| cluster(move |it| it.store(|it| it.deadlock_policy(policy))));
    // The place of the key, and the node that begins the inner one.
    let cases = [(1, 1), (PLACE, 1), (1, 2), (PLACE, 2)];
    for (cluster, (place, node)) in clusters.iter().flat_map(|it| cases.map(|case| (it, case))) {
        let node = cluster.node(node);
        let inner_reads = |txn: &mut entente::Transaction| txn.on(place).get("t", "key").map(drop);
        let inner_writes = |txn: &mut entente::Transaction| txn.on(place).put("t", "key", "inner");
        for inner in [&inner_reads as &dyn Fn(&mut _) -> _, &inner_writes] {
            let outcome = cluster[0].try_transact(|outer| {
                outer.on(place).get_for_update("t", "key")?;
                Ok(node.try_transact(inner)?)
            });
            let report = deadlock_of(outcome).unwrap().to_string();
            assert!(report.contains("a transaction that was begun inside it"), "{report}");
        }
    }
}

#[test]
fn a_transaction_inside_that_of_an_owner_has_that_owner_too() {
    let cluster = cluster(|it| it);
    let [keyed, locked] = named([&cluster[0], &cluster[1]]);
    let (guard, mut holder) = (locked.lock("lock").unwrap(), keyed.begin());
    holder.on(PLACE).get_for_update("t", "key").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (keyed.lock("lock").map(drop), drop(holder)));
        let inner = || cluster[1].try_transact(|txn| txn.on(PLACE).get("t", "key").map(drop));
        assert_eq!(deadlock_of(locked.try_transact(|_| Ok(inner()?))).unwrap().victim(), "locked");
        drop(guard);
    });
}

#[test]
fn callers_of_the_node_example_get_one_victim_in_a_cycle_of_a_key_and_a_lock() {
    let cluster = Processes::start(2, &["--lease-ms", "4000"]);
    for command in ["begin", "put 1 key v"] {
        assert_eq!(cluster[1].ask(command), "ok");
    }
    cluster[1].ask("get 1 other");
    cluster[2].lock("printer");
    cluster[1].tell("lock printer");
    assert_eq!(cluster[2].ask("begin"), "ok");
    let reply = cluster[2].ask("get 1 key");
    assert!(reply.contains("deadlock") && reply.contains("printer") && reply.contains("key"), "{reply}");
    assert_eq!(cluster[2].ask("unlock printer"), "ok");
    assert!(cluster[1].reply().starts_with("ok "));
    assert_eq!(cluster[1].ask("commit"), "committed");
}
