//! A transaction on the replicated store.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use entente_core::FencingToken;
use entente_core::internal::measure::Stopwatch;
use entente_core::wait::block_on;
use entente_txn::internal::{
    Bytes, Caller, Key, PollOperations, Retryable, Span, Writes, fence_key, nested, pass_fence,
    record_commit, span_of,
};
use entente_txn::{Attempt, Conflict, Error, FENCES, KeyRange, Nested, Operations, Rows, TransactionId};
use futures_util::FutureExt;

use crate::host::PendingResponse;
use crate::instance::{Instance, data_of};
use crate::limits::{MAX_TRANSACTION, encoded_size};
use crate::protocol::Request;
use crate::queue::Turns;
use crate::remote::Reader;
use crate::state::{Command, Data, Footprint, Reads, Row, Verdict, first_in};

type Polled<T> = Poll<Result<T, Error>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    ReadWrite,
    /// A branch of a distributed transaction. It waits only briefly for a prepared writer, and then aborts:
    /// that writer may be waiting for this transaction's locks elsewhere, a deadlock that this store can't see.
    Part,
    ReadOnly,
    /// It reads this node's copy as it is, and asks no other node.
    Stale,
    /// It reads a backup through a voter, and so leaves out what is prepared rather than waiting for it.
    Backup,
}

/// A transaction on the replicated store. Reads and writes come from [`Operations`], and so a
/// [`Table`](entente_txn::Table) works on it. Dropping it aborts it.
///
/// Its first read waits for a round trip to a majority, and all its reads see the revision that this
/// found. It holds no lock, and its writes stay with it until it commits.
///
/// [`get_for_update`](Operations::get_for_update) first waits for those that claimed the key before, on any node,
/// to end. It then moves on to the latest revision, if all that it has read so far is the same there.
#[must_use = "a transaction that is dropped aborts"]
pub struct Transaction {
    instance: Arc<Instance>,
    pub(crate) attempt: Attempt,
    mode: Mode,
    /// The revision that it reads from, once it has read.
    data: Option<Data>,
    /// The request for a revision to read from, while that is under way.
    pending: Option<PendingResponse>,
    /// It does the reading in place of those two, if this node has no copy.
    reader: Option<Box<Reader>>,
    reads: Reads,
    pub(crate) writes: Writes,
    /// The error that has ended it.
    pub(crate) failure: Option<Error>,
    /// Whether an earlier attempt may have left a reservation, which this one must use or release.
    reserved: bool,
    turns: Option<Box<Turns>>,
    /// Whether it has had a turn since it took its revision, which may therefore lack the last holder's commit.
    is_behind: bool,
    /// Whether it must stay at its revision: the user has been told it, or what it has read has changed since.
    is_pinned: bool,
    /// Whether it is reading the row of a fence.
    is_fencing: bool,
    /// The row of a fence whose token is stored already. It is written if nothing else is, so that the commit is
    /// validated. Otherwise it isn't, so that one holder's transactions don't conflict over it.
    fence: Option<(Key, Bytes)>,
}

pub(crate) fn check_size(size: usize) -> Result<(), Error> {
    let too_large = Error::TooLarge { what: "the transaction's size in bytes", size, limit: MAX_TRANSACTION };
    if size > MAX_TRANSACTION { Err(too_large) } else { Ok(()) }
}

impl Verdict {
    /// The verdict as the result of a commit.
    pub(crate) fn into_outcome(self, id: TransactionId) -> Result<(), Error> {
        let unknown = |cause: &str| Err(Error::Unknown { id, cause: cause.into() });
        match self {
            Self::Done | Self::Sum(_) => Ok(()),
            Self::NoSum(why) => Err(Error::Invalid(why)),
            Self::OverQuota { size, quota } => Err(Error::QuotaExceeded { size, quota }),
            Self::Aborted(why) => Err(why.unwrap_or(Conflict::Stale { key: "a key".into() }).into()),
            Self::Recalled => {
                Err(Conflict::Outside("its outcome was asked for before it had one".into()).into())
            }
            Self::Prepared => unknown("it is prepared, and awaits its decision"),
            Self::Forgotten(_) => unknown("it is too old to be remembered"),
        }
    }
}

impl Transaction {
    pub(crate) fn new(instance: Arc<Instance>, attempt: Attempt, mode: Mode) -> Self {
        let (reads, writes) = (Reads::default(), Writes::default());
        let reserved = attempt.retries > Attempt::STARVATION_LIMIT;
        let reader = instance.remote().map(|remote| Box::new(Reader::new(remote.clone(), mode)));
        Self {
            instance,
            attempt,
            mode,
            data: None,
            pending: None,
            reader,
            reads,
            writes,
            failure: None,
            reserved,
            turns: None,
            is_behind: false,
            is_pinned: false,
            is_fencing: false,
            fence: None,
        }
    }

    /// Its id.
    pub fn id(&self) -> TransactionId {
        self.attempt.id
    }

    /// The revision that it reads, which goes up by one with each transaction that writes. A
    /// [watch](crate::Replica::watch) from it gives every later change. It waits as a first read does.
    pub fn revision(&mut self) -> Result<u64, Error> {
        block_on(self.revision_async())
    }

    /// [`revision`](Self::revision) as a future.
    pub async fn revision_async(&mut self) -> Result<u64, Error> {
        self.cancel();
        self.is_pinned = true;
        let Some(reader) = &self.reader else {
            return poll_fn(|cx| self.poll_data(cx, None).map_ok(|data| data.revision)).await;
        };
        if !reader.has_read {
            Cancelling(self).fetch(None).await?;
        }
        self.reader.iter_mut().for_each(|reader| reader.is_pinned = true);
        self.check().map(|()| self.reads.revision)
    }

    /// The revision and every row, read through a voter.
    pub(crate) async fn everything(&mut self, progress: &(dyn Fn(u64) + Sync)) -> Result<Data, Error> {
        let (reading, span, mut data) = (Cancelling(self), Key::everything(), Data::default());
        let rows = poll_fn(|cx| {
            progress(reading.0.reader.as_ref().map_or(0, |reader| reader.fetched() as u64));
            reading.0.poll_remote(cx, Some(&span), usize::MAX)
        });
        let rows = rows.await?;
        drop(reading);
        data.revision = self.reads.revision;
        rows.into_iter().for_each(|(key, value)| data.rows.insert(key, Row { revision: 0, value }));
        Ok(data)
    }

    /// Begins a child, which can abort alone, and commits only into this transaction.
    pub fn nested(&mut self) -> Result<Nested<'_, Self>, Error> {
        self.check()?;
        self.writes.begin_child()?;
        Ok(nested(self, |txn, commit| txn.writes.end_child(commit).and_then(|()| txn.check())))
    }

    /// Commits, unless what it read has changed. It returns once a majority has synced the commit.
    /// One that wrote nothing has nothing to do.
    pub fn commit(self) -> Result<(), Error> {
        block_on(self.commit_async())
    }

    /// [`commit`](Self::commit) as a future. The commit starts with this call, and finishes even if the
    /// future is dropped.
    pub fn commit_async(mut self) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let stopwatch = Stopwatch::start();
        let (attempt, writes) = (self.attempt, self.has_writes());
        let sent = if writes {
            self.seal().map(|footprint| Some(self.instance.submit(Command::Commit(attempt, footprint))))
        } else {
            self.check().map(|()| None)
        };
        let (instance, turns) = (self.instance.clone(), self.turns.take());
        let outcome = async move {
            let _kept_until_the_verdict = turns;
            let Some(verdict) = sent? else { return Ok(()) };
            instance.outcome_of(verdict.await?, attempt.id)
        };
        async move { record_commit("entente_replica_commit_seconds", stopwatch, outcome.await) }
    }

    /// Undoes it.
    pub fn abort(self) {}

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn has_writes(&self) -> bool {
        !self.writes.set.is_empty() || self.fence.is_some()
    }

    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        self.check()?;
        match self.mode {
            Mode::ReadOnly | Mode::Stale => Err(Error::Invalid("a read-only transaction can't write".into())),
            _ => Ok(()),
        }
    }

    /// Sets a key, unless that makes the transaction too large.
    #[inline]
    pub(crate) fn write(&mut self, key: Key, value: Option<Bytes>) -> Result<(), Error> {
        let size = |value: &Option<Bytes>| key.len() + value.as_deref().map_or(0, <[u8]>::len);
        check_size(self.writes.size - self.writes.set.get(&key).map_or(0, size) + size(&value))?;
        self.writes.write(key, value);
        Ok(())
    }

    /// Takes out all that it read and wrote.
    pub(crate) fn seal(&mut self) -> Result<Arc<Footprint>, Error> {
        self.check()?;
        self.reader = None;
        if let Some((key, row)) = self.fence.take().filter(|_| self.writes.set.is_empty()) {
            self.writes.write(key, Some(row));
        }
        let footprint =
            Footprint { reads: mem::take(&mut self.reads), writes: mem::take(&mut self.writes).set.into() };
        if !footprint.writes.is_empty() {
            check_size(encoded_size(&footprint))?;
            self.reserved = false;
        }
        Ok(Arc::new(footprint))
    }

    /// The revision to read from. It waits until no prepared transaction writes within `span`, since that
    /// transaction may have committed at its other participants already.
    fn poll_data(&mut self, cx: &mut Context<'_>, span: Option<&dyn Fn() -> Span>) -> Polled<&Data> {
        loop {
            self.check()?;
            if let Some(pending) = &mut self.pending {
                let response = data_of(ready!(pending.poll_unpin(cx)));
                self.pending = None;
                if let Err(error) = response.and_then(|data| self.move_to(data)) {
                    self.fail(error);
                }
                continue;
            }
            let request = match (&self.data, self.mode) {
                (None, Mode::Stale) => Request::Stale,
                (None, _) => Request::Fresh,
                (Some(_), Mode::Stale) => break,
                (Some(data), _) => {
                    let writes =
                        |held: &Footprint| span.is_some_and(|span| first_in(&held.writes, &span()).is_some());
                    let Some((id, _)) = data.prepared.iter().find(|(_, held)| writes(held)) else { break };
                    Request::Resolved { id: *id, briefly: self.mode == Mode::Part }
                }
            };
            self.pending = Some(self.instance.request(request));
        }
        Poll::Ready(self.data.as_ref().ok_or(Error::Closed))
    }

    /// Waits for its turn on a key, and for a revision that has what the last holder wrote.
    ///
    /// One that can't move on to that revision would hold the queue up for a commit that fails. It takes no turn,
    /// and fails only at that commit, which is what earns a reservation.
    fn poll_claim(&mut self, cx: &mut Context<'_>, key: &Key) -> Polled<()> {
        if self.is_pinned || self.reads.keys.contains_key(key) {
            return Poll::Ready(Ok(()));
        }
        let begin = || Box::new(Turns::new(self.instance.clone(), self.attempt, self.mode == Mode::Part));
        self.is_behind |= ready!(self.turns.get_or_insert_with(begin).poll(cx, key))?;
        if self.is_behind && !ready!(self.poll_catch_up(cx))? {
            (self.is_pinned, self.turns) = (true, None);
        }
        self.is_behind = false;
        Poll::Ready(Ok(()))
    }

    /// Moves on to the latest revision. It gives `false` if what it has read has changed there.
    fn poll_catch_up(&mut self, cx: &mut Context<'_>) -> Polled<bool> {
        if let Some(reader) = &mut self.reader {
            return reader.poll_catch_up(cx, &mut self.reads);
        } else if self.data.is_none() {
            return Poll::Ready(Ok(true));
        }
        let pending = self.pending.get_or_insert_with(|| self.instance.request(Request::Fresh));
        let response = ready!(pending.poll_unpin(cx));
        self.pending = None;
        Poll::Ready(Ok(self.move_to(data_of(response)?).is_ok()))
    }

    /// Ends it with the error of a read.
    fn fail(&mut self, error: Error) -> Error {
        let error = match error {
            Error::TimedOut if self.mode == Mode::Part => {
                Conflict::Outside("it read a key that a prepared transaction writes".into()).into()
            }
            error => error,
        };
        self.turns = None;
        self.failure.insert(error).clone()
    }

    /// The first `limit` stored rows of a range, on a node with no copy.
    fn poll_remote(
        &mut self,
        cx: &mut Context<'_>,
        span: Option<&Span>,
        limit: usize,
    ) -> Polled<Vec<(Key, Bytes)>> {
        self.check()?;
        let (reader, now) = (self.reader.as_mut().ok_or(Error::Closed)?, || self.instance.runtime.now());
        reader.poll_rows(cx, now, &mut self.reads, span, limit).map_err(|error| self.fail(error))
    }

    /// The first `limit` rows of a range, from the stored ones and its own writes. It notes what that rests on.
    fn merge<'a>(
        &mut self,
        stored: impl Iterator<Item = (&'a Key, &'a Bytes)>,
        span: &Span,
        limit: usize,
    ) -> Rows {
        let (mut stored, mut own) = (stored.peekable(), self.writes.set.range(span.clone()).peekable());
        let (mut rows, mut passed, mut last) = (Rows::new(), 0, None);
        let end = loop {
            if rows.len() == limit {
                break last.map_or(span.start.clone(), Key::next);
            }
            let next =
                stored.peek().map(|row| row.0).into_iter().chain(own.peek().map(|write| write.0)).min();
            let Some(key) = next else { break span.end.clone() };
            let row = stored.next_if(|row| row.0 == key).map(|(_, value)| value);
            let value = own.next_if(|write| write.0 == key).map_or(row, |(_, value)| value.as_ref());
            rows.extend(value.map(|value| (key.own().to_vec(), value.to_vec())));
            (passed, last) = (passed + u64::from(row.is_some()), Some(key));
        };
        self.reads.spans.push((span.start.clone()..end, passed));
        rows
    }

    /// Goes on to read from a later revision, unless what it has read so far has changed there.
    fn move_to(&mut self, data: Data) -> Result<(), Error> {
        let so_far = Footprint { reads: mem::take(&mut self.reads), ..Footprint::default() };
        let conflict = data.conflict(&so_far);
        self.reads = so_far.reads;
        conflict.map_or(Ok(()), Err)?;
        self.reads.revision = data.revision;
        self.data = Some(data);
        Ok(())
    }
}

/// Gives up a read when its future is dropped, so that the next read doesn't take its answer.
struct Cancelling<'a>(&'a mut Transaction);

impl Cancelling<'_> {
    async fn fetch(self, span: Option<&Span>) -> Result<Vec<(Key, Bytes)>, Error> {
        poll_fn(|cx| self.0.poll_remote(cx, span, usize::MAX)).await
    }
}

impl Drop for Cancelling<'_> {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Operations for Transaction {}

impl PollOperations for Transaction {
    fn poll_get(&mut self, cx: &mut Context<'_>, table: &str, key: &[u8]) -> Polled<Option<Vec<u8>>> {
        self.check()?;
        let key = Key::new(table, key)?;
        if let Some(own) = self.writes.set.get(&key) {
            return Poll::Ready(Ok(own.as_deref().map(<[u8]>::to_vec)));
        }
        let span = || key.clone()..key.next();
        let value = match self.reader {
            Some(_) => ready!(self.poll_remote(cx, Some(&span()), 1))?.pop().map(|(_, value)| value.to_vec()),
            None => ready!(self.poll_data(cx, Some(&span)))?.rows.get(&key).map(|row| row.value.to_vec()),
        };
        self.reads.keys.insert(key, value.is_some());
        Poll::Ready(Ok(value))
    }

    fn poll_get_for_update(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Polled<Option<Vec<u8>>> {
        self.check()?;
        let claimed = Key::new(table, key)?;
        if matches!(self.mode, Mode::ReadWrite | Mode::Part) && !self.writes.set.contains_key(&claimed) {
            ready!(self.poll_claim(cx, &claimed)).map_err(|error| self.fail(error))?;
        }
        self.poll_get(cx, table, key)
    }

    fn poll_write(
        &mut self,
        _: &mut Context<'_>,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Polled<()> {
        self.check_writable()?;
        Poll::Ready(self.write(Key::new(table, key)?, value.map(Bytes::from)))
    }

    /// It reads the store's highest token at once, since a read holds no lock. If a higher one commits after that,
    /// the commit meets a conflict, and the retry is refused here.
    fn poll_fence(&mut self, cx: &mut Context<'_>, name: &str, token: FencingToken) -> Polled<()> {
        self.check_writable()?;
        let key = fence_key(name)?;
        self.is_fencing = true;
        let stored = ready!(self.poll_get(cx, FENCES.name(), key.own()))?;
        self.is_fencing = false;
        let row = pass_fence(name, token, stored.as_deref())?;
        match stored.as_deref() == Some(&row) {
            true => self.fence = Some((key, row)),
            false => self.writes.write_in_root(key, Some(row)),
        }
        Poll::Ready(Ok(()))
    }

    fn end_with(&mut self, error: Error) {
        if self.failure.is_none() {
            self.fail(error);
        }
    }

    fn poll_scan(&mut self, cx: &mut Context<'_>, table: &str, range: &KeyRange) -> Polled<Rows> {
        let (span, limit) = (span_of(range, table)?, range.limit.unwrap_or(usize::MAX));
        if self.reader.is_some() {
            // Each of its own deletions may hide one stored row.
            let hidden = self.writes.set.range(span.clone()).filter(|(_, value)| value.is_none()).count();
            let stored = ready!(self.poll_remote(cx, Some(&span), limit.saturating_add(hidden)))?;
            return Poll::Ready(Ok(self.merge(stored.iter().map(|(key, value)| (key, value)), &span, limit)));
        }
        let data = ready!(self.poll_data(cx, Some(&|| span.clone())))?.clone();
        Poll::Ready(Ok(self.merge(data.rows.scan(&span).map(|(key, row)| (key, &row.value)), &span, limit)))
    }

    fn cancel(&mut self) {
        if self.is_fencing {
            self.end_with(Error::Invalid(
                "a call of `fence` was given up, so the transaction can't commit".into(),
            ));
        }
        self.pending = None;
        self.turns.take_if(|turns| turns.is_waiting());
        self.reader.iter_mut().for_each(|reader| reader.cancel());
    }
}

impl Retryable for Transaction {
    const PAUSE: Duration = Duration::from_micros(128);

    fn attempt(&self) -> Attempt {
        self.attempt
    }

    fn ended_by(&self) -> Option<Error> {
        self.failure.clone()
    }

    fn finish(self, _: Caller) -> impl Future<Output = Result<(), Error>> + Send {
        self.commit_async()
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if self.reserved && !self.failure.as_ref().is_some_and(Error::is_conflict) {
            drop(self.instance.submit(Command::Release(self.attempt.age)));
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.attempt.id).finish_non_exhaustive()
    }
}
