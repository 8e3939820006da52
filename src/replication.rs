//! The replicated store, in a node.
//!
//! It has a channel, a runner and a log of its own. The views' roster says who its voters are to be.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, SystemTime};

use entente_core::wait::{After, block_for, block_on};
use entente_core::{Clock, FencingToken, Multiplexer, NodeId, Runner, StartError, Storage, Transport};
use entente_election::views::{Declined, Request, Roster};
use entente_replica::{Backup, EPOCH_MARGIN, Replica};
use entente_txn::commit::Coordinator;

use crate::desk::{Desk, Stack};
use crate::membership::Registry;
use crate::watch::{Watch, Watcher};
use crate::{Builder, Error, Node};

const CHANNEL: u8 = 2;
/// How far each minute of the wall clock raises the tokens of a restored cluster. One would outrank an earlier
/// restore that changes its view once a minute; the other is for clocks that differ and proposals that fail.
const EPOCHS_PER_MINUTE: u64 = 2;
/// The lock whose token shows a backup how far the tokens have come.
const BACKUP_LOCK: &str = "\0backup";

type Configure = Box<dyn FnOnce(entente_replica::Builder) -> entente_replica::Builder + Send>;

/// Settings for the replicated store.
impl Builder {
    /// Keeps a copy of the [replicated store](Node::replica) on this node, and the decisions of its
    /// two-phase commits in that store, so that others can finish them. Set it on every voter. A node
    /// with no vote that sets it keeps a copy too, in memory if it has no disk.
    pub fn replicated(self) -> Self {
        self.replica(|replica| replica)
    }

    /// Like [`replicated`](Self::replicated), with settings. Its failover time is the lease unless set
    /// here, but from a quarter of a second to 4 seconds.
    pub fn replica(
        mut self,
        configure: impl FnOnce(entente_replica::Builder) -> entente_replica::Builder + Send + 'static,
    ) -> Self {
        self.replication.steps.push(Box::new(configure));
        self
    }

    /// Makes a new cluster begin with the data of a [backup](Node::backup), and with tokens above those
    /// of the cluster that it came from. Give it to every voter. The store of an old cluster ignores it.
    ///
    /// Tokens and revisions are also raised by the wall clock, so that they are above those of an earlier
    /// restore of the same backup. [`start`](Self::start) refuses a clock that is plainly wrong.
    pub fn restore(mut self, backup: Backup) -> Self {
        self.replication.backup_floor = Some(backup.token_floor());
        self.replica(|replica| replica.restore(backup))
    }

    /// Like [`restore`](Self::restore), as if the wall clock read `time` when the node starts.
    pub fn restore_at(mut self, backup: Backup, time: SystemTime) -> Self {
        self.replication.backup_floor = Some(backup.token_floor());
        self.replica(move |replica| replica.restore_at(backup, time))
    }
}

/// What the builder has been told.
#[derive(Default)]
pub(crate) struct Plan {
    steps: Vec<Configure>,
    /// The token floor of the backup that is to be restored.
    backup_floor: Option<u64>,
}

/// What the node starts its parts on.
pub(crate) struct Ground<'a> {
    pub(crate) id: NodeId,
    pub(crate) cluster: &'a str,
    pub(crate) lease: Duration,
    pub(crate) bootstrap: bool,
    /// The token floor that the user set.
    pub(crate) token_floor: u64,
    pub(crate) views: &'a Runner<Stack, Desk>,
    pub(crate) multiplexer: &'a Multiplexer,
    pub(crate) clock: &'a Arc<dyn Clock>,
    pub(crate) storage: &'a Arc<dyn Storage>,
}

impl Plan {
    /// The floor for tokens, given the one that the user set.
    pub(crate) fn token_floor(&self, given: u64) -> Result<u64, Error> {
        match self.backup_floor {
            Some(0) if given == 0 => Err(Error::Invalid(
                "the backup says nothing of tokens: take it with `Node::backup`, or set `token_floor`".into(),
            )),
            floor => Ok(given.max(floor.unwrap_or(0))),
        }
    }

    /// Whether a new cluster's first view must wait for the floor that [`start`](Self::start) arranges.
    pub(crate) fn restores(&self) -> bool {
        self.backup_floor.is_some()
    }

    pub(crate) fn start(self, on: Ground<'_>) -> Result<Option<Replica>, Error> {
        if self.steps.is_empty() {
            return Ok(None);
        }
        let floor = self.restores().then(|| self.token_floor(on.token_floor)).transpose()?;
        let (roster, epoch) =
            on.views.turn(|turn| (turn.host().registry.roster.get(), turn.driver().protocol().epoch()));
        let was_restored = epoch >= EPOCH_MARGIN && FencingToken::epoch_above(on.token_floor) < EPOCH_MARGIN;
        let failover = on.lease.clamp(Duration::from_millis(250), Duration::from_secs(4));
        let (version, voters) = roster.as_ref().and_then(settled).unwrap_or_default();
        let builder = Replica::builder().failover(failover).timeout(Duration::from_secs(5).max(4 * failover));
        let builder =
            self.steps.into_iter().fold(builder.bootstrap(on.bootstrap), |builder, step| step(builder));
        let builder = builder.cluster_name(on.cluster).roster(version, voters).was_restored(was_restored);
        let replica =
            builder.start(on.id, on.multiplexer.channel(CHANNEL), on.clock.clone(), on.storage.clone())?;
        if let Some(floor) = floor {
            raise_floor(floor, &replica, on.views)?;
        }
        Ok(Some(replica))
    }
}

/// Gives the views their token floor once the store exists, raised by the time of the restore.
///
/// That time is part of the store, so all voters get the same floor at every start, whatever their own clocks
/// read. The thread ends when it has done so, or when the store stops.
fn raise_floor(floor: u64, replica: &Replica, views: &Runner<Stack, Desk>) -> Result<(), StartError> {
    let (minutes, views) = (replica.restored_minutes(), views.downgrade());
    let raise = move || {
        let Ok(minutes) = block_on(minutes) else { return };
        let rise = minutes.saturating_mul(EPOCHS_PER_MINUTE * (FencingToken::MAX_TIME + 1));
        views.turn(|turn| turn.request(Request::TokenFloor(floor.saturating_add(rise))));
    };
    let spawned = std::thread::Builder::new().name("replica-restore".into()).spawn(raise);
    spawned.map(drop).map_err(|error| StartError::Thread(error.to_string()))
}

fn settled(roster: &Roster) -> Option<(u64, BTreeSet<NodeId>)> {
    Some((roster.steps(), roster.settled_voters()?.clone()))
}

/// Has the store's voters become the roster's.
async fn follow(replica: &Replica, roster: Option<Roster>) -> bool {
    let Some((version, voters)) = roster.as_ref().and_then(settled) else { return false };
    replica.follow(version, voters).await.is_ok()
}

/// The running store.
pub(crate) struct Replication {
    replica: Replica,
    stopped: Arc<Watch<bool>>,
    removed: Arc<AtomicBool>,
}

/// A thread that does, about once a lease, what falls between the store and the rest of the node.
struct Steward {
    replica: Replica,
    coordinator: Coordinator,
    roster: Arc<Watch<Option<Roster>>>,
    departed: Arc<parking_lot::Mutex<BTreeSet<NodeId>>>,
    transport: Arc<dyn Transport>,
    /// Whether this node has been removed. Its copy may still be needed to hand over.
    removed: Arc<AtomicBool>,
}

impl Replication {
    pub(crate) fn start(
        replica: Replica,
        coordinator: &Coordinator,
        views: &Runner<Stack, Desk>,
        lease: Duration,
    ) -> Result<Self, Error> {
        let steward = views.turn(|turn| {
            let Registry { roster, transport, departed, .. } = &mut turn.host().registry;
            Steward {
                replica: replica.clone(),
                coordinator: coordinator.clone(),
                roster: roster.clone(),
                departed: departed.get_or_insert_default().clone(),
                transport: transport.clone(),
                removed: Arc::default(),
            }
        });
        let (stopped, removed) = (Arc::new(Watch::new(false)), steward.removed.clone());
        let (watcher, pace) = (Watcher::new(stopped.clone()), crate::transactions::patience(lease) / 2);
        let thread = std::thread::Builder::new().name("replica-steward".into());
        let spawned = thread.spawn(move || steward.run(&watcher, pace));
        spawned.map_err(|error| StartError::Thread(error.to_string()))?;
        Ok(Self { replica, stopped, removed })
    }

    pub(crate) fn stop(&self, gracefully: bool) {
        self.stopped.set(true, &mut After::new());
        if gracefully { self.replica.close() } else { self.replica.crash() }
    }
}

impl Steward {
    fn run(&self, stopped: &Watcher<bool>, pace: Duration) {
        let (news, mut unfinished) = (Watcher::new(self.roster.clone()), BTreeSet::new());
        let mut followed = None;
        loop {
            let roster = self.roster.get();
            if let Some(removed) = roster.as_ref().map(Roster::removed) {
                self.removed.store(removed.contains(&self.coordinator.id()), Ordering::Relaxed);
                if followed == roster {
                    self.part();
                }
                drop(self.replica.adopt(&self.coordinator, &mut unfinished));
            }
            if followed != roster && block_for(follow(&self.replica, roster.clone()), pace) == Some(true) {
                followed.clone_from(&roster);
            }
            let woken = poll_fn(|cx| match stopped.poll(cx, |stopped| stopped.then_some(true)) {
                Poll::Pending => news.poll(cx, |now| (*now != roster).then_some(false)),
                stopped => stopped,
            });
            if block_for(woken, pace) == Some(true) {
                return;
            }
        }
    }

    /// Lets go of nodes that have left. Until the store's voters have changed, it may need their votes.
    fn part(&self) {
        if self.removed.load(Ordering::Relaxed) {
            self.replica.retire(Error::Removed.to_string());
        }
        let departed = std::mem::take(&mut *self.departed.lock());
        departed.into_iter().for_each(|id| self.transport.set_address(id, None));
    }
}

/// The replicated store.
impl Node {
    /// This node's copy of the replicated store, if it was built with [`replicated`](Builder::replicated).
    ///
    /// ```
    /// use entente::{Builder, Node, Operations};
    ///
    /// let cluster = Node::local_cluster_with(3, Builder::replicated)?;
    /// cluster[0].replica()?.transact(|txn| txn.put("config", "colour", "green"))?;
    /// cluster.crash(1);
    /// assert!(cluster[1].replica()?.read(|txn| txn.get("config", "colour"))?.is_some());
    /// # Ok::<(), entente::Error>(())
    /// ```
    pub fn replica(&self) -> Result<&Replica, entente_txn::Error> {
        let why = match &self.0.replication {
            Some(on) if !on.removed.load(Ordering::Relaxed) => return Ok(&on.replica),
            Some(_) => Error::Removed.to_string(),
            None => "this node was started without the replicated store".into(),
        };
        Err(entente_txn::Error::Invalid(why))
    }

    /// Takes a backup of the replicated store, with a floor for the tokens of a cluster that is
    /// [restored](Builder::restore) from it. Nodes' own stores aren't in it.
    ///
    /// The floor is a million views above the present one, so the restored cluster's tokens also outrank
    /// those that this one grants after the backup.
    pub fn backup(&self) -> Result<Backup, Error> {
        block_on(self.backup_async())
    }

    /// [`backup`](Self::backup) as a future.
    pub async fn backup_async(&self) -> Result<Backup, Error> {
        let backup = self.replica()?.backup_async().await?;
        let patience = Duration::from_secs(10).max(10 * self.lease());
        let epoch = self.lock_timeout_async(BACKUP_LOCK, patience).await?.token().epoch();
        let floor = FencingToken::new(epoch + EPOCH_MARGIN, 0).map_or(u64::MAX, FencingToken::get);
        Ok(backup.with_token_floor(floor))
    }

    fn roster(&self) -> Option<Roster> {
        self.runner().turn(|turn| turn.host().registry.roster.get())
    }

    /// Refuses a new voter while the store is still making the last change, or has no copy there. A
    /// removal is let through, since it may be the only way to end a change whose new voter has died.
    pub(crate) async fn check_replica_of(&self, new: NodeId) -> Result<(), Error> {
        let (Ok(replica), Some(roster)) = (self.replica(), self.roster()) else { return Ok(()) };
        if settled(&roster).is_none() || roster.is_voter(new) || roster.removed().contains(&new) {
            return Ok(());
        }
        if !follow(replica, Some(roster)).await {
            return Err(Error::Change(Declined::InProgress));
        }
        replica.until_member(new).await.map_err(|error| {
            Error::Invalid(format!("node {new} must have joined, with the replicated store on; {error}"))
        })
    }

    /// Waits until the store's voters are the roster's too.
    pub(crate) async fn replicate_change(&self) -> Result<(), Error> {
        let Some(Replication { replica, .. }) = &self.0.replication else { return Ok(()) };
        follow(replica, self.roster()).await.then_some(()).ok_or(Error::Change(Declined::Unconfirmed))
    }
}
