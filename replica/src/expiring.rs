//! Giving keys a time to live. `state/expiry.rs` has how the store keeps to it.

use std::time::Duration;

use entente_core::wait::block_on;
use entente_txn::internal::{Key, bytes_of};
use entente_txn::{AsKey, Error, Operations, OrderedKey, Table};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::MAX_TIME_TO_LIVE;
use crate::state::expiry_of;
use crate::table::ReplicatedTable;
use crate::transaction::Transaction;

/// What the leader's clock must count before `time_to_live` has surely passed. That clock may be 1% fast and the
/// user's 1% slow, and it is read in whole milliseconds.
fn padded_millis(time_to_live: Duration) -> Result<u64, Error> {
    if time_to_live.is_zero() || time_to_live > MAX_TIME_TO_LIVE {
        let why = format!(
            "a time to live must be more than zero and at most 100 years, and {time_to_live:?} is not"
        );
        return Err(Error::Invalid(why));
    }
    Ok((time_to_live + time_to_live / 49).as_millis() as u64 + 2)
}

/// Keys that expire.
impl Transaction {
    /// Has a key deleted once `time_to_live` has passed, in place of any earlier deadline. That counts from a moment
    /// within the call that commits. It says whether the key is there, and does nothing if it isn't.
    ///
    /// The key never goes early, and until it has gone it reads as usual. Watches see the deletion, but not a renewal.
    /// A later transaction that sets the key makes it last for ever again, unless that calls this too. An
    /// [`add`](ReplicatedTable::add) keeps the deadline.
    ///
    /// It works on bytes. For the rows of a [`Table`] use [`expire_row`](Self::expire_row).
    pub fn expire(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        time_to_live: Duration,
    ) -> Result<bool, Error> {
        block_on(self.expire_async(table, key, time_to_live))
    }

    /// [`expire`](Self::expire) as a future.
    pub async fn expire_async(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        time_to_live: Duration,
    ) -> Result<bool, Error> {
        let (marked, millis) = expiry_of(&Key::new(table, key.as_ref())?, padded_millis(time_to_live)?);
        self.check_writable()?;
        let is_there = self.get_async(table, key).await?.is_some();
        if is_there {
            self.write(marked, millis)?;
        }
        Ok(is_there)
    }

    /// [`expire`](Self::expire) for a row of a typed table.
    pub fn expire_row<K: OrderedKey, V: Serialize + DeserializeOwned>(
        &mut self,
        table: Table<'_, K, V>,
        key: &(impl AsKey<K> + ?Sized),
        time_to_live: Duration,
    ) -> Result<bool, Error> {
        block_on(self.expire_row_async(table, key, time_to_live))
    }

    /// [`expire_row`](Self::expire_row) as a future.
    pub async fn expire_row_async<K: OrderedKey, V: Serialize + DeserializeOwned>(
        &mut self,
        table: Table<'_, K, V>,
        key: &(impl AsKey<K> + ?Sized),
        time_to_live: Duration,
    ) -> Result<bool, Error> {
        self.expire_async(table.name(), bytes_of(key), time_to_live).await
    }
}

impl<K: OrderedKey, V: Serialize + DeserializeOwned> ReplicatedTable<'_, K, V> {
    /// Sets a key that [expires](Transaction::expire) after `time_to_live`.
    pub fn put_expiring(
        &self,
        key: &(impl AsKey<K> + ?Sized),
        value: &V,
        time_to_live: Duration,
    ) -> Result<(), Error> {
        block_on(self.put_expiring_async(key, value, time_to_live))
    }

    /// [`put_expiring`](Self::put_expiring) as a future.
    pub async fn put_expiring_async(
        &self,
        key: &(impl AsKey<K> + ?Sized),
        value: &V,
        time_to_live: Duration,
    ) -> Result<(), Error> {
        let table = self.table;
        let put = self.replica.transact_async(async move |txn| {
            table.put_async(txn, key, value).await?;
            txn.expire_row_async(table, key, time_to_live).await.map(drop)
        });
        put.await
    }

    /// Gives a key `time_to_live` from now, and says whether it was still there.
    pub fn renew(&self, key: &(impl AsKey<K> + ?Sized), time_to_live: Duration) -> Result<bool, Error> {
        block_on(self.renew_async(key, time_to_live))
    }

    /// [`renew`](Self::renew) as a future.
    pub async fn renew_async(
        &self,
        key: &(impl AsKey<K> + ?Sized),
        time_to_live: Duration,
    ) -> Result<bool, Error> {
        let table = self.table;
        self.replica
            .transact_async(async move |txn| txn.expire_row_async(table, key, time_to_live).await)
            .await
    }
}
