//! The page of the docs that shows the tours.

use entente::election::AnyElection;
use entente::mutex_algos::AnyAlgorithm;

use crate::Tour;
use crate::story::Story;

const INTRODUCTION: &str = "\
<!-- Written by `cargo run --example tour -- --page`. -->

# A tour of the algorithms

The `tour` example runs Entente's own algorithms in the simulator, where each message takes a millisecond,
and shows what the nodes send.

```sh
cargo run --example tour -- ricart-agrawala             # a narrated trace
cargo run --example tour -- token-ring --crash          # the holder, or the highest node, crashes
cargo run --example tour -- maekawa --mermaid           # a sequence diagram
cargo run --example tour -- partition                   # bully with and without views
```

Messages are shown in the order of sending, each with its sender's Lamport time in brackets. A
crossed arrow never arrived. Heartbeats, the ring election's acknowledgements and what a node sends to
itself are left out. [Choosing an algorithm](algorithms.md) has the costs.
";

const LOCKS: &str = "
## Locks

Node 1 takes a lock, and nodes 2 and 3 ask for it while it is inside. Caching is off. A fencing token is
shown as two numbers: the epoch, which rises with each new view, and the Lamport time.
";

const ELECTIONS: &str = "
## Elections

These run *bare*: by themselves, without the [views](views.md) and leases that a `Node` puts around them.
Their messages carry no times, so the tour keeps a Lamport clock for each node.
";

const PARTITION: &str = "
## A partition

Bully can't tell a leader that is cut off from one that is dead, so it ends with two leaders. Inside
views, the old leader's lease is over before the new leader begins.
";

fn blocks(name: &str, crash: bool, language: &str, tell: fn(&Story) -> String) -> String {
    let stories = name.parse::<Tour>().expect("it is one of the names").play(crash);
    stories.iter().map(|story| format!("\n```{language}\n{}```\n", tell(story))).collect()
}

pub(crate) fn write() -> String {
    let diagrams = |name, crash| blocks(name, crash, "mermaid", Story::diagram);
    let section = |name: &&'static str| {
        let crashed = ["token-ring", "bully", "ring"].contains(name).then(|| diagrams(name, true));
        format!("\n### {name}\n{}{}", diagrams(name, false), crashed.unwrap_or_default())
    };
    [
        INTRODUCTION.to_owned(),
        LOCKS.to_owned(),
        blocks("ricart-agrawala", false, "text", Story::narration),
        AnyAlgorithm::NAMES.iter().map(section).collect(),
        ELECTIONS.to_owned(),
        AnyElection::NAMES.iter().map(section).collect(),
        PARTITION.to_owned(),
        diagrams("partition", false),
    ]
    .concat()
}
