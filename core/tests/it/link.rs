//! Delivery between two nodes that have met: in order, once, and within bounds.

use entente_core::{MAX_MESSAGE, MIN_PACKET, Settings};
use fastrand::Rng;

use crate::wire::{Burst, End, GAP, News, got, member, met, talk};

#[test]
fn the_largest_message_is_cut_up_and_put_together() {
    let [mut one, mut two] = [1, 2].map(|id| End::with(member(id, id), Settings::default(), 60_000));
    // Its length takes four bytes.
    let largest: String = "0123456789".repeat(MAX_MESSAGE / 10)[..MAX_MESSAGE - 6].to_owned() + "ab";
    one.send(2, &largest);
    let sent = talk(&mut one, &mut two, 1000);
    assert!(sent.iter().all(|packet| packet.len() <= 60_000));
    assert!(two.news() == [met(1), News::Got(largest)]);
}

#[test]
fn a_message_past_the_limit_leaves_a_gap_that_both_ends_are_told_of() {
    let (mut one, mut two) = End::pair();
    one.send(2, "before");
    one.pass_to(&mut two);
    one.send(2, "x".repeat(MAX_MESSAGE));
    one.send(2, "after");
    talk(&mut one, &mut two, 100);
    assert_eq!(one.news(), [GAP]);
    assert_eq!(two.news(), [got("before"), GAP, got("after")]);
}

#[test]
fn a_gap_is_told_even_if_nothing_follows_it_and_the_first_word_of_it_is_lost() {
    let (mut one, mut two) = End::pair();
    one.send(2, "x".repeat(2 * MIN_PACKET));
    let halves = one.packets();
    two.receive(1, &halves[..1]);
    one.send(2, "x".repeat(MAX_MESSAGE));
    drop(one.packets());
    talk(&mut one, &mut two, 300);
    two.receive(1, &halves);
    assert_eq!(two.news(), [GAP]);
    assert_eq!((one.driver.deadline(), one.packets()), (None, vec![]));
}

#[test]
fn a_silent_peer_costs_a_bounded_queue_and_a_trickle() {
    let (mut one, mut two) = End::pair();
    let megabyte = "x".repeat(1 << 20);
    let mut queued = 0;
    while one.news().is_empty() {
        one.send(2, &megabyte);
        queued += 1;
        assert!(queued <= 64, "the queue has no bound");
        one.wait(200);
        let allowed = if queued == 1 { 64 * MIN_PACKET } else { MIN_PACKET };
        assert!(one.packets().concat().len() <= allowed);
    }
    assert_eq!(queued, 64);
    one.send(2, "after");
    talk(&mut one, &mut two, 300);
    assert_eq!(two.news(), [GAP, got("after")]);
}

/// Such as the reports of a million held locks. A gap would end the view, and the next would need them too.
#[test]
fn a_burst_beyond_that_bound_gets_through_to_a_peer_that_answers() {
    let [mut one, mut two] = [1, 2].map(|id| End::with(member(id, id), Settings::default(), 60_000));
    one.signal(2, "");
    talk(&mut one, &mut two, 100);
    let megabyte = "x".repeat(1 << 20);
    (0..70).for_each(|_| one.send(2, &megabyte));
    talk(&mut one, &mut two, 2000);
    assert_eq!(two.news().iter().filter(|news| **news == got(&megabyte)).count(), 70);
}

#[test]
fn acknowledgements_ride_on_answers_and_an_idle_link_is_silent() {
    let (mut one, mut two) = End::pair();
    for _ in 0..50 {
        one.send(2, "ping");
        one.send(2, "ping");
        assert_eq!(one.pass_to(&mut two).len(), 1);
        two.send(1, "pong");
        assert_eq!(two.pass_to(&mut one).len(), 1);
        one.wait(5);
        two.wait(5);
    }
    assert_eq!(talk(&mut one, &mut two, 5000).len(), 1, "only the last answer needs a packet of its own");
    assert_eq!((one.driver.deadline(), two.driver.deadline()), (None, None));
}

#[test]
fn a_signal_overtakes_the_stream_and_is_not_repeated() {
    let (mut one, mut two) = End::pair();
    one.send(2, "ordered");
    one.signal(2, "lost");
    drop(one.packets());
    one.signal(2, "heartbeat");
    talk(&mut one, &mut two, 300);
    assert_eq!(two.news(), [got("heartbeat"), got("ordered")]);
}

#[test]
fn what_was_meant_for_a_dead_incarnation_never_reaches_the_next() {
    let (mut one, _) = End::pair();
    one.send(2, "for the old incarnation");
    let late = one.packets();

    let mut two = End::new(2, 21);
    talk(&mut one, &mut two, 300);
    two.receive(1, &late);
    one.send(2, "for the new incarnation");
    talk(&mut one, &mut two, 300);
    assert_eq!(one.news(), [met(21)]);
    assert_eq!(two.news(), [met(10), got("for the new incarnation")]);
}

/// Every packet of each dead incarnation comes again, in any order. Incarnations fall as well as rise.
#[test]
fn a_dead_incarnation_never_wins_the_link_back() {
    let (mut rng, mut one, mut past) = (Rng::with_seed(1), End::new(1, 10), Burst::new());
    for incarnation in [50, 20, 90, 30] {
        let mut two = End::new(2, incarnation);
        two.send(1, "first");
        let mut sent = talk(&mut two, &mut one, 100);
        rng.shuffle(&mut past);
        one.receive(2, &past);
        two.send(1, "second");
        sent.extend(talk(&mut two, &mut one, 100));
        assert_eq!(one.news(), [met(incarnation), got("first"), got("second")]);
        assert_eq!(two.news(), [met(10)]);

        two.send(1, "last words");
        two.signal(1, "last signal");
        past.extend(sent.into_iter().chain(two.packets()));
    }
}
