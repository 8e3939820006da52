//! Running clients in a closed loop, each on a thread of its own, and counting what they do.

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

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
    /// The first timed step that ends after this is the last.
    end: u64,
}

impl Meter {
    /// Waits until `start`, by [`now`].
    pub(crate) fn start_at(start: u64, plan: Plan) -> Self {
        while now() < start {
            thread::yield_now();
        }
        let (quota, end) = match plan.until {
            Until::Steps(steps) => (steps, u64::MAX),
            Until::Time(span) => (u64::MAX, start + span.as_nanos() as u64),
        };
        let tally = Tally { clients: 1, ..Tally::default() };
        Self { tally, began: start, stride: plan.stride, untimed: 0, quota, end }
    }

    pub(crate) fn has_steps_left(&self) -> bool {
        self.tally.steps < self.quota
    }

    #[inline]
    pub(crate) fn begin_step(&mut self) -> Option<u64> {
        let timed = self.untimed == 0;
        self.untimed = if timed { self.stride - 1 } else { self.untimed - 1 };
        timed.then(now)
    }

    #[inline]
    pub(crate) fn end_step(&mut self, began: Option<u64>, operations: u64) {
        // A contended lock counts once it has come back to this client. Until then the others may not have begun.
        let counts = operations > 0 || self.tally.operations >= 2 || self.end == u64::MAX;
        if let Some((began, ended)) = began.map(|began| (began, now())) {
            self.tally.latencies.extend(counts.then(|| Duration::from_nanos(ended - began)));
            self.quota = if ended < self.end { self.quota } else { 0 };
        }
        self.tally.steps += u64::from(counts);
        self.tally.operations += operations;
    }

    pub(crate) fn finish(self) -> Tally {
        Tally { span: Some((self.began, now())), ..self.tally }
    }
}

/// Runs the clients, from the time that `gate` returns.
///
/// Each client looks at the clock itself. If it waited to be told, it could run alone for a moment at either end, and
/// in that moment a cached lock is taken thousands of times.
pub(crate) fn run(clients: &mut [Client<'_>], plan: Plan, gate: impl FnOnce() -> u64) -> Result<Tally> {
    let start = &OnceLock::new();
    let work = |client: &mut Client<'_>| {
        let mut meter = Meter::start_at(*start.wait(), plan);
        while meter.has_steps_left() {
            let began = meter.begin_step();
            let operations = client()?;
            meter.end_step(began, operations);
        }
        anyhow::Ok(meter.finish())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter_mut().map(|client| scope.spawn(move || work(client))));
        start.get_or_init(gate);
        threads.into_iter().try_fold(Tally::default(), |all, thread| {
            Ok(all.merge(thread.join().map_err(|_| anyhow!("a client panicked"))??))
        })
    })
}
