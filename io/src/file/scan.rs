//! Reading a log, and telling an unsynced tail from damage. Nothing here writes.
//!
//! Frames are read until one fails. What that means depends on what is known to have been synced:
//!
//! | The frame that fails lies | So it is |
//! |---|---|
//! | before the offset that the head calls synced | damage |
//! | before a mark with the head's stamp | damage: a mark is written only after a sync returns |
//! | anywhere else | the end of the log: unused space, or an append that a crash cut short |
//!
//! In a segment that was being written, a frame fails only if it is intact neither in its own place
//! nor in a slot.

use std::ops::Range;

use entente_core::{MAX_RECORD, StorageError, Visitor};

use super::directory::{LogFiles, OpenFile};
use super::format::{self, BLOCK, Frame, Head, Part, SEGMENT_MAGIC, SLOT_HEADER, SLOTS, Segment};
use super::system::Mode;

/// How much is read at a time.
const CHUNK: usize = 128 << 10;

/// Where a log ends.
pub(super) struct LogEnd {
    /// The index that the next record gets.
    pub(super) next: u64,
    /// If the log wasn't closed, the last segment up to the end of its frames, with each frame in its
    /// own place and the slots empty.
    pub(super) intact: Vec<u8>,
}

/// Calls `visit` with every record, in order.
pub(super) fn scan(files: &LogFiles, head: &Head, visit: &mut Visitor<'_>) -> Result<LogEnd, StorageError> {
    let mut end =
        LogEnd { next: head.segments.first().map_or(0, |segment| segment.first), intact: Vec::new() };
    let mut buffer = Vec::new();
    for segment in &head.segments {
        let file = files.open(Part::Segment(segment.number), Mode::Read)?;
        let version = file.version(SEGMENT_MAGIC)?;
        if version != segment.version {
            let reason = format!("it has format version {version}, where {} is due", segment.version);
            return Err(file.damaged(0, reason));
        }
        let len = file.len()?;
        if len < segment.size {
            return Err(
                file.damaged(len, format!("the file has been cut short: it had {} bytes", segment.size))
            );
        }
        if segment.first != end.next {
            let reason = format!("it begins with record {}, where {} is due", segment.first, end.next);
            return Err(file.damaged(segment.first_frame(), reason));
        }
        let stamp = head.stamp.filter(|_| head.segments.last() == Some(segment));
        let mut reader = SegmentReader {
            file,
            segment,
            stamp,
            slots: Vec::new(),
            overlay: None,
            buffer: &mut buffer,
            buffered: 0..0,
        };
        end = reader.read(visit)?;
    }
    Ok(end)
}

/// What a slot holds. It has no checksum of its own: only the frames in it are checked.
struct Slot {
    /// The offset of the block that it is a copy of.
    block: u64,
    bytes: Vec<u8>,
}

impl Slot {
    fn read(file: &OpenFile, offset: u64) -> Result<Self, StorageError> {
        let mut bytes = [0; BLOCK];
        file.read_at(offset, &mut bytes)?;
        let (header, bytes) = bytes.split_first_chunk::<SLOT_HEADER>().expect("a block is longer");
        Ok(Self { block: u64::from_le_bytes(*header), bytes: bytes.to_vec() })
    }

    /// Puts the copy in place of the block, in `bytes` that were read from `offset`.
    fn lay_over(&self, offset: u64, bytes: &mut [u8]) {
        let skip = |distance: u64| usize::try_from(distance).unwrap_or(usize::MAX);
        let to = bytes.iter_mut().skip(skip(self.block.saturating_sub(offset)));
        let from = self.bytes.iter().skip(skip(offset.saturating_sub(self.block)));
        to.zip(from).for_each(|(to, from)| *to = *from);
    }
}

struct SegmentReader<'a> {
    file: OpenFile,
    segment: &'a Segment,
    /// The stamp of the frames that may follow the synced ones, if the segment was being written.
    stamp: Option<u64>,
    /// The contents of the two slots. It is empty unless the segment was being written.
    slots: Vec<Slot>,
    /// The index of the slot that is read in place of its block.
    overlay: Option<usize>,
    buffer: &'a mut Vec<u8>,
    /// The part of the file that is at the start of `buffer`.
    buffered: Range<u64>,
}

impl SegmentReader<'_> {
    fn read(&mut self, visit: &mut Visitor<'_>) -> Result<LogEnd, StorageError> {
        let (segment, open) = (self.segment, self.stamp.is_some());
        let (mut offset, mut next, mut synced) = (segment.first_frame(), segment.first, segment.synced);
        let mut intact = format::preamble(SEGMENT_MAGIC, segment.version);
        self.read_slots()?;
        loop {
            if open {
                intact.resize(offset as usize, 0);
            }
            if let Some(frame) = self.find_frame(offset)? {
                let bytes = self.bytes_at(offset, Frame::LEN + frame.length.unwrap_or(0) as usize)?;
                if frame.length.is_some() {
                    visit(next, &bytes[Frame::LEN..])?;
                    next += 1;
                }
                if open {
                    intact.extend(bytes);
                }
                offset = segment.next_frame(offset + bytes.len() as u64);
            } else if offset < synced {
                let reason =
                    format!("record {next} fails its check, and the file was synced up to offset {synced}");
                return Err(self.file.damaged(offset, reason));
            } else if let Some(mark) = self.mark_after(offset)? {
                // Look once more before calling it damage: a reader that holds no lock may have
                // been overtaken by the writer.
                synced = mark;
                self.read_slots()?;
            } else {
                return Ok(LogEnd { next, intact });
            }
        }
    }

    /// Reads the slots, and forgets what was read before them. A writer puts a block in its own place
    /// before it gives a slot to a later block, so in this order a reader misses no frame.
    fn read_slots(&mut self) -> Result<(), StorageError> {
        if self.stamp.is_some() && self.segment.has_slots() {
            self.slots = SLOTS.iter().map(|&at| Slot::read(&self.file, at)).collect::<Result<_, _>>()?;
        }
        self.use_overlay(None);
        Ok(())
    }

    fn use_overlay(&mut self, overlay: Option<usize>) {
        (self.overlay, self.buffered) = (overlay, 0..0);
    }

    /// The frame at `offset`, from its own place or from a slot. Only one frame is ever written for an
    /// offset, so any copy that passes its check will do.
    fn find_frame(&mut self, offset: u64) -> Result<Option<Frame>, StorageError> {
        let tried = self.overlay;
        let mut others = (0..self.slots.len()).map(Some).chain([None]).filter(|&other| other != tried);
        loop {
            if let Some(frame) = self.frame_at(offset)? {
                return Ok(Some(frame));
            }
            let Some(other) = others.next() else { return Ok(None) };
            self.use_overlay(other);
        }
    }

    /// The frame at `offset`, if it and its record are intact and belong there.
    fn frame_at(&mut self, offset: u64) -> Result<Option<Frame>, StorageError> {
        let sealed = offset < self.segment.synced;
        let limit = if sealed { self.segment.synced } else { self.segment.size };
        let start = offset + Frame::LEN as u64;
        if start > limit || !sealed && self.stamp.is_none() {
            return Ok(None);
        }
        let frame =
            Frame::decode(self.bytes_at(offset, Frame::LEN)?.try_into().expect("that many were read"));
        let length = frame.length.unwrap_or(0) as usize;
        let fits = length <= MAX_RECORD && self.segment.next_frame(start + length as u64) <= limit;
        if !fits || !sealed && Some(frame.stamp) != self.stamp {
            return Ok(None);
        }
        let salt = self.segment.salt;
        let record = &self.bytes_at(offset, Frame::LEN + length)?[Frame::LEN..];
        let intact = frame == Frame::new(salt, offset, frame.stamp, frame.length.map(|_| record));
        Ok(intact.then_some(frame))
    }

    /// Searches byte by byte for a mark after `offset`, since lengths can't be trusted beyond a bad frame. No
    /// record can be mistaken for a mark, since the stamp is random and users never see it.
    fn mark_after(&mut self, offset: u64) -> Result<Option<u64>, StorageError> {
        let Some(stamp) = self.stamp else { return Ok(None) };
        let Segment { salt, size, .. } = *self.segment;
        let search = |start: u64, bytes: &[u8]| {
            let is_mark = |&(at, window): &(u64, &[u8])| {
                window.starts_with(&stamp.to_le_bytes())
                    && at > offset
                    && window == Frame::new(salt, at, stamp, None).encode()
            };
            (start..size).zip(bytes.windows(Frame::LEN)).find(is_mark).map(|(at, _)| at)
        };
        if let Some(mark) = self.slots.iter().find_map(|slot| search(slot.block, &slot.bytes)) {
            return Ok(Some(mark));
        }
        self.use_overlay(None);
        for start in (offset + 1..size).step_by(CHUNK) {
            let bytes = self.bytes_at(start, (size - start).min((CHUNK + Frame::LEN) as u64) as usize)?;
            if let Some(mark) = search(start, bytes) {
                return Ok(Some(mark));
            }
        }
        Ok(None)
    }

    /// Returns `len` bytes from `offset`, through the buffer. They must lie within the segment.
    fn bytes_at(&mut self, offset: u64, len: usize) -> Result<&[u8], StorageError> {
        if offset < self.buffered.start || offset + len as u64 > self.buffered.end {
            let wanted = len.max(CHUNK).min((self.segment.size - offset) as usize);
            if self.buffer.len() < wanted {
                *self.buffer = vec![0; wanted];
            }
            self.file.read_at(offset, &mut self.buffer[..wanted])?;
            if let Some(slot) = self.overlay {
                self.slots[slot].lay_over(offset, &mut self.buffer[..wanted]);
            }
            self.buffered = offset..offset + wanted as u64;
        }
        Ok(&self.buffer[(offset - self.buffered.start) as usize..][..len])
    }
}
