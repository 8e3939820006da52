//! What a simulated disk holds, and what is left of that after a power cut.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::{Path, PathBuf};

use fastrand::Rng;

/// The smallest sector. Each power cut acts on physical sectors of one, two, four or eight of these.
const SECTOR: usize = 512;

/// What a directory entry names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Inode {
    Directory,
    File(u64),
}

/// One change to a directory, which a power cut keeps or loses whole. A rename has both paths.
struct Change {
    inode: Inode,
    from: Option<PathBuf>,
    to: Option<PathBuf>,
}

impl Change {
    fn apply(&self, entries: &mut BTreeMap<PathBuf, Inode>) {
        if let Some(from) = self.from.as_ref().filter(|&from| entries.get(from) == Some(&self.inode)) {
            entries.remove(from);
        }
        entries.extend(self.to.clone().map(|to| (to, self.inode)));
    }

    fn is_in(&self, directory: &Path) -> bool {
        self.from.iter().chain(&self.to).any(|path| path.parent() == Some(directory))
    }
}

#[derive(Default)]
pub(super) struct Medium {
    /// The entries as programs see them.
    pub(super) entries: BTreeMap<PathBuf, Inode>,
    durable_entries: BTreeMap<PathBuf, Inode>,
    pending: Vec<Change>,
    pub(super) files: BTreeMap<u64, Contents>,
    files_made: u64,
}

impl Medium {
    pub(super) fn change(&mut self, inode: Inode, from: Option<&Path>, to: Option<&Path>) {
        let change = Change { inode, from: from.map(Path::to_owned), to: to.map(Path::to_owned) };
        change.apply(&mut self.entries);
        self.pending.push(change);
    }

    pub(super) fn create(&mut self, path: &Path) -> u64 {
        self.files_made += 1;
        self.files.insert(self.files_made, Contents::default());
        self.change(Inode::File(self.files_made), None, Some(path));
        self.files_made
    }

    pub(super) fn sync_directory(&mut self, directory: &Path) {
        for change in self.pending.extract_if(.., |change| change.is_in(directory)) {
            change.apply(&mut self.durable_entries);
        }
        let pending = self.pending.iter().map(|change| &change.inode);
        let named: BTreeSet<_> = self.durable_entries.values().chain(pending).collect();
        self.files.retain(|&file, _| named.contains(&Inode::File(file)));
    }

    pub(super) fn cut_power(&mut self, rng: &mut Rng) {
        // Keeping everything or nothing finds different bugs from keeping half, so the odds vary.
        let mut odds = || [0.0, 0.2, 0.5, 0.5, 0.9, 1.0][rng.u8(..6) as usize];
        let (entry_odds, sector_odds) = (odds(), odds());
        // Half of the cuts ruin no sector, since a ruined one hides what was kept after it.
        let ruin_odds = [0.0, 0.0, 0.3, 1.0][rng.u8(..4) as usize];
        let physical_sector = SECTOR << rng.u8(..4);
        for change in self.pending.drain(..).filter(|_| rng.f64() < entry_odds) {
            change.apply(&mut self.durable_entries);
        }
        self.entries.clear();
        // A parent sorts before its children, which are lost with it.
        for (path, &inode) in &self.durable_entries {
            if path.parent().is_some_and(|parent| self.is_directory(parent)) {
                self.entries.insert(path.clone(), inode);
            }
        }
        self.durable_entries = self.entries.clone();
        for contents in self.files.values_mut() {
            let versions = contents.take_pending();
            let written: BTreeSet<_> = versions.keys().map(|start| start / physical_sector).collect();
            contents.settle(rng, versions, sector_odds);
            for sector in written {
                if rng.f64() < ruin_odds {
                    contents.ruin(rng, sector * physical_sector, physical_sector);
                }
            }
            contents.bytes.clone_from(&contents.durable);
        }
    }

    pub(super) fn is_directory(&self, path: &Path) -> bool {
        path.parent().is_none() || self.entries.get(path) == Some(&Inode::Directory)
    }
}

#[derive(Default)]
pub(super) struct Contents {
    /// The bytes as programs see them.
    pub(super) bytes: Vec<u8>,
    durable: Vec<u8>,
    /// For each write since the last sync, the offset of its first sector, and what its sectors held
    /// after it. The system may have put any one of a sector's versions on the disk.
    pending: Vec<(usize, Vec<u8>)>,
}

/// The versions of each pending sector, oldest first, by the sector's offset.
type Versions = BTreeMap<usize, Vec<Vec<u8>>>;

impl Contents {
    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let end = offset + bytes.len();
        if end > self.bytes.len() {
            set_len(&mut self.bytes, end);
        }
        self.bytes[offset..end].copy_from_slice(bytes);
        let sectors = offset / SECTOR * SECTOR..end.next_multiple_of(SECTOR).min(self.bytes.len());
        self.pending.push((sectors.start, self.bytes[sectors].to_vec()));
    }

    /// Makes durable the length and all that is pending.
    pub(super) fn sync(&mut self) {
        set_len(&mut self.durable, self.bytes.len());
        mem::take(&mut self.pending).into_iter().for_each(|(start, bytes)| self.persist(start, bytes.len()));
    }

    /// Makes durable the length and some of the pending sectors. The others are forgotten yet can still
    /// be read, as on Linux after a sync that failed.
    pub(super) fn fail_sync(&mut self, rng: &mut Rng) {
        set_len(&mut self.durable, self.bytes.len());
        self.take_pending().into_keys().filter(|_| rng.bool()).for_each(|start| self.persist(start, SECTOR));
    }

    fn persist(&mut self, start: usize, len: usize) {
        let range = start.min(self.bytes.len())..self.bytes.len().min(start + len);
        self.durable[range.clone()].copy_from_slice(&self.bytes[range]);
    }

    fn take_pending(&mut self) -> Versions {
        let mut versions = Versions::new();
        for (first, bytes) in mem::take(&mut self.pending) {
            for (start, sector) in (first..).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
                versions.entry(start).or_default().push(sector.to_vec());
            }
        }
        versions
    }

    /// Decides what reached the disk of each pending sector.
    fn settle(&mut self, rng: &mut Rng, pending: Versions, odds: f64) {
        if rng.f64() < odds {
            set_len(&mut self.durable, self.bytes.len());
        }
        for (start, versions) in pending {
            if rng.f64() >= odds || start >= self.durable.len() {
                continue;
            }
            let intact = rng.f64() < odds;
            let version = &versions[if intact { versions.len() - 1 } else { below(rng, versions.len()) }];
            let len = version.len().min(self.durable.len() - start);
            let kept = match rng.u8(..3) {
                0 if !intact => 0..below(rng, len),
                1 if !intact => below(rng, len)..len,
                _ => 0..len,
            };
            self.durable[start..][kept.clone()].copy_from_slice(&version[kept]);
        }
    }

    /// Zeroes or garbles the whole of a sector that was being written, including bytes that were synced before.
    fn ruin(&mut self, rng: &mut Rng, start: usize, len: usize) {
        let end = self.durable.len().min(start + len);
        let sector = &mut self.durable[start.min(end)..end];
        if rng.bool() { sector.fill(0) } else { sector.fill_with(|| rng.u8(..)) }
    }
}

/// Cuts `bytes` short or adds zeros. `Vec::resize` is many times slower in the builds that tests use.
pub(super) fn set_len(bytes: &mut Vec<u8>, len: usize) {
    bytes.truncate(len);
    bytes.append(&mut vec![0; len - bytes.len()]);
}

/// A random number below `bound`, which for a given seed is the same on 32-bit and 64-bit machines.
pub(super) fn below(rng: &mut Rng, bound: usize) -> usize {
    rng.u64(..bound as u64) as usize
}
