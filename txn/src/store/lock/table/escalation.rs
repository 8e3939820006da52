//! Lock escalation: replacing an owner's many record locks with one on their table, or on the database.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::Hash;

use super::{Level, LockTable, Mode, Phase};
use crate::kv::key::Key;
use crate::store::scheduler::{Signals, Slot};

impl<N: Copy + Ord + Hash + Display> LockTable<N> {
    /// Trades many small locks for a large one. It never waits, so it can't cause a deadlock.
    pub(super) fn escalate(&mut self, slot: Slot, signals: &mut Signals) {
        self.owners[slot].within = None;
        let mut tables = BTreeMap::<Key, [usize; 2]>::new();
        for (level, mode) in self.held(slot) {
            match level {
                Level::Database => {}
                Level::Table(key) => drop(tables.entry(key.clone()).or_default()),
                Level::Range(range) => {
                    tables.entry(range.0.table_start()).or_default()[0] +=
                        usize::from(mode.covers(Mode::Shared));
                }
                Level::Record(key) => {
                    tables.entry(key.table_start()).or_default()[usize::from(mode != Mode::Shared)] += 1;
                }
            }
        }
        let many = self.escalation.div_ceil(4).max(1);
        let mut wanted = Vec::new();
        if tables.len() >= self.escalation.div_ceil(2).max(2) {
            let reads_only = self.mode_of(slot, &Level::Database) == Some(Mode::IntentionShared);
            wanted.push((Level::Database, if reads_only { Mode::Shared } else { Mode::Exclusive }));
        }
        for (table, [reads, writes]) in tables {
            if writes >= many || reads >= many {
                wanted
                    .push((Level::Table(table), if writes >= many { Mode::Exclusive } else { Mode::Shared }));
            }
        }
        for (level, mode) in wanted {
            if self.owners[slot].phase == Phase::Growing {
                self.request(slot, &level, mode, false, signals);
            }
        }
        let mut held = std::mem::take(&mut self.owners[slot].held);
        held.retain(|level| {
            let mode = self.mode_of(slot, level).expect("it is held");
            let covers = |above: Level| self.mode_of(slot, &above).is_some_and(|above| above.covers(mode));
            let covered = (*level != Level::Database && covers(Level::Database))
                || level.key().is_some_and(|key| covers(Level::Table(key.table_start())));
            if covered {
                self.leave(level.clone(), signals, |lock| lock.release(slot));
            }
            !covered
        });
        self.owners[slot].escalate_at = self.escalation.max(2 * held.len());
        self.owners[slot].held = held;
    }
}
