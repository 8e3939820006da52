//! The protocol of a node with no copy: it sends its users' calls to a gateway, and to another if that fails.
//!
//! It has no timer and sends nothing while it has no call, claim, watch or snapshot.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Weak;
use std::time::Duration;

use entente_core::{Context, Never, NodeId, PeerEvent, Protocol, Time};
use entente_txn::{Conflict, Error};

use super::calls::{Calls, Item, Late};
use super::chooser::{Chooser, TICKS};
use super::wire::{Answer, Call, FromGateway, MAX_WATCHES, PAGE, Query, ToGateway};
use crate::limits::encoded_size;
use crate::protocol::{Advance, Event, Message, RequestId, Response};
use crate::queue::{Asker, Claims, Output, ToQueue};
use crate::state::{Command, Verdict};
use crate::status::Status;

const NO_STORE: &str = "this cluster has no replicated store: start its voters with `replicated()`";

pub(super) enum Request {
    /// Makes a call for a caller that has waited since this time. A watch's call has its end of the watch.
    Call(RequestId, Call, Time, Option<Weak<()>>),
    Queue(RequestId, ToQueue),
    /// A transaction no longer needs the snapshot with this number.
    Release(u64),
    /// Gets in touch with a gateway, for the status.
    Probe,
    SetVoters(BTreeSet<NodeId>),
    /// Says why this node refuses some of its peers, so that errors can name the reason.
    SetRefusals(Option<String>),
}

/// The one timer. It fires [`TICKS`] times in a failover time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tick;

type Cx<'a> = Context<'a, Proxy>;

pub(super) struct Proxy {
    chooser: Chooser,
    calls: Calls,
    claims: Claims,
    /// The settings of the last gateway, or this node's own until there has been one.
    failover: Duration,
    timeout: Duration,
    /// The numbers of the snapshots that transactions have asked for, and not released.
    snapshots: BTreeSet<u64>,
    /// Those that were released. They travel with the next call or ping.
    released: Vec<u64>,
    /// The bytes of answers that the gateway has not been told of.
    received: usize,
    /// Whether the gateway has said that it is busy. Nothing is sent until the next tick.
    backing_off: bool,
    is_ticking: bool,
    /// Whether there has been a request since the last tick.
    was_used: bool,
    /// Whether it has ever had a gateway, which shows that the cluster has a store.
    pub(super) has_found_store: bool,
    refusals: Option<String>,
}

fn send(to: NodeId, message: ToGateway, cx: &mut Cx<'_>) {
    cx.send_now(to, Message::ToGateway(message));
}

fn respond(id: RequestId, response: Result<Response, Error>, cx: &mut Cx<'_>) {
    cx.emit_now(Event::Response(id, response));
}

/// The error of a call that got no verdict.
fn unavailable(id: RequestId, in_doubt: bool, cause: String) -> Error {
    match id.decides.filter(|_| in_doubt) {
        Some(id) => Error::Unknown { id, cause },
        None => Error::Unavailable(cause),
    }
}

impl Proxy {
    pub(super) fn new(chooser: Chooser, failover: Duration, timeout: Duration) -> Self {
        Self {
            chooser,
            calls: Calls::default(),
            claims: Claims::default(),
            failover,
            timeout,
            snapshots: BTreeSet::new(),
            released: Vec::new(),
            received: 0,
            backing_off: false,
            is_ticking: false,
            was_used: false,
            has_found_store: false,
            refusals: None,
        }
    }

    pub(super) fn status(&self) -> Result<Status, Error> {
        if self.chooser.has_no_store() { Err(Error::Invalid(NO_STORE.into())) } else { Ok(self.describe()) }
    }

    fn describe(&self) -> Status {
        let report = self.chooser.report();
        Status {
            has_copy: false,
            through: self.chooser.gateway,
            founded: report.is_some_and(|it| it.founded),
            leader: report.and_then(|it| it.leader),
            votes: false,
            voters: report.map_or(self.chooser.voters(), |it| &it.voters).clone(),
            learners: BTreeSet::new(),
            silent: self.chooser.silent(),
            dissenting: BTreeSet::new(),
            skewed: BTreeSet::new(),
            revision: report.map_or(0, |it| it.revision),
            size: report.map_or(0, |it| it.size),
            quota: report.map_or(0, |it| it.quota),
        }
    }

    fn ping(&self, cx: &mut Cx<'_>) {
        self.chooser
            .to_ping()
            .into_iter()
            .for_each(|node| cx.signal(node, Message::ToGateway(ToGateway::Ping)));
    }

    /// Starts the ticks, unless they are running.
    fn wake(&mut self, cx: &mut Cx<'_>) {
        self.was_used = true;
        if !mem::replace(&mut self.is_ticking, true) {
            cx.set_timer(Tick, self.failover / TICKS);
            if self.chooser.gateway.is_none() {
                self.ping(cx);
            }
        }
    }

    /// Changes the gateway. The link to the old one is dropped, so that nothing more is sent to a node that may
    /// be dead, and so that it drops what it has for this proxy when they next meet.
    fn move_to(&mut self, gateway: Option<NodeId>, cx: &mut Cx<'_>) {
        if gateway == self.chooser.gateway {
            return;
        }
        let old = mem::replace(&mut self.chooser.gateway, gateway);
        tracing::debug!(node = %cx.id(), ?old, new = ?gateway, "the replicated store is reached through another voter");
        old.into_iter().for_each(|old| cx.forget(old));
        self.start_over(cx.now());
        if let Some(report) = self.chooser.report() {
            self.has_found_store = true;
            self.failover = report.failover.clamp(Duration::from_millis(100), Duration::from_secs(60));
            self.timeout = report.timeout;
        }
    }

    /// The gateway knows nothing of this proxy.
    fn start_over(&mut self, now: Time) {
        self.claims.repeat_all(now);
        self.calls.resend_all();
        (self.released, self.received, self.backing_off) = Default::default();
    }

    /// Sends what can be sent. It is called at the end of each step.
    fn flush(&mut self, cx: &mut Cx<'_>) {
        if self.chooser.has_no_store() {
            for Late { id, in_doubt, .. } in self.calls.give_up(|_, _| true) {
                let unknown =
                    id.decides.filter(|_| in_doubt).map(|id| Error::Unknown { id, cause: NO_STORE.into() });
                respond(id, Err(unknown.unwrap_or(Error::Invalid(NO_STORE.into()))), cx);
            }
        }
        self.flush_claims(cx);
        let Some(gateway) = self.chooser.gateway.filter(|_| !self.backing_off) else { return };
        self.chooser.report().into_iter().for_each(|report| self.calls.register(report.turn, cx.now()));
        while let Some((number, call)) = self.calls.send_next() {
            let mut call = call.clone();
            if let Call::Read(Query { snapshot, .. }) = &mut call {
                // Its transaction may have ended while it was queued, and would then never release the snapshot.
                snapshot.take_if(|number| !self.snapshots.contains(number));
            }
            self.send_releases(cx);
            send(gateway, ToGateway::Call(number, call), cx);
        }
    }

    fn flush_claims(&mut self, cx: &mut Cx<'_>) {
        if self.chooser.has_no_store() {
            self.claims.let_all_go_on();
        }
        for output in self.claims.take_outputs() {
            match (output, self.chooser.gateway) {
                (Output::Send(message), Some(gateway)) => send(gateway, ToGateway::ToQueue(message), cx),
                (Output::Answer(Asker::User(id), turn), _) => {
                    respond(id, turn.conflict.map_or(Ok(Response::Done), |it| Err(it.into())), cx);
                }
                _ => {}
            }
        }
    }

    fn send_releases(&mut self, cx: &mut Cx<'_>) {
        if let Some(gateway) = self.chooser.gateway.filter(|_| !self.released.is_empty()) {
            send(gateway, ToGateway::Release(mem::take(&mut self.released)), cx);
        }
    }

    fn on_answer(&mut self, gateway: NodeId, number: u64, answer: Answer, cx: &mut Cx<'_>) {
        self.chooser.hear(gateway);
        self.received += encoded_size(&answer);
        if self.received >= PAGE {
            send(gateway, ToGateway::Received(mem::take(&mut self.received)), cx);
        }
        let Some(mut item) = self.calls.take(number) else { return };
        if let Answer::Busy = answer {
            self.backing_off = true;
            return self.calls.requeue(item);
        }
        if let Call::Submit(Command::Register { client, .. }) = item.call {
            let is_done = matches!(answer, Answer::Verdict(_));
            self.backing_off |= !is_done;
            return self.calls.on_registration(is_done.then_some(client));
        }
        if let (Call::Watch { after, .. }, Answer::Changes(Advance::Changes { changes, seen })) =
            (&mut item.call, &answer)
            && changes.is_empty()
            && *seen > *after
        {
            // The watch keeps up with the history here, since its user may not be waiting on it.
            *after = *seen;
            return self.calls.requeue(item);
        }
        let Some(id) = item.id else { return };
        let response = match answer {
            // The gateway takes a commit that is too old to be remembered for aborted, since it has sent that
            // only once. But an earlier gateway may have committed it.
            Answer::Verdict(Verdict::Aborted(Some(Conflict::TooOld { time }))) if item.in_doubt => {
                Ok(Response::Verdict(Verdict::Forgotten(time)))
            }
            Answer::Verdict(verdict) => Ok(Response::Verdict(verdict)),
            Answer::Changes(advance) => Ok(Response::Changes(advance)),
            Answer::Conflict(conflict) => Err(conflict.into()),
            Answer::Refused(why) => Err(Error::Invalid(why)),
            Answer::TimedOut => Err(Error::TimedOut),
            Answer::Unavailable { cause, in_doubt } => {
                Err(unavailable(id, in_doubt || item.in_doubt, format!("node {gateway} says that {cause}")))
            }
            other => Ok(Response::Remote(other)),
        };
        let is_sound = response.as_ref().map_or(true, |response| {
            matches!(
                (&item.call, response),
                (Call::Submit(_), Response::Verdict(_))
                    | (Call::Watch { .. }, Response::Changes(_))
                    | (Call::Read(_) | Call::LookUp { .. }, Response::Remote(_))
            )
        });
        let senseless =
            || unavailable(id, true, format!("node {gateway} gave an answer that makes no sense"));
        respond(id, if is_sound { response } else { Err(senseless()) }, cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_>) {
        self.chooser.tick();
        self.backing_off = false;
        for (id, number) in self.calls.take_abandoned() {
            id.into_iter().for_each(|id| respond(id, Err(Error::Closed), cx));
            self.chooser
                .gateway
                .zip(number)
                .into_iter()
                .for_each(|(to, it)| send(to, ToGateway::Cancel(it), cx));
        }
        let costs_nothing =
            self.snapshots.is_empty() && self.claims.is_empty() && !self.calls.awaits_answers();
        self.move_to(self.chooser.best(costs_nothing), cx);
        self.expire(cx);
        self.claims.tick(self.chooser.is_served(), self.failover, cx.now());
        self.send_releases(cx);
        self.is_ticking = mem::take(&mut self.was_used)
            || !self.calls.is_empty()
            || !self.snapshots.is_empty()
            || !self.claims.is_empty();
        if self.is_ticking {
            cx.set_timer(Tick, self.failover / TICKS);
            self.ping(cx);
        } else {
            self.chooser.pause();
        }
    }

    /// Fails the calls whose time is up. One that is at the gateway gets a little longer, since the gateway has
    /// the same timeout, and knows better what went wrong.
    fn expire(&mut self, cx: &mut Cx<'_>) {
        let (now, timeout, grace) = (cx.now(), self.timeout, self.failover / TICKS);
        let doubts = self.chooser.doubts_the_store();
        let late = self.calls.give_up(|item, is_sent| {
            let allowed = timeout.saturating_add(if is_sent { grace } else { Duration::ZERO });
            item.watch.is_none() && (doubts || now - item.since >= allowed)
        });
        if late.is_empty() {
            return;
        }
        let mut cause = match doubts {
            true => format!("the cluster seems to have no replicated store: {}", self.describe()),
            false => format!("the replicated store didn't answer in {timeout:?}: {}", self.describe()),
        };
        cause.extend(self.refusals.iter().flat_map(|refusals| ["; ", refusals]));
        for Late { id, in_doubt, awaits_writer } in late {
            let error =
                if awaits_writer { Error::TimedOut } else { unavailable(id, in_doubt, cause.clone()) };
            respond(id, Err(error), cx);
        }
    }
}

impl Protocol for Proxy {
    type Message = Message;
    type Request = Request;
    type Event = Event;
    type Record = Never;
    type Timer = Tick;

    fn on_request(&mut self, request: Request, cx: &mut Cx<'_>) {
        match request {
            Request::Call(id, _, _, Some(_)) if self.calls.watches >= MAX_WATCHES => {
                let (what, size) = ("the number of watches on a node with no copy", self.calls.watches + 1);
                respond(id, Err(Error::TooLarge { what, size, limit: MAX_WATCHES }), cx);
            }
            Request::Call(id, call, since, watch) => {
                if let Call::Read(query) = &call {
                    self.snapshots.extend(query.snapshot);
                }
                self.calls.push(Item::new(Some(id), call, since, watch));
                self.wake(cx);
            }
            Request::Queue(id, ToQueue::Claim(claim)) => {
                self.claims.claim(Asker::User(id), claim, cx.now());
                self.wake(cx);
            }
            Request::Queue(id, ToQueue::Leave(transaction)) => {
                self.claims.leave(transaction);
                respond(id, Ok(Response::Done), cx);
            }
            Request::Release(number) => {
                let is_kept = self.snapshots.remove(&number) && self.chooser.gateway.is_some();
                self.released.extend(is_kept.then_some(number));
            }
            Request::Probe => self.wake(cx),
            Request::SetVoters(voters) => {
                self.chooser.set_voters(voters);
                if self.is_ticking {
                    self.ping(cx);
                } else if self.chooser.report().is_none() {
                    self.move_to(None, cx);
                }
            }
            Request::SetRefusals(text) => self.refusals = text,
        }
        self.flush(cx);
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Cx<'_>) {
        match message {
            Message::ToGateway(ToGateway::Ping) => {
                cx.signal(from, Message::FromGateway(FromGateway::Pong(None)))
            }
            Message::FromGateway(FromGateway::Pong(report)) => {
                if self.chooser.on_pong(from, report) && self.is_ticking {
                    self.ping(cx);
                }
                self.chooser.first_choice().into_iter().for_each(|first| self.move_to(Some(first), cx));
            }
            Message::FromGateway(FromGateway::Answer(number, answer))
                if Some(from) == self.chooser.gateway =>
            {
                self.on_answer(from, number, answer, cx);
            }
            Message::FromGateway(FromGateway::Turn(turn)) if Some(from) == self.chooser.gateway => {
                self.claims.on_turn(turn)
            }
            _ => {}
        }
        self.flush(cx);
    }

    fn on_timer(&mut self, _: Tick, cx: &mut Cx<'_>) {
        self.tick(cx);
        self.flush(cx);
    }

    fn on_peer(&mut self, peer: NodeId, _: PeerEvent, cx: &mut Cx<'_>) {
        if Some(peer) == self.chooser.gateway {
            self.start_over(cx.now());
        }
        // A ping to a node that had not been met was only a greeting. This one goes on the ordered link, since
        // it is dropped if it overtakes the end of the handshake.
        if self.is_ticking && self.chooser.to_ping().contains(&peer) {
            cx.send(peer, Message::ToGateway(ToGateway::Ping));
        }
        self.flush(cx);
    }
}
