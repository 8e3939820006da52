//! Who the peers are, and which connection each of them gets.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use parking_lot::RwLock;

use super::address::Address;
use super::outbox::{Connection, Outbox};

/// How many guests may be connected at once. A guest is a member that is connected and that we have no
/// address for.
const MAX_GUESTS: usize = 256;

pub(super) struct Peers {
    /// Members and clients are apart, so that looking through the members never walks over the clients.
    members: RwLock<BTreeMap<NodeId, Peer>>,
    clients: RwLock<BTreeMap<NodeId, Peer>>,
    max_clients: usize,
}

struct Peer {
    /// A peer without an address is a guest or a client, and is remembered only while it is connected.
    address: Option<Address>,
    outbox: Arc<Outbox>,
    /// The last two incarnations that used this id, in the order in which we first met them.
    incarnations: [Option<u64>; 2],
}

impl Peer {
    fn new(id: NodeId) -> Self {
        Self { address: None, outbox: Arc::new(Outbox::new(id)), incarnations: [None; 2] }
    }
}

impl Peers {
    pub(super) fn new(max_clients: usize) -> Self {
        Self { members: RwLock::default(), clients: RwLock::default(), max_clients }
    }

    fn table(&self, id: NodeId) -> &RwLock<BTreeMap<NodeId, Peer>> {
        if id.is_client() { &self.clients } else { &self.members }
    }

    pub(super) fn outbox(&self, id: NodeId) -> Option<Arc<Outbox>> {
        self.table(id).read().get(&id).map(|peer| peer.outbox.clone())
    }

    /// Each member that has an address or a connection, and whether it has a connection that is up to date.
    pub(super) fn members(&self) -> BTreeMap<NodeId, bool> {
        let ids = Vec::from_iter(self.members.read().keys().copied());
        ids.into_iter().map(|id| (id, !self.needs_connection(id))).collect()
    }

    /// Whether a peer has no connection, or one that was made with a certificate since replaced.
    pub(super) fn needs_connection(&self, id: NodeId) -> bool {
        let connection = self.outbox(id).and_then(|outbox| outbox.connection());
        connection.is_none_or(|connection| connection.stream.is_outdated())
    }

    pub(super) fn addresses(&self) -> BTreeMap<NodeId, Address> {
        self.members.read().iter().filter_map(|(&id, peer)| Some((id, peer.address.clone()?))).collect()
    }

    pub(super) fn address_of(&self, id: NodeId) -> Option<Address> {
        self.members.read().get(&id)?.address.clone()
    }

    pub(super) fn set_address(&self, id: NodeId, address: Address) {
        let mut peers = self.members.write();
        let peer = peers.entry(id).or_insert_with(|| Peer::new(id));
        // What runs at the old address may keep running for a while, but it is no longer this node.
        if peer.address.replace(address.clone()).is_some_and(|old| old != address)
            && !peer.outbox.connection().is_some_and(|connection| connection.via_seed)
        {
            peer.incarnations = [None; 2];
            peer.outbox.switch(None);
        }
    }

    pub(super) fn remove(&self, id: NodeId) {
        if let Some(peer) = self.table(id).write().remove(&id) {
            peer.outbox.switch(None);
        }
    }

    /// Refuses a peer whose hello is valid if its id is in use by another process, or if there are too many
    /// of its kind.
    pub(super) fn admit(&self, me: NodeId, id: NodeId, incarnation: u64) -> Result<(), String> {
        let peers = self.table(id).read();
        let Some(peer) = peers.get(&id) else { return self.room_for(&peers, me, id) };
        // The earlier incarnation was replaced by this one and has connected again since. So it is still
        // running, and this one is not its restart.
        let connected = peer.outbox.connection().map(|connection| connection.incarnation);
        if connected.is_some() && peer.incarnations == [connected, Some(incarnation)] {
            return Err(format!("two running processes use the id {id}"));
        }
        Ok(())
    }

    /// Takes in a new connection, and returns its peer's outbox.
    ///
    /// A pair should share one connection, so that TCP's acknowledgements ride on data. A node dials
    /// only when it needs one, so the newer connection wins as a rule. But if both dialled within
    /// `window` of each other, they must keep the same one: the one that the lower id dialled.
    pub(super) fn connect(&self, me: NodeId, new: &Arc<Connection>, window: Duration) -> Option<Arc<Outbox>> {
        let mut peers = self.table(new.peer).write();
        if !peers.contains_key(&new.peer) {
            self.room_for(&peers, me, new.peer).ok()?;
        }
        let peer = peers.entry(new.peer).or_insert_with(|| Peer::new(new.peer));
        let old = peer.outbox.connection();
        if !peer.incarnations.contains(&Some(new.incarnation)) {
            peer.incarnations =
                [old.as_ref().map(|old| old.incarnation).or(peer.incarnations[1]), Some(new.incarnation)];
        }
        let stays = |old: &Connection| {
            let simultaneous = old.dialled && !new.dialled && new.since - old.since < window;
            simultaneous && me < new.peer && old.incarnation == new.incarnation
        };
        match old {
            Some(old) if stays(&old) => new.stream.shutdown(Shutdown::Write),
            _ => peer.outbox.switch(Some(new.clone())),
        }
        Some(peer.outbox.clone())
    }

    pub(super) fn disconnect(&self, connection: &Arc<Connection>) {
        let mut peers = self.table(connection.peer).write();
        if let Some(peer) = peers.get(&connection.peer).filter(|peer| peer.outbox.uses(connection)) {
            peer.outbox.switch(None);
            if peer.address.is_none() {
                peers.remove(&connection.peer);
            }
        }
    }

    pub(super) fn clear(&self) {
        for peer in self.members.write().values().chain(self.clients.write().values()) {
            peer.outbox.switch(None);
            peer.outbox.discard_if_disconnected();
        }
    }

    /// Checks that one more peer without an address fits in its table.
    fn room_for(&self, table: &BTreeMap<NodeId, Peer>, me: NodeId, id: NodeId) -> Result<(), String> {
        let max_clients = self.max_clients;
        if id.is_client() && table.len() >= max_clients {
            Err(format!("node {me} already has connections from {max_clients} clients, which is its limit"))
        } else if !id.is_client()
            && table.values().filter(|peer| peer.address.is_none()).count() >= MAX_GUESTS
        {
            Err(format!(
                "node {me} already serves {MAX_GUESTS} nodes that it has no address for, which is the limit"
            ))
        } else {
            Ok(())
        }
    }
}
