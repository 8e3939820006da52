//! Reading and writing on one node's store, from a transaction's caller.
//!
//! A write costs no message of its own. It is kept here until the next read at its node, or the commit.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use entente_core::wait::Answer;
use entente_core::{FencingToken, NodeId};

use super::message::{Failure, Operation, Reply, sendable};
use super::participant::Nesting;
use super::protocol::{Request, SiteWork};
use super::service::Service;
use super::waiting_call::WaitingCall;
use crate::error::Polled;
use crate::kv::fence::fence_key;
use crate::kv::key::Key;
use crate::kv::operations::PollOperations;
use crate::store::branches::StoreSteps;
use crate::{Attempt, Error, KeyRange, Operations, Rows};

/// Writes are sent ahead once this many bytes are waiting.
const FULL: usize = 256 << 10;
/// The rows that a scan asks for at a time: at first, and at most.
const PAGES: (usize, usize) = (256, 8192);

/// What a transaction's caller knows of its branch on one store.
struct RemoteBranch {
    node: NodeId,
    /// The steps that are yet to be sent.
    steps: Vec<Operation>,
    /// About how many bytes those take.
    size: usize,
    /// Whether the store has been sent anything.
    begun: bool,
    /// How deep the branch is nested once it has taken `steps`. It enters a nested transaction only when that
    /// writes here.
    depth: usize,
    /// The least depth of nesting at which it has a write that hasn't been undone.
    wrote: Option<usize>,
}

impl RemoteBranch {
    fn push(&mut self, step: Operation, size: usize) {
        self.size += size + 16;
        self.steps.push(step);
    }

    fn end_nested(&mut self, depth: usize, step: Nesting) {
        if self.depth == depth && depth > 0 {
            self.push(Operation::Nest(step), 0);
            self.depth -= 1;
            if self.wrote == Some(depth) {
                self.wrote = (step == Nesting::Commit).then_some(depth - 1);
            }
        }
    }

    fn into_work(self) -> Option<SiteWork> {
        let work = SiteWork { site: self.node.into(), writes: self.wrote.is_some(), steps: self.steps };
        (self.begun || work.writes).then_some(work)
    }
}

/// A transaction's branches on nodes' stores, as its caller knows them.
pub(super) struct StoreBranches {
    pub(super) service: Arc<Service>,
    pub(super) attempt: Attempt,
    /// How long one call may take.
    pub(super) timeout: Option<Duration>,
    /// How many nested transactions are open.
    pub(super) depth: usize,
    /// The error that has ended the transaction.
    pub(super) failure: Option<Error>,
    branches: Vec<RemoteBranch>,
    pending: Option<PendingCall>,
}

impl StoreBranches {
    pub(super) fn new(service: Arc<Service>, attempt: Attempt) -> Self {
        let (timeout, branches) = (service.store.settings().timeout, Vec::new());
        Self { service, attempt, timeout, depth: 0, failure: None, branches, pending: None }
    }

    /// Fails if the transaction has ended.
    pub(super) fn check(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Commits or aborts the innermost nested transaction, at each store where it wrote.
    pub(super) fn end_nested(&mut self, step: Nesting) {
        self.branches.iter_mut().for_each(|branch| branch.end_nested(self.depth, step));
        self.depth = self.depth.saturating_sub(1);
    }

    /// Takes out the work of each store that has to vote.
    pub(super) fn take_work(&mut self) -> Vec<SiteWork> {
        self.branches.drain(..).filter_map(RemoteBranch::into_work).collect()
    }
}

/// The call that awaits a store's answer. A transaction has at most one.
struct PendingCall {
    node: NodeId,
    answer: Answer<(Reply, u64)>,
    waiting: WaitingCall,
}

/// A [`Transaction`](super::Transaction)'s part on one node's store. Reads and writes come from [`Operations`].
///
/// Writes are sent with the next read at the node, or with the commit, so it is there that one may wait or
/// meet a conflict. [`get_for_update`](Operations::get_for_update) claims a key at once.
pub struct On<'a> {
    txn: &'a mut StoreBranches,
    at: usize,
    /// The scan that is going on: the rows so far, and the next page.
    scan: Option<(Rows, KeyRange)>,
}

impl<'a> On<'a> {
    pub(super) fn new(txn: &'a mut StoreBranches, node: NodeId) -> Self {
        let at = txn.branches.iter().position(|branch| branch.node == node).unwrap_or_else(|| {
            txn.branches.push(RemoteBranch {
                node,
                steps: Vec::new(),
                size: 0,
                begun: false,
                depth: 0,
                wrote: None,
            });
            txn.branches.len() - 1
        });
        let mut on = Self { txn, at, scan: None };
        // If an earlier call was polled and then abandoned, its answer must not be taken for that of the
        // next.
        on.cancel();
        on
    }

    /// Sends the steps that are waiting, followed by `read`, unless a call is already out. Then it polls for
    /// the answer.
    fn poll_call(&mut self, cx: &mut Context<'_>, read: impl FnOnce() -> Option<Operation>) -> Polled<Reply> {
        let txn = &mut *self.txn;
        txn.check()?;
        let (id, branch) = (txn.attempt.id, &mut txn.branches[self.at]);
        let pending = match &mut txn.pending {
            Some(pending) => pending,
            None => {
                let (node, mut steps) = (branch.node, mem::take(&mut branch.steps));
                (branch.size, branch.begun) = (0, true);
                steps.extend(read());
                let answer = txn.service.ask(id, Request::Call { id, node, steps, timeout: txn.timeout });
                let answer = answer.inspect_err(|error| txn.failure = Some(error.clone()))?;
                txn.pending.insert(PendingCall { node, answer, waiting: WaitingCall::default() })
            }
        };
        let Poll::Ready(answer) = Pin::new(&mut pending.answer).poll(cx) else {
            if txn.timeout.is_none() {
                pending.waiting.poll(cx, &txn.service, id);
            }
            return Poll::Pending;
        };
        txn.pending = None;
        txn.service.runner.resumed();
        let error = match answer {
            None => txn.service.why_stopped(),
            Some((Reply::Failed(failure), time)) => {
                txn.service.store.observe(time);
                txn.service.store.explain(failure.into())
            }
            Some((reply, _)) => return Poll::Ready(Ok(reply)),
        };
        Poll::Ready(Err(txn.failure.insert(error).clone()))
    }

    fn mismatch(&mut self) -> Error {
        let failure = Failure::at(self.txn.branches[self.at].node, "its answer doesn't fit the question");
        self.txn.failure.insert(failure.into()).clone()
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, key: Key, claim: bool) -> Polled<Option<Vec<u8>>> {
        Poll::Ready(match ready!(self.poll_call(cx, || Some(Operation::Get { key, claim })))? {
            Reply::Value(value) => Ok(value.map(|value| value.to_vec())),
            _ => Err(self.mismatch()),
        })
    }
}

impl Operations for On<'_> {}

impl PollOperations for On<'_> {
    fn poll_get(&mut self, cx: &mut Context<'_>, table: &str, key: &[u8]) -> Polled<Option<Vec<u8>>> {
        self.poll_read(cx, Key::new(table, key)?, false)
    }

    fn poll_get_for_update(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Polled<Option<Vec<u8>>> {
        self.poll_read(cx, Key::new(table, key)?, true)
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Polled<()> {
        self.txn.check()?;
        let (key, size) = (Key::new(table, key)?, value.map_or(0, <[u8]>::len));
        if self.txn.pending.is_some() || self.txn.branches[self.at].size >= FULL {
            ready!(self.poll_call(cx, || None))?;
        }
        let (value, depth, branch) =
            (value.map(sendable).transpose()?, self.txn.depth, &mut self.txn.branches[self.at]);
        while branch.depth < depth {
            branch.push(Operation::Nest(Nesting::Begin), 0);
            branch.depth += 1;
        }
        branch.wrote.get_or_insert(depth);
        let size = size + key.len();
        branch.push(Operation::Write(key, value), size);
        Poll::Ready(Ok(()))
    }

    fn poll_scan(&mut self, cx: &mut Context<'_>, table: &str, range: &KeyRange) -> Polled<Rows> {
        range.span(table)?;
        let limit = range.limit.unwrap_or(usize::MAX);
        let first = || (Rows::new(), range.clone().limit(limit.min(PAGES.0)));
        let (mut rows, mut page) = self.scan.take().unwrap_or_else(first);
        loop {
            let Poll::Ready(reply) =
                self.poll_call(cx, || Some(Operation::Scan(table.into(), page.clone().into())))?
            else {
                self.scan = Some((rows, page));
                return Poll::Pending;
            };
            let Reply::Rows(found, cut) = reply else { return Poll::Ready(Err(self.mismatch())) };
            rows.extend(found.iter().map(|(key, value)| (key.to_vec(), value.to_vec())));
            match found.last() {
                Some((last, _)) if rows.len() < limit && (cut || page.limit == Some(found.len())) => {
                    let wanted = if cut { found.len() } else { PAGES.1.min(2 * found.len()) };
                    (page.start, page.limit) =
                        ([last, &[0][..]].concat(), Some(wanted.min(limit - rows.len())));
                }
                _ => return Poll::Ready(Ok(rows)),
            }
        }
    }

    /// It counts as a write that no nested transaction undoes, since the store may have to raise its token.
    fn poll_fence(&mut self, _: &mut Context<'_>, name: &str, token: FencingToken) -> Polled<()> {
        self.txn.check()?;
        let (size, branch) = (fence_key(name)?.len(), &mut self.txn.branches[self.at]);
        branch.wrote = Some(0);
        branch.push(Operation::Fence(name.into(), token), size);
        Poll::Ready(Ok(()))
    }

    fn end_with(&mut self, error: Error) {
        self.txn.failure.get_or_insert(error);
    }

    fn cancel(&mut self) {
        self.scan = None;
        if let Some(PendingCall { node, .. }) = self.txn.pending.take() {
            let id = self.txn.attempt.id;
            drop(self.txn.service.ask(id, Request::Call { id, node, steps: Vec::new(), timeout: None }));
        }
    }
}

impl std::fmt::Debug for On<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("On").field(&self.txn.attempt.id).field(&self.txn.branches[self.at].node).finish()
    }
}
