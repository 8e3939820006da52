//! Links to clients that never answer.

use entente_core::{Context, Effect, Incarnation, Member, NodeId, PeerEvent, Protocol, Time};

use super::config;
use crate::commit::deadlocks::{NodeTimer, Transactions};
use crate::commit::protocol::Request;
use crate::{Concurrency, Store, TransactionId};

#[test]
fn the_link_to_a_client_that_is_asked_is_dropped_unless_the_client_answers() {
    let client = Member { id: NodeId::client(7), incarnation: Incarnation(2) };
    for answers in [false, true] {
        let mut node = Transactions::new(
            config(Concurrency::Locking),
            Vec::new(),
            Store::builder().in_memory(),
            Default::default(),
        );
        let (me, mut effects) = (Member { id: NodeId(1), incarnation: Incarnation(1) }, Vec::new());
        let mut sink = |effect| effects.push(effect);
        let cx = &mut Context::new(me, Time::ZERO, &mut sink);
        node.on_request(Request::Ask(TransactionId { time: 1, origin: client }), cx);
        if answers {
            node.on_peer(client.id, PeerEvent::Met(client.incarnation), cx);
        }
        node.on_timer(NodeTimer::Stranger(client.id), cx);
        assert!(effects.iter().any(|it| matches!(it, Effect::SetTimer(NodeTimer::Stranger(_), _))));
        assert_eq!(effects.iter().any(|it| matches!(it, Effect::Forget(id) if *id == client.id)), !answers);
    }
}
