//! Durable state: named, append-only logs of records.

use std::error::Error;
use std::sync::Arc;

/// The largest record that Entente appends, and so that a [`Log`] must take: 64 MiB.
pub const MAX_RECORD: usize = 64 << 20;

/// Is shown each record of a log with its index. An error from it ends the reading.
pub type Visitor<'a> = dyn FnMut(u64, &[u8]) -> Result<(), StorageError> + 'a;

/// A set of named, append-only logs that belong to one node.
///
/// A name is 1 to 64 of the characters `a-z`, `0-9` and `-`. Each log has at most one [`Log`] open
/// at a time, but different logs are used from different threads at once, and one must not hold up
/// another for long.
pub trait Storage: Send + Sync + 'static {
    /// Opens a log for appending, after showing `visit` its records, oldest first. A log that
    /// doesn't exist is created empty, and its first record gets index 0.
    ///
    /// The records shown have consecutive indexes. They include every one that was synced and not
    /// trimmed, then perhaps some that were appended later. All that were shown are durable when
    /// this returns. If a synced record is damaged or missing, it fails and changes nothing.
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError>;

    /// The names of the logs that exist, in any order.
    fn list(&self) -> Result<Vec<String>, StorageError>;

    /// Removes a log that isn't open, if it exists. A crash leaves it whole or gone.
    fn remove(&self, name: &str) -> Result<(), StorageError>;
}

/// One open log. After any error Entente makes no more calls to it.
pub trait Log: Send + 'static {
    /// Adds a record and returns its index, which is one more than the last. The record is kept
    /// whole or not at all. It should now survive the process, but need not survive a power cut.
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError>;

    /// Returns once every record appended so far would survive a power cut. That includes a cut
    /// during a later write, which may ruin the whole of each sector that it touches.
    fn sync(&mut self) -> Result<(), StorageError>;

    /// Says that the records below `index` are no longer needed. Any number of the oldest of them
    /// may be dropped, now or later. The record at `index` exists and has been synced.
    fn trim(&mut self, index: u64) -> Result<(), StorageError>;
}

impl<S: Storage + ?Sized> Storage for Arc<S> {
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        (**self).open(name, visit)
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        (**self).list()
    }

    fn remove(&self, name: &str) -> Result<(), StorageError> {
        (**self).remove(name)
    }
}

/// Why storage could not be read or written.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StorageError {
    /// The medium failed.
    #[error("could not {action}: {cause}")]
    Io {
        /// What was being done, and to what.
        action: String,
        /// What the medium said.
        cause: Arc<dyn Error + Send + Sync>,
    },
    /// Bytes that were synced are wrong or gone. Nothing was changed.
    #[error("{file} is damaged at offset {offset}: {reason}")]
    Damaged {
        /// The file.
        file: String,
        /// Where in the file, in bytes.
        offset: u64,
        /// What is wrong there.
        reason: String,
    },
    /// A log is intact as bytes, but its records are not what they should be. Nothing was changed.
    #[error("log `{log}` can't be used at record {index}: {reason}")]
    Unreadable {
        /// The log's name.
        log: String,
        /// The record's index.
        index: u64,
        /// What is wrong with it.
        reason: String,
    },
    /// Another process, or another part of this one, has it open.
    #[error("{what} is in use; stop its other user, or give each node a directory of its own")]
    InUse {
        /// The directory or the log.
        what: String,
    },
    /// It was written by a later release.
    #[error("{what} has format version {found}, and this release reads up to {supported}; upgrade")]
    NewerFormat {
        /// The file or the log.
        what: String,
        /// The version that it carries.
        found: u32,
        /// The highest version known here.
        supported: u32,
    },
    /// The call broke a rule of [`Storage`] or [`Log`], such as a limit. Nothing was changed.
    #[error("{0}")]
    Refused(String),
}

impl StorageError {
    /// A failure of the medium. `action` completes "could not ...".
    pub fn io(action: impl Into<String>, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Io { action: action.into(), cause: cause.into().into() }
    }
}
