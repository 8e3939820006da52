//! The layout of a log's files, and their names. `docs/formats.md` has the same as tables.

use std::fmt;

use crate::rules;

pub(super) const VERSION: u32 = 2;
pub(super) const HEAD_MAGIC: &[u8; 8] = b"ENT-HEAD";
pub(super) const SEGMENT_MAGIC: &[u8; 8] = b"ENT-SEGM";

/// Every file begins with a preamble of this many bytes: its magic number and the version.
pub(super) const PREAMBLE: usize = 12;

pub(super) fn preamble(magic: &[u8; 8], version: u32) -> Vec<u8> {
    [magic.as_slice(), &version.to_le_bytes()].concat()
}

/// The size of the largest sector. A power cut may ruin all of a block if any of it is being written.
pub(super) const BLOCK: usize = 4096;

/// The offsets of a segment's two slots, which hold copies of its unfinished block (see `tail.rs`). The
/// preamble has the block before them to itself.
pub(super) const SLOTS: [u64; 2] = [BLOCK as u64, 2 * BLOCK as u64];

/// A slot begins with the offset of the block that it holds a copy of.
pub(super) const SLOT_HEADER: usize = 8;

/// The offset of a segment's first frame.
pub(super) const FIRST_FRAME: u64 = 3 * BLOCK as u64;

/// Where the next frame begins, if one ends at `end`. No frame begins so late in a block that its header
/// would be split, so a block that isn't full always fits in a slot beside the slot's header.
pub(super) fn pad(end: u64) -> u64 {
    let boundary = end.next_multiple_of(BLOCK as u64);
    if boundary - end < Frame::LEN as u64 { boundary } else { end }
}

/// The kinds of file that a log consists of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// Lists the segments. The log exists once this does.
    Head,
    /// The next head, while it is being written.
    NewHead,
    /// Says that the log has been removed, though some of its files may be left.
    Tombstone,
    /// Holds records. The number counts the log's segments.
    Segment(u64),
    /// A trimmed segment that waits to be used again, or the copy that recovery is making of a segment.
    Spare(u64),
}

impl Part {
    pub(super) fn file_name(self, log: &str) -> String {
        format!("log-{log}.{self}")
    }

    /// The log and the part that a file name stands for, or `None` if the file isn't ours.
    pub(super) fn parse(file_name: &str) -> Option<(&str, Self)> {
        let (log, suffix) = file_name.strip_prefix("log-")?.split_once('.')?;
        let number = suffix.split('.').next()?.parse().unwrap_or(0);
        let parts = [Self::Head, Self::NewHead, Self::Tombstone, Self::Segment(number), Self::Spare(number)];
        let part = parts.into_iter().find(|part| part.to_string() == suffix)?;
        rules::is_name(log).then_some((log, part))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head => f.write_str("head"),
            Self::NewHead => f.write_str("head-new"),
            Self::Tombstone => f.write_str("removed"),
            Self::Segment(number) => write!(f, "{number:010}.seg"),
            Self::Spare(number) => write!(f, "{number:010}.spare"),
        }
    }
}

/// What a log consists of, and how much of it is known to be durable.
#[derive(Default, PartialEq)]
pub(super) struct Head {
    /// The stamp that frames beyond the last segment's `synced` offset must carry to count. It is `None`
    /// when there are no such frames, because the log was closed or recovered.
    pub(super) stamp: Option<u64>,
    pub(super) segments: Vec<Segment>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Segment {
    pub(super) number: u64,
    /// The index of its first record.
    pub(super) first: u64,
    /// A random number that goes into each checksum, so that frames of another segment, or of this file's
    /// previous use, fail their check.
    pub(super) salt: u64,
    /// The file's length, which never changes.
    pub(super) size: u64,
    /// The frames before this offset are durable.
    pub(super) synced: u64,
    /// The version of its layout. Version 1 has no slots and no padding, and is never appended to.
    pub(super) version: u32,
}

impl Segment {
    pub(super) fn has_slots(&self) -> bool {
        self.version > 1
    }

    pub(super) fn first_frame(&self) -> u64 {
        if self.has_slots() { FIRST_FRAME } else { PREAMBLE as u64 }
    }

    /// Where the next frame begins, if one ends at `end`.
    pub(super) fn next_frame(&self, end: u64) -> u64 {
        if self.has_slots() { pad(end) } else { end }
    }

    /// Reads one entry of a head, or returns `None` if it is invalid. The limits that it checks keep later
    /// arithmetic from overflowing.
    fn decode(entry: &[u64]) -> Option<Self> {
        let (&[number, first, salt, size, synced], rest) = entry.split_first_chunk()?;
        let version = rest.first().copied().unwrap_or(1).try_into().ok()?;
        let segment = Self { number, first, salt, size, synced, version };
        let sane = (1..=VERSION).contains(&version)
            && (number | first | size) < 1 << 62
            && (segment.first_frame()..=size).contains(&synced)
            && segment.next_frame(synced) == synced;
        sane.then_some(segment)
    }
}

impl Head {
    /// The most bytes of a head that are read. That is enough for a log of more than ten tebibytes.
    pub(super) const MAX_LEN: u64 = 64 << 20;

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = preamble(HEAD_MAGIC, VERSION);
        bytes.extend(self.stamp.unwrap_or(0).to_le_bytes());
        for &Segment { number, first, salt, size, synced, version } in &self.segments {
            bytes.extend(
                [number, first, salt, size, synced, version.into()].map(u64::to_le_bytes).as_flattened(),
            );
        }
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Decodes a head whose preamble has been checked already. `version` is the one in that preamble.
    pub(super) fn decode(bytes: &[u8], version: u32) -> Option<Self> {
        let (body, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let (fields, []) = body.get(PREAMBLE..)?.as_chunks() else { return None };
        let fields: Vec<_> = fields.iter().copied().map(u64::from_le_bytes).collect();
        let (&stamp, entries) = fields.split_first()?;
        let stamp = Some(stamp).filter(|&stamp| stamp != 0);
        // In version 1 an entry lacks its last field, the version of the segment.
        let entries = entries.chunks(if version == 1 { 5 } else { 6 });
        let segments: Vec<_> = entries.map(Segment::decode).collect::<Option<_>>()?;
        let sane = segments.is_sorted_by(|one, next| one.number < next.number)
            && (stamp.is_none() || !segments.is_empty());
        sane.then_some(Self { stamp, segments })
    }
}

/// The header that stands before each record. One with no record is a mark.
#[derive(PartialEq)]
pub(super) struct Frame {
    pub(super) stamp: u64,
    /// The record's length, or `None` for a mark, which says that all before it was durable when it
    /// was written.
    pub(super) length: Option<u32>,
    checksum: u32,
}

impl Frame {
    pub(super) const LEN: usize = 16;
    const MARK: u32 = u32::MAX;

    /// The frame for a record, or a mark, at one place in one segment.
    pub(super) fn new(salt: u64, offset: u64, stamp: u64, record: Option<&[u8]>) -> Self {
        let length = record.map(|record| record.len() as u32);
        let fields = [salt, offset, stamp, length.unwrap_or(Self::MARK).into()].map(u64::to_le_bytes);
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(fields.as_flattened());
        checksum.update(record.unwrap_or_default());
        Self { stamp, length, checksum: checksum.finalize() }
    }

    pub(super) fn encode(&self) -> [u8; Self::LEN] {
        let length = self.length.unwrap_or(Self::MARK);
        (u128::from(self.stamp) | u128::from(length) << 64 | u128::from(self.checksum) << 96).to_le_bytes()
    }

    pub(super) fn decode(bytes: [u8; Self::LEN]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        let length = Some((bits >> 64) as u32).filter(|&length| length != Self::MARK);
        Self { stamp: bits as u64, length, checksum: (bits >> 96) as u32 }
    }
}
