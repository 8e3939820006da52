//! Who holds how much, and the test of whether that state is safe.

use std::collections::BTreeMap;

/// Units of some kinds of resource, by the kind's number. Kinds with none are left out.
pub(super) type Amounts = BTreeMap<usize, u64>;

#[derive(Debug)]
pub(super) struct Allocation {
    available: Vec<u64>,
    /// The clients that hold something. The others can't make a state unsafe, since they can always finish
    /// last, when every unit is available.
    holders: BTreeMap<u64, Holder>,
}

#[derive(Debug)]
struct Holder {
    held: Amounts,
    /// What it may still ask for.
    need: Amounts,
}

impl Allocation {
    pub(super) fn new(available: Vec<u64>) -> Self {
        Self { available, holders: BTreeMap::new() }
    }

    pub(super) fn holds_anything(&self, client: u64) -> bool {
        self.holders.contains_key(&client)
    }

    /// Lends `amounts`, which are within the client's `claim`, if the state stays safe.
    pub(super) fn lend(&mut self, client: u64, claim: &Amounts, amounts: &Amounts) -> bool {
        if !fits(amounts, &self.available) {
            return false;
        }
        let holder = self
            .holders
            .entry(client)
            .or_insert_with(|| Holder { held: Amounts::new(), need: claim.clone() });
        for (&kind, units) in amounts {
            self.available[kind] -= units;
            *holder.held.entry(kind).or_default() += units;
            holder.need.entry(kind).and_modify(|need| *need -= units);
        }
        let safe = self.can_finish(client);
        if !safe {
            self.repay(client, amounts);
        }
        safe
    }

    pub(super) fn repay(&mut self, client: u64, amounts: &Amounts) {
        let Some(holder) = self.holders.get_mut(&client) else { return };
        for (&kind, units) in amounts {
            self.available[kind] += units;
            holder.held.entry(kind).and_modify(|held| *held -= units);
            holder.need.entry(kind).and_modify(|need| *need += units);
        }
        if holder.held.values().all(|&held| held == 0) {
            self.holders.remove(&client);
        }
    }

    /// Notes that a client will never ask again, although its loans may still be out.
    pub(super) fn retire(&mut self, client: u64) {
        self.holders.entry(client).and_modify(|holder| holder.need.clear());
    }

    /// Whether the state is safe, given that it was before the last loan to `client`. It is enough that this
    /// client can finish: after that, at least as much is available as in the earlier safe state.
    fn can_finish(&self, client: u64) -> bool {
        let need = &self.holders[&client].need;
        if fits(need, &self.available) {
            return true;
        }
        let mut available = self.available.clone();
        let mut unfinished: Vec<&Holder> = self.holders.values().collect();
        while !fits(need, &available) {
            let before = unfinished.len();
            unfinished.retain(|holder| {
                let finishes = fits(&holder.need, &available);
                if finishes {
                    holder.held.iter().for_each(|(&kind, units)| available[kind] += units);
                }
                !finishes
            });
            if unfinished.len() == before {
                return false;
            }
        }
        true
    }
}

fn fits(amounts: &Amounts, available: &[u64]) -> bool {
    amounts.iter().all(|(&kind, &units)| units <= available[kind])
}
