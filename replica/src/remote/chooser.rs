//! Picking the voter that a proxy goes through.
//!
//! Each proxy ranks the voters in a random order of its own, which spreads proxies evenly. While it has work, it
//! pings its gateway once a tick. When that one is late or says that it can't serve, it pings all voters, and at a
//! later tick takes the best that has answered. Silence is counted in ticks and not in time, so a pause of this
//! node makes no voter seem silent.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::NodeId;

use super::wire::Report;

/// How many ticks make a failover time.
pub(super) const TICKS: u32 = 4;
/// A voter that has said nothing for this many ticks is silent.
const SILENT: u32 = 3;
/// All voters are pinged once in this many ticks, so that a proxy returns to its first choice when that is back.
const REBALANCE: u32 = 16 * TICKS;

/// How useful a voter is, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    /// It is silent, or keeps no copy.
    Useless,
    /// Its copy is yet to be filled.
    Blank,
    /// It can serve stale reads.
    Stale,
    Serving,
}

pub(super) struct Chooser {
    me: NodeId,
    seed: u64,
    /// The voters, once they are known.
    voters: BTreeSet<NodeId>,
    /// The nodes to ask until then.
    contacts: BTreeSet<NodeId>,
    pub(super) gateway: Option<NodeId>,
    /// The latest report of each node that has a copy, and how many ticks ago that node was heard.
    reports: BTreeMap<NodeId, (Report, u32)>,
    /// The nodes that have said that they keep no copy.
    without_copy: BTreeSet<NodeId>,
    /// How many ticks there have been since it last began to tick.
    ticks: u32,
}

impl Chooser {
    pub(super) fn new(me: NodeId, seed: u64, contacts: BTreeSet<NodeId>) -> Self {
        let (voters, reports, without_copy) = Default::default();
        Self { me, seed, voters, contacts, gateway: None, reports, without_copy, ticks: 0 }
    }

    pub(super) fn set_voters(&mut self, voters: BTreeSet<NodeId>) {
        self.reports.retain(|node, _| voters.contains(node));
        self.without_copy.retain(|node| voters.contains(node));
        self.voters = voters;
    }

    /// The nodes that might be the gateway.
    pub(super) fn candidates(&self) -> impl Iterator<Item = NodeId> {
        let all = if self.voters.is_empty() { &self.contacts } else { &self.voters };
        all.iter().copied().filter(|node| *node != self.me)
    }

    /// A node's place in this proxy's order. It is the finalizer of SplitMix64, so every order is as likely.
    fn rank(&self, node: NodeId) -> u64 {
        let mix = |bits: u64, shift: u32, factor: u64| (bits ^ bits >> shift).wrapping_mul(factor);
        mix(mix(mix(self.seed ^ node.0, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1)
    }

    fn health(&self, node: Option<NodeId>) -> Health {
        match node.and_then(|node| self.reports.get(&node)) {
            None | Some((_, SILENT..)) => Health::Useless,
            Some((report, _)) if report.serving => Health::Serving,
            Some((report, _)) if report.has_data => Health::Stale,
            Some(_) => Health::Blank,
        }
    }

    /// What the gateway last said of itself.
    pub(super) fn report(&self) -> Option<&Report> {
        self.reports.get(&self.gateway?).map(|(report, _)| report)
    }

    /// Takes note of a pong, and says whether it has changed the gateway's health.
    pub(super) fn on_pong(&mut self, from: NodeId, report: Option<Report>) -> bool {
        if !self.candidates().any(|node| node == from) {
            return false;
        }
        let before = self.health(self.gateway);
        if let Some(report) = report {
            self.without_copy.remove(&from);
            self.reports.insert(from, (report, 0));
        } else {
            self.without_copy.insert(from);
            self.reports.remove(&from);
        }
        self.health(self.gateway) != before
    }

    /// Takes note that a node has said something other than a pong.
    pub(super) fn hear(&mut self, from: NodeId) {
        self.reports.entry(from).and_modify(|(_, age)| *age = 0);
    }

    pub(super) fn tick(&mut self) {
        self.ticks = self.ticks.wrapping_add(1);
        self.reports.values_mut().for_each(|(_, age)| *age = age.saturating_add(1));
    }

    /// The proxy has no more work and stops ticking, so what it knows of other nodes will grow old unnoticed.
    pub(super) fn pause(&mut self) {
        self.reports.values_mut().for_each(|(_, age)| *age = SILENT);
        self.gateway.into_iter().for_each(|gateway| self.hear(gateway));
        self.ticks = 0;
    }

    /// The nodes to ping now.
    pub(super) fn to_ping(&self) -> Vec<NodeId> {
        let is_prompt = self.gateway.and_then(|it| self.reports.get(&it)).is_some_and(|(_, age)| *age < 2);
        let is_fine = is_prompt && self.health(self.gateway) == Health::Serving;
        let asks_all = !is_fine || self.ticks % REBALANCE == REBALANCE - 1;
        self.candidates().filter(|node| asks_all || Some(*node) == self.gateway).collect()
    }

    /// Whether it has a gateway that answers, and that is in touch with a leader.
    pub(super) fn is_served(&self) -> bool {
        self.health(self.gateway) == Health::Serving
    }

    /// The node that should be the gateway, at a tick. It is `None` if no node is of any use. A gateway that
    /// serves is left for a higher-ranked one only if that `costs_nothing`.
    pub(super) fn best(&self, costs_nothing: bool) -> Option<NodeId> {
        let has_just_answered = |node: &NodeId| self.reports.get(node).is_some_and(|(_, age)| *age <= 1);
        let present = self.health(self.gateway);
        let answering =
            self.candidates().filter(|node| has_just_answered(node) || Some(*node) == self.gateway);
        let best = answering.max_by_key(|node| (self.health(Some(*node)), self.rank(*node)));
        match self.health(best) {
            Health::Useless => None,
            health if health > present || (health == Health::Serving && costs_nothing) => best,
            _ => self.gateway,
        }
    }

    /// The node to take without waiting for a tick, if there is no gateway: the highest-ranked one that may have
    /// a copy, once it has answered.
    pub(super) fn first_choice(&self) -> Option<NodeId> {
        let possible = self.candidates().filter(|node| !self.without_copy.contains(node));
        let first = possible.max_by_key(|node| self.rank(*node));
        first.filter(|_| self.gateway.is_none() && self.health(first) > Health::Blank)
    }

    fn voters_without_copy(&self) -> usize {
        self.voters.iter().filter(|node| **node == self.me || self.without_copy.contains(node)).count()
    }

    /// Whether so many voters keep no copy that the others can't be a majority.
    pub(super) fn has_no_store(&self) -> bool {
        self.gateway.is_none()
            && !self.voters.is_empty()
            && 2 * self.voters_without_copy() >= self.voters.len()
    }

    /// Whether some voter keeps no copy, and no other has ever answered though it has had the time. Most likely
    /// there is no store, so calls need not wait out their timeout.
    pub(super) fn doubts_the_store(&self) -> bool {
        self.reports.is_empty() && self.ticks >= SILENT && self.voters_without_copy() > 0
    }

    /// The candidates that are silent, if there is no gateway.
    pub(super) fn silent(&self) -> BTreeSet<NodeId> {
        let is_silent =
            |node: &NodeId| self.health(Some(*node)) == Health::Useless && !self.without_copy.contains(node);
        self.candidates().filter(|_| self.gateway.is_none()).filter(is_silent).collect()
    }

    pub(super) fn voters(&self) -> &BTreeSet<NodeId> {
        &self.voters
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proxies_spread_evenly_and_so_do_those_of_a_voter_that_fails() {
        let mut counts = BTreeMap::<_, u32>::new();
        for seed in 0..6000 {
            let (chooser, mut order) = (Chooser::new(NodeId(9), seed << 20, BTreeSet::new()), [1, 2, 3]);
            order.sort_by_key(|voter| chooser.rank(NodeId(*voter)));
            *counts.entry(order).or_default() += 1;
        }
        assert!(counts.len() == 6 && counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
    }
}
