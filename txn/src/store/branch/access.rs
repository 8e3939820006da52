//! A branch's reads and writes.

use std::task::{Context, Poll, ready};

use entente_core::FencingToken;

use super::{Branch, BranchState};
use crate::error::Polled;
use crate::kv::bytes::Bytes;
use crate::kv::fence::{fence_key, pass_fence};
use crate::kv::key::{Key, Span};
use crate::kv::operations::PollOperations;
use crate::limits::{self, MAX_VALUE};
use crate::store::engine::{Engine, overlay};
use crate::{Concurrency, Error, FENCES, KeyRange, Operations, Rows};

/// A scan reads at most this many rows each time that it takes the engine's mutex.
const SCAN_STRIDE: usize = 512;

impl Branch {
    /// Reads the committed value, ignoring the branch's own writes. With `claim`, it first gets the right to
    /// write the key.
    pub(crate) fn poll_committed(
        &mut self,
        cx: &Context<'_>,
        key: &Key,
        claim: bool,
    ) -> Polled<Option<Vec<u8>>> {
        let read = if claim { Engine::read_for_update } else { Engine::read };
        let value = ready!(self.step(cx, |engine, slot, _| read(engine, slot, key)))?;
        if claim
            && self.store.concurrency() == Concurrency::Locking
            && self.claimed.len() < self.claimed.capacity()
        {
            self.claimed.push(key.clone());
        }
        Poll::Ready(Ok(value.map(|value| value.to_vec())))
    }

    fn poll_read(
        &mut self,
        cx: &Context<'_>,
        table: &str,
        key: &[u8],
        claim: bool,
    ) -> Polled<Option<Vec<u8>>> {
        self.slot()?;
        let key = Key::new(table, key)?;
        match self.writes.set.get(&key) {
            Some(own) => Poll::Ready(Ok(own.as_deref().map(<[u8]>::to_vec))),
            None => self.poll_committed(cx, &key, claim),
        }
    }

    fn poll_pieces(&mut self, cx: &Context<'_>, mut span: Span, limit: usize) -> Polled<Rows> {
        let mut rows = Rows::new();
        // A scan that has to wait begins again, so a long one does its waiting first.
        if limit > SCAN_STRIDE && span.start < span.end {
            ready!(self.step(cx, |engine, slot, _| engine.begin_scan(slot, &span)))?;
        }
        while span.start < span.end && rows.len() < limit {
            let wanted = limit - rows.len();
            let (found, end) =
                ready!(self.step(cx, |engine, slot, _| engine.scan(slot, &span, wanted.min(SCAN_STRIDE))))?;
            // The branch's own writes after its first `wanted` puts would fall beyond the limit, so they
            // aren't merged.
            let own =
                self.writes.set.range(&span.start..&end).map(|(key, value)| (key.clone(), value.clone()));
            let mut puts = 0;
            let own = own.take_while(|(_, value)| {
                puts += usize::from(value.is_some());
                puts <= wanted
            });
            let merged = overlay(found, own).into_iter().take(wanted);
            rows.extend(merged.map(|(key, value)| (key.own().to_vec(), value.to_vec())));
            span.start = end;
        }
        Poll::Ready(Ok(rows))
    }

    /// Checks each fence against the store's highest token, and raises that.
    ///
    /// An equal token is written all the same where a read would not keep a higher one out: under timestamp ordering,
    /// which reads old versions, and in a branch that `prepares` with no other write, which would hold nothing.
    #[inline]
    pub(super) fn poll_fences(&mut self, cx: &mut Context<'_>, prepares: bool) -> Polled<()> {
        while let Some((name, token)) = self.fences.last().cloned() {
            let must_write =
                self.store.concurrency() == Concurrency::Timestamp || (prepares && !self.has_writes());
            let key = fence_key(&name)?;
            let stored = ready!(self.poll_read(cx, FENCES.name(), key.own(), must_write))?;
            let row = pass_fence(&name, token, stored.as_deref())?;
            if must_write || stored.as_deref() != Some(&row) {
                ready!(self.poll_write(cx, FENCES.name(), key.own(), Some(&row)))?;
            }
            self.fences.pop();
        }
        Poll::Ready(Ok(()))
    }

    fn check_writable(&self) -> Result<(), Error> {
        match self.store.settings().diskless {
            _ if self.read_only => Err(Error::invalid("a read-only transaction can't write")),
            Some(node) => Err(Error::Invalid(format!(
                "node {node} has no disk, so its store takes no writes; give it storage, or use another node's store"
            ))),
            None => Ok(()),
        }
    }
}

impl Operations for Branch {}

impl PollOperations for Branch {
    fn poll_get(&mut self, cx: &mut Context<'_>, table: &str, key: &[u8]) -> Polled<Option<Vec<u8>>> {
        self.poll_read(cx, table, key, false)
    }

    fn poll_get_for_update(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Polled<Option<Vec<u8>>> {
        self.check_writable()?;
        self.poll_read(cx, table, key, true)
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Polled<()> {
        self.slot()?;
        self.check_writable()?;
        limits::check("the value's length", value.map_or(0, <[u8]>::len), MAX_VALUE)?;
        let (key, value) = (Key::new(table, key)?, value.map(Bytes::from));
        self.writes.check_room(&key, &value)?;
        if self.store.concurrency() != Concurrency::Optimistic
            && (self.waiting || !self.claimed.contains(&key))
        {
            ready!(self.step(cx, |engine, slot, _| engine.write(slot, &key)))?;
        }
        self.writes.write(key, value);
        Poll::Ready(Ok(()))
    }

    fn poll_scan(&mut self, cx: &mut Context<'_>, table: &str, range: &KeyRange) -> Polled<Rows> {
        let (slot, scan) = (self.slot()?, (range.span(table)?, range.limit.unwrap_or(usize::MAX)));
        // To ask for its first piece again would cost it its place in the queue for a later one.
        if self.waiting && self.waiting_scan.as_deref() == Some(&scan) && self.park(cx, slot) {
            return Poll::Pending;
        }
        let rows = self.poll_pieces(cx, scan.0.clone(), scan.1);
        self.waiting_scan = rows.is_pending().then(|| Box::new(scan));
        rows
    }

    fn poll_fence(&mut self, _: &mut Context<'_>, name: &str, token: FencingToken) -> Polled<()> {
        self.slot().and_then(|_| self.check_writable())?;
        self.fences.push((name.into(), token));
        Poll::Ready(Ok(()))
    }

    fn end_with(&mut self, error: Error) {
        self.fail(error);
    }

    fn cancel(&mut self) {
        if let (BranchState::Open(slot), true) = (&self.state, std::mem::take(&mut self.waiting)) {
            self.store.with(|engine| engine.cancel(*slot));
        }
    }
}
