//! The lock table as a probe sees it: who waits here, and who here is in the way of a wait.
//!
//! Of a queue only the head is shown. Each node serves its own waiters in order and puts one at a time
//! to the algorithm, so once nothing moves any more, a wait is held up by a holder, by the head of its
//! node's queue, or by the head whose turn it is at the coordinator. A probe thus costs the same however
//! long the queues are. Heads matter only to shared holds and permits: whatever stops those ahead of an
//! exclusive wait stops that wait too.

use std::sync::Arc;

use entente_core::NodeId;
use entente_deadlock::chase::{Blocker, Host, Waiter};
use entente_deadlock::{Deadlock, Standing, Wait};
use entente_mutex_algos::algorithms::AnyAlgorithm;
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
    /// Whoever is first in a node's queue for a name, if it asks in this mode. The coordinator knows
    /// no more of it than that, and it may have no owner.
    Head(NodeId, Name, Mode),
}

/// What a wait is for, and whose it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Want {
    name: Name,
    mode: Mode,
    /// The id and the label of its owner, if it has one.
    caller: Option<(u64, Option<Arc<str>>)>,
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

    fn holder(&self, claim: Claim<'_>, against: Mode) -> Option<Blocker<Who>> {
        let who = claim.owner.map_or(Who::Holder(self.node, claim.ticket), |id| Who::Owner(self.node, id));
        let units = if Mode::fit([claim.mode, against]) { claim.mode.units().into() } else { u64::MAX };
        let both_read = (claim.mode, against) == (Mode::SHARED, Mode::SHARED);
        (!both_read).then(|| Blocker::new(who, claim.ticket.0).units(units))
    }

    /// The heads that this node knows to be ahead of the wait `id` at `node`.
    fn heads(&self, name: &Name, id: u64, node: NodeId) -> impl Iterator<Item = Blocker<Who>> {
        let own = self.head(name).filter(|head| node == self.node && head.ticket.0 < id);
        let other = match self.locks.algorithm() {
            AnyAlgorithm::Centralized(coordinator) => coordinator.ahead_of(node, name),
            _ => None,
        };
        let own = own.map(|head| (node, head.mode, head.ticket.0));
        let heads = own.into_iter().chain(other.map(|first| (first.node(), first.mode, first.asked.time)));
        // Nobody overtakes, so a head that is stuck is in the way whatever it asks for.
        heads.map(|(node, mode, id)| Blocker::new(Who::Head(node, name.clone(), mode), id).units(u64::MAX))
    }
}

impl Host for Sight<'_> {
    type Owner = Who;
    type Resource = Want;

    fn waits(&self, who: &Who) -> Vec<Waiter<Who, Want>> {
        let waiter = |ticket: Ticket, name: &Name, mode: Mode| {
            let wait = self.waits.get(ticket);
            let caller = wait.map(|wait| (wait.owner, wait.profile.label.clone()));
            let want = Want { name: name.clone(), mode, caller };
            let waiter =
                Waiter::new(ticket.0, who.clone(), want, wait.map_or(SPARED, |it| it.profile.standing));
            waiter.anywhere().units(mode.units().into(), mode.limit().into())
        };
        match who {
            Who::Owner(node, owner) if *node == self.node => {
                self.waits.of(*owner).map(|(ticket, wait)| waiter(ticket, &wait.name, wait.mode)).collect()
            }
            Who::Head(node, name, mode) if *node == self.node => {
                let head = self.head(name).filter(|head| head.mode == *mode);
                Vec::from_iter(head.map(|head| waiter(head.ticket, name, *mode)))
            }
            _ => Vec::new(),
        }
    }

    fn blockers(&self, waiter: &Waiter<Who, Want>, node: NodeId) -> Vec<Blocker<Who>> {
        let Want { name, mode, .. } = &waiter.resource;
        let holders = self.locks.claims_on(name).take_while(|claim| claim.token.is_some());
        let mut blockers: Vec<_> = holders.filter_map(|holder| self.holder(holder, *mode)).collect();
        if !mode.is_exclusive() && matches!(waiter.owner, Who::Owner(..)) {
            blockers.extend(self.heads(name, waiter.id, node));
        }
        blockers
    }

    fn home(&self, who: &Who) -> Option<NodeId> {
        if let Who::Head(node, ..) = who { Some(*node) } else { None }
    }

    fn holds_anything(&self, who: &Who) -> bool {
        matches!(who, Who::Owner(node, owner) if *node == self.node && self.holds(*owner))
    }
}

/// The cycle in the user's own words.
pub(super) fn report(cycle: &Deadlock<Who, Want>) -> Option<Deadlock> {
    let describe = |wait: &Wait<Who, Want>| {
        let Want { name, caller, .. } = &wait.resource;
        let owner = match caller {
            Some((_, Some(label))) => label.to_string(),
            Some((id, None)) => format!("owner {id}"),
            None => "a request with no owner".into(),
        };
        let is_lock = name.space() == Space::Lock as u8;
        let resource = if is_lock { name.to_string() } else { format!("{} {name}", Space::describe(name)) };
        let mut described = Wait::new(owner, resource);
        described.node = wait.node;
        described
    };
    Deadlock::new(cycle.waits().iter().map(describe).collect())
}
