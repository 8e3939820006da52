//! Setting up a replica.

use std::time::{Duration, SystemTime};

use entente_core::{
    Clock, Environment, NodeId, Runner, Settings, StartError, Storage, StorageError, Transport,
};

use crate::desk::Desk;
use crate::limits::Tuning;
use crate::protocol::{Plan, Replication};
use crate::restore::Restore;
use crate::state::Roster;
use crate::{Backup, Replica};

const LOG: &str = "replica";
/// The version of the records and messages. Peers must have the same, and the log may have an earlier one.
const FORMAT: u32 = 2;

/// The settings of a [`Replica`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    cluster: String,
    roster: Option<Roster>,
    bootstrap: bool,
    /// With the time of the restore, unless that is to be read from the wall clock.
    backup: Option<(Backup, Option<SystemTime>)>,
    was_restored: bool,
    pub(crate) tuning: Tuning,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            cluster: "entente".into(),
            roster: None,
            bootstrap: false,
            backup: None,
            was_restored: false,
            tuning: Tuning::default(),
        }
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
        self
    }

    /// How long a read or a commit waits for a majority: five seconds unless set.
    pub fn timeout(mut self, span: Duration) -> Self {
        self.tuning.timeout = span;
        self
    }

    /// How much memory goes to past revisions, from which a watch can resume: 32 MiB unless set.
    pub fn history(mut self, bytes: usize) -> Self {
        self.tuning.history = bytes;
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

    /// Says that the node's fencing tokens are those of a cluster that was once restored.
    #[doc(hidden)]
    pub fn was_restored(self, was_restored: bool) -> Self {
        Self { was_restored, ..self }
    }

    /// The voters as far as this node knows, which may be none, in place of the transport's peers.
    #[doc(hidden)]
    pub fn roster(self, version: u64, voters: impl IntoIterator<Item = NodeId>) -> Self {
        Self { roster: Some(Roster { version, voters: voters.into_iter().collect() }), ..self }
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
        let Self { cluster, roster, bootstrap, backup, was_restored, tuning } = self;
        #[expect(clippy::disallowed_methods, reason = "it is read here and handed to the protocol")]
        let restore = backup.map(|(backup, time)| Restore::new(backup, time.unwrap_or_else(SystemTime::now)));
        let (id, peers) = (id.into(), transport.peers().into_iter().collect());
        let roster = roster.unwrap_or_else(|| Roster { version: 0, voters: &peers | &[id].into() });
        let protocol = Replication::new(Plan { roster, peers, bootstrap, restore, was_restored }, tuning);
        let settings = Settings::new(&cluster).with("replica format", FORMAT);
        let environment = Environment::new(id, transport, clock, &storage).log(LOG).settings(settings);
        launch(Runner::start(protocol, Desk::default(), environment)?, Box::new(storage))
    }
}

fn launch(runner: Runner<Replication, Desk>, storage: Box<dyn Storage>) -> Result<Replica, StartError> {
    runner.turn(|turn| match turn.driver().protocol() {
        Replication::Refused(reason) => Err(StartError::Restore(reason.clone())),
        _ => Ok(()),
    })?;
    if let Some(error) = runner.turn(|turn| turn.host().stopped.clone()) {
        return Err(StorageError::Unreadable { log: LOG.into(), index: 0, reason: error.to_string() }.into());
    }
    Ok(Replica::new(runner.turn(|turn| turn.driver().me()), Box::new(runner), Some(storage)))
}
