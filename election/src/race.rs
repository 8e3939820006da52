//! The race: whoever first has the support of a majority wins.
//!
//! A node that misses the leader sends `Ask` to all, for a new round. Each node gives its `Support` to
//! one asker in a round, and a node that is asked before it has started supports the asker instead of
//! competing. The first with a majority sends `Won`, and the rest stop.
//!
//! Of two that ask each other in the same round, the lower rank drops out and supports the higher. If
//! the votes are split all the same, the nodes try a new round, each after a wait of its own.
//!
//! - **Guarantees** at most one winner in a round, and none without a majority. If several rounds are
//!   won, all live nodes agree on the winner of the last.
//! - **Assumes** nothing more inside views. Bare, it assumes that no node restarts during a round, and
//!   a leader that is cut off is never told that the majority has chosen another.
//! - **Costs** 3(N − 1) messages with one starter and O(N²) when all start at once, and the winner
//!   knows after 2 message delays.
//! - **Pick it** when any node may lead, and the first to notice should.

use std::collections::BTreeSet;

use entente_core::{Context, Never, NodeId, Protocol};
use serde::{Deserialize, Serialize};

use crate::{Call, Elected, Election, Electorate};

/// One node's part in the race.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Race {
    electorate: Electorate,
    /// The latest round in which this node has asked or given its support.
    round: u64,
    /// The latest round that it knows to be won, until it is idle again.
    decided: u64,
    role: Role,
    /// It has been told that there is no leader, and has heard of none since.
    needs_leader: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Role {
    #[default]
    Idle,
    /// With the support of these nodes.
    Asking(BTreeSet<NodeId>),
    /// This node is asking or has just won, and is given time to take the lead.
    Supporting(NodeId),
}

/// What the nodes send each other, each about a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// Will you support me?
    Ask(u64),
    /// I will.
    Support(u64),
    /// You are behind: the rounds up to this one are over.
    Over(u64),
    /// I have a majority.
    Won(u64),
}

impl Race {
    /// A node that has no electorate yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn stands(&self, id: NodeId) -> bool {
        self.electorate.get(id).is_some_and(|node| node.stands)
    }

    fn broadcast(&self, message: Message, cx: &mut Context<'_, Self>) {
        let me = cx.id();
        self.electorate.nodes.iter().filter(|node| node.id != me).for_each(|node| cx.send(node.id, message));
    }

    /// Takes a role for a span that is the shorter the higher this node's rank, so that the next round
    /// has one asker.
    fn take_role(&mut self, role: Role, cx: &mut Context<'_, Self>) {
        let (me, Electorate { nodes, patience, .. }) = (self.electorate.get(cx.id()), &self.electorate);
        let above = nodes.iter().filter(|node| node.stands && Some(**node) > me).count();
        let stagger = *patience / nodes.len().max(1) as u32 * above as u32;
        self.role = role;
        cx.set_timer((), patience.saturating_add(stagger));
    }

    fn compete_if_needed(&mut self, cx: &mut Context<'_, Self>) {
        if !(self.needs_leader && self.stands(cx.id())) {
            (self.role, self.decided) = (Role::Idle, 0);
            return cx.cancel_timer(());
        }
        self.round = self.round.saturating_add(1);
        self.take_role(Role::Asking(BTreeSet::new()), cx);
        self.broadcast(Message::Ask(self.round), cx);
        self.on_support(cx.id(), cx);
    }

    fn on_ask(&mut self, asker: NodeId, round: u64, cx: &mut Context<'_, Self>) {
        let supports = match self.role {
            _ if round > self.round => true,
            Role::Asking(_) if round == self.round => {
                self.electorate.get(asker) > self.electorate.get(cx.id())
            }
            Role::Supporting(node) if round == self.round => node == asker,
            _ => return cx.send(asker, Message::Over(self.round)),
        };
        if supports {
            self.round = round;
            self.take_role(Role::Supporting(asker), cx);
            cx.send(asker, Message::Support(round));
        }
    }

    fn on_support(&mut self, from: NodeId, cx: &mut Context<'_, Self>) {
        let Role::Asking(supporters) = &mut self.role else { return };
        supporters.extend(self.electorate.get(from).map(|node| node.id));
        if supporters.len() >= self.electorate.majority {
            self.broadcast(Message::Won(self.round), cx);
            self.on_won(cx.id(), self.round, cx);
        }
    }

    fn on_won(&mut self, winner: NodeId, round: u64, cx: &mut Context<'_, Self>) {
        (self.needs_leader, self.decided, self.round) = (false, round, round.max(self.round));
        self.take_role(Role::Supporting(winner), cx);
        cx.emit(Elected(winner));
    }
}

impl Protocol for Race {
    type Message = Message;
    type Request = Call;
    type Event = Elected;
    type Record = Never;
    type Timer = ();

    fn on_request(&mut self, call: Call, cx: &mut Context<'_, Self>) {
        match call {
            Call::Electorate(electorate) => self.electorate = electorate,
            Call::Start | Call::Stop => {
                self.needs_leader = call == Call::Start;
                match self.role {
                    Role::Supporting(node) if self.needs_leader && node != cx.id() && self.stands(node) => {}
                    // The electorate may have grown.
                    Role::Asking(_) if self.needs_leader => self.broadcast(Message::Ask(self.round), cx),
                    _ => self.compete_if_needed(cx),
                }
            }
        }
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, Self>) {
        match message {
            Message::Ask(round) => self.on_ask(from, round, cx),
            Message::Support(round) if round == self.round => self.on_support(from, cx),
            Message::Over(round) if round >= self.round && matches!(self.role, Role::Asking(_)) => {
                // At the last round there is no later one to try.
                if round < u64::MAX {
                    self.round = round;
                    self.compete_if_needed(cx);
                }
            }
            Message::Won(round) if round > self.decided => self.on_won(from, round, cx),
            Message::Support(_) | Message::Over(_) | Message::Won(_) => {}
        }
    }

    fn on_timer(&mut self, (): (), cx: &mut Context<'_, Self>) {
        self.compete_if_needed(cx);
    }
}

impl Election for Race {
    fn name(&self) -> &'static str {
        "race"
    }
}
