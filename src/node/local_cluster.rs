//! A whole cluster in one process.

use std::fmt;
use std::ops::Deref;

use entente_core::NodeId;
use entente_election::views::MAX_VOTERS;
use entente_io::{LocalNetwork, MemoryStorage};

use super::Node;
use super::builder::Builder;
use crate::error::Error;

/// Nodes in one process, for first tries and for tests. They are the real thing, on an in-process
/// network and on storage in memory, and can be cut off, crashed and restarted.
///
/// It is a slice of nodes, whose ids run from 1: `cluster[0]` is node 1.
///
/// ```
/// use entente::Node;
///
/// let cluster = Node::local_cluster(3)?;
/// let stale = cluster.node(1).lock("ledger")?;
///
/// cluster.isolate([1]);
/// let fresh = cluster.node(2).lock("ledger")?; // about one lease later
/// assert!(!stale.is_valid() && fresh.token() > stale.token());
/// # Ok::<(), entente::Error>(())
/// ```
pub struct LocalCluster {
    nodes: Vec<Node>,
    storages: Vec<MemoryStorage>,
    network: LocalNetwork,
    founders: usize,
    configure: Box<dyn Fn(Builder) -> Builder + Send + Sync>,
}

impl Node {
    /// Starts `size` nodes in this process, with default settings.
    pub fn local_cluster(size: usize) -> Result<LocalCluster, Error> {
        Self::local_cluster_with(size, |builder| builder)
    }

    /// Like [`local_cluster`](Self::local_cluster). Each node's builder, which has its transport and
    /// its storage, goes through `configure` at every start.
    pub fn local_cluster_with(
        size: usize,
        configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> Result<LocalCluster, Error> {
        if !(1..=MAX_VOTERS).contains(&size) {
            return Err(Error::Invalid(format!("a cluster has from 1 to {} nodes", MAX_VOTERS)));
        }
        let mut cluster = LocalCluster {
            nodes: Vec::new(),
            storages: (0..size).map(|_| MemoryStorage::new()).collect(),
            network: LocalNetwork::new(1..=size as u64),
            founders: size,
            configure: Box::new(configure),
        };
        cluster.nodes =
            (0..size).map(|at| cluster.start(at, NodeId(at as u64 + 1))).collect::<Result<_, _>>()?;
        Ok(cluster)
    }
}

impl LocalCluster {
    fn start(&self, at: usize, id: NodeId) -> Result<Node, Error> {
        let builder = Node::builder(id).storage(self.storages[at].clone());
        let others = self.nodes.iter().map(Node::id).filter(|other| *other != id && !other.is_client());
        (self.configure)(match at < self.founders {
            true => builder.transport(self.network.transport(id)),
            false if id.is_operator() => Node::operator(self.network.client().with_peers(others)),
            false if id.is_client() => Node::client(self.network.client().with_peers(others)),
            false => builder.transport(self.network.transport(id).with_peers(others)).join(),
        })
        .start()
    }

    /// Starts one more node, which [joins](Builder::join) with no vote.
    pub fn join(&mut self, id: impl Into<NodeId>) -> Result<&Node, Error> {
        let id = id.into();
        if self.nodes.iter().any(|node| node.id() == id) {
            return Err(Error::Invalid(format!("the cluster has a node {id} already")));
        }
        self.add(id)
    }

    /// Starts a [client](Node::client), which draws its own id.
    pub fn client(&mut self) -> Result<Node, Error> {
        self.add(NodeId::client(0)).cloned()
    }

    /// Starts an [operator](Node::operator).
    pub fn operator(&mut self) -> Result<Node, Error> {
        self.add(NodeId::operator(0)).cloned()
    }

    fn add(&mut self, id: NodeId) -> Result<&Node, Error> {
        let at = self.nodes.len();
        self.storages.resize_with(at + 1, MemoryStorage::new);
        self.nodes.push(self.start(at, id)?);
        Ok(&self.nodes[at])
    }

    fn place(&self, id: NodeId) -> usize {
        self.nodes
            .iter()
            .position(|node| node.id() == id)
            .unwrap_or_else(|| panic!("the cluster has no node {id}"))
    }

    /// The node with this id. Like every method that takes an id, it panics if there is none.
    pub fn node(&self, id: impl Into<NodeId>) -> &Node {
        &self.nodes[self.place(id.into())]
    }

    /// Cuts these nodes off from all the others, until [`heal`](Self::heal).
    pub fn isolate(&self, ids: impl IntoIterator<Item = impl Into<NodeId>>) {
        let side: Vec<NodeId> = ids.into_iter().map(|id| self.node(id).id()).collect();
        self.network.partition(side.clone(), self.nodes.iter().map(Node::id).filter(|id| !side.contains(id)));
    }

    /// Mends every link.
    pub fn heal(&self) {
        self.network.heal();
    }

    /// The network, for finer cuts.
    pub fn network(&self) -> &LocalNetwork {
        &self.network
    }

    /// Stops a node as a power cut would: it tells nobody, and loses what it hadn't synced.
    pub fn crash(&self, id: impl Into<NodeId>) {
        let at = self.place(id.into());
        self.nodes[at].crash(|| self.storages[at].power_cut());
    }

    /// Starts a node again on its storage, after crashing it if it is running. Handles to its last
    /// incarnation stay shut down. A client comes back under a new id.
    pub fn restart(&mut self, id: impl Into<NodeId>) -> Result<&Node, Error> {
        let id = id.into();
        self.crash(id);
        let at = self.place(id);
        self.nodes[at] = self.start(at, id)?;
        Ok(&self.nodes[at])
    }
}

impl Deref for LocalCluster {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        &self.nodes
    }
}

impl fmt::Debug for LocalCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalCluster").field(&self.nodes).finish()
    }
}
