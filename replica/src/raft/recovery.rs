//! Rebuilding the log and the latest snapshot from the records on the disk.

use super::journal::Record;
use super::log::Entries;
use super::types::{Entry, Identity, SnapshotMeta};
use crate::limits::encoded_size;
use crate::state::State;

/// What the records of earlier incarnations add up to.
///
/// Old records are trimmed, so the first one may be anywhere before the last complete snapshot. That does no
/// harm: the snapshot restates the identity, the vote and every entry that is still needed.
#[derive(Default)]
pub(crate) struct Recovery {
    pub(super) entries: Entries,
    /// The last snapshot that is complete.
    pub(super) snapshot: Option<(SnapshotMeta, State)>,
    /// A snapshot that has begun and not ended.
    partial: Option<(SnapshotMeta, State)>,
}

impl Recovery {
    /// Takes the next record, oldest first.
    pub(crate) fn add(&mut self, record: Record) {
        let (entries, size) = (&mut self.entries, encoded_size(&record));
        match record {
            Record::Identity(identity) => entries.identity = Some(identity),
            Record::Vote(vote) => entries.vote = Some(vote.into()),
            Record::Entry(entry) => entries.insert(Entry::from(entry), size),
            Record::Truncate(index) => drop(entries.by_index.split_off(&index)),
            Record::Committed(id) => entries.committed = Some(id.into()),
            Record::BeginSnapshot(meta) => self.partial = Some((meta.into(), State::default())),
            Record::Chunk(pieces) => {
                if let Some((_, state)) = &mut self.partial {
                    state.extend(pieces);
                }
            }
            Record::EndSnapshot => {
                if let Some((meta, state)) = self.partial.take() {
                    meta.last_log_id.iter().for_each(|last| drop(entries.purge(*last)));
                    self.snapshot = Some((meta, state));
                }
            }
        }
    }

    /// The identity that this storage has, unless it is new.
    pub(super) fn identity(&self) -> Option<Identity> {
        self.entries.identity
    }

    /// Whether the log has never had an entry.
    pub(crate) fn is_blank(&self) -> bool {
        self.entries.is_blank()
    }

    /// Makes sure that the entries follow on from the snapshot with no gap.
    pub(super) fn check(&mut self) -> Result<(), String> {
        let Entries { by_index, purged, committed, .. } = &mut self.entries;
        let first = purged.map_or(0, |purged| purged.index.saturating_add(1));
        if let Some((_, missing)) = by_index.keys().zip(first..=u64::MAX).find(|(index, due)| *index != due) {
            return Err(format!("entry {missing} is missing"));
        }
        // The commit index goes with whichever batch is next, so it may have been written before its entry.
        *committed = committed.filter(|id| by_index.get(&id.index).is_some_and(|it| it.entry.log_id == *id));
        Ok(())
    }
}
