//! Checkpoints, written into the log itself, a few rows at a time, between commits.
//!
//! Each piece shows its rows as they are at its place in the log, and every entry sets keys to stated
//! values. So replaying from a checkpoint's beginning gives the right state, however commits and
//! pieces were mixed, and all before that beginning can go once the end is synced.
//!
//! One begins when the log is twice the size of the data, plus some slack. Commits pay for it: each
//! byte that they log moves it on by [`PACE`] bytes. It therefore needs no thread, can't fall behind,
//! and keeps the log, and with it the time to recover, within a fixed multiple of the data.

use std::borrow::Cow;
use std::ops::Bound;
use std::sync::Arc;

use super::{Entry, Position, Promise, Wal};
use crate::key::Key;
use crate::ledger::Ledger;
use crate::tables::{Tables, row_size};

const PACE: u64 = 4;
const LARGEST_PIECE: u64 = 32 << 10;

/// How far a checkpoint has come.
pub(crate) struct Progress {
    /// The index of the record in which it began.
    pub(super) index: u64,
    /// The last key written.
    pub(super) cursor: Option<Key>,
    /// The bytes of log before it.
    pub(super) before: u64,
}

/// The only writer of a store's log, so that it knows the log's size.
pub(crate) struct Checkpointer {
    pub(crate) wal: Arc<Wal>,
    slack: u64,
    /// The bytes of log since the last whole checkpoint began.
    size: u64,
    /// What commits have paid for and hasn't been written.
    credit: u64,
    progress: Option<Progress>,
    /// How many have ended since the store was opened.
    pub(crate) ended: u64,
}

impl Checkpointer {
    pub(crate) fn new(wal: Arc<Wal>, slack: u64, size: u64, progress: Option<Progress>) -> Self {
        let mut log = Self { wal, slack, size, credit: 0, progress, ended: 0 };
        // Credit is lost in a crash. Without this, a life of one small commit would never pay for a piece.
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

    /// Whether it is time for a [`step`](Self::step), when a checkpoint would take `live` bytes.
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

    /// Writes one piece, and after the last, all else that the trimmed records would have told.
    pub(crate) fn step<'a>(
        &mut self,
        tables: &Tables,
        clock: u64,
        receipts: &Ledger,
        prepared: impl Iterator<Item = &'a Promise>,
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
        for promise in prepared {
            self.log(Entry::Prepare(Cow::Borrowed(promise)));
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
