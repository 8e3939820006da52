//! The Raft log: in memory since the last snapshot, and made durable by the [`Journal`].

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::{io, mem};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::TypeConfigExt;
use openraft::{EntryPayload, LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;

use super::journal::{Journal, Record};
use super::types::{Entry, Identity, LogId, Snapshot, Types, Vote};
use crate::garbage::Garbage;
use crate::limits::{SLICE_PAUSE, Tuning};
use crate::state::{Command, chunks};

/// The entries in memory, and what else Raft keeps durably.
#[derive(Default)]
pub(super) struct Entries {
    pub(super) identity: Option<Identity>,
    pub(super) vote: Option<Vote>,
    pub(super) by_index: BTreeMap<u64, Stored>,
    /// The last entry that was dropped because a snapshot covers it.
    pub(super) purged: Option<LogId>,
    pub(super) committed: Option<LogId>,
    /// The memory of all the entries that it has ever had.
    appended: usize,
    is_writing_snapshot: bool,
    /// Whether it [must not grow](super::compaction) until that snapshot is written.
    is_full: bool,
}

pub(super) struct Stored {
    pub(super) entry: Entry,
    /// Its encoded size.
    size: usize,
    /// Where it would lie if the entries were laid end to end, each as long as the memory that it takes.
    extent: Range<u64>,
}

/// An estimate of the memory that an entry takes, given its encoded size. A small transaction takes ten times
/// that size, most of it in the nodes of B-trees.
fn memory_of(entry: &Entry, size: usize) -> usize {
    let EntryPayload::Normal(proposal) = &entry.payload else { return size };
    let overhead = |command: &Arc<Command>| match &**command {
        Command::Commit(_, it) | Command::Prepare(_, it) => {
            1280 + 128 * (it.writes.len() + it.reads.keys.len() + it.reads.spans.len())
        }
        _ => 256,
    };
    size + 512 + proposal.commands.iter().map(overhead).sum::<usize>()
}

impl Entries {
    pub(super) fn is_blank(&self) -> bool {
        self.by_index.is_empty() && self.purged.is_none()
    }

    pub(super) fn insert(&mut self, entry: Entry, size: usize) {
        let index = entry.log_id.index;
        let start = self.by_index.range(..index).next_back().map_or(0, |(_, before)| before.extent.end);
        let memory = memory_of(&entry, size);
        let extent = start..start + memory as u64;
        self.appended = self.appended.wrapping_add(memory);
        self.by_index.insert(index, Stored { entry, size, extent });
    }

    /// Takes out the entries up to `last`, and gives them.
    pub(super) fn purge(&mut self, last: LogId) -> BTreeMap<u64, Stored> {
        self.purged = self.purged.max(Some(last));
        let mut kept = self.by_index.split_off(&last.index);
        kept.remove(&last.index);
        mem::replace(&mut self.by_index, kept)
    }
}

/// Clones share the log.
#[derive(Clone)]
pub(crate) struct Log {
    entries: Arc<Mutex<Entries>>,
    pub(crate) journal: Journal,
    pub(crate) garbage: Garbage,
    pub(super) tuning: Tuning,
}

impl Log {
    pub(super) fn new(mut entries: Entries, identity: Identity, tuning: Tuning) -> Self {
        let journal = Journal::new(tuning.max_writing);
        if entries.identity.replace(identity).is_none() {
            journal.push(Record::Identity(identity));
        }
        Self { entries: Arc::new(Mutex::new(entries)), journal, garbage: Garbage::default(), tuning }
    }

    /// Whether it has never had an entry.
    pub(crate) fn is_blank(&self) -> bool {
        self.entries.lock().is_blank()
    }

    /// The term of the latest vote, whether or not that is durable yet.
    pub(super) fn term(&self) -> Option<u64> {
        self.entries.lock().vote.map(|vote| vote.leader_id.term)
    }

    /// Whether any entry after `last` has a roster.
    pub(crate) fn has_roster_after(&self, last: Option<LogId>) -> bool {
        self.entries.lock().by_index.range(last.next_index()..).any(|(_, stored)| {
            match &stored.entry.payload {
                EntryPayload::Normal(it) => {
                    it.commands.iter().any(|it| matches!(**it, Command::SetVoters(_)))
                }
                _ => false,
            }
        })
    }

    /// For each index, about how much memory the entries before it take.
    pub(super) fn memory_before<const N: usize>(&self, indexes: [u64; N]) -> [usize; N] {
        let entries = &self.entries.lock().by_index;
        let start = entries.first_key_value().map_or(0, |(_, first)| first.extent.start);
        let end = |index| entries.range(..index).next_back().map_or(start, |(_, last)| last.extent.end);
        indexes.map(|index| end(index).saturating_sub(start) as usize)
    }

    /// The index of the last entry that a snapshot covers, and that is not kept for followers who are a little
    /// behind.
    pub(super) fn last_unneeded(&self, snapshot: Option<LogId>) -> Option<u64> {
        let (entries, mut kept) = (self.entries.lock(), (0, 0));
        let is_one_too_many = |(_, it): &(&u64, &Stored)| {
            kept = (kept.0 + 1, kept.1 + it.extent.end - it.extent.start);
            kept.0 > self.tuning.spare_entries || kept.1 > self.tuning.spare_bytes() as u64
        };
        entries.by_index.range(..snapshot.next_index()).rev().find(is_one_too_many).map(|(index, _)| *index)
    }

    pub(super) fn is_writing_snapshot(&self) -> bool {
        self.entries.lock().is_writing_snapshot
    }

    pub(super) fn set_full(&self, is_full: bool) {
        self.entries.lock().is_full = is_full;
    }

    /// Whether it should take no more entries until the snapshot that is being written has ended.
    pub(crate) fn is_full(&self) -> bool {
        self.entries.lock().is_full
    }

    /// Makes a snapshot durable, after which no earlier record is needed.
    ///
    /// Each chunk waits for the last to be synced, so that commits are hardly delayed. But it keeps to at least twice
    /// the pace of the log, or a flood of commits would fill that long before it was done.
    pub(super) async fn write_snapshot(&self, snapshot: &Snapshot) {
        let appended_before = {
            let mut entries = self.entries.lock();
            entries.is_writing_snapshot = true;
            let after = entries.by_index.range(snapshot.meta.last_log_id.next_index()..);
            std::iter::once(Record::BeginSnapshot((&snapshot.meta).into()))
                .chain(entries.identity.map(Record::Identity))
                .chain(entries.vote.map(|vote| Record::Vote(vote.into())))
                .chain(after.map(|(_, stored)| Record::Entry((&stored.entry).into())))
                .for_each(|record| _ = self.journal.push(record));
            entries.appended
        };
        let mut written = 0;
        for pieces in chunks(snapshot.snapshot.pieces(), self.tuning.chunk) {
            written += self.journal.push(Record::Chunk(pieces));
            let grown = self.entries.lock().appended.wrapping_sub(appended_before);
            let is_behind = written / 2 < grown || self.is_full();
            match is_behind && !self.journal.is_backed_up() {
                true => Types::sleep(SLICE_PAUSE).await,
                false => self.journal.synced().await,
            }
        }
        self.journal.push(Record::EndSnapshot);
        self.journal.synced().await;
        let mut entries = self.entries.lock();
        (entries.is_writing_snapshot, entries.is_full) = (false, false);
    }

    /// The entries in a range, up to the one that takes them to `room` bytes.
    fn read(&self, range: (Bound<&u64>, Bound<&u64>), mut room: usize) -> Vec<Entry> {
        let entries = self.entries.lock();
        let from = entries.by_index.range((range.0, Bound::Unbounded));
        from.map_while(|(index, Stored { entry, size, .. })| {
            let fits = room > 0 && range.contains(index);
            room = room.saturating_sub(*size);
            fits.then(|| entry.clone())
        })
        .collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        Ok(self.read((range.start_bound(), range.end_bound()), usize::MAX))
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        Ok(self.read((Bound::Included(&start), Bound::Excluded(&end)), self.tuning.chunk))
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.entries.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let entries = self.entries.lock();
        let last = entries.by_index.last_key_value().map(|(_, last)| last.entry.log_id);
        Ok(LogState { last_purged_log_id: entries.purged, last_log_id: last.or(entries.purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.entries.lock().vote = Some(*vote);
        self.journal.push(Record::Vote((*vote).into()));
        self.journal.synced().await;
        Ok(())
    }

    /// With this, a restart applies the committed entries before it serves, so stale reads don't go back far.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.entries.lock().committed = committed;
        committed.into_iter().for_each(|id| self.journal.note_committed(id.into()));
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.entries.lock().committed)
    }

    async fn append<I>(&mut self, new: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let mut entries = self.entries.lock();
        for entry in new {
            let size = self.journal.push(Record::Entry((&entry).into()));
            entries.insert(entry, size);
        }
        self.journal.when_synced(callback);
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.entries.lock().by_index.split_off(&last.next_index());
        self.journal.push(Record::Truncate(last.next_index()));
        Ok(())
    }

    /// It writes nothing, since the snapshot that covers these entries has already replaced them on the disk.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let purged = self.entries.lock().purge(last);
        self.garbage.add(purged);
        Ok(())
    }
}
