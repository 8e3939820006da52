//! Random faults.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::{NodeId, Protocol};

use crate::{Sim, Weather};

/// Which faults a [`torture`](crate::torture) may use, and for how long.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Faults {
    /// The protocol's own time scale, such as its lease. Faults last from nothing to a few of these.
    pub scale: Duration,
    /// How long the faults go on.
    pub span: Duration,
    /// How long the workload may take to finish once all is healed.
    pub patience: Duration,
    /// Whether nodes crash and restart.
    pub crashes: bool,
}

impl Faults {
    /// The whole fault model, for 12 times `scale`, with 20 times `scale` to recover.
    pub fn all(scale: Duration) -> Self {
        Self { scale, span: 12 * scale, patience: 20 * scale, crashes: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Crash,
    Wipe,
    Blackout,
    Pause,
    Partition,
    CutOneWay,
    CutPair,
    Hold,
    HoldOrdered,
    SlowDisk,
    Storm,
}

#[derive(Debug)]
enum Mend {
    Start(NodeId),
    Resume(NodeId),
    Release(NodeId, NodeId),
    Calm,
}

/// Causes faults and mends them. Each run uses its own selection of kinds at its own rate: a bug that
/// needs two kinds to meet is hidden when all the others keep getting in the way.
#[derive(Debug)]
pub(crate) struct Nemesis {
    scale: Duration,
    kinds: Vec<Kind>,
    gap: Duration,
    next: Duration,
    /// The chance of striking as a write begins, when a protocol is usually between two states.
    opportunism: f64,
    writes: u64,
    mending: BTreeMap<(Duration, usize), Mend>,
    mends: usize,
}

impl Nemesis {
    pub(crate) fn new<P: Protocol>(faults: &Faults, sim: &mut Sim<P>) -> Self {
        use Kind::*;
        let mut kinds = vec![Pause, Partition, CutOneWay, CutPair, Hold, HoldOrdered, SlowDisk, Storm];
        if faults.crashes {
            kinds.extend([Crash, Crash, Wipe, Blackout]);
        }
        let rng = sim.rng();
        rng.shuffle(&mut kinds);
        kinds.truncate(rng.number(2..=12) as usize);
        let (scale, gap) = (faults.scale, faults.scale * rng.pick(&[2, 4, 8, 16]) / 4);
        let (next, opportunism) = (rng.span(Duration::ZERO..=scale), rng.pick(&[0.0, 0.03, 0.1]));
        Self { scale, kinds, gap, next, opportunism, writes: 0, mending: BTreeMap::new(), mends: 0 }
    }

    /// When it next wants to act.
    pub(crate) fn due(&self) -> Duration {
        self.mending.first_key_value().map_or(self.next, |((at, _), _)| self.next.min(*at))
    }

    pub(crate) fn act<P: Protocol>(&mut self, sim: &mut Sim<P>, may_wipe: impl Fn(NodeId) -> bool) {
        while let Some(due) = self.mending.first_entry().filter(|due| due.key().0 <= sim.now()) {
            match due.remove() {
                Mend::Start(id) => sim.start(id),
                Mend::Resume(id) => sim.resume(id),
                Mend::Release(from, to) => sim.release(from, to),
                Mend::Calm => sim.set_weather(Weather::calm()),
            }
        }
        let wrote = std::mem::replace(&mut self.writes, sim.writes()) != sim.writes();
        if self.next <= sim.now() {
            self.next = sim.now() + sim.rng().span(Duration::ZERO..=self.gap);
        } else if !(wrote && sim.rng().chance(self.opportunism)) {
            return;
        }
        self.strike(sim, may_wipe);
    }

    fn strike<P: Protocol>(&mut self, sim: &mut Sim<P>, may_wipe: impl Fn(NodeId) -> bool) {
        let (mut ids, now, rng) = (sim.ids(), sim.now(), sim.rng());
        rng.shuffle(&mut ids);
        let longest = self.scale * rng.pick(&[0, 1, 8, 12, 20, 30]) / 10;
        let span = rng.span(longest / 2..=longest);
        let (side, rest) = ids.split_at(rng.number(1..=ids.len().div_ceil(2) as u64) as usize);
        let (one, other) = (ids[0], ids[ids.len() - 1]);
        let mut mend = |mend| {
            self.mends += 1;
            self.mending.insert((now + span, self.mends), mend);
        };
        let mut obstruct = |sim: &mut Sim<P>, how: fn(&mut Sim<P>, NodeId, NodeId), from, to| {
            how(sim, from, to);
            mend(Mend::Release(from, to));
        };
        match rng.pick(&self.kinds) {
            Kind::Partition => {
                let how = if rng.chance(0.5) { Sim::cut } else { Sim::hold };
                for (&a, &b) in side.iter().flat_map(|a| rest.iter().map(move |b| (a, b))) {
                    obstruct(sim, how, a, b);
                    obstruct(sim, how, b, a);
                }
            }
            Kind::CutOneWay if rng.chance(0.5) => {
                rest.iter().for_each(|to| obstruct(sim, Sim::cut, one, *to))
            }
            Kind::CutOneWay => side.iter().for_each(|from| obstruct(sim, Sim::cut, *from, other)),
            Kind::CutPair => {
                obstruct(sim, Sim::cut, one, other);
                obstruct(sim, Sim::cut, other, one);
            }
            Kind::Hold => obstruct(sim, Sim::hold, one, other),
            Kind::HoldOrdered => side.iter().for_each(|from| obstruct(sim, Sim::hold_ordered, *from, other)),
            Kind::Wipe if may_wipe(one) => {
                sim.wipe(one);
                mend(Mend::Start(one));
            }
            Kind::Crash | Kind::Wipe => {
                sim.crash(one);
                mend(Mend::Start(one));
            }
            Kind::Blackout => {
                for &id in if rng.chance(0.3) { &ids } else { side } {
                    sim.crash(id);
                    mend(Mend::Start(id));
                }
            }
            Kind::Pause => {
                sim.pause(one);
                mend(Mend::Resume(one));
            }
            Kind::SlowDisk => sim.stall_disk(one, span),
            Kind::Storm => {
                let weather = Weather {
                    delay: Duration::ZERO..=self.scale / rng.pick(&[4, 20, 500]),
                    loss: rng.pick(&[0.0, 0.05, 0.3]),
                    repeats: rng.pick(&[0.0, 0.2]),
                    stragglers: rng.pick(&[0.0, 0.05]),
                    lateness: 4 * self.scale,
                };
                sim.set_weather(weather);
                mend(Mend::Calm);
            }
        }
    }
}
