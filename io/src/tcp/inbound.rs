//! The reading side of one connection, and whether the other end is still there.
//!
//! Members keep their connections busy: each sends an empty frame in any tick in which it sent nothing else. A
//! thousand clients can't. A client sends one only when what it last sent has gone unanswered, or after a long
//! silence, and the member answers it with another. So an idle client costs next to nothing, and a client that
//! has something to say still finds out within a timeout that its connection is dead.
//!
//! All times here count ticks, so that a pause of this process isn't mistaken for the peer's silence.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use entente_core::Inbox;

use super::TICKS_PER_TIMEOUT;
use super::checksum::{CHECKSUM, check};
use super::outbox::{Connection, Outbox};
use crate::frames::{Frames, MAX_PACKET, PREFIX};

const TIMEOUT: u64 = TICKS_PER_TIMEOUT as u64;
/// A client asks for a sign of life when it has had no answer for this long.
const CLIENT_PATIENCE: u64 = 2;
/// It also does so when it has sent nothing for this long.
const CLIENT_KEEP_ALIVE: u64 = 10 * TIMEOUT;
/// A member closes a client's connection that has been silent for this long.
const CLIENT_TIMEOUT: u64 = 3 * CLIENT_KEEP_ALIVE;

/// How much is read from a client at a time, beyond the rest of a frame that has begun.
const CLIENT_READ: usize = 4 << 10;

pub(super) struct Inbound {
    pub(super) connection: Arc<Connection>,
    pub(super) outbox: Arc<Outbox>,
    /// The start of a frame whose rest has not arrived yet.
    partial: Vec<u8>,
    /// Whether the end of the stream may be waiting behind the data. It would bring no event of its own, so
    /// reading must go on until the socket is empty.
    pub(super) ending: bool,
    /// Whether it is waiting for its turn to be read.
    pub(super) ready: bool,
    /// Its place in the order of reading, if it leads to a client, and when it was last read. See `reader.rs`.
    pub(super) served: (Duration, Option<Instant>),
    /// The tick at which a frame last arrived.
    heard: u64,
    /// On a client, the last tick at which it was owed no answer, and the last at which it had sent something.
    answered: u64,
    sent: u64,
    /// The last tick at which it was found to be the one that its peer's packets are sent on.
    used: u64,
}

impl Inbound {
    pub(super) fn new(connection: Arc<Connection>, outbox: Arc<Outbox>, tick: u64) -> Self {
        Self {
            connection,
            outbox,
            partial: Vec::new(),
            // Events for its socket have been ignored until now, so act as if they had all come.
            ending: true,
            ready: false,
            served: (Duration::ZERO, None),
            heard: tick,
            answered: tick,
            sent: tick,
            used: tick,
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.outbox.uses(&self.connection)
    }

    /// Reads once, delivers all the whole frames together, and says whether there may be more.
    pub(super) fn read(&mut self, buffer: &mut [u8], inbox: Option<&Inbox>, tick: u64) -> io::Result<bool> {
        let Connection { stream, peer, .. } = &*self.connection;
        let held = self.partial.len();
        let begun =
            self.partial.first_chunk().map_or(0, |length| PREFIX + u32::from_le_bytes(*length) as usize);
        let end = if peer.is_client() { begun.min(2 * MAX_PACKET) + CLIENT_READ } else { buffer.len() };
        let (count, emptied) = stream.read_some(&mut buffer[held..end])?;
        let filled = held + count;
        buffer[..held].copy_from_slice(&self.partial);

        let (whole, has_packets, verdict) = check(&buffer[..filled]);
        self.partial.clear();
        self.partial.extend_from_slice(&buffer[whole..filled]);
        if whole > 0 {
            (self.heard, self.answered) = (tick, tick);
            self.outbox.note_answer();
        }
        if peer.is_client() {
            if self.partial.is_empty() {
                self.partial = Vec::new();
            }
            if Frames(&buffer[..whole]).any(<[u8]>::is_empty) {
                self.outbox.keep_alive();
            }
        }
        if has_packets && let Some(inbox) = inbox {
            inbox.deliver_all(*peer, Frames(&buffer[..whole]).filter_map(|frame| frame.get(CHECKSUM..)));
        }
        verdict.map_err(|reason| io::Error::new(ErrorKind::InvalidData, reason))?;

        // With epoll and kqueue, the next byte to reach a socket that was emptied brings a new event. That
        // saves a second read, which would only fail with `WouldBlock`.
        Ok(!(cfg!(unix) && emptied && !self.ending))
    }

    /// Sends a keep-alive if one is due, and says whether the connection may stay. It is called at each tick
    /// for a connection to a member, and less often for one to a client.
    pub(super) fn keep_alive(&mut self, on_client: bool, tick: u64) -> bool {
        if !self.is_in_use() {
            return tick - self.heard.min(self.used) <= TIMEOUT;
        }
        self.used = tick;
        if self.connection.peer.is_client() {
            return tick - self.heard <= CLIENT_TIMEOUT;
        } else if !on_client {
            self.outbox.keep_alive_if_idle();
            return tick - self.heard <= TIMEOUT;
        }
        if self.outbox.take_sent() {
            self.sent = tick;
        }
        if !self.outbox.awaits_answer() {
            self.answered = tick;
        }
        if tick - self.answered >= CLIENT_PATIENCE || tick - self.sent >= CLIENT_KEEP_ALIVE {
            self.outbox.keep_alive();
        }
        tick - self.answered <= TIMEOUT
    }
}
