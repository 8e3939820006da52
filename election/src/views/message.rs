//! What nodes say to each other about views, and what they keep on disk.

use std::sync::Arc;

use entente_core::{NodeId, Time, View};
use serde::{Deserialize, Serialize};

use super::change::{Change, Declined};
use super::roster::{Charter, Roster};

/// A message of [`Views`](super::Views), whose election sends `E` and whose service sends `S`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message<E, S> {
    /// A message of the service, sent in the view with this epoch.
    Service(u64, S),
    /// I am alive.
    Heartbeat(Heartbeat),
    /// These are the voters, and this is my address. It is the first thing that a node says to a peer.
    Charter(Box<Charter>, Option<Arc<str>>),
    /// A message of the election.
    Election(E),
    /// Would you accept this? The number tells the sender's attempts apart.
    Trial(u64, Arc<Proposal>),
    /// I would, in the attempt with this number.
    Willing(u64),
    /// Accept this.
    Propose(u64, Arc<Proposal>),
    /// I have durably accepted, and the leases that I gave to those left out are over.
    Accepted(u64),
    /// I refuse the attempt with this number.
    Refuse(u64, Objection),
    /// Every member has accepted the view with this epoch.
    Install(u64),
    /// My guards have ended and I am stopping: don't wait for my lease.
    Leave,
    /// You hear this node and I don't. Where is it?
    Where(NodeId),
    /// This node says that it is at this address.
    At(NodeId, Arc<str>),
    /// To the leader: make this change.
    Petition(Box<Petition>),
    /// I won't make the change with this number, which was asked for in this epoch.
    Decline(u64, u64, Box<Declined>),
}

/// A node's request that the leader change the roster.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Petition {
    /// The view in which the node saw that the change was yet to be made.
    pub(super) epoch: u64,
    pub(super) number: u64,
    pub(super) change: Change,
    /// It was sent before, so a change that is under way may be this very one.
    pub(super) again: bool,
    /// The steps of the sender's roster when it first asked.
    pub(super) steps: u64,
}

impl Petition {
    pub(super) fn decline<E, S>(&self, why: Declined) -> Message<E, S> {
        Message::Decline(self.number, self.epoch, Box::new(why))
    }
}

/// A sign of life, which also asks for a lease and gives one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Heartbeat {
    /// On the sender's clock.
    pub(super) sent: Time,
    /// The `sent` of the receiver's newest heartbeat. It promises not to complete a view without the
    /// receiver until one lease after that heartbeat came.
    pub(super) ack: Option<Time>,
    /// Counts changes of `standing`, since heartbeats may overtake each other.
    pub(super) revision: u64,
    pub(super) standing: Arc<Standing>,
}

/// What a node says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Standing {
    /// The peers that it has heard lately, in order.
    pub(super) hears: Vec<NodeId>,
    /// The highest epoch that it has accepted.
    pub(super) epoch: u64,
    /// The leader of that view, if it was accepted in this life.
    pub(super) leader: Option<NodeId>,
    /// That view can't go on at this node.
    pub(super) broken: bool,
    /// That view looks whole from this node.
    pub(super) working: bool,
    /// It runs in that view, and that view's roster backs the whole of its lease.
    pub(super) settled: bool,
    /// The epoch of its charter.
    pub(super) charter: u64,
    /// It has installed a view since its storage was last empty.
    pub(super) seasoned: bool,
    /// Any lease that an earlier life gave is over.
    pub(super) ready: bool,
    /// A write to its disk is overdue.
    pub(super) stalled: bool,
    /// It is a voter in a quorum whose members all hear each other.
    pub(super) stands: bool,
    pub(super) diskless: bool,
    pub(super) rank: u64,
}

/// A view that a candidate puts to its members.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proposal {
    pub(super) view: View,
    pub(super) roster: Roster,
    /// The epoch of the charter that the roster comes from.
    pub(super) charter: u64,
    /// No member has been in a view before.
    pub(super) first: bool,
}

impl Proposal {
    /// The view that is proposed.
    pub fn view(&self) -> &View {
        &self.view
    }
}

/// Why a node refuses a proposal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Objection {
    /// It makes no sense, or isn't for this life of this node.
    Malformed,
    /// The node has accepted this epoch or a later one.
    OldEpoch,
    /// The node knows other voters, or knows that the cluster has been founded.
    OldCharter,
    /// The node doesn't hear this life of this member.
    Unheard(NodeId),
    /// The node has only just started, and leases from its last life may be running.
    Starting,
    /// It leaves out this member of the present view for no reason that the node can see.
    Drops(NodeId),
    /// It replaces a working leader.
    Deposes,
    /// The node is a candidate itself, and outranks the proposer.
    Outranked,
}

/// All that a node keeps across restarts. Each record replaces the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Term {
    /// The highest epoch that it has accepted.
    pub(super) epoch: u64,
    /// Whether it has installed a view. Until then it may be a node that was wiped, and have
    /// forgotten what it accepted.
    pub(super) seasoned: bool,
    pub(super) charter: Charter,
}
