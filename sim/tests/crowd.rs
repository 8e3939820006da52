//! Thousands of clients that each hold a lock. What one costs must not grow with how many there are.
//!
//! It is a program of its own, so that no other test's allocations are counted.

use std::alloc::System;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::Duration;

use entente::Error;
use entente_sim::{Cluster, Violation, cluster, demand, now, rng, sleep};

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);
/// Lets one test at a time use the heap.
static TURN: Mutex<()> = Mutex::new(());

const LEASE: Duration = Duration::from_secs(1);
const FIRST_CLIENT: u64 = 101;
/// By how much a figure for each client may grow in a crowd that is ten times as large.
const TOLERANCE: f64 = 1.2;
/// A voter drops its link to a client after five seconds of silence.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(7);
/// By how many bytes the heap of an idle cluster may differ from one moment to another.
const NOISE: f64 = 8192.0;

/// Figures for each client, by their names.
type Costs = Vec<(String, f64)>;

#[test]
fn a_client_costs_no_more_among_1_000_than_among_100() {
    compare(100, 1_000);
}

#[test]
#[ignore = "it takes minutes without `--release`"]
fn a_client_costs_no_more_among_10_000_than_among_1_000() {
    compare(1_000, 10_000);
}

fn compare(few: u64, many: u64) {
    let _turn = TURN.lock();
    let [among_few, among_many] = [few, many].map(|clients| {
        let costs = Rc::new(RefCell::new(Costs::new()));
        let result = costs.clone();
        cluster(3)
            .run(0, async move |cluster| measure(cluster, clients).await.map(|it| *result.borrow_mut() = it))
            .unwrap();
        costs.take()
    });
    println!("{:<60} {few:>10} {many:>10}", "for each client, among");
    let rows = || among_few.iter().zip(&among_many).map(|((what, few), (_, many))| (what, few, many));
    rows().for_each(|(what, few, many)| println!("{what:<60} {few:>10.1} {many:>10.1}"));
    rows()
        .for_each(|(what, few, many)| assert!(*many <= few * TOLERANCE, "{what}: {few:.1}, then {many:.1}"));
}

/// What the clients' tasks report.
#[derive(Default)]
struct Tally {
    holders: Cell<u64>,
    refusals: Cell<u64>,
    /// How many observers have seen each value.
    seen: RefCell<BTreeMap<String, u64>>,
}

/// Measures what `clients` add to a cluster that had none.
struct Meter {
    cluster: Cluster,
    clients: f64,
    /// The packets, and their bytes, in one lease with no clients.
    idle: [f64; 2],
    empty_heap: usize,
    costs: Costs,
}

impl Meter {
    /// Runs `work`, which must end within `leases`, and waits out the rest of them.
    async fn phase(
        &mut self,
        name: &str,
        leases: u32,
        work: impl Future<Output = Result<(), Violation>>,
    ) -> Result<(), Violation> {
        let (before, end) = (self.cluster.packets(), now() + leases * LEASE);
        let done = entente_sim::timeout(leases * LEASE, work).await;
        done.map_err(|late| Violation::new(format!("{name}: {late}\n{}", self.cluster.status())))??;
        sleep(end - now()).await;
        let after = self.cluster.packets();
        let sent = [("packets", after.count - before.count), ("bytes", after.bytes - before.bytes)];
        for ((unit, sent), idle) in sent.into_iter().zip(self.idle) {
            let each = (sent as f64 / f64::from(leases) - idle) / self.clients;
            self.costs.push((format!("{name}: {unit} sent in a lease"), each));
        }
        self.costs.push((format!("{name}: bytes of memory in all processes"), self.memory()));
        Ok(())
    }

    fn memory(&self) -> f64 {
        HEAP.allocated().saturating_sub(self.empty_heap) as f64 / self.clients
    }
}

async fn until(condition: impl Fn() -> bool) -> Result<(), Violation> {
    while !condition() {
        sleep(LEASE / 100).await;
    }
    Ok(())
}

async fn measure(cluster: Cluster, clients: u64) -> Result<Costs, Violation> {
    cluster.ready().await;
    let before = cluster.packets();
    sleep(LEASE).await;
    let idle =
        [cluster.packets().count - before.count, cluster.packets().bytes - before.bytes].map(|it| it as f64);
    let (empty_heap, costs) = (HEAP.allocated(), Costs::new());
    let mut meter = Meter { cluster: cluster.clone(), clients: clients as f64, idle, empty_heap, costs };
    let (tally, machines) = (Rc::new(Tally::default()), FIRST_CLIENT..FIRST_CLIENT + clients);
    hold_a_lock_on_each(&cluster, &tally);

    let arrive = async || {
        let holders = tally.holders.get() + clients;
        for batch in Vec::from_iter(machines.clone()).chunks(clients as usize / 100) {
            batch.iter().try_for_each(|id| cluster.connect(*id).map(drop))?;
            sleep(LEASE / 200).await;
        }
        until(|| tally.holders.get() == holders).await
    };
    meter.phase("arriving", 1, arrive()).await?;
    meter.phase("holding", 1, async { Ok(()) }).await?;

    // Each new client waits for the lock of the one whose machine it has taken over.
    let churn = async {
        for id in machines.clone().step_by(10) {
            if id % 20 < 10 {
                cluster.crash(id)
            } else {
                _ = cluster.shutdown(id).await
            }
            cluster.start(id)?;
            sleep(LEASE / clients as u32).await;
        }
        until(|| tally.holders.get() == clients + clients / 10).await
    };
    meter.phase("a tenth is replaced", 2, churn).await?;

    machines.clone().for_each(|id| {
        try_a_held_lock(&cluster, id, rng().number(machines.start..=machines.end - 1), &tally)
    });
    meter.phase("each tries another's lock", 1, until(|| tally.refusals.get() == clients)).await?;

    machines.clone().for_each(|id| observe(&cluster, id, &tally));
    let elect = async |value: &str| {
        let _term = cluster.node(FIRST_CLIENT).election("post").campaign_async(value).await?;
        until(|| tally.seen.borrow().get(value) == Some(&clients)).await
    };
    let two_terms = async { elect("first").await.and(elect("second").await) };
    meter.phase("all observe two terms", 1, two_terms).await?;

    let leader = cluster.node(1).status().leader.expect("it has granted");
    let failover = async {
        let died = now();
        cluster.kill(leader);
        cluster.node(machines.end - 1).lock_async("fresh").await?.release();
        demand!(now() - died <= LEASE * 3 / 2, "grants resumed only after {:?}", now() - died);
        elect("third").await
    };
    meter.phase("the leader dies", 3, failover).await?;

    machines.clone().for_each(|id| drop(cluster.remove(id)));
    sleep(LEASE / 10).await;
    meter.costs.push(("bytes of memory in the two voters that are left".into(), meter.memory()));

    // A queue keeps the room that it once needed, and now and then needs more. Only a leak grows with every crowd.
    sleep(FORGOTTEN_AFTER).await;
    let mut left = vec![meter.memory()];
    while !matches!(left[..], [.., before, after] if after - before < 8.0 + NOISE / clients as f64) {
        demand!(left.len() < 5, "each crowd leaves more bytes for each client than the last: {left:.0?}");
        arrive().await?;
        machines.clone().for_each(|id| drop(cluster.remove(id)));
        sleep(FORGOTTEN_AFTER).await;
        left.push(meter.memory());
    }
    println!("after each crowd of {clients}, so many bytes are left for each client: {left:.1?}");
    Ok(meter.costs)
}

/// Has each client take the lock of its machine. The run fails if one that lives loses it.
fn hold_a_lock_on_each(cluster: &Cluster, tally: &Rc<Tally>) {
    let (shared, tally) = (cluster.clone(), tally.clone());
    cluster.serve(async move |node| {
        let Some(machine) = shared.machine_of(node.id()).filter(|_| node.is_client()) else { return };
        let guard = node.lock_async(&format!("lock {machine:06}")).await.unwrap();
        tally.holders.update(|holders| holders + 1);
        guard.lost().await;
        shared.fail(Violation::new(format!("the client on {machine} lost its lock")));
    });
}

fn try_a_held_lock(cluster: &Cluster, id: u64, holder: u64, tally: &Rc<Tally>) {
    let tally = tally.clone();
    cluster.spawn(id, async move |node| {
        let tried = node.request(&format!("lock {holder:06}")).unless_busy().await;
        assert!(matches!(tried, Err(Error::Busy { .. })), "{tried:?}");
        tally.refusals.update(|refusals| refusals + 1);
    });
}

fn observe(cluster: &Cluster, id: u64, tally: &Rc<Tally>) {
    let tally = tally.clone();
    cluster.spawn(id, async move |node| {
        let mut observer = node.election("post").observe().unwrap();
        while let Ok(leader) = observer.changed_async().await {
            leader.iter().for_each(|it| *tally.seen.borrow_mut().entry(it.value().into()).or_default() += 1);
        }
    });
}
