//! Maekawa's algorithm (1985): ask a quorum, not everyone.
//!
//! The nodes stand in a square grid, and a node's quorum is its row and its column, so any two quorums
//! share a node. Each node has one vote. It gives it to a `Request` with `Locked`, and gets it back
//! with `Release`. A node enters when it has the votes of its whole quorum.
//!
//! Requests that each hold some votes would deadlock, so timestamps decide who gives way. A voter
//! tells a request that is behind another that it has `Failed`. For one that is ahead of all, it sends
//! `Inquire` to the node that has its vote, which will `Relinquish` it if it has failed anywhere. A
//! request that loses the front of a voter's queue is told `Failed` too (Sanders, 1987): the algorithm
//! as first published leaves that out, and can still deadlock.
//!
//! - **Guarantees** exclusion, and that nobody starves. Order is by timestamp only at each voter.
//! - **Assumes** nothing more inside views, each of which lays the grid out anew. Bare, it assumes that
//!   no node ever fails: one that is silent blocks its row and its column.
//! - **Costs** 3K messages an entry, and about 5K under contention, for quorums of K ≤ 2⌈√N⌉ − 1. The
//!   ones to itself don't leave the node. From a release to the next entry takes 2 message delays. A
//!   voter sends its vote's holder one `Wanted` when another begins to wait.
//! - **Pick it** for many nodes, if there must be neither a coordinator nor a token.

use std::collections::BTreeSet;

use entente_core::{NodeId, Timestamp, View};
use serde::{Deserialize, Serialize};

use super::per_name::{NameState, PerName, Phase};
use super::{Algorithm, Ask, Step};
use crate::Mode;

/// One node's part in Maekawa's algorithm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Maekawa {
    states: PerName<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    voter: Voter,
    requester: Requester,
}

impl NameState for State {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Voter {
    /// The request that has the vote.
    vote: Option<Timestamp>,
    /// The requests that wait for the vote. Each has been sent `Failed`, or has relinquished the vote,
    /// unless it is the first and is earlier than `vote`.
    queue: BTreeSet<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Requester {
    phase: Phase,
    /// The voters whose votes it lacks.
    missing: BTreeSet<NodeId>,
    /// The voters that want their votes back.
    inquiring: BTreeSet<NodeId>,
    failed: bool,
    wanted: bool,
}

/// What requesters and voters send each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message {
    /// I want your vote. The number is the Lamport time of my request.
    Request(u64),
    /// You have it.
    Locked,
    /// You have it, and another is waiting already.
    LockedAndWanted,
    /// Another is waiting: leave once you are done.
    Wanted,
    /// An earlier request is ahead of yours.
    Failed,
    /// An earlier request has come. Can I have my vote back?
    Inquire,
    /// You can, and I still want it.
    Relinquish,
    /// I have left.
    Release,
}

impl Maekawa {
    /// A node that has not given its vote to any request.
    pub fn new() -> Self {
        Self::default()
    }
}

/// The nodes in the row and the column of `node`. The last row may be short, and any two quorums still
/// meet: of two nodes in different rows one is in a full row, which the other's column crosses.
fn quorum(node: NodeId, view: &View) -> impl Iterator<Item = NodeId> {
    let width = view.members().len().saturating_sub(1).isqrt() + 1;
    let own = view.ids().position(|id| id == node).unwrap_or_default();
    let in_line = move |place: usize| place / width == own / width || place % width == own % width;
    view.ids().enumerate().filter(move |(place, _)| in_line(*place)).map(|(_, id)| id)
}

impl Voter {
    fn on_request(&mut self, request: Timestamp, step: &mut Step<'_, Message>) {
        let first = self.queue.first().copied();
        self.queue.retain(|queued| queued.node != request.node);
        self.queue.insert(request);
        let Some(vote) = self.vote else { return self.vote_for_first(step) };
        match first.filter(|first| *first < vote) {
            // The inquiry that is under way serves whichever of the two is earlier.
            Some(first) => step.send(first.max(request).node, Message::Failed),
            None if request < vote => step.send(vote.node, Message::Inquire),
            None => {
                step.send(request.node, Message::Failed);
                // Even a holder that doesn't cache must hear of it, or its next request may be earlier.
                if first.is_none() {
                    step.send(vote.node, Message::Wanted);
                }
            }
        }
    }

    fn on_return(&mut self, from: NodeId, still_wanted: bool, step: &mut Step<'_, Message>) {
        if let Some(vote) = self.vote.take_if(|vote| vote.node == from) {
            self.queue.extend(still_wanted.then_some(vote));
            self.vote_for_first(step);
        }
    }

    fn vote_for_first(&mut self, step: &mut Step<'_, Message>) {
        self.vote = self.queue.pop_first();
        if let Some(vote) = self.vote {
            let wanted = step.caching() && !self.queue.is_empty();
            step.send(vote.node, if wanted { Message::LockedAndWanted } else { Message::Locked });
        }
    }
}

impl Requester {
    fn on_answer(&mut self, voter: NodeId, answer: Message, step: &mut Step<'_, Message>) {
        match answer {
            Message::Locked | Message::LockedAndWanted => drop(self.missing.remove(&voter)),
            Message::Failed => self.failed = true,
            // This is about an earlier request, whose release is on its way.
            _ if self.missing.contains(&voter) => return,
            Message::Inquire => drop(self.inquiring.insert(voter)),
            _ => {}
        }
        self.wanted |= matches!(answer, Message::LockedAndWanted | Message::Wanted | Message::Inquire);
        self.phase.advance(self.missing.is_empty(), self.wanted, step);
        if self.phase == Phase::Waiting && self.failed {
            self.inquiring.iter().for_each(|voter| step.send(*voter, Message::Relinquish));
            self.missing.append(&mut self.inquiring);
        }
    }
}

impl Algorithm for Maekawa {
    type Message = Message;

    fn name(&self) -> &'static str {
        "maekawa"
    }

    fn restore(&mut self, holder: NodeId, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, step| {
            if quorum(holder, step.view()).any(|voter| voter == step.me()) {
                state.voter.vote = Some(Timestamp { time: 0, node: holder });
            }
            if holder == step.me() {
                state.requester.phase = Phase::Inside;
            }
        });
    }

    fn request(&mut self, _: Ask, step: &mut Step<'_, Message>) {
        self.states.with(step, |State { requester, .. }, step| {
            let request = Message::Request(step.tick().time);
            (requester.phase, requester.missing) = (Phase::Waiting, quorum(step.me(), step.view()).collect());
            requester.missing.iter().for_each(|voter| step.send(*voter, request));
        });
    }

    fn release(&mut self, _: Mode, step: &mut Step<'_, Message>) {
        self.states.with(step, |state, _| state.requester = Requester::default());
        quorum(step.me(), step.view()).for_each(|voter| step.send(voter, Message::Release));
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        self.states.with(step, |State { voter, requester }, step| match message {
            Message::Request(time) => voter.on_request(Timestamp { time, node: from }, step),
            Message::Relinquish => voter.on_return(from, true, step),
            Message::Release => voter.on_return(from, false, step),
            _ if requester.phase == Phase::Idle => {}
            answer => requester.on_answer(from, answer, step),
        });
    }

    fn reset(&mut self) {
        self.states.clear();
    }

    fn names(&self) -> usize {
        self.states.len()
    }
}

#[cfg(test)]
mod tests {
    use entente_core::{Incarnation, Member};

    use super::*;

    #[test]
    fn any_two_quorums_share_a_node() {
        for size in 1..=50_u64 {
            let members = (1..=size).map(|id| Member { id: NodeId(3 * id), incarnation: Incarnation(0) });
            let view = View::new(1, NodeId(3), members);
            let quorums: Vec<BTreeSet<_>> = view.ids().map(|id| quorum(id, &view).collect()).collect();
            for one in &quorums {
                assert!(one.len() < 2 * (size as f64).sqrt().ceil() as usize, "{one:?} of {size}");
                assert!(quorums.iter().all(|other| !one.is_disjoint(other)), "{one:?} of {size}");
            }
        }
    }
}
