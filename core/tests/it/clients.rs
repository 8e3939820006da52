//! Links to clients: how many there may be, what each may hold, and how they end.

use std::sync::{Arc, Mutex};

use entente_core::internal::{Input, MAX_CLIENT_LINKS, Multiplexer};
use entente_core::{
    Inbox, Incarnation, MAX_MESSAGE, MIN_PACKET, NodeId, PeerEvent, Receiver, Settings, Transport,
    TransportError,
};

use crate::wire::{End, GAP, News, got, member, met, order, talk};

fn client_id(number: u64) -> u64 {
    NodeId::client(number).0
}

/// A client that has greeted node 1, and has met it if it was let in.
fn greeted(voter: &mut End, number: u64) -> End {
    let mut client = End::with(member(client_id(number), 50), Settings::default(), 60_000);
    client.driver.greet(NodeId(1));
    for _ in 0..2 {
        client.pass_to(voter);
        voter.pass_to(&mut client);
    }
    client
}

fn voter() -> End {
    End::with(member(1, 10), Settings::default(), 60_000)
}

#[test]
fn a_client_repeats_a_lost_greeting_until_it_is_answered() {
    let (mut voter, mut client) = (voter(), End::new(client_id(0), 50));
    client.driver.refused(NodeId::UNKNOWN, "nobody answers at the seed");
    assert_eq!(client.refusal(NodeId::UNKNOWN.0), Some("nobody answers at the seed"));
    client.driver.greet(NodeId(1));
    drop(client.packets());
    talk(&mut client, &mut voter, 500);
    assert_eq!((client.news(), voter.news()), (vec![met(10)], vec![met(50)]));
    assert_eq!((client.driver.deadline(), client.driver.refusals().count()), (None, 0));
}

#[test]
fn clients_past_the_limit_are_told_so_and_nobody_is_pushed_out() {
    let (mut one, mut two) = End::pair();
    let mut first = greeted(&mut one, 0);
    let limit = MAX_CLIENT_LINKS as u64;
    (1..limit).for_each(|number| drop(greeted(&mut one, number)));
    assert_eq!(one.news().len(), MAX_CLIENT_LINKS);
    let late = greeted(&mut one, limit);
    assert_eq!(late.refusal(1), Some("node 1 already has links to 20480 clients, which is the limit"));

    let strangers = (100..1300).chain((2 * limit..4 * limit).map(client_id));
    strangers.for_each(|stranger| one.receive(stranger, &[b"GET /".to_vec()]));
    assert!(one.driver.refusals().count() <= 1024 + MAX_CLIENT_LINKS);
    for peer in [&mut two, &mut first] {
        drop(peer.news());
        peer.send(1, "still linked");
        talk(peer, &mut one, 50);
        assert_eq!((one.news(), peer.news()), (vec![got("still linked")], vec![]));
    }

    one.step(order(|cx| cx.forget(NodeId::client(1))));
    assert_eq!(greeted(&mut one, limit).news(), [met(10)]);
}

#[test]
fn a_client_that_is_gone_is_met_anew_and_told_of_a_gap() {
    let mut voter = voter();
    let mut client = greeted(&mut voter, 0);
    voter.send(client_id(0), "never sent");
    voter.step(Input::Peer(NodeId::client(0), PeerEvent::Gone));
    assert_eq!((voter.packets(), voter.driver.deadline()), (vec![], None));
    client.signal(1, "back");
    talk(&mut client, &mut voter, 100);
    assert_eq!(voter.news(), [met(50), News::Peer(PeerEvent::Gone), met(50)]);
    assert_eq!(client.news(), [met(10), GAP]);
}

#[test]
fn nothing_more_comes_from_a_packet_whose_first_message_had_its_sender_forgotten() {
    let mut voter = voter();
    let mut client = greeted(&mut voter, 0);
    client.send(1, "forget me");
    client.send(1, "too late");
    talk(&mut client, &mut voter, 300);
    client.send(1, "afresh");
    talk(&mut client, &mut voter, 100);
    assert_eq!(voter.news(), [met(50), got("forget me"), met(50), got("afresh")]);
}

#[test]
fn a_client_that_is_forgotten_and_sent_to_before_a_flush_is_greeted_once() {
    let mut voter = voter();
    voter.send(client_id(0), "dropped");
    voter.step(order(|cx| cx.forget(NodeId::client(0))));
    voter.send(client_id(0), "kept");
    assert_eq!(voter.packets().len(), 1);
}

#[test]
fn the_reason_for_a_refusal_at_a_seed_outlasts_the_time_for_a_meeting() {
    let mut client = End::new(client_id(0), 50);
    client.driver.refused(NodeId::UNKNOWN, "too many clients");
    client.wait(20_000);
    assert_eq!(client.refusal(NodeId::UNKNOWN.0), Some("too many clients"));
}

#[test]
fn a_client_that_is_never_met_is_given_up() {
    let mut voter = voter();
    voter.send(client_id(0), "for a dead client");
    assert_eq!(voter.packets().len(), 1);
    voter.wait(10_000);
    assert_eq!((voter.packets(), voter.driver.deadline()), (vec![], None));
}

#[test]
fn a_client_gets_the_longest_message_and_one_that_never_reads_has_a_short_backlog() {
    let mut voter = voter();
    let mut client = greeted(&mut voter, 0);
    let longest = "x".repeat(MAX_MESSAGE - 4);
    voter.send(client_id(0), &longest);
    talk(&mut voter, &mut client, 1000);
    assert!(client.news() == [met(10), News::Got(longest)]);

    drop(voter.news());
    let megabyte = "x".repeat(1 << 20);
    let overflowed_at = (1..100).find(|_| {
        voter.send(client_id(0), &megabyte);
        voter.wait(200);
        drop(voter.packets());
        voter.news() == [GAP]
    });
    assert_eq!(overflowed_at, Some(20));
}

#[test]
fn when_clients_together_hold_too_much_the_longest_queues_are_dropped() {
    let mut voter = voter();
    let mut clients: Vec<_> = (0..12).map(|number| greeted(&mut voter, number)).collect();
    drop(voter.news());
    voter.send(client_id(0), "short");
    let long = "x".repeat(15 << 20);
    for number in 1..12 {
        (0..if number == 1 { 4 } else { 3 }).for_each(|_| voter.send(client_id(number), &long));
    }
    assert_eq!(voter.news(), [], "510 MiB are within the limit");
    voter.send(client_id(2), &long);
    assert_eq!(voter.news(), [GAP; 3]);

    let packets = voter.packets();
    for (client, news) in clients.iter_mut().zip([vec![got("short")], vec![GAP, got("after")]]) {
        drop(client.news());
        client.receive(1, &packets);
        voter.send(client_id(1), "after");
        talk(client, &mut voter, 10);
        if news.len() > 1 {
            talk(client, &mut voter, 300);
        }
        assert_eq!(client.news()[..news.len()], news);
    }
}

/// A transport that connects to node 1 the moment that it starts.
struct Eager;

impl Transport for Eager {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        inbox.refused(NodeId(3), "it is in another cluster");
        inbox.connected(NodeId(1));
        Ok(())
    }

    fn send(&self, _: NodeId, _: &[u8]) {}

    fn max_packet(&self) -> usize {
        MIN_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        Vec::new()
    }
}

#[derive(Default)]
struct Told(Mutex<Vec<(&'static str, NodeId)>>);

impl Receiver for Told {
    fn receive(&self, _: NodeId, _: &mut dyn Iterator<Item = &[u8]>) {}

    fn admitted(&self, peer: NodeId) {
        self.0.lock().unwrap().push(("connected", peer));
    }

    fn refused(&self, peer: NodeId, _: &str) {
        self.0.lock().unwrap().push(("refused", peer));
    }

    fn gone(&self, client: NodeId) {
        self.0.lock().unwrap().push(("gone", client));
    }
}

#[test]
fn channel_0_hears_of_an_early_connection_and_refusal_and_the_others_of_a_refused_client() {
    let multiplexer = Multiplexer::start(Arc::new(Eager), NodeId(9), "test").unwrap();
    let [one, zero] = [1, 0].map(|number| {
        let told = Arc::<Told>::default();
        multiplexer.channel(number).start(Inbox::new(NodeId(9), "test", told.clone())).unwrap();
        told
    });
    for id in [2, client_id(0)] {
        multiplexer.admit(Incarnation(1), member(id, 1));
        multiplexer.refuse(NodeId(id));
    }
    assert_eq!(*zero.0.lock().unwrap(), [("refused", NodeId(3)), ("connected", NodeId(1))]);
    assert_eq!(*one.0.lock().unwrap(), [("gone", NodeId::client(0))]);
}
