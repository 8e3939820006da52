//! The host of the protocol: it keeps the callers that wait, and acts on the protocol's events.

use std::sync::Arc;

use entente_core::runtime::{Failure, Handle, Pending, TaskKind};
use entente_core::wait::{self, After, Watch};
use entente_core::{Host, Protocol, StorageError};
use entente_txn::{Error, TransactionId};

use crate::protocol::{Event, Progress, RequestId, Response};

/// The future of a request's response. It gives `None` if the host was dropped.
pub(crate) type PendingResponse = wait::Answer<Result<Response, Error>>;

pub(crate) struct ReplicaHost {
    runtime: Handle,
    /// How many requests there have been.
    requests: u64,
    pending: Pending<RequestId, Result<Response, Error>>,
    pub(crate) progress: Arc<Watch<Progress>>,
    /// Once the replica has stopped: the error that every later request gets.
    pub(crate) stopped: Option<Error>,
}

impl ReplicaHost {
    pub(crate) fn new(runtime: Handle) -> Self {
        let progress = Arc::new(Watch::new(Progress::default()));
        Self { runtime, requests: 0, pending: Pending::default(), progress, stopped: None }
    }

    /// Gives a request its id and the future of its response. If the replica has stopped, that is ready at once.
    pub(crate) fn register(
        &mut self,
        decides: Option<TransactionId>,
        after: &mut After,
    ) -> (RequestId, PendingResponse) {
        self.requests += 1;
        let id = RequestId { number: self.requests, decides, proxy: None };
        let response = self.pending.insert(id, after);
        if let Some(error) = &self.stopped {
            self.pending.answer(&id, Err(error.clone()), after);
        }
        (id, response)
    }

    /// Fails every request, present and future. A commit that is under way may still take effect.
    fn stop(&mut self, error: Error, after: &mut After) {
        let error = self.stopped.get_or_insert(error);
        let fail = |request: RequestId| {
            let unknown = request.decides.map(|id| Error::Unknown { id, cause: error.to_string() });
            Err(unknown.unwrap_or_else(|| error.clone()))
        };
        self.pending.answer_all(fail, after);
        let last = self.progress.get();
        if last.available || last.caught_up {
            self.progress.set(Progress { available: false, caught_up: false, ..last }, after);
        }
    }
}

impl<P: Protocol<Event = Event>> Host<P> for ReplicaHost {
    fn on_event(&mut self, event: Event, after: &mut After) {
        match event {
            Event::Response(id, response) => drop(self.pending.answer(&id, response, after)),
            Event::Progress(progress) => self.progress.set(progress, after),
            Event::Garbage(garbage) => {
                // If no task can be started, the garbage is dropped by this thread, once it has unlocked.
                let (runtime, kind) = (self.runtime.clone(), TaskKind::Dedicated("replica-free".into()));
                after.run(move || drop(runtime.spawn(kind, async { drop(garbage) })));
            }
            Event::Failed(reason) => {
                self.stop(Error::Unavailable(format!("this replica has stopped: {reason}")), after);
                let failure = Failure::Other(format!("the replicated store has stopped: {reason}"));
                let runtime = self.runtime.clone();
                after.run(move || runtime.fail(failure));
            }
        }
    }

    fn on_stop(&mut self, failure: Option<&StorageError>, after: &mut After) {
        self.stop(why_stopped(failure, &self.runtime), after);
    }
}

/// The error of a replica that is being stopped. If another part of the node has failed, that is the reason.
pub(crate) fn why_stopped(failure: Option<&StorageError>, runtime: &Handle) -> Error {
    match failure.cloned().map(Failure::Storage).or_else(|| runtime.failure()) {
        None => Error::Closed,
        Some(Failure::Storage(error)) => error.into(),
        Some(failure) => Error::Unavailable(format!("this replica has stopped: {failure}")),
    }
}
