//! Tasks that run transactions of every kind, and ask how those of others ended.

use std::cell::{Cell as Slot, RefCell};
use std::ops::Range;
use std::time::Duration;

use entente::txn::{Error, KeyRange};
use entente::{Concurrency, Node, NodeId, Operations, Outcome, Owner, Transaction, TransactionId};
use entente_sim::{Rng, now, rng, sleep, timeout};

use super::locks::{Held, lock_for};
use super::{database, outcome_of};
use crate::checks::{Cell, Kind, RECEIPTS, Site, TABLE, cell_index, cell_key, number, receipt_key};
use crate::plan::{LEASE, Role};
use crate::scenario::Scenario;

/// After how many tries the keys in use move on by one, in a plan whose keys move.
const TRIES_PER_KEY: usize = 8;

/// One step of a transaction.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    Read(Cell),
    /// Reads a cell, with `get_for_update` if the flag is set, and then writes it.
    Update(Cell, bool),
    Scan(Site, Range<u32>),
    /// Writes only the receipt there, so that the branch begins with the request for a vote.
    Sign(Site),
    /// Sets the transaction's timeout.
    Timeout(Duration),
    /// Takes this lock for the transaction's owner, who keeps it through its retries.
    Lock(&'static str),
    Abort,
}

/// The kinds of transaction that a node can run.
pub(crate) fn kinds(scenario: &Scenario, id: NodeId, role: Role) -> Vec<Kind> {
    let local = scenario.plan.data_nodes.contains(&id).then_some(Kind::Local);
    let replicated = scenario.plan.settings.replicated.then_some(Kind::Replicated);
    let distributed = (!id.is_client()).then_some(Kind::Distributed);
    distributed
        .into_iter()
        .chain(local)
        .chain(replicated)
        .chain(role.has_copy.then_some(Kind::Mixed))
        .collect()
}

/// The sites whose cells a transaction on node `id` may use.
fn sites(scenario: &Scenario, id: NodeId, kind: Kind) -> Vec<Site> {
    let stores = scenario.plan.data_nodes.iter().map(|id| Site::Store(*id));
    match kind {
        Kind::Local => vec![Site::Store(id)],
        Kind::Replicated => vec![Site::Replica],
        // Under timestamp ordering a mixed transaction is only promised to be atomic.
        Kind::Mixed if scenario.plan.settings.concurrency != Concurrency::Timestamp => {
            stores.flat_map(|store| [store, Site::Replica]).collect()
        }
        Kind::Distributed | Kind::Mixed => stores.collect(),
    }
}

fn keys_in_use(scenario: &Scenario) -> Range<u32> {
    let first =
        if scenario.plan.keys_move { (scenario.ledger.borrow().count() / TRIES_PER_KEY) as u32 } else { 0 };
    first..first + scenario.plan.keys
}

fn any_cell(scenario: &Scenario, id: NodeId, kind: Kind, rng: &mut Rng) -> Cell {
    let keys = keys_in_use(scenario);
    (rng.pick(&sites(scenario, id, kind)), rng.number(keys.start.into()..=(keys.end - 1).into()) as u32)
}

/// A transaction of this kind that updates a cell, and that node `id` must be able to commit.
pub(crate) fn update(scenario: &Scenario, id: NodeId, kind: Kind) -> Vec<Op> {
    let (role, mut rng) = (scenario.role(id).expect("it is no intruder"), rng());
    let second_site = match kind {
        Kind::Mixed => Some(Site::Replica),
        Kind::Distributed if role.has_disk || role.has_copy => Some(any_cell(scenario, id, kind, &mut rng).0),
        _ => None,
    };
    [Op::Update(any_cell(scenario, id, kind, &mut rng), true)]
        .into_iter()
        .chain(second_site.map(Op::Sign))
        .collect()
}

pub(super) async fn transact_at_random(scenario: &Scenario, node: &Node, role: Role) {
    let (id, mut rng) = (node.id(), rng());
    if rng.chance(0.1) {
        let open = scenario.ledger.borrow().worth_asking();
        if !open.is_empty() {
            ask(scenario, node, rng.pick(&open)).await;
        }
        return;
    }
    let kind = rng.pick(&kinds(scenario, id, role));
    let is_coordinated = matches!(kind, Kind::Distributed | Kind::Mixed);
    // These may be wiped or removed, so only receipts are written there.
    let disks = scenario.members(|role| role.has_disk && role.has_copy == scenario.plan.settings.replicated);
    let op = |rng: &mut Rng| {
        let cell = any_cell(scenario, id, kind, rng);
        match rng.number(0..=39) {
            0..15 => Op::Update(cell, rng.chance(0.3)),
            15..20 => Op::Scan(cell.0, keys_in_use(scenario)),
            20..24 if is_coordinated && !disks.is_empty() => Op::Sign(Site::Store(rng.pick(&disks))),
            24..28 if is_coordinated => Op::Sign(Site::Database),
            28..31 if is_coordinated => Op::Timeout(rng.pick(&[LEASE / 4, 4 * LEASE])),
            31 => Op::Abort,
            32..36 if is_coordinated => Op::Lock(rng.pick(&["left", "right"])),
            _ => Op::Read(cell),
        }
    };
    let mut ops: Vec<_> = (0..rng.number(1..=4)).map(|_| op(&mut rng)).collect();
    ops.extend((kind == Kind::Mixed && rng.chance(0.7)).then_some(Op::Sign(Site::Replica)));
    // A caller may drop the future at any point. One that meets a branch in doubt has to, in the end.
    let patience = if rng.chance(0.05) { rng.span(Duration::ZERO..=LEASE / 50) } else { 8 * LEASE };
    _ = timeout(patience, transact(scenario, node, kind, &ops)).await;
}

/// Runs a transaction, again after each conflict, and says whether it is known to have committed.
pub(crate) async fn transact(scenario: &Scenario, node: &Node, kind: Kind, ops: &[Op]) -> bool {
    let Some(role) = scenario.role(node.id()) else { return false };
    let owner = ops.iter().any(|op| matches!(op, Op::Lock(_))).then(|| node.owner());
    let (owner, held) = (owner.as_ref(), RefCell::default());
    let caller = Caller { scenario, node, kind, role, ops, owner, held, number: Slot::new(0) };
    let result = match (kind, node.replica()) {
        (Kind::Local, _) => {
            node.store().transact_async(async |txn| caller.run_alone(txn.id(), txn).await).await
        }
        (Kind::Replicated, Ok(replica)) => {
            replica.transact_async(async |txn| caller.run_alone(txn.id(), txn).await).await
        }
        (Kind::Replicated, Err(error)) => Err(error),
        (Kind::Distributed | Kind::Mixed, _) => match owner {
            Some(owner) => owner.transact_async(async |txn| caller.coordinate(txn).await).await,
            None => node.transact_async(async |txn| caller.coordinate(txn).await).await,
        },
    };
    scenario.cluster.trace(format_args!("transaction {} ends: {result:?}", caller.number.get()));
    caller.tell(outcome_of(&result));
    caller.held.take();
    if result.is_err() {
        sleep(LEASE / 100).await;
    }
    result.is_ok()
}

/// Asks a node how a try ended, and says whether it knew.
pub(crate) async fn ask(scenario: &Scenario, node: &Node, number: u64) -> bool {
    let question = scenario.ledger.borrow().question(number);
    let outcome = match (question, node.replica()) {
        (Some((id, Kind::Replicated)), Ok(replica)) => replica.has_committed_async(id).await.ok().into(),
        (Some((_, Kind::Replicated)), Err(_)) | (None, _) => Outcome::Unknown,
        (Some((id, _)), _) => node.outcome_async(id).await,
    };
    scenario.cluster.trace(format_args!("asked about transaction {number}: {outcome:?}"));
    scenario.must(scenario.ledger.borrow_mut().said(number, outcome));
    outcome != Outcome::Unknown
}

/// The caller of one `transact`, which writes each of its tries into the ledger.
struct Caller<'a> {
    scenario: &'a Scenario,
    node: &'a Node,
    kind: Kind,
    role: Role,
    ops: &'a [Op],
    owner: Option<&'a Owner>,
    held: RefCell<Vec<Held<'a>>>,
    /// The number of the present try, or 0.
    number: Slot<u64>,
}

impl Caller<'_> {
    fn begin(&self, id: TransactionId) {
        self.tell(Outcome::Aborted);
        self.number.set(self.scenario.ledger.borrow_mut().begin(id, self.kind, self.role));
        let (number, kind, ops) = (self.number.get(), self.kind, self.ops);
        self.scenario.cluster.trace(format_args!("transaction {number} is {id}: {kind:?} {ops:?}"));
    }

    /// Ends the present try, if there is one.
    fn tell(&self, outcome: Outcome) {
        let (number, mut ledger) = (self.number.take(), self.scenario.ledger.borrow_mut());
        if number > 0 {
            ledger.left(number);
            self.scenario.must(ledger.told(number, outcome));
        }
    }

    /// One try on a single store.
    async fn run_alone(&self, id: TransactionId, txn: &mut impl Operations) -> Result<(), Error> {
        self.begin(id);
        for op in self.ops {
            self.apply(txn, op).await?;
        }
        self.scenario.ledger.borrow_mut().commits(self.number.get());
        Ok(())
    }

    /// One try under two-phase commit.
    async fn coordinate(&self, txn: &mut Transaction) -> Result<(), Error> {
        self.begin(txn.id());
        for op in self.ops {
            match *op {
                Op::Read((site, _)) | Op::Update((site, _), _) | Op::Scan(site, _) | Op::Sign(site) => {
                    match site {
                        Site::Store(id) => self.apply(&mut txn.on(id), op).await?,
                        Site::Replica => self.apply(self.node.replica()?.on(txn)?, op).await?,
                        Site::Database => {
                            txn.enlist(database::NAME)?;
                            self.scenario.ledger.borrow_mut().writes_at(self.number.get(), site);
                            self.scenario.database.write(txn.id(), self.number.get());
                        }
                    }
                }
                Op::Timeout(span) => txn.set_timeout(Some(span)),
                Op::Lock(name) => {
                    let held =
                        lock_for(self.scenario, self.node, self.owner.expect("it has one"), name).await;
                    self.held.borrow_mut().extend(held.ok_or_else(changed_its_mind)?);
                }
                Op::Abort => return Err(changed_its_mind()),
            }
        }
        self.scenario.ledger.borrow_mut().commits(self.number.get());
        Ok(())
    }

    async fn apply(&self, txn: &mut impl Operations, op: &Op) -> Result<(), Error> {
        let (ledger, me) = (&self.scenario.ledger, self.number.get());
        match *op {
            Op::Read(cell) | Op::Update(cell, _) => {
                let found = match op {
                    Op::Update(_, true) => txn.get_for_update_async(TABLE, cell_key(cell.1)).await?,
                    _ => txn.get_async(TABLE, cell_key(cell.1)).await?,
                };
                ledger.borrow_mut().read(me, cell, found.as_deref().map(number));
                if let Op::Update(..) = op {
                    let value = ledger.borrow_mut().write(me, cell);
                    txn.put_async(TABLE, cell_key(cell.1), value.to_string()).await?;
                    self.sign(txn, cell.0).await?;
                }
            }
            Op::Scan(site, ref range) => {
                let (low, high) = (cell_key(range.start), cell_key(range.end));
                let rows = txn.scan_async(TABLE, KeyRange::from(&low..&high)).await?;
                let rows = rows.iter().map(|(key, value)| ((site, cell_index(key).unwrap()), number(value)));
                ledger.borrow_mut().scan(me, site, range.clone(), rows.collect());
            }
            Op::Sign(site) => self.sign(txn, site).await?,
            Op::Timeout(_) | Op::Lock(_) => {}
            Op::Abort => return Err(changed_its_mind()),
        }
        // Time passes within a transaction, so that others get in between even on one node.
        if now() < self.scenario.heals_at.get() || self.kind == Kind::Local {
            sleep(rng().span(Duration::ZERO..=LEASE / 500)).await;
        }
        Ok(())
    }

    async fn sign(&self, txn: &mut impl Operations, site: Site) -> Result<(), Error> {
        let (me, table) = (self.number.get(), if site == Site::Replica { TABLE } else { RECEIPTS });
        if self.scenario.ledger.borrow_mut().writes_at(me, site) {
            txn.put_async(table, receipt_key(me), me.to_string()).await?;
        }
        Ok(())
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.scenario.ledger.borrow_mut().left(self.number.get());
    }
}

fn changed_its_mind() -> Error {
    Error::Invalid("the caller changed its mind".into())
}
