//! All that comes from the network: TCP's handshake and frames, and the link's packets.

#![no_main]

// These are private to `entente-io`, and need no socket.
#[path = "../../io/src/tcp/checksum.rs"]
mod checksum;
#[expect(dead_code)]
#[path = "../../io/src/frames.rs"]
mod frames;
#[expect(dead_code)]
#[path = "../../io/src/tcp/hello.rs"]
mod hello;

use std::time::Duration;

use entente_core::internal::{Driver, Input, Packets};
use entente_core::{Context, Incarnation, MIN_PACKET, Member, Never, NodeId, Protocol, Settings, Time};
use entente_fuzz::Script;
use entente_io::MemoryStorage;

use self::hello::{Identity, Parsed};

/// Reads as the handshake does: never more than the parser asks for.
fn handshake(script: &mut Script) {
    let identity = |id| Identity { id: NodeId(id), incarnation: id, cluster: "entente".into() };
    let mut bytes = identity(2).hello(NodeId(1), script.pick(&["", "no"]));
    script.spoil(&mut bytes);
    let mut read = 0;
    while read <= bytes.len() {
        match hello::parse(&bytes[..read]) {
            Parsed::Needs(count) => {
                assert!((1..=2 * hello::MAX_TEXT).contains(&count));
                read += 1 + script.below(count);
            }
            Parsed::Garbage => return,
            Parsed::Hello(hello) => {
                let reason = identity(1).check(&hello).err().unwrap_or(hello.refusal);
                assert!(!reason.contains(char::is_control));
                return assert!(matches!(
                    hello::parse(&identity(1).hello(hello.from, &reason)),
                    Parsed::Hello(_)
                ));
            }
        }
    }
}

fn stream(script: &mut Script) {
    let mut bytes = Vec::new();
    for packet in [script.bytes(), script.bytes()] {
        frames::push(&mut bytes, &[&checksum::of(packet), packet]);
        frames::push(&mut bytes, &[]);
    }
    assert_eq!(checksum::check(&bytes), (bytes.len(), true, Ok(())));
    script.spoil(&mut bytes);
    let (whole, ..) = checksum::check(&bytes);
    for frame in frames::Frames(&bytes[..whole]).filter(|frame| !frame.is_empty()) {
        assert_eq!(frame[..checksum::CHECKSUM], checksum::of(&frame[checksum::CHECKSUM..]));
    }
}

/// Sends what it is asked to, to the other of nodes 1 and 2.
struct Talker;

impl Protocol for Talker {
    type Message = String;
    type Request = usize;
    type Event = Never;
    type Record = Never;
    type Timer = Never;

    fn on_request(&mut self, length: usize, cx: &mut Context<'_, Self>) {
        let send = if length == 1 { Context::signal } else { Context::send };
        send(cx, NodeId(3 - cx.id().0), "x".repeat(length));
    }

    fn on_message(&mut self, _: NodeId, _: String, _: &mut Context<'_, Self>) {}
}

fn start(at: usize, incarnation: u64) -> Driver<Talker> {
    let me = Member { id: NodeId(at as u64 + 1), incarnation: Incarnation(incarnation) };
    Driver::open(me, Talker, Settings::default(), MIN_PACKET, &MemoryStorage::new(), "talk").unwrap().0
}

fn link(script: &mut Script) {
    let (mut drivers, mut now) = ([start(0, 1), start(1, 2)], Time::ZERO);
    let mut bound_for = [Vec::<Vec<u8>>::new(), Vec::new()];
    while !script.is_over() {
        let at = script.below(2);
        let (driver, other, waiting) = (&mut drivers[at], NodeId(2 - at as u64), &mut bound_for[at]);
        match script.below(8) {
            0 => driver.step(now, Input::Request(script.pick(&[0, 1, 9, 3000])), &mut drop),
            1 => {
                now = now + Duration::from_millis(script.pick(&[30, 300, 3000]));
                driver.step(now, Input::Tick, &mut drop);
            }
            2 => *driver = start(at, script.below(4) as u64),
            3..=5 => waiting.drain(..).for_each(|packet| driver.receive(now, other, &packet, &mut drop)),
            _ => {
                let mut packet = waiting.get(script.below(waiting.len())).cloned().unwrap_or_default();
                script.spoil(&mut packet);
                let from = script.pick(&[other, other, driver.me().id, NodeId(9)]);
                driver.receive(now, from, &packet, &mut drop);
            }
        }
        assert!(driver.refusals().all(|(_, reason)| !reason.contains(char::is_control)));
        let mut ordered = Packets::default();
        driver.flush(now, &mut ordered);
        for (to, packet) in driver.urgent().unwrap_or_default().iter().chain(ordered.iter()) {
            assert!(packet.len() <= MIN_PACKET);
            bound_for[1 - at].extend((to == other).then(|| packet.to_vec()));
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    script.pick(&[link, link, handshake, stream])(script);
});
