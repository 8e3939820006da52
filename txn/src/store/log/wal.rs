//! Group commit.
//!
//! Entries queue up in commit order. Whoever needs one to be durable and finds the log free becomes the
//! *leader*: it takes all that is queued as one group, writes and syncs it, and wakes the waiters that this
//! has served. So a lone committer does its own sync with no hand-off, and under load one sync serves many.
//! A caller that must not block never leads. A blocking caller does that for it, or else the log's task.
//!
//! After one failure nothing more is written or acknowledged. A second sync could succeed without the
//! data of the first, and a record after a torn one would be lost with it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use entente_core::internal::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use entente_core::internal::sync::{Mutex, MutexGuard, hint};
use entente_core::runtime::{Failure, Handle, may_block};
use entente_core::wait::wake;
use entente_core::{Log, Storage, StorageError, Time};

use super::entry::VERSION;
use super::gathering::Gathering;
use super::{Entry, Position};
use crate::Error;
use crate::kv::retry::Caller;

/// A record takes no more entries once it is this long, which leaves room for the largest entry.
const FULL_RECORD: usize = 1 << 20;

/// An append without a sync is over within about this many spins, far sooner than a thread can be woken.
const SPINS: u32 = if cfg!(entente_loom) { 0 } else { 400 };

/// One wait for a position to be durable. Its number lets a later poll replace the waker of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Waiter {
    pub(super) position: Position,
    number: Option<u64>,
}

impl Waiter {
    pub(crate) fn new(position: Position) -> Self {
        Self { position, number: None }
    }
}

/// The write-ahead log of one store.
pub(crate) struct Wal {
    queue: Mutex<Queue>,
    /// The position up to which the log is durable.
    durable: AtomicU64,
    /// Whether a leader is writing. It is only a hint for callers who spin.
    busy: AtomicBool,
    /// Whether [`Queue::stop`] is set, so that checking for that takes no lock.
    stopped: AtomicBool,
    /// Whether each group is synced.
    syncs: bool,
    runtime: Handle,
}

#[derive(Default)]
struct Queue {
    /// `None` while a leader has it, and for good once `stop` is set.
    disk: Option<Disk>,
    /// The records that are yet to be written.
    records: Vec<Vec<u8>>,
    /// An empty buffer for the next record.
    spare: Vec<u8>,
    /// The position of the last record that was queued.
    end: Position,
    /// The highest position that a caller who can't lead has asked for.
    wanted: Position,
    /// The records before this index are to be dropped after the next sync.
    trim: Option<u64>,
    waiters: BTreeMap<Waiter, (Caller, Waker)>,
    last_waiter: u64,
    /// The waker of the log's task, while that has nothing to do.
    task: Option<Waker>,
    /// When the write that is under way began.
    write_began: Option<Time>,
    gathering: Gathering,
    /// Whether the next group is the last.
    closing: bool,
    /// Why the log takes no more writes.
    stop: Option<Error>,
}

struct Disk {
    log: Box<dyn Log>,
    /// The records being written.
    records: Vec<Vec<u8>>,
    /// It is kept because it may hold a lock on the directory.
    _storage: Box<dyn Storage>,
}

/// What one leader writes.
struct Group {
    disk: Disk,
    /// The position of its last record.
    end: Position,
    trim: Option<u64>,
    /// Whether the log is closed after it.
    is_last: bool,
}

impl Group {
    fn write(&mut self, sync: bool) -> Result<(), StorageError> {
        let Disk { log, records, .. } = &mut self.disk;
        for (index, record) in (self.end - records.len() as u64..).zip(&*records) {
            let given = log.append(record)?;
            if given != index {
                return Err(StorageError::Refused(format!("the log numbered record {index} as {given}")));
            }
        }
        if sync || self.is_last || self.trim.is_some() {
            log.sync()?;
        }
        self.trim.map_or(Ok(()), |index| log.trim(index))
    }
}

impl Wal {
    /// A log that is durable up to `end`. Its [task](Self::task) has to be spawned.
    pub(crate) fn new(
        storage: Box<dyn Storage>,
        log: Box<dyn Log>,
        end: Position,
        syncs: bool,
        runtime: Handle,
    ) -> Self {
        let disk = Some(Disk { log, records: Vec::new(), _storage: storage });
        Self {
            queue: Mutex::new(Queue { disk, end, ..Queue::default() }),
            durable: AtomicU64::new(end),
            busy: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            syncs,
            runtime,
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

    /// How long the write that is under way has taken so far, or zero if there is none.
    pub(crate) fn writing_for(&self) -> Duration {
        let (mut queue, now) = (self.queue.lock(), self.runtime.now());
        if queue.disk.is_some() || queue.stop.is_some() {
            return Duration::ZERO;
        }
        now - *queue.write_began.get_or_insert(now)
    }

    /// Fails if the log has failed or is closed.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        if !self.stopped.load(Ordering::Acquire) {
            return Ok(());
        }
        self.queue.lock().stop.clone().map_or(Ok(()), Err)
    }

    pub(super) fn is_durable(&self, position: Position) -> bool {
        self.durable.load(Ordering::Acquire) >= position
    }

    /// Is ready once the waiter's position is durable. A blocking caller writes the log if nobody else is.
    pub(crate) fn poll(
        &self,
        cx: &Context<'_>,
        waiter: &mut Waiter,
        caller: Caller,
    ) -> Poll<Result<(), Error>> {
        let position = waiter.position;
        if caller == Caller::Blocking && !self.syncs && waiter.number.is_none() {
            let waiting = |_: &u32| self.busy.load(Ordering::Relaxed) && !self.is_durable(position);
            (0..SPINS).take_while(waiting).for_each(|_| hint::spin_loop());
        }
        while !self.is_durable(position) {
            let waker = cx.waker().clone();
            let mut queue = self.queue.lock();
            if self.is_durable(position) {
                break;
            } else if let Some(error) = &queue.stop {
                return Poll::Ready(Err(error.clone()));
            } else if caller == Caller::Blocking && queue.disk.is_some() {
                self.gather(&mut queue);
                self.write(self.take_group(queue));
                continue;
            }
            queue.last_waiter += 1;
            waiter.number.get_or_insert(queue.last_waiter);
            let _dropped_once_unlocked = queue.waiters.insert(*waiter, (caller, waker));
            if caller == Caller::Async {
                queue.wanted = queue.wanted.max(position);
            }
            let task = if queue.disk.is_some() { queue.task.take() } else { None };
            drop(queue);
            task.into_iter().for_each(wake);
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    /// Keeps the log from others while the next leader [waits for more committers](Gathering). The log must be free.
    fn gather(&self, queue: &mut MutexGuard<'_, Queue>) {
        if !self.syncs
            || cfg!(entente_loom)
            || queue.gathering.is_complete(queue.waiters.len())
            || !may_block()
        {
            return;
        }
        let disk = queue.disk.take();
        while queue.stop.is_none() && {
            let waiters = queue.waiters.len();
            queue.gathering.goes_on(waiters, self.runtime.now())
        } {
            MutexGuard::unlocked(queue, std::thread::yield_now);
        }
        queue.disk = disk;
    }

    /// Makes the caller the leader. The log must be free.
    fn take_group(&self, mut queue: MutexGuard<'_, Queue>) -> Group {
        let mut disk = queue.disk.take().expect("the log is free");
        mem::swap(&mut disk.records, &mut queue.records);
        // Reading the clock would slow a write that isn't synced, so it is timed from the first look.
        queue.write_began = self.syncs.then(|| self.runtime.now());
        self.busy.store(true, Ordering::Relaxed);
        Group { disk, end: queue.end, trim: queue.trim.take(), is_last: queue.closing }
    }

    /// Writes a group, frees the log, and wakes the waiters that were served and then the next leader.
    fn write(&self, mut group: Group) {
        let written = catch_unwind(AssertUnwindSafe(|| group.write(self.syncs)))
            .unwrap_or_else(|_| Err(StorageError::io("write the log", "the storage panicked")));
        let Group { mut disk, end, is_last, .. } = group;
        let spare = disk.records.drain(..).find(|record| record.capacity() <= 2 * FULL_RECORD);
        // The storage is released before anyone is told that the log has stopped.
        let disk = Some(disk).filter(|_| written.is_ok() && !is_last);
        if let Err(error) = &written {
            tracing::error!(%error, "the store's log has failed, and takes no more commits");
            self.runtime.fail(Failure::Storage(error.clone()));
        }

        let mut queue = self.queue.lock();
        if written.is_ok() {
            self.durable.store(end, Ordering::Release);
        }
        if let Some(began) = queue.write_began.take().filter(|_| self.syncs) {
            let blocked = queue.waiters.values().filter(|(caller, _)| *caller == Caller::Blocking).count();
            queue.gathering.after_sync(blocked, began..self.runtime.now());
        }
        self.busy.store(false, Ordering::Relaxed);
        if disk.is_none() || queue.stop.is_some() {
            return self.stop(queue, written.map_or_else(Error::from, |()| Error::Closed));
        }
        queue.disk = disk;
        if let Some(mut spare) = spare.filter(|_| queue.spare.capacity() == 0) {
            spare.clear();
            queue.spare = spare;
        }
        let served: Vec<_> = queue.waiters.extract_if(.., |waiter, _| waiter.position <= end).collect();
        let blocked = queue.waiters.extract_if(.., |_, (caller, _)| *caller == Caller::Blocking).next();
        let next = match blocked {
            Some((_, (_, waker))) => Some(waker),
            None if queue.wanted > end || queue.closing => queue.task.take(),
            None => None,
        };
        drop(queue);
        // The next leader is woken last, so that those just served can join its group.
        served.into_iter().map(|(_, (_, waker))| waker).chain(next).for_each(wake);
    }

    /// Takes no more writes, and tells every waiter why.
    fn stop(&self, mut queue: MutexGuard<'_, Queue>, why: Error) {
        queue.stop.get_or_insert(why);
        self.stopped.store(true, Ordering::Release);
        let (disk, waiters, task) = (queue.disk.take(), mem::take(&mut queue.waiters), queue.task.take());
        drop(queue);
        drop(disk);
        waiters.into_values().map(|(_, waker)| waker).chain(task).for_each(wake);
    }

    /// The log's task, which leads for callers who can't. If it is dropped, as in a simulated crash, the log
    /// stops with nothing more written.
    pub(crate) fn task(self: Arc<Self>) -> impl Future<Output = ()> + Send {
        struct StopOnDrop(Arc<Wal>);

        impl Drop for StopOnDrop {
            fn drop(&mut self) {
                self.0.stop(self.0.queue.lock(), Error::Closed);
            }
        }

        let guard = StopOnDrop(self);
        async move {
            let wal = &guard.0;
            while let Some(group) = poll_fn(|cx| wal.poll_group(cx)).await {
                wal.runtime.disk().await;
                wal.write(group);
            }
        }
    }

    /// Gives the next group that the log's task has to write, or `None` once the log has stopped.
    fn poll_group(&self, cx: &Context<'_>) -> Poll<Option<Group>> {
        let mut queue = self.queue.lock();
        if queue.stop.is_some() {
            Poll::Ready(None)
        } else if queue.disk.is_some() && (queue.closing || !self.is_durable(queue.wanted)) {
            Poll::Ready(Some(self.take_group(queue)))
        } else {
            queue.task = Some(cx.waker().clone());
            Poll::Pending
        }
    }

    /// Has what is queued written and synced, and the storage released. It doesn't wait for that.
    pub(crate) fn begin_close(&self) {
        let mut queue = self.queue.lock();
        queue.closing = true;
        let task = queue.task.take();
        drop(queue);
        task.into_iter().for_each(wake);
    }

    /// [Closes](Self::begin_close) the log and waits for that. It fails if the log has failed.
    pub(crate) async fn close(&self, caller: Caller) -> Result<(), Error> {
        self.queue.lock().closing = true;
        // No group reaches this position, so the wait ends when the log stops.
        let mut waiter = Waiter::new(Position::MAX);
        match poll_fn(|cx| self.poll(cx, &mut waiter, caller)).await {
            Err(Error::Closed) => Ok(()),
            stopped => stopped,
        }
    }
}
