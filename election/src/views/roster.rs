//! Who votes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

/// The voters of a cluster. During a change there are two sets, and a majority means one of each.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Roster {
    /// How many steps it is from the founding roster.
    pub(super) steps: u64,
    pub(super) voters: BTreeSet<NodeId>,
    pub(super) next: Option<BTreeSet<NodeId>>,
    /// Once the voters have changed, and until the replicated store's have too: the former voters. They go on
    /// running meanwhile, since the store may need them.
    pub(super) retiring: Option<BTreeSet<NodeId>>,
    /// The nodes that were removed. Their ids are refused until they are readmitted.
    pub(super) removed: BTreeSet<NodeId>,
    /// The ids that were removed and have been let in again, each with an epoch in which it was still out. Storage
    /// that was in a view by then stays refused.
    pub(super) readmitted: BTreeMap<NodeId, u64>,
    /// Where voters are, for nodes that were set up before those voters joined.
    pub(super) addresses: BTreeMap<NodeId, Address>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Address {
    pub(super) text: Arc<str>,
    /// It was set by a change, and so is tried even by nodes that were set up with another.
    pub(super) pinned: bool,
}

impl Roster {
    pub(super) fn founding(voters: BTreeSet<NodeId>) -> Self {
        let (removed, readmitted, addresses) = Default::default();
        Self { steps: 0, voters, next: None, retiring: None, removed, readmitted, addresses }
    }

    /// The roster with all left out that has no bearing on what a majority is.
    pub(super) fn quorum(&self) -> Self {
        Self { next: self.next.clone(), ..Self::founding(self.voters.clone()) }
    }

    fn sets(&self) -> impl Iterator<Item = &BTreeSet<NodeId>> {
        std::iter::once(&self.voters).chain(&self.next)
    }

    /// Every node that has a vote, in order.
    pub fn voters(&self) -> BTreeSet<NodeId> {
        self.sets().flatten().copied().collect()
    }

    /// Whether `id` has a vote.
    pub fn is_voter(&self, id: NodeId) -> bool {
        self.sets().any(|set| set.contains(&id))
    }

    /// The voters, unless they are being changed or a node that joins has yet to learn them. A change
    /// that has got this far is never taken back.
    pub fn settled_voters(&self) -> Option<&BTreeSet<NodeId>> {
        (self.next.is_none() && !self.voters.is_empty()).then_some(&self.voters)
    }

    /// How many steps it is from the founding roster. Of two sets of settled voters, the later has more.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether the voters are being changed, so that there are two sets of them.
    pub fn is_joint(&self) -> bool {
        self.next.is_some()
    }

    /// Whether a change of voters has begun and not ended.
    pub fn is_changing(&self) -> bool {
        self.next.is_some() || self.retiring.is_some()
    }

    /// Whether `id` has lost its vote, and is yet to be removed.
    pub(super) fn is_retiring(&self, id: NodeId) -> bool {
        self.retiring.as_ref().is_some_and(|retiring| retiring.contains(&id))
    }

    /// Whether a majority, of views or of the replicated store, may count on what `id` has stored.
    pub(super) fn relies_on(&self, id: NodeId) -> bool {
        self.is_voter(id) || self.is_retiring(id)
    }

    /// The nodes that have been removed.
    pub fn removed(&self) -> &BTreeSet<NodeId> {
        &self.removed
    }

    /// The address that a change has set for a voter, if one has.
    pub(super) fn pinned(&self, id: NodeId) -> Option<&Arc<str>> {
        self.addresses.get(&id).filter(|address| address.pinned).map(|address| &address.text)
    }

    /// Whether storage whose first view had the epoch `joined` is that of a node which was removed, and whose id has
    /// been readmitted since.
    pub(super) fn is_from_before_readmission(&self, id: NodeId, joined: u64) -> bool {
        self.readmitted.get(&id).is_some_and(|epoch| joined <= *epoch)
    }

    /// Whether the two are founding rosters of different clusters.
    pub(super) fn is_foreign_to(&self, other: &Self) -> bool {
        self.steps == 0
            && other.steps == 0
            && !self.voters.is_empty()
            && !other.voters.is_empty()
            && self != other
    }

    pub(super) fn is_majority(&self, is_in: impl Fn(NodeId) -> bool) -> bool {
        self.sets().all(|set| is_majority(set, &is_in))
    }

    pub(super) fn is_everyone(&self, is_in: impl Fn(NodeId) -> bool) -> bool {
        !self.voters.is_empty() && self.sets().flatten().all(|id| is_in(*id))
    }

    /// Whether some members are enough for a view: they must include a node that remembers each
    /// earlier view. A majority that has its storage does; and as only a minority may have lost
    /// theirs, so does everyone.
    pub(super) fn is_quorum(
        &self,
        is_in: impl Fn(NodeId) -> bool,
        initialized: impl Fn(NodeId) -> bool,
    ) -> bool {
        let everyone = |set: &BTreeSet<NodeId>| !set.is_empty() && set.iter().all(|id| is_in(*id));
        self.sets().all(|set| is_majority(set, |id| is_in(id) && initialized(id)) || everyone(set))
    }

    /// The highest value that a majority has reached.
    pub(super) fn reached_by_majority<T: Ord + Copy + Default>(&self, value: impl Fn(NodeId) -> T) -> T {
        let of_set = |set: &BTreeSet<NodeId>| {
            let mut values: Vec<T> = set.iter().map(|id| value(*id)).collect();
            values.sort_unstable_by(|a, b| b.cmp(a));
            values.get(set.len() / 2).copied().unwrap_or_default()
        };
        self.sets().map(of_set).min().unwrap_or_default()
    }
}

pub(super) fn is_majority(set: &BTreeSet<NodeId>, is_in: impl Fn(NodeId) -> bool) -> bool {
    set.iter().filter(|id| is_in(**id)).count() > set.len() / 2
}

/// How far a node's copy of the replicated store has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReplicaState {
    /// Its log isn't empty.
    pub has_data: bool,
    /// It is a member of the Raft group, and lags little behind its leader.
    pub caught_up: bool,
    /// Raft's committed voters are those of the roster with this many [steps](Roster::steps).
    pub follows: Option<u64>,
}
