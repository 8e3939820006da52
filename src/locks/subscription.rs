//! Asking the cluster what holders announce.
//!
//! A client subscribes to each election and topic that it observes. A member is told of all without asking, and needs
//! only a round trip to be sure that it is up to date.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use entente_core::WeakRunner;
use entente_core::wait::Answer;
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::{Failure, Request, Ticket};

use super::acquire::refusal;
use crate::error::Error;
use crate::node::Node;
use crate::node::host::{NodeHost, Stack, ask_locks};

/// A subscription or a round trip. It lasts until it is dropped, and doesn't keep its node running.
pub(super) struct Subscription {
    pub(super) runner: WeakRunner<Stack, NodeHost>,
    pub(super) name: Name,
    ticket: Ticket,
    state: State,
}

enum State {
    Asked(Answer<Result<usize, Failure>>),
    Answered(Result<usize, Error>),
}

impl Subscription {
    /// Makes `node` know what is announced for `name`, from its answer on.
    pub(super) fn new(node: &Node, name: Name) -> Self {
        Self::ask(node, name, if node.is_client() { Request::Observe } else { Request::Sync })
    }

    /// Makes a round trip, which gives the number of holders that its topic had once `name` had come.
    pub(super) fn round_trip(node: &Node, name: Name) -> Self {
        Self::ask(node, name, Request::Sync)
    }

    fn ask(node: &Node, name: Name, request: fn(Name, Ticket) -> Request) -> Self {
        let (ticket, state) = node.runner().turn(|turn| {
            let (host, after) = turn.host_and_after();
            let ticket = host.locks.new_ticket();
            if let Some(why) = &host.stopped {
                return (ticket, State::Answered(Err(why.clone())));
            }
            let answer = host.locks.observing.insert(ticket, after);
            ask_locks(turn, request(name.clone(), ticket));
            (ticket, State::Asked(answer))
        });
        Self { runner: node.runner().downgrade(), name, ticket, state }
    }

    /// Ready once it has been answered or refused, or the node has stopped.
    pub(super) fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize, Error>> {
        let answer = match &mut self.state {
            State::Answered(result) => return Poll::Ready(result.clone()),
            State::Asked(answer) => ready!(Pin::new(answer).poll(cx)),
        };
        let result = answer.ok_or(None).and_then(|answer| answer.map_err(Some)).map_err(|failure| {
            let explained = self.runner.turn(|turn| match failure {
                Some(failure) => refusal(turn.protocol(), self.name.to_string(), failure),
                None => turn.host().stopped.clone(),
            });
            explained.flatten().unwrap_or(Error::ShutDown)
        });
        self.state = State::Answered(result.clone());
        if result.is_err() {
            // Otherwise a client would go on asking for a session on its behalf.
            self.end();
        }
        Poll::Ready(result)
    }

    fn end(&self) {
        self.runner.turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.locks.observing.cancel(&self.ticket, after);
            ask_locks(turn, Request::Unobserve(self.name.clone(), self.ticket));
        });
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // First, so that dropping the reply has nobody to wake.
        self.state = State::Answered(Ok(0));
        self.end();
    }
}
