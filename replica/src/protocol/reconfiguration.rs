//! The changes that a leader makes to the Raft group, and its choice of a successor.
//!
//! It takes in as a learner every node that says that it is there, and makes voters of those that the roster
//! names once they have caught up. It drops a learner that says that it is leaving, or that stays silent.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{NodeId, Time};
use futures_channel::oneshot;
use openraft::ChangeMembers;
use openraft::type_config::TypeConfigExt;

use super::disk::DiskHealth;
use super::peers::{GRACE, Peers};
use crate::raft::{Consensus, Identity, LogId, Metrics, Types};

/// A learner has caught up when it lacks no more entries than this.
const MAX_LAG: u64 = 32;

pub(super) struct Reconfiguration {
    /// When this node was last seen not to be the leader.
    pub(super) last_as_follower: Time,
    /// It is closed when the change that is under way has ended.
    under_way: Option<oneshot::Receiver<()>>,
    /// The entry that had last changed the members when this node last looked.
    seen: Option<LogId>,
    /// The members as of that entry.
    members: BTreeSet<NodeId>,
}

/// The last entry that a member is known to have on its disk.
fn matched(metrics: &Metrics, member: &Identity) -> Option<LogId> {
    *metrics.replication.as_ref()?.get(member)?
}

/// Whether another node is heard, and hasn't said that it runs on other storage than `member` names.
fn is_running(consensus: &Consensus, peers: &Peers, member: Identity) -> bool {
    consensus.network.hears(member.node)
        && peers.identity(member.node).is_none_or(|present| present == member)
}

impl Reconfiguration {
    pub(super) fn new(now: Time) -> Self {
        Self { last_as_follower: now, under_way: None, seen: None, members: BTreeSet::new() }
    }

    /// If this node has applied a change of members since the last call: the nodes that are members no longer.
    pub(super) fn just_dropped(&mut self, consensus: &Consensus) -> Option<BTreeSet<NodeId>> {
        let membership = &consensus.applied().membership;
        if std::mem::replace(&mut self.seen, *membership.log_id()) == self.seen {
            return None;
        }
        let members = membership.nodes().map(|(member, ())| member.node).collect();
        Some(&std::mem::replace(&mut self.members, members) - &self.members)
    }

    /// As the leader, makes the next change that is due, unless one is under way.
    pub(super) fn advance(&mut self, consensus: &Consensus, peers: &Peers, now: Time) {
        let metrics = consensus.metrics(Metrics::clone);
        let busy = self.under_way.as_mut().is_some_and(|change| change.try_recv() == Ok(None));
        if busy || metrics.membership_config != metrics.committed_membership_config {
            return;
        }
        let Some(change) = self.next_change(consensus, &metrics, peers, now) else { return };
        tracing::info!(%change, "changing the members of the replicated store");
        let (timeout, (done, under_way)) = (consensus.tuning.timeout, oneshot::channel());
        self.under_way = Some(under_way);
        consensus.spawn(async move |raft| {
            // A voter that is taken out stays a learner for as long as it is heard, and so learns of the change.
            drop(Types::timeout(timeout, raft.change_membership(change, true)).await);
            drop(done);
        });
    }

    fn next_change(
        &self,
        consensus: &Consensus,
        metrics: &Metrics,
        peers: &Peers,
        now: Time,
    ) -> Option<ChangeMembers<Identity, ()>> {
        let (me, members) = (consensus.me, metrics.membership_config.membership());
        let [voters] = &members.get_joint_config()[..] else {
            // An earlier leader left a change half made. An empty change finishes it.
            return Some(ChangeMembers::AddVoterIds(BTreeSet::new()));
        };
        let present = peers.iter().filter_map(|(node, _)| peers.identity(node));
        let new: BTreeMap<_, _> =
            present.filter(|it| members.get_node(it).is_none()).map(|it| (it, ())).collect();
        if !new.is_empty() {
            return Some(ChangeMembers::AddNodes(new));
        }

        let has_caught_up = |member: &Identity| {
            let matched = matched(metrics, member);
            matched >= *metrics.membership_config.log_id()
                && matched.map(|matched| matched.index + MAX_LAG) >= metrics.last_log_index
                && consensus.network.hears(member.node)
        };
        // The identity that should hold a node's vote: its present one if that is ready, or else the one that does.
        let best = |node: NodeId| {
            let sitting = || voters.iter().copied().find(|voter| voter.node == node);
            let ready = peers.identity_as_voter(node).filter(has_caught_up);
            ready.or_else(sitting).or((node == me.node).then_some(me))
        };
        // A change that can't commit can't be taken back either, and would stop the store for good.
        let can_commit = |wanted: &BTreeSet<Identity>| {
            2 * wanted.iter().filter(|it| **it == me || is_running(consensus, peers, **it)).count()
                > wanted.len()
        };
        // Until each voter of a new roster has a vote or has caught up, and a majority of them is running, the
        // old voters stay, and wiped ones get their places back.
        let roster = consensus.applied().state.data.roster.clone().filter(|it| !it.voters.is_empty());
        let wanted = roster.and_then(|roster| roster.voters.iter().map(|node| best(*node)).collect());
        let wanted = wanted.filter(can_commit);
        let wanted = wanted.unwrap_or_else(|| voters.iter().filter_map(|voter| best(voter.node)).collect());
        if wanted != *voters {
            // A later roster may be waiting to be applied. If it names the present voters, it will be reported as
            // followed, and the nodes that it leaves out may stop. So no change may come after it in the log.
            let is_latest = !consensus.log().has_roster_after(consensus.applied().last);
            return is_latest.then_some(ChangeMembers::ReplaceAllVoters(wanted));
        }

        // Learners report only to the leader, so a new leader must listen for a while before it drops any.
        let has_listened = now - self.last_as_follower > GRACE * consensus.tuning.failover;
        let is_gone = |learner: &Identity| match peers.identity(learner.node) {
            Some(present) => present != *learner,
            None if peers.has_left(learner.node) => true,
            None => has_listened && *learner != me && !consensus.network.hears(learner.node),
        };
        let gone: BTreeSet<_> = members.non_write_voter_ids().filter(is_gone).collect();
        (!gone.is_empty()).then_some(ChangeMembers::RemoveNodes(gone))
    }
}

/// The voter that this leader should hand over to: one that it hears, with a disk no worse than `worst`.
/// It also says whether such voters are a majority, and so can elect a leader without this node's vote.
pub(super) fn successor(
    consensus: &Consensus,
    peers: &Peers,
    worst: DiskHealth,
    now: Time,
) -> Option<(Identity, bool)> {
    let is_fit = |voter: &Identity| {
        *voter != consensus.me
            && is_running(consensus, peers, *voter)
            && peers.health(voter.node, now) <= worst
    };
    consensus.metrics(|metrics| {
        let members = metrics.membership_config.membership();
        let is_majority =
            |voters: &BTreeSet<_>| 2 * voters.iter().filter(|it| is_fit(it)).count() > voters.len();
        let best = members.voter_ids().filter(is_fit).max_by_key(|voter| matched(metrics, voter))?;
        Some((best, members.get_joint_config().iter().all(is_majority)))
    })
}
