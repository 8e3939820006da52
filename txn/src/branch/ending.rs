//! Committing or preparing a branch, and waiting until that is durable.

use std::task::{Context, Poll, ready};

use super::{Branch, Outcome, Stage, Vote};
use crate::engine::Step;
use crate::log::{Driver, Position, Ticket};
use crate::{Concurrency, Error, constraint};

impl Branch {
    /// Checks the constraints, validates, and commits in one phase. It is ready once that is durable.
    pub fn poll_commit(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.drive_commit(cx, Driver::Other)
    }

    pub(crate) fn drive_commit(&mut self, cx: &mut Context<'_>, driver: Driver) -> Step<()> {
        match ready!(self.poll_end(cx, None, driver))? {
            Outcome::Prepared => Poll::Ready(Err(Error::invalid("a prepared branch is committed by its id"))),
            Outcome::Read | Outcome::Written => Poll::Ready(Ok(())),
        }
    }

    /// Checks the constraints, validates, and logs the branch together with `note`, which
    /// [`Store::prepared`] gives back. It is ready once that is durable.
    pub fn poll_prepare(&mut self, cx: &mut Context<'_>, note: &[u8]) -> Poll<Result<Vote, Error>> {
        let promises = self.has_writes() || self.store.concurrency() == Concurrency::Optimistic;
        Poll::Ready(match ready!(self.poll_end(cx, promises.then_some(note), Driver::Other))? {
            Outcome::Prepared => Ok(Vote::Prepared),
            Outcome::Read => Ok(Vote::ReadOnly),
            Outcome::Written => Err(Error::invalid("it has already committed")),
        })
    }

    /// Prepares if there is a note, and commits if not.
    fn poll_end(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>, driver: Driver) -> Step<Outcome> {
        if let Stage::Open(slot) = self.stage {
            // Checking the constraints again too soon would cost the wait its place in the queue.
            if self.waiting && self.park(cx, slot) {
                return Poll::Pending;
            }
            let written = if self.has_writes() { Outcome::Written } else { Outcome::Read };
            let outcome = note.map_or(written, |_| Outcome::Prepared);
            match ready!(self.poll_log(cx, note)) {
                Ok(position) => self.stage = Stage::Logged { ticket: Ticket::new(position), outcome },
                Err(error) => drop(self.fail(error)),
            }
        }
        if let Stage::Logged { ref mut ticket, outcome } = self.stage {
            self.stage = match ready!(
                self.store.wal().map_or(Poll::Ready(Ok(())), |wal| wal.poll(cx, ticket, driver))
            ) {
                Ok(()) => Stage::Done(outcome),
                Err(error) if outcome == Outcome::Written => {
                    Stage::Failed(Error::Unknown { id: self.attempt.id, cause: error.to_string() }, 0)
                }
                Err(error) => {
                    self.withdraw();
                    Stage::Failed(error, 0)
                }
            };
        }
        match self.stage {
            Stage::Done(outcome) => Poll::Ready(Ok(outcome)),
            _ => Poll::Ready(Err(self.failure().expect("no other stage is left").clone())),
        }
    }

    fn poll_log(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>) -> Step<Position> {
        if self.writes.depth() > 0 {
            return Poll::Ready(Err(Error::invalid("a nested transaction is still open")));
        }
        ready!(constraint::poll_all(self, cx))?;
        let receipt = self.receipt;
        self.step(cx, |engine, slot, writes| match note {
            Some(note) => engine.prepare(slot, writes, note),
            None => engine.commit(slot, writes, receipt),
        })
    }

    /// Nobody has seen its vote, so no coordinator can have decided to commit.
    pub(super) fn withdraw(&mut self) {
        if let Stage::Logged { outcome: Outcome::Prepared, .. } = self.stage {
            self.store.with(|engine| engine.decide(self.attempt.id, false));
        }
    }
}
