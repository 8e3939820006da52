//! What clients, voters and the leader say to each other about sessions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Member, NodeId, Time};
use serde::{Deserialize, Serialize};

use crate::views::configuration::ClusterId;
use crate::views::lease::Terms;
use crate::views::roster::Roster;
use crate::views::settings::ClusterSettings;

/// One unbroken lease of one client. A client numbers its sessions upwards, and has one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Session {
    pub(super) client: Member,
    pub(super) number: u64,
}

/// How far a client's newest session has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Phase {
    /// It has had no lease yet.
    Opening,
    Leased,
    /// Its guards have ended, and it never revives. A ping that says so is the client's goodbye.
    #[default]
    Closed,
}

/// A client's heartbeat. Of two from one client, the greater is the later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ping {
    /// The number of its newest session.
    pub(super) number: u64,
    pub(super) phase: Phase,
    /// On the client's clock.
    pub(super) sent: Time,
    /// The cluster that it belongs to, once it has seen one working.
    pub(super) cluster: Option<ClusterId>,
    /// Whether it has had no answer from the receiver for a lease.
    pub(super) is_unanswered: bool,
}

impl Ping {
    /// Whether it shows that its sender, `client`, has ended the guards of `session`.
    pub(super) fn ends(&self, client: Member, session: Session) -> bool {
        session.client == client && (self.number, self.phase) >= (session.number, Phase::Closed)
    }

    /// The session that it asks a lease for, if any.
    pub(super) fn session(&self, client: Member) -> Option<Session> {
        (self.phase != Phase::Closed).then_some(Session { client, number: self.number })
    }
}

/// A member's answer to a client's newest [`Ping`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pong {
    /// The `number` of that ping.
    pub(super) number: u64,
    pub(super) ack: Option<Ack>,
    /// The tenure that the sender serves in, and its leader.
    pub(super) leader: Option<(u64, NodeId)>,
    /// What the sender says of the session, if it is that leader.
    pub(super) standing: Option<Standing>,
    /// Whether the sender's other channels are open to the client.
    pub(super) admitted: bool,
}

/// A voter's promise to help nobody free the client's names until the lease in `terms` has passed since the ping came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Ack {
    /// The `sent` of the ping.
    pub(super) sent: Time,
    pub(super) terms: Terms,
    /// Names the roster under which it counts: that of the sender's [`Welcome`] with this `roster_number`.
    pub(super) roster_number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Standing {
    Open,
    /// It is expiring or has ended.
    Ended,
    /// There are too many sessions to open another.
    Refused,
}

/// What a member tells a client of the cluster: on contact, and after a change of view that has altered it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Welcome {
    pub(super) cluster: Option<ClusterId>,
    /// The epoch of the sender's configuration when the rest last changed.
    pub(super) epoch: u64,
    pub(super) roster: Roster,
    /// Where each voter says that it is (`true`), or else where the sender was set up to dial it.
    pub(super) addresses: BTreeMap<NodeId, (Arc<str>, bool)>,
    /// Counts the changes of who votes, in the sender's present incarnation.
    pub(super) roster_number: u64,
    pub(super) settings: Arc<ClusterSettings>,
}

/// What a voter and its leader say to each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Control {
    /// To the leader, in each view: I back these sessions, and each has been silent for so long.
    Backing(Vec<(Session, Duration)>),
    /// The answer: acknowledge these sessions, and no others.
    AdmitOnly(Vec<Session>),
    /// Acknowledge this session.
    Admit(Session),
    /// Stop acknowledging this client, and say when its lease is over. The number tells revocations apart.
    Revoke(NodeId, u64),
    /// To the leader: I have stopped, and what I gave is over.
    Revoked(NodeId, u64),
    /// This session's client has said goodbye.
    Forget(Session),
}
