//! A simulated cluster with a database, on which transactions are run from plans and then checked.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use entente::io::SimulatedDisk;
use entente::txn::Error;
use entente::txn::commit::{Doubt, Site};
use entente::{Builder, Concurrency, Operations, Outcome, Transaction, TransactionId};
use entente_sim::{Cluster, Machine, Violation, demand, now, rng, sleep};

use crate::database::{self, Database, Work};
use crate::history::{Cell, History};

pub(crate) const SCHEDULERS: [Concurrency; 3] =
    [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];
/// How long a node may be silent before the transactions that need it abort.
pub(crate) const TIMEOUT: Duration = Duration::from_millis(240);
/// Moves money between nodes 2 and 3.
pub(crate) const TRANSFER: [Op; 2] = [Op::Update((2, 0)), Op::Update((3, 0))];
/// A script fails if what it waits for takes longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(40);

/// One step of a transaction's plan. Wherever it writes, it also leaves a *receipt*: a row under its id, which
/// shows in the end whether it took effect there.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Read(Cell),
    /// Reads a cell, and then writes it.
    Update(Cell),
    /// The same with `get_for_update`.
    Claim(Cell),
    /// Reads every cell of a node.
    Scan(u64),
    /// Writes only its receipt at a node, so that its branch there begins with the request for a vote.
    Sign(u64),
    /// Does some work in the database.
    Database,
    Pause(Duration),
    Abort,
}

#[derive(Clone)]
pub(crate) struct Scene {
    pub(crate) cluster: Cluster,
    pub(crate) database: Database,
    pub(crate) history: Rc<RefCell<History>>,
    disks: Vec<SimulatedDisk>,
    configure: Rc<dyn Fn(Builder) -> Builder>,
}

/// Runs a script for some seeds, on `nodes` voters that are ready.
pub(crate) fn script(
    seeds: u64,
    nodes: u64,
    configure: impl Fn(Builder) -> Builder + Clone + 'static,
    test: impl AsyncFn(Scene) -> Result<(), Violation> + 'static,
) {
    entente_sim::cluster(0).time_limit(Duration::from_secs(3600)).check(seeds, async move |cluster| {
        test(Scene::start(cluster, nodes, configure.clone()).await?).await
    });
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().expect("a cell holds a number"))
}

impl Scene {
    /// Founds a cluster of `nodes` voters, and waits until it is ready.
    pub(crate) async fn start(
        cluster: Cluster,
        nodes: u64,
        configure: impl Fn(Builder) -> Builder + 'static,
    ) -> Result<Self, Violation> {
        let disks = (0..nodes).map(|_| SimulatedDisk::new(rng().number(0..=u64::MAX))).collect();
        let (database, history, configure) = (Database::new(), Rc::default(), Rc::new(configure));
        let scene = Self { cluster, database, history, disks, configure };
        for (id, disk) in (1..=nodes).zip(&scene.disks) {
            scene.add(id, Machine::founder(1..=nodes).with_disk(disk.clone()))?;
        }
        scene.cluster.ready().await;
        Ok(scene)
    }

    /// Adds a machine whose node is set up like the others, and starts it.
    pub(crate) fn add(&self, id: u64, machine: Machine) -> Result<(), Violation> {
        let (database, configure) = (self.database.clone(), self.configure.clone());
        let usual = move |builder: Builder| {
            let builder =
                builder.participant(database.clone()).store(|store| store.checkpoint_slack(1 << 16));
            configure(builder.coordinator(|coordinator| coordinator.patience(TIMEOUT)))
        };
        self.cluster.add(id, machine.configure(usual));
        Ok(self.cluster.start(id).map(drop)?)
    }

    /// How often the founders' disks have been synced.
    pub(crate) fn syncs(&self) -> u64 {
        self.disks.iter().map(SimulatedDisk::syncs).sum()
    }

    /// Does all of a plan but the commit.
    pub(crate) async fn perform(&self, txn: &mut Transaction, plan: &[Op]) -> Result<(), Error> {
        let (id, mut sites) = (txn.id(), BTreeSet::new());
        let history = || self.history.borrow_mut();
        history().begin(id);
        for &op in plan {
            match op {
                Op::Read(cell) | Op::Update(cell) | Op::Claim(cell) => {
                    let value = match op {
                        Op::Claim(_) => txn.on(cell.0).get_for_update_async("cells", [cell.1]).await?,
                        _ => txn.on(cell.0).get_async("cells", [cell.1]).await?,
                    };
                    history().read(id, cell, value.as_deref().map(number));
                }
                Op::Scan(node) => {
                    let rows = txn.on(node).scan_async("cells", ..).await?;
                    history().scan(
                        id,
                        node,
                        rows.iter().map(|(key, it)| ((node, key[0]), number(it))).collect(),
                    );
                }
                Op::Sign(_) => {}
                Op::Database => {
                    txn.enlist(database::NAME)?;
                    self.database.server().work.insert(id, Work::Open);
                    sites.insert(Site::Outside(database::NAME.into()));
                }
                Op::Pause(span) => sleep(span).await,
                Op::Abort => return Err(Error::Invalid("the plan is to abort".into())),
            }
            if let Op::Update(cell) | Op::Claim(cell) = op {
                let value = history().write(id, cell);
                txn.on(cell.0).put_async("cells", [cell.1], value.to_le_bytes()).await?;
            }
            if let Op::Update((node, _)) | Op::Claim((node, _)) | Op::Sign(node) = op
                && sites.insert(Site::Store(node.into()))
            {
                txn.on(node).put_async("receipts", id.to_string(), "").await?;
            }
        }
        history().attempt(id).sites = sites;
        Ok(())
    }

    /// Starts one attempt at a plan, in the process of `node`.
    pub(crate) fn begin(&self, node: u64, plan: &[Op]) -> TransactionId {
        self.begin_with_timeout(node, plan, None)
    }

    pub(crate) fn begin_with_timeout(
        &self,
        node: u64,
        plan: &[Op],
        timeout: Option<Duration>,
    ) -> TransactionId {
        let (mut txn, scene, plan) = (self.cluster.node(node).begin(), self.clone(), plan.to_vec());
        let id = txn.id();
        txn.set_timeout(timeout);
        self.history.borrow_mut().begin(id);
        self.cluster.spawn(node, async move |_| {
            let result =
                async { scene.perform(&mut txn, &plan).await.map(|()| txn.commit_async())?.await }.await;
            scene.history.borrow_mut().end(id, result);
        });
        id
    }

    /// What the caller has been told, if anything.
    pub(crate) fn result(&self, id: TransactionId) -> Option<Result<(), Error>> {
        self.history.borrow_mut().attempt(id).result.clone()
    }

    /// Waits until the caller has been told how an attempt ended.
    pub(crate) async fn ended(&self, id: TransactionId) -> Result<(), Error> {
        self.until("the caller has its answer", || self.result(id).is_some()).await;
        self.result(id).expect("it has ended")
    }

    /// Asks `node` how an attempt ended. The answer is checked with the rest of the history.
    pub(crate) async fn ask(&self, node: u64, id: TransactionId) -> Outcome {
        let asked = self.cluster.spawn(node, async move |node| node.outcome_async(id).await);
        let outcome = asked.await.unwrap_or(Outcome::Unknown);
        self.history.borrow_mut().say(id, outcome);
        outcome
    }

    pub(crate) fn is_prepared(&self, node: u64) -> bool {
        self.cluster.try_node(node).is_some_and(|node| !node.store().prepared().is_empty())
    }

    pub(crate) fn doubts(&self, node: u64) -> Vec<Doubt> {
        self.cluster.node(node).coordinator().in_doubt().into_iter().map(|it| it.why).collect()
    }

    /// Waits until `done`, and panics if that takes too long.
    pub(crate) async fn until(&self, what: &str, done: impl Fn() -> bool) {
        let began = now();
        while !done() {
            let (waited, status) = (now() - began, || self.cluster.status());
            assert!(
                waited < LONGEST_WAIT,
                "waited in vain until {what}: {:?}\n{}",
                self.unsettled(),
                status()
            );
            sleep(Duration::from_micros(200) + waited / 16).await;
        }
    }

    /// What is still prepared, waiting or in doubt, on the nodes that are up or in the database.
    pub(crate) fn unsettled(&self) -> Option<String> {
        let mut nodes = self.cluster.ids().into_iter().filter_map(|id| self.cluster.try_node(id));
        let busy = nodes.find_map(|node| {
            let (prepared, waits, doubts) =
                (node.store().prepared(), node.store().waits(), node.coordinator().in_doubt());
            let is_busy = prepared.len() + waits.len() + doubts.len() > 0;
            is_busy.then(|| format!("node {} has {prepared:?}, {waits:?} and {doubts:?}", node.id()))
        });
        busy.or_else(|| {
            self.database.server().prepared().first().map(|id| format!("the database has {id} prepared"))
        })
    }

    /// Waits until nothing is unsettled, and stays so for long enough that a lost confirmation would show.
    pub(crate) async fn settle(&self) {
        loop {
            self.until("all is settled", || self.unsettled().is_none()).await;
            sleep(2 * TIMEOUT).await;
            if self.unsettled().is_none() {
                return;
            }
        }
    }

    /// Lets everything end, and checks the history. Returns the attempts that took effect.
    pub(crate) async fn verdict(&self) -> Result<BTreeSet<TransactionId>, Violation> {
        self.settle().await;
        let mut receipts = BTreeSet::new();
        for node in self.cluster.ids().into_iter().filter_map(|id| self.cluster.try_node(id)) {
            let alarms = node.coordinator().heuristic_outcomes();
            demand!(alarms.is_empty(), "a heuristic outcome was reported: {alarms:?}");
            // A branch that was left open would still hold its locks, and make this time out.
            let mut txn = node.store().begin();
            txn.set_timeout(Some(Duration::ZERO));
            txn.scan_async("cells", ..).await?;
            for (key, _) in txn.scan_async("receipts", ..).await? {
                receipts.insert((String::from_utf8_lossy(&key).parse::<TransactionId>()?, node.id()));
            }
        }
        self.history.borrow().check(|id, site| match site {
            Site::Store(node) => receipts.contains(&(id, *node)),
            _ => self.database.work(id) == Some(Work::Committed),
        })
    }

    /// Like [`verdict`](Self::verdict), for one attempt.
    pub(crate) async fn took_effect(&self, id: TransactionId) -> Result<bool, Violation> {
        Ok(self.verdict().await?.contains(&id))
    }
}
