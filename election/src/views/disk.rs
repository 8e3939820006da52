//! Writing the hard state to disk, and going on without a node whose disk hangs.
//!
//! A view needs every member's write, and heartbeats bypass the disk. So a node that is heard but
//! can't write would hold up every view for ever. It says so, and the others then take it for silent.

use std::time::Duration;

use entente_core::{NodeId, Service, Time};

use super::interface::Timer;
use super::state::{Cx, Views};
use crate::Election;

/// A write is overdue after two leases, or after this long if that is longer.
const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

impl<E: Election, S: Service> Views<E, S> {
    /// Has the hard state written. Every plain send from here on waits until it is durable.
    pub(super) fn persist(&mut self, cx: &mut Cx<'_, E, S>) {
        self.writes.push_back(cx.now());
        cx.compact(vec![Box::new(self.stored.clone())]);
        cx.when_durable(Timer::Written);
    }

    /// A steady view writes nothing, so its leader would not notice by itself that its disk hangs.
    pub(super) fn probe_disk(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.writes.is_empty() && self.leader.is_some_and(|leader| leader.id == cx.id()) {
            self.persist(cx);
        }
    }

    pub(super) fn on_written(&mut self, cx: &mut Cx<'_, E, S>) {
        if let Some(began) = self.writes.pop_front().filter(|_| self.summary.stalled) {
            tracing::warn!(node = %cx.id(), took = ?(cx.now() - began), "a write to the views log was overdue");
            self.review_soon(cx);
        }
        if self.writes.is_empty() {
            self.note_identity(cx);
        }
    }

    pub(super) fn is_stalled(&self, now: Time) -> bool {
        self.writes.front().is_some_and(|began| *began + LEAST_TIMEOUT.max(2 * self.timing.lease) <= now)
    }

    /// The peers in `heard` whose disks work, or all of them if those are too few to do without the rest.
    pub(super) fn without_stalled(&self, mut heard: Vec<NodeId>, cx: &Cx<'_, E, S>) -> Vec<NodeId> {
        let is_stalled = |id| self.peers.get(&id).is_some_and(|peer| peer.summary.stalled);
        let is_sound = |id| match id == cx.id() {
            true => !self.is_stalled(cx.now()),
            false => heard.binary_search(&id).is_ok() && !is_stalled(id),
        };
        if self.roster().is_majority(is_sound) {
            heard.retain(|id| !is_stalled(*id));
        }
        heard
    }
}
