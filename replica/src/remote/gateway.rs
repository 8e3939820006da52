//! A voter's end: it makes the calls of proxies as if they were its own users'.
//!
//! What it keeps for a proxy is bounded by the limits in [`wire`](super::wire), and is dropped when the proxy
//! falls silent. A step looks only at the proxies that have spoken, have an answer due, or are due to expire.
//!
//! An answer is put together only when the proxy has room for it. Until then it is a snapshot or a list of
//! revisions, which share their memory with the store. So a proxy that stops reading costs little.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Time};
use entente_txn::Error;

use super::serving;
use super::wire::{
    Answer, Call, FromGateway, MAX_CALL_BYTES, MAX_CALLS, MAX_SNAPSHOTS, MAX_UNRECEIVED, MAX_WATCHES, Query,
    Source, ToGateway,
};
use crate::limits::{SLICE_PAUSE, encoded_size};
use crate::protocol::{Cursor, Effects, Message, Request, RequestId, Response, Timer};
use crate::raft::Consensus;
use crate::state::Data;

/// A proxy is dropped after this many failover times in which it was silent, or took none of its answers.
const EXPIRY: u32 = 10;
/// About how many bytes of answers one step sends, to all proxies together.
const SLICE: usize = 1 << 20;

/// A call that has been taken on, and not yet answered.
struct Accepted {
    /// The proxy's number for it, or `None` once the proxy no longer wants the answer.
    number: Option<u64>,
    call: Call,
    size: usize,
}

/// What is kept for one proxy.
#[derive(Default)]
struct User {
    /// When it last spoke.
    heard: Time,
    /// Since when it has had no room for its answers.
    blocked: Option<Time>,
    /// When it is next looked at, to see whether it has expired.
    due: Time,
    /// By the numbers of their requests.
    accepted: BTreeMap<u64, Accepted>,
    /// How many of those are watches, and the bytes of the others.
    watch_count: usize,
    call_bytes: usize,
    /// The request of each watch, by the call's number. The request ends once its `Arc` is dropped.
    watches: BTreeMap<u64, (u64, Arc<()>)>,
    /// One that is still being waited for is `None`.
    snapshots: BTreeMap<u64, Option<Data>>,
    /// The responses that are yet to be sent, each with the number of its request.
    ready: VecDeque<(u64, Result<Response, Error>)>,
    unreceived: usize,
}

#[derive(Default)]
pub(crate) struct Gateway {
    users: BTreeMap<NodeId, User>,
    /// Each user under its `due` time.
    expiries: BTreeSet<(Time, NodeId)>,
    /// The users that may have an answer to be sent. They take turns.
    turns: VecDeque<NodeId>,
    /// How many requests there have been.
    requests: u64,
}

impl User {
    fn has_room_for(&self, call: &Call, size: usize) -> bool {
        match call {
            Call::Watch { .. } => self.watch_count < MAX_WATCHES,
            _ => {
                self.accepted.len() - self.watch_count < MAX_CALLS && self.call_bytes + size <= MAX_CALL_BYTES
            }
        }
    }

    /// The kept snapshot of a query, if it has this revision.
    fn kept(&self, query: &Query, revision: u64) -> Option<Data> {
        self.snapshots.get(&query.snapshot?)?.clone().filter(|data| data.revision == revision)
    }

    /// The request that a query makes of the store, or else its response. `Done` stands for a lost snapshot.
    #[expect(clippy::result_large_err, reason = "a response is as common as a request")]
    fn plan_read(&mut self, query: &Query) -> Result<Request, Response> {
        let request = match query.source {
            Source::Kept(revision) => {
                return Err(self.kept(query, revision).map_or(Response::Done, Response::Data));
            }
            // Only the copy that the snapshot came from is sure to have had the transaction prepared.
            Source::Resolved { kept, .. } if self.kept(query, kept).is_none() => return Err(Response::Done),
            Source::Resolved { id, briefly, .. } => Request::Resolved { id, briefly },
            Source::Fresh => Request::Fresh,
            Source::Stale => Request::Stale,
        };
        self.snapshots.extend(query.snapshot.map(|number| (number, None)));
        if self.snapshots.len() > MAX_SNAPSHOTS {
            self.snapshots.pop_first();
        }
        Ok(request)
    }

    /// Ends a call, and gives its number and its answer unless the proxy no longer wants that.
    fn finish(&mut self, request: u64, response: Result<Response, Error>) -> Option<(u64, Answer)> {
        let Accepted { number, call, size } = self.accepted.remove(&request)?;
        match call {
            Call::Watch { .. } => self.watch_count -= 1,
            _ => self.call_bytes -= size,
        }
        let number = number?;
        self.watches.remove(&number);
        let answer = match (response, call) {
            (Ok(Response::Data(data)), Call::Read(query)) => {
                let answer = serving::read(&query, &data);
                if let Some(kept) = query.snapshot.and_then(|number| self.snapshots.get_mut(&number)) {
                    kept.get_or_insert(data);
                }
                answer
            }
            (Ok(Response::Data(data)), Call::LookUp { id, .. }) => Answer::Standing(data.standing(id)),
            (Ok(Response::Changes(advance)), Call::Watch { span, .. }) => serving::changes(advance, &span),
            (Ok(Response::Verdict(verdict)), _) => Answer::Verdict(verdict),
            (Ok(_), _) => Answer::Lost,
            (Err(Error::TimedOut), _) => Answer::TimedOut,
            (Err(Error::Unknown { cause, .. }), _) => Answer::Unavailable { cause, in_doubt: true },
            (Err(error), _) => Answer::Unavailable { cause: error.to_string(), in_doubt: false },
        };
        Some((number, answer))
    }

    /// Drops the snapshots that are older than the history, which bounds what they keep in memory. They may be
    /// large, so another thread frees them.
    fn drop_old_snapshots(&mut self, consensus: &Consensus) {
        let oldest = consensus.applied().state.oldest();
        let old =
            self.snapshots.extract_if(.., |_, it| it.as_ref().is_some_and(|data| data.revision < oldest));
        old.for_each(|snapshot| consensus.log().garbage.add(snapshot));
    }

    fn send(&mut self, to: NodeId, number: u64, answer: Answer, cx: &mut impl Effects) -> usize {
        let size = encoded_size(&answer);
        self.unreceived += size;
        cx.send(to, Message::FromGateway(FromGateway::Answer(number, answer)));
        size
    }
}

impl Gateway {
    /// Takes note that a proxy is there.
    pub(crate) fn hear(&mut self, from: NodeId, consensus: &Consensus, now: Time) {
        let user = self.users.entry(from).or_insert_with(|| {
            let due = now + EXPIRY * consensus.tuning.failover;
            self.expiries.insert((due, from));
            User { due, ..User::default() }
        });
        user.heard = now;
    }

    /// Whether a proxy has spoken within the last `span`.
    pub(crate) fn has_heard(&self, proxy: NodeId, span: Duration, now: Time) -> bool {
        self.users.get(&proxy).is_some_and(|user| now - user.heard <= span)
    }

    /// Handles a proxy's message, and gives the request that it makes of the store, if any.
    pub(crate) fn on_message(
        &mut self,
        from: NodeId,
        message: ToGateway,
        consensus: &Consensus,
        cx: &mut impl Effects,
    ) -> Option<(RequestId, Request)> {
        self.hear(from, consensus, cx.now());
        let user = self.users.get_mut(&from)?;
        match message {
            ToGateway::Call(number, call) => return self.on_call(from, number, call, consensus, cx),
            ToGateway::Ping => user.drop_old_snapshots(consensus),
            ToGateway::ToQueue(_) => {}
            ToGateway::Cancel(number) => {
                let (request, _) = user.watches.remove(&number)?;
                user.accepted.get_mut(&request)?.number = None;
            }
            ToGateway::Release(numbers) => numbers.iter().for_each(|it| drop(user.snapshots.remove(it))),
            ToGateway::Received(bytes) => {
                user.unreceived = user.unreceived.saturating_sub(bytes);
                self.turns.extend(user.blocked.take().map(|_| from));
            }
        }
        None
    }

    fn on_call(
        &mut self,
        from: NodeId,
        number: u64,
        call: Call,
        consensus: &Consensus,
        cx: &mut impl Effects,
    ) -> Option<(RequestId, Request)> {
        let (user, size) = (self.users.get_mut(&from)?, encoded_size(&call));
        let checked = serving::check(from, &call, size, &consensus.applied().state.data);
        let busy = (!user.has_room_for(&call, size)).then_some(Answer::Busy);
        if let Some(refusal) = checked.err().map(Answer::Refused).or(busy) {
            // A proxy that goes on calling while it reads nothing could fill the link with refusals. The largest
            // answer may have taken it over its limit, so this leaves room for one.
            if user.unreceived < MAX_UNRECEIVED + MAX_CALL_BYTES {
                user.send(from, number, refusal, cx);
            } else {
                self.remove(from, consensus);
                cx.forget(from);
            }
            return None;
        }
        self.requests += 1;
        let mut id = RequestId { number: self.requests, decides: None, proxy: Some(from) };
        let planned = match &call {
            Call::Submit(command) => {
                id.decides = command.decides();
                Ok(Request::Submit(command.clone()))
            }
            Call::Read(query) => user.plan_read(query),
            Call::LookUp { fresh, .. } => Ok(if *fresh { Request::Fresh } else { Request::Stale }),
            Call::Watch { after, span } => {
                let alive = Arc::new(());
                let watch = Arc::downgrade(&alive);
                user.watches.insert(number, (id.number, alive));
                Ok(Request::Changes(Cursor { after: *after, span: span.clone(), watch, told: Some(*after) }))
            }
        };
        match call {
            Call::Watch { .. } => user.watch_count += 1,
            _ => user.call_bytes += size,
        }
        user.accepted.insert(id.number, Accepted { number: Some(number), call, size });
        planned.map(|request| (id, request)).map_err(|response| self.on_response(id, Ok(response))).ok()
    }

    /// Takes the store's response to a proxy's request.
    pub(crate) fn on_response(&mut self, id: RequestId, response: Result<Response, Error>) {
        let Some((proxy, user)) = id.proxy.and_then(|it| Some((it, self.users.get_mut(&it)?))) else {
            return;
        };
        user.ready.push_back((id.number, response));
        if user.ready.len() == 1 && user.blocked.is_none() {
            self.turns.push_back(proxy);
        }
    }

    /// Sends the next slice of the answers. It is called at the end of each step.
    pub(crate) fn flush(&mut self, cx: &mut impl Effects) {
        let mut sent = 0;
        while let Some(proxy) = self.turns.pop_front_if(|_| sent < SLICE) {
            let Some(user) = self.users.get_mut(&proxy).filter(|it| !it.ready.is_empty()) else { continue };
            if user.unreceived >= MAX_UNRECEIVED {
                user.blocked.get_or_insert(cx.now());
                continue;
            }
            let answer =
                user.ready.pop_front().and_then(|(request, response)| user.finish(request, response));
            // Even a short answer is some work.
            sent += 256 + answer.map_or(0, |(number, answer)| user.send(proxy, number, answer, cx));
            self.turns.extend((!user.ready.is_empty()).then_some(proxy));
        }
        if !self.turns.is_empty() {
            cx.set_timer(Timer::Watches, SLICE_PAUSE);
        }
    }

    /// The link to a proxy has lost messages, so it will make its calls again. Those that are under way go on
    /// counting against its limits until they end.
    pub(crate) fn reset(&mut self, proxy: NodeId, consensus: &Consensus) {
        let Some(user) = self.users.get_mut(&proxy) else { return };
        user.drop_old_snapshots(consensus);
        user.accepted.values_mut().for_each(|accepted| accepted.number = None);
        (user.watches, user.snapshots, user.unreceived, user.blocked) = Default::default();
        mem::take(&mut user.ready).into_iter().for_each(|(request, it)| drop(user.finish(request, it)));
    }

    /// Drops all that is kept for a proxy.
    pub(crate) fn remove(&mut self, proxy: NodeId, consensus: &Consensus) {
        if let Some(mut user) = self.users.remove(&proxy) {
            self.expiries.remove(&(user.due, proxy));
            user.drop_old_snapshots(consensus);
        }
    }

    /// Drops the proxies that have expired, with their links. One that comes back is told of a gap.
    pub(crate) fn expire(&mut self, consensus: &Consensus, cx: &mut impl Effects) {
        let (now, span) = (cx.now(), EXPIRY * consensus.tuning.failover);
        for _ in 0..consensus.tuning.slice {
            let Some(&(_, proxy)) = self.expiries.first().filter(|(due, _)| *due <= now) else { return };
            self.expiries.pop_first();
            let Some(user) = self.users.get_mut(&proxy) else { continue };
            user.due = user.blocked.unwrap_or(user.heard).min(user.heard) + span;
            if user.due <= now {
                self.remove(proxy, consensus);
                cx.forget(proxy);
            } else {
                user.drop_old_snapshots(consensus);
                self.expiries.insert((user.due, proxy));
            }
        }
    }

    /// How many proxies it keeps anything for, and how many calls and snapshots those have together.
    #[cfg(test)]
    pub(crate) fn load(&self) -> [usize; 3] {
        let sum = |count: fn(&User) -> usize| self.users.values().map(count).sum();
        [self.users.len(), sum(|user| user.accepted.len()), sum(|user| user.snapshots.len())]
    }
}
