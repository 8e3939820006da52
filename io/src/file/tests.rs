//! Properties of the file format. `tests/it` has the crashes and the damage of whole logs.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::Index;

use super::format::{BLOCK, Frame, Head, PREAMBLE, Part, SLOT_HEADER, Segment, VERSION, pad};

const LIMIT: u64 = 1 << 61;

/// Any valid head: its bytes, its stamp, and the fields of its segments.
fn head_bytes() -> impl Strategy<Value = (Vec<u8>, Option<u64>, Vec<[u64; 6]>)> {
    let entry = (0..LIMIT, any::<u64>(), 0..LIMIT / 2, 0..LIMIT / 2, 1..=VERSION);
    (btree_map(0..LIMIT, entry, 0..6), prop::option::of(1..=u64::MAX)).prop_map(|(entries, stamp)| {
        let segments = entries.into_iter().map(|(number, (first, salt, used, free, version))| {
            let empty = Segment { number, first, salt, size: 0, synced: 0, version };
            let synced = empty.next_frame(empty.first_frame() + used);
            Segment { size: synced + free, synced, ..empty }
        });
        let segments = Vec::from_iter(segments);
        let head = Head { stamp: stamp.filter(|_| !segments.is_empty()), segments };
        (head.encode(), head.stamp, fields(&head))
    })
}

fn fields(head: &Head) -> Vec<[u64; 6]> {
    let of = |it: &Segment| [it.number, it.first, it.salt, it.size, it.synced, it.version.into()];
    head.segments.iter().map(of).collect()
}

proptest! {
    #[test]
    fn a_head_decodes_to_what_was_encoded((bytes, stamp, segments) in head_bytes()) {
        let head = Head::decode(&bytes, VERSION).unwrap();
        prop_assert_eq!((head.stamp, fields(&head)), (stamp, segments));
    }

    #[test]
    fn a_head_that_is_changed_or_cut_short_is_refused(
        (mut bytes, ..) in head_bytes(),
        at in any::<Index>(),
        change in 1..=u8::MAX,
    ) {
        let at = at.index(bytes.len());
        prop_assert!(Head::decode(&bytes[..at], VERSION).is_none());
        bytes[at] ^= change;
        prop_assert!(Head::decode(&bytes, VERSION).is_none());
    }

    /// A checksum guards against accidents only, so the reader must also be able to rely on the fields.
    #[test]
    fn a_head_with_a_good_checksum_is_accepted_only_if_its_fields_are_consistent(
        (mut bytes, ..) in head_bytes(),
        field in any::<Index>(),
        value in prop_oneof![any::<u64>(), 0..5 * BLOCK as u64, u64::MAX - BLOCK as u64..],
    ) {
        bytes.truncate(bytes.len() - 4);
        let (words, _) = bytes[PREAMBLE..].as_chunks_mut();
        *field.get_mut(words) = u64::to_le_bytes(value);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());

        if let Some(head) = Head::decode(&bytes, VERSION) {
            prop_assert_eq!(head.encode(), bytes);
            prop_assert!(head.stamp.is_none() || !head.segments.is_empty());
            prop_assert!(head.segments.windows(2).all(|pair| pair[0].number < pair[1].number));
            for segment in head.segments {
                prop_assert!(segment.first_frame() <= segment.synced && segment.synced <= segment.size);
                prop_assert!(segment.size.max(segment.number).max(segment.first) < 1 << 62);
                prop_assert!((1..=VERSION).contains(&segment.version));
            }
        }
    }

    #[test]
    fn a_frame_decodes_to_what_was_encoded_and_is_valid_only_in_its_own_place(
        [salt, offset, stamp] in any::<[u64; 3]>(),
        record in prop::option::of(vec(any::<u8>(), 0..100)),
        bit in 0..64,
    ) {
        let record = record.as_deref();
        let frame = Frame::decode(Frame::new(salt, offset, stamp, record).encode());
        prop_assert_eq!((frame.stamp, frame.length), (stamp, record.map(|record| record.len() as u32)));
        prop_assert!(frame == Frame::new(salt, offset, stamp, record));
        prop_assert!(frame != Frame::new(salt ^ (1_u64 << bit), offset, stamp, record));
        prop_assert!(frame != Frame::new(salt, offset ^ (1_u64 << bit), stamp, record));
        if let Some([first, rest @ ..]) = record {
            let changed = [&[first ^ (1_u8 << (bit % 8))], rest].concat();
            prop_assert!(frame != Frame::new(salt, offset, stamp, Some(&changed)));
        }
    }

    #[test]
    fn padding_keeps_a_header_in_one_block_and_an_unfinished_block_within_a_slot(
        block in 0..1_u64 << 40,
        used in prop_oneof![0..BLOCK, BLOCK - 40..BLOCK],
    ) {
        let end = block * BLOCK as u64 + used as u64;
        let next = pad(end);
        prop_assert!((end..end + Frame::LEN as u64).contains(&next) && pad(next) == next);
        let used = (next % BLOCK as u64) as usize;
        prop_assert!(used + Frame::LEN <= BLOCK && SLOT_HEADER + used <= BLOCK);
    }

    #[test]
    fn a_file_name_parses_back_to_its_log_and_part(log in "[a-z0-9-]{1,64}", number in any::<u64>(), shift in 0..64) {
        let number = number >> shift;
        for part in [Part::Head, Part::NewHead, Part::Tombstone, Part::Segment(number), Part::Spare(number)] {
            let name = part.file_name(&log);
            prop_assert!(Part::parse(&name) == Some((&log, part)), "{name}");
            let backup = name + ".bak";
            prop_assert!(Part::parse(&backup).is_none(), "{backup}");
        }
    }
}
