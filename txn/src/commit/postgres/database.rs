//! One database as a participant, for either driver.
//!
//! Only a checked name, numbers and hexadecimal text are ever written into a statement.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;

use super::connection::{Client, Connection};
use super::error::QueryError;
use super::local_id::{LocalId, POSITION};
use super::server::{Connect, Server, is_not_prepared};
use super::session::{Session, field, gid};
use super::settings;
use crate::commit::transaction::Enlisted;
use crate::commit::{Fault, Heuristic, Nesting, Part, Transaction};
use crate::{Error, TransactionId};

pub(super) struct Database<C: Client> {
    pub(super) name: String,
    pub(super) server: Server<C>,
    /// The custom settings that are put back after each transaction.
    pub(super) custom_settings: Mutex<BTreeSet<String>>,
    /// Whether the server says where its write-ahead log stands. It is set once the server has been examined.
    shows_position: OnceLock<bool>,
    /// The sessions whose commit or abort has begun. Each keeps its connection through both phases.
    sessions: Mutex<BTreeMap<TransactionId, Session<C>>>,
}

/// A database's part in a transaction.
struct Joined<C: Client> {
    database: Arc<Database<C>>,
    id: TransactionId,
    session: Session<C>,
    /// Aborts the session unless the commit has begun. Fields are dropped after `drop` has run, so by then
    /// the session is in the database's table.
    enlisted: Enlisted,
}

impl<C: Client> Part for Joined<C> {
    fn seal(mut self: Box<Self>) {
        self.enlisted.disarm();
    }

    fn nest(&mut self, step: Nesting) -> Result<(), Error> {
        self.session.nest(step);
        Ok(())
    }
}

impl<C: Client> Drop for Joined<C> {
    fn drop(&mut self) {
        self.database.sessions.lock().insert(self.id, mem::take(&mut self.session));
    }
}

impl<C: Client> Database<C> {
    pub(super) fn new(name: &str, max_idle: usize, connect: Connect<C>) -> Result<Arc<Self>, Error> {
        if !(1..=64).contains(&name.len())
            || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-.".contains(&c))
        {
            return Err(Error::Invalid(format!(
                "the name {name:?} is not 1 to 64 letters, digits, `_`, `-` and `.`"
            )));
        }
        let (server, (custom_settings, shows_position, sessions)) =
            (Server::new(connect, max_idle), Default::default());
        Ok(Arc::new(Self { name: name.to_owned(), server, custom_settings, shows_position, sessions }))
    }

    pub(super) async fn join<'a>(self: &Arc<Self>, txn: &'a mut Transaction) -> Result<&'a mut C, Error> {
        let (id, enlist) = (txn.id(), txn.enlister(&self.name));
        let joined = txn.part(&self.name, |_| {
            let (database, enlisted) = (self.clone(), enlist());
            Joined { database, id, session: Session::default(), enlisted }
        })?;
        let client = self.enter(id, &mut joined.session).await;
        client.map_err(|why| Error::Unavailable(format!("the database {:?} can't be used: {why}", self.name)))
    }

    async fn enter<'a>(
        &self,
        id: TransactionId,
        session: &'a mut Session<C>,
    ) -> Result<&'a mut C, QueryError> {
        while session.open.is_none() {
            let idle = session.connection.take().or_else(|| self.server.take_idle());
            let reused = idle.is_some();
            // The connection is put in the session before `BEGIN`, so that it is rolled back even if this
            // future is dropped.
            session.connection = Some(match idle {
                Some(connection) => connection,
                None => self.server.connect().await?,
            });
            let begun = self.begin(id, session).await;
            if !reused {
                self.server.note_first(begun.as_ref().err());
            }
            if let Err(failure) = begun {
                session.connection = None;
                // The server may have restarted since an idle connection was last used.
                if !reused {
                    return Err(failure);
                }
            }
        }
        session.catch_up(&self.server).await?;
        session.connection()?.client()
    }

    async fn begin(&self, id: TransactionId, session: &mut Session<C>) -> Result<(), QueryError> {
        if self.shows_position.get().is_none() {
            self.examine(session.connection()?).await?;
        }
        let custom: Vec<_> = self.custom_settings.lock().iter().cloned().collect();
        session.begin(&self.server, id, &custom).await
    }

    /// Finds out, before the first transaction, which custom settings the database reads and whether it shows
    /// the position of its write-ahead log.
    async fn examine(&self, connection: &mut Connection<C>) -> Result<(), QueryError> {
        let rows = self
            .server
            .run(connection, &format!("SELECT pg_is_in_recovery(); {}", settings::MENTIONED))
            .await?;
        for row in rows.iter().skip(1) {
            let name: String = field(Some(row), 0)?;
            if self.allows(connection, &settings::try_reading(&name)).await? {
                self.custom_settings.lock().insert(name);
            }
        }
        // A standby shows no position, but will once it is promoted.
        if field::<char>(rows.first(), 0)? == 'f' {
            let shows_position = self.allows(connection, &format!("SELECT {POSITION}")).await?;
            self.shows_position.get_or_init(|| shows_position);
        }
        Ok(())
    }

    async fn allows(&self, connection: &mut Connection<C>, sql: &str) -> Result<bool, QueryError> {
        match self.server.run(connection, sql).await {
            Err(failure) if failure.refusal().is_some_and(|code| *code != SqlState::QUERY_CANCELED) => {
                Ok(false)
            }
            answer => answer.map(|_| true),
        }
    }

    pub(super) async fn prepare(&self, id: TransactionId) -> Result<(), Fault> {
        let mut session =
            self.sessions.lock().remove(&id).ok_or("it has no connection in this transaction")?;
        let shows_position = self.shows_position.get() == Some(&true);
        let vote = session.prepare(&self.server, id, &self.name, shows_position).await;
        if let Err(Some(QueryError::Silence(_))) = vote.as_ref().map_err(|fault| fault.downcast_ref()) {
            session.connection = None;
        }
        self.sessions.lock().insert(id, session);
        vote
    }

    pub(super) fn local_id(&self, id: TransactionId) -> Option<String> {
        self.sessions.lock().get(&id)?.local_id.map(|local_id| local_id.to_string())
    }

    /// Commits or aborts. `logged` is the local id, if the coordinator's log has one.
    pub(super) async fn decide(
        &self,
        id: TransactionId,
        commit: bool,
        logged: Option<&str>,
    ) -> Result<(), Fault> {
        let logged =
            logged.map(str::parse).transpose().map_err(|_| "its local id in the log can't be read")?;
        let known = self.sessions.lock().remove(&id);
        let was_known = known.is_some();
        let mut session = known.unwrap_or_default();
        session.may_be_prepared |= !was_known;
        session.local_id = session.local_id.or(logged);
        match self.end(id, commit, &mut session).await {
            // Unless it is known to have committed, work that is gone is as good as rolled back.
            Ok(Heuristic::Unknown) if !commit => Ok(()),
            Ok(found) if found == Heuristic::of(commit) => Ok(()),
            Ok(found) => Err(found.into()),
            Err(failure) => {
                if was_known {
                    session.aborting = !commit;
                    self.sessions.lock().insert(id, session);
                }
                Err(failure.into())
            }
        }
    }

    /// Gives the server the decision, and returns how the transaction has really ended there.
    async fn end(
        &self,
        id: TransactionId,
        commit: bool,
        session: &mut Session<C>,
    ) -> Result<Heuristic, QueryError> {
        let sql =
            format!("{} PREPARED '{}'", if commit { "COMMIT" } else { "ROLLBACK" }, gid(id, &self.name));
        // It is `None` for as long as the server has neither done it nor denied having the transaction.
        let mut found = (!session.may_be_prepared).then_some(true);
        if let Some(mut connection) = session.connection.take() {
            if found.is_none() {
                found = was_found(self.server.run(&mut connection, &sql).await).ok();
            }
            if found.is_some() {
                session.release(&self.server, connection).await;
            }
        }
        // Its connection was given up or has broken, and the server may not have noticed.
        if let Some(open) = &session.open {
            match self.server.run_aside(&open.terminate()).await {
                Err(failure) if failure.refusal() != Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                    return Err(failure);
                }
                _ => session.open = None,
            }
        }
        let found = match found {
            Some(found) => found,
            None => was_found(self.server.run_aside(&sql).await)?,
        };
        match session.local_id.filter(|_| !found) {
            Some(local_id) => self.fate(local_id).await,
            None => Ok(Heuristic::of(commit)),
        }
    }

    /// Asks what became of a transaction that was prepared, and no longer is.
    async fn fate(&self, local_id: LocalId) -> Result<Heuristic, QueryError> {
        let position = if local_id.place.is_some() { POSITION } else { "NULL" };
        let rows = match self
            .server
            .run_aside(&format!("SELECT txid_status({}), {position}", local_id.number))
            .await
        {
            // The number is in the future, so this server has never had the transaction. That is as good as
            // an abort, unless it is an unrelated server, which may have the rows from a dump.
            Err(failure) if failure.refusal() == Some(&SqlState::INVALID_PARAMETER_VALUE) => {
                self.server.run_aside(&format!("SELECT 'aborted', {position}")).await?
            }
            answer => answer?,
        };
        let (status, now) = (field::<String>(rows.first(), 0).ok(), field(rows.first(), 1).ok());
        local_id.fate(status.as_deref(), now).ok_or_else(|| {
            QueryError::Other(format!(
                "it isn't prepared there, yet the server's transaction {} hasn't ended",
                local_id.number
            ))
        })
    }

    /// The list also has the transactions whose abort has failed, so that the coordinator repeats it. One of
    /// those may still be open on the server, or may have been committed by hand meanwhile.
    pub(super) async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        let rows = self
            .server
            .run_aside("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")
            .await?;
        let id = |name: &str| name.split(':').nth(1)?.parse().ok().filter(|id| gid(*id, &self.name) == name);
        let mut ids: BTreeSet<_> = rows.iter().filter_map(|row| id(row.get(0)?)).collect();
        ids.extend(self.sessions.lock().iter().filter(|(_, session)| session.aborting).map(|(id, _)| *id));
        Ok(ids.into_iter().collect())
    }
}

/// Whether a `COMMIT PREPARED` or a `ROLLBACK PREPARED` found its transaction.
fn was_found<T>(answer: Result<T, QueryError>) -> Result<bool, QueryError> {
    answer.map(|_| true).or_else(|failure| if is_not_prepared(&failure) { Ok(false) } else { Err(failure) })
}
