//! What a coordinator keeps across restarts.
//!
//! Presumed abort takes the lack of a commit record for an abort. That is sound only for transactions of an
//! incarnation (one run of the node) that wrote to this very log. So each incarnation is recorded before it
//! asks anyone to prepare, and an empty log presumes nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use entente_core::{Context, Incarnation, Member, Protocol};
use serde::{Deserialize, Serialize};

use super::decision::Decision;
use crate::TransactionId;
use crate::commit::{HeuristicOutcome, Site};
use crate::recent_ids::RecentIds;

/// The most incarnations of this node that are remembered. Only those that began a transaction count.
const MAX_INCARNATIONS: usize = 1 << 14;
/// The most incarnations of other nodes that are remembered.
const MAX_PEERS: usize = 1 << 12;
/// The most forced outcomes that are remembered. Those with the lowest ids go first.
const MAX_FORCED: usize = 1 << 14;
/// The log is rewritten when it has this many more records than twice what it needs.
const SLACK: usize = if cfg!(test) { 32 } else { 1 << 14 };

/// The order of the variants, and of their fields, is the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::commit) enum Record {
    /// An incarnation of this node. It replaces any earlier record of the same incarnation.
    Incarnation(IncarnationRecord),
    /// The decision, with the sites that must hear it.
    Commit(TransactionId, Vec<Site>),
    /// The transaction committed, and every site knows.
    End(TransactionId),
    /// The commits that are still remembered, when the log is rewritten.
    Committed(RecentIds),
    /// Like `Commit`, when some participant gave a local id.
    CommitWithLocalIds(TransactionId, Decision),
    /// An outcome that an operator forced. It replaces any earlier one for the same transaction.
    Forced(Forced),
    /// A site has not followed a decision. It is sent that decision no more.
    Heuristic(HeuristicOutcome),
    /// An operator has dealt with this transaction's heuristic outcomes.
    Repaired(TransactionId),
    /// This incarnation of another node belongs to this cluster.
    Peer(Member),
}

impl Record {
    pub(super) fn commit(id: TransactionId, decision: Decision) -> Self {
        match decision.local_ids.is_empty() {
            true => Self::Commit(id, decision.sites),
            false => Self::CommitWithLocalIds(id, decision),
        }
    }
}

/// An outcome that an operator has forced at this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::commit) struct Forced {
    pub(super) id: TransactionId,
    pub(super) commit: bool,
    /// Whether it ended a branch of this node's store, and no contrary decision has been heard since.
    pub(super) at_store: bool,
    /// Whether it was known to have committed, and the operator gave up on the sites that hadn't confirmed.
    pub(super) ends_delivery: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::commit) struct IncarnationRecord {
    pub(super) incarnation: Incarnation,
    /// Whether the shared log has enrolled it, and so has its decisions in place of this log.
    pub(super) shared: bool,
    /// The sites that it has asked to commit in one phase. Only they know how those commits ended.
    pub(super) one_phase_sites: BTreeSet<Site>,
}

/// What the records of the coordinator's log add up to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct DurableState {
    /// Oldest first.
    incarnations: VecDeque<IncarnationRecord>,
    /// The commits that some site has yet to confirm.
    pub(super) unfinished: BTreeMap<TransactionId, Decision>,
    pub(super) committed: RecentIds,
    pub(super) forced: BTreeMap<TransactionId, Forced>,
    /// Oldest first.
    pub(super) heuristics: Vec<HeuristicOutcome>,
    /// Oldest first.
    pub(super) peers: VecDeque<Member>,
    /// The latest commit with local ids whose `End` record hasn't been synced.
    unsynced_end: Option<TransactionId>,
    records: usize,
}

impl DurableState {
    pub(super) fn incarnation(&self, incarnation: Incarnation) -> Option<&IncarnationRecord> {
        self.incarnations.iter().rev().find(|it| it.incarnation == incarnation)
    }

    pub(super) fn has_committed(&self, id: TransactionId) -> bool {
        self.unfinished.contains_key(&id) || self.committed.has(id) || self.has_given_up_delivering(id)
    }

    pub(super) fn has_given_up_delivering(&self, id: TransactionId) -> bool {
        self.forced.get(&id).is_some_and(|forced| forced.ends_delivery)
    }

    pub(super) fn apply(&mut self, record: Record) {
        self.records += 1;
        match record {
            Record::Incarnation(incarnation) => {
                self.incarnations.pop_back_if(|last| last.incarnation == incarnation.incarnation);
                self.incarnations.push_back(incarnation);
                if self.incarnations.len() > MAX_INCARNATIONS {
                    self.incarnations.pop_front();
                }
            }
            Record::Commit(id, sites) => {
                self.unfinished.insert(id, Decision { sites, ..Decision::default() });
            }
            Record::CommitWithLocalIds(id, decision) => drop(self.unfinished.insert(id, decision)),
            Record::End(id) => {
                self.unfinished.remove(&id);
                self.committed.add(id);
            }
            Record::Committed(ids) => self.committed = ids,
            Record::Forced(forced) => {
                if self.forced.len() >= MAX_FORCED {
                    self.forced.pop_first();
                }
                self.forced.insert(forced.id, forced);
            }
            Record::Heuristic(outcome) => {
                if let Some(decision) = self.unfinished.get_mut(&outcome.id) {
                    decision.sites.retain(|site| *site != outcome.site);
                }
                self.heuristics.retain(|it| (it.id, &it.site) != (outcome.id, &outcome.site));
                self.heuristics.push(outcome);
            }
            Record::Repaired(id) => self.heuristics.retain(|it| it.id != id),
            Record::Peer(peer) => {
                if self.peers.len() >= MAX_PEERS {
                    self.peers.pop_front();
                }
                self.peers.push_back(peer);
            }
        }
    }

    /// Writes a record, and has it synced if it is `forced`. Either way it counts in memory at once.
    pub(super) fn write(
        &mut self,
        record: Record,
        forced: bool,
        cx: &mut Context<'_, impl Protocol<Record = Record>>,
    ) {
        match record {
            _ if forced => self.unsynced_end = None,
            Record::End(id) if self.unfinished.get(&id).is_some_and(|it| !it.local_ids.is_empty()) => {
                self.unsynced_end = Some(id);
            }
            _ => {}
        }
        self.apply(record.clone());
        let needed = self.incarnations.len() + self.unfinished.len() + self.committed.words();
        if self.records > SLACK + 2 * (needed + self.forced.len() + self.heuristics.len() + self.peers.len())
        {
            self.rewrite(cx);
        } else if forced {
            cx.persist(record);
        } else {
            cx.persist_lazily(record);
        }
    }

    /// Syncs the `End` records of commits that have local ids. Otherwise a crash could have such a commit
    /// delivered again months later, when its participant no longer knows how it ended and would report a
    /// heuristic outcome.
    pub(super) fn sync_ends(&mut self, cx: &mut Context<'_, impl Protocol<Record = Record>>) {
        if let Some(id) = self.unsynced_end {
            self.write(Record::End(id), true, cx);
        }
    }

    fn rewrite(&mut self, cx: &mut Context<'_, impl Protocol<Record = Record>>) {
        let mut records = vec![Record::Committed(self.committed.clone())];
        records.extend(self.incarnations.iter().cloned().map(Record::Incarnation));
        records.extend(self.unfinished.iter().map(|(id, decision)| Record::commit(*id, decision.clone())));
        records.extend(self.forced.values().copied().map(Record::Forced));
        records.extend(self.heuristics.iter().cloned().map(Record::Heuristic));
        records.extend(self.peers.iter().copied().map(Record::Peer));
        self.records = records.len();
        cx.compact(records);
    }
}

#[cfg(test)]
mod tests {
    use entente_core::{Effect, Time};

    use super::*;
    use crate::commit::{Heuristic, Outcome};

    const ORIGIN: &[u8] = b"\x01\xab\0\0\0\0\0\0\0";

    /// Records with their stored bytes, which must never change.
    fn samples() -> [(Record, Vec<u8>); 5] {
        let (id, site) = ("5.1.ab".parse::<TransactionId>().unwrap(), Site::Outside("db".into()));
        let decision =
            Decision { sites: vec![site.clone()], local_ids: [("db".into(), "731".into())].into() };
        let forced = Forced { id, commit: false, at_store: true, ends_delivery: false };
        let outcome =
            HeuristicOutcome { id, decision: Outcome::Committed, site, found: Heuristic::RolledBack };
        let stored = |tag: u8, fields: &[u8]| [&[tag, 5], ORIGIN, fields].concat();
        [
            (Record::Repaired(id), stored(7, b"")),
            (Record::Heuristic(outcome), stored(6, b"\0\x01\x02db\x01")),
            (Record::CommitWithLocalIds(id, decision), stored(4, b"\x01\x01\x02db\x01\x02db\x03731")),
            (Record::Forced(forced), stored(5, b"\0\x01\0")),
            (Record::Peer(id.origin), [&[8], ORIGIN].concat()),
        ]
    }

    #[test]
    fn stored_records_keep_their_bytes() {
        for (record, bytes) in samples() {
            assert_eq!(postcard::to_stdvec(&record).unwrap(), bytes, "{record:?}");
        }
    }

    #[test]
    fn a_rewritten_log_keeps_local_ids_peers_and_what_operators_need() {
        let (mut log, mut rewritten) = (DurableState::default(), Vec::new());
        samples().into_iter().for_each(|(record, _)| log.apply(record));
        let mut sink = |effect| {
            if let Effect::Compact(records) = effect {
                rewritten = records;
            }
        };
        log.rewrite(&mut Context::<crate::commit::protocol::TwoPhase>::new(
            TransactionId::ZERO.origin,
            Time::ZERO,
            &mut sink,
        ));
        assert!(samples()[1..].iter().all(|(record, _)| rewritten.contains(record)), "{rewritten:?}");
    }
}
