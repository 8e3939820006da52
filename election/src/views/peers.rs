//! Who hears whom.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Incarnation, Member, NodeId, Time};

use super::message::{Heartbeat, Standing};

/// The present life of a peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub(super) incarnation: Incarnation,
    pub(super) relation: Relation,
    /// When its newest heartbeat was sent, on its clock, and when that came, on ours.
    pub(super) beat: Option<(Time, Time)>,
    revision: u64,
    pub(super) standing: Arc<Standing>,
    /// The epoch of the newest charter that we sent it.
    pub(super) told: u64,
    /// Where it says that it is.
    pub(super) address: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Relation {
    /// Its charter is yet to come.
    Stranger,
    Colleague,
    /// It was set up with these voters, which are not ours.
    Foreign(BTreeSet<NodeId>),
    Left,
}

impl Peer {
    pub(super) fn new(incarnation: Incarnation) -> Self {
        let (relation, standing) = (Relation::Stranger, Arc::default());
        Self { incarnation, relation, beat: None, revision: 0, standing, told: 0, address: None }
    }

    /// Takes in a heartbeat, and says whether the peer's standing changed.
    pub(super) fn hear(&mut self, now: Time, heartbeat: Heartbeat) -> bool {
        if self.beat.is_none_or(|(sent, _)| sent < heartbeat.sent) {
            self.beat = Some((heartbeat.sent, now));
        }
        let changed = heartbeat.revision > self.revision;
        if changed {
            (self.revision, self.standing) = (heartbeat.revision, heartbeat.standing);
        }
        changed
    }

    pub(super) fn is_heard(&self, now: Time, silence: Duration) -> bool {
        self.relation == Relation::Colleague && self.spoke_within(silence, now)
    }

    pub(super) fn spoke_within(&self, span: Duration, now: Time) -> bool {
        self.beat.is_some_and(|(_, came)| now < came + span)
    }
}

/// This node and the peers that it hears, each with what it last said of itself.
pub(super) struct Graph<'a> {
    pub(super) me: Member,
    pub(super) mine: &'a Standing,
    pub(super) peers: &'a BTreeMap<NodeId, Peer>,
}

impl Graph<'_> {
    /// What a node says of itself, if it is this one or is heard.
    pub(super) fn standing(&self, id: NodeId) -> Option<&Standing> {
        if id == self.me.id {
            return Some(self.mine);
        }
        self.mine.hears.binary_search(&id).ok()?;
        self.peers.get(&id).map(|peer| &*peer.standing)
    }

    /// The life in which a node is heard.
    pub(super) fn member(&self, id: NodeId) -> Option<Member> {
        self.standing(id)?;
        Some(self.peers.get(&id).map_or(self.me, |peer| Member { id, incarnation: peer.incarnation }))
    }

    pub(super) fn is_heard(&self, member: Member) -> bool {
        self.member(member.id) == Some(member)
    }

    /// Whether each of the two hears the other.
    pub(super) fn linked(&self, a: NodeId, b: NodeId) -> bool {
        let hears = |a, b| self.standing(a).is_some_and(|a| a.hears.binary_search(&b).is_ok());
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
            let mut hears = self.standing(a).map_or(&[][..], |a| &a.hears).iter().peekable();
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
