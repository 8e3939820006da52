//! A limit on how long one operation waits for other transactions.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use entente_core::runtime::{Handle, Sleep};

use crate::Error;

/// A timeout that runs from its first poll until it is stopped, and can then be used again. An operation that
/// never has to wait doesn't poll it, and so reads no clock.
#[derive(Debug)]
pub(crate) struct Timeout {
    span: Option<Duration>,
    running: Option<Sleep>,
}

impl Timeout {
    /// With no `span`, it never runs out.
    pub(crate) fn new(span: Option<Duration>) -> Self {
        Self { span, running: None }
    }

    pub(crate) fn is_set(&self) -> bool {
        self.span.is_some()
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, runtime: &Handle) -> Poll<Error> {
        let Some(span) = self.span else { return Poll::Pending };
        Pin::new(self.running.get_or_insert_with(|| runtime.sleep(span))).poll(cx).map(|()| Error::TimedOut)
    }

    #[inline]
    pub(crate) fn stop(&mut self) {
        self.running = None;
    }
}
