//! The time from the request that closes a cycle across two processes to its victim's error.
//!
//! `cargo bench --bench deadlock`
//!
//! Each process is a node, over TCP. In each round both take a lock, the second
//! waits for the first's, and the first closes the cycle. The victim is in each process by turns; when it
//! is in the second, the time includes a line through a pipe.

use std::io::{BufRead, BufReader, Write, stdin};
use std::net::TcpListener;
use std::pin::Pin;
use std::process::{Command, Stdio};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{env, thread};

use entente::deadlock::Victim;
use entente::io::MemoryStorage;
use entente::{Error, Node, Tcp, block_on};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 1000;
const TARGET: Duration = Duration::from_millis(5);

fn start(id: u64, listener: TcpListener, peer: &str) -> Result<Node, Error> {
    let tcp = Tcp::from_listener(listener).peer(3 - id, peer);
    Node::builder(id).tcp(tcp).storage(MemoryStorage::new()).deadlock_victim(Victim::LowestPriority).start()
}

/// Prints its address. Then, for each line of input, it says when it waits and how the wait ended.
fn second_process(first: &str) -> Outcome {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    let node = start(2, listener, first)?;
    for round in stdin().lines() {
        let (round, owner) = (round?, node.owner());
        let _held = owner.lock(&format!("second {round}"))?;
        let mut wanted = owner.lock_async(&format!("first {round}"));
        assert!(Pin::new(&mut wanted).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        println!("waiting");
        match block_on(wanted) {
            Err(Error::Deadlock(_)) => println!("victim"),
            granted => granted.map(|_| println!("granted"))?,
        }
    }
    Ok(())
}

fn main() -> Outcome {
    if let Ok(first) = env::var("FIRST_PROCESS") {
        return second_process(&first);
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut command = Command::new(env::current_exe()?);
    command.env("FIRST_PROCESS", listener.local_addr()?.to_string());
    let mut second = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut rounds = second.stdin.take().ok_or("no pipe")?;
    let mut lines = BufReader::new(second.stdout.take().ok_or("no pipe")?).lines();
    let mut line = move || lines.next().unwrap_or_else(|| Err(std::io::ErrorKind::UnexpectedEof.into()));
    let node = start(1, listener, &line()?)?;

    let mut times = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        let (owner, gives_way) = (node.owner(), round % 2 == 0);
        owner.set_priority(if gives_way { -1 } else { 1 });
        let held = owner.lock(&format!("first {round}"))?;
        writeln!(rounds, "{round}")?;
        assert_eq!(line()?, "waiting");
        // Let the second process's probe find nothing, and every thread fall asleep.
        thread::sleep(TARGET);

        let closed = Instant::now();
        let mut wanted = owner.lock_async(&format!("second {round}"));
        if gives_way {
            assert!(matches!(block_on(wanted), Err(Error::Deadlock(_))));
            times[0].push(closed.elapsed());
            drop(held);
            assert_eq!(line()?, "granted");
        } else {
            let early = Pin::new(&mut wanted).poll(&mut Context::from_waker(Waker::noop()));
            assert_eq!(line()?, "victim");
            times[1].push(closed.elapsed());
            drop(if let Poll::Ready(granted) = early { granted } else { block_on(wanted) }?);
        }
    }
    drop(rounds);
    assert!(second.wait()?.success());

    println!("{:<26}{:>10}{:>10}{:>10}", "victim in", "median", "99%", "worst");
    for (place, times) in ["the closing process", "the other process"].into_iter().zip(&mut times) {
        times.sort_unstable();
        let [median, high, worst] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!("{place:<26}{median:>10.1?}{high:>10.1?}{worst:>10.1?}");
    }
    let met = times.iter().all(|times| times[times.len() * 99 / 100] < TARGET);
    met.then_some(()).ok_or_else(|| format!("more than 1% of the cycles took over {TARGET:?}").into())
}
