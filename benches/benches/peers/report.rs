//! The results, as a table for people and as TSV.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;

use crate::contest::{Role, Score};
use crate::process::{Missing, Placement};

/// A contended lock misses its target unless this share of its grants changes owner.
const MIN_HANDOVERS: f64 = 0.8;

/// How many times better we mean to be: than the best peer, or than the contender of a given name.
#[derive(Clone, Copy)]
pub(crate) struct Target(pub(crate) f64, pub(crate) Option<&'static str>);

/// One workload in one placement.
pub(crate) struct Heat {
    pub(crate) workload: String,
    pub(crate) placement: Placement,
    pub(crate) scores: Vec<Score>,
    targets: Vec<Target>,
}

impl Heat {
    pub(crate) fn ours(&self) -> Option<&Score> {
        self.scores.iter().find(|score| score.role == Role::Ours)
    }

    fn peers(&self) -> impl Iterator<Item = &Score> {
        self.scores.iter().filter(|score| score.role == Role::Peer)
    }

    pub(crate) fn best_peer(&self) -> Option<&Score> {
        self.peers().max_by(|a, b| a.over(b).total_cmp(&1.0))
    }

    fn title(&self) -> String {
        format!("{}{}", self.workload, if self.placement == Placement::Pinned { ", pinned" } else { "" })
    }

    fn print(&self) {
        for (at, score) in self.scores.iter().enumerate() {
            let Score { name, rate, median, p99, per_step, .. } = score;
            let title = if at == 0 { self.title() } else { String::new() };
            let rate = rate.map(digits).unwrap_or_default();
            let ours = self.ours().filter(|_| score.role != Role::Ours);
            let ratio = ours.map(|ours| digits(ours.over(score)) + "×").unwrap_or_default();
            let note = match per_step {
                ..1.0 => format!("  {:.0}% of grants change owner", 100.0 * per_step),
                _ => String::new(),
            };
            println!("{title:26} {name:28} {rate:>11} {median:>9.1?} {p99:>9.1?} {ratio:>9}{note}");
        }
    }

    fn print_targets(&self) {
        for &Target(goal, against) in &self.targets {
            let named = |name| self.scores.iter().find(|score| score.name == name);
            let outcome = match self.ours().zip(against.map_or(self.best_peer(), named)) {
                Some((ours, theirs)) => {
                    let (ratio, shared) = (ours.over(theirs), ours.per_step >= MIN_HANDOVERS);
                    format!(
                        "{:6} {}× {}{}",
                        verdict(ratio >= goal && shared),
                        digits(ratio),
                        theirs.name,
                        if shared { "" } else { ", but too few grants change owner" }
                    )
                }
                None => "not measured".into(),
            };
            println!(
                "{:26} {:28} {outcome}",
                self.title(),
                format!("{goal}× {}", against.unwrap_or("the best"))
            );
        }
    }
}

pub(crate) struct Report {
    floor: Vec<Score>,
    pub(crate) heats: Vec<Heat>,
    notes: Vec<String>,
    missing: BTreeSet<String>,
}

impl Report {
    pub(crate) fn new(floor: Vec<Score>) -> Self {
        Self { floor, heats: Vec::new(), notes: Vec::new(), missing: BTreeSet::new() }
    }

    pub(crate) fn add(
        &mut self,
        workload: &str,
        placement: Placement,
        scores: Vec<Score>,
        targets: &[Target],
    ) {
        self.heats.push(Heat { workload: workload.into(), placement, scores, targets: targets.into() });
    }

    /// Adds a result that is neither a rate nor a latency.
    pub(crate) fn note(&mut self, line: String) {
        self.notes.push(line);
    }

    /// Whether the replicated store is built. If it isn't, the report says that `workload` was left out.
    pub(crate) fn has_replica(&mut self, workload: &str) -> bool {
        if !cfg!(feature = "replica") {
            self.note(format!("{workload} was left out: it needs `--features replica`"));
        }
        cfg!(feature = "replica")
    }

    /// A peer that has started, or `None` if it isn't installed.
    pub(crate) fn unless_missing<T>(&mut self, peer: Result<T>) -> Result<Option<T>> {
        match peer {
            Err(error) if error.is::<Missing>() => {
                self.missing.insert(error.to_string());
                Ok(None)
            }
            peer => peer.map(Some),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.notes.is_empty() && self.heats.iter().all(|heat| heat.scores.is_empty())
    }

    pub(crate) fn has_ratios(&self) -> bool {
        self.compared().next().is_some()
    }

    /// Each heat that has a target, with our score and that of a peer.
    fn compared(&self) -> impl Iterator<Item = (&Heat, &Score, &Score)> {
        let aimed = self.heats.iter().filter(|heat| !heat.targets.is_empty());
        aimed.flat_map(|heat| heat.peers().filter_map(move |theirs| Some((heat, heat.ours()?, theirs))))
    }

    pub(crate) fn print(&self) {
        let [rate, median, p99, ratio] = ["per second", "median", "p99", "ours is"];
        println!("\n{:26} {:28} {rate:>11} {median:>9} {p99:>9} {ratio:>9}", "workload", "contender");
        let (workload, scores) = ("the floor".into(), self.floor.clone());
        let floor = Heat { workload, placement: Placement::Unpinned, scores, targets: Vec::new() };
        self.heats.iter().chain([&floor]).for_each(Heat::print);
        println!();
        self.heats.iter().for_each(Heat::print_targets);
        self.notes.iter().for_each(|note| println!("{note}"));
        self.missing.iter().for_each(|missing| println!("MISSING: {missing}"));
    }

    /// Figures are rates per second, or times in seconds. A ratio above 1 means that we are better.
    pub(crate) fn tsv(&self) -> String {
        let mut tsv = "workload\tpeer\tours\ttheirs\tratio\n".to_owned();
        for (heat, ours, theirs) in self.compared() {
            let pinned = if heat.placement == Placement::Pinned { " (pinned)" } else { "" };
            let [ours, ratio, figure] =
                [ours.figure(), ours.over(theirs), theirs.figure()].map(|it| digits(it).replace(',', ""));
            let _ = writeln!(tsv, "{}\t{}{pinned}\t{ours}\t{figure}\t{ratio}", heat.workload, theirs.name);
        }
        tsv
    }
}

pub(crate) fn verdict(target_is_met: bool) -> &'static str {
    if target_is_met { "holds" } else { "MISSED" }
}

/// Three significant digits, which is more than a second run will repeat.
pub(crate) fn digits(number: f64) -> String {
    if !number.is_normal() {
        return number.to_string();
    }
    let scale = number.log10().floor() as i32 - 2;
    if scale < 0 {
        return format!("{number:.*}", -scale as usize);
    }
    let mut text = format!("{}{}", (number / 10_f64.powi(scale)).round(), "0".repeat(scale as usize));
    (1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}
