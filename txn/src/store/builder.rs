//! Describing and opening a store.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use entente_core::runtime::{Handle, TaskKind, Threads};
use entente_core::{Incarnation, Member, NodeId, Storage, StorageError};
use entente_deadlock::Policy;

use crate::limits::DEFAULT_QUOTA;
use crate::store::constraint::Constraint;
use crate::store::engine::Engine;
use crate::store::lock::DEFAULT_ESCALATION;
use crate::store::log::{Checkpointer, Recovered, Wal};
use crate::store::scheduler::{Locking, Optimistic, Scheduler, TimestampOrdering};
use crate::{Check, Concurrency, Error, KeyRange, Store, TransactionId, Violation};

/// What a commit survives once it is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Durability {
    /// A power cut.
    #[default]
    Synced,
    /// The death of the process. A power cut may take the latest commits, each whole, and may take a
    /// branch's vote, which breaks two-phase commit.
    Unsynced,
}

/// The builder's choices that a store still needs after it is opened.
#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) concurrency: Concurrency,
    pub(crate) timeout: Option<Duration>,
    pub(crate) retry_limit: Option<u32>,
    /// The node that the store belongs to, if that has no disk and so must refuse writes.
    pub(crate) diskless: Option<NodeId>,
    pub(crate) constraints: Vec<Constraint>,
}

/// The choices for a [`Store`]. None is stored, so each may change from one start to the next.
#[must_use]
pub struct Builder {
    settings: Settings,
    name: String,
    origin: Option<Member>,
    durability: Durability,
    policy: Policy,
    escalation: usize,
    slack: u64,
    quota: u64,
    runtime: Option<Handle>,
}

/// The origin in the ids of a store that belongs to no node. It differs for each store of a process, so that a
/// transaction on one is never taken for a transaction on another.
fn lone_origin() -> Member {
    static STORES: AtomicU64 = AtomicU64::new(0);
    Member { incarnation: Incarnation(STORES.fetch_add(1, Ordering::Relaxed)), ..TransactionId::ZERO.origin }
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            name: "store".to_owned(),
            origin: None,
            durability: Durability::default(),
            policy: Policy::default(),
            escalation: DEFAULT_ESCALATION,
            slack: 32 << 20,
            quota: DEFAULT_QUOTA,
            runtime: None,
        }
    }
}

impl Builder {
    /// The scheduler; two-phase locking by default. It can't change while branches are in doubt.
    pub fn concurrency(mut self, concurrency: Concurrency) -> Self {
        self.settings.concurrency = concurrency;
        self
    }

    /// What a commit survives; a power cut by default.
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// How two-phase locking deals with deadlock; by default it aborts the youngest on a cycle.
    pub fn deadlock_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Under two-phase locking, a transaction with more locks than this tries to lock whole tables
    /// instead; 4,096 by default.
    pub fn escalate_after(self, locks: usize) -> Self {
        Self { escalation: locks, ..self }
    }

    /// Aborts a transaction that waits this long for others in one operation. By default it waits on.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Makes [`Store::transact`] return a conflict after this many retries. By default it goes on.
    pub fn retry_limit(mut self, retries: u32) -> Self {
        self.settings.retry_limit = Some(retries);
        self
    }

    /// A checkpoint begins when the log has grown to twice the data plus this; 32 MiB by default.
    pub fn checkpoint_slack(self, bytes: u64) -> Self {
        Self { slack: bytes, ..self }
    }

    /// Refuses commits that make the data grow past this [size](Store::size); 16 GiB by default. A store that
    /// is larger already still opens, and serves everything else.
    pub fn quota(self, bytes: u64) -> Self {
        Self { quota: bytes, ..self }
    }

    /// The name of the store's log in its [`Storage`]; `store` by default.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Sets the node and incarnation that go into transaction ids.
    pub(crate) fn origin(self, origin: Member) -> Self {
        Self { origin: Some(origin), ..self }
    }

    pub(crate) fn runtime(self, runtime: Handle) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// Makes the store refuse writes, since it belongs to this node, which has no disk.
    pub(crate) fn diskless(mut self, node: NodeId) -> Self {
        self.settings.diskless = Some(node);
        self
    }

    /// Adds a rule that is checked when a transaction that wrote to `table` commits or prepares. If it
    /// returns an error, the transaction aborts. It may be run more than once for a commit.
    ///
    /// A rule that relates two tables must be added for each of them.
    ///
    /// ```
    /// use entente_txn::{Error, Operations, Store};
    ///
    /// let store = Store::builder()
    ///     .constraint("orders have a customer", "orders", |check| {
    ///         for customer in check.written().into_iter().filter_map(|(_, value)| value) {
    ///             check.get("customers", &customer)?.ok_or("no such customer")?;
    ///         }
    ///         Ok(())
    ///     })
    ///     .in_memory();
    /// let refused = store.transact(|txn| txn.put("orders", "1", "ann"));
    /// assert!(matches!(refused, Err(Error::Violated { .. })));
    /// ```
    pub fn constraint(
        mut self,
        name: impl Into<String>,
        table: &str,
        rule: impl Fn(&mut Check<'_>) -> Result<(), Violation> + Send + Sync + 'static,
    ) -> Self {
        let table = KeyRange::default().span(table);
        self.settings.constraints.push(Constraint { name: name.into(), table, rule: Box::new(rule) });
        self
    }

    /// Opens the store in `storage`, or creates it, and recovers what was committed or prepared.
    pub fn open(self, storage: impl Storage) -> Result<Store, Error> {
        if let Some(error) = self.settings.constraints.iter().find_map(|rule| rule.table.as_ref().err()) {
            return Err(error.clone());
        }
        let (mut recovered, log) = Recovered::open(&storage, &self.name)?;
        let syncs = self.durability == Durability::Synced;
        let runtime = self.handle();
        // The log of a node with no disk is in memory and takes no writes, so it needs no thread of its own.
        let kind = match self.settings.diskless {
            Some(_) => TaskKind::Quick,
            None => TaskKind::Dedicated("entente-log".to_owned()),
        };
        let wal = Arc::new(Wal::new(Box::new(storage), log, recovered.end, syncs, runtime.clone()));
        let log = Checkpointer::new(wal.clone(), self.slack, recovered.size, recovered.progress.take());
        let store = self.build(recovered, Some(log), runtime.clone())?;
        let spawned = runtime.spawn(kind, wal.task());
        spawned.map_err(|error| StorageError::io("start the log's task", error))?;
        Ok(store)
    }

    /// A store with no log, whose data is gone when it is dropped.
    pub fn in_memory(self) -> Store {
        let runtime = self.handle();
        self.build(Recovered::default(), None, runtime).expect("nothing is in doubt in a new store")
    }

    fn handle(&self) -> Handle {
        self.runtime.clone().unwrap_or_else(|| Handle::new(Threads::default()))
    }

    fn build(self, recovered: Recovered, log: Option<Checkpointer>, runtime: Handle) -> Result<Store, Error> {
        let (concurrency, wal) = (self.settings.concurrency, log.as_ref().map(|log| log.wal.clone()));
        let scheduler = |time| -> Box<dyn Scheduler> {
            match concurrency {
                Concurrency::Locking => Box::new(Locking::new(self.policy, self.escalation)),
                Concurrency::Optimistic => Box::<Optimistic>::default(),
                Concurrency::Timestamp => Box::new(TimestampOrdering::after(time)),
            }
        };
        let engine = Engine::new(
            concurrency,
            scheduler,
            self.origin.unwrap_or_else(lone_origin),
            self.quota,
            recovered,
            log,
        )?;
        Ok(Store::new(engine, wal, self.settings, runtime))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).finish_non_exhaustive()
    }
}
