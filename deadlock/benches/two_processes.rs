//! The time from the wait that closes a cycle across two processes to its victim's verdict, over TCP.
//!
//! `cargo bench -p entente-deadlock --bench two_processes`
//!
//! It times edge chasing alone: the locks are a fixed script. In round `r`, each process has an owner that
//! holds one lock and waits for the other's. The victim is in each process by turns.

use std::error::Error;
use std::io::{BufRead, BufReader, stdin};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use entente_core::{Environment, NodeId, Runner};
use entente_deadlock::chase::{Blocker, EdgeChasing, Host, Probes, Request, Verdict, Waiter};
use entente_deadlock::{Standing, Victim};
use entente_io::{MemoryStorage, SystemClock, Tcp};

const ROUNDS: u64 = 1000;
const TARGET: Duration = Duration::from_millis(5);

/// A node and a round. Each owner holds the lock of its own name.
type Name = (u64, u64);
type Found = Verdict<Name, Name>;
type Node = Runner<EdgeChasing<Script>, Sender<Found>>;

struct Script(u64);

impl Host for Script {
    type Owner = Name;
    type Resource = Name;

    fn waits(&self, &(node, round): &Name) -> Vec<Waiter<Name, Name>> {
        let standing = Standing::new((node + round) % 2);
        Vec::from_iter(
            (node == self.0)
                .then(|| Waiter::new(round, (node, round), (3 - node, round), standing).anywhere()),
        )
    }

    fn blockers(&self, waiter: &Waiter<Name, Name>, _: NodeId) -> Vec<Blocker<Name>> {
        Vec::from_iter((waiter.resource.0 == self.0).then(|| Blocker::new(waiter.resource, 0)))
    }
}

fn start(id: u64, tcp: Tcp) -> Result<(Node, Receiver<Found>), Box<dyn Error>> {
    // No timer helps within the run.
    let probes = Probes::new(Victim::Youngest).period(Duration::from_secs(3600));
    let ((events, verdicts), storage) = (mpsc::channel(), MemoryStorage::new());
    let environment = Environment::new(NodeId(id), tcp, SystemClock, &storage);
    let node = Runner::start(EdgeChasing::new(probes, Script(id)), events, environment)?;
    node.request(Request::Members(vec![NodeId(1), NodeId(2)]));
    Ok((node, verdicts))
}

/// Prints its address, then the round of each victim, until its input closes.
fn second_process(first: &str) -> Result<(), Box<dyn Error>> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let (_node, verdicts) = start(2, Tcp::from_listener(listener).peer(1, first))?;
    println!("{address}");
    thread::spawn(move || verdicts.iter().for_each(|verdict| println!("{}", verdict.wait)));
    stdin().read_line(&mut String::new())?;
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Ok(first) = env::var("FIRST_PROCESS") {
        return second_process(&first);
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut command = Command::new(env::current_exe()?);
    command.env("FIRST_PROCESS", listener.local_addr()?.to_string());
    let mut second = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(second.stdout.take().ok_or("no pipe")?).lines();
    let mut line = move || lines.next().unwrap_or_else(|| Err(std::io::ErrorKind::UnexpectedEof.into()));
    let (node, verdicts) = start(1, Tcp::from_listener(listener).peer(2, line()?))?;

    let mut times = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS + 2 {
        let closed = Instant::now();
        node.request(Request::Blocked((1, round)));
        let victim = if round % 2 == 0 { verdicts.recv()?.wait } else { line()?.parse()? };
        // The first two rounds wait for the connection.
        times[round as usize % 2].extend((round >= 2).then(|| closed.elapsed()));
        assert_eq!(victim, round, "each cycle has exactly one victim");
        // Idle threads have to be woken, as they would be in real life.
        thread::sleep(Duration::from_millis(1));
    }
    assert!(second.wait()?.success() && verdicts.try_recv().is_err() && line().is_err());

    println!("{:<26}{:>10}{:>10}{:>10}", "victim in", "median", "99%", "worst");
    for (place, times) in ["the closing process", "the other process"].into_iter().zip(&mut times) {
        times.sort_unstable();
        let [median, high, worst] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!("{place:<26}{median:>10.0?}{high:>10.0?}{worst:>10.0?}");
    }
    let met = times.iter().all(|times| times[times.len() * 99 / 100] < TARGET);
    met.then_some(()).ok_or_else(|| format!("more than 1% of the cycles took over {TARGET:?}").into())
}
