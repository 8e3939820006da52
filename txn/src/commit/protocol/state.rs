//! All that the protocol knows. The other files of this folder each handle one kind of its steps.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{Context, NodeId};

use super::config::Config;
use super::log::DurableState;
use crate::commit::message::{Failure, Finding, Reply, Step};
use crate::commit::outcome::{Outcome, Site};
use crate::recent_ids::RecentIds;
use crate::{Attempt, TransactionId};

pub(super) const UNKNOWN: Finding = Finding::Is(Outcome::Unknown);

/// A peer that leaves this many pings in a row unanswered is silent. Counting pings rather than time means
/// that a pause of our own makes nobody seem so.
pub(super) const SILENT: u8 = 8;
/// What has lasted this many ticks is overdue, and is repeated.
pub(super) const OVERDUE: u8 = 2;

pub(super) type Cx<'a> = Context<'a, TwoPhase>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::commit) enum Timer {
    /// Runs while this node has dealings with any site.
    Tick,
    Deadline(TransactionId),
    /// The record of this life, with this delegate, is durable.
    Recorded(Option<Site>),
    /// The decision is durable.
    Logged(TransactionId),
    /// The heuristic outcome of this commit, or abort, at this outside participant is durable.
    Reported(TransactionId, bool, String),
    Flush,
    RecoveryScan,
    Forget,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct TwoPhase {
    pub(super) config: Config,
    pub(super) log: DurableState,
    /// The transactions that this node coordinates, until their callers have been told the end.
    pub(super) txns: BTreeMap<TransactionId, Txn>,
    /// The time of the latest that was begun.
    pub(super) begun: u64,
    /// The latest time that a store has shown.
    pub(super) clock: u64,
    /// What is durable of this life's record: `None` for the life itself, and its delegates.
    pub(super) recorded: BTreeSet<Option<Site>>,
    /// Commits in one phase that were ordered in this life and never answered.
    pub(super) unanswered: BTreeMap<Site, RecentIds>,
    pub(super) deliveries: BTreeMap<TransactionId, Delivery>,
    pub(super) lookups: BTreeMap<TransactionId, Lookup>,
    /// Our users' questions, with their age in ticks.
    pub(super) questions: BTreeMap<TransactionId, u8>,
    pub(super) scans: BTreeMap<String, RecoveryScan>,
    /// What the shared log is being asked to abort.
    pub(super) aborts_proposed: BTreeSet<TransactionId>,
    /// Our transactions whose decisions it forgot before we had heard them.
    pub(super) forgotten: BTreeSet<TransactionId>,
    /// Why its last call failed. Until one succeeds, no commit that needs it begins to take votes.
    pub(super) log_failure: Option<Failure>,
    pub(super) local: LocalBranches,
    /// Unanswered pings, for each peer that we have dealings with.
    pub(super) misses: BTreeMap<NodeId, u8>,
    pub(super) met: BTreeSet<NodeId>,
    /// Nodes that have left for good. Once one is silent, it is owed no more commits.
    pub(super) removed: BTreeSet<NodeId>,
    /// How many more ticks will greet the peers that haven't been met.
    pub(super) greetings: u8,
    pub(super) ticking: bool,
    pub(super) leaving: bool,
}

impl TwoPhase {
    /// `prepared` is what this node's store has in doubt, each with the other stores that take part.
    pub(in crate::commit) fn new(
        config: Config,
        prepared: impl IntoIterator<Item = (TransactionId, Vec<NodeId>)>,
    ) -> Self {
        Self {
            greetings: if config.peers.is_empty() { 0 } else { SILENT },
            scans: config.outside.keys().map(|name| (name.clone(), RecoveryScan::default())).collect(),
            config,
            log: DurableState::default(),
            txns: BTreeMap::new(),
            begun: 0,
            clock: 0,
            recorded: BTreeSet::new(),
            unanswered: BTreeMap::new(),
            deliveries: BTreeMap::new(),
            lookups: BTreeMap::new(),
            questions: BTreeMap::new(),
            aborts_proposed: BTreeSet::new(),
            forgotten: BTreeSet::new(),
            log_failure: None,
            local: LocalBranches::new(prepared),
            misses: BTreeMap::new(),
            met: BTreeSet::new(),
            removed: BTreeSet::new(),
            ticking: false,
            leaving: false,
        }
    }

    /// The Lamport time from which this life's ids should start.
    pub(in crate::commit) fn first_time(&self) -> u64 {
        self.log.committed.end()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Txn {
    pub(super) attempt: Attempt,
    pub(super) stage: Stage,
    pub(super) parts: BTreeMap<Site, SiteProgress>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// The caller reads and writes, and may be waiting for this node.
    Working(Option<NodeId>),
    /// It has aborted, which the caller has yet to hear.
    Failed(Failure),
    /// The commit waits for the record of this life.
    Queued,
    Voting,
    /// The only site is deciding. Past the deadline it has been asked to call that off, this many ticks ago.
    OnePhase(Option<u8>),
    /// The decision is on its way into the log. The caller may have been told that it is unknown.
    Logging {
        answered: bool,
    },
    /// It has ended like this. The caller is told once the outside participants have been tried, so that it
    /// then finds its writes there, or its connections free; or else after some ticks.
    Finishing(Reply, u8),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SiteProgress {
    pub(super) calls: u32,
    pub(super) state: SiteState,
    pub(super) writes: bool,
    /// To go with the request for its vote.
    pub(super) steps: Vec<Step>,
    /// An outside participant's own id for the work that it has prepared.
    pub(super) local_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum SiteState {
    #[default]
    Idle,
    /// It owes an answer to its last call.
    Busy,
    Prepared,
    /// It needs to hear no more.
    Over,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Delivery {
    /// Those that have yet to confirm. For an outside participant, whether a call is under way.
    pub(super) sites: BTreeMap<Site, bool>,
    pub(super) local_ids: BTreeMap<String, String>,
    /// Whether the shared log is to be told when all have confirmed.
    pub(super) shared: bool,
    pub(super) age: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lookup {
    pub(super) askers: BTreeSet<NodeId>,
    pub(super) unheard: BTreeSet<Site>,
    /// The answer if no site has committed it.
    pub(super) otherwise: Finding,
    pub(super) age: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RecoveryScan {
    pub(super) under_way: bool,
    /// What the last list had that no transaction here is seeing to.
    pub(super) orphans: BTreeMap<TransactionId, Orphan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Orphan {
    /// Not ours to decide, and most likely in the middle of another's commit.
    New,
    Lingering,
    /// It lingers, and its coordinator has said that its log has no trace of it.
    NoRecord,
    Resolving,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LocalBranches {
    pub(super) branches: BTreeMap<TransactionId, BranchStage>,
    /// Recent outcomes, for other participants that ask.
    pub(super) committed: RecentIds,
    pub(super) aborted: RecentIds,
    pub(super) flushing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum BranchStage {
    Open,
    /// With the stores that take part.
    Voting(Vec<NodeId>),
    OnePhase,
    Prepared {
        stores: Vec<NodeId>,
        age: u8,
        no_record: bool,
    },
}

impl LocalBranches {
    pub(super) fn new(prepared: impl IntoIterator<Item = (TransactionId, Vec<NodeId>)>) -> Self {
        let stage = |(id, stores)| (id, BranchStage::Prepared { stores, age: OVERDUE, no_record: false });
        Self { branches: prepared.into_iter().map(stage).collect(), ..Self::default() }
    }

    pub(super) fn forget(&mut self) {
        self.committed.rotate();
        self.aborted.rotate();
    }
}
