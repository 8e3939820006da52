//! The queues in which transactions wait for the keys that they [claim](entente_txn::Operations::get_for_update).
//!
//! Of the transactions that read a key and then write it, only one can commit. So each first waits for its *turn*,
//! and reads once the one before it has ended. The leader keeps the queues, in memory.
//!
//! A turn is only advice: every commit is still validated. So whenever anything is in doubt, a transaction is
//! simply told to go on, at the cost of a conflict.
//!
//! | File | Job |
//! |---|---|
//! | [`turns`] | A transaction's own end |
//! | [`claims`] | What a node has asked for, for its own transactions or as a gateway, and must ask a new leader again |
//! | [`leader`] | The queues, and the deadlocks among them |

mod claims;
mod leader;
mod turns;

use entente_txn::internal::Key;
use entente_txn::{Attempt, Conflict, TransactionId};
use serde::{Deserialize, Serialize};

pub(crate) use self::claims::{Asker, Claims, Output};
pub(crate) use self::leader::Queues;
pub(crate) use self::turns::Turns;

/// A transaction queues for this many keys, and reads any more at once.
pub(crate) const MAX_KEYS: usize = 16;

/// A request for a turn. A transaction has at most one that is unanswered, and may repeat it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) attempt: Attempt,
    pub(crate) key: Key,
    /// Whether it waits only briefly for any one holder. It may have locks elsewhere, which that holder waits for.
    pub(crate) briefly: bool,
    /// The transactions that it was begun inside of, which can't end while it waits.
    pub(crate) enclosing: Vec<TransactionId>,
}

/// What is sent towards the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToQueue {
    Claim(Claim),
    /// A transaction gives up its turns and its place.
    Leave(TransactionId),
}

/// The answer to a [`Claim`]: the transaction may go on, unless it has a conflict.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub(crate) id: TransactionId,
    pub(crate) key: Key,
    pub(crate) conflict: Option<Conflict>,
}

impl Claim {
    fn answer(&self, conflict: Option<Conflict>) -> Turn {
        Turn { id: self.attempt.id, key: self.key.clone(), conflict }
    }
}
