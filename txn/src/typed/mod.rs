//! A typed view of a table.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use entente_core::wait::block_on;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, KeyRange, Operations};

/// A key whose bytes sort as it does: an integer, a `bool`, a string, bytes, or a tuple of those.
pub trait OrderedKey: Sized {
    /// Appends the bytes. No key's bytes may be a prefix of another's, so that tuples sort by field.
    fn encode(&self, out: &mut Vec<u8>);

    /// Takes one key off the front of `bytes`.
    fn decode(bytes: &mut &[u8]) -> Option<Self>;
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
}

/// A zero byte is written as 0, 1, and the end as 0, 0.
fn escape(bytes: &[u8], out: &mut Vec<u8>) {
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
}

impl OrderedKey for String {
    fn encode(&self, out: &mut Vec<u8>) {
        escape(self.as_bytes(), out);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::decode(bytes)?).ok()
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
        }
    )*};
}

tuples!((0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D));

/// A table's name with the types of its keys and values. Values are stored with serde, as postcard.
///
/// The types aren't stored. Bytes that don't fit them give [`Error::Encoding`].
///
/// ```
/// use entente_txn::{Store, Table};
///
/// const READINGS: Table<(u32, i64), f32> = Table::new("readings");
///
/// let mut txn = Store::builder().in_memory().begin();
/// for (sensor, time) in [(1, 5), (1, -5), (2, 0)] {
///     READINGS.put(&mut txn, &(sensor, time), &20.5)?;
/// }
/// let first = READINGS.scan(&mut txn, (1, i64::MIN)..=(1, i64::MAX), None)?;
/// assert_eq!(first, [((1, -5), 20.5), ((1, 5), 20.5)]);
/// # Ok::<(), entente_txn::Error>(())
/// ```
pub struct Table<'a, K, V> {
    name: &'a str,
    types: PhantomData<fn(K) -> V>,
}

fn bytes_of(key: &impl OrderedKey) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    key.encode(&mut bytes);
    bytes
}

impl<'a, K: OrderedKey, V: Serialize + DeserializeOwned> Table<'a, K, V> {
    /// A view of the table called `name`.
    pub const fn new(name: &'a str) -> Self {
        Self { name, types: PhantomData }
    }

    /// Reads a key.
    pub fn get(&self, txn: &mut impl Operations, key: &K) -> Result<Option<V>, Error> {
        block_on(self.get_async(txn, key))
    }

    /// Reads a key that will be written next; see [`Operations::get_for_update`].
    pub fn get_for_update(&self, txn: &mut impl Operations, key: &K) -> Result<Option<V>, Error> {
        block_on(self.get_for_update_async(txn, key))
    }

    /// Sets a key.
    pub fn put(&self, txn: &mut impl Operations, key: &K, value: &V) -> Result<(), Error> {
        block_on(self.put_async(txn, key, value))
    }

    /// Removes a key, if it is there.
    pub fn delete(&self, txn: &mut impl Operations, key: &K) -> Result<(), Error> {
        block_on(self.delete_async(txn, key))
    }

    /// Reads the rows in a range, up to `limit` of them.
    pub fn scan(
        &self,
        txn: &mut impl Operations,
        range: impl RangeBounds<K>,
        limit: Option<usize>,
    ) -> Result<Vec<(K, V)>, Error> {
        block_on(self.scan_async(txn, range, limit))
    }

    /// [`get`](Self::get) as a future.
    pub async fn get_async(&self, txn: &mut impl Operations, key: &K) -> Result<Option<V>, Error> {
        txn.get_async(self.name, bytes_of(key)).await?.map(|bytes| self.decode_value(&bytes)).transpose()
    }

    /// [`get_for_update`](Self::get_for_update) as a future.
    pub async fn get_for_update_async(&self, txn: &mut impl Operations, key: &K) -> Result<Option<V>, Error> {
        let value = txn.get_for_update_async(self.name, bytes_of(key)).await?;
        value.map(|bytes| self.decode_value(&bytes)).transpose()
    }

    /// [`put`](Self::put) as a future.
    pub async fn put_async(&self, txn: &mut impl Operations, key: &K, value: &V) -> Result<(), Error> {
        let value = postcard::to_stdvec(value).map_err(|error| self.misfit::<V>("can't encode", error))?;
        txn.put_async(self.name, bytes_of(key), value).await
    }

    /// [`delete`](Self::delete) as a future.
    pub async fn delete_async(&self, txn: &mut impl Operations, key: &K) -> Result<(), Error> {
        txn.delete_async(self.name, bytes_of(key)).await
    }

    /// [`scan`](Self::scan) as a future.
    pub async fn scan_async(
        &self,
        txn: &mut impl Operations,
        range: impl RangeBounds<K>,
        limit: Option<usize>,
    ) -> Result<Vec<(K, V)>, Error> {
        let range = KeyRange {
            limit,
            ..KeyRange::new(range.start_bound().map(bytes_of), range.end_bound().map(bytes_of))
        };
        let rows = txn.scan_async(self.name, range).await?;
        rows.iter().map(|(key, value)| Ok((self.decode_key(key)?, self.decode_value(value)?))).collect()
    }

    /// Reads a key from its bytes, as a constraint is given them.
    pub fn decode_key(&self, mut bytes: &[u8]) -> Result<K, Error> {
        let key = K::decode(&mut bytes).filter(|_| bytes.is_empty());
        key.ok_or_else(|| self.misfit::<K>("a key is not a", "its bytes don't fit"))
    }

    /// Reads a value from its bytes.
    pub fn decode_value(&self, bytes: &[u8]) -> Result<V, Error> {
        match postcard::take_from_bytes(bytes) {
            Ok((value, [])) => Ok(value),
            Ok(_) => Err(self.misfit::<V>("a value is not a", "bytes are left over")),
            Err(error) => Err(self.misfit::<V>("a value is not a", error)),
        }
    }

    fn misfit<T>(&self, what: &str, why: impl fmt::Display) -> Error {
        let reason = format!("{what} {}: {why}", std::any::type_name::<T>());
        Error::Encoding { table: self.name.to_owned(), reason }
    }
}

impl<K, V> Clone for Table<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Table<'_, K, V> {}

impl<K, V> fmt::Debug for Table<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Table").field(&self.name).finish()
    }
}
