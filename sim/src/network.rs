//! The simulated network.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use entente_core::NodeId;

use crate::Rng;

/// How the network treats the packets that it lets through.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weather {
    /// How long a packet takes. Packets overtake each other within this range.
    pub delay: RangeInclusive<Duration>,
    /// The share of packets that are lost.
    pub loss: f64,
    /// The share that arrive twice.
    pub repeats: f64,
    /// The share that take up to [`lateness`](Self::lateness) longer.
    pub stragglers: f64,
    /// The most that a straggler is late by.
    pub lateness: Duration,
}

impl Weather {
    /// Every packet arrives once, after exactly `delay`.
    pub fn steady(delay: Duration) -> Self {
        Self { delay: delay..=delay, loss: 0.0, repeats: 0.0, stragglers: 0.0, lateness: Duration::ZERO }
    }

    /// Every packet arrives once, after 0.1 to 2 ms.
    pub fn calm() -> Self {
        Self { delay: Duration::from_micros(100)..=Duration::from_millis(2), ..Self::steady(Duration::ZERO) }
    }

    /// When each copy of one packet arrives.
    pub(crate) fn delays(&self, rng: &mut Rng) -> [Option<Duration>; 2] {
        [!rng.chance(self.loss), rng.chance(self.repeats)].map(|arrives| {
            let late = arrives && rng.chance(self.stragglers);
            arrives.then(|| {
                rng.span(self.delay.clone()) + rng.span(Duration::ZERO..=self.lateness * u32::from(late))
            })
        })
    }
}

/// What stands in the way on one direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Cut,
    Hold,
    HoldOrdered,
}

#[derive(Debug)]
pub(crate) struct Network {
    pub(crate) weather: Weather,
    pub(crate) obstacles: BTreeMap<(NodeId, NodeId), Obstacle>,
    pub(crate) held: BTreeMap<(NodeId, NodeId), Vec<Vec<u8>>>,
}

impl Network {
    /// Whether the packet gets through now. If not, it is kept or dropped.
    pub(crate) fn admit(&mut self, link: (NodeId, NodeId), packet: &[u8], urgent: bool) -> bool {
        match self.obstacles.get(&link) {
            None => return true,
            Some(Obstacle::HoldOrdered) if urgent => return true,
            Some(Obstacle::Cut) => {}
            Some(Obstacle::Hold | Obstacle::HoldOrdered) => {
                self.held.entry(link).or_default().push(packet.to_vec())
            }
        }
        false
    }
}
