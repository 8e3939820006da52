//! A transport on tokio, and what a stalled executor then costs.
//!
//!     cargo run --example tokio_transport
//!
//! The built-in transport has threads of its own, so a task that blocks the executor can't stop a heartbeat. This one
//! receives on the executor. If that stalls, the node hears nothing: each of its calls waits, and after most of a lease
//! all its locks are lost. If it is the leader, the whole cluster grants nothing for about a lease. That is safe, since
//! a guard reads the clock itself. To avoid it, give the transport a runtime that runs nothing else.
//!
//! It is UDP among members, with no check of the sender, so it suits only a closed network.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::OnceLock;
use std::time::Duration;

use entente::io::MemoryStorage;
use entente::protocol::{Inbox, TransportError};
use entente::{Node, NodeId, Transport};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

const MAX_PACKET: usize = 1200;

struct OnTokio {
    executor: Handle,
    /// It never blocks. The node's own threads send on it, since `send` must not wait for a task.
    socket: UdpSocket,
    peers: BTreeMap<NodeId, SocketAddr>,
    reader: OnceLock<JoinHandle<()>>,
}

impl Transport for OnTokio {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let _within = self.executor.enter();
        let socket = self.socket.set_nonblocking(true).and_then(|()| self.socket.try_clone());
        let socket = socket.and_then(tokio::net::UdpSocket::from_std);
        let socket = socket.map_err(|cause| TransportError::new("read the socket on tokio", cause))?;
        let senders = BTreeMap::from_iter(self.peers.iter().map(|(id, address)| (*address, *id)));
        let read = async move {
            let mut packet = [0; MAX_PACKET];
            loop {
                // The node does its work within `deliver`, and never blocks there.
                if let Ok((length, source)) = socket.recv_from(&mut packet).await
                    && let Some(from) = senders.get(&source)
                {
                    inbox.deliver(*from, &packet[..length]);
                }
            }
        };
        self.reader.get_or_init(|| self.executor.spawn(read));
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        // The link above repeats what is lost.
        let _lost = self.peers.get(&to).map(|address| self.socket.send_to(packet, address));
    }

    fn max_packet(&self) -> usize {
        MAX_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        self.peers.keys().copied().collect()
    }

    fn stop(&self) {
        self.reader.get().inspect(|reader| reader.abort());
    }
}

/// An executor on a thread of its own, as each of three processes would have.
fn executor() -> std::io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(handle)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let sockets =
        [UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?];
    let addresses = sockets.iter().map(UdpSocket::local_addr).collect::<Result<Vec<_>, _>>()?;
    let mut nodes = Vec::new();
    for (id, socket) in (1..).map(NodeId).zip(sockets) {
        let peers = (1..).map(NodeId).zip(addresses.clone()).filter(|(peer, _)| *peer != id).collect();
        let executor = executor()?;
        let transport = OnTokio { executor: executor.clone(), socket, peers, reader: OnceLock::new() };
        nodes.push((Node::builder(id).transport(transport).storage(MemoryStorage::new()).start()?, executor));
    }
    let [(first, its_executor), (second, _), _] = &nodes[..] else { unreachable!("there are three") };

    let guard = first.lock("ledger")?;
    println!("Node 1 holds the lock, with token {}.", guard.token());
    let stall = 3 * first.lease() + Duration::from_secs(1);
    its_executor.spawn(async move { std::thread::sleep(stall) });
    println!("A task blocks its executor for {stall:?}, so it receives nothing.");
    let next = second.lock("ledger")?;
    assert!(!guard.is_valid() && next.token() > guard.token());
    println!("Its guard is lost, and node 2 has the lock with token {}.", next.token());
    next.release();
    println!("The executor runs again, and node 1 gets token {}.", first.lock("ledger")?.token());
    Ok(())
}
