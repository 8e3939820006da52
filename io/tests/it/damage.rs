//! Synced bytes that change or vanish are refused, by file and offset, and left as they are.

use std::collections::BTreeSet;
use std::ops::Range;

use entente_core::{Storage, StorageError};
use entente_io::SimulatedDisk;

use crate::{FIRST_FRAME, fill, open, record};

const RECORDS: u64 = 12;
const HEAD: &str = "log-a.head";

/// A log of several segments, after a clean close and after a kill.
fn disks() -> [SimulatedDisk; 2] {
    [false, true].map(|killed| {
        let disk = SimulatedDisk::new(1).segment_size(1024);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        fill(&mut *log, 0..RECORDS);
        if killed {
            disk.kill();
        }
        drop(log);
        assert!(disk.files().len() >= 4, "too few segments");
        disk
    })
}

/// Opens a copy of `disk` with one file changed. A refusal must leave the copy untouched.
fn open_with(disk: &SimulatedDisk, name: &str, contents: Option<&[u8]>) -> Result<Range<u64>, StorageError> {
    let copy = SimulatedDisk::new(0);
    disk.files().iter().for_each(|(name, bytes)| copy.set_file(name, Some(bytes)));
    copy.set_file(name, contents);
    let before = copy.files();
    let storage = copy.mount().unwrap();
    assert_eq!(storage.list().unwrap(), ["a"]);
    let result = open(&storage, "a").map(|(_, found)| found);
    assert!(result.is_ok() || copy.files() == before, "a refusal changed the files");
    result
}

#[track_caller]
fn offset_of_damage(result: Result<Range<u64>, StorageError>, name: &str) -> usize {
    match result {
        Err(StorageError::Damaged { file, offset, .. }) if file.ends_with(name) => offset as usize,
        other => panic!("{name} should be damaged: {other:?}"),
    }
}

#[test]
fn every_flipped_byte_is_refused_unless_it_is_unused_or_has_a_copy() {
    for (disk, killed) in disks().into_iter().zip([false, true]) {
        let last = disk.files().into_keys().rfind(|name| name != HEAD).unwrap();
        for (name, mut bytes) in disk.files() {
            // A segment's last mark may be in use or not.
            let used = bytes.iter().rposition(|&byte| byte != 0).unwrap() - if name == HEAD { 0 } else { 16 };
            // The segment that was being written has one block, so its slots have all of its records.
            let has_copies = killed && name == last;
            let is_needed = |at| name == HEAD || at < 12 || !has_copies && (FIRST_FRAME..=used).contains(&at);
            for at in 0..bytes.len() {
                bytes[at] ^= 0x10;
                match open_with(&disk, &name, Some(&bytes)) {
                    Ok(found) => {
                        assert!(found == (0..RECORDS) && !is_needed(at), "{name} at {at}: {found:?}")
                    }
                    Err(StorageError::NewerFormat { .. }) if (8..12).contains(&at) => {}
                    refused => {
                        let offset = offset_of_damage(refused, &name);
                        assert!(offset <= at && at < offset + 16 + 2500, "{name}: {at} was told as {offset}");
                    }
                }
                bytes[at] ^= 0x10;
            }
        }
    }
}

#[test]
fn a_synced_record_is_kept_while_one_copy_is_intact_and_refused_once_none_is() {
    let (disk, name) = (SimulatedDisk::new(1), "log-a.0000000001.seg");
    let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
    fill(&mut *log, 0..30);
    disk.kill();
    let mut counts = BTreeSet::new();
    for wanted in (0..30).map(record).filter(|record| record.len() >= 30) {
        let mut bytes = disk.files()[name].clone();
        let copies: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&wanted)).collect();
        counts.insert(copies.len());
        for &at in &copies {
            assert_eq!(open_with(&disk, name, Some(&bytes)).unwrap(), 0..30);
            bytes[at] ^= 1;
        }
        if !copies.is_empty() {
            assert!(offset_of_damage(open_with(&disk, name, Some(&bytes)), name) >= FIRST_FRAME);
        }
    }
    assert!(counts.contains(&1) && counts.last() > Some(&1), "the records had {counts:?} copies");
}

#[test]
fn a_file_cut_short_anywhere_is_refused() {
    for disk in disks() {
        for (name, bytes) in disk.files() {
            for len in (0..bytes.len()).step_by(7).chain([bytes.len() - 1]) {
                let offset = offset_of_damage(open_with(&disk, &name, Some(&bytes[..len])), &name);
                assert!(offset == len || name == HEAD);
            }
        }
    }
}

#[test]
fn a_missing_head_or_first_middle_or_last_segment_is_refused() {
    for disk in disks() {
        for name in disk.files().keys() {
            assert_eq!(offset_of_damage(open_with(&disk, name, None), name), 0);
        }
    }
}

#[test]
fn a_segment_that_was_zeroed_or_replaced_after_a_clean_close_is_refused() {
    let [disk, _] = disks();
    let other = SimulatedDisk::new(2).segment_size(1024);
    fill(&mut *open(&other.mount().unwrap(), "a").unwrap().0, 0..RECORDS);
    for (name, mut bytes) in disk.files().into_iter().filter(|(name, _)| name != HEAD) {
        bytes[12..].fill(0);
        assert_eq!(offset_of_damage(open_with(&disk, &name, Some(&bytes)), &name), FIRST_FRAME);
        assert_eq!(
            offset_of_damage(open_with(&disk, &name, Some(&other.files()[&name])), &name),
            FIRST_FRAME
        );
    }
}

#[test]
fn damage_is_refused_after_a_power_cut_in_all_but_the_very_last_sync() {
    for seed in 0..50 {
        let disk = SimulatedDisk::new(seed);
        let (mut log, _) = open(&disk.mount().unwrap(), "a").unwrap();
        fill(&mut *log, 0..2);
        disk.power_cut();
        let name = "log-a.0000000000.seg";
        let mut bytes = disk.files()[name].clone();
        // These are the first record's frames: one in each slot, and one in its own place.
        for frame in [4096 + 8, 2 * 4096 + 8, FIRST_FRAME] {
            bytes[frame + 8] ^= 1;
        }
        assert_eq!(offset_of_damage(open_with(&disk, name, Some(&bytes)), name), FIRST_FRAME);
    }
}

#[test]
fn a_newer_format_is_refused() {
    let [disk, _] = disks();
    for (name, mut bytes) in disk.files() {
        bytes[8] = 3;
        let error = open_with(&disk, &name, Some(&bytes)).unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("{name} has format version 3, and this release reads up to 2; upgrade"))
        );
    }
}

#[test]
fn a_segment_that_claims_another_version_than_its_head_lists_is_refused() {
    let [disk, _] = disks();
    for (name, mut bytes) in disk.files() {
        bytes[8] = 1;
        assert_eq!(offset_of_damage(open_with(&disk, &name, Some(&bytes)), &name), 0);
    }
}

#[test]
fn a_head_with_a_good_checksum_and_senseless_fields_panics_nothing() {
    for disk in disks() {
        let head = &disk.files()[HEAD];
        for field in (12..head.len() - 4).step_by(8) {
            for value in [0, 1, 13, 1000, FIRST_FRAME as u64 + 1, 1 << 40, u64::MAX] {
                let mut bytes = head[..head.len() - 4].to_vec();
                bytes[field..field + 8].copy_from_slice(&value.to_le_bytes());
                bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
                let copy = SimulatedDisk::new(0);
                disk.files().iter().for_each(|(name, bytes)| copy.set_file(name, Some(bytes)));
                copy.set_file(HEAD, Some(&bytes));
                match copy.mount().unwrap().open("a", &mut |_, _| Ok(())) {
                    Ok(mut log) => assert!(log.append(b"more").is_ok()),
                    Err(error) => assert!(matches!(error, StorageError::Damaged { .. }), "{error}"),
                }
            }
        }
    }
}

#[test]
fn a_damaged_log_can_be_removed() {
    let [disk, _] = disks();
    disk.set_file(HEAD, None);
    disk.mount().unwrap().remove("a").unwrap();
    assert!(disk.files().is_empty());
}
