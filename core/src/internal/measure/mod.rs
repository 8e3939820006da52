//! Counters and latencies, through the `metrics` facade. Without the feature of that name, all of this
//! compiles to nothing. `docs/observability.md` lists the names.
//!
//! Names and labels are `'static`, so that neither a user nor a peer can add a series.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables, reason = "nothing is recorded"))]

#[cfg(feature = "metrics")]
mod catalogue;

/// Gives every series its unit and its description, and makes it exist, so that an alert on it works from the start.
pub fn register_all() {
    #[cfg(feature = "metrics")]
    catalogue::register_all();
}

/// Counts one event.
#[inline]
pub fn count(name: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!(name).increment(1);
}

/// Moves a gauge. No gauge is ever set, so that one in a process with several nodes is their sum.
#[inline]
pub fn shift(name: &'static str, by: i32) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(name).increment(by);
}

/// Times something for a histogram. Its reading goes nowhere else, so a protocol stays deterministic.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(#[cfg(feature = "metrics")] std::time::Instant);

#[cfg_attr(feature = "metrics", expect(clippy::disallowed_methods, reason = "it is only recorded"))]
impl Stopwatch {
    /// Starts it.
    #[inline]
    pub fn start() -> Self {
        Self(
            #[cfg(feature = "metrics")]
            std::time::Instant::now(),
        )
    }

    /// Records the seconds since the start.
    #[inline]
    pub fn record(self, name: &'static str) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(name).record(self.0.elapsed());
    }

    /// Like [`record`](Self::record), with the label `outcome`.
    #[inline]
    pub fn record_as(self, name: &'static str, outcome: &'static str) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(name, "outcome" => outcome).record(self.0.elapsed());
    }
}

/// One node's share of a gauge, which is taken back when it is dropped.
#[derive(Debug)]
pub struct Share {
    name: &'static str,
    value: i32,
}

impl Share {
    /// A share of nothing.
    pub fn of(name: &'static str) -> Self {
        Self { name, value: 0 }
    }

    /// Sets it, and returns what it was.
    pub fn set(&mut self, value: i32) -> i32 {
        shift(self.name, value - self.value);
        std::mem::replace(&mut self.value, value)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}
