//! The lock table as a probe sees it: who waits here, and who here is in the way of a wait.
//!
//! Of a queue only the head is shown. Each node serves its own waiters in order and puts one at a time
//! to the algorithm, so once nothing moves any more, whatever holds up a wait is a holder or the head of
//! some node's queue. A probe thus costs the same however long the queues are.

use std::sync::Arc;

use entente_core::NodeId;
use entente_deadlock::chase::{Blocker, Host, Waiter};
use entente_deadlock::{Deadlock, Standing, Wait};
use entente_mutex_algos::locks::{Claim, Ticket};
use entente_mutex_algos::{Mode, Name};
use serde::{Deserialize, Serialize};

use super::{Locks, Waits};
use crate::acquire::Space;

/// Ranks above every owner, so a request that has none is never the victim.
const SPARED: Standing = Standing::new(0).with_aborts(u32::MAX);

/// A vertex of the wait-for graph.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Who {
    Owner(NodeId, u64),
    /// A hold with no owner, which waits for nothing.
    Holder(NodeId, Ticket),
    /// A request with no owner. It holds nothing, but others may be queued behind it.
    Head(NodeId, Ticket, Name),
}

/// What a wait is for, and the label of its owner.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Want {
    name: Name,
    mode: Mode,
    label: Option<Arc<str>>,
}

pub(super) struct Sight<'a> {
    pub(super) node: NodeId,
    pub(super) locks: &'a Locks,
    pub(super) waits: &'a Waits,
}

impl Sight<'_> {
    pub(super) fn holds(&self, owner: u64) -> bool {
        self.locks.claims_of(owner).any(|claim| claim.token.is_some())
    }

    fn head(&self, name: &Name) -> Option<Claim<'_>> {
        self.locks.claims_on(name).find(|claim| claim.token.is_none()).filter(|head| !head.unless_busy)
    }

    fn blocker(&self, claim: Claim<'_>, of: Mode) -> Option<Blocker<Who>> {
        let who = match (claim.owner, claim.token) {
            _ if (claim.mode, of) == (Mode::SHARED, Mode::SHARED) => return None,
            (Some(owner), _) => Who::Owner(self.node, owner),
            (None, Some(_)) => Who::Holder(self.node, claim.ticket),
            (None, None) => Who::Head(self.node, claim.ticket, claim.name.clone()),
        };
        let units = if Mode::fit([claim.mode, of]) { claim.mode.units().into() } else { u64::MAX };
        Some(Blocker::new(who, claim.ticket.0).units(units))
    }
}

impl Host for Sight<'_> {
    type Owner = Who;
    type Resource = Want;

    fn waits(&self, who: &Who) -> Vec<Waiter<Who, Want>> {
        let waiter = |ticket: Ticket, name: &Name, mode: Mode, standing, label| {
            let waiter =
                Waiter::new(ticket.0, who.clone(), Want { name: name.clone(), mode, label }, standing);
            waiter.anywhere().units(mode.units().into(), mode.limit().into())
        };
        match who {
            Who::Owner(node, owner) if *node == self.node => {
                let each = self.waits.of(*owner).map(|(ticket, it)| {
                    waiter(ticket, &it.name, it.mode, it.profile.standing, it.profile.label.clone())
                });
                each.collect()
            }
            Who::Head(node, ticket, name) if *node == self.node => {
                let head = self.head(name).filter(|head| head.ticket == *ticket);
                Vec::from_iter(head.map(|head| waiter(*ticket, name, head.mode, SPARED, None)))
            }
            _ => Vec::new(),
        }
    }

    fn blockers(&self, waiter: &Waiter<Who, Want>, node: NodeId) -> Vec<Blocker<Who>> {
        let Want { name, mode, .. } = &waiter.resource;
        let holders = self.locks.claims_on(name).take_while(|claim| claim.token.is_some());
        let mut blockers: Vec<_> = holders.filter_map(|holder| self.blocker(holder, *mode)).collect();
        // Whatever stops those ahead of an exclusive wait stops it too.
        match self.head(name).filter(|_| !mode.is_exclusive()) {
            Some(head) if node != self.node => {
                blockers.extend(self.blocker(head, *mode).map(Blocker::perhaps))
            }
            Some(head) if head.ticket.0 < waiter.id => blockers.extend(self.blocker(head, *mode)),
            _ => {}
        }
        blockers
    }

    fn holds_anything(&self, who: &Who) -> bool {
        matches!(who, Who::Owner(node, owner) if *node == self.node && self.holds(*owner))
    }
}

/// The cycle in the user's own words.
pub(super) fn report(cycle: &Deadlock<Who, Want>) -> Option<Deadlock> {
    let describe = |wait: &Wait<Who, Want>| {
        let Want { name, label, .. } = &wait.resource;
        let owner = match (label, &wait.owner) {
            (Some(label), _) => label.to_string(),
            (None, Who::Owner(node, id)) => format!("owner {node}.{id}"),
            (None, _) => "a request with no owner".into(),
        };
        let is_lock = name.space() == Space::Lock as u8;
        let resource = if is_lock { name.to_string() } else { format!("{} {name}", Space::describe(name)) };
        let mut described = Wait::new(owner, resource);
        described.node = wait.node;
        described
    };
    Deadlock::new(cycle.waits().iter().map(describe).collect())
}
