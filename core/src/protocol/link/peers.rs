//! What the link keeps for each peer, and the limits on that.
//!
//! Members, clients that have been met, and clients that have only said hello are each counted apart, so
//! that no kind can push out another. Nothing that is done for a packet or a tick walks over the clients.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use super::complaints::Refusal;
use super::packet::{Challenge, Header, Kind, Session, Traffic};
use super::stream::{Incoming, Outgoing};
use crate::{Incarnation, NodeId, Time};

/// The most members that are remembered. Past it one is forgotten: first those that we have never had
/// anything to say to, and among equals the one that has been silent longest.
const MAX_MEMBERS: usize = 1024;
/// The most clients that a node keeps links to: the 16,384 that a cluster serves, and a margin for those
/// that have died and are yet to be forgotten. As many again may be in the middle of a meeting.
pub const MAX_CLIENT_LINKS: usize = 20_480;
/// A client that hasn't been met after this long is forgotten, with whatever was queued for it.
const MEETING_TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes that are buffered for all clients together, in both directions.
const MAX_CLIENT_BYTES: usize = 512 << 20;

/// [`NodeId::UNKNOWN`] has the form of a client's id, but stands for a member whose address has refused us.
#[inline]
fn is_client(id: NodeId) -> bool {
    id.is_client() && id != NodeId::UNKNOWN
}

#[derive(Debug)]
pub(super) struct Peer {
    pub(super) challenge: Challenge,
    pub(super) met: Option<(Session, Incarnation)>,
    /// The incarnation that the present one took the link from.
    pub(super) displaced: Option<Incarnation>,
    /// A second process with this peer's id, and when it last showed.
    pub(super) impostor: Option<(Incarnation, Time)>,
    /// The protocol has sent it something, so it is more than a name on a stray packet.
    pub(super) addressed: bool,
    /// It is greeted until it is met, even if nothing is queued for it.
    pub(super) sought: bool,
    pub(super) heard: Time,
    pub(super) next_hello: Time,
    pub(super) refusal: Option<Refusal>,
    pub(super) outgoing: Outgoing,
    pub(super) incoming: Incoming,
    touched: bool,
    added: Time,
    /// Its entry in `Peers::deadlines`, which may be earlier than its true deadline.
    scheduled: Option<Time>,
    /// Its share of `Peers::client_bytes`.
    counted: usize,
}

impl Peer {
    pub(super) fn traffic(&mut self, kind: Kind) -> Option<Header> {
        let (to, _) = self.met?;
        Some(Header::Traffic(Traffic { from: self.challenge.0, to, ack: self.incoming.ack(), kind }))
    }

    pub(super) fn needs_greeting(&self) -> bool {
        self.met.is_none() && (self.sought || !self.outgoing.is_idle())
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        match self.met {
            None => self.needs_greeting().then_some(self.next_hello),
            Some(_) => self.outgoing.retry_at.into_iter().chain(self.incoming.ack_at).min(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Peers {
    incarnation: Incarnation,
    sessions: u64,
    members: BTreeMap<NodeId, Peer>,
    clients: BTreeMap<NodeId, Peer>,
    /// The clients that are yet to be met, oldest first.
    unmet_clients: BTreeSet<(Time, NodeId)>,
    client_bytes: usize,
    /// The peers that may have something to send.
    touched: Vec<NodeId>,
    deadlines: BTreeSet<(Time, NodeId)>,
}

impl Peers {
    pub(super) fn new(incarnation: Incarnation) -> Self {
        let (members, clients, unmet_clients, touched, deadlines) = Default::default();
        Self {
            incarnation,
            sessions: 0,
            members,
            clients,
            unmet_clients,
            client_bytes: 0,
            touched,
            deadlines,
        }
    }

    pub(super) fn new_session(&mut self) -> Session {
        self.sessions += 1;
        Session(self.incarnation.0.wrapping_add(self.sessions << 32))
    }

    #[inline]
    fn table(&mut self, id: NodeId) -> &mut BTreeMap<NodeId, Peer> {
        if is_client(id) { &mut self.clients } else { &mut self.members }
    }

    #[inline]
    pub(super) fn get(&mut self, id: NodeId) -> Option<&mut Peer> {
        self.table(id).get_mut(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&NodeId, &Peer)> {
        self.members.iter().chain(&self.clients)
    }

    /// Finds or adds a peer, and notes that it may have something to send.
    #[inline]
    pub(super) fn touch(&mut self, now: Time, id: NodeId) -> &mut Peer {
        if self.get(id).is_none() {
            self.add(now, id);
        }
        let table = if is_client(id) { &mut self.clients } else { &mut self.members };
        let peer = table.get_mut(&id).expect("it was just added");
        if !mem::replace(&mut peer.touched, true) {
            self.touched.push(id);
        }
        peer
    }

    #[cold]
    fn add(&mut self, now: Time, id: NodeId) {
        let evicted = if is_client(id) {
            self.unmet_clients.first().filter(|_| self.unmet_clients.len() >= MAX_CLIENT_LINKS).map(|it| it.1)
        } else if self.members.len() >= MAX_MEMBERS {
            self.members.iter().min_by_key(|(_, it)| (it.addressed, it.heard)).map(|(id, _)| *id)
        } else {
            None
        };
        evicted.into_iter().for_each(|id| self.remove(id));
        if is_client(id) {
            self.unmet_clients.insert((now, id));
        }
        let peer = Peer {
            challenge: Challenge(self.new_session(), 0),
            met: None,
            displaced: None,
            impostor: None,
            addressed: false,
            sought: false,
            heard: Time::ZERO,
            next_hello: Time::ZERO,
            refusal: None,
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            touched: false,
            added: now,
            scheduled: None,
            counted: 0,
        };
        self.table(id).insert(id, peer);
    }

    pub(super) fn remove(&mut self, id: NodeId) {
        let Some(peer) = self.table(id).remove(&id) else { return };
        self.unmet_clients.remove(&(peer.added, id));
        self.client_bytes -= peer.counted;
        if let Some(at) = peer.scheduled {
            self.deadlines.remove(&(at, id));
        }
    }

    /// Whether meeting this peer would keep within the limit on clients.
    pub(super) fn has_room_for(&self, id: NodeId) -> bool {
        !is_client(id)
            || self.clients.len() - self.unmet_clients.len() < MAX_CLIENT_LINKS
            || self.clients.get(&id).is_some_and(|peer| peer.met.is_some())
    }

    pub(super) fn note_meeting(&mut self, id: NodeId) {
        if let Some(peer) = self.clients.get(&id) {
            self.unmet_clients.remove(&(peer.added, id));
        }
    }

    /// Brings the count of the bytes that are buffered for a client up to date.
    #[inline]
    pub(super) fn count_bytes(&mut self, id: NodeId) {
        if is_client(id)
            && let Some(peer) = self.clients.get_mut(&id)
        {
            let bytes = peer.outgoing.size() + peer.incoming.size();
            self.client_bytes = self.client_bytes + bytes - mem::replace(&mut peer.counted, bytes);
        }
    }

    /// Whether too much is buffered for clients.
    #[inline]
    pub(super) fn is_over_budget(&self) -> bool {
        self.client_bytes > MAX_CLIENT_BYTES
    }

    /// The clients for which the most is buffered. They are enough to free a quarter of the room, so that the search
    /// is seldom made.
    pub(super) fn largest_clients(&self) -> Vec<NodeId> {
        let mut clients = Vec::from_iter(self.clients.iter().map(|(id, peer)| (Reverse(peer.counted), *id)));
        clients.sort_unstable();
        let mut left = self.client_bytes;
        let largest = clients.into_iter().take_while(|(Reverse(bytes), _)| {
            let needed = left > MAX_CLIENT_BYTES / 4 * 3;
            left -= bytes;
            needed
        });
        largest.map(|(_, id)| id).collect()
    }

    #[inline]
    pub(super) fn any_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// The next peer that may have something to send. It must then be [settled](Self::settle).
    pub(super) fn next_touched(&mut self) -> Option<NodeId> {
        // One that was forgotten and added again is in the list twice.
        loop {
            let id = self.touched.pop()?;
            if self.get(id).is_some_and(|peer| peer.touched) {
                return Some(id);
            }
        }
    }

    /// Notes that a peer has sent all that it can for now, and when to look at it again.
    pub(super) fn settle(&mut self, id: NodeId) {
        self.count_bytes(id);
        let Some(peer) = self.get(id) else { return };
        peer.touched = false;
        // A deadline that moves later is left as it is, since that happens with nearly every packet.
        if let Some(at) = peer.deadline().filter(|at| peer.scheduled.is_none_or(|before| *at < before)) {
            if let Some(before) = peer.scheduled.replace(at) {
                self.deadlines.remove(&(before, id));
            }
            self.deadlines.insert((at, id));
        }
    }

    /// No peer's deadline is earlier than this.
    pub(super) fn deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    /// Touches the peers whose deadlines have come, and forgets the clients that were never met.
    pub(super) fn tick(&mut self, now: Time) {
        while let Some(&(_, id)) = self.unmet_clients.first().filter(|it| it.0 + MEETING_TIMEOUT <= now) {
            self.remove(id);
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|it| it.0 <= now) {
            self.deadlines.pop_first();
            self.touch(now, id).scheduled = None;
        }
    }
}
