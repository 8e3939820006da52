//! The Naimi-Tréhel algorithm (1987): requests follow a tree to the last node that asked.
//!
//! Each node points to the node that it believes asked `last`. A `Request` follows those pointers, and
//! turns each to the requester as it goes, which keeps the tree shallow. The node at the root notes the
//! requester as its `next`, and sends it the `Token` when it is done.
//!
//! At first every node points to the name's [home](Step::home), which has the token. A node can't just
//! go back to that, since the path from the home may lead through it. So one that has long had no use
//! for a name sends `Reclaim` to the home, which fetches the token as any node would. From then on the
//! home's path leads only through nodes that have asked since, and it answers `Forget`.
//!
//! - **Guarantees** exclusion, and entry in the order in which requests reach the root.
//! - **Assumes** nothing more inside views, each of which makes its trees and tokens anew. Bare, it
//!   assumes that no node ever fails: one that is silent swallows the requests and tokens that reach
//!   it, and a home that restarts makes a second token.
//! - **Costs** O(log N) messages an entry on average and N at worst, none if the token is here already,
//!   and about 4 to forget a name. From a release to the next entry takes 1 message delay.
//! - **Pick it** for many nodes, or to spread the work of many names over all of them.

use std::collections::BTreeMap;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::per_name::{NameState, PerName, Phase};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in the Naimi-Tréhel algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NaimiTrehel {
    states: PerName<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    phase: Phase,
    token: bool,
    /// Where requests go, unless this node is the root.
    last: Option<NodeId>,
    /// Who gets the token after this node.
    next: Option<NodeId>,
    /// The number of this node's `Reclaim`, if it has not asked for the token since.
    leaving: Option<u64>,
    /// At the home: the `Reclaim`s that wait for the token.
    leavers: BTreeMap<NodeId, u64>,
    /// Only at the home: a node that queued behind the home while the home was fetching the token for a
    /// `Reclaim`. If the home then wants to enter, it asks again, and passes the token to this node when it
    /// first arrives.
    ahead: Option<NodeId>,
}

impl NameState for State {
    fn initial(me: NodeId, home: NodeId) -> Self {
        Self { token: me == home, last: (me != home).then_some(home), ..Self::default() }
    }
}

/// What the nodes send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// The node with this id wants the token.
    Request(NodeId),
    /// Here it is.
    Token,
    /// Sent to the home: fetch the token, so that I can forget the name. The answer repeats the number.
    Reclaim(u64),
    /// I have fetched the token. Unless you have asked for it since, forget the name and point to me.
    Forget(u64),
}

impl NaimiTrehel {
    /// A node that has the tokens of the names whose home it is.
    pub fn new() -> Self {
        Self::default()
    }
}

impl State {
    /// Asks for the token, unless this node has it or has asked for it. Such a node is the root or has
    /// a `next`.
    fn fetch_token(&mut self, step: &mut Step<'_, Message>) {
        if let Some(last) = self.last.take_if(|_| self.next.is_none()) {
            step.send(last, Message::Request(step.me()));
        }
    }

    fn on_request(&mut self, requester: NodeId, step: &mut Step<'_, Message>) {
        match self.last {
            Some(last) => step.send(last, Message::Request(requester)),
            None => self.next = Some(requester),
        }
        // A node that has forgotten the name stays out of the tree.
        if !self.is_initial(step) {
            self.last = Some(requester);
        }
    }

    /// If the token is here: uses it, passes it on, or keeps it.
    fn handle_token(&mut self, step: &mut Step<'_, Message>) {
        if !self.token {
            return;
        }
        for (node, number) in std::mem::take(&mut self.leavers) {
            step.send(node, Message::Forget(number));
        }
        self.phase.advance(true, self.next.is_some(), step);
        if let Some(next) = self.next.take_if(|_| self.phase == Phase::Idle) {
            self.token = false;
            step.send(next, Message::Token);
        }
    }
}

impl Algorithm for NaimiTrehel {
    type Message = Message;

    fn name(&self) -> &'static str {
        "naimi-trehel"
    }

    fn restore(&mut self, holder: NodeId, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            if step.me() == holder {
                (state.phase, state.token, state.last) = (Phase::Inside, true, None);
            } else if step.me() == step.home() {
                (state.token, state.last) = (false, Some(holder));
            }
        });
    }

    fn request(&mut self, _: Ask, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            (state.phase, state.leaving, state.ahead) = (Phase::Waiting, None, state.next.take());
            state.fetch_token(step);
            state.handle_token(step);
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            state.phase = Phase::Idle;
            state.handle_token(step);
            if step.me() != step.home() {
                step.linger();
            }
        });
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            match message {
                Message::Request(requester) if step.others().any(|node| node == requester) => {
                    state.on_request(requester, step);
                }
                Message::Token => match state.ahead.take() {
                    Some(ahead) => step.send(ahead, Message::Token),
                    None => state.token = true,
                },
                Message::Reclaim(number) if step.me() == step.home() => {
                    state.leavers.insert(from, number);
                    state.fetch_token(step);
                }
                Message::Forget(number) if state.leaving == Some(number) => {
                    *state = State::initial(step.me(), step.home());
                }
                Message::Request(_) | Message::Reclaim(_) | Message::Forget(_) => {}
            }
            state.handle_token(step);
        });
    }

    fn forget(&mut self, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            if state.phase == Phase::Idle && !state.is_initial(step) {
                let number = *state.leaving.insert(step.tick().time);
                step.send(step.home(), Message::Reclaim(number));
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
