//! Setting up a coordinator.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use entente_core::{
    Clock, Environment, Inbox, Incarnation, MIN_PACKET, Member, NodeId, Runner, Settings, StartError,
    Storage, Time, Transport, TransportError,
};

use super::clerk::Clerk;
use super::deadlocks::Transactions;
use super::desk::{Desk, Line};
use super::errands::{Errands, Outside, Shared};
use super::pool::Pool;
use super::protocol::Config;
use super::{Coordinator, DecisionLog, Participant};
use crate::{Error, Store};

const MAX_NAME: usize = 64;

/// The choices for a [`Coordinator`].
#[must_use]
pub struct Builder {
    store: crate::Builder,
    /// Each with its name, and whether it commits in one phase.
    participants: Vec<(String, bool, Box<dyn Outside>)>,
    log: Option<Box<dyn Shared>>,
    cluster: Settings,
    diskless: bool,
    patience: Option<Duration>,
    usual_patience: Duration,
    retention: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            store: Store::builder(),
            participants: Vec::new(),
            log: None,
            cluster: Settings::default(),
            diskless: false,
            patience: None,
            usual_patience: Duration::from_secs(2),
            retention: Duration::from_secs(600),
        }
    }
}

impl Builder {
    /// Sets up this node's store. All nodes that share a transaction need the same concurrency control.
    /// The store's timeout and retry limit also hold for the transactions that this node coordinates.
    pub fn store(self, configure: impl FnOnce(crate::Builder) -> crate::Builder) -> Self {
        Self { store: configure(self.store), ..self }
    }

    /// Registers an outside participant. Keep it registered for as long as it may have work in doubt.
    pub fn participant(mut self, participant: impl Participant) -> Self {
        self.participants.push((
            participant.name().to_owned(),
            participant.commits_alone(),
            Box::new(participant),
        ));
        self
    }

    /// Records decisions in a log that nodes share, so that the others can finish this node's
    /// transactions if it dies. A commit in two phases then needs that log.
    #[doc(hidden)]
    pub fn decision_log(self, log: impl DecisionLog) -> Self {
        Self { log: Some(Box::new(log)), ..self }
    }

    /// How long another node may be silent before the transactions that need it, or that it coordinates,
    /// are aborted: 2 seconds by default, and from 10 ms to an hour.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience.clamp(Duration::from_millis(10), Duration::from_secs(3600))), ..self }
    }

    /// For how much of its running time it can [tell](Coordinator::outcome) how a transaction ended: 10
    /// minutes by default, and at least a second. If more than 262,144 commit in that time, it may keep only
    /// that many.
    pub fn remember_outcomes(self, retention: Duration) -> Self {
        Self { retention: retention.max(Duration::from_secs(1)), ..self }
    }

    /// What a `Node` knows: its cluster's name, the patience that suits its lease, and whether its storage
    /// is only memory.
    #[doc(hidden)]
    pub fn for_node(self, cluster: &str, usual_patience: Duration, diskless: bool) -> Self {
        Self { cluster: Settings::new(cluster), usual_patience, diskless, ..self }
    }

    /// Starts a coordinator that has no cluster, as node 0. It finishes what its last run left undone.
    pub fn open(self, storage: impl Storage) -> Result<Coordinator, Error> {
        #[expect(clippy::disallowed_methods, reason = "this is the clock")]
        self.start(NodeId(0), Alone(Instant::now()), Alone(Instant::now()), storage)
    }

    /// Starts one node of a cluster. It keeps the logs `commit` and `store` in `storage`.
    pub fn start(
        self,
        id: impl Into<NodeId>,
        transport: impl Transport,
        clock: impl Clock,
        storage: impl Storage,
    ) -> Result<Coordinator, Error> {
        self.start_on(id.into(), Arc::new(transport), Arc::new(clock), Arc::new(storage))
    }

    fn start_on(
        self,
        id: NodeId,
        transport: Arc<dyn Transport>,
        clock: Arc<dyn Clock>,
        storage: Arc<dyn Storage>,
    ) -> Result<Coordinator, Error> {
        let (mut outside, mut participants) = (BTreeMap::new(), BTreeMap::new());
        for (name, alone, participant) in self.participants {
            if !(1..=MAX_NAME).contains(&name.len()) {
                return Err(Error::Invalid(format!(
                    "the participant {name:?} needs a name of 1 to {MAX_NAME} bytes"
                )));
            } else if outside.insert(name.clone(), alone).is_some() {
                return Err(Error::Invalid(format!("two participants are called {name:?}")));
            }
            participants.insert(name, (participant, false.into()));
        }
        // The store's own transactions get ids of another life, of which the coordinator will say nothing.
        let incarnation = Incarnation(foldhash::quality::RandomState::default().hash_one(id));
        let store = self.store.origin(Member { id, incarnation }).open(storage.clone())?;
        let patience = self.patience.unwrap_or(self.usual_patience);
        let config = Config {
            concurrency: store.concurrency(),
            patience,
            diskless: self.diskless,
            retention: self.retention,
            shared: self.log.is_some(),
            peers: transport.peers(),
            outside,
            #[cfg(test)]
            flaw: None,
        };
        let (line, pool) = (Line::default(), Pool::default());
        let clerk = Clerk::new(line.clone(), pool.clone());
        let sealed = Default::default();
        let errands = Arc::new(Errands { participants, sealed, log: self.log, line: line.clone(), pool });
        let environment =
            Environment::new(id, transport, clock, &*storage).log("commit").settings(self.cluster);
        let desk = Desk::new(clerk.clone(), errands.clone());
        let runner = Runner::start(Transactions::new(config, store.clone()), desk, environment);
        line.connect(runner.as_ref().ok().map(Runner::downgrade));
        let runner = runner.map_err(|error| match error {
            StartError::Storage(error) => error.into(),
            other => Error::Invalid(other.to_string()),
        })?;
        clerk.open(store.clone(), id);
        Ok(Coordinator::new(runner, store, errands, patience))
    }
}

/// The transport and the clock of a coordinator with no peers.
struct Alone(Instant);

impl Transport for Alone {
    fn start(&self, _: Inbox) -> Result<(), TransportError> {
        Ok(())
    }

    fn send(&self, _: NodeId, _: &[u8]) {}

    fn max_packet(&self) -> usize {
        MIN_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        Vec::new()
    }
}

impl Clock for Alone {
    #[expect(clippy::disallowed_methods, reason = "this is the clock")]
    fn now(&self) -> Time {
        Time::ZERO + self.0.elapsed()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("store", &self.store).finish_non_exhaustive()
    }
}
