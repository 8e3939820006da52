//! Making a member that keeps failing wait longer each time before it is taken back.
//!
//! A node in a crash loop, or with a slow disk, would otherwise cause one change of view after another. Every
//! member counts failures, so that the count outlasts the leader.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::{Member, NodeId, Service, Time, View};

use super::config::MAX_NODES;
use super::state::{Cx, Views};
use crate::Election;

/// The longest wait, in leases.
const LONGEST_WAIT: u32 = 10;
/// After this many leases with no failure, a node's count starts again.
const FORGIVEN_AFTER: u32 = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Backoff {
    /// The members of the installed view, and of each view accepted since.
    expected: BTreeSet<Member>,
    /// How often each node has failed lately, and when it last failed or restarted.
    failures: BTreeMap<NodeId, (u32, Time)>,
}

/// No wait after one failure, then one lease, and twice as long after each further one.
fn wait(failures: u32, lease: Duration) -> Duration {
    lease * (2_u32.saturating_pow(failures - 1) / 2).min(LONGEST_WAIT)
}

impl Backoff {
    pub(super) fn on_accept(&mut self, view: &View) {
        if self.expected.len() < 2 * MAX_NODES {
            self.expected.extend(view.members());
        }
    }

    /// Counts a failure for each that was expected and isn't in `view`.
    pub(super) fn on_install(&mut self, view: &View, now: Time, lease: Duration) {
        self.failures.retain(|_, (_, at)| now < *at + FORGIVEN_AFTER * lease);
        let expected = std::mem::replace(&mut self.expected, view.members().iter().copied().collect());
        let failed: BTreeSet<_> = expected.difference(&self.expected).map(|member| member.id).collect();
        for id in failed {
            let (count, at) = self.failures.entry(id).or_default();
            (*count, *at) = (count.saturating_add(1), now);
        }
    }

    /// A member that shuts down gracefully is not counted as failed when the next view lacks it.
    pub(super) fn on_leave(&mut self, member: Member) {
        self.expected.remove(&member);
    }

    /// The wait begins again with each incarnation, so that one which never lasts that long stays out.
    pub(super) fn on_restart(&mut self, id: NodeId, now: Time, lease: Duration) {
        if let Some((_, at)) = self.failures.get_mut(&id).filter(|(_, at)| now < *at + FORGIVEN_AFTER * lease)
        {
            *at = now;
        }
    }
}

impl<E: Election, S: Service> Views<E, S> {
    /// The peers that this node hears, and that must wait before it takes them into a view.
    pub(super) fn held_back(&self, cx: &Cx<'_, E, S>) -> Vec<NodeId> {
        let (graph, Backoff { expected, failures }) = (self.graph(cx), &self.backoff);
        let waiting =
            failures.iter().filter(|(_, (count, at))| cx.now() < *at + wait(*count, self.timing.lease));
        let members = waiting.filter_map(|(id, _)| graph.member(*id));
        members.filter(|member| !expected.contains(member)).map(|member| member.id).collect()
    }
}
