//! The thread that reads every connection, delivers the packets, and finishes writes that didn't fit.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use entente_core::Inbox;
use mio::{Events, Poll, Token};

use super::checksum::{CHECKSUM, check};
use super::outbox::{Connection, Outbox};
use super::spin::Spinner;
use super::{Notice, Shared, TICKS_PER_TIMEOUT, WAKER};
use crate::frames::{Frames, MAX_PACKET};
use crate::panics::restart_on_panic;

/// How long a transport that is stopping goes on sending what is queued.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);

/// A peer's certificate is checked again this often, in ticks, since it may expire.
const CERTIFICATE_CHECK_TICKS: u32 = 4 * TICKS_PER_TIMEOUT;

pub(super) struct Reader {
    shared: Arc<Shared>,
    inbox: Inbox,
    poll: Poll,
    events: Events,
    spinner: Spinner,
    connections: BTreeMap<Token, Inbound>,
    /// The connections that may have more to read. Each gets one read in a turn, so none can starve the
    /// others.
    ready: Vec<Token>,
    /// The read buffer. All connections share it, so an idle one costs next to no memory.
    buffer: Box<[u8]>,
}

/// The reading side of one connection.
struct Inbound {
    connection: Arc<Connection>,
    outbox: Arc<Outbox>,
    /// The start of a frame whose rest has not arrived yet.
    partial: Vec<u8>,
    /// Whether the end of the stream may be waiting behind the data. It would bring no event of its own, so
    /// reading must go on until the socket is empty.
    ending: bool,
    /// This and the next two count ticks and not time, so that a pause of this process isn't mistaken for
    /// the peer's silence.
    age: u32,
    silent_for: u32,
    unused_for: u32,
}

impl Reader {
    pub(super) fn new(shared: Arc<Shared>, inbox: Inbox, poll: Poll, spin: Duration) -> Self {
        let (events, buffer) = (Events::with_capacity(256), vec![0; 4 * MAX_PACKET].into());
        let (connections, ready) = Default::default();
        Self { shared, inbox, poll, events, spinner: Spinner::new(spin), connections, ready, buffer }
    }

    pub(super) fn run(mut self) {
        restart_on_panic(|| self.serve());
        self.drain();
    }

    fn serve(&mut self) {
        // After a panic, events may have been lost, so act as if they had all come.
        self.ready = self.connections.keys().copied().collect();
        for inbound in self.connections.values_mut() {
            inbound.ending = true;
            inbound.outbox.resume();
        }
        self.handle_notices();

        let mut next_tick = Instant::now();
        while !self.shared.is_stopping() {
            let now = Instant::now();
            if now >= next_tick {
                self.tick();
                next_tick = now + self.shared.tick();
            }
            if !self.turn(now, next_tick) {
                break;
            }
        }
    }

    /// Waits for events, until `deadline` at most, and handles them. Returns false if polling has failed.
    fn turn(&mut self, now: Instant, deadline: Instant) -> bool {
        let Self { poll, events, spinner, .. } = self;
        let mut wait = |timeout| super::wait(poll, events, Some(timeout)).then(|| !events.is_empty());
        let working = if self.ready.is_empty() {
            let found = spinner.spin(now, || wait(Duration::ZERO) == Some(true));
            let working = found || wait(deadline - now).is_some();
            spinner.waited(now.elapsed());
            working
        } else {
            wait(Duration::ZERO).is_some()
        };

        let mut woken = false;
        for event in &self.events {
            woken |= event.token() == WAKER;
            let Some(inbound) = self.connections.get_mut(&event.token()) else { continue };
            inbound.outbox.resume();
            inbound.ending |= event.is_read_closed() || event.is_error();
            if (event.is_readable() || inbound.ending) && !self.ready.contains(&event.token()) {
                self.ready.push(event.token());
            }
        }
        if woken {
            self.handle_notices();
        }
        let mut ready = mem::take(&mut self.ready);
        ready.retain(|&token| self.read(token));
        self.ready = ready;
        working
    }

    fn handle_notices(&mut self) {
        // A notice that is added meanwhile comes with a wake-up of its own, so the sockets get a turn first.
        for _ in 0..self.shared.notices.len() {
            let Some(notice) = self.shared.notices.pop() else { return };
            match notice {
                Notice::Refused(peer, reason) if !self.shared.is_stopping() => {
                    self.inbox.refused(peer, &reason)
                }
                Notice::Refused(..) => {}
                Notice::Connected(token, connection, outbox) => {
                    // Events for this socket have been ignored until now, so act as if they had all come.
                    outbox.resume();
                    self.ready.push(token);
                    self.close_replaced(&connection);
                    let partial = Vec::new();
                    let inbound = Inbound {
                        connection,
                        outbox,
                        partial,
                        ending: true,
                        age: 0,
                        silent_for: 0,
                        unused_for: 0,
                    };
                    self.connections.insert(token, inbound);
                }
            }
        }
    }

    /// Limits a peer to two connections: its current one, and a replaced one that is being read to its end.
    fn close_replaced(&mut self, new: &Connection) {
        let theirs = || self.connections.iter().filter(|(_, inbound)| inbound.connection.peer == new.peer);
        if theirs().count() > 1
            && let Some((&token, _)) = theirs().find(|(_, inbound)| !inbound.outbox.uses(&inbound.connection))
        {
            self.close(token, &"it was replaced");
        }
    }

    /// Reads once from a connection, and returns whether it may have more.
    fn read(&mut self, token: Token) -> bool {
        let Some(inbound) = self.connections.get_mut(&token) else { return false };
        let inbox = (!self.shared.is_stopping()).then_some(&self.inbox);
        match inbound.read(&mut self.buffer, inbox) {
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

    /// Sends keep-alives, and closes the connections that are silent, unused or no longer trusted.
    fn tick(&mut self) {
        let mut dead = Vec::new();
        for (&token, inbound) in &mut self.connections {
            let Connection { stream, peer, .. } = &*inbound.connection;
            inbound.age = inbound.age.wrapping_add(1);
            inbound.silent_for += 1;
            if !inbound.outbox.uses(&inbound.connection) {
                inbound.unused_for += 1;
            } else {
                inbound.outbox.keep_alive();
            }
            // After this node's certificate is replaced, the connection stays in use until the connector has
            // made another, unless the new authorities don't trust the certificate that the peer showed on it.
            let replaced = stream.notice_replacement();
            if replaced {
                self.shared.wake_connector();
            }
            if inbound.silent_for.max(inbound.unused_for) > TICKS_PER_TIMEOUT {
                dead.push((token, "it timed out"));
            } else if (replaced || inbound.age % CERTIFICATE_CHECK_TICKS == 0)
                && let Err(reason) = stream.authenticate(*peer)
            {
                self.shared.refuse(*peer, &reason);
                dead.push((token, "its certificate is no longer valid"));
            }
        }
        dead.into_iter().for_each(|(token, why)| self.close(token, &why));
    }

    fn close(&mut self, token: Token, why: &dyn std::fmt::Display) {
        let Some(Inbound { connection, .. }) = self.connections.remove(&token) else { return };
        tracing::debug!(peer = %connection.peer, %why, "disconnected");
        self.shared.peers.disconnect(&connection);
        connection.stream.shutdown(Shutdown::Both);
        self.shared.wake_connector();
    }

    /// Sends what is still queued, before the thread ends. Closing a socket that has unread bytes resets
    /// it, and loses what it has yet to send. So each is half closed once its queue is empty, and read
    /// until the peer closes too.
    fn drain(&mut self) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.handle_notices();
        loop {
            for inbound in self.connections.values().filter(|inbound| !inbound.outbox.is_blocked()) {
                inbound.connection.stream.shutdown(Shutdown::Write);
            }
            let now = Instant::now();
            if self.connections.is_empty() || now >= deadline || !self.turn(now, deadline) {
                return;
            }
        }
    }
}

/// However the thread ends, the connections are closed, so that peers see at once that this node is down.
impl Drop for Reader {
    fn drop(&mut self) {
        self.shared.stop();
        self.shared.close_all();
    }
}

impl Inbound {
    /// Reads once, delivers all the whole frames together, and says whether there may be more.
    fn read(&mut self, buffer: &mut [u8], inbox: Option<&Inbox>) -> io::Result<bool> {
        let Connection { stream, peer, .. } = &*self.connection;
        let held = self.partial.len();
        let filled = held + stream.read(&mut buffer[held..])?;
        buffer[..held].copy_from_slice(&self.partial);

        let (whole, has_packets, verdict) = check(&buffer[..filled]);
        self.partial.clear();
        self.partial.extend_from_slice(&buffer[whole..filled]);
        if whole > 0 {
            self.silent_for = 0;
        }
        if has_packets && let Some(inbox) = inbox {
            inbox.deliver_all(*peer, Frames(&buffer[..whole]).filter_map(|frame| frame.get(CHECKSUM..)));
        }
        verdict.map_err(|reason| io::Error::new(ErrorKind::InvalidData, reason))?;

        // With epoll and kqueue, a read that leaves room has emptied the socket, and the next byte
        // brings a new event. That saves a second read, which would only fail with `WouldBlock`.
        let emptied = cfg!(unix) && stream.is_plain() && filled < buffer.len() && !self.ending;
        Ok(!emptied)
    }
}
