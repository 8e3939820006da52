//! Outside participants. They can't ask for a decision, so the coordinator keeps asking what they have
//! prepared. That also finds a prepare that lands after its transaction was given up.
//!
//! Other clusters may use the same database, with the same names and node ids. What tells them apart is the
//! incarnation in each transaction's id, which is drawn at random. A branch is this cluster's if its incarnation
//! is in this node's log, as one of its own or of a peer that it has met, or is enrolled in the shared log. Any
//! other branch is *unclaimed*: it is left alone, and isn't counted as in doubt.

use std::collections::BTreeMap;

use entente_core::{Member, NodeId};

use super::inquest::Ruling;
use super::memory::Record;
use super::{Call, Cx, Event, Returned, Timer, TwoPhase};
use crate::TransactionId;
use crate::commit::message::{Message, Reply};
use crate::commit::{Doubt, InDoubt, Site};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Sweep {
    under_way: bool,
    /// What the last list had that no transaction here is seeing to.
    strays: BTreeMap<TransactionId, Stray>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stray {
    /// Not ours to decide, and most likely in the middle of another's commit.
    New,
    Lingering,
    /// It lingers, and its coordinator has said that its log has no trace of it.
    NoRecord,
    Resolving,
}

impl TwoPhase {
    pub(super) fn sweep(&mut self, cx: &mut Cx<'_>) {
        self.memory.sync_ends(cx);
        for (name, sweep) in &mut self.sweeps {
            if !std::mem::replace(&mut sweep.under_way, true) {
                cx.emit_now(Event::Outside(name.clone(), Call::List));
            }
        }
        if !self.sweeps.is_empty() {
            cx.set_timer(Timer::Sweep, self.config.patience);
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
                // With no disk the record won't last. The commit stays unfinished in the shared log, so the
                // node that adopts it from there makes the same discovery.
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
        // If it failed, the next list has it again.
        self.sweeps.get_mut(&name).and_then(|sweep| sweep.strays.remove(&id));
        let site = Site::Outside(name);
        if commit && done {
            self.on_ack(&site, id, cx);
        } else if let Some(under_way) = self.deliveries.get_mut(&id).and_then(|it| it.sites.get_mut(&site)) {
            *under_way = false;
        }
        self.tried(&site, id, cx);
    }

    /// Records that a life of another node is of this cluster, so that its branches can be told from others'.
    pub(super) fn remember_peer(&mut self, life: Member, cx: &mut Cx<'_>) {
        if !self.sweeps.is_empty() && !self.memory.peers.contains(&life) {
            self.memory.write(Record::Peer(life), true, cx);
        }
    }

    /// Whether this node knows the transaction to have begun in its own cluster.
    fn is_ours(&self, id: TransactionId, me: NodeId) -> bool {
        self.life_of(id, me).is_some()
            || self.cohort.branches.contains_key(&id)
            || self.memory.peers.contains(&id.origin)
    }

    fn on_listed(&mut self, name: &str, ids: Option<Vec<TransactionId>>, cx: &mut Cx<'_>) {
        let Some(sweep) = self.sweeps.get_mut(name) else { return };
        sweep.under_way = false;
        let Some(ids) = ids else { return };
        let (before, mut strays) = (std::mem::take(&mut sweep.strays), BTreeMap::new());
        let site = Site::Outside(name.to_owned());
        for id in ids {
            let delivering =
                self.deliveries.get(&id).is_some_and(|delivery| delivery.sites.contains_key(&site));
            let stray = match (self.ruling(id, cx), before.get(&id)) {
                (Ruling::Running, _) => continue,
                _ if delivering || self.txns.get(&id).is_some_and(|txn| txn.is_ending()) => continue,
                (_, Some(Stray::Resolving)) => Stray::Resolving,
                (Ruling::Decided(commit), _) => {
                    cx.emit_now(Event::Outside(name.to_owned(), Call::Decide(id, commit)));
                    Stray::Resolving
                }
                (Ruling::NoRecord, _) if let Some(forced) = self.memory.forced.get(&id) => {
                    cx.emit_now(Event::Outside(name.to_owned(), Call::Decide(id, forced.commit)));
                    Stray::Resolving
                }
                (Ruling::NoRecord, None) => {
                    if self.config.shared && id.origin.id != cx.id() {
                        cx.signal(id.origin.id, Message::Inquire(id));
                    }
                    Stray::New
                }
                (Ruling::NoRecord, Some(&before)) => {
                    self.settle(id, cx);
                    if !self.is_ours(id, cx.id()) {
                        if before == Stray::New {
                            let (node, participant) = (cx.id(), name);
                            tracing::info!(%node, %id, participant, "a prepared transaction is unclaimed");
                        }
                    } else if id.origin.id != cx.id() {
                        cx.signal(id.origin.id, Message::Inquire(id));
                    }
                    if before == Stray::New { Stray::Lingering } else { before }
                }
            };
            strays.insert(id, stray);
        }
        self.sweeps.entry(name.to_owned()).or_default().strays = strays;
    }

    /// Its coordinator has vouched for it, so on the next list it is new again.
    pub(super) fn on_deciding(&mut self, id: TransactionId) {
        for sweep in self.sweeps.values_mut().filter(|sweep| sweep.strays.get(&id) == Some(&Stray::New)) {
            sweep.strays.remove(&id);
        }
    }

    pub(super) fn resolve_strays(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) {
        for (name, sweep) in &mut self.sweeps {
            if let Some(stray) = sweep.strays.get_mut(&id).filter(|stray| **stray != Stray::Resolving) {
                *stray = Stray::Resolving;
                cx.emit_now(Event::Outside(name.clone(), Call::Decide(id, commit)));
            }
        }
    }

    pub(super) fn on_stray_without_record(&mut self, from: NodeId, id: TransactionId) {
        let strays = self.sweeps.values_mut().filter_map(|sweep| sweep.strays.get_mut(&id));
        for stray in strays.filter(|stray| from == id.origin.id && **stray == Stray::Lingering) {
            *stray = Stray::NoRecord;
        }
    }

    /// The branches that have been on two lists in a row, with nobody here to decide them.
    fn lingering(&self) -> impl Iterator<Item = (TransactionId, Site, Stray)> {
        self.sweeps.iter().flat_map(|(name, sweep)| {
            let strays =
                sweep.strays.iter().filter(|(_, it)| matches!(it, Stray::Lingering | Stray::NoRecord));
            strays.map(|(id, stray)| (*id, Site::Outside(name.clone()), *stray))
        })
    }

    pub(super) fn strays(&self, me: NodeId) -> impl Iterator<Item = (TransactionId, Site, Doubt)> {
        self.lingering().filter(move |(id, ..)| self.is_ours(*id, me)).map(move |(id, site, stray)| {
            let no_record = id.origin.id == me || stray == Stray::NoRecord;
            (id, site, if no_record { Doubt::NoRecord } else { Doubt::OtherCoordinator })
        })
    }

    pub(in crate::commit) fn unclaimed(&self, me: NodeId) -> impl Iterator<Item = InDoubt> {
        let others = self.lingering().filter(move |(id, ..)| !self.is_ours(*id, me));
        others.map(|(id, site, _)| InDoubt { id, site, why: Doubt::NoRecord })
    }
}
