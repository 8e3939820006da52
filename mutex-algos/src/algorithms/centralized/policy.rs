//! The order in which a coordinator grants waiting requests.

use std::cmp::Reverse;
use std::time::Duration;

use entente_core::{NodeId, Time, Timestamp};

use crate::Mode;

/// The order in which a coordinator grants.
///
/// It orders nodes. Each node asks for its own waiters one at a time, in their order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(unpredictable_function_pointer_comparisons, reason = "only a model checker compares policies")]
pub enum Policy {
    /// First come to the coordinator, first served.
    #[default]
    Arrival,
    /// The highest priority first. A request gains one level each time that it has waited for
    /// this duration, so none starves.
    Priority(Duration),
    /// The lowest Lamport timestamp first, among the requests that have arrived.
    Timestamp,
    /// The index that this function picks from the queue, which is in order of arrival and not empty,
    /// given the coordinator's time. It is part of the protocol: it must be quick, must not block or
    /// panic, and nothing else keeps a request from starving. An index out of range means the first.
    Custom(fn(&[Waiting], Time) -> usize),
}

/// A request in a coordinator's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Waiting {
    /// Who asked, and at which Lamport time.
    pub asked: Timestamp,
    /// The mode that it asked for.
    pub mode: Mode,
    /// Its priority.
    pub priority: u8,
    /// When it reached the coordinator.
    pub arrived: Time,
}

impl Waiting {
    /// The node that asked.
    pub fn node(&self) -> NodeId {
        self.asked.node
    }
}

impl Policy {
    #[inline]
    pub(super) fn choose(self, queue: &[Waiting], now: Time) -> Option<usize> {
        let mut places = 0..queue.len();
        match self {
            Self::Arrival => places.next(),
            Self::Timestamp => places.min_by_key(|at| queue[*at].asked),
            Self::Priority(ageing) => places.min_by_key(|at| {
                let gained = (now - queue[*at].arrived).as_nanos() / ageing.as_nanos().max(1);
                Reverse(u128::from(queue[*at].priority) + gained)
            }),
            Self::Custom(pick) => places
                .next()
                .map(|first| Some(pick(queue, now)).filter(|at| *at < queue.len()).unwrap_or(first)),
        }
    }
}
