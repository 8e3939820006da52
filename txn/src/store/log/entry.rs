//! The entries of the log. A record is a version byte and then the entries of one group.

use std::borrow::Cow;

use entente_core::StorageError;
use serde::{Deserialize, Serialize};

use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::limits::OVERHEAD;
use crate::recent_ids::RecentIds;
use crate::store::scheduler::Reads;
use crate::store::tables::Change;
use crate::{Attempt, Concurrency, TransactionId};

pub(super) const VERSION: u8 = 1;

/// The order of the variants, and of their fields, is the stored format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Entry<'a> {
    /// A transaction committed in one phase.
    Commit(Cow<'a, [Change]>),
    /// A branch has prepared.
    Prepare(Cow<'a, PreparedBranch>),
    /// A prepared branch committed. The entry repeats the changes, since its `Prepare` may have been dropped
    /// by a checkpoint.
    CommitPrepared(TransactionId, Cow<'a, [Change]>),
    AbortPrepared(TransactionId),
    /// Nothing with a later timestamp than this has been acknowledged.
    Clock(u64),
    CheckpointBegin,
    /// Committed rows, in order, as they are at this point of the log.
    CheckpointRows(Vec<(Key, Bytes)>),
    CheckpointEnd,
    /// A branch committed in one phase. Its id is kept as a receipt, in case its coordinator asks how it
    /// ended.
    CommitWithReceipt(TransactionId, Cow<'a, [Change]>),
    /// The receipts that are still kept, at the end of a checkpoint.
    Receipts(Cow<'a, RecentIds>),
}

/// All that is needed to bring back a prepared branch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PreparedBranch {
    pub(crate) attempt: Attempt,
    pub(crate) concurrency: Concurrency,
    pub(crate) note: Bytes,
    pub(crate) reads: Reads,
    pub(crate) changes: Vec<Change>,
}

impl PreparedBranch {
    /// An upper bound on its size in the log, not counting the fields of fixed size.
    pub(crate) fn size(&self) -> usize {
        let len = |value: &Option<Bytes>| value.as_ref().map_or(0, |value| value.len());
        let changes =
            self.changes.iter().map(|change| change.key.len() + len(&change.old) + len(&change.new));
        let keys = self.reads.keys.iter().map(Key::len);
        let spans = self.reads.spans.iter().map(|span| span.start.len() + span.end.len());
        self.note.len() + changes.chain(keys).chain(spans).map(|size| size + OVERHEAD).sum::<usize>()
    }
}

impl Entry<'_> {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        *out = postcard::to_extend(self, std::mem::take(out)).expect("an entry can be written to memory");
    }

    /// Calls `visit` with each entry of a record and its size. If `visit` returns an error, the record is
    /// reported as unreadable for that reason.
    pub(super) fn decode_all(
        log: &str,
        index: u64,
        record: &[u8],
        mut visit: impl FnMut(Entry<'static>, usize) -> Result<(), String>,
    ) -> Result<(), StorageError> {
        let unreadable = |reason| StorageError::Unreadable { log: log.to_owned(), index, reason };
        let mut rest = match record.split_first() {
            Some((&VERSION, rest)) => rest,
            Some((&found, _)) if found > VERSION => {
                let what = format!("log `{log}`");
                return Err(StorageError::NewerFormat {
                    what,
                    found: found.into(),
                    supported: VERSION.into(),
                });
            }
            _ => return Err(unreadable("it has no format version".to_owned())),
        };
        while !rest.is_empty() {
            let (entry, after) = postcard::take_from_bytes(rest).map_err(|error| {
                unreadable(format!("byte {} doesn't start an entry: {error}", record.len() - rest.len()))
            })?;
            if let Entry::Prepare(branch) = &entry
                && branch.reads.spans.iter().any(|span| span.start > span.end)
            {
                return Err(unreadable("a range ends before it starts".to_owned()));
            }
            visit(entry, rest.len() - after.len()).map_err(unreadable)?;
            rest = after;
        }
        Ok(())
    }
}
