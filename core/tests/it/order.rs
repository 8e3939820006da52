//! Lamport timestamps and fencing tokens: the two orders that everything else rests on.

use std::collections::BTreeSet;

use entente_core::{FencingToken, LamportClock, NodeId, Timestamp};
use fastrand::Rng;

#[test]
fn timestamps_are_unique_and_follow_every_chain_of_cause() {
    let mut rng = Rng::with_seed(1);
    // Each node's clock, with every event that has happened before its present.
    let mut nodes: Vec<_> = (0..4).map(|id| (LamportClock::new(NodeId(id)), BTreeSet::new())).collect();
    let (mut flying, mut all) = (Vec::<(Timestamp, BTreeSet<Timestamp>)>::new(), BTreeSet::new());
    for _ in 0..500 {
        let (clock, past) = &mut nodes[rng.usize(0..4)];
        if rng.bool() && !flying.is_empty() {
            let (sent, its_past) = flying.swap_remove(rng.usize(0..flying.len()));
            clock.observe(sent.time);
            past.extend(its_past);
        }
        let stamp = clock.tick();
        assert!(all.insert(stamp) && past.last() < Some(&stamp), "{stamp}");
        past.insert(stamp);
        flying.push((stamp, past.clone()));
    }
}

#[test]
fn a_senseless_time_does_not_wrap_the_clock() {
    let mut clock = LamportClock::new(NodeId(1));
    clock.observe(u64::MAX);
    clock.observe(3);
    assert_eq!(clock.tick().time, u64::MAX);
}

#[test]
fn tokens_compare_as_their_epochs_and_times_do_and_so_do_their_numbers() {
    let epochs = [1, 2, FencingToken::MAX_EPOCH - 1, FencingToken::MAX_EPOCH];
    let times = [0, 1, FencingToken::MAX_TIME - 1, FencingToken::MAX_TIME];
    let tokens = epochs.map(|epoch| times.map(|time| FencingToken::new(epoch, time).unwrap())).concat();
    assert!(tokens.is_sorted_by(|a, b| a < b && a.get() < b.get() && a.as_i64() < b.as_i64()));
    assert!(tokens[0].as_i64() > 0);
    assert!(tokens.iter().map(|token| token.epoch()).eq(epochs.map(|epoch| [epoch; 4]).concat()));
    assert!(tokens.iter().all(|token| FencingToken::try_from(token.get()) == Ok(*token)));
}

#[test]
fn a_number_that_is_no_token_does_not_decode_as_one() {
    for number in [0, FencingToken::MAX_TIME, 1 << 63, u64::MAX] {
        let bytes = postcard::to_stdvec(&number).unwrap();
        assert!(postcard::from_bytes::<FencingToken>(&bytes).is_err(), "{number}");
    }
}
