//! The steps of one connection's handshake. `hello.rs` describes its messages.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Instant;

use entente_core::NodeId;

use super::Shared;
use super::address::Address;
use super::dialler::Destination;
use super::hello::{self, Hello, Parsed};
use super::listener::descriptor_limit;
use super::stream::Stream;

pub(super) struct Handshake {
    pub(super) stream: Stream,
    pub(super) remote: SocketAddr,
    /// What we are dialling and its address, or `None` if we accepted the connection.
    pub(super) target: Option<(Destination, Address)>,
    /// Whether its socket has one of the descriptors that no client may keep.
    pub(super) reserved: bool,
    pub(super) began: Instant,
    pub(super) stage: Stage,
    received: Vec<u8>,
}

/// How far a handshake has got, in order of progress.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Connecting,
    /// We accepted the connection, and no byte has come yet.
    Silent,
    AwaitingHello,
    AwaitingConfirmation {
        peer: NodeId,
        incarnation: u64,
    },
}

pub(super) enum HandshakeError {
    /// Nothing more can be done until the socket is ready.
    WouldBlock,
    /// Nobody is there, or the connection broke.
    Lost(io::Error),
    /// A dial has led to this member, which is connected already.
    Connected(NodeId),
    /// One side refused the other, for this reason. The peer is unknown if it dialled us and sent no hello.
    Refused(Option<NodeId>, String),
}

impl Handshake {
    pub(super) fn new(stream: Stream, remote: SocketAddr, target: Option<(Destination, Address)>) -> Self {
        let stage = if target.is_some() { Stage::Connecting } else { Stage::Silent };
        Self { stream, remote, target, reserved: false, began: Instant::now(), stage, received: Vec::new() }
    }

    pub(super) fn destination(&self) -> Option<Destination> {
        self.target.as_ref().map(|(destination, _)| *destination)
    }

    fn dialled(&self) -> Option<NodeId> {
        self.destination().map(Destination::id)
    }

    /// Takes every step that it can without blocking. Once the handshake is complete, it returns the peer
    /// and its incarnation.
    pub(super) fn advance(&mut self, shared: &Shared) -> Result<(NodeId, u64), HandshakeError> {
        loop {
            match (self.stage, self.dialled()) {
                (Stage::Connecting, Some(peer)) => {
                    self.connected().map_err(|error| self.failure(error))?;
                    self.send_hello(shared, peer, "")?;
                    self.stage = Stage::AwaitingHello;
                }
                (Stage::Connecting | Stage::Silent, _) => {
                    self.stream
                        .socket
                        .peek(&mut [0])
                        .and_then(|_| self.stream.tune())
                        .map_err(|e| self.failure(e))?;
                    self.stage = Stage::AwaitingHello;
                }
                (Stage::AwaitingHello, dialled) => {
                    let hello = self.read_hello()?;
                    let expected = dialled.filter(|id| *id != NodeId::UNKNOWN);
                    let (peer, incarnation) = (expected.unwrap_or(hello.from), hello.incarnation);
                    if let Err(reason) = self.check_hello(shared, peer, &hello) {
                        let _ = self.send_hello(shared, peer, &reason);
                        return Err(HandshakeError::Refused(Some(peer), reason));
                    }
                    if dialled.is_some() && !shared.peers.needs_connection(peer) {
                        return Err(HandshakeError::Connected(peer));
                    }
                    self.send_hello(shared, peer, "")?;
                    if dialled.is_some() {
                        return Ok((peer, incarnation));
                    }
                    self.stage = Stage::AwaitingConfirmation { peer, incarnation };
                }
                (Stage::AwaitingConfirmation { peer, incarnation }, _) => {
                    let Hello { refusal, .. } = self.read_hello()?;
                    return if refusal.is_empty() {
                        Ok((peer, incarnation))
                    } else {
                        Err(HandshakeError::Refused(Some(peer), refusal))
                    };
                }
            }
        }
    }

    fn connected(&self) -> io::Result<()> {
        let socket = &self.stream.socket;
        socket.take_error()?.map_or(Ok(()), Err)?;
        let remote = socket.peer_addr().map_err(|_| ErrorKind::WouldBlock)?;
        // A dial to a local port that nobody listens on can be given that same port as its source, and
        // then connects to itself.
        if socket.local_addr()? == remote {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        self.stream.tune()
    }

    fn check_hello(&self, shared: &Shared, peer: NodeId, hello: &Hello) -> Result<(), String> {
        let me = shared.identity.id;
        // The certificate is checked first, so that a refusal from an impostor is never reported as the peer's.
        self.stream.authenticate(peer)?;
        if !hello.refusal.is_empty() {
            return Err(hello.refusal.clone());
        } else if hello.from != peer {
            return Err(format!(
                "the address that node {me} has for node {peer} leads to node {}",
                hello.from
            ));
        }
        shared.identity.check(hello)?;
        if self.reserved && peer.is_client() {
            return Err(format!(
                "node {me} has no file descriptors to spare for clients; its limit is {}, and `ulimit -n` raises it",
                descriptor_limit()
            ));
        }
        shared.peers.admit(me, peer, hello.incarnation)
    }

    /// Sends a hello in one write. A new socket always has room for it, and TLS buffers it until its own
    /// handshake is over.
    fn send_hello(&self, shared: &Shared, to: NodeId, refusal: &str) -> Result<(), HandshakeError> {
        self.stream.write(&shared.identity.hello(to, refusal), &mut 0).map_err(HandshakeError::Lost)
    }

    fn read_hello(&mut self) -> Result<Hello, HandshakeError> {
        loop {
            match hello::parse(&self.received) {
                Parsed::Hello(hello) => {
                    self.received.clear();
                    return Ok(hello);
                }
                Parsed::Needs(count) => {
                    let bytes = &mut [0; 2 * hello::MAX_TEXT][..count];
                    let count = self.stream.read(bytes).map_err(|error| self.failure(error))?;
                    self.received.extend(&bytes[..count]);
                }
                Parsed::Garbage => {
                    // These begin a TLS alert and a TLS handshake.
                    let reason = match self.received[..] {
                        [0x15 | 0x16, 3, ..] => {
                            // Any plain text tells a TLS dialler what is wrong; a bare close would not.
                            let _ = self.stream.write(hello::MAGIC, &mut 0);
                            format!("{} speaks TLS, and this node is not set up for it", self.remote)
                        }
                        _ => format!("{} does not speak as an Entente node does", self.remote),
                    };
                    return Err(HandshakeError::Refused(self.dialled(), reason));
                }
            }
        }
    }

    fn failure(&self, error: io::Error) -> HandshakeError {
        match error.kind() {
            ErrorKind::WouldBlock => HandshakeError::WouldBlock,
            ErrorKind::InvalidData => {
                HandshakeError::Refused(self.dialled(), format!("TLS with {} failed: {error}", self.remote))
            }
            _ => HandshakeError::Lost(error),
        }
    }
}
