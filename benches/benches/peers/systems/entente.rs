//! Our own nodes: one to a worker, over TCP, with file storage and the default settings.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use entente::mutex_algos::algorithms::AnyAlgorithm;
use entente::protocol::Transport;
use entente::{Concurrency, Error, Guard, Node, Operations, Owner, Table, Tcp};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::certificates::Credentials;
use super::crowd::Tenant;
use super::{Name, Question, Session, Spec, System, Verdict};
use crate::deployment::Deployment;
use crate::load::{Meter, Plan, Tally, now};
use crate::process::{address, eventually, free_ports, scratch};
use crate::relay;
use crate::stores::{decode, key};
use crate::workloads::bank::{ACCOUNTS, OPENING};
use crate::workloads::hot_key::Counting;

pub(crate) const NAME: &str = "Entente";

/// The nodes that have the bank's accounts.
const PLACES: [u64; 2] = [1, 2];
const TABLE: &str = "bench";
const COUNTERS: Table<u8, i64> = Table::new("counters");

/// In a cluster of two, the node that `node` is not.
fn other_place(node: &Node) -> u64 {
    PLACES[usize::from(node.id() == PLACES[0].into())]
}

/// What all nodes of a cluster share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub(crate) nodes: usize,
    /// The name of a mutex algorithm, in place of the default.
    pub(crate) mutex: Option<String>,
    pub(crate) concurrency: Concurrency,
    /// What each link adds, one way.
    pub(crate) delay: Duration,
    pub(crate) replicated: bool,
    pub(crate) tls: bool,
}

impl Cluster {
    pub(crate) fn of(nodes: usize) -> Self {
        Self {
            nodes,
            mutex: None,
            concurrency: Concurrency::default(),
            delay: Duration::ZERO,
            replicated: false,
            tls: false,
        }
    }

    pub(crate) fn deploy(self) -> Result<Deployment> {
        let (directory, ports) = (scratch()?, free_ports(self.nodes)?);
        let dialled =
            ports.iter().map(|port| relay::delayed(*port, self.delay)).collect::<Result<Vec<_>>>()?;
        let mut credentials =
            self.tls.then(|| Credentials::issue(self.nodes)).transpose()?.into_iter().flatten();
        let spec = |(id, port): (u64, u16)| {
            let (cluster, directory) = (self.clone(), directory.path().join(id.to_string()));
            Spec::Entente(Member {
                cluster,
                id,
                port,
                dialled: dialled.clone(),
                directory,
                credentials: credentials.next(),
            })
        };
        let specs = Vec::from_iter((1..).zip(ports).map(spec));
        let deployment = Deployment::new(NAME, directory, Vec::new(), specs)?;
        put_leader_last(&deployment)?;
        Ok(deployment)
    }
}

/// Waits until all nodes are members, and makes their leader the last worker.
pub(crate) fn put_leader_last(deployment: &Deployment) -> Result<()> {
    let mut workers = deployment.workers.borrow_mut();
    eventually(|| {
        let answers =
            workers.iter_mut().map(|worker| worker.ask(Question::Leads)).collect::<Result<Vec<_>>>()?;
        let Some(at) = answers.iter().position(|answer| *answer == 1) else { bail!("no node leads") };
        workers[at..].rotate_left(1);
        Ok(())
    })
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    cluster: Cluster,
    id: u64,
    port: u16,
    /// Where each node is reached, from node 1 on.
    dialled: Vec<u16>,
    directory: PathBuf,
    credentials: Option<Credentials>,
}

impl Member {
    pub(super) fn start(self) -> Result<Running> {
        let peers = (1..).zip(&self.dialled).filter(|(id, _)| *id != self.id);
        let tcp = peers.fold(Tcp::listen(address(self.port)), |tcp, (id, port)| tcp.peer(id, address(*port)));
        let tcp = self.credentials.map(|it| it.tls()).transpose()?.into_iter().fold(tcp, Tcp::tls);
        let mut builder =
            Node::builder(self.id).tcp(tcp).data_dir(self.directory).concurrency(self.cluster.concurrency);
        if let Some(name) = self.cluster.mutex {
            builder = builder.mutex(name.parse::<AnyAlgorithm>()?);
        }
        #[cfg(feature = "replica")]
        let builder = if self.cluster.replicated { builder.replicated() } else { builder };
        Ok(Running { node: builder.start()?, nodes: self.cluster.nodes, held: RefCell::default() })
    }
}

pub(super) struct Running {
    node: Node,
    nodes: usize,
    held: RefCell<Vec<Guard>>,
}

impl Running {
    pub(super) fn client(ports: &[u16]) -> Result<Self> {
        Ok(Self { node: Holder::connect(ports, 0)?.node, nodes: ports.len(), held: RefCell::default() })
    }
}

/// The ports of the workers that are members.
pub(crate) fn ports_of(deployment: &Deployment) -> Vec<u16> {
    let port = |spec: &Spec| if let Spec::Entente(member) = spec { Some(member.port) } else { None };
    deployment.workers.borrow().iter().filter_map(|worker| port(&worker.spec)).collect()
}

/// A client of a crowd.
pub(crate) struct Holder {
    guard: Option<Guard>,
    pub(crate) node: Node,
    tcp: Arc<Tcp>,
}

impl Tenant for Holder {
    fn connect(ports: &[u16], _: usize) -> Result<Self> {
        let tcp = Arc::new(Tcp::connect(ports.iter().copied().map(address)));
        let node = Node::client(tcp.clone()).start()?;
        eventually(|| Ok(node.readiness()?))?;
        Ok(Self { guard: None, node, tcp })
    }

    fn hold(&mut self, name: &str) -> Result<()> {
        self.guard = Some(self.node.lock_timeout(name, Duration::from_secs(30))?);
        Ok(())
    }

    fn still_holds(&self) -> Result<bool> {
        Ok(self.guard.as_ref().is_some_and(Guard::is_valid))
    }

    /// The transport stops first, so neither the release nor the goodbye leaves.
    fn die(self) {
        self.tcp.stop();
    }
}

impl System for Running {
    fn session(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(Client::of(self.node.clone())))
    }

    fn owner(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(Client { owner: Some(self.node.owner()), ..Client::of(self.node.clone()) }))
    }

    /// As tasks on one thread of tokio.
    fn multiplex(&self, clients: usize, plan: Plan, gate: &dyn Fn() -> u64) -> Result<Tally> {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let start = gate();
        let client = |node: Node| async move {
            let (mut meter, mut name) = (Meter::start_at(start, plan), Name::new());
            while meter.has_steps_left() {
                let began = meter.begin_step();
                node.lock_async(name.next()).await?.release();
                meter.end_step(began, 1);
            }
            anyhow::Ok(meter.finish())
        };
        let tallies = runtime.block_on(async {
            JoinSet::from_iter((0..clients).map(|_| client(self.node.clone()))).join_all().await
        });
        tallies.into_iter().try_fold(Tally::default(), |all, tally| Ok(all.merge(tally?)))
    }

    fn answer(&self, question: Question) -> Result<i64> {
        let node = &self.node;
        Ok(match question {
            Question::Leads => eventually(|| {
                let status = node.status();
                ensure!(
                    status.view.as_ref().is_some_and(|view| view.members().len() == self.nodes),
                    "{status}"
                );
                Ok(status.leader == Some(node.id()))
            })?
            .into(),
            Question::Hold(count) => {
                let (mut held, mut name) = (self.held.borrow_mut(), Name::new());
                while held.len() < count {
                    held.push(node.lock(name.next())?);
                }
                ensure!(held.iter().all(Guard::is_valid), "a lock was lost");
                held.len() as i64
            }
            Question::Leave => {
                let began = now();
                node.shutdown();
                began as i64
            }
            Question::OpenAccounts => node.try_transact(|txn| {
                for (place, account) in
                    PLACES.into_iter().flat_map(|place| (0..ACCOUNTS).map(move |n| (place, n)))
                {
                    txn.on(place).put(TABLE, key(account), OPENING.to_le_bytes())?;
                }
                anyhow::Ok(0)
            })?,
            Question::Money => node.try_transact(|txn| {
                let rows = [txn.on(PLACES[0]).scan(TABLE, ..)?, txn.on(PLACES[1]).scan(TABLE, ..)?];
                rows.into_iter().flatten().map(|(_, value)| decode(Some(value))).sum::<Result<i64>>()
            })?,
            #[cfg(feature = "replica")]
            Question::Keys => node.replica()?.read(|txn| txn.scan(TABLE, ..))?.len() as i64,
            #[cfg(feature = "replica")]
            Question::Size => node.replica()?.status()?.size as i64,
            Question::Count(Counting::Remote | Counting::RemotePlain) => {
                node.transact(|txn| COUNTERS.get(&mut txn.on(other_place(node)), &0))?.unwrap_or(0)
            }
            #[cfg(feature = "replica")]
            Question::Count(_) => node.replica()?.read(|txn| COUNTERS.get(txn, &0))?.unwrap_or(0),
            _ => bail!("a node can't answer {question:?}"),
        })
    }
}

pub(crate) struct Client {
    node: Node,
    owner: Option<Owner>,
    held: Vec<Guard>,
}

impl Client {
    pub(crate) fn of(node: Node) -> Self {
        Self { node, owner: None, held: Vec::new() }
    }
}

impl Session for Client {
    fn lock(&mut self, name: &str) -> Result<Verdict> {
        let guard = match &self.owner {
            Some(owner) => owner.lock(name),
            None => self.node.lock(name),
        };
        if matches!(guard, Err(Error::Deadlock(_))) {
            return Ok(Verdict::Deadlock);
        }
        Ok(Verdict::Granted(Some(self.held.push_mut(guard?).token().get())))
    }

    fn unlock(&mut self) -> Result<()> {
        self.held.clear();
        Ok(())
    }

    fn transfer(&mut self, accounts: [u32; 2], amount: i64) -> Result<()> {
        self.node.try_transact(|txn| {
            for ((place, account), change) in PLACES.into_iter().zip(accounts).zip([-amount, amount]) {
                let balance = decode(txn.on(place).get_for_update(TABLE, key(account))?)?;
                txn.on(place).put(TABLE, key(account), (balance + change).to_le_bytes())?;
            }
            Ok(())
        })
    }

    #[cfg(feature = "replica")]
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        Ok(self.node.replica()?.transact(|txn| txn.put(TABLE, key, value))?)
    }

    fn count(&mut self, counting: Counting) -> Result<u64> {
        let (node, mut tries) = (&self.node, 0);
        match counting {
            Counting::Remote | Counting::RemotePlain => node.transact(|txn| {
                tries += 1;
                let txn = &mut txn.on(other_place(node));
                let count = match counting {
                    Counting::Remote => COUNTERS.get_for_update(txn, &0)?,
                    _ => COUNTERS.get(txn, &0)?,
                };
                COUNTERS.put(txn, &0, &(count.unwrap_or(0) + 1))
            })?,
            #[cfg(feature = "replica")]
            Counting::Replicated => node.replica()?.transact(|txn| {
                tries += 1;
                let count = COUNTERS.get_for_update(txn, &0)?;
                COUNTERS.put(txn, &0, &(count.unwrap_or(0) + 1))
            })?,
            #[cfg(feature = "replica")]
            Counting::Atomic => return Ok(node.replica()?.table(COUNTERS).add(&0, 1).map(|_| 1)?),
            #[cfg(not(feature = "replica"))]
            _ => bail!("the replicated store isn't built"),
        }
        Ok(tries)
    }
}
