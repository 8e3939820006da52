//! Outside participants. They can't ask for a decision, so the coordinator keeps asking what they have
//! prepared. That also finds a prepare that lands after its transaction was given up.

use std::collections::BTreeMap;

use entente_core::NodeId;

use super::inquest::Ruling;
use super::{Call, Cx, Event, Returned, Timer, TwoPhase};
use crate::TransactionId;
use crate::commit::message::Message;
use crate::commit::{Doubt, Site};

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
    Resolving,
}

impl TwoPhase {
    pub(super) fn sweep(&mut self, cx: &mut Cx<'_>) {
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
            Returned::Decided { id, commit, done } => {
                // If it failed, the next list has it again.
                self.sweeps.get_mut(&name).and_then(|sweep| sweep.strays.remove(&id));
                let site = Site::Outside(name);
                if commit && done {
                    self.on_ack(&site, id, cx);
                } else if let Some(under_way) =
                    self.deliveries.get_mut(&id).and_then(|it| it.sites.get_mut(&site))
                {
                    *under_way = false;
                }
                self.tried(&site, id, cx);
            }
        }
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
                (Ruling::NoRecord, None) => {
                    if self.config.shared && id.origin.id != cx.id() {
                        cx.signal(id.origin.id, Message::Inquire(id));
                    }
                    Stray::New
                }
                (Ruling::NoRecord, Some(_)) => {
                    self.settle(id, cx);
                    Stray::Lingering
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

    pub(super) fn strays(&self, me: NodeId) -> impl Iterator<Item = (TransactionId, Site, Doubt)> {
        self.sweeps.iter().flat_map(move |(name, sweep)| {
            sweep.strays.iter().filter(|(_, stray)| **stray == Stray::Lingering).map(move |(id, _)| {
                let why = if id.origin.id == me { Doubt::NoRecord } else { Doubt::OtherCoordinator };
                (*id, Site::Outside(name.clone()), why)
            })
        })
    }
}
