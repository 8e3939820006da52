//! The calls of peers, handed to openraft.

use std::collections::BTreeMap;
use std::sync::Arc;

use entente_core::NodeId;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openraft::LogIdOptionExt;
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};

use super::{Call, Entry, LogId, Raft, Return, Snapshot, SnapshotMeta, Types, Vote};
use crate::protocol::Serial;
use crate::state::State;

/// The snapshots that are arriving: from whom, which transfer, how many parts, and what they come to.
#[derive(Default)]
pub(crate) struct Server(BTreeMap<NodeId, (Serial, u64, State)>);

/// Whether a leader with this vote could have these entries. openraft takes that on trust.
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
    /// Drops the parts of snapshots whose senders have gone.
    pub(crate) fn retain(&mut self, keep: impl Fn(NodeId) -> bool) {
        self.0.retain(|from, _| keep(*from));
    }

    /// Begins to serve a call. `None` refuses it.
    pub(crate) fn serve(
        &mut self,
        raft: Raft,
        from: NodeId,
        call: Call,
    ) -> Option<BoxFuture<'static, Option<Return>>> {
        Some(match call {
            Call::Append { vote, previous, entries, committed } => {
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
                async move {
                    Some(match raft.append_entries(request).await.ok()? {
                        Ok(_) => Return::Done,
                        Err(AppendError::Conflict { .. }) => Return::Conflict,
                        Err(AppendError::HigherVote(vote)) => Return::Vote(vote.into()),
                    })
                }
                .boxed()
            }
            Call::Vote { trial, vote, last, handover } => {
                let vote =
                    Some(Vote::from(vote)).filter(|it| !it.committed && it.leader_id.node_id.node == from)?;
                let request = VoteRequest {
                    vote,
                    last_log_id: last.map(Into::into),
                    leadership_transfer_from: handover.map(Into::into),
                };
                async move {
                    let answer =
                        if trial { raft.pre_vote(request).await } else { raft.vote(request).await }.ok()?;
                    let (vote, last) = (answer.vote.into(), answer.last_log_id.map(Into::into));
                    Some(Return::Voted { vote, granted: answer.vote_granted, last })
                }
                .boxed()
            }
            Call::HandOver { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                async move { raft.handle_transfer_leader(request).await.ok()?.ok().map(|()| Return::Done) }
                    .boxed()
            }
            Call::Pieces { transfer, number, pieces } => {
                let mut state =
                    self.take(from, transfer, number).or_else(|| (number == 0).then(State::default))?;
                state.extend(pieces);
                self.0.insert(from, (transfer, number + 1, state));
                std::future::ready(Some(Return::Done)).boxed()
            }
            Call::Install { transfer, number, vote, label } => {
                let (state, vote) = (self.take(from, transfer, number)?, Vote::from(vote));
                let meta = SnapshotMeta::from(label);
                (vote.leader_id.node_id.node == from && is_plausible(vote, meta.last_log_id)).then_some(())?;
                async move {
                    let installed =
                        raft.install_full_snapshot(vote, Snapshot { meta, snapshot: Arc::new(state) });
                    Some(Return::Vote(installed.await.ok()?.vote.into()))
                }
                .boxed()
            }
        })
    }

    fn take(&mut self, from: NodeId, transfer: Serial, number: u64) -> Option<State> {
        self.0.remove(&from).filter(|had| (had.0, had.1) == (transfer, number)).map(|had| had.2)
    }
}
