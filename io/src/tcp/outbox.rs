//! The way out to one peer.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use entente_core::NodeId;
use parking_lot::Mutex;

use super::channel::Channel;
use crate::frames::Queue;

/// A connection that has passed the handshake.
pub(super) struct Connection {
    pub(super) channel: Channel,
    pub(super) peer: NodeId,
    /// The random number of the peer's process.
    pub(super) life: u64,
    pub(super) dialled: bool,
    pub(super) since: Instant,
}

/// Packets for one peer, and the connection that they take. Whoever sends writes to the socket;
/// only what the socket won't take at once is left for the pump.
#[derive(Default)]
pub(super) struct Outbox {
    state: Mutex<State>,
    /// The socket is full. The pump looks here and not under the lock, which a sender may be holding
    /// while it is off the core.
    blocked: AtomicBool,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    /// Whole frames, of which `written` bytes have left. Nothing may cut in before their end.
    batch: Vec<u8>,
    written: usize,
    queue: Queue,
    sent_lately: bool,
}

impl Outbox {
    pub(super) fn send(&self, packet: &[u8], urgent: bool) {
        let checksum = super::checksum::of(packet);
        self.push(&mut self.state.lock(), &[&checksum, packet], urgent);
    }

    /// Sends an empty frame if nothing was sent since the last call.
    pub(super) fn keep_alive(&self) {
        let state = &mut *self.state.lock();
        if !state.sent_lately && state.connection.is_some() {
            self.push(state, &[], true);
        }
        state.sent_lately = false;
    }

    fn push(&self, state: &mut State, parts: &[&[u8]], urgent: bool) {
        state.sent_lately = true;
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

    fn write(&self, state: &mut State) {
        let State { connection: Some(connection), batch, written, queue, .. } = state else { return };
        loop {
            if connection.channel.write(batch, written).is_err() {
                // Room may have come, and the pump been told of it, before the flag was up: so try
                // once more. A broken connection counts as full until the pump closes it.
                if self.blocked.swap(true, SeqCst) {
                    return;
                }
                continue;
            }
            batch.clear();
            *written = 0;
            if queue.is_empty() {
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
            old.channel.shutdown(Shutdown::Write);
        }
        // A new stream must begin with a whole frame.
        state.written = 0;
        self.blocked.store(false, SeqCst);
        self.write(state);
    }

    /// Packets wait while a dial may yet succeed, but not for a peer that is down.
    pub(super) fn give_up(&self) {
        let state = &mut *self.state.lock();
        if state.connection.is_none() {
            state.batch.clear();
            state.queue.clear();
        }
    }
}
