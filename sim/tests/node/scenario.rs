//! One cluster from its founding to its end: what its tasks, its operator and its checkers share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use entente::{Backup, FencingToken, Node, NodeId};
use entente_sim::{Cluster, Machine, Violation, now, rng, sleep, timeout};

use crate::checks::{Ledger, LockChecker, Observations, Registers, Revisions, Rows};
use crate::plan::{Intruder, LEASE, Plan, Role};
use crate::workload::Database;

/// How long anything may take once the random faults have ended.
const TIME_TO_RECOVER: Duration = LEASE.saturating_mul(30);

pub(crate) struct Scenario {
    pub(crate) cluster: Cluster,
    pub(crate) plan: Plan,
    /// The nodes that belong to the cluster. Any other that runs is a client or an intruder.
    pub(crate) members: RefCell<BTreeMap<NodeId, Role>>,
    /// The ids of the clients that have started since this cluster's founding began.
    pub(crate) clients: RefCell<BTreeSet<NodeId>>,
    /// The kind of the intruder that runs, or that ran last.
    pub(crate) intruder: Cell<Option<Intruder>>,
    /// Whether tasks begin new work.
    pub(crate) is_working: Cell<bool>,
    /// When the random faults end.
    pub(crate) heals_at: Cell<Duration>,
    /// The backup that the cluster is restored from.
    pub(crate) backup: Option<Backup>,
    pub(crate) database: Database,
    pub(crate) locks: RefCell<LockChecker>,
    pub(crate) observations: RefCell<Observations>,
    pub(crate) ledger: RefCell<Ledger>,
    pub(crate) registers: RefCell<Registers>,
    pub(crate) revisions: RefCell<Revisions>,
}

/// What a cluster that has ended leaves to the next.
#[derive(Default)]
pub(crate) struct Remains {
    /// Its machines that have disks.
    pub(crate) machines: Vec<(NodeId, Machine)>,
    /// A backup that the next is to be restored from, the rows that it should hold, and the highest token.
    pub(crate) backup: Option<(Backup, Rows, Option<FencingToken>)>,
    /// No number that the tasks wrote is above this.
    pub(crate) last_number: u64,
}

impl Scenario {
    pub(crate) fn new(cluster: Cluster, plan: Plan, earlier: &Remains) -> Rc<Self> {
        let (backup, rows, token) = match earlier.backup.clone() {
            Some((backup, rows, token)) => (Some(backup), rows, token),
            None => (None, Rows::new(), None),
        };
        Rc::new(Self {
            cluster,
            members: RefCell::default(),
            clients: RefCell::default(),
            observations: RefCell::default(),
            intruder: Cell::new(None),
            is_working: Cell::new(true),
            heals_at: Cell::new(now()),
            database: Database::new(plan.database_loss),
            locks: RefCell::new(LockChecker::above(token)),
            ledger: RefCell::new(Ledger::new(earlier.last_number, &rows)),
            registers: RefCell::default(),
            revisions: RefCell::new(Revisions::new(backup.as_ref().map(Backup::revision), rows)),
            backup,
            plan,
        })
    }

    pub(crate) fn role(&self, id: NodeId) -> Option<Role> {
        if id.is_client() { Some(Role::CLIENT) } else { self.members.borrow().get(&id).copied() }
    }

    /// The machines of all members and clients.
    pub(crate) fn everyone(&self) -> Vec<NodeId> {
        [self.members(|_| true), self.cluster.clients()].concat()
    }

    /// The machines of all that can be granted a lock.
    pub(crate) fn lockers(&self) -> Vec<NodeId> {
        if self.plan.settings.is_centralized() { self.everyone() } else { self.members(|_| true) }
    }

    /// Whether the node on a machine keeps using the replicated store. Every other client does.
    pub(crate) fn uses_replica(&self, machine: NodeId) -> bool {
        self.plan.settings.replicated && (self.role(machine).is_some() || machine.0 % 2 == 1)
    }

    /// A machine that runs a client, which learns all but the size of its cache from the cluster.
    pub(crate) fn client(&self) -> Machine {
        let names = self.plan.settings.lock_cache;
        Machine::client().configure(move |builder| builder.lock_cache(names))
    }

    /// The members whose roles pass `test`.
    pub(crate) fn members(&self, test: impl Fn(Role) -> bool) -> Vec<NodeId> {
        self.members.borrow().iter().filter(|(_, role)| test(**role)).map(|(id, _)| *id).collect()
    }

    /// The role of a voter.
    pub(crate) fn voter(&self) -> Role {
        Role { votes: true, has_disk: true, has_copy: self.plan.settings.replicated }
    }

    /// A machine with the cluster's settings, which joins it.
    pub(crate) fn joiner(&self, role: Role) -> Machine {
        self.set_up(if role.has_disk { Machine::joiner() } else { Machine::joiner().diskless() }, role)
    }

    /// A machine with the cluster's settings, which founds it.
    pub(crate) fn founder(&self) -> Machine {
        let machine = self.set_up(Machine::founder(1..=self.plan.founders), self.voter());
        match self.backup.clone() {
            Some(backup) => machine.configure(move |builder| builder.restore(backup.clone())),
            None => machine,
        }
    }

    fn set_up(&self, machine: Machine, role: Role) -> Machine {
        let (settings, database) = (self.plan.settings, self.database.clone());
        machine.configure(move |builder| settings.apply(builder, role).participant(database.clone()))
    }

    /// Adds a member's machine, and doesn't start it.
    pub(crate) fn enrol(&self, id: NodeId, role: Role, machine: Machine) {
        self.members.borrow_mut().insert(id, role);
        self.cluster.add(id, machine);
    }

    /// Crashes a member's machine and takes it away.
    pub(crate) fn take_away(&self, id: NodeId) -> (Role, Machine) {
        let machine = self.cluster.remove(id);
        (self.members.borrow_mut().remove(&id).expect("it is a member"), machine)
    }

    /// Ends the run if a check has failed.
    pub(crate) fn must(&self, check: Result<(), Violation>) {
        check.unwrap_or_else(|violation| self.cluster.fail(violation));
    }

    /// A violation, with the status of every node.
    pub(crate) fn violation(&self, what: impl std::fmt::Display) -> Violation {
        Violation::new(format!("{what}\n{}", self.cluster.status()))
    }

    /// Awaits something that must happen soon after the random faults have ended.
    pub(crate) async fn in_time<T>(
        &self,
        what: &str,
        future: impl Future<Output = T>,
    ) -> Result<T, Violation> {
        let limit = self.heals_at.get().saturating_sub(now()) + TIME_TO_RECOVER;
        timeout(limit, future).await.map_err(|_| self.violation(format_args!("no progress: {what}")))
    }

    /// Waits until `obstacle` finds none, which must be soon after the random faults have ended.
    pub(crate) async fn until(&self, obstacle: impl Fn() -> Option<String>) -> Result<(), Violation> {
        let limit = self.heals_at.get().max(now()) + TIME_TO_RECOVER;
        while let Some(obstacle) = obstacle() {
            if now() > limit {
                return Err(self.violation(format_args!("no progress: {obstacle}")));
            }
            sleep(LEASE / 10).await;
        }
        Ok(())
    }

    /// Runs `call` on one of `nodes` after another, until it gives a result.
    pub(crate) async fn on_any<T: 'static>(
        &self,
        nodes: &[NodeId],
        call: impl AsyncFnOnce(Node) -> Option<T> + Clone + 'static,
    ) -> T {
        loop {
            if let Some(result) = self.cluster.spawn(rng().pick(nodes), call.clone()).await.flatten() {
                return result;
            }
            sleep(LEASE / 10).await;
        }
    }

    /// Why a member is not yet in full service, with its vote in the replicated store if it is due one.
    pub(crate) fn not_in_service(&self, id: NodeId) -> Option<String> {
        let Some(node) = self.cluster.try_node(id) else { return Some(format!("node {id} is down")) };
        if let Err(why) = node.readiness() {
            return Some(format!("node {id} is not ready: {why}"));
        }
        let (role, status) = (self.role(id)?, node.status());
        if status.view.is_none() {
            return Some(format!("node {id} has no view"));
        }
        let votes = status.replica.filter(|_| role.has_copy)?.votes;
        (votes != role.votes).then(|| format!("node {id} is {role:?}, and its vote in the store is {votes}"))
    }

    /// Waits until all of `nodes` have been in service, though not all at the same moment.
    pub(crate) async fn until_in_service(&self, nodes: &[NodeId]) -> Result<(), Violation> {
        let left = RefCell::new(nodes.to_vec());
        self.until(|| {
            left.borrow_mut().retain(|id| self.not_in_service(*id).is_some());
            left.borrow().first().and_then(|id| self.not_in_service(*id))
        })
        .await
    }
}
