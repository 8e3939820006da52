//! The promises that only a scripted scenario can judge. Each leaves nothing held or wanted.

use std::time::Duration;

use entente_election::Election;
use entente_mutex_algos::locks::Failure;
use entente_mutex_algos::{Algorithm, Mode};

use super::Order;
use super::harness::{Harness, LEASE, MOMENT};
use crate::{Violation, demand};

/// How many grants to others a waiter may see before it counts as starved.
const STARVED: usize = 500;

impl<E: Election, A: Algorithm> Harness<E, A> {
    pub(super) fn is_silent(&mut self) -> Result<(), Violation> {
        self.pass(5 * MOMENT)?;
        self.sent.take();
        self.pass(5 * MOMENT)?;
        let sent = self.sent.take().len();
        demand!(sent == 0, "idle locks sent {sent} messages");
        Ok(())
    }

    /// Checks that waiters are served in `order`. That is promised only within one view.
    pub(super) fn keeps_order(&mut self, order: Order) -> Result<(), Violation> {
        self.in_one_view(|harness| {
            // Every node takes the lock once first, so that Lamport clocks are close and routing state is in use.
            for node in harness.sim.ids() {
                harness.ask(node, "order", Mode::EXCLUSIVE, 0);
            }
            harness.serve_all()?;
            // The leader is the holder, since a request of its own would not be seen on the network.
            let (leader, others) = harness.leader_and_others();
            let holder = harness.hold(leader, "order", Mode::EXCLUSIVE)?;
            harness.pass(MOMENT)?;

            let mut priorities: Vec<u8> = (0..others.len() as u8).map(|level| 30 * level).collect();
            harness.sim.rng().shuffle(&mut priorities);
            let mut expected = Vec::new();
            for (nth, (node, priority)) in others.into_iter().zip(priorities).enumerate() {
                harness.sent.take();
                let ask = harness.ask(node, "order", Mode::EXCLUSIVE, priority);
                let place = match order {
                    Order::Any | Order::Arrival => nth as u64,
                    Order::Timestamp => harness.sent.take().first().copied().unwrap_or_default(),
                    Order::Priority => u64::from(u8::MAX - priority),
                    Order::Ring => u64::from(node < leader),
                };
                expected.push((place, ask));
                let racing = harness.sim.rng().span(Duration::ZERO..=MOMENT / 20);
                harness.pass(if order == Order::Arrival { MOMENT } else { racing })?;
            }
            harness.pass(MOMENT)?;
            harness.release(holder);

            expected.sort_unstable();
            let expected: Vec<_> = expected.iter().map(|(_, ask)| ask.node).collect();
            let served: Vec<_> = harness.serve_all()?.iter().map(|ask| ask.node).collect();
            let is_wrong = order != Order::Any && served != expected;
            Ok(is_wrong.then(|| format!("out of {order:?} order: served {served:?}, not {expected:?}")))
        })
    }

    pub(super) fn bounds_passing_over(&mut self, bound: u32) -> Result<(), Violation> {
        let [here, there, ..] = self.leader_and_others().1[..] else { return Ok(()) };
        self.in_one_view(|harness| {
            let holder = harness.hold(here, "queue", Mode::EXCLUSIVE)?;
            for _ in 0..bound + 3 {
                harness.ask(here, "queue", Mode::EXCLUSIVE, 0);
            }
            harness.pass(MOMENT)?;
            let remote = harness.ask(there, "queue", Mode::EXCLUSIVE, 0);
            harness.pass(MOMENT)?;
            harness.release(holder);
            let passed = harness.serve_all()?.iter().take_while(|ask| **ask != remote).count();
            Ok((passed > bound as usize).then(|| format!("passed over {passed} times, not {bound} at most")))
        })
    }

    /// Runs `scenario`, which may return a complaint. If the view changed meanwhile, it is run again.
    fn in_one_view(
        &mut self,
        scenario: impl Fn(&mut Self) -> Result<Option<String>, Violation>,
    ) -> Result<(), Violation> {
        for _ in 0..3 {
            let views = self.views;
            let complaint = scenario(self)?;
            if views == self.views {
                return complaint.map_or(Ok(()), |complaint| Err(Violation::new(complaint)));
            }
        }
        Ok(())
    }

    pub(super) fn starves_nobody(&mut self) -> Result<(), Violation> {
        let (leader, others) = self.leader_and_others();
        let Some((lowest, greedy)) = others.split_first() else { return Ok(()) };
        let holder = self.hold(leader, "crowd", Mode::EXCLUSIVE)?;
        for node in greedy.iter().chain(greedy).chain([&leader, &leader]) {
            self.ask(*node, "crowd", Mode::EXCLUSIVE, 3);
        }
        let waiting = self.ask(*lowest, "crowd", Mode::EXCLUSIVE, 0);
        self.pass(MOMENT)?;
        self.release(holder);
        for _ in 0..STARVED {
            let ask = self.next_grant()?;
            self.pass(MOMENT / 10)?;
            self.release(ask);
            if ask == waiting {
                return self.serve_all().map(drop);
            }
            self.ask(ask.node, "crowd", Mode::EXCLUSIVE, 3);
        }
        Err(Violation::new(format!("node {lowest} starved through {STARVED} grants to others")))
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
            // The checker fails if this request is granted while those are held.
            self.ask(nodes[0], "shared", if mode == permit { permit } else { Mode::EXCLUSIVE }, 0);
            self.pass(MOMENT)?;
            holders.into_iter().for_each(|holder| self.release(holder));
            self.serve_all()?;
        }
        Ok(())
    }

    /// Checks that a dead node's holds come back, and that others keep theirs. It leaves that node dead.
    pub(super) fn outlives_a_holder(&mut self, shares: bool) -> Result<(), Violation> {
        let mut nodes = self.sim.ids();
        self.sim.rng().shuffle(&mut nodes);
        let [victim, survivor, waiter, ..] = nodes[..] else { return Ok(()) };
        let permits = |units| Mode::permits(units, 3).filter(|_| shares);
        let mode = permits(2).unwrap_or(Mode::EXCLUSIVE);
        let mut kept = vec![self.hold(survivor, "kept", Mode::EXCLUSIVE)?];
        kept.extend(permits(1).map(|mode| self.hold(survivor, "left", mode)).transpose()?);
        self.hold(victim, "left", mode)?;
        self.ask(waiter, "kept", Mode::EXCLUSIVE, 0);
        self.sim.crash(victim);
        let inherited = self.hold(waiter, "left", mode)?;
        self.pass(LEASE / 5)?;
        for ask in kept.into_iter().chain([inherited]) {
            demand!(self.is_held(ask), "{ask:?} was lost when node {victim} died");
            self.release(ask);
        }
        self.serve_all().map(drop)
    }
}
