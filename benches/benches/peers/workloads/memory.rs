//! The most memory that a node of the replicated store takes, beside the bound that the manual gives.

use std::time::Duration;

use anyhow::Result;

use crate::contest::Pace;
use crate::load::{Plan, Until};
use crate::report::{Report, digits, verdict};
use crate::systems::Question;
use crate::systems::entente::Cluster;
use crate::worker::Task;

const MIB: f64 = (1 << 20) as f64;
/// Each node holds this many locks throughout.
const LOCKS: usize = 100;

/// The bound in `docs/replication.md`, in MiB, with the default history.
fn bound(size: f64, under_way: f64) -> f64 {
    3.0 * (size + under_way) + 256.0
}

/// A label, what each thread does, the threads in each of the three processes, and how often they do it.
type Case = (&'static str, Task, &'static [usize], u64);

const CASES: [Case; 4] = [
    ("512,000 rows of 256 bytes", Task::Put, &[22, 21, 21], 8_000),
    ("8 bytes, overwritten a million times", Task::Overwrite(8), &[22, 21, 21], 15_625),
    ("4 MB, overwritten 2,000 times", Task::Overwrite(4_000_000), &[1], 2_000),
    ("4 MB, by 16 threads at once", Task::Overwrite(4_000_000), &[6, 5, 5], 50),
];

pub(super) fn replicated(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    if !report.has_replica(name) {
        return Ok(());
    }
    for (label, task, threads, steps) in CASES {
        let cluster = Cluster { replicated: true, ..Cluster::of(3) }.deploy()?;
        let hold = || {
            // Asking again fails if one has been lost.
            cluster.workers.borrow_mut().iter_mut().try_for_each(|it| it.ask(Question::Hold(LOCKS)).map(drop))
        };
        hold()?;
        let steps = if pace.slice < Duration::from_millis(500) { steps / 5 } else { steps };
        let rate =
            digits(cluster.run(&task, threads, Plan { until: Until::Steps(steps), stride: 64 })?.rate());
        hold()?;

        let mut workers = cluster.workers.borrow_mut();
        let size = workers[0].ask(Question::Size)? as f64 / MIB;
        let peak =
            workers.iter().try_fold(0.0, |most, it| it.process.peak_memory().map(|it| it.max(most)))?;
        let length = if let Task::Overwrite(length) = task { length } else { 256 };
        let bound = bound(size, (length * threads.iter().sum::<usize>()) as f64 / MIB);
        let holds = verdict(peak <= bound);
        report.note(format!(
            "{label:38} {rate:>7} a second, size {size:.0} MiB, peak {peak:.0} MiB, bound {bound:.0} MiB: {holds}"
        ));
    }
    Ok(())
}
