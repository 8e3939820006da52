//! Properties of the hello and of the checksummed frames. They need no socket.

use entente_core::NodeId;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::checksum::{self, CHECKSUM};
use super::hello::{self, Identity, MAX_TEXT, Parsed};
use crate::frames::{self, Frames};

fn identity() -> impl Strategy<Value = Identity> {
    // A character has up to four bytes, so the name is within `MAX_TEXT`.
    (0..1_u64 << 63, any::<u64>(), text(MAX_TEXT / 4)).prop_map(|(id, incarnation, cluster)| Identity {
        id: NodeId(id),
        incarnation,
        cluster,
    })
}

fn text(most_characters: usize) -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..=most_characters).prop_map(String::from_iter)
}

/// A stream of packets and keep-alives, with the offset at which each frame ends.
fn stream(packets: &[Option<Vec<u8>>]) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut ends) = (Vec::new(), vec![0]);
    for packet in packets {
        match packet {
            Some(packet) => frames::push(&mut bytes, &[&checksum::of(packet), packet]),
            None => frames::push(&mut bytes, &[]),
        }
        ends.push(bytes.len());
    }
    (bytes, ends)
}

fn packets() -> impl Strategy<Value = Vec<Option<Vec<u8>>>> {
    vec(prop::option::weighted(0.8, vec(any::<u8>(), 0..40)), 1..8)
}

proptest! {
    #[test]
    fn a_hello_arrives_whole_however_it_is_split_and_nothing_beyond_it_is_read(
        sender in identity(),
        to in any::<u64>(),
        refusal in text(300),
        reads in vec(any::<Index>(), 1..8),
    ) {
        let bytes = sender.hello(NodeId(to), &refusal);
        let (mut read, mut reads) = (0, reads.iter().cycle());
        let hello = loop {
            match hello::parse(&bytes[..read]) {
                Parsed::Hello(hello) => break hello,
                Parsed::Needs(count) => {
                    prop_assert!(count > 0 && read + count <= bytes.len());
                    read += 1 + reads.next().unwrap().index(count);
                }
                Parsed::Garbage => panic!("the first {read} bytes of a hello were taken for garbage"),
            }
        };
        prop_assert_eq!((read, hello.from, hello.incarnation), (bytes.len(), sender.id, sender.incarnation));
        let kept = &refusal[..refusal.floor_char_boundary(MAX_TEXT)];
        prop_assert_eq!(&hello.refusal, &kept.replace(char::is_control, " "));

        // Only the node that it is meant for accepts it, and only in the same cluster.
        let accepts = |id, cluster| Identity { id: NodeId(id), incarnation: 0, cluster }.check(&hello).is_ok();
        prop_assert_eq!(accepts(to, sender.cluster.clone()), to != sender.id.0);
        prop_assert!(!accepts(to ^ 1, sender.cluster.clone()));
        prop_assert!(!accepts(to, sender.cluster.clone() + "x"));
    }

    #[test]
    fn any_bytes_parse_and_only_those_without_the_magic_are_garbage(
        magic_bytes in 0..=hello::MAGIC.len(),
        rest in vec(any::<u8>(), 0..600),
    ) {
        let bytes = [&hello::MAGIC[..magic_bytes], &rest].concat();
        let has_magic = bytes.starts_with(hello::MAGIC) || hello::MAGIC.starts_with(&bytes);
        match hello::parse(&bytes) {
            Parsed::Garbage => prop_assert!(!has_magic),
            // The handshake reads into a buffer of this size.
            Parsed::Needs(count) => prop_assert!(has_magic && (1..=2 * MAX_TEXT).contains(&count)),
            Parsed::Hello(hello) => prop_assert!(has_magic && !hello.refusal.contains(char::is_control)),
        }
    }

    #[test]
    fn a_stream_that_is_cut_anywhere_passes_up_to_its_last_whole_frame(packets in packets(), cut in any::<Index>()) {
        let (bytes, ends) = stream(&packets);
        let cut = cut.index(bytes.len() + 1);
        let whole = ends.iter().rposition(|&end| end <= cut).unwrap();
        let has_packets = packets[..whole].iter().any(Option::is_some);
        prop_assert_eq!(checksum::check(&bytes[..cut]), (ends[whole], has_packets, Ok(())));
    }

    #[test]
    fn a_changed_byte_in_a_packet_or_its_checksum_ends_the_stream_before_that_frame(
        before in packets(),
        packet in vec(any::<u8>(), 0..40),
        at in any::<Index>(),
        change in 1..=u8::MAX,
    ) {
        let count = before.len();
        let (mut bytes, ends) = stream(&[before.clone(), vec![Some(packet.clone()), Some(Vec::new())]].concat());
        bytes[ends[count] + frames::PREFIX + at.index(CHECKSUM + packet.len())] ^= change;

        let (whole, _, verdict) = checksum::check(&bytes);
        prop_assert_eq!((whole, verdict), (ends[count], Err("a frame failed its check")));
        let delivered = Frames(&bytes[..whole]).filter_map(|frame| frame.get(CHECKSUM..));
        prop_assert!(delivered.eq(before.iter().flatten()));
    }
}
