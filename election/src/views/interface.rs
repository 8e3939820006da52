//! What [`Views`](super::Views) is asked, what it tells its user, and its timers.

use std::collections::BTreeSet;
use std::sync::Arc;

use entente_core::{FencingToken, Member, NodeId, Time, View};

use super::change::{Change, Declined};
use super::configuration::ClusterId;
use super::roster::{ReplicaState, Roster};
use super::settings::ClusterSettings;

/// A request to [`Views`](super::Views).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request<R> {
    /// A request to the service.
    Service(R),
    /// End this node's lease and tell the others, so that they go on without waiting for it.
    Leave,
    /// Change the roster or the settings. [`Event::Changed`] answers, with this number.
    Change(u64, Box<Change>),
    /// Make the tokens of a cluster that is yet to be founded higher than this. A node that has been in a
    /// view ignores it. See [`Config::await_token_floor`](super::Config::await_token_floor).
    TokenFloor(u64),
    /// This is how far this node's copy of the replicated store has come. See
    /// [`Config::replica`](super::Config::replica).
    Replica(ReplicaState),
    /// Another log on this node's disk is slow. A leader then writes its own, and is replaced if that hangs.
    ProbeDisk,
    /// Send these bytes to the user of another node, in or out of any view. They arrive once and in order, unless the
    /// link breaks or there is none. A client has links only to members, and needn't wait to meet a voter first.
    Send(NodeId, Box<[u8]>),
}

/// What [`Views`](super::Views) tells its user.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event<E> {
    /// An event of the service.
    Service(E),
    /// The lease lasts until this time. Compare it with the clock before relying on anything.
    Leased(Time),
    /// The lease is over, and all that rested on it stays dead. A later lease is a new one.
    Lapsed,
    /// This view has started here, and the service runs in it.
    Started(View),
    /// The leader has changed. If it is this node, it leads while the lease lasts, or until the next
    /// such event.
    Leader(Option<Leader>),
    /// The node's storage belongs to this cluster, durably and for good. It is said once after each start.
    Identified(ClusterId),
    /// These are the cluster's settings: at the start, and whenever they have changed.
    Settings(Arc<ClusterSettings>),
    /// The user of that node has [sent](Request::Send) these bytes.
    Received(NodeId, Box<[u8]>),
    /// This incarnation of a peer is admitted: the node's other protocols may talk to it.
    Admitted(Member),
    /// The peer is no longer admitted.
    Refused(NodeId),
    /// The node won't run: its storage was written with these voters, not the configured ones.
    OtherVoters(BTreeSet<NodeId>),
    /// The node has stopped, since it was removed from the cluster.
    Removed,
    /// The node has stopped, since it is diskless and its id is a voter's.
    NeedsStorage,
    /// The node has stopped, since it has no storage and most of its voters now belong to another cluster.
    Outlived,
    /// The node has stopped, since it can't run under the cluster's settings, for this reason.
    Unfit(Box<str>),
    /// This is the roster: at the start, and whenever it has changed.
    Roster(Box<Roster>),
    /// For [`Transport::set_address`](entente_core::Transport::set_address).
    Address(NodeId, Option<Arc<str>>),
    /// The change with this number has been made, or why it hasn't.
    Changed(u64, Result<(), Declined>),
}

/// A leader and its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Leader {
    /// The node.
    pub id: NodeId,
    /// At the leader itself: higher than the token of every earlier leader, and the same for as long
    /// as it leads without a break. Elsewhere it may be from a later view of the same leader.
    pub token: FencingToken,
}

/// The timers of [`Views`](super::Views), whose election has `E` and whose service has `S`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Timer<E, S> {
    /// The lease ends.
    Lapse,
    /// Heartbeats are due.
    Beat,
    /// Something has changed, and what follows from it is to be worked out.
    Review,
    /// The leases given to those left out of the accepted view are over.
    Drained,
    /// The oldest write that was under way is durable.
    Written,
    /// The record that the view with this epoch is installed is durable.
    Recorded(u64),
    /// The lease that this voter gave to a client is over. The leader asked to be told that in the tenure with
    /// the first number, in its revocation with the second.
    Revoked(NodeId, u64, u64),
    /// At an operator: the change that it asked for is overdue.
    Change,
    /// A timer of the election.
    Election(E),
    /// A timer of the service.
    Service(S),
}
