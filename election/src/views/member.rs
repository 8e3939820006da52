//! A member's side of a view change: judging a proposal, accepting it, and installing it.

use std::sync::Arc;

use entente_core::{FencingToken, Member, NodeId, Service, View};

use super::configuration::Origin;
use super::interface::{Event, Leader, Timer};
use super::message::{Message, Objection, Proposal};
use super::state::{Current, Cx, Stage, Views};
use crate::Election;

impl<E: Election, S: Service> Views<E, S> {
    /// Whether the accepted view, installed or not, has nothing wrong with it that this node can see.
    pub(super) fn is_working(&self, cx: &Cx<'_, E, S>) -> bool {
        let Some(current) = self.current.as_ref().filter(|current| !current.broken) else { return false };
        let (view, graph) = (current.view(), self.graph(cx));
        let is_with_us = |id| {
            graph.summary(id).is_some_and(|it| {
                it.epoch < view.epoch()
                    || (it.epoch == view.epoch() && it.leader == Some(view.leader()) && !it.broken)
            })
        };
        view.members().iter().all(|member| graph.is_heard(*member) && is_with_us(member.id))
            && graph.missing_links(&view.ids().collect::<Vec<_>>()).is_empty()
    }

    /// A view's epoch is above that of each member, so raising this node's raises the first view's.
    pub(super) fn on_token_floor(&mut self, floor: u64, cx: &mut Cx<'_, E, S>) {
        self.config.awaits_floor = false;
        if !self.stored.initialized && self.current.is_none() {
            self.stored.epoch = self.stored.epoch.max(FencingToken::epoch_above(floor) - 1);
            self.review_soon(cx);
        }
    }

    /// What forbids accepting `proposal`. Safety rests on each of these.
    fn forbids(&self, from: NodeId, proposal: &Proposal, cx: &Cx<'_, E, S>) -> Option<Objection> {
        let Proposal { view, roster, settings, based_on, first, .. } = proposal;
        let is_in = |id| view.member(id).is_some();
        if !view.is_well_formed()
            || view.leader() != from
            || !view.contains(cx.me())
            || view.epoch() > FencingToken::MAX_EPOCH
            || !(1..=view.epoch()).contains(&proposal.tenure)
            || !roster.is_majority(is_in)
            || !settings.is_sound()
        {
            return Some(Objection::Malformed);
        }
        if view.epoch() <= self.stored.epoch {
            return Some(Objection::OldEpoch);
        }
        if *based_on < self.stored.configuration.epoch
            || roster.is_foreign_to(self.roster())
            || (*first && self.stored.initialized)
            || settings.longest < self.longest_accepted_since(*based_on)
        {
            return Some(Objection::OldConfiguration);
        }
        if !self.may_join_cluster(proposal, cx) {
            return Some(Objection::OtherCluster);
        }
        // A dead incarnation's vote must not count once its successor, which may have been wiped and so
        // doesn't keep its promises, has been met.
        let graph = self.graph(cx);
        if let Some(member) = view.members().iter().find(|member| !graph.is_heard(**member)) {
            return Some(Objection::Unheard(member.id));
        }
        let has_voted = |id| roster.is_voter(id) && graph.summary(id).is_some_and(|it| it.initialized);
        let had_floor = self.helped_to_name(Origin::Cluster(proposal.cluster)) && !proposal.names_cluster;
        if self.config.awaits_floor && !had_floor && !view.ids().any(has_voted) {
            return Some(Objection::Starting);
        }
        // We don't know whom our last incarnation gave a lease. But if no voter was ever in a view, nobody.
        let no_lease_ever = *first && roster.is_everyone(is_in);
        (!self.has_waited(settings.longest, cx.now()) && roster.is_voter(cx.id()) && !no_lease_ever)
            .then_some(Objection::Starting)
    }

    /// What speaks against `proposal` although it is safe: it would cost others their locks for nothing.
    fn discourages(&self, proposal: &Proposal, cx: &Cx<'_, E, S>) -> Option<Objection> {
        let (view, graph) = (&proposal.view, self.graph(cx));
        let deposes = |leader| {
            let preempts =
                self.settings().preempt && self.rank_of(view.leader(), cx) > self.rank_of(leader, cx);
            view.leader() != leader && !preempts
        };
        if let Some(working) = self.current.as_ref().filter(|_| self.is_working(cx)).map(Current::view) {
            if let Some(member) = working.members().iter().find(|member| !view.contains(**member)) {
                return Some(Objection::Drops(member.id));
            }
            if deposes(working.leader()) {
                return Some(Objection::Deposes);
            }
        }
        // A follower that has lost touch with the leader alone must not end a tenure that can go on without it.
        let leader = self.serving().map(View::leader);
        if leader.is_some_and(|leader| self.incumbent(false, cx) == Some(leader) && deposes(leader)) {
            return Some(Objection::Deposes);
        }
        let is_missed = |it: &Member| {
            !view.contains(*it)
                && !proposal.roster.removed.contains(&it.id)
                && !proposal.held_back.contains(&it.id)
        };
        let mut dropped = self.given.trusted().filter(is_missed);
        let needlessly = dropped
            .find(|member| graph.is_heard(*member) && view.ids().all(|id| graph.linked(id, member.id)));
        needlessly.map(|member| Objection::Drops(member.id))
    }

    /// Sends the refusal, if there is one.
    pub(super) fn refuses(
        &mut self,
        from: NodeId,
        attempt: u64,
        proposal: &Proposal,
        cx: &mut Cx<'_, E, S>,
    ) -> bool {
        if self.refresh_summary(cx) {
            self.review_soon(cx);
        }
        let objection = (self.forbids(from, proposal, cx))
            .or_else(|| self.discourages(proposal, cx))
            .or_else(|| (!self.yield_to(from, cx)).then_some(Objection::Outranked));
        objection.inspect(|objection| cx.send_now(from, Message::Refuse(attempt, *objection))).is_some()
    }

    /// A pre-vote commits us to nothing, so a candidate that can't win disturbs nobody.
    pub(super) fn on_pre_vote(
        &mut self,
        from: NodeId,
        attempt: u64,
        proposal: &Proposal,
        cx: &mut Cx<'_, E, S>,
    ) {
        if !self.refuses(from, attempt, proposal, cx) {
            cx.send_now(from, Message::PreVoteGranted(attempt));
        }
    }

    pub(super) fn on_propose(
        &mut self,
        from: NodeId,
        attempt: u64,
        proposal: Arc<Proposal>,
        cx: &mut Cx<'_, E, S>,
    ) {
        if self.refuses(from, attempt, &proposal, cx) {
            return;
        }
        // From here on we take no part in older views: no grants in another tenure, no leadership that the
        // new view gives to another, and no leases for those that it leaves out.
        self.break_view(cx);
        if self.tenure.as_ref().is_some_and(|tenure| tenure.epoch != proposal.tenure) {
            self.suspend(cx);
        }
        self.backoff.on_accept(&proposal.view);
        if self.leader.is_some_and(|leader| leader.id != from) {
            self.set_leader(None, cx);
        }
        self.given.accept(&proposal.view);
        self.changes.requests.clear();
        if !self.service.is_coordinated_under(&proposal.settings.named) {
            self.sessions.stop_acknowledging();
        }
        (self.stored.epoch, self.stored.longest_lease) = (proposal.view.epoch(), proposal.settings.longest);
        if proposal.names_cluster {
            self.stored.accepted_cluster = Some(proposal.cluster.id);
        }
        self.persist(cx);
        self.current = Some(Current { proposal, attempt, stage: Stage::Draining, broken: false });
        self.answer_if_drained(cx);
        self.review_soon(cx);
    }

    pub(super) fn answer_if_drained(&mut self, cx: &mut Cx<'_, E, S>) {
        let Some(current) = self.current.as_mut().filter(|it| it.stage == Stage::Draining) else { return };
        let mut drained = self.given.outside(current.view());
        if !self.service.is_coordinated_under(&current.proposal.settings.named) {
            // Such a service knows nothing of clients, so they are left out too.
            drained = drained.max(self.sessions.backed_until());
        }
        if cx.now() < drained {
            return cx.set_timer_at(Timer::Drained, drained);
        }
        current.stage = Stage::Answered;
        // A plain send, so it leaves only once the acceptance is durable.
        cx.send(current.view().leader(), Message::Accepted(current.attempt));
    }

    pub(super) fn on_install(&mut self, from: NodeId, epoch: u64, cx: &mut Cx<'_, E, S>) {
        let Some(current) = self.current.as_mut().filter(|it| it.stage == Stage::Answered) else { return };
        if (current.view().epoch(), current.view().leader()) != (epoch, from) {
            return;
        }
        current.stage = Stage::Recording;
        if !std::mem::replace(&mut self.stored.initialized, true) {
            self.stored.joined = epoch;
        }
        if current.proposal.first || current.proposal.roster.is_voter(cx.id()) {
            // Either we have waited already, or the view has shown that there was nothing to wait for.
            self.waiting_since = None;
        }
        let configuration = current.proposal.configuration();
        self.adopt(configuration, cx);
        // We give no lease before this is durable, so that a node whose storage says that it was
        // never in a view has never given one.
        self.persist(cx);
        cx.when_durable(Timer::Recorded(epoch));
        self.reconsider_peers(cx);
    }

    pub(super) fn on_recorded(&mut self, epoch: u64, cx: &mut Cx<'_, E, S>) {
        let Some(current) = self.current.as_mut().filter(|it| it.view().epoch() == epoch) else { return };
        current.stage = Stage::Installed;
        self.given.install(current.view(), cx.now());
        self.backoff.on_install(current.view(), cx.now(), self.timing.lease);
        self.held.install(&current.proposal.roster);
        // New members need a lease now, and old ones lose nothing by an early one.
        self.refresh_summary(cx);
        self.broadcast(cx);
        self.renew(cx);
        self.review_soon(cx);
    }

    /// Resumes the service, if the view is installed and the lease is valid.
    pub(super) fn run_if_ready(&mut self, cx: &mut Cx<'_, E, S>) {
        let ready = |it: &&mut Current| it.stage == Stage::Installed && !it.broken;
        let Some(current) = self.current.as_mut().filter(ready).filter(|_| self.held.until.is_some()) else {
            return;
        };
        let proposal = current.proposal.clone();
        let view = &proposal.view;
        if view.leader() == cx.id() && proposal.tenure != view.epoch() && self.tenure.is_none() {
            // Our lease has lapsed since we proposed to go on, so another leader may have served meanwhile.
            return self.break_view(cx);
        }
        current.stage = Stage::Running;
        tracing::info!(node = %cx.id(), epoch = view.epoch(), leader = %view.leader(), members = ?view.ids().map(|id| id.0).collect::<Vec<_>>(), "a view starts");
        cx.emit_now(Event::Started(view.clone()));
        self.set_leader(
            FencingToken::new(view.epoch(), 0).map(|token| Leader { id: view.leader(), token }),
            cx,
        );
        self.serve_in(&proposal, cx);
    }

    /// Gives up on the accepted view. Peers see that in our summary, and the leader makes another.
    pub(super) fn break_view(&mut self, cx: &mut Cx<'_, E, S>) {
        let Some(current) = &mut self.current else { return };
        current.broken = true;
        self.early.clear();
        if !self.service.is_coordinated() {
            self.suspend(cx);
        }
        self.review_soon(cx);
    }
}
