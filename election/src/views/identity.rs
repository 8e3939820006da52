//! Which cluster a node belongs to.
//!
//! The first view names the cluster with a random id, and so does the first after an upgrade from version 0.1.
//! A member stores the id when it accepts that view, and is bound to it for good when it installs one.
//!
//! A *blank* node has never been in a view and has no replicated data, so it belongs to no cluster yet. It
//! takes its configuration from peers so that it can be let into their view, and may yet change its mind.

use std::collections::BTreeSet;

use entente_core::{NodeId, Service};

use super::configuration::{Cluster, ClusterId, Configuration, Origin};
use super::interface::Event;
use super::message::{Hello, Proposal};
use super::peers::{Peer, Relation};
use super::roster::Roster;
use super::state::{Cx, Views};
use crate::Election;

/// A peer that has been heard lately, whether it is accepted or refused.
struct Present<'a> {
    id: NodeId,
    /// It is in a view that looks whole to it.
    working: bool,
    hello: &'a Hello,
}

impl Present<'_> {
    fn is_voter(&self) -> bool {
        self.hello.configuration.roster.is_voter(self.id)
    }
}

impl<E: Election, S: Service> Views<E, S> {
    /// The founding voters in this node's storage, if they aren't those that it was set up with.
    pub fn other_voters(&self) -> Option<BTreeSet<NodeId>> {
        let given = Roster::founding(self.config.voters.clone());
        self.roster().is_foreign_to(&given).then(|| self.roster().voters())
    }

    /// Whether this node, whose id is `me`, has been removed. So it has if its id has been readmitted since, and it
    /// still has the storage from before.
    pub fn is_removed(&self, me: NodeId) -> bool {
        self.roster().removed.contains(&me)
            || (self.origin().is_some() && self.roster().is_from_before_readmission(me, self.stored.joined))
    }

    /// The cluster that this node's configuration names.
    pub(super) fn cluster(&self) -> Option<Cluster> {
        self.stored.configuration.cluster
    }

    /// Where this node's data comes from, unless it is blank.
    pub(super) fn origin(&self) -> Option<Origin> {
        let has_data = self.stored.initialized || self.config.had_data;
        has_data.then(|| self.stored.configuration.origin().unwrap_or(Origin::Unnamed(0)))
    }

    /// The cluster that this node belongs to or, if it is blank, is trying to join.
    pub(super) fn followed(&self) -> Option<Origin> {
        self.origin().or(self.stored.configuration.origin())
    }

    /// Tells the user which cluster this node is bound to, if that is news. No write may be under way.
    pub(super) fn note_identity(&mut self, cx: &mut Cx<'_, E, S>) {
        if let (None, Some(Origin::Cluster(cluster))) = (self.identified, self.origin()) {
            self.identified = Some(cluster.id);
            cx.emit_now(Event::Identified(cluster.id));
            self.reconsider_peers(cx);
        }
    }

    /// The identity for a view of `members` with this epoch. A new id is drawn only if none of them has
    /// accepted one, since a view that a member accepted may have been installed at a node that is absent.
    pub(super) fn cluster_for(&self, members: &[NodeId], epoch: u64, cx: &Cx<'_, E, S>) -> Cluster {
        self.cluster().unwrap_or_else(|| {
            let graph = self.graph(cx);
            let accepted = members.iter().filter_map(|id| graph.summary(*id)?.accepted_cluster);
            let accepted = accepted.max_by_key(|id| (self.may_be_installed(*id, members, cx), *id));
            let has_data = |id| self.hello_of(id).is_some_and(|it| it.origin.is_some());
            let is_upgrade = self.followed().is_some() || members.iter().copied().any(has_data);
            let id = accepted.unwrap_or(ClusterId(cx.me().incarnation.0));
            Cluster { id, upgraded_at: is_upgrade.then_some(epoch) }
        })
    }

    /// Whether a view with this id may have been installed at a node other than `members`. A majority of the
    /// voters must have accepted it, and those that are absent may have.
    fn may_be_installed(&self, id: ClusterId, members: &[NodeId], cx: &Cx<'_, E, S>) -> bool {
        let accepted = |voter| self.graph(cx).summary(voter).and_then(|it| it.accepted_cluster);
        self.roster().is_majority(|voter| !members.contains(&voter) || accepted(voter) == Some(id))
    }

    /// Whether this node may be in a view with the identity that `proposal` gives.
    pub(super) fn may_join_cluster(&self, proposal: &Proposal, cx: &Cx<'_, E, S>) -> bool {
        let members: Vec<_> = proposal.view.ids().collect();
        let rival =
            self.stored.accepted_cluster.filter(|id| proposal.names_cluster && *id != proposal.cluster.id);
        self.followed().is_none_or(|ours| ours.matches(Origin::Cluster(proposal.cluster)))
            && rival.is_none_or(|id| !self.may_be_installed(id, &members, cx))
    }

    /// Stops a diskless node whose cluster has been founded again, since only a restart mends that. Most of its
    /// voters must be working in another cluster: stray directories that are started in turn never are.
    pub(super) fn stop_if_outlived(&mut self, cx: &mut Cx<'_, E, S>) -> bool {
        let Some(ours) = self.origin().filter(|_| self.config.diskless) else { return false };
        let present = self.present_peers(cx);
        let has_moved_on = |id| {
            present
                .iter()
                .any(|it| it.id == id && it.working && it.hello.origin.is_some_and(|it| !it.matches(ours)))
        };
        let is_outlived = self.roster().is_majority(has_moved_on);
        if is_outlived {
            cx.emit_now(Event::Outlived);
            self.leave(cx);
        }
        is_outlived
    }

    /// Has a blank node pick a cluster to join, or go back to founding one if no voter of its pick is left.
    ///
    /// A cluster that is seen working comes first. Failing that, the word of a voter with data is taken, since
    /// this node may be a wiped one that it needs. A lone worker's is not: its directory may be all that is
    /// left of an earlier cluster. A node that has a backup to restore trusts only a working cluster.
    pub(super) fn choose_cluster(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.origin().is_some() {
            return;
        }
        let founding = Configuration::founding(self.config.voters.clone(), self.given_settings.clone());
        let present = self.present_peers(cx);
        let with_data = present.iter().filter(|it| {
            let Configuration { epoch, roster, .. } = &it.hello.configuration;
            it.hello.origin.is_some() && *epoch > 0 && !roster.is_foreign_to(&founding.roster)
        });
        let followed = self.followed();
        let (ours, others): (Vec<_>, Vec<_>) =
            with_data.partition(|it| it.hello.origin.zip(followed).is_some_and(|(a, b)| a.matches(b)));

        let joins = self.config.voters.is_empty();
        let is_credible = |it: &Present<'_>| {
            joins
                || (it.is_voter() && !self.config.awaits_floor)
                || it.hello.origin.is_some_and(|origin| self.helped_to_name(origin))
        };
        let working = others.iter().find(|it| it.working && !ours.iter().any(|it| it.working));
        let source = working.or_else(|| others.iter().find(|it| followed.is_none() && is_credible(it)));

        let is_blank =
            |id| id == cx.id() || present.iter().any(|it| it.id == id && it.hello.origin.is_none());
        let is_gone = followed.is_some_and(|origin| !self.helped_to_name(origin))
            && founding.roster.is_everyone(is_blank)
            && !ours.iter().any(|it| it.is_voter() || it.working);
        let Some(chosen) = source.map(|it| it.hello.configuration.clone()).or(is_gone.then_some(founding))
        else {
            return;
        };
        // A view of any other cluster must not be installed here now.
        self.current.take_if(|it| {
            !chosen.origin().is_some_and(|to| to.matches(Origin::Cluster(it.proposal.cluster)))
        });
        self.set_configuration(chosen, cx);
        self.send_hello_to_all(cx);
        self.reconsider_peers(cx);
    }

    fn present_peers(&self, cx: &Cx<'_, E, S>) -> Vec<Present<'_>> {
        let speaks =
            |it: &Peer| it.relation != Relation::Left && it.spoke_within(self.timing.silence(), cx.now());
        (self.peers.iter().filter(|(_, peer)| speaks(peer)))
            .filter_map(|(&id, peer)| {
                Some(Present { id, working: peer.summary.working, hello: peer.hello.as_ref()? })
            })
            .collect()
    }

    /// Whether this node accepted the view that gave this cluster its id.
    pub(super) fn helped_to_name(&self, origin: Origin) -> bool {
        matches!(origin, Origin::Cluster(cluster) if Some(cluster.id) == self.stored.accepted_cluster)
    }

    /// The id of a node's storage, as that node says. One that keeps its state in memory has none.
    pub(super) fn disk_of(&self, id: NodeId, me: NodeId) -> Option<u64> {
        if id == me { self.stored.disk.filter(|_| !self.config.diskless) } else { self.hello_of(id)?.disk }
    }

    /// The disk to record for a voter in a view of `members`.
    pub(super) fn disk_for(&self, voter: NodeId, members: &[NodeId], me: NodeId) -> Option<u64> {
        match members.contains(&voter) {
            true => self.disk_of(voter, me),
            false => self.stored.configuration.disks.get(&voter).copied(),
        }
    }

    /// Whether a voter runs on the storage that it had in its last view. Storage that was replaced and has
    /// come back doesn't know what the replacement accepted, so it counts as wiped.
    pub(super) fn has_its_disk(&self, voter: NodeId, me: NodeId) -> bool {
        self.stored.configuration.disks.get(&voter).is_none_or(|disk| self.disk_of(voter, me) == Some(*disk))
    }

    pub(super) fn hello_of(&self, id: NodeId) -> Option<&Hello> {
        self.peers.get(&id)?.hello.as_deref()
    }
}
