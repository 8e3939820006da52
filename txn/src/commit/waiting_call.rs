//! A caller that waits for a transaction's answer from inside other transactions.

use std::task::Context;

use super::deadlocks::{Link, Vertex};
use super::protocol::Request;
use super::service::Service;
use crate::TransactionId;
use crate::kv::enclosing::NestingCheck;

/// Shows edge chasing that the enclosing transactions wait for this one, until it is dropped.
#[derive(Default)]
pub(super) struct WaitingCall {
    check: NestingCheck,
    links: Vec<Link>,
}

impl WaitingCall {
    /// Call it whenever the call is left waiting.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, service: &Service, id: TransactionId) {
        for outer in self.check.poll(cx, &service.runtime, id).into_iter().map(Vertex::Transaction) {
            if !self.links.iter().any(|link| link.is_from(&outer)) {
                self.links.push(service.bridge.callers.link(outer.clone(), id));
            }
            service.runner.request(Request::Probe(outer));
        }
    }
}
