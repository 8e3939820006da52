//! openraft's runtime trait, implemented on the [`Executor`].

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::lock::{Mutex, MutexGuard};
use openraft::{AsyncRuntime, Instant as _};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::instant::Instant;
use super::mpsc::Queues;
use super::tasks::{self, Executor, Sleep};
use super::watch::Watches;

#[derive(Debug)]
pub(crate) struct RaftRuntime(Executor);

impl AsyncRuntime for RaftRuntime {
    type JoinError = oneshot::Canceled;
    type JoinHandle<T: openraft::OptionalSend + 'static> = oneshot::Receiver<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = &'static str;
    type Timeout<R, T: Future<Output = R> + openraft::OptionalSend> = Timeout<T>;
    type ThreadLocalRng = SmallRng;
    type Mpsc = Queues;
    type Watch = Watches;
    type Oneshot = Self;
    type Mutex<T: openraft::OptionalSend + 'static> = Lock<T>;

    fn spawn<T: Future<Output: Send> + Send + 'static>(future: T) -> oneshot::Receiver<T::Output> {
        let (done, handle) = oneshot::channel();
        tasks::spawn(future.map(|output| drop(done.send(output))).boxed());
        handle
    }

    fn sleep(span: Duration) -> Sleep {
        Sleep::until(Instant::now() + span)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        Sleep::until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + Send>(span: Duration, future: F) -> Timeout<F> {
        Self::timeout_at(Instant::now() + span, future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(deadline: Instant, future: F) -> Timeout<F> {
        Timeout(Box::pin(future), Sleep::until(deadline))
    }

    /// A panic stops the whole executor, so no task is left to ask.
    fn is_panic(_: &oneshot::Canceled) -> bool {
        false
    }

    fn thread_rng() -> SmallRng {
        SmallRng::seed_from_u64(tasks::next_seed())
    }

    fn new(_threads: usize) -> Self {
        Self(Executor::default())
    }

    /// Only openraft's test suites call this. It moves the executor's time on by itself, and never waits.
    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        let (mut future, mut now) = (pin!(future), entente_core::Time::ZERO);
        let mut poll = |_: &mut Executor| future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        loop {
            match self.0.enter(&mut poll) {
                Ok(Poll::Ready(output)) => return output,
                Ok(Poll::Pending) => self.0.run(now).expect("no task panics"),
                Err(panic) => std::panic::resume_unwind(panic),
            }
            now = self.0.deadline().map_or(now, |next| next.min(now + Duration::from_micros(100)));
        }
    }
}

pub(crate) struct Timeout<F>(Pin<Box<F>>, Sleep);

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, &'static str>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.0.poll_unpin(cx) {
            Poll::Pending => self.1.poll_unpin(cx).map(|()| Err("timed out")),
            done => done.map(Ok),
        }
    }
}

pub(crate) struct OnceSender<T>(oneshot::Sender<T>);

impl openraft::rt::Oneshot for RaftRuntime {
    type Sender<T: openraft::OptionalSend> = OnceSender<T>;
    type Receiver<T: openraft::OptionalSend> = oneshot::Receiver<T>;
    type ReceiverError = oneshot::Canceled;

    fn channel<T: Send>() -> (OnceSender<T>, oneshot::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        (OnceSender(sender), receiver)
    }
}

impl<T: Send> openraft::rt::OneshotSender<T> for OnceSender<T> {
    fn send(self, value: T) -> Result<(), T> {
        self.0.send(value)
    }
}

pub(crate) struct Lock<T>(Mutex<T>);

impl<T: Send + 'static> openraft::rt::Mutex<T> for Lock<T> {
    type Guard<'a> = MutexGuard<'a, T>;

    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    fn lock(&self) -> impl Future<Output = MutexGuard<'_, T>> + Send {
        self.0.lock()
    }
}
