//! A member with many clients, too many, or rude ones.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use entente_core::{Inbox, NodeId, Receiver, Transport};
use parking_lot::Mutex;

use crate::nodes::{Node, client_id, tolerant_client, tolerant_tcp};
use crate::sockets::{connect, frame, hello, read_packet, shake_hands, until};

/// It is more than may be in the handshake or be guests, and few enough for a limit of 1,024 descriptors.
const CROWD: u64 = 300;

#[test]
fn clients_that_dial_all_at_once_are_all_served_and_take_no_guests_place() {
    let one = Node::start(1, tolerant_tcp());
    let crowd: Vec<TcpStream> = thread::scope(|scope| {
        let one = &one;
        let dial = |id| {
            scope.spawn(move || {
                // As a real client does, it dials again if it was too slow and was evicted.
                let shake = || {
                    let mut stream = one.connect();
                    shake_hands(&mut stream, &hello(id, 1)).ok()?;
                    stream
                        .write_all(&[0; 4])
                        .and_then(|()| stream.peek(&mut [0]))
                        .ok()
                        .filter(|count| *count > 0)?;
                    Some(stream)
                };
                (0..10).find_map(|_| shake()).expect("it was evicted every time")
            })
        };
        Vec::from_iter((0..CROWD).map(client_id).map(dial)).into_iter().map(|it| it.join().unwrap()).collect()
    });
    for (number, mut stream) in (0..).zip(&crowd) {
        one.send(client_id(number), &number.to_le_bytes());
        assert_eq!(read_packet(&mut stream), number.to_le_bytes());
    }
    Node::start(2, tolerant_tcp().peer(1, one.address())).reach(&one);
}

#[test]
fn a_client_past_the_limit_is_told_so_and_gets_in_once_another_leaves() {
    let one = Node::start(1, tolerant_tcp().max_clients(2));
    let start = |number| Node::start(client_id(number), tolerant_client([one.address()]));
    let [first, second] = [0, 1].map(start);
    [&first, &second].into_iter().for_each(|client| client.reach(&one));
    let third = start(2);
    third.await_refusal(
        NodeId::UNKNOWN.0,
        "node 1 already has connections from 2 clients, which is its limit",
    );
    Node::start(2, tolerant_tcp().peer(1, one.address())).reach(&one);
    drop(first);
    third.reach(&one);
}

#[test]
fn a_client_that_never_reads_has_a_short_queue() {
    let (one, id) = (Node::start(1, tolerant_tcp()), client_id(0));
    let mut client = one.connect_as(id);
    client.write_all(&frame(b"hi")).unwrap();
    until("it is in", || one.has(id, b"hi"));
    (0..1000).for_each(|_| one.send(id, &[0; 40_000]));
    one.transport.send_urgent(NodeId(id), b"urgent");

    let mut packets = std::iter::repeat_with(|| read_packet(&mut client));
    packets.find(|bytes| bytes == b"urgent");
    packets.next();
    packets.next();
    one.send(id, b"end");
    let queued = packets.take_while(|bytes| bytes != b"end").count();
    assert!((40..=52).contains(&queued), "2 MiB hold 52 of them, and {queued} were queued");
}

/// Takes its time over each packet of a flood, and counts how many of them it handles before each other packet.
#[derive(Default)]
struct Slow {
    flooded: AtomicUsize,
    /// It stops all reading for as long as a test holds it.
    gate: Mutex<()>,
    others: Mutex<Vec<usize>>,
}

impl Receiver for Slow {
    fn receive(&self, _: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        let _gate = self.gate.lock();
        let floods = packets.filter(|packet| packet.len() == 1000).count();
        self.flooded.fetch_add(floods, SeqCst);
        if floods == 0 {
            self.others.lock().push(self.flooded.load(SeqCst));
        }
        thread::sleep(Duration::from_micros(100) * floods as u32);
    }
}

#[test]
fn a_member_and_a_quiet_client_go_ahead_of_clients_that_flood() {
    let (tcp, slow, done) = (tolerant_tcp(), Arc::<Slow>::default(), AtomicBool::new(false));
    tcp.start(Inbox::new(NodeId(1), "test", slow.clone())).unwrap();
    let dial = |id| {
        let mut stream = connect(tcp.local_addr().unwrap());
        stream.set_nodelay(true).unwrap();
        assert_eq!(shake_hands(&mut stream, &hello(id, 1)).unwrap(), "");
        stream
    };
    let overtaken = thread::scope(|scope| {
        for mut flooder in (1..=20).map(client_id).map(dial) {
            let (flood, done) = (frame(&[0; 1000]).repeat(100), &done);
            scope.spawn(move || while !done.load(SeqCst) && flooder.write_all(&flood).is_ok() {});
        }
        let overtaken = [2, client_id(0)].map(dial).map(|mut stream| {
            let mut rounds = [(); 11].map(|()| {
                // Each round begins once the flood has had the time that the last packet was charged.
                let start = slow.flooded.load(SeqCst);
                until("the flood goes on", || slow.flooded.load(SeqCst) > start + 200);
                let gate = slow.gate.lock();
                stream.write_all(&frame(b"quiet")).unwrap();
                let before = slow.flooded.load(SeqCst);
                drop(gate);
                until("it is read", || !slow.others.lock().is_empty());
                slow.others.lock().pop().unwrap() - before
            });
            rounds.sort_unstable();
            rounds[5]
        });
        done.store(true, SeqCst);
        tcp.stop();
        overtaken
    });
    // One read of a flood has four or five packets. Taking the flooders in turn would let eighty by.
    assert!(overtaken.iter().all(|count| *count <= 15), "{overtaken:?}");
}
