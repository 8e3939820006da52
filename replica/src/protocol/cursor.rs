//! Where a watch stands, and what it is given next.

use std::sync::{Arc, Weak};

use entente_txn::internal::{Span, WriteSet};
use serde::{Deserialize, Serialize};

use crate::state::{State, first_in};

/// The most revisions that a watch is handed at once.
const MAX_CHANGES: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct Cursor {
    /// The watch has seen every revision up to this one.
    pub(crate) after: u64,
    pub(crate) span: Span,
    /// The watch holds the other end. Once that is gone, the request is dropped.
    pub(crate) watch: Weak<()>,
    /// If the watch is on a node with no copy: the revision that it knows itself to have reached.
    pub(crate) told: Option<u64>,
}

/// What a watch is told.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Advance {
    /// The revisions that write within the range, up to the revision `seen`. There may be none.
    Changes { changes: Vec<(u64, Arc<WriteSet>)>, seen: u64 },
    /// The cursor is outside the history, which has only the changes after `oldest`.
    Compacted { oldest: u64 },
}

impl Cursor {
    pub(super) fn is_abandoned(&self) -> bool {
        self.watch.strong_count() == 0
    }

    /// Moves on over at most `limit` revisions, and adds their number to `work`. It gives `None` if it has
    /// reached the latest and found no change in the range, so that the watch must wait.
    ///
    /// A cursor that is ahead of `state` is refused, so the caller must know that `state` isn't lagging.
    pub(super) fn advance(&mut self, state: &State, limit: usize, work: &mut usize) -> Option<Advance> {
        let (data, oldest) = (&state.data, state.oldest());
        let restored = data.origin.filter(|origin| origin.backup == Some(self.after));
        let mut seen = restored.map_or(self.after, |origin| origin.revision);
        if !(oldest..=data.revision).contains(&seen) {
            return Some(Advance::Compacted { oldest });
        }
        let mut changes = Vec::new();
        for writes in state.history.revisions.range((seen - oldest) as usize..).take(limit) {
            (seen, *work) = (seen + 1, *work + 1);
            changes.extend(first_in(writes, &self.span).map(|_| (seen, writes.clone())));
            if changes.len() == MAX_CHANGES {
                break;
            }
        }
        self.after = seen;
        // If this node dies, a watch on another node resumes from what it was told. So it is told how far it has
        // come well before that revision leaves the history, even if nothing in its range has changed.
        let is_due = self.told.is_some_and(|told| seen.saturating_sub(told) > (data.revision - oldest) / 4);
        (!changes.is_empty() || seen < data.revision || is_due).then_some(Advance::Changes { changes, seen })
    }
}
