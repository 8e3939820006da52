//! One direction of a link: a byte stream of messages, each behind its length (`u32`, little-endian).

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::time::Duration;

use super::{Delivery, MAX_MESSAGE};
use crate::{NodeId, Time};

/// After this many timeouts in a row, which take two seconds, a peer counts as not acknowledging.
const SILENT_AFTER: u32 = 10;
/// The most that is on its way at once. It bounds what can stand in front of a heartbeat.
const MAX_WINDOW: u64 = 512 << 10;
/// How long an acknowledgement waits for a packet to ride on.
const ACK_DELAY: Duration = Duration::from_millis(20);
pub(super) const FIRST_RETRY: Duration = Duration::from_millis(50);
pub(super) const LAST_RETRY: Duration = Duration::from_millis(200);

/// How many bytes the streams to and from one peer may hold.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The most that is kept for a peer that doesn't acknowledge.
    backlog: usize,
    /// The most that is kept for one that does. A protocol may say all that it knows in one step, and if
    /// that were dropped it would only say it again.
    burst: usize,
    /// A buffer that grew past this gives its memory back once it is mostly empty.
    keep: usize,
}

impl Limits {
    /// There may be thousands of clients, so each gets less, though still room for the longest message.
    #[inline]
    pub(super) fn of(peer: NodeId) -> Self {
        match peer.is_client() {
            false => Self { backlog: 4 * MAX_MESSAGE, burst: 32 * MAX_MESSAGE, keep: 64 << 10 },
            true => Self { backlog: MAX_MESSAGE + (4 << 20), burst: 4 * MAX_MESSAGE, keep: 1 << 10 },
        }
    }
}

/// Few enough packets that a burst fits a datagram socket's buffer.
fn window(payload: usize) -> u64 {
    MAX_WINDOW.min(64 * payload as u64)
}

#[derive(Debug, Default)]
pub(super) struct Outgoing {
    /// The stream from `acked` on.
    bytes: VecDeque<u8>,
    acked: u64,
    sent: u64,
    pub(super) floor: u64,
    /// The receiver is yet to be told of `floor`.
    gap: bool,
    /// What had been sent at the last timeout. An acknowledgement short of it shows the next hole.
    suspect: u64,
    resend: bool,
    pub(super) retry_at: Option<Time>,
    /// Timeouts since the last acknowledgement.
    timeouts: u32,
}

impl Outgoing {
    pub(super) fn is_idle(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn size(&self) -> usize {
        self.bytes.len()
    }

    fn end(&self) -> u64 {
        self.acked + self.bytes.len() as u64
    }

    /// Queues a message. If there is no room it gives up all that is queued, and returns false.
    #[inline]
    pub(super) fn push(&mut self, message: &[u8], met: bool, limits: Limits) -> bool {
        let room = if met && self.timeouts < SILENT_AFTER { limits.burst } else { limits.backlog };
        if message.len() > MAX_MESSAGE || self.bytes.len() + message.len() > room {
            // One past the end, so that the receiver sees a gap even if it has every byte.
            let floor = self.end() + 1;
            *self = Self {
                acked: floor,
                sent: floor,
                floor,
                gap: true,
                timeouts: self.timeouts,
                ..Self::default()
            };
            return false;
        }
        self.bytes.extend((message.len() as u32).to_le_bytes());
        self.bytes.extend(message);
        true
    }

    pub(super) fn acknowledge(&mut self, now: Time, ack: u64, limits: Limits) {
        if ack < self.acked || ack > self.sent || (ack == self.acked && !self.gap) {
            return;
        }
        self.bytes.drain(..(ack - self.acked) as usize);
        if self.bytes.len() < self.bytes.capacity() / 4 {
            self.bytes.shrink_to(limits.keep.max(2 * self.bytes.len()));
        }
        (self.acked, self.gap, self.resend, self.timeouts) = (ack, false, ack < self.suspect, 0);
        self.retry_at = (ack < self.sent).then(|| now + FIRST_RETRY);
    }

    /// The next part of the stream to put in a packet.
    pub(super) fn next(&mut self, now: Time, payload: usize) -> Option<Range<u64>> {
        let timed_out = self.retry_at.map_or(self.gap, |at| at <= now);
        if timed_out {
            crate::measure::count("entente_link_resends_total");
            let backoff = LAST_RETRY.min(FIRST_RETRY * 2_u32.saturating_pow(self.timeouts));
            self.timeouts = self.timeouts.saturating_add(1);
            (self.retry_at, self.suspect, self.resend) = (Some(now + backoff), self.sent, false);
            // Only a little: the peer may be dead.
            return Some(self.acked..self.sent.min(self.acked + payload.min(4096) as u64));
        }
        if mem::take(&mut self.resend) {
            return Some(self.acked..self.sent.min(self.acked + payload as u64));
        }
        let end = self.end().min(self.sent + payload as u64).min(self.acked + window(payload));
        (end > self.sent).then(|| {
            self.retry_at.get_or_insert(now + FIRST_RETRY);
            mem::replace(&mut self.sent, end)..end
        })
    }

    pub(super) fn slices(&self, range: Range<u64>) -> [&[u8]; 2] {
        let (start, end) = ((range.start - self.acked) as usize, (range.end - self.acked) as usize);
        let (front, back) = self.bytes.as_slices();
        let split = front.len();
        [
            &front[start.min(split)..end.min(split)],
            &back[start.saturating_sub(split)..end.saturating_sub(split)],
        ]
    }
}

#[derive(Debug, Default)]
pub(super) struct Incoming {
    /// All before this offset has arrived.
    received: u64,
    /// Packets that overtook others, and their total cost in memory.
    early: BTreeMap<u64, Vec<u8>>,
    early_cost: usize,
    /// The beginning of a message whose end is yet to come.
    partial: Vec<u8>,
    told: u64,
    pub(super) ack_at: Option<Time>,
}

impl Incoming {
    pub(super) fn size(&self) -> usize {
        self.partial.len() + self.early_cost
    }

    /// Gives back the memory that a long message took, even if the start of the next has come with its end.
    pub(super) fn release_memory(&mut self, limits: Limits) {
        if self.partial.len() < self.partial.capacity() / 4 {
            self.partial.shrink_to(limits.keep);
        }
    }

    /// The offset to acknowledge in a packet that is about to leave.
    pub(super) fn ack(&mut self) -> u64 {
        (self.told, self.ack_at) = (self.received, None);
        self.received
    }

    pub(super) fn accept(
        &mut self,
        now: Time,
        (offset, floor): (u64, u64),
        data: &[u8],
        payload: usize,
        deliver: &mut impl FnMut(Delivery<'_>),
    ) {
        if offset.max(floor) > i64::MAX as u64 {
            return;
        }
        if floor > self.received {
            *self = Self { received: floor, ..Self::default() };
            deliver(Delivery::Gap);
        }
        let in_order = offset == self.received;
        let cost = |data: &[u8]| data.len() + 64;
        if offset <= self.received {
            self.extend(offset, data, deliver);
            while let Some(entry) = self.early.first_entry().filter(|entry| *entry.key() <= self.received) {
                let (offset, data) = entry.remove_entry();
                self.early_cost -= cost(&data);
                self.extend(offset, &data, deliver);
            }
        } else if self.early_cost < 2 * MAX_WINDOW as usize && !self.early.contains_key(&offset) {
            self.early_cost += cost(data);
            self.early.insert(offset, data.to_vec());
        }
        // A sender that is repeating itself, or whose window is filling, needs to hear at once.
        let urgent = !in_order || !self.early.is_empty() || self.received - self.told >= window(payload) / 4;
        self.ack_at = Some(if urgent { now } else { self.ack_at.unwrap_or(now + ACK_DELAY) });
    }

    fn extend(&mut self, offset: u64, data: &[u8], deliver: &mut impl FnMut(Delivery<'_>)) {
        let seen = usize::try_from(self.received - offset).unwrap_or(usize::MAX);
        let Some(new) = data.get(seen..) else { return };
        self.received += new.len() as u64;
        if self.partial.is_empty() {
            let used = split(new, deliver);
            self.partial.extend_from_slice(&new[used..]);
        } else {
            self.partial.extend_from_slice(new);
            let used = split(&self.partial, deliver);
            self.partial.drain(..used);
        }
    }
}

/// Delivers the whole messages at the start of `bytes`, and returns how many bytes they took.
#[inline]
fn split(bytes: &[u8], deliver: &mut impl FnMut(Delivery<'_>)) -> usize {
    let mut rest = bytes;
    while let Some((length, body)) = rest.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_MESSAGE {
            deliver(Delivery::Gap);
            return bytes.len();
        }
        let Some((message, after)) = body.split_at_checked(length) else { break };
        deliver(Delivery::Message(message));
        rest = after;
    }
    bytes.len() - rest.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_leaves_one_byte_unacknowledged_keeps_no_large_buffer() {
        let (mut outgoing, limits) = (Outgoing::default(), Limits::of(NodeId::client(0)));
        assert!(outgoing.push(&[0; 100_000], true, limits));
        let sent = outgoing.next(Time::ZERO, 200_000).unwrap();
        outgoing.acknowledge(Time::ZERO, sent.end - 1, limits);
        assert!(outgoing.size() == 1 && outgoing.bytes.capacity() <= limits.keep);
    }
}
