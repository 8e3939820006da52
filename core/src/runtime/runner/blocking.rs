//! A caller that blocks for an answer, and reads it from the transport itself.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{Host, Runner};
use crate::Protocol;
use crate::runtime::{TaskKind, may_block};
use crate::wait::{Diversion, block_on, wake};

const YIELDS: u32 = 3;
/// A yield that takes this long has given the core to other work, which a thread that is woken would have preempted.
/// The thread then sleeps at once in its next [`REST`] waits.
const SLOW_YIELD: Duration = Duration::from_millis(2);
const REST: u32 = 64;

thread_local! {
    static RESTS: Cell<u32> = const { Cell::new(0) };
}

impl<P: Protocol, H: Host<P>> Runner<P, H> {
    /// Sends what was [left for it](super::Turn::send_when_blocked), and blocks until `future` is ready.
    ///
    /// For the first moments this thread [reads the transport](crate::Transport::read_until), if that lets it. It
    /// begins to before anything is sent, or a quick answer would wake the transport's thread after all.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let (mut future, mut output, mut diversion) = (pin!(future), None, None);
        if may_block() {
            self.shared.transport.read_until(&mut |waker| {
                if diversion.is_none() {
                    self.turn(|_| ());
                }
                self.pass_on(diversion.get_or_insert_with(|| Diversion::begin(waker)));
                future.as_mut().poll(&mut Context::from_waker(waker)).map(|it| output = Some(it))
            });
        }
        if let Some(diversion) = diversion {
            self.pass_on(&diversion);
        } else if self.turn(|turn| turn.state.cork.is_waking(turn.now())) && may_block() {
            output = self.yield_to_batch(future.as_mut());
        }
        output.unwrap_or_else(|| block_on(future))
    }

    /// Passes the core to the other callers of a batch, whose requests will leave with this one's. As a rule the
    /// answers are back by the time that this thread runs again, and so it neither sleeps nor needs waking.
    fn yield_to_batch<F: Future>(&self, mut future: Pin<&mut F>) -> Option<F::Output> {
        if RESTS.replace(RESTS.get().saturating_sub(1)) > 0 {
            return None;
        }
        (0..YIELDS).find_map(|_| {
            let began = self.shared.runtime.now();
            std::thread::yield_now();
            let was_slow = self.shared.runtime.now() - began > SLOW_YIELD;
            was_slow.then(|| RESTS.set(REST));
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(output) => Some(Some(output)),
                Poll::Pending => was_slow.then_some(None),
            }
        })?
    }

    /// Has another thread wake the tasks that this one's deliveries have answered.
    fn pass_on(&self, diversion: &Diversion) {
        let wakers = diversion.take();
        if !wakers.is_empty() {
            let waking = async { wakers.into_iter().for_each(wake) };
            if let Err(error) = self.shared.runtime.spawn(TaskKind::Quick, waking) {
                tracing::error!(%error, "could not wake tasks");
            }
        }
    }
}
