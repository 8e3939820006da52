//! Reaching one database: its connections, and the timeout on every wait for them.

use std::mem;
use std::pin::{Pin, pin};
use std::time::Duration;

use entente_core::runtime::{Handle, Threads};
use parking_lot::Mutex;
use tokio_postgres::error::SqlState;

use super::connection::{Client, ClientGuard, Connection, ResultRows};
use super::error::{QueryError, explain};
use super::threads::DriverThreads;
use crate::commit::Fault;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The user's function that makes a connection. Dropping its future gives up on that connection.
pub(super) type Connect<C> = Box<
    dyn Fn(&DriverThreads) -> Pin<Box<dyn Future<Output = Result<ClientGuard<C>, Fault>> + Send>>
        + Send
        + Sync,
>;

pub(super) struct Server<C: Client> {
    connect: Connect<C>,
    pub(super) timeout: Mutex<Duration>,
    threads: DriverThreads,
    /// The source of timeouts. A real server needs real time, whatever runtime the coordinator is on.
    timers: Handle,
    idle: Mutex<Vec<Connection<C>>>,
    max_idle: usize,
    /// A connection that is reserved for recovery, since all the others may be waiting for the very rows that
    /// recovery would free.
    spare: Mutex<Option<Connection<C>>>,
}

impl<C: Client> Server<C> {
    pub(super) fn new(connect: Connect<C>, max_idle: usize) -> Self {
        let (threads, idle, spare) = Default::default();
        let timers = Handle::new(Threads::default());
        Self { connect, timeout: DEFAULT_TIMEOUT.into(), threads, timers, idle, max_idle, spare }
    }

    fn timeout(&self) -> Duration {
        *self.timeout.lock()
    }

    /// Returns the error for a call that timed out, and closes the idle connections, since each would most
    /// likely cost another timeout. The spare one stays: the timeout may come from a pool that has run out,
    /// and recovery must not have to wait for that.
    fn silence(&self) -> QueryError {
        let _dropped_once_unlocked = mem::take(&mut *self.idle.lock());
        QueryError::Silence(self.timeout())
    }

    pub(super) fn take_idle(&self) -> Option<Connection<C>> {
        self.idle.lock().pop()
    }

    /// Keeps a connection whose transaction has ended, or else hands it back to the user's pool.
    pub(super) fn give_back(&self, connection: Connection<C>) {
        let mut idle = self.idle.lock();
        if idle.len() < self.max_idle {
            idle.push(connection);
        }
    }

    /// Gets a connection from the user. Pass the result of its first statement to [`Self::note_first`].
    pub(super) async fn connect(&self) -> Result<Connection<C>, QueryError> {
        if !self.threads.may_connect(self.timeout()) {
            return Err(QueryError::Other(
                "new connections get no answer, and it is too soon to try another".into(),
            ));
        }
        let held = self.timers.timeout(self.timeout(), (self.connect)(&self.threads)).await;
        let held = held.ok_or_else(|| self.silence());
        let held = held.and_then(|held| held.map_err(|fault| QueryError::Other(explain(&*fault))));
        let held = held.inspect_err(|failure| self.note_first(Some(failure)))?;
        Ok(Connection::new(held, &self.threads))
    }

    /// Takes note of whether a new connection was answered. A pooler may accept one, and then say nothing.
    pub(super) fn note_first(&self, failure: Option<&QueryError>) {
        match failure {
            Some(QueryError::Silence(_)) if C::BLOCKS => self.threads.back_off(),
            _ => self.threads.end_backoff(),
        }
    }

    /// Runs statements that a working server answers at once.
    pub(super) async fn run(
        &self,
        connection: &mut Connection<C>,
        sql: &str,
    ) -> Result<ResultRows, QueryError> {
        let answer = self.timers.timeout(self.timeout(), C::run(connection, sql)).await;
        connection.dirty |= answer.is_none();
        answer.unwrap_or_else(|| Err(self.silence()))
    }

    /// Runs statements that may take long. It waits for as long as `is_working`, which it runs on another
    /// connection after each timeout, returns a row.
    pub(super) async fn run_long(
        &self,
        connection: &mut Connection<C>,
        sql: &str,
        is_working: &str,
    ) -> Result<ResultRows, QueryError> {
        let mut call = pin!(C::run(connection, sql));
        loop {
            if let Some(answer) = self.timers.timeout(self.timeout(), call.as_mut()).await {
                return answer;
            } else if !self.run_aside(is_working).await.is_ok_and(|rows| !rows.is_empty()) {
                // It may have finished just now.
                return self
                    .timers
                    .timeout(Duration::ZERO, call)
                    .await
                    .unwrap_or_else(|| Err(self.silence()));
            }
        }
    }

    /// Runs statements outside any transaction: on the spare connection, or on a new one if that fails.
    pub(super) async fn run_aside(&self, sql: &str) -> Result<ResultRows, QueryError> {
        loop {
            let spare = self.spare.lock().take();
            let reused = spare.is_some();
            let mut connection = match spare {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let answer = self.run(&mut connection, sql).await;
            if !reused {
                self.note_first(answer.as_ref().err());
            }
            if answer.is_ok() || answer.as_ref().is_err_and(is_not_prepared) {
                let _dropped_once_unlocked = self.spare.lock().replace(connection);
            } else if reused {
                continue;
            }
            return answer;
        }
    }
}

/// Whether `COMMIT PREPARED` or `ROLLBACK PREPARED` has found no such transaction.
pub(super) fn is_not_prepared(failure: &QueryError) -> bool {
    failure.refusal() == Some(&SqlState::UNDEFINED_OBJECT)
}

impl<C: Client> Drop for Server<C> {
    fn drop(&mut self) {
        self.threads.close();
    }
}
