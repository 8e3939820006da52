//! All that one node knows of views. The other files of this folder add the methods that act on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use entente_core::{Context, NodeId, Service, Time, View};

use super::backoff::Backoff;
use super::change::Change;
use super::config::Config;
use super::configuration::{ClusterId, Configuration};
use super::interface::Leader;
use super::lease::{Given, Held};
use super::message::{ChangeRequest, Proposal, Summary};
use super::peers::{Graph, Peer};
use super::roster::Roster;
use super::sessions::Sessions;
use super::settings::{ClusterSettings, ELECTION_SETTING, Timing};
use super::stored::HardState;
use super::tenure::{InTenure, Tenure};
use crate::{Election, Electorate};

pub(super) type Cx<'a, E, S> = Context<'a, Views<E, S>>;

/// One node's part in agreeing on views. It runs the election `E` and the service `S`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Views<E: Election, S: Service> {
    pub(super) config: Config,
    /// The settings in `config`, with the election's name.
    pub(super) given_settings: Arc<ClusterSettings>,
    pub(super) timing: Timing,
    /// Why this node can't run under the cluster's settings, if it can't.
    pub(super) unfit: Option<String>,
    pub(super) election: E,
    pub(super) service: S,
    pub(super) stored: HardState,
    /// When each write of `stored` that is not yet durable began.
    pub(super) writes: VecDeque<Time>,
    /// The cluster that this node's storage is known to name.
    pub(super) identified: Option<ClusterId>,
    pub(super) peers: BTreeMap<NodeId, Peer>,
    pub(super) summary: Arc<Summary>,
    /// Counts the changes of `summary`.
    pub(super) revision: u64,
    pub(super) given: Given,
    pub(super) held: Held,
    /// The newest view that this incarnation has accepted.
    pub(super) current: Option<Current>,
    /// Messages for that view from members where it started sooner.
    pub(super) early: Vec<(NodeId, InTenure<S::Message>)>,
    /// Where the service runs, unless it is suspended.
    pub(super) tenure: Option<Tenure>,
    pub(super) sessions: Sessions,
    pub(super) backoff: Backoff,
    pub(super) leader: Option<Leader>,
    pub(super) campaign: Campaign,
    pub(super) changes: Changes,
    pub(super) directory: Directory,
    /// When this incarnation started, until it has waited out the leases that an earlier one may have given.
    pub(super) waiting_since: Option<Time>,
    pub(super) next_beat: Time,
    pub(super) review_due: bool,
    pub(super) stopped: bool,
}

impl<E: Election, S: Service> Views<E, S> {
    /// A node that is yet to start.
    pub fn new(config: Config, election: E, service: S) -> Self {
        let named = config.settings.clone().with(ELECTION_SETTING, election.name());
        let given_settings = Arc::new(ClusterSettings::new(config.lease, config.preempt, named));
        let stored = HardState::blank(Configuration::founding(config.voters.clone(), given_settings.clone()));
        Self {
            timing: Timing::of(&given_settings, config.heartbeats),
            config,
            given_settings,
            unfit: None,
            election,
            service,
            stored,
            identified: None,
            writes: VecDeque::new(),
            peers: BTreeMap::new(),
            summary: Arc::default(),
            revision: 0,
            given: Given::default(),
            held: Held::default(),
            current: None,
            early: Vec::new(),
            tenure: None,
            sessions: Sessions::default(),
            backoff: Backoff::default(),
            leader: None,
            campaign: Campaign::default(),
            changes: Changes::default(),
            directory: Directory::default(),
            waiting_since: Some(Time::MAX),
            next_beat: Time::ZERO,
            review_due: false,
            stopped: false,
        }
    }

    /// The service, to look at.
    pub fn service(&self) -> &S {
        &self.service
    }

    /// The highest epoch that this node has accepted, or that its token floor rules out.
    pub fn epoch(&self) -> u64 {
        self.stored.epoch
    }

    /// Whether this node has been in a view since its storage was last empty.
    pub fn is_initialized(&self) -> bool {
        self.stored.initialized
    }

    /// Whether this incarnation has been in a view. Until then a guard of an earlier one may still be valid.
    pub fn has_been_in_a_view(&self) -> bool {
        self.held.has_installed()
    }

    /// The view that the service runs in. A coordinated one goes on in it while the next is being agreed.
    pub fn serving(&self) -> Option<&View> {
        self.tenure.as_ref().map(|tenure| &tenure.view)
    }

    /// The view that has started here, unless it is known to be over.
    pub fn view(&self) -> Option<&View> {
        self.current.as_ref().filter(|current| current.is_running()).map(|current| &current.proposal.view)
    }

    /// The roster of the newest view that this node knows to have been installed.
    pub fn roster(&self) -> &Roster {
        &self.stored.configuration.roster
    }

    /// How many sessions clients have, if this node leads.
    pub fn open_sessions(&self) -> usize {
        self.sessions.open()
    }

    pub(super) fn graph(&self, cx: &Cx<'_, E, S>) -> Graph<'_> {
        Graph { me: cx.me(), mine: &self.summary, peers: &self.peers }
    }
}

/// A view that this incarnation has accepted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Current {
    pub(super) proposal: Arc<Proposal>,
    /// The leader's number for it.
    pub(super) attempt: u64,
    pub(super) stage: Stage,
    /// It can't go on here. Only a new view mends that.
    pub(super) broken: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Stage {
    /// Waiting out the leases of those left out.
    Draining,
    /// Waiting for the other members.
    Answered,
    /// Waiting for the disk.
    Recording,
    /// Waiting for a lease.
    Installed,
    Running,
}

impl Current {
    pub(super) fn view(&self) -> &View {
        &self.proposal.view
    }

    pub(super) fn is_running(&self) -> bool {
        self.stage == Stage::Running && !self.broken
    }
}

/// What a node does to bring about the next view.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Campaign {
    /// The summary has changed since the last broadcast.
    pub(super) unannounced: bool,
    /// The last review found nothing to do, so none is needed until something changes.
    pub(super) at_rest: bool,
    /// When this node was last paused or without a quorum.
    pub(super) disconnected_at: Option<Time>,
    pub(super) electorate: Electorate,
    /// When to start the election that is under way again.
    pub(super) electing: Option<Time>,
    /// Until when this node may propose views because it won an election.
    pub(super) mandate: Option<Time>,
    pub(super) attempts: u64,
    pub(super) attempt: Option<Attempt>,
}

/// One try at getting a view accepted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Attempt {
    pub(super) proposal: Arc<Proposal>,
    /// Whether the pre-vote is over.
    pub(super) proposed: bool,
    pub(super) awaited: BTreeSet<NodeId>,
    pub(super) deadline: Time,
}

/// The changes of the roster or the settings that have been asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Changes {
    /// What this node tries to get made, and until when.
    pub(super) wanted: Option<(ChangeRequest, Time)>,
    /// Who is to be told how that ends, and under which number: this node's user, or an operator.
    pub(super) asker: Option<(NodeId, u64)>,
    /// How many changes it has taken on.
    pub(super) count: u64,
    /// At an operator: the member that it has asked for a change, and that change's number.
    pub(super) asked: Option<(NodeId, u64, Box<Change>)>,
    /// At the leader: who has asked for what in this view, and until when a newcomer may catch up.
    pub(super) requests: BTreeMap<NodeId, (ChangeRequest, Time)>,
}

/// Where other nodes are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Directory {
    /// What the transport has been told. `None` is for a contact that it was told to forget.
    pub(super) told: BTreeMap<NodeId, Option<Arc<str>>>,
    /// Nodes that we don't hear, each with a peer that does.
    pub(super) hearsay: BTreeMap<NodeId, NodeId>,
    /// Where nodes say that they are, as this node has heard from them or from a peer.
    pub(super) claimed: BTreeMap<NodeId, Arc<str>>,
    /// When the voters that are silent are next looked for at their other addresses.
    pub(super) next_try: Time,
}
