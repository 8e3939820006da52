//! The settings of a run, and the run itself.

use std::hash::Hasher;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use entente::Builder;
use entente_core::runtime::simulated;

use super::executor::Executor;
use super::machine::Configure;
use super::world::World;
use super::{Cluster, Inner, Machine, time, trace};
use crate::seeds::catch_panic;
use crate::{Faults, Rng, Violation, demand, seeds};

/// How much simulated time a run without random faults may take, unless another limit is set.
const USUAL_TIME_LIMIT: Duration = Duration::from_secs(600);
/// After this many steps in which no time passes, some task is taken to be spinning.
const MOST_STEPS_AT_ONCE: u64 = 1_000_000;

/// The id of the first machine of [`Simulation::clients`].
const FIRST_CLIENT: u64 = 101;

/// A simulation of `size` real nodes, with ids from 1, and of your own async code on them.
///
/// ```
/// use std::time::Duration;
///
/// entente_sim::cluster(3).check(10, async |cluster| {
///     let stale = cluster.node(1).lock_async("ledger").await?;
///     cluster.partition([1]);
///     let fresh = entente_sim::timeout(Duration::from_secs(5), cluster.node(2).lock_async("ledger")).await??;
///     assert!(!stale.is_valid() && fresh.token() > stale.token());
///     Ok(())
/// });
/// ```
pub fn cluster(size: u64) -> Simulation {
    let configure: Configure = Rc::new(|builder| builder);
    Simulation {
        size,
        clients: 0,
        configure_clients: configure.clone(),
        configure,
        faults: None,
        time_limit: None,
    }
}

/// The settings of a simulated [`cluster`].
#[derive(Clone)]
#[must_use = "a simulation does nothing until it is run"]
pub struct Simulation {
    size: u64,
    clients: u64,
    configure: Configure,
    configure_clients: Configure,
    faults: Option<Faults>,
    time_limit: Option<Duration>,
}

impl Simulation {
    /// Has each member's builder go through `configure` at every start. The builder has its transport, storage
    /// and runtime already, and `Builder::id` says which node it is for.
    pub fn configure(self, configure: impl Fn(Builder) -> Builder + 'static) -> Self {
        let earlier = self.configure;
        Self { configure: Rc::new(move |builder| configure(earlier(builder))), ..self }
    }

    /// Starts this many [clients](Machine::client) too, on machines with ids from 101.
    ///
    /// ```
    /// entente_sim::cluster(3).clients(2).check(3, async |cluster| {
    ///     let old = cluster.node(101).lock_async("ledger").await?;
    ///     cluster.crash(101);
    ///     assert!(cluster.node(102).lock_async("ledger").await?.token() > old.token());
    ///     Ok(())
    /// });
    /// ```
    pub fn clients(self, clients: u64) -> Self {
        Self { clients, ..self }
    }

    /// Like [`configure`](Self::configure), for clients. They learn most settings from their cluster, but not its
    /// name.
    pub fn configure_clients(self, configure: impl Fn(Builder) -> Builder + 'static) -> Self {
        let earlier = self.configure_clients;
        Self { configure_clients: Rc::new(move |builder| configure(earlier(builder))), ..self }
    }

    /// [Injects](Cluster::inject) random faults from the start of each run.
    pub fn faults(self, faults: Faults) -> Self {
        Self { faults: Some(faults), ..self }
    }

    /// How much simulated time a run may take before it counts as stuck. Unless set, that is the span of the
    /// random faults and their time to recover, or ten minutes if there are none.
    pub fn time_limit(self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self }
    }

    /// [Runs](Self::run) `test` for `count` [seeds].
    ///
    /// # Panics
    /// At the first seed that fails, saying how to replay it.
    pub fn check(&self, count: u64, test: impl AsyncFn(Cluster) -> Result<(), Violation> + 'static) {
        let test = Rc::new(test);
        seeds(count, |seed| {
            let test = test.clone();
            self.run(seed, async move |cluster| test(cluster).await).map(drop)
        });
    }

    /// Starts the nodes, and runs `test` with one seed until it returns. It fails if `test` does, if any task
    /// panics or calls [`Cluster::fail`], or if the time limit passes.
    ///
    /// It returns a hash of every packet and its time, which is the same in each run of the seed.
    pub fn run(
        &self,
        seed: u64,
        test: impl AsyncFnOnce(Cluster) -> Result<(), Violation> + 'static,
    ) -> Result<u64, Violation> {
        let world = Arc::new(World::new(Rng::new(seed)));
        let cluster = Cluster(Rc::new(Inner {
            world: world.clone(),
            executor: Executor::new(world.clone()),
            configure: self.configure.clone(),
            configure_clients: self.configure_clients.clone(),
            machines: Default::default(),
            members: Default::default(),
            services: Default::default(),
            outcome: Default::default(),
        }));
        let run = || {
            let outcome = catch_panic(|| self.play(&cluster, test));
            let (end, fingerprint) = (world.now(), world.lock().fingerprint.finish());
            let torn_down = catch_panic(|| {
                cluster.tear_down();
                Ok(())
            });
            let at_end = |violation| Violation::new(format!("at {end:?}: {violation}"));
            outcome.and(torn_down).map(|()| fingerprint).map_err(at_end)
        };
        time::within(&world, || trace::if_asked(|| simulated(run)))
    }

    fn play(
        &self,
        cluster: &Cluster,
        test: impl AsyncFnOnce(Cluster) -> Result<(), Violation> + 'static,
    ) -> Result<(), Violation> {
        (1..=self.size).for_each(|id| cluster.add(id, Machine::founder(1..=self.size)));
        (0..self.clients).for_each(|nth| cluster.add(FIRST_CLIENT + nth, Machine::client()));
        for id in cluster.ids() {
            cluster.start(id).map_err(|error| Violation::new(format!("node {id} did not start: {error}")))?;
        }
        if let Some(faults) = self.faults.clone() {
            let target = cluster.clone();
            cluster.spawn_outside(async move { target.inject(&faults).await });
        }
        let tested = cluster.clone();
        cluster.spawn_outside(async move { tested.finish(test(tested.clone()).await) });

        let under_faults = self.faults.as_ref().map(|faults| faults.span.saturating_add(faults.patience));
        let limit = self.time_limit.or(under_faults).unwrap_or(USUAL_TIME_LIMIT);
        let (mut moment, mut steps) = (Duration::ZERO, 0);
        loop {
            if let Some(outcome) = cluster.0.outcome.take() {
                return outcome;
            }
            let is_in_time = cluster.0.executor.step(limit);
            demand!(is_in_time, "the test has not finished within its time limit\n{}", cluster.status());
            let now = cluster.0.world.now();
            steps = if mem::replace(&mut moment, now) == now { steps + 1 } else { 0 };
            demand!(
                steps < MOST_STEPS_AT_ONCE,
                "time stands still, since some task never waits for it to pass\n{}",
                cluster.status()
            );
        }
    }
}

impl Cluster {
    /// Drops every node and task. Tasks hold clones of the cluster, which would otherwise keep each other alive.
    fn tear_down(&self) {
        self.trace(format_args!("the run is over"));
        drop(self.0.services.take());
        self.ids().into_iter().for_each(|id| self.kill(id));
        self.0.executor.cancel_all();
        drop(self.0.machines.take());
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation")
            .field("size", &self.size)
            .field("clients", &self.clients)
            .field("faults", &self.faults)
            .finish_non_exhaustive()
    }
}
