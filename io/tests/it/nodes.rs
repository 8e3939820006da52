//! A started transport, with a record of all that it delivered and refused.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use entente_core::{Inbox, NodeId, Receiver, Transport};
use entente_io::Tcp;
use parking_lot::Mutex;

use crate::sockets::{TIMEOUT, connect, hello, shake_hands, until};

/// A packet that makes its receiver panic.
const POISON: &[u8] = b"poison";

#[derive(Default)]
pub(crate) struct Heard {
    pub(crate) packets: Mutex<Vec<(u64, Vec<u8>)>>,
    pub(crate) deliveries: Mutex<Vec<usize>>,
    pub(crate) refusals: Mutex<Vec<(u64, String)>>,
    pub(crate) connections: Mutex<Vec<u64>>,
    panicked: AtomicBool,
}

impl Receiver for Heard {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let packets: Vec<_> = packets.map(|packet| (from.0, packet.to_vec())).collect();
        if packets.iter().any(|(_, packet)| packet == POISON) {
            self.panicked.store(true, SeqCst);
            panic!("the receiver was sent POISON");
        }
        self.deliveries.lock().push(packets.len());
        self.packets.lock().extend(packets);
    }

    fn admitted(&self, peer: NodeId) {
        self.connections.lock().push(peer.0);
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

    /// Makes the other node's receiver panic during a delivery.
    #[track_caller]
    pub(crate) fn poison(&self, other: &Self) {
        until("the receiver panics", || {
            self.send(other.id, POISON);
            other.heard.panicked.load(SeqCst)
        });
    }

    /// Waits until it has been told this many times that it is connected to `peer`.
    #[track_caller]
    pub(crate) fn await_connections(&self, peer: u64, count: usize) {
        until("it is connected", || {
            self.heard.connections.lock().iter().filter(|id| **id == peer).count() >= count
        });
    }

    #[track_caller]
    pub(crate) fn await_refusal(&self, peer: u64, words: &str) {
        let began = Instant::now();
        until(words, || {
            let refusals = self.heard.refusals.lock();
            assert!(began.elapsed() < TIMEOUT / 2, "{words:?} is not among {refusals:#?}");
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

/// The id of the client with this number.
pub(crate) fn client_id(number: u64) -> u64 {
    NodeId::client(number).0
}

/// A client's transport with the timeout of [`tolerant_tcp`].
pub(crate) fn tolerant_client(seeds: impl IntoIterator<Item = SocketAddr>) -> Tcp {
    Tcp::connect(seeds).timeout(10 * TIMEOUT)
}

/// A transport whose timeout is so long that neither a silent socket nor a loaded machine makes it close
/// a connection.
pub(crate) fn tolerant_tcp() -> Tcp {
    Tcp::listen("127.0.0.1:0").timeout(10 * TIMEOUT)
}
