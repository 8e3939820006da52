//! Changing the voters while serving. The leader takes every step, whoever asked.
//!
//! 1. It checks that each newcomer has a disk and, if there is a replicated store, a copy that has caught up.
//! 2. A view has a *joint* roster, in which a majority means one of the old voters and one of the new. So any
//!    majorities of two rosters that are one step apart, or one step from the same roster, share a node.
//! 3. A view has the new voters alone. The former ones are *retiring*: they run on, without a vote here, while
//!    the store makes the same change in Raft.
//! 4. Once a member says that Raft has committed it, a view removes them. Only now is the change answered.
//!
//! Each step is in the roster, so a later leader goes on from there. Settings change by such steps too
//! (`settings.rs`).
//!
//! The leader takes a step only from a view that is *settled*: every member has said that it has
//! recorded the view, and that the view's roster backs the whole of its lease. From then on those
//! members refuse proposals from older rosters, and no lease rests on one. Until then the step before
//! may yet be lost, so the node that wants a change asks again and again until it sees it made.

use entente_core::{NodeId, Service, View};

use super::change::{Change, Declined, MAX_VOTERS};
use super::config::MAX_ADDRESS;
use super::interface::Event;
use super::message::{ChangeRequest, Message};
use super::roster::{Address, Roster, is_majority};
use super::settings::ClusterSettings;
use super::state::{Current, Cx, Stage, Views};
use crate::Election;

/// What the next view is to have.
pub(super) struct Step {
    pub(super) roster: Roster,
    pub(super) settings: ClusterSettings,
}

impl<E: Election, S: Service> Views<E, S> {
    /// Takes on a change for `asker`, which is this node or an operator.
    pub(super) fn on_change(&mut self, asker: NodeId, number: u64, change: Change, cx: &mut Cx<'_, E, S>) {
        if self.changes.wanted.is_some() || self.roster().is_joint() {
            return self.tell_asker(asker, number, Err(Declined::InProgress), cx);
        }
        (self.changes.asker, self.changes.count) = (Some((asker, number)), self.changes.count + 1);
        let (number, deadline) = (self.changes.count, cx.now() + self.timing.change_timeout());
        self.changes.wanted =
            Some((ChangeRequest { epoch: 0, number, change, again: false, steps: 0 }, deadline));
        self.pursue_change(cx);
    }

    /// Asks the leader, once in each view.
    pub(super) fn pursue_change(&mut self, cx: &mut Cx<'_, E, S>) {
        self.conclude_change(cx);
        let view = self.view().filter(|_| self.summary.working).map(|it| (it.epoch(), it.leader()));
        let steps = self.roster().steps;
        let Some((request, deadline)) = &mut self.changes.wanted else { return };
        if *deadline <= cx.now() {
            let (number, why) =
                (request.number, if request.again { Declined::Unconfirmed } else { Declined::NoLeader });
            self.end_change(number, Err(why), cx);
        } else if let Some((epoch, leader)) = view.filter(|(epoch, _)| *epoch > request.epoch) {
            request.epoch = epoch;
            if !request.again {
                request.steps = steps;
            }
            cx.send_now(leader, Message::ChangeRequest(Box::new(request.clone())));
            request.again = true;
        }
    }

    /// Tells the user that the change is made, once nothing can take it back.
    pub(super) fn conclude_change(&mut self, cx: &mut Cx<'_, E, S>) {
        if let Some((request, _)) = &self.changes.wanted
            && request.change.is_done_in(&self.stored.configuration)
            && (self.settled_view(cx).is_some() || self.is_due_to_stop(cx))
        {
            self.end_change(request.number, Ok(()), cx);
        }
    }

    fn end_change(&mut self, number: u64, outcome: Result<(), Declined>, cx: &mut Cx<'_, E, S>) {
        if self.changes.wanted.take_if(|(request, _)| request.number == number).is_some()
            && let Some((asker, number)) = self.changes.asker.take()
        {
            self.tell_asker(asker, number, outcome, cx);
        }
    }

    fn tell_asker(
        &mut self,
        asker: NodeId,
        number: u64,
        outcome: Result<(), Declined>,
        cx: &mut Cx<'_, E, S>,
    ) {
        if asker == cx.id() {
            cx.emit_now(Event::Changed(number, outcome));
        } else if self.sessions.has_met(asker) {
            // It is told of the cluster first, so that it knows the new roster and settings when its call returns.
            self.answer(asker, cx);
            cx.send_now(asker, Message::Changed(number, outcome.err().map(Box::new)));
        }
    }

    pub(super) fn on_change_request(&mut self, from: NodeId, request: ChangeRequest, cx: &mut Cx<'_, E, S>) {
        let Some(current) = self.current.as_ref().filter(|it| it.view().leader() == cx.id()) else { return };
        let is_stepping = self.roster().is_joint()
            || self.settings().is_changing()
            || (&current.proposal.roster, &current.proposal.settings) != (self.roster(), self.settings());
        let is_second =
            is_stepping || self.changes.requests.values().any(|(it, _)| it.change != request.change);
        if is_second && !request.again && !request.change.is_decided_in(&self.stored.configuration) {
            cx.send_now(from, request.decline(Declined::InProgress));
        } else if !is_stepping
            && request.epoch == current.view().epoch()
            && current.view().member(from).is_some()
        {
            // Short of the sender's timeout, so that it hears why a newcomer was turned down.
            let deadline = cx.now() + self.timing.change_timeout() * 4 / 5;
            self.changes.requests.insert(from, (request, deadline));
            self.review_soon(cx);
        }
    }

    /// Only the answer to the latest request counts: after an earlier one is declined, the change may yet be made.
    pub(super) fn on_decline(&mut self, number: u64, epoch: u64, why: Declined, cx: &mut Cx<'_, E, S>) {
        if self.changes.wanted.as_ref().is_some_and(|(request, _)| request.epoch == epoch) {
            self.end_change(number, Err(why), cx);
        }
    }

    /// The present view, if every member has said that it is settled.
    fn settled_view(&self, cx: &Cx<'_, E, S>) -> Option<&View> {
        let graph = self.graph(cx);
        self.view().filter(|view| {
            let says_so = |id| graph.summary(id).is_some_and(|it| it.epoch == view.epoch() && it.settled);
            view.epoch() == self.stored.configuration.epoch && self.is_working(cx) && view.ids().all(says_so)
        })
    }

    /// The roster and the settings as they are.
    pub(super) fn no_step(&self) -> Step {
        Step { roster: self.roster().clone(), settings: ClusterSettings::clone(self.settings()) }
    }

    /// The next step of a change, if this node leads and it is time to take one.
    pub(super) fn next_step(&mut self, members: &[NodeId], cx: &mut Cx<'_, E, S>) -> Option<Step> {
        if !self.roster().is_changing() && !self.settings().is_changing() && self.changes.requests.is_empty()
        {
            return None;
        }
        let is_ours = |view: &&View| view.leader() == cx.id() && view.ids().eq(members.iter().copied());
        let view = self.settled_view(cx).filter(is_ours)?;
        if self.settings().is_changing() {
            return Some(Step { settings: self.settings().settled(), ..self.no_step() });
        }
        // The store ignores a roster with fewer steps than its own. It has more only after a step was lost, or
        // if the cluster has been founded again around it.
        let followed = self.followed_by_store(view, cx);
        let steps = self.roster().steps.max(followed.unwrap_or(0)).saturating_add(1);
        let mut roster = Roster { steps, ..self.roster().clone() };
        if let Some(next) = roster.next.take() {
            let retiring = &roster.retiring.take().unwrap_or_default() | &(&roster.voters - &next);
            let waits = !retiring.is_empty() || self.has_store(view, cx);
            let roster = Roster { voters: next, retiring: waits.then_some(retiring), ..roster };
            return Some(Step { roster, ..self.no_step() });
        }
        let is_followed = followed == Some(self.roster().steps) || !self.has_store(view, cx);
        if let Some(retired) = roster.retiring.take_if(|_| is_followed) {
            roster.addresses.retain(|id, _| !retired.contains(id));
            roster.removed.extend(retired);
            return Some(Step { roster, ..self.no_step() });
        } else if roster.retiring.is_some() && followed > Some(self.roster().steps) {
            return Some(Step { roster, ..self.no_step() });
        }
        // Another change may begin while the store is yet to follow: if a new voter has died, only that helps.
        let (from, (request, deadline)) = self.changes.requests.first_key_value()?;
        if !request.change.is_decided_in(&self.stored.configuration) {
            // If the roster has moved on since it first asked, the change may have been made and then
            // undone by another. Making it again, or saying that it wasn't made, would both be wrong.
            let begun = match request.again && self.roster().steps > request.steps {
                true => Err(Declined::Unconfirmed),
                false => self.changed_roster(&request.change, roster, view, cx).and_then(|roster| {
                    Ok(Step { roster, settings: self.changed_settings(&request.change, view, cx)? })
                }),
            };
            match begun {
                Ok(step) => return Some(step),
                Err(Declined::NotCaughtUp(_)) if cx.now() < *deadline => return None,
                Err(why) => cx.send_now(*from, request.decline(why)),
            }
        }
        self.changes.requests.pop_first();
        self.review_soon(cx);
        None
    }

    /// Whether the cluster has a replicated store, or is about to found one.
    fn has_store(&self, view: &View, cx: &Cx<'_, E, S>) -> bool {
        let (graph, roster) = (self.graph(cx), self.roster());
        let replica = |id| graph.summary(id).and_then(|it| it.replica);
        view.ids().any(|id| roster.relies_on(id) && replica(id).is_some_and(|it| it.has_data))
            || view.ids().filter(|id| roster.is_voter(*id)).all(|id| replica(id).is_some())
    }

    /// The steps of the newest roster whose voters, as some member says, Raft has committed.
    fn followed_by_store(&self, view: &View, cx: &Cx<'_, E, S>) -> Option<u64> {
        let graph = self.graph(cx);
        view.ids().filter_map(|id| graph.summary(id)?.replica?.follows).max()
    }

    /// Takes the first step of `change` in `roster`, if it can be made from `view`.
    fn changed_roster(
        &self,
        change: &Change,
        mut roster: Roster,
        view: &View,
        cx: &Cx<'_, E, S>,
    ) -> Result<Roster, Declined> {
        let (graph, is_present) = (self.graph(cx), |id| view.member(id).is_some());
        let (has_store, replica) =
            (self.has_store(view, cx), |id| graph.summary(id).and_then(|it| it.replica));
        for &id in change.add.union(&change.remove) {
            let (added, removed) =
                (change.add.contains(&id), roster.removed.contains(&id) || roster.is_retiring(id));
            if added && (removed || change.remove.contains(&id)) {
                return Err(Declined::Removed(id));
            } else if !(is_present(id) || roster.is_voter(id) || removed) {
                return Err(Declined::NotMember(id));
            } else if added && is_present(id) && self.disk_of(id, cx.id()).is_none() {
                return Err(Declined::Diskless(id));
            } else if added && has_store && is_present(id) && replica(id).is_none() {
                return Err(Declined::NoReplica(id));
            }
        }
        for &id in &change.readmit {
            if roster.is_retiring(id) || change.remove.contains(&id) {
                return Err(Declined::InProgress);
            } else if roster.removed.remove(&id) {
                roster.readmitted.insert(id, view.epoch());
            }
        }
        let next = &(&roster.voters | &change.add) - &change.remove;
        if next != roster.voters && !(1..=MAX_VOTERS).contains(&next.len()) {
            return Err(Declined::Size(next.len()));
        }
        let can_vote = |id| is_present(id) && !(has_store && next != roster.voters && replica(id).is_none());
        if !is_majority(&next, can_vote) {
            return Err(Declined::WouldLoseMajority(
                next.iter().copied().filter(|id| !can_vote(*id)).collect(),
            ));
        }
        // Raft needs every newcomer, and a majority of the new voters, of which some may have been wiped.
        let lags = |id: &&NodeId| has_store && !replica(**id).is_some_and(|it| it.caught_up);
        let has_majority = next == roster.voters || is_majority(&next, |id| !lags(&&id));
        let mut needed =
            next.iter().filter(|id| !roster.voters.contains(id) || (!has_majority && can_vote(**id)));
        if let Some(&id) = needed.find(lags) {
            return Err(Declined::NotCaughtUp(id));
        }
        for &id in &next {
            let claimed = self.peers.get(&id).map_or(&self.config.address, |peer| &peer.address);
            if let Some(text) = claimed.clone().filter(|_| is_present(id))
                && roster.pinned(id).is_none()
            {
                roster.addresses.insert(id, Address { text, pinned: false });
            }
        }
        match change.address.clone() {
            Some((id, _)) if !next.contains(&id) => return Err(Declined::NotVoter(id)),
            Some((_, text)) if !(1..=MAX_ADDRESS).contains(&text.len()) => return Err(Declined::Address),
            Some((id, text)) => drop(roster.addresses.insert(id, Address { text, pinned: true })),
            None => {}
        }
        let non_voters: Vec<_> = change.remove.iter().copied().filter(|id| !roster.relies_on(*id)).collect();
        roster.removed.extend(non_voters);
        Ok(Roster { next: (next != roster.voters).then_some(next), ..roster })
    }

    /// Only a voter proposes views, so a leader that has lost its vote makes way for one.
    pub(super) fn step_down_if_retiring(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.roster().is_retiring(cx.id())
            && self.settled_view(cx).is_some_and(|it| it.leader() == cx.id())
        {
            self.break_view(cx);
            self.refresh_summary(cx);
        }
    }

    /// A removed node stays until the view that removes it has settled, if it is in that view and
    /// can. The others then go on at once when it leaves.
    fn is_due_to_stop(&self, cx: &Cx<'_, E, S>) -> bool {
        let is_its_last = |it: &Current| {
            it.stage >= Stage::Recording && it.view().epoch() == self.stored.configuration.epoch
        };
        // A blank node may have heard of its id's removal from a peer that has missed the readmission.
        let is_up_to_date = |id: &NodeId| {
            let summary = self.peers.get(id).map(|peer| &peer.summary);
            summary.is_some_and(|it| it.working && it.configuration == self.stored.configuration.epoch)
        };
        self.is_removed(cx.id())
            && (self.origin().is_some() || self.summary.hears.iter().any(is_up_to_date))
            && (self.settled_view(cx).is_some()
                || !(self.current.as_ref().is_some_and(is_its_last) && self.is_working(cx)))
    }

    /// Stops this node if the roster has no place for it or it can't follow the settings, and says whether it did.
    pub(super) fn stop_if_due(&mut self, cx: &mut Cx<'_, E, S>) -> bool {
        if self.is_due_to_stop(cx) {
            self.persist(cx);
            cx.emit(Event::Removed);
        } else if self.config.diskless && self.roster().relies_on(cx.id()) {
            cx.emit_now(Event::NeedsStorage);
        } else if let Some(why) = self.unfit.take() {
            cx.emit_now(Event::Unfit(why.into()));
        } else {
            return false;
        }
        self.leave(cx);
        true
    }
}
