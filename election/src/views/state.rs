//! All that one node knows of views. The other files of this folder add the methods that act on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use entente_core::{Context, NodeId, Service, Time, View};

use super::backoff::Backoff;
use super::config::Config;
use super::configuration::{ClusterId, Configuration};
use super::interface::Leader;
use super::lease::{Given, Held};
use super::message::{ChangeRequest, Proposal, Summary};
use super::peers::{Graph, Peer};
use super::roster::Roster;
use super::sessions::Sessions;
use super::stored::HardState;
use super::tenure::{InTenure, Tenure};
use crate::{Election, Electorate};

pub(super) type Cx<'a, E, S> = Context<'a, Views<E, S>>;

/// One node's part in agreeing on views. It runs the election `E` and the service `S`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Views<E: Election, S: Service> {
    pub(super) config: Config,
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
    /// When the leases that an earlier incarnation may have given are over.
    pub(super) ready_at: Time,
    pub(super) next_beat: Time,
    pub(super) review_due: bool,
    pub(super) stopped: bool,
}

impl<E: Election, S: Service> Views<E, S> {
    /// A node that is yet to start.
    pub fn new(config: Config, election: E, service: S) -> Self {
        let stored = HardState::blank(Configuration::founding(config.voters.clone()));
        Self {
            config,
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
            ready_at: Time::MAX,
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

/// The changes of the roster that have been asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Changes {
    /// What this node's user wants, and until when.
    pub(super) wanted: Option<(ChangeRequest, Time)>,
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
}
