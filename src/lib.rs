//! Locks, leader election and transactions among the copies of a service, with no separate server to run.
//!
//! Each copy starts a [`Node`]: three as voters, and any number as [clients](Node::client). A [`Guard`]
//! shows that a lock is held, and carries a [`FencingToken`] that is higher than that of every earlier grant.
//!
//! ```
//! use entente::Node;
//!
//! let cluster = Node::local_cluster(3)?;
//! let guard = cluster[0].lock("nightly-report")?;
//! assert!(cluster[1].try_lock("nightly-report").is_err());
//!
//! let token = guard.token();
//! drop(guard);
//! assert!(cluster[1].lock("nightly-report")?.token() > token);
//! # Ok::<(), entente::Error>(())
//! ```
//!
//! Every call that waits has a twin that returns a future, which works on any executor and is safe
//! to drop at any point. The algorithms are crates of their own, re-exported here as modules.

mod cluster;
mod data;
mod error;
mod locks;
mod node;
mod recipes;

pub use entente_core::wait::block_on;
pub use entente_core::{Clock, FencingToken, NodeId, Storage, Transport, View};
pub use entente_election::views::Declined;
pub use entente_io::Tcp;
#[cfg(feature = "tls")]
pub use entente_io::Tls;
#[cfg(feature = "replica")]
pub use entente_replica::{self as replica, Backup, Replica};
pub use entente_txn::commit::{Outcome, Transaction};
pub use entente_txn::{Concurrency, Fence, Operations, Table, TransactionId};
pub use {
    entente_core as protocol, entente_deadlock as deadlock, entente_election as election, entente_io as io,
    entente_mutex_algos as mutex_algos, entente_txn as txn,
};

pub use self::cluster::members::Members;
pub use self::cluster::overview::{ClusterStatus, CopyStatus, MemberStatus};
pub use self::cluster::settings::{ClusterSettings, SettingsChange};
#[cfg(feature = "replica")]
pub use self::data::directory::{Recovery, StoredNode};
pub use self::error::Error;
pub use self::locks::acquire::{Acquiring, LockRequest, Progress};
pub use self::locks::campaign::Term;
pub use self::locks::elections::{Election, Observer};
pub use self::locks::grant::{Lost, Wanted};
pub use self::locks::guard::{Guard, Leadership};
pub use self::locks::holder::{Holder, TopicObserver};
pub use self::locks::inspection::{Claimant, LockCursor, LockPage, LockState};
pub use self::locks::kind::{LockKind, LockName};
pub use self::locks::leader::Leader;
pub use self::locks::lock_all::LockAllRequest;
pub use self::locks::owner::Owner;
pub use self::locks::semaphore::Semaphore;
pub use self::locks::topic::Topic;
pub use self::node::Node;
pub use self::node::builder::Builder;
pub use self::node::local_cluster::LocalCluster;
pub use self::node::status::{Claim, Status};
pub use self::recipes::group::{Group, Membership};
#[cfg(feature = "replica")]
pub use self::recipes::mirror::{Mirror, Snapshot};
#[cfg(feature = "replica")]
pub use self::recipes::periodic::{MissedTicks, Periodic, Tick};
pub use self::recipes::shards::{Shard, Shards};

#[cfg(doctest)]
#[doc = include_str!("../docs/distributed-transactions.md")]
struct DistributedTransactions;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/algorithms.md")]
struct Algorithms;

#[cfg(doctest)]
#[doc = include_str!("../docs/clients.md")]
struct Clients;

#[cfg(doctest)]
#[doc = include_str!("../docs/deadlocks.md")]
struct Deadlocks;

#[cfg(doctest)]
#[doc = include_str!("../docs/observability.md")]
struct Observability;

#[cfg(doctest)]
#[doc = include_str!("../docs/operating.md")]
struct Operating;

#[cfg(doctest)]
#[doc = include_str!("../docs/getting-started.md")]
struct GettingStarted;

#[cfg(all(doctest, feature = "replica"))]
#[doc = include_str!("../docs/replication.md")]
struct Replication;

#[cfg(all(doctest, feature = "replica"))]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[cfg(doctest)]
#[doc = include_str!("../docs/custom-io.md")]
struct CustomIo;

#[cfg(all(doctest, feature = "tls"))]
#[doc = include_str!("../docs/security.md")]
struct Security;
