//! Applying the log's commands to the state.

use std::sync::Arc;

use entente_txn::internal::WriteSet;

use super::command::{Add, Command, Footprint, Verdict};
use super::data::Data;
use super::history::History;
use super::origin::Origin;
use super::outcomes::RETENTION;
use super::rows::Row;

/// How often old outcomes and reservations are dropped, in milliseconds of the state's clock.
const SWEEP_INTERVAL: u64 = RETENTION / 60;

/// All that the log's entries add up to, which is also what a snapshot holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    pub(crate) data: Data,
    pub(crate) history: History,
}

impl State {
    /// The oldest revision that a watch can begin after.
    pub(crate) fn oldest(&self) -> u64 {
        self.data.revision.saturating_sub(self.history.revisions.len() as u64)
    }

    /// About how many bytes of memory it takes.
    pub(crate) fn memory(&self) -> usize {
        self.data.rows.size() as usize + self.history.size + self.data.outcomes.memory()
    }

    /// Keeps the rows, but begins a new history whose revisions count on from `origin`.
    pub(crate) fn begin_at(&mut self, origin: Origin) {
        (self.data.revision, self.data.origin) = (origin.revision, Some(origin));
        self.history = History::default();
    }

    /// Moves the state's clock on, and says whether a [`sweep`](Self::sweep) is due.
    pub(crate) fn advance_clock(&mut self, milliseconds: u64) -> bool {
        let before = self.data.clock;
        self.data.clock = before.saturating_add(milliseconds);
        self.data.clock / SWEEP_INTERVAL > before / SWEEP_INTERVAL
    }

    /// Drops old outcomes and reservations, with about `limit` units of work, and says whether it has finished.
    ///
    /// It must finish before the next command is executed. Nodes with different limits then stay the same.
    pub(crate) fn sweep(&mut self, limit: usize) -> bool {
        let finished = self.data.outcomes.forget_old(self.data.clock, limit);
        if finished {
            self.data.drop_ended_reservations();
        }
        finished
    }

    /// About how many keys and ranges it takes to execute a command.
    pub(crate) fn cost(&self, command: &Command) -> usize {
        let Data { prepared, reservations, .. } = &self.data;
        1 + match command {
            Command::Commit(_, it) | Command::Prepare(_, it) => {
                let own = it.reads.keys.len() + it.reads.spans.len() + it.writes.len();
                own * (1 + (prepared.size() + reservations.size()) / 16)
            }
            Command::Decide { id, .. } => prepared.get(id).map_or(0, |it| it.writes.len()),
            Command::Expire(limit) => *limit as usize * (4 + (prepared.size() + reservations.size()) / 16),
            _ => 0,
        }
    }

    /// Carries out one command of the log.
    pub(crate) fn execute(&mut self, command: &Command) -> Verdict {
        self.try_execute(command).err().unwrap_or(Verdict::Done)
    }

    /// Like [`execute`](Self::execute). The error is a verdict that is known before the end, such as the
    /// earlier outcome of a transaction that was sent twice.
    fn try_execute(&mut self, command: &Command) -> Result<(), Verdict> {
        let data = &mut self.data;
        match command {
            Command::Commit(attempt, footprint) => {
                let earlier = data.verdict(attempt.id);
                earlier.map_or(Ok(()), Err)?;
                data.validate(*attempt, footprint)?;
                data.outcomes.record(attempt.id, Verdict::Done, data.clock);
                self.write(&footprint.writes, false);
            }
            Command::Prepare(attempt, footprint) => {
                data.verdict(attempt.id).map_or(Ok(()), Err)?;
                data.validate(*attempt, footprint)?;
                data.prepared.insert_mut(attempt.id, footprint.clone());
                return Err(Verdict::Prepared);
            }
            Command::Decide { id, commit, note } => {
                let is_final = |verdict: &Verdict| !matches!(verdict, Verdict::Prepared | Verdict::Recalled);
                data.verdict(*id).filter(is_final).map_or(Ok(()), Err)?;
                let prepared = data.prepared.get(id).cloned();
                data.prepared.remove_mut(id);
                if !commit {
                    return Err(data.outcomes.record(*id, Verdict::Aborted(None), data.clock));
                }
                data.outcomes.record(*id, Verdict::Done, data.clock);
                note.iter().for_each(|note| data.outcomes.unfinished.insert_mut(*id, note.clone()));
                prepared.iter().for_each(|prepared| self.write(&prepared.writes, false));
            }
            Command::Recall(id) => {
                data.verdict(*id).map_or(Ok(()), Err)?;
                return Err(data.outcomes.record(*id, Verdict::Recalled, data.clock));
            }
            Command::Finish(id) if data.outcomes.unfinished.remove_mut(id) => {
                data.outcomes.record(*id, Verdict::Done, data.clock);
            }
            Command::Add(add) => return self.add(add).and_then(|sum| Err(Verdict::Sum(sum))),
            Command::SetQuota(quota) => data.quota = Some(*quota),
            Command::Reading(reading) => data.on_reading(*reading),
            Command::Expire(limit) => {
                let deletions = Arc::new(data.expired(*limit as usize));
                self.write(&deletions, false);
            }
            Command::Enrol(coordinator) => data.outcomes.enrol(*coordinator),
            Command::Register { client, turn } => data.outcomes.register(*client, *turn),
            Command::Release(age) => drop(data.reservations.remove_mut(age)),
            Command::SetVoters(new) if data.roster.as_ref().is_none_or(|old| old.version < new.version) => {
                data.roster = Some(Arc::new(new.clone()));
            }
            Command::Renumber(random) if data.origin.is_none() => {
                let origin = Origin::draw(data.revision, 1, *random);
                self.begin_at(origin);
            }
            Command::Finish(_) | Command::SetVoters(_) | Command::Renumber(_) => {}
        }
        Ok(())
    }

    /// Carries out an add, and gives its sum. One that is sent again gets the same sum.
    fn add(&mut self, Add { attempt, key, delta, width, oldest_unanswered }: &Add) -> Result<i128, Verdict> {
        let (data, id) = (&mut self.data, attempt.id);
        if let Some(earlier) = data.verdict(id) {
            return data.outcomes.sum_of(id).ok_or(earlier);
        }
        let added = width.add(data.rows.get(key).map(|row| &row.value), *delta);
        let writes =
            Arc::new(WriteSet::from([(key.clone(), added.as_ref().ok().map(|(_, row)| row.clone()))]));
        // It has read nothing that it could reserve, so its retries don't count.
        let mut first_try = *attempt;
        first_try.retries = 0;
        data.validate(first_try, &Footprint { writes: writes.clone(), ..Footprint::default() })?;
        let (sum, _) = added.map_err(|why| data.refuse(id, Verdict::NoSum(why)))?;
        data.outcomes.record(id, Verdict::Done, data.clock);
        data.outcomes.keep_sum(id, sum, *oldest_unanswered);
        self.write(&writes, true);
        Ok(sum)
    }

    /// Makes the next revision, unless `writes` changes no row of a table. A key that it sets loses its deadline,
    /// unless it `keeps` those.
    fn write(&mut self, writes: &Arc<WriteSet>, keeps: bool) {
        let writes = self.data.apply_expiries(writes, keeps);
        if writes.is_empty() {
            return;
        }
        let Data { revision, rows, .. } = &mut self.data;
        *revision += 1;
        for (key, value) in &*writes {
            match value {
                Some(value) => rows.insert(key.clone(), Row { revision: *revision, value: value.clone() }),
                None => rows.remove(key),
            }
        }
        self.history.push(writes);
    }
}
