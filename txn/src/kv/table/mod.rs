//! A typed view of a table.

mod borrowed;
mod key;
mod rewrite;
mod row;

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::borrowed::{AsKey, KeyBounds, bytes_of};
pub use self::key::OrderedKey;
pub use self::rewrite::Rewrite;
use crate::kv::bytes::Shown;
use crate::kv::enclosing::blocking;
use crate::{Error, KeyRange, Operations};

/// A table's name with the types of its keys and values.
///
/// Values are stored through serde as CBOR, with the names of their fields and variants. So a program's
/// next version may add, drop and reorder those: it reads the same meaning, or gets [`Error::Encoding`].
/// Keys are stored as bare bytes that sort as they do, so a table's key type can't change.
///
/// ```
/// use entente_txn::{Store, Table};
///
/// const READINGS: Table<(String, i64), f32> = Table::new("readings");
///
/// let mut txn = Store::builder().in_memory().begin();
/// for (sensor, time) in [("attic", 5), ("attic", -5), ("cellar", 0)] {
///     READINGS.put(&mut txn, &(sensor, time), &20.5)?;
/// }
/// let attic = READINGS.scan(&mut txn, ("attic", i64::MIN)..=("attic", i64::MAX), None)?;
/// assert_eq!(attic, [(("attic".into(), -5), 20.5), (("attic".into(), 5), 20.5)]);
/// # Ok::<(), entente_txn::Error>(())
/// ```
pub struct Table<'a, K, V> {
    name: &'a str,
    types: PhantomData<fn(K) -> V>,
}

impl<'a, K: OrderedKey, V: Serialize + DeserializeOwned> Table<'a, K, V> {
    /// A view of the table called `name`.
    pub const fn new(name: &'a str) -> Self {
        Self { name, types: PhantomData }
    }

    /// The table's name.
    pub const fn name(&self) -> &'a str {
        self.name
    }

    /// Reads a key.
    pub fn get(&self, txn: &mut impl Operations, key: &(impl AsKey<K> + ?Sized)) -> Result<Option<V>, Error> {
        blocking(self.get_async(txn, key))
    }

    /// Reads a key that will be written next; see [`Operations::get_for_update`].
    pub fn get_for_update(
        &self,
        txn: &mut impl Operations,
        key: &(impl AsKey<K> + ?Sized),
    ) -> Result<Option<V>, Error> {
        blocking(self.get_for_update_async(txn, key))
    }

    /// Sets a key. The value is first read back from its bytes, and one that doesn't come back as it was
    /// is refused with [`Error::Encoding`].
    pub fn put(
        &self,
        txn: &mut impl Operations,
        key: &(impl AsKey<K> + ?Sized),
        value: &V,
    ) -> Result<(), Error> {
        blocking(self.put_async(txn, key, value))
    }

    /// Removes a key, if it is there.
    pub fn delete(&self, txn: &mut impl Operations, key: &(impl AsKey<K> + ?Sized)) -> Result<(), Error> {
        blocking(self.delete_async(txn, key))
    }

    /// Reads the rows in a range, up to `limit` of them.
    pub fn scan<Q>(
        &self,
        txn: &mut impl Operations,
        range: impl KeyBounds<K, Q>,
        limit: Option<usize>,
    ) -> Result<Vec<(K, V)>, Error> {
        blocking(self.scan_async(txn, range, limit))
    }

    /// [`get`](Self::get) as a future.
    pub async fn get_async(
        &self,
        txn: &mut impl Operations,
        key: &(impl AsKey<K> + ?Sized),
    ) -> Result<Option<V>, Error> {
        let key = bytes_of(key);
        txn.get_async(self.name, &key).await?.map(|value| self.value_of(&key, &value)).transpose()
    }

    /// [`get_for_update`](Self::get_for_update) as a future.
    pub async fn get_for_update_async(
        &self,
        txn: &mut impl Operations,
        key: &(impl AsKey<K> + ?Sized),
    ) -> Result<Option<V>, Error> {
        let key = bytes_of(key);
        txn.get_for_update_async(self.name, &key).await?.map(|value| self.value_of(&key, &value)).transpose()
    }

    /// [`put`](Self::put) as a future.
    pub async fn put_async(
        &self,
        txn: &mut impl Operations,
        key: &(impl AsKey<K> + ?Sized),
        value: &V,
    ) -> Result<(), Error> {
        let key = bytes_of(key);
        let value = self.bytes_for(&key, value)?;
        txn.put_async(self.name, key, value).await
    }

    /// [`delete`](Self::delete) as a future.
    pub async fn delete_async(
        &self,
        txn: &mut impl Operations,
        key: &(impl AsKey<K> + ?Sized),
    ) -> Result<(), Error> {
        txn.delete_async(self.name, bytes_of(key)).await
    }

    /// [`scan`](Self::scan) as a future.
    pub async fn scan_async<Q>(
        &self,
        txn: &mut impl Operations,
        range: impl KeyBounds<K, Q>,
        limit: Option<usize>,
    ) -> Result<Vec<(K, V)>, Error> {
        let rows = txn.scan_async(self.name, KeyRange { limit, ..range.key_range() }).await?;
        rows.iter().map(|(key, value)| Ok((self.decode_key(key)?, self.value_of(key, value)?))).collect()
    }

    /// Reads keys from their bytes, each with its new value, or `None` if it is deleted.
    pub fn decode_writes(&self, writes: &[(Vec<u8>, Option<Vec<u8>>)]) -> Result<Vec<(K, Option<V>)>, Error> {
        let typed = writes.iter().map(|(key, value)| {
            Ok((self.decode_key(key)?, value.as_ref().map(|value| self.value_of(key, value)).transpose()?))
        });
        typed.collect()
    }

    /// Reads a key from its bytes.
    pub fn decode_key(&self, bytes: &[u8]) -> Result<K, Error> {
        whole_key(bytes).ok_or_else(|| self.error(bytes, format_args!("is not a {}", type_name::<K>())))
    }

    /// Reads a value from its bytes.
    pub fn decode_value(&self, bytes: &[u8]) -> Result<V, Error> {
        row::decode(bytes).map_err(|why| Error::Encoding {
            table: self.name.to_owned(),
            reason: format!("a value can't be read as {}: {why}", type_name::<V>()),
        })
    }

    pub(crate) fn value_of(&self, key: &[u8], bytes: &[u8]) -> Result<V, Error> {
        row::decode(bytes)
            .map_err(|why| self.error(key, format_args!("can't be read as {}: {why}", type_name::<V>())))
    }

    fn bytes_for(&self, key: &[u8], value: &V) -> Result<Vec<u8>, Error> {
        row::encode(value)
            .map_err(|why| self.error(key, format_args!("can't take this {}: {why}", type_name::<V>())))
    }

    #[cold]
    fn error(&self, key: &[u8], what: fmt::Arguments<'_>) -> Error {
        let key = whole_key(key).map_or_else(|| format!("{:?}", Shown(key)), |key| K::describe(&key));
        Error::Encoding { table: self.name.to_owned(), reason: format!("key {key} {what}") }
    }
}

/// The row that a table stores for `value`, or why there is none.
pub fn encode_row<V: Serialize + DeserializeOwned>(value: &V) -> Result<Vec<u8>, String> {
    row::encode(value).map_err(|why| why.to_string())
}

/// The value in a table's row, or why there is none.
pub fn decode_row<V: Serialize + DeserializeOwned>(row: &[u8]) -> Result<V, String> {
    row::decode(row).map_err(|why| why.to_string())
}

fn whole_key<K: OrderedKey>(mut bytes: &[u8]) -> Option<K> {
    K::decode(&mut bytes).filter(|_| bytes.is_empty())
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
