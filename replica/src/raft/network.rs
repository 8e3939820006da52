//! The calls that openraft makes to its peers.
//!
//! Heartbeats and votes are signals, which pass whatever is queued. A signal can be lost, so such a call has a
//! timeout. Without one, a single lost heartbeat would be the last, since openraft waits for each answer.
//!
//! Entries and snapshots take the ordered link, which says so when it loses something. Such a call therefore
//! has no timeout, however large it is. It fails when the link breaks, when the peer falls silent, or when the
//! peer says that its disk hangs.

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

use super::rpc::{Call, CallId, Delivery, Return, Rpc};
use super::types::{Identity, Snapshot, SnapshotData, Types, Vote};
use crate::limits::Tuning;
use crate::state::chunks;

/// How many appends may be on their way to one follower.
const PIPELINE: usize = 4;
/// How many failover times pass between appends to a silent peer, since openraft warns of each that fails. The
/// pause ends as soon as the peer is heard. It can't be endless, because the log is not purged meanwhile.
const SILENT_PAUSE: u32 = 4;

/// The messages that tasks want sent, and the calls that await their return. Clones share them.
#[derive(Clone)]
pub(crate) struct Network {
    traffic: Arc<Mutex<Traffic>>,
    /// As at the start. Only tasks use its spans, and their clock makes up for any change.
    tuning: Tuning,
}

struct Traffic {
    outbox: Vec<(NodeId, Rpc, Delivery)>,
    /// For each call that is in progress: its receiver, where its return goes, and whether it carries entries.
    calls: BTreeMap<CallId, (NodeId, oneshot::Sender<Return>, bool)>,
    last_id: CallId,
    /// The peers that aren't silent, and when each was last heard.
    heard: BTreeMap<NodeId, Time>,
    /// The peers whose disks hang, and when each last said so.
    hung: BTreeMap<NodeId, Time>,
    /// What this node says of itself in each [`Call::Append`].
    serving: bool,
}

impl Network {
    pub(super) fn new(last_id: CallId, tuning: Tuning) -> Self {
        let (outbox, calls, heard, hung) = Default::default();
        let traffic = Traffic { outbox, calls, last_id, heard, hung, serving: false };
        Self { traffic: Arc::new(Mutex::new(traffic)), tuning }
    }

    pub(super) fn send(&self, to: NodeId, rpc: Rpc, delivery: Delivery) {
        self.traffic.lock().outbox.push((to, rpc, delivery));
    }

    /// Takes out the messages that are to be sent.
    pub(crate) fn outgoing(&self) -> Vec<(NodeId, Rpc, Delivery)> {
        std::mem::take(&mut self.traffic.lock().outbox)
    }

    /// Sets whether this node's appends say that it has a majority and takes proposals.
    pub(crate) fn set_serving(&self, serving: bool) {
        self.traffic.lock().serving = serving;
    }

    /// Whether this node takes proposals from a peer. One that hears it but isn't heard must not think so.
    fn serves(&self, peer: NodeId) -> bool {
        let traffic = self.traffic.lock();
        traffic.serving && traffic.heard.contains_key(&peer)
    }

    /// Notes that a message has come from a peer, and says whether that peer was silent until now.
    pub(super) fn hear(&self, peer: NodeId, now: Time) -> bool {
        self.traffic.lock().heard.insert(peer, now).is_none()
    }

    /// Whether a peer has been heard within the failover time.
    pub(crate) fn hears(&self, peer: NodeId) -> bool {
        self.traffic.lock().heard.contains_key(&peer)
    }

    pub(super) fn on_return(&self, from: NodeId, id: CallId, value: Return) {
        let mut traffic = self.traffic.lock();
        if let Some((_, (_, caller, _))) = traffic.calls.extract_if(id..=id, |_, call| call.0 == from).next()
        {
            drop(caller.send(value));
        }
    }

    /// Fails the calls to a peer whose link has lost messages.
    pub(crate) fn fail_calls(&self, peer: NodeId) {
        self.traffic.lock().calls.retain(|_, (to, ..)| *to != peer);
    }

    /// Fails the calls that carry entries to a peer. A snapshot that is on its way goes on.
    pub(super) fn fail_appends(&self, peer: NodeId) {
        self.traffic.lock().calls.retain(|_, (to, _, has_entries)| !(*to == peer && *has_entries));
    }

    /// Notes that a peer's disk hangs. It is sent no entries and no snapshot for as long as it keeps saying so.
    ///
    /// The calls to it must fail, because openraft keeps in memory whatever it is still sending to anyone.
    pub(crate) fn on_hung_disk(&self, peer: NodeId, now: Time) {
        if self.traffic.lock().hung.insert(peer, now).is_none() {
            self.fail_calls(peer);
        }
    }

    /// Fails the calls to peers that have fallen silent, and forgets those that nobody waits for.
    pub(super) fn tick(&self, failover: std::time::Duration, now: Time) {
        let Traffic { calls, heard, hung, .. } = &mut *self.traffic.lock();
        hung.retain(|_, at| now - *at <= failover);
        let silent: Vec<_> = heard.extract_if(.., |_, at| now - *at > failover).collect();
        calls.retain(|_, (to, caller, _)| !caller.is_canceled() && silent.iter().all(|(peer, _)| peer != to));
    }

    /// An id that no other call has.
    pub(crate) fn next_id(&self) -> CallId {
        self.traffic.lock().last_id.advance()
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, to: Identity, (): &()) -> Peer {
        Peer { network: self.clone(), to, appends: Delivery::Ordered }
    }

    async fn new_heartbeat_client(&mut self, to: Identity, (): &()) -> Peer {
        Peer { network: self.clone(), to, appends: Delivery::Signal }
    }
}

/// What openraft calls one peer through.
pub(crate) struct Peer {
    network: Network,
    to: Identity,
    /// Heartbeats are appends too, but openraft sends them through a `Peer` of their own.
    appends: Delivery,
}

type CallResult<T> = Result<T, RPCError<Types>>;

fn unreachable() -> Unreachable<Types> {
    Unreachable::new(&AnyError::error("the peer is silent, or its storage is lost or hangs"))
}

impl Peer {
    /// Sends a call before its future is polled, so calls leave in the order in which they are made. An ordered
    /// call to a peer that is silent, or whose disk hangs, is refused at once and not queued.
    fn call(&self, call: Call, delivery: Delivery) -> impl Future<Output = Return> + use<> {
        let (traffic, (caller, returned)) = (&mut *self.network.traffic.lock(), oneshot::channel());
        let node = self.to.node;
        let is_ready = traffic.heard.contains_key(&node) && !traffic.hung.contains_key(&node);
        if delivery == Delivery::Signal || is_ready {
            let id = traffic.last_id.advance();
            traffic.calls.insert(
                id,
                (node, caller, delivery == Delivery::Ordered && matches!(call, Call::Append { .. })),
            );
            traffic.outbox.push((node, Rpc::Call { id, to: self.to, delivery, call }, delivery));
        }
        returned.map(|value| value.unwrap_or(Return::Refused))
    }

    /// Makes a call as a signal, and gives up on it when the time that openraft allows is over.
    fn signal(&self, call: Call, option: &RPCOption) -> impl Future<Output = Return> + use<> {
        Types::timeout(option.hard_ttl(), self.call(call, Delivery::Signal))
            .map(|it| it.unwrap_or(Return::Refused))
    }

    fn append(
        &self,
        request: AppendEntriesRequest<Types>,
        option: &RPCOption,
    ) -> impl Future<Output = CallResult<AppendResult<Types>>> + use<> {
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        let call = Call::Append {
            vote: request.vote.into(),
            previous: previous.map(Into::into),
            entries: request.entries.iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
            serving: self.network.serves(self.to.node),
        };
        let returned = match self.appends {
            Delivery::Ordered => self.call(call, Delivery::Ordered).left_future(),
            Delivery::Signal => self.signal(call, option).right_future(),
        };
        returned.map(move |value| match (value, previous) {
            (Return::Done, _) => Ok(Ok(last)),
            (Return::Conflict, Some(log_id)) => Ok(Err(AppendError::Conflict { log_id, hint: None })),
            (Return::Vote(higher), _) => Ok(Err(AppendError::HigherVote(higher.into()))),
            _ => Err(unreachable().into()),
        })
    }

    async fn request_vote(
        &self,
        request: VoteRequest<Types>,
        pre_vote: bool,
        option: RPCOption,
    ) -> CallResult<VoteResponse<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        let call = Call::Vote {
            pre_vote,
            vote,
            last,
            transferred_from: request.leadership_transfer_from.map(Into::into),
        };
        let Return::Voted { vote, granted, last } = self.signal(call, &option).await else {
            return Err(unreachable().into());
        };
        Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), granted))
    }

    /// Sends a snapshot a chunk at a time, and gives the peer's vote once it is installed.
    async fn send_snapshot(&self, vote: Vote, snapshot: Snapshot) -> Option<Vote> {
        let (transfer, mut number) = (self.network.next_id(), 0);
        for pieces in chunks(snapshot.snapshot.pieces(), self.network.tuning.chunk) {
            let Return::Done = self.call(Call::Chunk { transfer, number, pieces }, Delivery::Ordered).await
            else {
                return None;
            };
            number += 1;
        }
        let call = Call::Install { transfer, number, vote: vote.into(), meta: (&snapshot.meta).into() };
        if let Return::Vote(vote) = self.call(call, Delivery::Ordered).await {
            Some(vote.into())
        } else {
            None
        }
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> CallResult<AppendResult<Types>> {
        self.append(request, &option).await
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, CallResult<BoxStream<'s, CallResult<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let calls = requests.map(move |request| self.append(request, &option));
        std::future::ready(Ok(calls.buffered(PIPELINE).boxed())).boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> CallResult<VoteResponse<Types>> {
        self.request_vote(request, false, option).await
    }

    /// Left to its default, this would grant every pre-vote without asking.
    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> CallResult<VoteResponse<Types>> {
        self.request_vote(request, true, option).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let sending = async {
            let installed = self.send_snapshot(vote, snapshot).await;
            // openraft warns of each failure, and its pause after that can't be cut short. So a failure is reported
            // only once the peer can be tried again.
            while installed.is_none() && !self.network.hears(self.to.node) {
                Types::sleep(self.network.tuning.heartbeat()).await;
            }
            installed
        };
        match select(sending.boxed(), pin!(cancel)).await {
            Either::Left((vote, _)) => vote.map(SnapshotResponse::new).ok_or_else(|| unreachable().into()),
            Either::Right((closed, _)) => Err(closed.into()),
        }
    }

    /// The call is ordered, so it arrives after the entries that the successor needs.
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> CallResult<TransferLeaderResponse<Types>> {
        let (vote, last) = ((*request.from_leader()).into(), request.last_log_id().map(|id| (*id).into()));
        match self
            .call(Call::TransferLeader { vote, to: *request.to_node_id(), last }, Delivery::Ordered)
            .await
        {
            Return::Done => Ok(Ok(())),
            _ => Err(unreachable().into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        let (network, node, tuning) = (self.network.clone(), self.to.node, self.network.tuning);
        let pause =
            move || if network.hears(node) { tuning.heartbeat() / 2 } else { SILENT_PAUSE * tuning.failover };
        Some(Backoff::new(std::iter::repeat_with(pause)))
    }
}
