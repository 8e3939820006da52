//! The coordinator's log. `tests/samples/commit-v1` was written by `write_sample`, and must open for ever.

use std::fs;
use std::path::Path;
use std::time::Duration;

use entente_core::internal::{Driver, Input};
use entente_core::{Incarnation, MIN_PACKET, Member, NodeId, Settings, Storage, Time};
use entente_io::{LocalNetwork, MemoryStorage, SimulatedDisk, SystemClock};

use super::{DATABASE, config};
use crate::commit::message::{Message, Reply};
use crate::commit::protocol::{Request, Returned, SiteWork, TwoPhase};
use crate::commit::{Coordinator, Doubt, Outcome, Site};
use crate::{Attempt, Concurrency, TransactionId};

const ME: Member = Member { id: NodeId(1), incarnation: Incarnation(0xAB) };

fn id(time: u64) -> TransactionId {
    TransactionId { time, origin: ME }
}

/// Commits a transaction for each time, with node 2 and the database. All but the last are confirmed.
fn write_log(storage: &dyn Storage, times: impl Iterator<Item = u64>, retention: Duration) {
    let protocol =
        TwoPhase::new(crate::commit::protocol::Config { retention, ..config(Concurrency::Locking) }, []);
    let (mut driver, mut log) =
        Driver::open(ME, protocol, Settings::default(), MIN_PACKET, storage, "commit").unwrap();
    let mut step = |time: u64, input| {
        let now = Time::ZERO + Duration::from_millis(time);
        driver.step(now, input, &mut drop);
        while let Some(batch) = driver.has_batch().then(|| driver.batch()).flatten() {
            driver.step(now, Input::Synced(batch.write(&mut *log).unwrap()), &mut drop);
        }
    };
    step(0, Input::Start);
    let mut times = times.peekable();
    while let Some(time) = times.next() {
        let (id, mut step) = (id(time), |input| step(time, input));
        let sites = [NodeId(2).into(), Site::Outside(DATABASE.into())];
        let sites = sites.map(|site| SiteWork { site, writes: true, steps: Vec::new() }).into();
        step(Input::Tick);
        step(Input::Request(Request::Begin(Attempt::new(id), false)));
        step(Input::Request(Request::Commit { id, sites, timeout: None }));
        step(Input::Message(NodeId(2), Message::Reply { id, call: 0, time, reply: Reply::Prepared }));
        step(Input::Request(Request::Outside(DATABASE.into(), Returned::Reply(id, Reply::Prepared))));
        if times.peek().is_some() {
            step(Input::Message(NodeId(2), Message::Ack(id)));
            step(Input::Request(Request::Outside(
                DATABASE.into(),
                Returned::Decided { id, commit: true, done: true },
            )));
        }
    }
}

/// Long enough for the log to be rewritten, so that it has every kind of record.
fn write_sample(storage: &dyn Storage) {
    write_log(storage, (1..=24).map(|nth| 3 * nth), Duration::from_secs(600));
}

fn records(storage: &dyn Storage) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    let mut keep = |_, record: &[u8]| {
        records.push(record.to_vec());
        Ok(())
    };
    storage.open("commit", &mut keep).unwrap();
    records
}

#[test]
fn the_stored_sample_opens_and_is_what_would_be_written_today() {
    let (sample, today) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/commit-v1"), SimulatedDisk::new(1));
    let (today, stored) = (today.segment_size(4 << 10), SimulatedDisk::new(2));
    write_sample(&today.mount().unwrap());
    if !sample.exists() && std::env::var_os("ENTENTE_BLESS").is_some() {
        fs::create_dir_all(&sample).unwrap();
        today.files().iter().for_each(|(name, bytes)| fs::write(sample.join(name), bytes).unwrap());
    }
    drop(stored.mount().unwrap());
    for file in fs::read_dir(sample).unwrap().map(Result::unwrap) {
        stored.set_file(file.file_name().to_str().unwrap(), Some(&fs::read(file.path()).unwrap()));
    }
    assert_eq!(records(&stored.mount().unwrap()), records(&today.mount().unwrap()));

    let (transport, builder) = (LocalNetwork::new([1, 2]).transport(1), Coordinator::builder());
    let start =
        builder.patience(Duration::from_secs(3600)).start(1, transport, SystemClock, stored.mount().unwrap());
    let coordinator = start.unwrap();
    let (committed, aborted) = (Outcome::Committed, Outcome::Aborted);
    assert_eq!(
        [3, 4, 69, 72].map(|time| coordinator.outcome(id(time))),
        [committed, aborted, committed, committed]
    );
    assert_eq!(coordinator.outcome("3.1.ac".parse().unwrap()), Outcome::Unknown);
    crate::internal::CoordinatorControl::of(&coordinator).halt();
}

#[test]
fn an_unconfirmed_commit_comes_back_from_the_log() {
    let storage = MemoryStorage::new();
    write_sample(&storage);
    let protocol = TwoPhase::new(config(Concurrency::Locking), []);
    let (mut driver, _) =
        Driver::open(ME, protocol, Settings::default(), MIN_PACKET, &storage, "commit").unwrap();
    driver.step(Time::ZERO, Input::Start, &mut drop);
    (1..=8).for_each(|second| driver.step(Time::ZERO + Duration::from_secs(second), Input::Tick, &mut drop));
    let doubts: Vec<_> = driver.protocol().in_doubt(ME.id).map(|it| (it.id, it.why)).collect();
    assert_eq!(doubts, [(id(72), Doubt::Unconfirmed); 2]);
}

#[test]
fn finished_transactions_are_forgotten_so_the_log_stays_bounded() {
    let [short, long] = [2_000, 20_000].map(|count| {
        let storage = MemoryStorage::new();
        write_log(&storage, 1..=count, Duration::from_millis(500));
        records(&storage).concat().len()
    });
    assert!(short.max(long) < 4096, "{short} and {long} bytes");
}
