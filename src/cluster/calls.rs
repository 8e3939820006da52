//! Calls from one node to another, for looking at a cluster and mending it.
//!
//! They travel beside the locks' messages, but need no view and no session. So they work when little else does, and
//! under every algorithm. A call that gets no answer is simply made again, so each must be safe to repeat.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use entente_core::NodeId;
use entente_core::runtime::{Pending, TaskKind};
use entente_core::wait::After;
use entente_election::views::Request;
use entente_mutex_algos::Name;
use futures_util::future::{Either, select};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::overview::MemberCall;
use crate::error::Error;
use crate::locks::host::KnownLeader;
use crate::locks::survey::{self, Selection, Tokens};
use crate::node::Node;
use crate::node::parts::Parts;

/// How long a node has to answer from what it knows itself.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The same for a node that must ask others first, in at most two rounds.
pub(crate) const RELAY_TIMEOUT: Duration = Duration::from_secs(4);
/// The pause before a call is made again.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// How many calls a node serves at once, of clients and of those who [may operate](NodeId::may_operate). It drops any
/// more, and their callers try again.
const MAX_SERVED: [usize; 2] = [32, 256];
/// The most bytes in a call of a client that is no operator, which needs room for two names.
const MAX_CLIENT_CALL: usize = 4096;

/// A packet begins with one of these, and the call's number in 8 bytes. The rest is in postcard.
const CALL: u8 = 0;
const ANSWER: u8 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// To any member: answer this yourself, or pass it on if it is for another member.
    Member(NodeId, MemberCall),
    /// To the leader: who holds these names, and who waits?
    Survey(Selection),
    /// To the leader: have these nodes end their holds with these tokens.
    Revoke(Name, Vec<(NodeId, Tokens)>),
    /// From the leader, under a peer algorithm: which names with this prefix do you use, after this one?
    Names(String, Option<Name>),
    /// From the leader: what are your holds and waits of these names? List so many of each.
    Claims(Vec<Name>, usize),
    /// From the leader: end your holds with these tokens.
    End(Name, Tokens),
}

impl Call {
    fn is_open_to(&self, caller: NodeId) -> bool {
        match self {
            Self::Member(_, MemberCall::Status) | Self::Survey(_) => true,
            Self::Member(..) | Self::Revoke(..) => caller.may_operate(),
            Self::Names(..) | Self::Claims(..) | Self::End(..) => !caller.is_client(),
        }
    }
}

/// The calls that a node has made, and those that it is serving.
pub(crate) struct CallHost {
    pending: Pending<(NodeId, u64), Box<[u8]>>,
    /// It begins at random, so that an answer to an earlier incarnation of this node fits no call.
    last_number: u64,
    /// Each call that is being served holds a clone of one of these, which counts it.
    serving: [Arc<()>; 2],
    /// The node, once it has started.
    pub(crate) node: Weak<Parts>,
}

impl CallHost {
    pub(crate) fn new(random: u64) -> Self {
        Self {
            pending: Pending::default(),
            last_number: random,
            serving: Default::default(),
            node: Weak::new(),
        }
    }

    /// Takes a packet. It is decoded and served by a task, since this runs under the mutex that heartbeats need.
    pub(crate) fn on_packet(&mut self, from: NodeId, packet: Box<[u8]>, after: &mut After) {
        let Some((kind, number, _)) = split(&packet) else { return };
        if kind == ANSWER {
            return drop(self.pending.answer(&(from, number), packet, after));
        }
        let class = usize::from(from.may_operate());
        let has_room = Arc::strong_count(&self.serving[class]) <= MAX_SERVED[class]
            && (from.may_operate() || packet.len() <= MAX_CLIENT_CALL);
        if !has_room {
            return;
        }
        let (node, place) = (self.node.clone(), self.serving[class].clone());
        after.run(move || {
            let Some(node) = node.upgrade().map(Node::weak) else { return };
            let runtime = node.runtime().clone();
            drop(runtime.spawn(TaskKind::Quick, async move {
                node.serve(from, &packet).await;
                drop(place);
            }));
        });
    }

    pub(crate) fn close(&mut self, after: &mut After) {
        self.pending.cancel_all(after);
    }
}

fn split(packet: &[u8]) -> Option<(u8, u64, &[u8])> {
    let (kind, rest) = packet.split_first()?;
    rest.split_first_chunk().map(|(number, body)| (*kind, u64::from_le_bytes(*number), body))
}

fn packet(kind: u8, number: u64, body: &impl Serialize) -> Box<[u8]> {
    let header = [&[kind], &number.to_le_bytes()[..]].concat();
    postcard::to_extend(body, header).expect("calls and answers can be written to memory").into()
}

/// Forgets a call when its caller stops waiting.
struct Awaited<'a>(&'a Node, (NodeId, u64));

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.runner().turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.calls.pending.cancel(&self.1, after);
        });
    }
}

impl Node {
    async fn serve(&self, from: NodeId, request: &[u8]) -> Option<()> {
        let (_, number, body) = split(request)?;
        let call = postcard::from_bytes::<Call>(body).ok().filter(|call| call.is_open_to(from))?;
        let answer = match call {
            // It can't speak for the guards of its last incarnation, so it stays silent until they have been waited
            // out.
            Call::Names(..) | Call::Claims(..) | Call::End(..) if self.has_just_started() => return None,
            Call::Member(member, call) => packet(ANSWER, number, &self.serve_member_call(member, call).await),
            Call::Survey(selection) => packet(ANSWER, number, &survey::survey(self, &selection).await),
            Call::Revoke(name, holds) => packet(ANSWER, number, &self.end_holds_at(&name, holds).await),
            Call::Names(prefix, after) => {
                packet(ANSWER, number, &survey::own_names(self, &prefix, after.as_ref()))
            }
            Call::Claims(names, most) => packet(ANSWER, number, &survey::own_claims(self, &names, most)),
            Call::End(name, tokens) => packet(ANSWER, number, &self.end_own_holds(name, tokens)),
        };
        self.runner().request(Request::Send(from, answer));
        Some(())
    }

    fn has_just_started(&self) -> bool {
        !self.is_client() && !self.runner().turn(|turn| turn.protocol().has_been_in_a_view())
    }

    /// Makes one call, and gives its answer if that comes in time.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        to: NodeId,
        call: &Call,
        timeout: Duration,
    ) -> Option<T> {
        let mut request = packet(CALL, 0, call);
        let (number, answer) = self.runner().turn(|turn| {
            let (host, after) = turn.host_and_after();
            host.stopped.is_none().then_some(())?;
            let number = host.calls.last_number.wrapping_add(1);
            host.calls.last_number = number;
            let answer = host.calls.pending.insert((to, number), after);
            request[1..9].copy_from_slice(&number.to_le_bytes());
            turn.request(Request::Send(to, request));
            Some((number, answer))
        })?;
        let _awaited = Awaited(self, (to, number));
        let answer = self.runtime().timeout(timeout, answer).await??;
        postcard::from_bytes(split(&answer)?.2).ok()
    }

    /// How long a call waits for the cluster to have a leader that answers.
    pub(crate) fn leader_timeout(&self) -> Duration {
        Duration::from_secs(10).max(5 * self.longest_lease())
    }

    /// Waits until this node knows of a leader.
    pub(crate) async fn await_leader(&self) -> Result<NodeId, Error> {
        let leader = self.runner().turn(|turn| turn.host().locks.leader.clone());
        let known = leader.until(|leader| leader.clone().transpose());
        let leader = self.runtime().timeout(self.leader_timeout(), known).await;
        Ok(leader.ok_or_else(|| self.why_no_view())??.node())
    }

    /// Calls whoever leads, again and again, until one answers with something. A leader answers `None` until it knows
    /// of every hold.
    pub(crate) async fn call_leader<T: DeserializeOwned>(
        &self,
        call: impl Fn(NodeId) -> Call,
    ) -> Result<T, Error> {
        let watch = self.runner().turn(|turn| turn.host().locks.leader.clone());
        let calls = async {
            loop {
                let leader = self.await_leader().await?;
                let is_leader = move |it: &KnownLeader| matches!(it, Ok(Some(it)) if it.node() == leader);
                let (call, deposed) = (call(leader), watch.until(|it| (!is_leader(it)).then_some(())));
                let answer = pin!(self.call(leader, &call, RELAY_TIMEOUT));
                if let Either::Left((Some(Some(answer)), _)) = select(answer, pin!(deposed)).await {
                    return Ok(answer);
                }
                self.runtime().sleep(RETRY_PAUSE).await;
            }
        };
        self.runtime().timeout(self.leader_timeout(), calls).await.unwrap_or_else(|| Err(self.why_no_view()))
    }
}
