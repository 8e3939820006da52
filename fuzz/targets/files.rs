//! File storage: heads, segments, slots and frames. Damage is refused and left as it is, or lies where
//! it does no harm.

#![no_main]

use std::collections::BTreeMap;
use std::sync::LazyLock;

use entente_core::{Log, Storage, StorageError};
use entente_fuzz::Script;
use entente_io::SimulatedDisk;

type Files = BTreeMap<String, Vec<u8>>;

const RECORDS: u64 = 12;

/// A log that was closed, and one whose process was killed.
static SAMPLES: LazyLock<[Files; 2]> = LazyLock::new(|| {
    [false, true].map(|killed| {
        let disk = disk();
        let (mut log, _) = open(&disk).unwrap();
        (0..RECORDS).try_for_each(|index| log.append(&record(index)).and(log.sync())).unwrap();
        log.trim(5).unwrap();
        if killed {
            disk.kill();
        }
        drop(log);
        disk.files()
    })
});

fn disk() -> SimulatedDisk {
    SimulatedDisk::new(0).segment_size(250)
}

fn record(index: u64) -> Vec<u8> {
    vec![index as u8; index as usize * 3]
}

type Shown = Vec<(u64, Vec<u8>)>;

fn open(disk: &SimulatedDisk) -> Result<(Box<dyn Log>, Shown), StorageError> {
    let mut shown = Vec::new();
    let log = disk.mount()?.open("notes", &mut |index, record| {
        shown.push((index, record.to_vec()));
        Ok(())
    })?;
    Ok((log, shown))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let (killed, forged) = (script.flag(), script.flag());
    let mut files = SAMPLES[usize::from(killed)].clone();
    while !script.is_over() {
        let at = script.below(files.len());
        let (name, bytes) = files.iter_mut().nth(at).unwrap();
        let length = bytes.len();
        // In segments this small, all that matters lies near the start of a block.
        let start = script.below(length.div_ceil(4096)) * 4096;
        let mut part: Vec<_> = bytes.drain(start..length.min(start + 300)).collect();
        script.spoil(&mut part);
        bytes.splice(start..start, part);
        if script.flag() {
            bytes.resize(length, 0);
        }
        // A head with a good checksum may say anything.
        if forged
            && name.ends_with(".head")
            && let Some((body, checksum)) = bytes.split_last_chunk_mut()
        {
            *checksum = crc32fast::hash(body).to_le_bytes();
        }
    }
    let disk = disk();
    files.iter().for_each(|(name, bytes)| disk.set_file(name, Some(bytes)));
    let Ok((mut log, mut shown)) = open(&disk) else {
        return assert!(files.iter().all(|(name, bytes)| disk.files().get(name) == Some(bytes)));
    };
    if !forged {
        assert!(shown.iter().all(|(index, bytes)| *bytes == record(*index)));
        assert!(killed || shown.last().is_some_and(|(last, _)| *last == RECORDS - 1));
    }
    shown.push((log.append(b"more").unwrap(), b"more".into()));
    drop(log);
    assert_eq!(open(&disk).unwrap().1, shown);
});
