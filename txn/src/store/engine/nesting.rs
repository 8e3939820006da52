//! Deadlocks that run through a transaction which was [begun inside another](crate::kv::enclosing).

use std::collections::{BTreeMap, VecDeque};

use entente_deadlock::Wait;

use super::Engine;
use crate::kv::enclosing::{INNER, deadlock_with};
use crate::store::scheduler::Slot;
use crate::{Error, TransactionId};

impl Engine {
    /// Notes that the `enclosing` transactions wait for `inner`, and aborts it if it waits for one of them in turn.
    pub(crate) fn check_nesting(&mut self, inner: Slot, enclosing: &[TransactionId]) -> Option<Error> {
        self.txns[inner].wait.as_ref()?;
        let new = enclosing.iter().filter(|&&outer| self.enclosing.insert((outer, inner)));
        self.txns[inner].enclosed_by.extend(new);
        let error = self.deadlock_within(inner, enclosing)?;
        self.abort(inner, error.clone());
        self.apply_signals();
        Some(error)
    }

    /// The transactions that `slot` waits for: those in its way, and those that were begun inside it.
    fn awaited_by(&self, slot: Slot) -> impl Iterator<Item = Slot> {
        let (id, wait) = (self.txns[slot].attempt.id, &self.txns[slot].wait);
        let inner = self.enclosing.range((id, Slot::default())..).take_while(move |(outer, _)| *outer == id);
        wait.iter().flat_map(move |(_, blocked)| self.blockers(slot, blocked)).chain(inner.map(|it| it.1))
    }

    fn deadlock_within(&self, inner: Slot, enclosing: &[TransactionId]) -> Option<Error> {
        // For each transaction that the search has reached, the one that waits for it.
        let (mut reached_from, mut frontier) = (BTreeMap::from([(inner, inner)]), VecDeque::from([inner]));
        let outer = loop {
            let slot = frontier.pop_front()?;
            if enclosing.contains(&self.txns[slot].attempt.id) {
                break slot;
            }
            for next in self.awaited_by(slot) {
                reached_from.entry(next).or_insert_with(|| {
                    frontier.push_back(next);
                    slot
                });
            }
        };
        let describe = |slot: Slot| {
            let awaited = self.txns[slot].wait.as_ref().map(|(_, blocked)| blocked.on.to_string());
            Wait::new(self.txns[slot].attempt.to_string(), awaited.unwrap_or(INNER.into()))
        };
        let back =
            std::iter::successors(Some(reached_from[&outer]), |&at| (at != inner).then(|| reached_from[&at]));
        let mut path = Vec::from_iter(back.map(describe));
        path.reverse();
        deadlock_with(path, self.txns[outer].attempt.id)
    }
}
