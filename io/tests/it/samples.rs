//! Stored files of each format. A sample must never be rewritten: a new format gets a new one beside it.
//!
//! Each has a log that was closed, and one that was trimmed and whose process was killed.

use std::fs;
use std::path::{Path, PathBuf};

use entente_core::{Log, Storage, StorageError};
use entente_io::{FileStorage, SimulatedDisk};

use crate::seeds;

const LOGS: [(&str, &str); 2] =
    [("closed", "0 zero, 1 , 2 two"), ("killed", "3 three, 4 four, 5 five, 6 six, 7 seven")];

fn sample(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/samples/format-{format}"))
}

fn files(format: u32) -> impl Iterator<Item = (String, Vec<u8>)> {
    let entries = fs::read_dir(sample(format)).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()))
}

/// Opens a log, and returns its records as text.
fn read(storage: &FileStorage, name: &str) -> Result<(Box<dyn Log>, String), StorageError> {
    let mut found = Vec::new();
    let log = storage.open(name, &mut |index, bytes| {
        found.push(format!("{index} {}", String::from_utf8_lossy(bytes)));
        Ok(())
    })?;
    Ok((log, found.join(", ")))
}

#[test]
fn the_stored_samples_open_and_take_appends() {
    for format in [1, 2] {
        let temporary = tempfile::tempdir().unwrap();
        files(format).for_each(|(name, bytes)| fs::write(temporary.path().join(name), bytes).unwrap());
        for (name, stored) in LOGS {
            assert_eq!(read(&FileStorage::open_read_only(&temporary).unwrap(), name).unwrap().1, stored);
            let storage = FileStorage::open(&temporary).unwrap();
            let (mut log, found) = read(&storage, name).unwrap();
            assert_eq!(found, stored);
            let index = log.append(b"more").unwrap();
            drop(log);
            assert_eq!(read(&storage, name).unwrap().1, format!("{stored}, {index} more"));
        }
    }
}

#[test]
fn a_power_cut_during_the_first_appends_to_a_stored_sample_loses_nothing() {
    for (format, (name, stored)) in [1, 2].into_iter().flat_map(|format| LOGS.map(|log| (format, log))) {
        for (seed, moment) in seeds(8).flat_map(|seed| (0..45).map(move |moment| (seed, moment))) {
            let disk = SimulatedDisk::new(seed << 32 | moment);
            files(format).for_each(|(name, bytes)| disk.set_file(&name, Some(&bytes)));
            disk.cut_power_after(moment);
            let mut synced = stored.to_owned();
            let _cut_short =
                disk.mount().and_then(|storage| read(&storage, name)).and_then(|(mut log, _)| {
                    ["more".to_owned(), "long".repeat(1000)].iter().try_for_each(|record| {
                        let index = log.append(record.as_bytes())?;
                        log.sync().map(|()| synced += &format!(", {index} {record}"))
                    })
                });
            disk.power_cut();
            let context = format!("ENTENTE_SEED={seed}, `{name}` of format {format}, cut at {moment}");
            let (_, found) = read(&disk.mount().unwrap(), name).expect(&context);
            assert!(found.starts_with(&synced), "{context}: {found:.80}");
        }
    }
}

#[test]
fn segments_of_format_1_are_trimmed_away_and_never_reused() {
    let disk = SimulatedDisk::new(0).segment_size(128);
    files(1).for_each(|(name, bytes)| disk.set_file(&name, Some(&bytes)));
    let (mut log, _) = read(&disk.mount().unwrap(), "killed").unwrap();
    for _ in 0..20 {
        let index = log.append(b"more").unwrap();
        log.sync().and_then(|()| log.trim(index)).unwrap();
    }
    drop(log);
    assert!(disk.files().iter().all(|(name, bytes)| name.contains("closed") || bytes[8] == 2));
    assert!(read(&disk.mount().unwrap(), "killed").unwrap().1.ends_with("27 more"));
}
