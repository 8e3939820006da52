//! Confirming that a candidate is a real deadlock, and aborting its victim.

use std::collections::BTreeSet;

use entente_core::Time;

use super::message::{Address, Candidate, Kind, Observation, Serial, Site};
use super::state::{ObservationOf, Round, Step};
use super::{Host, MAX_ENTRIES, MAX_WAITS, Verdict, reduction};

/// How many periods a round may take. A pin starts later and lasts twice as long, so it outlasts its round
/// even if the message that would remove it is lost.
const ROUND_PERIODS: u32 = 2;

/// The lock managers that must confirm a candidate: those at which a wait is, or at which a blocker was seen.
fn participants<O, R>(candidate: &[Observation<O, R>]) -> BTreeSet<Address> {
    candidate.iter().flat_map(|it| [it.waits_at.address, it.seen_at.address]).collect()
}

impl<H: Host> Step<'_, H> {
    /// Begins a round for the candidate's victim, which waits at this node, unless one is under way.
    pub(super) fn on_found(
        &mut self,
        initiator: (Address, H::Owner),
        candidate: Candidate<H::Owner, H::Resource>,
    ) {
        let Some(victim) = candidate.first().map(|it| it.waiter.id) else { return };
        if candidate.len() > MAX_WAITS
            || candidate[0].waits_at != self.me
            || !participants(&candidate).into_iter().all(|it| self.state.admits(it.node))
        {
            return;
        }
        if let Some(round) = self.state.rounds.get_mut(&victim) {
            if round.initiators.len() < MAX_WAITS {
                round.initiators.insert(initiator);
            }
            return;
        }
        if !self.still_true(&candidate) {
            let aborted = self.state.aborted.contains_key(&victim);
            return self.send(initiator.0, Kind::Retry { initiator: initiator.1, aborted });
        }
        let (serial, unanswered) = (self.next_serial(), participants(&candidate));
        for &node in &unanswered {
            let its = candidate.iter().filter(|it| it.waits_at.address == node || it.seen_at.address == node);
            self.send(node, Kind::Confirm { round: serial, victim, observations: its.cloned().collect() });
        }
        let deadline = self.now + ROUND_PERIODS * self.state.period;
        let initiators = BTreeSet::from([initiator]);
        self.state.rounds.insert(victim, Round { serial, candidate, unanswered, deadline, initiators });
    }

    /// Whether all that `observations` say of this node is still true, and is about this incarnation of it.
    fn still_true(&self, observations: &[ObservationOf<H>]) -> bool {
        observations.iter().all(|it| {
            let waits = || self.waits(&it.waiter.owner).iter().any(|waiter| waiter.id == it.waiter.id);
            let blocked = || {
                let present = self.host.blockers(&it.waiter, it.waits_at.node());
                it.blockers.iter().all(|blocker| present.contains(blocker))
            };
            (it.waits_at.address != self.me.address || (it.waits_at == self.me && waits()))
                && (it.seen_at.address != self.me.address || (it.seen_at == self.me && blocked()))
        })
    }

    pub(super) fn on_confirm(&mut self, round: Serial, victim: u64, observations: &[ObservationOf<H>]) {
        if observations.len() > MAX_WAITS || self.state.pinned.len() >= MAX_ENTRIES {
            return;
        }
        let still_true = self.still_true(observations);
        let until = self.now + 2 * ROUND_PERIODS * self.state.period;
        for observation in observations.iter().filter(|it| still_true && it.waits_at == self.me) {
            self.state.pinned.insert((observation.waiter.id, round), until);
        }
        self.send(round.0.address, Kind::Confirmed { round, victim, still_true });
    }

    pub(super) fn on_confirmed(&mut self, from: Address, serial: Serial, victim: u64, still_true: bool) {
        let Some(round) = self.state.rounds.get_mut(&victim).filter(|round| round.serial == serial) else {
            return;
        };
        if still_true {
            round.unanswered.remove(&from);
            self.try_to_abort(victim);
        } else {
            self.end_round(victim, false);
        }
    }

    pub(super) fn on_unpin(&mut self, round: Serial, waits: Vec<u64>) {
        for wait in waits {
            if self.state.pinned.remove(&(wait, round)).is_some() {
                self.try_to_abort(wait);
            }
        }
    }

    /// Aborts a victim, if every participant has confirmed and no other round has pinned its wait.
    fn try_to_abort(&mut self, victim: u64) {
        let Some(round) = self.state.rounds.get(&victim).filter(|round| round.unanswered.is_empty()) else {
            return;
        };
        let lowest = (Site::LOWEST, 0);
        let mut pins =
            self.state.pinned.range((victim, lowest)..).take_while(|((wait, _), _)| *wait == victim);
        if pins.any(|((_, by), until)| *by != round.serial && self.now < *until) {
            return;
        }
        let confirmed = self.now < round.deadline && self.still_true(&round.candidate);
        if let Some(deadlock) = reduction::report(&round.candidate).filter(|_| confirmed) {
            self.state.aborted.insert(victim, deadlock.victim().clone());
            self.verdicts.push(Verdict { wait: victim, deadlock });
        }
        self.end_round(victim, confirmed);
    }

    /// Removes the round's pins, and tells its initiators to probe again.
    fn end_round(&mut self, victim: u64, aborted: bool) {
        let Some(Round { serial, candidate, initiators, .. }) = self.state.rounds.remove(&victim) else {
            return;
        };
        for node in candidate.iter().map(|it| it.waits_at.address).collect::<BTreeSet<_>>() {
            let waits =
                candidate.iter().filter(|it| it.waits_at.address == node).map(|it| it.waiter.id).collect();
            self.send(node, Kind::Unpin { round: serial, waits });
        }
        for (node, initiator) in initiators {
            self.send(node, Kind::Retry { initiator, aborted });
        }
    }

    /// Ends, without a verdict, each round for whose deadline `is_over` returns true.
    pub(super) fn abandon_rounds(&mut self, is_over: impl Fn(Time) -> bool) {
        let ended = self.state.rounds.iter().filter(|(_, round)| is_over(round.deadline));
        for victim in ended.map(|(&victim, _)| victim).collect::<Vec<_>>() {
            self.end_round(victim, false);
        }
    }

    pub(super) fn tick_rounds(&mut self) {
        let (now, host) = (self.now, self.host);
        self.abandon_rounds(|deadline| deadline <= now);
        self.state.pinned.retain(|_, until| now < *until);
        self.state.aborted.retain(|&wait, owner| host.waits(owner).iter().any(|waiter| waiter.id == wait));
        for victim in self.state.rounds.keys().copied().collect::<Vec<_>>() {
            self.try_to_abort(victim);
        }
    }
}
