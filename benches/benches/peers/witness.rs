//! Memory that all workers share, in which the holders of one lock check on each other.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};
use memmap2::MmapRaw;

pub(crate) struct Witness(MmapRaw);

#[repr(C)]
struct Cells {
    inside: AtomicU64,
    last: AtomicU64,
    token: AtomicU64,
}

impl Witness {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(size_of::<Cells>() as u64)?;
        Ok(Self(MmapRaw::map_raw(&file)?))
    }

    #[expect(unsafe_code, reason = "atomics that span processes")]
    fn cells(&self) -> &Cells {
        // SAFETY: the mapping is page-aligned, long enough and lives as long as `self`. Any bits are a
        // valid `Cells`, and every process touches them through atomics alone.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The critical section of client `me`, which isn't 0. It fails if another is in it too, or if the
    /// token isn't the highest yet. It says whether the last holder was another.
    pub(crate) fn visit(&self, me: u64, token: Option<u64>, work: impl FnOnce()) -> Result<bool> {
        let Cells { inside, last, token: highest } = self.cells();
        ensure!(inside.swap(me, SeqCst) == 0, "two clients held one lock at once");
        ensure!(token.is_none_or(|token| highest.swap(token, SeqCst) < token), "a token didn't rise");
        let handed_over = last.swap(me, SeqCst) != me;
        work();
        ensure!(inside.swap(0, SeqCst) == me, "two clients held one lock at once");
        Ok(handed_over)
    }
}
