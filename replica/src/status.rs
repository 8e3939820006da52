//! What a replica knows of its group.

use std::collections::BTreeSet;
use std::fmt;

use entente_core::NodeId;
use serde::Serialize;

/// What a replica knows of its group. It prints as one line, which says what stands in the way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether this node keeps a copy. If it doesn't, the rest is what the voter that it goes through last said,
    /// and lists no learners.
    pub has_copy: bool,
    /// The voter that a node with no copy goes through, once one has answered.
    pub through: Option<NodeId>,
    /// Whether the store exists. It begins once all of its first voters have started.
    pub founded: bool,
    /// The leader, unless it is silent. One that has lost its majority may still be named here.
    pub leader: Option<NodeId>,
    /// Whether this node has a vote. One that was wiped has none until it has caught up, and its old storage
    /// has been dropped from the voters.
    pub votes: bool,
    /// The voters, both the old and the new during a change.
    pub voters: BTreeSet<NodeId>,
    /// The nodes that keep a copy and have no vote.
    pub learners: BTreeSet<NodeId>,
    /// The voters that this node should hear and doesn't.
    pub silent: BTreeSet<NodeId>,
    /// The nodes that would found the store with other voters or from another backup, or that are to vote and
    /// have no disk.
    pub dissenting: BTreeSet<NodeId>,
    /// The nodes that hold up a restore, since their wall clocks are over two minutes from this node's.
    pub skewed: BTreeSet<NodeId>,
    /// The revision of this node's copy.
    pub revision: u64,
    /// The size of the data in bytes, counted as [a node's own store](entente_txn::Store::size) counts it.
    pub size: u64,
    /// The size past which commits may not make the data grow.
    pub quota: u64,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |nodes: &BTreeSet<NodeId>| nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ");
        if let Some(voter) = self.through {
            write!(f, "through node {voter}, ")?;
        }
        match self.leader {
            _ if !self.has_copy && self.through.is_none() => {
                f.write_str("this node has no copy, and no voter that has one has answered")?
            }
            _ if !self.founded => f.write_str("it begins once all of its voters have started")?,
            Some(leader) => write!(f, "revision {}, led by node {leader}", self.revision)?,
            None => write!(f, "revision {}, no leader until a majority hears each other", self.revision)?,
        }
        let sets = [
            ("voters", &self.voters),
            ("learners", &self.learners),
            ("no word from", &self.silent),
            ("no disk, other voters or another backup were given to", &self.dissenting),
            (
                "set the wall clocks and restart, since this node's is over two minutes from that of",
                &self.skewed,
            ),
        ];
        let mut sets = sets.into_iter().filter(|(_, nodes)| !nodes.is_empty());
        sets.try_for_each(|(what, nodes)| write!(f, "; {what} {}", list(nodes)))
    }
}
