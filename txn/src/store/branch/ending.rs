//! Committing or preparing a branch, and waiting until that is durable.

use std::task::{Context, Poll, Waker, ready};

use super::{Branch, BranchState, Ending, Vote};
use crate::error::Polled;
use crate::kv::retry::Caller;
use crate::store::constraint;
use crate::store::log::{Position, Waiter};
use crate::{Concurrency, Error};

impl Branch {
    /// Checks the constraints, validates, and commits in one phase. It is ready once that is durable.
    pub fn poll_commit(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.drive_commit(cx, Caller::Async)
    }

    pub(crate) fn drive_commit(&mut self, cx: &mut Context<'_>, caller: Caller) -> Polled<()> {
        match ready!(self.poll_end(cx, None, caller))? {
            Ending::Prepared => Poll::Ready(Err(Error::invalid("a prepared branch is committed by its id"))),
            Ending::Read | Ending::Written => Poll::Ready(Ok(())),
        }
    }

    /// Checks the constraints, validates, and logs the branch together with `note`, which
    /// [`Store::prepared`](crate::Store::prepared) gives back. It is ready once that is durable.
    pub fn poll_prepare(&mut self, cx: &mut Context<'_>, note: &[u8]) -> Poll<Result<Vote, Error>> {
        Poll::Ready(match ready!(self.poll_end(cx, Some(note), Caller::Async))? {
            Ending::Prepared => Ok(Vote::Prepared),
            Ending::Read => Ok(Vote::ReadOnly),
            Ending::Written => Err(Error::invalid("it has already committed")),
        })
    }

    /// Takes a commit as far as it goes without waiting. Usually that frees its locks, and leaves only the log.
    pub(crate) fn begin_commit(&mut self) {
        _ = self.poll_logged(&mut Context::from_waker(Waker::noop()), None);
    }

    /// Is ready once the branch is no longer open: it has failed, or its entry is queued for the log.
    #[inline]
    fn poll_logged(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>) -> Poll<()> {
        if let BranchState::Open(slot) = self.state {
            // While its wait lasts, the constraints aren't run again: their reads would take it out of the
            // lock's queue.
            if self.waiting && self.park(cx, slot) {
                return Poll::Pending;
            }
            match ready!(self.poll_log(cx, note)) {
                Ok((position, ending)) => {
                    self.state = BranchState::Logged { waiter: Waiter::new(position), ending }
                }
                Err(error) => drop(self.fail(error)),
            }
        }
        Poll::Ready(())
    }

    /// Prepares the branch if there is a `note` and it has anything to hold, and otherwise commits it.
    fn poll_end(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>, caller: Caller) -> Polled<Ending> {
        ready!(self.poll_logged(cx, note));
        if let BranchState::Logged { ref mut waiter, ending } = self.state {
            self.state = match ready!(
                self.store.wal().map_or(Poll::Ready(Ok(())), |wal| wal.poll(cx, waiter, caller))
            ) {
                Ok(()) => BranchState::Done(ending),
                Err(error) if ending == Ending::Written => {
                    BranchState::Failed(Error::Unknown { id: self.attempt.id, cause: error.to_string() }, 0)
                }
                Err(error) => {
                    self.withdraw();
                    BranchState::Failed(error, 0)
                }
            };
        }
        match self.state {
            BranchState::Done(ending) => Poll::Ready(Ok(ending)),
            _ => Poll::Ready(Err(self.failure().expect("no other stage is left").clone())),
        }
    }

    fn poll_log(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>) -> Polled<(Position, Ending)> {
        if self.writes.depth() > 0 {
            return Poll::Ready(Err(Error::invalid("a nested transaction is still open")));
        }
        ready!(constraint::poll_all(self, cx))?;
        ready!(self.poll_fences(cx, note.is_some()))?;
        let note = note.filter(|_| self.has_writes() || self.store.concurrency() == Concurrency::Optimistic);
        let (receipt, committed) =
            (self.receipt, if self.has_writes() { Ending::Written } else { Ending::Read });
        self.step(cx, |engine, slot, writes| match note {
            Some(note) => engine.prepare(slot, writes, note).map_ok(|position| (position, Ending::Prepared)),
            None => engine.commit(slot, writes, receipt).map_ok(|position| (position, committed)),
        })
    }

    /// Aborts a branch that has prepared but has not yet returned its vote. That is safe, since no
    /// coordinator can decide to commit without the vote.
    pub(super) fn withdraw(&mut self) {
        if let BranchState::Logged { ending: Ending::Prepared, .. } = self.state {
            self.store.with(|engine| engine.decide(self.attempt.id, false));
        }
    }
}
