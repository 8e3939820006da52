//! An immutable byte string that is cheap to copy, and needs no allocation when it is short.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const INLINE: usize = 30;

/// An immutable byte string. One of up to 30 bytes is held inline, and a longer one is shared.
///
/// Unused inline bytes are zero, so the derived equality is that of the strings.
#[derive(Clone, PartialEq, Eq)]
pub enum Bytes {
    /// The length, and the bytes padded with zeros.
    Inline(u8, [u8; INLINE]),
    /// A string that is too long to be inline.
    Shared(Arc<[u8]>),
}

impl Bytes {
    /// The concatenation of `parts`.
    #[inline]
    pub fn join<const N: usize>(parts: [&[u8]; N]) -> Self {
        if parts.iter().map(|part| part.len()).sum::<usize>() > INLINE {
            return Self::Shared(if N == 1 { parts[0].into() } else { parts.concat().into() });
        }
        let (mut bytes, mut len) = ([0; INLINE], 0);
        for part in parts {
            bytes[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        Self::Inline(len as u8, bytes)
    }
}

impl From<&[u8]> for Bytes {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self::join([bytes])
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Ord for Bytes {
    /// Most of the time of a lookup is spent here, so inline strings are compared as two big-endian numbers.
    /// If those are equal, the shorter string is a prefix of the longer.
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let (Self::Inline(a_len, a), Self::Inline(b_len, b)) = (self, other) else {
            return (**self).cmp(other);
        };
        let word = |bytes: &[u8; INLINE], at: usize| {
            u128::from_be_bytes(bytes[at..at + 16].try_into().expect("16 bytes"))
        };
        (word(a, 0).cmp(&word(b, 0)))
            .then_with(|| word(a, INLINE - 16).cmp(&word(b, INLINE - 16)))
            .then_with(|| a_len.cmp(b_len))
    }
}

impl PartialOrd for Bytes {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Bytes {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self);
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::from)
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Shown(self).fmt(f)
    }
}

/// A user's bytes as one short, quoted line of ASCII.
pub(crate) struct Shown<'a>(pub(crate) &'a [u8]);

impl fmt::Debug for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(64) {
            Some((head, [_, ..])) => write!(f, "\"{}\"... ({} bytes)", head.escape_ascii(), self.0.len()),
            _ => write!(f, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Bytes;

    #[test]
    fn order_is_that_of_the_bytes() {
        let mut strings = vec![vec![]];
        for len in [1, 2, 14, 15, 16, 17, 29, 30, 31, 32] {
            for (fill, last) in [(0, 0), (0, 1), (1, 0), (1, 255), (255, 0), (255, 255)] {
                strings.push([vec![fill; len - 1], vec![last]].concat());
            }
        }
        for a in &strings {
            for b in &strings {
                let (x, y) = (Bytes::from(&a[..]), Bytes::from(&b[..]));
                assert_eq!((x.cmp(&y), x == y), (a.cmp(b), a == b), "{a:?} {b:?}");
            }
        }
    }
}
