//! File storage in a real directory, and what its operations cost.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::thread;

use entente_core::{MAX_RECORD, Storage, StorageError};
use entente_io::{FileStorage, SimulatedDisk};
use tempfile::tempdir;

use crate::{fill, open, record};

fn snapshot(directory: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap_or_default())).collect()
}

#[test]
fn the_directory_is_locked_until_its_last_log_is_closed() {
    let temporary = tempdir().unwrap();
    let path = temporary.path().join("not/there/yet");
    let (log, _) = open(&FileStorage::open(&path).unwrap(), "a").unwrap();
    let error = FileStorage::open(&path).unwrap_err();
    assert!(matches!(&error, StorageError::InUse { what } if what.ends_with("yet")), "{error}");
    drop(log);
    assert_eq!(FileStorage::open(&path).unwrap().list().unwrap(), ["a"]);
}

#[test]
fn a_path_that_is_no_directory_is_refused_by_name() {
    let temporary = tempdir().unwrap();
    let path = temporary.path().join("plain");
    fs::write(&path, "text").unwrap();
    for error in
        [FileStorage::open(&path), FileStorage::open(path.join("below")), FileStorage::open_read_only(&path)]
    {
        assert!(error.unwrap_err().to_string().contains("plain"));
    }
    assert!(FileStorage::open("").is_err());
}

#[test]
fn foreign_files_are_left_alone() {
    let temporary = tempdir().unwrap();
    let path = temporary.path();
    fs::create_dir(path.join("lost+found")).unwrap();
    for name in [".DS_Store", "._log-a.head", "log-a.head.bak", "log-a.7.seg", "log-B.head", "log-a.txt"] {
        fs::write(path.join(name), "not ours").unwrap();
    }
    let before = snapshot(path);
    let storage = FileStorage::open(path).unwrap();
    assert!(storage.list().unwrap().is_empty());
    fill(&mut *open(&storage, "a").unwrap().0, 0..3);
    assert_eq!(open(&storage, "a").unwrap().1, 0..3);
    storage.remove("a").unwrap();
    fs::remove_file(path.join("entente.lock")).unwrap();
    assert_eq!(snapshot(path), before);
}

#[test]
fn bad_names_and_long_records_are_refused_and_harm_nothing() {
    let storage = SimulatedDisk::new(0).mount().unwrap();
    for name in ["", "../a", "a/b", "A", "a.b", "a\n", &"a".repeat(65)] {
        assert!(matches!(open(&storage, name), Err(StorageError::Refused(_))), "{name:?}");
        assert!(matches!(storage.remove(name), Err(StorageError::Refused(_))), "{name:?}");
    }
    let (mut log, _) = open(&storage, "a").unwrap();
    assert!(matches!(log.append(&vec![0; MAX_RECORD + 1]), Err(StorageError::Refused(_))));
    assert!(matches!(open(&storage, "a"), Err(StorageError::InUse { .. })));
    assert!(matches!(storage.remove("a"), Err(StorageError::InUse { .. })));
    fill(&mut *log, 0..1);
}

#[test]
fn reading_changes_nothing_and_works_beside_a_writer() {
    let temporary = tempdir().unwrap();
    let storage = FileStorage::open(temporary.path()).unwrap();
    let (mut log, _) = open(&storage, "a").unwrap();
    fill(&mut *log, 0..3);

    let before = snapshot(temporary.path());
    let reader = FileStorage::open_read_only(temporary.path()).unwrap();
    let (mut handle, found) = open(&reader, "a").unwrap();
    assert_eq!(found, 0..3);
    assert!(handle.append(b"no").is_err() && reader.remove("a").is_err() && open(&reader, "absent").is_err());
    assert_eq!(snapshot(temporary.path()), before);

    let writer = thread::spawn(move || {
        for index in 3..300 {
            fill(&mut *log, index..index + 1);
            log.trim(index).unwrap();
        }
    });
    while !writer.is_finished() {
        assert!(matches!(open(&reader, "a"), Ok(_) | Err(StorageError::InUse { .. })));
    }
    writer.join().unwrap();
}

#[test]
fn an_append_is_one_write_and_a_sync_is_one_sync() {
    let disk = SimulatedDisk::new(0);
    let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
    fill(&mut *log, 0..1);
    let (operations, syncs) = (disk.operations(), disk.syncs());
    log.append(&record(1)).unwrap();
    assert_eq!(disk.operations(), operations + 1);
    log.sync().unwrap();
    log.sync().unwrap();
    assert_eq!((disk.operations(), disk.syncs()), (operations + 3, syncs + 1));
}

#[test]
fn a_trimmed_log_stays_small_and_reuses_its_segments() {
    let disk = SimulatedDisk::new(0);
    let on_disk = || disk.files().values().map(Vec::len).sum::<usize>();
    let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
    assert!(on_disk() < 100);
    fill(&mut *log, 0..5);
    assert!(on_disk() < 20 << 10);
    for index in 5..20_000 {
        let before = disk.bytes_written();
        fill(&mut *log, index..index + 1);
        log.trim(index).unwrap();
        // By then the segments have their full size, and one is spare.
        assert!(index < 2000 || disk.bytes_written() - before < 20 << 10, "a segment was filled anew");
    }
    assert!(on_disk() < 600 << 10);
    disk.kill();
    assert_eq!(open(&disk.mount().unwrap(), "a").unwrap().1.end, 20_000);
}

#[test]
fn tiny_records_that_are_each_synced_lie_side_by_side_and_cost_one_block_each() {
    const COUNT: usize = 20_000;
    let disk = SimulatedDisk::new(0).segment_size(256 << 10);
    let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
    for _ in 0..COUNT {
        log.append(b"x").and_then(|_| log.sync()).unwrap();
    }
    // Each takes 33 bytes with its frame and its mark, and the last segment is partly empty.
    assert!(disk.files().values().map(Vec::len).sum::<usize>() < 34 * COUNT + (400 << 10));
    assert!(disk.syncs() < COUNT as u64 + 50);

    let last_segment = || disk.files().into_iter().rfind(|(name, _)| name.ends_with(".seg")).unwrap().1;
    let mut blocks = 0;
    for _ in 0..500 {
        let before = last_segment();
        log.sync().and_then(|()| log.append(b"x")).unwrap();
        let after = last_segment();
        blocks += before.chunks(4096).zip(after.chunks(4096)).filter(|(old, new)| old != new).count();
    }
    assert!(blocks < 525, "500 commits wrote {blocks} blocks");
}

#[test]
fn a_bulk_log_is_written_once() {
    for size in [1 << 10, 1 << 20] {
        let disk = SimulatedDisk::new(0);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        for _ in 0..(8 << 20) / size {
            log.append(&vec![7; size]).unwrap();
        }
        log.sync().unwrap();
        assert!(disk.bytes_written() < (8 << 20) * 21 / 20);
    }
}
