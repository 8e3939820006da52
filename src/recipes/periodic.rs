//! A job that runs on one process for each tick.
//!
//! One row of the replicated store says how far the job has come. Each process sleeps until the next tick is due,
//! takes the job's lock, and notes in a fenced transaction that the tick has begun. The others wait for that lock, so
//! one of them has it as soon as the runner is gone, and finds out from the row whether the tick was finished.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream};
use serde::{Deserialize, Serialize};

use super::{check_name, unless};
use crate::replica::Transaction;
use crate::{Error, Guard, Node, Operations, Table, block_on, txn};

const JOBS: Table<String, Progress> = Table::new("entente/periodic");
/// A process that sleeps reads the wall clock this often, in case that has been set.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Wall clocks that differ by more than this many milliseconds are worth a warning.
const MAX_SKEW: u64 = 60_000;

/// How far a job has come. Times are in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Progress {
    /// When the last tick to begin was due. Before the first, it is when the job was first waited for.
    last: u64,
    /// How many times that tick has begun, or 0 if it is finished.
    attempts: u32,
}

/// What becomes of the ticks that came due while no process could run them, or an earlier one was still running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissedTicks {
    /// Each of them is run, in order.
    CatchUp,
    /// Only the latest is run.
    Skip,
}

/// This process's part in a periodic job. [`wait`](Self::wait) gives each tick that it is to run, and so does the
/// [`Stream`], which ends after an error.
///
/// Ticks begin in order, and only one has a valid guard at a time. One that has begun is run again, here or elsewhere,
/// until a runner [finishes](Tick::finish) it, and never after that. A runner that was only paused may wake and go on
/// beside a later one. It can't finish the tick, and its [fenced](Operations::fence) writes to the
/// replicated store are refused.
///
/// ```
/// # use std::time::Duration;
/// # let cluster = entente::Node::local_cluster_with(1, entente::Builder::replicated)?;
/// # let (node, send_report) = (&cluster[0], |_key: &str| ());
/// let job = node.periodic("report", Duration::from_millis(50), entente::MissedTicks::Skip)?;
/// let tick = job.wait()?;
/// send_report(&tick.key());
/// tick.finish()?;
/// # Ok::<(), entente::Error>(())
/// ```
pub struct Periodic {
    job: Job,
    /// The stream's wait for its next tick.
    waiting: Option<parking_lot::Mutex<BoxFuture<'static, Result<Tick, Error>>>>,
    has_failed: bool,
}

#[derive(Clone, Debug)]
struct Job {
    node: Node,
    name: String,
    /// In milliseconds.
    period: u64,
    missed: MissedTicks,
}

/// One tick of a [`Periodic`] job. It is a [`Guard`]. If it is dropped or lost before it is finished, it is run again.
#[derive(Debug)]
#[must_use = "a tick that is dropped is run again"]
pub struct Tick {
    job: Job,
    /// It is dropped after `job`, since a guard never blocks for its node to stop.
    guard: Guard,
    due: u64,
    attempt: u32,
}

impl Node {
    /// Takes part in the job called `name`, which has a tick at each multiple of `period` since the Unix epoch. It
    /// needs the [replicated store](Self::replica).
    pub fn periodic(&self, name: &str, period: Duration, missed: MissedTicks) -> Result<Periodic, Error> {
        check_name(name)?;
        if period.is_zero()
            || period > Periodic::MAX_PERIOD
            || !period.subsec_nanos().is_multiple_of(1_000_000)
        {
            let why =
                format!("a period must be whole milliseconds, from 1 ms to 10 years, and {period:?} is not");
            return Err(Error::Invalid(why));
        }
        let job = Job { node: self.clone(), name: name.into(), period: period.as_millis() as u64, missed };
        Ok(Periodic { job, waiting: None, has_failed: false })
    }
}

impl Periodic {
    /// The longest period: 10 years.
    pub const MAX_PERIOD: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

    /// Blocks until this process is to run a tick, through any fault.
    pub fn wait(&self) -> Result<Tick, Error> {
        block_on(self.wait_async())
    }

    /// [`wait`](Self::wait) as a future. Dropping it loses no tick.
    pub fn wait_async(&self) -> impl Future<Output = Result<Tick, Error>> + Send + use<> {
        self.job.clone().next_tick()
    }
}

impl Job {
    async fn next_tick(self) -> Result<Tick, Error> {
        loop {
            match self.try_next_tick().await {
                Ok(Some(tick)) => return Ok(tick),
                Ok(None) => {}
                Err(
                    Error::TooManyClients
                    | Error::Transaction(
                        txn::Error::Unavailable(_)
                        | txn::Error::Unknown { .. }
                        | txn::Error::TimedOut
                        | txn::Error::Fenced { .. },
                    ),
                ) => self.node.runtime().sleep(self.node.lease() / 10).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// Waits until a tick is due, and begins it unless another process has finished it by then.
    async fn try_next_tick(&self) -> Result<Option<Tick>, Error> {
        let (store, name) = (self.node.replica()?, self.name.as_str());
        let progress = store.transact_async(async |txn| self.progress(txn).await).await?;
        if progress.last > self.now().saturating_add(self.period).saturating_add(MAX_SKEW) {
            let ahead = Duration::from_millis(progress.last.saturating_sub(self.now()));
            tracing::warn!(job = ?name, "its last tick is {ahead:?} ahead of this wall clock, and the next waits for that");
        }
        // It sleeps without the lock, so that a process whose clock is behind holds up nobody.
        while let Err(early) = self.due(progress) {
            let sleep = self.node.runtime().sleep(early.min(LONGEST_SLEEP));
            unless(sleep, self.node.stopped()).await.map_or(Ok(()), Err)?;
        }
        let guard = self.node.lock_async(&format!("{}/{name}", JOBS.name())).await?;
        let begun = store.transact_async(async |txn| {
            let progress = self.progress(txn).await?;
            let Ok(due) = self.due(progress) else { return Ok(None) };
            let begun = Progress { last: due, attempts: progress.attempts.saturating_add(1) };
            txn.fence_async(&guard).await?;
            JOBS.put_async(txn, name, &begun).await.map(|()| Some(begun))
        });
        let begun = begun.await?.filter(|_| guard.is_valid());
        Ok(begun.map(|begun| Tick { guard, job: self.clone(), due: begun.last, attempt: begun.attempts }))
    }

    async fn progress(&self, txn: &mut Transaction) -> Result<Progress, txn::Error> {
        if let Some(progress) = JOBS.get_async(txn, &self.name).await? {
            return Ok(progress);
        }
        let new = Progress { last: self.now(), attempts: 0 };
        JOBS.put_async(txn, &self.name, &new).await.map(|()| new)
    }

    /// The tick that is to run now, or else the time until there is one.
    fn due(&self, Progress { last, attempts }: Progress) -> Result<u64, Duration> {
        let (now, next) = (self.now(), (last / self.period).saturating_add(1).saturating_mul(self.period));
        match self.missed {
            _ if attempts > 0 => Ok(last),
            _ if now < next => Err(Duration::from_millis(next - now)),
            MissedTicks::CatchUp => Ok(next),
            MissedTicks::Skip => Ok(now - now % self.period),
        }
    }

    fn now(&self) -> u64 {
        self.node
            .runtime()
            .wall_clock()
            .duration_since(SystemTime::UNIX_EPOCH)
            .map_or(0, |it| it.as_millis() as u64)
    }
}

impl Tick {
    /// The job's name, `@`, and the milliseconds from the Unix epoch to when it was due. Every attempt at this tick has
    /// the same one, so give it to whatever must not act twice.
    pub fn key(&self) -> String {
        format!("{}@{}", self.job.name, self.due)
    }

    /// When it was due.
    pub fn due(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.due)
    }

    /// It is 1 if no process has begun this tick before. Otherwise one may have done any part of its work, or all.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Records that it is done. After an error the tick may be run again.
    pub fn finish(self) -> Result<(), Error> {
        block_on(self.finish_async())
    }

    /// [`finish`](Self::finish) as a future.
    pub async fn finish_async(self) -> Result<(), Error> {
        self.finish_with_async(async |_| Ok(())).await
    }

    /// Like [`finish`](Self::finish), in one transaction with `body`. So what that writes is committed exactly once for
    /// each tick that is run.
    pub fn finish_with<T>(
        self,
        mut body: impl FnMut(&mut Transaction) -> Result<T, txn::Error>,
    ) -> Result<T, Error> {
        Ok(self.job.node.replica()?.transact(|txn| block_on(self.record(txn)).and_then(|()| body(txn)))?)
    }

    /// [`finish_with`](Self::finish_with) as a future.
    pub async fn finish_with_async<T>(
        self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, txn::Error> + Clone,
    ) -> Result<T, Error> {
        let tick = &self;
        let finish = async move |txn: &mut Transaction| {
            tick.record(txn).await?;
            body(txn).await
        };
        Ok(self.job.node.replica()?.transact_async(finish).await?)
    }

    async fn record(&self, txn: &mut Transaction) -> Result<(), txn::Error> {
        txn.fence_async(&self.guard).await?;
        JOBS.put_async(txn, &self.job.name, &Progress { last: self.due, attempts: 0 }).await
    }
}

impl Deref for Tick {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}

/// Once it has been polled, keep polling it or drop it: it may be holding the job's lock.
impl Stream for Periodic {
    type Item = Result<Tick, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { job, waiting, has_failed } = self.get_mut();
        if *has_failed {
            return Poll::Ready(None);
        }
        let tick = ready!(
            waiting.get_or_insert_with(|| job.clone().next_tick().boxed().into()).get_mut().poll_unpin(cx)
        );
        (*waiting, *has_failed) = (None, tick.is_err());
        Poll::Ready(Some(tick))
    }
}

impl fmt::Debug for Periodic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Periodic").field(&self.job).finish()
    }
}
