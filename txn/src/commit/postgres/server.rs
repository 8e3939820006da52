//! Reaching one database: its connections, and the timeout on every wait for them.

use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;

use super::connection::{Client, Connection, Failure, Held, Rows, explain};
use super::threads::Threads;
use crate::commit::Fault;
use crate::timer::Timeout;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The user's function. Dropping its future gives up on it.
pub(super) type Connect<C> =
    Box<dyn Fn(&Threads) -> Pin<Box<dyn Future<Output = Result<Held<C>, Fault>> + Send>> + Send + Sync>;

pub(super) struct Server<C: Client> {
    connect: Connect<C>,
    pub(super) timeout: Mutex<Duration>,
    threads: Threads,
    idle: Mutex<Vec<Connection<C>>>,
    max_idle: usize,
    /// Kept apart, since all the others may be waiting for the very rows that recovery would free.
    spare: Mutex<Option<Connection<C>>>,
}

async fn within<T>(timeout: Duration, call: impl Future<Output = T>) -> Option<T> {
    let (mut call, mut timeout) = (pin!(call), Timeout::new(Some(timeout)));
    poll_fn(|cx| match call.as_mut().poll(cx) {
        Poll::Ready(result) => Poll::Ready(Some(result)),
        Poll::Pending => timeout.poll(cx).map(|_| None),
    })
    .await
}

impl<C: Client> Server<C> {
    pub(super) fn new(connect: Connect<C>, max_idle: usize) -> Self {
        let (threads, idle, spare) = Default::default();
        Self { connect, timeout: DEFAULT_TIMEOUT.into(), threads, idle, max_idle, spare }
    }

    fn timeout(&self) -> Duration {
        *self.timeout.lock()
    }

    /// Lets go of the idle connections, since each would most likely cost another timeout. The spare one stays:
    /// the silence may be that of a pool which has run out, and recovery must not have to wait for that.
    fn silence(&self) -> Failure {
        let _dropped_once_unlocked = mem::take(&mut *self.idle.lock());
        Failure::Silence(self.timeout())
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
    pub(super) async fn connect(&self) -> Result<Connection<C>, Failure> {
        if !self.threads.may_connect(self.timeout()) {
            return Err(Failure::Other(
                "new connections get no answer, and it is too soon to try another".into(),
            ));
        }
        let held = within(self.timeout(), (self.connect)(&self.threads)).await;
        let held = held.ok_or_else(|| self.silence());
        let held = held.and_then(|held| held.map_err(|fault| Failure::Other(explain(&*fault))));
        let held = held.inspect_err(|failure| self.note_first(Some(failure)))?;
        Ok(Connection::new(held, &self.threads))
    }

    /// Takes note of whether a new connection was answered. A pooler may accept one, and then say nothing.
    pub(super) fn note_first(&self, failure: Option<&Failure>) {
        match failure {
            Some(Failure::Silence(_)) if C::BLOCKS => self.threads.back_off(),
            _ => self.threads.end_backoff(),
        }
    }

    /// Runs statements that a working server answers at once.
    pub(super) async fn run(&self, connection: &mut Connection<C>, sql: &str) -> Result<Rows, Failure> {
        let answer = within(self.timeout(), C::run(connection, sql)).await;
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
    ) -> Result<Rows, Failure> {
        let mut call = pin!(C::run(connection, sql));
        loop {
            if let Some(answer) = within(self.timeout(), call.as_mut()).await {
                return answer;
            } else if !self.run_aside(is_working).await.is_ok_and(|rows| !rows.is_empty()) {
                // It may have finished just now.
                return within(Duration::ZERO, call).await.unwrap_or_else(|| Err(self.silence()));
            }
        }
    }

    /// Runs statements outside any transaction: on the spare connection, or on a new one if that fails.
    pub(super) async fn run_aside(&self, sql: &str) -> Result<Rows, Failure> {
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
pub(super) fn is_not_prepared(failure: &Failure) -> bool {
    failure.refusal() == Some(&SqlState::UNDEFINED_OBJECT)
}

impl<C: Client> Drop for Server<C> {
    fn drop(&mut self) {
        self.threads.close();
    }
}
