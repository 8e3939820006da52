//! Random interleavings of every operation on one store, replayed one transaction at a time on a plain
//! map. The order is that of the commits, or under timestamp ordering that of the timestamps.

use std::collections::BTreeMap;
use std::task::{Context, Poll};

use entente_txn::internal::{Branch, StoreSteps};
use entente_txn::{Concurrency, Error, KeyRange, Operations, Policy, Rows};
use fastrand::Rng;

use crate::support::{builder, once, seeds, setups};

#[derive(Debug)]
enum Op {
    Get(Vec<u8>),
    Claim(Vec<u8>),
    Write(Vec<u8>, Option<Vec<u8>>),
    Scan(KeyRange),
    Nest,
    Unnest { commit: bool },
}

type Done = Vec<(&'static str, Op, Rows)>;

/// Short keys, long keys, and keys that are each other's prefixes.
fn key(rng: &mut Rng) -> Vec<u8> {
    vec![[0, 7, 255][rng.usize(..3)]; [0, 1, 2, 28, 29][rng.usize(..5)]]
}

fn choose(rng: &mut Rng, depth: usize) -> Op {
    match rng.u8(..12) {
        0 | 1 => Op::Get(key(rng)),
        2 => Op::Claim(key(rng)),
        3 | 4 => Op::Write(key(rng), None),
        5 => Op::Scan(KeyRange::from(key(rng)..=key(rng))),
        6 => Op::Scan(KeyRange::from(key(rng)..).limit(rng.usize(..4))),
        7 => Op::Nest,
        8 if depth > 0 => Op::Unnest { commit: rng.bool() },
        _ => Op::Write(key(rng), Some(vec![rng.u8(..); rng.usize(..40)])),
    }
}

fn perform(cx: &mut Context<'_>, txn: &mut Branch, table: &str, op: &Op) -> Poll<Result<Rows, Error>> {
    let row = |key: &Vec<u8>, value: Option<Vec<u8>>| Vec::from_iter(value.map(|value| (key.clone(), value)));
    let done = match op {
        Op::Get(key) => return txn.poll_get(cx, table, key).map_ok(|value| row(key, value)),
        Op::Claim(key) => return txn.poll_get_for_update(cx, table, key).map_ok(|value| row(key, value)),
        Op::Scan(range) => return txn.poll_scan(cx, table, range),
        Op::Write(key, value) => txn.poll_write(cx, table, key, value.as_deref()),
        Op::Nest => txn.begin_nested().into(),
        Op::Unnest { commit: true } => txn.commit_nested().into(),
        Op::Unnest { commit: false } => txn.abort_nested().into(),
    };
    done.map_ok(|()| Vec::new())
}

fn replay(txns: impl Iterator<Item = Done>) {
    let (mut rows, mut saved) = (BTreeMap::<(&str, Vec<u8>), Vec<u8>>::new(), Vec::new());
    for (table, op, seen) in txns.flatten() {
        let all =
            rows.iter().filter(|row| row.0.0 == table).map(|((_, key), value)| (key.clone(), value.clone()));
        match &op {
            Op::Get(key) | Op::Claim(key) => {
                assert_eq!(seen, Vec::from_iter(all.filter(|row| row.0 == *key)), "{op:?}")
            }
            Op::Scan(range) => {
                let within = all
                    .filter(|(key, _)| *key >= range.start && range.end.as_ref().is_none_or(|end| key < end));
                assert_eq!(seen, Vec::from_iter(within.take(range.limit.unwrap_or(usize::MAX))), "{op:?}");
            }
            Op::Write(key, Some(value)) => drop(rows.insert((table, key.clone()), value.clone())),
            Op::Write(key, None) => drop(rows.remove(&(table, key.clone()))),
            Op::Nest => saved.push(rows.clone()),
            Op::Unnest { commit: true } => drop(saved.pop()),
            Op::Unnest { commit: false } => rows = saved.pop().unwrap(),
        }
    }
}

/// Operations that have to wait are given up, or left for the next one to displace.
fn run(seed: u64, (concurrency, policy): (Concurrency, Policy), steps: usize) {
    println!("ENTENTE_SEED={seed} under {concurrency:?}, {policy:?}");
    let mut rng = Rng::with_seed(seed);
    let store = builder(concurrency).deadlock_policy(policy).escalate_after(rng.usize(..10)).in_memory();
    let begin = || (store.branch(store.attempt(None)), Done::new(), 0);
    let (mut open, mut committed) = ([begin(), begin(), begin(), begin()], BTreeMap::new());
    for step in 0..steps {
        let client = &mut open[rng.usize(..4)];
        let (txn, done, depth) = client;
        if *depth == 0 && rng.u8(..4) == 0 {
            if let Poll::Ready(Ok(())) = once(|cx| txn.poll_commit(cx)) {
                let order =
                    if concurrency == Concurrency::Timestamp { txn.attempt().id.time } else { step as u64 };
                committed.insert(order, std::mem::take(done));
            }
            *client = begin();
            continue;
        }
        let (table, op) = (["t", "t\u{1}", "tt"][rng.usize(..3)], choose(&mut rng, *depth));
        match once(|cx| perform(cx, txn, table, &op)) {
            Poll::Ready(Ok(rows)) => {
                *depth = *depth + usize::from(matches!(op, Op::Nest))
                    - usize::from(matches!(op, Op::Unnest { .. }));
                done.push((table, op, rows));
            }
            Poll::Ready(Err(error)) => *client = error.is_conflict().then(begin).expect("only conflicts"),
            Poll::Pending if rng.bool() => txn.cancel(),
            Poll::Pending => {}
        }
    }
    assert!(committed.len() > steps / 200, "only {} committed", committed.len());
    replay(committed.into_values());
}

#[test]
fn transactions_see_what_they_would_alone() {
    seeds(15, |seed| {
        setups().for_each(|setup| run(seed, setup, 3000));
    });
}

#[test]
fn collecting_old_versions_changes_nothing() {
    seeds(2, |seed| run(seed, (Concurrency::Timestamp, Policy::default()), 150_000));
}
