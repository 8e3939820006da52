//! A copy of the store on a node that has stopped: reading it, and making it the only voter of a new group.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use entente_core::internal::StoredJournal;
use entente_core::{NodeId, StartError, Storage, StorageError};
use openraft::EntryPayload;
use serde::Serialize;

use super::journal::Record;
use super::recovery::Recovery;
use super::types::{Identity, LogId, Membership, SnapshotMeta, StoredMembership, Vote};
use crate::backup::Backup;
use crate::builder::{FORMAT, FORMAT_SETTING, LOG, settings};
use crate::limits::Tuning;
use crate::restore::Restore;
use crate::state::{State, chunks};

/// A node's copy of the store, with every entry of its log applied.
///
/// That includes the entries that it doesn't know to be committed. The commit index is written lazily, so they may
/// have been acknowledged all the same.
pub struct StoredCopy {
    journal: StoredJournal<Record>,
    state: State,
    /// The highest term and index that the log has.
    last: (u64, u64),
    /// The revision up to which the commits are known to have been committed.
    confirmed: u64,
}

/// What a node's copy of the replicated store holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StoredCopySummary {
    /// The revision of its last commit.
    pub revision: u64,
    /// The last revision that the node knew a majority to have. It has the later ones too, but their callers may have
    /// been told that they failed.
    pub confirmed_revision: u64,
    /// How many rows it has.
    pub rows: u64,
    /// Their [size](crate::Status::size) in bytes.
    pub size: u64,
    /// How many distributed transactions are prepared in it, and not yet decided.
    pub undecided: usize,
}

impl StoredCopy {
    /// The name of its log.
    pub const LOG: &str = LOG;

    /// Reads the log and replays it. The log is created if there is none.
    pub fn open(storage: &dyn Storage) -> Result<Self, StorageError> {
        let (mut journal, mut recovery) = (StoredJournal::open(storage, LOG)?, Recovery::default());
        let format = |settings: &entente_core::Settings| settings.get(FORMAT_SETTING)?.parse::<u32>().ok();
        if let Some(found) = journal.written_by().and_then(|(_, it)| format(it)).filter(|it| *it > FORMAT) {
            return Err(StorageError::NewerFormat { what: format!("log `{LOG}`"), found, supported: FORMAT });
        }
        std::mem::take(&mut journal.records).into_iter().for_each(|record| recovery.add(record));
        recovery.check().map_err(|reason| StorageError::Unreadable { log: LOG.into(), index: 0, reason })?;

        let (mut last, mut state) =
            recovery.snapshot.map(|(meta, it)| (meta.last_log_id, it)).unwrap_or_default();
        let mut confirmed = state.data.revision;
        for entry in recovery.entries.by_index.into_values().map(|stored| stored.entry) {
            if let EntryPayload::Normal(proposal) = &entry.payload {
                if state.advance_clock(proposal.elapsed) {
                    while !state.sweep(usize::MAX) {}
                }
                proposal.commands.iter().for_each(|command| drop(state.execute(command)));
                state.history.trim(0);
            }
            last = Some(entry.log_id);
            if last <= recovery.entries.committed {
                confirmed = state.data.revision;
            }
        }
        let voted = recovery.entries.vote.map_or(0, |vote| vote.leader_id.term);
        let last = last.map_or((voted, 0), |last| (voted.max(last.leader_id.term), last.index));
        Ok(Self { journal, state, last, confirmed })
    }

    /// What it holds, unless its log has never had an entry.
    pub fn summary(&self) -> Option<StoredCopySummary> {
        let data = &self.state.data;
        (self.last.1 > 0 || data.origin.is_some()).then(|| StoredCopySummary {
            revision: data.revision,
            confirmed_revision: self.confirmed,
            rows: data.rows.count(),
            size: data.rows.size(),
            undecided: data.prepared.size(),
        })
    }

    /// Has its revisions begin anew, above those of any earlier history, and gives the minutes by which tokens must
    /// rise. With a `backup` it takes those rows in place of its own. Nothing is written yet.
    pub fn renumber(
        &mut self,
        backup: Option<Backup>,
        time: SystemTime,
        random: u64,
    ) -> Result<u64, StartError> {
        let is_restore = backup.is_some();
        let restore = Restore::new(backup.unwrap_or_else(|| Backup::of(self.state.data.clone())), time);
        restore.check().map_err(StartError::Restore)?;
        let mut origin = restore.origin(Duration::ZERO, random);
        if is_restore {
            self.state = restore.state(Duration::ZERO, random);
        } else {
            // Its last entries may never have been committed, so others may have had other rows at its last revision.
            origin.backup = None;
            self.state.begin_at(origin);
            self.state.data.roster = None;
        }
        Ok(origin.minutes)
    }

    /// Writes it as the snapshot of a group whose only voter is `node`. A crash leaves the log as it was.
    pub fn found_alone(mut self, node: NodeId, cluster: &str, random: u64) -> Result<(), StorageError> {
        let me = Identity { node, disk: random.max(1) };
        // As in any restore, it is the snapshot of an earlier leader whose identity no node can have.
        let vote = Vote::new_committed(self.last.0 + 1, Identity { disk: 0, ..me });
        let last = Some(LogId::new(vote.leader_id, self.last.1 + 1));
        let members = Membership::new_with_defaults(vec![BTreeSet::from([me])], []);
        let meta = SnapshotMeta { last_log_id: last, last_membership: StoredMembership::new(last, members) };
        let head = [Record::BeginSnapshot((&meta).into()), Record::Identity(me), Record::Vote(vote.into())];
        let rows = chunks(self.state.pieces(), Tuning::default().chunk).map(Record::Chunk);
        self.journal.supersede(
            node,
            settings(cluster),
            head.into_iter().chain(rows).chain([Record::EndSnapshot]),
        )
    }
}

impl fmt::Debug for StoredCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StoredCopy").field(&self.summary()).finish()
    }
}
