//! The systems that workers talk to, behind one interface.
//!
//! The clients for Redis and PostgreSQL speak the wire protocol on a blocking socket. A library would add
//! its own cost to the peer's, so these are at least as quick as what a user would have.

mod certificates;
mod crowd;
pub(crate) mod entente;
pub(crate) mod etcd;
mod grpc;
pub(crate) mod hiqlite;
pub(crate) mod postgres;
pub(crate) mod redis;
pub(crate) mod zookeeper;

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use self::crowd::Crowd;
pub(crate) use self::crowd::Tenant;
use crate::floor::Echo;
use crate::load::{Plan, Tally, now};
use crate::workloads::hot_key::Counting;

/// What a worker is to be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Spec {
    Entente(entente::Member),
    /// One client of the voters at these ports.
    EntenteClient(Vec<u16>),
    EntenteCrowd(Vec<u16>),
    Etcd(u16),
    EtcdCrowd(Vec<u16>),
    Redis(redis::Recipe, Vec<u16>),
    Hiqlite(hiqlite::Member),
    Postgres(Vec<u16>),
    /// Curator, through the gateway at this port.
    ZooKeeper(u16),
    /// It listens at this port, and may poll its socket.
    Echo(u16, bool),
}

impl Spec {
    pub(crate) fn start(self) -> Result<Box<dyn System>> {
        Ok(match self {
            Self::Entente(member) => Box::new(member.start()?),
            Self::EntenteClient(ports) => Box::new(entente::Running::client(&ports)?),
            Self::EntenteCrowd(ports) => Box::new(Crowd::<entente::Holder>::new(ports)?),
            Self::EtcdCrowd(ports) => Box::new(Crowd::<etcd::Holder>::new(ports)?),
            Self::Etcd(port) => Box::new(etcd::Etcd::connect(port)?),
            Self::Redis(recipe, ports) => Box::new(redis::Redis(recipe, ports)),
            Self::Hiqlite(member) => Box::new(member.start()?),
            Self::Postgres(ports) => Box::new(postgres::Postgres(ports)),
            Self::ZooKeeper(port) => Box::new(zookeeper::Curator(port)),
            Self::Echo(port, polls) => Box::new(Echo::start(port, polls)?),
        })
    }
}

/// What can be asked of a worker's system. The answer is a number.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    /// 1 if this worker's node leads the cluster, else 0. It waits until every node is a member.
    Leads,
    /// Takes locks until it holds this many.
    Hold(usize),
    /// Leaves the cluster. The answer is the time at which it began to.
    Leave,
    /// Opens the bank's accounts in both places.
    OpenAccounts,
    /// The sum of all balances.
    Money,
    /// How many keys have been put.
    Keys,
    /// The size of the replicated store's data, in bytes.
    Size,
    /// How much has been added to the counter.
    Count(Counting),
    /// Adds this many clients to a crowd.
    Connect(usize),
    /// Has each client of a crowd take a lock.
    HoldOneEach,
    /// Has ten clients of a crowd die each second, and ten start. The answer is how many had lost their locks.
    Churn(Duration),
    /// How many clients of a crowd have lost their locks.
    Lost,
}

/// A worker's node, or its way to a peer's servers. Each does only what its workloads need.
pub(crate) trait System {
    fn session(&self) -> Result<Box<dyn Session>> {
        bail!("this system has no clients")
    }

    /// A client that may hold one lock while it waits for another.
    fn owner(&self) -> Result<Box<dyn Session>> {
        self.session()
    }

    /// Runs clients that have no threads of their own, from the time that `gate` returns.
    fn multiplex(&self, _clients: usize, _plan: Plan, _gate: &dyn Fn() -> u64) -> Result<Tally> {
        bail!("this system doesn't multiplex")
    }

    fn answer(&self, question: Question) -> Result<i64> {
        bail!("this system can't answer {question:?}")
    }
}

pub(crate) enum Verdict {
    /// With a fencing token, if the system gives one.
    Granted(Option<u64>),
    Deadlock,
}

impl Verdict {
    pub(crate) fn token(self) -> Result<Option<u64>> {
        let Self::Granted(token) = self else { bail!("a deadlock was reported where there is none") };
        Ok(token)
    }
}

/// One client.
pub(crate) trait Session: Send {
    fn lock(&mut self, name: &str) -> Result<Verdict>;

    /// Releases all that it holds, and fails if the system says that it didn't hold it.
    fn unlock(&mut self) -> Result<()>;

    /// Takes and releases a new name, through a change of leader. Returns the time of the grant.
    fn probe(&mut self) -> Result<u64> {
        self.lock(Name::new().next())?;
        let granted = now();
        self.unlock().map(|()| granted)
    }

    /// Takes `amount` from an account in the first place, and gives it to one in the second.
    fn transfer(&mut self, _accounts: [u32; 2], _amount: i64) -> Result<()> {
        bail!("this system has no transactions")
    }

    fn put(&mut self, _key: &str, _value: &[u8]) -> Result<()> {
        bail!("this system stores nothing")
    }

    /// Adds one to the counter, and says how many tries that took.
    fn count(&mut self, _counting: Counting) -> Result<u64> {
        bail!("this system has no counter")
    }
}

/// A supply of names that no other client of any process has.
pub(crate) struct Name {
    owner: u64,
    count: u64,
    text: String,
}

impl Name {
    pub(crate) fn new() -> Self {
        static CLIENTS: AtomicU64 = AtomicU64::new(0);
        let owner = u64::from(std::process::id()) << 20 | CLIENTS.fetch_add(1, Relaxed);
        Self { owner, count: 0, text: format!("{owner:011x}-") }
    }

    /// A number that is this client's alone, and not 0.
    pub(crate) fn owner(&self) -> u64 {
        self.owner
    }

    pub(crate) fn next(&mut self) -> &str {
        self.count += 1;
        self.text.truncate(12);
        let _ = write!(self.text, "{:x}", self.count);
        &self.text
    }
}
