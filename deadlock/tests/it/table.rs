//! The resource table, against a model that tries every order in which owners could finish.

use std::collections::BTreeSet;

use entente_deadlock::{BadRequest, Need, Policy, Reason, ResourceTable, Standing, Ticket};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::owners;

const OWNERS: u64 = 5;
/// Resources 0 and 1 are locks, and the others have as many units as their number.
const RESOURCES: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Request {
    ticket: Ticket,
    owner: u64,
    resource: u32,
    need: Need,
}

#[derive(Clone, Default)]
struct Model {
    held: Vec<Request>,
    queued: Vec<Request>,
}

impl Model {
    fn fits(&self, request: &Request) -> bool {
        let held: Vec<Need> =
            self.held.iter().filter(|h| h.resource == request.resource).map(|h| h.need).collect();
        let units = |need: &Need| if let Need::Units { count, .. } = need { *count } else { 0 };
        match request.need {
            Need::Shared => held.iter().all(|&need| need == Need::Shared),
            Need::Exclusive => held.is_empty(),
            Need::Upgrade => held == [Need::Shared],
            need => held.iter().map(units).sum::<u32>() + units(&need) <= request.resource,
        }
    }

    fn serve(&mut self) -> BTreeSet<Ticket> {
        self.queued.sort_by_key(|request| request.need != Need::Upgrade);
        let (mut granted, mut stopped) = (BTreeSet::new(), BTreeSet::new());
        for request in std::mem::take(&mut self.queued) {
            if !stopped.contains(&request.resource) && self.fits(&request) {
                granted.insert(request.ticket);
                self.held.push(request);
            } else {
                stopped.insert(request.resource);
                self.queued.push(request);
            }
        }
        granted
    }

    /// Those who still wait, whatever the order in which the others finish.
    fn deadlocked(mut self) -> BTreeSet<u64> {
        self.serve();
        let mut stuck: BTreeSet<u64> = self.queued.iter().map(|request| request.owner).collect();
        for running in &self.held.iter().map(|held| held.owner).collect::<BTreeSet<_>>() - &stuck {
            let mut next = self.clone();
            next.held.retain(|held| held.owner != running);
            stuck = &stuck & &next.deadlocked();
        }
        stuck
    }
}

fn age(owner: &u64) -> Standing {
    Standing::new(*owner)
}

fn run(policy: Policy, steps: Vec<(u8, u64, u32, u32)>) -> Result<(), TestCaseError> {
    let (mut table, mut model) = (ResourceTable::new(policy), Model::default());
    for (action, owner, resource, choice) in steps {
        let on_it = |request: &Request| (request.owner, request.resource) == (owner, resource);
        let mine: Vec<Need> = model.held.iter().filter(|held| on_it(held)).map(|held| held.need).collect();
        let upgrading = model.queued.iter().any(|request| on_it(request) && request.need == Need::Upgrade);
        match action {
            0 | 1 if !upgrading => {
                model.held.retain(|held| !on_it(held));
                mine.into_iter().for_each(|need| table.release(&owner, &resource, need));
            }
            0..=2 => {
                if let Some(at) = model.queued.iter().position(on_it) {
                    prop_assert!(table.cancel(&owner, model.queued.remove(at).ticket));
                }
            }
            _ => {
                let need = match (resource, choice % 3) {
                    (2.., _) => Need::Units { count: 1 + choice % resource / 2, of: resource },
                    (_, 1..) if mine == [Need::Shared] => Need::Upgrade,
                    (_, 2) => Need::Exclusive,
                    _ => Need::Shared,
                };
                let ticket = table.request(owner, resource, need, age).unwrap();
                model.queued.push(Request { ticket, owner, resource, need });
            }
        }
        let mut expected = model.serve();
        let (stuck, mut granted) = (model.clone().deadlocked(), BTreeSet::new());
        while let Some((ticket, outcome)) = table.next_outcome() {
            let Err(reason) = outcome else {
                granted.insert(ticket);
                continue;
            };
            let at = model.queued.iter().position(|request| request.ticket == ticket).unwrap();
            let victim = model.queued.remove(at).owner;
            if let Reason::Deadlock(cycle) = reason {
                prop_assert_eq!(Some(victim), owners(&cycle).into_iter().max());
                prop_assert!(
                    owners(&cycle).iter().all(|owner| stuck.contains(owner)),
                    "{cycle} is no deadlock"
                );
            } else {
                prop_assert!(!matches!(policy, Policy::Detect(_)));
            }
        }
        expected.extend(model.serve());
        prop_assert_eq!(granted, expected);
        prop_assert_eq!(model.clone().deadlocked(), BTreeSet::new(), "a deadlock was missed");
    }
    model.queued.iter().rev().for_each(|request| _ = table.cancel(&request.owner, request.ticket));
    for request in model.held.iter().chain(&model.queued) {
        table.release(&request.owner, &request.resource, Need::Exclusive);
    }
    prop_assert!(table.is_empty());
    Ok(())
}

fn steps() -> impl Strategy<Value = Vec<(u8, u64, u32, u32)>> {
    vec((0..7u8, 0..OWNERS, 0..RESOURCES, 0..12u32), 0..80)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn finds_every_deadlock_and_no_other(steps in steps()) {
        run(Policy::default(), steps)?;
    }

    #[test]
    fn no_deadlock_stands_under_prevention(steps in steps(), policy in 0..3usize) {
        run([Policy::WoundWait, Policy::WaitDie, Policy::NoWait][policy], steps)?;
    }
}

#[test]
fn a_cycle_of_a_hundred_thousand_has_one_victim() {
    const LENGTH: u64 = 100_000;
    let mut table = ResourceTable::new(Policy::default());
    for (owner, resource) in (0..LENGTH).map(|n| (n, n)).chain((1..=LENGTH).map(|n| (n % LENGTH, n - 1))) {
        table.request(owner, resource, Need::Exclusive, age).unwrap();
    }
    let aborts: Vec<_> =
        std::iter::from_fn(|| table.next_outcome()).filter_map(|(_, got)| got.err()).collect();
    assert!(matches!(&aborts[..], [Reason::Deadlock(cycle)] if cycle.waits().len() as u64 == LENGTH));
}

#[test]
fn senseless_requests_are_refused_and_change_nothing() {
    let mut table = ResourceTable::new(Policy::default());
    table.request(1, "lock", Need::Exclusive, age).unwrap();
    for (resource, need, why) in [
        ("pool", Need::Units { count: 0, of: 2 }, BadRequest::Count),
        ("pool", Need::Units { count: 3, of: 2 }, BadRequest::Count),
        ("lock", Need::Units { count: 1, of: 2 }, BadRequest::Mismatch),
        ("lock", Need::Upgrade, BadRequest::NotShared),
        ("other", Need::Upgrade, BadRequest::NotShared),
    ] {
        assert_eq!(table.request(1, resource, need, age), Err(why));
    }
    table.release(&2, &"lock", Need::Exclusive);
    assert!(!table.is_empty());
    table.release(&1, &"lock", Need::Exclusive);
    assert!(table.is_empty());
}
