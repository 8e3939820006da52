//! The Suzuki-Kasami algorithm (1985): tell everyone, and whoever has the token sends it.
//!
//! A node without the token sends a numbered `Request` to all the others. Each notes the highest
//! number from each node (the textbook's RN). The token carries the number of each node's last request
//! that was served (LN), which tells a waiting request from an old one, and a queue of those who wait.
//!
//! Requests are numbered by the Lamport clock, so no counter is kept for a name. Its token starts at
//! the name's [home](Step::home). A node that has long had no use for a name tells the others to
//! `Forget` its request, and sends the token home if it has it.
//!
//! - **Guarantees** exclusion, and that no node enters twice while another is in the token's queue.
//! - **Assumes** nothing more inside views, each of which makes its tokens anew. Bare, it assumes that
//!   no node ever fails: a token is lost with its holder, and a home that restarts makes a second one.
//! - **Costs** N messages an entry, or none if the token is here already, and up to N more to forget a
//!   name. From a release to the next entry takes 1 message delay.
//! - **Pick it** for a few nodes and a few hot names. Unlike in Ricart-Agrawala, a slow node delays
//!   only the tokens that pass through it.

use std::collections::{BTreeMap, VecDeque};

use entente_core::{NodeId, Timestamp};
use serde::{Deserialize, Serialize};

use super::per_name::{NameState, PerName, Phase};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in the Suzuki-Kasami algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SuzukiKasami {
    states: PerName<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    phase: Phase,
    /// RN: the number of each node's latest request.
    requested: BTreeMap<NodeId, u64>,
    token: Option<Token>,
}

impl NameState for State {
    fn initial(me: NodeId, home: NodeId) -> Self {
        Self { token: (me == home).then(Token::default), ..Self::default() }
    }
}

/// The right to enter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token {
    /// LN: for each node, a number up to which its requests have been served.
    served: BTreeMap<NodeId, u64>,
    /// The requests that wait, each as its number and its node.
    queue: VecDeque<Timestamp>,
}

/// What the nodes send each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// I want the token, and this is the number of my request.
    Request(u64),
    /// Here it is.
    Token(Box<Token>),
    /// My requests have all been served: you need not remember them.
    Forget,
}

impl SuzukiKasami {
    /// A node that has the tokens of the names whose home it is.
    pub fn new() -> Self {
        Self::default()
    }
}

impl State {
    /// A home that has forgotten LN may take a late request for a new one, so a token can come
    /// unasked. It is then passed on like any other.
    fn on_token(&mut self, mut token: Token, step: &mut Step<'_, Message>) {
        let me = step.me();
        token.queue.retain(|request| step.others().any(|node| node == request.node));
        token.served.insert(me, self.requested.get(&me).copied().unwrap_or_else(|| step.tick().time));
        self.token = Some(token);
    }

    /// If the token is here: queues those who wait, and uses it, passes it on or keeps it.
    fn handle_token(&mut self, step: &mut Step<'_, Message>) {
        let Some(token) = &mut self.token else { return };
        for (&node, &time) in self.requested.iter().filter(|(node, _)| **node != step.me()) {
            let is_queued = || token.queue.iter().any(|queued| queued.node == node && queued.time >= time);
            if Some(&time) > token.served.get(&node) && !is_queued() {
                // The node may be queued for an old request that was mistaken for a new one. Its new
                // request must not inherit that place.
                token.queue.retain(|queued| queued.node != node);
                token.queue.push_back(Timestamp { time, node });
            }
        }
        self.phase.advance(true, !token.queue.is_empty(), step);
        if self.phase != Phase::Idle {
            return;
        }
        if let Some(next) = token.queue.pop_front() {
            self.send_token(next.node, step);
        } else if step.me() != step.home() {
            step.linger();
        } else if self.requested.is_empty() {
            token.served.clear();
        }
    }

    fn send_token(&mut self, to: NodeId, step: &mut Step<'_, Message>) {
        if let Some(token) = self.token.take() {
            step.send(to, Message::Token(token.into()));
        }
    }
}

impl Algorithm for SuzukiKasami {
    type Message = Message;

    fn name(&self) -> &'static str {
        "suzuki-kasami"
    }

    fn restore(&mut self, holder: NodeId, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| match holder == step.me() {
            true => (state.phase, state.token) = (Phase::Inside, Some(Token::default())),
            false => state.token = None,
        });
    }

    fn request(&mut self, _: Ask, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.phase = Phase::Waiting;
            if state.token.is_none() {
                let number = step.tick().time;
                state.requested.insert(step.me(), number);
                step.broadcast(Message::Request(number));
            }
            state.handle_token(step);
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.phase = Phase::Idle;
            if state.requested.contains_key(&step.me()) {
                step.linger();
            }
            state.handle_token(step);
        });
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            match message {
                Message::Request(number) => drop(state.requested.insert(from, number)),
                Message::Token(token) => state.on_token(*token, step),
                Message::Forget => drop(state.requested.remove(&from)),
            }
            state.handle_token(step);
        });
    }

    fn forget(&mut self, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            if state.phase != Phase::Idle {
                return;
            }
            if state.requested.remove(&step.me()).is_some() {
                step.broadcast(Message::Forget);
            }
            if step.me() != step.home() {
                state.send_token(step.home(), step);
            }
            state.handle_token(step);
        });
    }

    fn reset(&mut self) {
        self.states.clear();
    }

    fn names(&self) -> usize {
        self.states.len()
    }
}
