//! One transaction's reads, from a snapshot that the gateway keeps.
//!
//! The snapshot is lost if the gateway changes, or drops it to stay within its limits. The reader then asks for a
//! new one, and sends along all that it has read. If that is the same there, it is as if the transaction had read
//! from the new snapshot all along. If it isn't, the transaction has a conflict.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_core::Time;
use entente_txn::internal::{Bytes, Key, Span};
use entente_txn::{Conflict, Error};
use futures_util::FutureExt;

use super::handle::Remote;
use super::wire::{Answer, Call, Query, Source};
use crate::host::PendingResponse;
use crate::limits::{MAX_TRANSACTION, encoded_size};
use crate::protocol::Response;
use crate::state::{Footprint, Reads};
use crate::transaction::Mode;

pub(crate) struct Reader {
    remote: Arc<Remote>,
    mode: Mode,
    /// The number of its snapshot, once it has asked for one.
    snapshot: Option<u64>,
    /// Whether it has had a snapshot. Its revision is in the transaction's [`Reads`].
    pub(crate) has_read: bool,
    /// Whether the user has been told the revision, so that no other will do in the place of a lost one.
    pub(crate) is_pinned: bool,
    fetch: Option<Fetch>,
    /// The number of the later snapshot that it has asked for, and the answer to that.
    later: Option<(u64, PendingResponse)>,
}

/// A read that is under way.
struct Fetch {
    /// The pages that have come so far.
    rows: Vec<(Key, Bytes)>,
    /// When it began to wait for the present page.
    since: Time,
    source: Source,
    pending: Option<PendingResponse>,
}

fn lost() -> Error {
    Conflict::Interrupted("the node that served its reads no longer has its snapshot".into()).into()
}

fn senseless() -> Error {
    Error::Unavailable("the node that serves its reads gave an answer that makes no sense".into())
}

impl Remote {
    /// Fails with a conflict if what a transaction read has changed.
    pub(crate) async fn check_reads(&self, footprint: Arc<Footprint>) -> Result<(), Error> {
        crate::transaction::check_size(encoded_size(&footprint))?;
        let (source, so_far) = (Source::Fresh, Some(footprint));
        let query = Query { snapshot: None, source, so_far, span: None, limit: 0, heeds_prepared: false };
        match self.call(Call::Read(query), None, None).await.ok_or(Error::Closed)?? {
            Response::Remote(Answer::Rows { .. }) => Ok(()),
            _ => Err(senseless()),
        }
    }
}

impl Reader {
    pub(crate) fn new(remote: Arc<Remote>, mode: Mode) -> Self {
        Self { remote, mode, snapshot: None, has_read: false, is_pinned: false, fetch: None, later: None }
    }

    /// How many rows the read that is under way has got so far.
    pub(crate) fn fetched(&self) -> usize {
        self.fetch.as_ref().map_or(0, |fetch| fetch.rows.len())
    }

    pub(crate) fn cancel(&mut self) {
        self.fetch = None;
        self.later.take().into_iter().for_each(|(snapshot, _)| self.remote.release(snapshot));
    }

    /// Moves to a snapshot with every acknowledged commit. It gives `false` if what the transaction has read has
    /// changed there.
    pub(crate) fn poll_catch_up(
        &mut self,
        cx: &mut Context<'_>,
        reads: &mut Reads,
    ) -> Poll<Result<bool, Error>> {
        if self.later.is_none() && (!self.has_read || encoded_size(reads) > MAX_TRANSACTION) {
            return Poll::Ready(Ok(!self.has_read));
        }
        let (later, pending) = self.later.get_or_insert_with(|| {
            let (later, source) = (self.remote.next_snapshot(), Source::Fresh);
            let so_far = Some(Arc::new(Footprint { reads: reads.clone(), ..Footprint::default() }));
            let query =
                Query { snapshot: Some(later), source, so_far, span: None, limit: 0, heeds_prepared: false };
            (later, self.remote.call(Call::Read(query), None, None))
        });
        let answer = ready!(pending.poll_unpin(cx));
        if let (Some(Ok(Response::Remote(Answer::Rows { revision, .. }))), Some(kept)) =
            (&answer, &mut self.snapshot)
        {
            reads.revision = *revision;
            std::mem::swap(kept, later);
        }
        self.cancel();
        Poll::Ready(match answer.ok_or(Error::Closed)? {
            Err(error) if !error.is_conflict() => Err(error),
            answer => Ok(answer.is_ok()),
        })
    }

    /// Polls a read of the first `limit` rows of a range. With no range it only makes sure of a snapshot. `reads`
    /// is what the transaction has read before, and its revision is kept up to date. An error ends the transaction.
    pub(crate) fn poll_rows(
        &mut self,
        cx: &mut Context<'_>,
        now: impl Fn() -> Time,
        reads: &mut Reads,
        span: Option<&Span>,
        limit: usize,
    ) -> Poll<Result<Vec<(Key, Bytes)>, Error>> {
        let anew = if self.mode == Mode::Stale { Source::Stale } else { Source::Fresh };
        let mut fetch = self.fetch.take().unwrap_or_else(|| {
            let source = if self.has_read { Source::Kept(reads.revision) } else { anew };
            Fetch { rows: Vec::new(), since: now(), source, pending: None }
        });
        loop {
            let mut pending = match fetch.pending.take() {
                Some(pending) => pending,
                None => self.ask(&fetch, reads, span, limit)?,
            };
            let polled = pending.poll_unpin(cx);
            if polled.is_pending() {
                self.fetch = Some(Fetch { pending: Some(pending), ..fetch });
                return Poll::Pending;
            }
            let Response::Remote(answer) = ready!(polled).ok_or(Error::Closed)?? else {
                return Poll::Ready(Err(senseless()));
            };
            if let Answer::Rows { revision, .. } | Answer::Prepared { revision, .. } = answer {
                if self.is_pinned && fetch.source == anew && revision != reads.revision {
                    return Poll::Ready(Err(lost()));
                }
                (self.has_read, reads.revision) = (true, revision);
            }
            fetch.source = match answer {
                Answer::Rows { revision, rows, more } => {
                    let is_over = !more || rows.is_empty();
                    fetch.rows.extend(rows);
                    if is_over {
                        return Poll::Ready(Ok(fetch.rows));
                    }
                    fetch.since = now();
                    Source::Kept(revision)
                }
                Answer::Prepared { revision, id } => {
                    Source::Resolved { kept: revision, id, briefly: self.mode == Mode::Part }
                }
                Answer::Lost if fetch.source != anew => anew,
                _ => return Poll::Ready(Err(senseless())),
            };
        }
    }

    /// Asks for the next page.
    fn ask(
        &mut self,
        fetch: &Fetch,
        reads: &Reads,
        span: Option<&Span>,
        limit: usize,
    ) -> Result<PendingResponse, Error> {
        let next = fetch.rows.last().map(|(key, _)| key.next());
        let mut so_far = None;
        if self.has_read && !matches!(fetch.source, Source::Kept(_)) {
            let mut reads = reads.clone();
            let pages = span.zip(next.clone()).map(|(span, next)| span.start.clone()..next);
            reads.spans.extend(pages.map(|pages| (pages, fetch.rows.len() as u64)));
            if encoded_size(&reads) > MAX_TRANSACTION {
                return Err(lost());
            }
            so_far = Some(Arc::new(Footprint { reads, ..Footprint::default() }));
        }
        let query = Query {
            snapshot: Some(*self.snapshot.get_or_insert_with(|| self.remote.next_snapshot())),
            source: fetch.source,
            so_far,
            span: span.map(|span| next.unwrap_or_else(|| span.start.clone())..span.end.clone()),
            limit: limit.saturating_sub(fetch.rows.len()),
            heeds_prepared: !matches!(self.mode, Mode::Stale | Mode::Backup),
        };
        Ok(self.remote.call(Call::Read(query), Some(fetch.since), None))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.cancel();
        self.snapshot.into_iter().for_each(|snapshot| self.remote.release(snapshot));
    }
}
