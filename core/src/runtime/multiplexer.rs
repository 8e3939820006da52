//! Several protocols over one transport, behind one admission.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use crate::{Inbox, Incarnation, Member, NodeId, Receiver, Transport, TransportError};

/// The bytes in front of a packet on any channel but 0: its number, and the sender's incarnation.
const HEADER: usize = 9;
/// The most refusals that are kept until channel 0 has started.
const MAX_EARLY_REFUSALS: usize = 256;

/// Splits one [`Transport`] into numbered channels, each a transport of its own. Protocols on
/// different channels share a port, but no queue and no lock.
///
/// Channel 0 is open to anyone, and its protocol decides whom to [admit](Self::admit). The other channels
/// carry packets only to and from admitted peers. Theirs name the incarnation that the sender has on
/// channel 0, so a process that takes an admitted node's id doesn't take its admission.
#[derive(Clone)]
pub struct Multiplexer {
    transport: Arc<dyn Transport>,
    routes: Arc<Routes>,
}

#[derive(Default)]
struct Routes {
    inboxes: [OnceLock<Inbox>; Multiplexer::CHANNELS as usize],
    /// Whether each channel has had a packet dropped because its peer was not admitted.
    waiting: [AtomicBool; Multiplexer::CHANNELS as usize],
    admitted: RwLock<BTreeMap<NodeId, Admission>>,
    /// The peers that the transport connected to before channel 0 had started.
    connected_early: Mutex<BTreeSet<NodeId>>,
    /// Likewise those that it could not work with, and why. A refused client waits seconds before it tries again.
    refused_early: Mutex<BTreeMap<NodeId, String>>,
    muted: AtomicBool,
}

#[derive(Clone, Copy)]
struct Admission {
    ours: Incarnation,
    theirs: Incarnation,
}

impl Multiplexer {
    /// The number of channels.
    pub const CHANNELS: u8 = 8;

    /// Starts `transport`. What arrives for a channel that hasn't started is dropped.
    pub fn start(transport: Arc<dyn Transport>, id: NodeId, cluster: &str) -> Result<Self, TransportError> {
        let routes = Arc::new(Routes::default());
        transport.start(Inbox::new(id, cluster, routes.clone()))?;
        Ok(Self { transport, routes })
    }

    /// The channel with this number, which is below [`CHANNELS`](Self::CHANNELS). It can be started once.
    pub fn channel(&self, number: u8) -> Channel {
        Channel { number, all: self.clone() }
    }

    /// Opens every channel to one incarnation of a peer. `ours` is this node's on channel 0. It calls no
    /// protocol, so a lock may be held; [`greet`](Self::greet) the peer afterwards.
    pub fn admit(&self, ours: Incarnation, peer: Member) {
        self.routes.admitted.write().insert(peer.id, Admission { ours, theirs: peer.incarnation });
    }

    /// Has the channels that were closed to a peer make contact now, rather than at their next retry.
    ///
    /// A client must cost nothing on the channels that it doesn't use. So nobody greets one, and it greets only
    /// on those channels on which it has tried to send.
    pub fn greet(&self, peer: NodeId) {
        let channels =
            self.routes.inboxes.iter().zip(&self.routes.waiting).skip(1).filter(|_| !peer.is_client());
        for (inbox, waiting) in channels.filter_map(|(inbox, waiting)| Some((inbox.get()?, waiting))) {
            if !inbox.id().is_client() || waiting.load(Ordering::SeqCst) {
                inbox.connected(peer);
            }
        }
    }

    /// Closes every channel but 0 to a peer. If it is a client, those channels drop their links to it, and their
    /// protocols are told that it is [gone](crate::PeerEvent::Gone). Channel 0's lock may be held if they run on
    /// threads of their own.
    pub fn refuse(&self, peer: NodeId) {
        let was_admitted = self.routes.admitted.write().remove(&peer).is_some();
        if was_admitted && peer.is_client() {
            self.routes.inboxes[1..].iter().filter_map(OnceLock::get).for_each(|inbox| inbox.gone(peer));
        }
    }

    /// Drops all that is sent from now on, as if the process had died.
    pub fn mute(&self) {
        self.routes.muted.store(true, Ordering::SeqCst);
    }

    /// Whether it has been [muted](Self::mute).
    pub fn is_muted(&self) -> bool {
        self.routes.muted.load(Ordering::SeqCst)
    }

    /// Stops the transport. Stopping a channel doesn't.
    pub fn stop(&self) {
        self.transport.stop();
    }
}

impl Routes {
    fn admission(&self, peer: NodeId) -> Option<Admission> {
        self.admitted.read().get(&peer).copied()
    }

    /// Tells channel 0, if it has started, of the peers that the transport has refused or connected to.
    fn report_peers(&self) {
        let Some(inbox) = self.inboxes[0].get() else { return };
        let refusals = std::mem::take(&mut *self.refused_early.lock());
        refusals.into_iter().for_each(|(peer, reason)| inbox.refused(peer, &reason));
        let peers = std::mem::take(&mut *self.connected_early.lock());
        peers.into_iter().for_each(|peer| inbox.connected(peer));
    }
}

impl Receiver for Routes {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let mut packets = packets.filter_map(<[u8]>::split_first).peekable();
        while let Some(&(&number, _)) = packets.peek() {
            let mut run = std::iter::from_fn(|| packets.next_if(|next| *next.0 == number).map(|next| next.1));
            match self.inboxes.get(usize::from(number)).and_then(OnceLock::get) {
                Some(inbox) if number == 0 => inbox.deliver_all(from, &mut run),
                Some(inbox) if let Some(admission) = self.admission(from) => {
                    let sender = admission.theirs.0.to_le_bytes();
                    inbox.deliver_all(from, run.by_ref().filter_map(|packet| packet.strip_prefix(&sender)));
                }
                _ => {}
            }
            run.for_each(drop);
        }
    }

    fn refused(&self, peer: NodeId, reason: &str) {
        let mut kept = self.refused_early.lock();
        if kept.len() < MAX_EARLY_REFUSALS {
            kept.insert(peer, reason.into());
        }
        drop(kept);
        self.report_peers();
    }

    fn admitted(&self, peer: NodeId) {
        self.connected_early.lock().insert(peer);
        self.report_peers();
    }
}

/// One channel of a [`Multiplexer`].
#[derive(Clone, Debug)]
pub struct Channel {
    number: u8,
    all: Multiplexer,
}

impl Channel {
    /// The packet with its header, if it may be sent.
    fn wrap(&self, to: NodeId, packet: &[u8]) -> Option<SmallVec<[u8; 256]>> {
        let mut wrapped = SmallVec::from_slice(&[self.number]);
        match self.number {
            _ if self.all.is_muted() => return None,
            0 => {}
            number => {
                let Some(Admission { ours, .. }) = self.all.routes.admission(to) else {
                    self.all.routes.waiting.get(usize::from(number))?.store(true, Ordering::SeqCst);
                    return None;
                };
                wrapped.extend_from_slice(&ours.0.to_le_bytes());
            }
        }
        wrapped.extend_from_slice(packet);
        Some(wrapped)
    }
}

impl Transport for Channel {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let slot = self.all.routes.inboxes.get(usize::from(self.number));
        let action = format!("start channel {}", self.number);
        (slot.and_then(|slot| slot.set(inbox).ok()))
            .ok_or_else(|| TransportError::new(action, "it is in use or out of range"))?;
        self.all.routes.report_peers();
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.wrap(to, packet).into_iter().for_each(|packet| self.all.transport.send(to, &packet));
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        self.wrap(to, packet).into_iter().for_each(|packet| self.all.transport.send_urgent(to, &packet));
    }

    fn max_packet(&self) -> usize {
        self.all.transport.max_packet().saturating_sub(HEADER)
    }

    fn peers(&self) -> Vec<NodeId> {
        self.all.transport.peers()
    }

    fn address(&self) -> Option<String> {
        self.all.transport.address()
    }

    fn address_of(&self, node: NodeId) -> Option<String> {
        self.all.transport.address_of(node)
    }

    fn check_address(&self, address: &str) -> Result<(), TransportError> {
        self.all.transport.check_address(address)
    }

    fn set_address(&self, node: NodeId, address: Option<&str>) {
        self.all.transport.set_address(node, address);
    }

    fn read_until(&self, poll: &mut dyn FnMut(&Waker) -> Poll<()>) {
        self.all.transport.read_until(poll);
    }
}

impl fmt::Debug for Multiplexer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Multiplexer").finish_non_exhaustive()
    }
}
