//! Changing the voters while serving.
//!
//! A change takes two views. The first has a joint roster, in which a majority means one of the old
//! voters and one of the new. The second has the new voters alone. So two rosters that are one step
//! apart, or one step from the same roster, have no majorities that miss each other.
//!
//! The leader takes a step only from a view that is *settled*: every member has said that it has
//! recorded the view, and that the view's roster backs the whole of its lease. From then on those
//! members refuse proposals from older rosters, and no lease rests on one. Until then the step before
//! may yet be lost, so the node that wants a change asks again and again until it sees it made.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Service, Time, View};
use serde::{Deserialize, Serialize};

use super::member::{Current, Stage};
use super::message::{Message, Petition};
use super::roster::{Address, Roster, is_majority};
use super::{Cx, Event, MAX_ADDRESS, Views};
use crate::Election;

/// The most voters that a change may leave a cluster with.
pub const MAX_VOTERS: usize = 64;
/// A change is pursued for ten leases, or for this long if that is longer.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

/// A change to the roster. What holds already is no mistake, so a change can be repeated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[must_use]
pub struct Change {
    add: BTreeSet<NodeId>,
    remove: BTreeSet<NodeId>,
    address: Option<(NodeId, Arc<str>)>,
}

impl Change {
    /// One that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a vote to a node that has joined.
    pub fn promote(mut self, id: impl Into<NodeId>) -> Self {
        self.add.insert(id.into());
        self
    }

    /// Removes a node for good, whether it is running or not.
    pub fn remove(mut self, id: impl Into<NodeId>) -> Self {
        self.remove.insert(id.into());
        self
    }

    /// Has every node look for a voter at `address`, whatever it was set up with.
    pub fn address(self, id: impl Into<NodeId>, address: &str) -> Self {
        Self { address: Some((id.into(), address.into())), ..self }
    }

    fn holds_in(&self, roster: &Roster) -> bool {
        let is_pinned = |(id, text): &(NodeId, Arc<str>)| {
            roster.addresses.get(id).is_some_and(|it| it.pinned && it.text == *text)
        };
        roster.settled_voters().is_some_and(|voters| self.add.is_subset(voters))
            && self.remove.is_subset(&roster.removed)
            && self.address.iter().all(is_pinned)
    }
}

/// Why a change was not seen to be made. After all but [`Unconfirmed`](Self::Unconfirmed), nothing
/// has changed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Declined {
    /// Another change is under way.
    #[error("another change of members is under way; try again when it is over")]
    InProgress,
    /// The new voters would have no majority without these, which are absent.
    #[error("the change would lose the majority, since these voters are absent: {}", list(.0))]
    WouldLoseMajority(Vec<NodeId>),
    /// There would be no voter, or too many.
    #[error("the change would leave {0} voters; a cluster has from 1 to {MAX_VOTERS}")]
    Size(usize),
    /// The node is neither a voter nor a member of the present view.
    #[error("node {0} is not a member; a new node must be running and have joined first")]
    NotMember(NodeId),
    /// The address is that of a node with no vote, which says for itself where it is.
    #[error("node {0} is not a voter")]
    NotVoter(NodeId),
    /// The address is empty or too long.
    #[error("an address has from 1 to {MAX_ADDRESS} bytes")]
    Address,
    /// The node would forget its votes at a restart.
    #[error("node {0} has no storage, so it can't be a voter")]
    Diskless(NodeId),
    /// The node has been removed, or would be by this very change.
    #[error("node {0} is removed, and an id can't be used again")]
    Removed(NodeId),
    /// There was never a working view in which to ask.
    #[error("the cluster has no leader to make the change")]
    NoLeader,
    /// The leader was asked, but the time ran out or another change came in between.
    #[error("the change was not confirmed, and may or may not be made; it is safe to repeat")]
    Unconfirmed,
}

fn list(ids: &[NodeId]) -> String {
    ids.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Changes {
    /// What this node's user wants, and until when.
    wanted: Option<(Petition, Time)>,
    /// At the leader: who has asked for what in this view.
    pub(super) petitions: BTreeMap<NodeId, Petition>,
}

impl<E: Election, S: Service> Views<E, S> {
    pub(super) fn on_change(&mut self, number: u64, change: Change, cx: &mut Cx<'_, E, S>) {
        if self.changes.wanted.is_some() || self.roster().is_joint() {
            return cx.emit_now(Event::Changed(number, Err(Declined::InProgress)));
        }
        let deadline = cx.now() + LEAST_PATIENCE.max(10 * self.config.lease);
        self.changes.wanted = Some((Petition { epoch: 0, number, change, again: false, steps: 0 }, deadline));
        self.pursue_change(cx);
    }

    /// Asks the leader, once in each view.
    pub(super) fn pursue_change(&mut self, cx: &mut Cx<'_, E, S>) {
        self.conclude_change(cx);
        let view = self.view().filter(|_| self.standing.working).map(|it| (it.epoch(), it.leader()));
        let steps = self.roster().steps;
        let Some((petition, deadline)) = &mut self.changes.wanted else { return };
        if *deadline <= cx.now() {
            let (number, why) =
                (petition.number, if petition.again { Declined::Unconfirmed } else { Declined::NoLeader });
            self.end_change(number, Err(why), cx);
        } else if let Some((epoch, leader)) = view.filter(|(epoch, _)| *epoch > petition.epoch) {
            petition.epoch = epoch;
            if !petition.again {
                petition.steps = steps;
            }
            cx.send_now(leader, Message::Petition(Box::new(petition.clone())));
            petition.again = true;
        }
    }

    /// Tells the user that the change is made, once nothing can take it back.
    pub(super) fn conclude_change(&mut self, cx: &mut Cx<'_, E, S>) {
        if let Some((petition, _)) = &self.changes.wanted
            && petition.change.holds_in(self.roster())
            && (self.settled_view(cx).is_some() || self.is_due_to_retire(cx))
        {
            self.end_change(petition.number, Ok(()), cx);
        }
    }

    fn end_change(&mut self, number: u64, outcome: Result<(), Declined>, cx: &mut Cx<'_, E, S>) {
        if self.changes.wanted.take_if(|(petition, _)| petition.number == number).is_some() {
            cx.emit_now(Event::Changed(number, outcome));
        }
    }

    pub(super) fn on_petition(&mut self, from: NodeId, petition: Petition, cx: &mut Cx<'_, E, S>) {
        let Some(current) = self.current.as_ref().filter(|it| it.view().leader() == cx.id()) else { return };
        let is_stepping = self.roster().is_joint() || current.proposal.roster != *self.roster();
        let is_second = is_stepping || self.changes.petitions.values().any(|it| it.change != petition.change);
        if is_second && !petition.again {
            cx.send_now(from, petition.decline(Declined::InProgress));
        } else if !is_stepping
            && petition.epoch == current.view().epoch()
            && current.view().member(from).is_some()
        {
            self.changes.petitions.insert(from, petition);
            self.review_soon(cx);
        }
    }

    /// Only the answer to the last asking counts: after any other, the change may yet be made.
    pub(super) fn on_decline(&mut self, number: u64, epoch: u64, why: Declined, cx: &mut Cx<'_, E, S>) {
        if self.changes.wanted.as_ref().is_some_and(|(petition, _)| petition.epoch == epoch) {
            self.end_change(number, Err(why), cx);
        }
    }

    /// The present view, if every member has said that it is settled.
    fn settled_view(&self, cx: &Cx<'_, E, S>) -> Option<&View> {
        let graph = self.graph(cx);
        self.view().filter(|view| {
            let says_so = |id| graph.standing(id).is_some_and(|it| it.epoch == view.epoch() && it.settled);
            view.epoch() == self.term.charter.epoch && self.is_working(cx) && view.ids().all(says_so)
        })
    }

    /// The roster that is one step on, if this node leads and it is time to take that step.
    pub(super) fn next_roster(&mut self, members: &[NodeId], cx: &mut Cx<'_, E, S>) -> Option<Roster> {
        if !self.roster().is_joint() && self.changes.petitions.is_empty() {
            return None;
        }
        let is_ours = |view: &&View| view.leader() == cx.id() && view.ids().eq(members.iter().copied());
        let view = self.settled_view(cx).filter(is_ours)?;
        let mut roster = Roster { steps: self.roster().steps.saturating_add(1), ..self.roster().clone() };
        if let Some(next) = roster.next.take() {
            roster.removed.extend(roster.voters.difference(&next));
            roster.addresses.retain(|id, _| next.contains(id));
            return Some(Roster { voters: next, ..roster });
        }
        let (from, petition) = self.changes.petitions.first_key_value()?;
        if !petition.change.holds_in(self.roster()) {
            // If the roster has moved on since it first asked, the change may have been made and then
            // undone by another. Making it again, or saying that it wasn't made, would both be wrong.
            let begun = match petition.again && self.roster().steps > petition.steps {
                true => Err(Declined::Unconfirmed),
                false => self.begin(&petition.change, roster, view, cx),
            };
            match begun {
                Ok(roster) => return Some(roster),
                Err(why) => cx.send_now(*from, petition.decline(why)),
            }
        }
        self.changes.petitions.pop_first();
        self.review_soon(cx);
        None
    }

    /// Takes the first step of `change` in `roster`, if it can be made from `view`.
    fn begin(
        &self,
        change: &Change,
        mut roster: Roster,
        view: &View,
        cx: &Cx<'_, E, S>,
    ) -> Result<Roster, Declined> {
        let (graph, is_present) = (self.graph(cx), |id| view.member(id).is_some());
        for &id in change.add.union(&change.remove) {
            let (added, removed) = (change.add.contains(&id), roster.removed.contains(&id));
            if added && (removed || change.remove.contains(&id)) {
                return Err(Declined::Removed(id));
            } else if !(is_present(id) || roster.is_voter(id) || removed) {
                return Err(Declined::NotMember(id));
            } else if added && graph.standing(id).is_some_and(|it| it.diskless) {
                return Err(Declined::Diskless(id));
            }
        }
        let next = &(&roster.voters | &change.add) - &change.remove;
        if next != roster.voters && !(1..=MAX_VOTERS).contains(&next.len()) {
            return Err(Declined::Size(next.len()));
        }
        if !is_majority(&next, is_present) {
            return Err(Declined::WouldLoseMajority(
                next.into_iter().filter(|id| !is_present(*id)).collect(),
            ));
        }
        for &id in &next {
            let claimed = self.peers.get(&id).map_or(&self.config.address, |peer| &peer.address);
            if let Some(text) = claimed.clone().filter(|_| is_present(id))
                && roster.addresses.get(&id).is_none_or(|known| !known.pinned)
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
        roster.removed.extend(change.remove.difference(&roster.voters));
        Ok(Roster { next: (next != roster.voters).then_some(next), ..roster })
    }

    /// A removed node stays until the view that removes it has settled, if it is in that view and
    /// can. The others then have a roster that doesn't need it.
    fn is_due_to_retire(&self, cx: &Cx<'_, E, S>) -> bool {
        let is_its_last =
            |it: &Current| it.stage >= Stage::Recording && it.view().epoch() == self.term.charter.epoch;
        self.roster().removed.contains(&cx.id())
            && (self.settled_view(cx).is_some()
                || !(self.current.as_ref().is_some_and(is_its_last) && self.is_working(cx)))
    }

    /// Stops this node if the roster has no place for it, and says whether it did.
    pub(super) fn retire_if_due(&mut self, cx: &mut Cx<'_, E, S>) -> bool {
        if self.is_due_to_retire(cx) {
            self.record_term(cx);
            cx.emit(Event::Removed);
            // Heard or not: a voter that has just restarted may have nobody else to learn the roster from.
            let met: Vec<NodeId> = self.peers.keys().copied().collect();
            met.into_iter().for_each(|peer| self.send_charter(peer, cx));
        } else if self.config.diskless && self.roster().is_voter(cx.id()) {
            cx.emit_now(Event::NeedsStorage);
        } else {
            return false;
        }
        self.leave(cx);
        true
    }
}
