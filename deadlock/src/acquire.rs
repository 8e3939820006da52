//! One request, which the caller may await, block on with or without a timeout, or try without waiting.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use entente_core::wait::{block_for, block_on};

use crate::Error;

/// A request that is made at its first poll, and withdrawn when it is dropped.
pub(crate) trait Acquisition {
    type Guard;

    /// If `may_wait` is false, a request that would have to wait fails with [`Error::Busy`] and aborts nobody.
    fn poll(&mut self, cx: &mut Context<'_>, may_wait: bool) -> Poll<Result<Self::Guard, Error>>;
}

/// A request for locks or for a loan, and a future of its guard that works on any executor.
///
/// Nothing is asked for until it is first polled. Dropping it withdraws the request, and releases
/// whatever had been granted meanwhile, so an executor's timeout or `select!` is safe around it.
#[must_use = "nothing is asked for until this is awaited or waited on"]
pub struct Acquire<'a, G>(Option<Box<dyn Acquisition<Guard = G> + Send + 'a>>);

impl<'a, G> Acquire<'a, G> {
    pub(crate) fn new(acquisition: impl Acquisition<Guard = G> + Send + 'a) -> Self {
        Self(Some(Box::new(acquisition)))
    }

    /// Blocks until the request is granted or refused.
    pub fn wait(self) -> Result<G, Error> {
        block_on(self)
    }

    /// Like [`wait`](Self::wait), but fails with [`Error::TimedOut`] after `timeout`, keeping none of what it
    /// asked for.
    pub fn wait_timeout(self, timeout: Duration) -> Result<G, Error> {
        block_for(self, timeout).unwrap_or(Err(Error::TimedOut))
    }

    /// Takes what was asked for if that needs no wait, and fails with [`Error::Busy`] otherwise.
    pub fn try_now(mut self) -> Result<G, Error> {
        match self.step(&mut Context::from_waker(Waker::noop()), false) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(Error::Busy),
        }
    }

    fn step(&mut self, cx: &mut Context<'_>, may_wait: bool) -> Poll<Result<G, Error>> {
        let poll = self.0.as_mut().expect("an Acquire was polled after it had finished").poll(cx, may_wait);
        if poll.is_ready() {
            // A failed request releases what it was granted now, however long the future is kept.
            self.0 = None;
        }
        poll
    }
}

impl<G> Future for Acquire<'_, G> {
    type Output = Result<G, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().step(cx, true)
    }
}

impl<G> fmt::Debug for Acquire<'_, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").finish_non_exhaustive()
    }
}
