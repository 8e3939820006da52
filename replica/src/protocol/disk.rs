//! Judging this node's disk by how long its writes take.
//!
//! Heartbeats don't wait for the disk, so Raft alone would never replace a leader whose disk hangs.
//!
//! | One write has taken | The disk is | So |
//! |---|---|---|
//! | Half a failover time | Slow | A leader would rather not hand over to this node |
//! | 2 failover times | Overdue | As leader it declines proposals and resigns. It starts no election |
//! | 10 failover times | Hung | The leader stops sending it entries |
//! | 15 failover times | | As leader it hands over even to a node whose disk is slow |

use std::time::Duration;

use entente_core::Time;
use serde::{Deserialize, Serialize};

/// What a node tells the others of its disk, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum DiskHealth {
    Healthy,
    Slow,
    Hung,
}

pub(super) struct DiskMonitor {
    pub(super) failover: Duration,
    /// How long the present write had taken at the last look.
    writing_for: Duration,
    /// Until when the disk counts as slow. It does so for a while after a slow write, since the next may
    /// have only just begun.
    slow_until: Time,
    health: DiskHealth,
}

impl DiskMonitor {
    pub(super) fn new(failover: Duration) -> Self {
        Self { failover, writing_for: Duration::ZERO, slow_until: Time::ZERO, health: DiskHealth::Healthy }
    }

    /// Takes note of how long the present write has taken.
    pub(super) fn observe(&mut self, writing_for: Duration, now: Time) {
        self.writing_for = writing_for;
        if writing_for > self.failover / 2 {
            self.slow_until = now + 2 * self.failover;
        }
        self.health = match () {
            () if writing_for > 10 * self.failover => DiskHealth::Hung,
            () if now < self.slow_until => DiskHealth::Slow,
            () => DiskHealth::Healthy,
        };
    }

    pub(super) fn health(&self) -> DiskHealth {
        self.health
    }

    /// The worst disk that a successor may have, if this node resigns because of its own. A disk that began to
    /// hang together with this one has been reported as hung by the time that a slow one will do.
    pub(super) fn worst_successor(&self) -> DiskHealth {
        if self.writing_for > 15 * self.failover { DiskHealth::Slow } else { DiskHealth::Healthy }
    }

    /// How long the present write has taken, if that is too long for this node to lead.
    pub(super) fn overdue(&self) -> Option<Duration> {
        Some(self.writing_for).filter(|span| *span > 2 * self.failover)
    }
}
