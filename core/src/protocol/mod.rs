//! The trait that every distributed algorithm implements, and the effects that it can have.

pub(crate) mod driver;
pub(crate) mod journal;
pub(crate) mod link;
pub(crate) mod machine;
pub(crate) mod service;
pub(crate) mod settings;

use std::fmt::{self, Debug};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Incarnation, Member, NodeId, Time};

/// A distributed algorithm, as one node runs it.
///
/// It is a plain state machine: handed a message, a request or a timer, it changes its state and
/// writes its effects into a [`Context`]. It reads no clock, random source, socket or disk, so the
/// same code runs under threads, in the simulator and in the model checker.
///
/// A message that decodes may still be senseless. No message may cause a panic.
///
/// ```
/// use entente_core::{Context, Never, NodeId, Protocol};
///
/// /// Tells its user when a node that it has greeted greets it back.
/// struct Greeter;
///
/// impl Protocol for Greeter {
///     type Message = bool; // whether it is the answer
///     type Request = NodeId;
///     type Event = NodeId;
///     type Record = Never;
///     type Timer = Never;
///
///     fn on_request(&mut self, peer: NodeId, cx: &mut Context<'_, Self>) {
///         cx.send(peer, false);
///     }
///
///     fn on_message(&mut self, from: NodeId, is_answer: bool, cx: &mut Context<'_, Self>) {
///         if is_answer { cx.emit(from) } else { cx.send(from, true) }
///     }
/// }
/// ```
pub trait Protocol: Sized {
    /// What nodes send each other.
    type Message: Serialize + DeserializeOwned + Debug;
    /// What the local user asks of it.
    type Request;
    /// What it tells the local user.
    type Event;
    /// What it keeps across restarts, or [`Never`].
    type Record: Serialize + DeserializeOwned;
    /// The names of its timers, or [`Never`].
    type Timer: Clone + Ord + Debug;

    /// Is shown each record that earlier incarnations persisted, oldest first, before it starts.
    fn recover(&mut self, _record: Self::Record) {}

    /// Is shown the settings that those records were written under, before the first of them.
    fn recover_settings(&mut self, _settings: &crate::Settings) {}

    /// Says whether a record is one end of a [`Checkpoint`].
    fn checkpoint(_record: &Self::Record) -> Option<Checkpoint> {
        None
    }

    /// Begins an incarnation.
    fn start(&mut self, _cx: &mut Context<'_, Self>) {}

    /// Handles a request from the local user.
    fn on_request(&mut self, request: Self::Request, cx: &mut Context<'_, Self>);

    /// Handles a message from the incarnation of `from` that was last announced by [`PeerEvent::Met`].
    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>);

    /// Handles a timer that has come due. After a pause it may be very late.
    fn on_timer(&mut self, _timer: Self::Timer, _cx: &mut Context<'_, Self>) {}

    /// Handles news about the link to a peer.
    fn on_peer(&mut self, _peer: NodeId, _event: PeerEvent, _cx: &mut Context<'_, Self>) {}
}

/// The ends of a run of records that makes all earlier ones needless. It is how a state too large for
/// [`Context::compact`] is written out: a piece at a time, among other records.
///
/// Once the end is durable, any number of the oldest records before the latest beginning may be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checkpoint {
    /// Its first record.
    Begin,
    /// Its last record.
    End,
}

/// The type of the records, timers or requests of a protocol that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Never {}

/// News about the link to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerEvent {
    /// The link now leads to this incarnation of the peer. If it led to another before, that one is over,
    /// nothing more will come from it, and what was on its way to it is dropped.
    Met(Incarnation),
    /// Messages to or from the peer were dropped, because more had piled up than the link keeps.
    /// Both ends are told, the receiver at the place of the gap.
    Gap,
    /// The peer is a client that the node has stopped serving, so free what is kept for it. Its link has been
    /// dropped as by [`Context::forget`]. It need not have been met, and if it comes back it is met anew.
    Gone,
}

/// One thing that a protocol asks its driver to do. [`Context`] has a method for each.
#[expect(missing_docs, reason = "each is described at its method of `Context`")]
#[non_exhaustive]
pub enum Effect<P: Protocol> {
    Send(NodeId, P::Message),
    SendNow(NodeId, P::Message),
    Signal(NodeId, P::Message),
    Emit(P::Event),
    EmitNow(P::Event),
    Persist(P::Record),
    PersistLazily(P::Record),
    Compact(Vec<P::Record>),
    SetTimer(P::Timer, Time),
    CancelTimer(P::Timer),
    WhenDurable(P::Timer),
    Forget(NodeId),
}

impl<C: Protocol> Effect<C> {
    /// Turns the effect of a nested protocol into one of its parent. An event for which `event`
    /// returns `None` goes no further.
    #[inline]
    pub fn lift<P: Protocol>(
        self,
        message: impl FnOnce(C::Message) -> P::Message,
        event: impl FnOnce(C::Event) -> Option<P::Event>,
        mut record: impl FnMut(C::Record) -> P::Record,
        timer: impl FnOnce(C::Timer) -> P::Timer,
    ) -> Option<Effect<P>> {
        Some(match self {
            Self::Send(to, m) => Effect::Send(to, message(m)),
            Self::SendNow(to, m) => Effect::SendNow(to, message(m)),
            Self::Signal(to, m) => Effect::Signal(to, message(m)),
            Self::Emit(e) => Effect::Emit(event(e)?),
            Self::EmitNow(e) => Effect::EmitNow(event(e)?),
            Self::Persist(r) => Effect::Persist(record(r)),
            Self::PersistLazily(r) => Effect::PersistLazily(record(r)),
            Self::Compact(all) => Effect::Compact(all.into_iter().map(record).collect()),
            Self::SetTimer(t, at) => Effect::SetTimer(timer(t), at),
            Self::CancelTimer(t) => Effect::CancelTimer(timer(t)),
            Self::WhenDurable(t) => Effect::WhenDurable(timer(t)),
            Self::Forget(peer) => Effect::Forget(peer),
        })
    }
}

impl<P: Protocol> Debug for Effect<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send(to, m) | Self::SendNow(to, m) => write!(f, "send {m:?} to {to}"),
            Self::Signal(to, m) => write!(f, "signal {m:?} to {to}"),
            Self::Emit(_) | Self::EmitNow(_) => f.write_str("emit"),
            Self::Persist(_) | Self::PersistLazily(_) | Self::Compact(_) => f.write_str("persist"),
            Self::SetTimer(t, at) => write!(f, "set {t:?} for {at:?}"),
            Self::CancelTimer(t) => write!(f, "cancel {t:?}"),
            Self::WhenDurable(t) => write!(f, "{t:?} when durable"),
            Self::Forget(peer) => write!(f, "forget {peer}"),
        }
    }
}

/// What a protocol knows of the world during one step, and where it writes its effects.
///
/// Once a record has been given to [`persist`](Self::persist), every later [`send`](Self::send) and
/// [`emit`](Self::emit), in this step or another, waits until that record is durable. So the plain
/// methods are always safe. Those that end in `_now`, and [`signal`](Self::signal), skip the wait
/// and may overtake: use them for what depends on no record.
pub struct Context<'a, P: Protocol> {
    me: Member,
    now: Time,
    sink: &'a mut dyn FnMut(Effect<P>),
}

impl<'a, P: Protocol> Context<'a, P> {
    /// A context that hands each effect to `sink`. Drivers and unit tests make these.
    pub fn new(me: Member, now: Time, sink: &'a mut dyn FnMut(Effect<P>)) -> Self {
        Self { me, now, sink }
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.me.id
    }

    /// This node in this incarnation.
    pub fn me(&self) -> Member {
        self.me
    }

    /// The time on this node's clock, read after this step's input arrived. It never goes back.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Sends a message, which arrives once and in order unless a [`PeerEvent`] says otherwise.
    /// A node may send to itself.
    pub fn send(&mut self, to: NodeId, message: P::Message) {
        (self.sink)(Effect::Send(to, message));
    }

    /// Like [`send`](Self::send), without waiting for records.
    pub fn send_now(&mut self, to: NodeId, message: P::Message) {
        (self.sink)(Effect::SendNow(to, message));
    }

    /// Sends a message that fits one packet, such as a heartbeat, past the ordered link and the
    /// disk. It may be lost, repeated or late.
    pub fn signal(&mut self, to: NodeId, message: P::Message) {
        (self.sink)(Effect::Signal(to, message));
    }

    /// Tells the local user.
    pub fn emit(&mut self, event: P::Event) {
        (self.sink)(Effect::Emit(event));
    }

    /// Like [`emit`](Self::emit), without waiting for records.
    pub fn emit_now(&mut self, event: P::Event) {
        (self.sink)(Effect::EmitNow(event));
    }

    /// Appends a record and has it synced.
    pub fn persist(&mut self, record: P::Record) {
        (self.sink)(Effect::Persist(record));
    }

    /// Appends a record that nothing waits for. It becomes durable with the next one that is synced.
    pub fn persist_lazily(&mut self, record: P::Record) {
        (self.sink)(Effect::PersistLazily(record));
    }

    /// Like [`persist`](Self::persist), but `records` replace all earlier ones, atomically.
    pub fn compact(&mut self, records: Vec<P::Record>) {
        (self.sink)(Effect::Compact(records));
    }

    /// Sets a timer, in place of any of the same name.
    pub fn set_timer(&mut self, timer: P::Timer, after: Duration) {
        self.set_timer_at(timer, self.now + after);
    }

    /// Like [`set_timer`](Self::set_timer), for a given time.
    pub fn set_timer_at(&mut self, timer: P::Timer, at: Time) {
        (self.sink)(Effect::SetTimer(timer, at));
    }

    /// Cancels a timer, if it is set.
    pub fn cancel_timer(&mut self, timer: P::Timer) {
        (self.sink)(Effect::CancelTimer(timer));
    }

    /// Has `timer` fire once all that was given to [`persist`](Self::persist) so far is durable.
    /// It can't be cancelled.
    pub fn when_durable(&mut self, timer: P::Timer) {
        (self.sink)(Effect::WhenDurable(timer));
    }

    /// Drops the link to a peer, with all that is queued for it. If the peer speaks again it is
    /// [met](PeerEvent::Met) anew, and is itself told of a [gap](PeerEvent::Gap).
    pub fn forget(&mut self, peer: NodeId) {
        (self.sink)(Effect::Forget(peer));
    }

    /// Runs one step of a protocol that is nested in this one. Each of its effects goes through
    /// `lift`, which usually calls [`Effect::lift`].
    #[inline]
    pub fn nest<C: Protocol, R>(
        &mut self,
        mut lift: impl FnMut(Effect<C>) -> Option<Effect<P>>,
        step: impl FnOnce(&mut Context<'_, C>) -> R,
    ) -> R {
        let mut sink = |effect| {
            if let Some(effect) = lift(effect) {
                (self.sink)(effect);
            }
        };
        step(&mut Context { me: self.me, now: self.now, sink: &mut sink })
    }
}

impl<P: Protocol> Debug for Context<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("me", &self.me).field("now", &self.now).finish_non_exhaustive()
    }
}
