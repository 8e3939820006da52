//! Keeping the log within a budget of memory, whatever the size of its entries.
//!
//! The budget is half of what the state takes, or `compact_at` if that is more. So writing snapshots costs a fixed
//! share of the work however large the store is.
//!
//! | The entries after the last snapshot take | Then |
//! |---|---|
//! | One budget | A snapshot begins. It is [paced](super::log::Log::write_snapshot) to end well before the next line |
//! | Two budgets, while it is written | The log is full: a leader declines proposals, and a follower delays its answers |
//!
//! Once the snapshot is durable, the entries that it covers are purged, but for a few. A leader puts that off while
//! a follower that answers still lacks them: one that has been sent a snapshot needs all that has come since. But when
//! the whole log outgrows [`LONGEST_LOG`] budgets, it gives up on such followers, and they get the latest snapshot.

use entente_core::Time;
use openraft::LogIdOptionExt;

use super::consensus::Consensus;
use super::types::LogId;

const LONGEST_LOG: usize = 4;

#[derive(Default)]
pub(super) struct Compaction {
    /// The snapshot for which a purge was last asked for.
    purged_for: Option<LogId>,
    /// The snapshot that was the latest when another was last asked for, and when that was.
    asked: Option<(Option<LogId>, Time)>,
    /// When followers were last given up on.
    gave_up: Option<Time>,
}

impl Compaction {
    /// Starts the tasks that are due, and says whether there were any. It is called in each step.
    pub(super) fn advance(&mut self, consensus: &Consensus, now: Time) -> bool {
        let (log, tuning) = (consensus.log(), consensus.tuning);
        let snapshot = consensus.metrics(|metrics| metrics.snapshot);
        let (applied, budget) = {
            let applied = consensus.applied();
            (applied.last, tuning.compact_at.max(applied.state.memory() / 2))
        };
        let [covered, through_applied, all] =
            log.memory_before([snapshot.next_index(), applied.next_index(), u64::MAX]);
        let is_writing = log.is_writing_snapshot();
        log.set_full(is_writing && all - covered > 2 * budget);

        let is_due = through_applied.saturating_sub(covered) > budget
            && !is_writing
            && self.asked.is_none_or(|(latest, at)| latest != snapshot || now - at >= tuning.heartbeat())
            && log.journal.writing_for(now) < tuning.failover;
        if is_due {
            self.asked = Some((snapshot, now));
            consensus.spawn(async move |raft| drop(raft.trigger().snapshot().await));
        }

        let is_wanted = || {
            let behind = consensus.followers_before(log.last_unneeded(snapshot));
            all <= LONGEST_LOG * budget && behind.iter().any(|it| consensus.network.hears(it.node))
        };
        let must_purge = self.purged_for != snapshot && !is_wanted();
        if must_purge {
            self.purged_for = snapshot;
            if let Some(index) = log.last_unneeded(snapshot) {
                consensus.spawn(async move |raft| drop(raft.trigger().purge_log(index).await));
            }
        }

        // openraft doesn't purge entries while it is sending them to anyone.
        let is_held_back = !must_purge
            && self.purged_for == snapshot
            && all > 2 * budget
            && covered > tuning.spare_bytes()
            && self.gave_up.is_none_or(|at| now - at >= tuning.heartbeat());
        if is_held_back {
            self.gave_up = Some(now);
            consensus.give_up_on_followers_before(log.last_unneeded(snapshot));
        }
        is_due || must_purge || is_held_back
    }
}
