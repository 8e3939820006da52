//! A candidate's side of a view change: seeing that one is needed, choosing the members, and
//! getting all of them to accept.

use std::sync::Arc;

use entente_core::{NodeId, Service, View};

use super::clique;
use super::interface::Timer;
use super::message::{Message, Objection, Proposal, Summary};
use super::peers::Relation;
use super::reconfiguration::Step;
use super::state::{Attempt, Current, Cx, Stage, Views};
use crate::{Call, Candidate, Election, Electorate};

impl<E: Election, S: Service> Views<E, S> {
    /// Looks at who hears whom, tells peers what has changed, and does what is called for.
    pub(super) fn review(&mut self, cx: &mut Cx<'_, E, S>) {
        if std::mem::take(&mut self.review_due) {
            cx.cancel_timer(Timer::Review);
        }
        self.choose_cluster(cx);
        self.refresh_summary(cx);
        self.free_expired_members(cx);
        self.step_down_if_retiring(cx);
        let working = self.is_working(cx);
        let members = self.choose_members(cx);
        let members = self.unless_reconnecting(members, cx);
        self.set_summary(Summary { working, stands: members.is_some(), ..(*self.summary).clone() });
        if self.campaign.unannounced {
            self.broadcast(cx);
        }
        self.note_hearsay(cx);
        self.conclude_change(cx);
        if self.stop_if_due(cx) || self.stop_if_outlived(cx) {
            return;
        }
        let electorate_changed = self.update_electorate(cx);

        let is_hopeless = |it: &Attempt| match it.proposed {
            true => !working,
            false => members.as_ref().is_none_or(|members| !self.is_for(&it.proposal, members, cx)),
        };
        if self.campaign.attempt.as_ref().is_some_and(|it| it.deadline <= cx.now() || is_hopeless(it)) {
            self.give_up(cx);
        }

        let incumbent = self.incumbent(working, cx);
        let should_propose = match (incumbent, &members) {
            (_, None) => false,
            (_, Some(members)) if working => self.improves_on_working_view(members, cx),
            (Some(incumbent), _) => incumbent == cx.id(),
            (None, _) => self.has_mandate(electorate_changed, cx),
        };
        if incumbent.is_some() && self.campaign.electing.take().is_some() {
            self.in_election(cx, |election, cx| election.on_request(Call::Stop, cx));
        }
        if working {
            self.campaign.mandate = None;
        }
        if let Some(members) = members.filter(|_| self.campaign.attempt.is_none()) {
            let step = if should_propose { Some(self.no_step()) } else { self.next_step(&members, cx) };
            if let Some(step) = step {
                self.try_view(&members, step, cx);
            }
        }
        self.campaign.at_rest = working
            && self.campaign.attempt.is_none()
            && self.campaign.disconnected_at.is_none()
            && self.changes.requests.is_empty()
            && self.held_back(cx).is_empty();
    }

    /// The best quorum with this node in it whose members all hear each other, if this node may lead. Nodes
    /// that are held back are in it only if there is no quorum without them, and then only the voters.
    fn choose_members(&self, cx: &Cx<'_, E, S>) -> Option<Vec<NodeId>> {
        let mut held_back = self.held_back(cx);
        self.best_quorum(&held_back, cx).or_else(|| {
            let count = held_back.len();
            held_back.retain(|id| !self.roster().is_voter(*id));
            (held_back.len() < count).then(|| self.best_quorum(&held_back, cx))?
        })
    }

    fn best_quorum(&self, without: &[NodeId], cx: &Cx<'_, E, S>) -> Option<Vec<NodeId>> {
        let (graph, roster) = (self.graph(cx), self.roster());
        if !roster.is_voter(cx.id()) {
            return None;
        }
        let is = |id, test: fn(&Summary) -> bool| graph.summary(id).is_some_and(test);
        let mut nodes = graph.neighbours();
        nodes.retain(|id| !roster.removed.contains(id) && !without.contains(id));
        let unfounded =
            self.stored.configuration.epoch == 0 && !nodes.iter().any(|id| is(*id, |it| it.initialized));
        if !(unfounded && roster.is_everyone(|id| nodes.contains(&id))) {
            nodes.retain(|id| is(*id, |it| it.ready) || !roster.is_voter(*id));
        }
        let missing = graph.missing_links(&nodes);
        clique::best(nodes, &missing, |nodes| {
            let is_in = |id| nodes.binary_search(&id).is_ok();
            let enough = roster
                .is_quorum(is_in, |id| is(id, |it| it.initialized) && self.has_its_disk(id, cx.id()))
                || (self.config.bootstrap && unfounded && roster.is_majority(is_in));
            let count = |test: &dyn Fn(NodeId) -> bool| nodes.iter().filter(|id| test(**id)).count();
            // Whoever is left out loses its locks, so those who have a lease come first.
            let stays = |id| graph.member(id).is_some_and(|member| self.given.trusts(member));
            (enough && is_in(cx.id())).then(|| {
                let voters_that_stay = count(&|id| stays(id) && roster.is_voter(id));
                let eligible = count(&|id| is(id, |it| it.stands));
                (voters_that_stay, count(&stays), eligible, count(&|id| roster.is_voter(id)), nodes.len())
            })
        })
    }

    /// A node that comes back from a pause or a partition hears its peers one by one. It must not
    /// take the last of them for dead, so for two heartbeats it proposes only a view with all the voters
    /// that haven't said that they are leaving.
    fn unless_reconnecting(
        &mut self,
        members: Option<Vec<NodeId>>,
        cx: &Cx<'_, E, S>,
    ) -> Option<Vec<NodeId>> {
        let neighbours = self.graph(cx).neighbours();
        if !self.roster().is_majority(|id| neighbours.contains(&id)) {
            self.note_disconnection(cx);
        }
        self.campaign.disconnected_at.take_if(|at| *at + 2 * self.timing.beat() <= cx.now());
        let has_left = |id| self.peers.get(&id).is_some_and(|peer| peer.relation == Relation::Left);
        members.filter(|it| {
            self.campaign.disconnected_at.is_none()
                || self.roster().is_everyone(|id| it.contains(&id) || has_left(id))
        })
    }

    /// Notes that the silence of peers may be this node's own fault.
    pub(super) fn note_disconnection(&mut self, cx: &Cx<'_, E, S>) {
        (self.campaign.disconnected_at, self.campaign.at_rest) = (Some(cx.now()), false);
    }

    /// The node that has the first right to propose: a leader stays for as long as it can.
    pub(super) fn incumbent(&self, working: bool, cx: &Cx<'_, E, S>) -> Option<NodeId> {
        if working {
            return self.current.as_ref().map(|current| current.view().leader());
        }
        let graph = self.graph(cx);
        let claims = graph.neighbours().into_iter().filter_map(|id| {
            let it = graph.summary(id).filter(|it| it.leader == Some(id) && it.stands)?;
            Some((it.working, it.epoch, it.rank, id))
        });
        claims.max().map(|(.., id)| id)
    }

    fn improves_on_working_view(&self, members: &[NodeId], cx: &Cx<'_, E, S>) -> bool {
        let running = self.current.as_ref().filter(|current| current.stage >= Stage::Installed);
        let Some(view) = running.map(Current::view).filter(|it| it.ids().all(|id| members.contains(&id)))
        else {
            return false;
        };
        if view.leader() == cx.id() {
            return members.len() > view.members().len();
        }
        let graph = self.graph(cx);
        let eligible = view.ids().filter(|id| graph.summary(*id).is_some_and(|it| it.stands));
        self.settings().preempt
            && eligible.chain([view.leader()]).max_by_key(|id| self.rank_of(*id, cx)) == Some(cx.id())
    }

    pub(super) fn rank_of(&self, id: NodeId, cx: &Cx<'_, E, S>) -> (u64, NodeId) {
        (self.graph(cx).summary(id).map_or(0, |it| it.rank), id)
    }

    /// Tells the election which voters are linked with this node, and says whether that has changed.
    fn update_electorate(&mut self, cx: &mut Cx<'_, E, S>) -> bool {
        let graph = self.graph(cx);
        let voters = graph.neighbours().into_iter().filter(|id| self.roster().is_voter(*id));
        let nodes = voters
            .filter_map(|id| graph.summary(id).map(|it| Candidate { rank: it.rank, id, stands: it.stands }));
        let majority = self.roster().voters.len() / 2 + 1;
        let electorate = Electorate { nodes: nodes.collect(), majority, patience: 2 * self.timing.beat() };
        let changed = electorate != self.campaign.electorate;
        if changed {
            self.campaign.electorate = electorate.clone();
            self.in_election(cx, |election, cx| election.on_request(Call::Electorate(electorate), cx));
        }
        changed
    }

    /// Whether this node has lately won an election. If not, it sees that one is under way.
    fn has_mandate(&mut self, electorate_changed: bool, cx: &mut Cx<'_, E, S>) -> bool {
        self.campaign.mandate.take_if(|until| *until <= cx.now());
        let stalled = self.campaign.electing.is_none_or(|again| again <= cx.now());
        if self.campaign.attempt.is_none()
            && self.campaign.mandate.is_none()
            && (electorate_changed || stalled)
        {
            self.campaign.electing = Some(cx.now() + self.timing.lease);
            self.in_election(cx, |election, cx| election.on_request(Call::Start, cx));
        }
        self.campaign.mandate.is_some()
    }

    pub(super) fn on_elected(&mut self, winner: NodeId, cx: &mut Cx<'_, E, S>) {
        let won = winner == cx.id();
        if won && self.campaign.mandate.is_none() {
            self.review_soon(cx);
        }
        self.campaign.mandate = won.then(|| cx.now() + self.timing.lease);
    }

    fn is_for(&self, proposal: &Proposal, members: &[NodeId], cx: &Cx<'_, E, S>) -> bool {
        let graph = self.graph(cx);
        members.iter().filter_map(|id| graph.member(*id)).eq(proposal.view.members().iter().copied())
    }

    fn try_view(&mut self, members: &[NodeId], step: Step, cx: &mut Cx<'_, E, S>) {
        let graph = self.graph(cx);
        let summaries = || members.iter().filter_map(|id| graph.summary(*id));
        let epoch =
            summaries().map(|it| it.epoch).fold(self.stored.configuration.epoch, u64::max).saturating_add(1);
        let Step { roster, mut settings } = step;
        settings.longest = settings.longest.max(self.longest_accepted(members, cx));
        if settings.lease() != self.settings().lease() {
            settings.terms.since = epoch;
        }
        let proposal = Proposal {
            view: View::new(epoch, cx.id(), members.iter().filter_map(|id| graph.member(*id))),
            cluster: self.cluster_for(members, epoch, cx),
            disks: roster
                .voters()
                .into_iter()
                .filter_map(|id| Some((id, self.disk_for(id, members, cx.id())?)))
                .collect(),
            roster,
            based_on: self.stored.configuration.epoch,
            names_cluster: self.stored.configuration.cluster.is_none(),
            first: self.stored.configuration.epoch == 0 && !summaries().any(|it| it.initialized),
            tenure: self.tenure_for(epoch, &settings, cx),
            settings: Arc::new(settings),
            held_back: self.held_back(cx),
        };
        self.campaign.attempts += 1;
        self.ask_members(Arc::new(proposal), false, cx);
    }

    fn ask_members(&mut self, proposal: Arc<Proposal>, proposed: bool, cx: &mut Cx<'_, E, S>) {
        let message = if proposed { Message::Propose } else { Message::PreVote };
        proposal.view.ids().for_each(|id| cx.send_now(id, message(self.campaign.attempts, proposal.clone())));
        // Members may take a lease to answer a proposal, and a slow disk may take longer.
        let deadline = cx.now() + self.timing.lease * if proposed { 10 } else { 1 };
        self.campaign.attempt =
            Some(Attempt { awaited: proposal.view.ids().collect(), proposal, proposed, deadline });
        self.campaign.at_rest = false;
    }

    /// Counts an answer, and hands over the proposal once every member has given one.
    fn count(&mut self, from: NodeId, number: u64, proposed: bool) -> Option<Arc<Proposal>> {
        let is_current = number == self.campaign.attempts;
        let complete = self.campaign.attempt.take_if(|attempt| {
            is_current
                && attempt.proposed == proposed
                && attempt.awaited.remove(&from)
                && attempt.awaited.is_empty()
        });
        complete.map(|attempt| attempt.proposal)
    }

    pub(super) fn on_pre_vote_granted(&mut self, from: NodeId, attempt: u64, cx: &mut Cx<'_, E, S>) {
        // Things may have changed since we granted our own pre-vote. Members that accepted a view which its
        // own leader has refused would see nothing wrong with it, and wait for ever.
        if let Some(proposal) = self.count(from, attempt, false)
            && !self.refuses(cx.id(), attempt, &proposal, cx)
        {
            self.ask_members(proposal, true, cx);
        }
    }

    pub(super) fn on_accepted(&mut self, from: NodeId, attempt: u64, cx: &mut Cx<'_, E, S>) {
        if let Some(proposal) = self.count(from, attempt, true) {
            proposal.view.ids().for_each(|id| cx.send_now(id, Message::Install(proposal.view.epoch())));
        }
    }

    /// The next attempt waits for news or for the next heartbeat, so refusals can't make a loop.
    pub(super) fn on_refuse(
        &mut self,
        from: NodeId,
        attempt: u64,
        objection: Objection,
        cx: &mut Cx<'_, E, S>,
    ) {
        if attempt == self.campaign.attempts {
            tracing::debug!(node = %cx.id(), by = %from, ?objection, "a view was refused");
            self.give_up(cx);
        }
    }

    /// Settles a contest between two candidates, each of which needs the other's vote: the lower
    /// gives up, and the higher refuses. Returns whether `rival` may go ahead.
    pub(super) fn yield_to(&mut self, rival: NodeId, cx: &mut Cx<'_, E, S>) -> bool {
        if rival == cx.id() {
            return true;
        }
        if self.campaign.attempt.is_some() && self.rank_of(cx.id(), cx) > self.rank_of(rival, cx) {
            return false;
        }
        self.campaign.mandate = None;
        self.give_up(cx);
        true
    }

    fn give_up(&mut self, cx: &mut Cx<'_, E, S>) {
        let Some(attempt) = self.campaign.attempt.take() else { return };
        self.campaign.at_rest = false;
        if self.current.as_ref().is_some_and(|current| current.proposal == attempt.proposal) {
            self.break_view(cx);
        }
    }
}
