//! A cycle of waits, and how it is shown: as text, for Graphviz and for Mermaid.

use std::fmt::{self, Debug, Display, Write};

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

/// One step of a cycle: an owner waits for a resource, and the owner of the next step is in its way.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait<O, R> {
    /// Who waits.
    pub owner: O,
    /// What it waits for.
    pub resource: R,
    /// Where it waits, if the cycle was found in a cluster.
    pub node: Option<NodeId>,
    /// The source line at which it asked, if known.
    pub asked_at: Option<String>,
    /// The source line at which the next owner took the resource or queued for it, if known.
    pub taken_at: Option<String>,
}

impl<O, R> Wait<O, R> {
    /// A wait with no node and no source lines.
    pub fn new(owner: O, resource: R) -> Self {
        Self { owner, resource, node: None, asked_at: None, taken_at: None }
    }
}

/// A cycle of waits, which starts with that of its victim.
///
/// It displays on one line, or with `{:#}` on one line per wait. In every form a name is only ever
/// text: quotes, line breaks and markup in it are escaped.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Wait<O, R>>")]
pub struct Deadlock<O = String, R = String>(Vec<Wait<O, R>>);

impl<O, R> TryFrom<Vec<Wait<O, R>>> for Deadlock<O, R> {
    type Error = &'static str;

    fn try_from(waits: Vec<Wait<O, R>>) -> Result<Self, Self::Error> {
        Self::new(waits).ok_or("a deadlock has at least one wait")
    }
}

impl<O, R> Deadlock<O, R> {
    /// The cycle in which each of `waits` is blocked by the next, and the last by the first. `None` if
    /// there are none.
    pub fn new(waits: Vec<Wait<O, R>>) -> Option<Self> {
        (!waits.is_empty()).then_some(Self(waits))
    }

    /// The owner that is aborted.
    pub fn victim(&self) -> &O {
        &self.0[0].owner
    }

    /// The waits in order, the victim's first.
    pub fn waits(&self) -> &[Wait<O, R>] {
        &self.0
    }

    /// The same cycle, with other names for the owners and resources.
    pub fn map<P, S>(self, mut owner: impl FnMut(O) -> P, mut name: impl FnMut(R) -> S) -> Deadlock<P, S> {
        let rename = |wait: Wait<O, R>| Wait {
            owner: owner(wait.owner),
            resource: name(wait.resource),
            node: wait.node,
            asked_at: wait.asked_at,
            taken_at: wait.taken_at,
        };
        Deadlock(self.0.into_iter().map(rename).collect())
    }

    pub(crate) fn starting_at(mut self, victim: usize) -> Self {
        self.0.rotate_left(victim);
        self
    }
}

impl<O: Display, R: Display> Deadlock<O, R> {
    /// The cycle in Graphviz's DOT language. Owners are boxes, and the victim is red.
    pub fn to_dot(&self) -> String {
        let mut out = String::from("digraph deadlock {\n");
        for (at, next, [owner, resource, asks, blocked]) in self.labels(escape_dot) {
            let colour = if at == 0 { ", color=red" } else { "" };
            out += &format!("  o{at} [shape=box, label=\"{owner}\"{colour}];\n");
            out += &format!("  r{at} [label=\"{resource}\"];\n");
            out += &format!("  o{at} -> r{at} [label=\"{asks}\"];\n");
            out += &format!("  r{at} -> o{next} [label=\"{blocked}\"];\n");
        }
        out + "}\n"
    }

    /// The cycle as a Mermaid flowchart. Owners are boxes, and the victim is red.
    pub fn to_mermaid(&self) -> String {
        let mut out = String::from("flowchart LR\n");
        for (at, next, [owner, resource, asks, blocked]) in self.labels(escape_mermaid) {
            out += &format!("  o{at}[\"{owner}\"] -->|\"{asks}\"| r{at}([\"{resource}\"])\n");
            out += &format!("  r{at} -->|\"{blocked}\"| o{next}\n");
        }
        out + "  style o0 stroke:red\n"
    }

    /// For each wait: its index, the index of the next, and the labels of its two vertices and two edges.
    fn labels(&self, escape: fn(char, &mut String)) -> impl Iterator<Item = (usize, usize, [String; 4])> {
        self.0.iter().enumerate().map(move |(at, wait)| {
            let labels = [
                format!("{}{}", wait.owner, Aside(" on node ", &wait.node, "")),
                wait.resource.to_string(),
                format!("waits for{}", Aside(" (", &wait.asked_at, ")")),
                format!("blocked by{}", Aside(" (", &wait.taken_at, ")")),
            ];
            let escaped = labels.map(|label| {
                // Mermaid refuses an empty label.
                let mut out = String::from(if label.is_empty() { " " } else { "" });
                visible(&label).for_each(|c| escape(c, &mut out));
                out
            });
            (at, (at + 1) % self.0.len(), escaped)
        })
    }
}

impl<O: Display, R: Display> Display for Deadlock<O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} must give way to end a deadlock", Quoted(self.victim()))?;
        for (at, wait) in self.0.iter().enumerate() {
            let lead = match (at, f.alternate()) {
                (0, true) => ":\n  ",
                (0, false) => ": ",
                (_, true) => "\n  ",
                (_, false) => "; ",
            };
            write!(
                f,
                "{lead}{}{} waits for {}{}, blocked by {}{}",
                Quoted(&wait.owner),
                Aside(" on node ", &wait.node, ""),
                Quoted(&wait.resource),
                Aside(" (", &wait.asked_at, ")"),
                Quoted(&self.0[(at + 1) % self.0.len()].owner),
                Aside(" (", &wait.taken_at, ")"),
            )?;
        }
        Ok(())
    }
}

impl<O: Display + Debug, R: Display + Debug> std::error::Error for Deadlock<O, R> {}

/// A name in quotes, with any quotes inside it escaped.
pub(crate) struct Quoted<T>(pub(crate) T);

impl<T: Display> Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0.to_string())
    }
}

/// Displays an optional value between a prefix and a suffix, and nothing at all for `None`.
struct Aside<'a, T>(&'a str, &'a Option<T>, &'a str);

impl<T: Display> Display for Aside<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(detail) = self.1 else { return Ok(()) };
        f.write_str(self.0)?;
        visible(&detail.to_string()).try_for_each(|c| f.write_char(c))?;
        f.write_str(self.2)
    }
}

/// Spells out line breaks and other characters that don't print.
fn visible(text: &str) -> impl Iterator<Item = char> {
    text.chars().flat_map(|c| c.escape_debug().skip(usize::from(matches!(c, '"' | '\'' | '\\'))))
}

fn escape_dot(c: char, out: &mut String) {
    match c {
        '"' | '\\' => out.extend(['\\', c]),
        // Graphviz expands entities in plain labels too.
        '&' => out.push_str("&amp;"),
        _ => out.push(c),
    }
}

/// Mermaid reads HTML, Markdown and its own directives inside quotes, so all punctuation is escaped.
fn escape_mermaid(c: char, out: &mut String) {
    if c.is_alphanumeric() || c == ' ' {
        out.push(c);
    } else {
        *out += &format!("#{};", u32::from(c));
    }
}
