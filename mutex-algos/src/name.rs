//! The names of locks.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The name of a lock: any text of 1 to [`MAX_LEN`](Self::MAX_LEN) bytes, compared exactly.
///
/// Names are ordered by a hash of their text, which is quick and the same on every node.
///
/// A name may be one key of a [topic](Self::in_topic). What the holders of a topic's keys announce is listed and
/// observed together.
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
        if text.len() <= INLINE {
            Self::inline(space, text.as_bytes())
        } else {
            Self::Shared { space, text: text.into() }
        }
    }

    #[inline]
    fn inline(space: u8, text: &[u8]) -> Self {
        let mut bytes = [0; INLINE];
        bytes[..text.len()].copy_from_slice(text);
        Self::Inline { space, bytes, len: text.len() as u8 }
    }

    /// For names with equal hashes. Their texts are nearly always equal too, which is the quicker thing to check.
    #[inline(never)]
    fn compare(&self, other: &Self) -> Ordering {
        if self == other { Ordering::Equal } else { self.cmp(other) }
    }
}

/// FNV-1a. Nodes choose a name's home by it, so it is part of the wire format.
#[inline]
fn hash(text: &[u8]) -> u64 {
    text.iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

/// Why a text can't be a [`Name`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// It is empty.
    #[error("a name can't be empty")]
    Empty,
    /// The key of a topic is missing, is too long, or has a slash.
    #[error("a name in a topic ends in `/` and a key, which can't contain `/` or have more than {max} bytes", max = Name::MAX_KEY)]
    Key,
    /// It has this many bytes.
    #[error("a name of {0} bytes is too long: the limit is {max}", max = Name::MAX_LEN)]
    TooLong(usize),
}

impl Name {
    /// The most bytes that a name may have.
    pub const MAX_LEN: usize = 1024;

    /// The most bytes that a key of a [topic](Self::in_topic) may have, besides the topic's own.
    pub const MAX_KEY: usize = 64;
    /// In this space and the higher ones, a name is a topic, a slash and a key.
    pub const FIRST_TOPIC_SPACE: u8 = 128;

    /// A name in space 0.
    pub fn new(text: &str) -> Result<Self, NameError> {
        Self::in_space(0, text)
    }

    /// A name in one of 256 namespaces. The same text in two spaces makes two different names. The upper half of
    /// the spaces is for [topics](Self::in_topic).
    #[inline(always)]
    pub fn in_space(space: u8, text: &str) -> Result<Self, NameError> {
        // A key is left out of the hash, so that the names of one topic sort together.
        let hashed = match space < Self::FIRST_TOPIC_SPACE {
            true => text,
            false => {
                text.rsplit_once('/').filter(|(_, key)| key.len() <= Self::MAX_KEY).ok_or(NameError::Key)?.0
            }
        };
        match hashed.len() {
            0 => Err(NameError::Empty),
            length if length > Self::MAX_LEN => Err(NameError::TooLong(length)),
            _ => Ok(Self { hash: hash(hashed.as_bytes()), text: Text::new(space, text) }),
        }
    }

    /// One key of a topic, in a space from [`FIRST_TOPIC_SPACE`](Self::FIRST_TOPIC_SPACE) on. With the empty key it
    /// stands for the whole topic.
    pub fn in_topic(space: u8, topic: &str, key: &str) -> Result<Self, NameError> {
        if key.contains('/') { Err(NameError::Key) } else { Self::in_space(space, &format!("{topic}/{key}")) }
    }

    /// Its topic and its key, if it is in a topic.
    pub fn topic_and_key(&self) -> Option<(&str, &str)> {
        self.as_str().rsplit_once('/').filter(|_| self.is_in_topic())
    }

    /// Whether it is a key of a topic, or a whole one.
    #[inline]
    pub fn is_in_topic(&self) -> bool {
        self.space() >= Self::FIRST_TOPIC_SPACE
    }

    /// The name that is observed in order to hear of this one: that of its whole topic, or else itself.
    pub fn observed_as(&self) -> Self {
        match self.topic_and_key() {
            Some((topic, _)) => {
                Self { hash: self.hash, text: Text::new(self.space(), &self.as_str()[..=topic.len()]) }
            }
            None => self.clone(),
        }
    }

    /// The entries of `map` whose names are in the same topic as this one.
    pub(crate) fn topic_in<'a, V>(
        &'a self,
        map: &'a BTreeMap<Self, V>,
    ) -> impl Iterator<Item = (&'a Self, &'a V)> {
        let topic = |name: &'a Self| name.topic_and_key().map(|(topic, _)| (name.space(), topic));
        let alike =
            map.range(Self { hash: self.hash, ..Self::least() }..).take_while(|it| it.0.hash == self.hash);
        alike.filter(move |(name, _)| name.is_in_topic() && topic(name) == topic(self))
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
        self.as_bytes().len()
    }

    #[inline]
    fn as_bytes(&self) -> &[u8] {
        match &self.text {
            Text::Inline { bytes, len, .. } => &bytes[..usize::from(*len)],
            Text::Shared { text, .. } => text.as_bytes(),
        }
    }

    /// The namespace that it was made in: see [`in_space`](Self::in_space).
    #[inline]
    pub fn space(&self) -> u8 {
        let (Text::Inline { space, .. } | Text::Shared { space, .. }) = self.text;
        space
    }

    /// A number that spreads names evenly, and is the same on every node and in every release.
    #[inline]
    pub(crate) fn spread(&self) -> u64 {
        self.hash ^ (self.hash >> 32)
    }
}

impl Ord for Name {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if self.hash == other.hash { self.text.compare(&other.text) } else { self.hash.cmp(&other.hash) }
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        /// Saves checking that the text is UTF-8. In postcard, bytes and a string are alike.
        struct Bytes<'a>(&'a [u8]);

        impl Serialize for Bytes<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_bytes(self.0)
            }
        }

        match serializer.is_human_readable() {
            true => (self.space(), self.as_str()).serialize(serializer),
            false => (self.space(), Bytes(self.as_bytes())).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let (space, text): (u8, String) = Deserialize::deserialize(deserializer)?;
            return Self::in_space(space, &text).map_err(D::Error::custom);
        }
        let (space, bytes): (u8, &[u8]) = Deserialize::deserialize(deserializer)?;
        // Most names are short and ASCII, which is quicker to check than UTF-8.
        if (1..=INLINE).contains(&bytes.len()) && space < Self::FIRST_TOPIC_SPACE && bytes.is_ascii() {
            return Ok(Self { hash: hash(bytes), text: Text::inline(space, bytes) });
        }
        Self::in_space(space, str::from_utf8(bytes).map_err(D::Error::custom)?).map_err(D::Error::custom)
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

#[cfg(all(test, not(entente_loom)))]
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
            assert_eq!(serde_json::from_value::<Name>(serde_json::to_value(&name).unwrap()).unwrap(), name);
        }
    }

    #[test]
    fn a_topic_has_its_own_keys_and_no_others() {
        let name = |space, topic, key| Name::in_topic(space, topic, key).unwrap();
        let long = "k".repeat(Name::MAX_KEY);
        let ours = [name(128, "a/b", "1"), name(128, "a/b", &long)];
        let others =
            [name(129, "a/b", "1"), name(128, "a", "b"), name(128, "a/b/1", "2"), Name::new("a/b").unwrap()];
        let all = BTreeMap::from_iter(ours.iter().chain(&others).map(|name| (name.clone(), ())));
        let topic = name(128, "a/b", "");
        assert!(topic.topic_in(&all).map(|(name, ())| name).eq(&ours));
        assert!(
            ours.iter().all(|it| it.observed_as() == topic)
                && others.iter().all(|it| it.observed_as() != topic)
        );

        assert_eq!(Name::in_topic(128, "a", "b/c"), Err(NameError::Key));
        assert_eq!(Name::in_topic(128, "a", &(long.clone() + "k")), Err(NameError::Key));
        assert_eq!(Name::in_topic(128, "", "k"), Err(NameError::Empty));
        assert!(Name::in_topic(128, &"t".repeat(Name::MAX_LEN), &long).is_ok());
    }
}
