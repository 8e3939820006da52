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
    /// Whether there is a shared log of decisions.
    pub(in crate::commit) shared: bool,
    /// Whether this node's logs are gone when it stops.
    pub(in crate::commit) diskless: bool,
    /// The nodes to ping at the start. A peer that knew this node's previous incarnation would otherwise
    /// learn of the restart only when its next transaction here aborts.
    pub(in crate::commit) peers: Vec<NodeId>,
    /// The outside participants, and whether each commits in one phase.
    pub(in crate::commit) outside: BTreeMap<String, bool>,
}
