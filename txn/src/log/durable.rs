//! Waiting for a place in the log.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use entente_core::wait::block_on;

use super::{Driver, Position, Ticket, Wal};
use crate::Error;

/// A future for the moment at which a decision is in the log for good.
///
/// Until it is first polled, nothing is forced: the decision goes out with the next group.
pub struct Durable {
    wal: Option<Arc<Wal>>,
    ticket: Ticket,
}

impl Durable {
    pub(crate) fn new(wal: Option<Arc<Wal>>, position: Position) -> Self {
        Self { wal, ticket: Ticket::new(position) }
    }

    /// Whether it is durable already. Asking forces nothing.
    pub fn is_done(&self) -> bool {
        self.wal.as_ref().map_or(self.ticket.position == 0, |wal| wal.has(self.ticket.position))
    }

    /// Blocks until it is durable, and does the writing if nobody else is.
    pub fn wait(mut self) -> Result<(), Error> {
        block_on(std::future::poll_fn(|cx| self.drive(cx, Driver::Caller)))
    }

    pub(crate) fn drive(&mut self, cx: &Context<'_>, driver: Driver) -> Poll<Result<(), Error>> {
        match &self.wal {
            // A store that is closing takes no decisions, and gives this position for them.
            _ if self.ticket.position == Position::MAX => Poll::Ready(Err(Error::Closed)),
            Some(wal) => wal.poll(cx, &mut self.ticket, driver),
            None => Poll::Ready(Ok(())),
        }
    }
}

impl Future for Durable {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.drive(cx, Driver::Other)
    }
}

impl fmt::Debug for Durable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Durable").field("position", &self.ticket.position).finish_non_exhaustive()
    }
}
