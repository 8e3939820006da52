//! Where the events of channel 0 go.

use std::sync::Arc;

use entente_core::internal::measure;
use entente_core::runtime::Handle;
use entente_core::wait::{After, Watch};
use entente_core::{Host, NodeId, StorageError, Turn};
use entente_election::AnyElection;
use entente_election::views::{Event, Request, Views};
use entente_mutex_algos::{Name, locks};
use entente_txn::internal::Bridge;

use crate::cluster::calls::CallHost;
use crate::cluster::host::ClusterHost;
use crate::error::Error;
use crate::locks::detector::{self, Detector};
use crate::locks::host::LockHost;

/// The protocol that a node runs for its members, its leader and its locks.
pub(crate) type Stack = Views<AnyElection, Detector>;

/// Hands a request to the node's locks.
#[inline]
pub(crate) fn ask_locks(turn: &mut Turn<'_, Stack, NodeHost>, request: locks::Request) {
    turn.request(Request::Service(detector::Request::Locks(request)));
}

/// Recalls the loan of one name, or of all, so that the lock table shows who really holds them.
pub(crate) fn recall_loans(turn: &mut Turn<'_, Stack, NodeHost>, name: Option<&Name>) {
    // A request would keep an idle client's session open.
    if turn.protocol().service().has_loans() {
        turn.request(Request::Service(detector::Request::Recall(name.cloned())));
    }
}

pub(crate) struct NodeHost {
    pub(super) id: NodeId,
    pub(crate) locks: LockHost,
    pub(crate) cluster: ClusterHost,
    pub(super) transactions: Bridge,
    pub(crate) calls: CallHost,
    /// Why the node has stopped serving.
    pub(crate) stopped: Option<Error>,
    /// The same, for the supervisor to await.
    pub(super) stopping: Arc<Watch<Option<Error>>>,
    pub(super) runtime: Handle,
}

impl NodeHost {
    /// Ends every guard and every wait, and has the supervisor stop the rest. The first reason stands.
    pub(super) fn close(&mut self, why: Error, after: &mut After) {
        if self.stopped.is_none() {
            self.locks.close(&why, after);
            self.cluster.close(after);
            self.calls.close(after);
            self.stopping.set(Some(why.clone()), after);
            self.stopped = Some(why);
        }
    }
}

impl Host<Stack> for NodeHost {
    #[inline]
    fn on_event(&mut self, event: Event<detector::Event>, after: &mut After) {
        match event {
            _ if self.stopped.is_some() => {}
            Event::Service(detector::Event::ForTransactions(from, message)) => {
                let transactions = self.transactions.clone();
                after.run(move || transactions.deliver(from, *message));
            }
            Event::Service(event) => self.locks.on_event(event, after),
            Event::Leased(until) => self.locks.extend_lease(until),
            Event::Lapsed => self.locks.end_lease(after),
            Event::Leader(leader) => self.locks.on_leader(leader, after),
            Event::Received(from, packet) => self.calls.on_packet(from, packet, after),
            Event::Started(_) => measure::count("entente_views_total"),
            Event::Removed => self.close(Error::Removed, after),
            Event::NeedsStorage => {
                let why = format!("node {} is a voter, so it needs its storage", self.id);
                self.close(Error::Invalid(why), after);
            }
            Event::Outlived => {
                let why =
                    format!("node {} belongs to a cluster that has been founded again; restart it", self.id);
                self.close(Error::Invalid(why), after);
            }
            Event::Unfit(why) => {
                let why = format!("node {} can't run with its cluster's settings: {why}", self.id);
                self.close(Error::Invalid(why), after);
            }
            other => self.cluster.on_event(other, after),
        }
    }

    fn on_stop(&mut self, _: Option<&StorageError>, after: &mut After) {
        self.close(self.runtime.failure().map_or(Error::ShutDown, Error::from), after);
    }
}
