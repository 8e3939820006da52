//! The changes that a leader makes to the Raft group.
//!
//! It takes in as a learner whoever says that it is there, and makes voters of those that the roster names
//! once they have caught up.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{NodeId, Time};
use futures_channel::oneshot;
use openraft::type_config::TypeConfigExt;
use openraft::{ChangeMembers, RaftMetrics};

use super::Running;
use super::group::GRACE;
use crate::raft::{Identity, Types};

/// A learner has caught up when it lacks no more entries than this.
const NEAR: u64 = 32;

impl Running {
    /// Makes the next change that is due, unless one is under way.
    pub(super) fn change_members(&mut self, metrics: &RaftMetrics<Types>, now: Time) {
        let busy = self.group.change.as_mut().is_some_and(|change| change.try_recv() == Ok(None));
        if busy || metrics.membership_config != metrics.committed_membership_config {
            return;
        }
        let Some(change) = self.next_change(metrics, now) else { return };
        tracing::info!(%change, "changing the members of the replicated store");
        let (raft, patience, (done, pending)) = (self.raft.clone(), self.tuning.timeout, oneshot::channel());
        self.group.change = Some(pending);
        self.executor.spawn(async move {
            // A voter that is taken out stays a learner for as long as it is heard, and so learns of it.
            drop(Types::timeout(patience, raft.change_membership(change, true)).await);
            drop(done);
        });
    }

    fn next_change(&self, metrics: &RaftMetrics<Types>, now: Time) -> Option<ChangeMembers<Identity, ()>> {
        let (group, members) = (&self.group, metrics.membership_config.membership());
        let [voters] = &members.get_joint_config()[..] else {
            // An earlier leader left a change half made, and this ends it.
            return Some(ChangeMembers::AddVoterIds(BTreeSet::new()));
        };
        let present = group.present.keys().filter_map(|node| group.identity(*node));
        let new: BTreeMap<_, _> =
            present.filter(|it| members.get_node(it).is_none()).map(|it| (it, ())).collect();
        if !new.is_empty() {
            return Some(ChangeMembers::AddNodes(new));
        }

        let has_caught_up = |member: &Identity| {
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(member)?);
            matched >= *metrics.membership_config.log_id()
                && matched.map(|matched| matched.index + NEAR) >= metrics.last_log_index
                && self.network.hears(member.node)
        };
        let best = |node: NodeId| {
            let sitting = || voters.iter().copied().find(|voter| voter.node == node);
            group
                .identity(node)
                .filter(has_caught_up)
                .or_else(sitting)
                .or((node == self.me.node).then_some(self.me))
        };
        // Until all of a new roster are ready, wiped nodes still get their old places back.
        let roster = self.machine.applied().state.data.roster.clone().filter(|it| !it.voters.is_empty());
        let wanted = roster.and_then(|roster| roster.voters.iter().map(|node| best(*node)).collect());
        let wanted = wanted.unwrap_or_else(|| voters.iter().filter_map(|voter| best(voter.node)).collect());
        if wanted != *voters {
            return Some(ChangeMembers::ReplaceAllVoters(wanted));
        }

        let settled = now - group.followed > GRACE * self.tuning.failover;
        let is_gone = |learner: &Identity| match group.identity(learner.node) {
            Some(present) => present != *learner,
            None => settled && *learner != self.me && !self.network.hears(learner.node),
        };
        let gone: BTreeSet<_> = members.non_write_voter_ids().filter(is_gone).collect();
        (!gone.is_empty()).then_some(ChangeMembers::RemoveNodes(gone))
    }
}
