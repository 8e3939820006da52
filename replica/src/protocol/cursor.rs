//! Where a watch stands, and what it is given next.

use std::sync::Weak;

use entente_txn::key::Span;

use super::Answer;
use crate::state::{State, first_in};

/// The most revisions that a watch is handed at once.
const STRIDE: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct Cursor {
    pub(crate) after: u64,
    pub(crate) span: Span,
    /// The request is dropped once this is gone.
    pub(crate) watcher: Weak<()>,
}

impl Cursor {
    pub(super) fn is_abandoned(&self) -> bool {
        self.watcher.strong_count() == 0
    }

    /// Moves on to the next changes in the range, if there are any yet.
    ///
    /// A cursor that is ahead of `state` is refused, so the caller must know that `state` isn't lagging.
    pub(super) fn advance(&mut self, state: &State) -> Option<Answer> {
        let (data, oldest) = (&state.data, state.oldest());
        let restored = data.origin.filter(|origin| origin.backup == Some(self.after));
        let after = restored.map_or(self.after, |origin| origin.revision);
        if !(oldest..=data.revision).contains(&after) {
            return Some(Answer::Compacted(oldest));
        }
        let unseen = state.history.revisions.range((after - oldest) as usize..);
        let touching = unseen.zip(1..).filter(|(writes, _)| first_in(writes, &self.span).is_some());
        let changes: Vec<_> =
            touching.take(STRIDE).map(|(writes, nth)| (after + nth, writes.clone())).collect();
        self.after = changes.get(STRIDE - 1).map_or(data.revision, |last| last.0);
        (!changes.is_empty()).then_some(Answer::Changes(changes, self.after))
    }
}
