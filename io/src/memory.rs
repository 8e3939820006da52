//! Logs that live in memory.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use entente_core::{Log, Storage, StorageError, Visitor};
use parking_lot::{Mutex, MutexGuard};

use crate::rules;

/// [`Storage`] in memory, for tests and first tries. It is gone when the process ends.
///
/// Clones share their logs, so a test can stop a node and start another on the same storage. It
/// knows which records were synced, and [`power_cut`](Self::power_cut) drops the rest.
///
/// ```
/// use entente_core::Storage;
/// use entente_io::MemoryStorage;
///
/// let storage = MemoryStorage::new();
/// let mut log = storage.open("notes", &mut |_, _| Ok(()))?;
/// log.append(b"kept")?;
/// log.sync()?;
/// log.append(b"lost")?;
/// storage.power_cut();
///
/// let mut found = Vec::new();
/// storage.open("notes", &mut |_, record| Ok(found.push(record.to_vec())))?;
/// assert_eq!(found, [b"kept"]);
/// # Ok::<(), entente_core::StorageError>(())
/// ```
#[derive(Clone, Default)]
pub struct MemoryStorage {
    logs: Arc<Mutex<BTreeMap<String, Arc<Mutex<Records>>>>>,
}

#[derive(Default)]
struct Records {
    kept: VecDeque<Arc<[u8]>>,
    /// The index of the first record in `kept`.
    first: u64,
    /// The index of the first record that isn't synced.
    synced: u64,
    open: bool,
    /// How many power cuts there have been. A log that was opened before the latest one fails every call.
    power_cuts: u64,
}

impl Records {
    fn next(&self) -> u64 {
        self.first + self.kept.len() as u64
    }
}

impl MemoryStorage {
    /// Storage with no logs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Drops every record that wasn't synced. Logs that are open fail from now on, as if their
    /// process had died, and can be opened anew.
    pub fn power_cut(&self) {
        let logs = self.logs.lock();
        // All are locked before any is cut, so that the cut falls at one instant in every log.
        let mut logs: Vec<_> = logs.values().map(|records| records.lock()).collect();
        for records in &mut logs {
            let synced = (records.synced - records.first) as usize;
            records.kept.truncate(synced);
            records.open = false;
            records.power_cuts += 1;
        }
    }
}

impl Storage for MemoryStorage {
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        rules::check_name(name)?;
        let (log, first, kept) = {
            let mut logs = self.logs.lock();
            let shared = logs.entry(name.to_owned()).or_default();
            let mut records = shared.lock();
            if std::mem::replace(&mut records.open, true) {
                return Err(rules::in_use(name));
            }
            records.synced = records.next();
            let log =
                MemoryLog { name: name.into(), records: shared.clone(), power_cuts: records.power_cuts };
            (log, records.first, records.kept.clone())
        };
        (first..).zip(kept).try_for_each(|(index, record)| visit(index, &record))?;
        Ok(Box::new(log))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        Ok(self.logs.lock().keys().cloned().collect())
    }

    fn remove(&self, name: &str) -> Result<(), StorageError> {
        rules::check_name(name)?;
        let mut logs = self.logs.lock();
        if logs.get(name).is_some_and(|records| records.lock().open) {
            return Err(rules::in_use(name));
        }
        logs.remove(name);
        Ok(())
    }
}

impl fmt::Debug for MemoryStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStorage").field("logs", &self.logs.lock().keys()).finish()
    }
}

struct MemoryLog {
    name: Box<str>,
    records: Arc<Mutex<Records>>,
    power_cuts: u64,
}

impl MemoryLog {
    fn records(&self) -> Result<MutexGuard<'_, Records>, StorageError> {
        let records = self.records.lock();
        if records.power_cuts != self.power_cuts {
            return Err(StorageError::io(format!("write log `{}`", self.name), "the power was cut"));
        }
        Ok(records)
    }
}

impl Log for MemoryLog {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        rules::check_record(&self.name, record)?;
        let record = record.into();
        let mut records = self.records()?;
        records.kept.push_back(record);
        Ok(records.next() - 1)
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        let mut records = self.records()?;
        records.synced = records.next();
        Ok(())
    }

    fn trim(&mut self, index: u64) -> Result<(), StorageError> {
        let mut records = self.records()?;
        let dropped = index.min(records.synced).saturating_sub(records.first);
        records.kept.drain(..dropped as usize);
        records.first += dropped;
        Ok(())
    }
}

impl Drop for MemoryLog {
    fn drop(&mut self) {
        if let Ok(mut records) = self.records() {
            records.open = false;
        }
    }
}
