//! The replicated store, as the user sets it up and reaches it.

use std::time::SystemTime;

use entente_core::wait::block_on;
use entente_replica::internal::{backup_with_progress, with_token_floor};
use entente_replica::{Backup, Replica};

use super::replica::floor_above;
use crate::error::Error;
use crate::node::Node;
use crate::node::builder::Builder;

/// Settings for the replicated store.
impl Builder {
    /// Keeps a copy of the [replicated store](Node::replica) on this node, and the decisions of its
    /// two-phase commits in that store, so that others can finish them. Set it on every voter. A node
    /// with no vote that sets it keeps a copy too, in memory if it has no disk.
    pub fn replicated(self) -> Self {
        self.replica(|replica| replica)
    }

    /// Like [`replicated`](Self::replicated), with settings. Its failover time is the lease unless set
    /// here, but from a quarter of a second to 4 seconds.
    pub fn replica(
        mut self,
        configure: impl FnOnce(entente_replica::Builder) -> entente_replica::Builder + Send + 'static,
    ) -> Self {
        self.replica.steps.push(Box::new(configure));
        self
    }

    /// Makes a new cluster begin with the data of a [backup](Node::backup), and with tokens above those
    /// of the cluster that it came from. Give it to every voter. The store of an old cluster ignores it.
    ///
    /// Tokens and revisions are also raised by the wall clock, so that they are above those of an earlier
    /// restore of the same backup. [`start`](Self::start) refuses a clock that is plainly wrong.
    pub fn restore(mut self, backup: Backup) -> Self {
        self.replica.backup_floor = Some(backup.token_floor());
        self.replica(|replica| replica.restore(backup))
    }

    /// Like [`restore`](Self::restore), as if the wall clock read `time` when the node starts.
    pub fn restore_at(mut self, backup: Backup, time: SystemTime) -> Self {
        self.replica.backup_floor = Some(backup.token_floor());
        self.replica(move |replica| replica.restore_at(backup, time))
    }
}

/// The replicated store.
impl Node {
    /// The replicated store. A node that was built with [`replicated`](Builder::replicated) uses its own copy, and
    /// any other goes through a voter. If the voters keep no store, each call on it fails quickly and says so.
    ///
    /// It fails only if the node has stopped by itself.
    ///
    /// ```
    /// use entente::{Builder, Node, Operations};
    ///
    /// let cluster = Node::local_cluster_with(3, Builder::replicated)?;
    /// cluster[0].replica()?.transact(|txn| txn.put("config", "colour", "green"))?;
    /// cluster.crash(1);
    /// assert!(cluster[1].replica()?.read(|txn| txn.get("config", "colour"))?.is_some());
    /// # Ok::<(), entente::Error>(())
    /// ```
    pub fn replica(&self) -> Result<&Replica, entente_txn::Error> {
        self.check_for_failure()?;
        self.parts().replica.as_ref().map(|part| &part.replica).ok_or(entente_txn::Error::Closed)
    }

    /// Says why the node has stopped by itself, if it has.
    fn check_for_failure(&self) -> Result<(), entente_txn::Error> {
        match self.why_stopped() {
            None | Some(Error::ShutDown) => Ok(()),
            Some(Error::Storage(error)) => Err(error.into()),
            Some(why) => Err(entente_txn::Error::Invalid(why.to_string())),
        }
    }

    /// Takes a backup of the replicated store, with a floor for the tokens of a cluster that is
    /// [restored](Builder::restore) from it. Nodes' own stores aren't in it. Only members and operators may take one.
    ///
    /// The floor is a million views above the present one, so the restored cluster's tokens also outrank
    /// those that this one grants after the backup.
    pub fn backup(&self) -> Result<Backup, Error> {
        block_on(self.backup_async())
    }

    /// [`backup`](Self::backup) as a future.
    pub async fn backup_async(&self) -> Result<Backup, Error> {
        self.backup_with_progress(|_| {}).await
    }

    /// Like [`backup_async`](Self::backup_async). A node with no copy must fetch the rows from a voter, and tells
    /// `progress` now and then how many it has.
    pub async fn backup_with_progress(&self, progress: impl Fn(u64) + Sync) -> Result<Backup, Error> {
        let backup = backup_with_progress(self.replica()?, &progress).await?;
        Ok(with_token_floor(backup, floor_above(self.leaders_epoch().await?)))
    }
}
