//! Measuring several contenders by turns, so that a slow spell of the machine falls on all of them.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::load::{Plan, Tally, Until};

/// About how many latencies are taken in one slice.
const SAMPLES: f64 = 20_000.0;

/// How long, and what, to measure.
pub(crate) struct Pace {
    pub(crate) rounds: usize,
    pub(crate) slice: Duration,
    /// The contenders to measure, or none for all.
    pub(crate) only: Vec<String>,
}

impl Pace {
    pub(crate) fn wants(&self, contender: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == contender)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Ours,
    Peer,
    /// Shown for information, and left out of the ratios.
    Aside,
}

pub(crate) struct Contender<'a> {
    name: String,
    role: Role,
    run: Box<dyn FnMut(Plan) -> Result<Tally> + 'a>,
}

impl<'a> Contender<'a> {
    pub(crate) fn new(name: &str, role: Role, run: impl FnMut(Plan) -> Result<Tally> + 'a) -> Self {
        Self { name: name.into(), role, run: Box::new(run) }
    }

    fn run(&mut self, until: Until, stride: u64) -> Result<Tally> {
        (self.run)(Plan { until, stride }).with_context(|| format!("{} failed", self.name))
    }

    /// Warms it up, and finds the plan that fills a slice.
    fn calibrate(&mut self, slice: Duration, ending: Ending) -> Result<(Until, u64)> {
        let mut until = if ending == Ending::Together { Until::Time(slice / 2) } else { Until::Steps(2) };
        let warm = loop {
            let tally = self.run(until, 16)?;
            match until {
                Until::Steps(steps) if tally.elapsed() < slice / 4 => until = Until::Steps(3 * steps),
                _ => break tally,
            }
        };
        let steps = warm.steps as f64 * slice.div_duration_f64(warm.elapsed());
        let until = match ending {
            Ending::Together => Until::Time(slice),
            Ending::EqualShares => Until::Steps((steps as u64 / warm.clients).max(2)),
        };
        // Odd, so that it doesn't fall in step with a batch.
        Ok((until, (steps / SAMPLES) as u64 | 1))
    }
}

/// How a slice ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// All clients stop when its time is up.
    Together,
    /// All clients take the same number of steps.
    EqualShares,
}

/// What one contender did.
#[derive(Clone, Debug)]
pub(crate) struct Score {
    pub(crate) name: String,
    pub(crate) role: Role,
    /// Operations per second, the median of the rounds. Without it, the latency is what is compared.
    pub(crate) rate: Option<f64>,
    pub(crate) median: Duration,
    pub(crate) p99: Duration,
    /// Operations per step.
    pub(crate) per_step: f64,
}

impl Score {
    pub(crate) fn of_latencies(name: &str, role: Role, mut latencies: Vec<Duration>) -> Self {
        latencies.sort_unstable();
        let [median, p99] = [50, 99]
            .map(|percent| latencies.get(latencies.len() * percent / 100).copied().unwrap_or_default());
        Self { name: name.into(), role, rate: None, median, p99, per_step: 1.0 }
    }

    /// The figure that is compared: a rate per second, or a time in seconds.
    pub(crate) fn figure(&self) -> f64 {
        self.rate.unwrap_or(self.median.as_secs_f64())
    }

    /// How many times better it is than `other`.
    pub(crate) fn over(&self, other: &Self) -> f64 {
        if self.rate.is_some() { self.figure() / other.figure() } else { other.figure() / self.figure() }
    }
}

/// Gives each contender a slice in each round.
pub(crate) fn interleave(pace: &Pace, ending: Ending, mut field: Vec<Contender<'_>>) -> Result<Vec<Score>> {
    field.retain(|contender| pace.wants(&contender.name));
    let plans = field.iter_mut().map(|it| it.calibrate(pace.slice, ending)).collect::<Result<Vec<_>>>()?;
    let mut tallies = vec![Vec::new(); field.len()];
    for round in 0..pace.rounds {
        // Each round starts with another, so that none always follows the same one.
        for at in (0..field.len()).map(|at| (at + round) % plans.len()) {
            tallies[at].push(field[at].run(plans[at].0, plans[at].1)?);
        }
    }
    let score = |(contender, tallies): (&Contender<'_>, Vec<Tally>)| {
        let mut rates = Vec::from_iter(tallies.iter().map(Tally::rate));
        rates.sort_by(f64::total_cmp);
        let all = tallies.into_iter().fold(Tally::default(), Tally::merge);
        let (rate, per_step) = (Some(rates[rates.len() / 2]), all.operations as f64 / all.steps as f64);
        Score { rate, per_step, ..Score::of_latencies(&contender.name, contender.role, all.latencies) }
    };
    Ok(field.iter().zip(tallies).map(score).collect())
}

/// Times an event `count` times for each of `names`, by turns. The first is ours.
pub(crate) fn time_by_turns(
    names: &[&str],
    count: usize,
    mut time: impl FnMut(usize) -> Result<Vec<Duration>>,
) -> Result<Vec<Score>> {
    let mut latencies = vec![Vec::new(); names.len()];
    for at in (0..count).flat_map(|_| 0..names.len()) {
        latencies[at].extend(time(at).with_context(|| format!("{} failed", names[at]))?);
    }
    let roles = [Role::Ours].into_iter().chain(std::iter::repeat(Role::Peer));
    Ok(names
        .iter()
        .zip(roles)
        .zip(latencies)
        .map(|((name, role), it)| Score::of_latencies(name, role, it))
        .collect())
}
