//! What the three locks share: a pool of units, which moves into its domain's table while anyone queues.
//!
//! A lock without a queue can be on no cycle. So it keeps its pool to itself, and is taken and released
//! under a mutex of its own. The first to queue moves the pool into the table, where every wait of the
//! domain is seen at one instant. The domain's mutex is always taken before a lock's.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, LazyLock};

use entente_core::sync::Mutex;
use entente_core::wait::{After, Answer, Reply, oneshot};

use super::Owner;
use super::owner::Name;
use crate::table::{Pool, Stake};
use crate::{Error, Need, Policy, ResourceTable, Ticket};

/// A set of locks under one [`Policy`]. A cycle is seen only if all its locks are in one domain.
///
/// Locks that are given none share one for the whole process, which detects and aborts the youngest.
#[derive(Clone)]
pub struct Domain(Arc<Mutex<Contended>>);

struct Contended {
    table: ResourceTable<Owner, Name>,
    waiters: BTreeMap<Ticket, Waiter>,
}

/// The hold goes through the reply, so a grant to a waiter that has gone releases itself.
struct Waiter {
    reply: Reply<Result<Hold, Error>>,
    hold: Hold,
    units: u64,
}

/// A request that has been queued.
pub(super) struct Queued {
    ticket: Ticket,
    cell: Arc<Cell>,
    pub(super) answer: Answer<Result<Hold, Error>>,
}

impl Domain {
    /// A domain with no locks yet.
    pub fn new(policy: Policy) -> Self {
        Self(Arc::new(Mutex::new(Contended { table: ResourceTable::new(policy), waiters: BTreeMap::new() })))
    }

    /// Changes the table with `cells` in it, then tells the waiters what came of that.
    fn with<T>(&self, cells: &[Arc<Cell>], change: impl FnOnce(&mut Contended, &mut After) -> T) -> T {
        let mut after = After::new();
        let mut state = self.0.lock();
        for cell in cells {
            if let Some(pool) = cell.quiet.lock().take() {
                state.table.adopt(&cell.name, pool);
            }
        }
        let result = change(&mut state, &mut after);
        while let Some((ticket, outcome)) = state.table.next_outcome() {
            let Some(Waiter { reply, mut hold, units }) = state.waiters.remove(&ticket) else { continue };
            let outcome = match outcome {
                Ok(()) => {
                    hold.units = units;
                    Ok(hold)
                }
                Err(reason) => {
                    // It holds no units, so dropping it takes no lock but its owner's.
                    drop(hold);
                    Err(reason.map(|owner| owner.to_string(), |name| name.to_string()).into())
                }
            };
            if let Err(unwanted) = reply.send(outcome, &mut after) {
                after.discard(unwanted);
            }
        }
        for cell in cells {
            let mut quiet = cell.quiet.lock();
            if quiet.is_none() {
                *quiet = state.table.evict(&cell.name, cell.capacity);
            }
        }
        result
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").finish_non_exhaustive()
    }
}

/// A lock's name in reports, and optionally its rank and domain. A plain string will do for one.
///
/// ```
/// use entente_deadlock::Error;
/// use entente_deadlock::sync::{Label, Mutex};
///
/// let users = Mutex::new(Label::new("users").rank(1), ());
/// let orders = Mutex::new(Label::new("orders").rank(2), ());
/// let _orders = orders.lock()?;
/// assert!(matches!(users.lock(), Err(Error::Violation(_))));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Label {
    name: String,
    rank: Option<u64>,
    domain: Option<Domain>,
}

impl Label {
    /// A name, which need not be unique.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), rank: None, domain: None }
    }

    /// Refuses this lock to any owner that holds one of the same or a higher rank.
    #[must_use]
    pub fn rank(self, rank: u64) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Puts the lock in `domain`.
    #[must_use]
    pub fn domain(self, domain: &Domain) -> Self {
        Self { domain: Some(domain.clone()), ..self }
    }
}

impl From<&str> for Label {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Label {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

pub struct Cell {
    pub(super) name: Name,
    pub(super) rank: Option<u64>,
    capacity: u64,
    domain: Domain,
    /// The pool, unless the domain's table has it.
    quiet: Mutex<Option<Pool<Owner>>>,
}

impl Cell {
    pub(super) fn new(label: Label, capacity: u64) -> Arc<Self> {
        static PROCESS: LazyLock<Domain> = LazyLock::new(|| Domain::new(Policy::default()));
        Arc::new(Self {
            name: Name::new(label.name, |_| ()),
            rank: label.rank,
            capacity,
            domain: label.domain.unwrap_or_else(|| PROCESS.clone()),
            quiet: Mutex::new(Some(Pool::new(capacity))),
        })
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// Units of a cell that an owner has, which are none until they are granted. Dropping it releases them.
#[derive(Debug)]
pub struct Hold {
    pub(super) cell: Arc<Cell>,
    pub(super) owner: Owner,
    units: u64,
    /// The owner's discipline counts it.
    admitted: bool,
}

impl Hold {
    pub(super) fn new(cell: &Arc<Cell>, owner: &Owner, admitted: bool) -> Self {
        Self { cell: cell.clone(), owner: owner.clone(), units: 0, admitted }
    }

    /// The fast path: takes the units if they are free and nobody queues.
    pub(super) fn take_quietly(&mut self, need: Need, site: &'static Location) -> bool {
        let stake = Stake { units: need.units(), site };
        let taken = self.cell.quiet.lock().as_mut().is_some_and(|pool| pool.take(&self.owner, stake));
        self.units = if taken { stake.units } else { 0 };
        taken
    }

    pub(super) fn absorb(&mut self, mut other: Self) {
        self.units += std::mem::take(&mut other.units);
    }

    pub(super) fn hand_over(&mut self, to: &Owner, site: &'static Location) {
        let Self { cell, owner, units, .. } = &*self;
        cell.domain.with(std::slice::from_ref(cell), |state, _| {
            state.table.hand_over(owner, to, &cell.name, Stake { units: *units, site });
            state.table.settle(to, |owner| owner.state().standing);
        });
        self.discharge();
        self.owner = to.clone();
    }

    fn discharge(&mut self) {
        if std::mem::take(&mut self.admitted) {
            self.owner.state().discipline.release(&self.cell.name);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.discharge();
        let Self { cell, owner, units, .. } = &*self;
        if *units == 0 || cell.quiet.lock().as_mut().map(|pool| pool.give_back(owner, *units)).is_some() {
            return;
        }
        cell.domain.with(std::slice::from_ref(cell), |state, _| {
            state.table.take_back(owner, &cell.name, *units);
            state.table.serve(&cell.name);
        });
    }
}

/// Queues for all of `parts`, of which there is at least one, in one step. Any two such requests are
/// then in the same order in every queue that they share, so they can't wait for each other.
pub(super) fn enqueue(
    owner: &Owner,
    parts: Vec<(Hold, Need)>,
    site: &'static Location,
    may_wait: bool,
) -> Result<Vec<Queued>, Error> {
    let cells: Vec<_> = parts.iter().map(|(hold, _)| hold.cell.clone()).collect();
    let domain = &cells[0].domain;
    if cells.iter().any(|cell| !Arc::ptr_eq(&cell.domain.0, &domain.0)) {
        return Err(Error::MixedDomains);
    }
    let (queued, busy) = domain.with(&cells, |state, after| {
        let mut queued = Vec::with_capacity(parts.len());
        for (hold, need) in parts {
            let ticket = state.table.enqueue(owner, &hold.cell.name, need, site);
            let (reply, answer) = oneshot();
            queued.push(Queued { ticket, cell: hold.cell.clone(), answer });
            state.waiters.insert(ticket, Waiter { reply, hold, units: need.units() });
        }
        let busy = !may_wait && queued.iter().any(|part| state.table.is_waiting(owner, part.ticket));
        if busy {
            state.cancel(owner, &queued, after);
        } else {
            state.table.settle(owner, |owner| owner.state().standing);
        }
        (queued, busy)
    });
    if busy { Err(Error::Busy) } else { Ok(queued) }
}

pub(super) fn withdraw(owner: &Owner, queued: &[Queued]) {
    let cells: Vec<_> = queued.iter().map(|part| part.cell.clone()).collect();
    if let Some(first) = cells.first() {
        first.domain.with(&cells, |state, after| state.cancel(owner, queued, after));
    }
}

impl Contended {
    fn cancel(&mut self, owner: &Owner, queued: &[Queued], after: &mut After) {
        for part in queued.iter().rev() {
            if self.table.cancel(owner, part.ticket) {
                after.discard(self.waiters.remove(&part.ticket));
            }
        }
    }
}
