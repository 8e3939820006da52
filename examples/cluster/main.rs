//! Three real processes share a fenced lock, through a crash and a pause.
//!
//! This process only directs. It starts three copies of itself as workers (`worker.rs`), and stands
//! in for the shared resource, a database that checks tokens (`resource.rs`).

mod process;
mod resource;
mod worker;

use std::error::Error;
use std::net::TcpListener;
use std::time::Instant;

use self::process::Process;

type Fallible<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Fallible {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.split_first() {
        None => direct(),
        Some((role, arguments)) if role == "worker" => worker::run(arguments),
        Some(_) => Err("this example takes no arguments".into()),
    }
}

fn direct() -> Fallible {
    let (data, resource) = (tempfile::tempdir()?, resource::start()?);
    let ports = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0"));
    let addresses = ports.map(|port| port?.local_addr()).into_iter().collect::<Result<Vec<_>, _>>()?;
    let start = |id| Process::start(id, data.path(), resource, &addresses);
    let mut nodes = [start(1)?, start(2)?, start(3)?];
    println!("Three processes are up. There is no server: they talk only to each other.");
    let leader: usize = nodes[0].ask("leader")?.parse()?;
    println!("They have elected node {leader} as their leader.");

    println!("\nEach takes the lock in turn, and writes to a resource that refuses old tokens.");
    nodes.iter_mut().try_for_each(take_turn)?;

    println!("\nNode {leader}, the leader, takes the lock and is killed.");
    nodes[leader - 1].ask("lock")?;
    nodes[leader - 1].kill()?;
    let (killed, [first, second]) = (Instant::now(), [leader % 3, (leader + 1) % 3]);
    take_turn(&mut nodes[first])?;
    let (gap, successor) = (killed.elapsed(), nodes[first].ask("leader")?);
    println!("The others waited out its lease and went on after {gap:.1?}, led by node {successor}.");
    println!("Node {leader} starts again from its data directory, and rejoins.");
    nodes[leader - 1] = start(leader)?;
    take_turn(&mut nodes[leader - 1])?;

    let [sleeper, other] = nodes.get_disjoint_mut([first, second])?;
    let token = sleeper.ask("lock")?;
    println!("\nNode {} takes the lock with token {token}, and is paused just before it writes.", sleeper.id);
    sleeper.pause()?;
    take_turn(other)?;
    sleeper.resume()?;
    let (late_write, guard) = (sleeper.ask("write")?, sleeper.ask("check")?);
    println!("Node {} wakes and writes with its old token: {late_write}. Its guard is {guard}.", sleeper.id);
    if (late_write.as_str(), guard.as_str()) != ("refused", "invalid") {
        return Err("the late write should have been refused, and the guard invalid".into());
    }
    println!("\nOne holder at a time, and no stale write got through.");
    Ok(())
}

fn take_turn(node: &mut Process) -> Fallible {
    let (token, write) = (node.ask("lock")?, node.ask("write")?);
    println!("  node {} holds the lock with token {token}; its write is {write}", node.id);
    node.ask("unlock")?;
    if write == "accepted" { Ok(()) } else { Err("a holder's write was refused".into()) }
}
