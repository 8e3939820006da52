//! Three processes each set one variable and print the other two:
//!
//! ```text
//! x = 1; print y, z   |   y = 1; print x, z   |   z = 1; print x, y
//! ```
//!
//! Their six statements can run in 90 orders. This tries them all, first on plain variables and then
//! with each process as a transaction, and shows the *signatures*: the three outputs side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll, Waker, ready};

use entente_txn::internal::{Branch, PollOperations, StoreSteps};
use entente_txn::{Concurrency, Error, Store};

/// Each order names the process whose next statement runs.
fn orders() -> Vec<[usize; 6]> {
    let all = (0..729).map(|number| [1, 3, 9, 27, 81, 243].map(|place| number / place % 3));
    all.filter(|order| (0..3).all(|process| order.iter().filter(|&&step| step == process).count() == 2))
        .collect()
}

fn others(process: usize) -> impl Iterator<Item = usize> {
    (0..3).filter(move |&other| other != process)
}

fn on_variables(order: [usize; 6]) -> String {
    let (mut variables, mut printed) = (['0'; 3], [const { String::new() }; 3]);
    for process in order {
        match variables[process] {
            '0' => variables[process] = '1',
            _ => printed[process] = others(process).map(|other| variables[other]).collect(),
        }
    }
    printed.concat()
}

/// Runs a process's first statement, or its second and the commit. Returns what it printed.
fn statement(txn: &mut Branch, process: usize, first: bool) -> Poll<Result<Option<String>, Error>> {
    let cx = &mut Context::from_waker(Waker::noop());
    if first {
        return txn.poll_write(cx, "variables", &[process as u8], Some(b"1")).map_ok(|()| None);
    }
    let mut printed = String::new();
    for other in others(process) {
        printed.push(ready!(txn.poll_get(cx, "variables", &[other as u8]))?.map_or('0', |_| '1'));
    }
    txn.poll_commit(cx).map_ok(|()| Some(printed))
}

/// A process that must wait loses its turn, and one that is aborted starts again. After the six turns
/// of `order`, those that are left go round until they finish.
fn as_transactions(order: [usize; 6], concurrency: Concurrency) -> String {
    let store = Store::builder().concurrency(concurrency).in_memory();
    let mut txns = [(); 3].map(|()| store.branch(store.attempt(None)));
    let mut printed = [const { None }; 3];
    let mut turns = order.into_iter().chain((0..3).cycle());
    while printed.contains(&None) {
        let Some(process) = turns.next().filter(|&process| printed[process].is_none()) else { continue };
        let (first, attempt) = (!txns[process].has_writes(), txns[process].attempt());
        match statement(&mut txns[process], process, first) {
            Poll::Ready(Ok(output)) => printed[process] = output,
            Poll::Ready(Err(_)) => txns[process] = store.branch(store.attempt(Some(attempt))),
            Poll::Pending => {}
        }
    }
    printed.into_iter().flatten().collect()
}

fn signatures(title: &str, orders: &[[usize; 6]], run: impl Fn([usize; 6]) -> String) -> BTreeSet<String> {
    let mut counts = BTreeMap::<String, usize>::new();
    orders.iter().for_each(|&order| *counts.entry(run(order)).or_default() += 1);
    println!("{title}: {} orders, {} signatures", orders.len(), counts.len());
    for line in
        Vec::from_iter(counts.iter().map(|(signature, count)| format!("{signature} x{count:<2}"))).chunks(6)
    {
        println!("    {}", line.join("  ").trim_end());
    }
    counts.into_keys().collect()
}

fn main() {
    let orders = orders();
    let interleaved = signatures("Plain variables", &orders, on_variables);
    assert!(orders.len() == 90 && !interleaved.contains("000000"));
    println!("    000000 is never printed: the last to print has seen both others assign.\n");

    let mut one_by_one = orders.clone();
    one_by_one.retain(|order| order.chunks(2).all(|pair| pair[0] == pair[1]));
    let serial = signatures("One process after another", &one_by_one, on_variables);
    for concurrency in [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp] {
        let title = format!("\nTransactions, {concurrency:?}");
        assert!(signatures(&title, &orders, |order| as_transactions(order, concurrency)).is_subset(&serial));
    }
    println!("\nTransactions print only what some serial order prints.");
}

#[test]
fn its_claims_hold() {
    main();
}
