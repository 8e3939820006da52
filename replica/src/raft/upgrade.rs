//! Telling whether a store was restored in format 1.
//!
//! Such a store went on counting from its backup's revision, so a watch from the original store can pass for
//! one of its own. It needs an [`Origin`](crate::state::Origin), which ends all watches from before. Format 1
//! has no record of a restore, so this looks for its traces. If it takes a store for a restored one by mistake,
//! each watcher only has to read its range once more.

use super::types::Snapshot;
use crate::state::is_of_expiry;

/// Looks at the snapshot that a log begins with. `hint` says that the node's tokens are a restored cluster's.
pub(super) fn was_restored_in_format_1(snapshot: &Snapshot, hint: bool) -> bool {
    let (state, last) = (&snapshot.snapshot, snapshot.meta.last_log_id);
    // A restore installs its first snapshot in the name of a leader that has no disk.
    let is_first = last.is_some_and(|last| last.leader_id.term > 0 && last.leader_id.node_id.disk == 0);
    // Only a restore writes rows of tables with revision 0.
    let has_restored_rows =
        || state.data.rows.iter().any(|(key, row)| row.revision == 0 && !is_of_expiry(key));
    let began_empty = state.oldest() == 0;
    state.data.origin.is_none() && (is_first || (!began_empty && (hint || has_restored_rows())))
}
