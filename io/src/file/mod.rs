//! Logs in files.
//!
//! A log is a *head*, a small file that is only ever replaced whole, and the *segments* that it
//! lists. A segment gets its full length when it is made, and records overwrite it from the front.
//! A sync then has no metadata to write, which halves its cost, but the end of the file no longer
//! tells where the log ends. Two things do:
//!
//! - Each record carries a random *stamp*, drawn anew and put in the head whenever writing starts in
//!   a segment. Whatever else lies in the file has another stamp.
//! - After each sync a *mark* is appended. A bad record before a mark was durable once, so it is
//!   damage. One with no mark after it is an append that a crash cut short.
//!
//! A power cut may ruin the whole of a sector that is being written. So nothing here ever writes to a
//! block that holds the only durable copy of a synced record. `tail.rs` says how appends avoid it;
//! heads, and the segment that recovery repairs, are written as new files and renamed into place.

mod directory;
mod format;
mod log;
mod scan;
#[cfg(feature = "simulated-disk")]
pub(crate) mod simulated;
mod system;
mod tail;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use entente_core::{Log, Storage, StorageError, Visitor};

use self::directory::{Directory, LogFiles};
use self::log::FileLog;
use self::system::{FileSystem, Os};

/// Segments grow to this size. A longer record gets a segment to itself.
const MAX_SEGMENT: u64 = 8 << 20;

/// [`Storage`] in a directory, which is locked until this, its clones and its logs are dropped.
///
/// An append is one write, and a sync is one `fdatasync`. After a crash, records that were not
/// synced may be dropped. Synced ones are kept even if a power cut ruins the sectors that were being
/// written. If a synced record is damaged or missing, opening the log fails with an error that names the
/// file and the offset, and the files are left as they are.
///
/// After a failed write or sync, a log fails every call until it
/// is opened anew. Dropping a log syncs it. Other files in the directory are left alone.
///
/// ```
/// use entente_core::Storage;
/// use entente_io::FileStorage;
///
/// # let temporary = tempfile::tempdir().unwrap();
/// # let directory = temporary.path();
/// let storage = FileStorage::open(directory)?;
/// let mut log = storage.open("notes", &mut |index, record| Ok(println!("{index}: {record:?}")))?;
/// log.append(b"hello")?;
/// log.sync()?;
/// # Ok::<(), entente_core::StorageError>(())
/// ```
#[derive(Clone)]
pub struct FileStorage {
    directory: Arc<Directory>,
}

impl FileStorage {
    /// Opens and locks a directory, after creating it and its parents if they don't exist.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, StorageError> {
        Self::on(Box::new(Os), absolute(directory.as_ref())?, MAX_SEGMENT)
    }

    /// Opens a directory to look at its logs, with no lock and no change to any file.
    ///
    /// [`Storage::open`] shows a log's records, including those that aren't synced yet, and checks
    /// them as recovery would. Every call that would write fails. A node may be running meanwhile;
    /// if it trims the part being read, the error is [`StorageError::InUse`].
    pub fn open_read_only(directory: impl AsRef<Path>) -> Result<Self, StorageError> {
        let directory = Directory::read_only(Box::new(Os), absolute(directory.as_ref())?);
        directory.contents()?;
        Ok(Self { directory: Arc::new(directory) })
    }

    fn on(system: Box<dyn FileSystem>, path: PathBuf, max_segment: u64) -> Result<Self, StorageError> {
        let directory = Arc::new(Directory::lock(system, path, max_segment)?);
        for (log, leftovers) in directory.contents()?.into_iter().filter(|(_, parts)| !parts.is_a_log()) {
            directory.claim(&log)?.remove_all(leftovers)?;
        }
        Ok(Self { directory })
    }
}

/// Makes the path absolute, since the process may change its working directory later.
fn absolute(path: &Path) -> Result<PathBuf, StorageError> {
    std::path::absolute(path).map_err(|cause| StorageError::io(format!("use {path:?} as a directory"), cause))
}

impl Storage for FileStorage {
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        let files = self.directory.claim(name)?;
        if self.directory.is_read_only() {
            read(&files, visit)?;
            return Ok(Box::new(ReadOnly));
        }
        Ok(Box::new(FileLog::open(files, visit)?))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        let logs = self.directory.contents()?.into_iter().filter(|(_, parts)| parts.is_a_log());
        Ok(logs.map(|(name, _)| name).collect())
    }

    fn remove(&self, name: &str) -> Result<(), StorageError> {
        if self.directory.is_read_only() {
            return ReadOnly::refuse();
        }
        let files = self.directory.claim(name)?;
        files.remove_all(files.parts()?)
    }
}

impl fmt::Debug for FileStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileStorage").field(&self.directory.path).finish()
    }
}

/// Reads a log that somebody else may be writing.
fn read(files: &LogFiles, visit: &mut Visitor<'_>) -> Result<(), StorageError> {
    if !files.parts()?.is_a_log() {
        let directory = files.directory.path.display();
        return Err(StorageError::Refused(format!("there is no log `{}` in {directory}", files.log)));
    }
    let head = files.read_head()?;
    match scan::scan(files, &head, visit) {
        Err(StorageError::Damaged { .. }) if !files.read_head().is_ok_and(|now| now == head) => {
            Err(crate::rules::in_use(&files.log))
        }
        result => result.map(drop),
    }
}

struct ReadOnly;

impl ReadOnly {
    fn refuse<T>() -> Result<T, StorageError> {
        Err(StorageError::Refused("the storage was opened read-only".into()))
    }
}

impl Log for ReadOnly {
    fn append(&mut self, _: &[u8]) -> Result<u64, StorageError> {
        Self::refuse()
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        Self::refuse()
    }

    fn trim(&mut self, _: u64) -> Result<(), StorageError> {
        Self::refuse()
    }
}
