//! Sending to one peer.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Instant;

use entente_core::NodeId;
use parking_lot::Mutex;

use super::stream::Stream;
use crate::frames::PacketQueue;

/// A connection that has passed the handshake.
pub(super) struct Connection {
    pub(super) stream: Stream,
    pub(super) peer: NodeId,
    /// The random number that the peer drew when it started.
    pub(super) incarnation: u64,
    /// Whether this node dialled, and the peer accepted.
    pub(super) dialled: bool,
    /// Whether it was made to a seed, and not to an address of the peer's own.
    pub(super) via_seed: bool,
    pub(super) since: Instant,
}

/// The packets for one peer, and the connection that they are sent on. The sender writes to the socket
/// itself, and leaves to the reader thread only what the socket can't take at once.
pub(super) struct Outbox {
    state: Mutex<OutboxState>,
    /// Whether the socket is full. It is outside the lock so that the reader thread can check it without
    /// waiting for a sender that was preempted.
    blocked: AtomicBool,
    /// Whether something has been sent since a frame last arrived.
    unanswered: AtomicBool,
    /// How many bytes the buffer for writing keeps while it is empty.
    keep: usize,
}

#[derive(Default)]
struct OutboxState {
    connection: Option<Arc<Connection>>,
    /// The whole frames that are being written, of which `written` bytes have been sent. Not even an urgent
    /// packet may overtake them.
    batch: Vec<u8>,
    written: usize,
    queue: PacketQueue,
    sent_this_tick: bool,
}

impl Outbox {
    pub(super) fn new(peer: NodeId) -> Self {
        let state = OutboxState { queue: PacketQueue::new(peer.is_client()), ..OutboxState::default() };
        let keep = if peer.is_client() { 1 << 10 } else { usize::MAX };
        Self { state: Mutex::new(state), blocked: false.into(), unanswered: false.into(), keep }
    }

    pub(super) fn send(&self, packet: &[u8], urgent: bool) {
        let checksum = super::checksum::of(packet);
        self.push(&mut self.state.lock(), &[&checksum, packet], urgent);
    }

    /// Sends an empty frame.
    pub(super) fn keep_alive(&self) {
        self.push(&mut self.state.lock(), &[], true);
    }

    /// Whether anything was sent since the last call.
    pub(super) fn take_sent(&self) -> bool {
        std::mem::take(&mut self.state.lock().sent_this_tick)
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.unanswered.load(Relaxed)
    }

    pub(super) fn note_answer(&self) {
        self.unanswered.store(false, Relaxed);
    }

    /// Sends an empty frame if nothing was sent since the last call.
    pub(super) fn keep_alive_if_idle(&self) {
        let state = &mut *self.state.lock();
        if !state.sent_this_tick && state.connection.is_some() {
            self.push(state, &[], true);
        }
        state.sent_this_tick = false;
    }

    fn push(&self, state: &mut OutboxState, parts: &[&[u8]], urgent: bool) {
        state.sent_this_tick = true;
        self.unanswered.store(true, Relaxed);
        if state.connection.is_some() && !self.is_blocked() {
            crate::frames::push(&mut state.batch, parts);
            self.write(state);
        } else {
            state.queue.push(parts, urgent);
        }
    }

    /// Goes on writing, now that the socket may have room.
    pub(super) fn resume(&self) {
        if self.is_blocked() {
            self.write(&mut self.state.lock());
        }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.blocked.load(SeqCst)
    }

    fn write(&self, state: &mut OutboxState) {
        let OutboxState { connection: Some(connection), batch, written, queue, .. } = state else { return };
        loop {
            if connection.stream.write(batch, written).is_err() {
                // The socket may have drained, and the reader seen that event, before `blocked` was set, so
                // try once more. A broken connection counts as full until the reader closes it.
                if self.blocked.swap(true, SeqCst) {
                    return;
                }
                continue;
            }
            batch.clear();
            *written = 0;
            if queue.is_empty() {
                batch.shrink_to(self.keep);
                break;
            }
            queue.take(batch);
        }
        if self.is_blocked() {
            self.blocked.store(false, SeqCst);
        }
    }

    pub(super) fn connection(&self) -> Option<Arc<Connection>> {
        self.state.lock().connection.clone()
    }

    pub(super) fn uses(&self, connection: &Arc<Connection>) -> bool {
        self.connection().is_some_and(|current| Arc::ptr_eq(&current, connection))
    }

    /// Sends on another connection, or none, from now on. The old one is still read to its end.
    pub(super) fn switch(&self, connection: Option<Arc<Connection>>) {
        let state = &mut *self.state.lock();
        if let Some(old) = std::mem::replace(&mut state.connection, connection) {
            old.stream.shutdown(Shutdown::Write);
        }
        // A new stream must begin with a whole frame.
        state.written = 0;
        self.blocked.store(false, SeqCst);
        self.write(state);
    }

    /// Drops the queued packets unless there is a connection. They are kept while a dial may still succeed,
    /// but not for a peer that is down.
    pub(super) fn discard_if_disconnected(&self) {
        let state = &mut *self.state.lock();
        if state.connection.is_none() {
            state.batch.clear();
            state.queue.clear();
        }
    }
}
