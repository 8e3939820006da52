//! What a store refuses as too large. A refused call changes nothing.

use crate::Error;
use crate::kv::bytes::Bytes;
use crate::kv::key::Key;

/// The longest table name, in bytes.
pub const MAX_TABLE_NAME: usize = 255;
/// The longest key: 4 KiB.
pub const MAX_KEY: usize = 4 << 10;
/// The longest value: 16 MiB.
pub const MAX_VALUE: usize = 16 << 20;
/// The longest value that a [distributed transaction](crate::commit::Transaction) can read or write, which
/// has to fit one message: 15 MiB.
pub const MAX_REMOTE_VALUE: usize = 15 << 20;
/// The most that one transaction may put in the log: 60 MiB.
///
/// Each key written counts with its table's name, its new value, the value that this replaces, and
/// 16 bytes. A prepared branch also counts its note and the keys that it read.
pub const MAX_TRANSACTION: usize = 60 << 20;
/// How deep a value of a [`Table`](crate::Table) may nest. Each struct, collection, variant, newtype and
/// `Some` is one level.
pub const MAX_VALUE_DEPTH: usize = 512;
/// How deep transactions may nest.
pub const MAX_NESTING: usize = 256;

/// The [quota](crate::Builder::quota) of a store unless another is set: 16 GiB.
pub const DEFAULT_QUOTA: u64 = 16 << 30;
/// What a row counts towards a quota, beside the bytes of its table's name, its key and its value. It is about
/// the memory that a row takes.
pub const ROW_OVERHEAD: u64 = 144;

/// What a row counts towards a quota, or 0 if it is absent.
///
/// The replicated store refuses commits by it, and must give the same verdicts whenever it replays its log. So it
/// can change only with that log's format.
#[doc(hidden)]
pub fn row_size(key: &Key, value: Option<&Bytes>) -> u64 {
    value.map_or(0, |value| ROW_OVERHEAD + (key.len() + value.len()) as u64)
}

/// Covers the tags and lengths around one key in the log.
pub(crate) const OVERHEAD: usize = 15;

pub(crate) fn check(what: &'static str, size: usize, limit: usize) -> Result<(), Error> {
    if size > limit { Err(Error::TooLarge { what, size, limit }) } else { Ok(()) }
}
