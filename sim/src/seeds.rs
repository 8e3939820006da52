//! Running one test for many seeds.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, fmt};

use entente_core::runtime::Failure;

/// A promise that was broken.
#[derive(Clone, PartialEq, Eq)]
pub struct Violation(String);

impl Violation {
    /// One that `what` describes.
    pub fn new(what: impl Into<String>) -> Self {
        Self(what.into())
    }
}

/// Returns a [`Violation`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! demand {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Violation::new(format!($($message)+)));
        }
    };
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Violation {}

impl From<entente_txn::Error> for Violation {
    fn from(error: entente_txn::Error) -> Self {
        Self(error.to_string())
    }
}

#[cfg(feature = "replica")]
impl From<entente::replica::WatchError> for Violation {
    fn from(error: entente::replica::WatchError) -> Self {
        Self(error.to_string())
    }
}

#[cfg(feature = "cluster")]
impl From<entente::Error> for Violation {
    fn from(error: entente::Error) -> Self {
        Self(error.to_string())
    }
}

/// Runs `work`, and turns its panic into a violation with the panic's message.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T, Violation>) -> Result<T, Violation> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|panic| Err(Violation::new(Failure::of_panic(&*panic).to_string())))
}

/// Runs `test` for the seeds from 0 up to `count`.
///
/// In the environment, `ENTENTE_SEEDS=N` replaces the count, `ENTENTE_FIRST_SEED=S` starts
/// elsewhere, and `ENTENTE_SEED=S` runs that seed alone.
///
/// # Panics
/// At the first seed for which `test` fails or panics, saying how to replay it.
pub fn seeds(count: u64, test: impl Fn(u64) -> Result<(), Violation>) {
    let number = |name: &str| {
        let text = env::var(name).ok()?;
        Some(
            text.trim()
                .parse::<u64>()
                .unwrap_or_else(|_| panic!("{name} must be a whole number, not `{text}`")),
        )
    };
    let (first, count) = match number("ENTENTE_SEED") {
        Some(seed) => (seed, 1),
        None => (number("ENTENTE_FIRST_SEED").unwrap_or(0), number("ENTENTE_SEEDS").unwrap_or(count)),
    };
    for seed in (0..count).map(|nth| first.wrapping_add(nth)) {
        if let Err(violation) = catch_panic(|| test(seed)) {
            panic!(
                "{violation}\nreplay it with ENTENTE_SEED={seed}, and add ENTENTE_TRACE=1 to see each step"
            );
        }
    }
}
