//! A transport on UDP. The link above it deals with loss, repeats and reordering, so the transport
//! only has to say who sent each packet. Anyone can forge that, so use it only on a closed network.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use entente_core::{Inbox, NodeId, Transport, TransportError};

/// With the id and the headers, it fits the smallest packet that IPv6 must carry whole.
const MAX_PACKET: usize = 1200;

pub(crate) struct Udp {
    id: NodeId,
    /// The address of every node, this one included.
    addresses: BTreeMap<NodeId, SocketAddr>,
    /// Sending has a socket of its own, which never blocks.
    out: UdpSocket,
    stopped: Arc<AtomicBool>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

impl Udp {
    /// Picks a free loopback port for each id, and returns a function that makes a node's transport.
    pub(crate) fn on_loopback(ids: [NodeId; 3]) -> impl Fn(NodeId) -> Self + Clone {
        let sockets = ids.map(|id| (id, UdpSocket::bind("127.0.0.1:0").expect("a free port")));
        let addresses = BTreeMap::from(sockets.map(|(id, it)| (id, it.local_addr().expect("it is bound"))));
        move |id| Self::new(id, addresses.clone()).expect("a free port")
    }

    pub(crate) fn new(id: NodeId, addresses: BTreeMap<NodeId, SocketAddr>) -> std::io::Result<Self> {
        let out = UdpSocket::bind((addresses[&id].ip(), 0))?;
        out.set_nonblocking(true)?;
        Ok(Self { id, addresses, out, stopped: Arc::default(), reader: Mutex::default() })
    }
}

impl Transport for Udp {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let (address, stopped) = (self.addresses[&self.id], self.stopped.clone());
        let fail = |cause| TransportError::new(format!("listen on {address}"), cause);
        let socket = UdpSocket::bind(address).map_err(fail)?;
        socket.set_read_timeout(Some(Duration::from_millis(100))).map_err(fail)?;
        *self.reader.lock().unwrap() = Some(thread::spawn(move || {
            let mut buffer = [0; 8 + MAX_PACKET];
            while !stopped.load(Ordering::Relaxed) {
                if let Ok(length) = socket.recv(&mut buffer)
                    && let Some((from, packet)) = buffer[..length].split_first_chunk()
                {
                    inbox.deliver(NodeId(u64::from_le_bytes(*from)), packet);
                }
            }
            // Closed first, so that the port is free by the time that the inbox is dropped.
            drop(socket);
        }));
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        if let Some(address) = self.addresses.get(&to) {
            let _ = self.out.send_to(&[&self.id.0.to_le_bytes(), packet].concat(), address);
        }
    }

    fn max_packet(&self) -> usize {
        MAX_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        self.addresses.keys().copied().filter(|&id| id != self.id).collect()
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        let reader = self.reader.lock().unwrap().take();
        reader.filter(|reader| reader.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}
