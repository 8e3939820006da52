//! Decides when a client dials its seeds: the addresses that it was given without ids.
//!
//! A seed is the way in, and the way back after voters have moved. None is dialled while every known member is
//! connected. Otherwise a seed that has led nowhere, or to a member that is now missing, is dialled like any
//! peer. A seed that last led to a connected member will most likely do so again, and a thousand clients
//! must not all try it just as the cluster has lost a voter. But it may be a load balancer, and the only way to
//! the others. So it is tried seldom, unless most members are missing or one has no other way that has worked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use entente_core::NodeId;

use super::address::Address;
use super::dialler::jitter;

/// The pause before a seed that led to a connected member is tried again. It doubles with each vain try.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// The longest pause while most members are missing.
const MAX_PAUSE_IN_MINORITY: Duration = Duration::from_secs(2);

pub(super) struct Seeds {
    seeds: Vec<Seed>,
    /// The members that have been reached at addresses of their own.
    reached: BTreeSet<NodeId>,
    /// Since when a known member has been missing.
    missing_since: Option<Instant>,
}

struct Seed {
    address: Address,
    /// Whether no dial of it has ended yet. Each seed is tried once, since the first to answer may know nothing.
    is_new: bool,
    /// The member that last answered there, and when.
    led_to: Option<(NodeId, Instant)>,
    /// How many dials in a row have found a member that was connected already.
    vain_dials: u32,
    /// A share of each pause, drawn at random so that clients don't dial in step.
    share: f64,
    /// Why the last dial failed, and whether that was a refusal.
    failure: Option<(String, bool)>,
}

impl Seeds {
    pub(super) fn new(addresses: Vec<Address>) -> Self {
        let seed = |address| {
            let share = jitter(Duration::from_secs(1)).as_secs_f64();
            Seed { address, is_new: true, led_to: None, vain_dials: 0, share, failure: None }
        };
        Self {
            seeds: addresses.into_iter().map(seed).collect(),
            reached: BTreeSet::new(),
            missing_since: None,
        }
    }

    /// The seeds that are needed, each with its number and the earliest time at which to dial it. `members`
    /// says of each known member whether it is connected.
    pub(super) fn needed(&mut self, now: Instant, members: &BTreeMap<NodeId, bool>) -> Vec<(usize, Instant)> {
        let missing = || members.iter().filter(|(_, connected)| !**connected).map(|(id, _)| *id);
        let in_trouble = members.is_empty() || missing().next().is_some();
        self.missing_since = in_trouble.then(|| self.missing_since.unwrap_or(now));
        self.reached.retain(|id| members.contains_key(id));

        let has_seed = |id| self.seeds.iter().any(|seed| seed.led_to.is_some_and(|(to, _)| to == id));
        let in_minority = 2 * missing().count() >= members.len();
        let urgent = in_minority || missing().any(|id| !self.reached.contains(&id) && !has_seed(id));
        let longest = if in_minority { MAX_PAUSE_IN_MINORITY } else { MAX_PAUSE };
        let due = |seed: &Seed| match seed.led_to {
            None => (in_trouble || seed.is_new).then_some(now),
            Some((id, _)) if members.get(&id) != Some(&true) => Some(now),
            Some((_, at)) => {
                let pause =
                    if urgent { longest.min(FIRST_PAUSE * (1 << seed.vain_dials.min(16))) } else { longest };
                Some(self.missing_since?.max(at) + pause.mul_f64(seed.share))
            }
        };
        self.seeds.iter().enumerate().filter_map(|(number, seed)| Some((number, due(seed)?))).collect()
    }

    pub(super) fn address(&self, number: usize) -> &Address {
        &self.seeds[number].address
    }

    /// Notes who answered at a seed, and whether the dial was in vain since that member was connected already.
    pub(super) fn led_to(&mut self, now: Instant, number: usize, member: NodeId, in_vain: bool) {
        let seed = &mut self.seeds[number];
        (seed.is_new, seed.led_to, seed.failure) = (false, Some((member, now)), None);
        seed.vain_dials = if in_vain { seed.vain_dials.saturating_add(1) } else { 0 };
    }

    pub(super) fn reached_directly(&mut self, member: NodeId) {
        self.reached.insert(member);
    }

    /// Stops looking for a member that the node no longer needs.
    pub(super) fn dismiss(&mut self, member: NodeId) {
        for seed in &mut self.seeds {
            seed.led_to.take_if(|(id, _)| *id == member);
        }
    }

    /// Notes why a dial failed, and says whether that is news.
    pub(super) fn failed(&mut self, number: usize, reason: &str, refused: bool) -> bool {
        let seed = &mut self.seeds[number];
        seed.is_new = false;
        let failure = Some((format!("at {}: {reason}", seed.address), refused));
        std::mem::replace(&mut seed.failure, failure) != seed.failure
    }

    /// What is wrong at each seed. Refusals come first, since they say more than silence does.
    pub(super) fn failures(&self) -> String {
        let mut failures = Vec::from_iter(self.seeds.iter().filter_map(|seed| seed.failure.as_ref()));
        failures.sort_by_key(|(_, refused)| !refused);
        Vec::from_iter(failures.iter().map(|(reason, _)| reason.as_str())).join("; ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeds(count: u16) -> Seeds {
        Seeds::new((0..count).map(|port| Address::Name("seed".into(), port)).collect())
    }

    /// How long each seed that is needed must wait, given which of nodes 1 to 3 are connected.
    fn waits(seeds: &mut Seeds, now: Instant, connected: [bool; 3]) -> Vec<Duration> {
        let members = (1..).map(NodeId).zip(connected).collect();
        seeds.needed(now, &members).into_iter().map(|(_, due)| due.saturating_duration_since(now)).collect()
    }

    #[test]
    fn when_one_voter_dies_only_its_own_seed_is_dialled_soon() {
        let (mut seeds, now) = (seeds(3), Instant::now());
        (0..3).for_each(|number| seeds.led_to(now, number, NodeId(number as u64 + 1), false));
        assert!(waits(&mut seeds, now, [true; 3]).is_empty());
        let later = now + 10 * MAX_PAUSE;
        let found = waits(&mut seeds, later, [false, true, true]);
        assert!(found[0].is_zero() && found[1..].iter().all(|wait| *wait >= MAX_PAUSE / 2), "{found:?}");
        assert!(waits(&mut seeds, later, [false, false, true])[2] <= FIRST_PAUSE);
    }

    #[test]
    fn a_load_balancer_is_tried_ever_less_often_for_a_voter_that_was_never_reached() {
        let (mut seeds, now) = (seeds(1), Instant::now());
        seeds.led_to(now, 0, NodeId(1), false);
        assert!(waits(&mut seeds, now, [true, true, false])[0] <= FIRST_PAUSE);
        (0..40).for_each(|_| seeds.led_to(now, 0, NodeId(1), true));
        assert!(waits(&mut seeds, now, [true, true, false])[0] >= MAX_PAUSE / 2);
        assert!(waits(&mut seeds, now, [true, false, false])[0] <= MAX_PAUSE_IN_MINORITY);
    }
}
