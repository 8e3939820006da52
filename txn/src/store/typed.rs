//! What a typed [`Table`] can do on a store and nowhere else.

use entente_core::wait::block_on;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::kv::table::{Rewrite, bytes_of};
use crate::{AsKey, Check, Error, OrderedKey, Store, Table};

/// Reading within a [constraint](crate::Builder::constraint).
impl<K: OrderedKey, V: Serialize + DeserializeOwned> Table<'_, K, V> {
    /// In a constraint on this table: [`Check::written`], with types.
    pub fn written(&self, check: &Check<'_>) -> Result<Vec<(K, Option<V>)>, Error> {
        if !check.is_on(self.name()) {
            return Err(Error::Invalid(format!("the constraint is not on the table {:?}", self.name())));
        }
        self.decode_writes(&check.written())
    }

    /// In a constraint: the value of a key before the transaction.
    pub fn before(&self, check: &mut Check<'_>, key: &(impl AsKey<K> + ?Sized)) -> Result<Option<V>, Error> {
        let key = bytes_of(key);
        check.before(self.name(), &key)?.map(|value| self.value_of(&key, &value)).transpose()
    }
}

impl Store {
    /// Stores each row of `table` that release 0.1 wrote in the present encoding, and returns how many
    /// those were. Call it before the value's type changes: such rows have no names, so only the type that
    /// wrote them reads them rightly.
    ///
    /// It runs many small transactions beside others. If it fails, what it has done stays, and it can be
    /// called again.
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
        Rewrite::run(|progress| self.transact_async(async move |txn| progress.step(table, txn).await)).await
    }
}
