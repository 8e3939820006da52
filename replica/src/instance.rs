//! A running replica, as its handles, transactions and watches share it.

use std::sync::atomic::{AtomicU64, Ordering};

use entente_core::runtime::Handle;
use entente_core::{Member, Runner, Storage};
use entente_txn::{Attempt, Error, TransactionId};
use parking_lot::Mutex;

use crate::host::{PendingResponse, ReplicaHost};
use crate::protocol::{Replication, Request, Response};
use crate::state::{Command, Data, Verdict};
use crate::status::Status;

/// Dropping it stops the replica.
pub(crate) struct Instance {
    pub(crate) me: Member,
    pub(crate) runtime: Handle,
    pub(crate) runner: Runner<Replication, ReplicaHost>,
    /// The time in the id of the next transaction.
    next_time: AtomicU64,
    /// It is kept open, and so locked against other processes, until the log is closed.
    storage: Mutex<Option<Box<dyn Storage>>>,
}

/// The data in the response to a read.
pub(crate) fn data_of(response: Option<Result<Response, Error>>) -> Result<Data, Error> {
    match response.ok_or(Error::Closed)?? {
        Response::Data(data) => Ok(data),
        _ => unreachable!("a read is answered with data"),
    }
}

impl Instance {
    pub(crate) fn new(
        runner: Runner<Replication, ReplicaHost>,
        runtime: Handle,
        storage: impl Storage,
    ) -> Self {
        let (me, storage) = (runner.turn(|turn| turn.me()), Box::new(storage));
        Self { me, runtime, runner, next_time: AtomicU64::new(1), storage: Mutex::new(Some(storage)) }
    }

    /// Hands the protocol a request, whether or not the future is polled.
    pub(crate) fn request(&self, request: Request) -> PendingResponse {
        self.runner.turn(|turn| {
            let (host, after) = turn.host_and_after();
            let (id, response) = host.register(&request, after);
            turn.request((id, request));
            response
        })
    }

    /// The data, with every commit that has been acknowledged anywhere.
    pub(crate) async fn fresh(&self) -> Result<Data, Error> {
        data_of(self.request(Request::Fresh).await)
    }

    /// The data as this node has it.
    pub(crate) async fn stale(&self) -> Result<Data, Error> {
        data_of(self.request(Request::Stale).await)
    }

    /// Sends a command through the log, whether or not the future is polled.
    pub(crate) fn submit(&self, command: Command) -> impl Future<Output = Result<Verdict, Error>> + use<> {
        let response = self.request(Request::Submit(command));
        async {
            match response.await.ok_or(Error::Closed)?? {
                Response::Verdict(verdict) => Ok(verdict),
                _ => unreachable!("a command is answered with a verdict"),
            }
        }
    }

    pub(crate) fn status(&self) -> Result<Status, Error> {
        self.runner.turn(|turn| match turn.host().stopped.clone() {
            Some(error) => Err(error),
            None => turn.protocol().status().ok_or(Error::Closed),
        })
    }

    /// The first attempt of a new transaction, or the one that comes after `last`.
    pub(crate) fn next_attempt(&self, last: Option<Attempt>) -> Attempt {
        let id = TransactionId { time: self.next_time.fetch_add(1, Ordering::Relaxed), origin: self.me };
        last.map_or(Attempt::new(id), |last| last.again(id))
    }

    /// Gives later transactions ids above `time`. The store refuses those up to it as too old, which happens to
    /// unused ids if somebody once asked for the outcome of a higher one.
    pub(crate) fn skip_ids_up_to(&self, time: u64) {
        self.next_time.fetch_max(time.saturating_add(1), Ordering::Relaxed);
    }

    /// Hands over the lead if this node has it, stops, and lets go of the storage once the log is closed.
    pub(crate) async fn close(&self) {
        // If no successor takes over in time, the others hold an election.
        drop(self.request(Request::Resign).await);
        self.runner.halt();
        self.runner.stopped().await;
        let _closed_once_unlocked = self.storage.lock().take();
    }
}
