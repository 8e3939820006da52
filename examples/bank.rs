//! A bank over three nodes, whose coordinator loses power in the middle of a commit. Twice.
//!
//! Ann's account is on node 2 and Bob's on node 3. Node 1 coordinates.

use std::error::Error;
use std::thread;
use std::time::Duration;

use entente::{LocalCluster, Node, Table, Transaction, block_on, txn};

const BALANCES: Table<String, i64> = Table::new("balances");
const ACCOUNTS: [(u64, &str); 2] = [(2, "ann"), (3, "bob")];

type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

fn pay_bob(txn: &mut Transaction, amount: i64) -> Result<(), txn::Error> {
    for ((node, name), change) in ACCOUNTS.into_iter().zip([-amount, amount]) {
        let balance = BALANCES.get_for_update(&mut txn.on(node), name)?.unwrap_or(100);
        BALANCES.put(&mut txn.on(node), name, &(balance + change))?;
    }
    Ok(())
}

fn show_balances(node: &Node, expected: [i64; 2]) -> Result {
    let balances: Vec<_> = node.transact(|txn| {
        ACCOUNTS.iter().map(|&(node, name)| BALANCES.get(&mut txn.on(node), name)).collect()
    })?;
    assert_eq!(balances, expected.map(Some));
    println!("   Ann has {} and Bob has {}.\n", expected[0], expected[1]);
    Ok(())
}

fn until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(2));
    }
}

fn both_have_voted(cluster: &LocalCluster) -> bool {
    ACCOUNTS.iter().all(|(node, _)| !cluster.node(*node).store().prepared().is_empty())
}

fn main() -> Result {
    let mut cluster = Node::local_cluster(3)?;
    println!("1. Ann pays Bob 10, in one transaction over both their nodes.");
    cluster.node(1).transact(|txn| pay_bob(txn, 10))?;
    show_balances(cluster.node(1), [90, 110])?;

    println!("2. She pays 20. Both nodes vote yes, and the coordinator dies before it has decided.");
    let mut txn = cluster.node(1).begin();
    pay_bob(&mut txn, 20)?;
    cluster.network().cut(2, 1);
    let (id, commit) = (txn.id(), txn.commit_async());
    until(|| both_have_voted(&cluster));
    cluster.crash(1);
    cluster.heal();
    println!("   The caller is told: {}.", block_on(commit).expect_err("a vote is missing"));
    let doubts = || cluster.node(2).status().in_doubt;
    until(|| doubts().iter().any(|doubt| doubt.why == entente::txn::commit::Doubt::CoordinatorSilent));
    println!("   Node 2 keeps its locks and doesn't guess: {}.", doubts()[0]);
    cluster.restart(1)?;
    println!(
        "   Node 1 restarts, and finds no decision in its log. The outcome: {:?}.",
        cluster.node(2).outcome(id)
    );
    show_balances(cluster.node(2), [90, 110])?;

    println!("3. She pays 30. The coordinator decides, tells node 2 and dies before it can tell node 3.");
    let mut txn = cluster.node(1).begin();
    pay_bob(&mut txn, 30)?;
    cluster.network().cut(2, 1);
    let commit = txn.commit_async();
    until(|| both_have_voted(&cluster));
    cluster.network().cut(1, 3);
    cluster.network().mend(2, 1);
    block_on(commit)?;
    until(|| cluster.node(2).store().prepared().is_empty());
    cluster.crash(1);
    println!("   Node 1 stays down. Node 3 gets no answer from it, so it asks node 2, and commits.");
    show_balances(cluster.node(3), [60, 140])
}
