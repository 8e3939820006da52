//! The requests of this node's users.

use std::sync::Arc;

use entente_core::{NodeId, Time};
use entente_txn::{Conflict, Error};

use super::lane::{Item, Lane, Route};
use super::parked::{Parked, Until};
use super::{Answer, Ask, Cursor, Cx, Event, Message, Reply, Running, Serial, Ticket, Timer};
use crate::limits::encoded_size;
use crate::planted::Bug;
use crate::raft::LogId;
use crate::state::{Command, Verdict};

pub(super) struct Client {
    writes: Lane<Arc<Command>>,
    /// Linearizable reads, and the cursors of watches that are ahead of this node's copy.
    reads: Lane<Option<Cursor>>,
    parked: Vec<Parked>,
    /// The last entry that had been applied when the parked requests were looked at.
    seen: Option<LogId>,
}

impl Client {
    pub(super) fn new() -> Self {
        Self { writes: Lane::new(), reads: Lane::new(), parked: Vec::new(), seen: None }
    }

    pub(super) fn stop_resting(&mut self) {
        (self.writes.resting, self.reads.resting) = (false, false);
    }

    pub(super) fn recall(&mut self, lost: impl Fn(Route, Time) -> bool) {
        self.writes.recall(&lost);
        self.reads.recall(&lost);
    }

    pub(super) fn submit(&mut self, ticket: Option<Ticket>, deadline: Time, command: Command) {
        let size = encoded_size(&command);
        self.writes.push(ticket, deadline, Arc::new(command), size);
    }
}

fn answer(cx: Cx<'_, '_>, ticket: Ticket, answer: Answer) {
    cx.emit_now(Event::Answer(ticket, Ok(answer)));
}

/// A commit that is too old to be remembered has aborted, if this was the only time that it was sent.
fn sharpen(verdict: Verdict, item: &Item<Arc<Command>>) -> Verdict {
    match (verdict, &*item.load) {
        (
            Verdict::Forgotten(time),
            Command::Commit(..) | Command::Prepare(..) | Command::Decide { commit: true, .. },
        ) if !item.doubt => Verdict::Aborted(Some(Conflict::TooOld { time })),
        (verdict, _) => verdict,
    }
}

impl Running {
    pub(super) fn on_ask(&mut self, ticket: Ticket, ask: Ask, cx: Cx<'_, '_>) {
        let deadline = cx.now() + self.tuning.timeout;
        let (deadline, until) = match ask {
            Ask::Submit(command) => return self.client.submit(Some(ticket), deadline, command),
            Ask::Fresh if !Bug::StaleReads.is_planted() => {
                return self.client.reads.push(Some(ticket), deadline, None, 0);
            }
            Ask::Pause(span) => return cx.set_timer(Timer::Pause(ticket), span),
            Ask::Status => return answer(cx, ticket, Answer::Status(self.status())),
            Ask::Fresh | Ask::Stale => (deadline, Until::Founded),
            Ask::Founded => (Time::MAX, Until::Founded),
            Ask::Resolved { id, briefly: true } => (cx.now() + self.tuning.heartbeat(), Until::Resolved(id)),
            Ask::Resolved { id, briefly: false } => (deadline, Until::Resolved(id)),
            // Only a linearizable read tells a copy that lags from a revision that the store has never had.
            Ask::Changes(cursor) if cursor.after > self.machine.applied().state.data.revision => {
                return self.client.reads.push(Some(ticket), deadline, Some(cursor), 0);
            }
            Ask::Changes(cursor) => (Time::MAX, Until::Changes(cursor, None)),
            Ask::Follow(roster) => (deadline, Until::Followed(self.learn(roster, cx))),
            Ask::Member(node) => (deadline, Until::Member(node)),
            Ask::Retire(reason) => return self.retired = Some(reason),
            Ask::Resign => match self.resign() {
                Some(term) => (cx.now() + self.tuning.heartbeat(), Until::Succeeded(term)),
                None => return answer(cx, ticket, Answer::Done),
            },
        };
        self.park(Parked { ticket, deadline, until }, cx);
    }

    fn park(&mut self, mut parked: Parked, cx: Cx<'_, '_>) {
        match parked.until.answer(&self.machine.applied()) {
            Some(found) => answer(cx, parked.ticket, found),
            None => self.client.parked.push(parked),
        }
    }

    /// Answers what can be answered, and sends what can be sent.
    pub(super) fn attend(&mut self, cx: Cx<'_, '_>) {
        let applied = self.machine.applied();
        if std::mem::replace(&mut self.client.seen, applied.last) != applied.last {
            self.client.parked.retain_mut(|parked| {
                parked.until.answer(&applied).map(|found| answer(cx, parked.ticket, found)).is_none()
            });
        }
        if self.client.writes.is_idle() && self.client.reads.is_idle() {
            return;
        }
        let Some(route) = self.route() else { return };
        let (now, room, serial) = (cx.now(), self.tuning.chunk, || self.network.serial());
        if let Some((serial, items)) = self.client.writes.launch(route, now, room, serial) {
            cx.send_now(
                route.0,
                Message::Propose(serial, items.iter().map(|item| item.load.clone()).collect()),
            );
        }
        if let Some((serial, _)) = self.client.reads.launch(route, now, room, serial) {
            cx.send_now(route.0, Message::ReadIndex(serial));
        }
    }

    pub(super) fn on_reply(&mut self, from: NodeId, serial: Serial, reply: Reply, cx: Cx<'_, '_>) {
        let Client { writes, reads, .. } = &mut self.client;
        match (writes.land(from, serial), reads.land(from, serial), reply) {
            (None, None, _) => return,
            (Some(items), _, Reply::Verdicts(verdicts)) if verdicts.len() == items.len() => {
                for (item, verdict) in items.iter().zip(verdicts) {
                    let Some(ticket) = item.ticket else { continue };
                    answer(cx, ticket, Answer::Verdict(sharpen(verdict, item)));
                }
                return;
            }
            (_, Some(items), Reply::ReadFrom(position)) => {
                for Item { ticket, deadline, load, .. } in items {
                    let Some(ticket) = ticket else { continue };
                    let (deadline, until) = match load {
                        Some(cursor) => (Time::MAX, Until::Changes(cursor, Some(position.into()))),
                        None => (deadline, Until::Applied(position.into())),
                    };
                    self.park(Parked { ticket, deadline, until }, cx);
                }
                return;
            }
            (Some(items), _, reply) => {
                writes.requeue(items, !matches!(reply, Reply::Declined));
                writes.resting = true;
            }
            (_, Some(items), _) => {
                reads.requeue(items, false);
                reads.resting = true;
            }
        }
        cx.set_timer(Timer::Retry, self.tuning.heartbeat() / 5);
    }

    /// Sends again what has long been unanswered, and fails the requests whose time is up.
    pub(super) fn expire(&mut self, cx: Cx<'_, '_>) {
        let (now, mut late) = (cx.now(), Vec::new());
        self.client.recall(|_, sent| now - sent > 2 * self.tuning.failover);
        let Client { writes, reads, parked, .. } = &mut self.client;
        writes.expire(now, |ticket, command, doubt| late.push((ticket, command.decides().filter(|_| doubt))));
        let mut watches = Vec::new();
        reads.expire(now, |ticket, cursor, _| match cursor {
            Some(cursor) if !cursor.is_abandoned() => watches.push((ticket, cursor.clone())),
            _ => late.push((ticket, None)),
        });
        for parked in parked.extract_if(.., |parked| parked.deadline <= now || parked.until.is_abandoned()) {
            match parked.until {
                Until::Resolved(_) => cx.emit_now(Event::Answer(parked.ticket, Err(Error::TimedOut))),
                _ => late.push((parked.ticket, None)),
            }
        }
        // A watch has no timeout, so it asks again.
        watches.into_iter().for_each(|(ticket, cursor)| self.on_ask(ticket, Ask::Changes(cursor), cx));
        if late.is_empty() {
            return;
        }
        let cause =
            format!("the replicated store didn't answer in {:?}: {}", self.tuning.timeout, self.status());
        for (ticket, in_doubt) in late {
            let error = match in_doubt {
                Some(id) => Error::Unknown { id, cause: cause.clone() },
                None => Error::Unavailable(cause.clone()),
            };
            cx.emit_now(Event::Answer(ticket, Err(error)));
        }
    }
}
