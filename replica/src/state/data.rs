//! The data at one point of the log, and the checks that a transaction must pass to commit there.

use std::sync::Arc;
use std::time::Duration;

use entente_txn::internal::{Key, Span, WriteSet, row_size};
use entente_txn::{Attempt, Conflict, TransactionId};
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::command::{Footprint, Reads, Roster, Verdict};
use super::expiry::Expiries;
use super::origin::Origin;
use super::outcomes::Outcomes;
use super::rows::Rows;

/// Protects a transaction that keeps meeting conflicts: for a while, younger ones may not change what it read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Reservation {
    reads: Reads,
    /// When it ends, on the state's clock.
    until: u64,
}

/// How long a transaction reserves what it read, if it fails after this many retries. That is a tenth of a second at
/// first, and doubles until the transaction has time to finish.
pub(crate) fn reservation_length(retries: u32) -> Option<Duration> {
    retries.checked_sub(Attempt::STARVATION_LIMIT).map(|excess| Duration::from_millis(100 << excess.min(7)))
}

/// The state at one point of the log, without its history. Clones are cheap, and don't change with the original.
#[derive(Clone, Debug, Default)]
pub(crate) struct Data {
    /// It goes up by one with each transaction that writes.
    pub(crate) revision: u64,
    /// How the store was restored, or `None` if it began empty.
    pub(crate) origin: Option<Origin>,
    pub(crate) rows: Rows,
    pub(super) expiries: Expiries,
    /// The size past which the rows may not grow. A log of an earlier format has none until a leader sets it.
    pub(crate) quota: Option<u64>,
    /// The transactions that are prepared and not yet decided.
    pub(crate) prepared: RedBlackTreeMapSync<TransactionId, Arc<Footprint>>,
    pub(crate) outcomes: Outcomes,
    /// The latest roster in the log.
    pub(crate) roster: Option<Arc<Roster>>,
    /// By the transaction's age.
    pub(super) reservations: RedBlackTreeMapSync<TransactionId, Reservation>,
    /// The state's clock, in milliseconds: the sum of the time that leaders have put into their proposals.
    pub(super) clock: u64,
}

/// What the store knows of one transaction.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) verdict: Option<Verdict>,
    /// Whether its coordinator keeps its decisions here.
    pub(crate) is_enrolled: bool,
}

impl Data {
    pub(crate) fn standing(&self, id: TransactionId) -> Standing {
        Standing { verdict: self.verdict(id), is_enrolled: self.outcomes.is_enrolled(id.origin) }
    }

    /// Why a transaction with this footprint can't commit here: what it read has changed, or it overlaps a
    /// prepared transaction.
    pub(crate) fn conflict(&self, footprint: &Footprint) -> Option<Conflict> {
        let Reads { revision, keys, spans } = &footprint.reads;
        let has_changed = |key: &Key, had_row: bool| match self.rows.get(key) {
            Some(row) => !had_row || row.revision > *revision,
            None => had_row,
        };
        if let Some((key, _)) = keys.iter().find(|(key, had_row)| has_changed(key, **had_row)) {
            return Some(Conflict::Stale { key: key.to_string() });
        }
        let has_changed = |(span, count): &&(Span, u64)| {
            let now = self.rows.summarize(span);
            now.count != *count || now.newest > *revision
        };
        if let Some((span, _)) = spans.iter().find(has_changed) {
            return Some(Conflict::Stale { key: format!("the range from {}", span.start) });
        }
        self.prepared.iter().find_map(|(by, prepared)| Some(reserved(footprint.overlap(prepared)?, *by)))
    }

    /// Lets a transaction commit or prepare, or else records that it has aborted and gives that verdict.
    pub(super) fn validate(&mut self, attempt: Attempt, footprint: &Footprint) -> Result<(), Verdict> {
        let conflict = self.conflict(footprint).or_else(|| {
            let mut older = self.reservations.range(..attempt.age).filter(|(_, it)| it.until > self.clock);
            older.find_map(|(by, it)| Some(reserved(it.reads.overwritten_by(&footprint.writes)?, *by)))
        });
        let Some(conflict) = conflict else {
            self.reservations.remove_mut(&attempt.age);
            return self.check_quota(&footprint.writes).map_err(|refusal| self.refuse(attempt.id, refusal));
        };
        if let Some(length) = reservation_length(attempt.retries) {
            let until = self.clock.saturating_add(length.as_millis() as u64);
            self.reservations.insert_mut(attempt.age, Reservation { reads: footprint.reads.clone(), until });
        }
        Err(self.outcomes.record(attempt.id, Verdict::Aborted(Some(conflict)), self.clock))
    }

    /// Records that a transaction has aborted, and gives back the verdict that says why.
    pub(super) fn refuse(&mut self, id: TransactionId, why: Verdict) -> Verdict {
        self.outcomes.record(id, Verdict::Aborted(None), self.clock);
        why
    }

    /// Refuses writes that make the data grow past the quota. What prepared transactions will add counts already,
    /// since their commits can't be refused.
    fn check_quota(&self, writes: &WriteSet) -> Result<(), Verdict> {
        let Some(quota) = self.quota else { return Ok(()) };
        let added =
            |writes: &WriteSet| writes.iter().map(|(key, value)| row_size(key, value.as_ref())).sum::<u64>();
        let growth = |writes: &WriteSet| {
            let replaced = writes.keys().map(|key| row_size(key, self.rows.get(key).map(|row| &row.value)));
            added(writes).saturating_sub(replaced.sum())
        };
        let all = || self.prepared.values().map(|it| &*it.writes).chain([writes]);
        if self.rows.size() + all().map(added).sum::<u64>() <= quota || growth(writes) == 0 {
            return Ok(());
        }
        let size = self.rows.size() + all().map(growth).sum::<u64>();
        if size > quota { Err(Verdict::OverQuota { size, quota }) } else { Ok(()) }
    }

    /// Whether a prepared transaction has read or written `key`, or a starving one has reserved it.
    pub(super) fn is_needed(&self, key: &Key) -> bool {
        self.prepared.values().any(|it| it.writes.contains_key(key) || it.reads.has(key))
            || self.reservations.values().any(|it| it.until > self.clock && it.reads.has(key))
    }

    pub(super) fn drop_ended_reservations(&mut self) {
        let standing = self.reservations.iter().filter(|(_, it)| it.until > self.clock);
        self.reservations = standing.map(|(age, it)| (*age, it.clone())).collect();
    }

    /// What has become of a transaction, or `None` if the store has not heard of it. One that is prepared
    /// stays so however old it is.
    pub(crate) fn verdict(&self, id: TransactionId) -> Option<Verdict> {
        if self.prepared.contains_key(&id) { Some(Verdict::Prepared) } else { self.outcomes.verdict(id) }
    }
}

fn reserved(key: &Key, by: TransactionId) -> Conflict {
    Conflict::Reserved { key: key.to_string(), by }
}
