//! The directory: its lock, its logs' files, and errors that name them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use entente_core::StorageError;
use parking_lot::Mutex;

use super::format::{HEAD_MAGIC, Head, PREAMBLE, Part, VERSION};
use super::system::{File, FileSystem, Lock, Mode};
use crate::rules;

fn failed<'a>(verb: &'a str, path: &'a Path) -> impl FnOnce(io::Error) -> StorageError + 'a {
    move |cause| StorageError::io(format!("{verb} {}", path.display()), cause)
}

fn damaged(path: &Path, offset: u64, reason: impl Into<String>) -> StorageError {
    StorageError::Damaged { file: path.display().to_string(), offset, reason: reason.into() }
}

pub(super) struct Directory {
    system: Box<dyn FileSystem>,
    pub(super) path: PathBuf,
    pub(super) max_segment: u64,
    /// It is `None` if the directory was opened read-only.
    lock: Option<Lock>,
    /// The logs that are open, or are being removed.
    claimed: Mutex<BTreeSet<String>>,
}

impl Directory {
    pub(super) fn read_only(system: Box<dyn FileSystem>, path: PathBuf) -> Self {
        Self { system, path, max_segment: 0, lock: None, claimed: Mutex::default() }
    }

    /// Creates the directory if need be, and locks it.
    pub(super) fn lock(
        system: Box<dyn FileSystem>,
        path: PathBuf,
        max_segment: u64,
    ) -> Result<Self, StorageError> {
        create_durably(&*system, &path)?;
        let lock = system.lock(&path.join("entente.lock")).map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => {
                StorageError::InUse { what: format!("directory {}", path.display()) }
            }
            _ => failed("lock directory", &path)(cause),
        })?;
        let directory = Self { max_segment, lock: Some(lock), ..Self::read_only(system, path) };
        // A killed process may have left unsynced entries. Once we have seen them, no power cut may undo them.
        directory.sync()?;
        Ok(directory)
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.lock.is_none()
    }

    fn sync(&self) -> Result<(), StorageError> {
        self.system.sync_dir(&self.path).map_err(failed("sync directory", &self.path))
    }

    /// Lists the files that belong to logs, by the name of the log.
    pub(super) fn contents(&self) -> Result<BTreeMap<String, Parts>, StorageError> {
        let mut logs = BTreeMap::<String, Parts>::new();
        let names = self.system.list(&self.path).map_err(failed("list directory", &self.path))?;
        for (log, part) in names.iter().filter_map(|name| Part::parse(name)) {
            logs.entry(log.to_owned()).or_default().0.push(part);
        }
        Ok(logs)
    }

    /// Takes exclusive use of one log's files, and fails if they are in use.
    pub(super) fn claim(self: &Arc<Self>, log: &str) -> Result<LogFiles, StorageError> {
        rules::check_name(log)?;
        if !self.claimed.lock().insert(log.to_owned()) {
            return Err(rules::in_use(log));
        }
        Ok(LogFiles { directory: self.clone(), log: log.to_owned() })
    }
}

/// Creates a directory and its parents, each durable before the next.
fn create_durably(system: &dyn FileSystem, path: &Path) -> Result<(), StorageError> {
    let Some(parent) = path.parent() else { return Ok(()) };
    if system.is_dir(path) {
        // A killed process may have made it and not synced it. If somebody else made it, we may not
        // be allowed to open the parent, and there is no need to.
        let _ = system.sync_dir(parent);
        return Ok(());
    }
    create_durably(system, parent)?;
    match system.create_dir(path) {
        // Nodes that start together race to make a common parent.
        Err(cause) if !system.is_dir(path) => Err(failed("create directory", path)(cause)),
        _ => system.sync_dir(parent).map_err(failed("sync directory", parent)),
    }
}

/// The files that one log has.
#[derive(Default)]
pub(super) struct Parts(pub(super) Vec<Part>);

impl Parts {
    /// Whether these files are a log, and not the leftovers of one that was removed or never finished.
    /// Segments with neither head nor tombstone count as a log that has lost its head: it exists, and
    /// opening it fails.
    pub(super) fn is_a_log(&self) -> bool {
        let segments = self.0.iter().any(|part| matches!(part, Part::Segment(_)));
        self.0.contains(&Part::Head) || segments && !self.0.contains(&Part::Tombstone)
    }
}

/// Exclusive use of one log's files. The directory stays locked for as long as this exists.
pub(super) struct LogFiles {
    pub(super) directory: Arc<Directory>,
    pub(super) log: String,
}

impl LogFiles {
    fn path(&self, part: Part) -> PathBuf {
        self.directory.path.join(part.file_name(&self.log))
    }

    pub(super) fn parts(&self) -> Result<Parts, StorageError> {
        Ok(self.directory.contents()?.remove(&self.log).unwrap_or_default())
    }

    /// A random number for a stamp or a salt. It is never zero, which in a head means that there is no
    /// stamp.
    pub(super) fn random(&self) -> u64 {
        self.directory.system.random().max(1)
    }

    pub(super) fn open(&self, part: Part, mode: Mode) -> Result<OpenFile, StorageError> {
        let path = self.path(part);
        match self.directory.system.open(&path, mode) {
            Ok(file) => Ok(OpenFile { file, path }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && mode == Mode::Read => {
                Err(damaged(&path, 0, format!("the file is missing, and log `{}` needs it", self.log)))
            }
            Err(cause) => Err(failed("open", &path)(cause)),
        }
    }

    /// Makes a file of `size` bytes that begins with `contents`, and syncs it. With `fill` the rest is
    /// written as zeros, and without it is left as a hole.
    pub(super) fn create(
        &self,
        part: Part,
        contents: &[u8],
        size: u64,
        fill: bool,
    ) -> Result<OpenFile, StorageError> {
        static ZEROS: [u8; 16 << 10] = [0; _];

        let file = self.open(part, Mode::Create)?;
        // The file has its full length from the start, even if as a hole, so a shorter one is always
        // damage.
        file.set_len(size)?;
        for offset in (0..if fill { size } else { 0 }).step_by(ZEROS.len()).skip(contents.len() / ZEROS.len())
        {
            file.write_at(offset, &ZEROS[..ZEROS.len().min((size - offset) as usize)])?;
        }
        file.write_at(0, contents)?;
        file.sync()?;
        Ok(file)
    }

    pub(super) fn rename(&self, from: Part, to: Part) -> Result<(), StorageError> {
        let from = self.path(from);
        self.directory.system.rename(&from, &self.path(to)).map_err(failed("rename", &from))
    }

    pub(super) fn remove(&self, part: Part) -> Result<(), StorageError> {
        let path = self.path(part);
        match self.directory.system.remove(&path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(failed("remove", &path)(cause)),
            _ => Ok(()),
        }
    }

    pub(super) fn sync_directory(&self) -> Result<(), StorageError> {
        self.directory.sync()
    }

    pub(super) fn read_head(&self) -> Result<Head, StorageError> {
        let file = self.open(Part::Head, Mode::Read)?;
        let version = file.version(HEAD_MAGIC)?;
        let mut bytes = vec![0; file.len()?.min(Head::MAX_LEN) as usize];
        file.read_at(0, &mut bytes)?;
        Head::decode(&bytes, version).ok_or_else(|| file.damaged(0, "its contents fail their check"))
    }

    /// Replaces the head, durably and in one step.
    pub(super) fn write_head(&self, head: &Head) -> Result<(), StorageError> {
        let file = self.open(Part::NewHead, Mode::Create)?;
        file.write_at(0, &head.encode())?;
        file.sync()?;
        drop(file);
        self.rename(Part::NewHead, Part::Head)?;
        self.sync_directory()
    }

    /// Removes the log, or what is left of it. The tombstone comes first and goes last, so that
    /// segments without a head always mean damage.
    pub(super) fn remove_all(&self, Parts(parts): Parts) -> Result<(), StorageError> {
        if parts.is_empty() {
            return Ok(());
        } else if parts.contains(&Part::Head) {
            self.rename(Part::Head, Part::Tombstone)?;
        } else if !parts.contains(&Part::Tombstone) {
            self.open(Part::Tombstone, Mode::Create)?;
        }
        self.sync_directory()?;
        parts.into_iter().filter(|&part| part != Part::Tombstone).try_for_each(|part| self.remove(part))?;
        self.sync_directory()?;
        self.remove(Part::Tombstone)
    }
}

impl Drop for LogFiles {
    fn drop(&mut self) {
        self.directory.claimed.lock().remove(&self.log);
    }
}

/// A file whose errors name it.
pub(super) struct OpenFile {
    file: Box<dyn File>,
    path: PathBuf,
}

impl OpenFile {
    pub(super) fn len(&self) -> Result<u64, StorageError> {
        self.file.len().map_err(failed("read", &self.path))
    }

    pub(super) fn set_len(&self, len: u64) -> Result<(), StorageError> {
        self.file.set_len(len).map_err(failed("extend", &self.path))
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), StorageError> {
        self.file.read_at(offset, bytes).map_err(failed("read", &self.path))
    }

    pub(super) fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), StorageError> {
        self.file.write_at(offset, bytes).map_err(failed("write", &self.path))
    }

    pub(super) fn sync(&self) -> Result<(), StorageError> {
        self.file.sync().map_err(failed("sync", &self.path))
    }

    pub(super) fn damaged(&self, offset: u64, reason: impl Into<String>) -> StorageError {
        damaged(&self.path, offset, reason)
    }

    /// Checks the preamble, and returns the version in it.
    pub(super) fn version(&self, magic: &[u8; 8]) -> Result<u32, StorageError> {
        let len = self.len()?;
        if len < PREAMBLE as u64 {
            return Err(self.damaged(len, "the file has been cut short"));
        }
        let mut bytes = [0; PREAMBLE];
        self.read_at(0, &mut bytes)?;
        let [their_magic @ .., a, b, c, d] = bytes;
        let found = u32::from_le_bytes([a, b, c, d]);
        if their_magic == *magic && found > VERSION {
            let what = self.path.display().to_string();
            Err(StorageError::NewerFormat { what, found, supported: VERSION })
        } else if their_magic != *magic || found == 0 {
            Err(self.damaged(0, "it doesn't begin as Entente's files do"))
        } else {
            Ok(found)
        }
    }
}
