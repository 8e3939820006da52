//! A disk in memory that fails as real ones do.

mod medium;
mod mount;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use entente_core::StorageError;
use fastrand::Rng;
use parking_lot::Mutex;

use self::medium::{Inode, Medium};
use self::mount::Mount;
use super::format::FIRST_FRAME;
use super::{FileStorage, MAX_SEGMENT};

const DIRECTORY: &str = "/simulated/data";

/// A disk in memory on which the real [`FileStorage`] runs, for testing what survives a crash.
/// Clones are the same disk. The same seed and the same calls give the same outcome.
///
/// It tracks what is durable and what is still pending, for each 512-byte sector and each directory
/// entry. At a power cut each pending entry is kept or lost, and each pending sector is kept, lost,
/// left as an earlier write had it, or torn, regardless of the order of the writes. It may also
/// garble or zero the whole of any sector of 512 to 4,096 bytes that was being written, including
/// the bytes that were synced before.
///
/// To try every moment, run a workload once and count its [`operations`](Self::operations), then
/// once for each of them:
///
/// ```
/// use entente_core::{Storage, StorageError};
/// use entente_io::SimulatedDisk;
///
/// fn work(disk: &SimulatedDisk, acknowledged: &mut u32) -> Result<(), StorageError> {
///     let mut log = disk.mount()?.open("notes", &mut |_, _| Ok(()))?;
///     for _ in 0..3 {
///         log.append(b"note")?;
///         log.sync()?;
///         *acknowledged += 1;
///     }
///     Ok(())
/// }
///
/// let dry_run = SimulatedDisk::new(0);
/// work(&dry_run, &mut 0)?;
/// for moment in 0..dry_run.operations() {
///     let (disk, mut acknowledged, mut found) = (SimulatedDisk::new(moment), 0, 0);
///     disk.cut_power_after(moment);
///     let _ = work(&disk, &mut acknowledged);
///     disk.mount()?.open("notes", &mut |_, _| Ok(found += 1))?;
///     assert!(found >= acknowledged);
/// }
/// # Ok::<(), StorageError>(())
/// ```
#[derive(Clone)]
pub struct SimulatedDisk {
    state: Arc<Mutex<DiskState>>,
}

struct DiskState {
    medium: Medium,
    rng: Rng,
    max_segment: u64,
    lock: Weak<()>,
    crashes: u64,
    operations: u64,
    syncs: u64,
    written: u64,
    /// This and the next two are the values of `operations`, `syncs` and `written` at which faults strike.
    crash_at: Option<(u64, Crash)>,
    failing_sync: Option<u64>,
    full_at: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Crash {
    Process,
    Power,
}

impl DiskState {
    fn crash(&mut self, crash: Crash) {
        self.crashes += 1;
        self.crash_at = None;
        self.lock = Weak::new();
        if crash == Crash::Power {
            self.medium.cut_power(&mut self.rng);
        }
    }
}

impl SimulatedDisk {
    /// An empty disk.
    pub fn new(seed: u64) -> Self {
        let state = DiskState {
            medium: Medium::default(),
            rng: Rng::with_seed(seed),
            max_segment: MAX_SEGMENT,
            lock: Weak::new(),
            crashes: 0,
            operations: 0,
            syncs: 0,
            written: 0,
            crash_at: None,
            failing_sync: None,
            full_at: u64::MAX,
        };
        Self { state: Arc::new(Mutex::new(state)) }
    }

    /// Limits each segment to this many bytes of records, so that a short test fills, trims and reuses them.
    #[must_use]
    pub fn segment_size(self, bytes: u64) -> Self {
        self.state.lock().max_segment = FIRST_FRAME.saturating_add(bytes);
        self
    }

    /// Opens the storage on this disk, as a starting process would. After a crash, the storage and
    /// logs from before it fail every call, and this works again.
    pub fn mount(&self) -> Result<FileStorage, StorageError> {
        let state = self.state.lock();
        let (mount, max_segment) =
            (Mount { state: self.state.clone(), incarnation: state.crashes }, state.max_segment);
        drop(state);
        FileStorage::on(Box::new(mount), DIRECTORY.into(), max_segment)
    }

    /// Cuts the power now. Like any crash, it cancels a crash that was planned.
    pub fn power_cut(&self) {
        self.state.lock().crash(Crash::Power);
    }

    /// Lets this many more operations succeed, and cuts the power during the next.
    pub fn cut_power_after(&self, operations: u64) {
        self.plan(operations, Crash::Power);
    }

    /// Kills the process now. What it wrote can still be read, and is still pending.
    pub fn kill(&self) {
        self.state.lock().crash(Crash::Process);
    }

    /// Lets this many more operations succeed, and kills the process during the next.
    pub fn kill_after(&self, operations: u64) {
        self.plan(operations, Crash::Process);
    }

    fn plan(&self, operations: u64, crash: Crash) {
        let mut state = self.state.lock();
        state.crash_at = Some((state.operations.saturating_add(operations), crash));
    }

    /// Lets this many more syncs succeed, and fails the next one only. As on Linux, some of the
    /// sectors that it should have written stay readable, but no later sync writes them.
    pub fn fail_sync_after(&self, syncs: u64) {
        let mut state = self.state.lock();
        state.failing_sync = state.syncs.checked_add(syncs);
    }

    /// Lets this many more bytes be written. The write that goes beyond is cut short and fails, as do all
    /// later ones. Overwriting counts, as it does on a copy-on-write file system.
    pub fn fill_after(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.full_at = state.written.saturating_add(bytes);
    }

    /// Cancels every planned fault, and makes room on a disk that is full.
    pub fn heal(&self) {
        let mut state = self.state.lock();
        (state.crash_at, state.failing_sync, state.full_at) = (None, None, u64::MAX);
    }

    /// How many operations have changed the disk: writes, syncs, creations, renames and removals.
    pub fn operations(&self) -> u64 {
        self.state.lock().operations
    }

    /// How many of the operations were syncs, of a file or of a directory.
    pub fn syncs(&self) -> u64 {
        self.state.lock().syncs
    }

    /// How many bytes have been written.
    pub fn bytes_written(&self) -> u64 {
        self.state.lock().written
    }

    /// How many power cuts and kills there have been.
    pub fn crashes(&self) -> u64 {
        self.state.lock().crashes
    }

    /// The name and the contents of each file, as a program would read them now.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let medium = &self.state.lock().medium;
        let files = medium.entries.iter().filter_map(|(path, inode)| match inode {
            Inode::File(file) => {
                Some((path.file_name()?.to_str()?.to_owned(), medium.files[file].bytes.clone()))
            }
            Inode::Directory => None,
        });
        files.collect()
    }

    /// Replaces a file, or with `None` removes it, to plant damage. It syncs the file and the
    /// directories, and counts as no operation.
    pub fn set_file(&self, name: &str, contents: Option<&[u8]>) {
        let medium = &mut self.state.lock().medium;
        let path = Path::new(DIRECTORY).join(name);
        if let Some(&inode) = medium.entries.get(&path) {
            medium.change(inode, Some(&path), None);
        }
        if let Some(bytes) = contents {
            let file = medium.create(&path);
            let contents = medium.files.entry(file).or_default();
            contents.write(0, bytes);
            contents.sync();
        }
        for directory in Path::new(DIRECTORY).ancestors() {
            if !medium.is_directory(directory) {
                medium.change(Inode::Directory, None, Some(directory));
            }
            medium.sync_directory(directory);
        }
    }
}

impl fmt::Debug for SimulatedDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedDisk").field("operations", &self.operations()).finish_non_exhaustive()
    }
}
