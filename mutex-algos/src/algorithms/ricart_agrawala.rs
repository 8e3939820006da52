//! The Ricart-Agrawala algorithm (1981): ask everyone, and enter when all have replied.
//!
//! A node sends a timestamped `Request` to all the others. Each sends `Reply` at once, unless it is
//! inside or has an earlier request of its own. Then it defers the reply until it leaves.
//!
//! Both options need one more rule: a waiting node that replies to a node whose permission it already
//! has gives that permission back, and asks for it again. Without the rule both would enter.
//!
//! - **Guarantees** exclusion, and entry in the order of the requests' timestamps, or
//!   [by priority](RicartAgrawala::by_priority). Nobody starves.
//! - **Assumes** nothing more inside views. Bare, it assumes that no node ever fails: one that is
//!   silent blocks every name.
//! - **Costs** 2(N − 1) messages an entry, or from 0 up to that with
//!   [kept permissions](RicartAgrawala::keep_permissions), and 2 more each time that a priority
//!   overtakes. From a release to the next entry takes 1 message delay.
//! - **Pick it** for a few nodes, when a contended lock must pass on quickly and in order.

use std::collections::BTreeSet;

use entente_core::{NodeId, Timestamp};
use serde::{Deserialize, Serialize};

use super::per_name::{NameState, PerName, Phase};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in the Ricart-Agrawala algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RicartAgrawala {
    head_start: u32,
    keeps_permissions: bool,
    states: PerName<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    phase: Phase,
    /// The time by which this node's request is ordered: its Lamport time, plus a delay if its priority is
    /// low.
    place: u64,
    /// The nodes that have replied, and that this node has not replied to since.
    permissions: BTreeSet<NodeId>,
    /// The nodes that are owed a reply.
    deferred: BTreeSet<NodeId>,
}

impl NameState for State {}

/// What the nodes send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// May I enter? The number orders my request: its Lamport time, plus a delay if my priority is low.
    Request(u64),
    /// As far as I am concerned, you may.
    Reply,
}

impl RicartAgrawala {
    /// The textbook's algorithm: entry is in order of timestamp, and every request goes to all nodes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets a request count as `head_start` ticks of the Lamport clock earlier for each level of its
    /// priority. Later requests can overtake it only until the clock has moved on that far, so none
    /// starves. The clock ticks about twice for each grant of any name.
    #[must_use]
    pub fn by_priority(self, head_start: u32) -> Self {
        Self { head_start, ..self }
    }

    /// Keeps a node's permission until that node asks for it back (Roucairol and Carvalho, 1983), so
    /// only the nodes that use a name are asked again. One that needs to ask nobody may overtake an
    /// earlier request that has not reached it yet.
    #[must_use]
    pub fn keep_permissions(self) -> Self {
        Self { keeps_permissions: true, ..self }
    }
}

impl State {
    fn on_request(&mut self, theirs: Timestamp, step: &mut Step<'_, Message>) {
        let mine = Timestamp { time: self.place, node: step.me() };
        if self.phase == Phase::Inside || (self.phase == Phase::Waiting && mine < theirs) {
            self.deferred.insert(theirs.node);
            return;
        }
        step.send(theirs.node, Message::Reply);
        if self.permissions.remove(&theirs.node) && self.phase == Phase::Waiting {
            step.send(theirs.node, Message::Request(self.place));
        }
    }

    fn try_to_enter(&mut self, step: &mut Step<'_, Message>) {
        let all_agree = self.permissions.len() + 1 == step.view().members().len();
        self.phase.advance(all_agree, !self.deferred.is_empty(), step);
    }
}

impl Algorithm for RicartAgrawala {
    type Message = Message;

    fn name(&self) -> &'static str {
        match (self.head_start > 0, self.keeps_permissions) {
            (false, false) => "ricart-agrawala",
            (true, false) => "ricart-agrawala by priority",
            (false, true) => "ricart-agrawala with kept permissions",
            (true, true) => "ricart-agrawala by priority with kept permissions",
        }
    }

    fn restore(&mut self, holder: NodeId, _: Mode, step: &mut Step<'_, Message>) {
        if holder == step.me() {
            self.states.with(step, |state, _| state.phase = Phase::Inside);
        }
    }

    fn request(&mut self, ask: Ask, step: &mut Step<'_, Message>) {
        let delay = u64::from(u8::MAX - ask.priority) * u64::from(self.head_start);
        self.states.with(step, |state, step| {
            (state.phase, state.place) = (Phase::Waiting, step.tick().time.saturating_add(delay));
            for node in step.others().filter(|node| !state.permissions.contains(node)) {
                step.send(node, Message::Request(state.place));
            }
            state.try_to_enter(step);
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            let State { permissions, deferred, .. } = std::mem::take(state);
            if self.keeps_permissions {
                state.permissions = &permissions - &deferred;
                step.linger();
            }
            deferred.into_iter().for_each(|node| step.send(node, Message::Reply));
        });
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            match message {
                Message::Request(time) => state.on_request(Timestamp { time, node: from }, step),
                Message::Reply if state.phase == Phase::Waiting => drop(state.permissions.insert(from)),
                Message::Reply => {}
            }
            state.try_to_enter(step);
        });
    }

    /// Nobody need be told: a node that has dropped a permission asks for it again.
    fn forget(&mut self, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, _| {
            if state.phase == Phase::Idle {
                state.permissions.clear();
            }
        });
    }

    fn reset(&mut self) {
        self.states.clear();
    }

    fn names(&self) -> usize {
        self.states.len()
    }
}
