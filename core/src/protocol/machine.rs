//! The heart of the driver: it steps a protocol, keeps its timers, and holds effects back until the
//! records before them are durable.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use crate::{Context, Effect, Member, NodeId, PeerEvent, Protocol, Time};

/// What a [`Machine`] can be handed.
pub enum Input<P: Protocol> {
    /// The incarnation begins. This comes first.
    Start,
    /// A request from the local user.
    Request(P::Request),
    /// A message from a peer.
    Message(NodeId, P::Message),
    /// News about a link.
    Peer(NodeId, PeerEvent),
    /// Time has passed: fire every timer that is due.
    Tick,
    /// This many more of the [`Output::Persist`]s and [`Output::Compact`]s are durable.
    Synced(usize),
}

/// What a [`Machine`] asks of the world. Each is to be done at once.
pub enum Output<P: Protocol> {
    /// Send over the ordered link.
    Send(NodeId, P::Message),
    /// Send with best effort.
    Signal(NodeId, P::Message),
    /// Tell the user.
    Event(P::Event),
    /// Append and sync, then say so with [`Input::Synced`].
    Persist(P::Record),
    /// Append.
    PersistLazily(P::Record),
    /// Replace all records and sync, then say so with [`Input::Synced`].
    Compact(Vec<P::Record>),
    /// Drop the link to this peer.
    Forget(NodeId),
}

/// An effect that waits for the disk, or for the present step to end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Deferred<M, E, T> {
    /// A sync that is under way. All that is queued behind it waits.
    Barrier,
    Send(NodeId, M),
    Emit(E),
    Fire(T),
}

/// A protocol with its timers and the effects that wait for its disk.
///
/// It deals in typed messages over ideal links. A model checker runs it as it is; everything else
/// runs it inside a [`Driver`](crate::Driver).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine<P: Protocol> {
    protocol: P,
    me: Member,
    met: BTreeSet<NodeId>,
    timers: Timers<P::Timer>,
    /// Empty, or begins with a barrier.
    held: VecDeque<Deferred<P::Message, P::Event, P::Timer>>,
    /// Messages to this node itself and timers to fire. Empty between inputs.
    ready: VecDeque<Deferred<P::Message, P::Event, P::Timer>>,
}

impl<P: Protocol> Machine<P> {
    /// Wraps a protocol that has been shown its records and is yet to start.
    pub fn new(me: Member, protocol: P) -> Self {
        let timers = Timers { by_name: BTreeMap::new(), by_time: BTreeSet::new() };
        Self { protocol, me, met: BTreeSet::new(), timers, held: VecDeque::new(), ready: VecDeque::new() }
    }

    /// The protocol, to look at.
    pub fn protocol(&self) -> &P {
        &self.protocol
    }

    /// This node in this incarnation.
    pub fn me(&self) -> Member {
        self.me
    }

    /// When the next timer is due.
    pub fn deadline(&self) -> Option<Time> {
        self.timers.by_time.first().map(|(at, _)| *at)
    }

    /// Handles one input, and all that follows from it within this node.
    pub fn step(&mut self, now: Time, input: Input<P>, out: &mut impl FnMut(Output<P>)) {
        match input {
            Input::Start => self.run(now, out, |protocol, cx| protocol.start(cx)),
            Input::Request(request) => self.run(now, out, |protocol, cx| protocol.on_request(request, cx)),
            Input::Message(from, message) => {
                self.run(now, out, |protocol, cx| protocol.on_message(from, message, cx));
            }
            Input::Peer(peer, event) => {
                if matches!(event, PeerEvent::Met(_)) && !self.met.insert(peer) {
                    // These were meant for the peer's last incarnation.
                    self.held.retain(|step| !matches!(step, Deferred::Send(to, _) if *to == peer));
                }
                if event == PeerEvent::Gone {
                    self.met.remove(&peer);
                    self.held.retain(|step| !matches!(step, Deferred::Send(to, _) if *to == peer));
                }
                self.run(now, out, |protocol, cx| protocol.on_peer(peer, event, cx));
            }
            Input::Tick => {
                while let Some(timer) = self.timers.pop_due(now) {
                    self.run(now, out, |protocol, cx| protocol.on_timer(timer, cx));
                    self.settle(now, out);
                }
            }
            Input::Synced(mut syncs) => {
                while syncs > 0 || !matches!(self.held.front(), Some(Deferred::Barrier)) {
                    match self.held.pop_front() {
                        Some(Deferred::Barrier) => syncs -= 1,
                        Some(step) => release(self.me.id, step, &mut self.ready, out),
                        None => break,
                    }
                }
            }
        }
        self.settle(now, out);
    }

    #[inline]
    fn settle(&mut self, now: Time, out: &mut impl FnMut(Output<P>)) {
        while let Some(step) = self.ready.pop_front() {
            self.run(now, out, |protocol, cx| match step {
                Deferred::Send(me, message) => protocol.on_message(me, message, cx),
                Deferred::Fire(timer) => protocol.on_timer(timer, cx),
                Deferred::Barrier | Deferred::Emit(_) => unreachable!("`release` doesn't queue these"),
            });
        }
    }

    fn run(
        &mut self,
        now: Time,
        out: &mut impl FnMut(Output<P>),
        call: impl FnOnce(&mut P, &mut Context<'_, P>),
    ) {
        let Self { protocol, me, met, timers, held, ready } = self;
        let mut sink = |effect| {
            let (step, waits) = match effect {
                Effect::Send(to, message) => (Deferred::Send(to, message), true),
                Effect::SendNow(to, message) => (Deferred::Send(to, message), false),
                Effect::Signal(to, message) if to == me.id => (Deferred::Send(to, message), false),
                Effect::Signal(to, message) => return out(Output::Signal(to, message)),
                Effect::Emit(event) => (Deferred::Emit(event), true),
                Effect::EmitNow(event) => return out(Output::Event(event)),
                Effect::WhenDurable(timer) => (Deferred::Fire(timer), true),
                Effect::Persist(record) => {
                    held.push_back(Deferred::Barrier);
                    return out(Output::Persist(record));
                }
                Effect::Compact(records) => {
                    held.push_back(Deferred::Barrier);
                    return out(Output::Compact(records));
                }
                Effect::PersistLazily(record) => return out(Output::PersistLazily(record)),
                Effect::SetTimer(timer, at) => return timers.set(timer, at),
                Effect::CancelTimer(timer) => return timers.cancel(timer),
                Effect::Forget(peer) => {
                    met.remove(&peer);
                    held.retain(|step| !matches!(step, Deferred::Send(to, _) if *to == peer));
                    return out(Output::Forget(peer));
                }
            };
            if waits && !held.is_empty() { held.push_back(step) } else { release(me.id, step, ready, out) }
        };
        call(protocol, &mut Context::new(*me, now, &mut sink));
    }
}

type DeferredOf<P> = Deferred<<P as Protocol>::Message, <P as Protocol>::Event, <P as Protocol>::Timer>;

#[inline]
fn release<P: Protocol>(
    me: NodeId,
    step: DeferredOf<P>,
    ready: &mut VecDeque<DeferredOf<P>>,
    out: &mut impl FnMut(Output<P>),
) {
    match step {
        Deferred::Send(to, message) if to != me => out(Output::Send(to, message)),
        Deferred::Emit(event) => out(Output::Event(event)),
        Deferred::Send(..) | Deferred::Fire(_) => ready.push_back(step),
        Deferred::Barrier => {}
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Timers<T> {
    by_name: BTreeMap<T, Time>,
    by_time: BTreeSet<(Time, T)>,
}

impl<T: Clone + Ord> Timers<T> {
    fn set(&mut self, timer: T, at: Time) {
        if let Some(was) = self.by_name.insert(timer.clone(), at) {
            self.by_time.remove(&(was, timer.clone()));
        }
        self.by_time.insert((at, timer));
    }

    fn cancel(&mut self, timer: T) {
        if let Some(was) = self.by_name.remove(&timer) {
            self.by_time.remove(&(was, timer));
        }
    }

    fn pop_due(&mut self, now: Time) -> Option<T> {
        if self.by_time.first()?.0 > now {
            return None;
        }
        let (_, timer) = self.by_time.pop_first()?;
        self.by_name.remove(&timer);
        Some(timer)
    }
}

impl<P: Protocol> fmt::Debug for Input<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start => f.write_str("start"),
            Self::Request(_) => f.write_str("request"),
            Self::Message(from, message) => write!(f, "{message:?} from {from}"),
            Self::Peer(peer, event) => write!(f, "{event:?} at {peer}"),
            Self::Tick => f.write_str("tick"),
            Self::Synced(syncs) => write!(f, "synced {syncs}"),
        }
    }
}

impl<P: Protocol> fmt::Debug for Output<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send(to, message) => write!(f, "send {message:?} to {to}"),
            Self::Signal(to, message) => write!(f, "signal {message:?} to {to}"),
            Self::Event(_) => f.write_str("event"),
            Self::Forget(peer) => write!(f, "forget {peer}"),
            Self::Persist(_) | Self::PersistLazily(_) | Self::Compact(_) => f.write_str("persist"),
        }
    }
}
