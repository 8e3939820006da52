//! Running a transaction again after a conflict. All three kinds of transaction use this one loop.

use std::cell::RefCell;
use std::time::Duration;

use entente_core::internal::sync::thread;
use entente_core::runtime::{Handle, may_block};

use super::enclosing::{Running, blocking, futile_retry, is_enclosed, within};
use crate::{Attempt, Error, TransactionId};

/// The pause before a retry is at most this long.
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

/// Whether the code that waits for a result may block its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It called a blocking method, so its thread may sleep or write to the disk.
    Blocking,
    /// It awaits a future, so its thread must do neither.
    Async,
}

/// A kind of transaction that [`Retries`] can run.
pub trait Retryable: Sized {
    /// The longest pause before a retry is this, doubled once for each earlier retry.
    const PAUSE: Duration;

    /// Its id and age.
    fn attempt(&self) -> Attempt;

    /// Its age in a store that doesn't go by the attempt's.
    fn other_age(&self) -> Option<TransactionId> {
        None
    }

    /// The error that has ended it, if any.
    fn ended_by(&self) -> Option<Error>;

    /// Commits it.
    fn finish(self, caller: Caller) -> impl Future<Output = Result<(), Error>> + Send;

    /// Aborts it, because the user's code has returned an error. An error from here replaces the user's.
    fn give_up(self, _caller: Caller) -> impl Future<Output = Result<(), Error>> + Send {
        std::future::ready(Ok(()))
    }
}

/// How transactions are retried.
#[derive(Clone, Copy, Debug)]
pub struct Retries<'a> {
    /// The source of pauses and of their random lengths.
    pub runtime: &'a Handle,
    /// After this many retries, a conflict is returned to the caller.
    pub limit: Option<u32>,
}

impl Retries<'_> {
    /// Whether the attempt after `last` is one of an endless series, inside a transaction that may be in its way.
    pub(crate) fn may_be_futile(self, last: Option<Attempt>) -> bool {
        last.is_some() && self.limit.is_none() && is_enclosed()
    }

    /// Runs `body` in a transaction and commits it, and does so again after each conflict. `begin` is given
    /// the attempt that failed, if any, and begins the next.
    pub fn run<X: Retryable, T, E: From<Error>>(
        self,
        begin: impl Fn(Option<Attempt>) -> X,
        body: impl AsyncFnOnce(&mut X) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<T, E>> {
        self.run_as(Caller::Async, begin, body)
    }

    /// Like [`run`](Self::run), for blocking code.
    pub fn run_blocking<X: Retryable, T, E: From<Error>>(
        self,
        begin: impl Fn(Option<Attempt>) -> X,
        body: impl FnMut(&mut X) -> Result<T, E>,
    ) -> Result<T, E> {
        let body = RefCell::new(body);
        blocking(self.run_as(Caller::Blocking, begin, async |txn| body.borrow_mut()(txn)))
    }

    async fn run_as<X: Retryable, T, E: From<Error>>(
        self,
        caller: Caller,
        begin: impl Fn(Option<Attempt>) -> X,
        body: impl AsyncFnOnce(&mut X) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let mut last = None;
        loop {
            let mut txn = begin(last);
            let Attempt { id, age, retries, .. } = *last.insert(txn.attempt());
            let running = Running { id, ages: [Some(age), txn.other_age()] };
            let may_retry = self.limit.is_none_or(|limit| retries < limit);
            let conflict = match within(running, body.clone()(&mut txn)).await {
                Ok(value) => match txn.finish(caller).await {
                    Err(Error::Conflict(conflict)) if may_retry => conflict,
                    committed => return Ok(committed.map(|()| value)?),
                },
                // The user's error type hides whether this was a conflict, so the transaction is asked.
                Err(error) => match txn.ended_by() {
                    Some(Error::Conflict(conflict)) if may_retry => {
                        drop(txn);
                        conflict
                    }
                    _ => {
                        txn.give_up(caller).await?;
                        return Err(error);
                    }
                },
            };
            futile_retry(id, &conflict).map_or(Ok(()), Err)?;
            self.back_off(X::PAUSE, retries, caller).await;
        }
    }

    /// The first two retries come at once, since the winner of the conflict is usually done. Later ones
    /// pause for a random time, so that rivals don't keep meeting.
    async fn back_off(self, unit: Duration, retries: u32, caller: Caller) {
        let blocks = caller == Caller::Blocking && may_block();
        if retries < 2 {
            if blocks {
                thread::yield_now();
            }
            return;
        }
        let longest = LONGEST_PAUSE.min(unit * (1 << retries.min(16)));
        let pause = Duration::from_micros(1 + self.runtime.random() % (longest.as_micros() as u64).max(1));
        if blocks {
            #[expect(clippy::disallowed_methods, reason = "the caller asked to block")]
            std::thread::sleep(pause);
        } else {
            self.runtime.sleep(pause).await;
        }
    }
}
