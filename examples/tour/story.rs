//! What happened, and two ways to tell it.

use std::time::Duration;

use entente::NodeId;

use crate::glossary;

pub(crate) struct Story {
    pub(crate) title: String,
    pub(crate) nodes: Vec<NodeId>,
    /// Each with its time since the story began.
    pub(crate) beats: Vec<(Duration, Beat)>,
}

pub(crate) enum Beat {
    Message(Message),
    /// What a node does, without its subject.
    Deed(NodeId, String),
    /// A sentence about the whole cluster.
    Remark(String),
}

pub(crate) struct Message {
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
    /// The algorithm that it belongs to.
    pub(crate) topic: &'static str,
    pub(crate) text: String,
    /// The sender's Lamport time.
    pub(crate) time: u64,
    pub(crate) arrived: bool,
}

impl Story {
    pub(crate) fn narration(&self) -> String {
        let mut text = format!("{}. Lamport times are in brackets.\n\n", self.title);
        for (at, beat) in &self.beats {
            let line = match beat {
                Beat::Message(Message { from, to, topic, text, time, arrived }) => {
                    let sent =
                        format!("{from} → {to} [{time}] {text}{}", if *arrived { "" } else { ", lost" });
                    let meaning = glossary::meaning(topic, text).map(|it| format!(" \"{it}\""));
                    format!("  {sent:<28}{}", meaning.unwrap_or_default())
                }
                Beat::Deed(node, deed) => format!("Node {node} {deed}."),
                Beat::Remark(remark) => format!("{remark}."),
            };
            text += &format!("{:>5} ms  {line}\n", at.as_millis());
        }
        text
    }

    pub(crate) fn diagram(&self) -> String {
        let mut lines = vec![format!("title {}", self.title)];
        lines.extend(self.nodes.iter().map(|node| format!("participant n{node} as Node {node}")));
        let (first, last) = (self.nodes[0], self.nodes[self.nodes.len() - 1]);
        lines.extend(self.beats.iter().map(|(_, beat)| match beat {
            Beat::Message(Message { from, to, text, time, arrived, .. }) => {
                format!("n{from}{}n{to}: [{time}] {text}", if *arrived { "->>" } else { "--x" })
            }
            Beat::Deed(node, deed) => format!("Note over n{node}: {deed}"),
            Beat::Remark(remark) => format!("Note over n{first},n{last}: {remark}"),
        }));
        format!("sequenceDiagram\n    {}\n", lines.join("\n    "))
    }
}

/// Ids as "1, 2, 3".
pub(crate) fn list(nodes: impl IntoIterator<Item = NodeId>) -> String {
    nodes.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(", ")
}
