//! A client on TCP: how it finds members, keeps them, and says what is wrong.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use entente_core::{Inbox, NodeId, Transport};
use entente_io::Tcp;

use crate::nodes::{Heard, Node, client_id, tolerant_client, tolerant_tcp};
use crate::proxy::{Mode, Proxy};
use crate::sockets::{await_close, frame, hello, port, read_packet, shake_hands, until};

const UNKNOWN: u64 = NodeId::UNKNOWN.0;
const SHORT: Duration = Duration::from_millis(400);

fn tell(client: &Node, member: &Node) {
    client.transport.set_address(NodeId(member.id), Some(&member.address().to_string()));
}

#[test]
fn mistakes_in_the_set_up_are_named_by_start() {
    let (_held, address) = port();
    let client = client_id(0);
    for (id, tcp, words) in [
        (client, Tcp::client(), "it has no address to connect to"),
        (client, Tcp::connect(["7001"]), "\"7001\" is not an address"),
        (client, Tcp::listen("127.0.0.1:0").peer(1, address), "a client has no port"),
        (1, Tcp::connect([address]), "a member must listen"),
        (1, tolerant_tcp().peer(client, address), "clients are never dialled"),
    ] {
        let error = tcp.start(Inbox::new(NodeId(id), "test", Arc::<Heard>::default())).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_client_learns_who_is_at_a_seed_and_is_answered_without_an_address() {
    let [one, two] = [1, 2].map(|id| Node::start(id, tolerant_tcp()));
    let by_name = format!("localhost:{}", one.address().port());
    let client = Node::start(client_id(0), Tcp::connect([by_name]).peer(2, two.address()));
    for member in [&one, &two] {
        client.await_connections(member.id, 1);
        client.reach(member);
        member.reach(&client);
        assert!(member.transport.peers().is_empty());
    }
    assert_eq!((client.transport.address(), client.transport.address_of(NodeId(1))), (None, None));
    assert_eq!(client.transport.address_of(NodeId(2)), Some(two.address().to_string()));
}

#[test]
fn addresses_that_come_later_leave_a_seeds_connection_alone_and_the_seed_unused() {
    let ([one, two], proxy) = ([1, 2].map(|id| Node::start(id, tolerant_tcp())), Arc::<Proxy>::default());
    let client = Node::start(client_id(0), tolerant_client([proxy.to(one.address())]));
    client.await_connections(1, 1);
    let (_silent, elsewhere) = port();
    tell(&client, &one);
    client.transport.set_address(NodeId(1), Some(&elsewhere.to_string()));
    client.reach(&one);
    assert_eq!(proxy.accepted.load(SeqCst), 1);

    tell(&client, &two);
    client.reach(&two);
    // A dial of the seed may have begun while node 2 was missing.
    thread::sleep(SHORT);
    let dials = proxy.accepted.load(SeqCst);
    thread::sleep(2 * SHORT);
    assert_eq!(proxy.accepted.load(SeqCst), dials);
    assert_eq!(*client.heard.connections.lock(), [1, 2]);
}

#[test]
fn a_load_balancer_leads_to_every_voter_in_the_end() {
    let voters = [1, 2, 3].map(|id| Node::start(id, tolerant_tcp()));
    let [one, two, three] = voters.each_ref().map(Node::address);
    let balancer = Arc::<Proxy>::default().balance(vec![one, one, two, one, two, three]);
    let client = Node::start(client_id(0), tolerant_client([balancer]));
    let (_silent, unreachable) = port();
    (1..=3).for_each(|id| client.transport.set_address(NodeId(id), Some(&unreachable.to_string())));
    voters.iter().for_each(|voter| client.reach(voter));
    assert_eq!(*client.heard.connections.lock(), [1, 2, 3]);
}

#[test]
fn a_seed_is_the_way_back_to_a_voter_that_restarted_and_to_one_that_took_its_place() {
    let (listener, address) = port();
    let start = |id| Node::start(id, Tcp::from_listener(listener.try_clone().unwrap()));
    let client = Node::start(client_id(0), Tcp::connect([address]));
    for (id, connections) in [(1, 1), (1, 2), (7, 1)] {
        let voter = start(id);
        client.await_connections(id, connections);
        tell(&client, &voter);
        client.reach(&voter);
    }
}

#[test]
fn what_is_wrong_at_each_seed_is_reported_under_the_unknown_id() {
    let other = Node::start_in("other", 1, tolerant_tcp());
    let proxy = Arc::new(Proxy { mode: Mode::Close.into(), ..Proxy::default() });
    let (closing, (_held, silent)) = (proxy.to(other.address()), port());
    let client = Node::start(client_id(0), Tcp::connect([closing, silent, other.address()]).timeout(SHORT));
    until("one report has all three", || {
        client.heard.refusals.lock().iter().any(|(id, reason)| {
            *id == UNKNOWN
                && reason.starts_with(&format!("at {}: ", other.address()))
                && reason.contains("is in cluster \"test\", and node 1 in cluster \"other\"")
                && reason.contains(&format!("at {closing}: "))
                && reason.contains(&format!("at {silent}: no answer within 400ms"))
        })
    });
    assert!(client.heard.connections.lock().is_empty());
}

#[test]
fn only_a_client_may_leave_open_whom_it_expects() {
    let one = Node::start(1, tolerant_tcp());
    assert_eq!(shake_hands(&mut one.connect(), &hello(client_id(0), UNKNOWN)).unwrap(), "");
    for (from, words) in [(2, "leads to node 1"), (UNKNOWN, "no peer of node 1 may have")] {
        assert!(shake_hands(&mut one.connect(), &hello(from, UNKNOWN)).unwrap().contains(words));
    }
}

#[test]
fn a_member_sends_a_client_keep_alives_only_in_answer_and_closes_a_silent_connection() {
    let one = Node::start(1, tolerant_tcp().timeout(Duration::from_millis(200)));
    let (mut client, mut rest) = (one.connect_as(client_id(0)), Vec::new());
    client.write_all(&[0; 4]).unwrap();
    client.read_to_end(&mut rest).unwrap();
    assert_eq!(rest, [0; 4]);
}

#[test]
fn an_idle_client_sends_few_keep_alives_and_gives_up_when_one_is_not_answered() {
    let (listener, address) = port();
    let client = Node::start(client_id(0), Tcp::client().peer(1, address).timeout(SHORT));
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(&hello(1, client.id)).unwrap();
    stream.read_exact(&mut [0; 2 * 42]).unwrap();
    let began = std::time::Instant::now();
    stream.read_exact(&mut [0; 4]).unwrap();
    assert!(began.elapsed() > SHORT, "a member would have sent four by then");
    await_close(stream);
}

#[test]
fn a_client_whose_packets_need_no_answer_keeps_its_connection_and_leaves_a_dead_one() {
    let (one, proxy) = (Node::start(1, tolerant_tcp()), Arc::<Proxy>::default());
    let client = Node::start(client_id(0), Tcp::connect([proxy.to(one.address())]).timeout(2 * SHORT));
    client.reach(&one);
    thread::sleep(5 * SHORT);
    assert_eq!(*client.heard.connections.lock(), [1]);

    *proxy.mode.lock() = Mode::Swallow;
    client.send(1, b"lost");
    proxy.await_dials(2);
    *proxy.mode.lock() = Mode::Forward;
    client.await_connections(1, 2);
    client.reach(&one);
    one.reach(&client);
}

#[test]
fn a_client_that_dials_again_is_answered_on_its_new_connection() {
    let (one, id) = (Node::start(1, tolerant_tcp()), client_id(0));
    let streams = [b"1", b"2", b"3"].map(|packet| {
        let mut stream = one.connect_as(id);
        stream.write_all(&frame(packet)).unwrap();
        until("it is in", || one.has(id, packet));
        stream
    });
    let [first, second, mut third] = streams;
    one.send(id, b"answer");
    assert_eq!(read_packet(&mut third), b"answer");
    [first, second].into_iter().for_each(await_close);
}

#[test]
fn a_clients_connection_loses_and_reorders_nothing() {
    let one = Node::start(1, tolerant_tcp());
    let client = Node::start(client_id(0), tolerant_client([one.address()]));
    exchange_in_bulk(&client, &one);
}

/// Both ways, with packets of every size up to the largest, and within what a client's queue holds.
pub(crate) fn exchange_in_bulk(client: &Node, member: &Node) {
    client.reach(member);
    let packets = Vec::from_iter((0..=50).map(|number| vec![number as u8; 65_536 * number / 50]));
    for (from, to) in [(client, member), (member, client)] {
        packets.iter().for_each(|packet| from.send(to.id, packet));
        until("the last arrives", || to.has(from.id, &packets[50]));
        let heard = to.heard.packets.lock();
        assert!(heard[heard.len() - 51..].iter().map(|(_, packet)| packet).eq(&packets));
    }
}
