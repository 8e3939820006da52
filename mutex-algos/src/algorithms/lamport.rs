//! Lamport's algorithm (1978): every node keeps a copy of one queue, ordered by timestamp.
//!
//! A node sends a timestamped `Request` to all the others, which queue it and answer `Ack`. It enters
//! once all have answered and its request heads its own queue: links keep order, so no earlier
//! request can still be on its way. When it leaves it sends `Release` to all.
//!
//! - **Guarantees** exclusion, and entry in the order of the requests' timestamps.
//! - **Assumes** nothing more inside views. Bare, it assumes that no node ever fails: one that is
//!   silent blocks every name.
//! - **Costs** 3(N − 1) messages an entry, and 1 message delay from a release to the next entry.
//! - **Pick it** to study it. [Ricart-Agrawala](super::ricart_agrawala) promises the same for less.

use std::collections::BTreeSet;

use entente_core::{NodeId, Timestamp};
use serde::{Deserialize, Serialize};

use super::per_name::{NameState, PerName, Phase};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in Lamport's algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lamport {
    states: PerName<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    phase: Phase,
    /// Every request that has not been released, this node's among them.
    queue: BTreeSet<Timestamp>,
    /// The nodes that have yet to acknowledge this node's request.
    awaited: BTreeSet<NodeId>,
}

impl NameState for State {}

/// What the nodes send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// Queue my request, made at this Lamport time.
    Request(u64),
    /// I have queued it. Any request that I make from now on has a later timestamp.
    Ack,
    /// I have left: take my request out.
    Release,
}

impl Lamport {
    /// A node that knows of no request.
    pub fn new() -> Self {
        Self::default()
    }
}

impl State {
    fn enqueue(&mut self, request: Timestamp) {
        self.dequeue(request.node);
        self.queue.insert(request);
    }

    fn dequeue(&mut self, node: NodeId) {
        self.queue.retain(|request| request.node != node);
    }

    fn try_to_enter(&mut self, step: &mut Step<'_, Message>) {
        let is_first = self.queue.first().is_some_and(|request| request.node == step.me());
        self.phase.advance(is_first && self.awaited.is_empty(), self.queue.len() > 1, step);
    }
}

impl Algorithm for Lamport {
    type Message = Message;

    fn name(&self) -> &'static str {
        "lamport"
    }

    fn restore(&mut self, holder: NodeId, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.enqueue(Timestamp { time: 0, node: holder });
            if holder == step.me() {
                state.phase = Phase::Inside;
            }
        });
    }

    fn request(&mut self, _: Ask, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            let request = step.tick();
            (state.phase, state.awaited) = (Phase::Waiting, step.others().collect());
            state.enqueue(request);
            step.broadcast(Message::Request(request.time));
            state.try_to_enter(step);
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.phase = Phase::Idle;
            state.dequeue(step.me());
            step.broadcast(Message::Release);
        });
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            match message {
                Message::Request(time) => {
                    state.enqueue(Timestamp { time, node: from });
                    step.send(from, Message::Ack);
                }
                Message::Ack => drop(state.awaited.remove(&from)),
                Message::Release => state.dequeue(from),
            }
            state.try_to_enter(step);
        });
    }

    fn reset(&mut self) {
        self.states.clear();
    }

    fn names(&self) -> usize {
        self.states.len()
    }
}
