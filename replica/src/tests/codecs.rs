//! Properties of what is written to backups, logs and snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;

use entente_core::{Incarnation, Member, NodeId};
use entente_txn::internal::{Bytes, Key};
use entente_txn::{Attempt, TransactionId};
use proptest::collection::{btree_map, btree_set, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::Backup;
use crate::internal::with_token_floor;
use crate::raft::{Record, Recovery};
use crate::state::{
    Add, Command, Data, Footprint, Proposal, Reading, Reads, Roster, Row, State, Verdict, Width, chunks,
    expiry_of,
};

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).unwrap()
}

/// Some are short enough to be stored inline, and some are not.
fn bytes() -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..50).prop_map(|bytes| bytes[..].into())
}

/// There are few, so that transactions meet.
fn key() -> impl Strategy<Value = Key> {
    ("[tu]", vec(0..3_u8, 0..3)).prop_map(|(table, key)| Key::new(&table, &key).unwrap())
}

fn id() -> impl Strategy<Value = TransactionId> {
    (0..2_u64, 0..12_u64).prop_map(|(node, time)| TransactionId {
        time: time * 40,
        origin: Member { id: NodeId(node), incarnation: Incarnation(u64::MAX - node) },
    })
}

fn transaction() -> impl Strategy<Value = (Attempt, Arc<Footprint>)> {
    let attempt = (id(), id(), 0..8_u32)
        .prop_map(|(first, id, retries)| (0..retries).fold(Attempt::new(first), |last, _| last.again(id)));
    let span = (key(), key()).prop_map(|(a, b)| a.clone().min(b.clone())..a.max(b));
    let reads = (0..10_u64, btree_map(key(), any::<bool>(), 0..2), vec((span, 0..2_u64), 0..2))
        .prop_map(|(revision, keys, spans)| Reads { revision, keys, spans });
    let writes = btree_map(key(), (option::weighted(0.8, bytes()), option::weighted(0.3, 1..300_u64)), 0..4);
    let writes = writes.prop_map(|writes| {
        let expiries = writes.iter().filter_map(|(key, (_, millis))| Some(expiry_of(key, (*millis)?)));
        BTreeMap::from_iter(
            writes.iter().map(|(key, (value, _))| (key.clone(), value.clone())).chain(expiries),
        )
    });
    (
        attempt,
        (reads, writes).prop_map(|(reads, writes)| Arc::new(Footprint { reads, writes: writes.into() })),
    )
}

fn add() -> impl Strategy<Value = Add> {
    let width = proptest::sample::select(vec![Width::I32, Width::U32, Width::I64, Width::U64]);
    (transaction(), key(), prop_oneof![-3..9_i64, any::<i64>()], width, 0..500_u64).prop_map(
        |((attempt, _), key, delta, width, oldest_unanswered)| Add {
            attempt,
            key,
            delta,
            width,
            oldest_unanswered,
        },
    )
}

fn command() -> impl Strategy<Value = Command> {
    prop_oneof![
        6 => transaction().prop_map(|(attempt, footprint)| Command::Commit(attempt, footprint)),
        3 => transaction().prop_map(|(attempt, footprint)| Command::Prepare(attempt, footprint)),
        3 => (id(), any::<bool>(), option::of(bytes())).prop_map(|(id, commit, note)| Command::Decide { id, commit, note }),
        1 => id().prop_map(Command::Recall),
        1 => id().prop_map(Command::Finish),
        1 => id().prop_map(|id| Command::Enrol(id.origin)),
        1 => id().prop_map(Command::Release),
        1 => (0..9_u64, btree_set(any::<u64>().prop_map(NodeId), 0..4))
            .prop_map(|(version, voters)| Command::SetVoters(Roster { version, voters })),
        1 => any::<u64>().prop_map(Command::Renumber),
        4 => add().prop_map(Command::Add),
        1 => (0..2000_u64).prop_map(Command::SetQuota),
        2 => (0..3_u32).prop_map(Command::Expire),
    ]
}

/// Some come so late that earlier outcomes are forgotten.
fn proposals() -> impl Strategy<Value = Vec<Proposal>> {
    let elapsed = prop_oneof![4 => 0..200_u64, 1 => 0..700_000_u64];
    let reading =
        (0..2_u64, 0..1000_u64).prop_map(|(term, millis)| Command::Reading(Reading { term, run: 0, millis }));
    let proposal = (elapsed, reading, vec(command(), 1..4)).prop_map(|(elapsed, reading, commands)| {
        Proposal { elapsed, commands: [reading].into_iter().chain(commands).map(Arc::new).collect() }
    });
    vec(proposal, 0..16)
}

/// Applies proposals as a node would that sweeps `slice` pages in each step.
fn apply(state: &mut State, proposals: &[Proposal], slice: usize) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for proposal in proposals {
        if state.advance_clock(proposal.elapsed) {
            while !state.sweep(slice) {}
        }
        verdicts.extend(proposal.commands.iter().map(|command| state.execute(command)));
    }
    verdicts
}

/// What a new transaction would be told if it wrote one key, for each key. It shows which keys are reserved.
fn blind_writes(state: &State) -> Vec<Verdict> {
    let origin = Member { id: NodeId(9), incarnation: Incarnation(9) };
    let keys = (0..3).flat_map(|a| [vec![], vec![a], vec![a, 0], vec![a, 1], vec![a, 2]]);
    let write = |key: Vec<u8>| {
        let writes = Arc::new(["t", "u"].map(|table| (Key::new(table, &key).unwrap(), None)).into());
        let footprint = Arc::new(Footprint { writes, ..Footprint::default() });
        state.clone().execute(&Command::Commit(Attempt::new(TransactionId { time: 1000, origin }), footprint))
    };
    keys.map(write).collect()
}

fn snapshot_of(state: &State) -> Vec<u8> {
    encode(&state.pieces().collect::<Vec<_>>())
}

/// A backup, with the rows that it has.
fn backup() -> impl Strategy<Value = (Backup, BTreeMap<Key, Bytes>)> {
    // A few values are large enough to fill a frame.
    let value = prop_oneof![30 => bytes(), 1 => (0..300_000_usize).prop_map(|len| vec![7; len][..].into())];
    let key = ("[a-z]{1,9}", bytes()).prop_map(|(table, key)| Key::new(&table, &key).unwrap());
    (btree_map(key, value, 0..30), 0..u64::MAX / 2, any::<u64>()).prop_map(|(rows, revision, floor)| {
        let mut data = Data::default();
        data.revision = revision;
        rows.iter()
            .for_each(|(key, value)| data.rows.insert(key.clone(), Row { revision, value: value.clone() }));
        (with_token_floor(Backup::of(data), floor), rows)
    })
}

fn file_of(backup: &Backup) -> Vec<u8> {
    let mut file = Vec::new();
    backup.write_to(&mut file).unwrap();
    file
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_backup_reads_back_the_same((backup, rows) in backup()) {
        let read = Backup::read_from(&file_of(&backup)[..]).unwrap();
        prop_assert_eq!((read.revision(), read.token_floor()), (backup.revision(), backup.token_floor()));
        prop_assert!(read.rows.iter().map(|(key, row)| (key, &row.value)).eq(&rows));
        prop_assert_eq!(read.checksum(), backup.checksum());
    }

    #[test]
    fn a_backup_that_is_cut_or_has_a_byte_changed_is_refused((backup, _) in backup(), at: Index, mask in 1..=255_u8) {
        let mut file = file_of(&backup);
        let at = at.index(file.len());
        prop_assert!(Backup::read_from(&file[..at]).is_err());
        let mut other_version = file.clone();
        other_version[8] ^= 1 ^ 2;
        file[at] ^= mask;
        prop_assert!([file, other_version].iter().all(|file| Backup::read_from(&file[..]).is_err()));
    }

    #[test]
    fn proposals_that_were_stored_and_read_back_have_the_same_effect(proposals in proposals()) {
        let read: Vec<Proposal> = postcard::from_bytes(&encode(&proposals)).unwrap();
        let [mut original, mut replayed] = Default::default();
        prop_assert_eq!(apply(&mut original, &proposals, usize::MAX), apply(&mut replayed, &read, usize::MAX));
        prop_assert_eq!(snapshot_of(&original), snapshot_of(&replayed));
    }

    /// The second node also slices its sweeps, which must make no difference either.
    #[test]
    fn a_node_that_goes_on_from_a_snapshot_agrees_with_one_that_applied_everything(
        before in proposals(),
        after in proposals(),
        chunk in 1..400_usize,
    ) {
        let [mut whole, mut restored]: [State; 2] = Default::default();
        apply(&mut whole, &before, usize::MAX);
        for record in chunks(whole.pieces(), chunk).map(Record::Chunk) {
            let Ok(Record::Chunk(pieces)) = postcard::from_bytes(&encode(&record)) else { panic!("{record:?}") };
            restored.extend(pieces);
        }
        prop_assert_eq!(format!("{:?}", restored.history), format!("{:?}", whole.history));
        prop_assert_eq!((restored.memory(), restored.data.quota), (whole.memory(), whole.data.quota));
        prop_assert_eq!(blind_writes(&restored), blind_writes(&whole));
        prop_assert_eq!(apply(&mut whole, &after, usize::MAX), apply(&mut restored, &after, 1));
        prop_assert_eq!(snapshot_of(&whole), snapshot_of(&restored));
    }

    /// Small bytes are the likeliest to decode, as tags and lengths.
    #[test]
    fn any_bytes_that_decode_are_a_record_that_encodes_stably_and_can_be_recovered(
        inputs in vec((0..8_u8, vec(prop_oneof![9 => 0..2_u8, 1 => any::<u8>()], 60)), 1..30),
    ) {
        let mut recovery = Recovery::default();
        for (tag, rest) in inputs {
            let Ok(record) = postcard::from_bytes::<Record>(&[&[tag], &rest[..]].concat()) else { continue };
            let once = encode(&record);
            prop_assert_eq!(encode(&postcard::from_bytes::<Record>(&once).unwrap()), once);
            recovery.add(record);
        }
    }
}
