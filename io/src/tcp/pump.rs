//! The thread that reads every connection, delivers, and finishes writes that didn't fit.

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
use super::{News, Shared, TICKS, WAKER};
use crate::frames::{Frames, MAX_PACKET};

/// How long a stop goes on sending what is queued.
const LINGER: Duration = Duration::from_millis(250);

/// A peer's certificate is checked again this often, in ticks, since it may expire.
const RECHECK: u32 = 4 * TICKS;

pub(super) struct Pump {
    shared: Arc<Shared>,
    inbox: Inbox,
    poll: Poll,
    events: Events,
    spinner: Spinner,
    readers: BTreeMap<Token, Reader>,
    /// Those that may have more to read. Each gets one read a turn, so none can starve the others.
    ready: Vec<Token>,
    /// Shared by all connections, so an idle one costs next to no memory.
    buffer: Box<[u8]>,
}

struct Reader {
    connection: Arc<Connection>,
    outbox: Arc<Outbox>,
    /// The start of a frame.
    partial: Vec<u8>,
    /// The end of the stream may be waiting behind the data, with no event of its own to come.
    ending: bool,
    /// Ticks and not time, so that a pause of this process isn't taken for the peer's silence.
    age: u32,
    silent_for: u32,
    unused_for: u32,
}

impl Pump {
    pub(super) fn new(shared: Arc<Shared>, inbox: Inbox, poll: Poll, spin: Duration) -> Self {
        let (events, buffer) = (Events::with_capacity(256), vec![0; 4 * MAX_PACKET].into());
        let (readers, ready) = Default::default();
        Self { shared, inbox, poll, events, spinner: Spinner::new(spin), readers, ready, buffer }
    }

    pub(super) fn run(mut self) {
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
        self.linger();
    }

    /// Waits for something to happen, until `deadline` at most, and deals with it.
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
            let Some(reader) = self.readers.get_mut(&event.token()) else { continue };
            reader.outbox.resume();
            reader.ending |= event.is_read_closed() || event.is_error();
            if (event.is_readable() || reader.ending) && !self.ready.contains(&event.token()) {
                self.ready.push(event.token());
            }
        }
        if woken {
            self.take_news();
        }
        let mut ready = mem::take(&mut self.ready);
        ready.retain(|&token| self.read(token));
        self.ready = ready;
        working
    }

    fn take_news(&mut self) {
        let news = mem::take(&mut *self.shared.news.lock());
        for item in news {
            match item {
                News::Refused(peer, reason) if !self.shared.is_stopping() => {
                    self.inbox.refused(peer, &reason)
                }
                News::Refused(..) => {}
                News::Connected(token, connection, outbox) => {
                    // Events that came before now were ignored, so assume them all.
                    outbox.resume();
                    self.ready.push(token);
                    self.close_spares(&connection);
                    let partial = Vec::new();
                    let reader = Reader {
                        connection,
                        outbox,
                        partial,
                        ending: true,
                        age: 0,
                        silent_for: 0,
                        unused_for: 0,
                    };
                    self.readers.insert(token, reader);
                }
            }
        }
    }

    /// Leaves a peer its current connection and one that is being read to its end.
    fn close_spares(&mut self, new: &Connection) {
        let theirs = || self.readers.iter().filter(|(_, reader)| reader.connection.peer == new.peer);
        if theirs().count() > 1
            && let Some((&token, _)) = theirs().find(|(_, reader)| !reader.outbox.uses(&reader.connection))
        {
            self.close(token, &"it was replaced");
        }
    }

    /// Says whether there may be more.
    fn read(&mut self, token: Token) -> bool {
        let Some(reader) = self.readers.get_mut(&token) else { return false };
        let inbox = (!self.shared.is_stopping()).then_some(&self.inbox);
        match reader.read(&mut self.buffer, inbox) {
            Ok(more) => return more,
            Err(error) if error.kind() == ErrorKind::WouldBlock => reader.ending = false,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                self.shared
                    .complain(Some(reader.connection.peer), &format!("its connection was closed: {error}"));
                self.close(token, &error);
            }
            Err(error) => self.close(token, &error),
        }
        false
    }

    fn tick(&mut self) {
        let mut dead = Vec::new();
        for (&token, reader) in &mut self.readers {
            let Connection { channel, peer, .. } = &*reader.connection;
            reader.age = reader.age.wrapping_add(1);
            reader.silent_for += 1;
            if !reader.outbox.uses(&reader.connection) {
                reader.unused_for += 1;
            } else {
                reader.outbox.keep_alive();
            }
            // After a replacement the connection serves until the greeter has made another, unless the
            // new authorities don't vouch for the certificate that the peer showed on it.
            let replaced = channel.notice_replacement();
            if replaced {
                self.shared.wake_greeter();
            }
            if reader.silent_for.max(reader.unused_for) > TICKS {
                dead.push((token, "it timed out"));
            } else if (replaced || reader.age % RECHECK == 0)
                && let Err(reason) = channel.authenticate(*peer)
            {
                self.shared.refuse(*peer, &reason);
                dead.push((token, "its certificate is no longer valid"));
            }
        }
        dead.into_iter().for_each(|(token, why)| self.close(token, &why));
    }

    fn close(&mut self, token: Token, why: &dyn std::fmt::Display) {
        let Some(Reader { connection, .. }) = self.readers.remove(&token) else { return };
        tracing::debug!(peer = %connection.peer, %why, "disconnected");
        self.shared.peers.disconnect(&connection);
        connection.channel.shutdown(Shutdown::Both);
        self.shared.wake_greeter();
    }

    /// Closing a socket that has unread bytes resets it, and loses what it has yet to send. So each
    /// is half closed once its queue is empty, and read until the peer closes too.
    fn linger(&mut self) {
        let deadline = Instant::now() + LINGER;
        self.take_news();
        loop {
            for reader in self.readers.values().filter(|reader| !reader.outbox.is_blocked()) {
                reader.connection.channel.shutdown(Shutdown::Write);
            }
            let now = Instant::now();
            if self.readers.is_empty() || now >= deadline || !self.turn(now, deadline) {
                return;
            }
        }
    }
}

/// Also if a delivery panics: the peers should see a node that is down, not one that is deaf.
impl Drop for Pump {
    fn drop(&mut self) {
        self.shared.stop();
        self.shared.close_all();
    }
}

impl Reader {
    /// Reads once, delivers all the whole frames together, and says whether there may be more.
    fn read(&mut self, buffer: &mut [u8], inbox: Option<&Inbox>) -> io::Result<bool> {
        let Connection { channel, peer, .. } = &*self.connection;
        let held = self.partial.len();
        let filled = held + channel.read(&mut buffer[held..])?;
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
        // brings a new event. That saves the call that would only fail.
        let emptied = cfg!(unix) && channel.is_plain() && filled < buffer.len() && !self.ending;
        Ok(!emptied)
    }
}
