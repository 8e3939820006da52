//! A transport on UDP. Loss, repeats and reordering are the link's business, so all that is left is
//! to say who sent each packet. Anyone can forge that, so it is for closed networks.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use entente::protocol::{Inbox, TransportError};
use entente::{NodeId, Transport};

/// With the id and the headers, it fits the smallest packet that IPv6 must carry whole.
const MAX_PACKET: usize = 1200;

pub(crate) struct Udp {
    id: NodeId,
    /// Of every node, this one included.
    addresses: BTreeMap<NodeId, SocketAddr>,
    /// Sending has a socket of its own, which never blocks.
    out: UdpSocket,
    stopped: Arc<AtomicBool>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

impl Udp {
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
            // The port is free by the time the inbox is let go.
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
