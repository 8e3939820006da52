//! Who is who: nodes and their successive incarnations.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The name of one copy of a service. It outlasts restarts and changes of address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The top 16 bits of every client's id. No member may have an id that begins so.
    const CLIENT_PREFIX: u64 = 0xC11E;
    /// The next bit, which is set in an operator's id.
    const OPERATOR: u64 = 1 << 47;

    /// Stands for a member whose id isn't known yet, such as whoever is at an address that a client was given.
    /// No member can have it, since it has the form of a client's id.
    pub const UNKNOWN: Self = Self(Self::CLIENT_PREFIX << 48 | u64::MAX >> 16);

    /// The id of a client, made from the low 47 bits of a random number.
    pub const fn client(random: u64) -> Self {
        Self(Self::CLIENT_PREFIX << 48 | random & (Self::OPERATOR - 1))
    }

    /// The id of an operator: a client that may change the cluster, revoke locks and take backups.
    pub const fn operator(random: u64) -> Self {
        Self(Self::client(random >> 18).0 | Self::OPERATOR)
    }

    /// Whether it is an [operator's](Self::operator). A transport that checks who its peers are must allow such an id
    /// only to those who are operators.
    pub const fn is_operator(self) -> bool {
        self.is_client() && self.0 & Self::OPERATOR != 0 && self.0 != Self::UNKNOWN.0
    }

    /// Whether it is a member's or an operator's, and so may change the cluster, revoke locks and take backups.
    pub const fn may_operate(self) -> bool {
        !self.is_client() || self.is_operator()
    }

    /// Whether it is a client's: a process with no vote, port or disk, which draws a new id at each start.
    pub const fn is_client(self) -> bool {
        self.0 >> 48 == Self::CLIENT_PREFIX
    }
}

impl From<u64> for NodeId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl FromStr for NodeId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0)
    }
}

/// One run of a node, from a start to the next crash or shutdown.
///
/// It is drawn at random, since a counter would repeat once the node's storage is wiped. So the
/// order of two incarnations says nothing of which came first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation(#[serde(with = "postcard::fixint::le")] pub u64);

impl fmt::Debug for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:x}", self.0)
    }
}

/// A node in one of its incarnations.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Member {
    /// The node.
    pub id: NodeId,
    /// The incarnation.
    pub incarnation: Incarnation,
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.id, self.incarnation)
    }
}
