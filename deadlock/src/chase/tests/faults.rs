//! Random jobs on 2 to 9 nodes under the whole fault model, which begin with a cycle through every node.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_sim::{Faults, Happening, Rng, Sim, Violation, Workload, demand, seeds, torture};

use super::world::{ALL, NodeHost, Owner, Style, Want, World};
use crate::chase::{EdgeChasing, Probes, Request, Verdict};
use crate::{Standing, Victim};

const PERIOD: Duration = Duration::from_millis(100);
const STYLES: [Style; 2] = [Style::Locks, Style::Transactions];

type Cluster = Sim<EdgeChasing<NodeHost>>;

struct Job {
    /// Each step asks for one or two resources, once the step before it has been granted everything.
    steps: Vec<Vec<Want>>,
    next: usize,
    standing: Standing,
    /// Whether it keeps its locks for a long time once it has them all.
    slow: bool,
}

struct Users {
    world: Rc<RefCell<World>>,
    jobs: BTreeMap<Owner, Job>,
    /// The `Blocked` requests that each node gets once it is awake.
    blocked: BTreeSet<(NodeId, Owner)>,
    /// Waits that were deadlocked until an owner gave up, which no node can know of at once.
    excused: BTreeSet<u64>,
    /// The chance, at each turn, that a waiting owner gives up. The members change a tenth as often.
    give_up_chance: f64,
    healed: bool,
    victims: u64,
}

impl Users {
    fn random_job(&self, rng: &mut Rng, born: u64) -> Job {
        let nodes = self.world.borrow().nodes;
        let mut resources: Vec<u64> = (0..nodes + 2).collect();
        rng.shuffle(&mut resources);
        let mut steps: Vec<Vec<Want>> = Vec::new();
        for &resource in &resources[..rng.number(2..=4) as usize] {
            let units =
                if resource < nodes { rng.pick(&[1, ALL, ALL]) } else { rng.number(1..=2) * (ALL / 3) };
            match steps.last_mut() {
                Some(step) if step.len() == 1 && rng.chance(0.1) => step.push((resource, units)),
                _ => steps.push(vec![(resource, units)]),
            }
        }
        Job {
            steps,
            next: 0,
            standing: Standing::new(born).with_work(rng.number(0..=3)),
            slow: rng.chance(0.05),
        }
    }

    fn note_blocked(&mut self, owner: Owner) {
        let world = self.world.borrow();
        let requests = world.requests.iter().filter(|request| request.owner == owner);
        if requests.clone().any(|request| request.held) {
            self.blocked
                .extend(requests.filter(|request| !request.held).map(|request| (request.node, owner)));
        }
    }

    fn excuse_if_deadlocked(&mut self, owner: Owner) {
        let world = self.world.borrow();
        let deadlocked = world.deadlocked();
        if deadlocked.iter().any(|request| request.owner == owner) {
            self.excused.extend(deadlocked.iter().map(|request| request.id));
        }
    }

    /// Releases everything, and starts the job again.
    fn restart(&mut self, owner: Owner) {
        self.world.borrow_mut().requests.retain(|request| request.owner != owner);
        self.jobs.entry(owner).and_modify(|job| job.next = 0);
    }

    fn advance(&mut self, sim: &mut Cluster, owner: Owner) {
        let Some(job) = self.jobs.get_mut(&owner) else { return };
        if let Some(step) = job.steps.get(job.next) {
            job.next += 1;
            step.iter()
                .for_each(|&(on, units)| _ = self.world.borrow_mut().ask(owner, on, units, job.standing));
            return self.note_blocked(owner);
        }
        if job.slow && sim.rng().chance(0.98) {
            return;
        }
        self.restart(owner);
        self.jobs.remove(&owner);
        if !self.healed {
            let born = sim.now().as_micros() as u64;
            self.jobs.insert(owner, self.random_job(sim.rng(), born));
        }
    }

    fn check_verdict(&mut self, verdict: &Verdict<Owner, Want>) -> Result<(), Violation> {
        let (world, victim) = (self.world.borrow(), *verdict.deadlock.victim());
        let (deadlocked, waits) = (world.deadlocked(), verdict.deadlock.waits());
        let on_cycle = waits.iter().all(|wait| {
            let same = (wait.owner, wait.resource.0, wait.node);
            deadlocked.iter().any(|request| (request.owner, request.resource, Some(request.node)) == same)
        });
        demand!(on_cycle || self.excused.contains(&verdict.wait), "a victim without a cycle: {verdict:?}");
        let others = world.requests.iter().any(|s| s.owner == victim && !s.held && s.id != verdict.wait);
        drop(world);
        if others {
            self.excuse_if_deadlocked(victim);
        }
        self.restart(victim);
        self.jobs.entry(victim).and_modify(|job| job.standing.aborts += 1);
        self.victims += 1;
        Ok(())
    }
}

impl Workload<EdgeChasing<NodeHost>> for Users {
    fn act(&mut self, sim: &mut Cluster) -> Duration {
        let unserved: Vec<u64> =
            self.world.borrow().unserved(|_| true).iter().map(|request| request.id).collect();
        let mut granted = Vec::new();
        for request in
            self.world.borrow_mut().requests.iter_mut().filter(|s| !s.held && !unserved.contains(&s.id))
        {
            request.held = sim.is_awake(request.node) && sim.rng().chance(0.5);
            granted.extend(request.held.then_some(request.owner));
        }
        granted.into_iter().for_each(|owner| self.note_blocked(owner));

        for owner in self.jobs.keys().copied().collect::<Vec<_>>() {
            let waits =
                self.world.borrow().requests.iter().any(|request| request.owner == owner && !request.held);
            if waits && sim.rng().chance(self.give_up_chance) {
                self.excuse_if_deadlocked(owner);
                self.restart(owner);
            } else if !waits && sim.is_awake(owner.0) && sim.rng().chance(0.5) {
                self.advance(sim, owner);
            }
        }
        for node in sim.ids() {
            if sim.is_awake(node) && sim.rng().chance(self.give_up_chance / 10.0) {
                let (mut members, whole) = (sim.ids(), sim.rng().chance(0.7));
                members.retain(|&member| whole || member == node || sim.rng().chance(0.7));
                sim.request(node, Request::Members(members));
            }
        }
        while let Some(&(node, owner)) = self.blocked.iter().find(|(node, _)| sim.is_awake(*node)) {
            self.blocked.remove(&(node, owner));
            sim.request(node, Request::Blocked(owner));
        }
        sim.rng().span(Duration::from_micros(200)..=PERIOD / 20)
    }

    fn observe(
        &mut self,
        sim: &mut Cluster,
        node: NodeId,
        happening: Happening<Verdict<Owner, Want>>,
    ) -> Result<(), Violation> {
        match happening {
            Happening::Started if sim.is_awake(node) => sim.request(node, Request::Members(sim.ids())),
            Happening::Crashed => {
                let requests = self.world.borrow().requests.clone();
                for request in
                    requests.iter().filter(|request| request.node == node || request.owner.0 == node)
                {
                    self.excuse_if_deadlocked(request.owner);
                    self.restart(request.owner);
                }
            }
            Happening::Event(verdict) => self.check_verdict(&verdict)?,
            _ => {}
        }
        Ok(())
    }

    fn may_wipe(&self, _: NodeId) -> bool {
        true
    }

    fn healed(&mut self, sim: &mut Cluster) {
        (self.healed, self.give_up_chance) = (true, 0.0);
        sim.ids().into_iter().for_each(|node| sim.request(node, Request::Members(sim.ids())));
    }

    fn unfinished(&mut self, sim: &Cluster) -> Option<String> {
        let idle = sim.ids().into_iter().all(|id| sim.protocol(id).is_some_and(|node| node.probes.is_idle()));
        let world = self.world.borrow();
        (!self.jobs.is_empty() || !idle)
            .then(|| format!("idle: {idle}, deadlocked: {:?}", world.deadlocked()))
    }
}

/// Returns the number of victims.
fn run(seed: u64) -> Result<u64, Violation> {
    let (nodes, style) = (2 + seed % 8, STYLES[(seed / 8 % 2) as usize]);
    let victim = [Victim::Youngest, Victim::LeastWork][(seed / 16 % 2) as usize];
    let world = World::new(style, nodes);
    let mut sim = Sim::new(seed, 1..=nodes, {
        let world = world.clone();
        move |id| EdgeChasing::new(Probes::new(victim).period(PERIOD), NodeHost(id, world.clone()))
    });
    let give_up_chance = sim.rng().pick(&[0.0, 0.01, 0.1]);
    let (jobs, blocked, excused) = Default::default();
    let mut users = Users { world, jobs, blocked, excused, give_up_chance, healed: false, victims: 0 };
    for n in 0..nodes {
        let steps = vec![vec![(n, ALL)], vec![((n + 1) % nodes, ALL)]];
        users
            .jobs
            .insert((NodeId(n + 1), 0), Job { steps, next: 0, standing: Standing::new(0), slow: false });
        users.advance(&mut sim, (NodeId(n + 1), 0));
        users.jobs.insert((NodeId(n + 1), 1), users.random_job(sim.rng(), 1));
    }
    let mut faults = Faults::all(PERIOD);
    faults.patience *= 10;
    torture(&mut sim, &mut users, &faults).map(|()| users.victims)
}

#[test]
fn every_cycle_is_broken_and_no_victim_is_chosen_without_one() {
    seeds(32, |seed| run(seed).map(drop));
}

#[test]
fn the_jobs_do_deadlock() {
    let victims: Vec<u64> = (0..4).map(|seed| run(seed).unwrap()).collect();
    assert!(victims.iter().sum::<u64>() > 50, "{victims:?}");
}
