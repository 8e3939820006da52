//! The ring election: a message goes round the nodes and gathers their ids.
//!
//! A node that misses the leader sends `Election` to its successor in order of id. Each node adds
//! itself and passes it on, skipping any successor that doesn't acknowledge it. A node that finds itself
//! in the list has the whole ring before it, even if the starter has died since. It picks the highest
//! rank, and sends `Coordinator` on a second lap.
//!
//! The ring is made of the nodes that stand. Where only some links work, a message could otherwise
//! circle among nodes none of which may win. Those that don't stand are told the result directly.
//!
//! - **Guarantees** that all live nodes agree on the highest-ranked of them. Several starters each
//!   gather the same nodes, and so announce the same winner.
//! - **Assumes** nothing more inside views. Bare, it assumes that a live node answers within the
//!   electorate's patience. Under a partition that is false, and each side elects a leader.
//! - **Costs** 2N messages for each starter, one after the other, and an `Ack` for each, which stands
//!   for the textbook's way of knowing that a send has failed.
//! - **Pick it** when the number of messages matters more than the time that they take.

use std::collections::VecDeque;

use entente_core::{Context, Never, NodeId, Protocol};
use serde::{Deserialize, Serialize};

use crate::{Call, Candidate, Elected, Election, Electorate};

/// The most messages that are kept to be sent past a dead successor. Their starters try again.
const MAX_UNACKNOWLEDGED: usize = 1024;

/// One node's part in the ring election.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ring {
    electorate: Electorate,
    /// This node has started an election, and has heard of no winner since.
    started: bool,
    /// What was passed on to whom, oldest first.
    unacknowledged: VecDeque<(NodeId, Message)>,
}

/// What goes round the ring.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// The first lap, with the nodes that it has passed.
    Election(Vec<Candidate>),
    /// The second lap, with the winner and the nodes that are yet to be told.
    Coordinator(NodeId, VecDeque<NodeId>),
    /// I have your message.
    Ack,
}

impl Ring {
    /// A node that has no electorate yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn hold_election(&mut self, cx: &mut Context<'_, Self>) {
        self.started = self.electorate.get(cx.id()).is_some();
        self.on_election(Vec::new(), cx);
    }

    fn on_election(&mut self, mut gathered: Vec<Candidate>, cx: &mut Context<'_, Self>) {
        let Some(me) = self.electorate.get(cx.id()) else { return };
        let Some(own) = gathered.iter().position(|node| node.id == me.id) else {
            gathered.push(me);
            return self.pass_on(me.id, Message::Election(gathered), cx);
        };
        let ring = &gathered[own..];
        let Some(winner) = ring.iter().filter(|node| node.stands).max() else { return };
        let mut lap: VecDeque<NodeId> = ring.iter().map(|node| node.id).collect();
        for onlooker in self.electorate.nodes.iter().filter(|node| !node.stands && !lap.contains(&node.id)) {
            cx.send(onlooker.id, Message::Coordinator(winner.id, VecDeque::new()));
        }
        lap.rotate_left(1);
        self.pass_on(me.id, Message::Coordinator(winner.id, lap), cx);
    }

    /// Sends a message to the node that comes after `last` on its lap.
    fn pass_on(&mut self, last: NodeId, mut message: Message, cx: &mut Context<'_, Self>) {
        let next = match &mut message {
            Message::Coordinator(_, lap) => lap.pop_front(),
            _ => {
                let ring = self.electorate.nodes.iter().filter(|node| node.stands || node.id == cx.id());
                ring.map(|node| node.id).min_by_key(|id| (*id <= last, *id))
            }
        };
        let Some(next) = next else { return };
        cx.send(next, message.clone());
        if self.unacknowledged.len() < MAX_UNACKNOWLEDGED {
            self.unacknowledged.push_back((next, message));
        }
        if self.unacknowledged.len() == 1 {
            self.set_timer(cx);
        }
    }

    /// Waits for the oldest acknowledgement. With none due, a starter waits out two laps, as its
    /// message may die with a node that has acknowledged it.
    fn set_timer(&self, cx: &mut Context<'_, Self>) {
        let Electorate { nodes, patience, .. } = &self.electorate;
        match (self.unacknowledged.is_empty(), self.started) {
            (false, _) => cx.set_timer((), *patience),
            (true, true) => cx.set_timer((), patience.saturating_mul(2 * nodes.len() as u32)),
            (true, false) => cx.cancel_timer(()),
        }
    }
}

impl Protocol for Ring {
    type Message = Message;
    type Request = Call;
    type Event = Elected;
    type Record = Never;
    type Timer = ();

    fn on_request(&mut self, call: Call, cx: &mut Context<'_, Self>) {
        match call {
            Call::Electorate(electorate) => self.electorate = electorate,
            Call::Start => self.hold_election(cx),
            Call::Stop => self.started = false,
        }
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, Self>) {
        match message {
            Message::Election(gathered) => {
                cx.send(from, Message::Ack);
                self.on_election(gathered, cx);
            }
            Message::Coordinator(winner, _) => {
                cx.send(from, Message::Ack);
                self.started = false;
                cx.emit(Elected(winner));
                self.pass_on(cx.id(), message, cx);
            }
            Message::Ack => {
                let Some(at) = self.unacknowledged.iter().position(|(to, _)| *to == from) else { return };
                self.unacknowledged.remove(at);
                if at == 0 {
                    self.set_timer(cx);
                }
            }
        }
    }

    fn on_timer(&mut self, (): (), cx: &mut Context<'_, Self>) {
        if let Some(&(dead, _)) = self.unacknowledged.front() {
            let (lost, rest): (VecDeque<_>, _) = self.unacknowledged.drain(..).partition(|it| it.0 == dead);
            self.unacknowledged = rest;
            lost.into_iter().for_each(|(_, message)| self.pass_on(dead, message, cx));
        } else if self.started {
            self.hold_election(cx);
        }
        self.set_timer(cx);
    }
}

impl Election for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }
}
