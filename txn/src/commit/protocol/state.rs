//! All that the protocol knows. The other files of this folder each handle one kind of its steps.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{Context, NodeId};

use super::config::Config;
use super::log::DurableState;
use crate::commit::message::{Failure, Finding, Operation, Reply};
use crate::commit::outcome::{Outcome, Site};
use crate::recent_ids::RecentIds;
use crate::{Attempt, Concurrency, TransactionId};

pub(super) const UNKNOWN: Finding = Finding::Is(Outcome::Unknown);

/// A peer that leaves this many pings in a row unanswered is silent. Counting pings rather than time means
/// that a pause of this node makes no peer seem silent.
pub(super) const SILENT: u8 = 8;
/// What has lasted this many ticks is overdue, and is repeated.
pub(super) const OVERDUE: u8 = 2;

pub(super) type Cx<'a> = Context<'a, TwoPhase>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::commit) enum Timer {
    /// Fires [`SILENT`] times in each timeout, for as long as this node waits for anything.
    Tick,
    /// The caller's timeout for the present call has run out.
    Deadline(TransactionId),
    /// The record of this incarnation is durable. If a site is given, the record lists it for commits in one
    /// phase.
    Recorded(Option<Site>),
    /// The decision is durable.
    Logged(TransactionId),
    /// The heuristic outcome of this commit, or abort, at this outside participant is durable.
    Reported(TransactionId, bool, String),
    /// It is time to sync the commits that no other write has taken to the disk.
    Flush,
    /// It is time to ask the outside participants what they have prepared.
    RecoveryScan,
    /// It is time to forget the older half of the remembered outcomes.
    Forget,
}

/// One node's state in two-phase commit, as a coordinator and as a participant.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct TwoPhase {
    pub(super) config: Config,
    pub(super) log: DurableState,
    /// The transactions that this node coordinates, until their callers have been told the end.
    pub(super) txns: BTreeMap<TransactionId, Coordinated>,
    /// The Lamport time of the latest transaction that this node has begun.
    pub(super) begun: u64,
    /// The latest Lamport time that a store has shown.
    pub(super) clock: u64,
    /// What is durable of this incarnation's record: `None` for the incarnation itself, and each site that
    /// may commit in one phase.
    pub(super) recorded: BTreeSet<Option<Site>>,
    /// For each site, the commits in one phase that this incarnation has asked for and had no answer to.
    pub(super) unanswered: BTreeMap<Site, RecentIds>,
    /// The commits that some site has yet to confirm.
    pub(super) deliveries: BTreeMap<TransactionId, Delivery>,
    /// The questions about this node's transactions for which sites are being asked.
    pub(super) lookups: BTreeMap<TransactionId, Lookup>,
    /// The transactions that this node's users have asked about, each with the question's age in ticks.
    pub(super) questions: BTreeMap<TransactionId, u8>,
    /// The recovery scan of each outside participant, by name.
    pub(super) scans: BTreeMap<String, RecoveryScan>,
    /// The transactions that the shared log is being asked to abort.
    pub(super) aborts_proposed: BTreeSet<TransactionId>,
    /// This node's transactions whose decisions the shared log forgot before this node had heard them.
    pub(super) forgotten: BTreeSet<TransactionId>,
    /// Why the last call to the shared log failed. Until one succeeds, commits that need it abort before any
    /// vote.
    pub(super) log_failure: Option<Failure>,
    /// Whether a node with no copy of the shared log is asking it to be enrolled.
    pub(super) enrolling: bool,
    /// On a client: the concurrency control of each store that it has met.
    pub(super) schedulers: BTreeMap<NodeId, Concurrency>,
    pub(super) local: LocalBranches,
    /// How many pings in a row are unanswered, for each peer that this node waits for.
    pub(super) misses: BTreeMap<NodeId, u8>,
    /// The peers that this node has been in touch with since it started.
    pub(super) met: BTreeSet<NodeId>,
    /// The nodes that have been removed from the cluster. Once one is silent, it is sent no more commits.
    pub(super) removed: BTreeSet<NodeId>,
    /// For how many more ticks the peers that haven't been met are pinged.
    pub(super) greetings: u8,
    /// Whether [`Timer::Tick`] is set.
    pub(super) ticking: bool,
    /// Whether the node is shutting down, and so begins nothing new.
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
            scans: config
                .outside
                .keys()
                .filter(|name| !(config.is_log(name) && config.is_log_remote()))
                .map(|name| (name.clone(), RecoveryScan::default()))
                .collect(),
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
            enrolling: false,
            schedulers: BTreeMap::new(),
            local: LocalBranches::new(prepared),
            misses: BTreeMap::new(),
            met: BTreeSet::new(),
            removed: BTreeSet::new(),
            ticking: false,
            leaving: false,
        }
    }

    /// The Lamport time from which this incarnation's ids should start.
    pub(in crate::commit) fn first_time(&self) -> u64 {
        self.log.committed.end()
    }
}

/// A transaction that this node coordinates.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Coordinated {
    pub(super) attempt: Attempt,
    /// See [`Work`](crate::commit::message::Work).
    pub(super) holds_up_caller: bool,
    pub(super) stage: Stage,
    pub(super) parts: BTreeMap<Site, SiteProgress>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// The caller reads and writes. If it is waiting for an answer, this is the node that owes it.
    Working(Option<NodeId>),
    /// It has aborted, which the caller has yet to hear.
    Failed(Failure),
    /// The commit waits to begin: until this incarnation's record is durable, or until its only site has been
    /// met.
    Queued,
    /// The sites are being asked for their votes.
    Voting,
    /// Its only site is committing in one phase. Once the deadline has passed, the site is asked to call that
    /// off, and this counts the ticks since then.
    OnePhase(Option<u8>),
    /// The decision is on its way into the log. `answered` says that the caller was already told that the
    /// outcome is unknown.
    Logging { answered: bool },
    /// It has ended with this reply, so many ticks ago. The caller is told once each outside participant has
    /// been called with the decision, so that it then finds its writes there and its connections free. After
    /// [`SILENT`] ticks it is told anyway.
    Finishing(Reply, u8),
}

/// How far one site of a transaction has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SiteProgress {
    /// How many calls it has been sent.
    pub(super) calls: u32,
    pub(super) state: SiteState,
    pub(super) writes: bool,
    /// The steps to send with the request for its vote.
    pub(super) steps: Vec<Operation>,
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
    /// It has finished, and needs no decision.
    Over,
}

/// A commit that is being delivered to its sites.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Delivery {
    /// The sites that have yet to confirm, each with a flag. For an outside participant the flag says whether
    /// a call is under way.
    pub(super) sites: BTreeMap<Site, bool>,
    pub(super) local_ids: BTreeMap<String, String>,
    /// Whether the shared log is to be told when all have confirmed.
    pub(super) shared: bool,
    pub(super) age: u8,
}

/// A question about an outcome, which waits for the sites that may have committed the transaction in one
/// phase.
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
    /// The prepared branches that the last scan found, and that no transaction or delivery here accounts for.
    pub(super) orphans: BTreeMap<TransactionId, Orphan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Orphan {
    /// One scan has found it, and this node can't decide it. Most likely another node is in the middle of its
    /// commit.
    New,
    /// Two or more scans in a row have found it.
    Lingering,
    /// It lingers, and its coordinator has said that its log has no trace of it.
    NoRecord,
    /// The participant is being told its outcome.
    Resolving,
}

/// The branches on this node's store, as the protocol knows them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LocalBranches {
    pub(super) branches: BTreeMap<TransactionId, BranchStage>,
    /// Recent outcomes, for other participants that ask.
    pub(super) committed: RecentIds,
    pub(super) aborted: RecentIds,
    /// Whether [`Timer::Flush`] is set.
    pub(super) flushing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum BranchStage {
    Open,
    /// It has been asked for its vote. These nodes' stores take part too.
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
