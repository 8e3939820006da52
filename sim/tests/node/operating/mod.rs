//! An operator who looks, revokes and changes the settings, while every fault strikes.
//!
//! The main run has such an operator too, beside transactions and changes of members. This one has only locks, so it
//! goes through more changes, to any algorithm and over a wide range of leases, and wipes voters meanwhile.

mod connecting;
mod inspection;
mod readmission;
mod recovery;
mod revocation;
mod settings;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use entente::deadlock::Victim;
use entente::election::AnyElection;
use entente::mutex_algos::{AnyAlgorithm, Mode};
use entente::{Declined, Error, Guard, Node, NodeId, SettingsChange};
use entente_sim::{Cluster, Faults, Machine, Rng, Violation, demand, now, rng, seeds, sleep, timeout};

use crate::checks::{Hold, LockChecker, Validity};
use crate::plan::LEASE;

const OPERATOR: u64 = 100;
const NAMES: [&str; 3] = ["a", "b", "c"];

/// Adds an operator to three voters, and waits until all have settled. It also gives the leader and the other two.
pub(crate) async fn staffed(cluster: &Cluster) -> Result<(Node, [u64; 3]), Violation> {
    cluster.add(OPERATOR, Machine::operator());
    let operator = cluster.start(OPERATOR)?;
    cluster.ready().await;
    sleep(LEASE).await;
    let leader = cluster.node(1).leader().expect("it is ready").0;
    Ok((operator, [leader, leader % 3 + 1, (leader + 1) % 3 + 1]))
}

/// Waits until something is so.
async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        sleep(LEASE / 1000).await;
    }
}

/// Has `node` take the lock of `stale`, which must have ended by then.
pub(crate) async fn take_over(node: &Node, stale: &Guard) -> Result<(), Violation> {
    let fresh = node.lock_async(stale.name()).await?;
    demand!(!stale.is_valid(), "two holders at once: {stale:?} and {fresh:?}");
    demand!(fresh.token() > stale.token(), "the token did not rise: {stale:?} and then {fresh:?}");
    Ok(())
}

/// A change of some settings other than the lease and the algorithm that grants locks.
pub(crate) fn harmless_change(rng: &mut Rng) -> SettingsChange {
    match rng.number(0..=2) {
        0 => SettingsChange::new().election(rng.pick(AnyElection::NAMES).parse::<AnyElection>().unwrap()),
        1 => SettingsChange::new().lock_cache(rng.chance(0.5)),
        _ => SettingsChange::new().deadlock_victim(rng.pick(&[Victim::Youngest, Victim::LeastWork])),
    }
}

/// Revokes a lock, and demands that each guard which it had at the start has ended. It says whether there was any.
pub(crate) async fn revoke(
    node: &Node,
    name: &str,
    checker: &RefCell<LockChecker>,
) -> Result<bool, Violation> {
    let before = checker.borrow().valid_holds(name, now());
    if node.revoke_async(name).await.is_err() {
        return Ok(false);
    }
    let after = checker.borrow().valid_holds(name, now());
    let survivor = before.iter().find(|hold| after.contains(hold));
    demand!(survivor.is_none(), "a guard of `{name}` is valid after its revocation: {survivor:?}");
    Ok(!before.is_empty())
}

/// Asks who holds a lock, and demands that each guard which was valid throughout is in the answer.
pub(crate) async fn look(node: &Node, name: &str, checker: &RefCell<LockChecker>) -> Result<(), Violation> {
    let before = checker.borrow().running_holds(name);
    let Ok(state) = node.lock_state_async(name).await else { return Ok(()) };
    for hold @ (_, holder, token) in checker.borrow().running_holds(name) {
        let is_listed = state.holders.iter().any(|it| (it.node, it.token) == (holder, Some(token)));
        let is_missed = before.contains(&hold) && !is_listed && !state.silent.contains(&holder);
        demand!(!is_missed, "{hold:?} is missing from {state:?}");
    }
    let exclusive = state.holders.iter().any(|it| it.exclusive);
    demand!(!exclusive || state.holders.len() == 1, "holders that can't be together: {state:?}");
    Ok(())
}

struct Run {
    cluster: Cluster,
    checker: RefCell<LockChecker>,
    is_over: Cell<bool>,
    tally: Rc<Tally>,
}

#[derive(Debug, Default)]
struct Tally {
    revocations: Cell<u32>,
    leases: Cell<u32>,
    algorithms: Cell<u32>,
}

/// A guard that the checker knows of, until this is dropped.
struct Held<'a>(&'a Run, NodeId, u64, Rc<Guard>);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let Self(run, node, number, guard) = self;
        match run.cluster.try_node(*node) {
            Some(_) => run.checker.borrow_mut().released(*number),
            // The node's clock may be 1% fast.
            None => run.checker.borrow_mut().crashed(*number, now() + guard.remaining().mul_f64(0.99)),
        }
    }
}

impl Run {
    /// Takes locks, and sits on some of them until they are taken away.
    async fn work(&self, node: &Node) -> Result<(), Violation> {
        let mut rng = rng();
        while !self.is_over.get() {
            let (name, is_shared) = (rng.pick(&NAMES), rng.chance(0.05));
            let request = node.request(name).timeout(LEASE);
            match if is_shared { request.shared() } else { request }.await {
                Ok(guard) => {
                    let (guard, mode) =
                        (Rc::new(guard), if is_shared { Mode::SHARED } else { Mode::EXCLUSIVE });
                    let (asked, token) = (guard.clone(), guard.token());
                    let validity = Validity::Ask(Box::new(move || asked.is_valid()));
                    let hold = Hold { node: node.id(), name: name.into(), mode, token, validity };
                    let held = Held(self, node.id(), self.checker.borrow_mut().granted(now(), hold)?, guard);
                    let longest = rng.pick(&[LEASE / 100, LEASE / 10, 6 * LEASE]);
                    // It stays known to the checker after its loss, so that it could be seen to revive.
                    _ = timeout(rng.span(Duration::ZERO..=longest), held.3.lost()).await;
                    sleep(LEASE / 50).await;
                }
                Err(Error::Timeout { .. } | Error::NoLeader | Error::NoMajority { .. }) => {}
                Err(Error::Unsupported { .. } | Error::Storage(_)) => sleep(LEASE / 5).await,
                Err(other) => return Err(other.into()),
            }
        }
        Ok(())
    }

    fn on_any(self: &Rc<Self>, task: impl AsyncFnOnce(&Self, Node) -> Result<(), Violation> + 'static) {
        let (run, machine) = (self.clone(), rng().pick(&[1, 2, 3, OPERATOR, OPERATOR]));
        self.cluster
            .spawn(machine, async move |node| task(&run, node).await.map_err(|it| run.cluster.fail(it)));
    }

    async fn intervene(&self, node: Node) -> Result<(), Violation> {
        let (mut rng, Tally { revocations, leases, algorithms }) = (rng(), &*self.tally);
        let (change, count) = match rng.number(0..=9) {
            0..3 => {
                let any = revoke(&node, rng.pick(&NAMES), &self.checker).await?;
                revocations.set(revocations.get() + u32::from(any));
                return Ok(());
            }
            3..5 => return look(&node, rng.pick(&NAMES), &self.checker).await,
            5..7 => (SettingsChange::new().lease(LEASE * rng.pick(&[1, 2, 4, 12]) / 4), Some(leases)),
            7..9 => {
                let name = if rng.chance(0.5) { "centralized" } else { rng.pick(AnyAlgorithm::NAMES) };
                let is_other = name != node.settings().mutex;
                (
                    SettingsChange::new().mutex(name.parse::<AnyAlgorithm>().unwrap()),
                    is_other.then_some(algorithms),
                )
            }
            _ => (harmless_change(&mut rng).preempt(rng.chance(0.5)), None),
        };
        let outcome = node.change_settings_async(change.clone()).await;
        self.cluster.trace(format_args!("{change:?}: {outcome:?}"));
        count.filter(|_| outcome.is_ok()).into_iter().for_each(|count| count.set(count.get() + 1));
        Ok(())
    }

    /// Wipes a voter now and then, each time that all have their storage.
    async fn wipe_voters(&self) {
        while !self.is_over.get() {
            sleep(rng().span(LEASE..=10 * LEASE)).await;
            let is_in_view = |id| self.cluster.try_node(id).is_some_and(|node| node.status().view.is_some());
            if !self.is_over.get() && [1, 2, 3].into_iter().all(is_in_view) {
                let id = rng().number(1..=3);
                self.cluster.wipe(id);
                _ = self.cluster.start(id);
            }
        }
    }
}

async fn operate_under_faults(cluster: Cluster, tally: Rc<Tally>) -> Result<(), Violation> {
    (0..rng().pick(&[0, 0, 1, 2])).try_for_each(|nth| cluster.connect(101 + nth).map(drop))?;
    let (_, mut rng) = (staffed(&cluster).await?, rng());
    let run = Rc::new(Run {
        cluster: cluster.clone(),
        checker: RefCell::default(),
        is_over: Cell::new(false),
        tally,
    });
    let (worker, wiper, struck) = (run.clone(), run.clone(), cluster.clone());
    cluster.serve(async move |node| {
        if !node.id().is_operator() {
            worker.work(&node).await.unwrap_or_else(|violation| worker.cluster.fail(violation));
        }
    });
    if rng.chance(0.4) {
        cluster.spawn_outside(async move { wiper.wipe_voters().await });
    }
    // With calm stretches in between, since a change takes a few views in a row.
    let faults = cluster.spawn_outside(async move {
        let mut faults = Faults::all(LEASE);
        faults.span = 5 * LEASE;
        for _ in 0..4 {
            struck.inject(&faults).await;
            sleep(4 * LEASE).await;
        }
    });
    let end = now() + 36 * LEASE;
    while now() < end {
        run.on_any(async |run, node| run.intervene(node).await);
        sleep(rng.span(Duration::ZERO..=LEASE)).await;
    }
    faults.await;
    run.is_over.set(true);
    cluster.heal();
    timeout(100 * LEASE, come_back(&cluster))
        .await
        .map_err(|_| Violation::new(format!("no progress\n{}", cluster.status())))?
}

/// Goes back to the first settings. Every node must take them, and get every lock.
async fn come_back(cluster: &Cluster) -> Result<(), Violation> {
    cluster.ids().into_iter().try_for_each(|id| cluster.start(id).map(drop))?;
    let first = SettingsChange::new().lease(LEASE).mutex(AnyAlgorithm::default()).preempt(false);
    // Those who asked for other changes may go on asking for ten leases of any length.
    sleep(40 * LEASE).await;
    while let Err(error) = cluster.node(OPERATOR).change_settings_async(first.clone()).await {
        demand!(matches!(error, Error::Change(Declined::InProgress | Declined::Unconfirmed)), "{error}");
        sleep(LEASE).await;
    }
    for node in cluster.ids().into_iter().map(|id| cluster.node(id)) {
        until(|| (node.lease(), &*node.settings().mutex) == (LEASE, "centralized")).await;
        for name in NAMES {
            node.lock_async(name).await?.release();
        }
    }
    Ok(())
}

#[test]
fn revocations_and_changes_of_settings_keep_every_promise_under_every_fault() {
    let runs = std::sync::Mutex::new([0; 4]);
    seeds(24, |seed| {
        let tally = Rc::<Tally>::default();
        let counted = tally.clone();
        entente_sim::cluster(3)
            .run(seed, async move |cluster| operate_under_faults(cluster, counted).await)?;
        let counts = [1, tally.revocations.get(), tally.leases.get(), tally.algorithms.get()];
        runs.lock().unwrap().iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        Ok(())
    });
    let [runs, counts @ ..] = runs.into_inner().unwrap();
    println!("{runs} runs; revocations, changes of lease and changes of algorithm: {counts:?}");
    assert!(runs < 24 || counts.iter().all(|count| 2 * count >= runs), "too little was done: {counts:?}");
}
