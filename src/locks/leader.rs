//! Who leads the cluster, or a named election.

use std::sync::Arc;

use entente_core::{FencingToken, NodeId};
use entente_election::views;
use entente_mutex_algos::locks::Announcement;

/// The holder of a post, as a node has heard of it. The news may be old: only a guard proves anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    node: NodeId,
    token: FencingToken,
    value: Arc<str>,
}

impl Leader {
    /// Its node.
    pub fn node(&self) -> NodeId {
        self.node
    }

    /// The token of its term. For the cluster's own leader, a node that joined it later may show a
    /// higher token than the leader's guard has, though still lower than the next leader's.
    pub fn token(&self) -> FencingToken {
        self.token
    }

    /// The value that it campaigned with. The cluster's own leader has an empty one.
    pub fn value(&self) -> &str {
        &self.value
    }

    pub(crate) fn of_election(Announcement { node, token, text, .. }: Announcement) -> Self {
        Self { node, token, value: text }
    }

    pub(crate) fn of_cluster(leader: views::Leader) -> Self {
        Self { node: leader.id, token: leader.token, value: "".into() }
    }
}
