//! The centralized algorithm: one coordinator keeps a queue for each name.
//!
//! A node sends `Request` to the coordinator, enters on `Grant`, and sends `Release` when it leaves.
//!
//! - **Guarantees** exclusion, shared holds and counted permits, in the order of its [`Policy`].
//! - **Assumes** nothing more inside views. Bare, it assumes that the coordinator and the holders
//!   never fail.
//! - **Costs** 3 messages an entry, and 2 message delays from a release to the next entry. A holder
//!   that caches is sent one `Wanted` when another asks.
//! - **Pick it** unless you have a reason not to.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use entente_core::{NodeId, Time, Timestamp};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Algorithm, Ask, Step};
use crate::mode::Load;
use crate::{Mode, Name};

mod policy;

pub use policy::{Policy, Waiting};

/// One node's part in the centralized algorithm. The view's leader is the coordinator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Centralized {
    policy: Policy,
    /// The names that are held or wanted. It is empty except at the coordinator.
    locks: BTreeMap<Name, Lock>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Lock {
    /// Each node that holds it, how, and how many times.
    holders: SmallVec<[(NodeId, Mode, u32); 1]>,
    /// The waiting requests in order of arrival, with at most one from each node.
    queue: SmallVec<[Waiting; 1]>,
    /// The place in `queue` of the request whose turn it is.
    first: Option<usize>,
    /// Whether the exclusive holder has been told that the lock is wanted.
    holder_told: bool,
}

/// What nodes and their coordinator send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// May I enter, in this mode? The numbers are my priority and the Lamport time of my request.
    Request(Mode, u8, u64),
    /// You may.
    Grant,
    /// You may, and another is waiting already.
    GrantAndWanted,
    /// Another is waiting: leave once you are done.
    Wanted,
    /// I have left.
    Release(Mode),
    /// Take my request out of the queue.
    Withdraw,
    /// Your request was still in the queue, and I have taken it out.
    Withdrawn,
}

impl Centralized {
    /// The algorithm with grants in order of arrival.
    pub fn new() -> Self {
        Self::default()
    }

    /// The algorithm with grants in the order of `policy`.
    pub fn with_policy(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// See [`internal::request_ahead_of`](crate::internal::request_ahead_of).
    pub(crate) fn ahead_of(&self, node: NodeId, name: &Name) -> Option<&Waiting> {
        let Lock { queue, first, .. } = self.locks.get(name)?;
        queue.get((*first)?).filter(|first| first.node() != node && queue.iter().any(|it| it.node() == node))
    }

    /// See [`internal::claimants`](crate::internal::claimants).
    pub(crate) fn claimants(
        &self,
        from: Bound<&Name>,
    ) -> impl Iterator<Item = (&Name, impl Iterator<Item = (NodeId, bool)>)> {
        self.locks.range((from, Bound::Unbounded)).map(|(name, Lock { holders, queue, .. })| {
            (name, holders.iter().map(|hold| (hold.0, true)).chain(queue.iter().map(|it| (it.node(), false))))
        })
    }

    /// Changes the coordinator's record of a name, and grants what can then be granted.
    fn coordinate(
        &mut self,
        step: &mut Step<'_, Message>,
        change: impl FnOnce(&mut Lock, &mut Step<'_, Message>),
    ) {
        let mut entry = match self.locks.entry(step.name().clone()) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(vacant) => vacant.insert_entry(Lock::default()),
        };
        let lock = entry.get_mut();
        change(lock, step);
        // Nobody overtakes the request whose turn it is, so readers can't starve a writer.
        loop {
            lock.first = self.policy.choose(&lock.queue, step.now());
            let Some(next) = lock.first.filter(|at| lock.admits(&lock.queue[*at])) else { break };
            let next = lock.queue.remove(next);
            lock.hold(next.node(), next.mode);
            lock.holder_told = step.caching() && !lock.queue.is_empty();
            step.send(next.node(), if lock.holder_told { Message::GrantAndWanted } else { Message::Grant });
        }
        match lock.holders[..] {
            [] => drop(entry.remove()),
            [(holder, Mode::EXCLUSIVE, _)]
                if step.caching() && !lock.holder_told && !lock.queue.is_empty() =>
            {
                lock.holder_told = true;
                step.send(holder, Message::Wanted);
            }
            _ => {}
        }
    }
}

impl Lock {
    fn admits(&self, request: &Waiting) -> bool {
        let held = self.holders.iter().fold(Load::NONE, |load, (_, mode, times)| load.with(*mode, *times));
        held.with(request.mode, 1).fits()
    }

    fn hold(&mut self, node: NodeId, mode: Mode) {
        match self.holders.iter_mut().find(|hold| (hold.0, hold.1) == (node, mode)) {
            Some((_, _, times)) => *times = times.saturating_add(1),
            None => self.holders.push((node, mode, 1)),
        }
    }

    fn release(&mut self, node: NodeId, mode: Mode) {
        self.holders.retain(|hold| {
            hold.2 -= u32::from((hold.0, hold.1) == (node, mode));
            hold.2 > 0
        });
    }

    fn enqueue(&mut self, asked: Timestamp, mode: Mode, priority: u8, arrived: Time) {
        self.dequeue(asked.node);
        self.queue.push(Waiting { asked, mode, priority, arrived });
    }

    fn dequeue(&mut self, node: NodeId) -> bool {
        self.queue.iter().position(|it| it.node() == node).map(|at| self.queue.remove(at)).is_some()
    }
}

impl Algorithm for Centralized {
    type Message = Message;

    fn name(&self) -> &'static str {
        "centralized"
    }

    fn shares(&self) -> bool {
        true
    }

    fn is_coordinated(&self) -> bool {
        true
    }

    fn reset(&mut self) {
        self.locks.clear();
    }

    fn amend(&mut self, node: NodeId, holds: &[(Mode, u32)], step: &mut Step<'_, Message>) {
        self.coordinate(step, |lock, _| {
            lock.dequeue(node);
            lock.holders.retain(|hold| hold.0 != node);
            lock.holders.extend(holds.iter().filter(|it| it.1 > 0).map(|&(mode, times)| (node, mode, times)));
        });
    }

    #[inline]
    fn claims(&self, node: NodeId, name: &Name) -> usize {
        let Some(Lock { holders, queue, .. }) = self.locks.get(name) else { return 0 };
        let waits = queue.iter().rev().any(|it| it.node() == node);
        holders.iter().filter(|hold| hold.0 == node).count() + usize::from(waits)
    }

    fn ahead(&self, name: &Name) -> Vec<NodeId> {
        let Some(Lock { holders, queue, first, .. }) = self.locks.get(name) else { return Vec::new() };
        let nodes = holders.iter().map(|hold| hold.0).chain(first.map(|at| queue[at].node()));
        nodes.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn has_waiters(&self, name: &Name) -> bool {
        self.locks.get(name).is_some_and(|lock| !lock.queue.is_empty())
    }

    fn request(&mut self, ask: Ask, step: &mut Step<'_, Message>) {
        let request = Message::Request(ask.mode, ask.priority, step.tick().time);
        step.send(step.view().leader(), request);
    }

    fn withdraw(&mut self, step: &mut Step<'_, Message>) {
        step.send(step.view().leader(), Message::Withdraw);
    }

    fn release(&mut self, mode: Mode, step: &mut Step<'_, Message>) {
        step.send(step.view().leader(), Message::Release(mode));
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        match message {
            Message::Grant => step.enter(),
            Message::GrantAndWanted => {
                step.enter();
                step.wanted();
            }
            Message::Wanted => step.wanted(),
            Message::Withdrawn => step.withdrawn(),
            Message::Request(mode, priority, time) => self.coordinate(step, |lock, step| {
                lock.enqueue(Timestamp { time, node: from }, mode, priority, step.now());
            }),
            Message::Release(mode) => self.coordinate(step, |lock, _| lock.release(from, mode)),
            Message::Withdraw => self.coordinate(step, |lock, step| {
                // If it is not in the queue, its grant is on the way.
                if lock.dequeue(from) {
                    step.send(from, Message::Withdrawn);
                }
            }),
        }
    }

    fn names(&self) -> usize {
        self.locks.len()
    }
}
