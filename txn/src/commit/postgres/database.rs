//! The SQL of two-phase commit, for either driver.
//!
//! Only a checked name and an id are ever written into a statement.

use std::collections::BTreeMap;
use std::mem;
use std::ops::DerefMut;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use crate::commit::transaction::Enlisted;
use crate::commit::{Fault, Nesting, Part, Transaction};
use crate::{Conflict, Error, TransactionId};

type Answer = Result<Vec<SimpleQueryMessage>, tokio_postgres::Error>;

pub(super) trait Client: Send + 'static {
    fn run(&mut self, sql: &str) -> impl Future<Output = Answer> + Send;
}

impl Client for ::postgres::Client {
    async fn run(&mut self, sql: &str) -> Answer {
        self.simple_query(sql)
    }
}

impl Client for tokio_postgres::Client {
    async fn run(&mut self, sql: &str) -> Answer {
        self.simple_query(sql).await
    }
}

pub(super) type Held<C> = Box<dyn DerefMut<Target = C> + Send>;
pub(super) type Connect<C> =
    Box<dyn Fn() -> Pin<Box<dyn Future<Output = Result<Held<C>, Fault>> + Send>> + Send + Sync>;

pub(super) struct Database<C> {
    pub(super) name: String,
    connect: Connect<C>,
    idle: Mutex<Vec<Held<C>>>,
    max_idle: usize,
    /// Kept apart, since all the others may be waiting for the very rows that recovery would free.
    spare: Mutex<Option<Held<C>>>,
    /// Those that are ending. Each keeps its connection through both phases.
    sessions: Mutex<BTreeMap<TransactionId, Session<C>>>,
}

struct Session<C> {
    connection: Held<C>,
    /// The role in which it began, if it has.
    role: Option<String>,
    /// The savepoints to set, release or return to, before anything else is done.
    owed: String,
    prepared: bool,
}

/// A database's part in a transaction.
struct Joined<C: Client> {
    database: Arc<Database<C>>,
    id: TransactionId,
    connection: Option<Held<C>>,
    /// The role in which it began, once it has.
    role: Option<String>,
    owed: String,
    /// Has the session aborted unless it is sealed. As a field, it does so after `drop` has handed that over.
    enlisted: Enlisted,
}

impl<C: Client> Part for Joined<C> {
    fn seal(mut self: Box<Self>) {
        self.enlisted.disarm();
    }

    fn nest(&mut self, step: Nesting) -> Result<(), Error> {
        self.owed += match step {
            Nesting::Begin => "SAVEPOINT entente;",
            Nesting::Commit => "RELEASE entente;",
            Nesting::Abort => "ROLLBACK TO entente; RELEASE entente;",
        };
        Ok(())
    }
}

impl<C: Client> Drop for Joined<C> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            let (role, owed) = (self.role.take(), mem::take(&mut self.owed));
            let session = Session { connection, role, owed, prepared: false };
            self.database.sessions.lock().insert(self.id, session);
        }
    }
}

/// An error with its causes, and the server's hint.
fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes: Vec<_> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.join(": ").replace('\n', "; ")
}

fn column(answer: &[SimpleQueryMessage]) -> impl Iterator<Item = &str> {
    answer
        .iter()
        .filter_map(|message| if let SimpleQueryMessage::Row(row) = message { row.get(0) } else { None })
}

fn vote_against(error: tokio_postgres::Error) -> Fault {
    match error.code().cloned() {
        Some(SqlState::T_R_SERIALIZATION_FAILURE | SqlState::T_R_DEADLOCK_DETECTED) => {
            Error::from(Conflict::Outside(explain(&error))).into()
        }
        Some(SqlState::IN_FAILED_SQL_TRANSACTION) => "one of its statements failed".into(),
        // A server with no room says so, and hints at max_prepared_transactions.
        _ => explain(&error).into(),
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
        let (idle, spare, sessions) = Default::default();
        Ok(Arc::new(Self { name: name.to_owned(), connect, idle, max_idle, spare, sessions }))
    }

    /// At most 131 bytes, of the 199 that the server allows. It must be unique among all of a server's databases.
    fn gid(&self, id: TransactionId) -> String {
        format!("entente:{id}:{}", self.name)
    }

    pub(super) async fn join<'a>(self: &Arc<Self>, txn: &'a mut Transaction) -> Result<&'a mut C, Error> {
        let unavailable =
            |why| Error::Unavailable(format!("the database {:?} can't be used: {why}", self.name));
        let (id, coordinator) = (txn.id(), txn.coordinator.clone());
        let joined = txn.part(&self.name, |_| {
            let (database, enlisted) = (self.clone(), Enlisted::new(&coordinator, &self.name, id));
            Joined { database, id, connection: None, role: None, owed: String::new(), enlisted }
        })?;
        while joined.role.is_none() {
            let idle = joined.connection.take().or_else(|| self.idle.lock().pop());
            let reused = idle.is_some();
            let connection = match idle {
                Some(connection) => connection,
                None => (self.connect)().await.map_err(|fault| unavailable(explain(&*fault)))?,
            };
            // It is in the part first, so that it is rolled back even if this future is dropped.
            let begin = format!("BEGIN; SET LOCAL entente.id = '{id}'; SHOW role");
            match joined.connection.insert(connection).run(&begin).await {
                Ok(role) => joined.role = Some(column(&role).collect()),
                // The server may have restarted since.
                Err(_) if reused => joined.connection = None,
                Err(error) => return Err(unavailable(explain(&error))),
            }
        }
        let connection = joined.connection.as_mut().expect("it has begun");
        if !joined.owed.is_empty() {
            // Statements that are cut off may or may not have run, and that dooms the transaction.
            let owed = mem::replace(&mut joined.owed, "SET LOCAL entente.id = '';".to_owned());
            connection.run(&owed).await.map_err(|error| unavailable(explain(&error)))?;
            joined.owed.clear();
        }
        Ok(connection)
    }

    /// `PREPARE TRANSACTION` reports success when it does nothing, as it does in a transaction that has failed
    /// or ended. So the mark that `BEGIN` left is looked at first. So is the role, since it will own what is
    /// prepared, and no other could finish that.
    pub(super) async fn prepare(&self, id: TransactionId) -> Result<(), Fault> {
        let mut session =
            self.sessions.lock().remove(&id).ok_or("it has no connection in this transaction")?;
        let vote = async {
            let shown = session.connection.run(&format!("{}SHOW entente.id; SHOW role", session.owed)).await;
            let shown = shown.map_err(vote_against)?;
            if column(&shown).next() != Some(&id.to_string()) {
                return Err(
                    "its transaction was ended by a statement on its connection, or was cut off".into()
                );
            } else if column(&shown).nth(1) != session.role.as_deref() {
                return Err("its role was changed, and must be set back before the commit".into());
            }
            session.prepared = true;
            let prepare = format!("PREPARE TRANSACTION '{}'", self.gid(id));
            session.connection.run(&prepare).await.map(drop).map_err(vote_against)
        };
        let vote = vote.await;
        self.sessions.lock().insert(id, session);
        vote
    }

    pub(super) async fn decide(&self, id: TransactionId, commit: bool) -> Result<(), Fault> {
        let sql = format!("{} PREPARED '{}'", if commit { "COMMIT" } else { "ROLLBACK" }, self.gid(id));
        let session = self.sessions.lock().remove(&id);
        if let Some(Session { mut connection, prepared, .. }) = session {
            if decided(connection.run(if prepared { &sql } else { "ROLLBACK" }).await).is_ok() {
                let mut idle = self.idle.lock();
                if idle.len() < self.max_idle {
                    idle.push(connection);
                }
                return Ok(());
            } else if !prepared {
                return Ok(());
            }
        }
        self.recover(&sql).await.map(drop)
    }

    pub(super) async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        let gids =
            self.recover("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()").await?;
        let ours = |gid: &str| gid.split(':').nth(1)?.parse().ok().filter(|id| self.gid(*id) == gid);
        Ok(column(&gids).filter_map(ours).collect())
    }

    /// Runs a statement on the spare connection, or on a new one if that has broken.
    async fn recover(&self, sql: &str) -> Result<Vec<SimpleQueryMessage>, Fault> {
        loop {
            let spare = self.spare.lock().take();
            let reused = spare.is_some();
            let mut connection = match spare {
                Some(connection) => connection,
                None => (self.connect)().await.map_err(|fault| explain(&*fault))?,
            };
            match decided(connection.run(sql).await) {
                Ok(answer) => {
                    let _dropped_once_unlocked = self.spare.lock().replace(connection);
                    return Ok(answer);
                }
                Err(_) if reused => {}
                Err(error) => return Err(explain(&error).into()),
            }
        }
    }
}

/// A decision that is sent twice finds no such transaction.
fn decided(answer: Answer) -> Answer {
    answer.or_else(|error| {
        if error.code() == Some(&SqlState::UNDEFINED_OBJECT) { Ok(Vec::new()) } else { Err(error) }
    })
}
