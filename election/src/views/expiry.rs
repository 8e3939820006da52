//! Freeing the names of a silent member as soon as its lease is over.
//!
//! The view that leaves it out would do that too. But a view needs every member's answer, so it waits for any
//! other member that has failed since, and for the slowest disk. A coordinated service need not: each voter says
//! in its heartbeats whose lease it has stopped backing, and the leader acts once a majority does.

use std::collections::BTreeSet;

use entente_core::{Member, Service, SessionEvent, Time};

use super::state::{Current, Cx, Stage, Views};
use crate::Election;

/// The most members that a heartbeat names as expired, so that it fits a packet. Others wait for the next view.
const MAX_EXPIRED: usize = 16;

impl<E: Election, S: Service> Views<E, S> {
    /// Stops acknowledging each member whose lease from this node has run out. Only a new view undoes that.
    pub(super) fn distrust_silent_members(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.service.is_coordinated() && self.given.distrust_expired(cx.now()) {
            self.break_view(cx);
        }
    }

    /// The members that the service runs with, and that have no lease from this node and can get none until
    /// it has accepted another proposal.
    pub(super) fn expired_members(&self, now: Time) -> Vec<Member> {
        let pending = self.current.as_ref().filter(|current| current.stage < Stage::Installed);
        let members =
            self.serving().filter(|_| self.service.is_coordinated()).map_or(&[][..], |it| it.members());
        let is_expired = |it: &Member| self.given.is_over(*it, pending.map(Current::view), now);
        members.iter().copied().filter(is_expired).take(MAX_EXPIRED).collect()
    }

    /// At the leader: ends what each member held that a majority names as expired. Their words may be old, but
    /// they still hold, since no later view is installed until this node has accepted it or lost its lease.
    pub(super) fn free_expired_members(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.own_tenure(cx).is_none() {
            return;
        }
        let graph = self.graph(cx);
        let named_by = |voter| {
            let summary = graph.summary(voter).filter(|it| it.epoch == self.stored.epoch);
            summary.map_or(&[][..], |it| &it.expired)
        };
        let mut expired: BTreeSet<_> =
            self.roster().voters().into_iter().flat_map(named_by).copied().collect();
        expired.retain(|member| self.roster().is_majority(|voter| named_by(voter).contains(member)));
        expired.into_iter().for_each(|member| self.free_names_of(member, cx));
    }

    /// At the leader: tells the service that a member's guards have ended.
    pub(super) fn free_names_of(&mut self, member: Member, cx: &mut Cx<'_, E, S>) {
        if self.own_tenure(cx).is_some_and(|tenure| tenure.view.contains(member)) {
            self.in_service(cx, |service, cx| service.on_session(SessionEvent::Ended(member.id), cx));
        }
    }
}
