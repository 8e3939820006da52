//! Time and randomness for code that runs in a simulated cluster.

use std::cell::RefCell;
use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use entente_core::Time;
use entente_core::runtime::TimerId;

use super::world::World;
use crate::{Rng, Violation};

thread_local! {
    /// The world of the run that this thread is in.
    static WORLD: RefCell<Option<Arc<World>>> = const { RefCell::new(None) };
}

/// Runs `work` with `world` as the one that the functions here use.
pub(super) fn within<R>(world: &Arc<World>, work: impl FnOnce() -> R) -> R {
    struct Restore(Option<Arc<World>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            WORLD.set(self.0.take());
        }
    }

    let _restore = Restore(WORLD.replace(Some(world.clone())));
    work()
}

#[track_caller]
fn world() -> Arc<World> {
    WORLD
        .with_borrow(Clone::clone)
        .expect("simulated time exists only within a run of `entente_sim::cluster`")
}

/// The true time since the run began. It stands still while a task runs.
///
/// # Panics
/// Outside a simulated [`cluster`](crate::cluster), as do [`sleep`], [`timeout`] and [`rng`].
#[track_caller]
pub fn now() -> Duration {
    world().now()
}

/// A new source of choices, which follows from the run's seed.
#[track_caller]
pub fn rng() -> Rng {
    world().lock().rng.fork()
}

/// A future that is ready once `span` of simulated time has passed from now.
#[track_caller]
pub fn sleep(span: Duration) -> impl Future<Output = ()> + Send + Sync + Unpin + use<> {
    Sleep::new(world(), span)
}

/// Awaits `future`, or drops it once `span` of simulated time has passed.
pub async fn timeout<F: IntoFuture>(span: Duration, future: F) -> Result<F::Output, Elapsed> {
    let (mut future, mut sleep) = (pin!(future.into_future()), sleep(span));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending => Pin::new(&mut sleep).poll(cx).map(|()| Err(Elapsed(span))),
        done => done.map(Ok),
    })
    .await
}

/// The error of a [`timeout`] that ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elapsed(Duration);

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out after {:?} of simulated time", self.0)
    }
}

impl std::error::Error for Elapsed {}

impl From<Elapsed> for Violation {
    fn from(elapsed: Elapsed) -> Self {
        Self::new(elapsed.to_string())
    }
}

/// A wait in true time. Even one of no length lets other tasks run first.
pub(super) struct Sleep {
    world: Arc<World>,
    timer: TimerId,
    is_set: bool,
}

impl Sleep {
    pub(super) fn new(world: Arc<World>, span: Duration) -> Self {
        let timer = TimerId { at: Time::ZERO + world.now() + span, number: world.lock().next_number() };
        Self { world, timer, is_set: false }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_set && Time::ZERO + self.world.now() >= self.timer.at {
            return Poll::Ready(());
        }
        self.is_set = true;
        let _replaced = self.world.lock().timers.set(self.timer, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let _cancelled = self.world.lock().timers.cancel(self.timer);
    }
}
