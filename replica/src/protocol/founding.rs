//! Beginning a new store.
//!
//! A group is founded only when every voter says that it has never had an entry, so a node that was
//! wiped can't found it again. To restore a backup they must also have the same one, and agree on the time.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::{NodeId, Time};

use super::message::Presence;
use super::peers::Peers;
use crate::raft::Consensus;
use crate::restore::{MAX_SKEW, Restore};
use crate::state::Roster;

/// What a replica is told of its group when it starts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// The voters, as far as this node knows. It may know of none.
    pub(crate) roster: Roster,
    /// Nodes to make contact with, besides the voters.
    pub(crate) peers: BTreeSet<NodeId>,
    /// Whether this node may found the store with only a majority of the voters.
    pub(crate) bootstrap: bool,
    pub(crate) restore: Option<Restore>,
    /// Whether the node's fencing tokens show that its cluster was once restored.
    pub(crate) was_restored: bool,
    /// Whether this node's storage is only in memory.
    pub(crate) diskless: bool,
    /// Whether founding waits for [`Request::AllowFounding`](super::Request::AllowFounding).
    pub(crate) awaits_permission: bool,
}

pub(super) struct Founding {
    pub(super) plan: Plan,
    /// The checksum of the plan's backup.
    backup_checksum: u32,
    started: Time,
    /// When it was allowed to found the store. Only from then on can it hear the nodes that have entries.
    allowed: Time,
    /// A random number, from which a restored store's first revision is drawn.
    random: u64,
    /// Whether this node has founded the group, or has heard of a node that has entries.
    pub(super) is_founded: bool,
    /// The minutes from the backup's revision to the restore, once all voters have agreed on it.
    pub(super) restore_minutes: Option<u64>,
}

impl Founding {
    pub(super) fn new(plan: Plan, random: u64, now: Time) -> Self {
        let backup_checksum = plan.restore.as_ref().map_or(0, |restore| restore.backup.checksum());
        Self {
            plan,
            backup_checksum,
            started: now,
            allowed: now,
            random,
            is_founded: false,
            restore_minutes: None,
        }
    }

    pub(super) fn allow(&mut self, now: Time) {
        if std::mem::take(&mut self.plan.awaits_permission) {
            self.allowed = now;
        }
    }

    /// A checksum of the voters and the backup that this node would found the store with.
    pub(super) fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new_with_initial(self.backup_checksum);
        self.plan.roster.voters.iter().for_each(|voter| sum.update(&voter.0.to_le_bytes()));
        sum.finalize()
    }

    /// This node's wall clock at a reading of its own clock, while it has a backup to restore.
    pub(super) fn wall_clock(&self, at: Time) -> Option<Duration> {
        self.plan.restore.as_ref().map(|restore| restore.time(at - self.started))
    }

    /// Whether a peer's wall clock was too far from this node's when it was last heard.
    pub(super) fn is_skewed(&self, (presence, at): &(Presence, Time)) -> bool {
        let clocks = presence.wall_clock.zip(self.wall_clock(*at));
        clocks.is_some_and(|(theirs, ours)| theirs.abs_diff(ours) > MAX_SKEW)
    }

    /// Whether a peer would found the store with other voters or another backup, or has no disk to vote with.
    pub(super) fn dissents(&self, peer: NodeId, presence: &Presence) -> bool {
        presence.blank != Some(self.checksum())
            || (presence.diskless && self.plan.roster.voters.contains(&peer))
    }

    /// Founds the group, if the voters are ready and it falls to this node.
    pub(super) fn try_found(&mut self, consensus: &Consensus, peers: &Peers, now: Time) {
        let (Plan { roster: Roster { voters, .. }, restore, .. }, me) = (&self.plan, consensus.me);
        if !consensus.log().is_blank() || voters.is_empty() || self.plan.diskless {
            return;
        }
        let agrees = |voter: NodeId| {
            voter == me.node
                || peers.get(voter).is_some_and(|it| !self.dissents(voter, &it.0) && !self.is_skewed(it))
        };
        let (ready, elapsed) = (voters.iter().filter(|voter| agrees(**voter)).count(), now - self.started);
        if ready == voters.len() && self.restore_minutes.is_none() {
            self.restore_minutes =
                restore.as_ref().map(|restore| restore.origin(elapsed, self.random).minutes);
        }

        let as_first_voter = ready == voters.len() && voters.first() == Some(&me.node);
        // With `bootstrap` a majority will do, once any node that has entries has had the time to say so.
        let by_bootstrap = self.plan.bootstrap
            && restore.is_none()
            && now - self.allowed >= consensus.tuning.failover
            && voters.contains(&me.node)
            && 2 * ready > voters.len();
        if self.is_founded || self.plan.awaits_permission || !(as_first_voter || by_bootstrap) {
            return;
        }
        let identity = |&node: &NodeId| {
            if node == me.node { me } else { peers.identity_as_voter(node).unwrap_or(node.0.into()) }
        };
        let restored = restore.as_ref().map(|restore| restore.state(elapsed, self.random));
        consensus.found(voters.iter().map(identity).collect(), restored);
        self.is_founded = true;
    }
}
