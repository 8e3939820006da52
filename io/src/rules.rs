//! The checks of names and records that both kinds of storage make, and their errors.

use entente_core::{MAX_RECORD, StorageError};

pub(crate) fn is_name(name: &str) -> bool {
    (1..=64).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

/// A log's name becomes part of a path, so only harmless characters are allowed.
pub(crate) fn check_name(name: &str) -> Result<(), StorageError> {
    if is_name(name) {
        return Ok(());
    }
    Err(StorageError::Refused(format!(
        "{name:?} can't name a log: use 1 to 64 of the characters a-z, 0-9 and -"
    )))
}

pub(crate) fn check_record(log: &str, record: &[u8]) -> Result<(), StorageError> {
    if record.len() <= MAX_RECORD {
        return Ok(());
    }
    Err(StorageError::Refused(format!(
        "a record of {} bytes is too long for log `{log}`: the limit is {MAX_RECORD}",
        record.len()
    )))
}

pub(crate) fn in_use(log: &str) -> StorageError {
    StorageError::InUse { what: format!("log `{log}`") }
}
