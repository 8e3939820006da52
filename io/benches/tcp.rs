//! Round trips between two processes, beside bare blocking sockets. As with a remote lock, the
//! caller sends, the other process answers from its reader, and the caller's reader wakes it.
//!
//!     cargo bench -p entente-io --bench tcp
//!     taskset -c 0 cargo bench -p entente-io --bench tcp     # all on one core

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{env, thread};

use entente_core::{Inbox, NodeId, Receiver, Transport};
use entente_io::Tcp;
use parking_lot::{Condvar, Mutex};

const KINDS: [&str; 3] = ["bare sockets", "Tcp, never polling", "Tcp"];

fn tcp(kind: &str, address: &str) -> Tcp {
    if kind == KINDS[1] { Tcp::listen(address).spin(Duration::ZERO) } else { Tcp::listen(address) }
}

struct Echo(Weak<Tcp>);

impl Receiver for Echo {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let Some(tcp) = self.0.upgrade() else { return };
        packets.for_each(|packet| tcp.send(from, &packet[..8]));
    }
}

/// The other process. It ends when its input does.
fn serve(kind: &str, address: &str) -> io::Result<()> {
    let tcp = Arc::new(tcp(kind, address));
    if kind == KINDS[0] {
        let listener = TcpListener::bind(address)?;
        println!("{}", listener.local_addr()?);
        let (mut stream, mut bytes) = (listener.accept()?.0, [0; 64]);
        stream.set_nodelay(true)?;
        while stream.read_exact(&mut bytes).is_ok() {
            stream.write_all(&bytes[..8])?;
        }
    } else {
        tcp.start(Inbox::new(NodeId(2), "bench", Arc::new(Echo(Arc::downgrade(&tcp))))).unwrap();
        println!("{}", tcp.local_addr().unwrap());
    }
    io::stdin().read_to_end(&mut Vec::new()).map(drop)
}

struct Server(Child, String);

impl Server {
    fn start(kind: &str, address: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["serve", kind, address]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = Self(command.spawn().unwrap(), String::new());
        server.1 = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// The highest number that has come back.
#[derive(Default)]
struct Answers(Mutex<u64>, Condvar);

impl Receiver for Answers {
    fn receive(&self, _: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        *self.0.lock() = u64::from_le_bytes(packets.last().unwrap().try_into().unwrap());
        self.1.notify_one();
    }
}

struct Client(Tcp, Arc<Answers>);

impl Client {
    fn start(kind: &str, server: &Server) -> Self {
        let client = Self(tcp(kind, "127.0.0.1:0").peer(2, &server.1), Arc::default());
        client.0.start(Inbox::new(NodeId(1), "bench", client.1.clone())).unwrap();
        client
    }

    /// Sends a packet, and says whether the answer came in time.
    fn ask(&self, number: u64, packet: &mut [u8], timeout: Duration) -> bool {
        packet[..8].copy_from_slice(&number.to_le_bytes());
        self.0.send(NodeId(2), packet);
        !self.1.1.wait_while_for(&mut self.1.0.lock(), |answered| *answered < number, timeout).timed_out()
    }
}

fn round_trips(kind: &str, times: &mut Vec<Duration>) {
    let server = Server::start(kind, "127.0.0.1:0");
    let mut measure = |trip: &mut dyn FnMut(u64)| {
        let end = Instant::now() + Duration::from_millis(400);
        for (number, began) in (1..).map(|number| (number, Instant::now())).take_while(|(_, now)| *now < end)
        {
            trip(number);
            times.push(began.elapsed());
        }
    };
    let mut packet = [0; 64];
    if kind == KINDS[0] {
        let mut stream = TcpStream::connect(&server.1).unwrap();
        stream.set_nodelay(true).unwrap();
        measure(&mut |_| {
            stream.write_all(&packet).and_then(|()| stream.read_exact(&mut packet[..8])).unwrap()
        });
    } else {
        let client = Client::start(kind, &server);
        measure(&mut |number| assert!(client.ask(number, &mut packet, Duration::from_secs(10))));
    }
}

fn main() {
    if let [_, serving, kind, address] = &*Vec::from_iter(env::args())
        && serving == "serve"
    {
        return serve(kind, address).unwrap();
    }
    let mut rows = KINDS.map(|kind| (kind, Vec::new()));
    for _ in 0..5 {
        rows.iter_mut().for_each(|(kind, times)| round_trips(kind, times));
    }
    println!("{:<20} {:>9} {:>9} {:>9}", "round trip", "median", "p99", "mean");
    for (kind, mut times) in rows {
        times.sort();
        let (count, total) = (times.len(), times.iter().sum::<Duration>());
        println!(
            "{kind:<20} {:>9.1?} {:>9.1?} {:>9.1?}",
            times[count / 2],
            times[count * 99 / 100],
            total / count as u32
        );
    }

    let mut server = Server::start("Tcp", "127.0.0.1:0");
    let (client, mut packet, began) = (Client::start("Tcp", &server), vec![0; 64 << 10], Instant::now());
    for window in 1..=500 {
        (1..32).for_each(|_| client.0.send(NodeId(2), &packet));
        assert!(client.ask(window, &mut packet, Duration::from_secs(10)));
    }
    println!(
        "\npackets of 64 KiB: {:.0} MB/s",
        (500 * 32 * packet.len()) as f64 / 1e6 / began.elapsed().as_secs_f64()
    );

    let mut worst = Duration::ZERO;
    for round in 1..=8 {
        let address = server.1.clone();
        drop(server);
        thread::sleep(Duration::from_millis(300 + 10 * round));
        server = Server::start("Tcp", &address);
        let began = Instant::now();
        while !client.ask(1000 + round, &mut [0; 8], Duration::from_millis(1)) {}
        worst = worst.max(began.elapsed());
    }
    println!("a restarted peer that doesn't dial us is reached in {worst:.0?} at worst");
}
