//! Packets on their way from the transport's thread to a runner's own.

use std::mem;
use std::task::Waker;

use crate::sync::Mutex;
use crate::{NodeId, Packets};

/// Packets past this many bytes are dropped, as a network would drop them. The link sends them again.
const CAPACITY: usize = 32 << 20;

/// Two buffers are swapped, so a packet costs one copy and no allocation.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<(Mail, Option<Waker>)>);

#[derive(Default)]
pub(super) struct Mail {
    /// Each with its sender.
    pub(super) packets: Packets,
    /// The peers that have just been admitted.
    pub(super) admitted: Vec<NodeId>,
}

impl Mailbox {
    pub(super) fn post(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        self.add(|mail| {
            while let Some(packet) = packets.next().filter(|_| mail.packets.size() < CAPACITY) {
                mail.packets.push_bytes(from, packet);
            }
        });
    }

    pub(super) fn post_admission(&self, peer: NodeId) {
        self.add(|mail| mail.admitted.extend(Some(peer).filter(|peer| !mail.admitted.contains(peer))));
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
