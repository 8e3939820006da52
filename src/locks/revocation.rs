//! Taking a lock from its holders.
//!
//! 1. The caller finds the holds and their tokens. From then on it names only those, so a message that comes late or
//!    twice can't hit a later holder.
//! 2. Each holder's own node ends the guard, and then releases the lock as usual.
//! 3. A node that doesn't answer is waited for. It is paused or cut off, so its lease runs out, and its guards with it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::wait::block_on;
use entente_core::{FencingToken, NodeId};
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::Request;
use futures_util::future::join_all;

use super::inspection::LockState;
use super::kind::LockName;
use super::survey::{Found, Selection, Tokens, suspects};
use crate::cluster::calls::{ANSWER_TIMEOUT, Call};
use crate::error::Error;
use crate::node::Node;
use crate::node::host::{Stack, ask_locks, recall_loans};

impl Found {
    /// A node that was silent may have been granted the name since it was first asked.
    fn without_holds_younger_than(mut self, age: Duration) -> Self {
        let (old, young) = self.state.holders.into_iter().partition::<Vec<_>, _>(|it| it.duration >= age);
        let last_old: BTreeMap<_, _> = old.iter().filter_map(|it| Some((it.node, it.token?))).collect();
        let has_young: BTreeSet<_> = young.iter().map(|it| it.node).collect();
        let cut = |(node, tokens): (NodeId, Tokens)| match has_young.contains(&node) {
            true => Some((node, *tokens.start()..=*last_old.get(&node)?)),
            false => Some((node, tokens)),
        };
        (self.holds, self.state.holders) = (self.holds.into_iter().filter_map(cut).collect(), old);
        self
    }
}

/// # Revoking
///
/// A call returns once no guard that the name had is valid, and gives the holds that it ended. The next waiter then
/// gets the lock, with a higher token. A holder that answers keeps its other locks. One that is paused or cut off takes
/// about a lease, and loses them all.
///
/// Work that is under way isn't stopped: as with any lost lock, only [the token](crate::Guard::token) can keep it from
/// doing harm. Members and [operators](Node::operator) may revoke. After an error some holds may have ended.
///
/// ```
/// let cluster = entente::Node::local_cluster(3)?;
/// let (stuck, other) = (cluster[0].lock("import")?, cluster[0].lock("export")?);
///
/// cluster[1].revoke("import")?;
/// assert!(!stuck.is_valid() && other.is_valid());
/// assert!(cluster[2].lock("import")?.token() > stuck.token());
/// # Ok::<(), entente::Error>(())
/// ```
impl Node {
    /// Takes a lock from all who hold it now. For a name of another [kind](crate::LockKind), pass a pair such as
    /// `(LockKind::Election, "scheduler")`.
    pub fn revoke<'a>(&self, name: impl Into<LockName<'a>>) -> Result<LockState, Error> {
        block_on(self.revoke_async(name))
    }

    /// Like [`revoke`](Self::revoke), for the hold with this token alone. So it spares whoever has got the lock since
    /// you [looked](Self::lock_state). Shared holds on different nodes may have the same token.
    pub fn revoke_token<'a>(
        &self,
        name: impl Into<LockName<'a>>,
        token: FencingToken,
    ) -> Result<LockState, Error> {
        block_on(self.revoke_token_async(name, token))
    }

    /// [`revoke`](Self::revoke) as a future.
    pub async fn revoke_async<'a>(&self, name: impl Into<LockName<'a>>) -> Result<LockState, Error> {
        self.take_away(name.into().parse()?, None).await
    }

    /// [`revoke_token`](Self::revoke_token) as a future.
    pub async fn revoke_token_async<'a>(
        &self,
        name: impl Into<LockName<'a>>,
        token: FencingToken,
    ) -> Result<LockState, Error> {
        self.take_away(name.into().parse()?, Some(token)).await
    }

    async fn take_away(&self, name: Name, only: Option<FencingToken>) -> Result<LockState, Error> {
        self.check_right_to("revoke a lock")?;
        let narrow = |(node, tokens): (NodeId, Tokens)| match only {
            Some(token) => tokens.contains(&token).then_some((node, token..=token)),
            None => Some((node, tokens)),
        };
        let began = self.runtime().now();
        let Found { mut state, holds } = self.find(&name).await?;
        let (mut holds, mut silent) =
            (Vec::from_iter(holds.into_iter().filter_map(narrow)), state.silent.clone());
        let deadline = self.runtime().now() + 2 * self.leader_timeout();
        while !(holds.is_empty() && silent.is_empty()) {
            if self.runtime().now() > deadline {
                return Err(self.why_no_view());
            }
            if !holds.is_empty() {
                holds = self.call_leader(|_| Call::Revoke(name.clone(), holds.clone())).await?;
            }
            if !silent.is_empty() {
                // A little less, since the clock that times a hold may be slower than this one.
                let since_the_call = (self.runtime().now() - began).mul_f64(0.97);
                let again = self.find(&name).await?.without_holds_younger_than(since_the_call);
                let was_silent = |node: &NodeId| silent.binary_search(node).is_ok();
                holds.extend(again.holds.into_iter().filter(|(node, _)| was_silent(node)).filter_map(narrow));
                state.holders.extend(again.state.holders.into_iter().filter(|it| was_silent(&it.node)));
                silent.retain(|node| again.state.silent.binary_search(node).is_ok());
            }
        }
        if only.is_some() {
            state.holders.retain(|holder| holder.token == only);
            state.unlisted_holders = 0;
        }
        Ok(state)
    }

    /// At the leader: has nodes end these holds, and gives those that may not have ended yet. It is `None` if this node
    /// can't tell who has a lease.
    pub(crate) async fn end_holds_at(
        &self,
        name: &Name,
        mut holds: Vec<(NodeId, Tokens)>,
    ) -> Option<Vec<(NodeId, Tokens)>> {
        let (_, suspects) = suspects(self, &Selection::One(name.clone())).await?.names.pop().unzip();
        holds.retain(|(node, _)| suspects.as_ref().is_some_and(|it| it.get(node) == Some(&true)));
        let calls = holds.into_iter().map(async |(node, tokens)| {
            let ended = self.call(node, &Call::End(name.clone(), tokens.clone()), ANSWER_TIMEOUT).await;
            (ended != Some(true)).then_some((node, tokens))
        });
        Some(join_all(Vec::from_iter(calls)).await.into_iter().flatten().collect())
    }

    /// Ends some of this node's holds with these tokens, and says whether none is left.
    pub(crate) fn end_own_holds(&self, name: Name, tokens: Tokens) -> bool {
        let (had_any, has_any) = self.runner().turn(|turn| {
            let has_any = |stack: &Stack| {
                stack.service().holds_of(&name).any(|hold| hold.token.is_some_and(|it| tokens.contains(&it)))
            };
            recall_loans(turn, Some(&name));
            let had_any = has_any(turn.protocol());
            ask_locks(turn, Request::Revoke(name.clone(), tokens.clone()));
            (had_any, has_any(turn.protocol()))
        });
        if had_any {
            tracing::warn!(node = %self.id(), ?name, "a lock of this node was revoked");
        }
        !has_any
    }
}
