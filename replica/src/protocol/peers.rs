//! What the other nodes last said of themselves.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::{NodeId, Time};

use super::disk::DiskHealth;
use super::message::Presence;
use crate::raft::Identity;

/// A node that is silent for this many failover times is forgotten, and dropped if it is a learner.
pub(super) const GRACE: u32 = 10;

/// The latest [`Presence`] from the present incarnation of each peer, and when it came.
pub(super) struct Peers {
    pub(super) failover: Duration,
    present: BTreeMap<NodeId, (Presence, Time)>,
    /// The peers whose present incarnations have said that they are shutting down, and when.
    left: BTreeMap<NodeId, Time>,
}

impl Peers {
    pub(super) fn new(failover: Duration) -> Self {
        Self { failover, present: BTreeMap::new(), left: BTreeMap::new() }
    }

    /// Takes note of a presence, and says whether it is the first from that peer.
    pub(super) fn insert(&mut self, peer: NodeId, presence: Presence, now: Time) -> bool {
        !self.has_left(peer) && self.present.insert(peer, (presence, now)).is_none()
    }

    pub(super) fn forget(&mut self, peer: NodeId) {
        self.present.remove(&peer);
        self.left.remove(&peer);
    }

    /// Takes note that a peer is shutting down. A presence of its that comes late is ignored.
    pub(super) fn on_leaving(&mut self, peer: NodeId, now: Time) {
        self.present.remove(&peer);
        self.left.insert(peer, now);
    }

    pub(super) fn has_left(&self, peer: NodeId) -> bool {
        self.left.contains_key(&peer)
    }

    pub(super) fn forget_silent(&mut self, now: Time) {
        self.present.retain(|_, (_, at)| now - *at < GRACE * self.failover);
        self.left.retain(|_, at| now - *at < GRACE * self.failover);
    }

    pub(super) fn get(&self, peer: NodeId) -> Option<&(Presence, Time)> {
        self.present.get(&peer)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (NodeId, &(Presence, Time))> {
        self.present.iter().map(|(peer, it)| (*peer, it))
    }

    /// The identity under which a peer runs.
    pub(super) fn identity(&self, node: NodeId) -> Option<Identity> {
        self.get(node).map(|(presence, _)| Identity { node, disk: presence.disk })
    }

    /// Like [`identity`](Self::identity), unless the peer is diskless. Such a node would forget its votes and
    /// its entries whenever it restarts.
    pub(super) fn identity_as_voter(&self, node: NodeId) -> Option<Identity> {
        self.identity(node).filter(|_| self.get(node).is_some_and(|(presence, _)| !presence.diskless))
    }

    /// The health of a peer's disk. A peer repeats bad news once a heartbeat, so no news is good news.
    pub(super) fn health(&self, peer: NodeId, now: Time) -> DiskHealth {
        let recent = self.get(peer).filter(|(_, at)| now - *at <= self.failover);
        recent.map_or(DiskHealth::Healthy, |(presence, _)| presence.health)
    }
}
