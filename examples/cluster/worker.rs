//! One copy of the service. This is the part that uses Entente.

use std::io::stdin;
use std::time::{Duration, Instant};

use entente::{Guard, Node, Tcp};

use crate::{Fallible, resource};

/// A voter. The arguments are this node's id, its directory, the resource's address and every node's address.
pub(crate) fn run(arguments: &[String]) -> Fallible {
    let [id, data, resource, addresses @ ..] = arguments else { return Err("too few arguments".into()) };
    let id: u64 = id.parse()?;
    let mut tcp = Tcp::listen(&addresses[id as usize - 1]);
    for (peer, address) in (1..).zip(addresses).filter(|(peer, _)| *peer != id) {
        tcp = tcp.peer(peer, address);
    }
    serve(&Node::builder(id).tcp(tcp).data_dir(data).start()?, resource)
}

/// A client. The arguments are the resource's address and that of any one voter.
pub(crate) fn run_client(arguments: &[String]) -> Fallible {
    let [resource, voter] = arguments else { return Err("a client takes two arguments".into()) };
    serve(&Node::client(Tcp::connect([voter])).start()?, resource)
}

/// From here on, voters and clients are the same.
fn serve(node: &Node, resource: &str) -> Fallible {
    let (mut guard, mut kept): (Option<Guard>, Option<Guard>) = (None, None);
    for command in stdin().lines() {
        match (command?.as_str(), &guard) {
            ("leader", _) => println!("{}", node.observe_leader().changed()?.ok_or("no leader")?.node()),
            ("lock", None) => {
                let held = guard.insert(node.lock_timeout("ledger", Duration::from_secs(15))?);
                println!("{}", held.token());
            }
            // A check of `is_valid` here wouldn't help: the pause could come right after it.
            ("write", Some(held)) => println!("{}", resource::write(resource, held.token())?),
            ("check", held) => println!("{}", validity(held)),
            ("keep", _) => println!("{}", kept.insert(node.lock("a long job")?).token()),
            ("kept", _) => println!("{}", validity(&kept)),
            ("work", _) => println!("{}", work(node)?),
            ("unlock", Some(_)) => {
                guard = None;
                println!("ok");
            }
            (other, _) => return Err(format!("can't `{other}` now").into()),
        }
    }
    Ok(())
}

fn validity(guard: &Option<Guard>) -> &'static str {
    if guard.as_ref().is_some_and(Guard::is_valid) { "valid" } else { "invalid" }
}

/// Takes one new lock after another for a lease, which is how long a crash takes to be dealt with.
fn work(node: &Node) -> Fallible<String> {
    let (began, mut count, mut longest) = (Instant::now(), 0, Duration::ZERO);
    while began.elapsed() < node.lease() {
        let asked = Instant::now();
        node.lock(&format!("job {count}"))?.release();
        (count, longest) = (count + 1, longest.max(asked.elapsed()));
    }
    Ok(format!("{count} locks in the next second, and the longest wait was {longest:.1?}"))
}
