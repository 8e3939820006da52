//! The commands that look at the whole cluster, mend it or change it.

use entente::{Node, NodeId};

use crate::caller::milliseconds;

fn id(word: &str) -> Result<NodeId, String> {
    word.parse().map(NodeId).map_err(|_| format!("`{}` is not a node id", word.escape_debug()))
}

/// Who holds a lock. A node that may hold it and is silent soon answers or loses it, so that is waited for.
fn holder(node: &Node, name: &str) -> Result<String, String> {
    loop {
        let state = node.lock_state(name).map_err(|error| error.to_string())?;
        match state.holders.first().and_then(|holder| Some((holder.token?, holder))) {
            Some((token, holder)) => return Ok(format!("held {token} {holder}")),
            None if state.is_free() => return Ok("free".into()),
            None => {}
        }
    }
}

/// The reply to a command, if it is one of these.
pub(crate) fn run(node: &Node, verb: &str, arguments: &[&str]) -> Result<Option<String>, String> {
    let changed = match (verb, arguments) {
        ("add", [new]) => node.add_voter(id(new)?),
        ("remove", [old]) => node.remove_node(id(old)?),
        ("readmit", [old]) => node.readmit(id(old)?),
        ("lease", [millis]) => node.set_lease(milliseconds(millis)?),
        ("revoke", [name]) => node.revoke(name).map(drop),
        ("holder", [name]) => return holder(node, name).map(Some),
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
