//! What a node knows of its cluster, for people to read.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{NodeId, Service, View};
use serde::Serialize;

use super::configuration::ClusterId;
use super::message::Summary;
use super::peers::Relation;
use super::state::Views;
use crate::Election;

/// What one node knows of its cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The cluster that the node's storage belongs to, once it has been in a view.
    pub cluster: Option<ClusterId>,
    /// The view that the node is running in.
    pub view: Option<View>,
    /// The nodes that have a vote.
    pub voters: BTreeSet<NodeId>,
    /// For this node and each that it hears, the nodes that that one hears.
    pub hears: BTreeMap<NodeId, Vec<NodeId>>,
    /// The voters with which this node has no contact in both directions. At a node that joins and
    /// doesn't know the voters yet: its contacts.
    pub missing: Vec<NodeId>,
    /// Whether the voters that it has contact with are enough for a view.
    pub has_quorum: bool,
    /// The voters, among those, that have never been in a view or have lost their storage.
    pub blank: Vec<NodeId>,
    /// The nodes, this one perhaps among them, whose disks have stopped answering.
    pub stalled: Vec<NodeId>,
    /// The peers that it refuses, each with the reason.
    pub refused: BTreeMap<NodeId, String>,
    /// At a voter, how many clients' sessions it backs. At a client, 1 while it has a session with a lease.
    pub sessions: usize,
    /// At a member: which of the settings that it was set up with the cluster's have taken the place of, if any.
    pub overridden: Option<String>,
}

impl<E: Election, S: Service> Views<E, S> {
    /// Whether the service is running, and this node hears all whom the service needs: the leader if it is
    /// coordinated, and otherwise a view whose members all hear each other.
    pub fn is_whole(&self, me: NodeId) -> bool {
        match self.serving().map(View::leader) {
            Some(leader) if me.is_client() => self.sessions.client.hears(leader),
            Some(leader) if self.service.is_coordinated() => {
                leader == me || self.summary.hears.contains(&leader)
            }
            leader => leader.is_some() && self.summary.working,
        }
    }

    /// What this node, whose id is `me`, knows of its cluster.
    pub fn status(&self, me: NodeId) -> Status {
        if me.is_client() {
            return self.client_status(me);
        }
        let heard = self.summary.hears.iter().filter_map(|id| Some((*id, &*self.peers.get(id)?.summary)));
        let summaries: BTreeMap<NodeId, &Summary> = heard.chain([(me, &*self.summary)]).collect();
        let is_linked = |id| id == me || summaries.get(&id).is_some_and(|it| it.hears.contains(&me));
        let is_initialized =
            |id| summaries.get(&id).is_some_and(|it| it.initialized) && self.has_its_disk(id, me);
        let refused = self.peers.iter().filter_map(|(id, peer)| match &peer.relation {
            Relation::Refused(reason) => Some((*id, reason.to_string())),
            _ => None,
        });
        let voters = self.roster().voters();
        let sought = if voters.is_empty() { &self.config.contacts } else { &voters };
        let peers = self.peers.iter().map(|(id, peer)| (*id, &peer.summary));
        Status {
            view: self.serving().cloned(),
            hears: summaries.iter().map(|(id, it)| (*id, it.hears.clone())).collect(),
            missing: sought.iter().copied().filter(|id| !is_linked(*id)).collect(),
            has_quorum: self.roster().is_quorum(is_linked, is_initialized),
            blank: voters.iter().copied().filter(|id| is_linked(*id) && !is_initialized(*id)).collect(),
            stalled: peers.chain([(me, &self.summary)]).filter(|it| it.1.stalled).map(|it| it.0).collect(),
            refused: refused.collect(),
            cluster: self.identified,
            sessions: self.sessions.count(),
            overridden: self.overridden_settings(),
            voters,
        }
    }
}
