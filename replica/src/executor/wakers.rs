//! The tasks that wait for a channel.

use std::task::{Context, Poll, Waker};

/// The wakers of waiting tasks. None is listed twice.
#[derive(Default)]
pub(super) struct Wakers(Vec<Waker>);

impl Wakers {
    /// Lists the present task, and gives the `Poll::Pending` for it to return.
    pub(super) fn add<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.0.iter().any(|waker| waker.will_wake(cx.waker())) {
            self.0.push(cx.waker().clone());
        }
        Poll::Pending
    }

    pub(super) fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}
