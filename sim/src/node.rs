//! One simulated machine: its disk, its clock, and the process that runs on it.

use std::time::Duration;

use entente_core::{Batch, Driver, Log, Protocol, Time};
use entente_io::{FileStorage, SimulatedDisk};

/// A clock that runs a little fast or slow, from an origin of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DriftingClock {
    pub(crate) origin: u64,
    /// Its nanoseconds in a million true ones.
    pub(crate) rate: u64,
}

impl DriftingClock {
    pub(crate) fn read(self, at: Duration) -> Time {
        Time::from_nanos(self.origin + (at.as_nanos() * u128::from(self.rate) / 1_000_000) as u64)
    }

    /// The first true time at which it reads `time` or more.
    pub(crate) fn reaches(self, time: Time) -> Duration {
        let nanos =
            (u128::from(time.as_nanos().saturating_sub(self.origin)) * 1_000_000).div_ceil(self.rate.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

pub(crate) struct Node<P: Protocol> {
    pub(crate) disk: SimulatedDisk,
    pub(crate) clock: DriftingClock,
    /// Until this true time, no write completes.
    pub(crate) disk_stalled: Duration,
    pub(crate) process: Option<Process<P>>,
}

pub(crate) struct Process<P: Protocol> {
    pub(crate) driver: Driver<P>,
    pub(crate) log: Box<dyn Log>,
    pub(crate) _storage: FileStorage,
    pub(crate) writing: Option<Batch>,
    /// The true time of the tick that is scheduled.
    pub(crate) tick_at: Option<Duration>,
    /// While it is paused: what has come due for it meanwhile.
    pub(crate) paused: Option<Vec<Due>>,
}

/// Something that is to happen to a node.
pub(crate) enum Due {
    Packet(entente_core::NodeId, Vec<u8>),
    Tick,
    /// The write of this life is done.
    Written(entente_core::Incarnation),
}
