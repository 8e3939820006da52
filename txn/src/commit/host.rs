//! Where the protocol's events go: to the callers who wait, to the store, and to outside participants.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use entente_core::runtime::Pending;
use entente_core::wait::{After, Answer};
use entente_core::{Host, StorageError};

use super::deadlocks::{Bridge, Transactions};
use super::decision_log::DecisionLogCalls;
use super::message::{Finding, Reply};
use super::outside_calls::OutsideCalls;
use super::protocol::Event;
use super::store_participant::Input;
use super::store_worker::StoreWorker;
use crate::{Error, TransactionId};

pub(super) struct CommitHost {
    /// The callers of transactions. Each is given a reply, and the latest Lamport time that a store has shown.
    pub(super) callers: Pending<TransactionId, (Reply, u64)>,
    /// The users who have asked how each transaction ended.
    askers: BTreeMap<TransactionId, Pending<u64, Finding>>,
    /// The operators' requests that wait to be synced, which happens in the order of their ids.
    operators: Pending<u64, ()>,
    /// The calls of `close` that wait for the last commits.
    closers: Pending<u64, ()>,
    last_request_id: u64,
    /// Why the protocol has stopped, if it has.
    pub(super) stopped: Option<Error>,
    store: Arc<StoreWorker>,
    outside: Arc<OutsideCalls>,
    decision_log: Option<Arc<DecisionLogCalls>>,
    bridge: Bridge,
}

impl CommitHost {
    pub(super) fn new(
        store: Arc<StoreWorker>,
        outside: Arc<OutsideCalls>,
        decision_log: Option<Arc<DecisionLogCalls>>,
        bridge: Bridge,
    ) -> Self {
        let (callers, askers, operators, closers, last_request_id, stopped) = Default::default();
        Self {
            callers,
            askers,
            operators,
            closers,
            last_request_id,
            stopped,
            store,
            outside,
            decision_log,
            bridge,
        }
    }

    fn next_request_id(&mut self) -> u64 {
        self.last_request_id += 1;
        self.last_request_id
    }

    /// The answer to the next [`Event::Found`] for `id`.
    pub(super) fn await_finding(&mut self, id: TransactionId, after: &mut After) -> Answer<Finding> {
        let request_id = self.next_request_id();
        self.askers.entry(id).or_default().insert(request_id, after)
    }

    /// The answer to the [`Event::Synced`] of an operator's request that is made next.
    pub(super) fn await_synced(&mut self, after: &mut After) -> Answer<()> {
        let request_id = self.next_request_id();
        self.operators.insert(request_id, after)
    }

    /// The answer to the next [`Event::Left`].
    pub(super) fn await_left(&mut self, after: &mut After) -> Answer<()> {
        let request_id = self.next_request_id();
        self.closers.insert(request_id, after)
    }

    fn tell_store(&self, input: Input, after: &mut After) {
        if self.store.push(input) {
            after.wake(self.store.clone().into());
        }
    }
}

impl Host<Transactions> for CommitHost {
    fn on_event(&mut self, event: Event, after: &mut After) {
        match event {
            Event::Answer(id, reply, time) => drop(self.callers.answer_in_batch(&id, (reply, time), after)),
            Event::Found(id, finding) => {
                self.askers.remove(&id).unwrap_or_default().answer_all(|_| finding, after)
            }
            Event::Synced => {
                let oldest = self.operators.ids().next().copied();
                oldest.and_then(|id| self.operators.answer(&id, (), after));
            }
            Event::Left => self.closers.answer_all(drop, after),
            Event::Store(job) => self.tell_store(Input::Job(job), after),
            Event::Outside(name, call) => {
                let outside = self.outside.clone();
                after.run(move || outside.call(name, call));
            }
            Event::Chase(to, message) => {
                let bridge = self.bridge.clone();
                after.run(move || bridge.carry(to, *message));
            }
            Event::Log(proposal) => {
                if let Some(log) = self.decision_log.clone() {
                    after.run(move || log.propose(proposal));
                }
            }
        }
    }

    fn on_stop(&mut self, failure: Option<&StorageError>, after: &mut After) {
        self.stopped = Some(failure.map_or(Error::Closed, |failure| failure.clone().into()));
        self.callers.cancel_all(after);
        self.operators.cancel_all(after);
        self.closers.cancel_all(after);
        mem::take(&mut self.askers).values_mut().for_each(|askers| askers.cancel_all(after));
        let outside = self.outside.clone();
        after.run(move || outside.abort_sealed());
        // No coordinator can reach this store's open branches any more, so they must not go on holding locks.
        self.tell_store(Input::Stop, after);
    }
}
