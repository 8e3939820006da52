//! Sizes and spans.

use std::time::Duration;

use serde::Serialize;

/// The most that one transaction may send through the log: 4 MiB.
///
/// That is the keys and values that it writes and the keys and range bounds that it read, each with
/// its table's name and a few bytes. A transaction that writes nothing sends nothing.
pub const MAX_TRANSACTION: usize = 4 << 20;

pub(crate) fn encoded_size(value: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default()).unwrap_or(usize::MAX)
}

/// What may differ from node to node. Tests make the sizes tiny.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// How long a leader can be silent before it has been replaced.
    pub(crate) failover: Duration,
    /// How long a call waits for a majority.
    pub(crate) timeout: Duration,
    pub(crate) history: usize,
    /// The size at which a message, a proposal or a piece of a snapshot is full.
    pub(crate) chunk: usize,
    /// The log takes this much memory, and as much disk as the last snapshot, before the next is taken.
    pub(crate) compact_at: usize,
    /// The entries that are kept past a snapshot, for followers that are only a little behind.
    pub(crate) spare_entries: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            failover: Duration::from_secs(1),
            timeout: Duration::from_secs(5),
            history: 32 << 20,
            chunk: 256 << 10,
            compact_at: 16 << 20,
            spare_entries: 64,
        }
    }
}

impl Tuning {
    pub(crate) fn heartbeat(&self) -> Duration {
        self.failover / 10
    }
}
