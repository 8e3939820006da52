//! The names of locks.

use std::borrow::Cow;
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
    text: Text,
}

const INLINE: usize = 21;

/// A name's space and text. A name is copied at every step of a lock, so a short one is kept inline.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Text {
    Inline { space: u8, bytes: [u8; INLINE], len: u8 },
    Shared { space: u8, text: Arc<str> },
}

impl Text {
    #[inline]
    fn new(space: u8, text: &str) -> Self {
        let mut bytes = [0; INLINE];
        let Some(start) = bytes.get_mut(..text.len()) else {
            return Self::Shared { space, text: text.into() };
        };
        start.copy_from_slice(text.as_bytes());
        Self::Inline { space, bytes, len: text.len() as u8 }
    }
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

    /// A name in one of 256 namespaces. The same text in two spaces makes two different names.
    #[inline]
    pub fn in_space(space: u8, text: &str) -> Result<Self, NameError> {
        match text.len() {
            0 => Err(NameError::Empty),
            length if length > Self::MAX_LEN => Err(NameError::TooLong(length)),
            // FNV-1a. Nodes choose a name's home by it, so it is part of the wire format.
            _ => {
                let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
                Ok(Self { hash: text.bytes().fold(0xcbf2_9ce4_8422_2325, mix), text: Text::new(space, text) })
            }
        }
    }

    /// A value that sorts before every name, for use as the start of a range.
    pub(crate) fn least() -> Self {
        Self { hash: 0, text: Text::new(0, "") }
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        match &self.text {
            Text::Inline { bytes, len, .. } => {
                str::from_utf8(&bytes[..usize::from(*len)]).expect("it was copied from a string")
            }
            Text::Shared { text, .. } => text,
        }
    }

    /// The number of bytes in its text.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.text {
            Text::Inline { len, .. } => usize::from(*len),
            Text::Shared { text, .. } => text.len(),
        }
    }

    /// The namespace that it was made in: see [`in_space`](Self::in_space).
    pub fn space(&self) -> u8 {
        let (Text::Inline { space, .. } | Text::Shared { space, .. }) = self.text;
        space
    }

    /// A number that spreads names evenly, and is the same on every node and in every release.
    pub(crate) fn spread(&self) -> u64 {
        self.hash ^ (self.hash >> 32)
    }
}

impl Ord for Name {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        // Equal hashes nearly always mean equal texts, which is the quicker thing to check.
        let texts = || if self.text == other.text { Ordering::Equal } else { self.text.cmp(&other.text) };
        self.hash.cmp(&other.hash).then_with(texts)
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.space(), self.as_str()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

        let (space, Borrowed(text)) = Deserialize::deserialize(deserializer)?;
        Self::in_space(space, &text).map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_text_and_space_on_either_side_of_the_inline_limit() {
        let texts = (INLINE - 3..INLINE + 2).flat_map(|len| ["", "\0", "é"].map(|end| "a".repeat(len) + end));
        let names = Vec::from_iter(texts.flat_map(|text| [(0, text.clone()), (1, text)]));
        for (space, text) in &names {
            let name = Name::in_space(*space, text).unwrap();
            assert_eq!((name.space(), name.as_str()), (*space, &**text));
            let same = names.iter().filter(|it| Name::in_space(it.0, &it.1).unwrap().cmp(&name).is_eq());
            assert_eq!(same.count(), 1);
        }
    }
}
