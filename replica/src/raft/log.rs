//! The Raft log: in memory since the last snapshot, and made durable by the [`Journal`].

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::{io, mem};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;

use super::journal::{Journal, Record};
use super::types::{Entry, Identity, LogId, Snapshot, Types, Vote};
use crate::garbage::Garbage;
use crate::limits::Tuning;
use crate::state::{Command, chunks};

/// The entries in memory, and what else Raft keeps durably.
#[derive(Default)]
pub(super) struct Entries {
    pub(super) identity: Option<Identity>,
    pub(super) vote: Option<Vote>,
    /// Each entry with its encoded size.
    pub(super) by_index: BTreeMap<u64, (Entry, usize)>,
    /// The last entry that was dropped because a snapshot covers it.
    pub(super) purged: Option<LogId>,
    pub(super) committed: Option<LogId>,
    pub(super) grown: Growth,
    /// The bytes that the last snapshot takes on the disk.
    pub(super) snapshot_size: usize,
}

/// The bytes that were appended since the last snapshot began.
#[derive(Default)]
pub(super) struct Growth {
    on_disk: usize,
    /// An estimate. A small transaction takes ten times its size, most of it in the nodes of B-trees.
    in_memory: usize,
}

impl Growth {
    pub(super) fn add(&mut self, entry: &Entry, size: usize) {
        let commands = match &entry.payload {
            EntryPayload::Normal(proposal) => proposal.commands.len(),
            _ => 0,
        };
        self.on_disk += size;
        self.in_memory += size + 1024 * commands;
    }
}

impl Entries {
    pub(super) fn is_blank(&self) -> bool {
        self.by_index.is_empty() && self.purged.is_none()
    }

    pub(super) fn insert(&mut self, entry: Entry, size: usize) {
        self.grown.add(&entry, size);
        self.by_index.insert(entry.log_id.index, (entry, size));
    }

    /// Takes out the entries up to `last`, and gives them.
    pub(super) fn purge(&mut self, last: LogId) -> BTreeMap<u64, (Entry, usize)> {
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
        self.entries.lock().by_index.range(last.next_index()..).any(|(_, (entry, _))| match &entry.payload {
            EntryPayload::Normal(it) => it.commands.iter().any(|it| matches!(**it, Command::SetVoters(_))),
            _ => false,
        })
    }

    /// Whether a snapshot is due. The log must also have outgrown the last one, so that snapshots of a large
    /// store never take more than half of what is written.
    pub(crate) fn needs_snapshot(&self) -> bool {
        let entries = self.entries.lock();
        entries.grown.in_memory > self.tuning.compact_at && entries.grown.on_disk > entries.snapshot_size
    }

    /// Makes a snapshot durable, after which no earlier record is needed.
    pub(super) async fn write_snapshot(&self, snapshot: &Snapshot) {
        {
            let mut entries = self.entries.lock();
            entries.grown = Growth::default();
            let after = entries.by_index.range(snapshot.meta.last_log_id.next_index()..);
            std::iter::once(Record::BeginSnapshot((&snapshot.meta).into()))
                .chain(entries.identity.map(Record::Identity))
                .chain(entries.vote.map(|vote| Record::Vote(vote.into())))
                .chain(after.map(|(_, (entry, _))| Record::Entry(entry.into())))
                .for_each(|record| _ = self.journal.push(record));
        }
        let mut size = 0;
        for pieces in chunks(snapshot.snapshot.pieces(), self.tuning.chunk) {
            size += self.journal.push(Record::Chunk(pieces));
            self.journal.synced().await;
        }
        self.journal.push(Record::EndSnapshot);
        self.journal.synced().await;
        self.entries.lock().snapshot_size = size;
    }

    /// The entries in a range, up to the one that takes them to `room` bytes.
    fn read(&self, range: (Bound<&u64>, Bound<&u64>), mut room: usize) -> Vec<Entry> {
        let entries = self.entries.lock();
        let from = entries.by_index.range((range.0, Bound::Unbounded));
        from.map_while(|(index, (entry, size))| {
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
        let last = entries.by_index.last_key_value().map(|(_, (entry, _))| entry.log_id);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::{Proposal, Roster};

    /// How many entries of one command and `size` bytes it takes until a snapshot is due.
    fn entries_until_due(size: usize, snapshot_size: usize) -> u64 {
        let me = Identity::from(1);
        let log = Log::new(Entries { snapshot_size, ..Entries::default() }, me, Tuning::default());
        let commands = vec![Arc::new(Command::SetVoters(Roster::default()))];
        let payload = EntryPayload::Normal(Arc::new(Proposal { elapsed: 0, commands }));
        let mut count = 0;
        while !log.needs_snapshot() {
            let log_id = LogId::new(Vote::new(1, me).leader_id, count);
            log.entries.lock().insert(Entry { log_id, payload: payload.clone() }, size);
            count += 1;
        }
        count
    }

    #[test]
    fn small_entries_count_for_the_memory_that_they_take() {
        assert!((10_000..20_000).contains(&entries_until_due(64, 0)));
        assert_eq!(entries_until_due(1 << 20, 0), 16);
    }

    #[test]
    fn a_snapshot_waits_until_the_log_outgrows_the_last() {
        assert_eq!(entries_until_due(64, 64 * 30_000), 30_001);
    }
}
