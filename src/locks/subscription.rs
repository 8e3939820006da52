//! A client's request to be told who holds a named election. Members are told of all without asking.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use entente_core::WeakRunner;
use entente_core::wait::Answer;
use entente_election::views::Request as ViewRequest;
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::{Failure, Request, Ticket};

use super::acquire::refusal;
use super::detector;
use crate::error::Error;
use crate::node::Node;
use crate::node::host::{NodeHost, Stack};

/// It lasts until it is dropped, and doesn't keep its node running.
pub(super) struct Subscription {
    runner: WeakRunner<Stack, NodeHost>,
    name: Name,
    ticket: Ticket,
    state: State,
}

enum State {
    Asked(Answer<Result<(), Failure>>),
    Answered(Result<(), Error>),
}

impl Subscription {
    /// Subscribes to `name`, if `node` is a client that is running.
    pub(super) fn new(node: &Node, name: Name) -> Option<Self> {
        let (ticket, answer) = node.is_client().then(|| {
            node.runner().turn(|turn| {
                let (host, after) = turn.host_and_after();
                let ticket = host.stopped.is_none().then(|| host.locks.new_ticket())?;
                let answer = host.locks.observing.insert(ticket, after);
                turn.request(ViewRequest::Service(detector::Request::Locks(Request::Observe(
                    name.clone(),
                    ticket,
                ))));
                Some((ticket, answer))
            })
        })??;
        Some(Self { runner: node.runner().downgrade(), name, ticket, state: State::Asked(answer) })
    }

    /// Ready once the node knows who holds the name, or has stopped, or has been refused.
    pub(super) fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let failure = match &mut self.state {
            State::Answered(result) => return Poll::Ready(result.clone()),
            State::Asked(answer) => ready!(Pin::new(answer).poll(cx)).and_then(Result::err),
        };
        let explain =
            |failure| self.runner.turn(|turn| refusal(turn.protocol(), self.name.to_string(), failure))?;
        let result = failure.and_then(explain).map_or(Ok(()), Err);
        self.state = State::Answered(result.clone());
        if result.is_err() {
            // Otherwise the client would go on asking for a session on its behalf.
            self.end();
        }
        Poll::Ready(result)
    }

    fn end(&self) {
        self.runner.turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.locks.observing.cancel(&self.ticket, after);
            let request = Request::Unobserve(self.name.clone(), self.ticket);
            turn.request(ViewRequest::Service(detector::Request::Locks(request)));
        });
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // First, so that dropping the reply has nobody to wake.
        self.state = State::Answered(Ok(()));
        self.end();
    }
}
