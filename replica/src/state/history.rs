//! The latest revisions, for watches.

use std::collections::VecDeque;
use std::sync::Arc;

use entente_txn::internal::WriteSet;

/// What each of the latest revisions wrote, oldest first. It is part of every snapshot, so a watch
/// can resume on a node that has restarted or been wiped.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub(crate) revisions: VecDeque<Arc<WriteSet>>,
    /// An estimate of the bytes of memory that they take.
    pub(super) size: usize,
}

/// An estimate of the bytes of memory that a revision takes.
fn size_of(writes: &WriteSet) -> usize {
    let rows =
        writes.iter().map(|(key, value)| 128 + key.len() + value.as_ref().map_or(0, |value| value.len()));
    640 + rows.sum::<usize>()
}

impl History {
    pub(super) fn push(&mut self, writes: Arc<WriteSet>) {
        self.size += size_of(&writes);
        self.revisions.push_back(writes);
    }

    /// Drops the oldest revisions until the rest take at most `size` bytes.
    pub(crate) fn trim(&mut self, size: usize) {
        while self.size > size
            && let Some(oldest) = self.revisions.pop_front()
        {
            self.size -= size_of(&oldest);
        }
    }
}
