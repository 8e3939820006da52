//! The [`Agent`] under threads.
//!
//! Whichever thread brings it an input runs it, outside the runner's lock, and takes on what others bring
//! meanwhile. So a read is served by the transport's thread and a vote is sent by the log's, with no thread
//! woken between. What may be slow goes to the pool, since the transport's thread also carries heartbeats.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Wake;

use entente_core::NodeId;
use parking_lot::Mutex;

use super::agent::{Agent, Input};
use super::desk::Line;
use super::pool::Pool;
use super::protocol::Request;
use crate::Store;

/// How many batches a borrowed thread does before it leaves the rest to the pool.
const ROUNDS: usize = 16;

pub(super) struct Clerk {
    /// The agent is `None` while a thread runs it.
    state: Mutex<(VecDeque<Input>, Option<Box<Agent>>)>,
    line: Line,
    pool: Pool,
}

impl Clerk {
    /// It keeps its inputs until it is [opened](Self::open).
    pub(super) fn new(line: Line, pool: Pool) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), line, pool })
    }

    pub(super) fn open(self: &Arc<Self>, store: Store, node: NodeId) {
        let clerk = Arc::downgrade(self);
        let bell = Arc::new(move |input| {
            if let Some(clerk) = clerk.upgrade().filter(|clerk| clerk.push(input)) {
                clerk.wake();
            }
        });
        self.run(Box::new(Agent::new(store, node, bell)), false);
    }

    /// Queues an input. If it returns true, the caller must wake the clerk once it holds no lock.
    pub(super) fn push(&self, input: Input) -> bool {
        let mut state = self.state.lock();
        state.0.push_back(input);
        state.0.len() == 1 && state.1.is_some()
    }

    fn run(self: &Arc<Self>, mut agent: Box<Agent>, may_block: bool) {
        let (mut inputs, mut reports) = (VecDeque::new(), Vec::new());
        for _ in (0..).take_while(|&round| may_block || round < ROUNDS) {
            let mut state = self.state.lock();
            if state.0.is_empty() {
                *state = (inputs, Some(agent));
                return;
            }
            mem::swap(&mut state.0, &mut inputs);
            drop(state);
            while let Some(input) = inputs.pop_front_if(|input| may_block || !agent.is_slow(input)) {
                agent.handle(input, &mut reports);
            }
            if !reports.is_empty() {
                self.line.request(reports.drain(..).map(Request::Store));
            }
            if !inputs.is_empty() {
                let mut state = self.state.lock();
                inputs.append(&mut state.0);
                state.0 = inputs;
                break;
            }
        }
        let clerk = self.clone();
        self.pool.run(move || clerk.run(agent, true));
    }
}

impl Wake for Clerk {
    fn wake(self: Arc<Self>) {
        let agent = self.state.lock().1.take();
        if let Some(agent) = agent {
            self.run(agent, false);
        }
    }
}
