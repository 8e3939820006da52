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

use super::sites::{self, Phase, Sites};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in Lamport's algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lamport {
    sites: Sites<Site>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Site {
    phase: Phase,
    /// Every request that has not been released, this node's among them.
    queue: BTreeSet<Timestamp>,
    /// Who is yet to acknowledge this node's request.
    awaited: BTreeSet<NodeId>,
}

impl sites::Site for Site {}

/// What the nodes send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// Queue my request, made at this Lamport time.
    Request(u64),
    /// I have. Any request that I make from now on is later.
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

impl Site {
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
        self.sites.with(step, |site, step| {
            site.enqueue(Timestamp { time: 0, node: holder });
            if holder == step.me() {
                site.phase = Phase::Inside;
            }
        });
    }

    fn request(&mut self, _: Ask, step: &mut Step<'_, Message>) {
        self.sites.with(step, |site, step| {
            let request = step.tick();
            (site.phase, site.awaited) = (Phase::Waiting, step.others().collect());
            site.enqueue(request);
            step.broadcast(Message::Request(request.time));
            site.try_to_enter(step);
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.sites.with(step, |site, step| {
            site.phase = Phase::Idle;
            site.dequeue(step.me());
            step.broadcast(Message::Release);
        });
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.sites.with(step, |site, step| {
            match message {
                Message::Request(time) => {
                    site.enqueue(Timestamp { time, node: from });
                    step.send(from, Message::Ack);
                }
                Message::Ack => drop(site.awaited.remove(&from)),
                Message::Release => site.dequeue(from),
            }
            site.try_to_enter(step);
        });
    }

    fn reset(&mut self) {
        self.sites.clear();
    }

    fn names(&self) -> usize {
        self.sites.len()
    }
}
