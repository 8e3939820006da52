//! The thread that accepts connections, dials peers and runs the handshakes.
//!
//! It is separate from the reader, so that no number of connection attempts can delay a connected peer.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use entente_core::NodeId;
use entente_core::internal::measure;
use mio::net::TcpStream;
use mio::{Events, Poll, Registry, Token};

use super::address::Address;
use super::dialler::{Destination, Dialler};
use super::handshake::{Handshake, HandshakeError, Stage};
use super::listener::{Accepted, Listener, descriptor_limit, reserve};
use super::outbox::Connection;
use super::stream::Stream;
use super::{LISTENER, Notice, Shared};
use crate::panics::restart_on_panic;

/// How many accepted connections may be in the handshake at once.
const MAX_ACCEPTED: usize = 128;
/// How long an accepted connection is safe from eviction: until it has sent a byte, and afterwards.
const SILENT_GRACE: Duration = Duration::from_millis(50);
const GRACE: Duration = Duration::from_millis(500);
/// How soon to look again when there was no room for another handshake.
const ACCEPT_PAUSE: Duration = Duration::from_millis(2);

pub(super) struct Connector {
    shared: Arc<Shared>,
    poll: Poll,
    /// A client has none.
    listener: Option<Listener>,
    /// The registry of the reader's `Poll`, to which finished connections move.
    registry: Arc<Registry>,
    dialler: Dialler,
    handshakes: BTreeMap<Token, Handshake>,
    last_token: usize,
    /// When to call `accept` again. The listener gives no new event for connections that are waiting
    /// already.
    accept_at: Option<Instant>,
}

impl Connector {
    pub(super) fn new(
        shared: Arc<Shared>,
        poll: Poll,
        listener: Option<Listener>,
        seeds: Vec<Address>,
        registry: Arc<Registry>,
    ) -> Self {
        let (dialler, handshakes) = (Dialler::new(shared.clone(), seeds), BTreeMap::new());
        Self {
            shared,
            poll,
            listener,
            registry,
            dialler,
            handshakes,
            last_token: LISTENER.0,
            accept_at: None,
        }
    }

    pub(super) fn run(mut self) {
        restart_on_panic(|| self.serve());
    }

    fn serve(&mut self) {
        let mut events = Events::with_capacity(256);
        // After a panic, the listener's event may have been lost.
        self.accept_at = Some(Instant::now());
        while !self.shared.is_stopping() {
            let now = Instant::now();
            if self.accept_at.take_if(|at| *at <= now).is_some() {
                self.accept(now);
            }
            let wakes = [self.dial(now), self.expire(now), self.accept_at];
            let timeout = wakes.into_iter().flatten().min().map(|at| at.saturating_duration_since(now));
            if !super::wait(&mut self.poll, &mut events, timeout) {
                return self.shared.stop();
            }
            for event in &events {
                match event.token() {
                    LISTENER => self.accept_at = Some(now),
                    token => self.advance(token, event.is_read_closed()),
                }
            }
            self.listener.iter_mut().for_each(|listener| listener.restore_spare(&self.poll));
        }
    }

    /// Accepts a few connections at a time, so that a flood of them can't evict a real peer before its
    /// handshake has had a turn.
    fn accept(&mut self, now: Instant) {
        for _ in 0..MAX_ACCEPTED / 16 {
            // While the handshakes under way are all young, newcomers wait in the listener's backlog. Otherwise
            // a thousand clients that dial at once would evict each other.
            let victim = self.victim(self.is_full());
            if victim.is_some_and(|(_, until)| now < until) {
                self.accept_at = Some(now + ACCEPT_PAUSE);
                return;
            }
            let Some(listener) = &mut self.listener else { return };
            match listener.accept(&self.poll) {
                Ok(Accepted { socket, remote, reserved }) => {
                    victim.into_iter().for_each(|(token, _)| drop(self.handshakes.remove(&token)));
                    if let Ok(handshake) = self.begin(socket, remote, None) {
                        handshake.reserved = reserved;
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // Most likely the process is out of descriptors, and the spare one is in use.
                    let victim = self.victim(true);
                    match victim {
                        Some((token, until)) if until <= now => drop(self.handshakes.remove(&token)),
                        Some(_) => {}
                        None => {
                            self.shared.warn(None, &format!("could not accept a connection: {error}"));
                        }
                    }
                    self.accept_at =
                        Some(now + if victim.is_some() { ACCEPT_PAUSE } else { self.shared.tick() });
                    return;
                }
            }
        }
        self.accept_at = Some(now);
    }

    fn accepted(&self) -> impl Iterator<Item = (&Token, &Handshake)> {
        self.handshakes.iter().filter(|(_, handshake)| handshake.target.is_none())
    }

    /// Whether there is no room for another handshake. They may use a quarter of the reserved descriptors.
    fn is_full(&self) -> bool {
        let reserved = self.accepted().filter(|(_, handshake)| handshake.reserved).count() as u64;
        self.accepted().count() >= MAX_ACCEPTED || reserved > 0 && reserved >= reserve(descriptor_limit()) / 4
    }

    /// The accepted connection to close if room is `needed`, and the time until which it is spared. It is the
    /// oldest of those whose handshakes have made the least progress.
    fn victim(&self, needed: bool) -> Option<(Token, Instant)> {
        let (token, handshake) =
            self.accepted().filter(|_| needed).min_by_key(|(_, handshake)| handshake.stage)?;
        Some((*token, handshake.began + if handshake.stage == Stage::Silent { SILENT_GRACE } else { GRACE }))
    }

    fn dial(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let (dials, wake) = self.dialler.due(now);
            if dials.is_empty() {
                return wake;
            }
            for (destination, remote) in dials {
                if let Err(error) = TcpStream::connect(remote)
                    .and_then(|socket| self.begin(socket, remote, Some(destination)).map(drop))
                {
                    self.fail(Some(destination), remote, HandshakeError::Lost(error));
                }
            }
        }
    }

    fn begin(
        &mut self,
        socket: TcpStream,
        remote: SocketAddr,
        dialled: Option<Destination>,
    ) -> io::Result<&mut Handshake> {
        // mio's tokens are never used twice, so a late event can't be taken for another socket's.
        self.last_token += 1;
        let token = Token(self.last_token);
        let mut stream = Stream::new(socket, &self.shared.security, dialled.map(Destination::id))?;
        stream.register(self.poll.registry(), token)?;
        let target = dialled.and_then(|it| Some((it, self.dialler.address(it)?.clone())));
        Ok(self.handshakes.entry(token).or_insert(Handshake::new(stream, remote, target)))
    }

    /// Closes the handshakes that have timed out, and the dials to an address that the peer no longer has.
    /// Returns the next deadline.
    fn expire(&mut self, now: Instant) -> Option<Instant> {
        let Self { shared, dialler, handshakes, .. } = self;
        handshakes.retain(|_, handshake| {
            let in_time = now < handshake.began + shared.timeout;
            let Some((destination, address)) = &handshake.target else { return in_time };
            if !in_time {
                tracing::debug!(?destination, %address, "no answer to a dial");
                dialler.report(*destination, &format!("no answer within {:?}", shared.timeout), false);
            }
            in_time && dialler.address(*destination) == Some(address)
        });
        handshakes.values().next().map(|oldest| oldest.began + shared.timeout)
    }

    fn advance(&mut self, token: Token, closed: bool) {
        let Some(mut handshake) = self.handshakes.remove(&token) else { return };
        let (dialled, remote) = (handshake.destination(), handshake.remote);
        // If the peer has been connected meanwhile, this dial is dropped before it is confirmed, so the
        // peer never uses it.
        if dialled.is_some_and(|it| !self.shared.peers.needs_connection(it.id())) {
            return;
        }
        // A dial that was given up while it waited in the backlog isn't worth the cost of a TLS handshake.
        if closed && handshake.stage == Stage::Silent {
            return;
        }
        match handshake.advance(&self.shared) {
            Ok((peer, incarnation)) => match self.hand_over(token, handshake, peer, incarnation) {
                Ok(()) => dialled.into_iter().for_each(|it| self.dialler.answered(it, peer, false)),
                Err(error) => self.fail(dialled, remote, HandshakeError::Lost(error)),
            },
            Err(HandshakeError::WouldBlock) => drop(self.handshakes.insert(token, handshake)),
            Err(failure) => self.fail(dialled, remote, failure),
        }
    }

    /// Passes a connection that has finished its handshake to the reader.
    fn hand_over(
        &self,
        token: Token,
        handshake: Handshake,
        peer: NodeId,
        incarnation: u64,
    ) -> io::Result<()> {
        let (shared, dialled) = (&self.shared, handshake.target.is_some());
        let via_seed = matches!(handshake.destination(), Some(Destination::Seed(_)));
        let mut stream = handshake.stream.deregister(self.poll.registry())?;
        stream.register(&self.registry, token)?;
        let since = Instant::now();
        let connection = Arc::new(Connection { stream, peer, incarnation, dialled, via_seed, since });
        if let Some(outbox) = shared.peers.connect(shared.identity.id, &connection, shared.timeout / 2) {
            tracing::debug!(%peer, remote = %handshake.remote, dialled, "connected");
            measure::count("entente_tcp_connections_total");
            shared.tell_reader(Notice::Connected(token, connection, outbox));
        }
        Ok(())
    }

    fn fail(&mut self, dialled: Option<Destination>, remote: SocketAddr, failure: HandshakeError) {
        if let HandshakeError::Lost(error) = &failure {
            tracing::trace!(%remote, %error, "no connection");
        }
        match (dialled, failure) {
            (None, HandshakeError::Refused(Some(peer), reason)) => self.shared.refuse(peer, &reason),
            (None, HandshakeError::Refused(None, reason)) => drop(self.shared.warn(None, &reason)),
            (None, _) | (_, HandshakeError::WouldBlock) => {}
            (Some(destination), HandshakeError::Connected(peer)) => {
                self.dialler.answered(destination, peer, true)
            }
            (Some(destination), HandshakeError::Refused(_, reason)) => {
                self.dialler.report(destination, &reason, true);
                self.dialler.back_off(destination, true);
            }
            (Some(destination), HandshakeError::Lost(error)) => {
                self.dialler.report(destination, &error.to_string(), false);
                self.dialler.back_off(destination, false);
            }
        }
    }
}
