//! The chart for the README: in each workload, we beside the best peer.

use std::fmt::Write;

use crate::contest::Score;
use crate::process::Placement;
use crate::report::{Report, digits};

const WIDTH: f64 = 820.0;
const TOP: f64 = 62.0;
const ROW: f64 = 42.0;
const BARS_AT: f64 = 210.0;
const LONGEST_BAR: f64 = 320.0;

const STYLE: &str = "text{font:13px system-ui,sans-serif;fill:#1f2328}.paper{fill:#fff}.faint{fill:#59636e}\
    .strong{font-weight:600}.ours{fill:#0969da}.theirs{fill:#afb8c1}\
    @media(prefers-color-scheme:dark){text{fill:#e6edf3}.paper{fill:#0d1117}.faint{fill:#9198a1}\
    .ours{fill:#4493f8}.theirs{fill:#59636e}}";

fn caption(workload: &str) -> &str {
    match workload {
        "lock-remote" => "One caller, new names",
        "lock-again" => "One caller, a cached lock",
        "lock-contended" => "Three processes, one name",
        "lock-many" => "64 threads, new names",
        "lock-batched" => "The same, as tasks or pipelines",
        "lock-client" => "One caller on a client, new names",
        "failover" => "Leader killed, to next grant",
        "deadlock" => "Cycle of two, until broken",
        "txn-nosync" => "Transfers, not synced",
        "txn-sync-1" => "Transfers, synced, 1 thread",
        "txn-sync-16" => "Transfers, synced, 16 threads",
        "commit-2pc" => "Transfers across two nodes",
        "replicated-put" => "Replicated writes, 64 threads",
        "buffer" => "Bounded buffer, 1 to 1",
        other => other,
    }
}

fn label(score: &Score) -> String {
    let figure = match score.rate {
        Some(rate) => format!("{}/s", digits(rate)),
        None => format!("{} ms", digits(1000.0 * score.figure())),
    };
    format!("{}: {figure}", score.name)
}

pub(crate) fn draw(report: &Report) -> String {
    let unpinned = report.heats.iter().filter(|heat| heat.placement == Placement::Unpinned);
    let rows =
        Vec::from_iter(unpinned.filter_map(|heat| Some((&heat.workload, heat.ours()?, heat.best_peer()?))));
    let height = TOP + ROW * rows.len() as f64;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">
<title>Entente beside the best peer in each workload</title>
<style>{STYLE}</style>
<rect class="paper" width="100%" height="100%"/>
<text class="strong" x="12" y="22">Entente beside the best peer in each workload</text>
<text class="faint" x="12" y="41">One machine, loopback, not pinned. Each row has its own scale. For rates longer is better, for times shorter.</text>
"#
    );
    for (row, (workload, ours, theirs)) in rows.into_iter().enumerate() {
        let (top, longest) = (TOP + ROW * row as f64, ours.figure().max(theirs.figure()));
        let (caption, ratio, right) = (caption(workload), digits(ours.over(theirs)), WIDTH - 12.0);
        let (first, second, middle) = (top + 12.0, top + 28.0, top + 20.0);
        let _ = writeln!(
            svg,
            r#"<text class="strong" x="12" y="{first}">{workload}</text><text class="faint" x="12" y="{second}">{caption}</text>
<text class="strong" x="{right}" y="{middle}" text-anchor="end">{ratio}×</text>"#
        );
        for (class, score, y) in [("ours", ours, top + 1.0), ("theirs", theirs, top + 17.0)] {
            let length = (LONGEST_BAR * score.figure() / longest).round().max(1.0);
            let (label, x, baseline) = (label(score), BARS_AT + length + 6.0, y + 11.0);
            let _ = writeln!(
                svg,
                r#"<rect class="{class}" x="{BARS_AT}" y="{y}" width="{length}" height="14"/><text x="{x}" y="{baseline}">{label}</text>"#
            );
        }
    }
    svg + "</svg>\n"
}
