//! The wait-for graph and the policies, against a transitive closure.

use std::collections::BTreeMap;

use entente_deadlock::{Deadlock, Policy, Reason, Standing, Victim, Wait, WaitForGraph};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::owners;

const OWNERS: usize = 7;

/// The blockers of each (owner, resource).
#[derive(Clone, Default)]
struct Model(BTreeMap<(usize, u8), Vec<usize>>);

impl Model {
    fn on_cycle(&self) -> Vec<usize> {
        let mut reach = [[false; OWNERS]; OWNERS];
        for (&(from, _), blockers) in &self.0 {
            blockers.iter().for_each(|&to| reach[from][to] |= from != to);
        }
        for via in 0..OWNERS {
            for (from, to) in (0..OWNERS * OWNERS).map(|pair| (pair / OWNERS, pair % OWNERS)) {
                reach[from][to] |= reach[from][via] && reach[via][to];
            }
        }
        (0..OWNERS).filter(|&owner| reach[owner][owner]).collect()
    }

    fn has(&self, cycle: &Deadlock<usize, u8>) -> bool {
        let next = cycle.waits().iter().cycle().skip(1);
        cycle.waits().iter().zip(next).all(|(a, b)| self.0[&(a.owner, a.resource)].contains(&b.owner))
    }

    fn without(&self, victims: impl Iterator<Item = usize> + Clone) -> Self {
        let mut rest = self.clone();
        rest.0.retain(|(owner, _), _| victims.clone().all(|victim| victim != *owner));
        rest
    }
}

/// A wait, or the end of one if it has no blockers.
fn steps() -> impl Strategy<Value = Vec<(usize, u8, Vec<usize>)>> {
    vec((0..OWNERS, 0..2u8, vec(0..OWNERS, 0..4)), 0..60)
}

fn age(owner: &usize) -> Standing {
    Standing::new(*owner as u64)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn finds_every_cycle_and_no_other(steps in steps()) {
        let (mut graph, mut model) = (WaitForGraph::new(), Model::default());
        for (owner, resource, blockers) in steps {
            model.0.insert((owner, resource), blockers.clone());
            if blockers.is_empty() {
                graph.stop_waiting(&owner, &resource);
                continue;
            }
            let found = graph.wait(owner, resource, blockers);
            prop_assert_eq!(found.is_some(), model.on_cycle().contains(&owner));
            prop_assert!(found.is_none_or(|cycle| model.has(&cycle) && *cycle.victim() == owner));
        }
        (0..OWNERS).for_each(|owner| graph.stop_all(&owner));
        prop_assert!(graph.is_empty());
    }

    #[test]
    fn detection_leaves_no_cycle_and_has_no_needless_victim(steps in steps()) {
        let (mut graph, mut model) = (WaitForGraph::new(), Model::default());
        for (owner, resource, blockers) in steps {
            model.0.insert((owner, resource), blockers.clone());
            let aborts = Policy::default().decide(&mut graph, owner, resource, blockers, age);
            let victims = aborts.iter().map(|abort| abort.victim);
            for abort in &aborts {
                let Reason::Deadlock(cycle) = &abort.reason else { panic!("{abort:?}") };
                prop_assert!(model.has(cycle));
                prop_assert_eq!(Some(abort.victim), owners(cycle).into_iter().max());
                let others = victims.clone().filter(|&other| other != abort.victim);
                prop_assert!(model.without(others).on_cycle().contains(&abort.victim));
            }
            model = model.without(victims);
            prop_assert!(model.on_cycle().is_empty());
        }
    }

    #[test]
    fn prevention_lets_no_cycle_form(steps in steps(), wound in any::<bool>()) {
        let policy = if wound { Policy::WoundWait } else { Policy::WaitDie };
        let mut model = Model::default();
        for (owner, resource, blockers) in steps {
            model.0.insert((owner, resource), blockers.clone());
            for abort in policy.prevent(&owner, &resource, blockers, age) {
                prop_assert!(abort.victim != 0, "the oldest is never aborted");
                model = model.without([abort.victim].into_iter());
                model.0.values_mut().for_each(|blockers| blockers.retain(|&b| b != abort.victim));
            }
            prop_assert!(model.on_cycle().is_empty());
        }
    }
}

fn choose(victim: Victim, standings: &[Standing]) -> usize {
    let cycle = Deadlock::new((0..standings.len()).map(|owner| Wait::new(owner, ())).collect()).unwrap();
    *victim.choose(cycle, |&owner| standings[owner]).victim()
}

#[test]
fn each_rule_picks_its_own_victim() {
    let busy = |born| Standing::new(born).with_work(9);
    let standings = [busy(1), busy(2).with_work(3), busy(3).with_priority(-1), busy(4)];
    assert_eq!(choose(Victim::LowestCost(|standing| standing.born as i64), &standings), 0);
    assert_eq!(choose(Victim::LeastWork, &standings), 1);
    assert_eq!(choose(Victim::LowestPriority, &standings), 2);
    assert_eq!(choose(Victim::Youngest, &standings), 3);
}

#[test]
fn a_long_job_that_keeps_meeting_short_ones_is_not_chosen_for_ever() {
    for victim in [Victim::LeastWork, Victim::LowestPriority, Victim::LowestCost(|s| s.born as i64)] {
        let long = |aborts| Standing::new(0).with_priority(-5).with_aborts(aborts);
        for short_aborts in [0, 100] {
            let short = Standing::new(1).with_work(5).with_aborts(short_aborts);
            let losses = (0..50).take_while(|&aborts| choose(victim, &[long(aborts), short]) == 0).count();
            assert_eq!(losses, Victim::SPARED_AFTER as usize);
        }
    }
}

#[test]
fn a_cycle_of_a_hundred_thousand_needs_no_stack() {
    const LENGTH: usize = 100_000;
    let mut graph = WaitForGraph::new();
    assert!((1..LENGTH).all(|owner| graph.wait(owner, (), [owner - 1]).is_none()));
    assert_eq!(graph.wait(0, (), [LENGTH - 1]).unwrap().waits().len(), LENGTH);
}
