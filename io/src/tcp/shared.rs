//! What the greeter, the pump and the senders have in common.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use entente_core::{NodeId, measure};
use mio::{Token, Waker};
use parking_lot::Mutex;

use super::channel::Security;
use super::hello::Identity;
use super::outbox::{Connection, Outbox};
use super::peers::Peers;

/// How many ticks make a timeout.
pub(super) const TICKS: u32 = 8;

/// Strangers decide how often there is cause to complain, so each second has only this many
/// complaints about one node, and about this many nodes. All without an id count as one.
const COMPLAINTS: u32 = 4;
const SUBJECTS: usize = 64;

/// Work for the pump. Refusals go through it too, so that no other thread runs the node's code.
pub(super) enum News {
    Connected(Token, Arc<Connection>, Arc<Outbox>),
    Refused(NodeId, String),
}

pub(super) struct Shared {
    pub(super) identity: Identity,
    pub(super) peers: Peers,
    pub(super) security: Security,
    pub(super) timeout: Duration,
    pub(super) news: Mutex<Vec<News>>,
    greeter: Waker,
    pump: Waker,
    stopping: AtomicBool,
    complaints: Mutex<(Instant, BTreeMap<Option<NodeId>, u32>)>,
}

impl Shared {
    pub(super) fn new(
        identity: Identity,
        peers: Peers,
        security: Security,
        timeout: Duration,
        [greeter, pump]: [Waker; 2],
    ) -> Self {
        let (news, stopping) = Default::default();
        let complaints = Mutex::new((Instant::now(), BTreeMap::new()));
        Self { identity, peers, security, timeout, news, greeter, pump, stopping, complaints }
    }

    pub(super) fn tick(&self) -> Duration {
        self.timeout / TICKS
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake_greeter();
        let _ = self.pump.wake();
    }

    pub(super) fn close_all(&self) {
        self.news.lock().clear();
        self.peers.clear();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// A wake fails only once its thread has ended.
    pub(super) fn wake_greeter(&self) {
        let _ = self.greeter.wake();
    }

    pub(super) fn tell_pump(&self, news: News) {
        self.news.lock().push(news);
        let _ = self.pump.wake();
    }

    pub(super) fn outbox_gives_up(&self, peer: NodeId) {
        if let Some(outbox) = self.peers.outbox(peer) {
            outbox.give_up();
        }
    }

    /// Logs why we won't talk to a peer, and tells the node.
    pub(super) fn refuse(&self, peer: NodeId, reason: &str) {
        if self.complain(Some(peer), reason) {
            self.tell_pump(News::Refused(peer, reason.to_owned()));
        }
    }

    /// Logs a warning, unless there have been too many, and says whether it did.
    pub(super) fn complain(&self, peer: Option<NodeId>, reason: &str) -> bool {
        measure::count("entente_refusals_total");
        // Made-up ids must not use up the room that real peers need.
        let known = peer.is_none_or(|peer| self.peers.outbox(peer).is_some());
        let mut complaints = self.complaints.lock();
        let (since, counts) = &mut *complaints;
        if since.elapsed() >= Duration::from_secs(1) {
            (*since, *counts) = (Instant::now(), BTreeMap::new());
        }
        if !known && counts.len() >= SUBJECTS || counts.get(&peer) == Some(&COMPLAINTS) {
            return false;
        }
        *counts.entry(peer).or_default() += 1;
        drop(complaints);
        tracing::warn!(node = self.identity.id.0, peer = peer.map(|peer| peer.0), "{reason}");
        true
    }
}
