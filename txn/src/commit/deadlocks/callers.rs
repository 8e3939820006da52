//! Who waits when one of this node's transactions does: its owner, and the transactions that enclose it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use entente_core::NodeId;
use parking_lot::Mutex;

use super::graph::{Profile, Vertex};
use crate::TransactionId;

/// An owner of cluster locks, for which a transaction can be run.
#[derive(Clone, Debug)]
pub struct OwnerHandle {
    /// It is unique within this incarnation of its node.
    pub id: u64,
    /// The owner's locks and transactions share it.
    pub profile: Arc<Mutex<Profile>>,
}

/// The callers of a node's open transactions. Clones share them. No other mutex is taken under its own.
#[derive(Clone, Debug, Default)]
pub struct Callers(Arc<Mutex<Links>>);

#[derive(Debug, Default)]
struct Links {
    /// Each transaction's owner, and its profile when the transaction began.
    owners: BTreeMap<TransactionId, (OwnerHandle, Profile)>,
    /// Each caller with each of its transactions.
    calls: BTreeSet<(Vertex, TransactionId)>,
}

impl Callers {
    /// Whether an owner has a transaction that is open or committing.
    pub fn has_transaction(&self, owner: &Vertex) -> bool {
        !self.transactions_of(owner).is_empty()
    }

    pub(super) fn transactions_of(&self, caller: &Vertex) -> Vec<TransactionId> {
        let links = self.0.lock();
        let its =
            links.calls.range((caller.clone(), TransactionId::ZERO)..).take_while(|(it, _)| it == caller);
        its.map(|(_, id)| *id).collect()
    }

    pub(in crate::commit) fn owner_of(&self, id: TransactionId) -> Option<(OwnerHandle, Profile)> {
        self.0.lock().owners.get(&id).cloned()
    }

    /// Makes `owner` the caller of a transaction that begins on `node`.
    pub(in crate::commit) fn own(&self, node: NodeId, id: TransactionId, owner: &OwnerHandle) -> Link {
        let profile = owner.profile.lock().clone();
        self.0.lock().owners.insert(id, (owner.clone(), profile));
        self.link(Vertex::Owner(node, owner.id), id)
    }

    pub(in crate::commit) fn link(&self, caller: Vertex, id: TransactionId) -> Link {
        let call = (caller, id);
        self.0.lock().calls.insert(call.clone());
        Link { callers: self.clone(), call }
    }
}

/// Makes someone a transaction's caller until it is dropped.
pub(in crate::commit) struct Link {
    callers: Callers,
    call: (Vertex, TransactionId),
}

impl Link {
    pub(in crate::commit) fn is_from(&self, caller: &Vertex) -> bool {
        self.call.0 == *caller
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut links = self.callers.0.lock();
        links.calls.remove(&self.call);
        if let (Vertex::Owner(..), id) = &self.call {
            links.owners.remove(id);
        }
    }
}
