//! Group commit.
//!
//! Entries queue up in commit order. Whoever needs one to be durable and finds the log free *leads*:
//! it takes all that is queued, writes it as one record, syncs, and wakes those whom that served. So
//! a lone committer does its own sync with no hand-off, and under load one sync serves many. A caller
//! that must not block never leads; a blocked one, the store's thread or a hand-driven pump does.
//!
//! After one failure nothing more is written or acknowledged. A second sync could succeed without the
//! data of the first, and a record after a torn one would be lost with it.

use std::collections::BTreeMap;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll, Waker};

use entente_core::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use entente_core::sync::{Condvar, Mutex, MutexGuard, hint};
use entente_core::{Log, Storage, StorageError};

use super::entry::VERSION;
use super::{Entry, Position};
use crate::Error;

/// A record takes no more entries once it is this long, which leaves room for the largest.
const FULL_RECORD: usize = 1 << 20;

/// An append without a sync is over within about this many spins, far sooner than a thread can be woken.
const SPINS: u32 = if cfg!(entente_loom) { 0 } else { 400 };

/// Who writes the log: the caller, who may block on the disk, or someone else.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Driver {
    Caller,
    Other,
}

/// One wait for a position. Its number lets a later poll replace the waker of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    pub(super) position: Position,
    number: Option<u64>,
}

impl Ticket {
    pub(crate) fn new(position: Position) -> Self {
        Self { position, number: None }
    }
}

pub(crate) struct Wal {
    queue: Mutex<Queue>,
    /// Tells the store's thread, and whoever is closing, that the log is free.
    free: Condvar,
    done: AtomicU64,
    /// Whether a leader has the log. It is only a hint for those who spin.
    busy: AtomicBool,
    stopped: AtomicBool,
    syncs: bool,
}

struct Queue {
    /// `None` while a leader has it, and for good once `stop` is set.
    disk: Option<Disk>,
    records: Vec<Vec<u8>>,
    spare: Vec<u8>,
    /// The position of the last record in `records`.
    end: Position,
    /// The highest position that anyone who can't lead has asked for.
    wanted: Position,
    trim: Option<u64>,
    waiters: BTreeMap<Ticket, (Driver, Waker)>,
    tickets: u64,
    stop: Option<Error>,
}

struct Disk {
    log: Box<dyn Log>,
    /// The records being written.
    batch: Vec<Vec<u8>>,
    /// It may hold a lock on the directory.
    _storage: Box<dyn Storage>,
}

impl Disk {
    fn write(&mut self, end: Position, sync: bool, trim: Option<u64>) -> Result<(), StorageError> {
        for (index, record) in (end - self.batch.len() as u64..).zip(&self.batch) {
            let given = self.log.append(record)?;
            if given != index {
                return Err(StorageError::Refused(format!("the log numbered record {index} as {given}")));
            }
        }
        if sync || trim.is_some() {
            self.log.sync()?;
        }
        trim.map_or(Ok(()), |index| self.log.trim(index))
    }
}

impl Wal {
    pub(crate) fn new(storage: Box<dyn Storage>, log: Box<dyn Log>, end: Position, syncs: bool) -> Self {
        let disk = Some(Disk { log, batch: Vec::new(), _storage: storage });
        let (records, spare, waiters, trim, stop) = Default::default();
        Self {
            queue: Mutex::new(Queue {
                disk,
                records,
                spare,
                end,
                wanted: 0,
                trim,
                waiters,
                tickets: 0,
                stop,
            }),
            free: Condvar::new(),
            done: AtomicU64::new(end),
            busy: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            syncs,
        }
    }

    /// Queues the entry that `make` gives when it is told its position. Returns that, and the entry's size.
    pub(crate) fn push<'a>(&self, make: impl FnOnce(Position) -> Entry<'a>) -> (Position, u64) {
        let queue = &mut *self.queue.lock();
        if queue.records.last().is_none_or(|record| record.len() >= FULL_RECORD) {
            queue.spare.push(VERSION);
            queue.records.push(mem::take(&mut queue.spare));
            queue.end += 1;
        }
        let record = queue.records.last_mut().expect("one was just added");
        let before = record.len();
        make(queue.end).encode(record);
        (queue.end, (record.len() - before) as u64)
    }

    /// Drops the records before `index`, once all that is queued is synced.
    pub(crate) fn trim(&self, index: u64) {
        self.queue.lock().trim = Some(index);
    }

    /// The position of the last entry queued.
    pub(crate) fn end(&self) -> Position {
        self.queue.lock().end
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        if !self.stopped.load(Ordering::Acquire) {
            return Ok(());
        }
        self.queue.lock().stop.clone().map_or(Ok(()), Err)
    }

    pub(super) fn has(&self, position: Position) -> bool {
        self.done.load(Ordering::Acquire) >= position
    }

    pub(crate) fn poll(
        &self,
        cx: &Context<'_>,
        ticket: &mut Ticket,
        driver: Driver,
    ) -> Poll<Result<(), Error>> {
        let position = ticket.position;
        if driver == Driver::Caller && !self.syncs && ticket.number.is_none() {
            let waiting = |_: &u32| self.busy.load(Ordering::Relaxed) && !self.has(position);
            (0..SPINS).take_while(waiting).for_each(|_| hint::spin_loop());
        }
        while !self.has(position) {
            let waker = cx.waker().clone();
            let mut queue = self.queue.lock();
            if self.has(position) {
                break;
            } else if let Some(error) = &queue.stop {
                return Poll::Ready(Err(error.clone()));
            } else if driver == Driver::Caller && queue.disk.is_some() {
                self.lead(queue, false);
                continue;
            }
            queue.tickets += 1;
            ticket.number.get_or_insert(queue.tickets);
            let _replaced = queue.waiters.insert(*ticket, (driver, waker));
            if driver == Driver::Other {
                queue.wanted = queue.wanted.max(position);
                if queue.disk.is_some() {
                    self.free.notify_all();
                }
            }
            drop(queue);
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    /// Writes one group. The log must be free. If this is the `last`, it syncs and closes the log.
    fn lead(&self, mut queue: MutexGuard<'_, Queue>, last: bool) {
        let mut disk = queue.disk.take().expect("the log is free");
        mem::swap(&mut disk.batch, &mut queue.records);
        let (end, trim) = (queue.end, queue.trim.take());
        self.busy.store(true, Ordering::Relaxed);
        drop(queue);

        let written = catch_unwind(AssertUnwindSafe(|| disk.write(end, self.syncs || last, trim)))
            .unwrap_or_else(|_| Err(StorageError::io("write the log", "the storage panicked")));
        let spare = disk.batch.drain(..).find(|record| record.capacity() <= 2 * FULL_RECORD);
        if let Err(error) = &written {
            tracing::error!(%error, "the store's log has failed, and takes no more commits");
        }
        let disk = Some(disk).filter(|_| written.is_ok() && !last);

        let mut queue = self.queue.lock();
        if written.is_ok() {
            self.done.store(end, Ordering::Release);
        }
        let stopped = disk.is_none();
        if stopped {
            queue.stop = Some(written.map_or_else(Error::from, |()| Error::Closed));
            self.stopped.store(true, Ordering::Release);
        }
        queue.disk = disk;
        self.busy.store(false, Ordering::Relaxed);
        if let Some(mut spare) = spare.filter(|_| queue.spare.capacity() == 0) {
            spare.clear();
            queue.spare = spare;
        }
        let mut woken: Vec<_> = queue.waiters.extract_if(.., |at, _| stopped || at.position <= end).collect();
        // The next leader is woken last, so that those just served can join its group.
        let next = queue.waiters.extract_if(.., |_, (driver, _)| *driver == Driver::Caller).next();
        if stopped || (next.is_none() && queue.wanted > end) || queue.wanted == Position::MAX {
            self.free.notify_all();
        }
        drop(queue);
        woken.drain(..).chain(next).for_each(|(_, (_, waker))| waker.wake());
    }

    /// The work of the store's thread: it leads for those who can't, until the log stops.
    pub(crate) fn serve(&self) {
        loop {
            let mut queue = self.queue.lock();
            while queue.disk.is_none() || self.has(queue.wanted) {
                if queue.stop.is_some() {
                    return;
                }
                self.free.wait(&mut queue);
            }
            let last = queue.wanted == Position::MAX;
            self.lead(queue, last);
        }
    }

    /// Whether someone waits for a pump.
    pub(crate) fn is_wanted(&self) -> bool {
        let queue = self.queue.lock();
        queue.stop.is_none() && !self.has(queue.wanted)
    }

    /// Writes and syncs what is queued, and lets go of the storage.
    pub(crate) fn close(&self) -> Result<(), Error> {
        let mut queue = self.queue.lock();
        // A position that never comes makes every leader say when it is done.
        queue.wanted = Position::MAX;
        while queue.disk.is_none() && queue.stop.is_none() {
            self.free.wait(&mut queue);
        }
        if queue.stop.is_none() {
            self.lead(queue, true);
        } else {
            drop(queue);
        }
        self.check().or_else(|error| if matches!(error, Error::Closed) { Ok(()) } else { Err(error) })
    }
}
