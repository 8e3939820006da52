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

    /// The delay of a packet and that of its duplicate, each `None` if it never arrives.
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
    /// Packets are dropped.
    Cut,
    /// Packets are kept until the link is released.
    Hold,
    /// Packets are kept, but urgent ones such as heartbeats pass.
    HoldOrdered,
}

/// One direction between two nodes: the sender, then the receiver.
pub(crate) type Link = (NodeId, NodeId);

/// Every link between `side` and the rest of `all`, in both directions.
pub(crate) fn links_across(side: &[NodeId], all: &[NodeId]) -> Vec<Link> {
    let rest = all.iter().filter(|id| !side.contains(id));
    rest.flat_map(|&other| side.iter().flat_map(move |&id| [(id, other), (other, id)])).collect()
}

/// The weather, and what stands in the way on each link.
#[derive(Debug)]
pub(crate) struct Network<P = Vec<u8>> {
    pub(crate) weather: Weather,
    obstacles: BTreeMap<Link, Obstacle>,
    held: BTreeMap<Link, Vec<P>>,
}

impl<P> Network<P> {
    /// A network with calm weather and no obstacles.
    pub(crate) fn calm() -> Self {
        Self { weather: Weather::calm(), obstacles: BTreeMap::new(), held: BTreeMap::new() }
    }

    /// Whether the packet gets through now. If not, it is kept or dropped.
    pub(crate) fn admit(
        &mut self,
        link: Link,
        packet: &(impl ToOwned<Owned = P> + ?Sized),
        urgent: bool,
    ) -> bool {
        match self.obstacles.get(&link) {
            None => return true,
            Some(Obstacle::HoldOrdered) if urgent => return true,
            Some(Obstacle::Cut) => {}
            Some(Obstacle::Hold | Obstacle::HoldOrdered) => {
                self.held.entry(link).or_default().push(packet.to_owned())
            }
        }
        false
    }

    pub(crate) fn obstruct(&mut self, link: Link, obstacle: Obstacle) {
        self.obstacles.insert(link, obstacle);
    }

    /// Clears a link, and returns the packets that it held. It returns `None` if the link was clear.
    pub(crate) fn release(&mut self, link: Link) -> Option<Vec<P>> {
        self.obstacles.remove(&link).map(|_| self.held.remove(&link).unwrap_or_default())
    }

    /// The links that have an obstacle.
    pub(crate) fn obstructed(&self) -> Vec<Link> {
        self.obstacles.keys().copied().collect()
    }
}
