//! Packets over TCP.
//!
//! Waking a thread costs more than TCP does, so no packet passes from one thread to another.
//! The thread that sends a packet writes it to the socket itself (`outbox.rs`). One thread reads all the
//! sockets and delivers what it read to the node (`reader.rs`), unless a caller that waits does so in its place
//! (`reading.rs`). A second thread makes connections (`connector.rs`), and sleeps while every peer is connected.

mod address;
mod checksum;
mod connector;
mod dialler;
mod gate;
mod handshake;
mod hello;
mod inbound;
mod listener;
mod outbox;
mod peers;
mod reader;
mod reading;
mod seeds;
mod shared;
mod spin;
mod start;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "tls")]
pub(crate) mod tls;

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{self, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use entente_core::internal::MAX_CLIENT_LINKS;
use entente_core::{Inbox, NodeId, Transport, TransportError};
use mio::{Events, Poll, Token};
use parking_lot::Mutex;

use self::reading::{Reading, is_reading_caller};
use self::shared::{Notice, Shared, TICKS_PER_TIMEOUT};
use self::stream::Security;
use crate::frames::MAX_PACKET;

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

/// A [`Transport`] over TCP. It has two threads, however many peers there are, and needs no async
/// runtime. Dropping it stops it.
///
/// ```
/// use entente_io::Tcp;
///
/// let tcp = Tcp::listen("127.0.0.1:7001").peer(2, "127.0.0.1:7002").peer(3, "localhost:7003");
/// let for_a_client = Tcp::connect(["127.0.0.1:7001", "127.0.0.1:7002"]);
/// ```
///
/// An address is `HOST:PORT`, and a name is resolved at each dial. Mistakes in the set-up are
/// reported when the node starts. Peers may start in any order, and are dialled until they answer.
/// A client, or any node that isn't among the peers, may dial in, and is answered over its own connection.
///
/// Addresses other than loopback need TLS or [`allow_plaintext`](Self::allow_plaintext).
#[must_use]
pub struct Tcp {
    listen: Listen,
    advertised: Option<String>,
    peers: Vec<(NodeId, String)>,
    security: Security,
    timeout: Duration,
    spin: Duration,
    max_clients: usize,
    running: OnceLock<Running>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Running {
    shared: Arc<Shared>,
    address: Option<SocketAddr>,
    /// It is gone, with its descriptors, once the transport's thread has ended.
    reading: Weak<Reading>,
}

#[derive(Debug)]
enum Listen {
    At(String),
    Bound(Mutex<Option<TcpListener>>),
    /// It is a client's transport, with these seeds.
    Nowhere(Vec<String>),
}

impl Tcp {
    /// A transport that will listen at `address`.
    pub fn listen(address: impl Display) -> Self {
        Self::new(Listen::At(address.to_string()))
    }

    /// A transport on a port that is bound already, such as one that the system picked.
    pub fn from_listener(listener: TcpListener) -> Self {
        Self::new(Listen::Bound(Mutex::new(Some(listener))))
    }

    /// A transport for a client, which has no port and needs the address of only one voter.
    ///
    /// These addresses are its *seeds*. It learns who is at each when it connects, and the voters tell it where
    /// the others are. It dials the seeds again whenever it misses a voter, so give it names that outlive the
    /// voters' addresses. A seed may be a load balancer that leads to any voter.
    pub fn connect(seeds: impl IntoIterator<Item = impl Display>) -> Self {
        Self::new(Listen::Nowhere(seeds.into_iter().map(|seed| seed.to_string()).collect()))
    }

    /// Like [`connect`](Self::connect) with no seeds, for a client that names its voters with
    /// [`peer`](Self::peer).
    ///
    /// ```
    /// let tcp = entente_io::Tcp::client().peer(1, "127.0.0.1:7001").peer(2, "127.0.0.1:7002");
    /// ```
    pub fn client() -> Self {
        Self::new(Listen::Nowhere(Vec::new()))
    }

    fn new(listen: Listen) -> Self {
        Self {
            listen,
            advertised: None,
            peers: Vec::new(),
            security: Security::Loopback,
            timeout: Duration::from_secs(2),
            spin: Duration::from_micros(100),
            max_clients: MAX_CLIENT_LINKS,
            running: OnceLock::new(),
            threads: Mutex::default(),
        }
    }

    /// Adds another node, and the address at which to dial it.
    pub fn peer(mut self, id: impl Into<NodeId>, address: impl Display) -> Self {
        self.peers.push((id.into(), address.to_string()));
        self
    }

    /// The address at which to dial this node, for nodes that weren't set up with it. The default is the
    /// address that it listens at, or none if that is a wildcard such as `0.0.0.0`.
    pub fn advertise(mut self, address: impl Display) -> Self {
        self.advertised = Some(address.to_string());
        self
    }

    /// Allows plain TCP at addresses other than loopback. Whoever can reach the port can then pose
    /// as any node, so use it only on a network that is closed to others. It doesn't turn TLS off.
    pub fn allow_plaintext(mut self) -> Self {
        if let Security::Loopback = self.security {
            self.security = Security::Plaintext;
        }
        self
    }

    /// Protects every connection with mutual TLS. All nodes of the cluster must do the same.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: tls::Tls) -> Self {
        self.security = Security::Tls(tls);
        self
    }

    /// How long a handshake may take, and a connection be silent, before it is closed. The default
    /// is 2 seconds, and the range 80 ms to an hour. An idle connection carries a keep-alive four to
    /// eight times in that span, so give all nodes the same timeout.
    ///
    /// A client's idle connection carries one in ten timeouts, and is closed after thirty of silence. A client
    /// closes a connection on which it has waited one timeout for an answer.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long the thread that reads may poll for the next packet before it sleeps. The default is
    /// 100 µs, the most is 10 ms, and zero turns polling off. It polls only during a rapid exchange,
    /// with more than one core, and for as long as that proves to save time.
    pub fn spin(mut self, limit: Duration) -> Self {
        self.spin = limit;
        self
    }

    /// How many clients may be connected to this node at once. Any more are refused, and told why. The default
    /// is 20,480, which leaves a margin above the clients that a cluster serves.
    ///
    /// Clients are also refused once they would leave the process short of file descriptors.
    pub fn max_clients(mut self, limit: usize) -> Self {
        self.max_clients = limit;
        self
    }

    /// The address that it listens at, once it has started. A client has none.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.running.get().and_then(|running| running.address)
    }

    fn shared(&self) -> Option<&Shared> {
        self.running.get().map(|running| &*running.shared).filter(|shared| !shared.is_stopping())
    }

    fn enqueue(&self, to: NodeId, packet: &[u8], urgent: bool) {
        if packet.len() <= MAX_PACKET
            && let Some(outbox) = self.shared().and_then(|shared| shared.peers.outbox(to))
        {
            outbox.send(packet, urgent);
        }
    }
}

/// Waits for events. It returns false if polling has failed, in which case the transport must stop.
fn wait(poll: &mut Poll, events: &mut Events, timeout: Option<Duration>) -> bool {
    let error = poll.poll(events, timeout).err().filter(|error| error.kind() != io::ErrorKind::Interrupted);
    error.inspect(|error| tracing::error!(%error, "could not wait for sockets, so TCP has stopped")).is_none()
}

impl Transport for Tcp {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        self.launch(inbox)
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.enqueue(to, packet, false);
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        self.enqueue(to, packet, true);
    }

    fn max_packet(&self) -> usize {
        MAX_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        match self.running.get() {
            Some(running) => running.shared.peers.addresses().into_keys().collect(),
            None => Vec::from_iter(self.peers.iter().map(|(id, _)| *id).collect::<BTreeSet<_>>()),
        }
    }

    fn address(&self) -> Option<String> {
        let bound = self.local_addr().filter(|address| !address.ip().is_unspecified());
        self.advertised.clone().or_else(|| Some(bound?.to_string()))
    }

    fn address_of(&self, node: NodeId) -> Option<String> {
        Some(self.running.get()?.shared.peers.address_of(node)?.to_string())
    }

    fn check_address(&self, address: &str) -> Result<(), TransportError> {
        let parsed = address::parse_peer(address, self.security.beyond_loopback());
        parsed.map(drop).map_err(|cause| TransportError::new("use the address", cause))
    }

    /// An address that can't be used is reported through [`Inbox::refused`], and the old one stays.
    fn set_address(&self, node: NodeId, address: Option<&str>) {
        let Some(shared) = self.shared().filter(|shared| shared.identity.id != node) else { return };
        match address.map(|text| address::parse_peer(text, self.security.beyond_loopback())) {
            Some(_) if node.is_client() => return,
            Some(Ok(address)) => shared.peers.set_address(node, address),
            Some(Err(reason)) => shared.refuse(node, &reason),
            None => {
                shared.peers.remove(node);
                shared.dismissed.push(node);
            }
        }
        shared.wake_connector();
    }

    fn read_until(&self, poll: &mut dyn FnMut(&Waker) -> task::Poll<()>) {
        if let Some(reading) = self.running.get().and_then(|running| running.reading.upgrade()) {
            reading.read_until(poll);
        }
    }

    fn stop(&self) {
        let Some(Running { shared, .. }) = self.running.get() else { return };
        shared.stop();
        let mut threads = std::mem::take(&mut *self.threads.lock());
        // If a delivery stops the transport, the reading thread is this one, or waits for this one.
        threads.truncate(if is_reading_caller() { 1 } else { 2 });
        let others = threads.into_iter().filter(|thread| thread.thread().id() != thread::current().id());
        if others.map(JoinHandle::join).count() == 2 {
            // The connector may have finished a handshake after the reader had ended.
            shared.close_all();
        }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Tcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { listen, peers, security, .. } = self;
        f.debug_struct("Tcp")
            .field("listen", listen)
            .field("peers", peers)
            .field("security", security)
            .finish_non_exhaustive()
    }
}
