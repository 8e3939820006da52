//! Waiting until the log is durable up to some position.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use entente_core::wait::block_on;

use super::{Position, Waiter, Wal};
use crate::Error;
use crate::kv::retry::Caller;

/// A future that is ready once a decision is durable.
///
/// Polling it forces a sync. Until then, the decision is written whenever another commit needs the log.
pub struct Durable {
    wal: Option<Arc<Wal>>,
    waiter: Waiter,
}

impl Durable {
    pub(crate) fn new(wal: Option<Arc<Wal>>, position: Position) -> Self {
        Self { wal, waiter: Waiter::new(position) }
    }

    /// Whether the decision is durable already. This forces no sync.
    pub fn is_done(&self) -> bool {
        self.wal.as_ref().map_or(self.waiter.position == 0, |wal| wal.is_durable(self.waiter.position))
    }

    /// Blocks until it is durable, and does the writing if nobody else is.
    pub fn wait(mut self) -> Result<(), Error> {
        block_on(std::future::poll_fn(|cx| self.drive(cx, Caller::Blocking)))
    }

    pub(crate) fn drive(&mut self, cx: &Context<'_>, caller: Caller) -> Poll<Result<(), Error>> {
        match &self.wal {
            // A store that is closed refuses a decision by returning this position for it.
            _ if self.waiter.position == Position::MAX => Poll::Ready(Err(Error::Closed)),
            Some(wal) => wal.poll(cx, &mut self.waiter, caller),
            None => Poll::Ready(Ok(())),
        }
    }
}

impl Future for Durable {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.drive(cx, Caller::Async)
    }
}

impl fmt::Debug for Durable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Durable").field("position", &self.waiter.position).finish_non_exhaustive()
    }
}
