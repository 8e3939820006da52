//! Files on a disk that a test can fill up or hang.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};

use entente::Storage;
use entente::io::FileStorage;
use entente::protocol::{Log, StorageError, Visitor};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Health {
    #[default]
    Sound,
    /// No write returns.
    Hung,
    /// Writes to the log with this name fail.
    Full(&'static str),
    /// Writes to the log with this name panic.
    Panics(&'static str),
}

/// Clones are the same disk.
#[derive(Clone, Default)]
pub(super) struct Disk(Arc<(Mutex<Health>, Condvar)>);

impl Disk {
    pub(super) fn set(&self, health: Health) {
        *self.0.0.lock().unwrap() = health;
        self.0.1.notify_all();
    }

    pub(super) fn mount(&self, directory: &Path) -> impl Storage + use<> {
        Mounted(self.clone(), FileStorage::open(directory).unwrap())
    }
}

struct Mounted(Disk, FileStorage);

impl Storage for Mounted {
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        Ok(Box::new(OpenLog { disk: self.0.clone(), name: name.into(), log: self.1.open(name, visit)? }))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        self.1.list()
    }

    fn remove(&self, name: &str) -> Result<(), StorageError> {
        self.1.remove(name)
    }
}

struct OpenLog {
    disk: Disk,
    name: String,
    log: Box<dyn Log>,
}

impl Log for OpenLog {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        let (health, changed) = &*self.disk.0;
        let health = *changed.wait_while(health.lock().unwrap(), |it| *it == Health::Hung).unwrap();
        match health {
            Health::Full(log) if log == self.name => {
                Err(StorageError::io("write", "no space left on device"))
            }
            Health::Panics(log) if log == self.name => panic!("the driver has a bug"),
            _ => self.log.append(record),
        }
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        self.log.sync()
    }

    fn trim(&mut self, index: u64) -> Result<(), StorageError> {
        self.log.trim(index)
    }
}
