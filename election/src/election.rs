//! What all election algorithms have in common.

use std::time::Duration;

use entente_core::{Never, NodeId, Protocol};
use serde::{Deserialize, Serialize};

/// A protocol that picks a leader.
///
/// It has no failure detector of its own: whoever runs it says when a leader is needed.
pub trait Election: Protocol<Request = Call, Event = Elected, Record = Never> {
    /// The algorithm's name, as users type it.
    fn name(&self) -> &'static str;

    /// A new election with the algorithm of that name, if this type can hold it. Views use it to follow their
    /// cluster's settings.
    fn named(_name: &str) -> Option<Self> {
        None
    }
}

/// A request to an [`Election`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Says who takes part. It comes before the others, and again whenever that changes.
    Electorate(Electorate),
    /// There is no leader: hold an election, in place of any that this node has under way.
    Start,
    /// There is a leader: stop competing.
    Stop,
}

/// The news that a node has won. Each node that learns it emits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Elected(pub NodeId);

/// A node as an election sees it. Candidates are ordered by rank, and then by id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The higher, the more fit to lead.
    pub rank: u64,
    /// The node.
    pub id: NodeId,
    /// Whether it may win. One that may not still supports others, and is told who has won.
    pub stands: bool,
}

impl Candidate {
    /// A node of rank 0 that may win.
    pub fn new(id: impl Into<NodeId>) -> Self {
        Self { rank: 0, id: id.into(), stands: true }
    }

    /// Sets its rank.
    #[must_use]
    pub fn rank(self, rank: u64) -> Self {
        Self { rank, ..self }
    }
}

/// Who takes part in an election, as far as one node knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Electorate {
    /// The nodes in order of id, this one among them. Some may be dead.
    pub nodes: Vec<Candidate>,
    /// How many nodes make a majority.
    pub majority: usize,
    /// How long to wait for an answer before taking a node for dead.
    pub patience: Duration,
}

impl Electorate {
    /// An electorate of `nodes`, of which more than half are a majority. A `patience` of less than a
    /// millisecond counts as one.
    pub fn new(nodes: impl IntoIterator<Item = Candidate>, patience: Duration) -> Self {
        let mut nodes: Vec<Candidate> = nodes.into_iter().collect();
        nodes.sort_by_key(|node| node.id);
        Self { majority: nodes.len() / 2 + 1, nodes, patience: patience.max(Duration::from_millis(1)) }
    }

    /// The node with this id, if it takes part.
    pub fn get(&self, id: NodeId) -> Option<Candidate> {
        self.nodes.binary_search_by_key(&id, |node| node.id).ok().map(|at| self.nodes[at])
    }
}
