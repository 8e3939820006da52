//! The buffer's storage: a ring of stamped slots, after Dmitry Vyukov's bounded queue.
//!
//! Items are numbered by *position*. `tail` is the next position to fill and `head` the next to
//! empty; a thread claims one by advancing that end with a compare-and-swap. Each slot has a stamp
//! that says whose turn it is:
//!
//! | Stamp | The slot belongs to |
//! |---|---|
//! | `p` | the producer that claims position `p` |
//! | `p + FILLED` | the consumer that claims position `p` |
//! | `p + lap` | the producer of the next lap, and so on |
//!
//! So producers and consumers meet only at the slots, and read each other's end only when they
//! have to know for certain that the ring is full or empty.
//!
//! A lap is a power of two, which makes finding a slot a mask; positions beyond the capacity are
//! skipped. Positions only rise, and at 64 bits they never wrap around.
//!
//! crossbeam's `ArrayQueue` is the same algorithm, but it can't be closed, and it has no spare bits in its
//! ends. Here the compare-and-swap that claims a position also learns whether the buffer is closed and
//! whether anyone waits. On top of `ArrayQueue` that takes two more atomic writes for each push, which
//! measures slower, and loom can't see inside it.

use std::mem::{self, MaybeUninit};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;
use entente_core::internal::sync::atomic::AtomicU64;

use super::error::{PopError, PushError};
use super::sync::{Backoff, Cell};
use super::wait_queue::{WAITING, WaitQueue};

/// This bit is set in `tail` when the buffer is closed. No position can be filled after that.
const CLOSED: u64 = 2;
/// Positions count in fours, which leaves the two lowest bits for flags.
const STEP: u64 = 4;
/// This bit is set in a slot's stamp while the slot holds an item.
const FILLED: u64 = 1;

fn position(word: u64) -> u64 {
    word & !(WAITING | CLOSED)
}

struct Slot<T> {
    stamp: AtomicU64,
    item: Cell<MaybeUninit<T>>,
}

pub(super) struct Ring<T> {
    /// The next position to empty, and the producers that wait for it to move.
    head: CachePadded<WaitQueue>,
    /// The next position to fill, and the consumers that wait for it to move.
    tail: CachePadded<WaitQueue>,
    slots: Box<[Slot<T>]>,
    lap: u64,
}

// SAFETY: a slot's stamp gives it to one thread at a time, and items are moved in and out but
// never lent, so `Send` is all that they need. Loom: `buffer_delivers_in_order_across_laps`.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    #[track_caller]
    pub(super) fn new(capacity: usize) -> Self {
        assert!(capacity > 0, "a bounded buffer needs a capacity of at least 1");
        let mut slots = Vec::new();
        if let Err(error) = slots.try_reserve_exact(capacity) {
            panic!("no room for a bounded buffer of {capacity} items: {error}");
        }
        let slot = |i| Slot { stamp: AtomicU64::new(i * STEP), item: Cell::new(MaybeUninit::uninit()) };
        slots.extend((0..capacity as u64).map(slot));
        let lap = (capacity as u64).next_power_of_two() * STEP;
        let end = || CachePadded::new(WaitQueue::new(0));
        Self { head: end(), tail: end(), slots: slots.into(), lap }
    }

    pub(super) fn producers(&self) -> &WaitQueue {
        &self.head
    }

    pub(super) fn consumers(&self) -> &WaitQueue {
        &self.tail
    }

    fn head(&self) -> u64 {
        self.head.word.load(Acquire)
    }

    fn tail(&self) -> u64 {
        self.tail.word.load(Acquire)
    }

    fn index(&self, word: u64) -> usize {
        ((word & (self.lap - 1)) / STEP) as usize
    }

    /// Claims the position at `end` if its slot's stamp is that position plus `state`. On success and on
    /// failure, it returns the word that it read from `end`.
    #[inline]
    fn claim(&self, end: &WaitQueue, state: u64) -> Result<(u64, &Slot<T>), u64> {
        let backoff = Backoff::new();
        loop {
            let word = end.word.load(Acquire);
            let index = self.index(word);
            let slot = &self.slots[index];
            let (stamp, wanted) = (slot.stamp.load(Acquire), position(word) + state);
            if stamp < wanted || word & CLOSED != 0 {
                return Err(word);
            }
            let stride = if index + 1 < self.slots.len() { STEP } else { self.lap - index as u64 * STEP };
            if stamp == wanted && end.word.compare_exchange(word, word + stride, Relaxed, Relaxed).is_ok() {
                return Ok((word, slot));
            }
            // Another thread claimed this position first.
            backoff.snooze();
        }
    }

    /// Pushes if the next slot is free, without reading `head`. Otherwise it returns the item and `tail`.
    #[inline]
    pub(super) fn offer(&self, item: T) -> Result<(), (T, u64)> {
        let (tail, slot) = match self.claim(&self.tail, 0) {
            Ok(claimed) => claimed,
            Err(tail) => return Err((item, tail)),
        };
        // SAFETY: we alone claimed this position, and the stamp that we acquired says that the last
        // lap's consumer is done with the slot. Nobody else comes until we stamp it.
        // Loom: `buffer_takes_from_two_producers`.
        slot.item.with_mut(|place| unsafe { place.write(MaybeUninit::new(item)) });
        slot.stamp.store(position(tail) + FILLED, Release);
        if tail & WAITING != 0 {
            self.consumers().notify_one();
        }
        Ok(())
    }

    /// Pops if the next slot is filled, without reading `tail`. Otherwise it returns `head`.
    #[inline]
    pub(super) fn take(&self) -> Result<T, u64> {
        let (head, slot) = self.claim(&self.head, FILLED)?;
        // SAFETY: we alone claimed this position, and the stamp that we acquired says that its item
        // is written. The next stamp marks the slot empty, so the item is read only this once.
        // Loom: `buffer_gives_each_item_to_one_consumer`.
        let item = slot.item.with_mut(|place| unsafe { place.read().assume_init() });
        slot.stamp.store(position(head) + self.lap, Release);
        if head & WAITING != 0 {
            self.producers().notify_one();
        }
        Ok(item)
    }

    pub(super) fn try_push(&self, mut item: T) -> Result<(), PushError<T>> {
        let backoff = Backoff::new();
        loop {
            item = match self.offer(item) {
                Ok(()) => return Ok(()),
                Err((item, tail)) if tail & CLOSED != 0 => return Err(PushError::Closed(item)),
                Err((item, tail)) if self.is_full(self.head(), tail) => return Err(PushError::Full(item)),
                Err((item, _)) => item,
            };
            // A consumer has claimed the slot and is moving its item out. To say "full" would be
            // wrong, since later pops may have returned already.
            backoff.snooze();
        }
    }

    pub(super) fn try_pop(&self) -> Result<T, PopError> {
        let backoff = Backoff::new();
        loop {
            let head = match self.take() {
                Ok(item) => return Ok(item),
                Err(head) => head,
            };
            let tail = self.tail();
            if position(tail) <= position(head) {
                return Err(if tail & CLOSED == 0 { PopError::Empty } else { PopError::Closed });
            }
            // A producer has claimed the slot and is moving its item in.
            backoff.snooze();
        }
    }

    fn is_full(&self, head: u64, tail: u64) -> bool {
        position(head) + self.lap <= position(tail)
    }

    /// Whether a producer that has just seen this `head` can do nothing until it moves.
    pub(super) fn producer_must_wait(&self, head: u64) -> bool {
        let tail = self.tail();
        tail & CLOSED == 0 && self.is_full(head, tail)
    }

    /// Whether a consumer that has just seen this `tail` can do nothing until it moves.
    pub(super) fn consumer_must_wait(&self, tail: u64) -> bool {
        tail & CLOSED == 0 && position(tail) <= position(self.head())
    }

    pub(super) fn close(&self) -> bool {
        let was_open = self.tail.word.fetch_or(CLOSED, Release) & CLOSED == 0;
        // Waiters look for the flag with their queue locked, so each sees it or is notified here.
        self.producers().notify_all();
        self.consumers().notify_all();
        was_open
    }

    pub(super) fn is_closed(&self) -> bool {
        self.tail() & CLOSED != 0
    }

    pub(super) fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn len(&self) -> usize {
        let capacity = self.capacity() as u64;
        let passed = |word: u64| word / self.lap * capacity + self.index(word) as u64;
        // The ends may move between the two reads.
        passed(self.tail()).saturating_sub(passed(self.head())).min(capacity) as usize
    }
}

/// Each slot drops its own item, so that a panic in one item's `Drop` doesn't leak the others.
impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if mem::needs_drop::<T>() && self.stamp.load(Relaxed) & FILLED != 0 {
            // SAFETY: nobody else has the slot, and nothing can panic between a claim and its stamp,
            // so `FILLED` means an item that was written and not read. Loom: `buffer_drops_what_is_left`.
            self.item.with_mut(|place| unsafe { (*place).assume_init_drop() });
        }
    }
}
