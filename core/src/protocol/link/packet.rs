//! Packets on the wire: the version (one byte), a [`Header`] in postcard, then the payload.

use serde::{Deserialize, Serialize};

use crate::protocol::journal::encode;
use crate::{Incarnation, NodeId, Settings};

/// It also rises when what the messages carry changes its meaning, as the bytes of typed rows did in 2.
pub(super) const VERSION: u8 = 3;
/// Room for the version, the longest header that comes with a payload, and the multiplexer's header.
pub(super) const OVERHEAD: usize = 64;

/// One end of one link. It is new with every incarnation, and whenever that end forgets its streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Session(#[serde(with = "postcard::fixint::le")] pub(super) u64);

/// A value that its maker had not shown to anyone before it last met a new session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Challenge(pub(super) Session, pub(super) u64);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Header {
    Hello(Box<Hello>),
    /// The sender won't talk, for this reason.
    Refusal(String),
    Traffic(Traffic),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) to: NodeId,
    pub(super) incarnation: Incarnation,
    pub(super) challenge: Challenge,
    /// The challenge of the hello that this one answers.
    pub(super) echo: Option<Challenge>,
    /// The receiver's session, as far as the sender knows.
    pub(super) met: Option<Session>,
    pub(super) settings: Settings,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Traffic {
    pub(super) from: Session,
    pub(super) to: Session,
    /// The sender has all of the opposite stream before this offset.
    pub(super) ack: u64,
    pub(super) kind: Kind,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Kind {
    Ack,
    /// The payload is one message, outside the stream.
    Signal,
    /// The payload is the stream from `offset`. What lay before `floor` has been given up.
    Data {
        offset: u64,
        floor: u64,
    },
}

/// Packets that are ready to be sent. It can be cleared and used again, to save allocations.
#[derive(Debug, Default)]
pub struct Packets {
    bytes: Vec<u8>,
    ends: Vec<(NodeId, usize)>,
}

impl Packets {
    /// Each packet with its receiver.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &[u8])> {
        self.ends
            .iter()
            .scan(0, |start, &(to, end)| Some((to, &self.bytes[std::mem::replace(start, end)..end])))
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Removes all.
    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    /// The bytes of all together.
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Adds a packet that is encoded already.
    pub(crate) fn push_bytes(&mut self, peer: NodeId, packet: &[u8]) {
        self.bytes.extend_from_slice(packet);
        self.ends.push((peer, self.bytes.len()));
    }

    pub(super) fn push(&mut self, to: NodeId, header: &Header, payload: [&[u8]; 2]) {
        self.bytes.push(VERSION);
        encode(header, &mut self.bytes);
        payload.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.ends.push((to, self.bytes.len()));
    }
}
