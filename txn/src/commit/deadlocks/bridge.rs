//! How the messages of edge chasing pass between a node's transactions and its cluster locks.
//!
//! A message from one kind of lock manager to the other travels on the locks' channel, which alone reaches every
//! client from every node. It crosses over at whichever end the transactions are.

use std::fmt;
use std::sync::{Arc, OnceLock};

use entente_core::NodeId;
use entente_core::runtime::{Handle, TaskKind};

use super::callers::Callers;
use super::graph::ChaseMessage;
use crate::commit::protocol::Request;
use crate::commit::requester::Requester;

/// The most messages that wait to be handed to the transactions.
const MAX_IN_FLIGHT: usize = 4096;

type Carrier = dyn Fn(NodeId, ChaseMessage) + Send + Sync;

/// A node's transactions, as its locks know them. It doesn't keep them running. Clones are the same bridge.
#[derive(Clone)]
pub struct Bridge {
    /// Which owners have transactions.
    pub callers: Callers,
    carrier: Arc<OnceLock<Box<Carrier>>>,
    requester: Requester,
    runtime: Handle,
    /// Each message that is being delivered has a clone.
    in_flight: Arc<()>,
}

impl Bridge {
    pub(in crate::commit) fn new(requester: Requester, runtime: Handle) -> Self {
        Self {
            callers: Callers::default(),
            carrier: Arc::default(),
            requester,
            runtime,
            in_flight: Arc::default(),
        }
    }

    /// Sets how the locks are given a message to carry to a node. Until then such messages are dropped.
    pub fn connect(&self, carrier: impl Fn(NodeId, ChaseMessage) + Send + Sync + 'static) {
        self.carrier.get_or_init(|| Box::new(carrier));
    }

    pub(in crate::commit) fn carry(&self, to: NodeId, message: ChaseMessage) {
        if let Some(carrier) = self.carrier.get() {
            carrier(to, message);
        }
    }

    /// Hands the transactions a message from a node. That is done by a task, since the caller's thread also
    /// handles heartbeats, and must not wait for the store. If too many wait it is dropped, and a later probe
    /// makes up for it.
    pub fn deliver(&self, from: NodeId, message: ChaseMessage) {
        if Arc::strong_count(&self.in_flight) <= MAX_IN_FLIGHT {
            let (bridge, request) = (self.clone(), Request::Chase(from, Box::new(message)));
            let deliver = async move {
                let Self { requester, in_flight: _counted, .. } = bridge;
                _ = requester.request([request]);
            };
            drop(self.runtime.spawn(TaskKind::Quick, deliver));
        }
    }
}

impl fmt::Debug for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bridge").finish_non_exhaustive()
    }
}
