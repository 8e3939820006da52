//! One member or client of a cluster: how it is set up, started, watched and stopped.

pub(crate) mod builder;
pub(crate) mod host;
mod lifecycle;
pub(crate) mod local_cluster;
pub(crate) mod parts;
mod readiness;
pub(crate) mod start;
pub(crate) mod status;
mod supervisor;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use entente_core::runtime::{Handle, may_block};
use entente_core::wait::block_on;
use entente_core::{NodeId, Runner};
use entente_election::views::ClusterSettings;

use self::host::{NodeHost, Stack};
use self::parts::Parts;
use crate::error::Error;

/// This process's part in a cluster: a member, or a [client](Self::client).
///
/// Clones are cheap and are the same node. It runs until [`shutdown`](Self::shutdown), or until its
/// last clone and its last guard have been dropped, which shuts it down in the same way. Dropping
/// the last clone blocks while it does, so async code should call [`shutdown_async`](Self::shutdown_async).
/// It also [stops](Self::stopped) by itself if any part of it fails.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

/// What the user's handles share. No task holds it, so it is dropped with the last of them.
struct Inner {
    parts: Arc<Parts>,
    /// Whether dropping it stops the node. A [weak clone](Node::weak_clone) has one of its own that doesn't.
    stops: bool,
    /// Whether dropping it waits until the node has stopped.
    waits: bool,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.stops {
            self.parts.begin_stop(Error::ShutDown);
        }
        if self.waits && may_block() {
            block_on(self.parts.stopped.until(Option::clone));
        }
    }
}

impl Node {
    pub(crate) fn new(parts: Arc<Parts>) -> Self {
        Self(Arc::new(Inner { parts, stops: true, waits: true }))
    }

    /// Its id.
    pub fn id(&self) -> NodeId {
        self.parts().id
    }

    /// Whether it is a [client](Self::client), as an [operator](Self::operator) is too.
    pub fn is_client(&self) -> bool {
        self.id().is_client()
    }

    /// The cluster's lease. A client gives the default until it has reached its cluster.
    pub fn lease(&self) -> Duration {
        self.parts().lease(ClusterSettings::lease)
    }

    /// The longest lease that may be running, which is what a wait for a silent node must allow for.
    pub(crate) fn longest_lease(&self) -> Duration {
        self.parts().lease(ClusterSettings::longest_lease)
    }

    /// Its clock, timers and tasks. Code that takes these from here also runs in the simulator.
    pub fn runtime(&self) -> &Handle {
        &self.parts().runtime
    }

    /// A handle for a background task. Neither it, nor its clones and guards, keep the node running.
    #[must_use]
    pub fn weak_clone(&self) -> Self {
        Self::weak(self.0.parts.clone())
    }

    pub(crate) fn weak(parts: Arc<Parts>) -> Self {
        Self(Arc::new(Inner { parts, stops: false, waits: false }))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.parts, &other.0.parts)
    }

    #[inline]
    pub(crate) fn parts(&self) -> &Parts {
        &self.0.parts
    }

    #[inline]
    pub(crate) fn runner(&self) -> &Runner<Stack, NodeHost> {
        &self.parts().views
    }

    /// Drops this handle as a guard does: if it is the last, the node stops in the background.
    #[inline]
    pub fn drop_without_waiting(self) {
        if let Some(mut last) = Arc::into_inner(self.0) {
            last.waits = false;
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.id().0).finish()
    }
}
