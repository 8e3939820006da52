//! The types that a table's keys can have, and their bytes.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::kv::bytes::Shown;

/// A key whose bytes sort as it does: an integer, a `bool`, a string, bytes, a [`SystemTime`], a
/// [`Duration`], a `Uuid` (with the feature `uuid`), or a tuple of those.
pub trait OrderedKey: Sized {
    /// Appends the bytes. No key's bytes may be a prefix of another's, so that tuples sort by field.
    fn encode(&self, out: &mut Vec<u8>);

    /// Takes one key off the front of `bytes`.
    fn decode(bytes: &mut &[u8]) -> Option<Self>;

    /// Shows a key in an error, on one line. By default that is its bytes.
    fn describe(key: &Self) -> String {
        let mut bytes = Vec::new();
        key.encode(&mut bytes);
        format!("{:?}", Shown(&bytes))
    }
}

/// Big-endian, with the sign bit flipped.
macro_rules! integers {
    ($($int:ty),*) => {$(
        impl OrderedKey for $int {
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend((self ^ Self::MIN).to_be_bytes());
            }

            fn decode(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self::from_be_bytes(OrderedKey::decode(bytes)?) ^ Self::MIN)
            }

            fn describe(key: &Self) -> String {
                key.to_string()
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);

impl<const N: usize> OrderedKey for [u8; N] {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off(..N)?.try_into().ok()
    }
}

impl OrderedKey for bool {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        u8::decode(bytes).filter(|&byte| byte < 2).map(|byte| byte == 1)
    }

    fn describe(key: &Self) -> String {
        key.to_string()
    }
}

/// A zero byte is written as 0, 1, and the end as 0, 0.
pub(super) fn escape(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        out.push(byte);
        out.extend((byte == 0).then_some(1));
    }
    out.extend([0, 0]);
}

impl OrderedKey for Vec<u8> {
    fn encode(&self, out: &mut Vec<u8>) {
        escape(self, out);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let mut key = Vec::new();
        loop {
            match u8::decode(bytes)? {
                0 if !bool::decode(bytes)? => return Some(key),
                byte => key.push(byte),
            }
        }
    }

    fn describe(key: &Self) -> String {
        format!("{:?}", Shown(key))
    }
}

impl OrderedKey for String {
    fn encode(&self, out: &mut Vec<u8>) {
        escape(self.as_bytes(), out);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::decode(bytes)?).ok()
    }

    fn describe(key: &Self) -> String {
        format!("{key:?}")
    }
}

const NANOS_PER_SECOND: u32 = 1_000_000_000;

/// Seconds, and then nanoseconds.
impl OrderedKey for Duration {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.as_secs(), self.subsec_nanos()).encode(out);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let (seconds, nanos) = OrderedKey::decode(bytes)?;
        (nanos < NANOS_PER_SECOND).then(|| Self::new(seconds, nanos))
    }

    fn describe(key: &Self) -> String {
        format!("{key:?}")
    }
}

/// Nanoseconds since 1970, as an `i128`. The times of `chrono`, `jiff` and `time` convert with `From`.
impl OrderedKey for SystemTime {
    fn encode(&self, out: &mut Vec<u8>) {
        unix_nanos(*self).encode(out);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let nanos = i128::decode(bytes)?;
        let distance = Some(nanos.unsigned_abs()).filter(|it| *it <= Duration::MAX.as_nanos());
        let distance = Duration::from_nanos_u128(distance?);
        if nanos < 0 { UNIX_EPOCH.checked_sub(distance) } else { UNIX_EPOCH.checked_add(distance) }
    }

    fn describe(key: &Self) -> String {
        format!("{} ns since 1970", unix_nanos(*key))
    }
}

fn unix_nanos(time: SystemTime) -> i128 {
    match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos().cast_signed(),
        Err(before) => -before.duration().as_nanos().cast_signed(),
    }
}

/// Its 16 bytes, so those of version 7 sort by their time.
#[cfg(feature = "uuid")]
impl OrderedKey for uuid::Uuid {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().encode(out);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        OrderedKey::decode(bytes).map(Self::from_bytes)
    }

    fn describe(key: &Self) -> String {
        key.to_string()
    }
}

macro_rules! tuples {
    ($(($($field:tt $part:ident),*))*) => {$(
        impl<$($part: OrderedKey),*> OrderedKey for ($($part,)*) {
            fn encode(&self, out: &mut Vec<u8>) {
                $(self.$field.encode(out);)*
            }

            fn decode(bytes: &mut &[u8]) -> Option<Self> {
                Some(($($part::decode(bytes)?,)*))
            }

            fn describe(key: &Self) -> String {
                format!("({})", [$($part::describe(&key.$field)),*].join(", "))
            }
        }
    )*};
}

tuples!((0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D));
