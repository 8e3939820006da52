//! An operator's side of a change. It is in no view, so it has the leader pursue the change on its behalf.

use entente_core::{NodeId, PeerEvent, Service};

use super::change::{Change, Declined};
use super::interface::{Event, Timer};
use super::message::Message;
use super::state::{Cx, Views};
use crate::Election;

impl<E: Election, S: Service> Views<E, S> {
    pub(super) fn ask_for_change(&mut self, number: u64, change: Box<Change>, cx: &mut Cx<'_, E, S>) {
        let why_not = match self.leader {
            _ if !cx.id().is_operator() => Declined::Client,
            _ if self.changes.asked.is_some() => Declined::InProgress,
            None => Declined::NoLeader,
            Some(leader) => {
                self.changes.asked = Some((leader.id, number, change.clone()));
                // A lease more than the leader takes, so that its own reason is heard.
                cx.set_timer(Timer::Change, self.timing.change_timeout() + self.timing.lease);
                return cx.send_now(leader.id, Message::Change(number, change));
            }
        };
        cx.emit_now(Event::Changed(number, Err(why_not)));
    }

    pub(super) fn on_changed(
        &mut self,
        from: NodeId,
        number: u64,
        why: Option<Declined>,
        cx: &mut Cx<'_, E, S>,
    ) {
        if self.changes.asked.take_if(|asked| (asked.0, asked.1) == (from, number)).is_some() {
            cx.cancel_timer(Timer::Change);
            cx.emit_now(Event::Changed(number, why.map_or(Ok(()), Err)));
        }
    }

    /// No answer will come: the time is up, or messages to or from the member that was asked are lost.
    pub(super) fn give_up_change(&mut self, cx: &mut Cx<'_, E, S>) {
        if let Some((member, number, _)) = self.changes.asked {
            self.on_changed(member, number, Some(Declined::Unconfirmed), cx);
        }
    }

    /// Gives up the change if `event` says that messages to or from the member that was asked are lost. None is lost at
    /// a first meeting, which may come after the request: other voters can name the leader before it is connected.
    pub(super) fn end_change_if_lost(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Cx<'_, E, S>) {
        let is_first_meeting = matches!(event, PeerEvent::Met(_)) && !self.sessions.has_met(peer);
        if !is_first_meeting && self.changes.asked.as_ref().is_some_and(|(member, ..)| *member == peer) {
            self.give_up_change(cx);
        }
    }

    /// A member that is removed is no longer listened to. If it was asked, the roster that removes it is its answer.
    pub(super) fn end_change_if_removed(&mut self, cx: &mut Cx<'_, E, S>) {
        if let Some((member, number, change)) = &self.changes.asked
            && self.roster().removed.contains(member)
        {
            let is_done = change.is_done_in(&self.stored.configuration);
            self.on_changed(*member, *number, (!is_done).then_some(Declined::Unconfirmed), cx);
        }
    }
}
