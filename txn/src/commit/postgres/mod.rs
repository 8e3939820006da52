//! PostgreSQL as a participant, through `PREPARE TRANSACTION`.
//!
//! [`Postgres`] is for blocking code and [`AsyncPostgres`] for tokio. Each gets its connections from a
//! function of yours, so TLS, credentials and pooling are as you have them. The server needs
//! `max_prepared_transactions` of at least the number of commits that run at once.
//!
//! Work on several databases is **atomic, and not serializable**: each keeps its own isolation level, and a
//! reader of two may see a commit in one before the other. No server sees a deadlock that spans two, so
//! use them in one order, or set `lock_timeout`.
//!
//! A prepared transaction is called `entente:ID:NAME`. Recovery resolves only those whose id is from this
//! coordinator's own log, or from the replicated store's log of decisions. If one is gone when its
//! decision comes, the server is asked what became of it, and the wrong ending is reported as a
//! [`HeuristicOutcome`](super::HeuristicOutcome).
//!
//! What a transaction changes with `SET` ends with it, and every wait of the participant's own has a
//! [timeout](Postgres::timeout).

mod connection;
mod database;
mod error;
mod local_id;
mod pool;
mod server;
mod session;
mod settings;
mod threads;

use std::fmt;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use entente_core::wait::block_on;
pub use {::postgres as driver, tokio_postgres as async_driver};

use self::connection::ClientGuard;
use self::database::Database;
use self::server::Connect;
use super::{Fault, Participant, Transaction};
use crate::{Error, TransactionId, Vote};

/// How many connections of its own making a participant keeps while they aren't in use.
const IDLE: usize = 16;

/// One database, for blocking code. Register a clone with the [builder](super::Builder::participant).
///
/// ```no_run
/// use entente_txn::commit::postgres::driver::{Client, NoTls};
/// use entente_txn::commit::{Coordinator, Fault, postgres::Postgres};
///
/// let orders = Postgres::new("orders", || Client::connect("host=db1 user=shop", NoTls))?;
/// let stock = Postgres::new("stock", || Client::connect("host=db2 user=shop", NoTls))?;
/// let storage = entente_io::FileStorage::open("state")?;
/// let coordinator = Coordinator::builder().participant(orders.clone()).participant(stock.clone()).open(storage)?;
/// coordinator.transact(|txn| {
///     orders.on(txn)?.execute("INSERT INTO orders (item) VALUES ($1)", &[&"lamp"])?;
///     stock.on(txn)?.execute("UPDATE stock SET count = count - 1 WHERE item = $1", &[&"lamp"])?;
///     Ok(())
/// })?;
/// # Ok::<(), Fault>(())
/// ```
#[derive(Clone)]
pub struct Postgres(Arc<Database<driver::Client>>);

impl Postgres {
    /// `name` is 1 to 64 letters, digits, `_`, `-` and `.`. It must lead to the same database at every start,
    /// as the same role, since only that role can finish what it prepared. Connections are used again.
    pub fn new<E: Into<Fault>>(
        name: &str,
        connect: impl Fn() -> Result<driver::Client, E> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Self::with(name, IDLE, move || connect().map(Box::new))
    }

    /// Like [`new`](Self::new), on connections from your pool. Each goes back when its transaction has
    /// ended, and one is kept for recovery.
    pub fn pooled<C: DerefMut<Target = driver::Client> + Send + 'static, E: Into<Fault>>(
        name: &str,
        get: impl Fn() -> Result<C, E> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Self::with(name, 0, get)
    }

    fn with<C: DerefMut<Target = driver::Client> + Send + 'static, E: Into<Fault>>(
        name: &str,
        idle: usize,
        get: impl Fn() -> Result<C, E> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let get = Arc::new(get);
        let connect: Connect<_> = Box::new(move |threads| {
            let get = get.clone();
            let call =
                threads.run(move || get().map(|it| Box::new(it) as ClientGuard<_>).map_err(Into::into));
            Box::pin(async { call.await.ok_or("the function that connects has panicked")? })
        });
        Database::new(name, idle, connect).map(Self)
    }

    /// The connection that `txn` has to this database, after a `BEGIN`. Leave `COMMIT` and `ROLLBACK` to `txn`.
    ///
    /// A statement that fails dooms the transaction, unless it was in a [nested](Transaction::nested) one that
    /// is then aborted.
    pub fn on<'a>(&self, txn: &'a mut Transaction) -> Result<&'a mut driver::Client, Error> {
        block_on(self.0.join(txn))
    }
}

/// One database, for a tokio service. It is used like [`Postgres`], with the futures of a [`Transaction`].
#[derive(Clone)]
pub struct AsyncPostgres(Arc<Database<async_driver::Client>>);

impl AsyncPostgres {
    /// Like [`Postgres::new`]. Call it within a runtime, on which `connect` will be run. That has to spawn the
    /// connection's task, as ever with this driver.
    pub fn new<E: Into<Fault>, F: Future<Output = Result<async_driver::Client, E>> + Send + 'static>(
        name: &str,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Self::with(name, IDLE, move || {
            let connecting = connect();
            async { connecting.await.map(Box::new) }
        })
    }

    /// Like [`Postgres::pooled`]. Call it within a runtime, on which `get` will be run.
    pub fn pooled<C, E, F>(name: &str, get: impl Fn() -> F + Send + Sync + 'static) -> Result<Self, Error>
    where
        C: DerefMut<Target = async_driver::Client> + Send + 'static,
        E: Into<Fault>,
        F: Future<Output = Result<C, E>> + Send + 'static,
    {
        Self::with(name, 0, get)
    }

    fn with<C, E, F>(
        name: &str,
        idle: usize,
        get: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self, Error>
    where
        C: DerefMut<Target = async_driver::Client> + Send + 'static,
        E: Into<Fault>,
        F: Future<Output = Result<C, E>> + Send + 'static,
    {
        let runtime = tokio::runtime::Handle::try_current();
        let runtime =
            runtime.map_err(|_| Error::invalid("an AsyncPostgres must be made within a tokio runtime"))?;
        let get = Arc::new(get);
        let connect: Connect<_> = Box::new(move |_| {
            let (get, home) = (get.clone(), runtime.clone());
            let task = runtime.spawn(async move {
                let connection = get().await.map_err(Into::into)?;
                Ok::<ClientGuard<_>, Fault>(Box::new(Homed(Some(connection), home)))
            });
            let abort = AbortOnDrop(task.abort_handle());
            Box::pin(async {
                let _abort = abort;
                task.await?
            })
        });
        Database::new(name, idle, connect).map(Self)
    }

    /// Like [`Postgres::on`].
    pub async fn on<'a>(&self, txn: &'a mut Transaction) -> Result<&'a mut async_driver::Client, Error> {
        self.0.join(txn).await
    }
}

/// Stops a task that nobody waits for any more.
struct AbortOnDrop(tokio::task::AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A connection that is dropped within its runtime, as a pool may need it to be.
struct Homed<C>(Option<C>, tokio::runtime::Handle);

impl<C: DerefMut> std::ops::Deref for Homed<C> {
    type Target = C::Target;

    fn deref(&self) -> &C::Target {
        self.0.as_ref().expect("it is there until it is dropped")
    }
}

impl<C: DerefMut> DerefMut for Homed<C> {
    fn deref_mut(&mut self) -> &mut C::Target {
        self.0.as_mut().expect("it is there until it is dropped")
    }
}

impl<C> Drop for Homed<C> {
    fn drop(&mut self) {
        let _entered = self.1.enter();
        self.0 = None;
    }
}

macro_rules! participants {
    ($($name:ident),*) => {$(
        impl $name {
            /// How long it waits for a connection, and for the answer to each statement of its own: 10 seconds
            /// unless set, and from 10 ms to an hour. It then gives up on that connection, and recovery goes on
            /// with another. It waits longer for a `PREPARE TRANSACTION` that the server is seen to be working on.
            ///
            /// Your own statements go straight to the driver, and aren't bounded by this.
            #[must_use]
            pub fn timeout(self, timeout: Duration) -> Self {
                *self.0.server.timeout.lock() = timeout.clamp(Duration::from_millis(10), Duration::from_secs(3600));
                self
            }

            /// Names a custom setting, such as `app.tenant`, that your connections make with `SET` and are to keep.
            /// Call it before the first transaction.
            ///
            /// Settings are reset after each transaction, and the connection's own are then made again. But
            /// PostgreSQL can't list custom ones. They need no naming if a function, policy, view or column
            /// default of the database reads them, or if they come from the connection string or from `ALTER ROLE`.
            #[must_use]
            pub fn keep_setting(self, name: &str) -> Self {
                self.0.custom_settings.lock().insert(name.to_owned());
                self
            }
        }

        impl Participant for $name {
            fn name(&self) -> &str {
                &self.0.name
            }

            async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
                self.0.prepare(id).await.map(|()| Vote::Prepared)
            }

            async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
                self.0.decide(id, true, None).await
            }

            fn local_id(&self, id: TransactionId) -> Option<String> {
                self.0.local_id(id)
            }

            async fn commit_checked(&self, id: TransactionId, local_id: &str) -> Result<(), Fault> {
                self.0.decide(id, true, Some(local_id)).await
            }

            async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
                self.0.decide(id, false, None).await
            }

            async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
                self.0.prepared().await
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.0.name).finish()
            }
        }
    )*};
}

participants!(Postgres, AsyncPostgres);
