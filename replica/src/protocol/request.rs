//! What this node's users ask of the protocol, and what it answers.

use entente_core::NodeId;
use entente_txn::TransactionId;

use super::cursor::{Advance, Cursor};
use crate::queue::ToQueue;
use crate::remote::Answer;
use crate::state::{Command, Data, Roster, Verdict};

/// Pairs a request with its response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestId {
    pub(crate) number: u64,
    /// The transaction that the request may commit or abort. If no verdict comes, its outcome is unknown.
    pub(crate) decides: Option<TransactionId>,
    /// The node with no copy that it is made for, unless it is one of this node's own users'.
    pub(crate) proxy: Option<NodeId>,
}

#[derive(Debug)]
pub(crate) enum Request {
    /// Asks for the data, with every commit that was acknowledged anywhere before now.
    Fresh,
    /// Asks for the data as this node has it, however old.
    Stale,
    /// Asks for the data once this transaction is no longer prepared.
    Resolved {
        id: TransactionId,
        /// Whether to wait for only about a heartbeat, and not for the whole timeout.
        briefly: bool,
    },
    /// Sends a command through the log, and asks for its verdict.
    Submit(Command),
    /// Claims a key and is answered when the transaction may go on, or gives up a transaction's claims.
    Queue(ToQueue),
    /// Asks for the next revisions that write within a watch's range. It has no timeout.
    Changes(Cursor),
    /// Prepares to stop: hands the lead to another node if this one has it, and says goodbye if it is a learner.
    Resign,
    /// Says who the voters are to be, unless a later roster is known.
    SetVoters(Roster),
    /// Says that the cluster's lease is now this.
    SetLease(std::time::Duration),
    /// Lets this node found the store, if it was told to wait.
    AllowFounding,
    /// Says why this node refuses some of its peers, so that errors can name the reason.
    SetRefusals(Option<String>),
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is the answer to every first read, which a box would slow")]
pub(crate) enum Response {
    Done,
    Data(Data),
    Verdict(Verdict),
    Changes(Advance),
    /// A gateway's answer to a read.
    Remote(Answer),
}
