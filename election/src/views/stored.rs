//! What a node keeps on disk, and the formats that it reads. `docs/formats.md` gives the bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{FencingToken, NodeId, Settings};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::configuration::{Cluster, ClusterId, Configuration};
use super::roster::{Address, Roster};
use super::settings::ClusterSettings;

/// All that a node keeps across restarts. Each record replaces the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Record", into = "Record")]
pub struct HardState {
    /// The highest epoch that it has accepted.
    pub(super) epoch: u64,
    /// The longest lease that the view with that epoch allows for.
    pub(super) longest_lease: Duration,
    /// Whether it has installed a view. Until then it may be a node that was wiped, and have
    /// forgotten what it accepted.
    pub(super) initialized: bool,
    /// The epoch of the first view that it installed, or 0 if that isn't known.
    pub(super) joined: u64,
    /// The id of this storage. It is drawn at the start, if there is none.
    pub(super) disk: Option<u64>,
    /// The id in the last view that it accepted and that would name the cluster, installed or not.
    pub(super) accepted_cluster: Option<ClusterId>,
    pub(super) configuration: Configuration,
    /// The record had no settings, so those in `configuration` only stand in for the node's own.
    lacks_settings: bool,
}

impl HardState {
    pub(super) fn blank(configuration: Configuration) -> Self {
        Self {
            epoch: 0,
            longest_lease: Duration::ZERO,
            initialized: false,
            joined: 0,
            disk: None,
            accepted_cluster: None,
            configuration,
            lacks_settings: false,
        }
    }

    /// Gives it `settings`, unless its record had some.
    pub(super) fn or_settings(mut self, settings: ClusterSettings) -> Self {
        if std::mem::take(&mut self.lacks_settings) {
            self.longest_lease = settings.longest;
            self.configuration.settings = Arc::new(settings);
        }
        self
    }
}

/// For tools that work on the storage of a node that has stopped.
impl HardState {
    /// Completes a record with the settings that its log was written under, which is where formats 1 and 2 have them.
    #[must_use]
    pub fn written_under(self, texts: &Settings) -> Self {
        let settings = stand_in().overridden_by(texts);
        if settings.named.iter().next().is_some() { self.or_settings(settings) } else { self }
    }

    /// The highest epoch that the node has accepted.
    pub fn epoch(&self) -> u64 {
        self.epoch.max(self.configuration.epoch)
    }

    /// Whether the node has been in a view.
    pub fn is_initialized(&self) -> bool {
        self.initialized
    }

    /// The cluster that it belongs to. Storage of version 0.1 names none.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.configuration.cluster.map(|cluster| cluster.id)
    }

    /// The roster of the newest view that the node knew of.
    pub fn roster(&self) -> &Roster {
        &self.configuration.roster
    }

    /// The cluster's settings, unless the node is to take its own at its next start.
    pub fn settings(&self) -> Option<&Arc<ClusterSettings>> {
        (!self.lacks_settings).then_some(&self.configuration.settings)
    }

    /// The state of the only voter of a new cluster, whose tokens are all above `floor`. It has the settings and the
    /// removed ids of `former`, if there is one. Its id is `random`, so it refuses all other storage of that cluster.
    pub fn founder(id: NodeId, floor: u64, random: u64, former: Option<Self>) -> Self {
        let blank =
            || Self { lacks_settings: true, ..Self::blank(Configuration::founding([].into(), stand_in())) };
        let mut state = former.unwrap_or_else(blank);
        let Roster { steps, removed, .. } = state.roster();
        // With a step taken, nodes that still list the former founders don't take it for another cluster's roster.
        let (steps, removed) = (steps.saturating_add(1), removed - &[id].into());
        let epoch = FencingToken::epoch_above(floor).max(state.epoch());
        // The view that it accepted last may have been installed elsewhere, and leases given under it.
        let mut settings = ClusterSettings::clone(&state.configuration.settings);
        if state.epoch > state.configuration.epoch {
            settings.longest = settings.longest.max(state.longest_lease);
        }
        state.configuration = Configuration {
            epoch,
            roster: Roster { steps, removed, ..Roster::founding([id].into()) },
            cluster: Some(Cluster { id: ClusterId(random), upgraded_at: None }),
            disks: BTreeMap::new(),
            settings: Arc::new(settings),
        };
        Self { epoch, initialized: true, joined: epoch, accepted_cluster: None, ..state }
    }
}

fn stand_in() -> Arc<ClusterSettings> {
    Arc::new(ClusterSettings::new(Config::DEFAULT_LEASE, false, Settings::empty()))
}

#[derive(Serialize, Deserialize)]
struct Record {
    epoch: u64,
    format: Format,
}

/// Format 1 had the flag `initialized` in the place of this tag, so it takes the tag's first two values.
#[derive(Serialize, Deserialize)]
enum Format {
    OneUninitialized(One),
    OneInitialized(One),
    Two(Two),
    Three(Two, Three),
}

#[derive(Serialize, Deserialize)]
struct One {
    epoch: u64,
    steps: u64,
    voters: BTreeSet<NodeId>,
    next: Option<BTreeSet<NodeId>>,
    removed: BTreeSet<NodeId>,
    addresses: BTreeMap<NodeId, Address>,
}

#[derive(Default, Serialize, Deserialize)]
struct Two {
    initialized: bool,
    disk: Option<u64>,
    accepted_cluster: Option<ClusterId>,
    epoch: u64,
    steps: u64,
    voters: BTreeSet<NodeId>,
    next: Option<BTreeSet<NodeId>>,
    retiring: Option<BTreeSet<NodeId>>,
    removed: BTreeSet<NodeId>,
    addresses: BTreeMap<NodeId, Address>,
    cluster: Option<Cluster>,
    disks: BTreeMap<NodeId, u64>,
}

/// What format 3 adds to format 2.
#[derive(Default, Serialize, Deserialize)]
struct Three {
    joined: u64,
    readmitted: BTreeMap<NodeId, u64>,
    longest_lease: Duration,
    settings: Option<Arc<ClusterSettings>>,
}

impl One {
    fn into_two(self, initialized: bool) -> Two {
        let Self { epoch, steps, voters, next, removed, addresses } = self;
        Two { initialized, epoch, steps, voters, next, removed, addresses, ..Two::default() }
    }
}

impl TryFrom<Record> for HardState {
    type Error = &'static str;

    fn try_from(Record { epoch, format }: Record) -> Result<Self, Self::Error> {
        let (two, Three { joined, readmitted, longest_lease, settings }) = match format {
            Format::OneUninitialized(one) => (one.into_two(false), Three::default()),
            Format::OneInitialized(one) => (one.into_two(true), Three::default()),
            Format::Two(two) => (two, Three::default()),
            Format::Three(two, three) => (two, three),
        };
        if settings.as_ref().is_some_and(|settings| !settings.is_sound()) {
            return Err("its lease is out of range");
        }
        let Two { initialized, disk, accepted_cluster, steps, voters, next, retiring, removed, .. } = two;
        let roster = Roster { steps, voters, next, retiring, removed, readmitted, addresses: two.addresses };
        let (lacks_settings, settings) = (settings.is_none(), settings.unwrap_or_else(stand_in));
        let configuration =
            Configuration { epoch: two.epoch, roster, cluster: two.cluster, disks: two.disks, settings };
        Ok(Self {
            epoch,
            longest_lease,
            initialized,
            joined,
            disk,
            accepted_cluster,
            configuration,
            lacks_settings,
        })
    }
}

impl From<HardState> for Record {
    fn from(state: HardState) -> Self {
        let HardState { longest_lease, initialized, joined, disk, accepted_cluster, .. } = state;
        let Configuration { epoch, roster, cluster, disks, settings } = state.configuration;
        let Roster { steps, voters, next, retiring, removed, readmitted, addresses } = roster;
        let two = Two {
            initialized,
            disk,
            accepted_cluster,
            epoch,
            steps,
            voters,
            next,
            retiring,
            removed,
            addresses,
            cluster,
            disks,
        };
        let settings = (!state.lacks_settings).then_some(settings);
        Self {
            epoch: state.epoch,
            format: Format::Three(two, Three { joined, readmitted, longest_lease, settings }),
        }
    }
}
