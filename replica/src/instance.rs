//! A running replica, as its handles, transactions and watches share it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use entente_core::runtime::Handle;
use entente_core::{Member, Runner, Storage};
use entente_txn::internal::WallAges;
use entente_txn::{Attempt, Conflict, Error, TransactionId};
use parking_lot::Mutex;

use crate::counter::Unanswered;
use crate::host::{PendingResponse, ReplicaHost};
use crate::protocol::{Cursor, Replication, Request, Response};
use crate::remote::{Answer, Call, Remote};
use crate::state::{Command, Data, Footprint, Standing, Verdict};
use crate::status::Status;

/// Where the calls go.
enum Backend {
    /// To this node's own copy.
    Copy(Runner<Replication, ReplicaHost>),
    /// To a voter's.
    Remote(Arc<Remote>),
}

/// Dropping it stops the replica.
pub(crate) struct Instance {
    pub(crate) me: Member,
    pub(crate) runtime: Handle,
    backend: Backend,
    /// The time in the id of the next transaction.
    next_time: AtomicU64,
    ages: WallAges,
    pub(crate) adds: Unanswered,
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
        Self::with(me, runtime, Backend::Copy(runner), Some(storage))
    }

    pub(crate) fn without_copy(me: Member, runtime: Handle, remote: Remote) -> Self {
        Self::with(me, runtime, Backend::Remote(Arc::new(remote)), None)
    }

    fn with(me: Member, runtime: Handle, backend: Backend, storage: Option<Box<dyn Storage>>) -> Self {
        let (ages, adds) = (WallAges::for_replica(me), Unanswered::default());
        Self { me, runtime, backend, next_time: AtomicU64::new(1), ages, adds, storage: Mutex::new(storage) }
    }

    /// The protocol, if this node keeps a copy.
    pub(crate) fn copy(&self) -> Option<&Runner<Replication, ReplicaHost>> {
        if let Backend::Copy(runner) = &self.backend { Some(runner) } else { None }
    }

    /// The way to a voter's copy, if this node keeps none.
    pub(crate) fn remote(&self) -> Option<&Arc<Remote>> {
        if let Backend::Remote(remote) = &self.backend { Some(remote) } else { None }
    }

    /// Hands the protocol a request, whether or not the future is polled. On a node with no copy it must be a
    /// command, a claim or a watch's.
    pub(crate) fn request(&self, request: Request) -> PendingResponse {
        match (&self.backend, request) {
            (Backend::Copy(runner), request) => runner.turn(|turn| {
                let decides = if let Request::Submit(command) = &request { command.decides() } else { None };
                let (host, after) = turn.host_and_after();
                let (id, response) = host.register(decides, after);
                turn.request((id, request));
                response
            }),
            (Backend::Remote(remote), Request::Submit(command)) => {
                remote.call(Call::Submit(command), None, None)
            }
            (Backend::Remote(remote), Request::Changes(Cursor { after, span, watch, .. })) => {
                remote.call(Call::Watch { after, span }, None, Some(watch))
            }
            (Backend::Remote(remote), Request::Queue(message)) => remote.queue(message),
            (Backend::Remote(_), request) => unreachable!("{request:?} needs a copy"),
        }
    }

    /// What has become of a transaction. Unless it is to be `fresh`, the answer may be old.
    pub(crate) async fn look_up(&self, id: TransactionId, fresh: bool) -> Result<Standing, Error> {
        let Some(remote) = self.remote() else {
            return Ok(if fresh { self.fresh().await? } else { self.stale().await? }.standing(id));
        };
        match remote.call(Call::LookUp { id, fresh }, None, None).await.ok_or(Error::Closed)?? {
            Response::Remote(Answer::Standing(standing)) => Ok(standing),
            _ => Err(Error::Unavailable(format!("a question about {id} got an answer that makes no sense"))),
        }
    }

    /// Fails with a conflict if what a transaction read has changed.
    pub(crate) async fn check_reads(&self, footprint: Arc<Footprint>) -> Result<(), Error> {
        match self.remote() {
            Some(remote) => remote.check_reads(footprint).await,
            None => Ok(self.fresh().await?.conflict(&footprint).map_or(Ok(()), Err)?),
        }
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
        match &self.backend {
            Backend::Copy(runner) => runner.turn(|turn| match turn.host().stopped.clone() {
                Some(error) => Err(error),
                None => turn.protocol().status().ok_or(Error::Closed),
            }),
            Backend::Remote(remote) => remote.status(),
        }
    }

    /// The first attempt of a new transaction, or the one that comes after `last`.
    pub(crate) fn next_attempt(&self, last: Option<Attempt>) -> Attempt {
        let id = TransactionId { time: self.next_time.fetch_add(1, Ordering::Relaxed), origin: self.me };
        last.map_or_else(|| Attempt::new(id).with_age(self.ages.next(&self.runtime)), |last| last.again(id))
    }

    /// A verdict as the result of a commit.
    ///
    /// The store refuses unused ids as too old, if somebody once asked for the outcome of a higher one. Later
    /// transactions then get ids above that.
    pub(crate) fn outcome_of(&self, verdict: Verdict, id: TransactionId) -> Result<(), Error> {
        if let Verdict::Aborted(Some(Conflict::TooOld { time })) | Verdict::Forgotten(time) = verdict {
            self.next_time.fetch_max(time.saturating_add(1), Ordering::Relaxed);
        }
        verdict.into_outcome(id)
    }

    /// Stops at once, without a word to the others.
    pub(crate) fn halt(&self) {
        match &self.backend {
            Backend::Copy(runner) => runner.halt(),
            Backend::Remote(remote) => remote.halt(),
        }
    }

    /// Hands over the lead if this node has it, stops, and lets go of the storage once the log is closed.
    pub(crate) async fn close(&self) {
        match &self.backend {
            Backend::Copy(runner) => {
                // If no successor takes over in time, the others hold an election.
                drop(self.request(Request::Resign).await);
                runner.halt();
                runner.stopped().await;
            }
            Backend::Remote(remote) => {
                remote.halt();
                remote.stopped().await;
            }
        }
        let _closed_once_unlocked = self.storage.lock().take();
    }
}
