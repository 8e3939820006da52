//! Who the peers are, and which connection each of them gets.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use parking_lot::RwLock;

use super::address::Address;
use super::outbox::{Connection, Outbox};

/// How many nodes that we have no address for may be connected at once.
const MAX_GUESTS: usize = 256;

#[derive(Default)]
pub(super) struct Peers(RwLock<BTreeMap<NodeId, Peer>>);

#[derive(Default)]
struct Peer {
    /// A peer without one is a guest, and is known only while it is connected.
    address: Option<Address>,
    outbox: Arc<Outbox>,
    /// The last two processes that used this id, in the order in which we first met them.
    lives: [Option<u64>; 2],
}

impl Peers {
    pub(super) fn outbox(&self, id: NodeId) -> Option<Arc<Outbox>> {
        self.0.read().get(&id).map(|peer| peer.outbox.clone())
    }

    /// Whether a peer has no connection, or one that was made with a certificate since replaced.
    pub(super) fn needs_connection(&self, id: NodeId) -> bool {
        let connection = self.outbox(id).and_then(|outbox| outbox.connection());
        connection.is_none_or(|connection| connection.channel.is_outdated())
    }

    pub(super) fn addresses(&self) -> BTreeMap<NodeId, Address> {
        self.0.read().iter().filter_map(|(&id, peer)| Some((id, peer.address.clone()?))).collect()
    }

    pub(super) fn set_address(&self, id: NodeId, address: Address) {
        let mut peers = self.0.write();
        let peer = peers.entry(id).or_default();
        // What runs at the old address may live on for a while, but it is no longer this node.
        if peer.address.replace(address.clone()).is_some_and(|old| old != address) {
            peer.lives = [None; 2];
            peer.outbox.switch(None);
        }
    }

    pub(super) fn remove(&self, id: NodeId) {
        if let Some(peer) = self.0.write().remove(&id) {
            peer.outbox.switch(None);
        }
    }

    /// Says why a process that is otherwise in order can't be let in now.
    pub(super) fn admit(&self, me: NodeId, id: NodeId, life: u64) -> Result<(), String> {
        let peers = self.0.read();
        let Some(peer) = peers.get(&id) else { return room_for_guest(&peers, me) };
        // A process that was displaced and came back didn't die, so the later one is no restart.
        let connected = peer.outbox.connection().map(|connection| connection.life);
        if connected.is_some() && peer.lives == [connected, Some(life)] {
            return Err(format!("two running processes use the id {id}"));
        }
        Ok(())
    }

    /// Takes in a new connection, and returns its peer's outbox.
    ///
    /// A pair should share one connection, so that TCP's acknowledgements ride on data. A node dials
    /// only when it needs one, so the newer connection wins as a rule. But if both dialled within
    /// `crossing` of each other, they must pick the same: the one that the lower id dialled.
    pub(super) fn connect(
        &self,
        me: NodeId,
        new: &Arc<Connection>,
        crossing: Duration,
    ) -> Option<Arc<Outbox>> {
        let mut peers = self.0.write();
        if !peers.contains_key(&new.peer) {
            room_for_guest(&peers, me).ok()?;
        }
        let peer = peers.entry(new.peer).or_default();
        let old = peer.outbox.connection();
        if !peer.lives.contains(&Some(new.life)) {
            peer.lives = [old.as_ref().map(|old| old.life).or(peer.lives[1]), Some(new.life)];
        }
        let stays = |old: &Connection| {
            let crossed = old.dialled && !new.dialled && new.since - old.since < crossing;
            crossed && me < new.peer && old.life == new.life
        };
        match old {
            Some(old) if stays(&old) => new.channel.shutdown(Shutdown::Write),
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
            peer.outbox.give_up();
        }
    }
}

fn room_for_guest(peers: &BTreeMap<NodeId, Peer>, me: NodeId) -> Result<(), String> {
    if peers.values().filter(|peer| peer.address.is_none()).count() < MAX_GUESTS {
        return Ok(());
    }
    Err(format!("node {me} already serves {MAX_GUESTS} nodes that it has no address for, which is the limit"))
}
