//! Setting up a coordinator.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use entente_core::runtime::{Handle, TaskKind, Threads};
use entente_core::{
    Clock, Environment, Inbox, Incarnation, MIN_PACKET, Member, NodeId, Runner, Settings, StartError,
    Storage, Transport, TransportError,
};

use super::coordinator::Coordinator;
use super::deadlocks::{Bridge, Transactions};
use super::decision_log::{AnyDecisionLog, DecisionLog, DecisionLogCalls};
use super::host::CommitHost;
use super::outside_calls::{AnyParticipant, OutsideCalls};
use super::participant::Participant;
use super::protocol::{Config, SharedLog};
use super::requester::Requester;
use super::service::Service;
use super::store_participant::prepared_branches;
use super::store_worker::StoreWorker;
use crate::ages::WallAges;
use crate::store::branches::StoreSteps;
use crate::{Error, Store, Victim};

/// The name of the cluster of coordinators that are started without a `Node`. Their logs hold it.
const DEFAULT_CLUSTER: &str = "entente";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

impl Coordinator {
    /// Starts to describe a coordinator.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

/// The choices for a [`Coordinator`].
#[must_use]
pub struct Builder {
    store: crate::Builder,
    /// Each outside participant, with the kind of task that its calls need.
    participants: Vec<(Arc<dyn AnyParticipant>, TaskKind)>,
    decision_log: Option<(Arc<dyn AnyDecisionLog>, SharedLog)>,
    timeout: Option<Duration>,
    retention: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            store: Store::builder(),
            participants: Vec::new(),
            decision_log: None,
            timeout: None,
            retention: Duration::from_secs(600),
        }
    }
}

impl Builder {
    /// Sets up this node's store. All nodes that share a transaction need the same concurrency control.
    /// The store's timeout and retry limit also hold for the transactions that this node coordinates.
    pub fn store(self, configure: impl FnOnce(crate::Builder) -> crate::Builder) -> Self {
        Self { store: configure(self.store), ..self }
    }

    /// Registers an outside participant. Keep it registered for as long as it may have work in doubt.
    pub fn participant(mut self, participant: impl Participant) -> Self {
        self.participants.push((Arc::new(participant), TaskKind::Blocking));
        self
    }

    /// Sets the timeout for silent nodes: how long another node may fail to answer before the transactions
    /// that need it, or that it coordinates, are aborted. It is 2 seconds by default, and from 10 ms to an
    /// hour.
    pub fn patience(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.clamp(Duration::from_millis(10), Duration::from_secs(3600))), ..self }
    }

    /// How long it can [tell](Coordinator::outcome) how a transaction ended, counting only the time that it
    /// is running: 10 minutes by default, and at least a second. If more than 262,144 commit in that time, it
    /// may keep only that many.
    pub fn remember_outcomes(self, retention: Duration) -> Self {
        Self { retention: retention.max(Duration::from_secs(1)), ..self }
    }

    /// Starts a coordinator that has no cluster, as node 0. It finishes what its last run left undone.
    pub fn open(self, storage: impl Storage) -> Result<Coordinator, Error> {
        self.start_alone(NodeId(0), Arc::new(NoPeers), Threads::default(), Arc::new(storage))
    }

    /// Starts one node of a cluster. It keeps the logs `commit` and `store` in `storage`.
    pub fn start(
        self,
        id: impl Into<NodeId>,
        transport: impl Transport,
        clock: impl Clock,
        storage: impl Storage,
    ) -> Result<Coordinator, Error> {
        self.start_alone(id.into(), Arc::new(transport), Threads::new(clock), Arc::new(storage))
    }

    /// Starts a coordinator that is no part of a `Node`.
    fn start_alone(
        self,
        id: NodeId,
        transport: Arc<dyn Transport>,
        threads: Threads,
        storage: Arc<dyn Storage>,
    ) -> Result<Coordinator, Error> {
        let (cluster, runtime) = (DEFAULT_CLUSTER.to_owned(), Handle::new(threads));
        let (timeout, victim) = (DEFAULT_TIMEOUT, Victim::default());
        let setup = NodeSetup { id, cluster, timeout, diskless: false, victim, runtime };
        self.start_with(setup, transport, storage, |environment| environment)
    }

    fn start_with(
        self,
        NodeSetup { id, cluster, timeout, diskless, victim, runtime }: NodeSetup,
        transport: Arc<dyn Transport>,
        storage: Arc<dyn Storage>,
        adjust: fn(Environment<'_>) -> Environment<'_>,
    ) -> Result<Coordinator, Error> {
        let (timeout, requester) = (self.timeout.unwrap_or(timeout), Requester::default());
        let outside =
            Arc::new(OutsideCalls::new(self.participants, timeout, requester.clone(), runtime.clone())?);
        let calls =
            |log| Arc::new(DecisionLogCalls { log, requester: requester.clone(), runtime: runtime.clone() });
        let (decision_log, log) = self.decision_log.map(|(it, log)| (calls(it), log)).unzip();

        // Transactions on the store alone get an incarnation of their own in their ids. The coordinator's log
        // doesn't have it, so the coordinator never presumes that one of them has aborted.
        let origin = Member { id, incarnation: Incarnation(runtime.random()) };
        let store = self.store.origin(origin).runtime(runtime.clone());
        let store = if diskless { store.diskless(id) } else { store }.open(storage.clone())?;

        let config = Config {
            concurrency: store.concurrency(),
            timeout,
            retention: self.retention,
            shared: log.as_ref().is_some_and(|log| log.is_local || diskless),
            log,
            diskless,
            // A client has no earlier incarnation, and an idle one must cost its peers nothing.
            peers: if id.is_client() { Vec::new() } else { transport.peers() },
            outside: outside.names(),
        };
        let bridge = Bridge::new(requester.clone(), runtime.clone());
        let protocol = Transactions::new(
            config,
            prepared_branches(&store),
            store.clone(),
            (victim, bridge.callers.clone()),
        );
        let worker = StoreWorker::new(requester.clone(), runtime.clone());
        let host = CommitHost::new(worker.clone(), outside.clone(), decision_log.clone(), bridge.clone());
        let environment = Environment::on(runtime.clone(), id, transport, &*storage);
        let started = Runner::start(
            protocol,
            host,
            adjust(environment.log("commit").settings(Settings::new(&cluster))),
        );

        let weak = started.as_ref().ok().map(Runner::downgrade);
        requester.connect(move |requests| {
            let running = weak.as_ref().and_then(|runner| {
                runner.turn(|turn| {
                    requests.for_each(|request| turn.request(request));
                    turn.is_running()
                })
            });
            running == Some(true)
        });
        let runner = started.map_err(|error| match error {
            StartError::Storage(error) => error.into(),
            other => Error::Invalid(other.to_string()),
        })?;
        let (me, time) = runner.turn(|turn| (turn.me(), turn.protocol().two_phase.first_time()));
        store.observe(time);
        worker.start(store.clone(), id);
        Ok(Coordinator(Arc::new(Service {
            ages: WallAges::for_coordinator(me),
            me,
            runner,
            store,
            outside,
            decision_log,
            bridge,
            timeout,
            follows_lease: self.timeout.is_none(),
            runtime,
        })))
    }
}

/// What a `Node` tells its coordinator.
#[derive(Clone, Debug)]
pub struct NodeSetup {
    /// The node's id.
    pub id: NodeId,
    /// The cluster's name.
    pub cluster: String,
    /// How long a peer may be silent, unless the user has set [`Builder::patience`].
    pub timeout: Duration,
    /// Whether the node's storage is only memory. Its store then refuses writes.
    pub diskless: bool,
    /// Which owner of cluster locks gives way in a deadlock.
    pub victim: Victim,
    /// The node's runtime. If either log fails, that is reported here.
    pub runtime: Handle,
}

/// Starts the coordinator of a `Node`. Its packets are handled on a task of its own, since the transport's
/// thread also carries the node's heartbeats.
pub fn start_coordinator(
    builder: Builder,
    setup: NodeSetup,
    transport: impl Transport,
    storage: Arc<dyn Storage>,
) -> Result<Coordinator, Error> {
    // A process may have many clients, so those have no thread while they are idle. Their logs are in memory.
    let adjust: fn(Environment<'_>) -> Environment<'_> = match setup.id.is_client() && setup.diskless {
        true => |environment| environment.own_thread().pooled(),
        false => |environment| environment.own_thread(),
    };
    builder.start_with(setup, Arc::new(transport), storage, adjust)
}

/// Makes the replicated store a participant, and the log of decisions. Other nodes can then finish this node's
/// transactions if it dies, and each commit in two phases needs that log. Its calls must never block.
///
/// A node that has a disk and no copy of the store keeps its decisions in its own log, so it needs no majority.
pub fn attach(mut builder: Builder, store: impl Participant + DecisionLog, has_copy: bool) -> Builder {
    let log = SharedLog { name: Participant::name(&store).to_owned(), is_local: has_copy };
    let store = Arc::new(store);
    builder.participants.push((store.clone(), TaskKind::Quick));
    Builder { decision_log: Some((store, log)), ..builder }
}

/// The transport of a coordinator with no cluster.
struct NoPeers;

impl Transport for NoPeers {
    fn start(&self, _: Inbox) -> Result<(), TransportError> {
        Ok(())
    }

    fn send(&self, _: NodeId, _: &[u8]) {}

    fn max_packet(&self) -> usize {
        MIN_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        Vec::new()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("store", &self.store).finish_non_exhaustive()
    }
}
