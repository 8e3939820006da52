//! Requests on their way to the leader.
//!
//! One batch is under way at a time, and whatever gathers meanwhile goes into the next. So under load
//! many commits share an entry and a sync, and many reads share a round of heartbeats.

use std::collections::VecDeque;
use std::time::Duration;

use entente_core::{NodeId, Time};

use super::request::RequestId;
use crate::raft::{CallId, Leadership};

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

pub(super) struct Batcher<T> {
    queue: VecDeque<Item<T>>,
    sent: Option<Sent<T>>,
    /// How long a batch waits for its reply before it is sent again. A reply to the earlier copy is then ignored,
    /// so this grows while replies are slow. Otherwise no commit would be answered where syncs take longer.
    resend_after: Duration,
    /// The least that `resend_after` is.
    least_wait: Duration,
    /// Whether the leader has just declined a batch. Nothing is sent while this is set.
    pub(super) backing_off: bool,
}

impl<T> Batcher<T> {
    pub(super) fn new(least_wait: Duration) -> Self {
        Self { queue: VecDeque::new(), sent: None, resend_after: least_wait, least_wait, backing_off: false }
    }

    pub(super) fn push(&mut self, id: Option<RequestId>, deadline: Time, payload: T, size: usize) {
        self.queue.push_back(Item { id, deadline, payload, size, in_doubt: false });
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.sent.is_none()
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
        if self.sent.is_some() || self.backing_off || self.queue.is_empty() {
            return None;
        }
        let mut items = Vec::new();
        while let Some(item) = self.queue.pop_front_if(|_| room > 0) {
            room = room.saturating_sub(item.size);
            items.push(item);
        }
        let sent = self.sent.insert(Sent { id: new_id(), to: leader, at: now, items });
        Some((sent.id, &sent.items))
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
        served_at.into_iter().for_each(|now| self.wait_for_twice(now - sent.at));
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

    /// Puts the items that somebody still waits for back at the front of the queue.
    pub(super) fn requeue(&mut self, items: Vec<Item<T>>, in_doubt: bool) {
        for item in items.into_iter().rev().filter(|item| item.id.is_some()) {
            self.queue.push_front(Item { in_doubt: item.in_doubt || in_doubt, ..item });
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
        while let Some(item) = self.queue.pop_front_if(|item| item.deadline <= now) {
            item.id.into_iter().for_each(|id| fail(id, &item.payload, item.in_doubt));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
