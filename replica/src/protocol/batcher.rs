//! Requests on their way to the leader.
//!
//! One batch is under way at a time, and whatever gathers meanwhile goes into the next. So under load
//! many commits share an entry and a sync, and many reads share a round of heartbeats. Each proxy has a queue
//! of its own, as has this node, and they take turns. So one that floods delays the others by a batch at most.
//!
//! Callers that were answered together tend to come back together. If the first of them went ahead alone, the rest
//! would wait a whole round trip for it. So the next batch waits for as many new requests as the last one had. It waits
//! at most half as long as that one took, and at most [`LONGEST_GATHERING`].

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use entente_core::{NodeId, Time};

use super::request::RequestId;
use crate::raft::{CallId, Leadership};

/// The longest that a batch waits for the callers of the last.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

/// One request.
pub(super) struct Item<T> {
    /// `None` once it has timed out, or if nobody waits for it.
    pub(super) id: Option<RequestId>,
    pub(super) deadline: Time,
    pub(super) payload: T,
    /// The bytes that it adds to a batch.
    size: usize,
    /// Whether it was sent before and got no reply, so that it may be in the log already.
    pub(super) in_doubt: bool,
}

/// A batch that has been sent, and awaits its reply.
struct Sent<T> {
    id: CallId,
    to: Leadership,
    at: Time,
    items: Vec<Item<T>>,
}

impl<T> Item<T> {
    /// The proxy that it came from, or `None` if it is this node's own.
    fn source(&self) -> Option<NodeId> {
        self.id?.proxy
    }
}

pub(super) struct Batcher<T> {
    /// By their sources. None is empty.
    queues: BTreeMap<Option<NodeId>, VecDeque<Item<T>>>,
    /// The source whose turn it was last.
    last_turn: Option<NodeId>,
    sent: Option<Sent<T>>,
    /// How long a batch waits for its reply before it is sent again. A reply to the earlier copy is then ignored,
    /// so this grows while replies are slow. Otherwise no commit would be answered where syncs take longer.
    resend_after: Duration,
    /// The least that `resend_after` is.
    least_wait: Duration,
    /// Whether the leader has just declined a batch. Nothing is sent while this is set.
    pub(super) backing_off: bool,
    /// How many callers of the last batch are yet to come back, and until when the next batch waits for them.
    expected: (usize, Time),
}

impl<T> Batcher<T> {
    pub(super) fn new(least_wait: Duration) -> Self {
        let (queues, last_turn, sent, backing_off, expected) = Default::default();
        Self { queues, last_turn, sent, resend_after: least_wait, least_wait, backing_off, expected }
    }

    pub(super) fn push(&mut self, id: Option<RequestId>, deadline: Time, payload: T, size: usize) {
        let item = Item { id, deadline, payload, size, in_doubt: false };
        self.queues.entry(item.source()).or_default().push_back(item);
        self.expected.0 = self.expected.0.saturating_sub(1);
    }

    /// Until when the next batch waits for more requests, if it does.
    pub(super) fn gathers_until(&self, now: Time) -> Option<Time> {
        let (callers, until) = self.expected;
        (callers > 0 && now < until && !self.queues.is_empty()).then_some(until)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queues.is_empty() && self.sent.is_none()
    }

    /// The batch to send to `leader` now, if any. It ends with the item that takes it to `room` bytes.
    pub(super) fn next_batch(
        &mut self,
        leader: Leadership,
        now: Time,
        mut room: usize,
        new_id: impl FnOnce() -> CallId,
    ) -> Option<(CallId, &[Item<T>])> {
        self.resend_if(|to| to != leader);
        if self.sent.is_some()
            || self.backing_off
            || self.queues.is_empty()
            || self.gathers_until(now).is_some()
        {
            return None;
        }
        let mut items = Vec::new();
        while room > 0
            && let Some(item) = self.pop_in_turn()
        {
            room = room.saturating_sub(item.size);
            items.push(item);
        }
        let sent = self.sent.insert(Sent { id: new_id(), to: leader, at: now, items });
        Some((sent.id, &sent.items))
    }

    fn pop_in_turn(&mut self) -> Option<Item<T>> {
        let later = self.queues.range((Excluded(self.last_turn), Unbounded));
        self.last_turn = *later.chain(&self.queues).next()?.0;
        let queue = self.queues.get_mut(&self.last_turn)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&self.last_turn);
        }
        item
    }

    /// Takes out the batch that a reply is about, if that is the one under way. `served_at` is the time of the
    /// reply, unless it is a refusal, which comes at once and says nothing of how long serving takes.
    pub(super) fn take_answered(
        &mut self,
        from: NodeId,
        id: CallId,
        served_at: Option<Time>,
    ) -> Option<Vec<Item<T>>> {
        let sent = self.sent.take_if(|sent| sent.id == id && sent.to.node == from)?;
        if let Some(now) = served_at {
            self.wait_for_twice(now - sent.at);
            self.expected = (sent.items.len(), now + LONGEST_GATHERING.min((now - sent.at) / 2));
        }
        Some(sent.items)
    }

    fn wait_for_twice(&mut self, span: Duration) {
        self.resend_after = (2 * span).clamp(self.least_wait, 16 * self.least_wait);
    }

    /// Queues the batch under way again, if `is_lost` says so of the leader that it was sent to.
    pub(super) fn resend_if(&mut self, is_lost: impl FnOnce(Leadership) -> bool) {
        if let Some(sent) = self.sent.take_if(|sent| is_lost(sent.to)) {
            self.requeue(sent.items, true);
        }
    }

    /// Puts the items that somebody still waits for back at the front of their queues.
    pub(super) fn requeue(&mut self, items: Vec<Item<T>>, in_doubt: bool) {
        for item in items.into_iter().rev().filter(|item| item.id.is_some()) {
            self.queues
                .entry(item.source())
                .or_default()
                .push_front(Item { in_doubt: item.in_doubt || in_doubt, ..item });
        }
    }

    /// Queues the batch under way again if it has waited too long. Then calls `fail` for each request whose time
    /// is up, with whether it may have reached the log.
    pub(super) fn expire(&mut self, now: Time, mut fail: impl FnMut(RequestId, &T, bool)) {
        if let Some(sent) = self.sent.take_if(|sent| now - sent.at > self.resend_after) {
            self.wait_for_twice(self.resend_after);
            self.requeue(sent.items, true);
        }
        for item in self.sent.iter_mut().flat_map(|sent| &mut sent.items) {
            if let Some(id) = item.id.take_if(|_| item.deadline <= now) {
                fail(id, &item.payload, true);
            }
        }
        self.queues.retain(|_, queue| {
            while let Some(item) = queue.pop_front_if(|item| item.deadline <= now) {
                item.id.into_iter().for_each(|id| fail(id, &item.payload, item.in_doubt));
            }
            !queue.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_with_a_long_queue_takes_turns_with_the_others() {
        let leader = Leadership { node: NodeId(1), term: 1 };
        let (mut batcher, call) = (Batcher::new(Duration::MAX), postcard::from_bytes(&[0; 8]).unwrap());
        let flood = (0..100).map(|number| (Some(NodeId(7)), number));
        for (proxy, number) in flood.chain([(Some(NodeId(8)), 100), (None, 101)]) {
            batcher.push(Some(RequestId { number, decides: None, proxy }), Time::MAX, number, 1);
        }
        let (_, batch) = batcher.next_batch(leader, Time::ZERO, 5, || call).unwrap();
        assert_eq!(Vec::from_iter(batch.iter().map(|item| item.payload)), [0, 100, 101, 1, 2]);
    }

    #[test]
    fn a_batch_waits_for_the_callers_of_the_last_but_not_for_long() {
        let (leader, at) =
            (Leadership { node: NodeId(1), term: 1 }, |us| Time::ZERO + Duration::from_micros(us));
        let (mut batcher, call) =
            (Batcher::new(Duration::from_secs(1)), postcard::from_bytes(&[0; 8]).unwrap());
        // So many callers come at this time. If a batch leaves, it is served 100 µs later.
        let mut sent_after = |callers, now| {
            (0..callers).for_each(|_| batcher.push(None, Time::MAX, (), 1));
            batcher.next_batch(leader, at(now), 100, || call)?;
            batcher.take_answered(leader.node, call, Some(at(now + 100))).map(|items| items.len())
        };
        assert_eq!([sent_after(3, 0), sent_after(2, 110), sent_after(1, 120)], [Some(3), None, Some(3)]);
        assert_eq!([sent_after(1, 269), sent_after(0, 270), sent_after(1, 370)], [None, Some(1), Some(1)]);
    }

    /// A leader with a slow disk declines a batch that is sent again while it writes the first copy.
    #[test]
    fn the_wait_for_a_reply_grows_until_one_is_served_and_a_refusal_does_not_shorten_it() {
        let (second, leader) = (Duration::from_secs(1), Leadership { node: NodeId(1), term: 1 });
        let (mut batcher, call) = (Batcher::new(second), postcard::from_bytes(&[0; 8]).unwrap());
        batcher.push(Some(RequestId { number: 1, decides: None, proxy: None }), Time::MAX, (), 0);
        // Sends the batch, and says whether it has been queued again after so many seconds.
        let is_resent_after = |batcher: &mut Batcher<()>, seconds: f32| {
            assert!(batcher.next_batch(leader, Time::ZERO, 1, || call).is_some());
            batcher.expire(Time::ZERO + second.mul_f32(seconds), |_, (), _| unreachable!());
            batcher.sent.is_none()
        };
        assert!(is_resent_after(&mut batcher, 1.5));
        for served_at in [None, Some(Time::ZERO)] {
            assert!(!is_resent_after(&mut batcher, 1.5));
            let items = batcher.take_answered(leader.node, call, served_at).unwrap();
            batcher.requeue(items, false);
        }
        assert!(is_resent_after(&mut batcher, 1.5));
    }
}
