//! A storage of one log, whose records a test can read, edit and lose.

use std::sync::Arc;

use entente_core::{Log, Storage, StorageError, Visitor};
use parking_lot::{Mutex, MutexGuard};

#[derive(Clone, Default)]
pub(crate) struct Disk(Arc<Mutex<Platter>>);

#[derive(Default)]
pub(crate) struct Platter {
    pub(crate) records: Vec<Vec<u8>>,
    /// How many of the records are trimmed.
    pub(crate) trimmed: usize,
    pub(crate) synced: usize,
    /// The next call of this name fails, and later ones would succeed.
    pub(crate) fails: Option<&'static str>,
    pub(crate) calls: Vec<&'static str>,
}

impl Disk {
    pub(crate) fn platter(&self) -> MutexGuard<'_, Platter> {
        self.0.lock()
    }

    pub(crate) fn power_cut(&self) {
        let platter = &mut *self.platter();
        platter.records.truncate(platter.synced);
    }

    fn call(&self, name: &'static str) -> Result<MutexGuard<'_, Platter>, StorageError> {
        let mut platter = self.platter();
        platter.calls.push(name);
        match platter.fails.take_if(|fails| *fails == name) {
            Some(_) => Err(StorageError::io(name, "the medium failed")),
            None => Ok(platter),
        }
    }
}

impl Storage for Disk {
    fn open(&self, _: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        let platter = self.platter();
        (0..).zip(&platter.records).skip(platter.trimmed).try_for_each(|(at, record)| visit(at, record))?;
        Ok(Box::new(self.clone()))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        unreachable!("a driver only opens its log")
    }

    fn remove(&self, _: &str) -> Result<(), StorageError> {
        unreachable!("a driver only opens its log")
    }
}

impl Log for Disk {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        let mut platter = self.call("append")?;
        platter.records.push(record.to_vec());
        Ok(platter.records.len() as u64 - 1)
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        self.call("sync").map(|mut platter| platter.synced = platter.records.len())
    }

    fn trim(&mut self, index: u64) -> Result<(), StorageError> {
        self.call("trim").map(|mut platter| platter.trimmed = index as usize)
    }
}
