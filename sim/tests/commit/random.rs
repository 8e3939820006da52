//! Random transactions under random faults, with a database that loses calls and a coordinator that loses its disk.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use entente::txn::Error;
use entente::txn::commit::Doubt;
use entente::{Builder, Node, Operations, Outcome, TransactionId};
use entente_sim::{Cluster, Faults, Machine, Rng, Violation, demand, now, rng, seeds, sleep, timeout};

use crate::database::{USUAL_DELAY, Work};
use crate::scene::{Op, SCHEDULERS, Scene, TIMEOUT};

/// The voters, whose stores are used.
const STORES: u64 = 3;
/// This node only coordinates, so it may be wiped.
const WORKER: u64 = 4;

/// The choices of one run.
#[derive(Clone, Copy)]
struct Setup {
    shared_log: bool,
    /// Whether outcomes are forgotten within the run.
    forgets: bool,
    stores: u64,
    cells: u8,
}

fn random_plan(Setup { stores, cells, .. }: Setup, rng: &mut Rng) -> Vec<Op> {
    let op = |rng: &mut Rng| {
        let cell = (rng.number(1..=stores), rng.number(1..=cells.into()) as u8);
        match rng.number(0..=39) {
            0..11 => Op::Update(cell),
            11..16 => Op::Claim(cell),
            16..29 => Op::Read(cell),
            29..33 => Op::Scan(cell.0),
            33..36 => Op::Sign(cell.0),
            36..39 => Op::Database,
            _ => Op::Abort,
        }
    };
    (0..rng.number(1..=4)).map(|_| op(rng)).collect()
}

/// Runs one random transaction, retried after conflicts as a user's would be. Returns whether it committed.
async fn transact(scene: &Scene, node: &Node, setup: Setup) -> bool {
    let (plan, last) = (random_plan(setup, &mut rng()), Cell::new(None));
    let limit = rng().pick(&[None, None, Some(TIMEOUT / 8), Some(2 * TIMEOUT)]);
    let body = async |txn: &mut entente::Transaction| {
        txn.set_timeout(limit);
        last.set(Some(txn.id()));
        scene.perform(txn, &plan).await
    };
    let result = node.transact_async(body).await;
    // A node that has failed refuses without running the body.
    last.get().inspect(|id| scene.history.borrow_mut().end(*id, result.clone()));
    result.is_ok()
}

/// Now and then asks any node about a commit, mostly one whose outcome nobody has been told.
async fn ask_around(scene: Scene, until: Duration) {
    let mut rng = rng();
    while now() < until {
        sleep(rng.span(Duration::ZERO..=TIMEOUT / 4)).await;
        let ids: Vec<_> = (scene.history.borrow().attempts.iter())
            .filter(|(_, it)| !it.sites.is_empty() && (it.said.is_none() || rng.chance(0.02)))
            .map(|(id, _)| *id)
            .collect();
        if !ids.is_empty() {
            let (scene, node, id) = (scene.clone(), rng.number(1..=WORKER), rng.pick(&ids));
            scene.cluster.clone().spawn_outside(async move { scene.ask(node, id).await });
        }
    }
}

async fn wipe_the_worker(scene: Scene, within: Duration) {
    sleep(rng().span(Duration::ZERO..=within)).await;
    scene.cluster.wipe(WORKER);
    let mut history = scene.history.borrow_mut();
    history
        .attempts
        .iter_mut()
        .filter(|(id, _)| id.origin.id.0 == WORKER)
        .for_each(|(_, it)| it.wiped = true);
    drop(history);
    drop(scene.cluster.start(WORKER));
}

/// Finds out, as the manual tells an operator to, whether any site has a transaction's writes.
async fn has_committed_anywhere(scene: &Scene, id: TransactionId) -> bool {
    for node in (1..=STORES).map(|node| scene.cluster.node(node)) {
        if node.store().prepared().iter().all(|it| it.attempt.id != id) {
            // A read may wait behind another branch that is in doubt, so the receipt's absence is then not known.
            let read = node.store().read_async(async |txn| txn.get_async("receipts", id.to_string()).await);
            if matches!(timeout(TIMEOUT, read).await, Ok(Ok(Some(_)))) {
                return true;
            }
        }
    }
    scene.database.work(id) == Some(Work::Committed)
        || scene.history.borrow_mut().attempt(id).said == Some(Outcome::Committed)
}

/// Forces the outcomes of the transactions that a wiped coordinator has left in doubt.
async fn operate(scene: Scene) {
    loop {
        sleep(5 * TIMEOUT).await;
        for node in (1..=WORKER).map(|node| scene.cluster.node(node)) {
            let coordinator = node.coordinator();
            for doubt in [coordinator.in_doubt(), coordinator.unclaimed()].concat() {
                if doubt.why == Doubt::NoRecord && scene.history.borrow_mut().attempt(doubt.id).wiped {
                    let outcome = Some(has_committed_anywhere(&scene, doubt.id).await).into();
                    // Each fails unless the branch is of its kind, and is still there.
                    if coordinator.force_outcome_dangerously_async(doubt.id, outcome).await.is_err() {
                        drop(coordinator.force_unclaimed_dangerously_async(doubt.id, outcome).await);
                    }
                }
            }
        }
    }
}

/// Returns how many transactions took effect.
async fn play(cluster: Cluster, seed: u64) -> Result<usize, Violation> {
    let mut rng = rng();
    let (shared_log, forgets) = (seed % 4 == 3, rng.chance(0.25));
    let setup = Setup { shared_log, forgets, stores: rng.number(1..=STORES), cells: rng.pick(&[1, 2, 6]) };
    let scene = Scene::start(cluster, STORES, move |builder: Builder| {
        let retention = if forgets { Duration::from_secs(1) } else { Duration::from_secs(3600) };
        let builder = builder.concurrency(SCHEDULERS[(seed % 3) as usize]).lease(2 * TIMEOUT);
        let builder = builder.store(|store| store.checkpoint_slack(2048));
        let builder = builder.coordinator(|coordinator| coordinator.remember_outcomes(retention));
        if shared_log { builder.replicated() } else { builder }
    });
    let scene = scene.await?;
    scene.add(WORKER, Machine::joiner())?;
    scene.cluster.ready().await;
    scene.database.server().delay = Duration::ZERO..=TIMEOUT / rng.pick(&[1, 100, 100]);
    scene.database.server().loss = rng.pick(&[0.0, 0.1]);

    let faults = Faults::all(TIMEOUT);
    let (end, running) = (now() + faults.span, Rc::new(()));
    for _ in 0..2 {
        let (scene, running) = (scene.clone(), Rc::downgrade(&running));
        scene.cluster.clone().serve(async move |node| {
            let _counted_while_it_runs = running.upgrade();
            while now() < end {
                transact(&scene, &node, setup).await;
                sleep(entente_sim::rng().span(Duration::from_millis(1)..=Duration::from_millis(40))).await;
            }
        });
    }
    scene.cluster.spawn_outside(ask_around(scene.clone(), end));
    if rng.chance(0.5) {
        scene.cluster.spawn_outside(wipe_the_worker(scene.clone(), faults.span - TIMEOUT));
    }
    scene.cluster.inject(&faults).await;
    recover(&scene, setup).await?;
    scene.until("every client has finished", || Rc::strong_count(&running) == 1).await;
    Ok(scene.verdict().await?.len())
}

/// Once the faults are over, every node commits again, and each caller who was told `Unknown` can find out.
async fn recover(scene: &Scene, setup: Setup) -> Result<(), Violation> {
    scene.database.server().delay = USUAL_DELAY;
    scene.database.server().loss = 0.0;
    sleep(2 * TIMEOUT).await;
    (1..=WORKER).try_for_each(|node| scene.cluster.start(node).map(drop))?;
    scene.cluster.ready().await;
    if !setup.shared_log {
        scene.cluster.spawn_outside(operate(scene.clone()));
    }
    scene.settle().await;
    for node in (1..=WORKER).map(|node| scene.cluster.node(node)) {
        while !transact(scene, &node, setup).await {
            sleep(TIMEOUT).await;
        }
    }
    let unknown: Vec<_> = (scene.history.borrow().attempts.iter())
        .filter(|(_, it)| matches!(it.result, Some(Err(Error::Unknown { .. }))) && !it.sites.is_empty())
        .filter(|(_, it)| !it.wiped && !setup.forgets)
        .map(|(id, _)| *id)
        .collect();
    for id in unknown {
        let deadline = now() + 40 * TIMEOUT;
        while scene.ask(1, id).await == Outcome::Unknown {
            demand!(now() < deadline, "nobody can say how {id} ended");
            sleep(TIMEOUT).await;
        }
    }
    Ok(())
}

/// Returns how many transactions took effect, and the run's fingerprint.
fn run(seed: u64) -> Result<(usize, u64), Violation> {
    let effective = Rc::new(Cell::new(0));
    let count = effective.clone();
    let simulation = entente_sim::cluster(0).time_limit(Duration::from_secs(120));
    let fingerprint =
        simulation.run(seed, async move |cluster| play(cluster, seed).await.map(|it| count.set(it)))?;
    Ok((effective.get(), fingerprint))
}

#[test]
fn under_every_fault_transactions_are_atomic_serializable_and_never_left_in_doubt() {
    seeds(24, |seed| run(seed).map(drop));
}

#[test]
fn a_seed_replays_exactly_and_commits_plenty() {
    for seed in 1..4 {
        let first = run(seed).unwrap();
        assert_eq!(first, run(seed).unwrap());
        assert!(first.0 >= 10, "only {} took effect", first.0);
    }
}
