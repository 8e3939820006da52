//! The token ring (Le Lann, 1977): a token goes round the nodes in order of id, and whoever has it may
//! enter once before passing it on.
//!
//! The textbook's token circles for ever. This one carries the number of hops that it still has to
//! make, and rests when they are used up. A node that uses a moving token sends it on for a whole lap,
//! so a busy ring runs just as in the textbook. A node that wants a token which isn't on its way sends
//! `Wake` round the ring after it. Links keep order, so `Wake` can't overtake the token and miss it.
//!
//! A name's token starts at the name's [home](Step::home), and is sent back there once it has long
//! been idle. A lost token is made again exactly once: a new view has one for each name, at its holder
//! or else at its home, and drops every message of the old view.
//!
//! - **Guarantees** exclusion, and entry in ring order: no node enters twice while another waits for
//!   a token that is on its way.
//! - **Assumes** nothing more inside views. Bare, it assumes that no node ever fails: one that is
//!   silent breaks the ring, and a name's home that restarts makes a second token.
//! - **Costs** 1 message an entry at full load, N to fetch a resting token, and none while idle. From
//!   a release to the next entry takes 1 to N − 1 message delays.
//! - **Pick it** when every node wants the same lock all the time.

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::per_name::{NameState, PerName, Phase};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in the token ring.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TokenRing {
    states: PerName<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    phase: Phase,
    /// If the token is here: how many more hops it has to make.
    token: Option<usize>,
    /// Whether the token is on its way here, so that there is no need to send `Wake`.
    expected: bool,
}

impl NameState for State {
    fn initial(me: NodeId, home: NodeId) -> Self {
        Self { token: (me == home).then_some(0), ..Self::default() }
    }
}

/// What a node sends to the next one in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// The token, which has this many more hops to make.
    Token(usize),
    /// The token must go at least as far as this node.
    Wake(NodeId),
}

impl TokenRing {
    /// A node that has the tokens of the names whose home it is.
    pub fn new() -> Self {
        Self::default()
    }
}

fn send_on(message: Message, step: &mut Step<'_, Message>) {
    let successor = step.others().find(|node| *node > step.me()).or_else(|| step.others().next());
    step.send(successor.unwrap_or(step.me()), message);
}

/// How many hops lead from this node to another, if that is a member.
fn hops_to(node: NodeId, step: &Step<'_, Message>) -> Option<usize> {
    let (ring, size) = (step.view().ids(), step.view().members().len());
    let place = |node| ring.clone().position(|id| id == node);
    Some((place(node)? + size - place(step.me())?) % size)
}

impl State {
    fn on_wake(&mut self, waiter: NodeId, step: &mut Step<'_, Message>) {
        let Some(distance @ 1..) = hops_to(waiter, step) else { return };
        match &mut self.token {
            Some(hops) => *hops = distance.max(*hops),
            // The token isn't between the waiter and this node, so it passes the waiter on its way here.
            None if self.expected => {}
            None => send_on(Message::Wake(waiter), step),
        }
    }

    /// If the token is here: uses it, passes it on, or lets it rest.
    fn handle_token(&mut self, step: &mut Step<'_, Message>) {
        let Some(hops) = self.token else { return };
        self.phase.advance(true, hops > 0, step);
        if self.phase == Phase::Idle && hops > 0 {
            (self.token, self.expected) = (None, hops >= step.view().members().len());
            send_on(Message::Token(hops - 1), step);
        } else if self.phase == Phase::Idle && step.me() != step.home() {
            step.linger();
        }
    }
}

impl Algorithm for TokenRing {
    type Message = Message;

    fn name(&self) -> &'static str {
        "token-ring"
    }

    fn restore(&mut self, holder: NodeId, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| match holder == step.me() {
            true => (state.phase, state.token) = (Phase::Inside, Some(0)),
            false => state.token = None,
        });
    }

    fn request(&mut self, _: Ask, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.phase = Phase::Waiting;
            if state.token.is_none() && !state.expected {
                state.expected = true;
                send_on(Message::Wake(step.me()), step);
            }
            state.handle_token(step);
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.phase = Phase::Idle;
            state.token = state.token.map(|hops| if hops > 0 { step.view().members().len() } else { 0 });
            state.handle_token(step);
        });
    }

    fn on_message(&mut self, _: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            match message {
                Message::Token(hops) => {
                    (state.token, state.expected) = (Some(hops.min(step.others().count())), false);
                }
                Message::Wake(waiter) => state.on_wake(waiter, step),
            }
            state.handle_token(step);
        });
    }

    fn forget(&mut self, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            if state.phase == Phase::Idle && state.token.is_some() {
                state.token = hops_to(step.home(), step);
                state.handle_token(step);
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
