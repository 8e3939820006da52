//! Random interleavings of every operation on one store, replayed one transaction at a time on a plain
//! map. The order is that of the commits, or under timestamp ordering that of the timestamps.

use std::collections::BTreeMap;
use std::task::{Context, Poll};

use entente_txn::internal::{Branch, PollOperations, StoreSteps};
use entente_txn::{Builder, Concurrency, Error, KeyRange, Operations, Rows};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{POLICIES, builder, once, seeded, seeds, setups};

/// Names that are each other's prefixes.
const TABLES: [&str; 3] = ["t", "t\u{1}", "tt"];

#[derive(Clone, Debug)]
enum Op {
    Get(Vec<u8>),
    Claim(Vec<u8>),
    Write(Vec<u8>, Option<Vec<u8>>),
    Scan(KeyRange),
    Nest,
    Unnest { commit: bool },
}

type Done = Vec<(&'static str, Op, Rows)>;

/// What one of the four open transactions does next.
#[derive(Clone, Debug)]
enum Move {
    /// If the operation has to wait, it is given up, or else left for the next one to displace.
    Do { table: &'static str, op: Op, gives_up: bool },
    /// Commits the innermost nested transaction, or the whole if there is none.
    Commit,
}

/// Short keys, long keys, and keys that are each other's prefixes.
fn key() -> impl Strategy<Value = Vec<u8>> {
    (select(&[0, 7, 255][..]), select(&[0, 1, 2, 28, 29][..])).prop_map(|(byte, length)| vec![byte; length])
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        2 => key().prop_map(Op::Get),
        1 => key().prop_map(Op::Claim),
        2 => key().prop_map(|key| Op::Write(key, None)),
        4 => (key(), any::<u8>(), 0..40_usize).prop_map(|(key, byte, length)| Op::Write(key, Some(vec![byte; length]))),
        1 => (key(), key()).prop_map(|(start, end)| Op::Scan(KeyRange::from(start..=end))),
        1 => (key(), 0..4_usize).prop_map(|(start, rows)| Op::Scan(KeyRange::from(start..).limit(rows))),
        1 => Just(Op::Nest),
        1 => any::<bool>().prop_map(|commit| Op::Unnest { commit }),
    ]
}

fn moves() -> impl Strategy<Value = (usize, Move)> {
    let table = select(&TABLES[..]);
    let operation =
        (table, op(), any::<bool>()).prop_map(|(table, op, gives_up)| Move::Do { table, op, gives_up });
    (0..4_usize, prop_oneof![3 => operation, 1 => Just(Move::Commit)])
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

/// Makes the moves, and checks the transactions that committed against the model. Returns how many those were.
fn run(builder: Builder, moves: impl IntoIterator<Item = (usize, Move)>) -> usize {
    let store = builder.in_memory();
    let begin = || (store.branch(store.attempt(None)), Done::new(), 0);
    let (mut open, mut committed) = ([begin(), begin(), begin(), begin()], BTreeMap::new());
    for (step, (who, next)) in moves.into_iter().enumerate() {
        let client = &mut open[who];
        let (txn, done, depth) = client;
        let (table, op, gives_up) = match next {
            Move::Do { op: Op::Unnest { .. }, .. } if *depth == 0 => continue,
            Move::Do { table, op, gives_up } => (table, op, gives_up),
            Move::Commit if *depth > 0 => (TABLES[0], Op::Unnest { commit: true }, false),
            Move::Commit => {
                if let Poll::Ready(Ok(())) = once(|cx| txn.poll_commit(cx)) {
                    let by_timestamp = store.concurrency() == Concurrency::Timestamp;
                    committed.insert(
                        if by_timestamp { txn.attempt().id.time } else { step as u64 },
                        std::mem::take(done),
                    );
                }
                *client = begin();
                continue;
            }
        };
        match once(|cx| perform(cx, txn, table, &op)) {
            Poll::Ready(Ok(rows)) => {
                *depth = *depth + usize::from(matches!(op, Op::Nest))
                    - usize::from(matches!(op, Op::Unnest { .. }));
                done.push((table, op, rows));
            }
            Poll::Ready(Err(error)) => *client = error.is_conflict().then(begin).expect("only conflicts"),
            Poll::Pending if gives_up => txn.cancel(),
            Poll::Pending => {}
        }
    }
    drop(open);
    let (count, everything) = (committed.len(), KeyRange::default());
    let scan = |table| (table, Op::Scan(everything.clone()), store.begin().scan(table, ..).unwrap());
    replay(committed.into_values().chain([TABLES.map(scan).into()]));
    count
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn under_locking_transactions_see_what_they_would_alone(
        policy in select(&POLICIES[..]),
        escalation in 0..10_usize,
        moves in vec(moves(), 0..600),
    ) {
        run(builder(Concurrency::Locking).deadlock_policy(policy).escalate_after(escalation), moves);
    }

    #[test]
    fn under_optimistic_control_transactions_see_what_they_would_alone(moves in vec(moves(), 0..300)) {
        run(builder(Concurrency::Optimistic), moves);
    }

    #[test]
    fn under_timestamp_ordering_transactions_see_what_they_would_alone(moves in vec(moves(), 0..300)) {
        run(builder(Concurrency::Timestamp), moves);
    }
}

/// The moves of one long run, which follow from `seed`.
fn long_run(seed: u64, length: usize) -> impl Iterator<Item = (usize, Move)> {
    let (mut runner, moves) =
        (TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..seeded() }), moves());
    (0..length).map(move |_| moves.new_tree(&mut runner).unwrap().current())
}

#[test]
fn under_every_scheduler_and_policy_a_fair_share_commits() {
    seeds(3, |seed| {
        for (concurrency, policy) in setups() {
            let committed = run(builder(concurrency).deadlock_policy(policy), long_run(seed, 3000));
            assert!(committed > 15, "only {committed} committed under {concurrency:?}, {policy:?}");
        }
    });
}

#[test]
fn collecting_old_versions_changes_nothing() {
    seeds(2, |seed| assert!(run(builder(Concurrency::Timestamp), long_run(seed, 150_000)) > 750));
}
