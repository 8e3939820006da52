//! Converting a table's rows from format 1 to the present format, in transactions of bounded size.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{OrderedKey, Table, row};
use crate::{Error, KeyRange, Operations};

/// About how much one transaction reads, and the most that it writes, unless one row is larger.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_ROWS: usize = 1024;

/// How far the rewriting of a table has come. Each kind of store runs its steps in its own transactions.
#[derive(Clone, Debug)]
pub struct Rewrite {
    /// The rows that are yet to be looked at, with how many to read at once.
    rest: Option<KeyRange>,
    rewritten: u64,
}

impl Rewrite {
    /// Rewrites a whole table, and returns how many rows that changed. `transact` runs one
    /// [`step`](Self::step) in a transaction of its own, and commits it.
    pub async fn run<F: Future<Output = Result<Self, Error>>>(
        transact: impl Fn(Self) -> F,
    ) -> Result<u64, Error> {
        let mut progress = Self { rest: Some(KeyRange::from(..).limit(1)), rewritten: 0 };
        while progress.rest.is_some() {
            progress = transact(progress).await?;
        }
        Ok(progress.rewritten)
    }

    /// Rewrites the next rows in `txn`, and returns how far that comes once it has committed.
    pub async fn step<K: OrderedKey, V: Serialize + DeserializeOwned>(
        &self,
        table: Table<'_, K, V>,
        txn: &mut impl Operations,
    ) -> Result<Self, Error> {
        let Some(rest) = &self.rest else { return Ok(self.clone()) };
        let rows = txn.scan_async(table.name, rest.clone()).await?;
        let (mut size, mut rewritten) = (0, self.rewritten);
        let from = |start: Vec<u8>, rows: usize| Some(KeyRange::from(start..).limit(rows.min(BATCH_ROWS)));
        for (done, (key, old)) in rows.iter().enumerate() {
            // A row of the present version may have fields that this program doesn't know, so it stays.
            let new = row::is_version_1(old).then(|| table.bytes_for(key, &table.value_of(key, old)?));
            let new = new.transpose()?;
            size += key.len() + new.as_ref().unwrap_or(old).len();
            if size > BATCH_BYTES && done > 0 {
                return Ok(Self { rest: from(key.clone(), done), rewritten });
            }
            if let Some(new) = new {
                txn.put_async(table.name, key, new).await.map_err(|error| match error {
                    Error::TooLarge { .. } => table.error(key, format_args!("can't be rewritten: {error}")),
                    other => other,
                })?;
                rewritten += 1;
            }
        }
        let rest = rows.last().and_then(|(last, _)| from([last, &[0][..]].concat(), 2 * rows.len()));
        Ok(Self { rest, rewritten })
    }
}
