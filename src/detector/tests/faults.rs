//! Jobs that take locks in any order, on 2 to 9 nodes, with every algorithm and the whole fault model.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;
use entente_deadlock::{Deadlock, Standing, Victim};
use entente_election::views::{self, Config};
use entente_mutex_algos::locks::{self, Ticket};
use entente_mutex_algos::{Algorithm, Mode};
use entente_sim::{Faults, Happening, Rng, Violation, Workload, demand, seeds, torture};

use super::oracle::{Stake, deadlocked};
use super::{Cluster, PERMIT, TWO_PERMITS, acquire, algorithms, ask, cluster, release};
use crate::desk::Stack;
use crate::detector::Event;

const LEASE: Duration = Config::DEFAULT_LEASE;

struct Job {
    node: NodeId,
    /// `None` for a single request with no owner.
    standing: Option<Standing>,
    wants: Vec<(String, Mode)>,
    asked: usize,
    /// It has been told to start again, and does so when its node is awake.
    rewinds: bool,
}

#[derive(Default)]
struct Users {
    nodes: u64,
    shares: bool,
    /// The chance, at each turn, that a job stops waiting.
    fickleness: f64,
    jobs: BTreeMap<u64, Job>,
    stakes: Vec<Stake>,
    /// Waits that were deadlocked until somebody gave up, which no other node can know of at once.
    excused: BTreeSet<Ticket>,
    serial: u64,
    healed: bool,
    victims: u64,
}

impl Users {
    fn hire(&mut self, node: NodeId, wants: Vec<(String, Mode)>, work: u64) {
        self.serial += 1;
        let standing = (wants.len() > 1).then(|| Standing::new(self.serial).with_work(work));
        self.jobs.insert(self.serial, Job { node, standing, wants, asked: 0, rewinds: false });
    }

    fn hire_at_random(&mut self, node: NodeId, rng: &mut Rng) {
        let mut resources: Vec<u64> = vec![0, 1, self.nodes - 1, self.nodes, self.nodes + 1];
        resources.dedup();
        rng.shuffle(&mut resources);
        resources.truncate(rng.pick(&[1, 2, 3, 3]));
        let mut mode = |resource| match self.shares {
            false => Mode::EXCLUSIVE,
            true if resource < self.nodes => rng.pick(&[Mode::EXCLUSIVE, Mode::SHARED]),
            true => rng.pick(&[PERMIT, TWO_PERMITS]),
        };
        let wants = resources.into_iter().map(|resource| (resource.to_string(), mode(resource))).collect();
        self.hire(node, wants, rng.number(0..=3));
    }

    /// Removes stakes for a reason other than a verdict.
    fn withdraw(&mut self, which: impl Fn(&Stake) -> bool) -> Vec<Stake> {
        let stuck = deadlocked(&self.stakes);
        if self.stakes.iter().any(|stake| which(stake) && stuck.iter().any(|it| it.job == stake.job)) {
            self.excused.extend(stuck.iter().map(|stake| stake.ticket));
        }
        self.stakes.extract_if(.., |stake| which(stake)).collect()
    }

    fn take_turn(&mut self, sim: &mut Cluster, id: u64) {
        let waits = self.stakes.iter().filter(|stake| stake.job == id && !stake.held).count();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| sim.is_awake(job.node)) else { return };
        let node = job.node;
        let done = waits == 0 && job.asked == job.wants.len() && !job.rewinds;
        if done || job.rewinds || (waits > 0 && sim.rng().chance(self.fickleness)) {
            (job.asked, job.rewinds) = (0, false);
            // In one turn, so it can't be granted anything that it has let go of.
            for stake in self.withdraw(|stake| stake.job == id).into_iter().rev() {
                release(sim, node, stake.name, stake.ticket);
            }
            if done {
                self.jobs.remove(&id);
            }
            if done && !self.healed {
                self.hire_at_random(node, sim.rng());
            }
        } else if let Some((name, mode)) = job.wants.get(job.asked)
            // Now and then it waits for two things at once.
            && (waits == 0 || (!self.healed && sim.rng().chance(0.02)))
        {
            (job.asked, self.serial) = (job.asked + 1, self.serial + 1);
            let (ticket, mode) = (Ticket(self.serial), *mode);
            let acquire = acquire(name, ticket, mode);
            self.stakes.push(Stake { job: id, node, ticket, name: acquire.name.clone(), mode, held: false });
            ask(sim, node, acquire, job.standing);
        }
    }

    fn judge(&mut self, ticket: Ticket, cycle: &Deadlock) -> Result<(), Violation> {
        let stuck = deadlocked(&self.stakes);
        let is_real = stuck.iter().any(|stake| stake.ticket == ticket)
            && cycle.waits().iter().all(|wait| {
                stuck.iter().any(|it| {
                    let owned = self.jobs[&it.job].standing.is_some();
                    (Some(it.node), it.name.as_str()) == (wait.node, &*wait.resource)
                        && (!owned || wait.owner == format!("owner {}", it.job))
                })
            });
        demand!(is_real || self.excused.contains(&ticket), "a victim without a cycle: {cycle}");
        self.victims += 1;
        let Some(victim) = self.stakes.extract_if(.., |stake| stake.ticket == ticket).next() else {
            return Ok(());
        };
        let job = self.jobs.get_mut(&victim.job).expect("a stake has a job");
        job.standing.as_mut().ok_or(Violation::new("a request with no owner was aborted"))?.aborts += 1;
        job.rewinds = true;
        Ok(())
    }
}

impl Workload<Stack> for Users {
    /// One job moves at a time, so that all that it causes is observed before the next.
    fn act(&mut self, sim: &mut Cluster) -> Duration {
        let mut ids: Vec<u64> = self.jobs.keys().copied().collect();
        if sim.rng().chance(0.8) {
            ids.retain(|id| self.stakes.iter().all(|stake| stake.job != *id || stake.held));
        }
        if !ids.is_empty() {
            let id = sim.rng().pick(&ids);
            self.take_turn(sim, id);
        }
        let longest = LEASE / sim.rng().pick(&[2000, 2000, 20]);
        sim.rng().span(Duration::ZERO..=longest)
    }

    fn observe(
        &mut self,
        sim: &mut Cluster,
        node: NodeId,
        happening: Happening<views::Event<Event>>,
    ) -> Result<(), Violation> {
        sim.trace(format_args!("{node}: {happening:?}"));
        match happening {
            Happening::Crashed => {
                self.withdraw(|stake| stake.node == node);
                self.jobs.values_mut().for_each(|job| job.rewinds |= job.node == node);
            }
            Happening::Event(views::Event::Lapsed) => drop(self.withdraw(|it| it.node == node && it.held)),
            Happening::Event(views::Event::Service(Event::Locks(locks::Event::Granted(ticket, _)))) => {
                self.stakes.iter_mut().for_each(|stake| stake.held |= stake.ticket == ticket);
            }
            Happening::Event(views::Event::Service(Event::Deadlock(ticket, cycle))) => {
                self.judge(ticket, &cycle)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn healed(&mut self, _: &mut Cluster) {
        (self.healed, self.fickleness) = (true, 0.0);
    }

    fn unfinished(&mut self, sim: &Cluster) -> Option<String> {
        let mut detectors = sim.ids().into_iter().filter_map(|id| Some(sim.protocol(id)?.service()));
        let idle = detectors.all(|it| it.probes.is_idle() && it.young.is_empty() && it.waits.is_empty());
        (!self.jobs.is_empty() || !idle).then(|| format!("idle: {idle}, stakes: {:?}", self.stakes))
    }
}

/// Returns the number of victims. Every other seed has the algorithm that has shared locks and permits.
fn run(seed: u64) -> Result<u64, Violation> {
    let mut rng = Rng::new(!seed);
    let nth = if seed.is_multiple_of(2) { 0 } else { (seed / 2) as usize % algorithms().len() };
    let (algorithm, nodes) = (algorithms().nth(nth).unwrap(), rng.number(2..=9));
    let (shares, fickleness) = (algorithm.shares(), rng.pick(&[0.0, 0.0, 0.1]));
    let mut users = Users { nodes, shares, fickleness, ..Users::default() };
    for at in 0..nodes {
        let ring = [at, (at + 1) % nodes].map(|resource| (resource.to_string(), Mode::EXCLUSIVE));
        users.hire(NodeId(at + 1), ring.into(), 0);
        users.hire_at_random(NodeId(at + 1), &mut rng);
    }
    let locks = locks::Config::default().cache(rng.pick(&[0, 1024])).pass_over(rng.pick(&[0, 0, 3]));
    let mut sim = cluster(seed, nodes, algorithm, rng.pick(&[Victim::Youngest, Victim::LeastWork]), locks);
    let mut faults = Faults::all(LEASE);
    faults.patience *= 5;
    torture(&mut sim, &mut users, &faults).map(|()| users.victims)
}

#[test]
fn every_cycle_is_broken_and_no_victim_is_chosen_without_one() {
    seeds(28, |seed| run(seed).map(drop));
}

#[test]
fn the_jobs_do_deadlock() {
    let victims: Vec<u64> = (0..8).map(|seed| run(seed).unwrap()).collect();
    assert!(victims.iter().sum::<u64>() > 100, "{victims:?}");
}
