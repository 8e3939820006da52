//! Embedded stores, each as a bank that moves money in serializable transactions.

mod rocksdb;

use std::path::Path;

use anyhow::{Context, Result};
use entente::io::FileStorage;
use entente::txn::{Concurrency, Durability, Operations, Store};
use fjall::{KeyspaceCreateOptions, PersistMode, Readable, SingleWriterTxDatabase, SingleWriterTxKeyspace};
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

pub(crate) use self::rocksdb::RocksDb;

pub(crate) trait Bank: Sync {
    /// Reads two accounts, and writes them back with 1 moved from the first to the second. It retries
    /// after a conflict.
    fn transfer(&self, from: u32, to: u32) -> Result<()>;

    /// Sets accounts, in one transaction.
    fn fill(&self, accounts: u32, balance: i64) -> Result<()>;

    fn balance(&self, account: u32) -> Result<i64>;
}

/// Keys are big-endian, so that they are in order.
pub(crate) fn key(account: u32) -> [u8; 4] {
    account.to_be_bytes()
}

pub(crate) fn decode(value: Option<impl AsRef<[u8]>>) -> Result<i64> {
    Ok(i64::from_le_bytes(value.context("an account is missing")?.as_ref().try_into()?))
}

pub(crate) struct Ours(Store);

impl Ours {
    /// With the default scheduler, unless one is given.
    pub(crate) fn open(directory: &Path, synced: bool, concurrency: Option<Concurrency>) -> Result<Self> {
        let durability = if synced { Durability::Synced } else { Durability::Unsynced };
        let builder = Store::builder().durability(durability).concurrency(concurrency.unwrap_or_default());
        Ok(Self(builder.open(FileStorage::open(directory)?)?))
    }
}

impl Bank for Ours {
    fn transfer(&self, from: u32, to: u32) -> Result<()> {
        self.0.try_transact(|txn| {
            let debited = decode(txn.get_for_update("accounts", key(from))?)? - 1;
            let credited = decode(txn.get_for_update("accounts", key(to))?)? + 1;
            txn.put("accounts", key(from), debited.to_le_bytes())?;
            Ok(txn.put("accounts", key(to), credited.to_le_bytes())?)
        })
    }

    fn fill(&self, accounts: u32, balance: i64) -> Result<()> {
        Ok(self.0.transact(|txn| {
            (0..accounts).try_for_each(|n| txn.put("accounts", key(n), balance.to_le_bytes()))
        })?)
    }

    fn balance(&self, account: u32) -> Result<i64> {
        decode(self.0.read(|txn| txn.get("accounts", key(account)))?)
    }
}

/// Not synced, redb keeps a commit in memory only, which is less than the others do.
pub(crate) struct Redb(redb::Database, redb::Durability);

const TABLE: TableDefinition<u32, i64> = TableDefinition::new("accounts");

impl Redb {
    pub(crate) fn open(directory: &Path, synced: bool) -> Result<Self> {
        let durability = if synced { redb::Durability::Immediate } else { redb::Durability::None };
        Ok(Self(redb::Database::create(directory.join("bank"))?, durability))
    }

    fn write(&self, body: impl FnOnce(&mut redb::Table<'_, u32, i64>) -> Result<()>) -> Result<()> {
        let mut txn = self.0.begin_write()?;
        txn.set_durability(self.1)?;
        body(&mut txn.open_table(TABLE)?)?;
        Ok(txn.commit()?)
    }
}

impl Bank for Redb {
    fn transfer(&self, from: u32, to: u32) -> Result<()> {
        self.write(|table| {
            for (account, change) in [(from, -1), (to, 1)] {
                let balance = table.get(account)?.context("an account is missing")?.value();
                table.insert(account, balance + change)?;
            }
            Ok(())
        })
    }

    fn fill(&self, accounts: u32, balance: i64) -> Result<()> {
        self.write(|table| Ok((0..accounts).try_for_each(|n| table.insert(n, balance).map(drop))?))
    }

    fn balance(&self, account: u32) -> Result<i64> {
        Ok(self.0.begin_read()?.open_table(TABLE)?.get(account)?.context("an account is missing")?.value())
    }
}

/// In its single-writer form, which has no conflicts to check.
pub(crate) struct Fjall(SingleWriterTxDatabase, SingleWriterTxKeyspace, PersistMode);

impl Fjall {
    pub(crate) fn open(directory: &Path, synced: bool) -> Result<Self> {
        let database = SingleWriterTxDatabase::builder(directory).open()?;
        let accounts = database.keyspace("accounts", KeyspaceCreateOptions::default)?;
        Ok(Self(database, accounts, if synced { PersistMode::SyncData } else { PersistMode::Buffer }))
    }
}

impl Bank for Fjall {
    fn transfer(&self, from: u32, to: u32) -> Result<()> {
        let mut txn = self.0.write_tx().durability(Some(self.2));
        for (account, change) in [(from, -1), (to, 1)] {
            let balance = decode(txn.get(&self.1, key(account))?)?;
            txn.insert(&self.1, key(account), (balance + change).to_le_bytes());
        }
        Ok(txn.commit()?)
    }

    fn fill(&self, accounts: u32, balance: i64) -> Result<()> {
        let mut txn = self.0.write_tx().durability(Some(self.2));
        (0..accounts).for_each(|n| txn.insert(&self.1, key(n), balance.to_le_bytes()));
        Ok(txn.commit()?)
    }

    fn balance(&self, account: u32) -> Result<i64> {
        decode(self.1.get(key(account))?)
    }
}
