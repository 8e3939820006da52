//! What a proxy and its gateway say to each other, and the limits that both know.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use entente_txn::internal::{Bytes, Key, Span};
use entente_txn::{Conflict, TransactionId};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_TRANSACTION;
use crate::protocol::Advance;
use crate::queue::{ToQueue, Turn};
use crate::state::{Command, Footprint, Standing, Verdict};

/// The most reads and commits that a gateway has under way for one proxy. The proxy queues the rest.
pub(crate) const MAX_CALLS: usize = 1024;
/// The most bytes in those calls together.
pub(super) const MAX_CALL_BYTES: usize = 2 * MAX_TRANSACTION;
/// The most bytes in one call: a whole transaction, and a range of keys or a note.
pub(super) const MAX_CALL: usize = MAX_TRANSACTION + (64 << 10);
/// The most watches that wait for changes at one proxy.
pub(crate) const MAX_WATCHES: usize = 4096;
/// The most snapshots that a gateway keeps for one proxy. Past it the oldest is dropped.
pub(crate) const MAX_SNAPSHOTS: usize = 1024;
/// An answer takes no more rows or changes once it has this many bytes.
pub(super) const PAGE: usize = 256 << 10;
/// A gateway sends no more answers while this many bytes of them are not yet [received](ToGateway::Received).
pub(crate) const MAX_UNRECEIVED: usize = 4 * PAGE;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToGateway {
    /// Asks for a [`Report`], and keeps alive what the gateway has for this proxy.
    Ping,
    /// It gets one answer, with the same number.
    Call(u64, Call),
    /// Ends the watch that has this call's number. That call then gets no answer.
    Cancel(u64),
    /// These snapshots are no longer needed.
    Release(Vec<u64>),
    /// This many more bytes of answers have arrived.
    Received(usize),
    /// For the leader's queues. It is no call, or those who wait could take all the room that the holder needs.
    ToQueue(ToQueue),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromGateway {
    /// The answer to a ping. A node that keeps no copy has no report.
    Pong(Option<Report>),
    Answer(u64, Answer),
    Turn(Turn),
}

/// What a voter says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Whether it has a copy, however old.
    pub(crate) has_data: bool,
    /// Whether it has just been in touch with a leader that has a majority, and its copy is current.
    pub(crate) serving: bool,
    pub(crate) founded: bool,
    pub(crate) leader: Option<NodeId>,
    pub(crate) voters: BTreeSet<NodeId>,
    pub(crate) revision: u64,
    pub(crate) size: u64,
    pub(crate) quota: u64,
    /// The turn that a client names when it [registers](Command::Register).
    pub(crate) turn: u64,
    /// Its settings, which the proxy takes over.
    pub(crate) failover: Duration,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// Sends a command through the log.
    Submit(Command),
    Read(Query),
    /// Asks what has become of a transaction. Unless it is `fresh`, the answer may be old.
    LookUp {
        id: TransactionId,
        fresh: bool,
    },
    /// Asks for the next changes to a range. It has no timeout.
    Watch {
        after: u64,
        span: Span,
    },
}

/// One read of a transaction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    /// The proxy's number for the transaction's snapshot, if one is to be kept.
    pub(crate) snapshot: Option<u64>,
    pub(crate) source: Source,
    /// What the transaction has read from earlier snapshots, which must be unchanged in this one.
    pub(crate) so_far: Option<Arc<Footprint>>,
    /// The rows to read, if any.
    pub(crate) span: Option<Span>,
    pub(crate) limit: usize,
    /// Whether it must not read past a prepared transaction that writes within `span`.
    pub(crate) heeds_prepared: bool,
}

/// Which snapshot a [`Query`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// The one that is kept, which must have this revision.
    Kept(u64),
    /// A new one, with every commit that was acknowledged before the query.
    Fresh,
    /// A new one, of the gateway's copy as it is.
    Stale,
    /// A new one, once a transaction that is prepared in the kept one no longer is.
    Resolved { kept: u64, id: TransactionId, briefly: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Verdict(Verdict),
    Standing(Standing),
    Changes(Advance),
    /// The first rows of a query's range, and whether some were left out to keep the answer small.
    Rows {
        revision: u64,
        rows: Vec<(Key, Bytes)>,
        more: bool,
    },
    /// This prepared transaction writes within the query's range.
    Prepared {
        revision: u64,
        id: TransactionId,
    },
    /// The query's snapshot is not kept here.
    Lost,
    /// What the transaction has read so far has changed.
    Conflict(Conflict),
    /// The proxy is at a limit. Nothing was done, and it may ask again later.
    Busy,
    /// The call is not allowed, for this reason.
    Refused(String),
    /// A prepared transaction stayed undecided for too long.
    TimedOut,
    /// No majority answered in time. If it is `in_doubt`, the command may still take effect.
    Unavailable {
        cause: String,
        in_doubt: bool,
    },
}
