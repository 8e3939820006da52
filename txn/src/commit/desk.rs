//! Where the protocol's events go: to the callers who wait, to the store, and to outside participants.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::{Arc, OnceLock};

use entente_core::wait::{self, After};
use entente_core::{Host, StorageError, WeakRunner};

use super::agent::Input;
use super::clerk::Clerk;
use super::deadlocks::Transactions;
use super::errands::Errands;
use super::message::{Finding, Reply};
use super::protocol::{Event, Request};
use crate::{Error, TransactionId};

/// The way back to the protocol. Work may begin while the runner is starting, and then waits for it.
#[derive(Clone, Default)]
pub(super) struct Line(Arc<OnceLock<Option<WeakRunner<Transactions, Desk>>>>);

impl Line {
    pub(super) fn connect(&self, runner: Option<WeakRunner<Transactions, Desk>>) {
        self.0.get_or_init(|| runner);
    }

    /// Returns whether the protocol is running.
    pub(super) fn request(&self, requests: impl IntoIterator<Item = Request>) -> bool {
        let running = self.0.wait().as_ref().and_then(|runner| {
            runner.turn(|turn| {
                requests.into_iter().for_each(|request| turn.request(request));
                turn.is_running()
            })
        });
        running == Some(true)
    }
}

pub(super) struct Desk {
    /// Each transaction's caller, who is given the reply and a Lamport time.
    pub(super) callers: BTreeMap<TransactionId, wait::Reply<(Reply, u64)>>,
    pub(super) askers: BTreeMap<TransactionId, Vec<wait::Reply<Finding>>>,
    /// Operators' calls that wait for the log, in its order.
    pub(super) operators: VecDeque<wait::Reply<()>>,
    pub(super) leavers: Vec<wait::Reply<()>>,
    /// Why it has stopped.
    pub(super) stopped: Option<Error>,
    clerk: Arc<Clerk>,
    errands: Arc<Errands>,
}

impl Desk {
    pub(super) fn new(clerk: Arc<Clerk>, errands: Arc<Errands>) -> Self {
        let (callers, askers, operators, leavers, stopped) = Default::default();
        Self { callers, askers, operators, leavers, stopped, clerk, errands }
    }
}

impl Host<Transactions> for Desk {
    fn on_event(&mut self, event: Event, after: &mut After) {
        match event {
            Event::Told(id, reply, time) => {
                drop(self.callers.remove(&id).map(|caller| caller.send((reply, time), after)));
            }
            Event::Found(id, finding) => {
                for asker in self.askers.remove(&id).unwrap_or_default() {
                    let _ = asker.send(finding, after);
                }
            }
            Event::Synced => drop(self.operators.pop_front().map(|operator| operator.send((), after))),
            Event::Left => after.discard(mem::take(&mut self.leavers)),
            Event::Store(job) => {
                if self.clerk.push(Input::Job(job)) {
                    after.wake(self.clerk.clone().into());
                }
            }
            Event::Outside(name, call) => {
                let errands = self.errands.clone();
                after.run(move || errands.call(name, call));
            }
            Event::Log(proposal) => {
                let errands = self.errands.clone();
                after.run(move || errands.propose(proposal));
            }
        }
    }

    fn on_stop(&mut self, failure: Option<&StorageError>, after: &mut After) {
        self.stopped = Some(failure.map_or(Error::Closed, |failure| failure.clone().into()));
        after.discard((
            mem::take(&mut self.callers),
            mem::take(&mut self.askers),
            mem::take(&mut self.operators),
            mem::take(&mut self.leavers),
        ));
        let errands = self.errands.clone();
        after.run(move || errands.abandon());
        // No coordinator can reach its branches any more, so they must not go on holding locks.
        if self.clerk.push(Input::Stop) {
            after.wake(self.clerk.clone().into());
        }
    }
}
