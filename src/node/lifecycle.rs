//! Stopping a node, and learning that it has stopped.

use entente_core::runtime::may_block;
use entente_core::wait::block_on;

use super::Node;
use crate::error::Error;

/// Stopping. A node runs or has stopped as a whole.
impl Node {
    /// Leaves the cluster and frees the port and the data directory.
    ///
    /// Every guard of this node ends first, and the others are then told, so they go on at once rather
    /// than after a lease. Waits end with [`Error::ShutDown`]. Finish the work that guards cover before
    /// calling it. It blocks for the disk, and for up to two seconds for transactions that are ending.
    /// From a waker that one of the node's own threads calls, it returns once the guards have ended.
    pub fn shutdown(&self) {
        self.parts().begin_stop(Error::ShutDown);
        if may_block() {
            block_on(self.stopped());
        }
    }

    /// [`shutdown`](Self::shutdown) as a future. Once it has been polled, dropping it doesn't stop that.
    pub async fn shutdown_async(&self) {
        self.parts().begin_stop(Error::ShutDown);
        self.stopped().await;
    }

    /// A future of why the node stopped, which is ready once it has freed its port and its data directory.
    /// After a failure it waits five seconds at most for a disk that hangs. It doesn't keep the node running.
    ///
    /// | Error | Cause |
    /// |---|---|
    /// | [`ShutDown`](Error::ShutDown) | It was shut down, or dropped |
    /// | [`Storage`](Error::Storage) | A write to any of its logs failed, as on a full disk |
    /// | [`Failed`](Error::Failed) | It panicked, or its replicated store can't go on |
    /// | [`Removed`](Error::Removed) | It was removed from the cluster |
    /// | [`Invalid`](Error::Invalid) | It has no storage, and its id is a voter's or its cluster has been founded again; or it lacks an algorithm or a rule that its cluster uses |
    ///
    /// ```
    /// let cluster = entente::Node::local_cluster(3)?;
    /// let stopped = cluster.node(3).stopped();
    /// cluster.node(1).remove_node(3)?;
    /// assert!(matches!(entente::block_on(stopped), entente::Error::Removed));
    /// # Ok::<(), entente::Error>(())
    /// ```
    pub fn stopped(&self) -> impl Future<Output = Error> + Send + use<> {
        self.parts().stopped.until(Option::clone)
    }

    /// Why the node no longer serves, if it doesn't.
    pub(crate) fn why_stopped(&self) -> Option<Error> {
        self.parts().stopping.get()
    }

    /// Stops as a power cut would: nothing more is sent, and nothing more is synced.
    pub(super) fn crash(&self, cut_the_power: impl FnOnce()) {
        let parts = self.parts();
        parts.multiplexer.mute();
        parts.runtime.ignore_failures();
        cut_the_power();
        self.shutdown();
    }
}
