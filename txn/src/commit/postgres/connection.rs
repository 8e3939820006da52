//! One connection, of either driver, whose statements can be given up.
//!
//! A statement of the async driver is given up by dropping its future. The blocking driver has no way to
//! interrupt a call, and doesn't show its socket, so each statement runs on a thread that can be left behind.

use std::ops::DerefMut;

use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow};

use super::error::QueryError;
use super::settings::SessionSettings;
use super::threads::DriverThreads;

/// A client of the user's making, or the guard of a pool that holds one.
pub(super) type ClientGuard<C> = Box<dyn DerefMut<Target = C> + Send>;
/// The rows of all statements in one query.
pub(super) type ResultRows = Vec<SimpleQueryRow>;

fn rows(answer: Result<Vec<SimpleQueryMessage>, tokio_postgres::Error>) -> Result<ResultRows, QueryError> {
    let row = |message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None };
    Ok(answer.map_err(QueryError::Driver)?.into_iter().filter_map(row).collect())
}

pub(super) struct Connection<C: Client> {
    /// The client. It is `None` once a call was given up, since that call's thread still has it.
    held: Option<ClientGuard<C>>,
    threads: DriverThreads,
    /// Whether it may have a transaction open, a statement under way or a setting changed. If it is dropped
    /// like that, it is closed, so that no pool hands it out again.
    pub(super) dirty: bool,
    /// The settings that it had when its latest transaction began.
    pub(super) settings: Option<SessionSettings>,
}

impl<C: Client> Connection<C> {
    pub(super) fn new(held: ClientGuard<C>, threads: &DriverThreads) -> Self {
        Self { held: Some(held), threads: threads.clone(), dirty: false, settings: None }
    }

    pub(super) fn client(&mut self) -> Result<&mut C, QueryError> {
        self.held.as_mut().map(|held| &mut ***held).ok_or_else(QueryError::given_up)
    }
}

impl<C: Client> Drop for Connection<C> {
    fn drop(&mut self) {
        if let Some(held) = self.held.take().filter(|_| self.dirty) {
            C::close(held, &self.threads);
        }
    }
}

/// What differs between the two drivers.
pub(super) trait Client: Sized + Send + 'static {
    /// Whether a call that is given up leaves a thread behind.
    const BLOCKS: bool;

    /// Runs one or more statements, in one round trip. The future may be dropped.
    fn run(
        connection: &mut Connection<Self>,
        sql: &str,
    ) -> impl Future<Output = Result<ResultRows, QueryError>> + Send;

    /// Closes a connection without waiting for it, even if a pool owns it.
    fn close(held: ClientGuard<Self>, threads: &DriverThreads);
}

impl Client for postgres::Client {
    const BLOCKS: bool = true;

    async fn run(connection: &mut Connection<Self>, sql: &str) -> Result<ResultRows, QueryError> {
        let held = connection.held.take().ok_or_else(QueryError::given_up)?;
        let (mut lent, sql) = (Connection::new(held, &connection.threads), sql.to_owned());
        lent.dirty = true;
        let call = connection.threads.run(move || {
            let answer = lent.client().and_then(|client| rows(client.simple_query(&sql)));
            (lent, answer)
        });
        let (mut lent, answer) = call.await.ok_or_else(|| QueryError::Other("the driver panicked".into()))?;
        connection.held = lent.held.take();
        answer
    }

    /// A client that is only borrowed from a pool can't be closed from this end, so the server is asked to.
    fn close(mut held: ClientGuard<Self>, threads: &DriverThreads) {
        threads.detach(move || {
            drop(held.batch_execute("ROLLBACK; SELECT pg_terminate_backend(pg_backend_pid())"));
            // The driver only notices the end of its connection during a call.
            drop(held.batch_execute(""));
        });
    }
}

impl Client for tokio_postgres::Client {
    const BLOCKS: bool = false;

    async fn run(connection: &mut Connection<Self>, sql: &str) -> Result<ResultRows, QueryError> {
        rows(connection.client()?.simple_query(sql).await)
    }

    /// This is the call by which the `postgres` crate closes this client. Pools then see `is_closed`.
    fn close(mut held: ClientGuard<Self>, _: &DriverThreads) {
        held.__private_api_close();
    }
}
