//! The replicated store as a part of a node: starting it, and what passes between it and the views.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use entente_core::wait::Watcher;
use entente_core::{FencingToken, Storage, Transport};
use entente_election::views::{ReplicaState, Request, Roster};
use entente_io::MemoryStorage;
use entente_replica::Replica;
use entente_replica::internal::{self, EPOCH_MARGIN, NodeSetup, Progress, ReplicaControl};
use entente_txn::TransactionId;
use entente_txn::commit::{self, Coordinator};

use super::setup::ReplicaSetup;
use crate::error::Error;

/// How far each minute of the wall clock raises the tokens of a restored cluster. One epoch outranks an earlier
/// restore that changes its view once a minute; the second allows for clocks that differ and failed proposals.
const EPOCHS_PER_MINUTE: u64 = 2;

/// A floor for tokens that are to outrank those of a cluster that is in this epoch, and may go on without it.
pub(super) fn floor_above(epoch: u64) -> u64 {
    FencingToken::new(epoch.saturating_add(EPOCH_MARGIN), 0).map_or(u64::MAX, FencingToken::get)
}

/// That floor for a cluster that is founded from the same data so many minutes after the data's own store began.
pub(super) fn raised_by_the_clock(floor: u64, minutes: u64) -> u64 {
    floor.saturating_add(minutes.saturating_mul(EPOCHS_PER_MINUTE * (FencingToken::MAX_TIME + 1)))
}

type Configure = Box<dyn FnOnce(entente_replica::Builder) -> entente_replica::Builder + Send>;

/// What the builder has been told.
#[derive(Default)]
pub(crate) struct ReplicaSettings {
    /// With none, the node keeps no copy.
    pub(super) steps: Vec<Configure>,
    /// The token floor of the backup that is to be restored.
    pub(super) backup_floor: Option<u64>,
}

impl ReplicaSettings {
    /// The floor for tokens, given the one that the user set.
    pub(crate) fn token_floor(&self, given: u64) -> Result<u64, Error> {
        match self.backup_floor {
            Some(0) if given == 0 => Err(Error::Invalid(
                "the backup says nothing of tokens: take it with `Node::backup`, or set `token_floor`".into(),
            )),
            floor => Ok(given.max(floor.unwrap_or(0))),
        }
    }

    pub(crate) fn keeps_copy(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Whether a new cluster's first view must wait until the voters agree on a backup.
    pub(crate) fn restores(&self) -> bool {
        self.backup_floor.is_some()
    }

    pub(crate) fn start(
        self,
        setup: ReplicaSetup,
        transport: impl Transport,
        storage: Arc<dyn Storage>,
    ) -> Result<Option<ReplicaPart>, Error> {
        let ReplicaSetup { id, cluster, founders, lease, bootstrap, diskless, token_floor, epoch, runtime } =
            setup;
        let restore_floor = self.restores().then(|| self.token_floor(token_floor)).transpose()?;
        // Only a restore, or a floor that the user set, takes the epoch this high.
        let was_restored = epoch >= EPOCH_MARGIN && FencingToken::epoch_above(token_floor) < EPOCH_MARGIN;
        let has_copy = !self.steps.is_empty();
        let builder = self
            .steps
            .into_iter()
            .fold(Replica::builder().bootstrap(bootstrap), |builder, step| step(builder));
        let setup = NodeSetup { id, cluster, voters: (0, founders), lease, diskless, was_restored, runtime };
        let replica = match has_copy {
            true => internal::start(builder, setup, transport, storage)?,
            false => internal::without_copy(builder, setup, transport, MemoryStorage::new()),
        };
        Ok(Some(ReplicaPart { control: ReplicaControl::of(&replica), replica, restore_floor }))
    }
}

/// The store: this node's copy of it, or its way to a voter's.
pub(crate) struct ReplicaPart {
    pub(super) replica: Replica,
    control: ReplicaControl,
    /// If there is a backup to restore: the floor for tokens, before the wall clock raises it.
    restore_floor: Option<u64>,
}

impl ReplicaPart {
    /// Makes it a participant of the coordinator, and its log of decisions.
    pub(crate) fn attach(&self, coordinator: commit::Builder) -> commit::Builder {
        self.control.attach(coordinator)
    }

    /// How far this node's copy has come, if it keeps one.
    pub(crate) fn state(&self) -> Option<ReplicaState> {
        self.replica.has_copy().then(|| state_of(&self.control.progress().get()))
    }

    /// What the node's status says of the store, if anything.
    pub(crate) fn status(&self) -> Option<Result<entente_replica::Status, entente_txn::Error>> {
        self.control.status()
    }

    pub(crate) fn why_unavailable(&self) -> Option<String> {
        let status = || self.replica.status().map_or_else(|error| error.to_string(), |it| it.to_string());
        (self.replica.has_copy() && !self.control.progress().get().available).then(status)
    }

    pub(crate) fn writing_for(&self) -> Duration {
        self.control.writing_for()
    }

    pub(crate) async fn close(&self) {
        self.control.close().await;
    }

    pub(crate) fn halt(&self) {
        self.control.halt();
    }
}

fn state_of(&Progress { has_data, caught_up, follows, .. }: &Progress) -> ReplicaState {
    ReplicaState { has_data, caught_up, follows }
}

/// What the node's relay task remembers of the store.
pub(crate) struct Relay<'a> {
    part: &'a ReplicaPart,
    progress: Watcher<Progress>,
    known: Option<Progress>,
    /// The commits that were unfinished at the last look.
    unfinished: BTreeSet<TransactionId>,
}

impl<'a> Relay<'a> {
    pub(crate) fn new(part: &'a ReplicaPart) -> Self {
        Self {
            part,
            progress: Watcher::new(part.control.progress()),
            known: None,
            unfinished: BTreeSet::new(),
        }
    }

    /// Is told each roster, once the node's storage names its cluster. So the store never has data before that.
    pub(crate) fn on_roster(&self, roster: &Roster) {
        if !self.part.replica.has_copy() {
            return self.part.control.set_voters(roster.steps(), roster.voters());
        }
        if let Some(voters) = roster.settled_voters() {
            self.part.control.set_voters(roster.steps(), voters.clone());
        }
        self.part.control.allow_founding();
    }

    pub(crate) fn on_lease(&self, lease: Duration) {
        self.part.control.set_lease(lease);
    }

    /// Ready with what the views must be told, when the store's progress has changed.
    pub(crate) fn poll_progress<R>(&mut self, cx: &Context<'_>) -> Poll<Vec<Request<R>>> {
        if !self.part.replica.has_copy() {
            return Poll::Pending;
        }
        let now =
            ready!(self.progress.poll(cx, |now| (Some(now) != self.known.as_ref()).then(|| now.clone())));
        let mut requests = vec![Request::Replica(state_of(&now))];
        let was_agreed = self.known.as_ref().is_some_and(|it| it.restore_minutes.is_some());
        if let (Some(floor), Some(minutes), false) =
            (self.part.restore_floor, now.restore_minutes, was_agreed)
        {
            requests.push(Request::TokenFloor(raised_by_the_clock(floor, minutes)));
        } else if let Some(floor) = self.part.restore_floor.filter(|_| now.has_data) {
            // The store exists, so the backup is ignored.
            requests.push(Request::TokenFloor(floor));
        }
        self.known = Some(now);
        Poll::Ready(requests)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.part.control.is_running()
    }

    /// Gives the store the reasons for its errors, and has a leader finish the commits of dead coordinators.
    pub(crate) async fn on_tick(&mut self, coordinator: &Coordinator, refusals: Option<String>) {
        self.part.control.set_refusals(refusals);
        self.part.control.adopt_unfinished(coordinator, &mut self.unfinished).await;
    }
}
