//! The atomic add: one command through the log, with no read before it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_txn::internal::{Caller, Key, Retryable, bytes_of};
use entente_txn::{AsKey, Attempt, Error, OrderedKey};
use parking_lot::Mutex;

use crate::instance::Instance;
use crate::state::{Add, Command, Counter, Verdict};
use crate::table::ReplicatedTable;

/// The times in the ids of a node's adds that have had no answer. The store keeps their sums, in case a command
/// is sent again.
#[derive(Default)]
pub(crate) struct Unanswered(Mutex<BTreeSet<u64>>);

/// One attempt at an add. Only a prepared or a starving transaction makes it need another.
struct Adding {
    instance: Arc<Instance>,
    attempt: Attempt,
    oldest_unanswered: u64,
    failure: Option<Error>,
}

impl Adding {
    fn begin(instance: &Arc<Instance>, last: Option<Attempt>) -> Self {
        let mut unanswered = instance.adds.0.lock();
        let attempt = instance.next_attempt(last);
        unanswered.insert(attempt.id.time);
        let oldest = unanswered.first().copied().unwrap_or(0);
        Self { instance: instance.clone(), attempt, oldest_unanswered: oldest, failure: None }
    }

    async fn run<V: Counter>(&mut self, table: &str, key: Key, delta: i64) -> Result<V, Error> {
        let Self { attempt, oldest_unanswered, .. } = *self;
        let add = Add { attempt, key: key.clone(), delta, width: V::WIDTH, oldest_unanswered };
        let unknown = || Error::Unknown {
            id: attempt.id,
            cause: "it was applied, and its sum is no longer known".into(),
        };
        let sum = match self.instance.submit(Command::Add(add)).await? {
            Verdict::Sum(sum) => V::try_from(sum).map_err(|_| unknown()),
            Verdict::NoSum(why) => {
                Err(Error::Encoding { table: table.into(), reason: format!("{key} {why}") })
            }
            other => Err(self.instance.outcome_of(other, attempt.id).err().unwrap_or_else(unknown)),
        };
        sum.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Retryable for Adding {
    const PAUSE: Duration = Duration::from_micros(128);

    fn attempt(&self) -> Attempt {
        self.attempt
    }

    fn ended_by(&self) -> Option<Error> {
        self.failure.clone()
    }

    async fn finish(self, _: Caller) -> Result<(), Error> {
        Ok(())
    }
}

impl Drop for Adding {
    fn drop(&mut self) {
        self.instance.adds.0.lock().remove(&self.attempt.id.time);
    }
}

impl<K: OrderedKey, V: Counter> ReplicatedTable<'_, K, V> {
    /// Adds `delta` to a key's value, and gives the sum. An absent key counts as 0.
    ///
    /// It is one commit that reads nothing first, so adds never conflict with each other, and many share a sync.
    /// A sum that doesn't fit the type is refused with [`Error::Encoding`]. After [`Error::Unknown`], ask
    /// [`has_committed`](crate::Replica::has_committed) before adding again.
    pub fn add(&self, key: &(impl AsKey<K> + ?Sized), delta: i64) -> Result<V, Error> {
        block_on(self.add_async(key, delta))
    }

    /// [`add`](Self::add) as a future. Once it has been polled, dropping it may not stop the add.
    pub async fn add_async(&self, key: &(impl AsKey<K> + ?Sized), delta: i64) -> Result<V, Error> {
        let (table, instance) = (self.table.name(), &self.replica.instance);
        let key = Key::new(table, &bytes_of(key))?;
        let add = async move |adding: &mut Adding| adding.run(table, key, delta).await;
        self.replica.retries().run(|last| Adding::begin(instance, last), add).await
    }
}
