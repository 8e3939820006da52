//! Where callers wait for the protocol's answers.

use std::collections::BTreeMap;

use entente_core::wait::{self, After, Reply};
use entente_core::{Host, Runner, StorageError};
use entente_txn::{Error, TransactionId};

use crate::protocol::{Answer, Ask, Event, Replication, Ticket};

pub(crate) type Pending = wait::Answer<Result<Answer, Error>>;
type Caller = Reply<Result<Answer, Error>>;

/// The way to a running protocol: under threads, or in the simulator.
pub(crate) trait Port: Send + Sync {
    fn ask(&self, ask: Ask) -> Pending;

    fn stop(&self);
}

#[derive(Default)]
pub(crate) struct Desk {
    tickets: Ticket,
    /// Each with the transaction that its request may decide.
    waiting: BTreeMap<Ticket, (Caller, Option<TransactionId>)>,
    pub(crate) stopped: Option<Error>,
}

impl Desk {
    /// Gives the request to pass on, unless the answer is already there.
    pub(crate) fn admit(&mut self, ask: Ask, after: &mut After) -> (Option<(Ticket, Ask)>, Pending) {
        let (reply, pending) = wait::oneshot();
        if let Some(error) = &self.stopped {
            drop(reply.send(Err(error.clone()), after));
            return (None, pending);
        }
        self.tickets += 1;
        let decides = if let Ask::Submit(command) = &ask { command.decides() } else { None };
        self.waiting.insert(self.tickets, (reply, decides));
        (Some((self.tickets, ask)), pending)
    }

    fn close(&mut self, error: Error, after: &mut After) {
        let error = self.stopped.get_or_insert(error);
        for (reply, decides) in std::mem::take(&mut self.waiting).into_values() {
            let unknown = decides.map(|id| Error::Unknown { id, cause: error.to_string() });
            drop(reply.send(Err(unknown.unwrap_or_else(|| error.clone())), after));
        }
    }
}

impl Host<Replication> for Desk {
    fn on_event(&mut self, event: Event, after: &mut After) {
        match event {
            Event::Answer(ticket, answer) => {
                if let Some((reply, _)) = self.waiting.remove(&ticket) {
                    drop(reply.send(answer, after));
                }
            }
            Event::Failed(reason) => {
                self.close(Error::Unavailable(format!("this replica has stopped: {reason}")), after);
            }
        }
    }

    fn on_stop(&mut self, failure: Option<&StorageError>, after: &mut After) {
        self.close(failure.map_or(Error::Closed, |failure| failure.clone().into()), after);
    }
}

impl Port for Runner<Replication, Desk> {
    fn ask(&self, ask: Ask) -> Pending {
        self.turn(|turn| {
            let (desk, after) = turn.host_and_after();
            let (request, pending) = desk.admit(ask, after);
            request.into_iter().for_each(|request| turn.request(request));
            pending
        })
    }

    fn stop(&self) {
        Runner::stop(self);
    }
}
