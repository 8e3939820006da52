//! Which keys a scan reads.

use std::ops::{self, Bound, RangeBounds};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::kv::key::{Key, Span};

/// The keys that a scan reads, in byte order. Any Rust range of strings or bytes converts into one.
///
/// ```
/// use entente_txn::KeyRange;
///
/// assert_eq!(KeyRange::prefix("user/"), KeyRange::from("user/".."user0"));
/// let first_ten = KeyRange::from(..).limit(10);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeyRange {
    /// The lowest key in the range.
    pub start: Vec<u8>,
    /// The lowest key above the range, if it doesn't run to the end of the table.
    pub end: Option<Vec<u8>>,
    /// The most rows to return.
    pub limit: Option<usize>,
}

impl KeyRange {
    /// The keys between two bounds.
    pub fn new<K: AsRef<[u8]>>(start: Bound<K>, end: Bound<K>) -> Self {
        let after = |key: K| [key.as_ref(), &[0]].concat();
        let start = match start {
            Bound::Included(key) => key.as_ref().to_vec(),
            Bound::Excluded(key) => after(key),
            Bound::Unbounded => Vec::new(),
        };
        let end = match end {
            Bound::Included(key) => Some(after(key)),
            Bound::Excluded(key) => Some(key.as_ref().to_vec()),
            Bound::Unbounded => None,
        };
        Self { start, end, limit: None }
    }

    /// The keys that start with `prefix`.
    pub fn prefix(prefix: impl AsRef<[u8]>) -> Self {
        let start = prefix.as_ref().to_vec();
        let last = start.iter().rposition(|&byte| byte < 0xFF);
        let end = last.map(|at| [&start[..at], &[start[at] + 1]].concat());
        Self { start, end, limit: None }
    }

    /// Stops after `rows` rows.
    #[must_use]
    pub fn limit(self, rows: usize) -> Self {
        Self { limit: Some(rows), ..self }
    }

    /// The keys of `table` that are in this range. A range that ends before it starts is empty.
    pub(crate) fn span(&self, table: &str) -> Result<Span, Error> {
        let start = Key::bound(table, &self.start)?;
        let end = match &self.end {
            Some(end) => Key::bound(table, end)?.max(start.clone()),
            None => start.table_span().end,
        };
        Ok(start..end)
    }
}

impl From<ops::RangeFull> for KeyRange {
    fn from(_: ops::RangeFull) -> Self {
        Self::default()
    }
}

macro_rules! from_ranges {
    ($($range:ident),*) => {$(
        impl<K: AsRef<[u8]>> From<ops::$range<K>> for KeyRange {
            fn from(range: ops::$range<K>) -> Self {
                Self::new(range.start_bound(), range.end_bound())
            }
        }
    )*};
}

from_ranges!(Range, RangeFrom, RangeInclusive, RangeTo, RangeToInclusive);
