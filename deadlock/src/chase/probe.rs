//! Sending probes, passing them on, and collecting the edges that they meet.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use entente_core::Time;

use super::message::{Address, Candidate, Kind, Observation, Probe, Serial, Site, Target};
use super::state::{Collected, Initiator, ObservationOf, Step, WaiterOf};
use super::{Host, MAX_EDGES, MAX_ENTRIES, MAX_WAITS, reduction};
use crate::Victim;

/// How many false candidates in one period are followed by a new probe at once. After that, the initiator
/// waits for the next period.
const RETRIES: u8 = 8;

impl<O: Clone + Ord, R: Clone> Collected<O, R> {
    fn candidate(&self, victim: Victim) -> Option<Candidate<O, R>> {
        let seen = self.observations.values().map(|(_, observation)| observation);
        self.came_back.then(|| reduction::find(seen.collect(), victim))?
    }

    fn add(&mut self, owner: &O, time: Time, observation: Observation<O, R>) {
        let key = (
            observation.waits_at,
            observation.waiter.id,
            observation.waiter.owner.clone(),
            observation.seen_at,
        );
        if let Some((_, old)) = self.observations.remove(&key) {
            self.edges -= old.blockers.len();
        }
        if self.observations.len() < MAX_WAITS && self.edges + observation.blockers.len() <= MAX_EDGES {
            self.edges += observation.blockers.len();
            self.came_back |= observation.blockers.iter().any(|blocker| blocker.owner == *owner);
            self.observations.insert(key, (time, observation));
        }
    }
}

impl<H: Host> Step<'_, H> {
    /// Forgets what the owner's earlier probes have reported, and sends a new one.
    pub(super) fn probe_afresh(&mut self, owner: H::Owner) {
        self.begin_collecting(&owner);
        self.probe(owner);
    }

    /// Sends one probe to the waits that an owner has at other nodes.
    pub(super) fn probe_elsewhere(&mut self, initiator: H::Owner) {
        self.begin_collecting(&initiator);
        let probe = Probe { serial: self.next_serial(), initiator, hops: 0 };
        self.follow(&probe, &probe.initiator, self.me.address);
        self.chase(
            &probe,
            self.waits(&probe.initiator).into_iter().map(|waiter| (waiter, self.me)).collect(),
        );
    }

    fn begin_collecting(&mut self, owner: &H::Owner) {
        let fresh = || Initiator { last_probe: self.now, retries: 0, collected: Collected::default() };
        let initiator = self.state.initiators.entry(owner.clone()).or_insert_with(fresh);
        (initiator.last_probe, initiator.collected) = (self.now, Collected::default());
    }

    fn probe(&mut self, initiator: H::Owner) {
        let waits = self.waits(&initiator);
        if waits.is_empty() || !self.host.holds_anything(&initiator) {
            self.state.initiators.remove(&initiator);
            return;
        }
        let probe = Probe { serial: self.next_serial(), initiator, hops: 0 };
        self.chase(&probe, waits.into_iter().map(|waiter| (waiter, self.me)).collect());
    }

    pub(super) fn on_probe(
        &mut self,
        from: Address,
        probe: Probe<H::Owner>,
        target: Target<H::Owner, H::Resource>,
    ) {
        if probe.hops > 2 * MAX_WAITS {
            return;
        }
        let probe = Probe { hops: probe.hops + 1, ..probe };
        let frontier = match target {
            Target::Blockers(waiter, at) => VecDeque::from([(waiter, at)]),
            Target::Owner(owner) => {
                if self.host.home(&owner) == Some(self.me.node()) {
                    self.follow(&probe, &owner, from);
                }
                self.waits(&owner).into_iter().map(|waiter| (waiter, self.me)).collect()
            }
        };
        self.chase(&probe, frontier);
    }

    /// Follows edges as far as they go on this node, and sends the probe along those that leave it.
    fn chase(&mut self, probe: &Probe<H::Owner>, mut frontier: VecDeque<(WaiterOf<H>, Site)>) {
        let (mut observations, mut edges) = (Vec::new(), 0);
        // The owners met in this step, and whether they may be waiting.
        let mut met = BTreeMap::new();
        while let Some((waiter, waits_at)) = frontier.pop_front().filter(|_| observations.len() < MAX_WAITS) {
            if waits_at == self.me {
                if !self.pass(probe.serial, &waiter) {
                    continue;
                }
                for &node in self.state.members.iter().filter(|&&it| waiter.anywhere && it != self.me.node())
                {
                    let target = Target::Blockers(waiter.clone(), waits_at);
                    self.outbox.push_back((self.peer(node), Kind::Probe(probe.clone(), target)));
                }
            }
            for node in self.host.blocking_nodes(&waiter, waits_at.node()) {
                if node != self.me.node() && node != waits_at.node() {
                    let target = Target::Blockers(waiter.clone(), waits_at);
                    self.send(self.peer(node), Kind::Probe(probe.clone(), target));
                }
            }
            let mut blockers = self.host.blockers(&waiter, waits_at.node());
            // A blocker that isn't waiting is on no cycle. If it waits later, it sends its own probe.
            blockers.retain(|blocker| {
                let leads_on = edges < MAX_EDGES
                    && *met.entry(blocker.owner.clone()).or_insert_with(|| {
                        let here = self.waits(&blocker.owner);
                        let waits_here = !here.is_empty();
                        frontier.extend(here.into_iter().map(|waiter| (waiter, self.me)));
                        let is_followed = self.follow(probe, &blocker.owner, self.me.address);
                        is_followed || waits_here || blocker.owner == probe.initiator
                    });
                edges += usize::from(leads_on);
                leads_on
            });
            if !blockers.is_empty() {
                observations.push(Observation { waiter, waits_at, seen_at: self.me, blockers });
            }
            if edges == MAX_EDGES {
                break;
            }
        }
        if !observations.is_empty() {
            self.send(probe.serial.0.address, Kind::Report(probe.initiator.clone(), observations));
        }
    }

    /// Sends the probe to the lock managers where `owner` may be waiting, other than this one and `from`. Returns
    /// whether there are any.
    fn follow(&mut self, probe: &Probe<H::Owner>, owner: &H::Owner, from: Address) -> bool {
        let nodes = match self.host.home(owner) {
            Some(home) if home == self.me.node() => self.host.whereabouts(owner),
            home => Vec::from_iter(home),
        };
        let other = self.host.other_manager(owner).map(|manager| Address { manager, ..self.me.address });
        let mut places: BTreeSet<_> = nodes.into_iter().map(|node| self.peer(node)).chain(other).collect();
        places.retain(|&place| place != self.me.address && place != from);
        for &place in &places {
            self.send(place, Kind::Probe(probe.clone(), Target::Owner(owner.clone())));
        }
        !places.is_empty()
    }

    /// Notes that a probe passes a wait. Returns false if it has done so before, or if the table is full.
    fn pass(&mut self, probe: Serial, waiter: &WaiterOf<H>) -> bool {
        if self.state.passed.len() >= MAX_ENTRIES {
            self.forget_passes(self.state.period / 8);
        }
        let pass = (probe, waiter.id, waiter.owner.clone());
        let passes = self.state.passed.len() < MAX_ENTRIES && self.state.passed.insert(pass.clone());
        if passes {
            self.state.passed_at.push_back((self.now, pass));
        }
        passes
    }

    fn forget_passes(&mut self, age: std::time::Duration) {
        while let Some((_, pass)) = self.state.passed_at.pop_front_if(|(at, _)| self.now - *at >= age) {
            self.state.passed.remove(&pass);
        }
    }

    pub(super) fn on_report(&mut self, owner: H::Owner, observations: Vec<ObservationOf<H>>) {
        let Some(Initiator { collected, .. }) = self.state.initiators.get_mut(&owner) else { return };
        observations.into_iter().for_each(|observation| collected.add(&owner, self.now, observation));
        if let Some(candidate) = collected.candidate(self.state.victim) {
            *collected = Collected::default();
            if let Some(victim) = candidate.first() {
                self.send(victim.waits_at.address, Kind::Found(owner, candidate));
            }
        }
    }

    pub(super) fn on_retry(&mut self, owner: H::Owner, aborted: bool) {
        let Some(initiator) = self.state.initiators.get_mut(&owner) else { return };
        initiator.retries = initiator.retries.saturating_add(u8::from(!aborted));
        if initiator.retries <= RETRIES {
            self.probe_afresh(owner);
        }
    }

    pub(super) fn tick_probes(&mut self) {
        let (now, period) = (self.now, self.state.period);
        self.forget_passes(2 * period);
        let mut due = Vec::new();
        for (owner, initiator) in &mut self.state.initiators {
            initiator.retries = 0;
            for (time, observation) in std::mem::take(&mut initiator.collected).observations.into_values() {
                if now - time < 2 * period {
                    initiator.collected.add(owner, time, observation);
                }
            }
            if now - initiator.last_probe >= period / 2 {
                initiator.last_probe = now;
                due.push(owner.clone());
            }
        }
        due.into_iter().for_each(|owner| self.probe(owner));
    }
}
