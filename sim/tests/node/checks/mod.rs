//! Checkers. They see only what callers saw, and what the stores hold in the end.

mod ledger;
mod locks;
mod observations;
mod registers;
mod revisions;
mod tests;

use std::collections::BTreeMap;

pub(crate) use self::ledger::{Cell, Kind, Ledger, Site};
pub(crate) use self::locks::{Hold, LockChecker, Validity};
pub(crate) use self::observations::Observations;
pub(crate) use self::registers::{Call, Registers, Return};
pub(crate) use self::revisions::Revisions;

/// The table of the cells. In the replicated store it has everything, so that one watch sees every revision.
pub(crate) const TABLE: &str = "t";
/// The table of the receipts in a node's own store.
pub(crate) const RECEIPTS: &str = "receipts";

/// Keys and their values.
pub(crate) type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

pub(crate) fn cell_key(index: u32) -> String {
    format!("cell {index:010}")
}

pub(crate) fn cell_index(key: &[u8]) -> Option<u32> {
    Some(number(key.strip_prefix(b"cell ")?) as u32)
}

/// The key that a transaction writes wherever it writes anything, to show in the end that it took effect there.
pub(crate) fn receipt_key(number: u64) -> String {
    format!("receipt {number}")
}

pub(crate) fn receipt_number(key: &[u8]) -> Option<u64> {
    key.strip_prefix(b"receipt ").map(number)
}

/// The number that a value is the text of.
pub(crate) fn number(value: &[u8]) -> u64 {
    str::from_utf8(value).unwrap().parse().unwrap()
}
