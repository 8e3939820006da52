//! One simulated machine: its disk, its clock, and the process that runs on it.

use std::time::Duration;

use entente_core::internal::{Batch, Driver};
use entente_core::{Log, Protocol};
use entente_io::{FileStorage, SimulatedDisk};

use crate::clock::DriftingClock;

pub(super) struct SimNode<P: Protocol> {
    pub(super) disk: SimulatedDisk,
    pub(super) clock: DriftingClock,
    /// Until this true time, no write completes.
    pub(super) disk_stalled: Duration,
    pub(super) process: Option<Running<P>>,
}

/// The process that runs on a machine.
pub(super) struct Running<P: Protocol> {
    pub(super) driver: Driver<P>,
    pub(super) log: Box<dyn Log>,
    pub(super) _storage: FileStorage,
    pub(super) writing: Option<Batch>,
    /// The true time of the tick that is scheduled.
    pub(super) tick_at: Option<Duration>,
    /// While it is paused: what has come due for it meanwhile.
    pub(super) paused: Option<Vec<Due>>,
}

/// Something that is to happen to a node.
pub(super) enum Due {
    Packet(entente_core::NodeId, Vec<u8>),
    Tick,
    /// The write that this incarnation began is done.
    Written(entente_core::Incarnation),
}
