//! The reads, commits and watches of this node's users.

use std::sync::Arc;

use entente_core::{NodeId, Time};
use entente_txn::{Conflict, TransactionId};

use super::batcher::{Batcher, Item};
use super::cursor::Cursor;
use super::effects::{Effects, Timer};
use super::message::{Message, Reply};
use super::request::{RequestId, Response};
use super::reservations::ReservationLimiter;
use super::waiters::{Until, Waiters, WaitingWatch};
use crate::limits::{Tuning, encoded_size};
use crate::raft::{CallId, Consensus, Leadership};
use crate::state::{Command, Verdict};

pub(super) struct Client {
    pub(super) tuning: Tuning,
    writes: Batcher<Arc<Command>>,
    /// Linearizable reads, and with a cursor the watches that are ahead of this node's copy.
    reads: Batcher<Option<Cursor>>,
    reservations: ReservationLimiter,
    pub(super) waiters: Waiters,
}

/// A commit that is too old to be remembered has certainly aborted, if this was the only time that it was sent.
fn resolve_forgotten(verdict: Verdict, item: &Item<Arc<Command>>) -> Verdict {
    match (verdict, &*item.payload) {
        (
            Verdict::Forgotten(time),
            Command::Commit(..)
            | Command::Add(_)
            | Command::Prepare(..)
            | Command::Decide { commit: true, .. },
        ) if !item.in_doubt => Verdict::Aborted(Some(Conflict::TooOld { time })),
        (verdict, _) => verdict,
    }
}

impl Client {
    pub(super) fn new(tuning: Tuning) -> Self {
        Self {
            tuning,
            writes: Batcher::new(2 * tuning.failover),
            reads: Batcher::new(2 * tuning.failover),
            reservations: ReservationLimiter::default(),
            waiters: Waiters::new(tuning.slice),
        }
    }

    /// Queues a command for the leader. With no `id`, nobody gets its verdict and it is sent at most once.
    pub(super) fn submit(&mut self, id: Option<RequestId>, mut command: Command, now: Time) {
        if let Command::Commit(attempt, _) | Command::Prepare(attempt, _) = &mut command {
            self.reservations.limit(attempt, now);
        }
        let size = encoded_size(&command);
        self.writes.push(id, now + self.tuning.timeout, Arc::new(command), size);
    }

    /// Begins a linearizable read.
    pub(super) fn read(&mut self, id: RequestId, now: Time) {
        self.reads.push(Some(id), now + self.tuning.timeout, None, 0);
    }

    /// Begins to wait for the changes after a cursor.
    pub(super) fn watch(&mut self, id: RequestId, cursor: Cursor, consensus: &Consensus, now: Time) {
        if cursor.after > consensus.applied().state.data.revision {
            // Only a linearizable read tells a copy that lags from a revision that the store has never had.
            self.reads.push(Some(id), now + self.tuning.timeout, Some(cursor), 0);
        } else {
            self.waiters.add_watch(WaitingWatch { id, cursor, entry: None });
        }
    }

    pub(super) fn end_backoff(&mut self) {
        (self.writes.backing_off, self.reads.backing_off) = (false, false);
    }

    /// Queues the batches under way again, if `is_lost` says so of the leader that they were sent to.
    pub(super) fn resend_if(&mut self, is_lost: impl Fn(Leadership) -> bool) {
        self.writes.resend_if(&is_lost);
        self.reads.resend_if(&is_lost);
    }

    /// Answers what can be answered, and sends what can be sent. It is called at the end of each step.
    pub(super) fn flush(&mut self, consensus: &Consensus, cx: &mut impl Effects) {
        self.waiters.check(&consensus.applied(), cx);
        if self.writes.is_idle() && self.reads.is_idle() {
            return;
        }
        let Some(leader) = consensus.leader() else { return };
        let (now, room, new_id) = (cx.now(), self.tuning.chunk, || consensus.network.next_id());
        if let Some((id, items)) = self.writes.next_batch(leader, now, room, new_id) {
            cx.send(
                leader.node,
                Message::Propose(id, items.iter().map(|item| item.payload.clone()).collect()),
            );
        }
        if let Some((id, _)) = self.reads.next_batch(leader, now, room, new_id) {
            cx.send(leader.node, Message::ReadIndex(id));
        }
        if let Some(until) =
            [self.writes.gathers_until(now), self.reads.gathers_until(now)].into_iter().flatten().min()
        {
            cx.set_timer(Timer::Batch, until - now);
        }
    }

    pub(super) fn on_reply(
        &mut self,
        consensus: &Consensus,
        (from, call): (NodeId, CallId),
        reply: Reply,
        cx: &mut impl Effects,
    ) {
        let Self { writes, reads, waiters, .. } = self;
        let served_at = matches!(reply, Reply::Verdicts(_) | Reply::ReadFrom(_)).then(|| cx.now());
        match (writes.take_answered(from, call, served_at), reads.take_answered(from, call, served_at), reply)
        {
            (None, None, _) => return,
            (Some(items), _, Reply::Verdicts(verdicts)) if verdicts.len() == items.len() => {
                for (item, verdict) in items.iter().zip(verdicts) {
                    let Some(id) = item.id else { continue };
                    cx.respond(id, Ok(Response::Verdict(resolve_forgotten(verdict, item))));
                }
                return;
            }
            (_, Some(items), Reply::ReadFrom(entry)) => {
                let (entry, applied) = (entry.into(), consensus.applied());
                for Item { id, deadline, payload, .. } in items {
                    let Some(id) = id else { continue };
                    match payload {
                        Some(cursor) => waiters.add_watch(WaitingWatch { id, cursor, entry: Some(entry) }),
                        None => waiters.add(id, deadline, Until::Applied(entry), &applied, cx),
                    }
                }
                return;
            }
            (Some(items), _, reply) => {
                writes.requeue(items, !matches!(reply, Reply::Declined));
                writes.backing_off = true;
            }
            (_, Some(items), _) => {
                reads.requeue(items, false);
                reads.backing_off = true;
            }
        }
        cx.set_timer(Timer::Retry, self.tuning.heartbeat() / 5);
    }

    /// Sends again what has long been unanswered, and takes out the requests that no majority answered in time.
    /// It gives each with the transaction that it has left in doubt, if any.
    pub(super) fn expire(
        &mut self,
        consensus: &Consensus,
        cx: &mut impl Effects,
    ) -> Vec<(RequestId, Option<TransactionId>)> {
        let (now, mut late, mut watches) = (cx.now(), Vec::new(), Vec::new());
        self.reservations.forget_old(now);
        self.writes.expire(now, |id, _, in_doubt| late.push((id, id.decides.filter(|_| in_doubt))));
        self.reads.expire(now, |id, cursor, _| match cursor {
            Some(cursor) if !cursor.is_abandoned() => watches.push((id, cursor.clone())),
            _ => late.push((id, None)),
        });
        late.extend(self.waiters.expire(cx).into_iter().map(|id| (id, None)));
        // A watch has no timeout, so it asks again.
        watches.into_iter().for_each(|(id, cursor)| self.watch(id, cursor, consensus, now));
        late
    }
}
