//! One call that tells whether your own [`Transport`], [`Clock`], [`Storage`] or [`Participant`] keeps its
//! contract.
//!
//! Each suite runs the real thing on real threads, and returns the first rule that it finds broken.
//! A hang or a panic counts as a broken rule too. Nothing in them depends on how fast the machine is.
//!
//! [`Participant`]: entente_txn::commit::Participant
//! [`Transport`]: entente_core::Transport
//! [`Clock`]: entente_core::Clock
//! [`Storage`]: entente_core::Storage

#![expect(clippy::disallowed_methods, reason = "these suites drive real threads in real time")]

mod clock;
mod participant;
mod storage;
mod transport;

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

pub use clock::check_clock;
pub use participant::check_participant;
pub use storage::{check_storage, check_storage_with_power_cuts};
pub use transport::{check_transport, check_transport_with_clients};

/// How long to wait for something that should happen.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A rule that an implementation broke.
#[derive(Clone)]
#[non_exhaustive]
pub struct Broken {
    /// The rule, as a sentence.
    pub rule: &'static str,
    /// What was seen instead.
    pub seen: String,
}

impl Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the rule \"{}\" is broken: {}", self.rule, self.seen)
    }
}

/// The same as `Display`, since `unwrap` and `main` are where people will read it.
impl fmt::Debug for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Broken {}

/// What a suite's thread tells the thread that waits for it.
enum Progress {
    Rule(&'static str, Duration),
    Failed(String),
    Passed,
}

/// A suite that is running. It reports a failure at once, because tidying up after one may hang.
struct Run {
    progress: mpsc::Sender<Progress>,
    /// A rule that gets a short timeout. The suites' own tests set it where they expect a hang.
    hurried: &'static str,
    deadline: Instant,
}

/// Ends a suite whose failure has been reported already.
struct Stop;

/// The result of a part of a suite.
type Checked<T = ()> = Result<T, Stop>;

impl Run {
    fn rule(&mut self, rule: &'static str) {
        let timeout = if rule == self.hurried { Duration::from_millis(200) } else { TIMEOUT };
        self.deadline = Instant::now() + timeout;
        let _ = self.progress.send(Progress::Rule(rule, 4 * timeout));
    }

    fn fail(&self, seen: impl Display) -> Stop {
        let _ = self.progress.send(Progress::Failed(seen.to_string()));
        Stop
    }

    fn ensure(&self, holds: bool, seen: impl Display) -> Checked {
        if holds { Ok(()) } else { Err(self.fail(seen)) }
    }

    fn ok<T>(&self, result: Result<T, impl Display>) -> Checked<T> {
        result.map_err(|error| self.fail(error))
    }

    fn until(&self, mut done: impl FnMut() -> Checked<bool>, seen: impl Display) -> Checked {
        while !done()? {
            self.ensure(Instant::now() < self.deadline, &seen)?;
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

/// Runs a suite on a thread of its own, which is left behind if it hangs.
fn supervise(
    hurried: &'static str,
    suite: impl FnOnce(&mut Run) -> Checked + Send + 'static,
) -> Result<(), Broken> {
    let (progress, reports) = mpsc::channel();
    thread::spawn(move || {
        let mut run = Run { progress, hurried, deadline: Instant::now() };
        match catch_unwind(AssertUnwindSafe(|| suite(&mut run))) {
            Ok(Ok(())) => drop(run.progress.send(Progress::Passed)),
            Ok(Err(Stop)) => {}
            Err(_) => drop(run.fail("it panicked")),
        }
    });
    let (mut rule, mut timeout) = ("it can be set up", TIMEOUT);
    loop {
        match reports.recv_timeout(timeout) {
            Ok(Progress::Rule(next, its_timeout)) => (rule, timeout) = (next, its_timeout),
            Ok(Progress::Passed) => return Ok(()),
            Ok(Progress::Failed(seen)) => return Err(Broken { rule, seen }),
            Err(_) => {
                return Err(Broken { rule, seen: format!("a call has not returned after {timeout:?}") });
            }
        }
    }
}

/// Endless pseudo-random bytes, the same for the same seed.
fn noise(seed: u64) -> impl Iterator<Item = u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(!seed), step).skip(2).map(|state| (state >> 56) as u8)
}

#[cfg(test)]
mod planted;
#[cfg(test)]
mod planted_participants;
