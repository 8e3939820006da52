//! What a node keeps on disk, and the formats that it reads. `docs/views.md` gives the bytes.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::configuration::{ClusterId, Configuration};
use super::roster::{Address, Roster};

/// All that a node keeps across restarts. Each record replaces the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Record", into = "Record")]
pub struct HardState {
    /// The highest epoch that it has accepted.
    pub(super) epoch: u64,
    /// Whether it has installed a view. Until then it may be a node that was wiped, and have
    /// forgotten what it accepted.
    pub(super) initialized: bool,
    /// The id of this storage. It is drawn at the start, if there is none.
    pub(super) disk: Option<u64>,
    /// The id in the last view that it accepted and that would name the cluster, installed or not.
    pub(super) accepted_cluster: Option<ClusterId>,
    pub(super) configuration: Configuration,
}

impl HardState {
    pub(super) fn blank(configuration: Configuration) -> Self {
        Self { epoch: 0, initialized: false, disk: None, accepted_cluster: None, configuration }
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    epoch: u64,
    format: Format,
}

/// Format 1 had the flag `initialized` in the place of this tag, so it takes the tag's first two values.
#[derive(Serialize, Deserialize)]
enum Format {
    OneUninitialized(ConfigurationOne),
    OneInitialized(ConfigurationOne),
    Two {
        initialized: bool,
        disk: Option<u64>,
        accepted_cluster: Option<ClusterId>,
        configuration: Configuration,
    },
}

#[derive(Serialize, Deserialize)]
struct ConfigurationOne {
    epoch: u64,
    steps: u64,
    voters: BTreeSet<NodeId>,
    next: Option<BTreeSet<NodeId>>,
    removed: BTreeSet<NodeId>,
    addresses: BTreeMap<NodeId, Address>,
}

impl From<ConfigurationOne> for Configuration {
    fn from(ConfigurationOne { epoch, steps, voters, next, removed, addresses }: ConfigurationOne) -> Self {
        let roster = Roster { steps, voters, next, retiring: None, removed, addresses };
        Self { epoch, roster, cluster: None, disks: BTreeMap::new() }
    }
}

impl From<Record> for HardState {
    fn from(Record { epoch, format }: Record) -> Self {
        match format {
            Format::OneUninitialized(old) => Self { epoch, ..Self::blank(old.into()) },
            Format::OneInitialized(old) => Self { epoch, initialized: true, ..Self::blank(old.into()) },
            Format::Two { initialized, disk, accepted_cluster, configuration } => {
                Self { epoch, initialized, disk, accepted_cluster, configuration }
            }
        }
    }
}

impl From<HardState> for Record {
    fn from(HardState { epoch, initialized, disk, accepted_cluster, configuration }: HardState) -> Self {
        Self { epoch, format: Format::Two { initialized, disk, accepted_cluster, configuration } }
    }
}
