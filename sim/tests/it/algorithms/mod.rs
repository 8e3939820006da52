//! What is particular to each algorithm: its costs, its memory, and its hard cases.

mod bare;
mod costs;
mod elections;
mod memory;
mod order;
mod senseless;
mod views;

use entente_core::{Incarnation, Member, NodeId, View};
use entente_mutex_algos::algorithms::RicartAgrawala;
use entente_mutex_algos::{AnyAlgorithm, Name};

/// Every algorithm, and the options that change its messages.
fn all() -> impl Iterator<Item = AnyAlgorithm> {
    let named = AnyAlgorithm::NAMES.iter().map(|name| name.parse().unwrap());
    named.chain([RicartAgrawala::new().keep_permissions().into()])
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

fn member(id: u64) -> Member {
    Member { id: NodeId(id), incarnation: Incarnation(0) }
}

/// Nodes 1 to `size`, of which the last leads.
fn view(size: u64) -> View {
    View::new(1, NodeId(size), (1..=size).map(member))
}

/// Fails unless docs/algorithms.md has this table, with `header` above its rows.
#[track_caller]
fn is_documented(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let mut table = format!("| {} |\n|{}\n", header.join(" | "), "---|".repeat(header.len()));
    table.extend(rows.into_iter().map(|row| format!("| {} |\n", row.join(" | "))));
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/algorithms.md"));
    assert!(page.unwrap().replace('\r', "").contains(&table), "docs/algorithms.md should have:\n\n{table}");
}
