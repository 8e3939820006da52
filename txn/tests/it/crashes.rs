//! The store on the real file storage, on a simulated disk that fails.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;

use entente_core::StorageError;
use entente_io::{FileStorage, SimulatedDisk};
use entente_txn::internal::{PollOperations, StoreSteps};
use entente_txn::{Attempt, Concurrency, Durability, Error, Operations, Store, TransactionId};
use fastrand::Rng;

use crate::support::{PumpedStore, SCHEDULERS, builder, contents, member, once, put, seeds};

fn disk(seed: u64) -> SimulatedDisk {
    SimulatedDisk::new(seed).segment_size(8 << 10)
}

fn open(disk: &SimulatedDisk, concurrency: Concurrency) -> Result<PumpedStore, Error> {
    PumpedStore::open(builder(concurrency).checkpoint_slack(1500), disk.mount()?)
}

type Writes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

#[derive(Clone, Default, PartialEq, Debug)]
struct State {
    rows: BTreeMap<Vec<u8>, Vec<u8>>,
    prepared: BTreeMap<TransactionId, Writes>,
}

impl State {
    fn apply(&mut self, writes: Writes) {
        for (key, value) in writes {
            self.rows.remove(&key);
            self.rows.extend(value.map(|value| (key, value)));
        }
    }
}

/// Groups of commits, prepares and decisions, with restarts between. `states` gets the state after each,
/// and loses those before the last that was acknowledged.
fn work(
    disk: &SimulatedDisk,
    concurrency: Concurrency,
    seed: u64,
    states: &mut Vec<State>,
) -> Result<(), Error> {
    let (mut rng, mut state) = (Rng::with_seed(seed), State::default());
    for incarnation in 0..3 {
        let store = open(disk, concurrency)?;
        for _ in 0..14 {
            let mut group = Vec::new();
            for _ in 0..rng.usize(1..=3) {
                if let Some(entry) = state.prepared.first_entry().filter(|_| rng.u8(..6) == 0) {
                    let (id, writes) = entry.remove_entry();
                    if rng.bool() {
                        store.commit_prepared(id);
                        state.apply(writes);
                    } else {
                        store.abort_prepared(id);
                    }
                } else {
                    let id = TransactionId { time: store.time() + 1, origin: member(1, incarnation) };
                    let (mut branch, mut writes) = (store.branch(Attempt::new(id)), Writes::new());
                    for key in [(); 3].map(|()| vec![rng.u8(..16)]) {
                        if !state.prepared.values().any(|held| held.contains_key(&key)) {
                            let value = (rng.u8(..5) > 0).then(|| vec![rng.u8(..); rng.usize(..200)]);
                            assert!(
                                once(|cx| branch.poll_write(cx, "t", &key, value.as_deref()))?.is_ready()
                            );
                            writes.insert(key, value);
                        }
                    }
                    if rng.u8(..5) == 0 && !writes.is_empty() {
                        assert!(once(|cx| branch.poll_prepare(cx, b""))?.is_pending());
                        state.prepared.insert(id, writes);
                    } else {
                        let _ = once(|cx| branch.poll_commit(cx))?;
                        state.apply(writes);
                    }
                    group.push((branch, state.prepared.contains_key(&id)));
                    // The vote must be out before the branch is dropped or decided.
                    if state.prepared.contains_key(&id) {
                        states.push(state.clone());
                        break;
                    }
                }
                states.push(state.clone());
            }
            let pumped = store.pump();
            for (branch, prepares) in &mut group {
                let answer = once(|cx| {
                    if *prepares { branch.poll_prepare(cx, b"").map_ok(drop) } else { branch.poll_commit(cx) }
                });
                assert!(matches!(answer, Poll::Ready(Ok(()))) || (pumped.is_err() && answer.is_ready()));
            }
            pumped?;
            *states = vec![state.clone()];
        }
        disk.kill();
    }
    Ok(())
}

/// Finds the state that the store is in. Committing what is in doubt shows that it came back whole.
fn check(store: &Store, states: &[State]) {
    let ids: Vec<_> = store.prepared().iter().map(|prepared| prepared.attempt.id).collect();
    ids.iter().for_each(|&id| drop(store.commit_prepared(id)));
    let rows = BTreeMap::from_iter(store.begin().scan("t", ..).unwrap());
    let fits = |state: &State| {
        let mut decided = state.clone();
        state.prepared.values().for_each(|writes| decided.apply(writes.clone()));
        state.prepared.keys().eq(&ids) && decided.rows == rows
    };
    assert!(states.iter().any(fits), "found {rows:?} and {ids:?}");
}

#[test]
fn power_is_cut_at_every_write_and_sync_and_again_during_recovery() {
    seeds(3, |seed| {
        let concurrency = SCHEDULERS[seed as usize % 3];
        let rehearsal = disk(0);
        work(&rehearsal, concurrency, seed, &mut Vec::new()).unwrap();
        let mut log = Vec::new();
        entente_txn::print_log(&rehearsal.mount().unwrap(), "store", &mut log).unwrap();
        assert!(!log.starts_with(b"record 0\n"), "the workload should checkpoint and trim");
        for (moment, luck) in
            (0..rehearsal.operations()).flat_map(|moment| (0..3).map(move |luck| (moment, luck)))
        {
            println!("ENTENTE_SEED={seed}, cut after {moment}, luck {luck}");
            let (disk, mut states) = (disk(moment << 2 | luck), vec![State::default()]);
            disk.cut_power_after(moment);
            let _ = work(&disk, concurrency, seed, &mut states);
            for again in 0.. {
                disk.power_cut();
                disk.cut_power_after(again);
                let crashes = disk.crashes();
                match open(&disk, concurrency) {
                    Ok(store) => {
                        check(&store, &states);
                        break;
                    }
                    Err(error) => assert!(disk.crashes() > crashes, "{error}"),
                }
            }
        }
    });
}

#[test]
fn after_a_failed_sync_or_a_full_disk_no_commit_is_acknowledged() {
    for fault in 0..60 {
        let disk = disk(fault);
        let store = open(&disk, Concurrency::Locking).unwrap();
        if fault % 2 == 0 {
            disk.fail_sync_after(fault)
        } else {
            disk.fill_after(fault * 331)
        }
        let value = |count: u64| format!("{count:0>100}");
        let (failed, error) =
            (0..).find_map(|count| Some((count, put(&store, "x", &value(count)).err()?))).unwrap();
        assert!(matches!(error, Error::Unknown { .. }), "{error}");
        disk.heal();
        assert!(matches!(put(&store, "y", "later"), Err(Error::Storage(_))));
        assert!(matches!(store.read(|txn| txn.get("t", "x")), Err(Error::Storage(_))));
        disk.power_cut();
        let found = contents(&open(&disk, Concurrency::Locking).unwrap());
        let before = failed.checked_sub(1).map_or(String::new(), |count| format!("x={}", value(count)));
        assert!(found == before || found == format!("x={}", value(failed)), "{found} after {failed}");
    }
}

#[test]
fn a_damaged_record_or_a_missing_segment_is_refused_and_left_alone() {
    let disk = disk(1);
    let store = Store::builder().open(disk.mount().unwrap()).unwrap();
    (0..300).for_each(|key| put(&store, &key.to_string(), &format!("value {key:0>90}")).unwrap());
    drop(store);
    let (needle, sound) = (format!("value {:0>90}", 150), disk.files());
    let find = |bytes: &[u8]| bytes.windows(needle.len()).position(|window| window == needle.as_bytes());
    let (name, bytes, at) = sound.iter().find_map(|(name, bytes)| Some((name, bytes, find(bytes)?))).unwrap();
    let mut flipped = bytes.clone();
    flipped[at] ^= 1;
    for damage in [Some(&flipped[..]), None] {
        disk.set_file(name, damage);
        let damaged = disk.files();
        let Err(Error::Storage(error)) = open(&disk, Concurrency::Locking) else { panic!("it opened") };
        let StorageError::Damaged { file, offset, .. } = *error else { panic!("{error}") };
        assert!(file.ends_with(name) && (damage.is_none() || at - (offset as usize) < 64), "{file} {offset}");
        assert!(disk.files() == damaged);
    }
}

#[test]
fn unsynced_commits_outlive_the_process_and_are_lost_only_from_the_end() {
    let mut survivors = BTreeSet::new();
    for seed in 0..20 {
        let disk = disk(seed);
        let store = Store::builder()
            .durability(Durability::Unsynced)
            .checkpoint_slack(3000)
            .open(disk.mount().unwrap())
            .unwrap();
        for count in 0..500_u32 {
            store
                .transact(|txn| ["x", "y"].iter().try_for_each(|key| txn.put("t", key, count.to_string())))
                .unwrap();
        }
        if seed == 0 {
            disk.kill()
        } else {
            disk.power_cut()
        }
        let found = contents(&open(&disk, Concurrency::Locking).unwrap());
        let count = found.rsplit('=').next().unwrap().to_owned();
        assert!(found == format!("x={count} y={count}") && (seed > 0 || count == "499"), "{found}");
        survivors.insert(count);
    }
    assert!(survivors.len() > 1, "nothing was ever lost, so it must have been synced");
}

#[test]
fn a_lone_commit_costs_one_sync_and_a_group_shares_one() {
    let disk = SimulatedDisk::new(0);
    let store = PumpedStore::open(Store::builder(), disk.mount().unwrap()).unwrap();
    put(&store, "first", "1").unwrap();
    let before = disk.syncs();
    put(&store, "alone", "1").and(store.read(|txn| txn.get("t", "alone"))).unwrap();
    assert_eq!(disk.syncs() - before, 1);
    for key in 0..16 {
        let mut txn = store.begin();
        txn.put("t", [key], "1").unwrap();
        drop(txn.commit_async());
    }
    store.pump().unwrap();
    assert_eq!(disk.syncs() - before, 2);
}

#[test]
fn the_disk_stays_bounded_even_when_no_run_is_long_enough_for_a_checkpoint() {
    let (disk, mut largest) = (disk(0), [0; 2]);
    for incarnation in 0..1200 {
        let store = open(&disk, Concurrency::Locking).unwrap();
        put(&store, &(incarnation % 40).to_string(), &format!("{incarnation:0>100}")).unwrap();
        disk.power_cut();
        // Each segment has 12 KiB before its records, which matters only in segments as small as these.
        let size = disk.files().values().map(|file| file.len().saturating_sub(12 << 10)).sum();
        largest[incarnation / 600] = largest[incarnation / 600].max(size);
    }
    assert!(largest[1] <= largest[0] + (8 << 10) && largest[1] < 80 << 10, "{largest:?}");
}

#[test]
fn a_directory_has_one_user_at_a_time() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Store::builder().open(FileStorage::open(directory.path())?);
    let store = open().unwrap();
    put(&store, "x", "1").unwrap();
    assert!(matches!(open(), Err(Error::Storage(error)) if matches!(*error, StorageError::InUse { .. })));
    drop(store);
    assert_eq!(contents(&open().unwrap()), "x=1");
}
