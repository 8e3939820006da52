//! Appending to the last segment of a log, without putting synced records at risk.
//!
//! A sync usually ends in the middle of a block. If the next record were written beside it, a power
//! cut could ruin the block and the synced records in it. Starting a new block after each sync would be
//! safe, but a tiny record would then take 4 KiB. So the unfinished block is written to the segment's
//! two *slots* in turn, which databases call ping-pong writes:
//!
//! | Step | Writes the block to | Meanwhile its synced bytes are safe in |
//! |---|---|---|
//! | An append, while the block has no synced bytes | Its own place | |
//! | The block's first sync | Slot 0 | |
//! | The appends up to the next sync | Slot 1 | Slot 0 |
//! | The appends up to the sync after that | Slot 0 | Slot 1 |
//! | The append that fills the block | Its own place | The slot of the last sync |
//!
//! An append is one write, a sync is one `fdatasync`, and most syncs write one block. The frames end up
//! side by side, so they take no more room than their bytes.

use entente_core::StorageError;
use entente_core::internal::measure::Stopwatch;

use super::directory::OpenFile;
use super::format::{BLOCK, Frame, SLOT_HEADER, SLOTS, Segment, pad};

/// Filling a segment with zeros spares each later sync a write of the file's metadata. That pays
/// when syncs come at least this often, in bytes, and is a double write for nothing when they don't.
const FREQUENT_SYNCS: u64 = 64 << 10;

/// The size that a segment needs to take `record` at `offset`, and the mark that may follow it.
pub(super) fn size_for(offset: u64, record: &[u8]) -> u64 {
    pad(pad(offset + (Frame::LEN + record.len()) as u64) + Frame::LEN as u64)
}

pub(super) struct Tail {
    file: OpenFile,
    /// The segment as it was when this began to write.
    segment: Segment,
    stamp: u64,
    /// The offset of the unfinished block.
    block: u64,
    /// Room for a slot's header, and then the bytes that the unfinished block has so far.
    buffer: Vec<u8>,
    /// Whether the unfinished block has synced bytes, and so is written to the slots.
    in_slots: bool,
    /// The slot that may be written. The other one may hold the only durable copy of synced bytes.
    free_slot: usize,
    /// Whether a record has been appended since the last sync.
    dirty: bool,
    syncs: u64,
}

impl Tail {
    /// Begins to append after the synced frames of a segment that is new or sealed.
    pub(super) fn open(file: OpenFile, segment: Segment, stamp: u64) -> Result<Self, StorageError> {
        let used = (segment.synced % BLOCK as u64) as usize;
        let (block, mut buffer) = (segment.synced - used as u64, vec![0; SLOT_HEADER + used]);
        file.read_at(block, &mut buffer[SLOT_HEADER..])?;
        let mut tail = Self {
            file,
            segment,
            stamp,
            block,
            buffer,
            in_slots: false,
            free_slot: 0,
            dirty: false,
            syncs: 0,
        };
        if used > 0 {
            // The block will be overwritten when it is full, and by then a slot must have these bytes.
            tail.sync_block()?;
        }
        Ok(tail)
    }

    /// The offset of the next frame.
    fn offset(&self) -> u64 {
        self.block + self.used() as u64
    }

    fn used(&self) -> usize {
        self.buffer.len() - SLOT_HEADER
    }

    pub(super) fn has_room_for(&self, record: &[u8]) -> bool {
        size_for(self.offset(), record) <= self.segment.size
    }

    /// Whether syncs have been frequent, if `record` is counted as well.
    pub(super) fn syncs_often(tail: Option<&Self>, record: &[u8]) -> bool {
        let (written, syncs) = tail.map_or((0, 0), |tail| (tail.offset() - tail.segment.synced, tail.syncs));
        written + record.len() as u64 <= (syncs + 1) * FREQUENT_SYNCS
    }

    pub(super) fn append(&mut self, record: &[u8]) -> Result<(), StorageError> {
        self.dirty = true;
        self.write_frame(Some(record))
    }

    /// Makes all records durable. It returns the offset at which they end, or `None` if there were no new ones.
    pub(super) fn sync(&mut self) -> Result<Option<u64>, StorageError> {
        if !self.dirty {
            return Ok(None);
        }
        self.sync_block()?;
        self.dirty = false;
        self.syncs += 1;
        let synced = self.offset();
        // What the mark says is true already, so it needs no sync of its own. The next sync covers it.
        self.write_frame(None)?;
        Ok(Some(synced))
    }

    /// Makes all frames durable in their own places, so that the slots are no longer needed, and
    /// returns the offset at which they end.
    pub(super) fn seal(self) -> Result<u64, StorageError> {
        if self.in_slots {
            self.file.write_at(self.block, &self.buffer[SLOT_HEADER..])?;
        }
        self.sync_file()?;
        Ok(self.offset())
    }

    /// Writes a record, or with `None` a mark.
    fn write_frame(&mut self, record: Option<&[u8]>) -> Result<(), StorageError> {
        let before = self.used();
        self.buffer.extend(Frame::new(self.segment.salt, self.offset(), self.stamp, record).encode());
        self.buffer.extend(record.unwrap_or_default());
        let used = pad(self.used() as u64) as usize;
        self.buffer.resize(SLOT_HEADER + used, 0);
        if self.in_slots && used < BLOCK {
            return self.write_slot();
        }
        let from = if self.in_slots { 0 } else { before };
        self.file.write_at(self.block + from as u64, &self.buffer[SLOT_HEADER + from..])?;
        let finished = used - used % BLOCK;
        self.buffer.drain(SLOT_HEADER..SLOT_HEADER + finished);
        self.buffer.shrink_to(2 << 20);
        self.block += finished as u64;
        self.in_slots = false;
        Ok(())
    }

    fn write_slot(&mut self) -> Result<(), StorageError> {
        self.buffer[..SLOT_HEADER].copy_from_slice(&self.block.to_le_bytes());
        self.file.write_at(SLOTS[self.free_slot], &self.buffer)
    }

    /// Syncs the file with the unfinished block in the free slot, which frees the other slot.
    fn sync_block(&mut self) -> Result<(), StorageError> {
        if !self.in_slots && self.used() > 0 {
            self.write_slot()?;
            self.in_slots = true;
        }
        self.sync_file()?;
        self.free_slot = 1 - self.free_slot;
        Ok(())
    }

    fn sync_file(&self) -> Result<(), StorageError> {
        let stopwatch = Stopwatch::start();
        self.file.sync()?;
        stopwatch.record("entente_disk_sync_seconds");
        Ok(())
    }
}
