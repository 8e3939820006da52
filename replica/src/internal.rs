//! What `entente::Node` needs to make a replica one of its parts, and what the simulator needs to test that.
//!
//! Nothing here is for users, and any of it may change in any release.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use entente_core::runtime::Handle;
use entente_core::wait::Watch;
use entente_core::{Environment, Incarnation, Member, NodeId, StartError, Storage, Transport};
use entente_txn::TransactionId;
use entente_txn::commit::{self, Coordinator};
use entente_txn::internal::CoordinatorControl;

use crate::backup::Backup;
use crate::builder::{Builder, settings};
use crate::instance::Instance;
use crate::participant::Attached;
pub use crate::protocol::Progress;
use crate::protocol::{Plan, Request};
pub use crate::raft::StoredCopy;
use crate::remote::Remote;
use crate::replica::Replica;
pub use crate::restore::EPOCH_MARGIN;
use crate::state::Roster;
use crate::status::Status;

/// What a node tells its replica at the start.
#[derive(Debug)]
pub struct NodeSetup {
    /// The node's id.
    pub id: NodeId,
    /// The cluster's name.
    pub cluster: String,
    /// The version of the roster, and its voters. A node that is yet to join knows of none.
    pub voters: (u64, BTreeSet<NodeId>),
    /// The cluster's lease, from which the failover time and the timeout are taken unless the user has set them.
    pub lease: Duration,
    /// Whether the storage is only in memory. Such a node never gets a vote.
    pub diskless: bool,
    /// Whether the node's fencing tokens are those of a cluster that was once restored.
    pub was_restored: bool,
    /// The node's runtime. If the replica can't go on, it fails the whole node through this.
    pub runtime: Handle,
}

/// Starts the replica of a node. It founds no store until [`ReplicaControl::allow_founding`] is called.
pub fn start(
    mut builder: Builder,
    setup: NodeSetup,
    transport: impl Transport,
    storage: Arc<dyn Storage>,
) -> Result<Replica, StartError> {
    let NodeSetup { id, cluster, voters: (version, voters), lease, diskless, was_restored, runtime } = setup;
    builder.tuning = builder.tuning.for_lease(lease);
    let (roster, peers) = (Roster { version, voters }, transport.peers().into_iter().collect());
    let plan = Plan { roster, peers, was_restored, diskless, awaits_permission: true, ..Plan::default() };
    let environment = Environment::on(runtime.clone(), id, transport, &storage).own_thread();
    builder
        .cluster_name(&cluster)
        .launch(plan, &runtime, environment)
        .map(|it| Replica::new(it, runtime, storage))
}

/// The replica of a node that keeps no copy. It does nothing until it is used, or until its node is a voter.
/// `memory` must be a storage that never blocks.
pub fn without_copy(
    builder: Builder,
    setup: NodeSetup,
    transport: impl Transport,
    memory: impl Storage,
) -> Replica {
    let NodeSetup { id, cluster, voters: (version, voters), lease, runtime, .. } = setup;
    let me = Member { id, incarnation: Incarnation(runtime.random()) };
    let remote = Remote::new(
        me,
        runtime.clone(),
        (Arc::new(transport), Arc::new(memory)),
        settings(&cluster),
        builder.tuning.for_lease(lease),
    );
    remote.set_voters(version, voters);
    Replica { instance: Arc::new(Instance::without_copy(me, runtime, remote)), branches: Arc::default() }
}

/// Makes every size tiny, so that a short simulation takes many snapshots, fills the queue to the disk, and
/// slices its work. The history for watches stays as it is.
pub fn with_small_limits(mut builder: Builder) -> Builder {
    builder.tuning = builder.tuning.with_small_limits();
    builder
}

/// [`Replica::backup_async`], which tells `progress` how many rows have come from a voter so far.
pub async fn backup_with_progress(
    replica: &Replica,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Backup, entente_txn::Error> {
    replica.backup_with_progress(progress).await
}

/// Sets what the fencing tokens of a cluster that is restored from `backup` will be above.
pub fn with_token_floor(mut backup: Backup, floor: u64) -> Backup {
    backup.token_floor = floor;
    backup
}

/// A node's handle to its replica. None of its methods blocks.
#[derive(Clone, Debug)]
pub struct ReplicaControl {
    replica: Replica,
    progress: Arc<Watch<Progress>>,
}

impl ReplicaControl {
    /// The control of a replica.
    pub fn of(replica: &Replica) -> Self {
        let progress = match replica.instance.copy() {
            Some(runner) => runner.turn(|turn| turn.host().progress.clone()),
            None => Arc::new(Watch::new(Progress::default())),
        };
        Self { replica: replica.clone(), progress }
    }

    /// How far the copy has come. It is set only when it changes.
    pub fn progress(&self) -> Arc<Watch<Progress>> {
        self.progress.clone()
    }

    /// Says who the voters are to be, unless a later version is known. The replica keeps proposing this until it
    /// is in the log, and [`Progress::follows`] says when the change is made.
    pub fn set_voters(&self, version: u64, voters: BTreeSet<NodeId>) {
        match self.replica.instance.remote() {
            Some(remote) => remote.set_voters(version, voters),
            None => drop(self.replica.instance.request(Request::SetVoters(Roster { version, voters }))),
        }
    }

    /// Follows the cluster's lease. A node with no copy follows its gateway instead.
    pub fn set_lease(&self, lease: Duration) {
        if self.replica.has_copy() {
            drop(self.replica.instance.request(Request::SetLease(lease)));
        }
    }

    /// Lets this node found or restore the store, if there is none yet.
    pub fn allow_founding(&self) {
        if self.replica.has_copy() {
            drop(self.replica.instance.request(Request::AllowFounding));
        }
    }

    /// Says why the node refuses some of its peers. The text is added to the errors of calls that time out.
    pub fn set_refusals(&self, text: Option<String>) {
        match self.replica.instance.remote() {
            Some(remote) => remote.set_refusals(text),
            None => drop(self.replica.instance.request(Request::SetRefusals(text))),
        }
    }

    /// Whether the store has been started. On a node with no copy, that waits for its first use.
    pub fn is_running(&self) -> bool {
        self.replica.instance.remote().is_none_or(|remote| remote.is_started())
    }

    /// Like [`Replica::status`], but a node with no copy asks nobody, and has none unless it has used the store.
    pub fn status(&self) -> Option<Result<Status, entente_txn::Error>> {
        match self.replica.instance.remote() {
            Some(remote) => remote.status_if_used().map(Ok),
            None => Some(self.replica.status()),
        }
    }

    /// Makes the store a participant of a coordinator, and its log of decisions.
    pub fn attach(&self, coordinator: commit::Builder) -> commit::Builder {
        let Replica { instance, branches } = self.replica.clone();
        entente_txn::internal::attach(coordinator, Attached { instance, branches }, self.replica.has_copy())
    }

    /// If this node leads, has `coordinator` deliver the commits that were unfinished at the last call and still
    /// are, since their own coordinators may be gone. `seen` carries them from one call to the next.
    pub async fn adopt_unfinished(&self, coordinator: &Coordinator, seen: &mut BTreeSet<TransactionId>) {
        let (instance, before) = (&self.replica.instance, mem::take(seen));
        if !self.replica.has_copy()
            || !instance.status().is_ok_and(|status| status.leader == Some(instance.me.id))
        {
            return;
        }
        let Ok(data) = instance.stale().await else { return };
        for (id, note) in &data.outcomes.unfinished {
            seen.insert(*id);
            if before.contains(id) {
                CoordinatorControl::of(coordinator).adopt(*id, note);
            }
        }
    }

    /// Hands over the lead if this node has it, stops, and lets go of the storage.
    pub async fn close(&self) {
        self.replica.close_async().await;
    }

    /// Stops at once, without a word to the others. [`close`](Self::close) then only waits for the storage.
    pub fn halt(&self) {
        self.replica.instance.halt();
    }

    /// How long the log's present write has taken so far, or zero if there is none.
    pub fn writing_for(&self) -> Duration {
        self.replica.instance.copy().map_or(Duration::ZERO, |runner| runner.writing_for())
    }
}
