//! Ages from the wall clock, for the replicated store.
//!
//! It compares the ages of transactions from all nodes, which share no logical clock. A wall clock that is off
//! changes only which transaction gives way.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use entente_core::Member;
use entente_core::runtime::Handle;

use crate::TransactionId;

/// Gives ages that rise, and that no other source of its node gives.
#[derive(Debug)]
pub struct WallAges {
    me: Member,
    last_micros: AtomicU64,
    /// The lowest bit of every time.
    source: u64,
}

impl WallAges {
    /// The source for a node's transactions on the replicated store alone.
    pub fn for_replica(me: Member) -> Self {
        Self { me, last_micros: AtomicU64::new(0), source: 0 }
    }

    pub(crate) fn for_coordinator(me: Member) -> Self {
        Self { source: 1, ..Self::for_replica(me) }
    }

    /// The age of a transaction that begins now.
    pub fn next(&self, runtime: &Handle) -> TransactionId {
        let since_1970 = runtime.wall_clock().duration_since(SystemTime::UNIX_EPOCH);
        self.last_micros.fetch_max(since_1970.map_or(0, |it| it.as_micros() as u64), Ordering::Relaxed);
        let micros = self.last_micros.fetch_add(1, Ordering::Relaxed);
        TransactionId { time: micros << 1 | self.source, origin: self.me }
    }
}
