//! Plays an algorithm in the simulator, and tells what its nodes do.
//!
//! ```sh
//! cargo run --example tour -- ricart-agrawala
//! cargo run --example tour -- token-ring --crash --mermaid
//! cargo run --example tour -- partition
//! ```

mod elections;
mod glossary;
mod locks;
mod page;
mod recorder;
mod story;

use std::io::{self, Write};
use std::str::FromStr;

use clap::Parser;
use entente::election::AnyElection;
use entente::mutex_algos::AnyAlgorithm;

use crate::story::Story;

/// Plays an algorithm in the simulator, and tells what its nodes do.
#[derive(Parser)]
#[command(name = "tour")]
struct Flags {
    #[arg(help = choices(), required_unless_present = "page")]
    name: Option<Tour>,
    /// Crash the lock's holder, or the node that would win
    #[arg(long)]
    crash: bool,
    /// Write a Mermaid sequence diagram
    #[arg(long)]
    mermaid: bool,
    /// Write docs/tour.md
    #[arg(long, exclusive = true)]
    page: bool,
}

#[derive(Clone)]
enum Tour {
    Lock(AnyAlgorithm),
    Election(AnyElection),
    /// Bare bully, and then bully inside views.
    Partition,
}

fn choices() -> String {
    format!("{}, {} or partition", AnyAlgorithm::NAMES.join(", "), AnyElection::NAMES.join(", "))
}

impl FromStr for Tour {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let partition = name.trim().eq_ignore_ascii_case("partition").then_some(Self::Partition);
        (name.parse().map(Self::Lock).ok())
            .or(name.parse().map(Self::Election).ok())
            .or(partition)
            .ok_or_else(|| format!("choose from {}", choices()))
    }
}

impl Tour {
    fn play(self, crash: bool) -> Vec<Story> {
        match self {
            Self::Lock(algorithm) => vec![locks::contend(algorithm, crash)],
            Self::Election(election) => vec![elections::elect(election, crash)],
            Self::Partition => vec![elections::split_bare(crash), elections::split_fenced(crash)],
        }
    }
}

fn main() -> io::Result<()> {
    let Flags { name, crash, mermaid, .. } = Flags::parse();
    let text = name.map_or_else(page::write, |tour| {
        let tell = if mermaid { Story::diagram } else { Story::narration };
        tour.play(crash).iter().map(tell).collect::<Vec<_>>().join("\n")
    });
    io::stdout().write_all(text.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(name: &str, crash: bool) -> Vec<String> {
        name.parse::<Tour>().unwrap().play(crash).iter().map(Story::narration).collect()
    }

    #[test]
    fn the_docs_show_what_the_code_does() {
        let is_current = include_str!("../../docs/tour.md").replace('\r', "") == page::write();
        assert!(is_current, "run `cargo run --example tour -- --page > docs/tour.md`");
    }

    #[test]
    fn every_algorithm_plays_to_its_end_and_every_message_is_explained() {
        for crash in [false, true] {
            let locks = AnyAlgorithm::NAMES.iter().map(|name| (name, "enters", 3));
            let elections =
                AnyElection::NAMES.iter().map(|name| (name, "knows that", 4 - usize::from(crash)));
            for (name, ending, times) in locks.chain(elections) {
                let story = told(name, crash).concat();
                assert_eq!(story.matches(ending).count(), times, "{story}");
                assert!(story.lines().all(|line| !line.contains('→') || line.ends_with('"')), "{story}");
            }
        }
    }

    #[test]
    fn a_partition_splits_bare_bully_and_not_the_fenced_one() {
        let [bare, fenced] = told("partition", false).try_into().unwrap();
        assert!(bare.ends_with("Leading now: 2, 3.\n"), "{bare}");
        assert!(fenced.ends_with("Leading now: 2.\n"), "{fenced}");
        assert!(fenced.find("lease is over").unwrap() < fenced.find("Node 2 leads").unwrap(), "{fenced}");
    }
}
