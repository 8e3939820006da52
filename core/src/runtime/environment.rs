//! What a runner is started with.

use std::fmt;
use std::sync::Arc;

use super::{Handle, Threads};
use crate::{Clock, Incarnation, Member, NodeId, Settings, Storage, Transport};

/// What a [`Runner`](super::Runner) runs on.
pub struct Environment<'a> {
    pub(super) me: Member,
    pub(super) transport: Arc<dyn Transport>,
    pub(super) runtime: Handle,
    pub(super) storage: &'a dyn Storage,
    pub(super) log: &'a str,
    pub(super) settings: Settings,
    pub(super) own_thread: bool,
    pub(super) pooled: bool,
}

impl<'a> Environment<'a> {
    /// For node `id`, on [`Threads`]. The runner starts and stops the transport.
    pub fn new(id: NodeId, transport: impl Transport, clock: impl Clock, storage: &'a dyn Storage) -> Self {
        Self::on(Handle::new(Threads::new(clock)), id, transport, storage)
    }

    /// Like [`new`](Self::new), on a runtime that other parts of the node may share.
    pub fn on(runtime: Handle, id: NodeId, transport: impl Transport, storage: &'a dyn Storage) -> Self {
        let (transport, settings) = (Arc::new(transport), Settings::default());
        let me = Member { id, incarnation: Incarnation(runtime.random()) };
        Self { me, transport, runtime, storage, log: "protocol", settings, own_thread: false, pooled: false }
    }

    /// This start's incarnation, in place of a random one. No other start of the node may have had it.
    #[must_use]
    pub fn incarnation(self, incarnation: Incarnation) -> Self {
        Self { me: Member { incarnation, ..self.me }, ..self }
    }

    /// The name of the protocol's log, where several protocols share a storage.
    #[must_use]
    pub fn log(self, name: &'a str) -> Self {
        Self { log: name, ..self }
    }

    /// What peers, and later incarnations of this node, must agree on.
    #[must_use]
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Handles packets on a task of the runner's own. The transport's thread then never waits for this
    /// protocol's lock or work, which matters if it also carries another protocol's heartbeats.
    #[must_use]
    pub fn own_thread(self) -> Self {
        Self { own_thread: true, ..self }
    }

    /// Makes the runner's tasks [quick](super::TaskKind::Quick) ones, so that it has no thread while it is idle.
    /// Neither its steps nor its log may block, so the storage must be in memory.
    #[must_use]
    pub fn pooled(self) -> Self {
        Self { pooled: true, ..self }
    }
}

impl fmt::Debug for Environment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").field("me", &self.me).field("log", &self.log).finish_non_exhaustive()
    }
}
