//! What a replica is asked, what it answers, and what it says to its peers.

use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use entente_txn::writes::WriteSet;
use entente_txn::{Error, TransactionId};
use serde::{Deserialize, Serialize};

use super::Cursor;
use crate::Status;
use crate::raft::{Call, Identity, Position, Post, Return};
use crate::state::{Command, Data, Roster, Verdict};

/// Pairs a request with its answer.
pub(crate) type Ticket = u64;

#[derive(Debug)]
pub(crate) enum Ask {
    /// The data, with every commit that was acknowledged anywhere before now.
    Fresh,
    /// The data as this node has it.
    Stale,
    /// The same, however long it takes until the store exists and this node has a copy.
    Founded,
    /// The data, once this transaction is no longer prepared.
    Resolved {
        id: TransactionId,
        /// Whether to wait for only about a heartbeat.
        briefly: bool,
    },
    Submit(Command),
    /// The next revisions that touch a range, for as long as the watcher exists.
    Changes(Cursor),
    /// Takes note of a roster, and answers once the voters are those of it or of a later one.
    Follow(Roster),
    /// Answers once the group has taken this node in.
    Member(NodeId),
    /// Stops for good, for this reason.
    Retire(String),
    /// Hands the lead to another node, if this one has it.
    Resign,
    Pause(Duration),
    Status,
}

#[derive(Debug)]
pub(crate) enum Answer {
    Done,
    Data(Data),
    Verdict(Verdict),
    /// All that touch the range, up to this revision.
    Changes(Vec<(u64, Arc<WriteSet>)>, u64),
    /// The cursor is outside the history, which has the changes after this revision.
    Compacted(u64),
    Status(Status),
}

#[derive(Debug)]
pub(crate) enum Event {
    Answer(Ticket, Result<Answer, Error>),
    /// It has stopped for good, and answers nothing more.
    Failed(String),
}

/// Pairs a message with its reply. Each life starts at random, so no reply fits a later life's call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Serial(#[serde(with = "postcard::fixint::le")] pub(crate) u64);

impl Serial {
    pub(crate) fn advance(&mut self) -> Self {
        self.0 = self.0.wrapping_add(1);
        *self
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Here(Here),
    /// Its return travels by the same `post`.
    Call {
        serial: Serial,
        to: Identity,
        post: Post,
        call: Call,
    },
    Return(Serial, Return),
    Propose(Serial, Vec<Arc<Command>>),
    /// Asks for a position in the log that every acknowledged commit is at or before.
    ReadIndex(Serial),
    Reply(Serial, Reply),
}

/// A node tells who it is, whenever it isn't a voter that is being led.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Here {
    pub(crate) disk: u64,
    /// While it has never had an entry: a checksum of the voters and the data that it would begin with.
    pub(crate) blank: Option<u32>,
    /// While it has a backup to restore: its wall clock, as the time since the Unix epoch.
    pub(crate) clock: Option<Duration>,
}

/// What the leader says to [`Message::Propose`] and [`Message::ReadIndex`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Verdicts(Vec<Verdict>),
    ReadFrom(Position),
    /// It did nothing.
    Declined,
    /// It lost the lead meanwhile. The proposal may still commit.
    Deposed,
}
