//! TCP with garbage on the port, and with paths that fail.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::nodes::{Node, tolerant_tcp};
use crate::proxy::{Mode, Proxy};
use crate::seeds;
use crate::sockets::{await_close, frame, hello, port, read_packet, shake_hands, until};

const SHORT: Duration = Duration::from_millis(400);

#[test]
fn nodes_that_dial_each_other_at_once_settle_on_one_connection() {
    for _ in 0..20 {
        let proxy = Arc::<Proxy>::default();
        let [one, two] = proxy.pair(Duration::from_secs(60));
        one.reach(&two);
        two.reach(&one);
        until("one connection is left", || proxy.open.lock().values().sum::<u8>() == 2);
        one.reach(&two);
        // There may have been a third dial, by a node that saw its own closed before it had accepted the other.
        let kept = proxy.open.lock().range(..2).any(|(_, &directions)| directions == 2);
        assert!(kept, "they closed both, and dialled again");
    }
}

#[test]
fn a_proxy_that_accepts_and_closes_is_dialled_until_it_works() {
    let proxy = Arc::new(Proxy { mode: Mutex::new(Mode::Close), ..Proxy::default() });
    let [one, two] = proxy.pair(SHORT);
    proxy.await_dials(12);
    *proxy.mode.lock() = Mode::Forward;
    one.reach(&two);
    assert!(one.heard.refusals.lock().is_empty());
}

#[test]
fn a_path_that_swallows_bytes_is_given_up_and_alters_no_packet() {
    let proxy = Arc::<Proxy>::default();
    let [one, two] = proxy.pair(SHORT);
    one.reach(&two);
    *proxy.mode.lock() = Mode::Swallow;
    proxy.await_dials(4);
    *proxy.mode.lock() = Mode::Forward;
    one.reach(&two);

    // Now pieces go missing from the middle of frames, and the stream goes on.
    two.heard.packets.lock().clear();
    for round in 0..200 {
        one.send(2, &[round; 30_000]);
        *proxy.mode.lock() = if round % 4 == 0 { Mode::Swallow } else { Mode::Forward };
        thread::yield_now();
    }
    one.reach(&two);
    two.reach(&one);
    let packets = two.heard.packets.lock();
    assert!(packets.iter().all(|(_, bytes)| bytes.starts_with(b"Instant") || *bytes == [bytes[0]; 30_000]));
}

#[test]
fn silence_closes_a_connection_before_and_after_the_handshake_and_idleness_sends_keep_alives() {
    let one = Node::start(1, tolerant_tcp().timeout(SHORT));
    let (silent, mut halfway) = (one.connect(), one.connect());
    halfway.write_all(&hello(3, 1)[..20]).unwrap();
    until("a keep-alive comes", || {
        let (mut two, mut rest) = (one.connect(), Vec::new());
        let _ = shake_hands(&mut two, &hello(2, 1)).and_then(|_| two.read_to_end(&mut rest));
        assert!(rest.iter().all(|&byte| byte == 0));
        rest.len() >= 4
    });
    await_close(silent);
    await_close(halfway);
}

#[test]
fn silent_connections_are_bounded_and_crowd_out_no_peer() {
    let one = Node::start(1, tolerant_tcp());
    let mut slow = one.connect();
    slow.write_all(&hello(3, 1)[..1]).unwrap();
    let mut silent: Vec<_> = (0..200).map(|_| one.connect()).collect();
    silent.drain(..70).for_each(await_close);

    Node::start(2, tolerant_tcp().peer(1, one.address())).reach(&one);
    slow.write_all(&[&hello(3, 1)[1..], &hello(3, 1), &frame(b"in")].concat()).unwrap();
    until("the slow one gets in", || one.has(3, b"in"));
}

#[test]
fn garbage_closes_its_connection_and_harms_nothing() {
    let one = Node::start(1, tolerant_tcp());
    let mut two = one.connect_as(2);
    let mut flipped = frame(b"altered");
    flipped[9] ^= 1;
    let too_long = frame(&[0; 65_537]);
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 64], &[1, 0, 0, 0, 9], &flipped, &too_long] {
        for mut stream in [one.connect(), one.connect_as(3)] {
            let _ = stream.write_all(garbage);
            await_close(stream);
        }
    }
    for seed in seeds(300) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = [hello(1 << 40, 1), hello(1 << 40, 1), frame(b"fine")].concat();
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
        let mut stream = one.connect();
        let _ = stream.write_all(&bytes).and_then(|()| stream.shutdown(Shutdown::Write));
        await_close(stream);
    }
    assert!(one.heard.packets.lock().iter().all(|(_, bytes)| bytes == b"fine"));
    one.send(2, b"still here");
    assert_eq!(read_packet(&mut two), b"still here");
}

#[test]
fn an_address_where_something_else_answers_is_reported() {
    let (listener, address) = port();
    let one = Node::start(1, tolerant_tcp().peer(2, address));
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"220 mail ready\r\n").unwrap();
    one.await_refusal(2, "does not speak as an Entente node does");
}

#[test]
fn a_dial_that_was_abandoned_displaces_no_connection() {
    let one = Node::start(1, tolerant_tcp());
    let mut two = one.connect_as(2);
    two.write_all(&frame(b"hi")).unwrap();
    until("it is in", || one.has(2, b"hi"));
    let mut abandoned = one.connect();
    abandoned.write_all(&hello(2, 1)).and_then(|()| abandoned.shutdown(Shutdown::Write)).unwrap();
    await_close(abandoned);
    one.send(2, b"still here");
    assert_eq!(read_packet(&mut two), b"still here");
}

#[test]
fn a_peer_that_restarts_without_closing_is_reached_once_it_dials() {
    let one = Node::start(1, tolerant_tcp());
    let mut dead = one.connect_as(2);
    dead.write_all(&frame(b"hi")).unwrap();
    until("it is in", || one.has(2, b"hi"));
    one.reach(&Node::start(2, tolerant_tcp().peer(1, one.address())));
    await_close(dead);
}

#[test]
fn deliveries_go_on_after_one_has_panicked() {
    let two = Node::start(2, tolerant_tcp());
    let one = Node::start(1, tolerant_tcp().peer(2, two.address()));
    one.poison(&two);
    one.reach(&two);
    two.reach(&one);
}
