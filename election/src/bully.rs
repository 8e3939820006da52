//! The bully algorithm (Garcia-Molina, 1982): the highest-ranked live node wins.
//!
//! A node that misses the leader sends `Election` to all that outrank it. Each of those answers `Ok`
//! and holds an election of its own. A node that gets no answer has won, and tells the others with
//! `Coordinator`.
//!
//! - **Guarantees** that all live nodes agree on the highest-ranked of them.
//! - **Assumes** nothing more inside views. Bare, it assumes that a live node answers within the
//!   electorate's patience. Under a partition that is false, and each side elects a leader.
//! - **Costs** N − 2 messages at best, when the successor is the first to notice, and O(N²) at worst.
//! - **Pick it** when it matters which node leads, or by default.

use entente_core::{Context, Never, NodeId, Protocol};
use serde::{Deserialize, Serialize};

use crate::{Call, Candidate, Elected, Election, Electorate};

/// One node's part in the bully algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bully {
    electorate: Electorate,
    awaiting: Option<Awaiting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Awaiting {
    Answer,
    Coordinator,
    /// That node has just won, and `Election`s from before that may still arrive. If each began the
    /// election again, they would multiply.
    Stragglers(NodeId),
}

/// What bullies send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// Is anyone above me alive?
    Election,
    /// I am: stand down.
    Ok,
    /// I have won.
    Coordinator,
}

impl Bully {
    /// A node that has no electorate yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn me(&self, cx: &Context<'_, Self>) -> Option<Candidate> {
        self.electorate.get(cx.id()).filter(|me| me.stands)
    }

    fn hold_election(&mut self, cx: &mut Context<'_, Self>) {
        let Some(me) = self.me(cx) else { return self.stop(cx) };
        let mut higher = self.electorate.nodes.iter().filter(|node| node.stands && **node > me).peekable();
        if higher.peek().is_none() {
            return self.win(cx);
        }
        higher.for_each(|node| cx.send(node.id, Message::Election));
        self.awaiting = Some(Awaiting::Answer);
        cx.set_timer((), self.electorate.patience);
    }

    fn win(&mut self, cx: &mut Context<'_, Self>) {
        let Some(me) = self.me(cx) else { return self.stop(cx) };
        for node in self.electorate.nodes.iter().filter(|node| **node < me || !node.stands) {
            cx.send(node.id, Message::Coordinator);
        }
        self.acclaim(me.id, cx);
    }

    fn acclaim(&mut self, winner: NodeId, cx: &mut Context<'_, Self>) {
        self.awaiting = Some(Awaiting::Stragglers(winner));
        cx.set_timer((), self.electorate.patience);
        cx.emit(Elected(winner));
    }

    fn on_election(&mut self, from: NodeId, cx: &mut Context<'_, Self>) {
        cx.send(from, Message::Ok);
        let stands = |id| self.electorate.get(id).is_some_and(|node| node.stands);
        match self.awaiting {
            Some(Awaiting::Answer | Awaiting::Coordinator) => {}
            Some(Awaiting::Stragglers(winner)) if winner == cx.id() => cx.send(from, Message::Coordinator),
            Some(Awaiting::Stragglers(winner)) if stands(winner) => {}
            _ => self.hold_election(cx),
        }
    }

    fn stop(&mut self, cx: &mut Context<'_, Self>) {
        self.awaiting = None;
        cx.cancel_timer(());
    }
}

impl Protocol for Bully {
    type Message = Message;
    type Request = Call;
    type Event = Elected;
    type Record = Never;
    type Timer = ();

    fn on_request(&mut self, call: Call, cx: &mut Context<'_, Self>) {
        match call {
            Call::Electorate(electorate) => self.electorate = electorate,
            Call::Start => self.hold_election(cx),
            Call::Stop => self.stop(cx),
        }
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, Self>) {
        match message {
            Message::Election if self.me(cx).is_some() => self.on_election(from, cx),
            Message::Ok if self.awaiting == Some(Awaiting::Answer) => {
                // The node that answered may have to wait for answers itself.
                self.awaiting = Some(Awaiting::Coordinator);
                cx.set_timer((), 2 * self.electorate.patience);
            }
            // A node that we can't rank may well outrank us, and would answer a challenge by winning again.
            Message::Coordinator if self.electorate.get(from).is_none() => {}
            Message::Coordinator if self.me(cx) > self.electorate.get(from) => self.hold_election(cx),
            Message::Coordinator => self.acclaim(from, cx),
            Message::Election | Message::Ok => {}
        }
    }

    fn on_timer(&mut self, (): (), cx: &mut Context<'_, Self>) {
        match self.awaiting {
            Some(Awaiting::Answer) => self.win(cx),
            Some(Awaiting::Coordinator) => self.hold_election(cx),
            Some(Awaiting::Stragglers(_)) | None => self.stop(cx),
        }
    }
}

impl Election for Bully {
    fn name(&self) -> &'static str {
        "bully"
    }
}
