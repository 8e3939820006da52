//! Storage on redb: each log is a table, from index to record. Unlike `FileStorage`, it loses
//! unsynced records when the process is killed, not only at a power cut.

use std::path::Path;
use std::sync::Arc;

use entente_core::{Log, Storage, StorageError, Visitor};
use redb::{Database, Durability, ReadableDatabase, ReadableTable, Table, TableDefinition, TableHandle};

pub(crate) struct Redb(Arc<Database>);

impl Redb {
    pub(crate) fn open(file: &Path) -> Result<Self, StorageError> {
        attempt(|| Ok(Self(Database::create(file)?.into())))
    }
}

struct RedbLog {
    database: Arc<Database>,
    name: String,
}

fn table(name: &str) -> TableDefinition<'_, u64, &'static [u8]> {
    TableDefinition::new(name)
}

fn attempt<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T, StorageError> {
    work().map_err(|cause| StorageError::io("use redb", cause))
}

impl RedbLog {
    fn change<T>(
        &self,
        durability: Durability,
        work: impl FnOnce(&mut Table<u64, &[u8]>) -> Result<T, redb::StorageError>,
    ) -> Result<T, StorageError> {
        attempt(|| {
            let mut transaction = self.database.begin_write()?;
            transaction.set_durability(durability)?;
            let result = work(&mut transaction.open_table(table(&self.name))?)?;
            transaction.commit()?;
            Ok(result)
        })
    }
}

impl Storage for Redb {
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        let mut log = RedbLog { database: self.0.clone(), name: name.to_owned() };
        // This creates the table, and makes all that is about to be shown durable.
        log.sync()?;
        let records = attempt(|| Ok(self.0.begin_read()?.open_table(table(name))?))?;
        for entry in attempt(|| Ok(records.iter()?))? {
            let (index, record) = attempt(|| Ok(entry?))?;
            visit(index.value(), record.value())?;
        }
        Ok(Box::new(log))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        attempt(|| Ok(self.0.begin_read()?.list_tables()?.map(|table| table.name().to_owned()).collect()))
    }

    fn remove(&self, name: &str) -> Result<(), StorageError> {
        attempt(|| {
            let transaction = self.0.begin_write()?;
            transaction.delete_table(table(name))?;
            Ok(transaction.commit()?)
        })
    }
}

impl Log for RedbLog {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        self.change(Durability::None, |records| {
            // A trim always leaves the last record, so the count goes on from there.
            let index = records.last()?.map_or(0, |(last, _)| last.value() + 1);
            records.insert(index, record).map(|_| index)
        })
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        self.change(Durability::Immediate, |_| Ok(()))
    }

    fn trim(&mut self, index: u64) -> Result<(), StorageError> {
        self.change(Durability::None, |records| records.retain_in(..index, |_, _| false))
    }
}
