//! Who the peers are, and which connection each of them gets.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use parking_lot::RwLock;

use super::address::Address;
use super::outbox::{Connection, Outbox};

/// How many guests may be connected at once. A guest is a node that has dialled in and that we have no
/// address for.
const MAX_GUESTS: usize = 256;

#[derive(Default)]
pub(super) struct Peers(RwLock<BTreeMap<NodeId, Peer>>);

#[derive(Default)]
struct Peer {
    /// A peer without an address is a guest, and is remembered only while it is connected.
    address: Option<Address>,
    outbox: Arc<Outbox>,
    /// The last two incarnations that used this id, in the order in which we first met them.
    incarnations: [Option<u64>; 2],
}

impl Peers {
    pub(super) fn outbox(&self, id: NodeId) -> Option<Arc<Outbox>> {
        self.0.read().get(&id).map(|peer| peer.outbox.clone())
    }

    /// Whether a peer has no connection, or one that was made with a certificate since replaced.
    pub(super) fn needs_connection(&self, id: NodeId) -> bool {
        let connection = self.outbox(id).and_then(|outbox| outbox.connection());
        connection.is_none_or(|connection| connection.stream.is_outdated())
    }

    pub(super) fn addresses(&self) -> BTreeMap<NodeId, Address> {
        self.0.read().iter().filter_map(|(&id, peer)| Some((id, peer.address.clone()?))).collect()
    }

    pub(super) fn set_address(&self, id: NodeId, address: Address) {
        let mut peers = self.0.write();
        let peer = peers.entry(id).or_default();
        // What runs at the old address may keep running for a while, but it is no longer this node.
        if peer.address.replace(address.clone()).is_some_and(|old| old != address) {
            peer.incarnations = [None; 2];
            peer.outbox.switch(None);
        }
    }

    pub(super) fn remove(&self, id: NodeId) {
        if let Some(peer) = self.0.write().remove(&id) {
            peer.outbox.switch(None);
        }
    }

    /// Refuses a peer whose hello is valid if its id is in use by another process, or if there are too many
    /// guests.
    pub(super) fn admit(&self, me: NodeId, id: NodeId, incarnation: u64) -> Result<(), String> {
        let peers = self.0.read();
        let Some(peer) = peers.get(&id) else { return room_for_guest(&peers, me) };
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
        let mut peers = self.0.write();
        if !peers.contains_key(&new.peer) {
            room_for_guest(&peers, me).ok()?;
        }
        let peer = peers.entry(new.peer).or_default();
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
        let mut peers = self.0.write();
        if let Some(peer) = peers.get(&connection.peer).filter(|peer| peer.outbox.uses(connection)) {
            peer.outbox.switch(None);
            if peer.address.is_none() {
                peers.remove(&connection.peer);
            }
        }
    }

    pub(super) fn clear(&self) {
        for peer in self.0.write().values_mut() {
            peer.outbox.switch(None);
            peer.outbox.discard_if_disconnected();
        }
    }
}

fn room_for_guest(peers: &BTreeMap<NodeId, Peer>, me: NodeId) -> Result<(), String> {
    if peers.values().filter(|peer| peer.address.is_none()).count() < MAX_GUESTS {
        return Ok(());
    }
    Err(format!("node {me} already serves {MAX_GUESTS} nodes that it has no address for, which is the limit"))
}
