//! The latest committed value of every key.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use serde::{Deserialize, Serialize};

use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::limits::ROW_OVERHEAD;
use crate::store::log::Position;

/// One key, before and after a transaction. `None` means absent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) key: Key,
    pub(crate) old: Option<Bytes>,
    pub(crate) new: Option<Bytes>,
}

pub(crate) struct Row {
    pub(crate) value: Bytes,
    /// The position in the log of the commit that wrote it. A reader can't commit until that is durable.
    pub(crate) position: Position,
}

#[derive(Default)]
pub(crate) struct Tables {
    rows: BTreeMap<Key, Row>,
    /// The position of the latest delete. A reader that finds a key absent can't commit until that is
    /// durable.
    last_delete: Position,
    bytes: u64,
    largest_value: usize,
}

/// About what the lengths around a row take in a checkpoint.
const FRAMING: u64 = 4;

/// About what a row takes in a checkpoint.
pub(crate) fn row_size(key: &Key, value: &Bytes) -> u64 {
    (key.len() + value.len()) as u64 + FRAMING
}

impl Tables {
    pub(crate) fn get(&self, key: &Key) -> (Option<&Bytes>, Position) {
        self.rows.get(key).map_or((None, self.last_delete), |row| (Some(&row.value), row.position))
    }

    pub(crate) fn range(&self, range: impl RangeBounds<Key>) -> impl Iterator<Item = (&Key, &Row)> {
        self.rows.range(range)
    }

    /// Returns the value that was there.
    pub(crate) fn set(&mut self, key: &Key, value: Option<Bytes>, position: Position) -> Option<Bytes> {
        let old = match value {
            Some(value) => {
                self.bytes += row_size(key, &value);
                self.largest_value = self.largest_value.max(value.len());
                self.rows.insert(key.clone(), Row { value, position })
            }
            None => {
                self.last_delete = position;
                self.rows.remove(key)
            }
        }?;
        self.bytes -= row_size(key, &old.value);
        Some(old.value)
    }

    pub(crate) fn last_delete(&self) -> Position {
        self.last_delete
    }

    /// About the size of a checkpoint.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What the rows count towards the quota.
    pub(crate) fn size(&self) -> u64 {
        self.bytes + (ROW_OVERHEAD - FRAMING) * self.rows.len() as u64
    }

    /// No value is longer than this.
    pub(crate) fn largest_value(&self) -> usize {
        self.largest_value
    }
}
