//! Setting up a replica.

use std::time::{Duration, SystemTime};

use entente_core::runtime::{Handle, Threads};
use entente_core::{
    Clock, Environment, NodeId, Runner, Settings, StartError, Storage, StorageError, Transport,
};

use crate::backup::Backup;
use crate::host::ReplicaHost;
use crate::limits::Tuning;
use crate::protocol::{Plan, Replication};
use crate::replica::Replica;
use crate::restore::Restore;
use crate::state::Roster;

pub(crate) const LOG: &str = "replica";
/// The version of the records and messages. Peers must have the same, and the log may have an earlier one.
pub(crate) const FORMAT: u32 = 5;
pub(crate) const FORMAT_SETTING: &str = "replica format";

/// What the nodes of a cluster must agree on to use its store.
pub(crate) fn settings(cluster: &str) -> Settings {
    Settings::new(cluster).with(FORMAT_SETTING, FORMAT)
}

/// The settings of a [`Replica`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    cluster: String,
    bootstrap: bool,
    /// With the time of the restore, unless that is to be read from the wall clock.
    backup: Option<(Backup, Option<SystemTime>)>,
    pub(crate) tuning: Tuning,
}

impl Default for Builder {
    fn default() -> Self {
        Self { cluster: "entente".into(), bootstrap: false, backup: None, tuning: Tuning::default() }
    }
}

impl Replica {
    /// Starts to describe a replica.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Names the cluster, so that its nodes refuse those of another.
    pub fn cluster_name(self, name: &str) -> Self {
        Self { cluster: name.into(), ..self }
    }

    /// How soon a silent leader is replaced: one second unless set, and never under 100 ms or over a
    /// minute. Make it the same on every node, and more than ten round trips between them.
    pub fn failover(mut self, span: Duration) -> Self {
        self.tuning.failover = span.clamp(Duration::from_millis(100), Duration::from_secs(60));
        self.tuning.is_failover_set = true;
        self
    }

    /// How long a read or a commit waits for a majority: five seconds unless set.
    pub fn timeout(mut self, span: Duration) -> Self {
        (self.tuning.timeout, self.tuning.is_timeout_set) = (span, true);
        self
    }

    /// How much memory goes to past revisions, from which a watch can resume: 32 MiB unless set.
    pub fn history(mut self, bytes: usize) -> Self {
        self.tuning.history = bytes;
        self
    }

    /// Refuses commits that make the data grow past this [size](crate::Status::size): 4 GiB unless set. The
    /// leader's setting counts, so make it the same on every voter. A store that is larger already still opens,
    /// and serves everything else.
    pub fn quota(mut self, bytes: u64) -> Self {
        self.tuning.quota = bytes;
        self
    }

    /// Lets a new store begin with a majority of its voters, where it would wait for all of them.
    ///
    /// Set it on one node, for its first start only. A store that is restored waits for all regardless.
    pub fn bootstrap(self, bootstrap: bool) -> Self {
        Self { bootstrap, ..self }
    }

    /// Makes a new store begin with the data of a backup, which every one of its first voters must be
    /// given. It does nothing to a store that exists.
    ///
    /// The new store's revisions are taken from the wall clock, so that they are above those of an earlier
    /// restore. [`start`](Self::start) refuses a clock that is plainly wrong.
    pub fn restore(self, backup: Backup) -> Self {
        Self { backup: Some((backup, None)), ..self }
    }

    /// Like [`restore`](Self::restore), as if the wall clock read `time` when the replica starts.
    pub fn restore_at(self, backup: Backup, time: SystemTime) -> Self {
        Self { backup: Some((backup, Some(time))), ..self }
    }

    /// Starts the replica of node `id`. It and the transport's peers are the voters. It doesn't wait
    /// for them, and they may start in any order.
    pub fn start(
        self,
        id: impl Into<NodeId>,
        transport: impl Transport,
        clock: impl Clock,
        storage: impl Storage,
    ) -> Result<Replica, StartError> {
        let (id, peers) = (id.into(), transport.peers().into_iter().collect());
        let roster = Roster { version: 0, voters: &peers | &[id].into() };
        let (plan, runtime) = (Plan { roster, peers, ..Plan::default() }, Handle::new(Threads::new(clock)));
        let runner =
            self.launch(plan, &runtime, Environment::on(runtime.clone(), id, transport, &storage))?;
        Ok(Replica::new(runner, runtime, storage))
    }

    /// Recovers the log and starts the protocol, with these settings added to `plan`.
    pub(crate) fn launch(
        self,
        plan: Plan,
        runtime: &Handle,
        environment: Environment<'_>,
    ) -> Result<Runner<Replication, ReplicaHost>, StartError> {
        let Self { cluster, bootstrap, backup, tuning } = self;
        let restore = backup.map(|(backup, time)| Restore::new(backup, time.unwrap_or(runtime.wall_clock())));
        let protocol = Replication::new(Plan { bootstrap, restore, ..plan }, tuning);
        let environment = environment.log(LOG).settings(settings(&cluster));
        let runner = Runner::start(protocol, ReplicaHost::new(runtime.clone()), environment)?;
        runner.turn(|turn| match (turn.host().stopped.clone(), turn.protocol()) {
            (_, Replication::Refused(reason)) => Err(StartError::Restore(reason.clone())),
            (Some(error), _) => {
                Err(StorageError::Unreadable { log: LOG.into(), index: 0, reason: error.to_string() }.into())
            }
            (None, _) => Ok(()),
        })?;
        Ok(runner)
    }
}
