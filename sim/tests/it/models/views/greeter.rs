//! A service that checks, from the inside, what views promise it.

use std::collections::BTreeSet;

use entente_core::{Context, Never, NodeId, Protocol, Service, View};
use entente_sim::{Violation, demand};

use super::super::cluster::{Cluster, Subject};

/// Greets every member as a view starts. It must get each one's greeting once, and in that view.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Greeter {
    /// The view that it runs in.
    view: Option<View>,
    awaited: BTreeSet<NodeId>,
    complaint: Option<&'static str>,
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

impl Subject for Greeter {
    fn new() -> Self {
        Self::default()
    }

    /// While a service runs under a lease, no later view has started and nobody outside has a lease.
    fn judge(cluster: &Cluster<Self>, node: usize) -> Result<(), Violation> {
        if let Some(complaint) = cluster.nodes[node].views().service().complaint {
            return Err(Violation::new(format!("at node {node}, {complaint}")));
        }
        for node in cluster.nodes.iter().filter(|node| cluster.leases.contains_key(&node.me())) {
            let Some(view) = &node.views().service().view else { continue };
            demand!(view.epoch() == cluster.newest_epoch, "{view:?} runs beside a later view");
            let outsider = cluster.leases.keys().find(|holder| !view.contains(**holder));
            demand!(outsider.is_none(), "{view:?} runs while {outsider:?} has a lease");
        }
        Ok(())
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
