//! The file system that one process sees on a simulated disk.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::medium::{Contents, Inode, below, set_len};
use super::{Crash, DiskState};
use crate::file::system::{File, FileSystem, Lock, Mode};

#[derive(Clone)]
pub(super) struct Mount {
    pub(super) state: Arc<Mutex<DiskState>>,
    /// The number of crashes before this process began. After the next one, all its calls fail.
    pub(super) incarnation: u64,
}

impl Mount {
    fn state(&self) -> io::Result<MutexGuard<'_, DiskState>> {
        let state = self.state.lock();
        if state.crashes == self.incarnation { Ok(state) } else { Err(crashed()) }
    }

    /// Counts one operation that changes the disk. If the crash is due, `work` is told so, does as
    /// much as the dying process got done, and the call fails.
    fn operate<T>(&self, work: impl FnOnce(&mut DiskState, bool) -> io::Result<T>) -> io::Result<T> {
        let state = &mut *self.state()?;
        let crash = state.crash_at.take_if(|&mut (at, _)| at == state.operations).map(|(_, crash)| crash);
        state.operations += 1;
        let result = work(state, crash.is_some());
        crash.map_or(result, |crash: Crash| {
            state.crash(crash);
            Err(crashed())
        })
    }

    fn relink(&self, from: &Path, to: Option<&Path>) -> io::Result<()> {
        self.operate(|state, _| {
            let inode = *state.medium.entries.get(from).ok_or(ErrorKind::NotFound)?;
            state.medium.change(inode, Some(from), to);
            Ok(())
        })
    }
}

fn crashed() -> io::Error {
    io::Error::other("the simulated machine has crashed")
}

impl DiskState {
    fn count_sync(&mut self) -> io::Result<()> {
        let fails = self.failing_sync == Some(self.syncs);
        self.syncs += 1;
        if fails { Err(io::Error::other("the simulated disk failed a sync")) } else { Ok(()) }
    }

    fn contents(&mut self, file: u64) -> io::Result<&mut Contents> {
        Ok(self.medium.files.get_mut(&file).ok_or(ErrorKind::NotFound)?)
    }
}

impl FileSystem for Mount {
    fn is_dir(&self, path: &Path) -> bool {
        self.state().is_ok_and(|state| state.medium.is_directory(path))
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.operate(|state, _| {
            state.medium.change(Inode::Directory, None, Some(path));
            Ok(())
        })
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        self.operate(|state, dying| {
            state.count_sync()?;
            if !dying {
                state.medium.sync_directory(path);
            }
            Ok(())
        })
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let state = self.state()?;
        let children = state.medium.entries.keys().filter(|child| child.parent() == Some(path));
        Ok(children.filter_map(|child| Some(child.file_name()?.to_str()?.to_owned())).collect())
    }

    fn lock(&self, _: &Path) -> io::Result<Lock> {
        let mut state = self.state()?;
        if state.lock.strong_count() > 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let lock = Arc::new(());
        state.lock = Arc::downgrade(&lock);
        Ok(Box::new(lock))
    }

    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn File>> {
        let find = |state: &DiskState| match state.medium.entries.get(path) {
            Some(&Inode::File(file)) => Some(file),
            _ => None,
        };
        let file = match mode {
            Mode::Read | Mode::Write => find(&*self.state()?).ok_or(ErrorKind::NotFound)?,
            Mode::Create => self.operate(|state, _| {
                let file = find(state).unwrap_or_else(|| state.medium.create(path));
                state.contents(file)?.bytes.clear();
                Ok(file)
            })?,
        };
        Ok(Box::new(SimulatedFile { mount: self.clone(), file }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.relink(from, Some(to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.relink(path, None)
    }

    fn random(&self) -> u64 {
        self.state().map_or(0, |mut state| state.rng.u64(..))
    }
}

struct SimulatedFile {
    mount: Mount,
    file: u64,
}

impl File for SimulatedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.mount.state()?.contents(self.file)?.bytes.len() as u64)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.mount.operate(|state, _| {
            set_len(&mut state.contents(self.file)?.bytes, len as usize);
            Ok(())
        })
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut state = self.mount.state()?;
        let found = state.contents(self.file)?.bytes.get(offset as usize..offset as usize + bytes.len());
        bytes.copy_from_slice(found.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.mount.operate(|state, dying| {
            let tried =
                if dying && state.rng.bool() { below(&mut state.rng, bytes.len() + 1) } else { bytes.len() };
            let taken = (tried as u64).min(state.full_at - state.written);
            state.written += taken;
            state.contents(self.file)?.write(offset as usize, &bytes[..taken as usize]);
            if taken < bytes.len() as u64 { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.mount.operate(|state, dying| {
            let result = state.count_sync();
            if !dying {
                let mut rng = state.rng.fork();
                let contents = state.contents(self.file)?;
                if result.is_ok() { contents.sync() } else { contents.fail_sync(&mut rng) }
            }
            result
        })
    }
}
