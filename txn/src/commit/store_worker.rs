//! Running the [`StoreParticipant`] on whichever thread has work for it.
//!
//! A thread that brings it an input runs it, outside the runner's lock, and also handles the inputs that other
//! threads bring meanwhile. So a read is served by the thread that received it and a vote is sent by the thread
//! that synced it, with no thread woken between. An input that may be slow goes to a blocking task instead,
//! since those threads also serve every other transaction.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Wake;

use entente_core::NodeId;
use entente_core::runtime::{Handle, TaskKind};
use parking_lot::Mutex;

use super::protocol::Request;
use super::requester::Requester;
use super::store_participant::{Input, StoreParticipant};
use super::tasks::spawn;
use crate::Store;

/// How many batches of inputs a borrowed thread handles before it leaves the rest to a blocking task.
const ROUNDS: usize = 16;

pub(super) struct StoreWorker {
    /// The inputs that wait, and the participant unless a thread is running it.
    state: Mutex<(VecDeque<Input>, Option<Box<StoreParticipant>>)>,
    requester: Requester,
    runtime: Handle,
}

impl StoreWorker {
    /// A worker that keeps its inputs until it is [started](Self::start).
    pub(super) fn new(requester: Requester, runtime: Handle) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), requester, runtime })
    }

    pub(super) fn start(self: &Arc<Self>, store: Store, node: NodeId) {
        let worker = Arc::downgrade(self);
        let notify = Arc::new(move |input| {
            if let Some(worker) = worker.upgrade().filter(|worker| worker.push(input)) {
                worker.wake();
            }
        });
        self.run(Box::new(StoreParticipant::new(store, node, notify)), false);
    }

    /// Queues an input. If it returns true, the caller must wake the worker once it holds no lock.
    pub(super) fn push(&self, input: Input) -> bool {
        let mut state = self.state.lock();
        state.0.push_back(input);
        state.0.len() == 1 && state.1.is_some()
    }

    fn run(self: &Arc<Self>, mut participant: Box<StoreParticipant>, may_block: bool) {
        let (mut inputs, mut reports) = (VecDeque::new(), Vec::new());
        for _ in (0..).take_while(|&round| may_block || round < ROUNDS) {
            let mut state = self.state.lock();
            if state.0.is_empty() {
                *state = (inputs, Some(participant));
                return;
            }
            mem::swap(&mut state.0, &mut inputs);
            drop(state);
            while let Some(input) = inputs.pop_front_if(|input| may_block || !participant.is_slow(input)) {
                participant.handle(input, &mut reports);
            }
            if !reports.is_empty() {
                self.requester.request(reports.drain(..).map(Request::Store));
            }
            if !inputs.is_empty() {
                let mut state = self.state.lock();
                inputs.append(&mut state.0);
                state.0 = inputs;
                break;
            }
        }
        let worker = self.clone();
        spawn(&self.runtime, TaskKind::Blocking, async move { worker.run(participant, true) });
    }
}

impl Wake for StoreWorker {
    fn wake(self: Arc<Self>) {
        let participant = self.state.lock().1.take();
        if let Some(participant) = participant {
            self.run(participant, false);
        }
    }
}
