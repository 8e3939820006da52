//! The bytes and the file names. `docs/formats.md` has them as tables.

use std::fmt;

use crate::rules;

pub(super) const VERSION: u32 = 1;
pub(super) const HEAD_MAGIC: &[u8; 8] = b"ENT-HEAD";
pub(super) const SEGMENT_MAGIC: &[u8; 8] = b"ENT-SEGM";

/// Every file begins with its magic and the version.
pub(super) const PREAMBLE: usize = 12;

pub(super) fn preamble(magic: &[u8; 8]) -> Vec<u8> {
    [magic.as_slice(), &VERSION.to_le_bytes()].concat()
}

/// What a file is to its log.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// Lists the segments. The log exists once this does.
    Head,
    /// The next head, while it is being written.
    NewHead,
    /// Says that the log has been removed, though some of its files may be left.
    Tombstone,
    Segment(u64),
    /// A trimmed segment that waits to be used again.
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
    /// Frames beyond the last segment's `synced` count only if they bear this. It is `None` when
    /// there are none, because the log was closed or recovered.
    pub(super) stamp: Option<u64>,
    pub(super) segments: Vec<Segment>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Segment {
    pub(super) number: u64,
    /// The index of its first record.
    pub(super) first: u64,
    /// Goes into each checksum, so that frames of another segment, or of this file's last use, fail.
    pub(super) salt: u64,
    /// The file's length, which never changes.
    pub(super) size: u64,
    /// The frames before this offset are durable.
    pub(super) synced: u64,
}

impl Head {
    /// Room for the segments of a log of more than ten tebibytes.
    pub(super) const MAX_LEN: u64 = 64 << 20;

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = preamble(HEAD_MAGIC);
        bytes.extend(self.stamp.unwrap_or(0).to_le_bytes());
        for Segment { number, first, salt, size, synced } in &self.segments {
            bytes.extend(
                [number, first, salt, size, synced].into_iter().flat_map(|field| field.to_le_bytes()),
            );
        }
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// The preamble has been checked.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (body, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let (fields, []) = body.get(PREAMBLE..)?.as_chunks() else { return None };
        let (stamp, entries) = fields.split_first()?;
        let (entries, []) = entries.as_chunks() else { return None };
        let segments: Vec<_> = (entries.iter().map(|entry| entry.map(u64::from_le_bytes)))
            .map(|[number, first, salt, size, synced]| Segment { number, first, salt, size, synced })
            .collect();
        let stamp = Some(u64::from_le_bytes(*stamp)).filter(|&stamp| stamp != 0);

        // No arithmetic on what passes can overflow.
        let sane = |s: &Segment| {
            (s.number | s.first | s.size) < 1 << 62 && (PREAMBLE as u64..=s.size).contains(&s.synced)
        };
        let sane = segments.iter().all(sane)
            && segments.is_sorted_by(|one, next| one.number < next.number)
            && (stamp.is_none() || !segments.is_empty());
        sane.then_some(Self { stamp, segments })
    }
}

/// What stands before each record, and alone as a mark.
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
