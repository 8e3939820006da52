//! Checkpoints, written into the log itself, a few rows at a time, between commits.
//!
//! Each piece holds its rows as they are at its place in the log, and every entry sets keys to stated values.
//! So replaying from a checkpoint's beginning gives the right state, however commits and pieces were mixed.
//! Once its end is synced, the records before its beginning can be dropped.
//!
//! A checkpoint begins when the log is twice the size of the data, plus some slack. Commits drive it: for
//! each byte that they log, [`PACE`] bytes of it are written. It therefore needs no thread and can't fall
//! behind, and the log and the time to recover stay within a fixed multiple of the data.

use std::borrow::Cow;
use std::ops::Bound;
use std::sync::Arc;

use super::{Entry, Position, PreparedBranch, Wal};
use crate::kv::key::Key;
use crate::recent_ids::RecentIds;
use crate::store::tables::{Tables, row_size};

const PACE: u64 = 4;
const LARGEST_PIECE: u64 = 32 << 10;

/// How far a checkpoint has come.
pub(crate) struct Progress {
    /// The index of the record in which it began.
    pub(super) index: u64,
    /// The last key written.
    pub(super) cursor: Option<Key>,
    /// The size in bytes of the log before its beginning.
    pub(super) before: u64,
}

/// Writes checkpoints. Every entry of a store's log goes through it, so that it knows the log's size.
pub(crate) struct Checkpointer {
    pub(crate) wal: Arc<Wal>,
    slack: u64,
    /// The bytes of log since the last whole checkpoint began.
    size: u64,
    /// How many bytes of the checkpoint are due: [`PACE`] for each byte of commits, less those already
    /// written.
    credit: u64,
    progress: Option<Progress>,
    /// How many checkpoints have ended since the store was opened.
    pub(crate) ended: u64,
}

impl Checkpointer {
    pub(crate) fn new(wal: Arc<Wal>, slack: u64, size: u64, progress: Option<Progress>) -> Self {
        let mut log = Self { wal, slack, size, credit: 0, progress, ended: 0 };
        // A crash loses the credit. Starting with one piece's worth lets a checkpoint finish even if the
        // store is restarted after every small commit.
        log.credit = if log.is_running() { log.piece() } else { 0 };
        log
    }

    fn log(&mut self, entry: Entry<'_>) -> Position {
        self.log_with(|_| entry)
    }

    /// Logs the entry that `make` gives when it is told its position.
    pub(crate) fn log_with<'a>(&mut self, make: impl FnOnce(Position) -> Entry<'a>) -> Position {
        let (position, size) = self.wal.push(make);
        self.size += size;
        if self.progress.is_some() {
            self.credit += PACE * size;
        }
        position
    }

    fn piece(&self) -> u64 {
        (self.slack / 8).clamp(1, LARGEST_PIECE)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.progress.is_some()
    }

    /// Begins a checkpoint if the log has grown enough, and says whether a [`step`](Self::step) is due.
    /// `live` is about how many bytes a checkpoint would take.
    pub(crate) fn is_due(&mut self, live: u64) -> bool {
        if self.size > live.saturating_mul(2).saturating_add(self.slack.max(64)) {
            self.begin();
        }
        self.credit >= self.piece()
    }

    pub(crate) fn begin(&mut self) {
        if self.progress.is_none() {
            let before = self.size;
            let index = self.log(Entry::CheckpointBegin) - 1;
            self.progress = Some(Progress { index, cursor: None, before });
        }
    }

    /// Writes one piece of rows. After the last piece it repeats the prepared branches, the clock and the
    /// receipts, since the records that held them are about to be dropped.
    pub(crate) fn step<'a>(
        &mut self,
        tables: &Tables,
        clock: u64,
        receipts: &RecentIds,
        prepared: impl Iterator<Item = &'a PreparedBranch>,
    ) {
        let Some(mut progress) = self.progress.take() else { return };
        let (mut rows, mut size) = (Vec::new(), 0);
        let after = progress.cursor.take().map_or(Bound::Unbounded, Bound::Excluded);
        for (key, row) in tables.range((after, Bound::Unbounded)) {
            rows.push((key.clone(), row.value.clone()));
            size += row_size(key, &row.value);
            if size >= self.piece() {
                progress.cursor = Some(key.clone());
                break;
            }
        }
        if !rows.is_empty() {
            self.log(Entry::CheckpointRows(rows));
        }
        if progress.cursor.is_some() {
            self.credit = self.credit.saturating_sub(size);
            self.progress = Some(progress);
            return;
        }
        for branch in prepared {
            self.log(Entry::Prepare(Cow::Borrowed(branch)));
        }
        if clock > 0 {
            self.log(Entry::Clock(clock));
        }
        if receipts.end() > 0 {
            self.log(Entry::Receipts(Cow::Borrowed(receipts)));
        }
        self.log(Entry::CheckpointEnd);
        self.wal.trim(progress.index);
        self.size -= progress.before;
        self.credit = 0;
        self.ended += 1;
    }
}
