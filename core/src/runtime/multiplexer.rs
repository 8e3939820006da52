//! Several protocols over one transport.

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::{Inbox, NodeId, Receiver, Transport, TransportError};

/// Splits one [`Transport`] into numbered channels, each a transport of its own. Protocols on
/// different channels share a port, but no queue and no lock, so none holds up another.
///
/// A channel's packets start with its number, in one byte.
#[derive(Clone)]
pub struct Multiplexer {
    transport: Arc<dyn Transport>,
    inboxes: Arc<Inboxes>,
}

#[derive(Default)]
struct Inboxes([OnceLock<Inbox>; Multiplexer::CHANNELS as usize]);

impl Multiplexer {
    /// The number of channels.
    pub const CHANNELS: u8 = 8;

    /// Starts `transport`. What arrives for a channel that hasn't started is dropped.
    pub fn start(transport: Arc<dyn Transport>, id: NodeId, cluster: &str) -> Result<Self, TransportError> {
        let inboxes = Arc::new(Inboxes::default());
        transport.start(Inbox::new(id, cluster, inboxes.clone()))?;
        Ok(Self { transport, inboxes })
    }

    /// The channel with this number, which is below [`CHANNELS`](Self::CHANNELS). It can be started once.
    pub fn channel(&self, number: u8) -> Channel {
        Channel { number, all: self.clone() }
    }

    /// Stops the transport. Stopping a channel doesn't.
    pub fn stop(&self) {
        self.transport.stop();
    }
}

impl Receiver for Inboxes {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let mut packets = packets.filter_map(<[u8]>::split_first).peekable();
        while let Some(&(&number, _)) = packets.peek() {
            let mut run = std::iter::from_fn(|| packets.next_if(|next| *next.0 == number).map(|next| next.1));
            if let Some(inbox) = self.0.get(usize::from(number)).and_then(OnceLock::get) {
                inbox.deliver_all(from, &mut run);
            }
            run.for_each(drop);
        }
    }

    fn refused(&self, peer: NodeId, reason: &str) {
        self.0.iter().filter_map(OnceLock::get).for_each(|inbox| inbox.refused(peer, reason));
    }
}

/// One channel of a [`Multiplexer`].
#[derive(Clone, Debug)]
pub struct Channel {
    number: u8,
    all: Multiplexer,
}

impl Transport for Channel {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let started = self.all.inboxes.0.get(usize::from(self.number)).and_then(|slot| slot.set(inbox).ok());
        let action = format!("start channel {}", self.number);
        started.ok_or_else(|| TransportError::new(action, "it is in use or out of range"))
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.all.transport.send(to, &[&[self.number], packet].concat());
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        self.all.transport.send_urgent(to, &[&[self.number], packet].concat());
    }

    fn max_packet(&self) -> usize {
        self.all.transport.max_packet().saturating_sub(1)
    }

    fn peers(&self) -> Vec<NodeId> {
        self.all.transport.peers()
    }

    fn address(&self) -> Option<String> {
        self.all.transport.address()
    }

    fn check_address(&self, address: &str) -> Result<(), TransportError> {
        self.all.transport.check_address(address)
    }

    fn set_address(&self, node: NodeId, address: Option<&str>) {
        self.all.transport.set_address(node, address);
    }
}

impl fmt::Debug for Multiplexer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Multiplexer").finish_non_exhaustive()
    }
}
