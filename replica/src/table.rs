//! Watches, swaps and rewrites with the types of a [`Table`].

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use entente_core::wait::block_on;
use entente_txn::internal::Rewrite;
use entente_txn::{AsKey, Error, KeyBounds, OrderedKey, Table};
use futures_util::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::replica::Replica;
use crate::state::keeping_expiries;
use crate::watch::{Change, Watch, WatchError};

/// A [`Table`] of the replicated store, for the calls that need no transaction. See [`Replica::table`].
pub struct ReplicatedTable<'a, K, V> {
    pub(crate) replica: Replica,
    pub(crate) table: Table<'a, K, V>,
}

/// A [`Watch`] that gives keys and values with the types of their [`Table`]. It is a [`Stream`] too.
pub struct TableWatch<'a, K, V> {
    watch: Watch,
    table: Table<'a, K, V>,
    /// The error for a change that couldn't be read. To go on would skip that change.
    failure: Option<WatchError>,
}

impl Replica {
    /// The typed forms of [`watch`](Self::watch) and [`compare_and_set`](Self::compare_and_set), the
    /// atomic [`add`](ReplicatedTable::add), and [keys that expire](ReplicatedTable::put_expiring).
    pub fn table<'a, K, V>(&self, table: Table<'a, K, V>) -> ReplicatedTable<'a, K, V> {
        ReplicatedTable { replica: self.clone(), table }
    }

    /// Like [`Store::rewrite`](entente_txn::Store::rewrite). One call, on any node, does it for every copy.
    pub fn rewrite<K: OrderedKey, V: Serialize + DeserializeOwned>(
        &self,
        table: Table<'_, K, V>,
    ) -> Result<u64, Error> {
        block_on(self.rewrite_async(table))
    }

    /// [`rewrite`](Self::rewrite) as a future.
    pub async fn rewrite_async<K: OrderedKey, V: Serialize + DeserializeOwned>(
        &self,
        table: Table<'_, K, V>,
    ) -> Result<u64, Error> {
        let step = |progress: Rewrite| {
            self.transact_async(async move |txn| {
                let progress = progress.step(table, txn).await?;
                if txn.has_writes() {
                    let (key, value) = keeping_expiries();
                    txn.write(key, value)?;
                }
                Ok(progress)
            })
        };
        Rewrite::run(step).await
    }
}

impl<'a, K: OrderedKey, V: Serialize + DeserializeOwned> ReplicatedTable<'a, K, V> {
    /// Follows the changes to a range of keys that come after a [revision](crate::Transaction::revision).
    /// For one key, give `key..=key`.
    pub fn watch<Q>(&self, range: impl KeyBounds<K, Q>, after: u64) -> Result<TableWatch<'a, K, V>, Error> {
        let watch = self.replica.watch(self.table.name(), range.key_range(), after)?;
        Ok(TableWatch { watch, table: self.table, failure: None })
    }

    /// Sets a key to `new` if its value now equals `expected`, and says whether it did. `None` is an absent key.
    ///
    /// It compares values and not their bytes, which can differ for equal hash maps, or if another version of
    /// the program wrote the row.
    pub fn compare_and_set(
        &self,
        key: &(impl AsKey<K> + ?Sized),
        expected: Option<&V>,
        new: Option<&V>,
    ) -> Result<bool, Error>
    where
        V: PartialEq,
    {
        block_on(self.compare_and_set_async(key, expected, new))
    }

    /// [`compare_and_set`](Self::compare_and_set) as a future.
    pub async fn compare_and_set_async(
        &self,
        key: &(impl AsKey<K> + ?Sized),
        expected: Option<&V>,
        new: Option<&V>,
    ) -> Result<bool, Error>
    where
        V: PartialEq,
    {
        let table = self.table;
        let swap = self.replica.transact_async(async move |txn| {
            if table.get_async(txn, key).await?.as_ref() != expected {
                return Ok(false);
            }
            match new {
                Some(value) => table.put_async(txn, key, value).await?,
                None => table.delete_async(txn, key).await?,
            }
            Ok(true)
        });
        swap.await
    }
}

impl<K: OrderedKey, V: Serialize + DeserializeOwned> TableWatch<'_, K, V> {
    /// Blocks until there is another change.
    pub fn wait(&mut self) -> Result<Change<K, V>, WatchError> {
        block_on(self.wait_async())
    }

    /// [`wait`](Self::wait) as a future. Dropping it loses no change.
    pub async fn wait_async(&mut self) -> Result<Change<K, V>, WatchError> {
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Change<K, V>, WatchError>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Change { revision, writes } = ready!(self.watch.poll(cx))?;
        Poll::Ready(match self.table.decode_writes(&writes) {
            Ok(writes) => Ok(Change { revision, writes }),
            Err(cause) => Err(self.failure.insert(WatchError::Unreadable { revision, cause }).clone()),
        })
    }
}

impl<K: OrderedKey, V: Serialize + DeserializeOwned> Stream for TableWatch<'_, K, V> {
    type Item = Result<Change<K, V>, WatchError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.watch.has_failed {
            return Poll::Ready(None);
        }
        self.poll(cx).map(|item| Some(item.inspect_err(|_| self.watch.has_failed = true)))
    }
}

impl<K, V> Clone for ReplicatedTable<'_, K, V> {
    fn clone(&self) -> Self {
        self.replica.table(self.table)
    }
}

impl<K, V> fmt::Debug for ReplicatedTable<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReplicatedTable").field(&self.table).finish()
    }
}

impl<K, V> fmt::Debug for TableWatch<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TableWatch").field(&self.watch).finish()
    }
}
