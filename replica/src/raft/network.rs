//! The calls that openraft makes to its peers.
//!
//! Heartbeats and votes are signals, which pass whatever is queued. Entries and snapshots take the
//! ordered link. That loses nothing without saying so, so such a call has no timeout, however large it
//! is: it fails when the link breaks or the peer falls silent. A signal can be lost, so it does have a
//! timeout. Without one, a single lost heartbeat would be the last, since openraft waits for each answer.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use entente_core::{NodeId, Time};
use futures_channel::oneshot;
use futures_util::future::{BoxFuture, Either, select};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::TypeConfigExt;
use openraft::{AnyError, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::forms::{Ballot, Entry, Label, Position};
use super::{Identity, Snapshot, Types, Vote};
use crate::limits::Tuning;
use crate::protocol::{Message, Serial};
use crate::state::{Piece, State, chunks};

/// How many appends may be on their way to one follower.
const PIPELINE: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    Append {
        vote: Ballot,
        previous: Option<Position>,
        entries: Vec<Entry>,
        committed: Option<Position>,
    },
    Vote {
        trial: bool,
        vote: Ballot,
        last: Option<Position>,
        /// The vote of the leader that asked the candidate to take over, if one did.
        handover: Option<Ballot>,
    },
    HandOver {
        vote: Ballot,
        to: Identity,
        last: Option<Position>,
    },
    /// The `number`th part of a snapshot.
    Pieces {
        transfer: Serial,
        number: u64,
        pieces: Vec<Piece>,
    },
    /// Installs a snapshot of `number` parts.
    Install {
        transfer: Serial,
        number: u64,
        vote: Ballot,
        label: Label,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Return {
    Done,
    /// It was meant for another identity, or made no sense.
    Refused,
    Conflict,
    Vote(Ballot),
    Voted {
        vote: Ballot,
        granted: bool,
        last: Option<Position>,
    },
}

/// How a message travels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Post {
    Ordered,
    Signal,
}

/// Messages that tasks want sent, and calls that await their return.
#[derive(Clone)]
pub(crate) struct Network {
    shared: Arc<Mutex<Shared>>,
    tuning: Tuning,
}

struct Shared {
    outbox: Vec<(NodeId, Message, Post)>,
    calls: BTreeMap<Serial, (NodeId, oneshot::Sender<Return>)>,
    serial: Serial,
    /// The peers that aren't silent, and when each was last heard.
    heard: BTreeMap<NodeId, Time>,
}

impl Network {
    pub(crate) fn new(serial: Serial, tuning: Tuning) -> Self {
        let shared = Shared { outbox: Vec::new(), calls: BTreeMap::new(), serial, heard: BTreeMap::new() };
        Self { shared: Arc::new(Mutex::new(shared)), tuning }
    }

    pub(crate) fn post(&self, to: NodeId, message: Message, post: Post) {
        self.shared.lock().outbox.push((to, message, post));
    }

    pub(crate) fn outgoing(&self) -> Vec<(NodeId, Message, Post)> {
        std::mem::take(&mut self.shared.lock().outbox)
    }

    pub(crate) fn hear(&self, peer: NodeId, now: Time) {
        self.shared.lock().heard.insert(peer, now);
    }

    pub(crate) fn hears(&self, peer: NodeId) -> bool {
        self.shared.lock().heard.contains_key(&peer)
    }

    pub(crate) fn on_return(&self, from: NodeId, serial: Serial, value: Return) {
        let mut shared = self.shared.lock();
        if let Some((_, (_, caller))) =
            shared.calls.extract_if(serial..=serial, |_, call| call.0 == from).next()
        {
            drop(caller.send(value));
        }
    }

    /// Fails the calls to a peer whose link has lost messages.
    pub(crate) fn broken(&self, peer: NodeId) {
        self.shared.lock().calls.retain(|_, (to, _)| *to != peer);
    }

    /// Fails the calls to peers that have fallen silent, and forgets those that nobody waits for.
    pub(crate) fn tick(&self, now: Time) {
        let Shared { calls, heard, .. } = &mut *self.shared.lock();
        let silent: Vec<_> = heard.extract_if(.., |_, at| now - *at > self.tuning.failover).collect();
        calls.retain(|_, (to, caller)| !caller.is_canceled() && silent.iter().all(|(peer, _)| peer != to));
    }

    pub(crate) fn serial(&self) -> Serial {
        self.shared.lock().serial.advance()
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, to: Identity, (): &()) -> Peer {
        Peer { network: self.clone(), to, appends: Post::Ordered }
    }

    async fn new_heartbeat_client(&mut self, to: Identity, (): &()) -> Peer {
        Peer { network: self.clone(), to, appends: Post::Signal }
    }
}

pub(crate) struct Peer {
    network: Network,
    to: Identity,
    appends: Post,
}

type Rpc<T> = Result<T, RPCError<Types>>;

fn unreachable() -> Unreachable<Types> {
    Unreachable::new(&AnyError::error("the peer is silent, or has lost its storage"))
}

impl Peer {
    /// Sends at once, so calls leave in the order in which they are made. Nothing is queued for a peer
    /// that is silent.
    fn call(&self, call: Call, post: Post) -> impl Future<Output = Return> + use<> {
        let (shared, (caller, returned)) = (&mut *self.network.shared.lock(), oneshot::channel());
        if post == Post::Signal || shared.heard.contains_key(&self.to.node) {
            let serial = shared.serial.advance();
            shared.calls.insert(serial, (self.to.node, caller));
            shared.outbox.push((self.to.node, Message::Call { serial, to: self.to, post, call }, post));
        }
        returned.map(|value| value.unwrap_or(Return::Refused))
    }

    /// Makes a call as a signal, and gives up on it when the time that openraft allows is over.
    fn signal(&self, call: Call, option: &RPCOption) -> impl Future<Output = Return> + use<> {
        Types::timeout(option.hard_ttl(), self.call(call, Post::Signal))
            .map(|it| it.unwrap_or(Return::Refused))
    }

    fn append(
        &self,
        request: AppendEntriesRequest<Types>,
        option: &RPCOption,
    ) -> impl Future<Output = Rpc<AppendResult<Types>>> + use<> {
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        let call = Call::Append {
            vote: request.vote.into(),
            previous: previous.map(Into::into),
            entries: request.entries.iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
        };
        let returned = match self.appends {
            Post::Ordered => self.call(call, Post::Ordered).left_future(),
            Post::Signal => self.signal(call, option).right_future(),
        };
        returned.map(move |value| match (value, previous) {
            (Return::Done, _) => Ok(Ok(last)),
            (Return::Conflict, Some(log_id)) => Ok(Err(AppendError::Conflict { log_id, hint: None })),
            (Return::Vote(higher), _) => Ok(Err(AppendError::HigherVote(higher.into()))),
            _ => Err(unreachable().into()),
        })
    }

    async fn canvass(
        &self,
        request: VoteRequest<Types>,
        trial: bool,
        option: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        let call =
            Call::Vote { trial, vote, last, handover: request.leadership_transfer_from.map(Into::into) };
        let Return::Voted { vote, granted, last } = self.signal(call, &option).await else {
            return Err(unreachable().into());
        };
        Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), granted))
    }

    async fn transmit(&self, vote: Vote, snapshot: Snapshot) -> Option<Vote> {
        let (transfer, mut number) = (self.network.serial(), 0);
        for pieces in chunks(snapshot.snapshot.pieces(), self.network.tuning.chunk) {
            let Return::Done = self.call(Call::Pieces { transfer, number, pieces }, Post::Ordered).await
            else {
                return None;
            };
            number += 1;
        }
        let call = Call::Install { transfer, number, vote: vote.into(), label: (&snapshot.meta).into() };
        if let Return::Vote(vote) = self.call(call, Post::Ordered).await { Some(vote.into()) } else { None }
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<State>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Rpc<AppendResult<Types>> {
        self.append(request, &option).await
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Rpc<BoxStream<'s, Rpc<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let calls = requests.map(move |request| self.append(request, &option));
        std::future::ready(Ok(calls.buffered(PIPELINE).boxed())).boxed()
    }

    async fn vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Rpc<VoteResponse<Types>> {
        self.canvass(request, false, option).await
    }

    /// Left to its default, this would grant every trial vote without asking.
    async fn pre_vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Rpc<VoteResponse<Types>> {
        self.canvass(request, true, option).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        match select(self.transmit(vote, snapshot).boxed(), pin!(cancel)).await {
            Either::Left((vote, _)) => vote.map(SnapshotResponse::new).ok_or_else(|| unreachable().into()),
            Either::Right((closed, _)) => Err(closed.into()),
        }
    }

    /// It follows the entries that the successor needs. If it is lost, an election follows.
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        let (vote, last) = ((*request.from_leader()).into(), request.last_log_id().map(|id| (*id).into()));
        match self.call(Call::HandOver { vote, to: *request.to_node_id(), last }, Post::Ordered).await {
            Return::Done => Ok(Ok(())),
            _ => Err(unreachable().into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(self.network.tuning.heartbeat() / 2)))
    }
}
