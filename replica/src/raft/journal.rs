//! The records of a replica, on their way to the disk and back.
//!
//! Votes, entries and snapshots share one log, so they become durable in the order in which openraft
//! asked. A snapshot is a [checkpoint](entente_core::Checkpoint): it restates the identity, the vote
//! and the entries after it, and then goes out a piece at a time, among the entries that keep coming.

use std::collections::VecDeque;
use std::sync::Arc;

use openraft::storage::IOFlushed;
use openraft::type_config::TypeConfigExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::forms::{self, Ballot, Label, Position};
use super::log::{Entries, Growth};
use super::{Entry, Identity, Snapshot, SnapshotMeta, Types};
use crate::limits::encoded_size;
use crate::planted::Bug;
use crate::state::{Piece, State};

/// What the driver is given at once stays well within [`entente_core::MAX_RECORD`].
const MAX_WRITING: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Record {
    Identity(Identity),
    Vote(Ballot),
    Entry(forms::Entry),
    /// The entries from this index on are dropped.
    Truncate(u64),
    Committed(Position),
    BeginSnapshot(Label),
    Pieces(Vec<Piece>),
    EndSnapshot,
}

/// Records that are yet to be written or synced, and those who wait for them.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Queues>>);

#[derive(Default)]
struct Queues {
    waiting: VecDeque<Item>,
    waiting_size: usize,
    /// For each handful that the driver has: its size, and whom to tell.
    writing: VecDeque<(usize, Vec<IOFlushed<Types>>)>,
    writing_size: usize,
    /// It is worth no write of its own.
    committed: Option<Position>,
}

enum Item {
    Record(Record, usize),
    Tell(IOFlushed<Types>),
}

impl Journal {
    /// Returns the record's size.
    pub(crate) fn push(&self, record: Record) -> usize {
        let (size, mut queues) = (encoded_size(&record), self.0.lock());
        queues.waiting_size += size;
        queues.waiting.push_back(Item::Record(record, size));
        size
    }

    pub(super) fn note_committed(&self, position: Position) {
        self.0.lock().committed = Some(position);
    }

    /// Has `callback` told once all that was pushed is durable.
    pub(super) fn tell(&self, callback: IOFlushed<Types>) {
        if Bug::NoSync.is_planted() {
            return callback.io_completed(Ok(()));
        }
        self.0.lock().waiting.push_back(Item::Tell(callback));
    }

    /// Waits until all that was pushed is durable. If the disk fails, the replica stops first.
    pub(crate) async fn synced(&self) {
        let (sender, receiver) = Types::oneshot();
        self.0.lock().waiting.push_back(Item::Tell(IOFlushed::signal(sender)));
        drop(receiver.await);
    }

    /// Whether the disk is far behind.
    pub(crate) fn is_congested(&self) -> bool {
        self.0.lock().waiting_size > MAX_WRITING
    }

    /// The next handful of records to write, which may be of none. Each handful is to be followed by a
    /// call of [`durable`](Self::durable).
    pub(crate) fn take(&self) -> Option<Vec<Record>> {
        let queues = &mut *self.0.lock();
        if queues.waiting.is_empty() || queues.writing_size >= MAX_WRITING {
            return None;
        }
        let (mut records, mut callbacks, mut taken) = (Vec::new(), Vec::new(), 0);
        while queues.writing_size + taken < MAX_WRITING {
            match queues.waiting.pop_front() {
                Some(Item::Record(record, size)) => {
                    records.push(record);
                    taken += size;
                }
                Some(Item::Tell(callback)) => callbacks.push(callback),
                None => break,
            }
        }
        if !records.is_empty() {
            records.extend(queues.committed.take().map(Record::Committed));
        }
        (queues.waiting_size, queues.writing_size) =
            (queues.waiting_size - taken, queues.writing_size + taken);
        queues.writing.push_back((taken, callbacks));
        Some(records)
    }

    /// The oldest handful is durable.
    pub(crate) fn durable(&self) {
        let mut queues = self.0.lock();
        let (size, callbacks) = queues.writing.pop_front().unwrap_or_default();
        queues.writing_size -= size;
        drop(queues);
        callbacks.into_iter().for_each(|callback| callback.io_completed(Ok(())));
    }
}

/// What the records of earlier lives come to.
///
/// They may start anywhere before the last whole snapshot. That does no harm: what a later part of the
/// log leaves standing is so, and the snapshot restates the rest.
#[derive(Default)]
pub(crate) struct Recovery {
    pub(super) entries: Entries,
    pub(super) snapshot: Option<Snapshot>,
    partial: Option<(SnapshotMeta, State, usize)>,
}

impl Recovery {
    pub(crate) fn add(&mut self, record: Record) {
        let (entries, size) = (&mut self.entries, encoded_size(&record));
        match record {
            Record::Identity(identity) => entries.identity = Some(identity),
            Record::Vote(ballot) => entries.vote = Some(ballot.into()),
            Record::Entry(entry) => entries.insert(Entry::from(entry), size),
            Record::Truncate(index) => drop(entries.by_index.split_off(&index)),
            Record::Committed(position) => entries.committed = Some(position.into()),
            Record::BeginSnapshot(label) => self.partial = Some((label.into(), State::default(), 0)),
            Record::Pieces(pieces) => {
                if let Some((_, state, total)) = &mut self.partial {
                    state.extend(pieces);
                    *total += size;
                }
            }
            Record::EndSnapshot => {
                if let Some((meta, state, size)) = self.partial.take() {
                    meta.last_log_id.iter().for_each(|last| entries.purge(*last));
                    entries.grown = Growth::default();
                    entries.by_index.values().for_each(|(entry, size)| entries.grown.add(entry, *size));
                    entries.snapshot_size = size;
                    self.snapshot = Some(Snapshot { meta, snapshot: Arc::new(state) });
                }
            }
        }
    }

    pub(crate) fn identity(&self) -> Option<Identity> {
        self.entries.identity
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.entries.is_blank()
    }

    /// Makes sure that the entries follow on from the snapshot.
    pub(crate) fn check(&mut self) -> Result<(), String> {
        let Entries { by_index, purged, committed, .. } = &mut self.entries;
        let first = purged.map_or(0, |purged| purged.index.saturating_add(1));
        if let Some((_, missing)) = by_index.keys().zip(first..=u64::MAX).find(|(index, due)| *index != due) {
            return Err(format!("entry {missing} is missing"));
        }
        // A note may have overtaken its entry on the way to the disk.
        *committed = committed.filter(|id| by_index.get(&id.index).is_some_and(|(it, _)| it.log_id == *id));
        Ok(())
    }
}
