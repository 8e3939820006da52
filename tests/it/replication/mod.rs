//! The replicated store in a node: with other sites, through changes of members, and restored.

mod clients;
mod orphans;
mod restores;
mod tables;

use std::sync::Mutex;
use std::time::Duration;

use entente::io::{LocalNetwork, MemoryStorage};
use entente::{Backup, Builder, Error, LocalCluster, Node, NodeId, Operations, Outcome};

use crate::processes::Processes;
use crate::support::{PATIENCE, eventually, together, until};

fn patient(builder: Builder) -> Builder {
    builder.replica(|replica| replica.timeout(PATIENCE))
}

fn replicated(size: usize) -> LocalCluster {
    Node::local_cluster_with(size, patient).unwrap()
}

fn get(node: &Node, key: &str) -> Option<String> {
    let value = node.replica().unwrap().read(|txn| txn.get("t", key)).unwrap();
    value.map(|value| String::from_utf8(value).unwrap())
}

fn put(node: &Node, key: &str, value: &str) {
    node.replica().unwrap().transact(|txn| txn.put("t", key, value)).unwrap();
}

/// Repeats a change for as long as a busy machine keeps it from being made.
fn insist(mut change: impl FnMut() -> Result<(), Error>) {
    eventually("the change is made", || change().ok());
}

#[test]
fn transfers_between_the_replicated_store_and_nodes_own_conserve_money() {
    let cluster = replicated(3);
    let number = |value: Option<Vec<u8>>| value.map_or(0, |it| i64::from_le_bytes(it.try_into().unwrap()));
    let transfer = |node: &Node, amount: i64| {
        node.transact(|txn| {
            let shared = number(node.replica()?.on(txn)?.get("t", "k")?);
            let own = number(txn.on(2).get("t", "k")?);
            if amount != 0 {
                node.replica()?.on(txn)?.put("t", "k", (shared - amount).to_le_bytes())?;
                txn.on(2).put("t", "k", (own + amount).to_le_bytes())?;
            }
            Ok::<_, entente::txn::Error>((shared, own))
        })
    };
    let moved = Mutex::new(0);
    std::thread::scope(|scope| {
        for node in cluster.iter() {
            scope.spawn(|| {
                for amount in [1, 0, 2, 0, 3, 0, 4, 0] {
                    let (shared, own) = eventually("it commits", || transfer(node, amount).ok());
                    assert_eq!(shared + own, 0);
                    *moved.lock().unwrap() += amount;
                }
            });
        }
    });
    assert_eq!(eventually("it is read", || transfer(&cluster[0], 0).ok()), (-30, *moved.lock().unwrap()));
}

#[test]
fn a_deadlock_between_the_replicated_store_and_a_nodes_own_is_broken_and_tried_again() {
    let (cluster, mut writer) = (replicated(1), None);
    let (node, replica) = (&cluster[0], cluster[0].replica().unwrap());
    let read = node.transact(|txn| {
        let own = txn.on(1).get("t", "k")?;
        writer.get_or_insert_with(|| {
            let mut writer = node.begin();
            replica.on(&mut writer).unwrap().put("t", "k", "v").and(writer.on(1).put("t", "k", "v")).unwrap();
            let commit = writer.commit_async();
            until("it has prepared in the one store, and waits in the other", || {
                let mut probe = replica.begin();
                probe.delete("t", "k").and(probe.commit()).is_err() && !node.store().waits().is_empty()
            });
            commit
        });
        Ok::<_, entente::txn::Error>([own, replica.on(txn)?.get("t", "k")?])
    });
    assert_eq!(read.unwrap(), [Some(b"v".to_vec()), Some(b"v".to_vec())]);
    entente::block_on(writer.unwrap()).unwrap();
}

#[test]
fn a_child_that_aborts_takes_its_replicated_writes_with_it() {
    let cluster = replicated(1);
    let (mut txn, replica) = (cluster[0].begin(), cluster[0].replica().unwrap());
    replica.on(&mut txn.nested().unwrap()).unwrap().put("t", "child", "v").unwrap();
    replica.on(&mut txn).unwrap().put("t", "parent", "v").unwrap();
    let id = txn.id();
    txn.commit().unwrap();
    assert_eq!((get(&cluster[0], "child"), get(&cluster[0], "parent")), (None, Some("v".into())));
    assert_eq!(cluster[0].outcome(id), Outcome::Committed);
}

#[test]
fn a_node_whose_copy_has_stopped_holds_up_neither_its_callers_nor_other_nodes() {
    let cluster = replicated(3);
    let write = |node: &Node, value: &str| {
        node.transact(|txn| {
            txn.set_timeout(Some(PATIENCE));
            [2, 3].into_iter().try_for_each(|at| txn.on(at).put("t", "k", value))
        })
    };
    eventually("it commits", || write(&cluster[0], "before").ok());
    cluster[0].replica().unwrap().close();
    let mut errors = std::iter::repeat_with(|| write(&cluster[0], "lost").unwrap_err()).take(100);
    let refusal = errors.find(|error| error.to_string().starts_with("the shared log of decisions"));
    assert!(matches!(refusal, Some(entente::txn::Error::Unavailable(_))), "{refusal:?}");

    until("the stores are free", || cluster[1..].iter().all(|node| node.store().prepared().is_empty()));
    assert_eq!(cluster[1].store().read(|txn| txn.get("t", "k")).unwrap().unwrap(), b"before");
}

#[test]
fn a_change_returns_once_the_store_has_made_it_too() {
    let mut cluster = replicated(2);
    put(&cluster[0], "k", "v");
    let departing = cluster[1].replica().unwrap().clone();
    cluster.join(3).unwrap();
    together(cluster.iter());
    insist(|| cluster[0].replace_voter(2, 3));
    assert_eq!(cluster[0].replica().unwrap().status().unwrap().voters, [1, 3].map(NodeId).into());
    let refusal = eventually("the removed node stops", || departing.status().err());
    assert!(cluster[1].replica().is_err());
    assert!(refusal.to_string().contains("has been removed"), "{refusal}");

    insist(|| cluster[2].remove_node(1));
    cluster.crash(1);
    assert_eq!(get(&cluster[2], "k").unwrap(), "v");
}

#[test]
fn a_node_without_the_store_is_refused_a_vote() {
    let mut cluster = Node::local_cluster_with(1, |builder| match builder.id().0 {
        1 => builder.replica(|replica| replica.timeout(Duration::from_secs(1))),
        _ => builder,
    })
    .unwrap();
    assert!(!cluster.join(2).unwrap().replica().unwrap().has_copy());
    let is_clear = |error: Error| error.to_string().contains("node 2 has no copy of the replicated store");
    until("it is refused", || is_clear(cluster[0].add_voter(2).unwrap_err()));
    assert_eq!(cluster[0].members().voters, [NodeId(1)]);
}

#[test]
fn a_worker_with_no_disk_and_no_vote_uses_the_store_and_commits_across_sites() {
    let network = LocalNetwork::new([1]);
    let voter = patient(Node::builder(1)).transport(network.transport(1)).storage(MemoryStorage::new());
    let voter = voter.start().unwrap();
    put(&voter, "k", "v");
    let worker = patient(Node::builder(2)).transport(network.transport(2).with_peers([1])).join();
    let worker = worker.start().unwrap();
    assert_eq!(get(&worker, "k").unwrap(), "v");
    let both = |txn: &mut entente::Transaction| {
        worker.replica()?.on(txn)?.put("t", "k", "w").and(txn.on(1).put("t", "k", "w"))
    };
    eventually("it commits", || worker.transact(both).ok());
    assert_eq!(get(&voter, "k").unwrap(), "w");
    assert!(!worker.replica().unwrap().status().unwrap().votes);
}

#[test]
fn a_restored_cluster_has_the_data_and_tokens_above_even_those_after_the_backup() {
    let (mut old, mut file) = (replicated(3), Vec::new());
    put(&old[0], "k", "v");
    old[1].backup().unwrap().write_to(&mut file).unwrap();
    let last = old.restart(3).unwrap().lock("ledger").unwrap().token();

    let backup = Backup::read_from(&file[..]).unwrap();
    let new = Node::local_cluster_with(2, move |builder| patient(builder).restore(backup.clone())).unwrap();
    assert_eq!(get(&new[1], "k").unwrap(), "v");
    assert!(new[0].lock("ledger").unwrap().token() > last);

    let tokenless = old[0].replica().unwrap().backup().unwrap();
    let refusal = Node::builder(1).storage(MemoryStorage::new()).restore(tokenless).start().unwrap_err();
    assert!(refusal.to_string().contains("says nothing of tokens"), "{refusal}");
}

#[test]
fn three_processes_become_five_and_then_three_others_under_load_and_kills_with_no_lost_commit() {
    let mut cluster = Processes::start(3, &["--replicated"]);
    (4..=8).for_each(|id| cluster.restart(id));
    let mut outcomes = Vec::new();
    let steps = [("add 4", 2), ("add 5", 3), ("replace 1 6", 4), ("replace 2 7", 6), ("replace 3 8", 5)];
    for (command, victim) in steps.into_iter().chain([("remove 4", 7), ("remove 5", 6)]) {
        // Node 8 is the operator's, and 6 and 7 take the load while it makes each change.
        let (mut victim, mut asked) = (Some(victim), false);
        until(command, || {
            if !std::mem::replace(&mut asked, true) {
                cluster[8].tell(command);
            }
            for client in [6, 7] {
                cluster[client].ask("begin");
                assert_eq!(cluster[client].ask(&format!("put * k{} v", outcomes.len())), "ok");
                outcomes.push(cluster[client].ask("commit"));
            }
            victim.take().into_iter().for_each(|victim| cluster.restart(victim));
            cluster[8].try_reply().inspect(|_| asked = false).is_some_and(|reply| reply == "ok")
        });
    }
    (1..=6).for_each(|id| cluster.kill(id));

    assert!(outcomes.iter().filter(|outcome| *outcome == "committed").count() >= 7, "{outcomes:?}");
    for (nth, outcome) in outcomes.iter().enumerate() {
        let found = eventually("it is read", || {
            let replies = ["begin", &format!("get * k{nth}"), "abort"].map(|line| cluster[7].ask(line));
            (!replies[1].starts_with("aborted")).then(|| replies[1] == "ok v")
        });
        assert!(outcome.starts_with("unknown") || found == (outcome == "committed"), "k{nth}: {outcome}");
    }
}
