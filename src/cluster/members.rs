//! Changing who is in the cluster while it serves.

use entente_core::wait::block_on;
use entente_core::{NodeId, Transport};
use entente_election::views::{Change, Declined, Request};
use serde::Serialize;

use crate::error::Error;
use crate::node::Node;

/// Who is in the cluster, as far as one node knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Members {
    /// The nodes that have a vote, running or not. During a change, the old and the new together.
    pub voters: Vec<NodeId>,
    /// The nodes without a vote that are in the present view. A client learns of them from [`Node::cluster_status`].
    pub non_voters: Vec<NodeId>,
    /// The nodes that have been removed.
    pub removed: Vec<NodeId>,
    /// Whether the voters are being changed.
    pub changing: bool,
}

/// # Changing the members
///
/// Any member or [operator](Node::operator) can ask for a change, and the cluster makes one at a time while it goes on
/// serving. Holders keep their locks, unless their own node is removed. A new node first
/// [joins](crate::Builder::join).
///
/// Each call returns once its change can't be taken back and the replicated store, if the cluster has one, has
/// made it too. Or it fails with [`Error::Change`] and the reason, or like a lock if the cluster has no
/// majority or leader. It is safe to repeat, and dropping its future doesn't stop the change.
///
/// ```
/// let mut cluster = entente::Node::local_cluster(3)?;
/// cluster.join(4)?.lock("a node with no vote takes locks too")?.release();
///
/// cluster.crash(1);
/// cluster.node(2).replace_voter(1, 4)?;
/// assert_eq!(cluster.node(2).members().voters, [2, 3, 4].map(entente::NodeId));
/// # Ok::<(), entente::Error>(())
/// ```
impl Node {
    /// Who is in the cluster.
    pub fn members(&self) -> Members {
        self.runner().turn(|turn| {
            let stack = turn.protocol();
            let (roster, present) = (stack.roster(), stack.view().into_iter().flat_map(|view| view.ids()));
            let removed = roster.removed();
            Members {
                voters: roster.voters().into_iter().collect(),
                non_voters: present.filter(|id| !roster.is_voter(*id) && !removed.contains(id)).collect(),
                removed: removed.iter().copied().collect(),
                changing: roster.is_changing(),
            }
        })
    }

    /// Gives a vote to a node that has joined. It needs storage, and a copy of the replicated store if the
    /// cluster has one.
    pub fn add_voter(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.add_voter_async(id))
    }

    /// Removes a node, running or not. Its guards end, and its id is refused until it is [readmitted](Self::readmit).
    ///
    /// A node with no vote needn't be removed: it can simply stop.
    pub fn remove_node(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.remove_node_async(id))
    }

    /// Removes `old` and gives a vote to `new`, as one change.
    pub fn replace_voter(&self, old: impl Into<NodeId>, new: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.replace_voter_async(old, new))
    }

    /// Lets a node with an id that was removed [join](crate::Builder::join) again, with empty storage. The storage that
    /// it had stays refused.
    pub fn readmit(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.readmit_async(id))
    }

    /// Has every node look for a voter at `address`. A node that doesn't find it there also tries the address that it
    /// was set up with, so a stale one does no harm.
    pub fn set_address(&self, id: impl Into<NodeId>, address: &str) -> Result<(), Error> {
        block_on(self.set_address_async(id, address))
    }

    /// [`add_voter`](Self::add_voter) as a future.
    pub async fn add_voter_async(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        self.change(Change::new().promote(id)).await
    }

    /// [`remove_node`](Self::remove_node) as a future.
    pub async fn remove_node_async(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        self.change(Change::new().remove(id)).await
    }

    /// [`replace_voter`](Self::replace_voter) as a future.
    pub async fn replace_voter_async(
        &self,
        old: impl Into<NodeId>,
        new: impl Into<NodeId>,
    ) -> Result<(), Error> {
        self.change(Change::new().remove(old).promote(new)).await
    }

    /// [`readmit`](Self::readmit) as a future.
    pub async fn readmit_async(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        self.change(Change::new().readmit(id)).await
    }

    /// [`set_address`](Self::set_address) as a future.
    pub async fn set_address_async(&self, id: impl Into<NodeId>, address: &str) -> Result<(), Error> {
        self.parts().multiplexer.channel(0).check_address(address)?;
        self.change(Change::new().address(id, address)).await
    }

    /// Fails unless this node is a member or an operator.
    pub(crate) fn check_right_to(&self, action: &str) -> Result<(), Error> {
        let refusal = || Error::Invalid(format!("only a member or an operator may {action}"));
        self.id().may_operate().then_some(()).ok_or_else(refusal)
    }

    pub(super) async fn change(&self, change: Change) -> Result<(), Error> {
        if self.id().is_operator() {
            self.await_leader().await?;
        }
        let answer = self.runner().turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.stopped.clone().map_or(Ok(()), Err)?;
            host.cluster.last_change += 1;
            let number = host.cluster.last_change;
            let answer = host.cluster.changes.insert(number, after);
            turn.request(Request::Change(number, Box::new(change)));
            Ok::<_, Error>(answer)
        })?;
        match answer.await {
            Some(Ok(())) => Ok(()),
            Some(Err(Declined::NoLeader)) | None => Err(self.why_no_view()),
            Some(Err(why)) => Err(Error::Change(why)),
        }
    }
}
