//! Confirming a knot, and aborting its victim.

use std::collections::BTreeSet;

use entente_core::{Incarnation, Member, NodeId, Time};

use super::knot::{self, Knot, Sighting};
use super::{Host, Kind, MAX_ENTRIES, MAX_WAITS, Serial, SightingOf, Step, Verdict};

/// How many periods a trial may take. A witness vouches for twice as long, counted from later, so its
/// word outlasts the trial even if the trial's end never reaches it.
const TRIAL_PERIODS: u32 = 2;

#[derive(Clone, Debug)]
pub(super) struct Trial<O, R> {
    serial: Serial,
    knot: Knot<O, R>,
    unheard: BTreeSet<NodeId>,
    deadline: Time,
    accusers: BTreeSet<(NodeId, O)>,
}

fn witnesses<O, R>(knot: &[Sighting<O, R>]) -> BTreeSet<NodeId> {
    knot.iter().flat_map(|sighting| [sighting.waits_at.id, sighting.seen_at.id]).collect()
}

impl<H: Host> Step<'_, H> {
    pub(super) fn on_accuse(&mut self, accuser: (NodeId, H::Owner), knot: Knot<H::Owner, H::Resource>) {
        let Some(victim) = knot.first().map(|sighting| sighting.waiter.id) else { return };
        if knot.len() > MAX_WAITS
            || knot[0].waits_at != self.me
            || !witnesses(&knot).into_iter().all(|node| self.state.admits(node))
        {
            return;
        }
        if let Some(trial) = self.state.trials.get_mut(&victim) {
            if trial.accusers.len() < MAX_WAITS {
                trial.accusers.insert(accuser);
            }
            return;
        }
        if !self.still_so(&knot) {
            let aborted = self.state.condemned.contains_key(&victim);
            return self.send(accuser.0, Kind::Again { owner: accuser.1, aborted });
        }
        let (serial, unheard) = (self.serial(), witnesses(&knot));
        for &node in &unheard {
            let claims = knot.iter().filter(|s| s.waits_at.id == node || s.seen_at.id == node);
            self.send(node, Kind::Confirm { trial: serial, victim, claims: claims.cloned().collect() });
        }
        let (deadline, accusers) = (self.now + TRIAL_PERIODS * self.state.period, BTreeSet::from([accuser]));
        self.state.trials.insert(victim, Trial { serial, knot, unheard, deadline, accusers });
    }

    /// Whether all that `claims` say of this node is true, and was said of this life of it.
    fn still_so(&self, claims: &[SightingOf<H>]) -> bool {
        #[cfg(test)]
        if self.state.flaw == Some(super::Flaw::NoConfirmation) {
            return true;
        }
        claims.iter().all(|claim| {
            let waits = || self.waits(&claim.waiter.owner).iter().any(|waiter| waiter.id == claim.waiter.id);
            let blocked = || {
                let now = self.host.blockers(&claim.waiter, claim.waits_at.id);
                claim.blockers.iter().all(|blocker| now.contains(blocker))
            };
            (claim.waits_at.id != self.me.id || (claim.waits_at == self.me && waits()))
                && (claim.seen_at.id != self.me.id || (claim.seen_at == self.me && blocked()))
        })
    }

    pub(super) fn on_confirm(&mut self, trial: Serial, victim: u64, claims: &[SightingOf<H>]) {
        if claims.len() > MAX_WAITS || self.state.vouched.len() >= MAX_ENTRIES {
            return;
        }
        let still_so = self.still_so(claims);
        let until = self.now + 2 * TRIAL_PERIODS * self.state.period;
        for claim in claims.iter().filter(|claim| still_so && claim.waits_at == self.me) {
            self.state.vouched.insert((claim.waiter.id, trial), until);
        }
        self.send(trial.0.id, Kind::Confirmed { trial, victim, still_so });
    }

    pub(super) fn on_confirmed(&mut self, from: NodeId, serial: Serial, victim: u64, still_so: bool) {
        let Some(trial) = self.state.trials.get_mut(&victim).filter(|trial| trial.serial == serial) else {
            return;
        };
        if still_so {
            trial.unheard.remove(&from);
            self.judge(victim);
        } else {
            self.close(victim, false);
        }
    }

    pub(super) fn on_closed(&mut self, trial: Serial, waits: Vec<u64>) {
        for wait in waits {
            if self.state.vouched.remove(&(wait, trial)).is_some() {
                self.judge(wait);
            }
        }
    }

    /// Aborts a victim, if every witness has spoken and no other trial relies on its wait.
    fn judge(&mut self, victim: u64) {
        let Some(trial) = self.state.trials.get(&victim).filter(|trial| trial.unheard.is_empty()) else {
            return;
        };
        let lowest = (Member { id: NodeId(0), incarnation: Incarnation(0) }, 0);
        let mut relying =
            self.state.vouched.range((victim, lowest)..).take_while(|((wait, _), _)| *wait == victim);
        let relied_on = relying.any(|((_, by), until)| *by != trial.serial && self.now < *until);
        #[cfg(test)]
        let relied_on = relied_on && self.state.flaw != Some(super::Flaw::NoVouching);
        if relied_on {
            return;
        }
        let guilty = self.now < trial.deadline && self.still_so(&trial.knot);
        if let Some(deadlock) = knot::report(&trial.knot).filter(|_| guilty) {
            self.state.condemned.insert(victim, deadlock.victim().clone());
            self.verdicts.push(Verdict { wait: victim, deadlock });
        }
        self.close(victim, guilty);
    }

    fn dismiss_witnesses(&mut self, trial: Serial, knot: &[SightingOf<H>]) {
        for node in knot.iter().map(|sighting| sighting.waits_at.id).collect::<BTreeSet<_>>() {
            let waits = knot.iter().filter(|s| s.waits_at.id == node).map(|s| s.waiter.id).collect();
            self.send(node, Kind::Closed { trial, waits });
        }
    }

    fn close(&mut self, victim: u64, aborted: bool) {
        let Some(Trial { serial, knot, accusers, .. }) = self.state.trials.remove(&victim) else { return };
        self.dismiss_witnesses(serial, &knot);
        for (node, owner) in accusers {
            self.send(node, Kind::Again { owner, aborted });
        }
    }

    /// Gives up the trials whose deadline is `over`.
    pub(super) fn close_trials(&mut self, over: impl Fn(Time) -> bool) {
        let ended = self.state.trials.iter().filter(|(_, trial)| over(trial.deadline));
        for victim in ended.map(|(&victim, _)| victim).collect::<Vec<_>>() {
            self.close(victim, false);
        }
    }

    pub(super) fn tick_trials(&mut self) {
        let (now, host) = (self.now, self.host);
        self.close_trials(|deadline| deadline <= now);
        self.state.vouched.retain(|_, until| now < *until);
        self.state.condemned.retain(|&wait, owner| host.waits(owner).iter().any(|waiter| waiter.id == wait));
        for victim in self.state.trials.keys().copied().collect::<Vec<_>>() {
            self.judge(victim);
        }
    }
}
