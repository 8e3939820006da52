//! Writing a log.

use std::mem;

use entente_core::measure::Stopwatch;
use entente_core::{Log, StorageError, Visitor};

use super::directory::{Files, OpenFile};
use super::format::{self, Frame, Head, PREAMBLE, Part, SEGMENT_MAGIC, Segment};
use super::scan::{CHUNK, End, scan};
use super::system::Mode;
use crate::rules;

const FIRST_SEGMENT: u64 = 16 << 10;

/// The segments of a log that is always trimmed down to its last one grow no further than this.
const MODEST_SEGMENT: u64 = 256 << 10;

/// Filling a segment with zeros spares each later sync a write of the file's metadata. That pays
/// when syncs come at least this often, in bytes, and is a double write for nothing when they don't.
const FREQUENT_SYNCS: u64 = 64 << 10;

const MAX_SPARES: usize = 2;

pub(super) struct FileLog {
    files: Files,
    head: Head,
    /// The last segment, from the first append on.
    tail: Option<Tail>,
    next: u64,
    spares: Vec<Segment>,
    /// A frame and its record, put together for one write.
    buffer: Vec<u8>,
    /// After a failed write or sync nobody knows what is on the disk, and a later sync may well
    /// succeed without writing it. Only recovery can find out.
    failure: Option<StorageError>,
}

struct Tail {
    file: OpenFile,
    salt: u64,
    stamp: u64,
    offset: u64,
    size: u64,
    dirty: bool,
    /// The offset at which we began, and the syncs since.
    began: u64,
    syncs: u64,
}

impl Tail {
    fn new(file: OpenFile, segment: &Segment, stamp: u64) -> Self {
        let Segment { salt, size, synced, .. } = *segment;
        Self { file, salt, stamp, offset: synced, size, dirty: false, began: synced, syncs: 0 }
    }
}

/// The room that a record needs: its frame, and the mark that may follow it.
fn room_for(record: &[u8]) -> u64 {
    (record.len() + 2 * Frame::LEN) as u64
}

impl FileLog {
    pub(super) fn open(files: Files, visit: &mut Visitor<'_>) -> Result<Self, StorageError> {
        let parts = files.parts()?;
        let (head, next) = if parts.make_a_log() {
            let mut head = files.read_head()?;
            let end = scan(&files, &head, visit)?;
            recover(&files, &mut head, &end)?;
            let needed = |part: &Part| match part {
                Part::Segment(number) => head.segments.binary_search_by_key(number, |s| s.number).is_ok(),
                part => *part == Part::Head,
            };
            parts.0.into_iter().filter(|part| !needed(part)).try_for_each(|part| files.remove(part))?;
            (head, end.next)
        } else {
            files.remove_all(parts)?;
            files.write_head(&Head::default())?;
            (Head::default(), 0)
        };
        Ok(Self { files, head, tail: None, next, spares: Vec::new(), buffer: Vec::new(), failure: None })
    }

    fn unless_failed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, StorageError>,
    ) -> Result<T, StorageError> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => work(self).inspect_err(|failure| self.failure = Some(failure.clone())),
        }
    }

    fn write(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        if self.tail.as_ref().is_none_or(|tail| tail.offset + room_for(record) > tail.size) {
            self.make_room(room_for(record))?;
        }
        let tail = self.tail.as_mut().expect("room was made");
        self.buffer.extend(Frame::new(tail.salt, tail.offset, tail.stamp, Some(record)).encode());
        self.buffer.extend(record);
        tail.file.write_at(tail.offset, &self.buffer)?;
        tail.offset += self.buffer.len() as u64;
        tail.dirty = true;
        self.buffer.clear();
        self.buffer.shrink_to(2 << 20);
        self.next += 1;
        Ok(self.next - 1)
    }

    /// Makes all records durable, and returns the tail if some were not.
    fn flush(&mut self) -> Result<Option<&mut Tail>, StorageError> {
        let Some(tail) = self.tail.as_mut().filter(|tail| tail.dirty) else { return Ok(None) };
        let stopwatch = Stopwatch::start();
        tail.file.sync()?;
        stopwatch.record("entente_disk_sync_seconds");
        tail.dirty = false;
        self.head.segments.last_mut().expect("the tail is a segment").synced = tail.offset;
        Ok(Some(tail))
    }

    /// Goes on in the last segment or in a new one, under a fresh stamp: whatever lies ahead in the
    /// file, from its last use or from before a crash, can't be taken for a record then.
    fn make_room(&mut self, room: u64) -> Result<(), StorageError> {
        self.flush()?;
        let file = match self.head.segments.last() {
            Some(last) if self.tail.is_none() && last.synced + room <= last.size => {
                self.files.open(Part::Segment(last.number), Mode::Write)?
            }
            _ => self.add_segment(room)?,
        };
        let stamp = self.files.random();
        self.head.stamp = Some(stamp);
        self.files.write_head(&self.head)?;
        self.tail = self.head.segments.last().map(|last| Tail::new(file, last, stamp));
        Ok(())
    }

    fn add_segment(&mut self, room: u64) -> Result<OpenFile, StorageError> {
        let number = self.head.segments.last().map_or(0, |last| last.number + 1);
        let size = match *self.head.segments {
            [] => FIRST_SEGMENT,
            [only] if only.size >= MODEST_SEGMENT => only.size,
            [.., last] => 2 * last.size,
        };
        let size = size.min(self.files.directory.max_segment).max(PREAMBLE as u64 + room);

        let file = match self.take_spare(size)? {
            Some(spare) => {
                self.files.rename(Part::Spare(spare), Part::Segment(number))?;
                self.files.open(Part::Segment(number), Mode::Write)?
            }
            None => {
                let (written, syncs) = self.tail.as_ref().map_or((0, 0), |t| (t.offset - t.began, t.syncs));
                self.create_segment(number, size, written + room <= (syncs + 1) * FREQUENT_SYNCS)?
            }
        };
        // The file must be there for good before the head names it.
        self.files.sync_directory()?;
        let salt = self.files.random();
        self.head.segments.push(Segment { number, first: self.next, salt, size, synced: PREAMBLE as u64 });
        Ok(file)
    }

    /// The number of a spare of this size. Those of other sizes have been outgrown.
    fn take_spare(&mut self, size: u64) -> Result<Option<u64>, StorageError> {
        while let Some(spare) = self.spares.pop() {
            if spare.size == size {
                return Ok(Some(spare.number));
            }
            self.files.remove(Part::Spare(spare.number))?;
        }
        Ok(None)
    }

    fn create_segment(&self, number: u64, size: u64, fill: bool) -> Result<OpenFile, StorageError> {
        static ZEROS: [u8; 16 << 10] = [0; _];

        let file = self.files.open(Part::Segment(number), Mode::Create)?;
        // With its whole length from the start, even as a hole, a shorter file is always damage.
        file.set_len(size)?;
        for offset in (0..if fill { size } else { 0 }).step_by(ZEROS.len()) {
            file.write_at(offset, &ZEROS[..ZEROS.len().min((size - offset) as usize)])?;
        }
        file.write_at(0, &format::preamble(SEGMENT_MAGIC))?;
        file.sync()?;
        Ok(file)
    }

    fn drop_segments_below(&mut self, index: u64) -> Result<(), StorageError> {
        let count = self.head.segments.iter().skip(1).take_while(|next| next.first <= index).count();
        if count == 0 {
            return Ok(());
        }
        let dropped: Vec<_> = self.head.segments.drain(..count).collect();
        self.files.write_head(&self.head)?;
        let usual = self.head.segments.last().map(|last| last.size);
        for segment in dropped {
            if self.spares.len() < MAX_SPARES && Some(segment.size) == usual {
                self.files.rename(Part::Segment(segment.number), Part::Spare(segment.number))?;
                self.spares.push(segment);
            } else {
                self.files.remove(Part::Segment(segment.number))?;
            }
        }
        Ok(())
    }

    /// Records in the head exactly where the log ends, so that any later loss shows as damage.
    fn close(&mut self) -> Result<(), StorageError> {
        self.flush()?;
        if self.head.stamp.take().is_some() {
            self.files.write_head(&self.head)?;
        }
        mem::take(&mut self.spares).iter().try_for_each(|spare| self.files.remove(Part::Spare(spare.number)))
    }
}

/// Makes durable all that the scan showed, and closes the log there. Until the head is replaced it
/// has changed no byte, so a crash on the way is harmless.
fn recover(files: &Files, head: &mut Head, end: &End) -> Result<(), StorageError> {
    let (Some(_), Some(last)) = (head.stamp.take(), head.segments.last_mut()) else {
        // The head that we read may be from a rename whose sync failed.
        return files.sync_directory();
    };
    // After a failed sync, Linux goes on serving pages that it will never write. So they are
    // written again, and not just synced.
    let file = files.open(Part::Segment(last.number), Mode::Write)?;
    let mut bytes = Vec::new();
    for offset in end.unsynced.clone().step_by(CHUNK) {
        bytes.resize(CHUNK.min((end.unsynced.end - offset) as usize), 0);
        file.read_at(offset, &mut bytes)?;
        file.write_at(offset, &bytes)?;
    }
    file.sync()?;
    last.synced = end.unsynced.end;
    files.write_head(head)
}

impl Log for FileLog {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        rules::check_record(&self.files.log, record)?;
        self.unless_failed(|log| log.write(record))
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        self.unless_failed(|log| {
            let Some(tail) = log.flush()? else { return Ok(()) };
            // The mark is true from now on, so it needs no sync of its own: it goes with the next.
            tail.file
                .write_at(tail.offset, &Frame::new(tail.salt, tail.offset, tail.stamp, None).encode())?;
            tail.offset += Frame::LEN as u64;
            tail.syncs += 1;
            Ok(())
        })
    }

    fn trim(&mut self, index: u64) -> Result<(), StorageError> {
        self.unless_failed(|log| log.drop_segments_below(index))
    }
}

impl Drop for FileLog {
    fn drop(&mut self) {
        if self.failure.is_none()
            && let Err(error) = self.close()
        {
            tracing::warn!(log = self.files.log, %error, "a log was not closed cleanly; its next opening recovers it");
        }
    }
}
