//! An outside database that all nodes share. Calls to it take time, and they or their answers may be lost.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use entente::TransactionId;
use entente::txn::Vote;
use entente::txn::commit::{Fault, Heuristic, Participant};
use entente_sim::{now, rng, sleep};

use crate::plan::LEASE;

pub(super) const NAME: &str = "database";

#[derive(Clone)]
pub(crate) struct Database(Arc<Mutex<State>>);

struct State {
    /// Each transaction's work, which is just its number.
    work: BTreeMap<TransactionId, (u64, Stage)>,
    /// The chance that a call is lost or slow, and the same for its answer.
    loss: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    /// It is prepared from this true time on. The statement is on its way, so its sender's crash doesn't stop it.
    Prepared(Duration),
    Committed,
}

impl Database {
    pub(crate) fn new(loss: f64) -> Self {
        Self(Arc::new(Mutex::new(State { work: BTreeMap::new(), loss })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub(crate) fn heal(&self) {
        self.state().loss = 0.0;
    }

    pub(super) fn write(&self, id: TransactionId, number: u64) {
        self.state().work.insert(id, (number, Stage::Open));
    }

    /// The numbers of the transactions that have committed here.
    pub(crate) fn committed(&self) -> impl Iterator<Item = u64> + use<> {
        let work = self.state().work.clone().into_values();
        work.filter(|(_, stage)| *stage == Stage::Committed).map(|(number, _)| number)
    }

    /// The transactions that are prepared here, or will be by the true time `limit`.
    pub(crate) fn prepared_by(&self, limit: Duration) -> Vec<TransactionId> {
        let is_prepared = |stage| matches!(stage, Stage::Prepared(at) if at <= limit);
        self.state().work.iter().filter(|(_, (_, stage))| is_prepared(*stage)).map(|(id, _)| *id).collect()
    }

    /// How long a call or an answer takes, and whether it arrives.
    fn trip(&self) -> (Duration, Result<(), Fault>) {
        let (mut rng, loss) = (rng(), self.state().loss);
        let longest = if rng.chance(loss) { 2 * LEASE } else { LEASE / 500 };
        (
            rng.span(Duration::ZERO..=longest),
            if rng.chance(loss) { Err("the connection was lost".into()) } else { Ok(()) },
        )
    }

    async fn travel(&self) -> Result<(), Fault> {
        let (delay, arrival) = self.trip();
        sleep(delay).await;
        arrival
    }

    /// Commits the work if it is prepared, and says whether it has committed.
    fn finish(&self, id: TransactionId) -> bool {
        let mut state = self.state();
        let prepared = state.work.get_mut(&id).filter(|(_, stage)| *stage != Stage::Open);
        prepared.map(|(_, stage)| *stage = Stage::Committed).is_some()
    }
}

impl Participant for Database {
    fn name(&self) -> &str {
        NAME
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let (delay, arrival) = self.trip();
        arrival?;
        self.state().work.get_mut(&id).ok_or("there is no such work")?.1 = Stage::Prepared(now() + delay);
        sleep(delay).await;
        self.state().work.get(&id).ok_or("the work was aborted")?;
        self.travel().await.map(|()| Vote::Prepared)
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        self.travel().await?;
        self.finish(id);
        self.travel().await
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.travel().await?;
        if self.state().work.get(&id).is_some_and(|(_, stage)| *stage == Stage::Committed) {
            return Err(Heuristic::Committed.into());
        }
        self.state().work.remove(&id);
        self.travel().await
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        self.travel().await?;
        let waiting = self.prepared_by(now());
        self.travel().await.map(|()| waiting)
    }

    fn local_id(&self, id: TransactionId) -> Option<String> {
        Some(id.time.to_string())
    }

    async fn commit_checked(&self, id: TransactionId, local_id: &str) -> Result<(), Fault> {
        assert_eq!(local_id, id.time.to_string());
        self.travel().await?;
        let committed = self.finish(id);
        self.travel().await?;
        if committed { Ok(()) } else { Err(Heuristic::RolledBack.into()) }
    }
}
