//! Views: who works together, under whom.

use serde::{Deserialize, Serialize};

use crate::{Member, NodeId};

/// A set of nodes that work together under one leader for one epoch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    epoch: u64,
    leader: NodeId,
    members: Vec<Member>,
}

impl View {
    /// A view of `members`, which are put in order of id.
    pub fn new(epoch: u64, leader: NodeId, members: impl IntoIterator<Item = Member>) -> Self {
        let mut members: Vec<Member> = members.into_iter().collect();
        members.sort_unstable();
        members.dedup_by_key(|member| member.id);
        Self { epoch, leader, members }
    }

    /// The view's number. No two installed views share one, and later views have higher ones.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The leader, which the textbooks call the coordinator.
    pub fn leader(&self) -> NodeId {
        self.leader
    }

    /// The members in order of id.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The members' ids in order.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = NodeId> + Clone + '_ {
        self.members.iter().map(|member| member.id)
    }

    /// Whether this incarnation of a node is a member.
    pub fn contains(&self, member: Member) -> bool {
        self.members.binary_search(&member).is_ok()
    }

    /// The incarnation in which node `id` is a member, if it is one.
    #[inline]
    pub fn member(&self, id: NodeId) -> Option<Member> {
        self.members.iter().copied().find(|member| member.id == id)
    }

    /// Whether a view that was decoded is one that [`new`](Self::new) could make, with its leader
    /// among its members.
    pub fn is_well_formed(&self) -> bool {
        self.members.is_sorted_by(|a, b| a.id < b.id) && self.member(self.leader).is_some()
    }
}
