//! The [`State`] as openraft's state machine. It lives in memory; snapshots and the log rebuild it.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::{Mutex, MutexGuard};

use super::upgrade::was_restored_in_format_1;
use super::{Identity, Log, LogId, Recovery, Snapshot, SnapshotMeta, StoredMembership, Types};
use crate::limits::Tuning;
use crate::state::State;

#[derive(Default)]
pub(crate) struct Applied {
    pub(crate) last: Option<LogId>,
    pub(crate) membership: StoredMembership,
    pub(crate) state: State,
    /// The latest that is durable.
    snapshot: Option<Snapshot>,
    restored_in_format_1: bool,
}

impl Applied {
    /// Whether the store's revisions may be another store's too. None is given out or watched from until
    /// [`Command::Renumber`](crate::state::Command::Renumber) has ended that.
    pub(crate) fn needs_origin(&self) -> bool {
        self.restored_in_format_1 && self.state.data.origin.is_none()
    }

    /// Looks for the traces of a restore in the snapshot that was recovered.
    pub(crate) fn check_origin(&mut self, hint: bool) {
        self.restored_in_format_1 =
            self.snapshot.as_ref().is_some_and(|it| was_restored_in_format_1(it, hint));
    }

    fn adopt(&mut self, Snapshot { meta, snapshot }: &Snapshot) {
        (self.last, self.membership) = (meta.last_log_id, meta.last_membership.clone());
        self.state = State::clone(snapshot);
    }
}

#[derive(Clone)]
pub(crate) struct Machine {
    applied: Arc<Mutex<Applied>>,
    pub(crate) log: Log,
    /// Held while a snapshot is written, so that the pieces of two don't mix.
    writing: Arc<futures_util::lock::Mutex<()>>,
}

impl Machine {
    pub(crate) fn new(recovery: Recovery, identity: Identity, tuning: Tuning) -> Self {
        let mut applied = Applied::default();
        recovery.snapshot.iter().for_each(|snapshot| applied.adopt(snapshot));
        applied.snapshot = recovery.snapshot;
        let log = Log::new(recovery.entries, identity, tuning);
        Self { applied: Arc::new(Mutex::new(applied)), log, writing: Arc::default() }
    }

    pub(crate) fn applied(&self) -> MutexGuard<'_, Applied> {
        self.applied.lock()
    }

    /// Makes a snapshot the current one, unless a later one has become so meanwhile.
    async fn keep(&self, snapshot: &Snapshot) {
        let _writing = self.writing.lock().await;
        let kept = self.applied().snapshot.as_ref().map(|kept| kept.meta.last_log_id);
        if kept <= Some(snapshot.meta.last_log_id) {
            self.log.write(snapshot).await;
            self.applied().snapshot = Some(snapshot.clone());
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<State>;
    type SnapshotBuilder = Capture;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let applied = self.applied();
        Ok((applied.last, applied.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        // Watches are given the chance to see each run of entries before it can be trimmed.
        self.applied().state.history.trim(self.log.tuning.history);
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut applied = self.applied();
            applied.last = Some(entry.log_id);
            let mut verdicts = Vec::new();
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(proposal) => verdicts = applied.state.apply(&proposal),
                EntryPayload::Membership(new) => {
                    applied.membership = StoredMembership::new(applied.last, new)
                }
            }
            if let Some(responder) = responder {
                responder.send(verdicts);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Capture {
        let applied = self.applied();
        let meta = SnapshotMeta { last_log_id: applied.last, last_membership: applied.membership.clone() };
        Capture(self.clone(), Snapshot { meta, snapshot: Arc::new(applied.state.clone()) })
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, snapshot: Arc<State>) -> io::Result<()> {
        let snapshot = Snapshot { meta: meta.clone(), snapshot };
        self.keep(&snapshot).await;
        self.applied().adopt(&snapshot);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.applied().snapshot.clone())
    }
}

/// A snapshot that is yet to be written.
pub(crate) struct Capture(Machine, Snapshot);

impl RaftSnapshotBuilder<Types> for Capture {
    type SnapshotData = Arc<State>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.0.keep(&self.1).await;
        Ok(self.1.clone())
    }
}
