//! A node's locks, with edge chasing beside them.
//!
//! The locks run as they would alone, under any algorithm. This layer notes the waits of explicit
//! owners, sends a probe for one that holds something and has waited for a moment, and ends the wait of
//! a victim. Probes read the lock table when they arrive (`sight.rs`), so holding a lock costs nothing.

mod sight;
#[cfg(all(test, not(entente_loom)))]
mod tests;
mod waits;

use std::collections::VecDeque;
use std::ops::Deref;
use std::time::Duration;

use entente_core::{Context, Effect, Never, NodeId, Protocol, Service, Time, View};
use entente_deadlock::chase::{self, EdgeChasing, Probes, Verdict};
use entente_deadlock::{Deadlock, Victim};
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::locks::{self, Acquire, Ticket};
use serde::{Deserialize, Serialize};

use self::sight::{Sight, Want, Who};
pub(crate) use self::waits::Profile;
use self::waits::{Wait, Waits};

type Locks = entente_mutex_algos::Locks<AnyAlgorithm>;
type Chasing<'a> = EdgeChasing<Sight<'a>, &'a mut Probes<Who, Want>>;
type Cx<'a> = Context<'a, Detector>;

/// How long a wait lasts before it probes. A node can't tell a request that is queued from one whose
/// grant is on the way, and this is what keeps a free lock from costing a probe.
const GRACE: Duration = Duration::from_millis(1);

pub(crate) struct Detector {
    locks: Locks,
    enabled: bool,
    probes: Probes<Who, Want>,
    waits: Waits,
    /// Waits whose grace is running, with its end, in order. The timer is set unless this is empty.
    young: VecDeque<(Time, Ticket)>,
}

#[derive(Debug)]
pub(crate) enum Request {
    Locks(locks::Request),
    /// A request of an explicit owner, which may become a victim.
    Owned(Acquire, Box<Profile>),
}

#[derive(Debug)]
pub(crate) enum Event {
    Locks(locks::Event),
    /// The ticket's wait is over, and its owner still has what it held.
    Deadlock(Ticket, Deadlock),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Locks(<Locks as Protocol>::Message),
    Chase(Box<chase::Message<Who, Want>>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Locks(locks::Timer),
    Chase(chase::Tick),
    Grace,
}

/// What nodes must agree on: with different rules they would accuse different victims.
pub(crate) fn describe(victim: Victim) -> &'static str {
    match victim {
        Victim::Youngest => "youngest",
        Victim::LeastWork => "least work",
        Victim::LowestPriority => "lowest priority",
        _ => "custom",
    }
}

impl Detector {
    /// Unless it is `enabled`, this node's owners count as running whatever they wait for.
    pub(crate) fn new(locks: Locks, victim: Victim, enabled: bool) -> Self {
        Self { locks, enabled, probes: Probes::new(victim), waits: Waits::default(), young: VecDeque::new() }
    }

    /// Steps the locks. Returns the ticket of the last wait that they ended.
    #[inline]
    fn in_locks(
        &mut self,
        cx: &mut Cx<'_>,
        step: impl FnOnce(&mut Locks, &mut Context<'_, Locks>),
    ) -> Option<Ticket> {
        let (mut ended, mut still_waiting) = (None, Vec::new());
        let mut note = |event| {
            if let locks::Event::Granted(ticket, _) | locks::Event::Failed(ticket, _) = event {
                ended = Some(ticket);
                let owner = self.waits.remove(ticket).map(|wait| wait.owner);
                still_waiting.extend(owner.filter(|owner| self.waits.of(*owner).next().is_some()));
            }
            Some(Event::Locks(event))
        };
        let lift =
            |effect: Effect<Locks>| effect.lift(Message::Locks, &mut note, |never| never, Timer::Locks);
        cx.nest(lift, |cx| step(&mut self.locks, cx));
        // A grant to an owner that waits for something else can close a cycle too.
        still_waiting.into_iter().for_each(|owner| self.watch(owner, cx));
        ended
    }

    fn in_chase(
        &mut self,
        cx: &mut Cx<'_>,
        step: impl for<'a> FnOnce(&mut Chasing<'a>, &mut Context<'_, Chasing<'a>>),
    ) {
        let mut verdicts = Vec::new();
        let sight = Sight { node: cx.id(), locks: &self.locks, waits: &self.waits };
        let mut chasing = EdgeChasing::new(&mut self.probes, sight);
        let mut note = |verdict| {
            verdicts.push(verdict);
            None
        };
        cx.nest(
            |effect: Effect<Chasing<'_>>| {
                effect.lift(
                    |message| Message::Chase(Box::new(message)),
                    &mut note,
                    |never| never,
                    Timer::Chase,
                )
            },
            |cx| step(&mut chasing, cx),
        );
        verdicts.into_iter().for_each(|verdict| self.abort(&verdict, cx));
    }

    fn tell_chase(&mut self, request: chase::Request<Who>, cx: &mut Cx<'_>) {
        self.in_chase(cx, |chasing, cx| chasing.on_request(request, cx));
    }

    fn acquire(&mut self, acquire: Acquire, profile: Profile, cx: &mut Cx<'_>) {
        let Acquire { ticket, mode, unless_busy, .. } = acquire;
        let (name, owner) = (acquire.name.clone(), acquire.owner.filter(|_| self.enabled));
        let ended = self.in_locks(cx, |locks, cx| locks.on_request(locks::Request::Acquire(acquire), cx));
        let Some(owner) = owner else { return };
        // One that won't wait ends by itself.
        if ended != Some(ticket) && !unless_busy {
            self.waits.insert(ticket, Wait { owner, name, mode, profile });
        }
        self.watch(owner, cx);
    }

    /// Has `owner` probe after the grace, if it both waits and holds something.
    fn watch(&mut self, owner: u64, cx: &mut Cx<'_>) {
        let Some((ticket, _)) = self.waits.of(owner).next_back() else { return };
        if (Sight { node: cx.id(), locks: &self.locks, waits: &self.waits }).holds(owner) {
            if self.young.is_empty() {
                cx.set_timer(Timer::Grace, GRACE);
            }
            self.young.push_back((cx.now() + GRACE, ticket));
        }
    }

    fn end_grace(&mut self, cx: &mut Cx<'_>) {
        let (now, mut blocked) = (cx.now(), Vec::new());
        while let Some((_, ticket)) =
            self.young.pop_front_if(|(end, ticket)| *end <= now || self.waits.get(*ticket).is_none())
        {
            blocked.extend(self.waits.get(ticket).map(|wait| wait.owner));
        }
        if let Some((end, _)) = self.young.front() {
            cx.set_timer_at(Timer::Grace, *end);
        }
        blocked.dedup();
        for owner in blocked {
            self.tell_chase(chase::Request::Blocked(Who::Owner(cx.id(), owner)), cx);
        }
    }

    fn abort(&mut self, verdict: &Verdict<Who, Want>, cx: &mut Cx<'_>) {
        let ticket = Ticket(verdict.wait);
        let Some((wait, report)) = self.waits.remove(ticket).zip(sight::report(&verdict.deadlock)) else {
            return;
        };
        tracing::warn!(node = %cx.id(), "{report}");
        cx.emit(Event::Deadlock(ticket, report));
        self.in_locks(cx, |locks, cx| locks.on_request(locks::Request::Release(wait.name, ticket), cx));
        self.watch(wait.owner, cx);
    }
}

impl Deref for Detector {
    type Target = Locks;

    fn deref(&self) -> &Locks {
        &self.locks
    }
}

impl Protocol for Detector {
    type Message = Message;
    type Request = Request;
    type Event = Event;
    type Record = Never;
    type Timer = Timer;

    fn start(&mut self, cx: &mut Cx<'_>) {
        self.in_locks(cx, Protocol::start);
    }

    #[inline]
    fn on_request(&mut self, request: Request, cx: &mut Cx<'_>) {
        match request {
            Request::Owned(acquire, profile) => self.acquire(acquire, *profile, cx),
            Request::Locks(request) => {
                let withdrawn = match request {
                    locks::Request::Release(_, ticket) => self.waits.remove(ticket),
                    _ => None,
                };
                self.in_locks(cx, |locks, cx| locks.on_request(request, cx));
                // The grace of its owner's other waits may have been running under this ticket.
                if let Some(wait) = withdrawn {
                    self.watch(wait.owner, cx);
                }
            }
        }
    }

    #[inline]
    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Cx<'_>) {
        match message {
            Message::Locks(message) => _ = self.in_locks(cx, |locks, cx| locks.on_message(from, message, cx)),
            Message::Chase(message) => {
                self.in_chase(cx, |chasing, cx| chasing.on_message(from, *message, cx))
            }
        }
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Cx<'_>) {
        match timer {
            Timer::Locks(timer) => _ = self.in_locks(cx, |locks, cx| locks.on_timer(timer, cx)),
            Timer::Chase(tick) => self.in_chase(cx, |chasing, cx| chasing.on_timer(tick, cx)),
            Timer::Grace => self.end_grace(cx),
        }
    }
}

impl Service for Detector {
    fn resume(&mut self, view: &View, cx: &mut Cx<'_>) {
        self.in_locks(cx, |locks, cx| locks.resume(view, cx));
        self.tell_chase(chase::Request::Members(view.ids().collect()), cx);
    }

    /// With no members there are no witnesses, so nobody is aborted between views.
    fn suspend(&mut self, cx: &mut Cx<'_>) {
        self.in_locks(cx, Service::suspend);
        self.tell_chase(chase::Request::Members(Vec::new()), cx);
    }

    fn lapse(&mut self, cx: &mut Cx<'_>) {
        self.in_locks(cx, Service::lapse);
    }

    #[inline]
    fn needs_new_view(&self) -> bool {
        self.locks.needs_new_view()
    }
}
