//! The replicated state, and what each command does to it.
//!
//! Concurrency control is optimistic. A transaction reads one revision of the rows on its own node,
//! and sends what it read and wrote through the log. Every node then comes to the same verdict: it
//! commits if what it read is still so, which makes the log's order a serial order.

mod command;
mod history;
mod ledger;
mod origin;
mod pieces;

use std::sync::Arc;

use entente_txn::bytes::Bytes;
use entente_txn::key::{Key, Span};
use entente_txn::writes::WriteSet;
use entente_txn::{Attempt, Conflict, TransactionId};
use serde::{Deserialize, Serialize};

pub(crate) use self::command::{Command, Footprint, Proposal, Reads, Roster, Verdict, first_in};
pub(crate) use self::history::History;
pub(crate) use self::ledger::{Ledger, MEMORY};
pub(crate) use self::origin::{Origin, minute_of};
pub(crate) use self::pieces::{Piece, chunks};
use crate::planted::Bug;

/// A copy costs nothing, and stays as it was while the original changes.
pub(crate) type Map<K, V> = rpds::RedBlackTreeMapSync<K, V>;

/// How often old outcomes are dropped, in milliseconds.
const SWEEP: u64 = MEMORY / 60;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    /// The revision that wrote it.
    pub(crate) revision: u64,
    pub(crate) value: Bytes,
}

/// What a transaction that keeps losing has read. Younger ones may not change it for a while.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    reads: Reads,
    until: u64,
}

/// The state at one point of the log, but for its history. Clones are cheap.
#[derive(Clone, Debug, Default)]
pub(crate) struct Data {
    /// It goes up by one with each transaction that writes.
    pub(crate) revision: u64,
    /// `None` if the store began empty.
    pub(crate) origin: Option<Origin>,
    pub(crate) rows: Map<Key, Row>,
    pub(crate) prepared: Map<TransactionId, Arc<Footprint>>,
    pub(crate) ledger: Ledger,
    pub(crate) roster: Option<Arc<Roster>>,
    /// By the transaction's age.
    claims: Map<TransactionId, Claim>,
    clock: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    pub(crate) data: Data,
    pub(crate) history: History,
}

impl Data {
    pub(crate) fn scan<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = (&'a Key, &'a Row)> {
        self.rows.range(&span.start..).take_while(|(key, _)| **key < span.end)
    }

    /// Why a transaction with this footprint can't be ordered here.
    pub(crate) fn objection(&self, footprint: &Footprint) -> Option<Conflict> {
        let Reads { revision, keys, spans } = &footprint.reads;
        let old = |row: &Row| row.revision <= *revision;
        let key = keys.iter().find(|(key, was)| self.rows.get(key).map_or(**was, |row| !(**was && old(row))));
        if let Some((key, _)) = key {
            return Some(Conflict::Stale { key: key.to_string() });
        }
        let count = |span| self.scan(span).try_fold(0, |count, (_, row)| old(row).then_some(count + 1));
        if let Some((span, _)) = spans.iter().find(|(span, rows)| count(span) != Some(*rows))
            && !Bug::Phantoms.is_planted()
        {
            return Some(Conflict::Stale { key: format!("the range from {}", span.start) });
        }
        self.prepared.iter().find_map(|(by, held)| Some(reserved(footprint.clash(held)?, *by)))
    }

    /// Lets a transaction in, or aborts it.
    fn admit(&mut self, attempt: Attempt, footprint: &Footprint) -> Result<(), Verdict> {
        let objection = self.objection(footprint).or_else(|| {
            let mut claims = self.claims.range(..attempt.age).filter(|(_, claim)| claim.until > self.clock);
            claims.find_map(|(by, claim)| Some(reserved(claim.reads.spoilt_by(&footprint.writes)?, *by)))
        });
        let Some(conflict) = objection else {
            self.claims.remove_mut(&attempt.age);
            return Ok(());
        };
        if let Some(excess) = attempt.retries.checked_sub(Attempt::PATIENCE) {
            // From a tenth of a second, doubling until the transaction has the time that it needs.
            let until = self.clock.saturating_add(100 << excess.min(7));
            self.claims.insert_mut(attempt.age, Claim { reads: footprint.reads.clone(), until });
        }
        Err(self.ledger.record(attempt.id, Verdict::Aborted(Some(conflict)), self.clock))
    }

    /// A prepared transaction is undecided however old it is.
    pub(crate) fn verdict(&self, id: TransactionId) -> Option<Verdict> {
        if self.prepared.contains_key(&id) { Some(Verdict::Prepared) } else { self.ledger.verdict(id) }
    }
}

fn reserved(key: &Key, by: TransactionId) -> Conflict {
    Conflict::Reserved { key: key.to_string(), by }
}

impl State {
    /// The oldest revision that a watch can begin after.
    pub(crate) fn oldest(&self) -> u64 {
        self.data.revision.saturating_sub(self.history.revisions.len() as u64)
    }

    /// Begins a new history with the rows as they are.
    pub(crate) fn begin_at(&mut self, origin: Origin) {
        (self.data.revision, self.data.origin) = (origin.revision, Some(origin));
        self.history = History::default();
    }

    pub(crate) fn apply(&mut self, proposal: &Proposal) -> Vec<Verdict> {
        let data = &mut self.data;
        let before = data.clock;
        data.clock = before.saturating_add(proposal.elapsed);
        if data.clock / SWEEP > before / SWEEP {
            data.ledger.sweep(data.clock);
            let standing = data.claims.iter().filter(|(_, claim)| claim.until > data.clock);
            data.claims = standing.map(|(age, claim)| (*age, claim.clone())).collect();
        }
        proposal.commands.iter().map(|command| self.obey(command).unwrap_or_else(|verdict| verdict)).collect()
    }

    fn obey(&mut self, command: &Command) -> Result<Verdict, Verdict> {
        let data = &mut self.data;
        match command {
            Command::Commit(attempt, footprint) => {
                data.verdict(attempt.id).filter(|_| !Bug::AppliesTwice.is_planted()).map_or(Ok(()), Err)?;
                data.admit(*attempt, footprint)?;
                data.ledger.record(attempt.id, Verdict::Done, data.clock);
                self.write(&footprint.writes);
            }
            Command::Prepare(attempt, footprint) => {
                data.verdict(attempt.id).map_or(Ok(()), Err)?;
                data.admit(*attempt, footprint)?;
                data.prepared.insert_mut(attempt.id, footprint.clone());
                return Ok(Verdict::Prepared);
            }
            Command::Decide { id, commit, note } => {
                let is_final = |verdict: &Verdict| !matches!(verdict, Verdict::Prepared | Verdict::Recalled);
                data.verdict(*id).filter(is_final).map_or(Ok(()), Err)?;
                let held = data.prepared.get(id).cloned();
                data.prepared.remove_mut(id);
                if !commit {
                    return Ok(data.ledger.record(*id, Verdict::Aborted(None), data.clock));
                }
                data.ledger.record(*id, Verdict::Done, data.clock);
                note.iter().for_each(|note| data.ledger.unfinished.insert_mut(*id, note.clone()));
                held.iter().for_each(|held| self.write(&held.writes));
            }
            Command::Recall(id) => {
                data.verdict(*id).map_or(Ok(()), Err)?;
                return Ok(data.ledger.record(*id, Verdict::Recalled, data.clock));
            }
            Command::Finish(id) if data.ledger.unfinished.remove_mut(id) => {
                data.ledger.record(*id, Verdict::Done, data.clock);
            }
            Command::Enrol(life) => data.ledger.enrol(*life),
            Command::Release(age) => drop(data.claims.remove_mut(age)),
            Command::Follow(new) if data.roster.as_ref().is_none_or(|old| old.version < new.version) => {
                data.roster = Some(Arc::new(new.clone()));
            }
            Command::Renumber(random) if data.origin.is_none() => {
                let origin = Origin::draw(data.revision, 1, *random);
                self.begin_at(origin);
            }
            Command::Finish(_) | Command::Follow(_) | Command::Renumber(_) => {}
        }
        Ok(Verdict::Done)
    }

    pub(crate) fn write(&mut self, writes: &Arc<WriteSet>) {
        if writes.is_empty() {
            return;
        }
        let Data { revision, rows, .. } = &mut self.data;
        *revision += 1;
        for (key, value) in &**writes {
            match value {
                Some(value) => {
                    rows.insert_mut(key.clone(), Row { revision: *revision, value: value.clone() })
                }
                None => drop(rows.remove_mut(key)),
            }
        }
        self.history.push(writes.clone());
    }
}
