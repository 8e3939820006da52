//! Three voters and three clients, each a real process, share a fenced lock through crashes and a pause.
//!
//! This process only directs. It starts copies of itself as workers (`worker.rs`), and stands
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
        Some((role, arguments)) if role == "client" => worker::run_client(arguments),
        Some(_) => Err("this example takes no arguments".into()),
    }
}

fn direct() -> Fallible {
    let (data, resource) = (tempfile::tempdir()?, resource::start()?);
    let ports = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0"));
    let addresses = ports.map(|port| port?.local_addr()).into_iter().collect::<Result<Vec<_>, _>>()?;
    let start = |id| Process::start(id, data.path(), resource, &addresses);
    let mut nodes = [start(1)?, start(2)?, start(3)?];
    println!("Three voters are up. There is no server: they talk only to each other.");
    let leader: usize = nodes[0].ask("leader")?.parse()?;
    println!("They have elected node {leader} as their leader.");

    println!("\nEach takes the lock in turn, and writes to a resource that refuses old tokens.");
    nodes.iter_mut().try_for_each(take_turn)?;

    println!("\nThree clients start, with no id, port or disk. Each knows the address of one voter.");
    let client = |name, voter| Process::start_client(name, resource, addresses[voter]);
    let [mut doomed, mut busy, mut steady] = [client("A", 0)?, client("B", 1)?, client("C", 2)?];
    [&mut doomed, &mut busy, &mut steady].into_iter().try_for_each(take_turn)?;
    steady.ask("keep")?;

    println!("\nClient A takes the lock and is killed. Client B goes on with other locks meanwhile.");
    doomed.ask("lock")?;
    doomed.kill()?;
    let killed = Instant::now();
    println!("  client B: {}", busy.ask("work")?);
    take_turn(&mut busy)?;
    println!(
        "Only the dead client's lock had to wait for its lease. It passed on after {:.1?}.",
        killed.elapsed()
    );

    println!("\nNode {leader}, the leader, takes the lock and is killed.");
    nodes[leader - 1].ask("lock")?;
    nodes[leader - 1].kill()?;
    let (killed, [first, second]) = (Instant::now(), [leader % 3, (leader + 1) % 3]);
    take_turn(&mut nodes[first])?;
    let (gap, successor) = (killed.elapsed(), nodes[first].ask("leader")?);
    println!("The others waited out its lease and went on after {gap:.1?}, led by node {successor}.");
    let kept = steady.ask("kept")?;
    println!("Client C has held a lock of its own all along. Its guard is {kept}.");
    if kept != "valid" {
        return Err("a client should keep its lock when the leader dies".into());
    }
    println!("Node {leader} starts again from its data directory, and rejoins.");
    nodes[leader - 1] = start(leader)?;
    take_turn(&mut nodes[leader - 1])?;

    let (sleeper, other) = (&mut busy, &mut nodes[second]);
    let token = sleeper.ask("lock")?;
    println!("\nClient B takes the lock with token {token}, and is paused just before it writes.");
    sleeper.pause()?;
    take_turn(other)?;
    sleeper.resume()?;
    let (late_write, guard) = (sleeper.ask("write")?, sleeper.ask("check")?);
    println!("Client B wakes and writes with its old token: {late_write}. Its guard is {guard}.");
    if (late_write.as_str(), guard.as_str()) != ("refused", "invalid") {
        return Err("the late write should have been refused, and the guard invalid".into());
    }
    println!("\nOne holder at a time, and no stale write got through.");
    Ok(())
}

fn take_turn(node: &mut Process) -> Fallible {
    let (token, write) = (node.ask("lock")?, node.ask("write")?);
    println!("  {} holds the lock with token {token}; its write is {write}", node.name);
    node.ask("unlock")?;
    if write == "accepted" { Ok(()) } else { Err("a holder's write was refused".into()) }
}
