//! The records of a replica, on their way to the disk.
//!
//! Votes, entries and snapshots share one log, so they become durable in the order in which openraft
//! asked. A snapshot is a [checkpoint](entente_core::Checkpoint): it restates the identity, the vote
//! and the entries after it, and then goes out a chunk at a time, among the entries that keep coming.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use entente_core::Time;
use openraft::storage::IOFlushed;
use openraft::type_config::TypeConfigExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::encoding::{EncodedEntry, EncodedLogId, EncodedSnapshotMeta, EncodedVote};
use super::types::{Identity, Types};
use crate::limits::encoded_size;
use crate::state::Piece;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Record {
    Identity(Identity),
    Vote(EncodedVote),
    Entry(EncodedEntry),
    /// The entries from this index on are dropped.
    Truncate(u64),
    /// The entries up to this one are committed.
    Committed(EncodedLogId),
    BeginSnapshot(EncodedSnapshotMeta),
    /// A chunk of the snapshot that has begun.
    Chunk(Vec<Piece>),
    EndSnapshot,
}

/// Records that are not durable yet, and the callbacks that wait for them. Clones share them.
#[derive(Clone)]
pub(crate) struct Journal {
    backlog: Arc<Mutex<Backlog>>,
    /// How many bytes the driver is given at once.
    max_writing: usize,
}

#[derive(Default)]
struct Backlog {
    /// What the driver has not been given yet.
    waiting: VecDeque<Waiting>,
    waiting_size: usize,
    /// For each batch that the driver has: its size, and the callbacks that wait for it.
    writing: VecDeque<(usize, Vec<IOFlushed<Types>>)>,
    writing_size: usize,
    /// When the first of `writing` became the first, which is when the disk could begin to write it.
    writing_since: Time,
    /// The latest commit index. It isn't worth a write of its own, so it goes along with the next batch.
    committed: Option<EncodedLogId>,
}

enum Waiting {
    /// With its size.
    Record(Record, usize),
    Callback(IOFlushed<Types>),
}

impl Journal {
    pub(super) fn new(max_writing: usize) -> Self {
        Self { backlog: Arc::default(), max_writing }
    }

    /// Queues a record, and gives its size.
    pub(super) fn push(&self, record: Record) -> usize {
        let (size, mut backlog) = (encoded_size(&record), self.backlog.lock());
        backlog.waiting_size += size;
        backlog.waiting.push_back(Waiting::Record(record, size));
        size
    }

    pub(super) fn note_committed(&self, id: EncodedLogId) {
        self.backlog.lock().committed = Some(id);
    }

    /// Completes `callback` once all that has been pushed is durable.
    pub(super) fn when_synced(&self, callback: IOFlushed<Types>) {
        self.backlog.lock().waiting.push_back(Waiting::Callback(callback));
    }

    /// Waits until all that has been pushed is durable. If the disk fails, the replica stops and this never ends.
    pub(super) async fn synced(&self) {
        let (sender, receiver) = Types::oneshot();
        self.when_synced(IOFlushed::signal(sender));
        drop(receiver.await);
    }

    /// Whether the disk is so far behind that a whole batch waits for it.
    pub(crate) fn is_congested(&self) -> bool {
        self.backlog.lock().waiting_size > self.max_writing
    }

    /// Whether records wait for room in the driver.
    pub(super) fn is_backed_up(&self) -> bool {
        let backlog = self.backlog.lock();
        backlog.waiting_size + backlog.writing_size >= self.max_writing
    }

    /// How long the disk has been busy with its present write, or zero if it has none.
    pub(crate) fn writing_for(&self, now: Time) -> Duration {
        let backlog = self.backlog.lock();
        if backlog.writing.is_empty() { Duration::ZERO } else { now - backlog.writing_since }
    }

    /// The next batch of records to write. It may be empty, if only callbacks wait. For each batch, the caller
    /// must call [`on_durable`](Self::on_durable) once it is synced.
    pub(crate) fn next_batch(&self, now: Time) -> Option<Vec<Record>> {
        let backlog = &mut *self.backlog.lock();
        if backlog.waiting.is_empty() || backlog.writing_size >= self.max_writing {
            return None;
        }
        let (mut records, mut callbacks, mut size) = (Vec::new(), Vec::new(), 0);
        while backlog.writing_size + size < self.max_writing {
            match backlog.waiting.pop_front() {
                Some(Waiting::Record(record, its_size)) => {
                    records.push(record);
                    size += its_size;
                }
                Some(Waiting::Callback(callback)) => callbacks.push(callback),
                None => break,
            }
        }
        if !records.is_empty() {
            records.extend(backlog.committed.take().map(Record::Committed));
        }
        if backlog.writing.is_empty() {
            backlog.writing_since = now;
        }
        backlog.waiting_size -= size;
        backlog.writing_size += size;
        backlog.writing.push_back((size, callbacks));
        Some(records)
    }

    /// Says that the oldest batch is durable.
    pub(crate) fn on_durable(&self, now: Time) {
        let mut backlog = self.backlog.lock();
        let (size, callbacks) = backlog.writing.pop_front().unwrap_or_default();
        backlog.writing_size -= size;
        backlog.writing_since = now;
        drop(backlog);
        callbacks.into_iter().for_each(|callback| callback.io_completed(Ok(())));
    }
}
