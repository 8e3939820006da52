//! TCP among nodes that behave: set-up, handshake, membership and queues.

use std::io::Write;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use entente_core::{Inbox, NodeId, Transport};
use entente_io::Tcp;

use crate::nodes::{Heard, Node, tolerant_tcp};
use crate::sockets::{await_close, frame, hello, port, read_packet, shake_hands, until};

#[test]
fn mistakes_in_the_set_up_are_named_by_start() {
    let (_taken, ours) = port();
    let any = || Tcp::listen("127.0.0.1:0");
    let cases = [
        (any().peer(2, ours).peer(2, ours), "could not add peer 2: its id was given twice".into()),
        (any().peer(1, ours), "could not add peer 1: that is this node's own id".into()),
        (any().peer(2, "127.0.0.1"), "could not add peer 2: \"127.0.0.1\" is not an address".into()),
        (Tcp::listen("7001"), "could not listen on 7001: \"7001\" is not an address".into()),
        (Tcp::listen(ours), format!("could not listen on {ours}: ")),
        (
            Tcp::listen("0.0.0.0:0"),
            "could not listen on 0.0.0.0:0: 0.0.0.0:0 is not a loopback address".into(),
        ),
        (any().timeout(Duration::ZERO), "could not start TCP: its timeout is 0ns".into()),
        (any().spin(Duration::MAX), "could not start TCP: its spin is".into()),
    ];
    let inbox = |cluster: &str| Inbox::new(NodeId(1), cluster, Arc::<Heard>::default());
    for (tcp, words) in cases {
        let error = tcp.start(inbox("test")).unwrap_err().to_string();
        assert!(error.starts_with(&words), "{error}");
    }
    assert!(any().start(inbox(&"c".repeat(256))).unwrap_err().to_string().contains("longer than 255"));
    assert!(Node::start(1, any()).transport.start(inbox("test")).is_err());
}

#[test]
fn a_stop_frees_the_port_and_closes_the_connections() {
    let one = Node::start(1, tolerant_tcp());
    let stream = one.connect_as(2);
    one.transport.stop();
    await_close(stream);
    Node::start(1, Tcp::listen(one.address()));
}

#[test]
fn a_peer_is_dialled_by_name_and_what_was_sent_meanwhile_arrives() {
    let two = Node::start(2, Tcp::listen("localhost:0"));
    let by_name = Node::start(3, tolerant_tcp().peer(2, format!("localhost:{}", two.address().port())));
    by_name.reach(&two);

    let one = Node::start(1, tolerant_tcp().peer(2, two.address()));
    one.send(2, b"at once");
    one.send(2, b"");
    until("both arrive", || two.has(1, b"at once") && two.has(1, b""));
}

#[test]
fn a_refusal_is_reported_on_both_sides() {
    let two = Node::start(2, tolerant_tcp());
    let one = Node::start_in("other", 1, tolerant_tcp().peer(2, two.address()));
    let words = "node 1 is in cluster \"other\", and node 2 in cluster \"test\"";
    one.await_refusal(2, words);
    two.await_refusal(1, words);

    let three = Node::start(3, tolerant_tcp().peer(4, two.address()));
    let words = "the address that node 3 has for node 4 leads to node 2";
    three.await_refusal(4, words);
    two.await_refusal(3, words);
    assert!(two.heard.packets.lock().is_empty());
}

#[test]
fn a_later_release_is_let_in_only_if_it_still_speaks_our_version() {
    let one = Node::start(1, tolerant_tcp());
    let mut hello = hello(2, 1);
    hello[10] = 4;
    assert_eq!(shake_hands(&mut one.connect(), &hello).unwrap(), "");
    hello[8] = 3;
    let words = "node 2 speaks wire versions 3 to 4, and node 1 speaks 2";
    assert!(shake_hands(&mut one.connect(), &hello).unwrap().contains(words));
    one.await_refusal(2, words);
}

#[test]
fn of_two_processes_with_one_id_the_first_stays_and_the_second_is_told() {
    let one = Node::start(1, tolerant_tcp());
    let first = Node::start(2, tolerant_tcp().peer(1, one.address()));
    first.reach(&one);
    let second = Node::start(2, tolerant_tcp().peer(1, one.address()));
    second.await_refusal(1, "two running processes use the id 2");
    one.await_refusal(2, "two running processes use the id 2");
    one.reach(&first);

    drop(first);
    one.reach(&second);
}

#[test]
fn peers_are_added_moved_and_removed_while_running() {
    let one = Node::start(1, tolerant_tcp());
    let [old, new] = [2, 2].map(|id| Node::start(id, tolerant_tcp()));
    one.transport.set_address(NodeId(2), Some(&old.address().to_string()));
    one.reach(&old);
    assert_eq!(one.transport.peers(), [NodeId(2)]);

    one.transport.set_address(NodeId(2), Some("nonsense"));
    one.await_refusal(2, "is not an address");
    one.reach(&old);

    one.transport.set_address(NodeId(2), Some(&new.address().to_string()));
    one.send(2, b"moved");
    one.reach(&new);
    assert!(!old.has(1, b"moved"));

    let three = one.connect_as(3);
    (&three).write_all(&frame(b"here")).unwrap();
    until("the guest is in", || one.has(3, b"here"));
    [2, 3].into_iter().for_each(|id| one.transport.set_address(NodeId(id), None));
    await_close(three);
    assert!(one.transport.peers().is_empty());
}

#[test]
fn guests_are_answered_over_their_own_connections_up_to_a_limit_that_spares_peers() {
    let (listener, address) = port();
    let one = Node::start(1, tolerant_tcp().peer(2, address));
    let mut guests: Vec<_> = (100..356).map(|id| one.connect_as(id)).collect();
    guests.iter_mut().for_each(|guest| guest.write_all(&frame(b"hi")).unwrap());
    until("all are in", || one.heard.packets.lock().len() == 256);
    one.send(100, b"welcome");
    assert_eq!(read_packet(&mut guests[0]), b"welcome");

    assert!(
        shake_hands(&mut one.connect(), &hello(999, 1))
            .unwrap()
            .contains("256 nodes that it has no address for")
    );
    Node::start(2, Tcp::from_listener(listener).peer(1, one.address())).reach(&one);
    guests.pop();
    until("there is room", || shake_hands(&mut one.connect(), &hello(999, 1)).unwrap().is_empty());
}

#[test]
fn frames_that_come_together_are_delivered_together_and_split_ones_whole() {
    let one = Node::start(1, tolerant_tcp());
    let mut two = one.connect_as(2);
    two.set_nodelay(true).unwrap();
    two.write_all(&[frame(b"a"), vec![0; 4], frame(b"b"), frame(b"c")].concat()).unwrap();
    until("they arrive", || one.has(2, b"c"));
    assert_eq!(*one.heard.deliveries.lock(), [3]);

    for byte in frame(b"slow") {
        two.write_all(&[byte]).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    until("it arrives", || one.has(2, b"slow"));
}

#[test]
fn a_stalled_peer_costs_bounded_memory_slows_nobody_and_gets_urgent_packets_first() {
    let one = Node::start(1, tolerant_tcp());
    let three = Node::start(3, tolerant_tcp().peer(1, one.address()));
    let mut two = one.connect_as(2);
    two.write_all(&frame(b"hi")).unwrap();
    until("it is in", || one.has(2, b"hi"));

    let packet = |number: u32| number.to_le_bytes().repeat(10_000);
    (0..2500).for_each(|number| one.send(2, &packet(number)));
    one.transport.send_urgent(NodeId(2), b"urgent");
    one.reach(&three);

    let ahead =
        std::iter::repeat_with(|| read_packet(&mut two)).take_while(|bytes| bytes != b"urgent").count();
    // A queue of 8 MiB holds 209 of them, which were all overtaken.
    for number in ahead..ahead + 200 {
        let bytes = read_packet(&mut two);
        assert!(bytes.len() == 40_000 && bytes[..4] != packet(2499)[..4], "after {number}");
    }
    one.send(2, b"end");
    let behind = std::iter::repeat_with(|| read_packet(&mut two)).take_while(|bytes| bytes != b"end").count();
    assert!(ahead + behind < 400, "{ahead} before the urgent packet, and {behind} more");
}

/// Both ways at once and from several threads, with more than the sockets hold.
pub(crate) fn exchange_in_bulk(one: &Node, two: &Node) {
    let packet = |thread: u8, number: u8| [thread, number].repeat(1 + usize::from(number) * 331);
    one.reach(two);
    thread::scope(|scope| {
        for (thread, (from, to)) in (0..).zip([(one, two), (one, two), (two, one), (two, one)]) {
            scope.spawn(move || {
                (0..99).for_each(|number| from.send(to.id, &packet(thread, number)));
                until("the last arrives", || to.has(from.id, &packet(thread, 98)));
                let packets = to.heard.packets.lock();
                let mine = packets.iter().map(|(_, bytes)| bytes.clone()).filter(|bytes| bytes[0] == thread);
                assert!(mine.eq((0..99).map(|number| packet(thread, number))));
            });
        }
    });
}

#[test]
fn a_working_connection_loses_and_reorders_nothing() {
    let two = Node::start(2, tolerant_tcp());
    exchange_in_bulk(&Node::start(1, tolerant_tcp().peer(2, two.address())), &two);
}

#[test]
fn what_is_sent_just_before_a_stop_arrives() {
    let two = Node::start(2, tolerant_tcp());
    let one = Node::start(1, tolerant_tcp().peer(2, two.address()));
    one.reach(&two);
    two.send(1, &[0; 60_000]);
    one.send(2, b"goodbye");
    one.transport.stop();
    until("it arrives", || two.has(1, b"goodbye"));
}
