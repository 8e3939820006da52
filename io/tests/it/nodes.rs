//! What the tests of transports share. Every address here is a loopback port that the test holds.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use entente_core::{Inbox, NodeId, Receiver, Transport};
use entente_io::Tcp;
use parking_lot::Mutex;

/// Against hangs only.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub(crate) fn until(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < PATIENCE, "never happened: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

#[derive(Default)]
pub(crate) struct Heard {
    pub(crate) packets: Mutex<Vec<(u64, Vec<u8>)>>,
    pub(crate) deliveries: Mutex<Vec<usize>>,
    pub(crate) refusals: Mutex<Vec<(u64, String)>>,
}

impl Receiver for Heard {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let packets: Vec<_> = packets.map(|packet| (from.0, packet.to_vec())).collect();
        self.deliveries.lock().push(packets.len());
        self.packets.lock().extend(packets);
    }

    fn refused(&self, peer: NodeId, reason: &str) {
        self.refusals.lock().push((peer.0, reason.to_owned()));
    }
}

pub(crate) struct Node<T = Tcp> {
    pub(crate) id: u64,
    pub(crate) transport: T,
    pub(crate) heard: Arc<Heard>,
}

impl<T: Transport> Node<T> {
    pub(crate) fn start(id: u64, transport: T) -> Self {
        Self::start_in("test", id, transport)
    }

    pub(crate) fn start_in(cluster: &str, id: u64, transport: T) -> Self {
        let heard = Arc::<Heard>::default();
        transport.start(Inbox::new(NodeId(id), cluster, heard.clone())).unwrap();
        Self { id, transport, heard }
    }

    pub(crate) fn send(&self, to: u64, packet: &[u8]) {
        self.transport.send(NodeId(to), packet);
    }

    pub(crate) fn has(&self, from: u64, packet: &[u8]) -> bool {
        self.heard.packets.lock().iter().any(|(sender, bytes)| *sender == from && bytes == packet)
    }

    /// Sends a new packet until it arrives.
    #[track_caller]
    pub(crate) fn reach(&self, other: &Self) {
        let packet = format!("{:?}", Instant::now());
        until("a packet arrives", || {
            self.send(other.id, packet.as_bytes());
            other.has(self.id, packet.as_bytes())
        });
    }

    #[track_caller]
    pub(crate) fn await_refusal(&self, peer: u64, words: &str) {
        let began = Instant::now();
        until(words, || {
            let refusals = self.heard.refusals.lock();
            assert!(began.elapsed() < PATIENCE / 2, "{words:?} is not among {refusals:#?}");
            refusals.iter().any(|(id, reason)| *id == peer && reason.contains(words))
        });
    }
}

impl Node {
    pub(crate) fn address(&self) -> SocketAddr {
        self.transport.local_addr().unwrap()
    }

    pub(crate) fn connect(&self) -> TcpStream {
        connect(self.address())
    }

    /// A bare socket that has shaken hands as node `id`.
    pub(crate) fn connect_as(&self, id: u64) -> TcpStream {
        let mut stream = self.connect();
        assert_eq!(shake_hands(&mut stream, &hello(id, self.id)).unwrap(), "");
        stream
    }
}

pub(crate) fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub(crate) fn port() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// One that never takes a bare socket's silence, or a loaded machine, for a dead connection.
pub(crate) fn patient() -> Tcp {
    Tcp::listen("127.0.0.1:0").timeout(10 * PATIENCE)
}

/// Written from the documented layout, so that a change to the wire fails the tests.
pub(crate) fn hello(from: u64, to: u64) -> Vec<u8> {
    [b"ENT-WIRE\x01\0\x01\0", &from.to_le_bytes()[..], &to.to_le_bytes(), &[7; 8], b"\x04\0test"].concat()
}

/// Plays the dialler, and returns the refusal in the answer.
pub(crate) fn shake_hands(stream: &mut (impl Read + Write), hello: &[u8]) -> std::io::Result<String> {
    stream.write_all(hello)?;
    let mut fixed = [0; 38];
    stream.read_exact(&mut fixed)?;
    let mut texts = vec![0; usize::from(fixed[36]) + usize::from(fixed[37])];
    stream.read_exact(&mut texts)?;
    if fixed[37] == 0 {
        stream.write_all(hello)?;
    }
    Ok(String::from_utf8_lossy(&texts[fixed[36].into()..]).into_owned())
}

pub(crate) fn frame(packet: &[u8]) -> Vec<u8> {
    [&(packet.len() as u32 + 4).to_le_bytes(), &crc32fast::hash(packet).to_le_bytes(), packet].concat()
}

pub(crate) fn read_packet(stream: &mut impl Read) -> Vec<u8> {
    let mut length = [0; 4];
    while length == [0; 4] {
        stream.read_exact(&mut length).unwrap();
    }
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
    stream.read_exact(&mut bytes).unwrap();
    assert!(frame(&bytes[4..])[4..] == bytes);
    bytes.split_off(4)
}

#[track_caller]
pub(crate) fn await_close(mut stream: impl Read) {
    if let Err(error) = std::io::copy(&mut stream, &mut std::io::sink()) {
        use std::io::ErrorKind::{TimedOut, WouldBlock};
        assert!(!matches!(error.kind(), TimedOut | WouldBlock), "it stayed open");
    }
}
