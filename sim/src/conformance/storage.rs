//! The rules of [`Storage`] and [`Log`].

use std::ops::Range;
use std::thread;

use entente_core::{Log, MAX_RECORD, Storage, StorageError};

use super::{Broken, Checked, Run, noise, supervise};

pub(super) const EMPTY: &str = "a log that doesn't exist is created empty, and is listed";
pub(super) const KEEPS: &str = "records come back as they were, in order, with indexes that count up from 0";
pub(super) const VISITOR: &str =
    "an error from the visitor ends the reading, is returned, and changes nothing";
pub(super) const TRIM: &str = "a trim drops only records below its index, and changes no index";
pub(super) const REMOVE: &str = "a removed log is gone for good, and no other with it";
pub(super) const THREADS: &str = "different logs can be used from different threads at once";
pub(super) const LARGEST: &str = "it takes a record of MAX_RECORD bytes";
pub(super) const SYNCED: &str = "what was synced survives a power cut";
pub(super) const SHOWN: &str = "what opening a log has shown survives a power cut";

/// Checks storage. `open` is called many times, as after a restart, and must open the same place,
/// which is empty at first. What it returned before has been dropped by then.
///
/// It can't tell whether a sync reaches the disk. If you can simulate a power cut, use
/// [`check_storage_with_power_cuts`].
///
/// ```no_run
/// # fn test<MyStorage: entente_core::Storage>(open_mine: fn(&str) -> Result<MyStorage, entente_core::StorageError>) {
/// entente_sim::conformance::check_storage(move || open_mine("an/empty/directory")).unwrap();
/// # }
/// ```
pub fn check_storage<S: Storage>(
    open: impl FnMut() -> Result<S, StorageError> + Send + 'static,
) -> Result<(), Broken> {
    supervise("", |run| StorageSuite { run, open }.without_crashes())
}

/// As [`check_storage`], and checks what survives `cut_power`.
///
/// That is called while logs are open. It should lose any or all of what was not synced, and keep
/// those logs from writing more as they are dropped.
pub fn check_storage_with_power_cuts<S: Storage>(
    open: impl FnMut() -> Result<S, StorageError> + Send + 'static,
    mut cut_power: impl FnMut() + Send + 'static,
) -> Result<(), Broken> {
    supervise("", move |run| {
        let mut suite = StorageSuite { run, open };
        suite.without_crashes()?;
        suite.power_cuts(&mut cut_power)
    })
}

/// The bytes of a record are computed from its log and its index, so one that is out of place shows.
fn record(log: &str, index: u64) -> Vec<u8> {
    let length = match (log, index) {
        ("largest", 1) => MAX_RECORD,
        (_, 40) => 300_000,
        _ => [100, 0, 1, 17, 4096, 700, 33][index as usize % 7],
    };
    let seed = log.bytes().fold(index, |seed, byte| seed.wrapping_mul(257) ^ u64::from(byte));
    let block: Vec<u8> = noise(seed).take(length.min(10_007)).collect();
    let mut record = block.repeat(length.div_ceil(block.len().max(1)));
    record.truncate(length);
    record
}

impl Run {
    /// Opens a log, checks its records, and returns their indexes.
    fn read(&self, storage: &impl Storage, name: &str) -> Checked<(Box<dyn Log>, Range<u64>)> {
        let (mut found, mut wrong) = (None::<Range<u64>>, None);
        let log = storage.open(name, &mut |index, bytes| {
            let found = found.get_or_insert(index..index);
            if index != found.end {
                wrong
                    .get_or_insert(format!("log `{name}` showed record {index} where {} was due", found.end));
            } else if bytes != record(name, index) {
                wrong.get_or_insert(format!("record {index} of log `{name}` is not what was appended"));
            }
            found.end += 1;
            Ok(())
        });
        self.ok(wrong.map_or(Ok(()), Err))?;
        Ok((self.ok(log)?, found.unwrap_or_default()))
    }

    /// As `read`, for a log that must hold `needed`, perhaps earlier records, and no later ones.
    fn read_exactly(&self, storage: &impl Storage, name: &str, needed: Range<u64>) -> Checked<Box<dyn Log>> {
        let (log, found) = self.read(storage, name)?;
        let seen = format_args!("log `{name}` holds records {found:?}, and should hold {needed:?}");
        self.ensure(found.start <= needed.start && found.end == needed.end, seen).map(|()| log)
    }

    fn append(&self, log: &mut dyn Log, name: &str, mut indexes: Range<u64>) -> Checked {
        indexes.try_for_each(|due| {
            let index = self.ok(log.append(&record(name, due)))?;
            self.ensure(index == due, format_args!("an append to log `{name}` returned {index}, not {due}"))
        })
    }

    /// Checks that a log holds `held`, and adds synced records up to `end`.
    fn extend(
        &self,
        storage: &impl Storage,
        name: &str,
        held: Range<u64>,
        end: u64,
    ) -> Checked<Box<dyn Log>> {
        let mut log = self.read_exactly(storage, name, held.clone())?;
        self.append(&mut *log, name, held.end..end)?;
        self.ok(log.sync()).map(|()| log)
    }

    fn lists(&self, storage: &impl Storage, names: &[&str]) -> Checked {
        let mut listed = self.ok(storage.list())?;
        listed.sort();
        self.ensure(listed == names, format_args!("it lists {listed:?}, not {names:?}"))
    }
}

struct StorageSuite<'a, F> {
    run: &'a mut Run,
    open: F,
}

impl<S: Storage, F: FnMut() -> Result<S, StorageError>> StorageSuite<'_, F> {
    /// Opens the storage, does some work on it, and drops it, as one run of a process would.
    fn session<T>(&mut self, rule: &'static str, work: impl FnOnce(&Run, &S) -> Checked<T>) -> Checked<T> {
        self.run.rule(rule);
        work(self.run, &self.run.ok((self.open)())?)
    }

    fn without_crashes(&mut self) -> Checked {
        // Names with a common prefix catch storage that joins a name and an index into an ambiguous key.
        let longest = "z".repeat(64);
        let names = ["0", "a", "a-1", "a1", &longest];
        self.session(EMPTY, |run, storage| {
            run.lists(storage, &[])?;
            names.iter().try_for_each(|name| run.read_exactly(storage, name, 0..0).map(drop))?;
            run.lists(storage, &names)
        })?;
        // Beyond 256, indexes that are sorted as text or as little-endian bytes go out of order.
        for (held, end) in [(0, 1), (1, 2), (2, 300), (300, 300)] {
            self.session(KEEPS, |run, storage| {
                names.iter().try_for_each(|name| run.extend(storage, name, 0..held, end).map(drop))
            })?;
        }
        self.session(VISITOR, visitor_errors)?;
        for (trimmed, index, held) in
            [(0, 0, 300), (0, 120, 310), (120, 50, 320), (120, 339, 330), (339, 349, 340)]
        {
            self.session(TRIM, |run, storage| {
                let mut log = run.extend(storage, "a", trimmed..held, held + 10)?;
                run.ok(log.trim(index))?;
                drop(log);
                run.read_exactly(storage, "a", index.max(trimmed)..held + 10)?;
                run.read_exactly(storage, "a1", 0..300).map(drop)
            })?;
        }
        self.session(REMOVE, |run, storage| {
            ["a", "a", "absent", "0", &longest].iter().try_for_each(|name| run.ok(storage.remove(name)))?;
            run.lists(storage, &["a-1", "a1"])?;
            run.extend(storage, "0", 0..0, 3).map(drop)
        })?;
        self.session(REMOVE, |run, storage| {
            run.lists(storage, &["0", "a-1", "a1"])?;
            let logs = [("a", 0), ("0", 3), ("a-1", 300), ("a1", 300)];
            logs.into_iter().try_for_each(|(name, end)| run.extend(storage, name, 0..end, end + 1).map(drop))
        })?;
        self.session(THREADS, |run, storage| at_once(run, storage, 0))?;
        self.session(THREADS, |run, storage| at_once(run, storage, 50))?;
        self.session(LARGEST, |run, storage| run.extend(storage, "largest", 0..0, 3).map(drop))?;
        self.session(LARGEST, |run, storage| {
            run.read_exactly(storage, "largest", 0..3)?;
            run.ok(storage.remove("largest"))
        })
    }

    fn power_cuts(&mut self, cut_power: &mut dyn FnMut()) -> Checked {
        let (mut trimmed, mut end) = (0, 0);
        for round in 0..30 {
            let (synced, appended) = (end + 1 + round % 3, end + 1 + round % 3 + round % 7);
            self.session(SYNCED, |run, storage| {
                let mut log = run.extend(storage, "cut", trimmed..end, synced)?;
                run.append(&mut *log, "cut", synced..appended)?;
                if round % 5 == 4 {
                    trimmed = synced - 1;
                    run.ok(log.trim(trimmed))?;
                }
                // In the other rounds only the process ends, and the next may show unsynced records.
                if round % 2 == 0 {
                    cut_power();
                }
                Ok(())
            })?;
            end = self.session(SYNCED, |run, storage| {
                let (_log, found) = run.read(storage, "cut")?;
                cut_power();
                let seen =
                    format_args!("it holds records {found:?}, after {:?} were synced", trimmed..synced);
                run.ensure(found.start <= trimmed && (synced..=appended).contains(&found.end), seen)?;
                Ok(found.end)
            })?;
            self.session(SHOWN, |run, storage| run.read_exactly(storage, "cut", trimmed..end).map(drop))?;
        }
        Ok(())
    }
}

fn visitor_errors(run: &Run, storage: &impl Storage) -> Checked {
    let mut calls = 0;
    let result = storage.open("a", &mut |_, _| {
        calls += 1;
        if calls < 3 { Ok(()) } else { Err(StorageError::Refused("enough".into())) }
    });
    run.ensure(calls == 3, format_args!("the visitor failed at its third call, and got {calls}"))?;
    let returned = matches!(&result, Err(StorageError::Refused(why)) if why == "enough");
    run.ensure(returned, format_args!("it returned {:?}", result.as_ref().map(|_| "a log")))?;
    run.read_exactly(storage, "a", 0..300).map(drop)
}

/// All the logs are open before any is written, so storage that allows one writer at a time hangs.
fn at_once(run: &Run, storage: &impl Storage, held: u64) -> Checked {
    let open = |name| Ok((name, run.read_exactly(storage, name, 0..held)?));
    let logs = ["t0", "t1", "t2", "t3"].into_iter().map(open).collect::<Checked<Vec<_>>>()?;
    thread::scope(|scope| {
        let write = |(name, mut log): (&'static str, Box<dyn Log>)| {
            scope.spawn(move || {
                (held..held + 50).step_by(5).try_for_each(|first| {
                    run.append(&mut *log, name, first..first + 5)?;
                    run.ok(log.sync())
                })
            })
        };
        let writers: Vec<_> = logs.into_iter().map(write).collect();
        writers.into_iter().try_for_each(|writer| writer.join().map_err(|_| run.fail("it panicked"))?)
    })
}
