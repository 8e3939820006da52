//! Who waits for whom, so that deadlocks across stores can be found and broken.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Context, Poll};

use entente_deadlock::Reason;

use crate::{Attempt, Conflict, Store};

/// A transaction that can't go on until others do. It has at most one wait on a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Wait {
    /// No other wait has this number while the store is open.
    pub number: u64,
    /// Who waits.
    pub waiter: Attempt,
    /// How much it has done on this store, for choosing a victim.
    pub work: u64,
    /// What for, as text for people.
    pub resource: String,
    /// Who is in its way. Some that it waits for only through one of these are left out.
    pub blockers: Vec<Attempt>,
}

/// A change in who waits for whom.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitEvent {
    /// A wait began, or one with the same number now has other blockers.
    Began(Wait),
    /// A wait that was reported is over.
    Ended(Wait),
}

/// Reports the waits on a store as they change. One that begins and ends between two polls is missed.
#[derive(Debug)]
pub struct WaitWatcher {
    store: Store,
    changes: u64,
    known: BTreeMap<u64, Wait>,
    events: VecDeque<WaitEvent>,
}

impl WaitWatcher {
    /// The next change. Ends come before beginnings.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<WaitEvent> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(event);
            }
            let mut waker = Some(cx.waker().clone());
            let waits = self.store.with(|engine| {
                let changed =
                    std::mem::replace(&mut self.changes, engine.wait_changes) != engine.wait_changes;
                if !changed && !engine.watchers.iter().any(|old| old.will_wake(cx.waker())) {
                    engine.watchers.extend(waker.take());
                }
                changed.then(|| engine.waits())
            });
            let Some(waits) = waits else { return Poll::Pending };
            let mut gone = std::mem::take(&mut self.known);
            let mut began = Vec::new();
            for wait in waits {
                if gone.remove(&wait.number).is_none_or(|old| old.blockers != wait.blockers) {
                    began.push(WaitEvent::Began(wait.clone()));
                }
                self.known.insert(wait.number, wait);
            }
            self.events.extend(gone.into_values().map(WaitEvent::Ended).chain(began));
        }
    }
}

/// Watching waits. Deadlocks within the store are broken by the store itself.
impl Store {
    /// The waits that are going on, oldest first.
    pub fn waits(&self) -> Vec<Wait> {
        self.with(|engine| engine.waits())
    }

    /// Follows the waits, starting with those that are going on.
    pub fn watch_waits(&self) -> WaitWatcher {
        WaitWatcher { store: self.clone(), changes: 0, known: BTreeMap::new(), events: VecDeque::new() }
    }

    /// Aborts the transaction whose wait has this [number](Wait::number), and frees what it holds here.
    /// If that wait is over, it does nothing and returns `false`.
    pub fn abort_waiter(&self, number: u64, reason: Reason) -> bool {
        self.with(|engine| engine.abort_waiter(number, Conflict::Deadlock(reason).into()))
    }
}
