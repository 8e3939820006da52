//! Handing the calls of peers to openraft.

use std::collections::BTreeMap;
use std::sync::Arc;

use entente_core::NodeId;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openraft::LogIdOptionExt;
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use openraft::type_config::TypeConfigExt;

use super::log::Log;
use super::machine::Raft;
use super::rpc::{Call, CallId, Return};
use super::types::{Entry, LogId, Snapshot, SnapshotMeta, Types, Vote};
use crate::garbage::Collected;
use crate::state::State;

/// How many calls may be in progress at once. openraft takes none while it waits for a vote to be synced, so
/// without a limit a hung disk would have heartbeats pile up for ever.
const MAX_CALLS: usize = 64;

pub(super) struct Server {
    raft: Raft,
    log: Log,
    /// The snapshots that are arriving, by their senders.
    transfers: BTreeMap<NodeId, Transfer>,
    /// Each call that is in progress holds a clone.
    calls: Arc<()>,
}

/// The chunks of a snapshot that have arrived so far.
struct Transfer {
    id: CallId,
    chunks: u64,
    state: Collected<State>,
}

/// Whether a leader with this vote could have these entries. openraft doesn't check, and may panic if not.
fn is_plausible(vote: Vote, ids: impl IntoIterator<Item = LogId>) -> bool {
    let mut previous = None::<LogId>;
    let follows = |id: LogId| {
        let before = previous.replace(id);
        id.index < u64::MAX / 2
            && id.leader_id <= vote.leader_id
            && before.is_none_or(|before| before < id && before.index + 1 == id.index)
    };
    vote.committed && ids.into_iter().all(follows)
}

impl Server {
    pub(super) fn new(raft: Raft, log: Log) -> Self {
        Self { raft, log, transfers: BTreeMap::new(), calls: Arc::default() }
    }

    /// Drops the unfinished snapshots of all senders but those that `keep` names.
    pub(super) fn retain_transfers(&mut self, keep: impl Fn(NodeId) -> bool) {
        self.transfers.retain(|from, _| keep(*from));
    }

    /// Begins to serve a call, and gives the future of its return. `None` refuses it.
    pub(super) fn serve(&mut self, from: NodeId, call: Call) -> Option<impl Future<Output = Return> + use<>> {
        let in_progress = (Arc::strong_count(&self.calls) <= MAX_CALLS).then(|| self.calls.clone())?;
        Some(self.dispatch(from, call)?.map(move |value| {
            drop(in_progress);
            value.unwrap_or(Return::Refused)
        }))
    }

    fn dispatch(&mut self, from: NodeId, call: Call) -> Option<BoxFuture<'static, Option<Return>>> {
        let raft = self.raft.clone();
        Some(match call {
            Call::Append { vote, previous, entries, committed, serving: _ } => {
                let request = AppendEntriesRequest::<Types> {
                    vote: vote.into(),
                    prev_log_id: previous.map(Into::into),
                    entries: entries.into_iter().map(Entry::from).collect(),
                    leader_commit: committed.map(Into::into),
                };
                let ids = request.entries.iter().map(|entry| entry.log_id);
                let sound = request.vote.leader_id.node_id.node == from
                    && is_plausible(request.vote, request.prev_log_id.into_iter().chain(ids.clone()))
                    && ids.take(1).all(|first| first.index == request.prev_log_id.next_index());
                sound.then_some(())?;
                let (log, grows) = (self.log.clone(), !request.entries.is_empty());
                async move {
                    let appended = raft.append_entries(request).await.ok()?;
                    // The leader sends only a few appends ahead of the answers.
                    while grows && log.is_full() {
                        Types::sleep(log.tuning.heartbeat() / 50).await;
                    }
                    Some(match appended {
                        Ok(_) => Return::Done,
                        Err(AppendError::Conflict { .. }) => Return::Conflict,
                        Err(AppendError::HigherVote(vote)) => Return::Vote(vote.into()),
                    })
                }
                .boxed()
            }
            Call::Vote { pre_vote, vote, last, transferred_from } => {
                let vote =
                    Some(Vote::from(vote)).filter(|it| !it.committed && it.leader_id.node_id.node == from)?;
                let request = VoteRequest {
                    vote,
                    last_log_id: last.map(Into::into),
                    leadership_transfer_from: transferred_from.map(Into::into),
                };
                async move {
                    let answer =
                        if pre_vote { raft.pre_vote(request).await } else { raft.vote(request).await }
                            .ok()?;
                    let (vote, last) = (answer.vote.into(), answer.last_log_id.map(Into::into));
                    Some(Return::Voted { vote, granted: answer.vote_granted, last })
                }
                .boxed()
            }
            Call::TransferLeader { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                async move { raft.handle_transfer_leader(request).await.ok()?.ok().map(|()| Return::Done) }
                    .boxed()
            }
            Call::Chunk { transfer, number, pieces } => {
                let first = || self.log.garbage.collect_on_drop(State::default());
                let so_far = take_transfer(&mut self.transfers, from, transfer, number);
                let mut state = so_far.or_else(|| (number == 0).then(first))?;
                state.extend(pieces);
                self.transfers.insert(from, Transfer { id: transfer, chunks: number + 1, state });
                // The sender waits for this return, so snapshots can't pile up behind a disk that hangs.
                let journal = self.log.journal.clone();
                async move { journal.synced().map(|()| Some(Return::Done)).await }.boxed()
            }
            Call::Install { transfer, number, vote, meta } => {
                let snapshot = Arc::new(take_transfer(&mut self.transfers, from, transfer, number)?);
                let (vote, meta) = (Vote::from(vote), SnapshotMeta::from(meta));
                (vote.leader_id.node_id.node == from && is_plausible(vote, meta.last_log_id)).then_some(())?;
                async move {
                    let installed = raft.install_full_snapshot(vote, Snapshot { meta, snapshot });
                    Some(Return::Vote(installed.await.ok()?.vote.into()))
                }
                .boxed()
            }
        })
    }
}

/// Takes out what has arrived from a sender, and gives it if it is the first `chunks` chunks of transfer `id`.
fn take_transfer(
    transfers: &mut BTreeMap<NodeId, Transfer>,
    from: NodeId,
    id: CallId,
    chunks: u64,
) -> Option<Collected<State>> {
    transfers.remove(&from).filter(|it| (it.id, it.chunks) == (id, chunks)).map(|it| it.state)
}
