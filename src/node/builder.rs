//! Setting up a node.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use entente_core::runtime::{Handle, Runtime, Threads};
use entente_core::{Clock, NodeId, Storage, Transport};
use entente_deadlock::Victim;
use entente_election::{AnyElection, views};
use entente_io::{SystemClock, Tcp};
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::locks;

use super::Node;
use crate::data::replica::ReplicaSettings;

/// The settings of a [`Node`].
///
/// A node needs somewhere to keep its state: [`data_dir`](Self::data_dir) or
/// [`storage`](Self::storage). With no transport it is a cluster of one.
///
/// The cluster's name and its founding voters must be the same on every node and at every start. A difference is
/// refused, by name. The lease, the algorithms, pre-emption, the deadlock victim and whether locks are cached are what
/// a new cluster begins with. After that they are [the cluster's](crate::ClusterSettings): a node that starts with
/// others takes the cluster's, and warns.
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
    pub(super) id: NodeId,
    pub(super) transport: Option<Arc<dyn Transport>>,
    pub(super) place: Option<Place>,
    pub(super) runtime: Handle,
    pub(super) cluster: String,
    pub(super) lease: Duration,
    pub(super) algorithm: AnyAlgorithm,
    pub(super) election: AnyElection,
    pub(super) rank: u64,
    pub(super) preempt: bool,
    pub(super) bootstrap: bool,
    pub(super) joins: bool,
    pub(super) is_client: bool,
    pub(super) process: Option<String>,
    pub(super) max_clients: usize,
    pub(super) token_floor: u64,
    pub(super) locks: locks::Config,
    pub(crate) coordinator: entente_txn::commit::Builder,
    pub(crate) replica: ReplicaSettings,
    pub(super) victim: Victim,
    pub(super) detect_deadlocks: bool,
}

pub(super) enum Place {
    Directory(PathBuf),
    Storage(Arc<dyn Storage>),
}

impl Node {
    /// Begins to set up the node with this id, which no other node of its cluster may have.
    pub fn builder(id: impl Into<NodeId>) -> Builder {
        Builder::new(id.into())
    }

    /// Begins to set up a client: a node with no id to choose, no port and no disk, which talks only to the
    /// voters. Any number can come and go without disturbing the others.
    ///
    /// `transport` needs to reach just one member. The client learns the other voters from it, and the lease,
    /// the algorithms and the other shared settings, so its own are ignored. It must be given the
    /// [cluster's name](Builder::cluster_name), if that has one.
    ///
    /// ```no_run
    /// use entente::{Node, Tcp};
    ///
    /// let node = Node::client(Tcp::connect(["127.0.0.1:7001", "127.0.0.1:7002"])).start()?;
    /// let guard = node.lock("nightly-report")?;
    /// # Ok::<(), entente::Error>(())
    /// ```
    pub fn client(transport: impl Transport) -> Builder {
        Builder { is_client: true, ..Builder::new(NodeId::client(0)).transport(transport) }
    }

    /// Begins to set up an operator: a [client](Self::client) that may also change the cluster's members and settings,
    /// revoke locks and take backups. Under TLS it needs a certificate for `operator.entente`.
    pub fn operator(transport: impl Transport) -> Builder {
        Builder { id: NodeId::operator(0), ..Self::client(transport) }
    }
}

impl Builder {
    fn new(id: NodeId) -> Self {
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
            is_client: false,
            process: None,
            max_clients: views::MAX_CLIENTS,
            token_floor: 0,
            locks: locks::Config::default(),
            coordinator: Default::default(),
            replica: ReplicaSettings::default(),
            victim: Victim::default(),
            detect_deadlocks: true,
        }
    }

    /// The id of the node that it builds. A client draws its real one when it starts.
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

    /// Says what this process is called wherever its locks are [listed](Node::list_locks), in place of
    /// `program[pid]@host`. The first 128 bytes are kept.
    pub fn process_name(self, name: &str) -> Self {
        Self { process: Some(name.into()), ..self }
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
    /// Such a node takes locks and campaigns like any other. It needs no [`data_dir`](Self::data_dir), unless
    /// it is to be [given a vote](Node::add_voter) or keep data. Every member must hear every other, so for
    /// workers that are many, or that come and go, prefer a [client](Node::client).
    pub fn join(self) -> Self {
        Self { joins: true, ..self }
    }

    /// How many clients may have a session at once while this node leads: 16,384 unless set, which is also
    /// the most. The next gets [`Error::TooManyClients`](crate::Error::TooManyClients).
    pub fn max_clients(self, clients: usize) -> Self {
        Self { max_clients: clients, ..self }
    }

    /// Makes every token higher than `floor`, for resources that have seen the tokens of another
    /// system. Set it on every node. It may be up to 2^62.
    pub fn token_floor(self, floor: u64) -> Self {
        Self { token_floor: floor, ..self }
    }

    /// How many released locks this node keeps, to grant them again with no message: 1,024 unless set.
    /// It keeps a name from its second use, and gives it up as soon as another node asks for it.
    pub fn lock_cache(self, names: usize) -> Self {
        Self { locks: self.locks.cache(names), ..self }
    }

    /// How many more grants this node may make to its own waiters once it knows that another node
    /// waits: none unless set. More raises throughput on a contended lock, at the cost of order.
    pub fn pass_over(self, grants: u32) -> Self {
        Self { locks: self.locks.pass_over(grants), ..self }
    }

    /// Which owner on a cycle of locks gets [`Error::Deadlock`](crate::Error::Deadlock): the youngest unless set.
    pub fn deadlock_victim(self, victim: Victim) -> Self {
        Self { victim, ..self }
    }

    /// Whether cycles through this node's [owners](crate::Owner) are found and broken. They are unless set.
    pub fn detect_deadlocks(self, detect_deadlocks: bool) -> Self {
        Self { detect_deadlocks, ..self }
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
