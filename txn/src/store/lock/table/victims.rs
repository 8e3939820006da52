//! Asking the deadlock policy whom to abort when an owner has to wait.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::hash::Hash;

use entente_deadlock::{Abort, Policy, Victim, WaitForGraph};

use super::{Level, LockTable, Phase};
use crate::Conflict;
use crate::store::scheduler::{Signals, Slot};

impl<N: Copy + Ord + Hash + Display> LockTable<N> {
    /// Applies the policy to an owner's wait, if it has one.
    pub(super) fn apply_policy(&mut self, slot: Slot, signals: &mut Signals) {
        while self.owners[slot].waiting.is_some() {
            let mut aborts = self.victims(slot);
            aborts.retain(|abort| {
                matches!(self.owners[abort.victim.1].phase, Phase::Growing | Phase::Shrinking)
            });
            if aborts.is_empty() {
                return;
            }
            for Abort { victim: (_, victim), reason, .. } in aborts {
                self.owners[victim].phase = Phase::Aborting;
                self.cancel(victim, signals);
                let reason = reason.map(|(name, _)| name.to_string(), |level| level.to_string());
                signals.victims.push((victim, Conflict::Deadlock(reason)));
            }
        }
    }

    fn named(&self, slot: Slot) -> (N, Slot) {
        (self.owners[slot].name.expect("an owner has begun"), slot)
    }

    fn victims(&self, slot: Slot) -> Vec<Abort<(N, Slot), Level>> {
        if let Policy::Detect(rule) = self.policy {
            return self.detect(slot, rule);
        }
        let aborts = if self.owners[slot].waits_for_anyone { Vec::new() } else { self.prevent(slot) };
        if aborts.is_empty() && self.exempt > 0 { self.detect(slot, Victim::Youngest) } else { aborts }
    }

    fn prevent(&self, slot: Slot) -> Vec<Abort<(N, Slot), Level>> {
        let Some((level, mode, place)) = &self.owners[slot].waiting else { return Vec::new() };
        let rivals =
            self.locks[level].rivals(slot, *mode, *place, |other| self.owners[other].waits_for_anyone);
        let rivals = rivals.into_iter().map(|rival| self.named(rival));
        self.policy.prevent(&self.named(slot), level, rivals, |&(_, slot)| self.standing(slot))
    }

    fn detect(&self, slot: Slot, rule: Victim) -> Vec<Abort<(N, Slot), Level>> {
        let (named, standing) = (|slot| self.named(slot), |&(_, slot): &(N, Slot)| self.standing(slot));
        if !self.is_waited_for(slot) {
            return Vec::new();
        }
        // The graph is built afresh from what can be reached, so no edge in it is ever out of date.
        let (mut graph, mut seen, mut next) = (WaitForGraph::new(), BTreeSet::from([slot]), vec![slot]);
        let mut returns = false;
        while let Some(waiter) = next.pop() {
            let Some((level, mut blockers)) = self.wait_of(waiter) else { continue };
            blockers.retain(|&blocker| self.owners[blocker].waiting.is_some());
            returns |= blockers.contains(&slot);
            next.extend(blockers.iter().filter(|&&blocker| seen.insert(blocker)));
            if !blockers.is_empty() {
                graph.set_wait(named(waiter), level.clone(), blockers.into_iter().map(named));
            }
        }
        let cycles = if returns { graph.resolve(&named(slot), rule, standing) } else { Vec::new() };
        cycles.into_iter().map(Abort::from).collect()
    }
}
