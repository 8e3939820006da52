//! Turns a node's many tickets for a name into one request at a time to the algorithm, and grants them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use entente_core::{LamportClock, NodeId, View};

use super::entry::{Entry, Holder, Waiter};
use super::idle::IdleNames;
use super::tokens::Allowance;
use super::usage::Usage;
use super::{
    Acquire, Announcement, Config, Cx, Event, Failure, MAX_WAITERS, Message, Ticket, Timer, try_lock,
};
use crate::algorithms::{Ask, Signals, Step};
use crate::mode::Load;
use crate::{Algorithm, Mode, Name};

/// The state that all names share. Most of its methods work on the entry of one name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Table<A> {
    pub(super) algorithm: A,
    pub(super) config: Config,
    pub(super) clock: LamportClock,
    pub(super) view: Option<View>,
    /// Whether there is a view, and the algorithm's state has been rebuilt in it.
    pub(super) running: bool,
    /// Whether it runs inside views under a coordinator, which is then the only node that it relies on.
    pub(super) coordinated: bool,
    pub(super) allowance: Allowance,
    /// At a client: whether its cluster runs an algorithm that serves no clients.
    pub(super) unsupported: bool,
    pub(super) usage: Usage,
    /// While this node makes its report: the first name that is not in it yet.
    pub(super) unreported: Option<Name>,
    /// Holds that this node reported in the present view and released before recovery ended. The algorithm
    /// is told of those releases once it runs.
    pub(super) released_in_recovery: Vec<(Name, Mode)>,
    /// The names whose announcements have changed since this node's report began. They are sent once it runs.
    pub(super) announced_in_recovery: BTreeSet<Name>,
    /// Names that have been cached, oldest first. Some may have been used or given up since.
    pub(super) cached: VecDeque<Name>,
    pub(super) idle: IdleNames,
    /// The names that each explicit owner holds or waits for, with their tickets.
    pub(super) owned: BTreeMap<(u64, Name), Ticket>,
}

impl<A: Algorithm> Table<A> {
    pub(super) fn new(algorithm: A, config: Config) -> Self {
        Self {
            algorithm,
            config,
            clock: LamportClock::new(NodeId(0)),
            view: None,
            running: false,
            coordinated: false,
            allowance: Allowance::default(),
            unsupported: false,
            usage: Usage::default(),
            unreported: None,
            released_in_recovery: Vec::new(),
            announced_in_recovery: BTreeSet::new(),
            cached: VecDeque::new(),
            idle: IdleNames::default(),
            owned: BTreeMap::new(),
        }
    }

    /// Stops granting and drops the cache: after a report, others know only of the holds that were in it.
    pub(super) fn stop(&mut self) {
        self.running = false;
        self.released_in_recovery.clear();
        self.announced_in_recovery.clear();
        self.usage.forget_withdrawals();
        self.cached.clear();
        self.idle = IdleNames::default();
    }

    /// Sends a message to the view's leader.
    pub(super) fn tell_coordinator(&self, message: Message<A::Message>, cx: &mut Cx<'_, A>) {
        if let Some(view) = &self.view {
            cx.send(view.leader(), message);
        }
    }

    /// The nodes that between them know every wait and every announcement: the coordinator, or all the members.
    pub(super) fn keepers(&self) -> impl Iterator<Item = NodeId> {
        self.view.iter().flat_map(|view| {
            let members = (!self.coordinated).then(|| view.ids());
            self.coordinated.then(|| view.leader()).into_iter().chain(members.into_iter().flatten())
        })
    }

    #[inline]
    pub(super) fn acquire(&mut self, acquire: Acquire, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        let Acquire { name, ticket, mode, owner, priority, timeout, unless_busy, announce } = acquire;
        let refusal = if self.unsupported || (!mode.is_exclusive() && !self.algorithm.shares()) {
            Some(Failure::Unsupported)
        } else if owner.is_some_and(|owner| self.owned.contains_key(&(owner, name.clone()))) {
            Some(Failure::AlreadyHeld)
        } else if unless_busy && self.is_in_use_here(ticket, mode, entry) {
            Some(Failure::Busy)
        } else if entry.waiters.len() >= MAX_WAITERS {
            Some(Failure::TooManyWaiters)
        } else {
            (!self.usage.add(cx.id(), &name, announce.as_deref())).then_some(Failure::SessionFull)
        };
        if let Some(failure) = refusal {
            return cx.emit(Event::Failed(ticket, failure));
        }
        self.owned.extend(owner.map(|owner| ((owner, name.clone()), ticket)));
        let query = unless_busy.then_some((0, Load::NONE));
        if entry.waiters.capacity() == 0 {
            entry.waiters.reserve_exact(1);
            entry.holders.reserve_exact(1);
        }
        let (since, has_timers, timed_out) = (cx.now(), false, false);
        let waiter = Waiter {
            ticket,
            owner,
            mode,
            priority,
            since,
            announce,
            has_timers,
            unless_busy,
            timed_out,
            query,
        };
        entry.waiters.push_back(waiter);
        self.advance(&name, entry, cx);

        // Timers are set only now, so that a grant from the cache pays for none.
        let Some(waiter) = entry.waiters.back_mut().filter(|waiter| waiter.ticket == ticket) else { return };
        waiter.has_timers = timeout.is_some() || unless_busy;
        if unless_busy {
            cx.set_timer(Timer::Query(ticket, name.clone()), try_lock::query_delay(0));
        }
        if let Some(timeout) = timeout {
            cx.set_timer(Timer::Timeout(ticket, name), timeout);
        }
    }

    /// Whether this node's own tickets stand in the way of `ticket`. Between views only holders do, since
    /// everyone waits then, even for a free name.
    pub(super) fn is_in_use_here(&self, ticket: Ticket, mode: Mode, entry: &Entry) -> bool {
        !entry.load(if self.running { ticket } else { Ticket(0) }).with(mode, 1).fits()
    }

    #[inline]
    pub(super) fn release(&mut self, name: &Name, ticket: Ticket, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        if let Some(holder) = entry.take_holder(ticket) {
            self.end_hold(name, &holder);
            if holder.announce.is_some() {
                self.retract(name, holder.token, cx);
            }
            if self.running {
                self.put_back(name, holder.mode, entry, cx);
            } else if self.view.is_some() && self.unreported.as_ref().is_none_or(|first| name < first) {
                self.released_in_recovery.push((name.clone(), holder.mode));
            }
        } else if let Some(waiter) = entry.take_waiter(ticket) {
            self.end_wait(name, &waiter, cx);
        }
        self.advance(name, entry, cx);
    }

    pub(super) fn fail(
        &mut self,
        name: &Name,
        ticket: Ticket,
        why: Failure,
        entry: &mut Entry,
        cx: &mut Cx<'_, A>,
    ) {
        if let Some(waiter) = entry.take_waiter(ticket) {
            self.end_wait(name, &waiter, cx);
            cx.emit(Event::Failed(ticket, why));
            self.advance(name, entry, cx);
        }
    }

    fn end_wait(&mut self, name: &Name, waiter: &Waiter, cx: &mut Cx<'_, A>) {
        self.remove_owned(waiter.owner, name);
        self.usage.remove(name, waiter.announce.as_deref());
        cancel_timers(name, waiter, cx);
    }

    #[inline]
    pub(super) fn end_hold(&mut self, name: &Name, holder: &Holder) {
        self.remove_owned(holder.owner, name);
        self.usage.remove(name, holder.announce.as_deref());
    }

    #[inline]
    fn remove_owned(&mut self, owner: Option<u64>, name: &Name) {
        if let Some(owner) = owner {
            self.owned.remove(&(owner, name.clone()));
        }
    }

    /// Deals with a critical section that no ticket uses any more. An exclusive one is kept for `advance`
    /// to reuse, cache or release. Any other is released at once.
    #[inline]
    pub(super) fn put_back(&mut self, name: &Name, mode: Mode, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        if mode.is_exclusive() {
            entry.spare = true;
        } else {
            self.call(name, entry, cx, |algorithm, step| algorithm.release(mode, step));
        }
    }

    /// The key of a topic is fetched each time, so that its token shows when its holder came.
    #[inline]
    pub(super) fn caches(&self, name: &Name) -> bool {
        self.config.cache > 0 && !name.is_in_topic()
    }

    /// Takes every step that the entry's state allows: it grants, caches or releases an unused critical
    /// section, and makes or withdraws the request to the algorithm.
    pub(super) fn advance(&mut self, name: &Name, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        while self.running {
            let next =
                entry.waiters.front().map(|waiter| Ask { mode: waiter.mode, priority: waiter.priority });
            if entry.spare {
                let caching = self.caches(name);
                if caching && next.is_none() && !entry.wanted {
                    if !std::mem::replace(&mut entry.in_cache_queue, true) {
                        self.cached.push_back(name.clone());
                    }
                    return;
                }
                let may_keep = caching && (!entry.wanted || entry.passed_over < self.config.pass_over);
                if may_keep && self.grant(name, Mode::EXCLUSIVE, entry, cx) {
                    entry.spare = false;
                    entry.passed_over += u32::from(entry.wanted);
                    return;
                }
                self.give_up(name, entry, cx);
                continue;
            }
            match (&mut entry.asked, next) {
                (None, Some(ask)) if entry.holders.front().is_none_or(|it| !it.mode.is_exclusive()) => {
                    entry.asked = Some((ask.mode, false));
                    self.call(name, entry, cx, |algorithm, step| algorithm.request(ask, step));
                }
                (Some((mode, withdrawn @ false)), _) if next.is_none_or(|ask| ask.mode != *mode) => {
                    *withdrawn = true;
                    self.usage.begin_withdrawal(name);
                    self.call(name, entry, cx, |algorithm, step| algorithm.withdraw(step));
                }
                _ => return,
            }
        }
    }

    /// Releases the exclusive critical section that no ticket uses, so that other nodes can enter.
    fn give_up(&mut self, name: &Name, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        (entry.spare, entry.wanted, entry.passed_over) = (false, false, 0);
        self.call(name, entry, cx, |algorithm, step| algorithm.release(Mode::EXCLUSIVE, step));
    }

    pub(super) fn evict(&mut self, name: &Name, entry: &mut Entry, cx: &mut Cx<'_, A>) {
        entry.in_cache_queue = false;
        if entry.spare {
            self.give_up(name, entry, cx);
        }
    }

    /// Grants the critical section to the first waiter if that waits for this `mode`, and returns whether
    /// it did.
    #[inline]
    fn grant(&mut self, name: &Name, mode: Mode, entry: &mut Entry, cx: &mut Cx<'_, A>) -> bool {
        if entry.waiters.front().is_none_or(|waiter| waiter.mode != mode) {
            return false;
        }
        let Some(token) = self.next_token() else { return false };
        let Some(waiter) = entry.waiters.pop_front() else { return false };
        cancel_timers(name, &waiter, cx);
        let Waiter { ticket, owner, announce, .. } = waiter;
        if let Some(text) = &announce {
            self.announce(name, Announcement { node: cx.id(), token, text: text.clone() }, cx);
        }
        entry.holders.push_back(Holder { ticket, owner, mode, token, since: cx.now(), announce });
        cx.emit(Event::Granted(ticket, token));
        true
    }

    pub(super) fn broadcast(&self, cx: &mut Cx<'_, A>, message: impl Fn() -> Message<A::Message>) {
        self.view.iter().flat_map(View::ids).for_each(|member| cx.send(member, message()));
    }

    /// Runs one step of the algorithm, and takes note of what it signals.
    pub(super) fn call(
        &mut self,
        name: &Name,
        entry: &mut Entry,
        cx: &mut Cx<'_, A>,
        call: impl FnOnce(&mut A, &mut Step<'_, A::Message>),
    ) {
        let signals = self.step(name, Message::Algorithm, cx, call);
        if signals.lingers {
            self.idle.add(name);
        }

        if let Some((mode, was_withdrawn)) = entry.asked.take_if(|_| signals.entered || signals.withdrawn) {
            if was_withdrawn {
                self.usage.end_withdrawal(name);
            }
            // If its waiter has gone meanwhile, the lock goes to the next waiter, here or elsewhere.
            if signals.entered && !self.grant(name, mode, entry, cx) {
                self.put_back(name, mode, entry, cx);
            }
        }
        entry.wanted |= signals.wanted && (entry.spare || entry.is_held_exclusively());
    }

    /// Runs one step of the algorithm, whose messages `wrap` puts together with their name and time.
    #[inline]
    pub(super) fn step(
        &mut self,
        name: &Name,
        wrap: impl Fn(Name, u64, A::Message) -> Message<A::Message>,
        cx: &mut Cx<'_, A>,
        call: impl FnOnce(&mut A, &mut Step<'_, A::Message>),
    ) -> Signals {
        let (me, now, caching, mut signals) = (cx.id(), cx.now(), self.config.cache > 0, Signals::default());
        if let Some(view) = &self.view {
            let out = &mut |to, time, message| cx.send(to, wrap(name.clone(), time, message));
            let (clock, signals) = (&mut self.clock, &mut signals);
            call(&mut self.algorithm, &mut Step { name, me, view, now, caching, clock, signals, out });
        }
        signals
    }
}

#[inline]
fn cancel_timers<A: Algorithm>(name: &Name, waiter: &Waiter, cx: &mut Cx<'_, A>) {
    if waiter.has_timers {
        cx.cancel_timer(Timer::Timeout(waiter.ticket, name.clone()));
    }
    if waiter.has_timers && waiter.query.is_some() {
        cx.cancel_timer(Timer::Query(waiter.ticket, name.clone()));
    }
}
