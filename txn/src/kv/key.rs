//! One key space for all tables: a table's name, a zero byte, and the user's key.
//!
//! So a table needs no creating, an empty one costs nothing, and a whole table is one range of keys.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::kv::bytes::{Bytes, Shown};
use crate::limits::{self, MAX_KEY, MAX_TABLE_NAME};

/// A table's name and a key within that table. Keys sort by table first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(Bytes);

/// The keys from `start` up to, but without, `end`. `start` is never above `end`.
pub type Span = Range<Key>;

impl Key {
    /// The key `key` of `table`. It fails if either is too long, or if the name isn't valid.
    #[inline]
    pub fn new(table: &str, key: &[u8]) -> Result<Self, Error> {
        limits::check("the key's length", key.len(), MAX_KEY)?;
        Self::bound(table, key)
    }

    /// The end of a range, which may be a byte longer than any key.
    #[inline]
    pub fn bound(table: &str, key: &[u8]) -> Result<Self, Error> {
        limits::check("the length of the table's name", table.len(), MAX_TABLE_NAME)?;
        limits::check("the length of the range's bound", key.len(), MAX_KEY + 1)?;
        if table.is_empty() || table.as_bytes().contains(&0) {
            return Err(Error::invalid("a table's name can't be empty or contain a zero byte"));
        }
        Ok(Self(Bytes::join([table.as_bytes(), &[0], key])))
    }

    /// Every key of every table. No name starts with 0xFF, which UTF-8 never uses.
    pub fn everything() -> Span {
        Self(Bytes::join([]))..Self(Bytes::join([&[0xFF]]))
    }

    /// A key that is in no table: `mark`, which must be a byte that UTF-8 never uses, and then `key` if there is one.
    pub fn marked(mark: u8, key: Option<&Self>) -> Self {
        Self(Bytes::join([&[mark], key.map_or(&[], |key| &key.0)]))
    }

    /// Whether it was [marked](Self::marked) with `mark`.
    #[inline]
    pub fn has_mark(&self, mark: u8) -> bool {
        self.0.first() == Some(&mark)
    }

    /// The key that was [marked](Self::marked), if there was one.
    pub fn unmarked(&self) -> Option<Self> {
        self.0.get(1..).filter(|key| !key.is_empty()).map(|key| Self(key.into()))
    }

    #[inline]
    fn split(&self) -> (&[u8], &[u8]) {
        match self.0.iter().position(|&byte| byte == 0) {
            Some(at) => (&self.0[..at], &self.0[at + 1..]),
            None => (&self.0, &[]),
        }
    }

    /// The name of its table.
    pub fn table(&self) -> &[u8] {
        self.split().0
    }

    /// The key as the user gave it.
    pub fn own(&self) -> &[u8] {
        self.split().1
    }

    /// The lowest key of the table that this key is in.
    #[inline]
    pub fn table_start(&self) -> Self {
        Self(Bytes::join([self.table(), &[0]]))
    }

    /// Whether it is in the table whose [lowest key](Self::table_start) is `table`.
    #[inline]
    pub fn is_in(&self, table: &Self) -> bool {
        self.0.starts_with(&table.0)
    }

    /// Every key of the table that this key is in.
    pub fn table_span(&self) -> Span {
        self.table_start()..Self(Bytes::join([self.table(), &[1]]))
    }

    /// The lowest key above this one.
    pub fn next(&self) -> Self {
        Self(Bytes::join([&self.0, &[0]]))
    }

    /// Its length in bytes, with its table's name.
    #[expect(clippy::len_without_is_empty, reason = "a key has its table's name")]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{:?}]", self.table().escape_ascii(), Shown(self.own()))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
