//! Changing who is in the cluster while it serves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use entente_core::wait::{After, Reply, block_on, oneshot};
use entente_core::{NodeId, Transport};
use entente_election::views::{Change, Declined, Event, Request, Roster};
use entente_txn::commit::Coordinator;
use serde::Serialize;

use crate::watch::Watch;
use crate::{Error, Node};

/// Who is in the cluster, as far as one node knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Members {
    /// The nodes that have a vote, running or not. During a change, the old and the new together.
    pub voters: Vec<NodeId>,
    /// The nodes without a vote that are in the present view.
    pub non_voters: Vec<NodeId>,
    /// The nodes that have been removed.
    pub removed: Vec<NodeId>,
    /// Whether the voters are being changed.
    pub changing: bool,
}

/// The desk's side of the roster.
pub(crate) struct Registry {
    pub(crate) transport: Arc<dyn Transport>,
    /// With the replicated store: removed nodes that the transport is to forget once the store can spare them.
    pub(crate) departed: Option<Arc<parking_lot::Mutex<BTreeSet<NodeId>>>>,
    /// Set as the node starts.
    pub(crate) roster: Arc<Watch<Option<Roster>>>,
    /// The voters in the storage, if they aren't those that the node was set up with.
    pub(crate) other_voters: Option<BTreeSet<NodeId>>,
    /// The nodes that the storage says are removed. Peers may tell of more at any moment.
    pub(crate) removed_at_start: BTreeSet<NodeId>,
    /// It is told who has been removed.
    coordinator: Option<Coordinator>,
    numbers: u64,
    changes: BTreeMap<u64, Reply<Result<(), Declined>>>,
}

impl Registry {
    pub(crate) fn new(transport: Arc<dyn Transport>) -> Self {
        Self {
            transport,
            departed: None,
            roster: Arc::new(Watch::new(None)),
            other_voters: None,
            removed_at_start: BTreeSet::new(),
            coordinator: None,
            numbers: 0,
            changes: BTreeMap::new(),
        }
    }

    pub(crate) fn attach(&mut self, coordinator: Coordinator, after: &mut After) {
        self.coordinator = Some(coordinator);
        self.tell_coordinator(after);
    }

    fn tell_coordinator(&self, after: &mut After) {
        if let (Some(coordinator), Some(roster)) = (&self.coordinator, self.roster.get()) {
            let coordinator = coordinator.clone();
            after.run(move || coordinator.write_off(roster.removed().iter().copied()));
        }
    }

    pub(crate) fn on_event<E>(&mut self, event: Event<E>, after: &mut After) {
        match event {
            Event::OtherVoters(voters) => self.other_voters = Some(voters),
            Event::Roster(roster) => {
                if self.roster.get().is_none() {
                    self.removed_at_start.clone_from(roster.removed());
                }
                self.roster.set(Some(*roster), after);
                self.tell_coordinator(after);
            }
            Event::Address(id, None)
                if let Some(departed) = &self.departed
                    && self.roster.get().is_some_and(|roster| roster.removed().contains(&id)) =>
            {
                departed.lock().insert(id);
            }
            Event::Address(id, address) => {
                let transport = self.transport.clone();
                after.run(move || transport.set_address(id, address.as_deref()));
            }
            Event::Changed(number, outcome) => {
                self.changes.remove(&number).map(|reply| reply.send(outcome, after));
            }
            _ => {}
        }
    }

    pub(crate) fn on_stop(&mut self, after: &mut After) {
        after.discard((std::mem::take(&mut self.changes), self.coordinator.take()));
    }
}

/// # Changing the members
///
/// Any node can ask for a change, and the cluster makes one at a time while it goes on serving. Holders
/// keep their locks, unless their own node is removed. A new node first [joins](crate::Builder::join).
///
/// Each call returns once its change can't be taken back, or fails with [`Error::Change`] and the
/// reason. It is safe to repeat, and dropping its future doesn't stop the change.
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
            let stack = turn.driver().protocol();
            let (roster, present) = (stack.roster(), stack.view().into_iter().flat_map(|view| view.ids()));
            let removed = roster.removed();
            Members {
                voters: roster.voters().into_iter().collect(),
                non_voters: present.filter(|id| !roster.is_voter(*id) && !removed.contains(id)).collect(),
                removed: removed.iter().copied().collect(),
                changing: roster.is_joint(),
            }
        })
    }

    /// Gives a vote to a node that has joined, and that has storage.
    pub fn add_voter(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.add_voter_async(id))
    }

    /// Removes a node, running or not. Its guards end, and its id is refused from then on.
    ///
    /// A node with no vote needn't be removed: it can simply stop.
    pub fn remove_node(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.remove_node_async(id))
    }

    /// Removes `old` and gives a vote to `new`, as one change.
    pub fn replace_voter(&self, old: impl Into<NodeId>, new: impl Into<NodeId>) -> Result<(), Error> {
        block_on(self.replace_voter_async(old, new))
    }

    /// Has every node look for a voter at `address`, from now on and whatever it was set up with.
    pub fn set_address(&self, id: impl Into<NodeId>, address: &str) -> Result<(), Error> {
        block_on(self.set_address_async(id, address))
    }

    /// [`add_voter`](Self::add_voter) as a future.
    pub async fn add_voter_async(&self, id: impl Into<NodeId>) -> Result<(), Error> {
        self.promote(id.into(), Change::new()).await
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
        self.promote(new.into(), Change::new().remove(old)).await
    }

    /// [`set_address`](Self::set_address) as a future.
    pub async fn set_address_async(&self, id: impl Into<NodeId>, address: &str) -> Result<(), Error> {
        let transport = self.runner().turn(|turn| turn.host().registry.transport.clone());
        transport.check_address(address)?;
        self.change(Change::new().address(id, address)).await
    }

    async fn promote(&self, new: NodeId, change: Change) -> Result<(), Error> {
        #[cfg(feature = "replica")]
        self.check_replica_of(new).await?;
        self.change(change.promote(new)).await
    }

    async fn change(&self, change: Change) -> Result<(), Error> {
        let (reply, answer) = oneshot();
        self.runner().turn(|turn| {
            let desk = turn.host();
            if let Some(error) = &desk.stopped {
                return Err(error.clone());
            }
            desk.registry.numbers += 1;
            let number = desk.registry.numbers;
            desk.registry.changes.insert(number, reply);
            turn.request(Request::Change(number, Box::new(change)));
            Ok(())
        })?;
        match answer.await {
            #[cfg(feature = "replica")]
            Some(Ok(())) => self.replicate_change().await,
            #[cfg(not(feature = "replica"))]
            Some(Ok(())) => Ok(()),
            Some(Err(Declined::NoLeader)) | None => Err(self.why_no_view()),
            Some(Err(why)) => Err(Error::Change(why)),
        }
    }
}
