//! Situations that take only a few steps of one node's protocol.

use entente_core::{Context, Effect, Member, NodeId, PeerEvent, Protocol, Time};

use super::{DATABASE, config};
use crate::commit::Site;
use crate::commit::message::{Message, Reply, Then, Work};
use crate::commit::protocol::{Request, Returned, SiteWork, TwoPhase};
use crate::{Attempt, Concurrency, TransactionId};

#[test]
fn a_prepare_that_its_abort_overtook_is_refused_and_takes_no_locks() {
    let (mut participant, id) = (TwoPhase::new(config(Concurrency::Locking), []), "5.1.a".parse().unwrap());
    let (steps, then, concurrency) = (Vec::new(), Then::Prepare(Vec::new()), Concurrency::Locking);
    let prepare = Message::Work(Work {
        attempt: Attempt::new(id),
        call: 0,
        concurrency,
        has_other_sites: true,
        holds_up_caller: false,
        steps,
        then,
    });
    let (me, mut effects) = (Member { id: NodeId(2), ..id.origin }, Vec::new());
    let met = PeerEvent::Met(id.origin.incarnation);
    participant.on_peer(NodeId(1), met, &mut Context::new(me, Time::ZERO, &mut drop));
    let mut sink = |effect| effects.push(effect);
    let cx = &mut Context::new(me, Time::ZERO, &mut sink);
    participant.on_message(NodeId(1), Message::Abort(id), cx);
    participant.on_message(NodeId(1), prepare, cx);
    assert!(
        matches!(effects[..], [Effect::SendNow(_, Message::Reply { reply: Reply::Failed(_), .. })]),
        "{effects:?}"
    );
    assert!(participant.is_idle());
}

#[test]
fn a_store_keeps_what_it_read_until_an_outside_reader_has_checked_its_own() {
    let (mut coordinator, id) = (TwoPhase::new(config(Concurrency::Locking), []), "5.1.a".parse().unwrap());
    let mut asks_the_store = |request| {
        let mut asked = false;
        let mut sink = |effect| asked |= matches!(effect, Effect::SendNow(_, Message::Work(_)));
        let TransactionId { origin, .. } = id;
        coordinator.on_request(request, &mut Context::new(origin, Time::ZERO, &mut sink));
        asked
    };
    let reader = |site| SiteWork { site, writes: false, steps: Vec::new() };
    let sites = [NodeId(2).into(), Site::Outside(DATABASE.into())].map(reader).into();
    assert!(!asks_the_store(Request::Begin(Attempt::new(id), false)));
    assert!(!asks_the_store(Request::Commit { id, sites, timeout: None }));
    assert!(asks_the_store(Request::Outside(DATABASE.into(), Returned::Reply(id, Reply::ReadOnly))));
}
