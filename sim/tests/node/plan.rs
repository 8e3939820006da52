//! What one seed does: the cluster's shape and settings, and which faults it meets.

use std::time::Duration;

use entente::election::AnyElection;
use entente::mutex_algos::AnyAlgorithm;
use entente::{Builder, Concurrency, NodeId};
use entente_sim::Rng;

pub(crate) const LEASE: Duration = Duration::from_secs(1);
/// The id of the first node that joins with no vote.
const FIRST_WORKER: u64 = 10;
/// The id of the first machine that runs a client.
const FIRST_CLIENT: u64 = 101;

/// The plan for one cluster, from its founding to its end.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) founders: u64,
    /// The nodes that join with no vote at the start.
    pub(crate) workers: Vec<(NodeId, Role)>,
    /// The machines that run clients from the start.
    pub(crate) clients: Vec<NodeId>,
    /// Whether each member runs two tasks of a kind at once, which contend with each other too.
    pub(crate) is_busy: bool,
    /// Whether more clients come and go meanwhile.
    pub(crate) has_visitors: bool,
    /// Whether locks are revoked and settings changed meanwhile.
    pub(crate) has_interventions: bool,
    /// Whether the cluster is left idle in the end, for so long that every session closes.
    pub(crate) goes_quiet: bool,
    /// The nodes whose own stores hold rows that are read. They are never wiped or removed.
    pub(crate) data_nodes: Vec<NodeId>,
    pub(crate) settings: Settings,
    /// Whether the random faults begin before the cluster has formed.
    pub(crate) faults_at_founding: bool,
    /// How long the random faults go on.
    pub(crate) fault_span: Duration,
    /// Whether they include crashes.
    pub(crate) crashes: bool,
    /// What the operator does, in order, from when the cluster has formed.
    pub(crate) steps: Vec<Step>,
    /// A single fault that strikes the cluster once it has healed.
    pub(crate) drill: Option<Drill>,
    /// How many keys of each store are in use at a time.
    pub(crate) keys: u32,
    /// Whether those keys move on, so that transactions keep inserting into ranges that others scan.
    pub(crate) keys_move: bool,
    /// The chance that a call to the outside database is lost, until the faults end.
    pub(crate) database_loss: f64,
}

/// What all nodes of a cluster are built with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) replicated: bool,
    pub(crate) concurrency: Concurrency,
    pub(crate) algorithm: &'static str,
    pub(crate) election: &'static str,
    pub(crate) lock_cache: usize,
    /// Whether logs are compacted, and snapshots sent, after a few commits.
    tiny_sizes: bool,
    /// Whether coordinators forget outcomes within seconds.
    pub(crate) forgetful: bool,
    /// Whether the replicated store keeps only a few revisions for watches.
    pub(crate) short_history: bool,
}

/// What a node is in its cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Role {
    pub(crate) votes: bool,
    pub(crate) has_disk: bool,
    /// Whether it is built with the replicated store.
    pub(crate) has_copy: bool,
}

impl Role {
    pub(crate) const CLIENT: Self = Self { votes: false, has_disk: false, has_copy: false };
}

/// Something that the operator does, rightly or by mistake.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    AddVoter(Newcomer),
    ReplaceVoter(Newcomer),
    RemoveVoter,
    WipeVoter,
    /// Starts a worker with another lease and another election, which must take the cluster's.
    JoinWithOtherSettings,
    /// Lets the id that was removed last come back with an empty disk, and gives it a vote.
    Readmit,
    /// Runs a node for a while that the cluster must keep out.
    Start(Intruder),
}

/// The node that is to be given a vote.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Newcomer {
    Fit,
    WithoutCopy,
    WithoutDisk,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Intruder {
    /// A machine of an earlier cluster of the same name, with its directory.
    OldDirectory,
    /// A worker with no disk, under the id of a voter that is down.
    DisklessVoter,
    /// A node under an id that has been removed, with its old directory or an empty one.
    RemovedId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Drill {
    HungDisk,
    FullDisk,
    CutOff,
}

impl Plan {
    /// The plans of one seed. If there are two, the second cluster is founded when the first has ended.
    pub(crate) fn draw(seed: u64) -> Vec<Self> {
        let rng = &mut Rng::new(!seed);
        let settings = Settings::draw(seed, rng);
        if rng.chance(0.8) {
            let founders = rng.pick(&[1, 2, 3, 3, 3, 3, 3, 3, 3, 3, 4, 5, 5]);
            return vec![Self::draw_one(founders, settings, rng)];
        }
        let (mut first, mut second) = (Self::draw_one(3, settings, rng), Self::draw_one(3, settings, rng));
        (first.fault_span, first.drill, second.fault_span) = (2 * LEASE, None, 5 * LEASE);
        (first.goes_quiet, second.clients) = (false, first.clients.clone());
        first.steps.truncate(rng.pick(&[0, 0, 1]));
        second.steps.truncate(1);
        second.steps.extend(vec![Step::Start(Intruder::OldDirectory); rng.pick(&[1, 2])]);
        rng.shuffle(&mut second.steps);
        vec![first, second]
    }

    fn draw_one(founders: u64, settings: Settings, rng: &mut Rng) -> Self {
        let steps = draw_steps(rng);
        let worker = |rng: &mut Rng| {
            let has_copy = settings.replicated && rng.chance(0.6);
            Role { votes: false, has_disk: rng.chance(0.5), has_copy }
        };
        let mut workers: Vec<Role> = (0..rng.pick(&[0, 1, 1, 2])).map(|_| worker(rng)).collect();
        // The operator needs some voters that it may destroy. If that is all of them, a worker holds the data.
        let destroys = steps
            .iter()
            .any(|step| !matches!(step, Step::Start(_) | Step::AddVoter(_) | Step::JoinWithOtherSettings));
        let kept = if destroys { rng.number(0..=founders - 1) } else { founders };
        let holder = Role { votes: false, has_disk: true, has_copy: settings.replicated };
        if kept == 0 && !workers.contains(&holder) {
            workers.push(holder);
        }
        let workers: Vec<_> = (FIRST_WORKER..).map(NodeId).zip(workers).collect();
        let mut data_nodes: Vec<_> = (1..=founders).map(NodeId).collect();
        rng.shuffle(&mut data_nodes);
        data_nodes.truncate(kept as usize);
        data_nodes.extend(workers.iter().filter(|(_, role)| *role == holder).map(|(id, _)| *id));
        Self {
            founders,
            workers,
            clients: (FIRST_CLIENT..).take(rng.pick(&[1, 2, 2, 3, 4])).map(NodeId).collect(),
            is_busy: rng.chance(0.4),
            has_visitors: rng.chance(0.3),
            goes_quiet: rng.chance(0.1),
            data_nodes,
            settings,
            faults_at_founding: rng.chance(0.2),
            fault_span: LEASE * rng.pick(&[0, 6, 8, 8, 13]),
            crashes: rng.chance(0.85),
            steps,
            drill: rng
                .chance(0.3)
                .then(|| rng.pick(&[Drill::HungDisk, Drill::HungDisk, Drill::FullDisk, Drill::CutOff])),
            keys: rng.pick(&[1, 2, 6]),
            keys_move: rng.chance(0.5),
            database_loss: rng.pick(&[0.0, 0.1]),
            has_interventions: rng.chance(0.4),
        }
    }
}

fn draw_steps(rng: &mut Rng) -> Vec<Step> {
    use Step::*;
    let (add, replace) = (AddVoter(Newcomer::Fit), ReplaceVoter(Newcomer::Fit));
    let any = |rng: &mut Rng| {
        let unfit = rng.pick(&[Newcomer::WithoutCopy, Newcomer::WithoutCopy, Newcomer::WithoutDisk]);
        let mistake = rng.pick(&[AddVoter(unfit), ReplaceVoter(unfit)]);
        rng.pick(&[
            add,
            replace,
            mistake,
            WipeVoter,
            WipeVoter,
            Start(Intruder::DisklessVoter),
            JoinWithOtherSettings,
        ])
    };
    match rng.number(0..=19) {
        0..5 => Vec::new(),
        5..7 => vec![replace; rng.pick(&[2, 3])],
        7 => vec![add, add, replace, RemoveVoter, RemoveVoter],
        8 => vec![add, RemoveVoter, Start(Intruder::RemovedId)],
        9 => vec![replace, Start(Intruder::RemovedId)],
        10 => vec![replace, Readmit],
        _ => (0..rng.number(1..=3)).map(|_| any(rng)).collect(),
    }
}

impl Settings {
    fn draw(seed: u64, rng: &mut Rng) -> Self {
        let schedulers = [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];
        Self {
            replicated: rng.chance(0.75),
            concurrency: schedulers[(seed % 3) as usize],
            algorithm: if rng.chance(0.7) { "centralized" } else { rng.pick(AnyAlgorithm::NAMES) },
            election: rng.pick(AnyElection::NAMES),
            lock_cache: rng.pick(&[0, 1024]),
            tiny_sizes: rng.chance(0.7),
            forgetful: rng.chance(0.2),
            short_history: false,
        }
    }

    /// Whether the algorithm has shared locks and semaphores, and serves clients.
    pub(crate) fn is_centralized(self) -> bool {
        self.algorithm == "centralized"
    }

    /// Sets up a member with this role.
    pub(crate) fn apply(self, builder: Builder, role: Role) -> Builder {
        let mut builder = builder
            .lease(LEASE)
            .mutex(self.algorithm.parse::<AnyAlgorithm>().unwrap())
            .election(self.election.parse::<AnyElection>().unwrap())
            .lock_cache(self.lock_cache)
            .concurrency(self.concurrency);
        if self.tiny_sizes {
            builder = builder.store(|store| store.checkpoint_slack(2048));
        }
        if self.forgetful {
            builder = builder.coordinator(|coordinator| coordinator.remember_outcomes(2 * LEASE));
        }
        if role.has_copy && self.short_history {
            builder = builder.replica(|store| store.history(4096));
        }
        match role.has_copy {
            true if self.tiny_sizes => builder.replica(entente::replica::internal::with_small_limits),
            true => builder.replicated(),
            false => builder,
        }
    }
}
