//! All that a mutual exclusion algorithm promises, checked in one call.

use entente_core::NodeId;
use entente_election::views::{Config, Views};
use entente_election::{AnyElection, Election};
use entente_mutex_algos::{Algorithm, Locks, internal, locks};

use super::harness::{Harness, LEASE};
use super::{Clients, Tally};
use crate::{Faults, Rng, Sim, Violation, seeds, torture};

const MOST_NODES: u64 = 9;

/// The conformance suite for a mutual exclusion algorithm, or for an election.
///
/// Each seed puts random clients through the whole fault model, with caching and the other
/// settings drawn from the seed. On the cluster that comes out of that, it checks that:
///
/// - idle locks send nothing;
/// - waiters enter in the promised [`Order`];
/// - a waiting node is passed over no more often than the settings allow;
/// - a request of low priority is served while all other nodes keep asking;
/// - shared holds and permits stand together, or are refused as unsupported;
/// - when a node dies, what it held comes back, and survivors keep what they hold.
///
/// Any 9 seeds in a row have 1 to 9 nodes, and any 27 have each size under each election.
///
/// ```
/// use entente_mutex_algos::algorithms::Lamport;
/// use entente_sim::locks::{Order, Suite};
///
/// Suite::new(Lamport::new()).order(Order::Timestamp).check(3);
/// ```
#[derive(Clone, Debug)]
#[must_use = "a suite does nothing until it is run"]
pub struct Suite<A, E = AnyElection> {
    algorithm: A,
    elections: Vec<E>,
    order: Order,
}

/// The order in which an algorithm promises to let in the nodes that wait behind a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// None in particular.
    Any,
    /// That of asking, where each request has arrived before the next is made.
    Arrival,
    /// That of the requests' Lamport timestamps, however they cross on the way.
    Timestamp,
    /// The highest priority first, where priorities are 30 levels apart and are asked for together.
    Priority,
    /// That of the nodes' ids, starting after the holder.
    Ring,
}

/// What a run that passed came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Passed {
    /// How much happened under faults.
    pub tally: Tally,
    /// The run's [fingerprint](Sim::fingerprint).
    pub fingerprint: u64,
}

impl<A> Suite<A> {
    /// For `algorithm` under every election that ships, with no order promised.
    pub fn new(algorithm: A) -> Self {
        let elections = AnyElection::NAMES.iter().flat_map(|name| name.parse()).collect();
        Self { algorithm, elections, order: Order::Any }
    }
}

impl<A: Algorithm + Clone + 'static, E: Election + Clone + 'static> Suite<A, E> {
    /// Demands this order.
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Runs under this election alone.
    pub fn under<F>(self, election: F) -> Suite<A, F> {
        Suite { algorithm: self.algorithm, elections: vec![election], order: self.order }
    }

    /// Runs `count` [seeds].
    ///
    /// # Panics
    /// At the first broken promise, saying how to replay it.
    pub fn check(&self, count: u64) {
        seeds(count, |seed| self.run(seed).map(drop));
    }

    /// Runs one seed.
    pub fn run(&self, seed: u64) -> Result<Passed, Violation> {
        let nodes = 1 + seed % MOST_NODES;
        let election = &self.elections[((nodes + seed / MOST_NODES) % self.elections.len() as u64) as usize];
        self.run_with(seed, nodes, election.clone()).map_err(|violation| {
            let (algorithm, election) = (self.algorithm.name(), election.name());
            Violation::new(format!("{algorithm} under {election}, on {nodes} nodes: {violation}"))
        })
    }

    fn run_with(&self, seed: u64, nodes: u64, election: E) -> Result<Passed, Violation> {
        // The name goes in so that each algorithm meets faults of its own.
        let name = self.algorithm.name().bytes();
        let mut rng = Rng::new(name.fold(seed, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into())));
        let (preempt, pass_over) = (rng.chance(0.2), rng.pick(&[0, 0, 3]));
        let locks = locks::Config::default()
            .cache(rng.pick(&[0, 2, 1024]))
            .linger(rng.pick(&[0, 2, 1024]))
            .pass_over(pass_over);
        let locks = internal::with_epoch_length(locks, rng.pick(&[100, u64::MAX, u64::MAX]));
        let algorithm = self.algorithm.clone();
        let mut sim = Sim::new(rng.number(0..=u64::MAX), 1..=nodes, move |_| {
            let config = Config::new((1..=nodes).map(NodeId)).preempt(preempt).rank(rng.number(0..=1));
            Views::new(config, election.clone(), Locks::new(algorithm.clone(), locks))
        });
        let mut clients = Clients::new(nodes as usize, LEASE);
        torture(&mut sim, &mut clients, &Faults::all(LEASE))?;

        let mut harness = Harness::new(sim, clients.checker().clone());
        harness.is_silent()?;
        harness.keeps_order(self.order)?;
        harness.bounds_passing_over(pass_over)?;
        harness.starves_nobody()?;
        harness.shares_or_refuses(self.algorithm.shares())?;
        harness.outlives_a_holder(self.algorithm.shares())?;
        Ok(Passed { tally: clients.checker().tally(), fingerprint: harness.sim.fingerprint() })
    }
}
