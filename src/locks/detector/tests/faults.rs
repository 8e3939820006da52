//! Jobs that take locks in any order, on 2 to 9 nodes, with every algorithm and the whole fault model.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;
use entente_deadlock::{Deadlock, Standing, Victim};
use entente_election::views::{self, Config};
use entente_mutex_algos::locks::{self, Ticket};
use entente_mutex_algos::{Algorithm, Mode};
use entente_sim::{Faults, Happening, Rng, Violation, Workload, demand, seeds, torture};

use super::oracle::{LockRequest, deadlocked};
use super::{Cluster, PERMIT, Stack, TWO_PERMITS, acquire, algorithms, ask, cluster, release};
use crate::locks::detector::Event;

const LEASE: Duration = Config::DEFAULT_LEASE;

struct Job {
    node: NodeId,
    /// `None` for a single request with no owner.
    standing: Option<Standing>,
    wants: Vec<(String, Mode)>,
    asked: usize,
    /// Whether it must start again, which it does when its node is awake.
    must_restart: bool,
}

#[derive(Default)]
struct Users {
    nodes: u64,
    shares: bool,
    /// The chance, at each turn, that a job stops waiting.
    give_up_chance: f64,
    jobs: BTreeMap<u64, Job>,
    requests: Vec<LockRequest>,
    /// Waits that were deadlocked until somebody gave up, which no other node can know of at once.
    excused: BTreeSet<Ticket>,
    serial: u64,
    healed: bool,
    victims: u64,
}

impl Users {
    fn add_job(&mut self, node: NodeId, wants: Vec<(String, Mode)>, work: u64) {
        self.serial += 1;
        let standing = (wants.len() > 1).then(|| Standing::new(self.serial).with_work(work));
        self.jobs.insert(self.serial, Job { node, standing, wants, asked: 0, must_restart: false });
    }

    fn add_random_job(&mut self, node: NodeId, rng: &mut Rng) {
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
        self.add_job(node, wants, rng.number(0..=3));
    }

    /// Removes requests for a reason other than a verdict.
    fn withdraw(&mut self, which: impl Fn(&LockRequest) -> bool) -> Vec<LockRequest> {
        let stuck = deadlocked(&self.requests);
        if self.requests.iter().any(|request| which(request) && stuck.iter().any(|it| it.job == request.job))
        {
            self.excused.extend(stuck.iter().map(|request| request.ticket));
        }
        self.requests.extract_if(.., |request| which(request)).collect()
    }

    fn take_turn(&mut self, sim: &mut Cluster, id: u64) {
        let waits = self.requests.iter().filter(|request| request.job == id && !request.held).count();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| sim.is_awake(job.node)) else { return };
        let node = job.node;
        let done = waits == 0 && job.asked == job.wants.len() && !job.must_restart;
        if done || job.must_restart || (waits > 0 && sim.rng().chance(self.give_up_chance)) {
            (job.asked, job.must_restart) = (0, false);
            // Everything is released in one turn, so no grant can arrive for a withdrawn request.
            for request in self.withdraw(|request| request.job == id).into_iter().rev() {
                release(sim, node, request.name, request.ticket);
            }
            if done {
                self.jobs.remove(&id);
            }
            if done && !self.healed {
                self.add_random_job(node, sim.rng());
            }
        } else if let Some((name, mode)) = job.wants.get(job.asked)
            // Now and then it waits for two things at once.
            && (waits == 0 || (!self.healed && sim.rng().chance(0.02)))
        {
            (job.asked, self.serial) = (job.asked + 1, self.serial + 1);
            let (ticket, mode) = (Ticket(self.serial), *mode);
            let acquire = acquire(name, ticket, mode);
            self.requests.push(LockRequest {
                job: id,
                node,
                ticket,
                name: acquire.name.clone(),
                mode,
                held: false,
            });
            ask(sim, node, acquire, job.standing);
        }
    }

    fn check_verdict(&mut self, ticket: Ticket, cycle: &Deadlock) -> Result<(), Violation> {
        let stuck = deadlocked(&self.requests);
        let is_real = stuck.iter().any(|request| request.ticket == ticket)
            && cycle.waits().iter().all(|wait| {
                stuck.iter().any(|it| {
                    let owned = self.jobs[&it.job].standing.is_some();
                    (Some(it.node), it.name.as_str()) == (wait.node, &*wait.resource)
                        && (!owned || wait.owner == format!("owner {}", it.job))
                })
            });
        demand!(is_real || self.excused.contains(&ticket), "a victim without a cycle: {cycle}");
        self.victims += 1;
        let Some(victim) = self.requests.extract_if(.., |request| request.ticket == ticket).next() else {
            return Ok(());
        };
        let job = self.jobs.get_mut(&victim.job).expect("a request has a job");
        job.standing.as_mut().ok_or(Violation::new("a request with no owner was aborted"))?.aborts += 1;
        job.must_restart = true;
        Ok(())
    }
}

impl Workload<Stack> for Users {
    /// One job moves at a time, so that all that it causes is observed before the next.
    fn act(&mut self, sim: &mut Cluster) -> Duration {
        let mut ids: Vec<u64> = self.jobs.keys().copied().collect();
        if sim.rng().chance(0.8) {
            ids.retain(|id| self.requests.iter().all(|request| request.job != *id || request.held));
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
                self.withdraw(|request| request.node == node);
                self.jobs.values_mut().for_each(|job| job.must_restart |= job.node == node);
            }
            Happening::Event(views::Event::Lapsed) => drop(self.withdraw(|it| it.node == node && it.held)),
            Happening::Event(views::Event::Service(Event::Locks(locks::Event::Granted(ticket, _)))) => {
                self.requests.iter_mut().for_each(|request| request.held |= request.ticket == ticket);
            }
            Happening::Event(views::Event::Service(Event::Deadlock(ticket, cycle))) => {
                self.check_verdict(ticket, &cycle)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn healed(&mut self, _: &mut Cluster) {
        (self.healed, self.give_up_chance) = (true, 0.0);
    }

    fn unfinished(&mut self, sim: &Cluster) -> Option<String> {
        let mut detectors = sim.ids().into_iter().filter_map(|id| Some(sim.protocol(id)?.service()));
        let idle = detectors.all(|it| it.probes.is_idle() && it.in_grace.is_empty() && it.waits.is_empty());
        (!self.jobs.is_empty() || !idle).then(|| format!("idle: {idle}, requests: {:?}", self.requests))
    }
}

/// Returns the number of victims. Every other seed has the algorithm that has shared locks and permits.
fn run(seed: u64) -> Result<u64, Violation> {
    let mut rng = Rng::new(!seed);
    let nth = if seed.is_multiple_of(2) { 0 } else { (seed / 2) as usize % algorithms().len() };
    let (algorithm, nodes) = (algorithms().nth(nth).unwrap(), rng.number(2..=9));
    let (shares, give_up_chance) = (algorithm.shares(), rng.pick(&[0.0, 0.0, 0.1]));
    let mut users = Users { nodes, shares, give_up_chance, ..Users::default() };
    for at in 0..nodes {
        let ring = [at, (at + 1) % nodes].map(|resource| (resource.to_string(), Mode::EXCLUSIVE));
        users.add_job(NodeId(at + 1), ring.into(), 0);
        users.add_random_job(NodeId(at + 1), &mut rng);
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
