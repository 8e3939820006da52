//! The claims that a node has passed on: a node with no copy to its gateway, and any other to the leader.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::{NodeId, Time};
use entente_txn::TransactionId;

use super::{Claim, ToQueue, Turn};
use crate::protocol::RequestId;

/// The most memory that the turns and places of one node's transactions take. Any more go on without.
const MAX_BYTES: usize = 8 << 20;
/// A claim that has waited this many failover times is repeated, in case the leader has dropped it.
const REPEAT_AFTER: u32 = 4;

/// Who is to be told of a turn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Asker {
    User(RequestId),
    Proxy(NodeId),
}

/// What the owner of [`Claims`] must do.
pub(crate) enum Output {
    /// Send this to the gateway or the leader, if there is one.
    Send(ToQueue),
    Answer(Asker, Turn),
}

struct Waiting {
    asker: Asker,
    claim: Claim,
    /// It counts the claims, in the order in which they came.
    number: u64,
    sent_at: Time,
}

/// One node's transactions that have claimed something and not left.
#[derive(Default)]
struct Open {
    /// Each with the bytes of its claims.
    transactions: BTreeMap<TransactionId, usize>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct Claims {
    open: BTreeMap<NodeId, Open>,
    waiting: BTreeMap<TransactionId, Waiting>,
    last_number: u64,
    /// Since when the store has not been serving this node.
    unserved_since: Option<Time>,
    outputs: Vec<Output>,
}

impl Claims {
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    pub(crate) fn claim(&mut self, asker: Asker, claim: Claim, now: Time) {
        let id = claim.attempt.id;
        let is_repeated = |it: &Waiting| matches!(it.asker, Asker::Proxy(_)) && it.claim.key == claim.key;
        if self.waiting.get(&id).is_some_and(is_repeated) {
            return;
        }
        let bytes = 512 + claim.key.len() + size_of_val(&claim.enclosing[..]);
        if self.open.get(&id.origin.id).map_or(0, |open| open.bytes) + bytes > MAX_BYTES {
            return self.decline(asker, &claim);
        }
        let open = self.open.entry(id.origin.id).or_default();
        *open.transactions.entry(id).or_default() += bytes;
        open.bytes += bytes;
        self.outputs.push(Output::Send(ToQueue::Claim(claim.clone())));
        self.let_go_on(id);
        self.last_number += 1;
        self.waiting.insert(id, Waiting { asker, claim, number: self.last_number, sent_at: now });
    }

    /// Lets a transaction go on without a turn.
    pub(crate) fn decline(&mut self, asker: Asker, claim: &Claim) {
        self.outputs.push(Output::Answer(asker, claim.answer(None)));
    }

    pub(crate) fn leave(&mut self, id: TransactionId) {
        let Some(open) = self.open.get_mut(&id.origin.id) else { return };
        if let Some(bytes) = open.transactions.remove(&id) {
            open.bytes -= bytes;
            self.outputs.push(Output::Send(ToQueue::Leave(id)));
        }
        if open.transactions.is_empty() {
            self.open.remove(&id.origin.id);
        }
        self.let_go_on(id);
    }

    /// Ends the claims of the nodes that `is_gone` picks.
    pub(crate) fn leave_all(&mut self, is_gone: impl Fn(NodeId) -> bool) {
        let gone = self
            .open
            .iter()
            .filter(|(node, _)| is_gone(**node))
            .flat_map(|(_, open)| open.transactions.keys());
        gone.copied().collect::<Vec<_>>().into_iter().for_each(|id| self.leave(id));
    }

    /// Ends the claims of a node without answering them. If it is still there, it repeats those that wait.
    pub(crate) fn forget(&mut self, node: NodeId) {
        for id in self.open.remove(&node).unwrap_or_default().transactions.into_keys() {
            self.waiting.remove(&id);
            self.outputs.push(Output::Send(ToQueue::Leave(id)));
        }
    }

    fn let_go_on(&mut self, id: TransactionId) {
        let waiting = self.waiting.remove(&id);
        self.outputs.extend(waiting.map(|it| Output::Answer(it.asker, it.claim.answer(None))));
    }

    pub(crate) fn on_turn(&mut self, turn: Turn) {
        if !self.open.get(&turn.id.origin.id).is_some_and(|open| open.transactions.contains_key(&turn.id)) {
            // Its request to leave may have been lost.
            return self.outputs.push(Output::Send(ToQueue::Leave(turn.id)));
        }
        let answered = self.waiting.extract_if(turn.id..=turn.id, |_, it| it.claim.key == turn.key).next();
        self.outputs.extend(answered.map(|(_, it)| Output::Answer(it.asker, turn)));
    }

    /// Sends every claim again, since whoever had them has changed or may have lost them.
    pub(crate) fn repeat_all(&mut self, now: Time) {
        self.repeat(Duration::ZERO, now);
    }

    fn repeat(&mut self, older_than: Duration, now: Time) {
        let mut due: Vec<_> = self.waiting.values_mut().filter(|it| now - it.sent_at >= older_than).collect();
        due.sort_by_key(|it| it.number);
        for waiting in due {
            waiting.sent_at = now;
            self.outputs.push(Output::Send(ToQueue::Claim(waiting.claim.clone())));
        }
    }

    /// Call it a few times in a failover time. A wait in a queue has no timeout. But if the store stops serving,
    /// those who wait go on, and their reads then say what is wrong.
    pub(crate) fn tick(&mut self, is_served: bool, failover: Duration, now: Time) {
        self.unserved_since =
            (!is_served && !self.waiting.is_empty()).then(|| self.unserved_since.unwrap_or(now));
        match self.unserved_since {
            None => self.repeat(REPEAT_AFTER * failover, now),
            Some(since) if now - since >= failover => self.let_all_go_on(),
            Some(_) => {}
        }
    }

    pub(crate) fn let_all_go_on(&mut self) {
        self.waiting.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.let_go_on(id));
    }
}
