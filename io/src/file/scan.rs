//! Reading a log, and telling an unsynced tail from damage. Nothing here writes.
//!
//! Frames are read until one fails. What that means depends on what is known to have been synced:
//!
//! | The frame that fails lies | So it is |
//! |---|---|
//! | before the offset that the head calls synced | damage |
//! | before a mark with the head's stamp | damage: a mark is written only after a sync returns |
//! | anywhere else | the end of the log: unused space, or an append that a crash cut short |

use std::ops::Range;

use entente_core::{MAX_RECORD, StorageError, Visitor};

use super::directory::{Files, OpenFile};
use super::format::{Frame, Head, PREAMBLE, Part, SEGMENT_MAGIC, Segment};
use super::system::Mode;

/// How much is read or written at a time.
pub(super) const CHUNK: usize = 128 << 10;

/// Where a log ends.
#[derive(Default)]
pub(super) struct End {
    /// The index that the next record gets.
    pub(super) next: u64,
    /// The last segment's frames that are intact but not known to be durable.
    pub(super) unsynced: Range<u64>,
}

/// Shows `visit` every record.
pub(super) fn scan(files: &Files, head: &Head, visit: &mut Visitor<'_>) -> Result<End, StorageError> {
    let mut end = End { next: head.segments.first().map_or(0, |segment| segment.first), unsynced: 0..0 };
    let mut buffer = Vec::new();
    for segment in &head.segments {
        let file = files.open(Part::Segment(segment.number), Mode::Read)?;
        file.check_preamble(SEGMENT_MAGIC)?;
        let len = file.len()?;
        if len < segment.size {
            return Err(
                file.damaged(len, format!("the file has been cut short: it had {} bytes", segment.size))
            );
        }
        if segment.first != end.next {
            let reason = format!("it begins with record {}, where {} is due", segment.first, end.next);
            return Err(file.damaged(PREAMBLE as u64, reason));
        }
        let stamp = head.stamp.filter(|_| head.segments.last() == Some(segment));
        let mut reader = Reader { file, segment, stamp, buffer: &mut buffer, held: 0..0 };
        end = reader.read(visit)?;
    }
    Ok(end)
}

struct Reader<'a> {
    file: OpenFile,
    segment: &'a Segment,
    /// The stamp of the frames that may follow the synced ones.
    stamp: Option<u64>,
    buffer: &'a mut Vec<u8>,
    /// The part of the file that is at the start of `buffer`.
    held: Range<u64>,
}

impl Reader<'_> {
    fn read(&mut self, visit: &mut Visitor<'_>) -> Result<End, StorageError> {
        let (mut offset, mut next, mut synced) = (PREAMBLE as u64, self.segment.first, self.segment.synced);
        loop {
            if let Some(frame) = self.frame_at(offset)? {
                let start = offset + Frame::LEN as u64;
                match frame.length {
                    Some(length) => {
                        visit(next, self.bytes_at(start, length as usize)?)?;
                        next += 1;
                    }
                    None => synced = synced.max(offset),
                }
                offset = start + u64::from(frame.length.unwrap_or(0));
            } else if offset < synced {
                let reason =
                    format!("record {next} fails its check, and the file was synced up to offset {synced}");
                return Err(self.file.damaged(offset, reason));
            } else if let Some(mark) = self.mark_after(offset)? {
                // Look once more before calling it damage: a reader that holds no lock may have
                // been overtaken by the writer.
                synced = mark;
                self.held = 0..0;
            } else {
                return Ok(End { next, unsynced: synced..offset });
            }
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
        if length > MAX_RECORD || start + length as u64 > limit || !sealed && Some(frame.stamp) != self.stamp
        {
            return Ok(None);
        }
        let salt = self.segment.salt;
        let record = self.bytes_at(start, length)?;
        let intact = frame == Frame::new(salt, offset, frame.stamp, frame.length.map(|_| record));
        Ok(intact.then_some(frame))
    }

    /// Finds a mark by its bytes, since lengths can't be trusted beyond a frame that failed. No
    /// record can pass for one: the stamp is random and never shown.
    fn mark_after(&mut self, offset: u64) -> Result<Option<u64>, StorageError> {
        let Some(stamp) = self.stamp else { return Ok(None) };
        let Segment { salt, size, .. } = *self.segment;
        for start in (offset + 1..size).step_by(CHUNK) {
            let bytes = self.bytes_at(start, (size - start).min((CHUNK + Frame::LEN) as u64) as usize)?;
            let is_mark = |&(at, window): &(u64, &[u8])| {
                window.starts_with(&stamp.to_le_bytes())
                    && window == Frame::new(salt, at, stamp, None).encode()
            };
            if let Some((at, _)) = (start..).zip(bytes.windows(Frame::LEN)).find(is_mark) {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }

    /// The range lies within the segment.
    fn bytes_at(&mut self, offset: u64, len: usize) -> Result<&[u8], StorageError> {
        if offset < self.held.start || offset + len as u64 > self.held.end {
            let wanted = len.max(CHUNK).min((self.segment.size - offset) as usize);
            if self.buffer.len() < wanted {
                *self.buffer = vec![0; wanted];
            }
            self.file.read_at(offset, &mut self.buffer[..wanted])?;
            self.held = offset..offset + wanted as u64;
        }
        Ok(&self.buffer[(offset - self.held.start) as usize..][..len])
    }
}
