//! Reading every connection, delivering the packets, and finishing writes that didn't fit. `reading.rs` says which
//! thread does it, and when.
//!
//! In each turn it reads once from every member that has something, and then from clients for a short while.
//! Clients share that time by start-time fair queueing: each is charged what its packets took to handle, and the
//! one that has been charged least goes next. So a quiet client waits for one small read of a flooding one at
//! most, and a busy client may have all the time that nobody else wants.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::mem;
use std::net::Shutdown;
use std::ops::Bound::{self, Excluded, Unbounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

use entente_core::{Inbox, NodeId};
use mio::{Events, Token};

use super::inbound::Inbound;
use super::reading::Poller;
use super::{Notice, Shared, TICKS_PER_TIMEOUT, WAKER};
use crate::frames::MAX_PACKET;

/// How long a transport that is stopping goes on sending what is queued.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);

/// A peer's certificate is checked again this often, in ticks, since it may expire. The sweep that looks at
/// each client's connection takes as long.
const CHECK_TICKS: u64 = 4 * TICKS_PER_TIMEOUT as u64;
/// The most time that the sweep gets in one tick. Only checks of many different certificates take so long.
const SWEEP_SLICE: Duration = Duration::from_millis(5);

/// How long clients are read before members get their next turn, unless the members' last turn took longer.
const CLIENT_SLICE: Duration = Duration::from_micros(200);
/// The most that a client is charged for one read. Any more was probably a pause of this thread.
const MAX_CHARGE: Duration = Duration::from_millis(20);

pub(super) struct Reader {
    shared: Arc<Shared>,
    /// It is gone once the transport has stopped.
    inbox: Option<Inbox>,
    /// Whether there may be notices.
    has_notices: bool,
    /// Packets that follow each other within this time are a rapid exchange.
    rapid_gap: Duration,
    connections: BTreeMap<Token, Inbound>,
    /// The connections to members, and those to clients, by their peers.
    by_peer: [BTreeSet<(NodeId, Token)>; 2],
    ready: Ready,
    /// The read buffer. All connections share it, so an idle one costs next to no memory.
    buffer: Box<[u8]>,
    ticks: u64,
    /// Where the sweep over the clients' connections goes on.
    swept: Bound<(NodeId, Token)>,
}

/// The connections that may have more to read.
#[derive(Default)]
struct Ready {
    members: Vec<Token>,
    /// In the order of what they have been charged.
    clients: BTreeSet<(Duration, Token)>,
    /// The charge of the client that was read last. One that has been idle starts from here, so that it can't
    /// save up time.
    floor: Duration,
}

impl Ready {
    fn add(&mut self, token: Token, inbound: &mut Inbound) {
        if mem::replace(&mut inbound.ready, true) {
            return;
        }
        if inbound.connection.peer.is_client() {
            self.clients.insert((inbound.served.0.max(self.floor), token));
        } else {
            self.members.push(token);
        }
    }
}

impl Reader {
    pub(super) fn new(shared: Arc<Shared>, inbox: Inbox, rapid_gap: Duration) -> Self {
        Self {
            shared,
            inbox: Some(inbox),
            has_notices: false,
            rapid_gap,
            connections: BTreeMap::new(),
            by_peer: Default::default(),
            ready: Ready::default(),
            buffer: vec![0; 4 * MAX_PACKET].into(),
            ticks: 0,
            swept: Unbounded,
        }
    }

    /// Acts as if every event had come, since a panic may have lost some or the poller can't be had.
    pub(super) fn recover(&mut self) {
        self.ready = Ready { floor: self.ready.floor, ..Ready::default() };
        for (&token, inbound) in &mut self.connections {
            (inbound.ending, inbound.ready) = (true, false);
            inbound.outbox.resume();
            self.ready.add(token, inbound);
        }
        self.has_notices = true;
    }

    /// Whether events have come that [`read`](Self::read) is yet to deal with.
    pub(super) fn has_work(&self) -> bool {
        self.has_notices || !(self.ready.members.is_empty() && self.ready.clients.is_empty())
    }

    /// Takes note of events.
    pub(super) fn note(&mut self, events: &Events) {
        for event in events {
            self.has_notices |= event.token() == WAKER;
            let Some(inbound) = self.connections.get_mut(&event.token()) else { continue };
            inbound.outbox.resume();
            inbound.ending |= event.is_read_closed() || event.is_error();
            if event.is_readable() || inbound.ending {
                self.ready.add(event.token(), inbound);
            }
        }
    }

    /// Takes one turn, which begins `now`, and says whether what it read is part of a rapid exchange.
    ///
    /// The heartbeats of thousands of clients follow each other closely, as do the three answers to one client's.
    /// Polling for those would only burn a core, so they don't count.
    pub(super) fn read(&mut self, now: Instant) -> bool {
        if mem::take(&mut self.has_notices) {
            self.handle_notices();
        }
        self.read_members(now) | self.read_clients(now)
    }

    /// Reads once from each member that has something, and says whether that may be a rapid exchange.
    fn read_members(&mut self, now: Instant) -> bool {
        let (count, mut rapid) = (self.ready.members.len(), false);
        for index in 0..count {
            let token = self.ready.members[index];
            let more = self.read_once(token);
            let Some(inbound) = self.connections.get_mut(&token) else { continue };
            let last = inbound.served.1.replace(now);
            rapid |= !self.shared.is_client() || last.is_some_and(|last| now - last < self.rapid_gap);
            if more {
                self.ready.add(token, inbound);
            }
        }
        self.ready.members.drain(..count);
        rapid
    }

    /// Reads from clients for a while, and says whether any of them is in a rapid exchange.
    fn read_clients(&mut self, turn_began: Instant) -> bool {
        if self.ready.clients.is_empty() {
            return false;
        }
        let (mut now, mut rapid) = (Instant::now(), false);
        let end = now + CLIENT_SLICE.max(now - turn_began);
        while now < end
            && let Some((charged, token)) = self.ready.clients.pop_first()
        {
            self.ready.floor = charged;
            let more = self.read_once(token);
            let began = mem::replace(&mut now, Instant::now());
            let Some(inbound) = self.connections.get_mut(&token) else { continue };
            rapid |= inbound.served.1.is_some_and(|last| began - last < self.rapid_gap);
            inbound.served = (charged + MAX_CHARGE.min(now - began), Some(now));
            if more {
                self.ready.add(token, inbound);
            }
        }
        rapid
    }

    fn inbox(&self) -> Option<&Inbox> {
        self.inbox.as_ref().filter(|_| !self.shared.is_stopping())
    }

    fn handle_notices(&mut self) {
        // A notice that is added meanwhile comes with a wake-up of its own, so the sockets get a turn first.
        for _ in 0..self.shared.notices.len() {
            let Some(notice) = self.shared.notices.pop() else { return };
            match notice {
                Notice::Refused(peer, reason) => {
                    self.inbox().into_iter().for_each(|it| it.refused(peer, &reason))
                }
                Notice::Connected(token, connection, outbox) => {
                    let peer = connection.peer;
                    outbox.resume();
                    self.close_replaced(peer);
                    let mut inbound = Inbound::new(connection, outbox, self.ticks);
                    self.ready.add(token, &mut inbound);
                    self.connections.insert(token, inbound);
                    self.by_peer[usize::from(peer.is_client())].insert((peer, token));
                    if let Some(inbox) = self.inbox().filter(|_| self.shared.is_client()) {
                        inbox.connected(peer);
                    }
                }
            }
        }
    }

    /// Limits a peer to two connections: its current one, and a replaced one that is being read to its end.
    fn close_replaced(&mut self, peer: NodeId) {
        let all = &self.by_peer[usize::from(peer.is_client())];
        let theirs = || all.range((peer, Token(0))..=(peer, Token(usize::MAX))).map(|(_, token)| *token);
        if theirs().count() > 1
            && let Some(token) = theirs().find(|token| !self.connections[token].is_in_use())
        {
            self.close(token, &"it was replaced");
        }
    }

    /// Reads once from a connection, and returns whether it may have more.
    fn read_once(&mut self, token: Token) -> bool {
        let Some(inbound) = self.connections.get_mut(&token) else { return false };
        let inbox = self.inbox.as_ref().filter(|_| !self.shared.is_stopping());
        inbound.ready = false;
        match inbound.read(&mut self.buffer, inbox, self.ticks) {
            Ok(more) => return more,
            Err(error) if error.kind() == ErrorKind::WouldBlock => inbound.ending = false,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                self.shared
                    .warn(Some(inbound.connection.peer), &format!("its connection was closed: {error}"));
                self.close(token, &error);
            }
            Err(error) => self.close(token, &error),
        }
        false
    }

    /// Looks at each member's connection, and at the next few of the clients'.
    pub(super) fn tick(&mut self, now: Instant) {
        self.ticks += 1;
        for (_, token) in Vec::from_iter(self.by_peer[0].iter().copied()) {
            // After this node's certificate is replaced, the connection stays in use until the connector has
            // made another, unless the new authorities don't trust the certificate that the peer showed on it.
            let replaced = self.connections[&token].connection.stream.notice_replacement();
            if replaced {
                self.shared.wake_connector();
            }
            self.check(token, replaced || self.ticks.is_multiple_of(CHECK_TICKS));
        }
        for _ in 0..self.by_peer[1].len().div_ceil(CHECK_TICKS as usize) {
            let clients = &self.by_peer[1];
            let Some(&next) = clients.range((self.swept, Unbounded)).next().or(clients.first()) else {
                break;
            };
            self.swept = Excluded(next);
            self.check(next.1, true);
            if now.elapsed() > SWEEP_SLICE {
                break;
            }
        }
    }

    /// Sends a keep-alive if one is due, and closes the connection if it is silent, unused or no longer trusted.
    fn check(&mut self, token: Token, certificate_too: bool) {
        let Some(inbound) = self.connections.get_mut(&token) else { return };
        let peer = inbound.connection.peer;
        if !inbound.keep_alive(self.shared.is_client(), self.ticks) {
            self.close(token, &"it timed out");
        } else if certificate_too && let Err(reason) = inbound.connection.stream.authenticate(peer) {
            self.shared.refuse(peer, &reason);
            self.close(token, &"its certificate is no longer valid");
        }
    }

    fn close(&mut self, token: Token, why: &dyn std::fmt::Display) {
        let Some(Inbound { connection, .. }) = self.connections.remove(&token) else { return };
        let peer = connection.peer;
        self.by_peer[usize::from(peer.is_client())].remove(&(peer, token));
        self.shared.peers.disconnect(&connection);
        connection.stream.shutdown(Shutdown::Both);
        if !peer.is_client() {
            self.shared.wake_connector();
        }
        tracing::debug!(%peer, %why, "disconnected");
    }

    /// Sends what is still queued, before the thread ends. Closing a socket that has unread bytes resets
    /// it, and loses what it has yet to send. So each is half closed once its queue is empty, and read
    /// until the peer closes too.
    pub(super) fn drain(&mut self, poller: &mut Poller) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.handle_notices();
        let mut sending = Vec::from_iter(self.connections.keys().copied());
        loop {
            sending.retain(|token| {
                let Some(inbound) = self.connections.get(token) else { return false };
                let blocked = inbound.outbox.is_blocked();
                if !blocked {
                    inbound.connection.stream.shutdown(Shutdown::Write);
                }
                blocked
            });
            let now = Instant::now();
            if self.connections.is_empty() || now >= deadline {
                return;
            }
            poller.poll(if self.has_work() { Duration::ZERO } else { deadline - now });
            self.note(&poller.events);
            self.read(Instant::now());
        }
    }

    /// Closes the connections, so that peers see at once that this node is down, and frees what only reading needs.
    pub(super) fn close_all(&mut self) {
        self.shared.close_all();
        (self.connections, self.by_peer, self.ready, self.buffer, self.inbox) = Default::default();
    }
}
