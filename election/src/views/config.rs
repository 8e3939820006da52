//! How one node's [`Views`](super::Views) is set up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{FencingToken, NodeId, Settings};

use super::roster::ReplicaState;

/// How far a node's clock may run from the true rate, either way, in parts per million: 1%.
pub const MAX_DRIFT_PPM: u32 = 10_000;
/// The most nodes that a cluster may have, voters among them. Any more are not heard.
pub const MAX_NODES: usize = 256;
/// The most clients that may have a session at once, unless a lower limit is set.
pub const MAX_CLIENTS: usize = 1 << 14;
/// The most bytes that an address may have.
pub const MAX_ADDRESS: usize = 300;

/// The settings of one node.
///
/// The lease, pre-emption and the service's settings are what a cluster is founded with. From then on they
/// are [the cluster's](super::ClusterSettings), and a node that is set up with others takes those.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Config {
    pub(super) voters: BTreeSet<NodeId>,
    /// The nodes that the transport was set up to reach.
    pub(super) contacts: BTreeSet<NodeId>,
    pub(super) address: Option<Arc<str>>,
    /// Where the transport dials them.
    pub(super) contact_addresses: BTreeMap<NodeId, Arc<str>>,
    /// The service's settings.
    pub(super) settings: Settings,
    pub(super) max_clients: usize,
    pub(super) diskless: bool,
    pub(super) lease: Duration,
    pub(super) heartbeats: u32,
    pub(super) rank: u64,
    pub(super) preempt: bool,
    pub(super) bootstrap: bool,
    pub(super) first_epoch: u64,
    pub(super) awaits_floor: bool,
    pub(super) replica: Option<ReplicaState>,
    /// Whether its copy of the replicated store had data when the node started.
    pub(super) had_data: bool,
}

impl Config {
    /// The lease that is used unless another is set.
    pub const DEFAULT_LEASE: Duration = Duration::from_secs(1);

    /// For a cluster founded by `voters`, this node among them.
    pub fn new(voters: impl IntoIterator<Item = NodeId>) -> Self {
        let founding = Self::joining(voters);
        Self { voters: founding.contacts.clone(), ..founding }
    }

    /// For a node that joins a cluster through any of `contacts`, and has no vote until it is given one.
    /// If its id [is a client's](NodeId::is_client) it is in no view, and takes its settings from the cluster.
    pub fn joining(contacts: impl IntoIterator<Item = NodeId>) -> Self {
        Self {
            voters: BTreeSet::new(),
            contacts: contacts.into_iter().collect(),
            address: None,
            contact_addresses: BTreeMap::new(),
            settings: Settings::empty(),
            max_clients: MAX_CLIENTS,
            diskless: false,
            lease: Self::DEFAULT_LEASE,
            heartbeats: 10,
            rank: 0,
            preempt: false,
            bootstrap: false,
            first_epoch: 1,
            awaits_floor: false,
            replica: None,
            had_data: false,
        }
    }

    /// Where this node can be reached, for nodes that weren't set up with it. Peers ignore one of more
    /// than [`MAX_ADDRESS`] bytes.
    pub fn address(self, address: &str) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Where this node dials a contact. Clients are told that, if the contact gives no address of its own.
    pub fn contact_address(mut self, contact: NodeId, address: &str) -> Self {
        self.contact_addresses.insert(contact, address.into());
        self
    }

    /// The settings of the [service](entente_core::Service::configure).
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// The most sessions that this node keeps open while it leads: [`MAX_CLIENTS`] unless set lower.
    pub fn max_clients(self, clients: usize) -> Self {
        Self { max_clients: clients.min(MAX_CLIENTS), ..self }
    }

    /// Says that this node's storage ends with its process, so that it is never given a vote.
    pub fn diskless(self, diskless: bool) -> Self {
        Self { diskless, ..self }
    }

    /// How long a silent node keeps what it holds, and so how long the others wait for it.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How many heartbeats go to each peer during one lease: 10 unless set, and at least 4.
    pub fn heartbeats_per_lease(self, heartbeats: u32) -> Self {
        Self { heartbeats: heartbeats.max(4), ..self }
    }

    /// How fit this node is to lead. Ids break ties.
    pub fn rank(self, rank: u64) -> Self {
        Self { rank, ..self }
    }

    /// Whether a node takes over from a working leader that it outranks.
    pub fn preempt(self, preempt: bool) -> Self {
        Self { preempt, ..self }
    }

    /// Lets this node found the cluster with a mere majority, where the first view would need every
    /// voter. Set it for one start only: after a wipe it could found the cluster a second time.
    pub fn bootstrap(self, bootstrap: bool) -> Self {
        Self { bootstrap, ..self }
    }

    /// Makes the tokens of every view that this node is in higher than `floor`.
    pub fn token_floor(self, floor: u64) -> Self {
        Self { first_epoch: FencingToken::epoch_above(floor), ..self }
    }

    /// Keeps this node from founding a cluster until it is given a [`TokenFloor`](super::Request::TokenFloor).
    /// It still takes part in a cluster that exists.
    pub fn await_token_floor(self, awaits_floor: bool) -> Self {
        Self { awaits_floor, ..self }
    }

    /// Says that this node keeps a copy of the replicated store, which is in this state at the start. Changes
    /// of voters then wait for the store, so keep the state [up to date](super::Request::Replica).
    pub fn replica(self, state: ReplicaState) -> Self {
        Self { replica: Some(state), had_data: state.has_data, ..self }
    }
}

/// A span that ends on the slowest clock before `span` does on the fastest.
pub(super) fn less_drift(span: Duration) -> Duration {
    span - span / (1_000_000 / (2 * MAX_DRIFT_PPM))
}
