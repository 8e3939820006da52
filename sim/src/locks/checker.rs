//! The promises about locks and leaders, judged from outside and in true time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::{FencingToken, NodeId, Time, View};
use entente_election::views::Event as ViewEvent;
use entente_mutex_algos::locks::{Event as LockEvent, Request, Ticket};
use entente_mutex_algos::{Mode, Name};

use super::Event;
use crate::{Happening, Violation, demand};

/// Keeps the guards that users would hold, and checks that:
///
/// - the guards of a name that are valid at one moment fit together, and at most one leader's is;
/// - the tokens of a name's exclusive grants rise, and so do those of leaders;
/// - no guard is handed out without a lease, and none comes back to life;
/// - no two views share an epoch.
///
/// A guard counts as valid until its lease ends, even if its process has crashed: the work that it
/// covered may still be on its way. Validity only ever begins with an event, so checking at each
/// event is checking at every moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Checker {
    /// For each node with a lease, the true time at which it ends.
    leases: BTreeMap<NodeId, Duration>,
    waiting: BTreeMap<(NodeId, Ticket), (Name, Mode)>,
    guards: Vec<Guard>,
    /// By name, or `None` for leaders.
    last_tokens: BTreeMap<Option<Name>, FencingToken>,
    views: BTreeMap<u64, View>,
    blank: BTreeSet<NodeId>,
    tally: Tally,
}

/// How much happened in a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tally {
    /// Grants of locks.
    pub grants: u64,
    /// Terms of leaders.
    pub terms: u64,
    /// Leases that ended.
    pub lapses: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Guard {
    node: NodeId,
    /// `None` for the leader's.
    lock: Option<(Name, Ticket)>,
    mode: Mode,
    token: FencingToken,
    /// Once its process has crashed: when its lease ends.
    orphaned: Option<Duration>,
}

impl Guard {
    fn name(&self) -> Option<&Name> {
        self.lock.as_ref().map(|(name, _)| name)
    }
}

impl Checker {
    /// How much it has seen.
    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// The nodes that have been wiped and have been in no view since.
    pub fn blank(&self) -> &BTreeSet<NodeId> {
        &self.blank
    }

    /// The tickets that wait.
    pub fn waiting(&self) -> impl Iterator<Item = (NodeId, Ticket, &Name)> {
        self.waiting.iter().map(|((node, ticket), (name, _))| (*node, *ticket, name))
    }

    /// The token of the ticket's guard, if that is valid at the true time `now`.
    pub fn token(&self, node: NodeId, ticket: Ticket, now: Duration) -> Option<FencingToken> {
        let is_it =
            |guard: &&Guard| guard.node == node && guard.lock.as_ref().is_some_and(|lock| lock.1 == ticket);
        self.guards
            .iter()
            .find(is_it)
            .filter(|it| it.orphaned.is_none() && self.is_valid(it, now))
            .map(|it| it.token)
    }

    /// The running node whose leader's guard is valid at the true time `now`, and its token.
    pub fn leader(&self, now: Duration) -> Option<(NodeId, FencingToken)> {
        let leads = |it: &&Guard| it.lock.is_none() && it.orphaned.is_none() && self.is_valid(it, now);
        self.guards.iter().find(leads).map(|guard| (guard.node, guard.token))
    }

    fn is_valid(&self, guard: &Guard, now: Duration) -> bool {
        guard.orphaned.or_else(|| self.leases.get(&guard.node).copied()).is_some_and(|end| now < end)
    }

    /// Notes a request that is about to be made of `node`.
    pub fn request(&mut self, node: NodeId, request: &Request) {
        match request {
            Request::Acquire(it) => drop(self.waiting.insert((node, it.ticket), (it.name.clone(), it.mode))),
            Request::Release(name, ticket) => {
                self.waiting.remove(&(node, *ticket));
                self.end(node, |guard| {
                    guard.lock.as_ref().is_some_and(|it| (&it.0, it.1) == (name, *ticket))
                });
            }
            _ => {}
        }
    }

    fn end(&mut self, node: NodeId, which: impl Fn(&Guard) -> bool) {
        self.guards.retain(|guard| guard.node != node || guard.orphaned.is_some() || !which(guard));
    }

    /// Judges what happened at `node` at the true time `now`. `true_time` reads that node's clock.
    pub fn observe(
        &mut self,
        now: Duration,
        node: NodeId,
        happening: &Happening<Event>,
        true_time: impl FnOnce(Time) -> Duration,
    ) -> Result<(), Violation> {
        match happening {
            Happening::Crashed => {
                let end = self.leases.remove(&node).unwrap_or_default();
                for guard in self.guards.iter_mut().filter(|guard| guard.node == node) {
                    guard.orphaned.get_or_insert(end);
                }
                self.waiting.retain(|(at, _), _| *at != node);
            }
            Happening::Wiped => drop(self.blank.insert(node)),
            Happening::Event(ViewEvent::Leased(until)) => {
                let before = self.leases.insert(node, true_time(*until));
                demand!(before.is_none_or(|end| now < end), "node {node} renewed a lease that had ended");
            }
            Happening::Event(ViewEvent::Lapsed) => {
                self.tally.lapses += 1;
                self.leases.remove(&node);
                self.end(node, |_| true);
            }
            Happening::Event(ViewEvent::Started(view)) => {
                self.blank.remove(&node);
                let first = self.views.entry(view.epoch()).or_insert_with(|| view.clone());
                demand!(first == view, "two views share an epoch: {first:?} and {view:?}");
            }
            Happening::Event(ViewEvent::Leader(leader)) => {
                self.end(node, |guard| guard.lock.is_none());
                if let Some(leader) = leader.filter(|leader| leader.id == node) {
                    self.tally.terms += 1;
                    let (mode, token) = (Mode::EXCLUSIVE, leader.token);
                    self.admit(now, Guard { node, lock: None, mode, token, orphaned: None })?;
                }
            }
            Happening::Event(ViewEvent::Service(LockEvent::Granted(ticket, token))) => {
                self.tally.grants += 1;
                let Some((name, mode)) = self.waiting.remove(&(node, *ticket)) else {
                    return Err(Violation::new(format!(
                        "node {node} granted {ticket:?}, which wasn't waiting"
                    )));
                };
                self.admit(
                    now,
                    Guard { node, lock: Some((name, *ticket)), mode, token: *token, orphaned: None },
                )?;
            }
            Happening::Event(ViewEvent::Service(LockEvent::Failed(ticket, why))) => {
                let waited = self.waiting.remove(&(node, *ticket)).is_some();
                demand!(waited, "node {node} failed {ticket:?} with {why:?}, though it wasn't waiting");
            }
            _ => {}
        }
        Ok(())
    }

    fn admit(&mut self, now: Duration, new: Guard) -> Result<(), Violation> {
        demand!(self.is_valid(&new, now), "granted without a lease: {new:?}");
        self.guards.retain(|guard| guard.orphaned.is_none_or(|end| now < end));
        let rivals = || self.guards.iter().filter(|old| old.name() == new.name() && self.is_valid(old, now));
        let fit = Mode::fit(rivals().chain([&new]).map(|guard| guard.mode));
        demand!(fit, "two holders at once: {new:?} beside {:?}", rivals().collect::<Vec<_>>());
        let last = self.last_tokens.get(&new.name().cloned());
        demand!(last < Some(&new.token), "the token did not rise: {new:?} after {last:?}");
        if new.mode.is_exclusive() {
            self.last_tokens.insert(new.name().cloned(), new.token);
        }
        self.guards.push(new);
        Ok(())
    }
}
