//! The tests of `entente-io`, in one binary.

mod authority;
mod client_crowds;
mod client_tls;
mod clients;
mod conformance;
mod crashes;
mod damage;
mod files;
mod in_process;
mod nodes;
mod proxy;
mod reading;
mod samples;
mod sockets;
mod tcp;
mod tcp_faults;
mod tls;

use std::ops::Range;

use entente_core::{Log, Storage, StorageError};

/// The offset of a segment's first frame, after its preamble and its two slots.
const FIRST_FRAME: usize = 3 * 4096;

/// The seeds to run: `quick` of them, unless the environment asks for others.
fn seeds(quick: u64) -> Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    number("ENTENTE_SEED").map_or(0..number("ENTENTE_SEEDS").unwrap_or(quick), |seed| seed..seed + 1)
}

/// The record for an index. It is the same each time that index is appended, which is the worst case
/// for telling a new record from one that a crash dropped.
fn record(index: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(index);
    let length = [0, 1, 30, 100, 100, 480, 700, 2500][rng.u8(..8) as usize];
    (0..length).map(|_| rng.u8(..)).collect()
}

/// Opens a log of such records, checks each, and returns their indexes.
fn open(storage: &impl Storage, name: &str) -> Result<(Box<dyn Log>, Range<u64>), StorageError> {
    let mut found: Option<Range<u64>> = None;
    let log = storage.open(name, &mut |index, bytes| {
        let found = found.get_or_insert(index..index);
        assert_eq!(index, found.end, "a gap");
        assert!(bytes == record(index), "record {index} has changed");
        found.end += 1;
        Ok(())
    })?;
    Ok((log, found.unwrap_or_default()))
}

/// Appends the records for these indexes, and syncs after each.
fn fill(log: &mut dyn Log, indexes: Range<u64>) {
    for index in indexes {
        assert_eq!(log.append(&record(index)).unwrap(), index);
        log.sync().unwrap();
    }
}
