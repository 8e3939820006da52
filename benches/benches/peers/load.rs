//! Running clients in a closed loop, each on a thread of its own, and counting what they do.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use entente::Clock;
use entente::io::SystemClock;
use serde::{Deserialize, Serialize};

/// Does one step, and says how many operations that counts as.
pub(crate) type Client<'a> = Box<dyn FnMut() -> Result<u64> + Send + 'a>;

/// Nanoseconds on a clock that all processes of this machine share.
pub(crate) fn now() -> u64 {
    SystemClock.now().as_nanos()
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Until {
    Time(Duration),
    /// Each client takes this many steps, so that quick ones can't make up for slow ones.
    Steps(u64),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) until: Until,
    /// One step in this many is timed, so that reading the clock doesn't slow a quick one.
    pub(crate) stride: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) clients: u64,
    pub(crate) steps: u64,
    pub(crate) operations: u64,
    pub(crate) latencies: Vec<Duration>,
    /// The first start and the last end, by [`now`].
    pub(crate) span: Option<(u64, u64)>,
}

impl Tally {
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.clients += other.clients;
        self.steps += other.steps;
        self.operations += other.operations;
        self.latencies.extend(other.latencies);
        self.span = self.span.into_iter().chain(other.span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        self
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.span.map_or(0, |(began, ended)| ended - began))
    }

    pub(crate) fn rate(&self) -> f64 {
        self.operations as f64 / self.elapsed().as_secs_f64()
    }
}

/// The books of one client.
pub(crate) struct Meter {
    tally: Tally,
    began: u64,
    stride: u64,
    untimed: u64,
    quota: u64,
}

impl Meter {
    pub(crate) fn start(plan: Plan) -> Self {
        let quota = if let Until::Steps(steps) = plan.until { steps } else { u64::MAX };
        let tally = Tally { clients: 1, ..Tally::default() };
        Self { tally, began: now(), stride: plan.stride, untimed: 0, quota }
    }

    pub(crate) fn has_steps_left(&self) -> bool {
        self.tally.steps < self.quota
    }

    #[inline]
    pub(crate) fn begin_step(&mut self) -> Option<Instant> {
        let timed = self.untimed == 0;
        self.untimed = if timed { self.stride - 1 } else { self.untimed - 1 };
        timed.then(Instant::now)
    }

    #[inline]
    pub(crate) fn end_step(&mut self, began: Option<Instant>, operations: u64) {
        self.tally.latencies.extend(began.map(|began| began.elapsed()));
        self.tally.steps += 1;
        self.tally.operations += operations;
    }

    pub(crate) fn finish(self) -> Tally {
        Tally { span: Some((self.began, now())), ..self.tally }
    }
}

/// Runs the clients, from the moment that `gate` returns.
pub(crate) fn run(clients: &mut [Client<'_>], plan: Plan, gate: impl FnOnce()) -> Result<Tally> {
    let (start, stop) = (&Barrier::new(clients.len() + 1), &AtomicBool::new(false));
    let work = |client: &mut Client<'_>| {
        start.wait();
        let mut meter = Meter::start(plan);
        while meter.has_steps_left() && !stop.load(Relaxed) {
            let began = meter.begin_step();
            let operations = client()?;
            meter.end_step(began, operations);
        }
        anyhow::Ok(meter.finish())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter_mut().map(|client| scope.spawn(move || work(client))));
        gate();
        start.wait();
        if let Until::Time(span) = plan.until {
            thread::sleep(span);
            stop.store(true, Relaxed);
        }
        threads.into_iter().try_fold(Tally::default(), |all, thread| {
            Ok(all.merge(thread.join().map_err(|_| anyhow!("a client panicked"))??))
        })
    })
}
