//! The parts of a running node.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use entente_core::internal::Multiplexer;
use entente_core::runtime::Handle;
use entente_core::wait::Watch;
use entente_core::{NodeId, Runner, Storage, Time};
use entente_election::views::{ClusterSettings, Config, Request};
use entente_mutex_algos::internal::Loans;
use entente_txn::commit::Coordinator;
use entente_txn::internal::CoordinatorControl;
use parking_lot::Mutex;

use super::host::{NodeHost, Stack};
use crate::cluster::host::Membership;
use crate::data::replica::ReplicaPart;
use crate::error::Error;
use crate::locks::grant::Lease;

/// The channels of the one transport. Views judge each peer, and the others talk only to those admitted.
pub(super) const VIEWS_CHANNEL: u8 = 0;
pub(super) const COMMIT_CHANNEL: u8 = 1;
pub(super) const REPLICA_CHANNEL: u8 = 2;

/// What the user's handles and the supervisor share.
pub(crate) struct Parts {
    pub(crate) id: NodeId,
    /// What this process is called where its locks are listed.
    pub(crate) process: String,
    /// Where the transport says that it can be reached.
    pub(crate) address: Option<String>,
    pub(crate) runtime: Handle,
    pub(crate) multiplexer: Multiplexer,
    pub(crate) views: Runner<Stack, NodeHost>,
    /// The cached locks that callers take without a turn of `views`.
    pub(crate) loans: Arc<Loans<Arc<Lease>>>,
    pub(crate) coordinator: Coordinator,
    pub(crate) replica: Option<ReplicaPart>,
    /// The id of the next [`Owner`](crate::Owner).
    pub(crate) owners: AtomicU64,
    /// Kept open, and so locked, until the node has stopped.
    pub(super) storage: Mutex<Option<Arc<dyn Storage>>>,
    pub(super) membership: Arc<Watch<Membership>>,
    /// When the supervisor last saw this node in a view.
    pub(super) last_in_view: Mutex<Option<Time>>,
    /// Why the node has stopped serving.
    pub(super) stopping: Arc<Watch<Option<Error>>>,
    /// The same, once it has also let go of its transport and its storage.
    pub(super) stopped: Arc<Watch<Option<Error>>>,
}

impl Parts {
    pub(crate) fn commit(&self) -> CoordinatorControl {
        CoordinatorControl::of(&self.coordinator)
    }

    /// One of the lengths in the cluster's settings, or the default lease until those are known.
    pub(super) fn lease(&self, length: fn(&ClusterSettings) -> Duration) -> Duration {
        self.membership.read(|it| it.settings.as_deref().map_or(Config::DEFAULT_LEASE, length))
    }

    /// Ends every guard and wait, tells the other nodes, and leaves the rest to the supervisor.
    pub(super) fn begin_stop(&self, why: Error) {
        self.views.turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.close(why, after);
            turn.request(Request::Leave);
        });
    }

    /// How long the oldest unfinished write to any log has taken.
    pub(super) fn writing_for(&self) -> Duration {
        let replica = self.replica.as_ref().map_or(Duration::ZERO, ReplicaPart::writing_for);
        self.views.writing_for().max(self.commit().writing_for()).max(replica)
    }
}
