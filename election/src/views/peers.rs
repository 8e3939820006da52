//! Who hears whom.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Incarnation, Member, NodeId, Time};

use super::configuration::Origin;
use super::message::{Heartbeat, Hello, Summary};

/// The present incarnation of a peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub(super) incarnation: Incarnation,
    pub(super) relation: Relation,
    /// The last that it sent.
    pub(super) hello: Option<Arc<Hello>>,
    /// Whether the user has been told that it is admitted.
    pub(super) admitted: bool,
    /// When its newest heartbeat was sent, on its clock, and when that came, on ours.
    pub(super) beat: Option<(Time, Time)>,
    revision: u64,
    pub(super) summary: Arc<Summary>,
    /// The epoch of the newest configuration that we sent it.
    pub(super) told: u64,
    /// The origin in the last hello that we sent it.
    pub(super) told_origin: Option<Origin>,
    /// Where it says that it is.
    pub(super) address: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Relation {
    /// Its hello is yet to come.
    Stranger,
    /// It may be in a view with this node.
    Accepted,
    /// It may not, for this reason.
    Refused(Arc<str>),
    /// It has said that it is stopping.
    Left,
}

impl Peer {
    pub(super) fn new(incarnation: Incarnation) -> Self {
        let (relation, summary) = (Relation::Stranger, Arc::default());
        Self {
            incarnation,
            relation,
            hello: None,
            admitted: false,
            beat: None,
            revision: 0,
            summary,
            told: 0,
            told_origin: None,
            address: None,
        }
    }

    /// Takes in a heartbeat, and says whether the peer's summary changed.
    pub(super) fn hear(&mut self, now: Time, heartbeat: Heartbeat) -> bool {
        if self.beat.is_none_or(|(sent, _)| sent < heartbeat.sent) {
            self.beat = Some((heartbeat.sent, now));
        }
        let changed = heartbeat.revision > self.revision;
        if changed {
            (self.revision, self.summary) = (heartbeat.revision, heartbeat.summary);
        }
        changed
    }

    pub(super) fn is_heard(&self, now: Time, silence: Duration) -> bool {
        self.relation == Relation::Accepted && self.spoke_within(silence, now)
    }

    pub(super) fn spoke_within(&self, span: Duration, now: Time) -> bool {
        self.beat.is_some_and(|(_, came)| now < came + span)
    }
}

/// This node and the peers that it hears, each with what it last said of itself.
pub(super) struct Graph<'a> {
    pub(super) me: Member,
    pub(super) mine: &'a Summary,
    pub(super) peers: &'a BTreeMap<NodeId, Peer>,
}

impl Graph<'_> {
    /// What a node says of itself, if it is this one or is heard.
    pub(super) fn summary(&self, id: NodeId) -> Option<&Summary> {
        if id == self.me.id {
            return Some(self.mine);
        }
        self.mine.hears.binary_search(&id).ok()?;
        self.peers.get(&id).map(|peer| &*peer.summary)
    }

    /// The incarnation in which a node is heard.
    pub(super) fn member(&self, id: NodeId) -> Option<Member> {
        self.summary(id)?;
        Some(self.peers.get(&id).map_or(self.me, |peer| Member { id, incarnation: peer.incarnation }))
    }

    pub(super) fn is_heard(&self, member: Member) -> bool {
        self.member(member.id) == Some(member)
    }

    /// Whether each of the two hears the other.
    pub(super) fn linked(&self, a: NodeId, b: NodeId) -> bool {
        let hears = |a, b| self.summary(a).is_some_and(|a| a.hears.binary_search(&b).is_ok());
        a == b || (hears(a, b) && hears(b, a))
    }

    /// This node and those linked with it, in order.
    pub(super) fn neighbours(&self) -> Vec<NodeId> {
        let peers = self.mine.hears.iter().copied().filter(|id| self.linked(self.me.id, *id));
        let mut all: Vec<NodeId> = peers.chain([self.me.id]).collect();
        all.sort_unstable();
        all
    }

    /// Each pair of `nodes`, which are in order, that is not linked.
    pub(super) fn missing_links(&self, nodes: &[NodeId]) -> BTreeSet<(NodeId, NodeId)> {
        let mut missing = BTreeSet::new();
        for &a in nodes {
            let mut hears = self.summary(a).map_or(&[][..], |a| &a.hears).iter().peekable();
            for &b in nodes.iter().filter(|b| **b != a) {
                while hears.next_if(|heard| **heard < b).is_some() {}
                if hears.peek() != Some(&&b) {
                    missing.insert((a.min(b), a.max(b)));
                }
            }
        }
        missing
    }
}
