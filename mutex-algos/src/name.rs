//! The names of locks.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The name of a lock: any text of 1 to [`MAX_LEN`](Self::MAX_LEN) bytes, compared exactly.
///
/// Names are ordered by a hash of their text, which is quick and the same on every node.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name {
    hash: u64,
    space: u8,
    text: Arc<str>,
}

/// Why a text can't be a [`Name`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// It is empty.
    #[error("a name can't be empty")]
    Empty,
    /// It has this many bytes.
    #[error("a name of {0} bytes is too long: the limit is {max}", max = Name::MAX_LEN)]
    TooLong(usize),
}

impl Name {
    /// The most bytes that a name may have.
    pub const MAX_LEN: usize = 1024;

    /// A name in space 0.
    pub fn new(text: &str) -> Result<Self, NameError> {
        Self::in_space(0, text)
    }

    /// A name that differs from the same text in any other space.
    pub fn in_space(space: u8, text: &str) -> Result<Self, NameError> {
        match text.len() {
            0 => Err(NameError::Empty),
            length if length > Self::MAX_LEN => Err(NameError::TooLong(length)),
            // FNV-1a. Nodes choose a name's home by it, so it is part of the wire format.
            _ => {
                let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
                Ok(Self { hash: text.bytes().fold(0xcbf2_9ce4_8422_2325, mix), space, text: text.into() })
            }
        }
    }

    /// A bound for ranges, which comes before every name.
    pub(crate) fn least() -> Self {
        Self { hash: 0, space: 0, text: Arc::default() }
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The space.
    pub fn space(&self) -> u8 {
        self.space
    }

    /// A number that spreads names evenly, and is the same on every node and in every release.
    pub fn spread(&self) -> u64 {
        self.hash ^ (self.hash >> 32)
    }
}

impl Ord for Name {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.hash.cmp(&other.hash).then_with(|| (self.space, &self.text).cmp(&(other.space, &other.text)))
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.space, self.as_str()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (space, text) = <(u8, String)>::deserialize(deserializer)?;
        Self::in_space(space, &text).map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.text, f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}
