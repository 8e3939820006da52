//! A transport that shows a test each packet before it is sent.

use entente::io::LocalTransport;
use entente::protocol::{Inbox, TransportError};
use entente::{NodeId, Transport};

pub(crate) struct Tapped<F>(pub(crate) LocalTransport, pub(crate) F);

impl<F: Fn(&[u8]) + Send + Sync + 'static> Transport for Tapped<F> {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        self.0.start(inbox)
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.1(packet);
        self.0.send(to, packet);
    }

    fn max_packet(&self) -> usize {
        self.0.max_packet()
    }

    fn peers(&self) -> Vec<NodeId> {
        self.0.peers()
    }

    fn stop(&self) {
        self.0.stop();
    }
}
