//! Size limits, and the settings that may differ from node to node.

use std::time::Duration;

use serde::Serialize;

/// The most that one transaction may send through the log: 4 MiB.
///
/// That is the keys and values that it writes and the keys and range bounds that it read, each with
/// its table's name and a few bytes. A transaction that writes nothing sends nothing.
pub const MAX_TRANSACTION: usize = 4 << 20;

/// The [quota](crate::Builder::quota) of a store unless another is set: 4 GiB.
pub const DEFAULT_QUOTA: u64 = 4 << 30;

/// The longest time that a key can be [given to live](crate::Transaction::expire): 100 years.
pub const MAX_TIME_TO_LIVE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The pause between two slices of long work. It ends the present step, so that heartbeats and requests are
/// handled before the work goes on.
pub(crate) const SLICE_PAUSE: Duration = Duration::from_micros(20);

/// How many bytes `value` takes in postcard.
pub(crate) fn encoded_size(value: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default()).unwrap_or(usize::MAX)
}

/// The settings of one replica. Its peers may have others.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// How long it takes until a silent leader has been replaced.
    pub(crate) failover: Duration,
    /// How long a call waits for a majority.
    pub(crate) timeout: Duration,
    /// Whether the user has set each of those two. If not, a node takes it from its cluster's lease.
    pub(crate) is_failover_set: bool,
    pub(crate) is_timeout_set: bool,
    /// The bytes of memory for the past revisions that watches read.
    pub(crate) history: usize,
    /// The size past which the data may not grow, while this node leads.
    pub(crate) quota: u64,
    /// The size in bytes at which a message, a proposal or a chunk of a snapshot is full.
    pub(crate) chunk: usize,
    /// No snapshot is taken until the entries since the last one take this many bytes of memory.
    pub(crate) compact_at: usize,
    /// How many entries are kept although a snapshot covers them, for followers that are a little behind.
    pub(crate) spare_entries: u64,
    /// How many bytes are handed to the disk at once. It is well within [`entente_core::MAX_RECORD`]. A leader
    /// declines proposals while as many again are waiting.
    pub(crate) max_writing: usize,
    /// About how many keys, revisions or watches one step handles before it [pauses](SLICE_PAUSE).
    pub(crate) slice: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            failover: Duration::from_secs(1),
            timeout: Duration::from_secs(5),
            is_failover_set: false,
            is_timeout_set: false,
            history: 32 << 20,
            quota: DEFAULT_QUOTA,
            chunk: 256 << 10,
            compact_at: 16 << 20,
            spare_entries: 64,
            max_writing: 16 << 20,
            slice: 4096,
        }
    }
}

impl Tuning {
    /// The same with tiny sizes, so that a short test takes many snapshots, each of many chunks.
    pub(crate) fn with_small_limits(self) -> Self {
        Self { chunk: 300, compact_at: 1500, spare_entries: 2, max_writing: 2048, slice: 8, ..self }
    }

    /// The same in a cluster with this lease.
    pub(crate) fn for_lease(self, lease: Duration) -> Self {
        let failover = lease.clamp(Duration::from_millis(250), Duration::from_secs(4));
        let timeout = Duration::from_secs(5).max(4 * failover);
        Self {
            failover: if self.is_failover_set { self.failover } else { failover },
            timeout: if self.is_timeout_set { self.timeout } else { timeout },
            ..self
        }
    }

    /// The most memory that the [spare entries](Self::spare_entries) may take.
    pub(crate) fn spare_bytes(&self) -> usize {
        (self.compact_at / 4).max(4096)
    }

    /// The time between a leader's heartbeats.
    pub(crate) fn heartbeat(&self) -> Duration {
        self.failover / 10
    }
}
