//! What an installed view says of the cluster: its identity, its roster, its voters' disks and its settings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::roster::Roster;
use super::settings::ClusterSettings;

/// Tells one founding of a cluster from every other, whatever names and node ids they share. It is drawn at
/// random when the cluster is founded or restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClusterId(pub(super) u64);

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The identity of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Cluster {
    pub(super) id: ClusterId,
    /// If its data is older than its id, as after an upgrade from version 0.1: the id's first epoch.
    pub(super) upgraded_at: Option<u64>,
}

/// Where the data in a node's storage comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Origin {
    Cluster(Cluster),
    /// It names no cluster, since version 0.1 wrote it or its views log was deleted. The last view that it knows
    /// of has this epoch.
    Unnamed(u64),
}

impl Origin {
    /// Whether the two can be from the same cluster.
    pub(super) fn matches(self, other: Self) -> bool {
        match (self, other) {
            (Self::Cluster(ours), Self::Cluster(theirs)) => ours.id == theirs.id,
            (Self::Unnamed(_), Self::Unnamed(_)) => true,
            (Self::Cluster(named), Self::Unnamed(epoch)) | (Self::Unnamed(epoch), Self::Cluster(named)) => {
                named.upgraded_at > Some(epoch)
            }
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster(cluster) => write!(f, "cluster {}", cluster.id),
            Self::Unnamed(_) => {
                f.write_str("a cluster with no id (of version 0.1, or without its views log)")
            }
        }
    }
}

/// What the newest view that a node knows to have been installed says of the cluster.
///
/// Only installed views count, so one cluster's configurations are totally ordered, and a node can learn a
/// newer one from any of its members.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Configuration {
    /// That view's epoch, or 0 for the voters that the node was set up with.
    pub(super) epoch: u64,
    pub(super) roster: Roster,
    /// `None` before the first view, and in storage of version 0.1.
    pub(super) cluster: Option<Cluster>,
    /// The id of the storage that each voter had when it was last in a view.
    pub(super) disks: BTreeMap<NodeId, u64>,
    pub(super) settings: Arc<ClusterSettings>,
}

impl Configuration {
    pub(super) fn founding(voters: BTreeSet<NodeId>, settings: Arc<ClusterSettings>) -> Self {
        Self { epoch: 0, roster: Roster::founding(voters), cluster: None, disks: BTreeMap::new(), settings }
    }

    /// The cluster that it describes, unless it is from before any view.
    pub(super) fn origin(&self) -> Option<Origin> {
        self.cluster.map(Origin::Cluster).or((self.epoch > 0).then_some(Origin::Unnamed(self.epoch)))
    }
}
