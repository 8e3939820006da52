//! Writing a log.

use std::mem;

use entente_core::{Log, StorageError, Visitor};

use super::directory::{LogFiles, OpenFile};
use super::format::{self, FIRST_FRAME, Head, Part, SEGMENT_MAGIC, Segment, VERSION};
use super::scan::scan;
use super::system::Mode;
use super::tail::{Tail, size_for};
use crate::rules;

/// The size of a log's first segment. Each later one is twice as large, up to a limit.
const FIRST_SEGMENT: u64 = 16 << 10;

/// The segments of a log that is always trimmed down to its last one grow no further than this.
const MAX_LONE_SEGMENT: u64 = 256 << 10;

/// How many trimmed segments are kept to be used again.
const MAX_SPARES: usize = 2;

pub(super) struct FileLog {
    files: LogFiles,
    head: Head,
    /// The last segment, from the first append on.
    tail: Option<Tail>,
    next: u64,
    spares: Vec<Segment>,
    /// The first error, with which every later call fails. After a failed write or sync nobody knows what
    /// is on the disk, and a later sync may succeed without writing it. Only recovery can find out.
    failure: Option<StorageError>,
}

impl FileLog {
    pub(super) fn open(files: LogFiles, visit: &mut Visitor<'_>) -> Result<Self, StorageError> {
        let parts = files.parts()?;
        let (head, next) = if parts.is_a_log() {
            let mut head = files.read_head()?;
            let end = scan(&files, &head, visit)?;
            // The head that we read may be from a rename whose sync failed.
            files.sync_directory()?;
            let needed = |part: &Part| match part {
                Part::Segment(number) => head.segments.binary_search_by_key(number, |s| s.number).is_ok(),
                part => *part == Part::Head,
            };
            parts.0.into_iter().filter(|part| !needed(part)).try_for_each(|part| files.remove(part))?;
            recover(&files, &mut head, &end.intact)?;
            (head, end.next)
        } else {
            files.remove_all(parts)?;
            files.write_head(&Head::default())?;
            (Head::default(), 0)
        };
        Ok(Self { files, head, tail: None, next, spares: Vec::new(), failure: None })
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
        let tail = match &mut self.tail {
            Some(tail) if tail.has_room_for(record) => tail,
            _ => self.make_room(record)?,
        };
        tail.append(record)?;
        self.next += 1;
        Ok(self.next - 1)
    }

    fn note_synced(&mut self, offset: Option<u64>) {
        if let (Some(last), Some(offset)) = (self.head.segments.last_mut(), offset) {
            last.synced = offset;
        }
    }

    /// Stops writing to the last segment, and makes all of it durable.
    fn seal(&mut self) -> Result<(), StorageError> {
        let synced = self.tail.take().map(Tail::seal).transpose()?;
        self.note_synced(synced);
        Ok(())
    }

    /// Prepares to write `record` in the last segment or in a new one. It draws a new stamp, so that old
    /// bytes further on in the file can't be mistaken for records.
    fn make_room(&mut self, record: &[u8]) -> Result<&mut Tail, StorageError> {
        let fill = Tail::syncs_often(self.tail.as_ref(), record);
        self.seal()?;
        let file = match self.head.segments.last() {
            Some(last) if last.version == VERSION && size_for(last.synced, record) <= last.size => {
                self.files.open(Part::Segment(last.number), Mode::Write)?
            }
            _ => self.add_segment(size_for(FIRST_FRAME, record), fill)?,
        };
        let (last, stamp) = (*self.head.segments.last().expect("there is one now"), self.files.random());
        let tail = Tail::open(file, last, stamp)?;
        self.head.stamp = Some(stamp);
        self.files.write_head(&self.head)?;
        Ok(self.tail.insert(tail))
    }

    fn add_segment(&mut self, least: u64, fill: bool) -> Result<OpenFile, StorageError> {
        let number = self.head.segments.last().map_or(0, |last| last.number + 1);
        let size = match *self.head.segments {
            [] => FIRST_SEGMENT,
            [only] if only.size >= MAX_LONE_SEGMENT => only.size,
            [.., last] => 2 * last.size,
        };
        let size = size.max(FIRST_SEGMENT).min(self.files.directory.max_segment).max(least);

        let part = Part::Segment(number);
        let file = match self.take_spare(size)? {
            Some(spare) => {
                self.files.rename(Part::Spare(spare), part)?;
                self.files.open(part, Mode::Write)?
            }
            None => self.files.create(part, &format::preamble(SEGMENT_MAGIC, VERSION), size, fill)?,
        };
        // The file must be durable before the head names it.
        self.files.sync_directory()?;
        let (first, salt) = (self.next, self.files.random());
        self.head.segments.push(Segment { number, first, salt, size, synced: FIRST_FRAME, version: VERSION });
        Ok(file)
    }

    /// Returns the number of a spare segment of this size. It removes spares of other sizes, since the log
    /// has outgrown them.
    fn take_spare(&mut self, size: u64) -> Result<Option<u64>, StorageError> {
        while let Some(spare) = self.spares.pop() {
            if spare.size == size {
                return Ok(Some(spare.number));
            }
            self.files.remove(Part::Spare(spare.number))?;
        }
        Ok(None)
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
            if self.spares.len() < MAX_SPARES && Some(segment.size) == usual && segment.version == VERSION {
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
        self.seal()?;
        if self.head.stamp.take().is_some() {
            self.files.write_head(&self.head)?;
        }
        mem::take(&mut self.spares).iter().try_for_each(|spare| self.files.remove(Part::Spare(spare.number)))
    }
}

/// If the log wasn't closed, makes durable all that the scan showed, and closes the log there.
///
/// A sync would not be enough: after one that failed, Linux goes on serving pages that it will never
/// write. Writing them again in place would put at risk the blocks that were synced after all. So the
/// last segment is replaced by a new file that has only its `intact` bytes. That also removes what the
/// crash left beyond them, so no segment ever holds two different frames for one offset. Both files
/// show the same records, so a crash on the way is harmless.
fn recover(files: &LogFiles, head: &mut Head, intact: &[u8]) -> Result<(), StorageError> {
    let (Some(_), Some(last)) = (head.stamp.take(), head.segments.last_mut()) else { return Ok(()) };
    files.create(Part::Spare(last.number), intact, last.size, last.version == VERSION)?;
    files.rename(Part::Spare(last.number), Part::Segment(last.number))?;
    files.sync_directory()?;
    last.synced = intact.len() as u64;
    files.write_head(head)
}

impl Log for FileLog {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        rules::check_record(&self.files.log, record)?;
        self.unless_failed(|log| log.write(record))
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        self.unless_failed(|log| {
            let synced = log.tail.as_mut().map_or(Ok(None), Tail::sync)?;
            log.note_synced(synced);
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
