//! What nodes say to each other about views.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Member, NodeId, Settings, Time, View};
use serde::{Deserialize, Serialize};

use super::change::{Change, Declined};
use super::configuration::{Cluster, ClusterId, Configuration, Origin};
use super::lease::Terms;
use super::roster::{ReplicaState, Roster};
use super::sessions::{Control, Ping, Pong, Welcome};
use super::settings::ClusterSettings;

/// A message of [`Views`](super::Views), whose election sends `E` and whose service sends `S`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Message<E, S> {
    /// A message of the service, sent in this tenure.
    Service(u64, S),
    /// I am alive.
    Heartbeat(Heartbeat),
    /// This is who I am. It is the first thing that a node says to a peer.
    Hello(Arc<Hello>),
    /// A message of the election.
    Election(E),
    /// Would you accept this? It binds nobody. The number tells the sender's attempts apart.
    PreVote(u64, Arc<Proposal>),
    /// I would, in the attempt with this number.
    PreVoteGranted(u64),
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
    ChangeRequest(Box<ChangeRequest>),
    /// I won't make the change with this number, which was asked for in this epoch.
    Decline(u64, u64, Box<Declined>),
    /// To the leader of this tenure: pass this message of the service on to that node.
    Relay(u64, NodeId, S),
    /// From the leader of this tenure: that node has sent you this.
    Relayed(u64, NodeId, S),
    /// Between a voter and the leader of this tenure.
    Sessions(u64, Box<Control>),
    /// From a client: I am alive.
    Ping(Ping),
    /// The answer to a `Ping`, or news for a client.
    Pong(Box<Pong>),
    /// To a client: this is the cluster.
    Welcome(Arc<Welcome>),
    /// From an operator: get this change made, and answer with this number.
    Change(u64, Box<Change>),
    /// To an operator: the change with this number is made, or this is why not.
    Changed(u64, Option<Box<Declined>>),
    /// From the sender's user to the receiver's.
    User(Box<[u8]>),
}

/// What a peer needs to know to admit or refuse a node. It is sent again when it changes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hello {
    pub(super) configuration: Configuration,
    /// Where its data comes from, unless it has none.
    pub(super) origin: Option<Origin>,
    /// The id of its storage, unless that is only memory.
    pub(super) disk: Option<u64>,
    pub(super) address: Option<Arc<str>>,
    /// The epoch of the first view that its storage was in.
    pub(super) joined: u64,
    /// The election and the settings of the service that it was set up with.
    pub(super) given: Settings,
}

/// A node's request that the leader change the roster or the settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChangeRequest {
    /// The view in which the node saw that the change was yet to be made.
    pub(super) epoch: u64,
    pub(super) number: u64,
    pub(super) change: Change,
    /// It was sent before, so a change that is under way may be this very one.
    pub(super) again: bool,
    /// The steps of the sender's roster when it first asked.
    pub(super) steps: u64,
}

impl ChangeRequest {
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
    /// receiver until the lease in these terms has passed since that heartbeat came.
    pub(super) ack: Option<(Time, Terms)>,
    /// Counts changes of `summary`, since heartbeats may overtake each other.
    pub(super) revision: u64,
    pub(super) summary: Arc<Summary>,
}

/// What a node says of itself in each heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Summary {
    /// The peers that it has heard lately, in order.
    pub(super) hears: Vec<NodeId>,
    /// The highest epoch that it has accepted.
    pub(super) epoch: u64,
    /// The longest lease that that view allows for.
    pub(super) longest_lease: Duration,
    /// The leader of that view, if it was accepted in this incarnation.
    pub(super) leader: Option<NodeId>,
    /// That view can't go on at this node.
    pub(super) broken: bool,
    /// That view looks whole from this node.
    pub(super) working: bool,
    /// It runs in that view, that view's roster backs the whole of its lease, no client counts on it under
    /// another roster, and nobody counts on it for a lease of another length.
    pub(super) settled: bool,
    /// The epoch of its configuration.
    pub(super) configuration: u64,
    /// It has installed a view since its storage was last empty.
    pub(super) initialized: bool,
    /// Any lease that an earlier incarnation gave is over.
    pub(super) ready: bool,
    /// A write to its disk is overdue.
    pub(super) stalled: bool,
    /// Members that have no lease from it, and can get none until it has accepted a higher epoch.
    pub(super) expired: Vec<Member>,
    /// It is a voter in a quorum whose members all hear each other.
    pub(super) stands: bool,
    /// The id that it has accepted for the cluster, until it knows that one was installed.
    pub(super) accepted_cluster: Option<ClusterId>,
    /// Its copy of the replicated store, if it keeps one.
    pub(super) replica: Option<ReplicaState>,
    pub(super) rank: u64,
}

/// A view that a candidate puts to its members.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proposal {
    pub(super) view: View,
    pub(super) roster: Roster,
    pub(super) cluster: Cluster,
    pub(super) disks: BTreeMap<NodeId, u64>,
    pub(super) settings: Arc<ClusterSettings>,
    /// The epoch of the configuration that it follows from.
    pub(super) based_on: u64,
    /// That configuration has no cluster id, so the candidate has chosen one.
    pub(super) names_cluster: bool,
    /// No member has been in a view before.
    pub(super) first: bool,
    /// The epoch of the first view of its tenure, which may be this one.
    pub(super) tenure: u64,
    /// The nodes that it leaves out because they have failed too often.
    pub(super) held_back: Vec<NodeId>,
}

impl Proposal {
    /// The view that is proposed.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The configuration that holds once it is installed.
    pub(super) fn configuration(&self) -> Configuration {
        let (roster, disks, settings) = (self.roster.clone(), self.disks.clone(), self.settings.clone());
        Configuration { epoch: self.view.epoch(), roster, cluster: Some(self.cluster), disks, settings }
    }
}

/// Why a node refuses a proposal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Objection {
    /// It makes no sense, or isn't for this incarnation of this node.
    Malformed,
    /// The node has accepted this epoch or a later one.
    OldEpoch,
    /// The node knows other voters or a longer lease, or knows that the cluster has been founded.
    OldConfiguration,
    /// The node belongs to another cluster, or may have helped to found one.
    OtherCluster,
    /// The node doesn't hear this incarnation of this member.
    Unheard(NodeId),
    /// The node has only just started, and leases from its last incarnation may be running.
    Starting,
    /// It leaves out this member of the present view for no reason that the node can see.
    Drops(NodeId),
    /// It replaces a working leader.
    Deposes,
    /// The node is a candidate itself, and outranks the proposer.
    Outranked,
}
