//! The banker's books, and the test of safety.

use std::collections::BTreeMap;

/// Units of some kinds of resource, by the kind's number. Kinds with none are left out.
pub(super) type Amounts = BTreeMap<usize, u64>;

#[derive(Debug)]
pub(super) struct Books {
    available: Vec<u64>,
    /// Only those who hold something. The others can always go last, when everything is back.
    debtors: BTreeMap<u64, Debtor>,
}

#[derive(Debug)]
struct Debtor {
    held: Amounts,
    /// What it may still ask for.
    need: Amounts,
}

impl Books {
    pub(super) fn new(available: Vec<u64>) -> Self {
        Self { available, debtors: BTreeMap::new() }
    }

    pub(super) fn is_debtor(&self, client: u64) -> bool {
        self.debtors.contains_key(&client)
    }

    /// Lends `amounts`, which are within the client's `claim`, if the state stays safe.
    pub(super) fn lend(&mut self, client: u64, claim: &Amounts, amounts: &Amounts) -> bool {
        if !fits(amounts, &self.available) {
            return false;
        }
        let debtor = self
            .debtors
            .entry(client)
            .or_insert_with(|| Debtor { held: Amounts::new(), need: claim.clone() });
        for (&kind, units) in amounts {
            self.available[kind] -= units;
            *debtor.held.entry(kind).or_default() += units;
            debtor.need.entry(kind).and_modify(|need| *need -= units);
        }
        let safe = self.can_finish(client);
        if !safe {
            self.repay(client, amounts);
        }
        safe
    }

    pub(super) fn repay(&mut self, client: u64, amounts: &Amounts) {
        let Some(debtor) = self.debtors.get_mut(&client) else { return };
        for (&kind, units) in amounts {
            self.available[kind] += units;
            debtor.held.entry(kind).and_modify(|held| *held -= units);
            debtor.need.entry(kind).and_modify(|need| *need += units);
        }
        if debtor.held.values().all(|&held| held == 0) {
            self.debtors.remove(&client);
        }
    }

    /// Notes that a client will never ask again.
    pub(super) fn retire(&mut self, client: u64) {
        self.debtors.entry(client).and_modify(|debtor| debtor.need.clear());
    }

    /// Whether the state is safe, given that it was before the last loan to `client`. Once that client
    /// has finished, there is no less to go round than there was then, so the test can stop.
    fn can_finish(&self, client: u64) -> bool {
        let need = &self.debtors[&client].need;
        if fits(need, &self.available) {
            return true;
        }
        let mut available = self.available.clone();
        let mut unfinished: Vec<&Debtor> = self.debtors.values().collect();
        while !fits(need, &available) {
            let before = unfinished.len();
            unfinished.retain(|debtor| {
                let finishes = fits(&debtor.need, &available);
                if finishes {
                    debtor.held.iter().for_each(|(&kind, units)| available[kind] += units);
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
