//! What differs for a coordinator that is a client: it has no disk, draws a new id at each start, and never returns.
//!
//! So no branch may ever wait for it. It commits in one phase, where the site decides, or else decides in the shared
//! log, from which the members finish what it leaves. Nothing is logged of a client, and what is kept in memory is
//! dropped when it goes.

use std::collections::BTreeSet;

use entente_core::NodeId;

use super::state::{Coordinated, Cx, TwoPhase};
use crate::commit::message::{Failure, Message};

/// Whether a client may send this to node `me`. It may decide only its own transactions, and has no store.
pub(super) fn may_send(client: NodeId, message: &Message, me: NodeId) -> bool {
    match message {
        Message::Commit(id)
        | Message::Abort(id)
        | Message::NoRecord(id)
        | Message::Tell(id, _)
        | Message::Recall(id)
        | Message::Deciding(id)
        | Message::Stalled(id) => id.origin.id == client,
        // A participant would take the question as a reason to abort.
        Message::Inquire(id) => id.origin.id == me,
        Message::Work(_) | Message::Reply { .. } | Message::Ask(_) | Message::Ping | Message::Pong => true,
        Message::Ack(_) | Message::Recalled(..) | Message::Scheduler(_) => false,
    }
}

impl TwoPhase {
    /// The link to a client has been dropped. Its prepared branches end as those of any silent coordinator do.
    pub(in crate::commit) fn on_client_gone(&mut self, client: NodeId, cx: &mut Cx<'_>) {
        self.met.remove(&client);
        self.on_unreachable(client, "it is gone", &Failure::at(client, "it is gone"), cx);
        self.abort_branches_of(client, cx);
    }

    /// Why a client's transaction must not commit: its stores differ in their concurrency control, so that the
    /// whole may not be serializable. A member's stores check that themselves, against the member's own.
    pub(super) fn mismatch(&self, txn: &Coordinated) -> Option<Failure> {
        let mut stores = txn.parts.keys().filter_map(|site| self.schedulers.get_key_value(&site.node()?));
        let (first, ours) = stores.next()?;
        let (other, theirs) = stores.find(|(_, theirs)| *theirs != ours)?;
        Some(Failure::Invalid(format!(
            "the concurrency control is {ours:?} on node {first} but {theirs:?} on node {other}"
        )))
    }

    /// Those of `clients` that this node has no link to.
    pub(in crate::commit) fn strangers(&self, clients: Vec<NodeId>) -> BTreeSet<NodeId> {
        clients.into_iter().filter(|client| !self.met.contains(client)).collect()
    }

    /// Whether it has met `node` since it started, and not seen it go.
    pub(in crate::commit) fn knows(&self, node: NodeId) -> bool {
        self.met.contains(&node)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use entente_core::{Context, Effect, Incarnation, Member, PeerEvent, Protocol, Time};

    use super::*;
    use crate::commit::protocol::{Config, Event, Job};
    use crate::{Concurrency, TransactionId};

    const CLIENT: NodeId = NodeId::client(7);

    /// A node with a database, whose store has a prepared branch of node 2's.
    fn participant() -> (TwoPhase, TransactionId) {
        let config = Config {
            concurrency: Concurrency::Locking,
            timeout: Duration::from_secs(1),
            retention: Duration::from_secs(600),
            log: None,
            shared: false,
            diskless: false,
            peers: Vec::new(),
            outside: [("database".to_owned(), false)].into(),
        };
        let id = TransactionId { time: 1, origin: Member { id: NodeId(2), incarnation: Incarnation(2) } };
        (TwoPhase::new(config, [(id, Vec::new())]), id)
    }

    fn effects(step: impl FnOnce(&mut Cx<'_>)) -> Vec<Effect<TwoPhase>> {
        let (me, mut all) = (Member { id: NodeId(1), incarnation: Incarnation(1) }, Vec::new());
        step(&mut Context::new(me, Time::ZERO, &mut |effect| all.push(effect)));
        all
    }

    #[test]
    fn a_client_cannot_decide_the_transaction_of_another_node() {
        let (mut node, id) = participant();
        for message in [Message::Commit(id), Message::Abort(id)] {
            assert!(effects(|cx| node.on_message(CLIENT, message, cx)).is_empty());
        }
        let decided = effects(|cx| node.on_message(NodeId(3), Message::Abort(id), cx));
        assert!(matches!(decided[..], [Effect::EmitNow(Event::Store(Job::Abort(_)))]));
    }

    #[test]
    fn a_client_that_came_and_went_leaves_nothing_in_memory_or_in_the_log() {
        let (mut node, _) = participant();
        for event in [PeerEvent::Met(Incarnation(3)), PeerEvent::Gap, PeerEvent::Gone] {
            let all = effects(|cx| node.on_peer(CLIENT, event, cx));
            assert!(all.iter().all(|effect| matches!(effect, Effect::SendNow(CLIENT, _))));
        }
        assert_eq!(node, participant().0);
    }
}
