//! The stored formats. The samples in `tests/samples` must open for ever.

#![expect(clippy::disallowed_methods, reason = "real threads are waited for")]

use std::fs;
use std::time::{Duration, SystemTime};

use entente_core::runtime::{Handle, Threads};
use entente_core::wait::block_on;
use entente_core::{
    Environment, Incarnation, Member, NodeId, Runner, Settings, StartError, Storage, StorageError, Transport,
};
use entente_io::{FileStorage, LocalNetwork, MemoryStorage, SystemClock};
use entente_txn::internal::Key;
use entente_txn::{Attempt, Operations, TransactionId};

use super::setup::{alone, copy_of, patient, sample};
use crate::host::ReplicaHost;
use crate::limits::Tuning;
use crate::protocol::{Plan, Replication};
use crate::state::{Add, Command, Data, Roster, Verdict, Width};
use crate::transaction::Mode;
use crate::{Backup, Replica, Transaction};

const HOUR: Duration = Duration::from_secs(3600);

fn id(time: u64) -> TransactionId {
    TransactionId { time, origin: Member { id: NodeId(2), incarnation: Incarnation(0xAB) } }
}

fn client(number: u64) -> Member {
    Member { id: NodeId::client(number), ..id(0).origin }
}

/// One of every command, under the ids from `first` on.
fn issue_every_command(replica: &Replica, first: u64) {
    let submit = |command| block_on(replica.instance.submit(command)).unwrap();
    let footprint = |nth: u64, key: &str| {
        let mut txn =
            Transaction::new(replica.instance.clone(), Attempt::new(id(first + nth)), Mode::ReadWrite);
        txn.get("t", "absent").and(txn.scan("u", "a".."b")).unwrap();
        txn.put("t", format!("{key}{first}"), "v").and(txn.delete("t", format!("gone{first}{nth}"))).unwrap();
        (txn.attempt, txn.seal().unwrap())
    };
    let (committed, prepared) = (footprint(0, "committed"), footprint(1, "prepared"));
    let starving = (0..Attempt::STARVATION_LIMIT).fold(prepared.0, |attempt, _| attempt.again(id(first + 2)));
    submit(Command::Commit(committed.0, committed.1));
    submit(Command::Prepare(prepared.0, prepared.1.clone()));
    submit(Command::Release(starving.age));
    assert!(matches!(submit(Command::Commit(starving, prepared.1)), Verdict::Aborted(_)));
    for nth in [3, 4] {
        submit(Command::Decide { id: id(first + nth), commit: true, note: Some(b"note"[..].into()) });
    }
    submit(Command::Finish(id(first + 4)));
    submit(Command::Recall(id(first + 5)));
    submit(Command::Enrol(id(0).origin));
    submit(Command::Register { client: client(first), turn: 0 });
    submit(Command::Renumber(7));
    let (attempt, key) = (Attempt::new(id(first + 6)), Key::new("counts", b"").unwrap());
    submit(Command::Add(Add { attempt, key, delta: -3, width: Width::I64, oldest_unanswered: 0 }));
    let expiring = replica.transact(|txn| {
        txn.put("expiring", first.to_string(), "v")?;
        txn.expire("expiring", first.to_string(), HOUR)
    });
    assert!(expiring.unwrap() && submit(Command::Expire(1)) == Verdict::Done);
    submit(Command::SetVoters(Roster { version: first, voters: [NodeId(1)].into() }));
}

/// The store is restored from an empty backup. The first round of commands is in a snapshot, and the second is
/// in entries.
#[test]
#[ignore = "it is for a new version of the formats"]
fn write_the_samples() {
    let (mut eager, storage) = (patient(), || FileStorage::open(sample("v5/data")).unwrap());
    eager.tuning.compact_at = 0;
    let empty = alone(patient(), MemoryStorage::new()).unwrap().backup().unwrap();
    let start_of_2030 = SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000);
    issue_every_command(&alone(patient().restore_at(empty, start_of_2030), storage()).unwrap(), 10);
    let replica = alone(eager, storage()).unwrap();
    std::thread::sleep(Duration::from_secs(2));
    replica.close();
    let replica = alone(patient(), storage()).unwrap();
    issue_every_command(&replica, 20);
    replica.backup().unwrap().save(sample("v5/backup")).unwrap();
}

fn committed_rows() -> Vec<(Vec<u8>, Vec<u8>)> {
    ["committed10", "committed20"].map(|key| (key.into(), "v".into())).into()
}

#[test]
fn the_sample_logs_open() {
    assert!(check_sample("v1/data").origin.is_none());
    // From the start of 2026 to that of 2030.
    assert_eq!(check_sample("v2/data").origin.unwrap().minutes, 1461 * 24 * 60);
    let outcomes = check_sample("v3/data").outcomes;
    assert!(outcomes.turn() == 2 && [10, 20].iter().all(|number| outcomes.is_enrolled(client(*number))));
    let data = check_sample("v4/data");
    assert_eq!([16, 26].map(|time| data.outcomes.sum_of(id(time))), [Some(-3), Some(-6)]);
    assert_deadlines(&check_sample("v5/data"));
}

/// Two keys are to expire in about an hour.
fn assert_deadlines(data: &Data) {
    assert!(data.next_expiry().is_some_and(|(left, _)| (HOUR / 2..2 * HOUR).contains(&left)));
    let deadlines = Key::marked(0xFE, None).next()..Key::everything().end;
    assert_eq!(data.rows.summarize(&deadlines).count, 2);
}

#[test]
fn the_sample_backup_with_deadlines_opens() {
    let mut data = Data::default();
    data.restore_rows(Backup::open(sample("v5/backup")).unwrap().rows);
    assert_deadlines(&data);
}

fn check_sample(sample: &str) -> Data {
    let copy = copy_of(sample);
    let replica = alone(patient(), FileStorage::open(copy.path()).unwrap()).unwrap();
    let data = block_on(replica.instance.fresh()).unwrap();
    assert_eq!(replica.begin_stale().scan("t", ..).unwrap(), committed_rows());
    assert_eq!(replica.watch("t", .., 0).unwrap().wait().unwrap().writes.len(), 2);
    assert!(data.outcomes.is_enrolled(id(0).origin) && data.roster.as_ref().unwrap().version == 20);
    assert!(data.outcomes.unfinished.keys().eq(&[id(13), id(23)]));
    for first in [10, 20] {
        use Verdict::*;
        let verdicts = [Done, Prepared, Aborted(None), Done, Done, Recalled].map(Some);
        assert_eq!([0, 1, 2, 3, 4, 5].map(|nth| data.verdict(id(first + nth))), verdicts);
    }
    data
}

/// Starts a replica that says that its format is 1.
fn start_in_format_1(
    id: u64,
    transport: impl Transport,
    storage: &dyn Storage,
) -> Result<Runner<Replication, ReplicaHost>, StartError> {
    let environment = Environment::new(NodeId(id), transport, SystemClock, storage).log("replica");
    let settings = Settings::default().with("replica format", 1);
    Runner::start(
        Replication::new(Plan::default(), Tuning::default()),
        ReplicaHost::new(Handle::new(Threads::default())),
        environment.settings(settings),
    )
}

#[test]
fn a_log_that_was_upgraded_is_refused_by_name_in_format_1() {
    let copy = copy_of("v1/data");
    let storage = || FileStorage::open(copy.path()).unwrap();
    for _ in 0..2 {
        let replica = alone(patient(), storage()).unwrap();
        assert_eq!(replica.begin().revision().unwrap(), 2);
        replica.close();
        let refusal = start_in_format_1(1, LocalNetwork::new([1]).transport(1), &storage()).err().unwrap();
        assert!(refusal.to_string().contains("the replica format is set to `1`"), "{refusal}");
    }
}

#[test]
fn a_peer_in_format_1_refuses_this_one_by_name() {
    let network = LocalNetwork::new(1..=2);
    let old = start_in_format_1(1, network.transport(1), &MemoryStorage::new()).unwrap();
    let _new = patient().start(2, network.transport(2), SystemClock, MemoryStorage::new()).unwrap();
    let refusal = || old.turn(|turn| turn.refusals().next().map(|(_, why)| why.to_owned()));
    while refusal().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert!(refusal().unwrap().contains("the replica format is"), "{:?}", refusal());
}

#[test]
fn the_sample_backup_opens_and_is_written_the_same() {
    let (backup, mut again) = (Backup::open(sample("v1/backup")).unwrap(), Vec::new());
    assert_eq!((backup.revision(), backup.token_floor()), (2, 1 << 40));
    backup.write_to(&mut again).unwrap();
    assert_eq!(again, fs::read(sample("v1/backup")).unwrap());
    let replica = alone(patient().restore(backup), MemoryStorage::new()).unwrap();
    assert_eq!(replica.read(|txn| txn.scan("t", ..)).unwrap(), committed_rows());
}

#[test]
fn a_backup_with_any_damage_is_refused_with_the_reason() {
    let good = fs::read(sample("v1/backup")).unwrap();
    let refusal = |bytes: &[u8]| Backup::read_from(bytes).unwrap_err().to_string();
    for at in 0..good.len() {
        assert!(refusal(&good[..at]).contains("cut short"));
        for bit in 0..8 {
            let mut bad = good.clone();
            bad[at] ^= 1 << bit;
            let why = refusal(&bad);
            assert!(
                why.contains("damaged at offset") || (why.contains("upgrade") && (8..12).contains(&at)),
                "{why}"
            );
        }
    }
    assert!(refusal(&[&good[..], b"\n"].concat()).contains("bytes after its end"));
    assert!(refusal(b"not a backup").contains("doesn't begin as a backup does"));

    let second_frame = 20 + usize::from(good[12]);
    let why = refusal(&[&good[..12], &good[second_frame..]].concat());
    assert!(why.contains("offset 12: a frame's checksum is wrong"), "{why}");
    let missing = Backup::open("no/such/file").unwrap_err();
    assert!(matches!(missing, StorageError::Io { .. }) && missing.to_string().contains("no/such/file"));
}

#[test]
fn a_log_that_has_lost_entries_is_refused() {
    let (whole, holed) = (MemoryStorage::new(), MemoryStorage::new());
    let replica = alone(patient(), whole.clone()).unwrap();
    for value in ["first", "second", "third"] {
        replica.transact(|txn| txn.put("t", "k", value)).unwrap();
    }
    replica.close();
    let mut log = holed.open("replica", &mut |_, _| Ok(())).unwrap();
    let mut copy = |_, record: &[u8]| match record.windows(6).any(|text| text == b"second") {
        true => Ok(()),
        false => log.append(record).map(drop),
    };
    whole.open("replica", &mut copy).unwrap();
    drop(log);
    let why = alone(patient(), holed).unwrap_err().to_string();
    assert!(why.contains("`replica`") && why.contains("is missing"), "{why}");
}
