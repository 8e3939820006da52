//! The memory and the file descriptors that clients' connections take. These tests count every allocation and
//! lower the limit on descriptors, so they have a process of their own, and take turns in it.

#![expect(dead_code, reason = "the other tests use the rest of these modules")]

#[path = "it/authority.rs"]
mod authority;
#[path = "it/nodes.rs"]
mod nodes;
#[path = "it/sockets.rs"]
mod sockets;

use std::alloc::System;
use std::io::{Read, Write};
use std::net::TcpStream;

use cap::Cap;

use crate::authority::Authority;
use crate::nodes::{Node, client_id, tolerant_tcp};
use crate::sockets::{frame, read_packet};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

static ALONE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

const CLIENTS: usize = 100;

/// Sends the largest packet each way, so that every buffer has grown, and then a small one.
fn work(member: &Node, id: u64, stream: &mut (impl Read + Write)) {
    for packet in [&[7; 65_536][..], b"heartbeat"] {
        stream.write_all(&frame(packet)).unwrap();
        sockets::until("it arrives", || member.has(id, packet));
        member.send(id, packet);
        assert!(read_packet(stream) == packet);
    }
    *member.heard.packets.lock() = Vec::new();
    *member.heard.deliveries.lock() = Vec::new();
}

/// The bytes that stay allocated for each client. Of the client's own end only the bare socket is kept.
fn cost(mut connect: impl FnMut(u64) -> TcpStream) -> usize {
    let mut sockets = Vec::with_capacity(CLIENTS + 1);
    sockets.push(connect(client_id(0)));
    let before = ALLOCATOR.allocated();
    sockets.extend((1..=CLIENTS as u64).map(client_id).map(connect));
    ALLOCATOR.allocated().saturating_sub(before) / CLIENTS
}

#[test]
fn an_idle_connection_keeps_a_few_kilobytes_whatever_it_has_carried() {
    let _alone = ALONE.lock();
    let ours = Authority::new("ours");
    let (plain, secure) = (Node::start(1, tolerant_tcp()), Node::start(1, tolerant_tcp().tls(ours.tls(1))));
    let certified = ours.issue_for_clients("client.entente");
    let without_tls = cost(|id| {
        let mut stream = plain.connect_as(id);
        work(&plain, id, &mut stream);
        stream
    });
    let with_tls = cost(|id| {
        let (_, mut stream) = ours.dial_at(1, secure.address(), Some(certified.clone()), id).unwrap();
        stream.sock.set_nodelay(true).unwrap();
        work(&secure, id, &mut stream);
        stream.sock
    });
    println!("{without_tls} bytes, and {with_tls} with TLS");
    assert!((100..4 << 10).contains(&without_tls) && with_tls < 12 << 10, "{without_tls}, {with_tls}");
}

#[cfg(unix)]
#[test]
fn clients_leave_descriptors_for_files_and_members_and_are_told_so_even_when_none_is_left() {
    use std::fs::File;

    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use crate::sockets::{await_close, hello, shake_hands};

    let _alone = ALONE.lock();
    let (one, before) = (Node::start(1, tolerant_tcp()), getrlimit(Resource::Nofile));
    setrlimit(Resource::Nofile, Rlimit { current: Some(400), ..before }).unwrap();
    let words = "node 1 has no file descriptors to spare for clients; its limit is 400";
    let dial = |id| {
        let mut stream = one.connect();
        (shake_hands(&mut stream, &hello(id, 1)).unwrap(), stream)
    };
    let is_served = |id, stream: &mut TcpStream| {
        stream.write_all(&frame(b"hi")).unwrap();
        sockets::until("it is heard", || one.has(id, b"hi"));
    };

    // Both ends of each connection are in this process, so each takes two descriptors.
    let mut clients = Vec::from_iter((0..).map(client_id).map(dial).take_while(|it| it.0.is_empty()));
    assert!((100..=136).contains(&clients.len()), "{} got in", clients.len());
    let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    assert!(files.len() >= 126, "only {} descriptors were left", files.len());

    files.pop();
    let (refusal, stream) = dial(client_id(1000));
    assert!(refusal.starts_with(words), "{refusal}");
    await_close(&stream);
    // The descriptor that the member had for that connection may not be free yet, so give it another.
    files.truncate(files.len() - 2);
    let (refusal, mut member) = dial(2);
    assert_eq!(refusal, "");
    is_served(2, &mut member);
    is_served(client_id(0), &mut clients[0].1);

    drop((files, clients));
    sockets::until("there is room again", || dial(client_id(1000)).0.is_empty());
    setrlimit(Resource::Nofile, before).unwrap();
}
