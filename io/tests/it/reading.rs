//! Callers that read the sockets themselves, which only Linux allows.

#![cfg(target_os = "linux")]

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::task::Poll;
use std::thread::{self, ThreadId};

use entente_core::{Inbox, NodeId, Receiver, Transport};
use entente_io::Tcp;
use parking_lot::Mutex;

use crate::nodes::{client_id, tolerant_tcp};
use crate::sockets::{await_close, connect, frame, hello, shake_hands, until};

/// A transport that does what each packet says, and notes which thread delivered it.
struct Obedient {
    tcp: Tcp,
    heard: Mutex<Vec<(Vec<u8>, ThreadId)>>,
}

impl Receiver for Obedient {
    fn receive(&self, _: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        for packet in packets {
            self.heard.lock().push((packet.to_vec(), thread::current().id()));
            match packet {
                b"panic" => panic!("it was told to"),
                b"stop" => self.tcp.stop(),
                _ => {}
            }
        }
    }
}

impl Obedient {
    /// It also gives a peer's socket.
    fn start(tcp: Tcp) -> (Arc<Self>, TcpStream) {
        let node = Arc::new(Self { tcp, heard: Mutex::default() });
        node.tcp.start(Inbox::new(NodeId(1), "test", node.clone())).unwrap();
        let mut peer = connect(node.tcp.local_addr().unwrap());
        assert_eq!(shake_hands(&mut peer, &hello(2, 1)).unwrap(), "");
        node.hear(&peer, b"hello");
        (node, peer)
    }

    fn deliverer_of(&self, packet: &[u8]) -> Option<ThreadId> {
        self.heard.lock().iter().find(|(heard, _)| heard == packet).map(|(_, thread)| *thread)
    }

    fn hear(&self, mut peer: &TcpStream, packet: &[u8]) {
        peer.write_all(&frame(packet)).unwrap();
        until("the packet is delivered", || self.deliverer_of(packet).is_some());
    }

    /// Becomes the caller that reads, does `first`, and reads until `packet` has come or its turn is over.
    fn read(&self, mut peer: &TcpStream, first: impl FnOnce(), packet: &[u8]) {
        let mut first = Some(first);
        until("the caller may read", || {
            self.tcp.read_until(&mut |_| {
                first.take().into_iter().for_each(|first| first());
                if self.deliverer_of(packet).is_some() { Poll::Ready(()) } else { Poll::Pending }
            });
            // The transport's thread lets go of the sockets when it next wakes.
            first.is_none() || peer.write_all(&frame(b"")).is_err()
        });
    }

    /// Has the peer send `packet` while this thread reads.
    fn read_own(&self, mut peer: &TcpStream, packet: &[u8]) {
        self.read(peer, move || peer.write_all(&frame(packet)).unwrap(), packet);
        until("the packet is delivered", || self.deliverer_of(packet).is_some());
    }
}

#[test]
fn a_caller_gets_its_own_packets_and_the_transport_goes_on_without_it() {
    let ((node, peer), mut round) = (Obedient::start(tolerant_tcp()), 0_u32);
    // A caller that is held up for its whole turn leaves its packet to the transport's thread.
    until("the caller delivers a packet", || {
        round += 1;
        node.read_own(&peer, &round.to_le_bytes());
        node.deliverer_of(&round.to_le_bytes()) == Some(thread::current().id())
    });
    node.hear(&peer, b"later");
    assert_ne!(node.deliverer_of(b"later"), Some(thread::current().id()));
    node.tcp.stop();
}

#[test]
fn packets_come_once_and_in_order_while_callers_come_and_go() {
    const COUNT: u32 = 20_000;
    let (node, mut peer) = Obedient::start(tolerant_tcp());
    let is_done = || node.heard.lock().len() > COUNT as usize;
    thread::scope(|scope| {
        for polls in 1..=3 {
            let node = &node;
            scope.spawn(move || {
                while !is_done() {
                    let mut left = 0..polls;
                    node.tcp.read_until(&mut |_| left.next().map_or(Poll::Ready(()), |_| Poll::Pending));
                    thread::yield_now();
                }
            });
        }
        (0..COUNT).for_each(|number| peer.write_all(&frame(&number.to_le_bytes())).unwrap());
    });
    let heard = node.heard.lock().split_off(1);
    assert!(heard.into_iter().map(|(packet, _)| packet).eq((0..COUNT).map(u32::to_le_bytes)));
    node.tcp.stop();
}

#[test]
fn a_caller_that_is_stuck_does_not_cut_its_node_off() {
    let (node, peer) = Obedient::start(tolerant_tcp());
    let meanwhile = || {
        node.hear(&peer, b"heartbeat");
        let mut client = connect(node.tcp.local_addr().unwrap());
        assert_eq!(shake_hands(&mut client, &hello(client_id(1), 1)).unwrap(), "");
        [b"ping", b"more"].into_iter().for_each(|packet| node.hear(&client, packet));
    };
    node.read(&peer, meanwhile, b"heartbeat");
    assert_ne!(node.deliverer_of(b"heartbeat"), Some(thread::current().id()));
    node.tcp.stop();
}

#[test]
fn a_delivery_may_panic_or_stop_the_transport_on_a_callers_thread() {
    let (node, peer) = Obedient::start(tolerant_tcp());
    node.read_own(&peer, b"panic");
    node.hear(&peer, b"later");
    node.read_own(&peer, b"stop");
    await_close(peer);
}
