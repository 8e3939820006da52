//! What replicas say to each other.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::disk::DiskHealth;
use crate::queue::{ToQueue, Turn};
use crate::raft::{CallId, EncodedLogId, Rpc};
use crate::remote::{FromGateway, ToGateway};
use crate::state::{Command, Verdict};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Presence(Presence),
    Raft(Rpc),
    /// Asks the leader to put these commands into the log, as one entry.
    Propose(CallId, Vec<Arc<Command>>),
    /// Asks the leader for an entry that every acknowledged commit is at or before.
    ReadIndex(CallId),
    Reply(CallId, Reply),
    /// From a learner to the leader: it is shutting down, and need not be waited for.
    Leaving,
    /// From a node with no copy. It is the only kind that a client may send.
    ToGateway(ToGateway),
    FromGateway(FromGateway),
    /// To the leader, about its queues for keys.
    ToQueue(ToQueue),
    Turn(Turn),
}

/// A node says that it is there. It does so once a heartbeat, unless it is a voter that hears its leader and has
/// a healthy disk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Presence {
    /// The number of its storage, which is part of its [identity](crate::raft::Identity).
    pub(crate) disk: u64,
    /// Whether its storage is only in memory. Such a node never becomes a voter.
    pub(crate) diskless: bool,
    pub(crate) health: DiskHealth,
    /// While its log has never had an entry: a checksum of the voters and the backup that it would found with.
    pub(crate) blank: Option<u32>,
    /// While it has a backup to restore: its wall clock, as the time since the Unix epoch.
    pub(crate) wall_clock: Option<Duration>,
}

/// The leader's answer to [`Message::Propose`] or [`Message::ReadIndex`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// One for each command of the proposal, which has been applied.
    Verdicts(Vec<Verdict>),
    /// The reader may use its own copy once that has applied this entry.
    ReadFrom(EncodedLogId),
    /// It did nothing, because it doesn't lead, its disk is behind, or its log is full.
    Declined,
    /// It lost the lead meanwhile. The proposal may still commit.
    Deposed,
}
