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

    /// Makes sure that the entries follow on from the snapshot with no gap, and that their terms never fall and don't
    /// pass the vote's. openraft doesn't check, and may panic if not.
    pub(super) fn check(&mut self) -> Result<(), String> {
        let Entries { by_index, purged, committed, vote, .. } = &mut self.entries;
        let first = purged.map_or(0, |purged| purged.index.saturating_add(1));
        if let Some((_, missing)) = by_index.keys().zip(first..=u64::MAX).find(|(index, due)| *index != due) {
            return Err(format!("entry {missing} is missing"));
        }
        let ids = purged.iter().copied().chain(by_index.values().map(|it| it.entry.log_id));
        let voted = vote.map_or(0, |vote| vote.leader_id.term);
        let next_terms = ids.clone().skip(1).map(|id| id.leader_id.term).chain([voted]);
        if let Some((id, next)) = ids.zip(next_terms).find(|(id, next)| id.leader_id.term > *next) {
            let (index, term) = (id.index, id.leader_id.term);
            return Err(format!("entry {index} is of term {term}, but the log goes on in term {next}"));
        }
        // The commit index goes with whichever batch is next, so it may have been written before its entry.
        *committed = committed.filter(|id| by_index.get(&id.index).is_some_and(|it| it.entry.log_id == *id));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use openraft::EntryPayload;

    use super::super::types::{LogId, Vote};
    use super::*;

    /// Checks a log that has a vote and an entry for each of `terms`. The first `covered` are in a snapshot.
    fn check(voted: u64, terms: &[u64], covered: usize) -> Result<(), String> {
        let vote = |term| Vote::new_committed(term, Identity::from(1));
        let id = |index: usize| LogId::new(vote(terms[index]).leader_id, index as u64);
        let mut recovery = Recovery::default();
        recovery.add(Record::Vote(vote(voted).into()));
        for index in 0..terms.len() {
            recovery.add(Record::Entry((&Entry { log_id: id(index), payload: EntryPayload::Blank }).into()));
        }
        let meta = SnapshotMeta { last_log_id: covered.checked_sub(1).map(id), ..Default::default() };
        recovery.add(Record::BeginSnapshot((&meta).into()));
        recovery.add(Record::EndSnapshot);
        recovery.check()
    }

    #[test]
    fn a_log_whose_terms_fall_or_pass_its_vote_is_refused() {
        for covered in 0..=3 {
            assert_eq!(check(2, &[0, 2, 2], covered).and(check(3, &[0, 1, 2], covered)), Ok(()));
            let why = check(2, &[0, 2, 3], covered).unwrap_err();
            assert_eq!(why, "entry 2 is of term 3, but the log goes on in term 2");
        }
        for covered in 0..=2 {
            let why = check(9, &[0, 5, 4], covered).unwrap_err();
            assert_eq!(why, "entry 1 is of term 5, but the log goes on in term 4");
        }
    }
}
