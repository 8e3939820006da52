//! What the protocol is told at the start.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::NodeId;

use crate::Concurrency;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct Config {
    pub(in crate::commit) concurrency: Concurrency,
    /// How long a peer may be silent.
    pub(in crate::commit) timeout: Duration,
    /// How long outcomes are remembered.
    pub(in crate::commit) retention: Duration,
    /// The shared log of decisions, if this node has a way to one.
    pub(in crate::commit) log: Option<SharedLog>,
    /// Whether this node's own decisions go there. One that has a disk and no copy of that log keeps them itself.
    pub(in crate::commit) shared: bool,
    /// Whether this node's logs are gone when it stops.
    pub(in crate::commit) diskless: bool,
    /// The nodes to ping at the start. A peer that knew this node's previous incarnation would otherwise
    /// learn of the restart only when its next transaction here aborts.
    pub(in crate::commit) peers: Vec<NodeId>,
    /// The outside participants, and whether each commits in one phase.
    pub(in crate::commit) outside: BTreeMap<String, bool>,
}

/// The replicated store, which is both the shared log and an outside participant.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct SharedLog {
    /// Its name as a participant.
    pub(in crate::commit) name: String,
    /// Whether this node keeps a copy. If it doesn't, the cluster may have no such store at all, and each call is
    /// work for a voter. So it neither scans the store, nor enrols there before a commit needs that.
    pub(in crate::commit) is_local: bool,
}

impl Config {
    /// Whether the outside participant with this name is the shared log.
    pub(super) fn is_log(&self, name: &str) -> bool {
        self.log.as_ref().is_some_and(|log| log.name == name)
    }

    pub(super) fn is_log_remote(&self) -> bool {
        self.log.as_ref().is_some_and(|log| !log.is_local)
    }
}
