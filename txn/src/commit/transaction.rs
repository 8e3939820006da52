//! A transaction across sites, as its caller holds it.

use std::any::Any;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use entente_core::NodeId;
use entente_core::internal::measure::Stopwatch;

use super::deadlocks::Link;
use super::message::Reply;
use super::on::{On, StoreBranches};
use super::outcome::Site;
use super::outside_calls::OutsideCalls;
use super::participant::{Nesting, Part};
use super::protocol::{Call, Request, SiteWork};
use super::service::Service;
use super::waiting_call::WaitingCall;
use crate::error::record_commit;
use crate::kv::enclosing::{ByHand, blocking};
use crate::kv::retry::{Caller, Retryable};
use crate::limits::{self, MAX_NESTING};
use crate::store::branches::StoreSteps;
use crate::{Attempt, Error, Nested, TransactionId};

/// A transaction over any nodes' stores and any outside participants. Dropping it aborts it.
#[must_use = "a transaction that is dropped aborts"]
pub struct Transaction {
    stores: StoreBranches,
    /// Its work at each outside participant, by name.
    parts: Vec<(String, Box<dyn Part>)>,
    /// Whether the protocol has been asked to commit it.
    committing: bool,
    pub(crate) wall_age: TransactionId,
    /// What ties it to its owner of cluster locks, if it has one.
    owner: Option<Link>,
    by_hand: Option<ByHand>,
}

impl Transaction {
    pub(super) fn new(
        service: Arc<Service>,
        attempt: Attempt,
        wall_age: TransactionId,
        owner: Option<Link>,
    ) -> Self {
        let stores = StoreBranches::new(service, attempt);
        Self { stores, parts: Vec::new(), committing: false, wall_age, owner, by_hand: None }
    }

    /// Marks it as one that its user commits and retries.
    pub(super) fn by_hand(mut self) -> Self {
        self.by_hand = Some(ByHand::new(self.id()));
        self
    }

    /// Its id, by which its [outcome](super::Coordinator::outcome) can be asked.
    pub fn id(&self) -> TransactionId {
        self.stores.attempt.id
    }

    /// Ends it if one call takes this long: with [`Error::TimedOut`], or with [`Error::Unknown`] if it is too
    /// late to call off the commit. A node that doesn't answer ends it in any case.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.stores.timeout = timeout;
    }

    /// Its part on the store of `node`, to read and write.
    pub fn on(&mut self, node: impl Into<NodeId>) -> On<'_> {
        self.by_hand.iter().for_each(ByHand::touch);
        On::new(&mut self.stores, node.into())
    }

    /// Makes the [participant](super::Participant) called `name` take part, with whatever work you do there
    /// under this transaction's [id](Self::id). Such work can't be undone in part, so within a
    /// [nested](Self::nested) transaction this fails, and aborts the whole.
    pub fn enlist(&mut self, name: &str) -> Result<(), Error> {
        let begin = self.enlister(name);
        self.part(name, |_| begin()).map(drop)
    }

    /// A function that makes this transaction's part at a participant that keeps its own work.
    pub(super) fn enlister<'a>(&self, name: &'a str) -> impl FnOnce() -> Enlisted + use<'a> {
        let (outside, id) = (self.stores.service.outside.clone(), self.id());
        move || Enlisted { outside: Some(outside), name: name.to_owned(), id }
    }

    /// Like [`enlist`](Self::enlist), for a participant whose work is kept in the transaction until it
    /// commits. `begin` is called the first time.
    pub fn part<P: Part>(&mut self, name: &str, begin: impl FnOnce(Attempt) -> P) -> Result<&mut P, Error> {
        self.stores.check()?;
        let at = self.parts.iter().position(|(known, _)| known == name).unwrap_or(self.parts.len());
        if at == self.parts.len() {
            if !self.stores.service.outside.is_registered(name) {
                return Err(Error::Invalid(format!("no participant called {name:?} is registered")));
            }
            let mut part = begin(self.stores.attempt);
            // If the part can't nest, it is dropped, which sends the participant an abort. That could arrive
            // late and undo work from a second call of this method, so the whole transaction fails.
            let nested = (0..self.stores.depth).try_for_each(|_| part.nest(Nesting::Begin));
            nested.inspect_err(|error| self.stores.failure = Some(error.clone()))?;
            self.parts.push((name.to_owned(), Box::new(part)));
        }
        let part: &mut dyn Any = &mut *self.parts[at].1;
        part.downcast_mut()
            .ok_or_else(|| Error::Invalid(format!("{name:?} takes part in another way already")))
    }

    /// Begins a child, which can abort alone, and commits only into this transaction.
    pub fn nested(&mut self) -> Result<Nested<'_, Self>, Error> {
        self.stores.check()?;
        limits::check("the depth of nesting", self.stores.depth + 1, MAX_NESTING)?;
        for at in 0..self.parts.len() {
            if let Err(error) = self.parts[at].1.nest(Nesting::Begin) {
                self.parts[..at].iter_mut().try_for_each(|(_, part)| part.nest(Nesting::Abort))?;
                return Err(error);
            }
        }
        self.stores.depth += 1;
        Ok(Nested::new(self, Self::end_nested))
    }

    fn end_nested(&mut self, commit: bool) -> Result<(), Error> {
        let step = if commit { Nesting::Commit } else { Nesting::Abort };
        self.stores.end_nested(step);
        if let Err(error) = self.parts.iter_mut().try_for_each(|(_, part)| part.nest(step)) {
            self.stores.failure.get_or_insert(error);
        }
        self.stores.check()
    }

    fn failure(&self) -> Option<Error> {
        self.stores.failure.clone().or_else(|| self.parts.iter().find_map(|(_, part)| part.failure()))
    }

    /// Commits it everywhere or nowhere. Any error but [`Error::Unknown`] says that it has aborted.
    pub fn commit(self) -> Result<(), Error> {
        blocking(self.commit_async())
    }

    /// [`commit`](Self::commit) as a future. The commit starts with this call, and finishes even if the
    /// future is dropped.
    pub fn commit_async(mut self) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let (id, service, stopwatch) = (self.id(), self.stores.service.clone(), Stopwatch::start());
        let unfinished =
            || (self.stores.depth > 0).then(|| Error::invalid("a nested transaction is still open"));
        let answer = match self.failure().or_else(unfinished) {
            Some(error) => Err(error),
            None => {
                let mut sites = self.stores.take_work();
                for (name, part) in mem::take(&mut self.parts) {
                    let site = Site::Outside(name.clone());
                    sites.push(SiteWork { site, writes: part.has_writes(), steps: Vec::new() });
                    part.seal();
                    service.outside.seal(id, name);
                }
                self.committing = true;
                let answer = service.ask(id, Request::Commit { id, sites, timeout: self.stores.timeout });
                answer.inspect_err(|_| service.outside.abort_sealed())
            }
        };
        let (owner, may_hang) = (self.owner.take(), self.stores.timeout.is_none());
        let outcome = async move {
            let (_owner, mut answer, mut waiting) = (owner, answer?, WaitingCall::default());
            let answered = poll_fn(|cx| {
                let polled = Pin::new(&mut answer).poll(cx);
                if polled.is_pending() && may_hang {
                    waiting.poll(cx, &service, id);
                }
                polled
            });
            let Some((reply, time)) = answered.await else {
                return Err(service.why_unanswered(id));
            };
            service.runner.resumed();
            service.store.observe(time);
            match reply {
                Reply::Committed => Ok(()),
                Reply::Failed(failure) => Err(service.store.explain(failure.into())),
                Reply::Unknown(cause) => Err(Error::Unknown { id, cause }),
                other => Err(Error::Unknown { id, cause: format!("the answer was {other:?}") }),
            }
        };
        async move { record_commit("entente_commit_seconds", stopwatch, outcome.await) }
    }

    /// Undoes it.
    pub fn abort(self) {}
}

impl Retryable for Transaction {
    const PAUSE: Duration = Duration::from_micros(8);

    fn attempt(&self) -> Attempt {
        self.stores.attempt
    }

    fn other_age(&self) -> Option<TransactionId> {
        Some(self.wall_age)
    }

    fn ended_by(&self) -> Option<Error> {
        self.failure()
    }

    fn finish(self, _: Caller) -> impl Future<Output = Result<(), Error>> + Send {
        self.commit_async()
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.committing {
            self.stores.service.abort(self.id());
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&self.id()).finish()
    }
}

/// The part of a participant that keeps its own work, and so must be told of an abort.
pub(super) struct Enlisted {
    outside: Option<Arc<OutsideCalls>>,
    name: String,
    id: TransactionId,
}

impl Enlisted {
    /// Keeps its drop from sending an abort, since the protocol now does that if it is needed.
    pub(super) fn disarm(&mut self) {
        self.outside = None;
    }
}

impl Part for Enlisted {
    fn seal(mut self: Box<Self>) {
        self.disarm();
    }
}

impl Drop for Enlisted {
    fn drop(&mut self) {
        if let Some(outside) = self.outside.take() {
            outside.call(mem::take(&mut self.name), Call::Decide(self.id, false));
        }
    }
}
