//! The user's rules, which every commit must keep.

use std::task::{Context, Poll, Waker};

use entente_core::FencingToken;

use crate::error::Polled;
use crate::kv::key::{Key, Span};
use crate::kv::operations::PollOperations;
use crate::store::branch::Branch;
use crate::{Error, KeyRange, Operations, Rows};

/// Why a constraint refuses a commit. Any error, and any string, converts into one.
pub type Violation = Box<dyn std::error::Error + Send + Sync>;

type Rule = dyn Fn(&mut Check<'_>) -> Result<(), Violation> + Send + Sync;

pub(crate) struct Constraint {
    pub(crate) name: String,
    pub(crate) table: Result<Span, Error>,
    pub(crate) rule: Box<Rule>,
}

/// What a [constraint](crate::Builder::constraint) sees: the store as the commit would leave it.
///
/// Its reads, through [`Operations`], are part of the transaction, so a rule over several keys holds
/// whatever runs beside it. It can't write. A read that would have to wait fails instead; the rule
/// should pass that error on, and is run again later.
#[derive(Debug)]
pub struct Check<'a> {
    branch: &'a mut Branch,
    table: &'a Span,
    waker: &'a Waker,
    postponed: bool,
}

impl Check<'_> {
    /// The keys of the constraint's table that the transaction wrote, in order, each with its new
    /// value, or `None` if it is deleted. [`Table::written`](crate::Table::written) gives them with types.
    pub fn written(&self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let writes = self.branch.writes.set.range(self.table.clone());
        writes.map(|(key, value)| (key.own().to_vec(), value.as_deref().map(<[u8]>::to_vec))).collect()
    }

    /// The value of a key before the transaction.
    pub fn before(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>, Error> {
        let key = Key::new(table, key.as_ref())?;
        self.at_once(|branch, cx| branch.poll_committed(cx, &key, false))
    }

    pub(crate) fn is_on(&self, table: &str) -> bool {
        self.table.start.table() == table.as_bytes()
    }

    fn at_once<T>(
        &mut self,
        read: impl FnOnce(&mut Branch, &mut Context<'_>) -> Polled<T>,
    ) -> Result<T, Error> {
        if !self.postponed
            && let Poll::Ready(result) = read(self.branch, &mut Context::from_waker(self.waker))
        {
            return result;
        }
        self.postponed = true;
        Err(Error::invalid("the constraint must wait for another transaction, and will be run again"))
    }
}

impl Operations for Check<'_> {}

impl PollOperations for Check<'_> {
    fn poll_get(&mut self, _: &mut Context<'_>, table: &str, key: &[u8]) -> Polled<Option<Vec<u8>>> {
        Poll::Ready(self.at_once(|branch, cx| branch.poll_get(cx, table, key)))
    }

    fn poll_write(&mut self, _: &mut Context<'_>, _: &str, _: &[u8], _: Option<&[u8]>) -> Polled<()> {
        Poll::Ready(Err(Error::invalid("a constraint can't write")))
    }

    fn poll_scan(&mut self, _: &mut Context<'_>, table: &str, range: &KeyRange) -> Polled<Rows> {
        Poll::Ready(self.at_once(|branch, cx| branch.poll_scan(cx, table, range)))
    }

    fn poll_fence(&mut self, _: &mut Context<'_>, _: &str, _: FencingToken) -> Polled<()> {
        Poll::Ready(Err(Error::invalid("a constraint can't set a fence")))
    }

    fn end_with(&mut self, error: Error) {
        self.branch.end_with(error);
    }

    fn cancel(&mut self) {}
}

/// Runs the constraints on the tables that `branch` wrote.
#[inline]
pub(crate) fn poll_all(branch: &mut Branch, cx: &Context<'_>) -> Polled<()> {
    if branch.store.constraints().is_empty() {
        return Poll::Ready(Ok(()));
    }
    for Constraint { name, table, rule } in branch.store.clone().constraints() {
        let table = table.as_ref().map_err(Error::clone)?;
        if branch.writes.set.range(table.clone()).next().is_none() {
            continue;
        }
        let mut check = Check { branch, table, waker: cx.waker(), postponed: false };
        let verdict = rule(&mut check);
        if check.postponed {
            return Poll::Pending;
        } else if let Some(error) = branch.failure() {
            return Poll::Ready(Err(error.clone()));
        }
        verdict.map_err(|reason| Error::Violated { constraint: name.clone(), reason: reason.to_string() })?;
    }
    Poll::Ready(Ok(()))
}
