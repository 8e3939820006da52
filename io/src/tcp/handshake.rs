//! One connection on its way through the handshake.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Instant;

use entente_core::NodeId;

use super::Shared;
use super::address::Address;
use super::channel::Channel;
use super::hello::{self, Hello, Parsed};

pub(super) struct Handshake {
    pub(super) channel: Channel,
    pub(super) remote: SocketAddr,
    /// Whom we are dialling, or `None` if we accepted.
    pub(super) target: Option<(NodeId, Address)>,
    pub(super) began: Instant,
    pub(super) stage: Stage,
    received: Vec<u8>,
}

/// In the order of how much the other end has shown of itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Connecting,
    Silent,
    AwaitingHello,
    AwaitingConfirmation { peer: NodeId, life: u64 },
}

pub(super) enum Failure {
    /// Nothing more can be done until the socket is ready.
    NotYet,
    /// Nobody is there, or the connection broke.
    Lost(io::Error),
    /// The two won't talk. The peer is unknown if it dialled us and never said hello.
    Refused(Option<NodeId>, String),
}

impl Handshake {
    pub(super) fn new(channel: Channel, remote: SocketAddr, target: Option<(NodeId, Address)>) -> Self {
        let stage = if target.is_some() { Stage::Connecting } else { Stage::Silent };
        Self { channel, remote, target, began: Instant::now(), stage, received: Vec::new() }
    }

    pub(super) fn dialled(&self) -> Option<NodeId> {
        self.target.as_ref().map(|(id, _)| *id)
    }

    /// Goes on as far as it can. In the end it returns the peer and its life.
    pub(super) fn advance(&mut self, shared: &Shared) -> Result<(NodeId, u64), Failure> {
        loop {
            match (self.stage, self.dialled()) {
                (Stage::Connecting, Some(peer)) => {
                    self.connected().map_err(|error| self.failure(error))?;
                    self.say(shared, peer, "")?;
                    self.stage = Stage::AwaitingHello;
                }
                (Stage::Connecting | Stage::Silent, _) => {
                    self.channel
                        .socket
                        .peek(&mut [0])
                        .and_then(|_| self.channel.tune())
                        .map_err(|e| self.failure(e))?;
                    self.stage = Stage::AwaitingHello;
                }
                (Stage::AwaitingHello, dialled) => {
                    let hello = self.hear()?;
                    let (peer, life) = (dialled.unwrap_or(hello.from), hello.life);
                    if let Err(reason) = self.judge(shared, peer, &hello) {
                        let _ = self.say(shared, peer, &reason);
                        return Err(Failure::Refused(Some(peer), reason));
                    }
                    self.say(shared, peer, "")?;
                    if dialled.is_some() {
                        return Ok((peer, life));
                    }
                    self.stage = Stage::AwaitingConfirmation { peer, life };
                }
                (Stage::AwaitingConfirmation { peer, life }, _) => {
                    let Hello { refusal, .. } = self.hear()?;
                    return if refusal.is_empty() {
                        Ok((peer, life))
                    } else {
                        Err(Failure::Refused(Some(peer), refusal))
                    };
                }
            }
        }
    }

    fn connected(&self) -> io::Result<()> {
        let socket = &self.channel.socket;
        socket.take_error()?.map_or(Ok(()), Err)?;
        let remote = socket.peer_addr().map_err(|_| ErrorKind::WouldBlock)?;
        // Dial a local port that nobody listens on often enough, and the system lends you that one.
        if socket.local_addr()? == remote {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        self.channel.tune()
    }

    fn judge(&self, shared: &Shared, peer: NodeId, hello: &Hello) -> Result<(), String> {
        let me = shared.identity.id;
        // First, so that nobody can put words in another's mouth.
        self.channel.authenticate(peer)?;
        if !hello.refusal.is_empty() {
            return Err(hello.refusal.clone());
        } else if hello.from != peer {
            return Err(format!(
                "the address that node {me} has for node {peer} leads to node {}",
                hello.from
            ));
        }
        shared.identity.check(hello)?;
        shared.peers.admit(me, peer, hello.life)
    }

    /// A new socket always has room for a hello, and TLS keeps it until its own handshake is over.
    fn say(&self, shared: &Shared, to: NodeId, refusal: &str) -> Result<(), Failure> {
        self.channel.write(&shared.identity.hello(to, refusal), &mut 0).map_err(Failure::Lost)
    }

    fn hear(&mut self) -> Result<Hello, Failure> {
        loop {
            match hello::parse(&self.received) {
                Parsed::Hello(hello) => {
                    self.received.clear();
                    return Ok(hello);
                }
                Parsed::Needs(count) => {
                    let bytes = &mut [0; 2 * hello::MAX_TEXT][..count];
                    let count = self.channel.read(bytes).map_err(|error| self.failure(error))?;
                    self.received.extend(&bytes[..count]);
                }
                Parsed::Garbage => {
                    // These begin a TLS alert and a TLS handshake.
                    let reason = match self.received[..] {
                        [0x15 | 0x16, 3, ..] => {
                            // Any plain text tells a TLS dialler what is wrong; a bare close would not.
                            let _ = self.channel.write(hello::MAGIC, &mut 0);
                            format!("{} speaks TLS, and this node is not set up for it", self.remote)
                        }
                        _ => format!("{} does not speak as an Entente node does", self.remote),
                    };
                    return Err(Failure::Refused(self.dialled(), reason));
                }
            }
        }
    }

    fn failure(&self, error: io::Error) -> Failure {
        match error.kind() {
            ErrorKind::WouldBlock => Failure::NotYet,
            ErrorKind::InvalidData => {
                Failure::Refused(self.dialled(), format!("TLS with {} failed: {error}", self.remote))
            }
            _ => Failure::Lost(error),
        }
    }
}
