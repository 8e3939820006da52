//! Lamport's logical clock.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::NodeId;

/// A logical time with the node's id to break ties, so timestamps are unique and totally ordered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp {
    /// The logical time, which is compared first.
    pub time: u64,
    /// The node whose clock it came from.
    pub node: NodeId,
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.time, self.node)
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A counter that orders events by cause: if one happened before another, its timestamp is lower.
///
/// ```
/// use entente_core::{LamportClock, NodeId};
///
/// let (mut a, mut b) = (LamportClock::new(NodeId(2)), LamportClock::new(NodeId(1)));
/// let sent = a.tick();
/// b.observe(sent.time);
/// assert!(b.tick() > sent);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LamportClock(Timestamp);

impl LamportClock {
    /// A clock at time zero.
    pub const fn new(node: NodeId) -> Self {
        Self(Timestamp { time: 0, node })
    }

    /// Stamps a local event, later than all that this clock has stamped or observed.
    ///
    /// The time stops at `u64::MAX`, which no run reaches by counting.
    #[inline]
    pub fn tick(&mut self) -> Timestamp {
        self.0.time = self.0.time.saturating_add(1);
        self.0
    }

    /// Takes note of the time on a message.
    #[inline]
    pub fn observe(&mut self, time: u64) {
        self.0.time = self.0.time.max(time);
    }

    /// The latest time stamped or observed.
    pub const fn time(&self) -> u64 {
        self.0.time
    }
}
