//! Best-effort delivery of packets between nodes.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::NodeId;

/// The least that [`Transport::max_packet`] may be.
pub const MIN_PACKET: usize = 1024;

/// Carries packets to other nodes, as well as it can.
///
/// It may lose, repeat, delay and reorder them: the link above it makes up for all that. It must
/// not alter them, or name the wrong sender.
pub trait Transport: Send + Sync + 'static {
    /// Begins to hand what arrives to `inbox`. It is called once, before any other method but
    /// [`max_packet`](Self::max_packet) and [`peers`](Self::peers), and doesn't wait for peers.
    fn start(&self, inbox: Inbox) -> Result<(), TransportError>;

    /// Sends a packet, or drops it. It never blocks, and never calls an [`Inbox`] before it returns.
    fn send(&self, to: NodeId, packet: &[u8]);

    /// Sends a small packet, such as a heartbeat, ahead of any that are queued.
    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        self.send(to, packet);
    }

    /// The size of the largest packet that it carries, the same on every node and at least
    /// [`MIN_PACKET`]. Longer messages are cut to fit.
    fn max_packet(&self) -> usize;

    /// The other nodes that it was set up to reach.
    fn peers(&self) -> Vec<NodeId>;

    /// Where other nodes can reach this one, in the form that [`set_address`](Self::set_address) takes.
    ///
    /// The methods about addresses matter only if nodes join or move, or if there are clients. The transport
    /// must then also be able to answer a node that it has no address for, once a packet has come from it.
    fn address(&self) -> Option<String> {
        None
    }

    /// The address at which it dials `node`, if it has one. A member passes that on to clients for a voter
    /// that gives no [`address`](Self::address) of its own.
    fn address_of(&self, _node: NodeId) -> Option<String> {
        None
    }

    /// Says why `address` would be of no use to [`set_address`](Self::set_address), if it wouldn't.
    fn check_address(&self, _address: &str) -> Result<(), TransportError> {
        Ok(())
    }

    /// Learns where a node is now, or with `None` that there is no more need to look for it.
    fn set_address(&self, _node: NodeId, _address: Option<&str>) {}

    /// Lets a thread that waits for an answer read it from the network itself, which saves waking that thread.
    ///
    /// A transport that can, and that no other caller is reading, keeps its own threads from reading meanwhile. It
    /// calls `poll` first, and again after each delivery and whenever the waker that it passes is woken. It returns
    /// once that is ready, or after some milliseconds. By default it returns at once, and the caller sleeps.
    fn read_until(&self, _poll: &mut dyn FnMut(&Waker) -> Poll<()>) {}

    /// Makes a brief effort to send what is queued, then frees its ports and threads and drops the
    /// inbox. It may be called from within a delivery.
    fn stop(&self) {}
}

impl<T: Transport + ?Sized> Transport for Arc<T> {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        (**self).start(inbox)
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        (**self).send(to, packet);
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        (**self).send_urgent(to, packet);
    }

    fn max_packet(&self) -> usize {
        (**self).max_packet()
    }

    fn peers(&self) -> Vec<NodeId> {
        (**self).peers()
    }

    fn address(&self) -> Option<String> {
        (**self).address()
    }

    fn address_of(&self, node: NodeId) -> Option<String> {
        (**self).address_of(node)
    }

    fn check_address(&self, address: &str) -> Result<(), TransportError> {
        (**self).check_address(address)
    }

    fn set_address(&self, node: NodeId, address: Option<&str>) {
        (**self).set_address(node, address);
    }

    fn read_until(&self, poll: &mut dyn FnMut(&Waker) -> Poll<()>) {
        (**self).read_until(poll);
    }

    fn stop(&self) {
        (**self).stop();
    }
}

/// What stands behind an [`Inbox`]: a node, or a test.
pub trait Receiver: Send + Sync + 'static {
    /// Takes packets that arrived together. It may send before it returns, but doesn't block.
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>);

    /// Is told why the transport and a peer won't talk, for the user to see.
    fn refused(&self, _peer: NodeId, _reason: &str) {}

    /// Is told that packets to and from a peer, which were being dropped, now get through.
    fn admitted(&self, _peer: NodeId) {}

    /// Is told that a client is no longer served, so that what is kept for it can be freed.
    fn gone(&self, _client: NodeId) {}
}

/// Where a [`Transport`] hands in what arrives. Any number of threads may use it at once.
#[derive(Clone)]
pub struct Inbox {
    id: NodeId,
    cluster: Arc<str>,
    receiver: Arc<dyn Receiver>,
}

impl Inbox {
    /// The inbox of node `id` of the cluster named `cluster`.
    pub fn new(id: NodeId, cluster: &str, receiver: Arc<dyn Receiver>) -> Self {
        Self { id, cluster: cluster.into(), receiver }
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    /// Hands in one packet. The node does its work on this thread and may send, so hold no lock
    /// that [`Transport::send`] takes.
    pub fn deliver(&self, from: NodeId, packet: &[u8]) {
        self.deliver_all(from, [packet]);
    }

    /// Hands in packets that arrived together, so that the answers can leave together.
    pub fn deliver_all<'a>(&self, from: NodeId, packets: impl IntoIterator<Item = &'a [u8]>) {
        self.receiver.receive(from, &mut packets.into_iter().map(|packet| -> &[u8] { packet }));
    }

    /// Reports why the transport and a peer won't talk. The node shows it in errors and its status, for
    /// a minute or until the peer is heard. Logging it is left to the transport.
    ///
    /// A client's transport that doesn't know who is at an address names [`NodeId::UNKNOWN`], and puts the
    /// address in the reason. That report ends with the next call of [`connected`](Self::connected).
    pub fn refused(&self, peer: NodeId, reason: &str) {
        self.receiver.refused(peer, reason);
    }

    /// Reports that packets to a peer now get through, so that the node greets it at once. It may send.
    ///
    /// This is how a client learns of a member that is not among its transport's [`peers`](Transport::peers).
    /// Call it after each reconnect too, since the member may have restarted.
    pub fn connected(&self, peer: NodeId) {
        self.receiver.admitted(peer);
    }

    pub(crate) fn gone(&self, client: NodeId) {
        self.receiver.gone(client);
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("id", &self.id).field("cluster", &self.cluster).finish_non_exhaustive()
    }
}

/// Why a transport could not start.
#[derive(Clone, Debug, thiserror::Error)]
#[error("could not {action}: {cause}")]
pub struct TransportError {
    action: String,
    cause: Arc<dyn Error + Send + Sync>,
}

impl TransportError {
    /// `action` completes "could not ...".
    pub fn new(action: impl Into<String>, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { action: action.into(), cause: cause.into().into() }
    }

    /// The underlying error.
    pub fn cause(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.cause
    }
}
