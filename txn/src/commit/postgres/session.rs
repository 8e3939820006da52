//! One transaction on one connection, from `BEGIN` to `PREPARE TRANSACTION`.

use std::mem;
use std::str::FromStr;

use tokio_postgres::SimpleQueryRow;
use tokio_postgres::error::SqlState;

use super::connection::{Client, Connection};
use super::error::QueryError;
use super::local_id::{LOG_END, LocalId, POSITION};
use super::server::Server;
use super::settings::SessionSettings;
use crate::commit::{Fault, Nesting};
use crate::{Conflict, Error, TransactionId};

pub(super) struct Session<C: Client> {
    pub(super) connection: Option<Connection<C>>,
    /// It is `Some` from the answer to `BEGIN` until the transaction is known to be prepared or over.
    pub(super) open: Option<Open>,
    /// The savepoints to set, release or return to, before anything else is done.
    owed: String,
    /// Whether `PREPARE TRANSACTION` has been sent.
    pub(super) may_be_prepared: bool,
    /// It is `Some` once that has been answered.
    pub(super) local_id: Option<LocalId>,
    /// Whether an abort has failed, and is to be repeated.
    pub(super) aborting: bool,
}

/// A transaction that is open on the server.
pub(super) struct Open {
    /// With `began`, it finds the transaction in `pg_stat_activity`. A pooler lends a process to many clients.
    pid: i32,
    /// In microseconds since 1970.
    began: i64,
    /// The role in which it began.
    role: String,
}

impl Open {
    fn select(&self, what: &str) -> String {
        let Self { pid, began, .. } = self;
        format!(
            "SELECT {what} FROM pg_stat_activity WHERE pid = {pid} AND {} = {began}",
            micros("xact_start")
        )
    }

    /// A statement that ends it from another connection, so that it doesn't keep its locks.
    pub(super) fn terminate(&self) -> String {
        self.select("pg_terminate_backend(pid)")
    }
}

fn micros(time: &str) -> String {
    format!("(extract(epoch FROM {time}) * 1000000)::bigint")
}

/// Reads a column of a row.
pub(super) fn field<T: FromStr>(row: Option<&SimpleQueryRow>, column: usize) -> Result<T, QueryError> {
    let text = row.and_then(|row| row.try_get(column).ok()?);
    text.and_then(|text| text.parse().ok()).ok_or_else(QueryError::unreadable)
}

fn vote_against(name: &str, failure: QueryError) -> Fault {
    match failure.refusal() {
        Some(&SqlState::T_R_SERIALIZATION_FAILURE | &SqlState::T_R_DEADLOCK_DETECTED) => {
            Error::from(Conflict::Outside(failure.to_string())).into()
        }
        Some(&SqlState::IN_FAILED_SQL_TRANSACTION) => "one of its statements failed".into(),
        // The server's own text names the cause, such as NOTIFY or a temporary table.
        Some(&SqlState::FEATURE_NOT_SUPPORTED) => Error::Invalid(format!(
            "the database {name:?} can't commit this transaction in two phases, so it was aborted: {failure}; \
             do that before or after the commit, on a connection of your own"
        ))
        .into(),
        // A server with no room says so, and hints at max_prepared_transactions.
        _ => failure.into(),
    }
}

impl<C: Client> Default for Session<C> {
    fn default() -> Self {
        let (connection, open, owed, may_be_prepared, local_id, aborting) = Default::default();
        Self { connection, open, owed, may_be_prepared, local_id, aborting }
    }
}

impl<C: Client> Session<C> {
    pub(super) fn connection(&mut self) -> Result<&mut Connection<C>, QueryError> {
        self.connection
            .as_mut()
            .ok_or_else(|| QueryError::Other("it has no connection in this transaction".into()))
    }

    /// Begins the transaction. What has to be read is read in one of its own just before, since a `SELECT`
    /// would keep the user from choosing an isolation level. Both begin at the time of the query.
    pub(super) async fn begin(
        &mut self,
        server: &Server<C>,
        id: TransactionId,
        custom: &[String],
    ) -> Result<(), QueryError> {
        let connection = self.connection()?;
        let (began, settings) =
            (micros("statement_timestamp()"), SessionSettings::query(custom, connection.settings.as_ref()));
        let sql = format!(
            "BEGIN; SELECT pg_backend_pid(), {began}, current_user; {settings}; COMMIT; \
             BEGIN; SET LOCAL entente.id = '{id}'"
        );
        connection.dirty = true;
        let rows = server.run(connection, &sql).await?;
        let first = rows.first();
        let open = Open { pid: field(first, 0)?, began: field(first, 1)?, role: field(first, 2)? };
        if rows.len() > 1 {
            connection.settings = Some(SessionSettings::read(open.pid, &rows[1..])?);
        }
        self.open = Some(open);
        Ok(())
    }

    pub(super) fn nest(&mut self, step: Nesting) {
        self.owed += match step {
            Nesting::Begin => "SAVEPOINT entente;",
            Nesting::Commit => "RELEASE entente;",
            Nesting::Abort => "ROLLBACK TO entente; RELEASE entente;",
        };
    }

    /// Brings the server's savepoints in line with the nested transactions.
    pub(super) async fn catch_up(&mut self, server: &Server<C>) -> Result<(), QueryError> {
        if !self.owed.is_empty() {
            // Statements that are cut off may or may not have run, and that dooms the transaction.
            let owed = mem::replace(&mut self.owed, "SET LOCAL entente.id = '';".to_owned());
            server.run(self.connection()?, &owed).await?;
            self.owed.clear();
        }
        Ok(())
    }

    /// `PREPARE TRANSACTION` reports success when it does nothing, as it does in a transaction that has failed
    /// or ended. So the mark that `BEGIN` left is looked at first. So is the role, since it will own what is
    /// prepared, and no other could finish that.
    pub(super) async fn prepare(
        &mut self,
        server: &Server<C>,
        id: TransactionId,
        name: &str,
        shows_position: bool,
    ) -> Result<(), Fault> {
        let (Some(connection), Some(open)) = (&mut self.connection, &self.open) else {
            return Err("it has no connection in this transaction".into());
        };
        let (position, log_end) = if shows_position { (POSITION, LOG_END) } else { ("NULL", "NULL") };
        let check = format!("{}SHOW entente.id; SELECT current_user, txid_current(), {position}", self.owed);
        let rows = server.run(connection, &check).await.map_err(|failure| vote_against(name, failure))?;
        if field(rows.first(), 0).ok() != Some(id) {
            return Err("its transaction was ended by a statement on its connection, or was cut off".into());
        } else if field::<String>(rows.get(1), 0)? != open.role {
            return Err("its role was changed, and must be set back before the commit".into());
        }
        let (number, before) = (field(rows.get(1), 1)?, field(rows.get(1), 2).ok());

        // The settings are put back afterwards, since deferred triggers run during the `PREPARE`. Those may
        // also make it slow.
        let restore = connection.settings.as_ref().map_or("", |settings| &settings.restore);
        let sql = format!("PREPARE TRANSACTION '{}'; SELECT {log_end}; {restore}", gid(id, name));
        self.may_be_prepared = true;
        let answer = server.run_long(connection, &sql, &(open.select("") + " AND state = 'active'")).await;
        let rows = answer.map_err(|failure| vote_against(name, failure))?;
        (connection.dirty, self.open) = (false, None);
        self.local_id = Some(LocalId { number, place: before.zip(field(rows.first(), 0).ok()) });
        Ok(())
    }

    /// Gives back a connection that still works, with no transaction open and its settings as they were.
    pub(super) async fn release(&mut self, server: &Server<C>, mut connection: Connection<C>) {
        if connection.dirty {
            let restore = connection.settings.as_ref().map_or("", |settings| &settings.restore);
            let sql = format!("ROLLBACK; {restore}");
            if server.run(&mut connection, &sql).await.is_err() {
                return;
            }
            (connection.dirty, self.open) = (false, None);
        }
        server.give_back(connection);
    }
}

/// The name of a prepared transaction, which must be unique among all of a server's databases. It has at most
/// 131 bytes, of the 199 that the server allows.
pub(super) fn gid(id: TransactionId, name: &str) -> String {
    format!("entente:{id}:{name}")
}
