//! Recovery: repeat history, then undo what didn't commit.
//!
//! | Entry | What is done |
//! |---|---|
//! | commit | redo: set the new values |
//! | prepare | redo, and remember the branch |
//! | commit of a branch | redo, and forget the branch |
//! | abort of a branch | undo: set the old values back |
//! | checkpoint rows | set them |
//! | the end of the log | undo each branch that is still remembered; it is in doubt |
//!
//! A transaction that was cut off before it committed or prepared logged nothing. Once the whole state
//! is known, each old value must be the one that is there, which catches a storage that lost or
//! reordered a record. Recovery writes nothing, so a crash during it changes nothing.

use std::collections::BTreeMap;

use entente_core::{Log, Storage, StorageError};

use super::{Entry, Position, PreparedBranch, Progress};
use crate::TransactionId;
use crate::id::END_OF_TIME;
use crate::recent_ids::RecentIds;
use crate::store::tables::{Change, Tables};

#[derive(Default)]
pub(crate) struct Recovered {
    pub(crate) tables: Tables,
    pub(crate) prepared: BTreeMap<TransactionId, PreparedBranch>,
    pub(crate) receipts: RecentIds,
    pub(crate) clock: u64,
    pub(crate) end: Position,
    pub(crate) size: u64,
    /// A checkpoint that a crash interrupted. It is resumed, so that repeated crashes can't keep it from
    /// ending.
    pub(crate) progress: Option<Progress>,
    /// Whether the state is complete: recovery began at the log's very first record, or has read a whole
    /// checkpoint.
    whole: bool,
}

impl Recovered {
    pub(crate) fn open(storage: &dyn Storage, name: &str) -> Result<(Self, Box<dyn Log>), StorageError> {
        let (mut state, mut first) = (Self::default(), None);
        let log = storage.open(name, &mut |index, record| {
            state.whole |= *first.get_or_insert(index) == 0;
            state.end = index + 1;
            Entry::decode_all(name, index, record, |entry, size| state.replay(index, entry, size as u64))
        })?;
        if let Some(index) = first.filter(|_| !state.whole) {
            let reason = "the records before it are missing, and no whole checkpoint follows".to_owned();
            return Err(StorageError::Unreadable { log: name.to_owned(), index, reason });
        }
        for branch in state.prepared.values() {
            undo(&mut state.tables, branch);
        }
        Ok((state, log))
    }

    fn replay(&mut self, index: u64, entry: Entry<'_>, size: u64) -> Result<(), String> {
        check_time(&entry)?;
        match entry {
            Entry::Commit(changes) => self.redo(&changes)?,
            Entry::CommitWithReceipt(id, changes) => {
                self.redo(&changes)?;
                self.receipts.add(id);
            }
            Entry::Receipts(receipts) => self.receipts = receipts.into_owned(),
            // Each checkpoint repeats the branches that are prepared.
            Entry::Prepare(branch) if self.prepared.contains_key(&branch.attempt.id) => {}
            Entry::Prepare(branch) => {
                self.redo(&branch.changes)?;
                self.prepared.insert(branch.attempt.id, branch.into_owned());
            }
            Entry::CommitPrepared(id, changes) => {
                self.forget(id);
                self.redo(&changes)?;
            }
            Entry::AbortPrepared(id) => self.forget(id),
            Entry::Clock(time) => self.clock = self.clock.max(time),
            Entry::CheckpointBegin => {
                self.progress = Some(Progress { index, cursor: None, before: self.size })
            }
            Entry::CheckpointRows(rows) => {
                if let (Some(progress), Some((last, _))) = (&mut self.progress, rows.last()) {
                    progress.cursor = Some(last.clone());
                }
                for (key, value) in rows {
                    self.tables.set(&key, Some(value), 0);
                }
            }
            Entry::CheckpointEnd => {
                if let Some(progress) = self.progress.take() {
                    self.size -= progress.before;
                    self.whole = true;
                }
            }
        }
        self.size += size;
        Ok(())
    }

    fn redo(&mut self, changes: &[Change]) -> Result<(), String> {
        for Change { key, old, new } in changes {
            if self.tables.set(key, new.clone(), 0) != *old && self.whole {
                return Err(format!("the old value of {key} is not the one that earlier records left"));
            }
        }
        Ok(())
    }

    fn forget(&mut self, id: TransactionId) {
        if let Some(branch) = self.prepared.remove(&id) {
            undo(&mut self.tables, &branch);
        }
    }
}

/// The clock starts after every time in the log, and must have room left to count.
fn check_time(entry: &Entry<'_>) -> Result<(), String> {
    let time = match entry {
        Entry::Clock(time) => *time,
        Entry::Prepare(branch) => branch.attempt.id.time,
        Entry::CommitWithReceipt(id, _) => id.time,
        Entry::Receipts(receipts) => receipts.end(),
        _ => 0,
    };
    match time < 3 * END_OF_TIME {
        true => Ok(()),
        false => Err(format!("no clock can have reached the time {time}")),
    }
}

fn undo(tables: &mut Tables, branch: &PreparedBranch) {
    for change in &branch.changes {
        tables.set(&change.key, change.old.clone(), 0);
    }
}
