//! Views: an election made safe, and a steady world for a [`Service`] to run in.
//!
//! 1. Heartbeats say who hears whom, and carry leases (`heartbeat.rs`, `lease.rs`).
//! 2. When there is no leader, an [`Election`] picks a candidate among the nodes that are in a
//!    majority whose members all hear each other. When there is one, it is the candidate.
//! 3. The candidate tries its view on the members, and then proposes it (`candidate.rs`).
//! 4. Each member durably accepts at most one view per epoch, suspends its service, waits out the
//!    leases that it gave to those left out, and answers (`member.rs`).
//! 5. When all have answered the view is installed, and each member's service resumes in it.
//!
//! Voters change one step at a time, each step being a view (`change.rs`). Nodes that join find the
//! others by asking (`directory.rs`).
//!
//! Any two views share a member, so they are installed in the order of their epochs, and by then
//! every node of the older has been suspended or has lost its lease. `docs/views.md` gives each rule
//! with the schedule that it closes.

mod candidate;
mod change;
mod clique;
mod config;
mod directory;
mod disk;
mod heartbeat;
mod lease;
mod member;
mod message;
mod peers;
mod roster;
mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use entente_core::{Context, Effect, FencingToken, NodeId, PeerEvent, Protocol, Service, Time, View};

use self::candidate::Campaign;
use self::change::Changes;
pub use self::change::{Change, Declined, MAX_VOTERS};
pub use self::config::{Config, MAX_DRIFT_PPM};
use self::directory::Directory;
pub use self::directory::{MAX_ADDRESS, MAX_NODES};
use self::lease::{Given, Held};
use self::member::{Current, Stage};
use self::message::Standing;
#[doc(hidden)]
pub use self::message::{Heartbeat, Message, Objection, Petition, Proposal, Term};
use self::peers::{Graph, Peer, Relation};
#[doc(hidden)]
pub use self::roster::Charter;
pub use self::roster::Roster;
pub use self::status::Status;
use crate::{Elected, Election};

/// The most messages that are kept for a view that is yet to start here.
const MAX_EARLY: usize = 1 << 14;

/// One node's part in agreeing on views. It runs the election `E` and the service `S`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Views<E: Election, S: Service> {
    config: Config,
    election: E,
    service: S,
    term: Term,
    /// When each write of the term that is not yet durable began.
    writes: VecDeque<Time>,
    peers: BTreeMap<NodeId, Peer>,
    standing: Arc<Standing>,
    revision: u64,
    given: Given,
    held: Held,
    /// The newest view that this life has accepted.
    current: Option<Current>,
    /// Messages for that view from members where it started sooner.
    early: Vec<(NodeId, S::Message)>,
    leader: Option<Leader>,
    campaign: Campaign,
    changes: Changes,
    directory: Directory,
    /// When the leases that an earlier life may have given are over.
    ready_at: Time,
    next_beat: Time,
    review_due: bool,
    stopped: bool,
}

/// A request to [`Views`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request<R> {
    /// A request to the service.
    Service(R),
    /// End this node's lease and tell the others, so that they go on without waiting for it.
    Leave,
    /// Change the roster. [`Event::Changed`] answers, with this number.
    Change(u64, Box<Change>),
    /// Make the tokens of a cluster that is yet to be founded higher than this. A node that has been in a
    /// view ignores it. See [`Config::await_token_floor`].
    TokenFloor(u64),
}

/// What [`Views`] tells its user.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event<E> {
    /// An event of the service.
    Service(E),
    /// The lease lasts until this time. Compare it with the clock before relying on anything.
    Leased(Time),
    /// The lease is over, and all that rested on it stays dead. A later lease is a new one.
    Lapsed,
    /// The service runs in this view.
    Started(View),
    /// The leader has changed. If it is this node, it leads while the lease lasts, or until the next
    /// such event.
    Leader(Option<Leader>),
    /// The node won't run: its storage was written with these voters, not the configured ones.
    OtherVoters(BTreeSet<NodeId>),
    /// The node has stopped, since it was removed from the cluster.
    Removed,
    /// The node has stopped, since it is diskless and its id is a voter's.
    NeedsStorage,
    /// This is the roster: at the start, and whenever it has changed.
    Roster(Box<Roster>),
    /// For [`Transport::set_address`](entente_core::Transport::set_address).
    Address(NodeId, Option<Arc<str>>),
    /// The change with this number has been made, or why it hasn't.
    Changed(u64, Result<(), Declined>),
}

/// A leader and its term of office.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Leader {
    /// The node.
    pub id: NodeId,
    /// At the leader itself: higher than the token of every earlier leader, and the same for as long
    /// as it leads without a break. Elsewhere it may be from a later view of the same leader.
    pub token: FencingToken,
}

/// The timers of [`Views`], whose election has `E` and whose service has `S`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(hidden)]
#[non_exhaustive]
pub enum Timer<E, S> {
    /// The lease ends.
    Lapse,
    /// Heartbeats are due.
    Beat,
    /// Something has changed, and what follows from it is to be worked out.
    Review,
    /// The leases given to those left out of the accepted view are over.
    Drained,
    /// The oldest write that was under way is durable.
    Written,
    /// The record that the view with this epoch is installed is durable.
    Recorded(u64),
    /// A timer of the election.
    Election(E),
    /// A timer of the service.
    Service(S),
}

type Cx<'a, E, S> = Context<'a, Views<E, S>>;

impl<E: Election, S: Service> Views<E, S> {
    /// A node that is yet to start.
    pub fn new(config: Config, election: E, service: S) -> Self {
        let charter = Charter { epoch: 0, roster: Roster::founding(config.voters.clone()) };
        Self {
            config,
            election,
            service,
            term: Term { epoch: 0, seasoned: false, charter },
            writes: VecDeque::new(),
            peers: BTreeMap::new(),
            standing: Arc::default(),
            revision: 0,
            given: Given::default(),
            held: Held::default(),
            current: None,
            early: Vec::new(),
            leader: None,
            campaign: Campaign::default(),
            changes: Changes::default(),
            directory: Directory::default(),
            ready_at: Time::MAX,
            next_beat: Time::ZERO,
            review_due: false,
            stopped: false,
        }
    }

    /// The service, to look at.
    pub fn service(&self) -> &S {
        &self.service
    }

    /// The highest epoch that this node has accepted, or that its token floor rules out.
    pub fn epoch(&self) -> u64 {
        self.term.epoch
    }

    /// The view that the service is running in.
    pub fn view(&self) -> Option<&View> {
        self.current.as_ref().filter(|current| current.is_running()).map(|current| &current.proposal.view)
    }

    /// The roster of the newest view that this node knows to have been installed.
    pub fn roster(&self) -> &Roster {
        &self.term.charter.roster
    }

    fn graph(&self, cx: &Cx<'_, E, S>) -> Graph<'_> {
        Graph { me: cx.me(), mine: &self.standing, peers: &self.peers }
    }

    /// Comes first in every step: the node may have been paused for any time.
    #[inline]
    fn check_lease(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.held.until.is_some_and(|until| until <= cx.now()) {
            tracing::warn!(node = %cx.id(), "the lease has run out, so every guard of this node is lost");
            entente_core::measure::count("entente_lease_lapses_total");
            self.lapse(cx);
        }
    }

    /// Ends the lease. The service runs again only in a new view, which drops what this node held
    /// and gives later grants a higher epoch.
    fn lapse(&mut self, cx: &mut Cx<'_, E, S>) {
        self.held.until = None;
        cx.emit_now(Event::Lapsed);
        if self.view().is_some() {
            self.break_view(cx);
        }
        self.in_service(cx, Service::lapse);
        self.set_leader(None, cx);
    }

    fn set_leader(&mut self, leader: Option<Leader>, cx: &mut Cx<'_, E, S>) {
        if self.leader.map(|leader| leader.id) != leader.map(|leader| leader.id) {
            self.leader = leader;
            cx.emit_now(Event::Leader(leader));
        }
    }

    fn leave(&mut self, cx: &mut Cx<'_, E, S>) {
        tracing::info!(node = %cx.id(), "leaving the cluster");
        // The guards end first. Once the others hear, they grant the same locks again.
        self.lapse(cx);
        self.peers.keys().for_each(|peer| cx.signal(*peer, Message::Leave));
        self.stopped = true;
    }

    /// Steps the service. Nothing that it does depends on our records, so nothing waits for them.
    #[inline]
    fn in_service(&mut self, cx: &mut Cx<'_, E, S>, step: impl FnOnce(&mut S, &mut Context<'_, S>)) {
        let epoch = self.view().map(View::epoch);
        let lift = |effect: Effect<S>| match effect {
            Effect::Send(to, message) | Effect::SendNow(to, message) => {
                Some(Effect::SendNow(to, Message::Service(epoch?, message)))
            }
            Effect::Signal(to, message) => Some(Effect::Signal(to, Message::Service(epoch?, message))),
            Effect::Emit(event) | Effect::EmitNow(event) => Some(Effect::EmitNow(Event::Service(event))),
            Effect::Persist(_) | Effect::PersistLazily(_) | Effect::Compact(_) => None,
            // No view has epoch 0.
            other => other.lift(
                |message| Message::Service(epoch.unwrap_or(0), message),
                |event| Some(Event::Service(event)),
                |never| match never {},
                Timer::Service,
            ),
        };
        cx.nest(lift, |cx| step(&mut self.service, cx));
        if epoch.is_some() && self.service.needs_new_view() {
            self.break_view(cx);
        }
    }

    fn in_election(&mut self, cx: &mut Cx<'_, E, S>, step: impl FnOnce(&mut E, &mut Context<'_, E>)) {
        let mut winner = None;
        let lift = |effect: Effect<E>| {
            let note = |Elected(id)| {
                winner = Some(id);
                None
            };
            effect.lift(Message::Election, note, |never| match never {}, Timer::Election)
        };
        cx.nest(lift, |cx| step(&mut self.election, cx));
        if let Some(winner) = winner {
            self.on_elected(winner, cx);
        }
    }

    fn on_service_message(&mut self, from: NodeId, epoch: u64, message: S::Message, cx: &mut Cx<'_, E, S>) {
        // Nobody runs in a view before we have accepted it, so any other epoch is an old one.
        let Some(current) = &self.current else { return };
        if current.broken || current.view().epoch() != epoch || current.view().member(from).is_none() {
            return;
        }
        if current.stage == Stage::Running {
            self.in_service(cx, |service, cx| service.on_message(from, message, cx));
        } else if self.early.len() < MAX_EARLY {
            self.early.push((from, message));
        } else {
            self.break_view(cx);
        }
    }
}

impl<E: Election, S: Service> Protocol for Views<E, S> {
    type Message = Message<E::Message, S::Message>;
    type Request = Request<S::Request>;
    type Event = Event<S::Event>;
    /// Boxed, since every effect takes the room of the largest.
    type Record = Box<Term>;
    type Timer = Timer<E::Timer, S::Timer>;

    fn recover(&mut self, term: Box<Term>) {
        self.term = *term;
    }

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        if self.roster().is_foreign_to(&Roster::founding(self.config.voters.clone())) {
            self.stopped = true;
            return cx.emit_now(Event::OtherVoters(self.roster().voters()));
        }
        self.term.epoch = self.term.epoch.max(self.config.first_epoch - 1);
        self.ready_at = cx.now() + self.config.lease;
        self.next_beat = cx.now();
        self.in_service(cx, Protocol::start);
        self.publish_roster(cx);
        self.on_beat(cx);
    }

    #[inline]
    fn on_request(&mut self, request: Self::Request, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        match request {
            Request::Service(request) => self.in_service(cx, |service, cx| service.on_request(request, cx)),
            _ if self.stopped => {}
            Request::Change(number, change) => self.on_change(number, *change, cx),
            Request::Leave => self.leave(cx),
            Request::TokenFloor(floor) => self.on_token_floor(floor, cx),
        }
    }

    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        let is_colleague = || {
            from == cx.id() || self.peers.get(&from).is_some_and(|peer| peer.relation == Relation::Colleague)
        };
        match message {
            _ if self.stopped => {}
            Message::Service(epoch, message) => self.on_service_message(from, epoch, message, cx),
            Message::Heartbeat(heartbeat) => self.on_heartbeat(from, heartbeat, cx),
            Message::Charter(charter, address) => self.on_charter(from, *charter, address, cx),
            Message::Leave => self.on_leave(from, cx),
            _ if !is_colleague() => {}
            Message::Election(message) => self.in_election(cx, |it, cx| it.on_message(from, message, cx)),
            Message::Trial(attempt, proposal) => self.on_trial(from, attempt, &proposal, cx),
            Message::Willing(attempt) => self.on_willing(from, attempt, cx),
            Message::Propose(attempt, proposal) => self.on_propose(from, attempt, proposal, cx),
            Message::Accepted(attempt) => self.on_accepted(from, attempt, cx),
            Message::Refuse(attempt, objection) => self.on_refuse(from, attempt, objection, cx),
            Message::Install(epoch) => self.on_install(from, epoch, cx),
            Message::Where(id) => self.on_where(from, id, cx),
            Message::At(id, address) => self.on_hearsay_address(id, address, cx),
            Message::Petition(petition) => self.on_petition(from, *petition, cx),
            Message::Decline(number, epoch, why) => self.on_decline(number, epoch, *why, cx),
        }
    }

    fn on_timer(&mut self, timer: Self::Timer, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        match timer {
            Timer::Service(timer) => self.in_service(cx, |service, cx| service.on_timer(timer, cx)),
            _ if self.stopped => {}
            Timer::Lapse => {}
            Timer::Beat => self.on_beat(cx),
            Timer::Review => self.review(cx),
            Timer::Drained => self.answer_if_drained(cx),
            Timer::Written => self.on_written(cx),
            Timer::Recorded(epoch) => self.on_recorded(epoch, cx),
            Timer::Election(timer) => self.in_election(cx, |election, cx| election.on_timer(timer, cx)),
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        if let PeerEvent::Met(incarnation) = event {
            self.make_room_for_peer();
            self.peers.insert(peer, Peer::new(incarnation));
        }
        if self.stopped {
            // A removed node may be the only one to know the roster that removed it.
            return self.send_charter(peer, cx);
        }
        // Either way, messages to or from a member are gone, which no service is written to bear.
        if self.current.as_ref().is_some_and(|current| current.view().member(peer).is_some()) {
            self.break_view(cx);
        }
        self.introduce(peer, cx);
    }
}
