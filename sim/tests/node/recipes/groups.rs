//! A listing has every member that is alive and none that has left, and no observer sees a living member go.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use entente::{Holder, Membership, Node, NodeId};
use entente_sim::{Violation, demand, rng, sleep};

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::think;

const GROUP: &str = "workers";

/// Each member's value is a number that it counts up.
#[derive(Default)]
pub(super) struct Groups {
    /// By their keys.
    members: RefCell<BTreeMap<String, Member>>,
    /// What the observer on each machine saw last.
    seen: RefCell<BTreeMap<NodeId, Values>>,
}

#[derive(Clone)]
struct Member {
    membership: Weak<Membership>,
    /// The last value that the cluster has confirmed, or `None` once it has confirmed that the member has left.
    value: Option<u64>,
}

type Values = BTreeMap<String, u64>;

impl Member {
    fn is_alive(&self) -> bool {
        self.membership.upgrade().is_some_and(|it| it.is_valid())
    }
}

fn values(members: &[Holder]) -> Values {
    members.iter().map(|it| (it.key().to_owned(), it.value().parse().unwrap())).collect()
}

impl Groups {
    pub(super) async fn come_and_go(&self, scenario: &Scenario, node: &Node) {
        let group = node.group(GROUP);
        while let Some(membership) = unless_faulty(scenario, node, group.enter_async("0").await).map(Rc::new)
        {
            let (key, weak) = (membership.key().to_owned(), Rc::downgrade(&membership));
            let confirm = |value| {
                self.members.borrow_mut().insert(key.clone(), Member { membership: weak.clone(), value })
            };
            confirm(Some(0));
            for value in 1..rng().number(1..=20) {
                think().await;
                if unless_faulty(scenario, node, membership.set_value_async(&value.to_string()).await)
                    .is_some()
                {
                    confirm(Some(value));
                }
            }
            if !scenario.is_working.get() {
                membership.lost().await;
            }
            if unless_faulty(scenario, node, Rc::into_inner(membership).unwrap().leave_async().await)
                .is_some()
            {
                confirm(None);
            }
        }
    }

    pub(super) async fn list(&self, scenario: &Scenario, node: &Node) {
        while scenario.is_working.get() {
            let before = self.members.borrow().clone();
            if let Some(listed) = unless_faulty(scenario, node, node.group(GROUP).members_async().await) {
                scenario.must(check_listing(&before, &values(&listed)));
            }
            think().await;
        }
    }

    pub(super) async fn observe(&self, scenario: &Scenario, node: &Node) {
        let (machine, mut last) = (scenario.cluster.machine_of(node.id()).unwrap(), Values::new());
        let mut observer = node.group(GROUP).observe().unwrap();
        while let Some(members) = unless_faulty(scenario, node, observer.changed_async().await) {
            let next = values(&members);
            scenario.must(self.check_change(&last, &next));
            self.seen.borrow_mut().insert(machine, next.clone());
            last = next;
        }
    }

    fn check_change(&self, last: &Values, next: &Values) -> Result<(), Violation> {
        for (key, value) in last {
            let is_alive = self.members.borrow().get(key).is_some_and(Member::is_alive);
            demand!(next.contains_key(key) || !is_alive, "the living member {key} was shown as gone");
            demand!(next.get(key) >= Some(value) || !is_alive, "the value of {key} went back from {value}");
        }
        Ok(())
    }

    /// Demands that each node comes to be a member, and that each observer sees just those, with their last values.
    pub(super) async fn demand_agreement(&self, scenario: &Scenario) -> Result<(), Violation> {
        // Each member has up to 20 values to go through.
        sleep(10 * LEASE).await;
        let dissent = || {
            let members = self.members.borrow();
            let alive = members.iter().filter(|(_, member)| member.is_alive());
            let alive =
                Values::from_iter(alive.filter_map(|(key, member)| Some((key.clone(), member.value?))));
            let (seen, machines) = (self.seen.borrow(), scenario.lockers());
            let machine =
                machines.iter().find(|id| seen.get(id) != Some(&alive) || alive.len() != machines.len())?;
            Some(format!(
                "the observer on {machine} sees {:?}, and the members are {alive:?}",
                seen.get(machine)
            ))
        };
        scenario.until(dissent).await
    }
}

fn check_listing(before: &BTreeMap<String, Member>, listed: &Values) -> Result<(), Violation> {
    for (key, member) in before {
        let found = listed.get(key).copied();
        demand!(member.value.is_some() || found.is_none(), "{key} is listed, and had left");
        demand!(
            !member.is_alive() || found >= member.value,
            "{key} had {:?}, and is listed with {found:?}",
            member.value
        );
    }
    Ok(())
}
