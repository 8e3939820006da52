//! Sending probes, passing them on, and gathering what they saw.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use entente_core::{Member, NodeId, Time};
use serde::{Deserialize, Serialize};

use super::knot::{self, Knot, Sighting};
use super::{Host, Kind, MAX_EDGES, MAX_ENTRIES, MAX_WAITS, Serial, SightingOf, Step, Waiter, WaiterOf};
use crate::Victim;

/// How many false alarms in one period are followed by a new probe at once.
const RETRIES: u8 = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Probe<O> {
    serial: Serial,
    sender: O,
    /// Ends a probe that is so late that the nodes have forgotten passing it on.
    hops: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Target<O, R> {
    /// Whoever here is in the way of this wait.
    Blockers(Waiter<O, R>, Member),
    /// This owner, if it waits here. Its home passes the probe on to where it does.
    Owner(O),
}

#[derive(Clone, Debug)]
pub(super) struct Watch<O, R> {
    probed: Time,
    retries: u8,
    trail: Trail<O, R>,
}

/// What an owner's recent probes saw. Mixing them is safe, since all of it is confirmed before use, and
/// lets a probe that takes longer than a period still count.
#[derive(Clone, Debug)]
struct Trail<O, R> {
    sightings: BTreeMap<WaitAndWitness<O>, (Time, Sighting<O, R>)>,
    edges: usize,
    came_back: bool,
}

type WaitAndWitness<O> = (Member, u64, O, Member);

impl<O, R> Default for Trail<O, R> {
    fn default() -> Self {
        Self { sightings: BTreeMap::new(), edges: 0, came_back: false }
    }
}

impl<O: Clone + Ord, R: Clone> Trail<O, R> {
    fn knot(&self, victim: Victim) -> Option<Knot<O, R>> {
        let seen = self.sightings.values().map(|(_, sighting)| sighting);
        self.came_back.then(|| knot::find(seen.collect(), victim))?
    }

    fn add(&mut self, owner: &O, time: Time, sighting: Sighting<O, R>) {
        let key = (sighting.waits_at, sighting.waiter.id, sighting.waiter.owner.clone(), sighting.seen_at);
        if let Some((_, old)) = self.sightings.remove(&key) {
            self.edges -= old.blockers.len();
        }
        if self.sightings.len() < MAX_WAITS && self.edges + sighting.blockers.len() <= MAX_EDGES {
            self.edges += sighting.blockers.len();
            self.came_back |= sighting.blockers.iter().any(|blocker| blocker.owner == *owner);
            self.sightings.insert(key, (time, sighting));
        }
    }
}

impl<H: Host> Step<'_, H> {
    /// Forgets what the owner's probes saw, and sends another.
    pub(super) fn probe_afresh(&mut self, owner: H::Owner) {
        let fresh = || Watch { probed: self.now, retries: 0, trail: Trail::default() };
        let watch = self.state.watches.entry(owner.clone()).or_insert_with(fresh);
        (watch.probed, watch.trail) = (self.now, Trail::default());
        self.probe(owner);
    }

    fn probe(&mut self, sender: H::Owner) {
        let waits = self.waits(&sender);
        if waits.is_empty() || !self.host.holds_anything(&sender) {
            self.state.watches.remove(&sender);
            return;
        }
        let probe = Probe { serial: self.serial(), sender, hops: 0 };
        self.chase(&probe, waits.into_iter().map(|waiter| (waiter, self.me)).collect());
    }

    pub(super) fn on_probe(
        &mut self,
        from: NodeId,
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
                if self.host.home(&owner) == Some(self.me.id) {
                    self.follow(&probe, &owner, from);
                }
                self.waits(&owner).into_iter().map(|waiter| (waiter, self.me)).collect()
            }
        };
        self.chase(&probe, frontier);
    }

    /// Follows edges as far as they go on this node, and sends the probe along those that leave it.
    fn chase(&mut self, probe: &Probe<H::Owner>, mut frontier: VecDeque<(WaiterOf<H>, Member)>) {
        let (mut sightings, mut edges) = (Vec::new(), 0);
        // The owners met in this step, and whether they may be waiting.
        let mut met = BTreeMap::new();
        while let Some((waiter, waits_at)) = frontier.pop_front().filter(|_| sightings.len() < MAX_WAITS) {
            if waits_at == self.me {
                if !self.pass(probe.serial, &waiter) {
                    continue;
                }
                for &node in self.state.members.iter().filter(|&&node| waiter.anywhere && node != self.me.id)
                {
                    let target = Target::Blockers(waiter.clone(), waits_at);
                    self.outbox.push_back((node, Kind::Probe(probe.clone(), target)));
                }
            }
            let mut blockers = self.host.blockers(&waiter, waits_at.id);
            // One that is running leads nowhere. If it comes to wait, it will send a probe of its own.
            blockers.retain(|blocker| {
                let leads_on = edges < MAX_EDGES
                    && *met.entry(blocker.owner.clone()).or_insert_with(|| {
                        let here = self.waits(&blocker.owner);
                        let waits_here = !here.is_empty();
                        frontier.extend(here.into_iter().map(|waiter| (waiter, self.me)));
                        self.follow(probe, &blocker.owner, self.me.id) || waits_here
                    });
                edges += usize::from(leads_on);
                leads_on
            });
            if !blockers.is_empty() {
                sightings.push(Sighting { waiter, waits_at, seen_at: self.me, blockers });
            }
            if edges == MAX_EDGES {
                break;
            }
        }
        if !sightings.is_empty() {
            self.send(probe.serial.0.id, Kind::Report(probe.sender.clone(), sightings));
        }
    }

    /// Sends the probe after an owner that may be waiting elsewhere than here or at `from`. Returns
    /// whether it may be.
    fn follow(&mut self, probe: &Probe<H::Owner>, owner: &H::Owner, from: NodeId) -> bool {
        let mut nodes = match self.host.home(owner) {
            Some(home) if home == self.me.id => self.host.whereabouts(owner).into_iter().collect(),
            home => BTreeSet::from_iter(home),
        };
        nodes.retain(|&node| node != self.me.id && node != from);
        for &node in &nodes {
            self.send(node, Kind::Probe(probe.clone(), Target::Owner(owner.clone())));
        }
        !nodes.is_empty()
    }

    /// Whether a probe may pass a wait, which it does only once.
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

    pub(super) fn on_report(&mut self, owner: H::Owner, sightings: Vec<SightingOf<H>>) {
        let Some(Watch { trail, .. }) = self.state.watches.get_mut(&owner) else { return };
        sightings.into_iter().for_each(|sighting| trail.add(&owner, self.now, sighting));
        if let Some(knot) = trail.knot(self.state.victim) {
            *trail = Trail::default();
            self.accuse(owner, knot);
        }
    }

    fn accuse(&mut self, owner: H::Owner, knot: Knot<H::Owner, H::Resource>) {
        if let Some(victim) = knot.first() {
            self.send(victim.waits_at.id, Kind::Accuse(owner, knot));
        }
    }

    pub(super) fn on_again(&mut self, owner: H::Owner, aborted: bool) {
        let Some(watch) = self.state.watches.get_mut(&owner) else { return };
        watch.retries = watch.retries.saturating_add(u8::from(!aborted));
        if watch.retries <= RETRIES {
            self.probe_afresh(owner);
        }
    }

    pub(super) fn tick_probes(&mut self) {
        let (now, period) = (self.now, self.state.period);
        self.forget_passes(2 * period);
        let mut due = Vec::new();
        for (owner, watch) in &mut self.state.watches {
            watch.retries = 0;
            for (time, sighting) in std::mem::take(&mut watch.trail).sightings.into_values() {
                if now - time < 2 * period {
                    watch.trail.add(owner, time, sighting);
                }
            }
            if now - watch.probed >= period / 2 {
                watch.probed = now;
                due.push(owner.clone());
            }
        }
        due.into_iter().for_each(|owner| self.probe(owner));
    }
}
