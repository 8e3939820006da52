//! An outside database in memory, which any number of nodes and clusters can share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use entente::txn::Vote;
use entente::txn::commit::{Fault, Heuristic, Participant};
use entente::{Outcome, TransactionId};

#[derive(Default)]
pub(super) struct State {
    /// Each branch that was ever prepared. Its outcome is `Unknown` while it still is.
    pub(super) branches: BTreeMap<TransactionId, Outcome>,
    /// How often it has been asked what is prepared, through each client.
    pub(super) listings: BTreeMap<u64, usize>,
    /// Whether a prepare takes effect and is never answered.
    pub(super) withholds_votes: bool,
    pub(super) refuses_decisions: bool,
    /// How many commits it has answered.
    pub(super) commits: usize,
}

/// The database, and the number of this client.
#[derive(Clone, Default)]
pub(super) struct Database(Arc<Mutex<State>>, u64);

impl Database {
    pub(super) fn client(&self, number: u64) -> Self {
        Self(self.0.clone(), number)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Waits until each of these clients has had several more looks at what is prepared.
    pub(super) fn until_seen_by(&self, clients: &[u64]) {
        self.state().listings.clear();
        let has_looked = |client| self.state().listings.get(client) >= Some(&5);
        crate::support::until("all have looked", || clients.iter().all(has_looked));
    }

    fn end(&self, id: TransactionId, decision: Outcome) -> Result<(), Fault> {
        let mut state = self.state();
        if state.refuses_decisions {
            return Err("it is read-only for now".into());
        }
        state.branches.entry(id).and_modify(|it| *it = if *it == Outcome::Unknown { decision } else { *it });
        Ok(())
    }
}

impl Participant for Database {
    fn name(&self) -> &str {
        "database"
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let withholds = self.state().withholds_votes;
        self.state().branches.insert(id, Outcome::Unknown);
        if withholds { std::future::pending().await } else { Ok(Vote::Prepared) }
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        self.end(id, Outcome::Committed)
    }

    fn local_id(&self, id: TransactionId) -> Option<String> {
        Some(format!("branch {id}"))
    }

    async fn commit_checked(&self, id: TransactionId, local_id: &str) -> Result<(), Fault> {
        assert_eq!(Some(local_id), self.local_id(id).as_deref());
        self.end(id, Outcome::Committed)?;
        let mut state = self.state();
        state.commits += 1;
        if state.branches[&id] == Outcome::Committed { Ok(()) } else { Err(Heuristic::RolledBack.into()) }
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.end(id, Outcome::Aborted)
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        let mut state = self.state();
        *state.listings.entry(self.1).or_default() += 1;
        Ok(state.branches.iter().filter(|it| *it.1 == Outcome::Unknown).map(|it| *it.0).collect())
    }
}
