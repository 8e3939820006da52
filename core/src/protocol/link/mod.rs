//! Ordered, exactly-once delivery over a transport that promises neither.
//!
//! Two nodes first *meet*: each echoes a challenge of the other's, and they compare settings. A
//! challenge is renewed at every meeting, so whoever echoes it was alive after the last incarnation that
//! was met. As a node's incarnations don't overlap, that proves it the later one, with no need for
//! incarnations to be ordered; a late packet from a dead incarnation can never win the link back.
//!
//! From then on each direction is a byte stream with cumulative acknowledgements, which ride on
//! whatever goes the other way. Every packet names both ends' sessions, so nothing crosses from one
//! pair of incarnations to another.

mod complaints;
mod packet;
mod peers;
mod stream;

use std::time::Duration;

use complaints::{Refusal, Throttle};
pub use packet::Packets;
use packet::{Challenge, Header, Hello, Kind, OVERHEAD, Traffic, VERSION};
pub use peers::MAX_CLIENT_LINKS;
use peers::{Peer, Peers};
use stream::{FIRST_RETRY, Incoming, LAST_RETRY, Limits, Outgoing};

use crate::{Incarnation, MIN_PACKET, Member, NodeId, Settings, Time, measure};

/// The size of the largest message that a protocol can send, once encoded: 16 MiB.
pub const MAX_MESSAGE: usize = 16 << 20;
/// How long after its last packet a process keeps its id from another that uses it too.
const CLAIM: Duration = Duration::from_secs(2);

/// What the link hands up.
pub(crate) enum Delivery<'a> {
    Met(Incarnation),
    Message(&'a [u8]),
    Gap,
}

#[derive(Debug)]
pub(crate) struct Link {
    me: Member,
    settings: Settings,
    payload: usize,
    peers: Peers,
    /// How many times a peer's streams have been dropped by `forget` or `shed`.
    drops: u64,
    /// Hellos and signals, which wait for nothing.
    pub(crate) urgent: Packets,
    pub(crate) warnings: Throttle,
    /// The time of the last packet or step.
    pub(crate) now: Time,
}

impl Link {
    pub(crate) fn new(me: Member, settings: Settings, max_packet: usize) -> Self {
        Self {
            me,
            settings,
            payload: max_packet.clamp(MIN_PACKET, 64 << 10) - OVERHEAD,
            peers: Peers::new(me.incarnation),
            drops: 0,
            urgent: Packets::default(),
            warnings: Throttle::default(),
            now: Time::ZERO,
        }
    }

    #[inline]
    fn peer(&mut self, id: NodeId) -> &mut Peer {
        self.peers.touch(self.now, id)
    }

    pub(crate) fn forget(&mut self, id: NodeId) {
        self.peers.remove(id);
        self.drops += 1;
    }

    /// If too much is buffered for clients, this drops the streams of those with the most, and returns their
    /// ids. Each gets a new session, from which it learns of the gap.
    #[inline]
    pub(crate) fn shed(&mut self) -> Vec<NodeId> {
        if self.peers.is_over_budget() { self.shed_largest() } else { Vec::new() }
    }

    #[cold]
    fn shed_largest(&mut self) -> Vec<NodeId> {
        let clients = self.peers.largest_clients();
        for &id in &clients {
            let (session, peer) = (self.peers.new_session(), self.peer(id));
            (peer.challenge.0, peer.outgoing, peer.incoming) =
                (session, Outgoing::default(), Incoming::default());
            self.peers.count_bytes(id);
            self.hello(id, None);
            self.drops += 1;
        }
        if self.warnings.allows(self.now) {
            tracing::warn!(
                clients = clients.len(),
                "too much is buffered for clients: dropped the longest queues"
            );
        }
        clients
    }

    #[inline]
    fn addressee(&mut self, id: NodeId) -> &mut Peer {
        let peer = self.peer(id);
        peer.addressed = true;
        peer
    }

    /// Queues a message. Returns false if it was dropped, together with all that was queued.
    #[inline]
    pub(crate) fn send(&mut self, to: NodeId, message: &[u8]) -> bool {
        let peer = self.addressee(to);
        let queued = peer.outgoing.push(message, peer.met.is_some(), Limits::of(to));
        self.peers.count_bytes(to);
        queued
    }

    pub(crate) fn signal(&mut self, now: Time, to: NodeId, message: &[u8]) {
        if message.len() > self.payload {
            return tracing::error!(peer = %to, size = message.len(), "dropped a signal that fits no packet");
        }
        match self.addressee(to).traffic(Kind::Signal) {
            Some(header) => self.urgent.push(to, &header, [message, &[]]),
            None => self.greet(now, to, FIRST_RETRY),
        }
    }

    /// Says hello unasked, unless that was done just now.
    fn greet(&mut self, now: Time, to: NodeId, pause: Duration) {
        let peer = self.peer(to);
        if peer.next_hello <= now {
            peer.next_hello = now + pause;
            self.hello(to, None);
        }
    }

    /// Greets a peer that packets have just begun to reach. A client may know of no other member, and has
    /// nothing to send this one until they have met, so it repeats the greeting until then.
    pub(crate) fn introduce(&mut self, to: NodeId) {
        if self.me.id.is_client() {
            self.peers.remove(NodeId::UNKNOWN);
            let (next_hello, peer) = (self.now + FIRST_RETRY, self.peer(to));
            (peer.sought, peer.next_hello) = (true, next_hello);
        }
        self.hello(to, None);
    }

    fn hello(&mut self, to: NodeId, echo: Option<Challenge>) {
        let &mut Peer { challenge, met, .. } = self.peer(to);
        let (incarnation, settings) = (self.me.incarnation, self.settings.clone());
        let hello = Hello { to, incarnation, challenge, echo, met: met.map(|met| met.0), settings };
        self.urgent.push(to, &Header::Hello(Box::new(hello)), [&[], &[]]);
    }

    /// Keeps the reason for the status, and returns the one before.
    pub(crate) fn note_refusal(&mut self, id: NodeId, reason: &str) -> Option<String> {
        let now = self.now;
        let before = self.peer(id).refusal.replace(Refusal::new(now, reason));
        before.filter(|it| it.is_current(now)).map(|it| it.reason)
    }

    fn refuse(&mut self, id: NodeId, reason: &str) {
        measure::count("entente_refusals_total");
        let Refusal { reason, .. } = Refusal::new(self.now, reason);
        if self.note_refusal(id, &reason).as_ref() != Some(&reason) && self.warnings.allows(self.now) {
            tracing::warn!(node = %self.me.id, peer = %id, "can't talk to a peer: {reason}");
        }
    }

    pub(crate) fn refusals(&self) -> impl Iterator<Item = (NodeId, &str)> {
        let all = self.peers.iter().filter_map(|(id, peer)| Some((*id, peer.refusal.as_ref()?)));
        all.filter(|(_, refusal)| refusal.is_current(self.now)).map(|(id, refusal)| (id, &*refusal.reason))
    }

    /// Takes in a packet. `deliver` gets the link back, since what it does may send.
    pub(crate) fn receive(
        &mut self,
        now: Time,
        from: NodeId,
        packet: &[u8],
        deliver: &mut impl FnMut(&mut Self, Delivery<'_>),
    ) {
        self.now = now;
        let Some((&version, packet)) = packet.split_first() else { return };
        if from == self.me.id {
            return self.refuse(from, &format!("id {from} is used twice: another process claims it"));
        }
        if version != VERSION {
            return self.refuse(from, &format!("it speaks wire version {version}, and this node {VERSION}"));
        }
        match postcard::take_from_bytes(packet) {
            Ok((Header::Hello(hello), _)) => self.on_hello(now, from, &hello, deliver),
            Ok((Header::Refusal(reason), _)) => self.refuse(from, &reason),
            Ok((Header::Traffic(traffic), payload)) => self.on_traffic(now, from, &traffic, payload, deliver),
            Err(error) => tracing::debug!(peer = %from, %error, "dropped a packet that doesn't decode"),
        }
    }

    fn on_hello(
        &mut self,
        now: Time,
        from: NodeId,
        hello: &Hello,
        deliver: &mut impl FnMut(&mut Self, Delivery<'_>),
    ) {
        if let Some(reason) = self.objection(now, from, hello) {
            self.refuse(from, &reason);
            let reason = reason[..reason.floor_char_boundary(MIN_PACKET - OVERHEAD)].to_owned();
            return self.urgent.push(from, &Header::Refusal(reason), [&[], &[]]);
        }
        let (theirs, peer) = (hello.challenge.0, self.peer(from));
        let mut news = None;
        if peer.met.map(|met| met.0) != Some(theirs) && hello.echo == Some(peer.challenge) {
            if peer.displaced == Some(hello.incarnation) {
                // An incarnation that was displaced is still running, so two processes share the id. The
                // elder gets it back, under a new session since we have forgotten its streams.
                peer.impostor = peer.met.map(|met| (met.1, now));
                self.peer(from).challenge.0 = self.peers.new_session();
            }
            self.peers.note_meeting(from);
            let peer = self.peer(from);
            let before = peer.met.replace((theirs, hello.incarnation)).map(|met| met.1);
            (peer.challenge.1, peer.heard, peer.refusal) = (peer.challenge.1 + 1, now, None);
            if before.is_some() {
                (peer.outgoing, peer.incoming) = Default::default();
            }
            news = Some(if before == Some(hello.incarnation) {
                Delivery::Gap
            } else {
                peer.displaced = before;
                Delivery::Met(hello.incarnation)
            });
        }
        let peer = self.peer(from);
        if peer.met.map(|met| met.0) != Some(theirs) || hello.met != Some(peer.challenge.0) {
            self.hello(from, Some(hello.challenge));
        }
        if let Some(news) = news {
            deliver(self, news);
        }
    }

    /// Why we won't meet the sender of `hello`, in words that read right at both ends.
    fn objection(&mut self, now: Time, from: NodeId, hello: &Hello) -> Option<String> {
        let me = self.me.id;
        if hello.to != me {
            return Some(format!("node {from} looks for node {} at the address of node {me}", hello.to));
        }
        if let Some((name, ours, theirs)) = self.settings.mismatch(&hello.settings) {
            return Some(format!("the {name} is `{ours}` on node {me} but `{theirs}` on node {from}"));
        }
        if !self.peers.has_room_for(from) {
            return Some(format!(
                "node {me} already has links to {MAX_CLIENT_LINKS} clients, which is the limit"
            ));
        }
        let peer = self.peer(from);
        peer.impostor.as_mut().filter(|it| it.0 == hello.incarnation)?.1 = now;
        (now < peer.heard + CLAIM)
            .then(|| format!("id {from} is used twice: node {me} hears two processes that claim it"))
    }

    fn on_traffic(
        &mut self,
        now: Time,
        from: NodeId,
        traffic: &Traffic,
        data: &[u8],
        deliver: &mut impl FnMut(&mut Self, Delivery<'_>),
    ) {
        let (payload, peer) = (self.payload, self.peer(from));
        if peer.met.map(|met| met.0) != Some(traffic.from) || traffic.to != peer.challenge.0 {
            return self.greet(now, from, FIRST_RETRY);
        }
        peer.heard = now;
        if peer.impostor.is_none_or(|(_, showed)| showed + CLAIM <= now) {
            peer.refusal = None;
        }
        peer.outgoing.acknowledge(now, traffic.ack, Limits::of(from));
        match traffic.kind {
            Kind::Ack => {}
            Kind::Signal => deliver(self, Delivery::Message(data)),
            Kind::Data { offset, floor } => {
                // Taken out so that `deliver` can use the link. What it sends meanwhile acknowledges
                // offset 0, which tells the peer nothing and so is harmless.
                let mut incoming = std::mem::take(&mut peer.incoming);
                // A message may make the protocol forget its sender. The rest of the packet is then dropped.
                let (drops, session) = (self.drops, traffic.to);
                let lasts = |link: &mut Self| {
                    link.drops == drops || link.peers.get(from).is_some_and(|it| it.challenge.0 == session)
                };
                incoming.accept(now, (offset, floor), data, payload, &mut |delivery| {
                    if lasts(self) {
                        deliver(self, delivery);
                    }
                });
                if lasts(self) {
                    incoming.release_memory(Limits::of(from));
                    self.peer(from).incoming = incoming;
                    self.peers.count_bytes(from);
                }
            }
        }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.peers.deadline()
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.peers.any_touched()
    }

    /// Notes which peers have an acknowledgement or a repeat due.
    pub(crate) fn tick(&mut self, now: Time) {
        self.peers.tick(now);
    }

    /// Cuts what is queued into packets.
    pub(crate) fn flush(&mut self, now: Time, packets: &mut Packets) {
        while let Some(id) = self.peers.next_touched() {
            if self.peers.get(id).is_some_and(|peer| peer.needs_greeting()) {
                self.greet(now, id, LAST_RETRY);
            }
            let Some(peer) = self.peers.get(id) else { continue };
            while peer.met.is_some()
                && let Some(range) = peer.outgoing.next(now, self.payload)
                && let Some(header) =
                    peer.traffic(Kind::Data { offset: range.start, floor: peer.outgoing.floor })
            {
                packets.push(id, &header, peer.outgoing.slices(range));
            }
            if peer.incoming.ack_at.is_some_and(|at| at <= now)
                && let Some(header) = peer.traffic(Kind::Ack)
            {
                packets.push(id, &header, [&[], &[]]);
            }
            self.peers.settle(id);
        }
    }
}
