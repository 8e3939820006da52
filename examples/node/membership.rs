//! The commands that change who is in the cluster.

use entente::{Node, NodeId};

fn id(word: &str) -> Result<NodeId, String> {
    word.parse().map(NodeId).map_err(|_| format!("`{}` is not a node id", word.escape_debug()))
}

/// The reply to a command, if it is one of these.
pub(crate) fn run(node: &Node, verb: &str, arguments: &[&str]) -> Result<Option<String>, String> {
    let changed = match (verb, arguments) {
        ("add", [new]) => node.add_voter(id(new)?),
        ("remove", [old]) => node.remove_node(id(old)?),
        ("replace", [old, new]) => node.replace_voter(id(old)?, id(new)?),
        ("address", [voter, address]) => node.set_address(id(voter)?, address),
        ("members", []) => {
            let members = node.members();
            let list = |ids: &[NodeId]| ids.iter().map(|id| format!(" {id}")).collect::<String>();
            return Ok(Some(format!("voters{}; others{}", list(&members.voters), list(&members.non_voters))));
        }
        _ => return Ok(None),
    };
    changed.map(|()| Some("ok".into())).map_err(|error| error.to_string())
}
