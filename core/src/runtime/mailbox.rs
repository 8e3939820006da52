//! Packets on their way from the transport's thread to a runner's own.
//!
//! Packets that find no room are dropped, as a network would drop them, and the link sends them again.
//! Members have room of their own, and each client has a share, so no client can crowd out anyone else.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::task::Waker;

use crate::sync::Mutex;
use crate::{NodeId, Packets};

/// The bytes that may wait from all members, and again from all clients.
const CAPACITY: usize = 32 << 20;
/// The share of one client, which is twice what its link keeps in flight.
const CLIENT_SHARE: usize = 1 << 20;
/// The share of one client while the clients' room is full.
const SMALL_SHARE: usize = 4 << 10;
/// What a packet counts for beyond its bytes, since even a tiny one takes time to handle.
const PACKET_COST: usize = 256;

/// Two buffers are swapped, so a member's packet costs one copy and no allocation.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<(Mail, Option<Waker>)>);

#[derive(Default)]
pub(super) struct Mail {
    from_members: Packets,
    from_clients: Packets,
    /// How much of its share each client has used.
    used: BTreeMap<NodeId, usize>,
    /// The peers that have just been admitted.
    pub(super) admitted: BTreeSet<NodeId>,
    /// The clients that have just gone.
    pub(super) gone: BTreeSet<NodeId>,
}

impl Mail {
    /// Each packet with its sender, those of members first.
    pub(super) fn packets(&self) -> impl Iterator<Item = (NodeId, &[u8])> {
        self.from_members.iter().chain(self.from_clients.iter())
    }

    pub(super) fn clear(&mut self) {
        self.from_members.clear();
        self.from_clients.clear();
        (self.used, self.admitted, self.gone) = Default::default();
    }

    fn push(&mut self, from: NodeId, packet: &[u8]) {
        if from.is_client() {
            let share = if self.from_clients.size() < CAPACITY { CLIENT_SHARE } else { SMALL_SHARE };
            let used = self.used.entry(from).or_default();
            if *used + packet.len() + PACKET_COST <= share {
                *used += packet.len() + PACKET_COST;
                self.from_clients.push_bytes(from, packet);
            }
        } else if self.from_members.size() < CAPACITY {
            self.from_members.push_bytes(from, packet);
        }
    }
}

impl Mailbox {
    pub(super) fn post(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        self.add(|mail| packets.for_each(|packet| mail.push(from, packet)));
    }

    pub(super) fn post_admission(&self, peer: NodeId) {
        self.add(|mail| mail.admitted.extend([peer]));
    }

    pub(super) fn post_departure(&self, client: NodeId) {
        self.add(|mail| mail.gone.extend([client]));
    }

    fn add(&self, add: impl FnOnce(&mut Mail)) {
        let mut state = self.0.lock();
        add(&mut state.0);
        let reader = state.1.take();
        drop(state);
        reader.into_iter().for_each(Waker::wake);
    }

    /// Swaps what has come for `empty`, and has `reader` woken when more does.
    pub(super) fn collect(&self, empty: &mut Mail, reader: &Waker) {
        let mut state = self.0.lock();
        mem::swap(&mut state.0, empty);
        state.1.get_or_insert_with(|| reader.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_that_flood_leave_room_for_members_and_for_a_quiet_client() {
        let (mut mail, quiet) = (Mail::default(), NodeId::client(1000));
        let bytes_of =
            |mail: &Mail, id| mail.packets().filter(|it| it.0 == id).map(|it| it.1.len()).sum::<usize>();
        for flooder in (0..50).map(NodeId::client) {
            (0..40).for_each(|_| mail.push(flooder, &[0; 60_000]));
            assert!(bytes_of(&mail, flooder) <= CLIENT_SHARE);
        }
        assert!((CAPACITY..CAPACITY + CLIENT_SHARE).contains(&mail.from_clients.size()));

        mail.push(quiet, &[0; 1000]);
        mail.push(NodeId(2), &[0; 60_000]);
        assert_eq!(bytes_of(&mail, quiet), 1000);
        assert_eq!(mail.packets().next().map(|it| it.0), Some(NodeId(2)));

        mail.clear();
        (0..100_000).for_each(|_| mail.push(NodeId::client(0), &[]));
        assert_eq!(mail.packets().count(), CLIENT_SHARE / PACKET_COST);
    }
}
