//! Random faults.

use std::time::Duration;

use entente_core::NodeId;

use crate::agenda::Agenda;
use crate::network::{Link, Obstacle};
use crate::{Rng, Weather};

/// Which random faults strike a simulation, and for how long.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Faults {
    /// The protocol's own time scale, such as its lease. Faults last from nothing to a few of these.
    pub scale: Duration,
    /// How long the faults go on.
    pub span: Duration,
    /// How long the workload may take to finish once all is healed.
    pub patience: Duration,
    /// Whether nodes stop and restart. Whole nodes are also killed, shut down, and stopped by a full disk.
    pub crashes: bool,
}

impl Faults {
    /// The whole fault model, for 12 times `scale`, with 20 times `scale` to recover.
    pub fn all(scale: Duration) -> Self {
        Self { scale, span: 12 * scale, patience: 20 * scale, crashes: true }
    }
}

/// A simulation that a [`Nemesis`] can strike.
pub(crate) trait Target {
    /// Whether it runs whole nodes, and so takes [`Action::Process`].
    const WHOLE_NODES: bool;

    fn ids(&self) -> Vec<NodeId>;
    fn now(&self) -> Duration;
    fn rng(&mut self) -> &mut Rng;
    /// A count that changes at moments when a fault is likely to find a bug, such as when a write begins.
    fn writes(&self) -> u64;
    fn apply(&mut self, action: Action);
}

/// A fault, or the end of one.
#[derive(Debug)]
pub(crate) enum Action {
    Start(NodeId),
    Crash(NodeId),
    Wipe(NodeId),
    Pause(NodeId),
    Resume(NodeId),
    Obstruct(Link, Obstacle),
    Release(Link),
    StallDisk(NodeId, Duration),
    SetWeather(Weather),
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Process(NodeId, ProcessAction),
}

/// What can only be done to a process that runs a whole node.
#[derive(Debug)]
pub(crate) enum ProcessAction {
    Kill,
    Shutdown,
    FillDisk,
    /// Makes room on the disk, and restarts the process.
    FreeDisk,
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
    Kill,
    Shutdown,
    FullDisk,
}

/// Causes faults and ends them. Each run uses its own selection of kinds at its own rate, since a bug that
/// needs two kinds to meet is hidden when all the others keep getting in the way.
#[derive(Debug)]
pub(crate) struct Nemesis {
    scale: Duration,
    kinds: Vec<Kind>,
    /// The longest time between two faults.
    gap: Duration,
    /// When the next fault strikes.
    next: Duration,
    /// The chance of also striking as a write begins, when a protocol is usually between two states.
    chance_at_write: f64,
    writes: u64,
    repairs: Agenda<Action>,
}

impl Nemesis {
    pub(crate) fn new<T: Target>(faults: &Faults, target: &mut T) -> Self {
        use Kind::*;
        let mut kinds = vec![Pause, Partition, CutOneWay, CutPair, Hold, HoldOrdered, SlowDisk, Storm];
        if faults.crashes {
            kinds.extend([Crash, Crash, Wipe, Blackout]);
            kinds.extend([Kill, Shutdown, FullDisk].into_iter().filter(|_| T::WHOLE_NODES));
        }
        let (now, rng) = (target.now(), target.rng());
        rng.shuffle(&mut kinds);
        kinds.truncate(rng.number(2..=kinds.len().max(12) as u64) as usize);
        let (scale, gap) = (faults.scale, faults.scale * rng.pick(&[2, 4, 8, 16]) / 4);
        let (next, chance_at_write) = (now + rng.span(Duration::ZERO..=scale), rng.pick(&[0.0, 0.03, 0.1]));
        Self { scale, kinds, gap, next, chance_at_write, writes: 0, repairs: Agenda::default() }
    }

    /// When it next wants to act.
    pub(crate) fn due(&self) -> Duration {
        self.repairs.next_at().map_or(self.next, |at| self.next.min(at))
    }

    /// Ends the faults that are due to end by `limit`.
    pub(crate) fn repair(&mut self, target: &mut impl Target, limit: Duration) {
        while let Some((_, repair)) = self.repairs.pop_by(limit) {
            target.apply(repair);
        }
    }

    /// Ends the faults that are due to end, and strikes if it is time to.
    pub(crate) fn act(&mut self, target: &mut impl Target, may_wipe: impl Fn(NodeId) -> bool) {
        let now = target.now();
        self.repair(target, now);
        let wrote = std::mem::replace(&mut self.writes, target.writes()) != target.writes();
        if self.next <= now {
            self.next = now + target.rng().span(Duration::ZERO..=self.gap);
        } else if !(wrote && target.rng().chance(self.chance_at_write)) {
            return;
        }
        let (mut ids, rng) = (target.ids(), target.rng());
        if ids.is_empty() {
            return;
        }
        rng.shuffle(&mut ids);
        let longest = self.scale * rng.pick(&[0, 1, 8, 12, 20, 30]) / 10;
        let span = rng.span(longest / 2..=longest);
        for (fault, repair) in self.choose(&ids, span, rng, may_wipe) {
            target.apply(fault);
            repair.into_iter().for_each(|repair| self.repairs.add(now + span, repair));
        }
    }

    /// The actions of one fault, each with the action that ends it. `ids` are in a random order.
    fn choose(
        &self,
        ids: &[NodeId],
        span: Duration,
        rng: &mut Rng,
        may_wipe: impl Fn(NodeId) -> bool,
    ) -> Vec<(Action, Option<Action>)> {
        use Obstacle::{Cut, Hold, HoldOrdered};
        let (side, rest) = ids.split_at(rng.number(1..=ids.len().div_ceil(2) as u64) as usize);
        let (one, other) = (ids[0], ids[ids.len() - 1]);
        let block = |how, from, to| (Action::Obstruct((from, to), how), Some(Action::Release((from, to))));
        let crash = |id| (Action::Crash(id), Some(Action::Start(id)));
        let process = |action| Action::Process(one, action);
        match rng.pick(&self.kinds) {
            Kind::Partition => {
                let how = if rng.chance(0.5) { Cut } else { Hold };
                let pairs = side.iter().flat_map(|&a| rest.iter().map(move |&b| (a, b)));
                pairs.flat_map(|(a, b)| [block(how, a, b), block(how, b, a)]).collect()
            }
            Kind::CutOneWay if rng.chance(0.5) => rest.iter().map(|to| block(Cut, one, *to)).collect(),
            Kind::CutOneWay => side.iter().map(|from| block(Cut, *from, other)).collect(),
            Kind::CutPair => vec![block(Cut, one, other), block(Cut, other, one)],
            Kind::Hold => vec![block(Hold, one, other)],
            Kind::HoldOrdered => side.iter().map(|from| block(HoldOrdered, *from, other)).collect(),
            Kind::Wipe if may_wipe(one) => vec![(Action::Wipe(one), Some(Action::Start(one)))],
            Kind::Crash | Kind::Wipe => vec![crash(one)],
            Kind::Blackout => if rng.chance(0.3) { ids } else { side }.iter().copied().map(crash).collect(),
            Kind::Pause => vec![(Action::Pause(one), Some(Action::Resume(one)))],
            Kind::SlowDisk => vec![(Action::StallDisk(one, span), None)],
            Kind::Storm => {
                let weather = Weather {
                    delay: Duration::ZERO..=self.scale / rng.pick(&[4, 20, 500]),
                    loss: rng.pick(&[0.0, 0.05, 0.3]),
                    repeats: rng.pick(&[0.0, 0.2]),
                    stragglers: rng.pick(&[0.0, 0.05]),
                    lateness: 4 * self.scale,
                };
                vec![(Action::SetWeather(weather), Some(Action::SetWeather(Weather::calm())))]
            }
            Kind::Kill => vec![(process(ProcessAction::Kill), Some(Action::Start(one)))],
            Kind::Shutdown => vec![(process(ProcessAction::Shutdown), Some(Action::Start(one)))],
            Kind::FullDisk => {
                vec![(process(ProcessAction::FillDisk), Some(process(ProcessAction::FreeDisk)))]
            }
        }
    }
}
