//! Mutual exclusion across processes, one textbook algorithm to a file.
//!
//! An [`Algorithm`] decides which *node* is in the critical section of a name. It may assume a fixed
//! set of live nodes, and links that lose nothing and keep order. [`Locks`](crate::Locks) does all
//! the rest, and views make the assumption true.

mod any;
pub mod centralized;
pub mod lamport;
pub mod maekawa;
pub mod naimi_trehel;
mod per_name;
pub mod ricart_agrawala;
pub mod suzuki_kasami;
pub mod token_ring;

use std::fmt::{self, Debug};

use entente_core::{LamportClock, NodeId, Time, Timestamp, View};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::any::{AnyAlgorithm, AnyMessage, UnknownAlgorithm};
pub use self::centralized::Centralized;
pub use self::lamport::Lamport;
pub use self::maekawa::Maekawa;
pub use self::naimi_trehel::NaimiTrehel;
pub use self::ricart_agrawala::RicartAgrawala;
pub use self::suzuki_kasami::SuzukiKasami;
pub use self::token_ring::TokenRing;
use crate::{Mode, Name};

/// One node's part in a mutual exclusion algorithm, for any number of names.
///
/// Each call is about the one name of its [`Step`]. For each name a node has at most one request
/// outstanding, and makes none while it holds the name exclusively. A name that nobody holds or
/// wants must cost no messages, and no memory on any node unless some node has marked it with
/// [`Step::linger`].
pub trait Algorithm {
    /// What nodes send each other about a name.
    type Message: Serialize + DeserializeOwned + Debug;

    /// The algorithm's name as users type it, followed by any option that all nodes must share.
    fn name(&self) -> &'static str;

    /// A new algorithm of that name, if this type can hold it. The locks use it to follow their cluster's settings.
    fn named(_name: &str) -> Option<Self>
    where
        Self: Sized,
    {
        None
    }

    /// Whether it grants modes other than [`Mode::EXCLUSIVE`].
    fn shares(&self) -> bool {
        false
    }

    /// Whether the view's leader, as the *coordinator*, keeps all of its state, and nodes talk to nobody
    /// else. It then outlasts changes of view and can serve clients. In place of [`restore`](Self::restore)
    /// it must implement [`amend`](Self::amend), [`claims`](Self::claims), [`ahead`](Self::ahead) and
    /// [`has_waiters`](Self::has_waiters).
    fn is_coordinated(&self) -> bool {
        false
    }

    /// Forgets everything: a new view begins, in which every name is free.
    fn reset(&mut self);

    /// Notes that `holder`, which may be this node, is in the critical section from an earlier view.
    /// Every node is told of every hold after [`reset`](Self::reset) and before any other call.
    fn restore(&mut self, _holder: NodeId, _mode: Mode, _step: &mut Step<'_, Self::Message>) {}

    /// At a coordinator: `node` holds the name in just these modes, each so many times, and asks for
    /// nothing. It has said so, or it is gone.
    fn amend(&mut self, _node: NodeId, _holds: &[(Mode, u32)], _step: &mut Step<'_, Self::Message>) {}

    /// At a coordinator: in how many modes `node` holds `name`, plus one if it waits for it.
    fn claims(&self, _node: NodeId, _name: &Name) -> usize {
        0
    }

    /// At a coordinator: the nodes that hold `name` and the one whose turn is next, each once.
    fn ahead(&self, _name: &Name) -> Vec<NodeId> {
        Vec::new()
    }

    /// At a coordinator: whether any node waits for `name`.
    fn has_waiters(&self, _name: &Name) -> bool {
        false
    }

    /// Asks to enter. It is answered by [`Step::enter`], now or later.
    fn request(&mut self, ask: Ask, step: &mut Step<'_, Self::Message>);

    /// Says that the outstanding request is no longer needed. The algorithm must still answer it: with
    /// [`Step::withdrawn`], or with [`Step::enter`] as if this had not been called.
    fn withdraw(&mut self, _step: &mut Step<'_, Self::Message>) {}

    /// Leaves the critical section.
    fn release(&mut self, mode: Mode, step: &mut Step<'_, Self::Message>);

    /// Handles a message from a member, which may be this node.
    fn on_message(&mut self, from: NodeId, message: Self::Message, step: &mut Step<'_, Self::Message>);

    /// Discards what this node and others keep for an idle name that was marked with [`Step::linger`]. If
    /// this node is using the name again, it does nothing.
    fn forget(&mut self, _step: &mut Step<'_, Self::Message>) {}

    /// How many names it keeps state for.
    fn names(&self) -> usize;
}

/// What a node asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Ask {
    /// How it wants to hold the name.
    pub mode: Mode,
    /// A higher priority is served sooner, if the algorithm has priorities.
    pub priority: u8,
}

/// What an algorithm told the lock table during a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Signals {
    pub(crate) entered: bool,
    pub(crate) wanted: bool,
    pub(crate) withdrawn: bool,
    pub(crate) lingers: bool,
}

/// The context of one call to an [`Algorithm`]: the name that it is about, the view, and the means to send
/// messages and to enter.
pub struct Step<'a, M> {
    pub(crate) name: &'a Name,
    pub(crate) me: NodeId,
    pub(crate) view: &'a View,
    pub(crate) now: Time,
    pub(crate) caching: bool,
    pub(crate) clock: &'a mut LamportClock,
    pub(crate) signals: &'a mut Signals,
    pub(crate) out: &'a mut dyn FnMut(NodeId, u64, M),
}

impl<'a, M> Step<'a, M> {
    /// The name of the lock.
    pub fn name(&self) -> &'a Name {
        self.name
    }

    /// This node.
    pub fn me(&self) -> NodeId {
        self.me
    }

    /// The members and their leader.
    pub fn view(&self) -> &'a View {
        self.view
    }

    /// The other members, in order of id.
    pub fn others(&self) -> impl Iterator<Item = NodeId> + use<'a, M> {
        let me = self.me;
        self.view.ids().filter(move |id| *id != me)
    }

    /// The member at which the name's token starts. Every member works out the same one, and names are
    /// spread evenly, so a name that nobody uses needs no record of where its token is.
    pub fn home(&self) -> NodeId {
        let members = self.view.members();
        let place = self.name.spread().checked_rem(members.len() as u64);
        place.map_or(self.me, |place| members[place as usize].id)
    }

    /// The time on this node's clock.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Whether nodes cache locks, which means that they stay in the critical section until they are told
    /// that it is [`wanted`](Self::wanted). If they don't, no message need be spent on telling them.
    pub fn caching(&self) -> bool {
        self.caching
    }

    /// A new Lamport timestamp, later than that of everything that this node has heard of.
    pub fn tick(&mut self) -> Timestamp {
        self.clock.tick()
    }

    /// Sends a message about the name to a member. One to this node arrives after this step.
    pub fn send(&mut self, to: NodeId, message: M) {
        (self.out)(to, self.clock.time(), message);
    }

    /// Sends a message to each of the [others](Self::others).
    pub fn broadcast(&mut self, message: M)
    where
        M: Clone,
    {
        self.others().for_each(|to| self.send(to, message.clone()));
    }

    /// Enters the critical section that this node asked for.
    pub fn enter(&mut self) {
        self.signals.entered = true;
    }

    /// Says that another node waits for the critical section that this node is in, or enters in this
    /// step. At any other time it is ignored, so say it again on entering.
    pub fn wanted(&mut self) {
        self.signals.wanted = true;
    }

    /// Ends the outstanding request, which was withdrawn, without entering.
    pub fn withdrawn(&mut self) {
        self.signals.withdrawn = true;
    }

    /// Marks the name as idle but still costing memory, for example because its token is here. Once more
    /// than [`Config::linger`](crate::locks::Config::linger) names are marked, [`Algorithm::forget`] is
    /// called for the oldest.
    pub fn linger(&mut self) {
        self.signals.lingers = true;
    }

    /// Runs the step of a nested algorithm, whose messages `wrap` turns into this one's.
    #[inline]
    pub fn nest<N>(&mut self, wrap: impl Fn(N) -> M, step: impl FnOnce(&mut Step<'_, N>)) {
        let Self { name, me, view, now, caching, .. } = *self;
        let out = &mut |to, time, message| (self.out)(to, time, wrap(message));
        step(&mut Step { name, me, view, now, caching, clock: self.clock, signals: self.signals, out });
    }
}

impl<M> Debug for Step<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("name", self.name).field("me", &self.me).finish_non_exhaustive()
    }
}
