//! One copy of the service. This is the part that uses Entente.

use std::io::stdin;
use std::time::Duration;

use entente::{Guard, Node, Tcp};

use crate::{Fallible, resource};

/// The arguments are this node's id, its directory, the resource's address and every node's address.
pub(crate) fn run(arguments: &[String]) -> Fallible {
    let [id, data, resource, addresses @ ..] = arguments else { return Err("too few arguments".into()) };
    let id: u64 = id.parse()?;
    let mut tcp = Tcp::listen(&addresses[id as usize - 1]);
    for (peer, address) in (1..).zip(addresses).filter(|(peer, _)| *peer != id) {
        tcp = tcp.peer(peer, address);
    }
    let node = Node::builder(id).tcp(tcp).data_dir(data).start()?;

    let mut guard: Option<Guard> = None;
    for command in stdin().lines() {
        match (command?.as_str(), &guard) {
            ("leader", _) => println!("{}", node.observe_leader().changed()?.ok_or("no leader")?.node()),
            ("lock", None) => {
                let held = guard.insert(node.lock_timeout("ledger", Duration::from_secs(15))?);
                println!("{}", held.token());
            }
            // A check of `is_valid` here wouldn't help: the pause could come right after it.
            ("write", Some(held)) => println!("{}", resource::write(resource, held.token())?),
            ("check", Some(held)) => println!("{}", if held.is_valid() { "valid" } else { "invalid" }),
            ("unlock", Some(_)) => {
                guard = None;
                println!("ok");
            }
            (other, _) => return Err(format!("can't `{other}` now").into()),
        }
    }
    Ok(())
}
