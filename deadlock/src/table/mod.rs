//! A resource-allocation graph: who holds and who wants how much of what.

#![expect(clippy::disallowed_types, reason = "the maps are looked up and never iterated")]

mod pool;
mod reduction;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::ops::Bound::{Excluded, Unbounded};
use std::panic::Location;

pub use self::pool::Ticket;
pub(crate) use self::pool::{LOCK, Pool, Share};
use crate::{Abort, Policy, Reason, Standing, Victim};

/// What an owner asks of a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Need {
    /// To hold it beside other readers.
    Shared,
    /// To hold it alone.
    Exclusive,
    /// To turn a shared hold into an exclusive one. It goes ahead of the queue, since a queued writer
    /// could not be served before the shared hold ends anyway.
    Upgrade,
    /// Some of its interchangeable units.
    Units {
        /// How many.
        count: u32,
        /// How many there are in all.
        of: u32,
    },
}

impl Need {
    pub(crate) fn units(self) -> u64 {
        match self {
            Self::Shared => 1,
            Self::Exclusive => LOCK,
            Self::Upgrade => LOCK - 1,
            Self::Units { count, .. } => count.into(),
        }
    }

    pub(crate) fn capacity(self) -> u64 {
        if let Self::Units { of, .. } = self { of.into() } else { LOCK }
    }
}

/// A request that makes no sense, and changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadRequest {
    /// The count of units is zero, or more than there are.
    #[error("the count of units must be at least one, and at most as many as there are")]
    Count,
    /// The resource is in use as another kind of resource.
    #[error("the resource is in use with another number of units, or as a lock")]
    Mismatch,
    /// The owner has nothing to upgrade.
    #[error("only an owner that holds a resource shared can upgrade it")]
    NotShared,
}

/// Grants resources in order of asking, and never lets a deadlock stand.
///
/// It is a plain data structure over your own owner and resource types, for a scheduler or an event
/// loop: it blocks nobody, and says through [`next_outcome`](Self::next_outcome) which requests have
/// been granted or refused. An owner may have several requests out, and needs them all. A victim loses
/// its requests, and keeps what it holds until you release that. An idle resource takes no memory.
///
/// ```
/// use entente_deadlock::{Need, Policy, ResourceTable, Standing};
///
/// let (mut table, age) = (ResourceTable::new(Policy::default()), |job: &u64| Standing::new(*job));
/// let tape = Need::Units { count: 1, of: 2 };
/// for job in [1, 2, 1] {
///     table.request(job, "tapes", tape, age)?;
/// }
/// let closing = table.request(2, "tapes", tape, age)?;
/// let (ticket, outcome) = std::iter::from_fn(|| table.next_outcome()).last().unwrap();
/// assert!(ticket == closing && outcome.is_err());
/// # Ok::<(), entente_deadlock::BadRequest>(())
/// ```
#[derive(Clone, Debug)]
pub struct ResourceTable<O, R> {
    policy: Policy,
    pools: HashMap<R, Pool<O>>,
    owners: HashMap<O, OwnerEntry<R>>,
    outcomes: VecDeque<Outcome<O, R>>,
    tickets: u64,
}

type Outcome<O, R> = (Ticket, Result<(), Reason<O, R>>);

/// What one owner holds and waits for.
#[derive(Clone, Debug)]
struct OwnerEntry<R> {
    holds: BTreeSet<R>,
    waits: BTreeMap<Ticket, R>,
}

impl<R> Default for OwnerEntry<R> {
    fn default() -> Self {
        Self { holds: BTreeSet::new(), waits: BTreeMap::new() }
    }
}

impl<O: Clone + Ord + Hash, R: Clone + Ord + Hash> ResourceTable<O, R> {
    /// An empty table. Under a policy that prevents deadlock it still detects what that can't prevent,
    /// such as an owner that waits for itself.
    pub fn new(policy: Policy) -> Self {
        Self { policy, pools: HashMap::new(), owners: HashMap::new(), outcomes: VecDeque::new(), tickets: 0 }
    }

    /// Asks for `resource`. The answer comes through [`next_outcome`](Self::next_outcome), under the
    /// returned ticket. `standing` ranks owners when a victim is needed. Reports name the line of this call.
    #[track_caller]
    pub fn request(
        &mut self,
        owner: O,
        resource: R,
        need: Need,
        standing: impl FnMut(&O) -> Standing,
    ) -> Result<Ticket, BadRequest> {
        let pool = self.pools.get(&resource);
        let held = pool.and_then(|pool| pool.holders.get(&owner));
        if !(1..=need.capacity()).contains(&need.units()) {
            return Err(BadRequest::Count);
        } else if pool.is_some_and(|pool| pool.capacity != need.capacity()) {
            return Err(BadRequest::Mismatch);
        } else if need == Need::Upgrade && held.is_none_or(|held| held.units == LOCK) {
            return Err(BadRequest::NotShared);
        }
        let ticket = self.enqueue(&owner, &resource, need, Location::caller());
        self.apply_policy(&owner, standing);
        Ok(ticket)
    }

    /// Releases the units that a request for `need` is granted, or as many of them as `owner` holds. So
    /// [`Need::Upgrade`] downgrades, and [`Need::Exclusive`] ends any hold.
    pub fn release(&mut self, owner: &O, resource: &R, need: Need) {
        self.take_back(owner, resource, need.units());
        self.serve(resource);
    }

    /// Withdraws a request of `owner`. Returns false if it has already been granted or refused.
    pub fn cancel(&mut self, owner: &O, ticket: Ticket) -> bool {
        self.dequeue(owner, ticket).map(|resource| self.serve(&resource)).is_some()
    }

    /// The next request that was granted or refused. Call it until it is `None` after every change.
    pub fn next_outcome(&mut self) -> Option<Outcome<O, R>> {
        self.outcomes.pop_front()
    }

    /// Whether nothing is held or asked for.
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.owners.is_empty()
    }

    /// Queues a request and grants it if it can. If it has to wait, the caller must either cancel it or call
    /// [`apply_policy`](Self::apply_policy).
    pub(crate) fn enqueue(&mut self, owner: &O, resource: &R, need: Need, site: &'static Location) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket { after_upgrades: need != Need::Upgrade, number: self.tickets };
        let pool = self.pools.entry(resource.clone()).or_insert_with(|| Pool::new(need.capacity()));
        pool.queue.insert(ticket, (owner.clone(), Share { units: need.units(), site }));
        self.owners.entry(owner.clone()).or_default().waits.insert(ticket, resource.clone());
        self.serve(resource);
        ticket
    }

    /// Applies the policy to the waits of `owner`. Every new deadlock passes through the owner that has
    /// just asked or been handed something, so nobody else need be looked at.
    pub(crate) fn apply_policy(&mut self, owner: &O, mut standing: impl FnMut(&O) -> Standing) {
        let victim = if let Policy::Detect(victim) = self.policy {
            victim
        } else {
            let aborts = self.prevent(owner, &mut standing);
            self.abort(aborts);
            Victim::Youngest
        };
        if self.may_be_deadlocked(owner) {
            let found = victim.break_all(standing, |victims| reduction::deadlock(self, owner, victims));
            self.abort(found.into_iter().map(Abort::from).collect());
        }
    }

    /// Moves units from one holder to another. The caller must then apply the policy to `to`.
    pub(crate) fn hand_over(&mut self, from: &O, to: &O, resource: &R, share: Share) {
        self.take_back(from, resource, share.units);
        if self.pools.get_mut(resource).is_some_and(|pool| pool.take(to, share)) {
            self.owners.entry(to.clone()).or_default().holds.insert(resource.clone());
        }
    }

    /// Takes in a pool that was kept elsewhere while nobody queued for it.
    pub(crate) fn adopt(&mut self, resource: &R, pool: Pool<O>) {
        for holder in pool.holders.keys() {
            self.owners.entry(holder.clone()).or_default().holds.insert(resource.clone());
        }
        self.pools.insert(resource.clone(), pool);
    }

    /// Removes a pool that was [adopted](Self::adopt) and returns it, unless it has a queue.
    pub(crate) fn evict(&mut self, resource: &R, capacity: u64) -> Option<Pool<O>> {
        if self.pools.get(resource).is_some_and(|pool| !pool.queue.is_empty()) {
            return None;
        }
        let pool = self.pools.remove(resource).unwrap_or_else(|| Pool::new(capacity));
        for holder in pool.holders.keys() {
            self.update(holder, |entry| entry.holds.remove(resource));
        }
        Some(pool)
    }

    /// Releases units without serving the queue.
    pub(crate) fn take_back(&mut self, owner: &O, resource: &R, units: u64) {
        let Some(pool) = self.pools.get_mut(resource) else { return };
        if pool.give_back(owner, units) > 0 && !pool.holders.contains_key(owner) {
            self.update(owner, |entry| entry.holds.remove(resource));
        }
    }

    /// Grants from the head of a queue for as long as it can.
    pub(crate) fn serve(&mut self, resource: &R) {
        let Some(pool) = self.pools.get_mut(resource) else { return };
        while let Some(head) = pool.queue.first_entry().filter(|head| head.get().1.units <= pool.free) {
            let (ticket, (owner, share)) = head.remove_entry();
            pool.take(&owner, share);
            let entry = self.owners.entry(owner).or_default();
            entry.holds.extend(entry.waits.remove(&ticket));
            self.outcomes.push_back((ticket, Ok(())));
        }
        if pool.holders.is_empty() {
            self.pools.remove(resource);
        }
    }

    pub(crate) fn is_waiting(&self, owner: &O, ticket: Ticket) -> bool {
        self.owners.get(owner).is_some_and(|entry| entry.waits.contains_key(&ticket))
    }

    /// A quick test that saves most searches. It goes backwards from `owner`, over those that wait for it, who are
    /// usually far fewer than those ahead of it in a long queue. If it runs out of them without coming back, no
    /// cycle passes through `owner`. It gives up after a few steps, since the search then costs no more.
    fn may_be_deadlocked(&self, owner: &O) -> bool {
        const STEPS: usize = 64;
        let Some((owner, _)) = self.owners.get_key_value(owner).filter(|(_, entry)| !entry.waits.is_empty())
        else {
            return false;
        };
        let (mut next, mut to_visit, mut steps) = (Some(owner), Vec::new(), 0);
        while let Some(entry) = next.map(|it| &self.owners[it]) {
            let for_holds = entry.holds.iter().map(|held| self.pools[held].queue.range(..));
            let behind = entry
                .waits
                .iter()
                .map(|(ticket, on)| self.pools[on].queue.range((Excluded(ticket), Unbounded)));
            steps += entry.holds.len() + entry.waits.len();
            if steps > STEPS {
                return true;
            }
            for (_, (waiter, _)) in for_holds.chain(behind).flatten() {
                steps += 1;
                if waiter == owner || steps > STEPS {
                    return true;
                }
                to_visit.push(waiter);
            }
            next = to_visit.pop();
        }
        false
    }

    /// Whom a policy of prevention aborts, given the waits of `owner`.
    fn prevent(&self, owner: &O, mut standing: impl FnMut(&O) -> Standing) -> Vec<Abort<O, R>> {
        let Some(entry) = self.owners.get(owner).filter(|entry| !entry.waits.is_empty()) else {
            return Vec::new();
        };
        if let Policy::WoundWait = self.policy {
            // A running owner can't be stopped, so one that blocks an older owner is aborted only now
            // that it would wait itself.
            for held in &entry.holds {
                for (waiter, _) in self.pools[held].queue.values() {
                    let wounds = self.policy.prevent(waiter, held, [owner.clone()], &mut standing);
                    if !wounds.is_empty() {
                        return wounds;
                    }
                }
            }
        }
        let aborts_for = |(ticket, on): (&Ticket, &R)| {
            self.policy.prevent(owner, on, self.pools[on].blockers(*ticket).cloned(), &mut standing)
        };
        entry.waits.iter().flat_map(aborts_for).collect()
    }

    fn abort(&mut self, aborts: Vec<Abort<O, R>>) {
        let mut freed = Vec::new();
        for Abort { victim, reason } in aborts {
            while let Some(&ticket) = self.owners.get(&victim).and_then(|entry| entry.waits.keys().next()) {
                freed.extend(self.dequeue(&victim, ticket));
                self.outcomes.push_back((ticket, Err(reason.clone())));
            }
        }
        freed.iter().for_each(|resource| self.serve(resource));
    }

    fn dequeue(&mut self, owner: &O, ticket: Ticket) -> Option<R> {
        let resource = self.update(owner, |entry| entry.waits.remove(&ticket))??;
        self.pools.get_mut(&resource)?.queue.remove(&ticket);
        Some(resource)
    }

    /// Changes an owner's entry, and removes it if the owner no longer holds or waits.
    fn update<T>(&mut self, owner: &O, change: impl FnOnce(&mut OwnerEntry<R>) -> T) -> Option<T> {
        let entry = self.owners.get_mut(owner)?;
        let result = change(entry);
        if entry.holds.is_empty() && entry.waits.is_empty() {
            self.owners.remove(owner);
        }
        Some(result)
    }
}
