//! Outside participants. They can't ask for a decision, so the coordinator regularly lists what they have
//! prepared: a *recovery scan*. That also finds a prepare that lands after its transaction was given up.
//!
//! Other clusters may use the same database, with the same names and node ids. What tells them apart is the
//! incarnation in each transaction's id, which is drawn at random. A branch is this cluster's if its incarnation
//! is in this node's log, as one of its own or of a peer that it has met, or is enrolled in the shared log. Any
//! other branch is *unclaimed*: it is left alone, and isn't counted as in doubt.

use std::collections::BTreeMap;

use entente_core::{Member, NodeId};

use super::interface::{Call, Event, Returned};
use super::log::Record;
use super::outcomes::LogAnswer;
use super::state::{Cx, Orphan, Timer, TwoPhase};
use crate::TransactionId;
use crate::commit::message::{Message, Reply};
use crate::commit::{Doubt, InDoubt, Site};

impl TwoPhase {
    pub(super) fn scan(&mut self, cx: &mut Cx<'_>) {
        self.log.sync_ends(cx);
        for (name, scan) in &mut self.scans {
            if !std::mem::replace(&mut scan.under_way, true) {
                cx.emit_now(Event::Outside(name.clone(), Call::List));
            }
        }
        if !self.scans.is_empty() {
            cx.set_timer(Timer::RecoveryScan, self.config.timeout);
        }
    }

    pub(super) fn on_returned(&mut self, name: String, returned: Returned, cx: &mut Cx<'_>) {
        match returned {
            Returned::Listed(ids) => self.on_listed(&name, ids, cx),
            Returned::Reply(id, reply) => self.on_reply(Site::Outside(name), id, None, reply, cx),
            Returned::Recalled(id, outcome) => self.on_recalled(Site::Outside(name), id, outcome, cx),
            Returned::Prepared(id, local_id) => {
                let site = Site::Outside(name);
                if let Some(part) = self.txns.get_mut(&id).and_then(|txn| txn.parts.get_mut(&site)) {
                    part.local_id = Some(local_id);
                }
                self.on_reply(site, id, None, Reply::Prepared, cx);
            }
            Returned::Decided { id, commit, done } => self.on_decided(name, id, commit, done, cx),
            Returned::Heuristic { id, commit, found } => {
                self.record_heuristic(id, commit, Site::Outside(name.clone()), found, cx);
                // On a node with no disk this record won't last. So the commit is left unfinished in the
                // shared log, and the node that adopts it from there finds the heuristic outcome again.
                if let Some(delivery) = self.deliveries.get_mut(&id).filter(|_| self.config.diskless) {
                    delivery.shared = false;
                }
                cx.when_durable(Timer::Reported(id, commit, name));
            }
        }
    }

    /// An outside participant has answered a commit or an abort. `done` is whether it needs no repeat.
    pub(super) fn on_decided(
        &mut self,
        name: String,
        id: TransactionId,
        commit: bool,
        done: bool,
        cx: &mut Cx<'_>,
    ) {
        // If the call failed, the next scan finds the branch again.
        self.scans.get_mut(&name).and_then(|scan| scan.orphans.remove(&id));
        let site = Site::Outside(name);
        if commit && done {
            self.on_ack(&site, id, cx);
        } else if let Some(under_way) = self.deliveries.get_mut(&id).and_then(|it| it.sites.get_mut(&site)) {
            *under_way = false;
        }
        self.on_decision_tried(&site, id, cx);
    }

    /// Records that this incarnation of a peer belongs to this cluster, so that its branches can be told from
    /// other clusters'.
    pub(super) fn remember_peer(&mut self, peer: Member, cx: &mut Cx<'_>) {
        if !self.scans.is_empty() && !self.log.peers.contains(&peer) {
            self.log.write(Record::Peer(peer), true, cx);
        }
    }

    /// Whether this node knows the transaction to have begun in its own cluster. No other uses its shared log.
    fn is_ours(&self, id: TransactionId, site: &Site, me: NodeId) -> bool {
        matches!(site, Site::Outside(name) if self.config.is_log(name))
            || self.incarnation_of(id, me).is_some()
            || self.local.branches.contains_key(&id)
            || self.log.peers.contains(&id.origin)
    }

    fn on_listed(&mut self, name: &str, ids: Option<Vec<TransactionId>>, cx: &mut Cx<'_>) {
        let Some(scan) = self.scans.get_mut(name) else { return };
        scan.under_way = false;
        let Some(ids) = ids else { return };
        let (before, mut orphans) = (std::mem::take(&mut scan.orphans), BTreeMap::new());
        let site = Site::Outside(name.to_owned());
        for id in ids {
            let delivering =
                self.deliveries.get(&id).is_some_and(|delivery| delivery.sites.contains_key(&site));
            let orphan = match (self.log_answer(id, cx), before.get(&id)) {
                (LogAnswer::Running, _) => continue,
                _ if delivering || self.txns.get(&id).is_some_and(|txn| txn.is_ending()) => continue,
                (_, Some(Orphan::Resolving)) => Orphan::Resolving,
                (LogAnswer::Decided(commit), _) => {
                    cx.emit_now(Event::Outside(name.to_owned(), Call::Decide(id, commit)));
                    Orphan::Resolving
                }
                (LogAnswer::NoRecord, _) if let Some(forced) = self.log.forced.get(&id) => {
                    cx.emit_now(Event::Outside(name.to_owned(), Call::Decide(id, forced.commit)));
                    Orphan::Resolving
                }
                (LogAnswer::NoRecord, None) => {
                    if self.config.shared && id.origin.id != cx.id() {
                        cx.signal(id.origin.id, Message::Inquire(id));
                    }
                    Orphan::New
                }
                (LogAnswer::NoRecord, Some(&before)) => {
                    let is_ours = self.is_ours(id, &site, cx.id());
                    self.ask_log_to_abort(id, is_ours, cx);
                    if !is_ours {
                        if before == Orphan::New {
                            let (node, participant) = (cx.id(), name);
                            tracing::info!(%node, %id, participant, "a prepared transaction is unclaimed");
                        }
                    } else if id.origin.id != cx.id() {
                        cx.signal(id.origin.id, Message::Inquire(id));
                    }
                    if before == Orphan::New { Orphan::Lingering } else { before }
                }
            };
            orphans.insert(id, orphan);
        }
        self.scans.entry(name.to_owned()).or_default().orphans = orphans;
    }

    /// The branch's coordinator has said that it is still deciding, so the next scan counts the branch as new
    /// again.
    pub(super) fn on_deciding(&mut self, id: TransactionId) {
        for scan in self.scans.values_mut().filter(|scan| scan.orphans.get(&id) == Some(&Orphan::New)) {
            scan.orphans.remove(&id);
        }
    }

    pub(super) fn resolve_orphans(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) {
        for (name, scan) in &mut self.scans {
            if let Some(orphan) = scan.orphans.get_mut(&id).filter(|orphan| **orphan != Orphan::Resolving) {
                *orphan = Orphan::Resolving;
                cx.emit_now(Event::Outside(name.clone(), Call::Decide(id, commit)));
            }
        }
    }

    /// A coordinator with no copy of the replicated store doesn't scan it. So the nodes that do abort its branch
    /// there, once it has said that the transaction has aborted.
    pub(super) fn on_abort_of_orphan(&mut self, from: NodeId, id: TransactionId, cx: &mut Cx<'_>) {
        let Some(log) = self.config.log.as_ref().filter(|_| from == id.origin.id) else { return };
        let orphan = self.scans.get_mut(&log.name).and_then(|scan| scan.orphans.get_mut(&id));
        if let Some(orphan) = orphan.filter(|orphan| **orphan != Orphan::Resolving) {
            *orphan = Orphan::Resolving;
            cx.emit_now(Event::Outside(log.name.clone(), Call::Decide(id, false)));
        }
    }

    pub(super) fn on_orphan_without_record(&mut self, from: NodeId, id: TransactionId) {
        let orphans = self.scans.values_mut().filter_map(|scan| scan.orphans.get_mut(&id));
        for orphan in orphans.filter(|orphan| from == id.origin.id && **orphan == Orphan::Lingering) {
            *orphan = Orphan::NoRecord;
        }
    }

    /// The branches that two scans in a row have found, and that this node can't decide.
    fn lingering(&self) -> impl Iterator<Item = (TransactionId, Site, Orphan)> {
        self.scans.iter().flat_map(|(name, scan)| {
            let orphans =
                scan.orphans.iter().filter(|(_, it)| matches!(it, Orphan::Lingering | Orphan::NoRecord));
            orphans.map(|(id, orphan)| (*id, Site::Outside(name.clone()), *orphan))
        })
    }

    pub(super) fn orphans(&self, me: NodeId) -> impl Iterator<Item = (TransactionId, Site, Doubt)> {
        self.lingering().filter(move |(id, site, _)| self.is_ours(*id, site, me)).map(
            move |(id, site, orphan)| {
                let no_record = id.origin.id == me || orphan == Orphan::NoRecord;
                (id, site, if no_record { Doubt::NoRecord } else { Doubt::OtherCoordinator })
            },
        )
    }

    pub(in crate::commit) fn unclaimed(&self, me: NodeId) -> impl Iterator<Item = InDoubt> {
        let others = self.lingering().filter(move |(id, site, _)| !self.is_ours(*id, site, me));
        others.map(|(id, site, _)| InDoubt { id, site, why: Doubt::NoRecord })
    }
}
