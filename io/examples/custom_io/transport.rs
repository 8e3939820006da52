//! A transport on UDP. The link above it deals with loss, repeats and reordering, so the transport
//! only has to say who sent each packet. Anyone can forge that, so use it only on a closed network.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use entente_core::{Inbox, NodeId, Transport, TransportError};

/// With our header and those of UDP and IP, it fits the smallest packet that IPv6 must carry whole.
const MAX_PACKET: usize = 1200;
/// Each datagram begins with the sender's id and the port at which it listens.
const HEADER: usize = 10;
/// Clients come and go, so the address of one that has been silent for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Udp {
    listen: SocketAddr,
    /// The address of every other member.
    peers: BTreeMap<NodeId, SocketAddr>,
    /// Where each client's last packet came from, and when.
    clients: Arc<Mutex<BTreeMap<NodeId, (SocketAddr, Instant)>>>,
    header: OnceLock<Vec<u8>>,
    /// Sending has a socket of its own, which never blocks.
    out: UdpSocket,
    stopped: Arc<AtomicBool>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

impl Udp {
    /// Picks a free loopback port for each id, and returns a function that makes a member's transport, or
    /// with `None` a client's.
    pub(crate) fn on_loopback(ids: [NodeId; 3]) -> impl Fn(Option<NodeId>) -> Self + Clone {
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        let sockets = ids.map(|id| (id, UdpSocket::bind(any_port).expect("a free port")));
        let addresses = BTreeMap::from(sockets.map(|(id, it)| (id, it.local_addr().expect("it is bound"))));
        move |id| {
            let mut peers = addresses.clone();
            let listen = id.and_then(|id| peers.remove(&id)).unwrap_or(any_port);
            Self::new(listen, peers).expect("a free port")
        }
    }

    pub(crate) fn new(listen: SocketAddr, peers: BTreeMap<NodeId, SocketAddr>) -> std::io::Result<Self> {
        let out = UdpSocket::bind((listen.ip(), 0))?;
        out.set_nonblocking(true)?;
        let (clients, header, stopped, reader) = Default::default();
        Ok(Self { listen, peers, clients, header, out, stopped, reader })
    }
}

impl Transport for Udp {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let fail = |cause| TransportError::new(format!("listen on {}", self.listen), cause);
        let socket = UdpSocket::bind(self.listen).map_err(fail)?;
        socket.set_read_timeout(Some(Duration::from_millis(100))).map_err(fail)?;
        // A client draws its id as it starts, so the id comes from the inbox.
        let port = socket.local_addr().map_err(fail)?.port();
        self.header.get_or_init(|| [&inbox.id().0.to_le_bytes()[..], &port.to_le_bytes()].concat());

        let (clients, stopped) = (self.clients.clone(), self.stopped.clone());
        *self.reader.lock().unwrap() = Some(thread::spawn(move || {
            let (mut buffer, mut swept) = ([0; HEADER + MAX_PACKET], Instant::now());
            while !stopped.load(Ordering::Relaxed) {
                if let Ok((length, mut source)) = socket.recv_from(&mut buffer)
                    && let Some((from, rest)) = buffer[..length].split_first_chunk()
                    && let Some((port, packet)) = rest.split_first_chunk()
                {
                    let from = NodeId(u64::from_le_bytes(*from));
                    if from.is_client() {
                        source.set_port(u16::from_le_bytes(*port));
                        clients.lock().unwrap().insert(from, (source, Instant::now()));
                    }
                    inbox.deliver(from, packet);
                }
                if swept.elapsed() > FORGET_AFTER {
                    clients.lock().unwrap().retain(|_, (_, heard)| *heard > swept);
                    swept = Instant::now();
                }
            }
            // Closed first, so that the port is free by the time that the inbox is dropped.
            drop(socket);
        }));
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        let client = || self.clients.lock().unwrap().get(&to).map(|(address, _)| *address);
        if let (Some(header), Some(address)) =
            (self.header.get(), self.peers.get(&to).copied().or_else(client))
        {
            let _ = self.out.send_to(&[header, packet].concat(), address);
        }
    }

    fn max_packet(&self) -> usize {
        MAX_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        self.peers.keys().copied().collect()
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        let reader = self.reader.lock().unwrap().take();
        reader.filter(|reader| reader.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}
