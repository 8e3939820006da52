//! The state that the connector thread, the reader thread and the senders share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use entente_core::NodeId;
use entente_core::internal::measure;
use mio::{Token, Waker};
use parking_lot::Mutex;

use super::hello::Identity;
use super::outbox::{Connection, Outbox};
use super::peers::Peers;
use super::stream::Security;

/// The transport's periodic work is done once a tick, and this many ticks make one timeout.
pub(super) const TICKS_PER_TIMEOUT: u32 = 8;

/// Anyone who can reach the port can cause warnings, so they are limited. This many are logged in a second
/// about one node. All connections without an id count as one node, and all clients as another.
const WARNINGS_PER_NODE: u32 = 4;
/// Once this many nodes have been warned about in a second, unknown ones get no more warnings in it.
const NODES_WARNED_ABOUT: usize = 64;

/// Work for the reader thread. Refusals go through it too, so that no other thread calls the `Inbox`.
pub(super) enum Notice {
    Connected(Token, Arc<Connection>, Arc<Outbox>),
    Refused(NodeId, String),
}

pub(super) struct Shared {
    pub(super) identity: Identity,
    pub(super) peers: Peers,
    pub(super) security: Security,
    pub(super) timeout: Duration,
    pub(super) notices: SegQueue<Notice>,
    /// The members that the node has stopped looking for, until the connector has seen them.
    pub(super) dismissed: SegQueue<NodeId>,
    connector: Waker,
    reader: Waker,
    stopping: AtomicBool,
    warnings: Mutex<(Instant, BTreeMap<Option<NodeId>, u32>)>,
}

impl Shared {
    pub(super) fn new(
        identity: Identity,
        peers: Peers,
        security: Security,
        timeout: Duration,
        [connector, reader]: [Waker; 2],
    ) -> Self {
        let (notices, dismissed, stopping) = Default::default();
        let warnings = Mutex::new((Instant::now(), BTreeMap::new()));
        Self { identity, peers, security, timeout, notices, dismissed, connector, reader, stopping, warnings }
    }

    pub(super) fn is_client(&self) -> bool {
        self.identity.id.is_client()
    }

    pub(super) fn tick(&self) -> Duration {
        self.timeout / TICKS_PER_TIMEOUT
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake_connector();
        self.wake_reader();
    }

    pub(super) fn close_all(&self) {
        while self.notices.pop().is_some() {}
        self.peers.clear();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// An error is ignored, since waking fails only once the thread has ended.
    pub(super) fn wake_connector(&self) {
        let _ = self.connector.wake();
    }

    /// Wakes whichever thread waits for the sockets.
    pub(super) fn wake_reader(&self) {
        let _ = self.reader.wake();
    }

    pub(super) fn tell_reader(&self, notice: Notice) {
        self.notices.push(notice);
        self.wake_reader();
    }

    pub(super) fn discard_queued(&self, peer: NodeId) {
        if let Some(outbox) = self.peers.outbox(peer) {
            outbox.discard_if_disconnected();
        }
    }

    /// Logs why a peer is refused, and tells the node.
    pub(super) fn refuse(&self, peer: NodeId, reason: &str) {
        if self.warn(Some(peer), reason) {
            self.tell_reader(Notice::Refused(peer, reason.to_owned()));
        }
    }

    /// Logs a warning, unless there have been too many, and says whether it did.
    pub(super) fn warn(&self, peer: Option<NodeId>, reason: &str) -> bool {
        measure::count("entente_refusals_total");
        // Only unknown ids are limited in number, so made-up ones can't silence warnings about real peers.
        let known = peer.is_none_or(|peer| peer.is_client() || self.peers.outbox(peer).is_some());
        let key = peer.map(|peer| if peer.is_client() { NodeId::UNKNOWN } else { peer });
        let mut warnings = self.warnings.lock();
        let (since, counts) = &mut *warnings;
        if since.elapsed() >= Duration::from_secs(1) {
            (*since, *counts) = (Instant::now(), BTreeMap::new());
        }
        if !known && counts.len() >= NODES_WARNED_ABOUT || counts.get(&key) == Some(&WARNINGS_PER_NODE) {
            return false;
        }
        *counts.entry(key).or_default() += 1;
        drop(warnings);
        tracing::warn!(node = self.identity.id.0, peer = peer.map(|peer| peer.0), "{reason}");
        true
    }
}
