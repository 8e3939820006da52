//! What a node hands to its replicated store.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::NodeId;
use entente_core::runtime::Handle;

/// What the node knows when it starts the store.
#[cfg_attr(not(feature = "replica"), expect(dead_code, reason = "there is no store to read it"))]
pub(crate) struct ReplicaSetup {
    pub(crate) id: NodeId,
    pub(crate) cluster: String,
    /// The voters that would found the cluster. A node that joins knows none.
    pub(crate) founders: BTreeSet<NodeId>,
    pub(crate) lease: Duration,
    pub(crate) bootstrap: bool,
    pub(crate) diskless: bool,
    /// The token floor that the user set.
    pub(crate) token_floor: u64,
    /// The epoch in the node's storage.
    pub(crate) epoch: u64,
    pub(crate) runtime: Handle,
}
