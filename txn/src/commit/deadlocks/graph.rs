//! The wait-for graph that a node's transactions share with its cluster locks.
//!
//! Each of the two is a lock manager to edge chasing, and sees its own edges. Owners join them:
//!
//! | From | To | While | Seen by |
//! |---|---|---|---|
//! | A transaction | A transaction | It waits for a key | The store |
//! | A transaction | Its owner | It is open and idle, since only the owner can end it | The coordinator |
//! | An owner | Its transaction | It waits for a call or the commit | The coordinator |
//! | A transaction | One begun inside it | The same | The coordinator |
//! | An owner | An owner, or the head of a queue | It waits for a lock | The locks |
//!
//! Aborting a transaction frees only its keys. So where a cycle runs through an owner, the victim is an owner: its
//! wait for a lock fails, or its transaction is aborted and not retried. An owner that waits for a commit is
//! passed over, since the transaction may be prepared. A cycle with no other owner costs the branch that waits at a store.

use std::sync::Arc;

use entente_core::NodeId;
use entente_deadlock::{Deadlock, Standing, Wait, chase};
use serde::{Deserialize, Serialize};

use crate::TransactionId;
use crate::kv::bytes::Bytes;
use crate::kv::enclosing::INNER;

/// The numbers of a node's two lock managers.
pub const LOCKS: u8 = 0;
/// See [`LOCKS`].
pub const TRANSACTIONS: u8 = 1;

/// The standing of a wait that must not be the victim. It ranks above any other.
pub const SPARED: Standing = Standing::new(0).with_aborts(u32::MAX);

/// A message of edge chasing.
pub type ChaseMessage = chase::Message<Vertex, Wanted>;

/// Something that waits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Vertex {
    /// The owner with this id on this node.
    Owner(NodeId, u64),
    /// The request that is first in a node's queue for a lock, if it asks for this. It is named this way because
    /// the lock's coordinator knows no more about it, and because it may have no owner.
    Head(NodeId, Bytes),
    /// One attempt at a transaction.
    Transaction(TransactionId),
}

/// What a wait is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Wanted {
    /// A cluster lock.
    Lock {
        /// Its name and the mode, which only the locks can read.
        request: Bytes,
        /// What a report calls it.
        text: String,
        /// What a report calls the one who waits.
        caller: String,
    },
    /// A key or a range of a store, as a report calls it.
    Key(String),
    /// The answer of a transaction.
    Answer {
        /// The transaction.
        id: TransactionId,
        /// What a report calls the owner that waits, unless it is an enclosing transaction that does.
        caller: Option<String>,
    },
    /// The next call from the transaction's owner, which has this id.
    Owner(u64),
}

/// An owner as it is at some moment: what ranks it as a victim, and what a report calls it.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Its age, and the rest that a victim rule looks at.
    pub standing: Standing,
    /// The user's name for it.
    pub label: Option<Arc<str>>,
}

impl Profile {
    /// What a report calls the owner, whose id is this.
    pub fn name(&self, id: u64) -> String {
        self.label.as_deref().map_or_else(|| format!("owner {id}"), str::to_owned)
    }
}

/// Describes a cycle with the user's names. An owner and its transaction appear as one.
pub fn report(cycle: &Deadlock<Vertex, Wanted>) -> Option<Deadlock> {
    let waits = cycle.waits();
    let before = waits.iter().cycle().skip(waits.len() - 1);
    let describe = |(wait, before): (&Wait<Vertex, Wanted>, &Wait<Vertex, Wanted>)| {
        let transaction = || match (&before.resource, &wait.owner) {
            (Wanted::Answer { caller: Some(owner), .. }, _) => owner.clone(),
            (_, Vertex::Transaction(id)) => id.to_string(),
            (_, other) => format!("{other:?}"),
        };
        let mut described = match &wait.resource {
            Wanted::Lock { text, caller, .. } => Wait::new(caller.clone(), text.clone()),
            Wanted::Key(text) => Wait::new(transaction(), text.clone()),
            Wanted::Answer { caller: None, .. } => Wait::new(transaction(), INNER.to_owned()),
            Wanted::Answer { .. } | Wanted::Owner(_) => return None,
        };
        described.node = wait.node;
        Some(described)
    };
    let mut described: Vec<_> = waits.iter().zip(before).filter_map(describe).collect();
    // If an enclosing transaction's wait was chosen, it is the inner one that is aborted.
    if let (Wanted::Answer { caller: None, .. }, false) = (&waits[0].resource, described.is_empty()) {
        described.rotate_left(1);
    }
    Deadlock::new(described)
}
