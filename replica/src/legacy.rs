//! The hidden methods that `Node` uses until it has switched to `internal`.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::NodeId;
use entente_core::wait::block_on;
use entente_txn::commit::{self, Coordinator};
use entente_txn::{Error, TransactionId};

use crate::internal::{ReplicaControl, with_token_floor};
use crate::state::Roster;
use crate::{Backup, Builder, Replica};

#[doc(hidden)]
impl Builder {
    pub fn was_restored(mut self, was_restored: bool) -> Self {
        self.legacy.1 = was_restored;
        self
    }

    pub fn roster(mut self, version: u64, voters: impl IntoIterator<Item = NodeId>) -> Self {
        self.legacy.0 = Some(Roster { version, voters: voters.into_iter().collect() });
        self
    }
}

#[doc(hidden)]
impl Backup {
    pub fn with_token_floor(self, floor: u64) -> Self {
        with_token_floor(self, floor)
    }
}

#[doc(hidden)]
impl Replica {
    pub fn follow(
        &self,
        version: u64,
        voters: BTreeSet<NodeId>,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (control, runtime) = (ReplicaControl::of(self), self.instance.runtime.clone());
        control.set_voters(version, voters);
        let followed = control.progress().until(move |it| (it.follows >= Some(version)).then_some(()));
        async move { runtime.timeout(Duration::from_secs(5), followed).await.ok_or(Error::TimedOut) }
    }

    pub fn restored_minutes(&self) -> impl Future<Output = Result<u64, Error>> + Send + use<> {
        let instance = self.instance.clone();
        async move {
            loop {
                instance.status()?;
                if let Ok(data) = instance.stale().await {
                    return Ok(data.origin.map_or(0, |origin| origin.minutes));
                }
            }
        }
    }

    pub async fn until_member(&self, node: NodeId) -> Result<(), Error> {
        for _ in 0..500 {
            let status = self.status()?;
            if status.voters.contains(&node) || status.learners.contains(&node) {
                return Ok(());
            }
            self.instance.runtime.sleep(Duration::from_millis(10)).await;
        }
        Err(Error::Unavailable(self.status()?.to_string()))
    }

    pub fn retire(&self, reason: String) {
        self.instance.runner.turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.stop(Error::Unavailable(format!("this replica has stopped: {reason}")), after);
        });
        self.instance.runner.halt();
    }

    pub fn crash(&self) {
        self.instance.runner.halt();
        self.close();
    }

    pub fn attach(&self, coordinator: commit::Builder) -> commit::Builder {
        ReplicaControl::of(self).attach(coordinator)
    }

    pub fn adopt(&self, coordinator: &Coordinator, seen: &mut BTreeSet<TransactionId>) -> Result<(), Error> {
        block_on(ReplicaControl::of(self).adopt_unfinished(coordinator, seen));
        Ok(())
    }
}
