//! Setting up a node.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use entente_core::runtime::{Handle, Runtime, Threads};
use entente_core::{
    Clock, Environment, FencingToken, MIN_PACKET, Multiplexer, NodeId, Runner, Settings, StartError, Storage,
    Transport,
};
use entente_deadlock::Victim;
use entente_election::views::{self, MAX_VOTERS, Views};
use entente_election::{AnyElection, Election};
use entente_io::{FileStorage, LocalNetwork, MemoryStorage, SystemClock, Tcp};
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::{Algorithm, Locks, locks};

use crate::desk::Desk;
use crate::detector::{self, Detector};
use crate::membership::Registry;
use crate::node::Inner;
#[cfg(feature = "replica")]
use crate::replication::{self, Ground, Replication};
use crate::status::list;
use crate::{Error, Node, transactions};

const LEASES: RangeInclusive<Duration> = Duration::from_millis(20)..=Duration::from_secs(3600);
const MAX_CLUSTER_NAME: usize = 128;
/// Half of the tokens' range, so that the other half is left for epochs to come.
const MAX_TOKEN_FLOOR: u64 = 1 << 62;
const LOCKS_CHANNEL: u8 = 0;

/// The settings of a [`Node`].
///
/// A node needs somewhere to keep its state: [`data_dir`](Self::data_dir) or
/// [`storage`](Self::storage). With no transport it is a cluster of one.
///
/// The cluster's name, founding voters, lease, algorithms, pre-emption, deadlock victim and whether locks
/// are cached must be the same on every node and at every start. A difference is refused, by name.
///
/// ```no_run
/// use entente::{Node, Tcp};
///
/// let node = Node::builder(1)
///     .tcp(Tcp::listen("127.0.0.1:7001").peer(2, "127.0.0.1:7002").peer(3, "127.0.0.1:7003"))
///     .data_dir("state")
///     .start()?;
/// # Ok::<(), entente::Error>(())
/// ```
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    id: NodeId,
    transport: Option<Arc<dyn Transport>>,
    place: Option<Place>,
    runtime: Handle,
    cluster: String,
    lease: Duration,
    algorithm: AnyAlgorithm,
    election: AnyElection,
    rank: u64,
    preempt: bool,
    bootstrap: bool,
    joins: bool,
    diskless: bool,
    token_floor: u64,
    locks: locks::Config,
    pub(crate) coordinator: entente_txn::commit::Builder,
    #[cfg(feature = "replica")]
    pub(crate) replication: replication::Plan,
    victim: Victim,
    detect_deadlocks: bool,
}

enum Place {
    Directory(PathBuf),
    Storage(Arc<dyn Storage>),
}

impl Builder {
    pub(crate) fn new(id: NodeId) -> Self {
        Self {
            id,
            transport: None,
            place: None,
            runtime: Handle::new(Threads::new(SystemClock)),
            cluster: "entente".into(),
            lease: views::Config::DEFAULT_LEASE,
            algorithm: AnyAlgorithm::default(),
            election: AnyElection::default(),
            rank: 0,
            preempt: false,
            bootstrap: false,
            joins: false,
            diskless: false,
            token_floor: 0,
            locks: locks::Config::default(),
            coordinator: Default::default(),
            #[cfg(feature = "replica")]
            replication: replication::Plan::default(),
            victim: Victim::default(),
            detect_deadlocks: true,
        }
    }

    /// The id of the node that it builds.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// Talks to the other nodes over TCP. This node and the peers of `tcp` are the cluster's voters.
    pub fn tcp(self, tcp: Tcp) -> Self {
        self.transport(tcp)
    }

    /// Like [`tcp`](Self::tcp), over a transport of your own.
    pub fn transport(self, transport: impl Transport) -> Self {
        Self { transport: Some(Arc::new(transport)), ..self }
    }

    /// Keeps the node's state in this directory, which is created if need be and is this node's alone.
    pub fn data_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { place: Some(Place::Directory(directory.into())), ..self }
    }

    /// Like [`data_dir`](Self::data_dir), in a storage of your own.
    pub fn storage(self, storage: impl Storage) -> Self {
        Self { place: Some(Place::Storage(Arc::new(storage))), ..self }
    }

    /// Times leases with a clock of your own, in place of [`SystemClock`].
    pub fn clock(self, clock: impl Clock) -> Self {
        self.runtime(Threads::new(clock))
    }

    /// Takes time, randomness, timers and tasks from `runtime`, in place of [`Threads`] on a
    /// [`clock`](Self::clock). This is how `entente-sim` runs a node.
    pub fn runtime(self, runtime: impl Runtime) -> Self {
        Self { runtime: Handle::new(runtime), ..self }
    }

    /// Names the cluster, in at most 128 bytes, so that its nodes refuse those of another.
    pub fn cluster_name(self, name: &str) -> Self {
        Self { cluster: name.into(), ..self }
    }

    /// How long a silent node keeps its locks: one second unless set, and from 20 ms to an hour.
    ///
    /// The others wait this long after a crash. A pause or a delay of more than about two thirds of
    /// it costs a node its locks.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// The algorithm that grants locks, from [`mutex_algos::algorithms`](crate::mutex_algos::algorithms).
    /// It is the centralized one unless set.
    pub fn mutex(self, algorithm: impl Into<AnyAlgorithm>) -> Self {
        Self { algorithm: algorithm.into(), ..self }
    }

    /// The algorithm that picks the leader, from [`election`](crate::election). It is bully unless set.
    pub fn election(self, election: impl Into<AnyElection>) -> Self {
        Self { election: election.into(), ..self }
    }

    /// How fit this node is to lead: 0 unless set. The higher id wins among equal ranks.
    pub fn rank(self, rank: u64) -> Self {
        Self { rank, ..self }
    }

    /// Whether a node takes over from a working leader that it outranks. It doesn't unless set.
    pub fn preempt(self, preempt: bool) -> Self {
        Self { preempt, ..self }
    }

    /// Lets a new cluster start with a majority of its nodes, where it would wait for all of them.
    ///
    /// Set it on one node, for its first start only. If it stays set and that node loses its storage,
    /// it can found the cluster a second time, with tokens that start again.
    pub fn bootstrap(self, bootstrap: bool) -> Self {
        Self { bootstrap, ..self }
    }

    /// Joins a cluster as a member with no vote, through the transport's peers: one that is running
    /// is enough. Set it at every start of this node.
    ///
    /// Such a node takes locks and campaigns like any other, and may come and go freely. It needs no
    /// [`data_dir`](Self::data_dir), unless it is to be [given a vote](Node::add_voter) or keep data.
    pub fn join(self) -> Self {
        Self { joins: true, ..self }
    }

    /// Makes every token higher than `floor`, for resources that have seen the tokens of another
    /// system. Set it on every node. It may be up to 2^62.
    pub fn token_floor(self, floor: u64) -> Self {
        Self { token_floor: floor, ..self }
    }

    /// How many released locks this node keeps, to grant them again with no message: 1,024 unless set.
    /// One that another node asks for is given up at once.
    pub fn lock_cache(self, names: usize) -> Self {
        Self { locks: self.locks.cache(names), ..self }
    }

    /// How many more grants this node may make to its own waiters once it knows that another node
    /// waits: none unless set. More raises throughput on a contended lock, at the cost of order.
    pub fn pass_over(self, grants: u32) -> Self {
        Self { locks: self.locks.pass_over(grants), ..self }
    }

    /// Which owner on a cycle of locks gets [`Error::Deadlock`]: the youngest unless set.
    pub fn deadlock_victim(self, victim: Victim) -> Self {
        Self { victim, ..self }
    }

    /// Whether cycles through this node's [owners](crate::Owner) are found and broken. They are unless set.
    pub fn detect_deadlocks(self, detect_deadlocks: bool) -> Self {
        Self { detect_deadlocks, ..self }
    }

    /// The voters, once everything has been found usable.
    fn check(&self, transport: &dyn Transport, token_floor: u64) -> Result<BTreeSet<NodeId>, String> {
        let Self { id, lease, .. } = self;
        if !LEASES.contains(lease) {
            return Err(format!("a lease of {lease:?} is out of range: it may be from 20 ms to an hour"));
        }
        if !(1..=MAX_CLUSTER_NAME).contains(&self.cluster.len()) {
            return Err(format!("the cluster name must have from 1 to {MAX_CLUSTER_NAME} bytes"));
        }
        if token_floor > MAX_TOKEN_FLOOR {
            let epochs = FencingToken::MAX_EPOCH.saturating_sub(FencingToken::epoch_above(token_floor));
            return Err(format!(
                "a token floor of {token_floor} leaves only {epochs} epochs: the limit is 2^62"
            ));
        }
        if transport.max_packet() < MIN_PACKET {
            return Err(format!("the transport must carry packets of at least {MIN_PACKET} bytes"));
        }
        let mut voters = BTreeSet::from([*id]);
        if let Some(twice) = transport.peers().into_iter().find(|peer| !voters.insert(*peer)) {
            let whose = if twice == *id { "this node and for a peer" } else { "two peers" };
            return Err(format!("id {twice} is used twice: for {whose}"));
        }
        if self.joins && voters.len() == 1 {
            return Err("a node that joins needs a peer to join through".into());
        }
        if voters.len() > MAX_VOTERS && !self.joins {
            return Err(format!(
                "a cluster of {} voters is too large: the limit is {MAX_VOTERS}",
                voters.len()
            ));
        }
        Ok(voters)
    }

    /// Starts the node. It doesn't wait for peers, which may start in any order; locks do.
    ///
    /// It blocks while it reads the node's storage, which takes long only if its stores hold much.
    pub fn start(mut self) -> Result<Node, Error> {
        let id = self.id;
        let transport =
            self.transport.take().unwrap_or_else(|| Arc::new(LocalNetwork::new([id]).transport(id)));
        let token_floor = self.token_floor;
        #[cfg(feature = "replica")]
        let token_floor = self.replication.token_floor(token_floor)?;
        let voters = self.check(&*transport, token_floor).map_err(Error::Invalid)?;
        let storage: Arc<dyn Storage> = match self.place.take() {
            Some(Place::Directory(directory)) => Arc::new(FileStorage::open(directory)?),
            Some(Place::Storage(storage)) => storage,
            None if self.joins => {
                self.diskless = true;
                Arc::new(MemoryStorage::new())
            }
            None => {
                return Err(Error::Invalid(
                    "a node needs a place for its state: call `data_dir` or `storage`".into(),
                ));
            }
        };
        let multiplexer = Multiplexer::start(transport, id, &self.cluster)?;
        self.start_on(&voters, token_floor, storage, multiplexer.clone()).inspect_err(|_| multiplexer.stop())
    }

    fn start_on(
        self,
        voters: &BTreeSet<NodeId>,
        token_floor: u64,
        storage: Arc<dyn Storage>,
        multiplexer: Multiplexer,
    ) -> Result<Node, Error> {
        let Self { id, runtime, lease, .. } = self;
        let clock: Arc<dyn Clock> = Arc::new(runtime.clone());
        let channel = multiplexer.channel(LOCKS_CHANNEL);
        let config = match self.joins {
            true => views::Config::joining(voters.iter().copied().filter(|peer| *peer != id)),
            false => views::Config::new(voters.iter().copied()),
        };
        let config = (channel.address().iter().fold(config, |config, address| config.address(address)))
            .diskless(self.diskless)
            .lease(lease)
            .rank(self.rank)
            .preempt(self.preempt)
            .bootstrap(self.bootstrap)
            .token_floor(token_floor);
        #[cfg(feature = "replica")]
        let config = config.await_token_floor(self.replication.restores() && !self.joins);
        let settings = Settings::new(&self.cluster)
            .with("mutex algorithm", self.algorithm.name())
            .with("deadlock victim", detector::describe(self.victim))
            .with("election algorithm", self.election.name());
        let environment = Environment::on(runtime, id, channel.clone(), &*storage)
            .log("views")
            .settings(self.locks.describe(config.describe(settings)));
        let locks = Detector::new(Locks::new(self.algorithm, self.locks), self.victim, self.detect_deadlocks);
        let stack = Views::new(config, self.election, locks);
        let desk = Desk::new(id, clock.clone(), Registry::new(Arc::new(channel)));
        let runner = Runner::start(stack, desk, environment)?;
        if let Some(stored) = runner.turn(|turn| turn.host().registry.other_voters.take()) {
            let (name, stored, given) = ("set of voters".into(), list(&stored), list(voters));
            return Err(StartError::SettingChanged { name, stored, given }.into());
        }
        if runner.turn(|turn| turn.host().registry.removed_at_start.contains(&id)) {
            return Err(Error::Removed);
        }
        let coordinator =
            self.coordinator.for_node(&self.cluster, transactions::patience(lease), self.diskless);
        #[cfg(feature = "replica")]
        let replica = self.replication.start(Ground {
            id,
            cluster: &self.cluster,
            lease,
            bootstrap: self.bootstrap,
            token_floor: self.token_floor,
            views: &runner,
            multiplexer: &multiplexer,
            clock: &clock,
            storage: &storage,
        })?;
        #[cfg(feature = "replica")]
        let coordinator =
            replica.iter().fold(coordinator, |coordinator, replica| replica.attach(coordinator));
        let coordinator =
            coordinator.start(id, multiplexer.channel(transactions::CHANNEL), clock, storage.clone())?;
        runner.turn(|turn| {
            let (desk, after) = turn.host_and_after();
            desk.registry.attach(coordinator.clone(), after);
        });
        Ok(Node::new(Inner {
            id,
            lease,
            #[cfg(feature = "replica")]
            replication: replica
                .map(|it| Replication::start(it, &coordinator, &runner, lease))
                .transpose()?,
            coordinator,
            runner,
            multiplexer,
            storage: Some(storage).into(),
            owners: 1.into(),
        }))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("id", &self.id)
            .field("cluster", &self.cluster)
            .finish_non_exhaustive()
    }
}
