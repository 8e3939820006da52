//! The thread that accepts connections, dials peers and runs the handshakes.
//!
//! It is separate from the reader, so that no number of connection attempts can delay a connected peer.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use entente_core::NodeId;
use entente_core::internal::measure;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Poll, Registry, Token};

use super::dialler::Dialler;
use super::handshake::{Handshake, HandshakeError};
use super::outbox::Connection;
use super::stream::Stream;
use super::{LISTENER, Notice, Shared};
use crate::panics::restart_on_panic;

/// How many accepted connections may be in the handshake at once.
const MAX_ACCEPTED: usize = 128;

pub(super) struct Connector {
    shared: Arc<Shared>,
    poll: Poll,
    listener: TcpListener,
    /// The registry of the reader's `Poll`, to which finished connections move.
    registry: Registry,
    dialler: Dialler,
    handshakes: BTreeMap<Token, Handshake>,
    last_token: usize,
    /// When to call `accept` again. The listener gives no new event for connections that are waiting
    /// already.
    accept_at: Option<Instant>,
}

impl Connector {
    pub(super) fn new(shared: Arc<Shared>, poll: Poll, listener: TcpListener, registry: Registry) -> Self {
        let (dialler, handshakes) = (Dialler::new(shared.clone()), BTreeMap::new());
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
                    token => self.advance(token),
                }
            }
        }
    }

    /// Accepts a few connections at a time, so that a flood of them can't evict a real peer before its
    /// handshake has had a turn.
    fn accept(&mut self, now: Instant) {
        for _ in 0..MAX_ACCEPTED / 16 {
            match self.listener.accept() {
                Ok((socket, remote)) => {
                    if self.handshakes.values().filter(|handshake| handshake.target.is_none()).count()
                        >= MAX_ACCEPTED
                    {
                        self.evict();
                    }
                    if let Ok(token) = self.begin(socket, remote, None) {
                        self.advance(token);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // Most likely the process is out of descriptors.
                    self.shared.warn(None, &format!("could not accept a connection: {error}"));
                    self.evict();
                    self.accept_at = Some(now + self.shared.tick());
                    return;
                }
            }
        }
        self.accept_at = Some(now);
    }

    /// Closes one accepted connection: the oldest of those whose handshakes have made the least progress.
    fn evict(&mut self) {
        let accepted = self.handshakes.iter().filter(|(_, handshake)| handshake.target.is_none());
        if let Some((_, token)) = accepted.map(|(&token, handshake)| (handshake.stage, token)).min() {
            self.handshakes.remove(&token);
        }
    }

    fn dial(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let (dials, wake) = self.dialler.due(now);
            if dials.is_empty() {
                return wake;
            }
            for (peer, remote) in dials {
                if let Err(error) =
                    TcpStream::connect(remote).and_then(|socket| self.begin(socket, remote, Some(peer)))
                {
                    self.fail(Some(peer), remote, HandshakeError::Lost(error));
                }
            }
        }
    }

    fn begin(&mut self, socket: TcpStream, remote: SocketAddr, dialled: Option<NodeId>) -> io::Result<Token> {
        // mio's tokens are never used twice, so a late event can't be taken for another socket's.
        self.last_token += 1;
        let token = Token(self.last_token);
        let mut stream = Stream::new(socket, &self.shared.security, dialled)?;
        stream.register(self.poll.registry(), token)?;
        let target = dialled.and_then(|peer| Some((peer, self.dialler.address(peer)?.clone())));
        self.handshakes.insert(token, Handshake::new(stream, remote, target));
        Ok(token)
    }

    /// Closes the handshakes that have timed out, and the dials to an address that the peer no longer has.
    /// Returns the next deadline.
    fn expire(&mut self, now: Instant) -> Option<Instant> {
        let Self { shared, dialler, handshakes, .. } = self;
        handshakes.retain(|_, handshake| {
            let in_time = now < handshake.began + shared.timeout;
            let Some((peer, address)) = &handshake.target else { return in_time };
            if !in_time {
                tracing::debug!(%peer, %address, "no answer to a dial");
                shared.discard_queued(*peer);
            }
            in_time && dialler.address(*peer) == Some(address)
        });
        handshakes.values().next().map(|oldest| oldest.began + shared.timeout)
    }

    fn advance(&mut self, token: Token) {
        let Some(mut handshake) = self.handshakes.remove(&token) else { return };
        let (dialled, remote) = (handshake.dialled(), handshake.remote);
        // If the peer has been connected meanwhile, this dial is dropped before it is confirmed, so the
        // peer never uses it.
        if dialled.is_some_and(|peer| !self.shared.peers.needs_connection(peer)) {
            return;
        }
        match handshake.advance(&self.shared) {
            Ok((peer, incarnation)) => match self.hand_over(token, handshake, peer, incarnation) {
                Ok(()) => dialled.into_iter().for_each(|peer| self.dialler.ended(peer, false)),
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
        let mut stream = handshake.stream.deregister(self.poll.registry())?;
        stream.register(&self.registry, token)?;
        let connection = Arc::new(Connection { stream, peer, incarnation, dialled, since: Instant::now() });
        if let Some(outbox) = shared.peers.connect(shared.identity.id, &connection, shared.timeout / 2) {
            tracing::debug!(%peer, remote = %handshake.remote, dialled, "connected");
            measure::count("entente_tcp_connections_total");
            shared.tell_reader(Notice::Connected(token, connection, outbox));
        }
        Ok(())
    }

    fn fail(&mut self, dialled: Option<NodeId>, remote: SocketAddr, failure: HandshakeError) {
        match &failure {
            HandshakeError::Refused(Some(peer), reason) => self.shared.refuse(*peer, reason),
            HandshakeError::Refused(None, reason) => drop(self.shared.warn(None, reason)),
            HandshakeError::Lost(error) => tracing::trace!(%remote, %error, "no connection"),
            HandshakeError::WouldBlock => {}
        }
        if let Some(peer) = dialled {
            self.dialler.ended(peer, matches!(failure, HandshakeError::Refused(..)));
            self.shared.discard_queued(peer);
        }
    }
}
