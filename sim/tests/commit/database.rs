//! An outside database that all nodes share, behind a connection that may be slow and may break.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use entente::TransactionId;
use entente::txn::Vote;
use entente::txn::commit::{Fault, Heuristic, Participant};
use entente_sim::{Rng, now, rng, sleep};
use parking_lot::{Mutex, MutexGuard};

pub(crate) const NAME: &str = "database";
pub(crate) const USUAL_DELAY: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_millis(2);

/// What the database has of one transaction. It has nothing of one that has aborted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Work {
    Open,
    Prepared,
    Committed,
}

#[derive(Clone, Copy)]
enum Statement {
    Prepare(TransactionId),
    Commit(TransactionId),
    Abort(TransactionId),
    List,
}

pub(crate) struct Server {
    pub(crate) work: BTreeMap<TransactionId, Work>,
    pub(crate) ever_prepared: BTreeSet<TransactionId>,
    /// How long a statement takes to arrive, and its answer to return.
    pub(crate) delay: RangeInclusive<Duration>,
    /// The chance that a statement is lost, and also that its answer is.
    pub(crate) loss: f64,
    /// The statements that are on their way, by when they arrive. They do so even if their sender has crashed.
    in_flight: Vec<(Duration, Statement)>,
    rng: Rng,
}

#[derive(Clone)]
pub(crate) struct Database(Arc<Mutex<Server>>);

impl Database {
    pub(crate) fn new() -> Self {
        let (work, ever_prepared, in_flight) = Default::default();
        Self(Arc::new(Mutex::new(Server {
            work,
            ever_prepared,
            delay: USUAL_DELAY,
            loss: 0.0,
            in_flight,
            rng: rng(),
        })))
    }

    /// The server, once it has run every statement that has arrived by now.
    pub(crate) fn server(&self) -> MutexGuard<'_, Server> {
        let mut server = self.0.lock();
        let mut arrived: Vec<_> = server.in_flight.extract_if(.., |(at, _)| *at <= now()).collect();
        arrived.sort_by_key(|(at, _)| *at);
        arrived.into_iter().for_each(|(_, statement)| server.run(statement));
        server
    }

    pub(crate) fn work(&self, id: TransactionId) -> Option<Work> {
        self.server().work.get(&id).copied()
    }

    /// Sends a statement, and answers with what `read` makes of the server just after that.
    async fn call<T>(&self, statement: Statement, read: impl FnOnce(&Server) -> T) -> Result<T, Fault> {
        let (delay, is_answered) = {
            let Server { delay, loss, in_flight, rng, .. } = &mut *self.server();
            let (delay, arrives) = (rng.span(delay.clone()), !rng.chance(*loss));
            in_flight.extend(arrives.then_some((now() + delay, statement)));
            (delay, arrives && !rng.chance(*loss))
        };
        sleep(delay).await;
        let answer = read(&self.server());
        sleep(delay).await;
        if is_answered { Ok(answer) } else { Err("the connection was lost".into()) }
    }
}

impl Server {
    fn run(&mut self, statement: Statement) {
        match statement {
            Statement::Prepare(id) if self.work.get(&id) == Some(&Work::Open) => {
                self.work.insert(id, Work::Prepared);
                self.ever_prepared.insert(id);
            }
            Statement::Commit(id) if self.work.get(&id) == Some(&Work::Prepared) => {
                self.work.insert(id, Work::Committed);
            }
            Statement::Abort(id) if self.work.get(&id) != Some(&Work::Committed) => _ = self.work.remove(&id),
            _ => {}
        }
    }

    pub(crate) fn prepared(&self) -> Vec<TransactionId> {
        self.work.iter().filter(|(_, work)| **work == Work::Prepared).map(|(id, _)| *id).collect()
    }
}

impl Participant for Database {
    fn name(&self) -> &str {
        NAME
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let work = self.call(Statement::Prepare(id), |server| server.work.get(&id).copied()).await?;
        if work == Some(Work::Prepared) { Ok(Vote::Prepared) } else { Err("it has no such work".into()) }
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        self.call(Statement::Commit(id), |_| ()).await
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.call(Statement::Abort(id), |_| ()).await
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        self.call(Statement::List, Server::prepared).await
    }

    fn local_id(&self, id: TransactionId) -> Option<String> {
        Some(id.time.to_string())
    }

    async fn commit_checked(&self, id: TransactionId, local_id: &str) -> Result<(), Fault> {
        let is_known = self.call(Statement::Commit(id), |server| server.work.contains_key(&id)).await?;
        if is_known && local_id == id.time.to_string() { Ok(()) } else { Err(Heuristic::RolledBack.into()) }
    }
}
