//! The whole fault model, and a crash at every step.

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::NodeId;
use entente_sim::{Faults, Happening, Rng, Violation, Workload, demand, seeds, torture};

use super::clients::Op;
use super::world::{Cluster, Row, World};
use super::{PATIENCE, SCHEDULERS, config};
use crate::TransactionId;
use crate::commit::deadlocks::Transactions;
use crate::commit::protocol::{Config, Event, Flaw, Request};
use crate::commit::{Doubt, Outcome};

/// Random transactions on the stores of all nodes but the last. That one only coordinates, so it may be wiped.
struct Load {
    world: World,
    stores: u64,
    cells: u8,
    /// When all was mended.
    healed: Option<Duration>,
    /// When each open question was last asked, once all is quiet.
    asked: Option<Duration>,
}

impl Load {
    fn plan(&self, rng: &mut Rng) -> Vec<Op> {
        let op = |rng: &mut Rng| {
            let cell = (rng.number(1..=self.stores), rng.number(1..=self.cells.into()) as u8);
            match rng.number(0..=39) {
                0..16 => Op::Update(cell, rng.chance(0.3)),
                16..29 => Op::Read(cell),
                29..33 => Op::Scan(cell.0),
                33..36 => Op::Sign(cell.0),
                36..39 => Op::Database,
                _ => Op::Abort,
            }
        };
        (0..rng.number(1..=4)).map(|_| op(rng)).collect()
    }

    /// An operator who has found out, by other means, what a wiped coordinator had decided.
    fn force(&mut self, sim: &mut Cluster, node: NodeId) {
        let doubts: Vec<_> = sim
            .protocol(node)
            .into_iter()
            .flat_map(|it| it.two_phase.in_doubt(node).chain(it.two_phase.unclaimed(node)))
            .collect();
        for doubt in doubts.into_iter().filter(|doubt| doubt.why == Doubt::NoRecord) {
            let (id, file) = (doubt.id, &self.world.judge.files[&doubt.id]);
            let commit = file.said == Some(Outcome::Committed)
                || self.world.database.get(&id) == Some(&Row::Committed);
            if file.wiped && !self.world.config.shared {
                sim.request(node, Request::Force(id, commit));
            }
        }
    }

    /// Those whose callers were left with "unknown", and have a right to an answer.
    fn open_questions(&self) -> impl Iterator<Item = TransactionId> {
        let files = self.world.judge.files.iter().filter(|_| self.world.config.retention > 100 * PATIENCE);
        let open =
            files.filter(|(_, it)| it.told == Some(Outcome::Unknown) && it.said.is_none() && !it.wiped);
        open.map(|(id, _)| *id)
    }
}

impl Workload<Transactions> for Load {
    fn act(&mut self, sim: &mut Cluster) -> Duration {
        // One chore at a time, so that its happenings are seen, and a fault can strike, before the next.
        if self.world.do_chore(sim) {
            return Duration::ZERO;
        }
        let at = sim.rng().number(0..=self.world.clients.len() as u64 - 1) as usize;
        let client = &self.world.clients[at];
        let (node, wanted) =
            (client.node, client.running.is_none() && !(self.healed.is_some() && client.commits > 0));
        if !sim.is_awake(node) {
        } else if wanted && sim.rng().chance(0.3) {
            let plan = self.plan(sim.rng());
            self.world.begin(sim, at, &plan);
        } else if let Some(healed) = self.healed {
            if sim.now() > healed + 5 * PATIENCE {
                self.force(sim, node);
            }
        } else if sim.rng().chance(0.05) && !self.world.judge.files.is_empty() {
            let files = &self.world.judge.files;
            let unsure = files.iter().filter(|(_, file)| file.said.is_none() || sim.rng().chance(0.02));
            let ids: Vec<_> = unsure.filter(|(_, file)| !file.sites.is_empty()).map(|(id, _)| *id).collect();
            if !ids.is_empty() {
                let id = sim.rng().pick(&ids);
                sim.request(node, Request::Ask(id));
            }
        }
        if self.healed.is_some() && self.asked.is_none_or(|asked| sim.now() > asked + PATIENCE) {
            self.asked = Some(sim.now());
            self.open_questions().for_each(|id| sim.request(1, Request::Ask(id)));
        }
        Duration::from_millis(1)
    }

    fn observe(
        &mut self,
        sim: &mut Cluster,
        node: NodeId,
        happening: Happening<Event>,
    ) -> Result<(), Violation> {
        self.world.on(sim, node, happening)
    }

    fn may_wipe(&self, node: NodeId) -> bool {
        node.0 > self.stores
    }

    fn healed(&mut self, sim: &mut Cluster) {
        (self.healed, self.world.database_loss) = (Some(sim.now()), 0.0);
        self.world.database_delay = Duration::from_millis(2);
        self.world.clients.iter_mut().for_each(|client| client.commits = 0);
    }

    fn unfinished(&mut self, sim: &Cluster) -> Option<String> {
        let starved =
            self.world.clients.iter().find(|client| client.commits == 0 || client.running.is_some());
        let starved = starved.map(|client| format!("a client of node {} has committed nothing", client.node));
        let unanswered = || self.open_questions().next().map(|id| format!("nobody can say how {id} ended"));
        starved.or_else(|| self.world.unsettled(sim)).or_else(unanswered)
    }
}

/// Returns how many transactions took effect, and the run's fingerprint.
fn run(seed: u64, flaw: Option<Flaw>) -> Result<(usize, u64), Violation> {
    let mut rng = Rng::new(!seed);
    let config = Config {
        shared: rng.chance(0.25),
        retention: if rng.chance(0.25) { PATIENCE } else { 1000 * PATIENCE },
        flaw,
        ..config(SCHEDULERS[(seed % 3) as usize])
    };
    let stores = rng.number(1..=4);
    let (mut world, mut sim) = World::new(seed, stores + 1, config);
    (world.database_delay, world.database_loss) =
        (PATIENCE / rng.pick(&[1, 100, 100]), rng.pick(&[0.0, 0.1]));
    for node in (1..=stores + 1).chain([stores + 1, 1]) {
        let client = world.add_client(node);
        world.clients[client].timeout = rng.pick(&[None, None, Some(PATIENCE / 8), Some(2 * PATIENCE)]);
    }
    let mut load = Load { world, stores, cells: rng.pick(&[1, 2, 6]), healed: None, asked: None };
    let mut faults = Faults::all(PATIENCE);
    faults.span = 8 * PATIENCE;
    torture(&mut sim, &mut load, &faults)?;
    Ok((load.world.verdict(&sim)?.len(), sim.fingerprint()))
}

#[test]
fn under_every_fault_transactions_are_atomic_serializable_and_never_left_in_doubt() {
    seeds(45, |seed| run(seed, None).map(drop));
}

#[test]
fn a_seed_replays_exactly_and_commits_plenty() {
    for seed in 0..3 {
        let first = run(seed, None).unwrap();
        assert_eq!(first, run(seed, None).unwrap());
        assert!(first.0 >= 10, "only {} took effect", first.0);
    }
}

#[test]
fn the_simulator_catches_each_planted_bug() {
    use Flaw::*;
    for flaw in [
        DecisionNotForced,
        EmptyLogPresumesAbort,
        RunningIsPresumedAborted,
        DoubtIsGuessed,
        ForgottenMeansAborted,
        ReadersLetGoEarly,
        DelegatesNotAsked,
        NoInquiry,
    ] {
        let caught = (0..2000).find_map(|seed| Some((seed, run(seed, Some(flaw)).err()?.to_string())));
        let (seed, violation) = caught.unwrap_or_else(|| panic!("{flaw:?} went unnoticed"));
        println!("{flaw:?}, seed {seed}: {violation}");
        // One of them stops progress, and the rest break safety.
        assert_eq!(violation.contains("after healing"), flaw == NoInquiry, "{flaw:?}: {violation}");
    }
}

/// Node 1 coordinates `plan`, and `victims` lose power after `steps` steps of it. Returns whether the
/// transaction took effect, or `None` if it was over by then.
fn crash_after(
    config: &Config,
    plan: &[Op],
    victims: &[u64],
    steps: u64,
    returns: bool,
) -> Result<Option<bool>, Violation> {
    let (mut world, mut sim) = World::new(steps, 3, config.clone());
    sim.start_all();
    world.run_for(&mut sim, Duration::ZERO)?;
    let client = world.add_client(1);
    let id = world.begin(&mut sim, client, plan);
    for _ in 0..steps {
        if world.clients[client].running.is_none() && world.unsettled(&sim).is_none() {
            return Ok(None);
        }
        world.step(&mut sim, Duration::MAX)?;
    }
    victims.iter().for_each(|&victim| sim.crash(victim));
    // Now and then for so long that the others notice.
    world.run_for(&mut sim, if steps.is_multiple_of(2) { Duration::ZERO } else { 2 * PATIENCE })?;
    if returns {
        sim.start_all();
    }
    world.run_for(&mut sim, 4 * PATIENCE)?;
    demand!(world.unsettled(&sim).is_none(), "{:?}", world.unsettled(&sim));
    sim.request(2, Request::Ask(id));
    world.run_for(&mut sim, PATIENCE)?;
    let (committed, said) = (world.verdict(&sim)?.contains(&id), world.judge.files[&id].said);
    demand!(!returns || !committed || said.is_some(), "nobody can say that {id} committed");
    Ok(Some(committed))
}

fn crash_at_every_step(config: &Config, plan: &[Op], victims: &[u64], returns: bool) {
    let crash = |steps| {
        let ended = crash_after(config, plan, victims, steps, returns);
        ended.unwrap_or_else(|error| panic!("{config:?}, {plan:?}, {victims:?} after {steps} steps: {error}"))
    };
    let endings: BTreeSet<_> = (0..).map_while(crash).collect();
    assert!(endings.contains(&true), "{plan:?} never committed");
    assert!(endings.contains(&false) || !victims.contains(&1), "{plan:?} never aborted");
}

#[test]
fn a_crash_of_any_nodes_at_any_step_leaves_all_agreed() {
    let [one, two, three] = [1, 2, 3].map(|node| Op::Update((node, 0), false));
    let plans = [&[two, three][..], &[one, two, Op::Read((3, 0))], &[two], &[Op::Sign(2), Op::Database]];
    for (nth, victims) in [&[1][..], &[2], &[3], &[1, 2], &[2, 3], &[1, 2, 3]].into_iter().enumerate() {
        for (mth, plan) in plans.into_iter().enumerate() {
            crash_at_every_step(&config(SCHEDULERS[(nth + mth) % 3]), plan, victims, true);
        }
    }
}

#[test]
fn with_a_shared_log_a_coordinator_that_dies_at_any_step_need_never_return() {
    let config = Config { shared: true, ..config(SCHEDULERS[0]) };
    crash_at_every_step(&config, &[Op::Update((2, 0), false), Op::Sign(3), Op::Database], &[1], false);
}
