//! A transport of your own: UDP. Loss, repeats and reordering are the link's business, so all that
//! is left is to say who sent each packet. Anyone can forge that, so it is for closed networks.
//!
//!     cargo run -p entente-io --example udp_transport

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use entente_core::{Inbox, NodeId, Transport, TransportError};

/// With the id and the headers, it fits the smallest packet that IPv6 must carry whole.
const MAX_PACKET: usize = 1200;

struct Udp {
    id: NodeId,
    /// Of every node, this one included.
    addresses: BTreeMap<NodeId, SocketAddr>,
    /// Sending has a socket of its own, which never blocks.
    out: UdpSocket,
    stopped: Arc<AtomicBool>,
}

impl Transport for Udp {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let address = self.addresses[&self.id];
        let fail = |cause| TransportError::new(format!("listen on {address}"), cause);
        let socket = UdpSocket::bind(address).map_err(fail)?;
        socket.set_read_timeout(Some(std::time::Duration::from_millis(200))).map_err(fail)?;
        self.out.set_nonblocking(true).map_err(fail)?;
        let stopped = self.stopped.clone();
        thread::spawn(move || {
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
        });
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
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let any_port = || UdpSocket::bind("127.0.0.1:0").expect("a free port");
    let free = [1, 2, 3].map(|id| (NodeId(id), any_port()));
    let addresses = BTreeMap::from(free.map(|(id, socket)| (id, socket.local_addr().expect("it is bound"))));

    let make = move |id| Udp { id, addresses: addresses.clone(), out: any_port(), stopped: Arc::default() };
    entente_sim::conformance::check_transport(make)?;
    println!("The UDP transport keeps every rule.");
    Ok(())
}
