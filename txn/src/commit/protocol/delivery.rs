//! The second phase: a commit is repeated until every site has confirmed it, and is then forgotten.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::NodeId;

use super::decision::Decision;
use super::interface::{Call, Event, Proposal};
use super::log::Record;
use super::state::{Cx, Delivery, OVERDUE, SILENT, TwoPhase};
use crate::TransactionId;
use crate::commit::message::Message;
use crate::commit::{Doubt, Site};

fn send(site: &Site, id: TransactionId, local_ids: &BTreeMap<String, String>, cx: &mut Cx<'_>) {
    match site {
        Site::Store(node) => cx.send_now(*node, Message::Commit(id)),
        Site::Outside(name) => {
            let checked = local_ids.get(name).map(|local_id| Call::CommitChecked(id, local_id.clone()));
            cx.emit_now(Event::Outside(name.clone(), checked.unwrap_or(Call::Decide(id, true))));
        }
    }
}

impl TwoPhase {
    pub(super) fn deliver(&mut self, id: TransactionId, decision: Decision, shared: bool, cx: &mut Cx<'_>) {
        if self.deliveries.contains_key(&id) {
            return;
        }
        let Decision { mut sites, local_ids } = decision;
        if self.log.has_given_up_delivering(id) {
            sites.clear();
        }
        sites.iter().for_each(|site| send(site, id, &local_ids, cx));
        let sites: BTreeMap<_, _> = sites.into_iter().map(|site| (site, true)).collect();
        let nobody = sites.is_empty();
        self.deliveries.insert(id, Delivery { sites, local_ids, shared, age: 0 });
        if nobody { self.finish(id, cx) } else { self.keep_ticking(cx) }
    }

    pub(super) fn on_ack(&mut self, site: &Site, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(Delivery { sites, .. }) = self.deliveries.get_mut(&id)
            && sites.remove(site).is_some()
            && sites.is_empty()
        {
            self.finish(id, cx);
        }
    }

    /// Records that every site has the commit. The record isn't synced: if it is lost, the commit is only
    /// delivered again.
    pub(super) fn finish(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        let Some(Delivery { shared, .. }) = self.deliveries.remove(&id) else { return };
        self.log.write(Record::End(id), false, cx);
        if shared {
            cx.emit_now(Event::Log(Proposal::Finish(id)));
        }
    }

    pub(super) fn deliver_again(&mut self, peer: NodeId, cx: &mut Cx<'_>) {
        let site = peer.into();
        let overdue =
            self.deliveries.iter().filter(|(_, it)| it.age >= OVERDUE && it.sites.contains_key(&site));
        overdue.for_each(|(id, it)| send(&site, *id, &it.local_ids, cx));
    }

    pub(super) fn tick_deliveries(&mut self, peers: &mut BTreeSet<NodeId>, cx: &mut Cx<'_>) {
        let gone = self.misses.keys().filter(|node| self.removed.contains(node) && self.is_silent(**node));
        for site in gone.map(|node| Site::Store(*node)).collect::<Vec<_>>() {
            let ids: Vec<_> = self.deliveries.keys().copied().collect();
            ids.into_iter().for_each(|id| self.on_ack(&site, id, cx));
        }
        for (id, delivery) in &mut self.deliveries {
            delivery.age = SILENT.min(delivery.age + 1);
            for (site, under_way) in &mut delivery.sites {
                peers.extend(site.node());
                if !std::mem::replace(under_way, true) {
                    send(site, *id, &delivery.local_ids, cx);
                }
            }
        }
    }

    /// Whether any commit has been sent so recently that its confirmation can still be expected.
    pub(super) fn is_delivering(&self) -> bool {
        self.deliveries.values().any(|delivery| delivery.age < OVERDUE)
    }

    pub(super) fn unconfirmed(&self) -> impl Iterator<Item = (TransactionId, Site, Doubt)> {
        let overdue = self.deliveries.iter().filter(|(_, delivery)| delivery.age >= SILENT);
        overdue.flat_map(|(id, it)| it.sites.keys().map(|site| (*id, site.clone(), Doubt::Unconfirmed)))
    }
}
