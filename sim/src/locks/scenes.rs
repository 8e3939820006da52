//! The promises that only a scripted scene can judge. Each leaves nothing held or wanted.

use std::time::Duration;

use entente_election::Election;
use entente_mutex_algos::locks::Failure;
use entente_mutex_algos::{Algorithm, Mode};

use super::Order;
use super::stage::{LEASE, MOMENT, Stage};
use crate::{Violation, demand};

/// How many grants to others a waiter sits through before it counts as starved.
const STARVED: usize = 500;

impl<E: Election, A: Algorithm> Stage<E, A> {
    pub(super) fn is_silent(&mut self) -> Result<(), Violation> {
        self.pass(5 * MOMENT)?;
        self.sent.take();
        self.pass(5 * MOMENT)?;
        let sent = self.sent.take().len();
        demand!(sent == 0, "idle locks sent {sent} messages");
        Ok(())
    }

    /// Order holds within a view, so a scene during which the epoch runs out is played again.
    pub(super) fn keeps_order(&mut self, order: Order) -> Result<(), Violation> {
        self.in_one_view(|stage| {
            // Everyone has a turn first, so that no clock is far behind and no tree is fresh.
            for node in stage.sim.ids() {
                stage.ask(node, "order", Mode::EXCLUSIVE, 0);
            }
            stage.serve_all()?;
            // The leader holds, as a coordinator's request to itself can't be seen on the network.
            let (leader, others) = stage.cast();
            let holder = stage.hold(leader, "order", Mode::EXCLUSIVE)?;
            stage.pass(MOMENT)?;

            let mut priorities: Vec<u8> = (0..others.len() as u8).map(|level| 30 * level).collect();
            stage.sim.rng().shuffle(&mut priorities);
            let mut expected = Vec::new();
            for (nth, (node, priority)) in others.into_iter().zip(priorities).enumerate() {
                stage.sent.take();
                let claim = stage.ask(node, "order", Mode::EXCLUSIVE, priority);
                let place = match order {
                    Order::Any | Order::Arrival => nth as u64,
                    Order::Timestamp => stage.sent.take().first().copied().unwrap_or_default(),
                    Order::Priority => u64::from(u8::MAX - priority),
                    Order::Ring => u64::from(node < leader),
                };
                expected.push((place, claim));
                let racing = stage.sim.rng().span(Duration::ZERO..=MOMENT / 20);
                stage.pass(if order == Order::Arrival { MOMENT } else { racing })?;
            }
            stage.pass(MOMENT)?;
            stage.release(holder);

            expected.sort_unstable();
            let expected: Vec<_> = expected.iter().map(|(_, claim)| claim.node).collect();
            let served: Vec<_> = stage.serve_all()?.iter().map(|claim| claim.node).collect();
            let is_wrong = order != Order::Any && served != expected;
            Ok(is_wrong.then(|| format!("out of {order:?} order: served {served:?}, not {expected:?}")))
        })
    }

    pub(super) fn bounds_passing_over(&mut self, bound: u32) -> Result<(), Violation> {
        let [here, there, ..] = self.cast().1[..] else { return Ok(()) };
        self.in_one_view(|stage| {
            let holder = stage.hold(here, "queue", Mode::EXCLUSIVE)?;
            for _ in 0..bound + 3 {
                stage.ask(here, "queue", Mode::EXCLUSIVE, 0);
            }
            stage.pass(MOMENT)?;
            let remote = stage.ask(there, "queue", Mode::EXCLUSIVE, 0);
            stage.pass(MOMENT)?;
            stage.release(holder);
            let passed = stage.serve_all()?.iter().take_while(|claim| **claim != remote).count();
            Ok((passed > bound as usize).then(|| format!("passed over {passed} times, not {bound} at most")))
        })
    }

    /// Plays `scene`, which may return a complaint that counts only if the view stayed the same.
    fn in_one_view(
        &mut self,
        scene: impl Fn(&mut Self) -> Result<Option<String>, Violation>,
    ) -> Result<(), Violation> {
        for _ in 0..3 {
            let views = self.views;
            let complaint = scene(self)?;
            if views == self.views {
                return complaint.map_or(Ok(()), |complaint| Err(Violation::new(complaint)));
            }
        }
        Ok(())
    }

    pub(super) fn starves_nobody(&mut self) -> Result<(), Violation> {
        let (leader, others) = self.cast();
        let Some((meek, greedy)) = others.split_first() else { return Ok(()) };
        let holder = self.hold(leader, "crowd", Mode::EXCLUSIVE)?;
        for node in greedy.iter().chain(greedy).chain([&leader, &leader]) {
            self.ask(*node, "crowd", Mode::EXCLUSIVE, 3);
        }
        let patient = self.ask(*meek, "crowd", Mode::EXCLUSIVE, 0);
        self.pass(MOMENT)?;
        self.release(holder);
        for _ in 0..STARVED {
            let claim = self.next_grant()?;
            self.pass(MOMENT / 10)?;
            self.release(claim);
            if claim == patient {
                return self.serve_all().map(drop);
            }
            self.ask(claim.node, "crowd", Mode::EXCLUSIVE, 3);
        }
        Err(Violation::new(format!("node {meek} starved through {STARVED} grants to others")))
    }

    pub(super) fn shares_or_refuses(&mut self, shares: bool) -> Result<(), Violation> {
        let nodes = self.sim.ids();
        let permit = Mode::permits(1, nodes.len() as u32 + 1).expect("it fits");
        for mode in [Mode::SHARED, permit] {
            if !shares {
                self.ask(nodes[0], "shared", mode, 0);
                self.pass(Duration::ZERO)?;
                let failed = std::mem::take(&mut self.failed);
                demand!(failed == [Failure::Unsupported], "asking for {mode:?} failed with {failed:?}");
                continue;
            }
            let holders = nodes.iter().chain(&nodes[..1]).map(|node| self.hold(*node, "shared", mode));
            let holders: Vec<_> = holders.collect::<Result<_, _>>()?;
            // The checker objects if this one gets in beside them.
            self.ask(nodes[0], "shared", if mode == permit { permit } else { Mode::EXCLUSIVE }, 0);
            self.pass(MOMENT)?;
            holders.into_iter().for_each(|holder| self.release(holder));
            self.serve_all()?;
        }
        Ok(())
    }

    /// It leaves one node dead, so it comes last.
    pub(super) fn outlives_a_holder(&mut self, shares: bool) -> Result<(), Violation> {
        let mut nodes = self.sim.ids();
        self.sim.rng().shuffle(&mut nodes);
        let [victim, survivor, heir, ..] = nodes[..] else { return Ok(()) };
        let permits = |units| Mode::permits(units, 3).filter(|_| shares);
        let mode = permits(2).unwrap_or(Mode::EXCLUSIVE);
        let mut kept = vec![self.hold(survivor, "kept", Mode::EXCLUSIVE)?];
        kept.extend(permits(1).map(|mode| self.hold(survivor, "left", mode)).transpose()?);
        self.hold(victim, "left", mode)?;
        self.ask(heir, "kept", Mode::EXCLUSIVE, 0);
        self.sim.crash(victim);
        let inherited = self.hold(heir, "left", mode)?;
        self.pass(LEASE / 5)?;
        for claim in kept.into_iter().chain([inherited]) {
            demand!(self.is_held(claim), "{claim:?} was lost when node {victim} died");
            self.release(claim);
        }
        self.serve_all().map(drop)
    }
}
