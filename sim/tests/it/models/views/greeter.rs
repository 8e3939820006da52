//! A service that checks, from the inside, what views promise it.

use std::collections::BTreeSet;

use entente_core::{Context, Never, NodeId, Protocol, Service, View};

/// Greets every member as a view starts. It must get each one's greeting once, and in that view.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Greeter {
    /// The view that it runs in.
    pub(super) view: Option<View>,
    awaited: BTreeSet<NodeId>,
    pub(super) complaint: Option<&'static str>,
}

impl Greeter {
    /// The view, once every member has greeted it there.
    pub(super) fn served(&self) -> Option<&View> {
        self.view.as_ref().filter(|_| self.awaited.is_empty())
    }

    fn insist(&mut self, holds: bool, complaint: &'static str) {
        self.complaint = self.complaint.or((!holds).then_some(complaint));
    }
}

impl Protocol for Greeter {
    /// The epoch that it was sent in.
    type Message = u64;
    type Request = Never;
    /// It has none, but with this type the checker of locks can judge leases and leaders.
    type Event = entente_mutex_algos::locks::Event;
    type Record = Never;
    type Timer = Never;

    fn on_request(&mut self, never: Never, _: &mut Context<'_, Self>) {
        match never {}
    }

    fn on_message(&mut self, from: NodeId, epoch: u64, _: &mut Context<'_, Self>) {
        let is_due = self.view.as_ref().map(View::epoch) == Some(epoch) && self.awaited.remove(&from);
        self.insist(is_due, "a message came twice, or outside its view");
    }
}

impl Service for Greeter {
    fn resume(&mut self, view: &View, cx: &mut Context<'_, Self>) {
        self.insist(self.view.is_none(), "a view started while the last one ran");
        (self.view, self.awaited) = (Some(view.clone()), view.ids().collect());
        view.ids().for_each(|id| cx.send(id, view.epoch()));
    }

    fn suspend(&mut self, _: &mut Context<'_, Self>) {
        self.view = None;
        self.awaited.clear();
    }

    fn lapse(&mut self, _: &mut Context<'_, Self>) {
        self.insist(self.view.is_none(), "it runs on after its lease");
    }
}
