//! Messages and notes: what is encoded decodes to the same, and no bytes make the protocol panic.

use entente_core::{Context, Effect, FencingToken, Incarnation, Member, NodeId, Protocol, Time};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::config;
use crate::commit::message::{Failure, Finding, Message, Operation, Reply, Then, Work};
use crate::commit::protocol::{Event, Job, TwoPhase};
use crate::commit::{Nesting, Outcome};
use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::{Attempt, Concurrency, Conflict, KeyRange, TransactionId};

/// The same cases in every run, unless `PROPTEST_RNG_SEED` is set.
fn seeded() -> Config {
    let usual = Config::default();
    let rng_seed = if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(0) } else { usual.rng_seed };
    Config { rng_seed, failure_persistence: None, ..usual }
}

/// Mostly small numbers, so that messages concern the same transactions, and else any.
fn number() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 1..3_u64, 1 => any::<u64>(), 1 => Just(u64::MAX)]
}

fn id() -> impl Strategy<Value = TransactionId> {
    (number(), number(), number()).prop_map(|(time, node, incarnation)| TransactionId {
        time,
        origin: Member { id: NodeId(node), incarnation: Incarnation(incarnation) },
    })
}

fn bytes() -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..40).prop_map(|bytes| bytes[..].into())
}

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..8).prop_map(String::from_iter)
}

fn step() -> impl Strategy<Value = Operation> {
    let key = || bytes().prop_map(|key| Key::new("t", &key).unwrap());
    let range = |(start, end, limit): (Bytes, Option<Bytes>, _)| KeyRange {
        start: start.to_vec(),
        end: end.map(|end| end.to_vec()),
        limit,
    };
    prop_oneof![
        (key(), any::<bool>()).prop_map(|(key, claim)| Operation::Get { key, claim }),
        (key(), option::of(bytes())).prop_map(|(key, value)| Operation::Write(key, value)),
        (text(), (bytes(), option::of(bytes()), any::<Option<usize>>()).prop_map(range))
            .prop_map(|(table, range)| Operation::Scan(table, range.into())),
        select(&[Nesting::Begin, Nesting::Commit, Nesting::Abort][..]).prop_map(Operation::Nest),
        (text(), 0..9_u64)
            .prop_map(|(name, time)| Operation::Fence(name, FencingToken::new(1, time).unwrap())),
    ]
}

fn work() -> impl Strategy<Value = Work> {
    let then = prop_oneof![
        select(vec![Then::Reply, Then::Release, Then::Commit]),
        vec(number().prop_map(NodeId), 0..3).prop_map(Then::Prepare),
    ];
    (id(), id(), 0..2_u32, vec(step(), 0..3), then).prop_map(|(age, id, call, steps, then)| Work {
        has_other_sites: call == 0,
        holds_up_caller: age < id,
        attempt: Attempt::new(age).again(id),
        call,
        concurrency: Concurrency::Locking,
        steps,
        then,
    })
}

fn reply() -> impl Strategy<Value = Reply> {
    prop_oneof![
        option::of(bytes()).prop_map(Reply::Value),
        (vec((bytes(), bytes()), 0..3), any::<bool>()).prop_map(|(rows, more)| Reply::Rows(rows, more)),
        select(vec![
            Reply::Done,
            Reply::Prepared,
            Reply::ReadOnly,
            Reply::Committed,
            Failure::TimedOut.into()
        ]),
        text().prop_map(|key| Failure::Conflict(Conflict::Late { key }.into()).into()),
        (text(), text()).prop_map(|(constraint, reason)| Failure::Violated { constraint, reason }.into()),
        text().prop_map(Reply::Unknown),
    ]
}

fn message() -> impl Strategy<Value = Message> {
    use Message::{Abort, Ack, Ask, Commit, Deciding, Inquire, NoRecord, Recall, Stalled};
    let about: Vec<fn(TransactionId) -> Message> =
        vec![Commit, Abort, Ack, Inquire, NoRecord, Ask, Recall, Deciding, Stalled];
    let outcome = || any::<Option<bool>>().prop_map(Outcome::from);
    prop_oneof![
        3 => work().prop_map(Message::Work),
        2 => (id(), any::<u32>(), number(), reply()).prop_map(|(id, call, time, reply)| Message::Reply { id, call, time, reply }),
        4 => (select(about), id()).prop_map(|(kind, id)| kind(id)),
        1 => (id(), option::of(outcome())).prop_map(|(id, it)| Message::Tell(id, it.map_or(Finding::UpToTheLog, Finding::Is))),
        1 => (id(), outcome()).prop_map(|(id, outcome)| Message::Recalled(id, outcome)),
        1 => select(vec![Message::Ping, Message::Pong]),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_decodes_to_itself_and_no_part_of_it_decodes(message in message(), cut in any::<Index>()) {
        let bytes = postcard::to_stdvec(&message).unwrap();
        prop_assert_eq!(postcard::from_bytes::<Message>(&bytes), Ok(message));
        prop_assert!(postcard::from_bytes::<Message>(&bytes[..cut.index(bytes.len())]).is_err());
    }

    #[test]
    fn whatever_peers_send_a_store_is_given_work_only_by_its_coordinator(
        packets in vec((1..3_u64, message(), any::<Option<(Index, u8)>>()), 0..40),
    ) {
        let mut protocol = TwoPhase::new(config(Concurrency::Locking), []);
        let me = Member { id: NodeId(2), incarnation: Incarnation(1) };
        for (from, message, damage) in packets {
            let mut bytes = postcard::to_stdvec(&message).unwrap();
            damage.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            let Ok(message) = postcard::from_bytes(&bytes) else { continue };
            let mut check = |effect| {
                if let Effect::EmitNow(Event::Store(Job::Work(work))) = effect {
                    assert_eq!(work.attempt.id.origin.id, NodeId(from));
                }
            };
            protocol.on_message(NodeId(from), message, &mut Context::new(me, Time::ZERO, &mut check));
        }
    }
}
