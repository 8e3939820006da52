//! File storage on a simulated disk, with a fault at every operation.

use std::collections::BTreeSet;

use entente_core::{Log, Storage, StorageError};
use entente_io::SimulatedDisk;
use fastrand::Rng;

use crate::{FIRST_FRAME, fill, open, record, seeds};

const LOGS: [&str; 2] = ["a", "a-b"];

/// What has been promised about one log.
#[derive(Clone, Copy, Debug, Default)]
struct Promised {
    trimmed: u64,
    synced: u64,
    /// This counts an append that failed.
    appended: u64,
    being_removed: bool,
}

struct Workload {
    disk: SimulatedDisk,
    rng: Rng,
    logs: [Promised; 2],
    context: String,
}

impl Workload {
    fn new(seed: u64, moment: u64) -> Self {
        // Small segments are often reused, and larger ones have blocks that fill up.
        let disk = SimulatedDisk::new(seed << 32 | moment).segment_size([2048, 10_000][seed as usize % 2]);
        let context = format!("ENTENTE_SEED={seed}, fault at {moment}");
        Self { disk, rng: Rng::with_seed(seed), logs: Default::default(), context }
    }

    fn reopen(&mut self, storage: &impl Storage, which: usize) -> Result<Box<dyn Log>, StorageError> {
        let listed = storage.list()?.iter().any(|name| name == LOGS[which]);
        let promised = &mut self.logs[which];
        if promised.being_removed && !listed {
            *promised = Promised::default();
        }
        let (log, found) = open(storage, LOGS[which])?;
        let kept =
            found.start <= promised.trimmed && (promised.synced..=promised.appended).contains(&found.end);
        assert!(kept, "{}: found {found:?} after {promised:?}", self.context);
        *promised = Promised { synced: found.end, appended: found.end, being_removed: false, ..*promised };
        Ok(log)
    }

    /// Mounts the disk and takes random steps, as one process would, until the first error.
    fn run(&mut self, steps: u32) -> Result<(), StorageError> {
        let storage = self.disk.mount()?;
        let mut logs = [Some(self.reopen(&storage, 0)?), Some(self.reopen(&storage, 1)?)];
        for _ in 0..steps {
            let which = usize::from(self.rng.u8(..4) == 0);
            let (log, promised) = (logs[which].as_mut().unwrap(), &mut self.logs[which]);
            let result = match self.rng.u8(..40) {
                0..24 => {
                    promised.appended += 1;
                    log.append(&record(promised.appended - 1))
                        .map(|index| assert_eq!(index + 1, promised.appended))
                }
                24..33 => log.sync().map(|()| promised.synced = promised.appended),
                33..38 if promised.synced > 0 => {
                    promised.trimmed = self.rng.u64(promised.trimmed..promised.synced);
                    log.trim(promised.trimmed)
                }
                step => {
                    logs[which] = None;
                    if step == 39 {
                        promised.being_removed = true;
                        storage.remove(LOGS[which])?;
                        *promised = Promised::default();
                    }
                    logs[which] = Some(self.reopen(&storage, which)?);
                    continue;
                }
            };
            if result.is_err() {
                self.disk.heal();
                let operations = self.disk.operations();
                let poisoned = log.append(b"late").is_err() && log.sync().is_err() && log.trim(0).is_err();
                logs[which] = None;
                assert!(
                    poisoned && self.disk.operations() == operations,
                    "{}: used after a failure",
                    self.context
                );
                return result;
            }
        }
        Ok(())
    }

    fn run_until_fault(&mut self, steps: u32) {
        match self.run(steps) {
            Ok(()) | Err(StorageError::Io { .. }) => self.disk.heal(),
            Err(error) => panic!("{}: {error}", self.context),
        }
    }
}

/// Injects a fault at each moment of a workload that `moments` counts. Then the power fails again and again,
/// during recovery and during more work.
fn at_every_moment(quick: u64, moments: fn(&SimulatedDisk) -> u64, inject: fn(&SimulatedDisk, u64)) {
    for seed in seeds(quick) {
        let mut dry_run = Workload::new(seed, 0);
        dry_run.run(70).unwrap();
        for moment in 0..moments(&dry_run.disk) {
            let mut workload = Workload::new(seed, moment);
            inject(&workload.disk, moment);
            workload.run_until_fault(70);
            for operations in [12, 40, 40] {
                workload.disk.cut_power_after(workload.rng.u64(..operations));
                workload.run_until_fault(12);
            }
            workload.run(0).unwrap_or_else(|error| panic!("{}: {error}", workload.context));
            let known = |name: &String| name.ends_with(".head") || name.ends_with(".seg");
            assert!(workload.disk.files().keys().all(known), "{}: files were left over", workload.context);
        }
    }
}

#[test]
fn a_power_cut_at_any_operation_loses_nothing_that_was_synced() {
    at_every_moment(12, SimulatedDisk::operations, SimulatedDisk::cut_power_after);
}

#[test]
fn what_is_recovered_after_a_kill_survives_a_power_cut() {
    at_every_moment(6, SimulatedDisk::operations, SimulatedDisk::kill_after);
}

#[test]
fn after_a_failed_sync_nothing_more_is_acknowledged_and_recovery_is_durable() {
    at_every_moment(12, SimulatedDisk::syncs, SimulatedDisk::fail_sync_after);
}

#[test]
fn nothing_acknowledged_lies_behind_a_write_that_a_full_disk_cut_short() {
    at_every_moment(4, |disk| disk.bytes_written() / 101, |disk, moment| disk.fill_after(moment * 101));
}

#[test]
fn an_append_that_tears_its_sector_takes_no_synced_record_with_it() {
    for seed in seeds(200) {
        let (disk, synced) = (SimulatedDisk::new(seed), 1 + seed % 20);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        fill(&mut *log, 0..synced);
        if seed % 3 == 0 {
            drop(log);
            log = open(&disk.mount().unwrap(), "a").unwrap().0;
        }
        log.append(&record(synced)).unwrap();
        disk.power_cut();
        let (_, found) = open(&disk.mount().unwrap(), "a").unwrap();
        assert!(found.end >= synced, "ENTENTE_SEED={seed}: {synced} were synced, and {found:?} are left");
    }
}

/// The sizes put the end of a record, and of its mark, at every place near the end of a block.
#[test]
fn a_sync_that_ends_anywhere_near_the_end_of_a_block_is_kept() {
    for length in 4040..4100 {
        for moment in 0..12 {
            let (disk, records) = (SimulatedDisk::new(length << 8 | moment), [length as usize, 1, 0, 4000]);
            let mut log = disk.mount().unwrap().open("a", &mut |_, _| Ok(())).unwrap();
            let mut commit =
                |length: &&usize| log.append(&vec![7; **length]).and_then(|_| log.sync()).is_ok();
            assert!(commit(&&records[0]));
            disk.cut_power_after(moment);
            let synced = 1 + records[1..].iter().take_while(commit).count();
            disk.power_cut();

            let mut found = Vec::new();
            let mut visit = |_, record: &[u8]| {
                found.push(record.len());
                Ok(())
            };
            disk.mount().unwrap().open("a", &mut visit).unwrap();
            assert!(found.len() >= synced && records.starts_with(&found), "{length} at {moment}: {found:?}");
        }
    }
}

#[test]
fn a_power_cut_garbles_whole_sectors_of_every_size() {
    let mut ruined = BTreeSet::new();
    for seed in 0..200 {
        let disk = SimulatedDisk::new(seed);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        // Only the first 512 bytes of one block are written, and the rest of it is zeros.
        log.append(b"pending").unwrap();
        disk.power_cut();
        let block = &disk.files()["log-a.0000000000.seg"][FIRST_FRAME..];
        ruined.extend(block.iter().rposition(|&byte| byte != 0).map(usize::next_power_of_two));
    }
    assert!([512, 1024, 2048, 4096].iter().all(|size| ruined.contains(size)), "{ruined:?}");
}

#[test]
fn a_later_sector_that_outlives_an_earlier_one_never_comes_back() {
    let mut holes = 0;
    for seed in seeds(300) {
        let disk = SimulatedDisk::new(seed);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        // This reaches the second segment, which has room for several blocks.
        fill(&mut *log, 0..20);
        for index in 20..30 {
            log.append(&record(index)).unwrap();
        }
        disk.power_cut();

        let bytes = &disk.files()["log-a.0000000001.seg"];
        let (mut log, found) = open(&disk.mount().unwrap(), "a").unwrap();
        assert!(found.end >= 20, "ENTENTE_SEED={seed}");
        let next_but_one = record(found.end + 1);
        holes +=
            u32::from(next_but_one.len() > 1 && bytes.windows(next_but_one.len()).any(|w| w == next_but_one));
        // The lost record is written again, byte for byte, right up to the one that survived.
        log.append(&record(found.end)).unwrap();
        disk.kill();
        assert_eq!(open(&disk.mount().unwrap(), "a").unwrap().1, 0..found.end + 1, "ENTENTE_SEED={seed}");
    }
    assert!(holes > 0 || seeds(300).count() < 300, "the disk never reordered");
}

#[test]
fn a_file_that_was_created_or_renamed_outlasts_a_power_cut() {
    for seed in seeds(40) {
        // Segments this small are made every few records, and each brings a new head.
        let disk = SimulatedDisk::new(seed).segment_size(2048);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        let count = seed % 40;
        fill(&mut *log, 0..count);
        disk.power_cut();

        let storage = disk.mount().unwrap();
        assert_eq!(storage.list().unwrap(), ["a"], "ENTENTE_SEED={seed}");
        assert_eq!(open(&storage, "a").unwrap().1, 0..count, "ENTENTE_SEED={seed}");
    }
}

#[test]
fn crashes_during_recovery_end_in_the_same_state() {
    for seed in seeds(100) {
        let crashed = || {
            let mut workload = Workload::new(seed, 0);
            workload.disk.cut_power_after(30 + seed % 100);
            workload.run_until_fault(200);
            workload.disk
        };
        let recover = |disk: &SimulatedDisk| Ok::<_, StorageError>(open(&disk.mount()?, "a")?.1);
        let disk = crashed();
        let found = (0..1000).find_map(|moment| {
            disk.cut_power_after(moment);
            recover(&disk).ok()
        });
        assert_eq!(found, Some(recover(&crashed()).unwrap()), "ENTENTE_SEED={seed}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = |moment| {
        let mut workload = Workload::new(7, moment);
        workload.disk.cut_power_after(90);
        workload.run_until_fault(200);
        workload.disk.files()
    };
    assert!(run(1) == run(1) && run(1) != run(2));
}
