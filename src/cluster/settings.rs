//! Reading and changing the settings that all nodes share.

use std::time::Duration;

use entente_core::wait::block_on;
use entente_deadlock::Victim;
use entente_election::views::{self, Change, Declined, ELECTION_SETTING, LEASES};
use entente_election::{AnyElection, Election};
use entente_mutex_algos::Algorithm;
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::locks::{ALGORITHM_SETTING, CACHE_SETTING};
use serde::Serialize;

use crate::error::Error;
use crate::locks::detector::{self, VICTIM_SETTING};
use crate::node::Node;

/// The settings that all nodes of a cluster share. The cluster is founded with those of its voters'
/// [builders](crate::Builder), and from then on only [`Node::change_settings`] changes them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ClusterSettings {
    /// The [lease](crate::Builder::lease).
    pub lease: Duration,
    /// The name of the [algorithm that grants locks](crate::Builder::mutex).
    pub mutex: String,
    /// The name of the [algorithm that picks the leader](crate::Builder::election).
    pub election: String,
    /// Whether a node [takes over](crate::Builder::preempt) from a working leader that it outranks.
    pub preempt: bool,
    /// The name of the [deadlock victim's rule](crate::Builder::deadlock_victim).
    pub deadlock_victim: String,
    /// Whether released locks are [cached](crate::Builder::lock_cache).
    pub lock_cache: bool,
    /// Whether leases of an earlier length may still be running.
    pub changing: bool,
}

impl ClusterSettings {
    pub(crate) fn of(settings: &views::ClusterSettings) -> Self {
        let text = |name| settings.named().get(name).unwrap_or_default().to_owned();
        Self {
            lease: settings.lease(),
            mutex: text(ALGORITHM_SETTING),
            election: text(ELECTION_SETTING),
            preempt: settings.preempts(),
            deadlock_victim: text(VICTIM_SETTING),
            lock_cache: text(CACHE_SETTING) != "off",
            changing: settings.is_changing(),
        }
    }
}

/// New values for some of the [cluster's settings](ClusterSettings). They are changed together.
///
/// Only an algorithm's or a rule's name is shared. One with options, or a rule of your own, is refused unless every
/// member was started with it.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing changes until it is passed to `Node::change_settings`"]
pub struct SettingsChange {
    change: Change,
    lease: Option<Duration>,
    /// Whether it sets an algorithm that grants only exclusive holds.
    ends_sharing: bool,
}

impl SettingsChange {
    /// One that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the lease, from 20 ms to an hour.
    pub fn lease(self, lease: Duration) -> Self {
        Self { change: self.change.lease(lease), lease: Some(lease), ..self }
    }

    /// Sets the algorithm that grants locks. All but the centralized one are refused while a client has a session, or
    /// a shared lock or a semaphore is in use. If one comes into use during the change, its guards end.
    pub fn mutex(self, algorithm: impl Into<AnyAlgorithm>) -> Self {
        let algorithm = algorithm.into();
        Self { ends_sharing: !algorithm.shares(), ..self.set(ALGORITHM_SETTING, algorithm.name()) }
    }

    /// Sets the algorithm that picks the next leader.
    pub fn election(self, election: impl Into<AnyElection>) -> Self {
        self.set(ELECTION_SETTING, election.into().name())
    }

    /// Sets whether a node takes over from a working leader that it outranks.
    pub fn preempt(self, preempt: bool) -> Self {
        Self { change: self.change.preempt(preempt), ..self }
    }

    /// Sets which owner on a cycle of locks gives way.
    pub fn deadlock_victim(self, victim: Victim) -> Self {
        self.set(VICTIM_SETTING, detector::describe(victim))
    }

    /// Sets whether released locks are cached. How many is each node's own setting.
    pub fn lock_cache(self, caches: bool) -> Self {
        self.set(CACHE_SETTING, if caches { "on" } else { "off" })
    }

    fn set(self, name: &str, value: &str) -> Self {
        Self { change: self.change.set(name, value), ..self }
    }
}

/// # Changing the settings
///
/// The cluster goes on serving, holders keep their locks, and tokens go on rising. A call returns once its change can't
/// be taken back. A change of the lease also waits until every lease of the old length is over.
///
/// Members and [operators](Node::operator) may ask. A change that can't be made safely fails with [`Error::Change`] and
/// the reason. A call is safe to repeat.
///
/// ```
/// use std::time::Duration;
/// use entente::SettingsChange;
/// use entente::mutex_algos::algorithms::Lamport;
///
/// let cluster = entente::Node::local_cluster(3)?;
/// let guard = cluster[0].lock("ledger")?;
///
/// cluster[1].change_settings(SettingsChange::new().lease(Duration::from_secs(3)).mutex(Lamport::new()))?;
/// assert_eq!(cluster[0].settings().mutex, "lamport");
/// assert!(guard.is_valid());
/// # Ok::<(), entente::Error>(())
/// ```
impl Node {
    /// The cluster's settings, as far as this node knows. It gives its own until it has reached its cluster.
    pub fn settings(&self) -> ClusterSettings {
        self.runner().turn(|turn| ClusterSettings::of(turn.protocol().settings()))
    }

    /// Changes the cluster's settings.
    pub fn change_settings(&self, change: SettingsChange) -> Result<(), Error> {
        block_on(self.change_settings_async(change))
    }

    /// Changes the cluster's lease.
    pub fn set_lease(&self, lease: Duration) -> Result<(), Error> {
        block_on(self.set_lease_async(lease))
    }

    /// [`change_settings`](Self::change_settings) as a future.
    pub async fn change_settings_async(&self, change: SettingsChange) -> Result<(), Error> {
        if let Some(lease) = change.lease.filter(|lease| !LEASES.contains(lease)) {
            return Err(Declined::Lease(lease).into());
        }
        if change.ends_sharing && self.id().may_operate() {
            self.check_that_nothing_is_shared().await?;
        }
        self.change(change.change).await
    }

    /// [`set_lease`](Self::set_lease) as a future.
    pub async fn set_lease_async(&self, lease: Duration) -> Result<(), Error> {
        self.change_settings_async(SettingsChange::new().lease(lease)).await
    }

    async fn check_that_nothing_is_shared(&self) -> Result<(), Error> {
        let mut after = None;
        loop {
            let page = self.list_locks_async("", after).await?;
            let mut locks = page.locks.into_iter();
            if let Some(lock) = locks.find(|it| it.holders.iter().chain(&it.waiters).any(|it| !it.exclusive))
            {
                return Err(Declined::Shared(lock.name).into());
            }
            let Some(next) = page.next else { return Ok(()) };
            after = Some(next);
        }
    }
}
