//! What a `Node` does with its coordinator, and a user doesn't.

use std::time::Duration;

use entente_core::NodeId;

use super::coordinator::Coordinator;
use super::deadlocks::{Bridge, OwnerHandle};
use super::protocol::{Decision, Request};
use super::transaction::Transaction;
use crate::{Error, TransactionId, Victim};

/// Controls the lifecycle of a [`Coordinator`], and tells it of the cluster.
#[derive(Clone, Debug)]
pub struct CoordinatorControl(Coordinator);

impl CoordinatorControl {
    /// The control of `coordinator`, which keeps it running as a clone would.
    pub fn of(coordinator: &Coordinator) -> Self {
        Self(coordinator.clone())
    }

    /// Aborts open transactions, waits briefly for those that are committing, stops, syncs and closes both
    /// logs, and lets go of the storage.
    pub async fn close(&self) {
        self.0.0.close().await;
    }

    /// Stops at once, without blocking and without telling other nodes. After this, [`close`](Self::close)
    /// only waits until the storage is free.
    pub fn halt(&self) {
        self.0.0.halt();
    }

    /// How long the oldest unfinished write of either log has taken, or zero if there is none.
    pub fn writing_for(&self) -> Duration {
        self.0.0.runner.writing_for().max(self.0.0.store.writing_for())
    }

    /// What the node's cluster locks need, to share a wait-for graph with its transactions.
    pub fn bridge(&self) -> Bridge {
        self.0.0.bridge.clone()
    }

    /// [`Coordinator::begin`], for an owner of cluster locks.
    pub fn begin(&self, owner: &OwnerHandle) -> Transaction {
        self.0.attempts(Some(owner.clone()))(None).by_hand()
    }

    /// [`Coordinator::try_transact`], for an owner of cluster locks.
    pub fn try_transact<T, E: From<Error>>(
        &self,
        owner: &OwnerHandle,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.0.store().retries().run_blocking(self.0.attempts(Some(owner.clone())), body)
    }

    /// [`Coordinator::try_transact_async`], for an owner of cluster locks.
    pub async fn try_transact_async<T, E: From<Error>>(
        &self,
        owner: &OwnerHandle,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.0.store().retries().run(self.0.attempts(Some(owner.clone())), body).await
    }

    /// Says which nodes have been removed from the cluster, and so may never confirm a commit.
    pub fn write_off(&self, nodes: impl IntoIterator<Item = NodeId>) {
        self.0.0.runner.request(Request::Removed(nodes.into_iter().collect()));
    }

    /// Follows the cluster's settings. The timeout for silent nodes stays as it is if the user has set one.
    pub fn configure(&self, timeout: Duration, victim: Victim) {
        if self.0.0.follows_lease {
            self.0.0.runner.request(Request::SetTimeout(timeout));
        }
        self.0.0.runner.request(Request::SetVictim(victim));
    }

    /// Delivers a commit that stands in the shared log, in its coordinator's place, and then tells that log
    /// that the transaction is finished. `note` is what was logged with the commit.
    pub fn adopt(&self, id: TransactionId, note: &[u8]) {
        if let Some(decision) = Decision::from_note(note) {
            self.0.0.runner.request(Request::Adopt(id, decision));
        }
    }
}
