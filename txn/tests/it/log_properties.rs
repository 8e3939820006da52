//! The store's log: whatever is committed or prepared is read back the same, and no bytes cause a panic.

use std::collections::BTreeMap;

use entente_core::Storage;
use entente_io::MemoryStorage;
use entente_txn::internal::{PollOperations, StoreSteps};
use entente_txn::{Attempt, Concurrency, Error, Operations, TransactionId, print_log};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::{PumpedStore, SCHEDULERS, builder, member, pumped, seeded};

const TABLES: [&str; 2] = ["t", "täble"];

/// A table, a key, and its new value unless it is deleted.
type Write = (&'static str, Vec<u8>, Option<Vec<u8>>);
type Rows = BTreeMap<(&'static str, Vec<u8>), Vec<u8>>;

#[derive(Clone, Debug)]
struct Txn {
    /// The node and incarnation in its id.
    origin: (u64, u64),
    writes: Vec<Write>,
    ending: Ending,
    then_checkpoint: bool,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    OnePhase,
    Prepared { commits: bool },
}

/// Strings on both sides of the lengths at which their form in memory, or that of their length, changes.
fn bytes() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![3 => vec(0..2_u8, 0..3), 1 => vec(any::<u8>(), 20..40), 1 => vec(any::<u8>(), 120..135)]
}

fn txn() -> impl Strategy<Value = Txn> {
    let writes = vec((select(&TABLES[..]), bytes(), proptest::option::of(bytes())), 1..4);
    let ending =
        prop_oneof![Just(Ending::OnePhase), any::<bool>().prop_map(|commits| Ending::Prepared { commits })];
    (any::<(u64, u64)>(), writes, ending, proptest::bool::weighted(0.1))
        .prop_map(|(origin, writes, ending, then_checkpoint)| Txn { origin, writes, ending, then_checkpoint })
}

fn open(concurrency: Concurrency, storage: &MemoryStorage) -> Result<PumpedStore, Error> {
    PumpedStore::open(builder(concurrency).checkpoint_slack(500), storage.clone())
}

/// Runs the transactions, and returns the rows that they should leave.
fn write(store: &PumpedStore, txns: Vec<Txn>) -> Rows {
    let mut rows = Rows::new();
    for Txn { origin, writes, ending, then_checkpoint } in txns {
        let id = TransactionId { time: store.time() + 1, origin: member(origin.0, origin.1) };
        let mut branch = store.branch(Attempt::new(id));
        for (table, key, value) in &writes {
            pumped(store, |cx| branch.poll_write(cx, table, key, value.as_deref())).unwrap();
        }
        match ending {
            Ending::OnePhase => pumped(store, |cx| branch.poll_commit(cx)).unwrap(),
            Ending::Prepared { .. } => drop(pumped(store, |cx| branch.poll_prepare(cx, b"")).unwrap()),
        }
        if then_checkpoint {
            store.checkpoint().unwrap();
        }
        if let Ending::Prepared { commits: false } = ending {
            store.abort_prepared(id).wait().unwrap();
            continue;
        }
        store.commit_prepared(id).wait().unwrap();
        for (table, key, value) in writes {
            rows.remove(&(table, key.clone()));
            rows.extend(value.map(|value| ((table, key), value)));
        }
    }
    rows
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_store_reads_back_its_rows_and_the_branch_that_is_in_doubt(
        concurrency in select(&SCHEDULERS[..]),
        txns in vec(txn(), 0..12),
        (note, key, retries) in (bytes(), bytes(), 0..3_usize),
    ) {
        let storage = MemoryStorage::new();
        let store = open(concurrency, &storage).unwrap();
        let rows = write(&store, txns);
        let attempt = (0..retries).fold(store.attempt(None), |last, _| store.attempt(Some(last)));
        let mut branch = store.branch(attempt);
        branch.scan(TABLES[1], key.clone()..).and(branch.put(TABLES[0], key, "in doubt")).unwrap();
        pumped(&store, |cx| branch.poll_prepare(cx, &note)).unwrap();
        storage.power_cut();

        let store = open(concurrency, &storage).unwrap();
        let in_doubt: Vec<_> = store.prepared().into_iter().map(|it| (it.attempt, it.note)).collect();
        prop_assert_eq!(in_doubt, [(attempt, note)]);
        store.abort_prepared(attempt.id).wait().unwrap();
        let scan = |table| store.begin().scan(table, ..).unwrap().into_iter().map(move |(key, it)| ((table, key), it));
        prop_assert_eq!(Rows::from_iter(TABLES.into_iter().flat_map(scan)), rows);
    }

    #[test]
    fn a_log_with_a_changed_byte_opens_or_is_refused_by_name(
        txns in vec(txn().prop_map(|txn| Txn { then_checkpoint: false, ..txn }), 1..4),
        (record, place, byte) in any::<(Index, Index, u8)>(),
    ) {
        let (sound, spoiled) = (MemoryStorage::new(), MemoryStorage::new());
        write(&PumpedStore::open(builder(Concurrency::Locking), sound.clone()).unwrap(), txns);
        let mut records = Vec::new();
        let mut keep = |_, record: &[u8]| {
            records.push(record.to_vec());
            Ok(())
        };
        sound.open("store", &mut keep).unwrap();
        *place.get_mut(&mut record.get_mut(&mut records)[..]) = byte;
        let mut log = spoiled.open("store", &mut |_, _| Ok(())).unwrap();
        records.iter().try_for_each(|record| log.append(record).map(drop)).and(log.sync()).unwrap();
        drop(log);

        let is_printable = print_log(&spoiled, "store", &mut std::io::sink()).is_ok();
        match open(Concurrency::Locking, &spoiled) {
            Ok(_) => prop_assert!(is_printable),
            Err(error) => prop_assert!(["`store`", "is in doubt"].iter().any(|it| error.to_string().contains(it)), "{}", error),
        }
    }
}
