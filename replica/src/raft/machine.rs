//! The [`State`] as openraft's state machine. It lives in memory; snapshots and the log rebuild it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem};

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::TypeConfigExt;
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::{Mutex, MutexGuard};

use super::log::Log;
use super::recovery::Recovery;
use super::types::{Identity, LogId, Snapshot, SnapshotData, SnapshotMeta, StoredMembership, Types};
use super::upgrade::was_restored_in_format_1;
use crate::executor::Instant;
use crate::limits::{SLICE_PAUSE, Tuning};
use crate::state::{Proposal, State, Verdict};

/// What the entries that have been applied add up to.
#[derive(Default)]
pub(crate) struct Applied {
    /// The last entry that has been applied in full. `state` may also have some commands of the next.
    pub(crate) last: Option<LogId>,
    pub(crate) membership: StoredMembership,
    pub(crate) state: State,
    /// The latest snapshot that is durable.
    snapshot: Option<Snapshot>,
    restored_in_format_1: bool,
}

impl Applied {
    /// Whether the store's revisions may be another store's too. Fresh reads and watches then wait until
    /// [`Command::Renumber`](crate::state::Command::Renumber) has given it revisions of its own.
    pub(crate) fn needs_origin(&self) -> bool {
        self.restored_in_format_1 && self.state.data.origin.is_none()
    }

    /// Looks for the traces of a restore in the snapshot that was recovered. `hint` says that the node's
    /// fencing tokens are those of a restored cluster.
    pub(super) fn check_origin(&mut self, hint: bool) {
        self.restored_in_format_1 =
            self.snapshot.as_ref().is_some_and(|it| was_restored_in_format_1(it, hint));
    }

    /// Takes on the contents of a snapshot, and gives back the state that this replaces.
    fn load(&mut self, Snapshot { meta, snapshot }: &Snapshot) -> State {
        (self.last, self.membership) = (meta.last_log_id, meta.last_membership.clone());
        mem::replace(&mut self.state, State::clone(snapshot))
    }
}

/// Clones share the state.
#[derive(Clone)]
pub(crate) struct StateMachine {
    applied: Arc<Mutex<Applied>>,
    pub(crate) log: Log,
    /// Held while a snapshot is written, so that the chunks of two don't mix.
    writing: Arc<futures_util::lock::Mutex<()>>,
    /// Whether long work is sliced. It isn't while the log is replayed at the start, which takes one step.
    slicing: Arc<AtomicBool>,
    /// The time of the latest step that applied anything, and how much work that step has done.
    work: (Instant, usize),
}

impl StateMachine {
    pub(super) fn new(recovery: Recovery, identity: Identity, tuning: Tuning) -> Self {
        let (log, mut applied) = (Log::new(recovery.entries, identity, tuning), Applied::default());
        if let Some((meta, state)) = recovery.snapshot {
            let snapshot = Snapshot { meta, snapshot: Arc::new(log.garbage.collect_on_drop(state)) };
            applied.load(&snapshot);
            applied.snapshot = Some(snapshot);
        }
        let applied = Arc::new(Mutex::new(applied));
        Self { applied, log, writing: Arc::default(), slicing: Arc::default(), work: Default::default() }
    }

    pub(crate) fn applied(&self) -> MutexGuard<'_, Applied> {
        self.applied.lock()
    }

    /// Says that the replica has started, so that from now on no step may take long.
    pub(super) fn start_slicing(&self) {
        self.slicing.store(true, Ordering::Relaxed);
    }

    /// Waits for a later step, if this one has done its share of work.
    async fn pause_if_due(&mut self) {
        if self.work.1 >= self.log.tuning.slice {
            if self.slicing.load(Ordering::Relaxed) {
                Types::sleep(SLICE_PAUSE).await;
            }
            self.work = (Types::now(), 0);
        }
    }

    /// Applies a proposal, in several steps if it is long. Where it pauses has no effect on the verdicts.
    async fn execute(&mut self, proposal: &Proposal) -> Vec<Verdict> {
        let slice = self.log.tuning.slice;
        if self.applied().state.advance_clock(proposal.elapsed) {
            while !self.applied().state.sweep(slice) {
                self.work.1 += slice;
                self.pause_if_due().await;
            }
        }
        let mut verdicts = Vec::with_capacity(proposal.commands.len());
        for command in &proposal.commands {
            self.pause_if_due().await;
            let state = &mut self.applied.lock().state;
            self.work.1 += state.cost(command);
            verdicts.push(state.execute(command));
        }
        verdicts
    }

    /// Writes a snapshot and makes it the current one, unless a later one has become so meanwhile.
    async fn save(&self, snapshot: &Snapshot) {
        let _writing = self.writing.lock().await;
        let saved = self.applied().snapshot.as_ref().map(|saved| saved.meta.last_log_id);
        if saved <= Some(snapshot.meta.last_log_id) {
            self.log.write_snapshot(snapshot).await;
            self.applied().snapshot = Some(snapshot.clone());
        }
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let applied = self.applied();
        Ok((applied.last, applied.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let now = Types::now();
        if self.work.0 != now {
            self.work = (now, 0);
        }
        // The history is trimmed before these entries and not after, so that waiting watches get to see them.
        self.applied().state.history.trim(self.log.tuning.history);
        while let Some((entry, responder)) = entries.try_next().await? {
            let (last, mut verdicts) = (Some(entry.log_id), Vec::new());
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(proposal) => verdicts = self.execute(&proposal).await,
                EntryPayload::Membership(new) => self.applied().membership = StoredMembership::new(last, new),
            }
            self.applied().last = last;
            if let Some(responder) = responder {
                responder.send(verdicts);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let applied = self.applied();
        let meta = SnapshotMeta { last_log_id: applied.last, last_membership: applied.membership.clone() };
        let snapshot = Arc::new(self.log.garbage.collect_on_drop(applied.state.clone()));
        SnapshotBuilder(self.clone(), Snapshot { meta, snapshot })
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, snapshot: SnapshotData) -> io::Result<()> {
        let snapshot = Snapshot { meta: meta.clone(), snapshot };
        self.save(&snapshot).await;
        let replaced = self.applied().load(&snapshot);
        self.log.garbage.add(replaced);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.applied().snapshot.clone())
    }
}

/// A snapshot that has been taken and is yet to be written.
pub(crate) struct SnapshotBuilder(StateMachine, Snapshot);

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.0.save(&self.1).await;
        Ok(self.1.clone())
    }
}

/// openraft's handle to one node's Raft.
pub(crate) type Raft = openraft::Raft<Types, StateMachine>;
