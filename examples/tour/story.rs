//! A record of what happened, and two ways to show it: as text and as a diagram.

use std::time::Duration;

use entente::NodeId;

use crate::glossary;

pub(crate) struct Story {
    pub(crate) title: String,
    pub(crate) nodes: Vec<NodeId>,
    /// What happened, in order, each entry with its time since the story began.
    pub(crate) entries: Vec<(Duration, Entry)>,
}

pub(crate) enum Entry {
    Message(Message),
    /// What a node does, worded to follow "Node 1", as in "asks for the lock".
    Action(NodeId, String),
    /// A sentence about the whole cluster.
    Remark(String),
}

pub(crate) struct Message {
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
    /// The algorithm that it belongs to.
    pub(crate) algorithm_name: &'static str,
    pub(crate) text: String,
    /// The sender's Lamport time.
    pub(crate) time: u64,
    pub(crate) arrived: bool,
}

impl Story {
    pub(crate) fn narration(&self) -> String {
        let mut text = format!("{}. Lamport times are in brackets.\n\n", self.title);
        for (at, entry) in &self.entries {
            let line = match entry {
                Entry::Message(Message { from, to, algorithm_name, text, time, arrived }) => {
                    let sent =
                        format!("{from} → {to} [{time}] {text}{}", if *arrived { "" } else { ", lost" });
                    let meaning = glossary::meaning(algorithm_name, text).map(|it| format!(" \"{it}\""));
                    format!("  {sent:<28}{}", meaning.unwrap_or_default())
                }
                Entry::Action(node, action) => format!("Node {node} {action}."),
                Entry::Remark(remark) => format!("{remark}."),
            };
            text += &format!("{:>5} ms  {line}\n", at.as_millis());
        }
        text
    }

    pub(crate) fn diagram(&self) -> String {
        let mut lines = vec![format!("title {}", self.title)];
        lines.extend(self.nodes.iter().map(|node| format!("participant n{node} as Node {node}")));
        let (first, last) = (self.nodes[0], self.nodes[self.nodes.len() - 1]);
        lines.extend(self.entries.iter().map(|(_, entry)| match entry {
            Entry::Message(Message { from, to, text, time, arrived, .. }) => {
                format!("n{from}{}n{to}: [{time}] {text}", if *arrived { "->>" } else { "--x" })
            }
            Entry::Action(node, action) => format!("Note over n{node}: {action}"),
            Entry::Remark(remark) => format!("Note over n{first},n{last}: {remark}"),
        }));
        format!("sequenceDiagram\n    {}\n", lines.join("\n    "))
    }
}

/// Ids as "1, 2, 3".
pub(crate) fn list(nodes: impl IntoIterator<Item = NodeId>) -> String {
    nodes.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(", ")
}
