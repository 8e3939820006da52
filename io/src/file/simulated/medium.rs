//! What a simulated disk holds, and what of it a power cut leaves.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::{Path, PathBuf};

use fastrand::Rng;

const SECTOR: usize = 512;

/// What a directory entry names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Node {
    Directory,
    File(u64),
}

/// One change to a directory, which a power cut keeps or loses whole. A rename has both paths.
struct Change {
    node: Node,
    from: Option<PathBuf>,
    to: Option<PathBuf>,
}

impl Change {
    fn apply(&self, entries: &mut BTreeMap<PathBuf, Node>) {
        if let Some(from) = self.from.as_ref().filter(|&from| entries.get(from) == Some(&self.node)) {
            entries.remove(from);
        }
        entries.extend(self.to.clone().map(|to| (to, self.node)));
    }

    fn is_in(&self, directory: &Path) -> bool {
        self.from.iter().chain(&self.to).any(|path| path.parent() == Some(directory))
    }
}

#[derive(Default)]
pub(super) struct Medium {
    /// The entries as programs see them.
    pub(super) entries: BTreeMap<PathBuf, Node>,
    durable_entries: BTreeMap<PathBuf, Node>,
    pending: Vec<Change>,
    pub(super) files: BTreeMap<u64, Contents>,
    files_made: u64,
}

impl Medium {
    pub(super) fn change(&mut self, node: Node, from: Option<&Path>, to: Option<&Path>) {
        let change = Change { node, from: from.map(Path::to_owned), to: to.map(Path::to_owned) };
        change.apply(&mut self.entries);
        self.pending.push(change);
    }

    pub(super) fn create(&mut self, path: &Path) -> u64 {
        self.files_made += 1;
        self.files.insert(self.files_made, Contents::default());
        self.change(Node::File(self.files_made), None, Some(path));
        self.files_made
    }

    pub(super) fn sync_directory(&mut self, directory: &Path) {
        for change in self.pending.extract_if(.., |change| change.is_in(directory)) {
            change.apply(&mut self.durable_entries);
        }
        let pending = self.pending.iter().map(|change| &change.node);
        let named: BTreeSet<_> = self.durable_entries.values().chain(pending).collect();
        self.files.retain(|&file, _| named.contains(&Node::File(file)));
    }

    pub(super) fn cut_power(&mut self, rng: &mut Rng) {
        // The extremes find other bugs than an even mix does.
        let mut odds = || [0.0, 0.2, 0.5, 0.5, 0.9, 1.0][rng.u8(..6) as usize];
        let (entry_odds, sector_odds) = (odds(), odds());
        for change in self.pending.drain(..).filter(|_| rng.f64() < entry_odds) {
            change.apply(&mut self.durable_entries);
        }
        self.entries.clear();
        // A parent sorts before its children, which are lost with it.
        for (path, &node) in &self.durable_entries {
            if path.parent().is_some_and(|parent| self.is_directory(parent)) {
                self.entries.insert(path.clone(), node);
            }
        }
        self.durable_entries = self.entries.clone();
        self.files.values_mut().for_each(|contents| contents.cut_power(rng, sector_odds));
    }

    pub(super) fn is_directory(&self, path: &Path) -> bool {
        path.parent().is_none() || self.entries.get(path) == Some(&Node::Directory)
    }
}

#[derive(Default)]
pub(super) struct Contents {
    /// The bytes as programs see them.
    pub(super) bytes: Vec<u8>,
    durable: Vec<u8>,
    /// For each sector written since the last sync, what it held after each write. The system may
    /// have put any one of these on the disk.
    pending: BTreeMap<usize, Vec<Vec<u8>>>,
}

impl Contents {
    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let end = offset + bytes.len();
        self.bytes.resize(self.bytes.len().max(end), 0);
        self.bytes[offset..end].copy_from_slice(bytes);
        for start in (offset / SECTOR * SECTOR..end).step_by(SECTOR) {
            let sector = &self.bytes[start..self.bytes.len().min(start + SECTOR)];
            self.pending.entry(start).or_default().push(sector.to_vec());
        }
    }

    /// Makes durable the length, and those pending sectors that `reaches_disk` picks. The others are
    /// forgotten yet can still be read, as on Linux after a sync that failed.
    pub(super) fn sync(&mut self, mut reaches_disk: impl FnMut() -> bool) {
        self.durable.resize(self.bytes.len(), 0);
        for start in mem::take(&mut self.pending).into_keys().filter(|_| reaches_disk()) {
            let sector = start.min(self.bytes.len())..self.bytes.len().min(start + SECTOR);
            self.durable[sector.clone()].copy_from_slice(&self.bytes[sector]);
        }
    }

    fn cut_power(&mut self, rng: &mut Rng, odds: f64) {
        if rng.f64() < odds {
            self.durable.resize(self.bytes.len(), 0);
        }
        for (start, versions) in mem::take(&mut self.pending) {
            if rng.f64() >= odds || start >= self.durable.len() {
                continue;
            }
            let gentle = rng.f64() < odds;
            let version = &versions[if gentle { versions.len() - 1 } else { below(rng, versions.len()) }];
            let len = version.len().min(self.durable.len() - start);
            let kept = match rng.u8(..3) {
                0 if !gentle => 0..below(rng, len),
                1 if !gentle => below(rng, len)..len,
                _ => 0..len,
            };
            self.durable[start..][kept.clone()].copy_from_slice(&version[kept]);
        }
        self.bytes.clone_from(&self.durable);
    }
}

/// The same on 32-bit and 64-bit machines.
pub(super) fn below(rng: &mut Rng, bound: usize) -> usize {
    rng.u64(..bound as u64) as usize
}
