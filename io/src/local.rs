//! A network within one process.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use entente_core::{Inbox, NodeId, Transport, TransportError};
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use crate::frames::{MAX_PACKET, PacketQueue};
use crate::panics::restart_on_panic;

/// A network between nodes of one process, whose links a test can cut. Clones are the same network.
///
/// Each node has one thread, on which all that is sent to it is delivered. Packets for a node that
/// isn't running, or whose queue from that sender is full, are dropped.
///
/// ```
/// use entente_core::{NodeId, Transport};
/// use entente_io::LocalNetwork;
///
/// let network = LocalNetwork::new([1, 2, 3]);
/// let transport = network.transport(1);
/// assert_eq!(transport.peers(), [NodeId(2), NodeId(3)]);
///
/// network.partition([1], [2, 3]);
/// network.heal();
/// ```
#[derive(Clone)]
pub struct LocalNetwork {
    ids: Arc<BTreeSet<NodeId>>,
    links: Arc<RwLock<Links>>,
}

#[derive(Default)]
struct Links {
    running: BTreeMap<NodeId, Arc<Mailbox>>,
    /// The links that drop packets, each as its sender and its receiver.
    cut: BTreeSet<(NodeId, NodeId)>,
}

impl LocalNetwork {
    /// A network of these nodes, with every link working.
    pub fn new(ids: impl IntoIterator<Item = impl Into<NodeId>>) -> Self {
        Self { ids: Arc::new(ids.into_iter().map(Into::into).collect()), links: Arc::default() }
    }

    /// A transport for node `id`, whose peers are the network's other nodes. To restart a node, ask
    /// again once its last transport has stopped. An id that the network wasn't made with works
    /// too, for a node that joins later.
    pub fn transport(&self, id: impl Into<NodeId>) -> LocalTransport {
        self.transport_with(OnceLock::from(id.into()))
    }

    /// A transport for a client, whose peers are the network's nodes. It takes the id that the client draws
    /// when it starts. Cuts and partitions name the client by that id.
    pub fn client(&self) -> LocalTransport {
        self.transport_with(OnceLock::new())
    }

    fn transport_with(&self, id: OnceLock<NodeId>) -> LocalTransport {
        LocalTransport { network: self.clone(), id, mailbox: OnceLock::new(), thread: Mutex::new(None) }
    }

    /// Drops all that is sent between the two sides from now on, in both directions.
    pub fn partition(
        &self,
        side: impl IntoIterator<Item = impl Into<NodeId>>,
        other_side: impl IntoIterator<Item = impl Into<NodeId>>,
    ) {
        let others: Vec<NodeId> = other_side.into_iter().map(Into::into).collect();
        let pairs: Vec<_> = (side.into_iter().map(Into::into))
            .flat_map(|one| others.iter().flat_map(move |&other| [(one, other), (other, one)]))
            .collect();
        self.links.write().cut.extend(pairs);
    }

    /// Drops all that `from` sends to `to` from now on. The other direction is left as it is.
    pub fn cut(&self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        let link = (from.into(), to.into());
        self.links.write().cut.insert(link);
    }

    /// Undoes a [`cut`](Self::cut).
    pub fn mend(&self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        let link = (from.into(), to.into());
        self.links.write().cut.remove(&link);
    }

    /// Undoes every cut and partition.
    pub fn heal(&self) {
        self.links.write().cut.clear();
    }
}

impl fmt::Debug for LocalNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalNetwork").field("ids", &self.ids).field("cut", &self.links.read().cut).finish()
    }
}

/// The transport of one node on a [`LocalNetwork`]. It can be started once. Dropping it stops it.
pub struct LocalTransport {
    network: LocalNetwork,
    /// A client has none until it starts.
    id: OnceLock<NodeId>,
    mailbox: OnceLock<Arc<Mailbox>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl LocalTransport {
    /// Names these as its peers, in place of the nodes that the network was made with.
    #[must_use]
    pub fn with_peers(mut self, peers: impl IntoIterator<Item = impl Into<NodeId>>) -> Self {
        self.network.ids = Arc::new(peers.into_iter().map(Into::into).collect());
        self
    }

    fn enqueue(&self, to: NodeId, packet: &[u8], urgent: bool) {
        let Some(&id) = self.id.get() else { return };
        let links = self.network.links.read();
        let (Some(mine), Some(theirs)) = (links.running.get(&id), links.running.get(&to)) else {
            return;
        };
        // A transport that has stopped sends nothing, even after another has started with its id.
        let alive = self.mailbox.get().is_some_and(|own| Arc::ptr_eq(own, mine));
        if alive && packet.len() <= MAX_PACKET && !links.cut.contains(&(id, to)) {
            let mut mail = theirs.mail.lock();
            let queue =
                mail.from.entry(id).or_insert_with(|| PacketQueue::new(id.is_client() || to.is_client()));
            queue.push(&[packet], urgent);
            mail.has_packets = true;
            drop(mail);
            theirs.arrived.notify_one();
        }
    }
}

impl Transport for LocalTransport {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let id = self.id.get().copied().unwrap_or(inbox.id());
        let fail =
            |cause: String| TransportError::new(format!("start node {id} on the local network"), cause);
        if self.id.get().is_none() && !id.is_client() {
            return Err(fail("its transport is a client's; a member's comes from `transport`".into()));
        } else if *self.id.get_or_init(|| id) != inbox.id() {
            let advice = if inbox.id().is_client() { "; a client's comes from `client`" } else { "" };
            return Err(fail(format!("its transport was given to node {}{advice}", inbox.id())));
        }
        let mut links = self.network.links.write();
        if links.running.contains_key(&id) {
            return Err(fail("a node with that id is running".into()));
        }
        let mailbox = Arc::new(Mailbox::default());
        self.mailbox.set(mailbox.clone()).map_err(|_| fail("this transport was started before".into()))?;
        let served = mailbox.clone();
        let thread = thread::Builder::new().name(format!("entente-local-{id}"));
        let thread = thread
            .spawn(move || restart_on_panic(|| served.serve(&inbox)))
            .map_err(|error| fail(error.to_string()))?;
        *self.thread.lock() = Some(thread);
        links.running.insert(id, mailbox);
        Ok(())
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
        self.network.ids.iter().copied().filter(|id| Some(id) != self.id.get()).collect()
    }

    fn stop(&self) {
        let (Some(id), Some(thread)) = (self.id.get(), self.thread.lock().take()) else { return };
        if let Some(mailbox) = self.network.links.write().running.remove(id) {
            mailbox.mail.lock().closed = true;
            mailbox.arrived.notify_one();
        }
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

impl Drop for LocalTransport {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for LocalTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalTransport").field("id", &self.id.get()).finish_non_exhaustive()
    }
}

/// The packets that wait for one node. A crossbeam channel would need an allocation for each packet, and
/// could neither limit each sender's bytes nor put urgent packets first.
#[derive(Default)]
struct Mailbox {
    mail: Mutex<Mail>,
    arrived: Condvar,
}

#[derive(Default)]
struct Mail {
    from: BTreeMap<NodeId, PacketQueue>,
    has_packets: bool,
    closed: bool,
}

impl Mailbox {
    fn serve(&self, inbox: &Inbox) {
        // This map and the mailbox's are swapped each time, so that their buffers are used again.
        let mut taken = BTreeMap::<NodeId, PacketQueue>::new();
        let mut mail = self.mail.lock();
        while !mail.closed {
            if !mem::take(&mut mail.has_packets) {
                self.arrived.wait(&mut mail);
                continue;
            }
            mem::swap(&mut mail.from, &mut taken);
            MutexGuard::unlocked(&mut mail, || {
                for (&from, queue) in taken.iter_mut().filter(|(_, queue)| !queue.is_empty()) {
                    inbox.deliver_all(from, queue.packets());
                    queue.clear();
                }
                // Clients come and go in thousands, so none keeps a queue that each round would have to look at.
                taken.retain(|from, _| !from.is_client());
            });
        }
    }
}
