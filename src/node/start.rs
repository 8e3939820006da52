//! Checking a builder's settings, and starting the node's parts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use entente_core::internal::{Driver, Multiplexer, measure};
use entente_core::runtime::TaskKind;
use entente_core::wait::Watch;
use entente_core::{
    Environment, FencingToken, Incarnation, MIN_PACKET, Member, NodeId, Runner, Settings, StartError,
    Storage, Transport,
};
use entente_election::views::{self, Declined, LEASES, MAX_VOTERS, Views};
use entente_io::{FileStorage, LocalNetwork, MemoryStorage};
use entente_mutex_algos::locks::ALGORITHM_SETTING;
use entente_mutex_algos::{Algorithm, Locks};
use entente_txn::internal::{Callers, CoordinatorControl, NodeSetup, start_coordinator};

use super::builder::{Builder, Place};
use super::host::{NodeHost, Stack};
use super::parts::{COMMIT_CHANNEL, Parts, REPLICA_CHANNEL, VIEWS_CHANNEL};
use super::status::list;
use super::{Node, supervisor};
use crate::cluster::calls::CallHost;
use crate::cluster::host::ClusterHost;
use crate::data::setup::ReplicaSetup;
use crate::error::Error;
use crate::locks::detector::{self, Detector};
use crate::locks::host::LockHost;

const MAX_CLUSTER_NAME: usize = 128;
const MAX_PROCESS_NAME: usize = 128;
/// Half of the tokens' range, so that the other half is left for epochs to come.
pub(crate) const MAX_TOKEN_FLOOR: u64 = 1 << 62;
pub(crate) const VIEWS_LOG: &str = "views";
/// An empty log that exists only while a backup is being put into the storage.
pub(crate) const RESTORING_LOG: &str = "restoring";

/// How long a silent node holds up a transaction. Very short leases are for quick failover, which is no
/// reason to abort at every hiccup.
pub(super) fn commit_timeout(lease: Duration) -> Duration {
    (2 * lease).clamp(Duration::from_millis(500), Duration::from_secs(8))
}

pub(crate) fn check_cluster_name(name: &str) -> Result<(), String> {
    let refusal = || format!("the cluster name must have from 1 to {MAX_CLUSTER_NAME} bytes");
    (1..=MAX_CLUSTER_NAME).contains(&name.len()).then_some(()).ok_or_else(refusal)
}

pub(crate) fn check_member_id(id: NodeId) -> Result<(), String> {
    let (first, last) = (NodeId::client(0), NodeId::UNKNOWN);
    let refusal = || format!("id {id} is reserved: ids from {first} to {last} are for clients");
    (!id.is_client()).then_some(()).ok_or_else(refusal)
}

impl Builder {
    /// Starts the node. It doesn't wait for peers, which may start in any order; locks do.
    ///
    /// It blocks while it reads the node's storage, which takes long only if its stores hold much.
    pub fn start(mut self) -> Result<Node, Error> {
        if self.is_client {
            self.become_client()?;
        }
        measure::register_all();
        let id = self.id;
        let transport =
            self.transport.take().unwrap_or_else(|| Arc::new(LocalNetwork::new([id]).transport(id)));
        let token_floor = self.replica.token_floor(self.token_floor)?;
        let voters = self.check(&*transport, token_floor).map_err(Error::Invalid)?;
        let diskless = self.place.is_none();
        let storage: Arc<dyn Storage> = match self.place.take() {
            Some(Place::Directory(directory)) => Arc::new(FileStorage::open(directory)?),
            Some(Place::Storage(storage)) => storage,
            None if self.joins => Arc::new(MemoryStorage::new()),
            None => {
                return Err(Error::Invalid(
                    "a node needs a place for its state: call `data_dir` or `storage`".into(),
                ));
            }
        };
        let config = match self.joins {
            true => views::Config::joining(voters.iter().copied().filter(|peer| *peer != id)),
            false => views::Config::new(voters.iter().copied()),
        };
        let config = (config.diskless(diskless).lease(self.lease).rank(self.rank).preempt(self.preempt))
            .bootstrap(self.bootstrap)
            .max_clients(self.max_clients)
            .settings(self.service_settings())
            .token_floor(token_floor)
            .await_token_floor(self.replica.restores() && !self.joins);
        let epoch;
        (epoch, self.lease) = self.check_storage(&config, &voters, &*storage)?;

        let multiplexer = Multiplexer::start(transport, id, &self.cluster)?;
        let setup = ReplicaSetup {
            id,
            cluster: self.cluster.clone(),
            founders: if self.joins { BTreeSet::new() } else { voters },
            lease: self.lease,
            bootstrap: self.bootstrap,
            diskless,
            token_floor: self.token_floor,
            epoch,
            runtime: self.runtime.clone(),
        };
        self.start_parts(config, setup, storage, multiplexer.clone()).inspect_err(|_| multiplexer.stop())
    }

    /// A client starts as a diskless node that joins would, under an id that tells every layer what it is.
    fn become_client(&mut self) -> Result<(), Error> {
        if self.place.is_some() || self.replica.keeps_copy() {
            let why =
                "a client keeps no data: leave out `data_dir`, `storage` and `replicated`, or `join` instead";
            return Err(Error::Invalid(why.into()));
        }
        let draw = if self.id.is_operator() { NodeId::operator } else { NodeId::client };
        (self.id, self.joins) = (draw(self.runtime.random()), true);
        self.algorithm = Default::default();
        Ok(())
    }

    /// The voters, once everything has been found usable.
    fn check(&self, transport: &dyn Transport, token_floor: u64) -> Result<BTreeSet<NodeId>, String> {
        let Self { id, lease, .. } = self;
        if !LEASES.contains(lease) {
            return Err(Declined::Lease(*lease).to_string());
        }
        check_cluster_name(&self.cluster)?;
        if token_floor > MAX_TOKEN_FLOOR {
            let epochs = FencingToken::MAX_EPOCH.saturating_sub(FencingToken::epoch_above(token_floor));
            return Err(format!(
                "a token floor of {token_floor} leaves only {epochs} epochs: the limit is 2^62"
            ));
        }
        if transport.max_packet() < MIN_PACKET {
            return Err(format!("the transport must carry packets of at least {MIN_PACKET} bytes"));
        }
        let mut voters = BTreeSet::from([*id]);
        if let Some(twice) = transport.peers().into_iter().find(|peer| !voters.insert(*peer)) {
            let whose = if twice == *id { "this node and for a peer" } else { "two peers" };
            return Err(format!("id {twice} is used twice: for {whose}"));
        }
        voters.iter().filter(|it| *it != id || !self.is_client).try_for_each(|it| check_member_id(*it))?;
        if self.max_clients > views::MAX_CLIENTS {
            return Err(format!(
                "{} clients are too many: the limit is {}",
                self.max_clients,
                views::MAX_CLIENTS
            ));
        }
        if self.joins && voters.len() == 1 && !self.is_client {
            return Err("a node that joins needs a peer to join through".into());
        }
        if voters.len() > MAX_VOTERS && !self.joins {
            return Err(format!(
                "a cluster of {} voters is too large: the limit is {MAX_VOTERS}",
                voters.len()
            ));
        }
        Ok(voters)
    }

    /// Makes sure that the storage is this node's before anything is written to it, and gives its epoch and lease.
    fn check_storage(
        &self,
        config: &views::Config,
        voters: &BTreeSet<NodeId>,
        storage: &dyn Storage,
    ) -> Result<(u64, Duration), Error> {
        if storage.list()?.iter().any(|log| log == RESTORING_LOG) {
            return Err(Error::Invalid("a restore into this storage was cut short; run it again".into()));
        }
        let (me, stack) = (
            Member { id: self.id, incarnation: Incarnation(0) },
            self.stack(config.clone(), Callers::default()),
        );
        let (driver, _log) =
            Driver::open(me, stack, Settings::new(&self.cluster), MIN_PACKET, storage, VIEWS_LOG)?;
        let stored = driver.protocol();
        if let Some(other) = stored.other_voters() {
            let (name, stored, given) = ("set of voters".into(), list(&other), list(voters));
            return Err(StartError::SettingChanged { name, stored, given }.into());
        } else if stored.is_initialized() && stored.is_removed(self.id) {
            return Err(Error::Removed);
        }
        Ok((stored.epoch(), stored.settings().lease()))
    }

    fn stack(&self, config: views::Config, callers: Callers) -> Stack {
        let locks = Locks::new(self.algorithm.clone(), self.locks);
        let detector = Detector::new(locks, self.victim, self.detect_deadlocks).with_callers(callers);
        Views::new(config, self.election.clone(), detector)
    }

    /// The settings of the locks, with which this node would found a cluster.
    fn service_settings(&self) -> Settings {
        let settings = Settings::empty().with(ALGORITHM_SETTING, self.algorithm.name());
        self.locks.describe(settings.with(detector::VICTIM_SETTING, detector::describe(self.victim)))
    }

    /// The views start last, since they need to know what the replicated store holds. Until they do, no peer
    /// is admitted.
    fn start_parts(
        mut self,
        mut config: views::Config,
        setup: ReplicaSetup,
        storage: Arc<dyn Storage>,
        multiplexer: Multiplexer,
    ) -> Result<Node, Error> {
        let (id, lease, runtime, diskless) = (self.id, self.lease, self.runtime.clone(), setup.diskless);
        let channel = multiplexer.channel(REPLICA_CHANNEL);
        let replica = std::mem::take(&mut self.replica).start(setup, channel, storage.clone())?;

        let mut coordinator = std::mem::take(&mut self.coordinator);
        if let Some(replica) = &replica {
            coordinator = replica.attach(coordinator);
            config = replica.state().into_iter().fold(config, views::Config::replica);
        }
        let (cluster, timeout) = (self.cluster.clone(), commit_timeout(lease));
        let setup =
            NodeSetup { id, cluster, timeout, diskless, victim: self.victim, runtime: runtime.clone() };
        let coordinator =
            start_coordinator(coordinator, setup, multiplexer.channel(COMMIT_CHANNEL), storage.clone())?;

        let channel = multiplexer.channel(VIEWS_CHANNEL);
        let config = channel.address().iter().fold(config, |config, address| config.address(address));
        let dialled = channel.peers().into_iter().filter_map(|peer| Some((peer, channel.address_of(peer)?)));
        let config = dialled.fold(config, |config, (peer, address)| config.contact_address(peer, &address));
        let address = channel.address();
        let incarnation = Incarnation(runtime.random());
        let (membership, stopping) = (Arc::new(Watch::new(Default::default())), Arc::new(Watch::new(None)));
        let bridge = CoordinatorControl::of(&coordinator).bridge();
        let host = NodeHost {
            id,
            locks: LockHost::new(id, runtime.clone(), self.locks.cached_names()),
            cluster: ClusterHost::new(multiplexer.clone(), incarnation, membership.clone()),
            transactions: bridge.clone(),
            calls: CallHost::new(incarnation.0),
            stopped: None,
            stopping: stopping.clone(),
            runtime: runtime.clone(),
        };
        let environment = Environment::on(runtime.clone(), id, channel, &*storage).incarnation(incarnation);
        let environment = environment.log(VIEWS_LOG).settings(Settings::new(&self.cluster));
        let views = Runner::start(self.stack(config, bridge.callers.clone()), host, environment)?;
        let carrier = views.downgrade();
        bridge.connect(move |to, message| {
            carrier.turn(|turn| {
                turn.request(views::Request::Service(detector::Request::Carry(to, Box::new(message))))
            });
        });

        let mut process = self.process.unwrap_or_else(entente_io::process_name);
        process.truncate(process.floor_char_boundary(MAX_PROCESS_NAME));
        let parts = Arc::new(Parts {
            owners: 1.into(),
            id,
            process,
            address,
            runtime: runtime.clone(),
            multiplexer,
            loans: views.turn(|turn| turn.protocol().service().loans()),
            views,
            coordinator,
            replica,
            storage: Some(storage).into(),
            membership,
            last_in_view: None.into(),
            stopping,
            stopped: Arc::new(Watch::new(None)),
        });
        parts.views.turn(|turn| turn.host().calls.node = Arc::downgrade(&parts));
        let dedicated = |name: &str| TaskKind::Dedicated(name.into());
        let no_thread = |error: std::io::Error| StartError::Thread(error.to_string());
        runtime.spawn(dedicated("entente-node"), supervisor::supervise(parts.clone())).map_err(no_thread)?;
        // From here on, dropping the node stops it.
        let node = Node::new(parts.clone());
        runtime
            .spawn(dedicated("entente-relay"), supervisor::relay(parts, self.victim))
            .map_err(no_thread)?;
        Ok(node)
    }
}
