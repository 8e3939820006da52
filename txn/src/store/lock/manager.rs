//! The lock table, shared between threads and tasks.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use entente_core::internal::sync::Mutex;
use entente_core::runtime::{Handle, Threads};
use entente_core::wait::{block_on, wake};
use entente_deadlock::{Policy, Standing};

use super::{DEFAULT_ESCALATION, LockTable, Mode, Resource};
use crate::Error;
use crate::kv::operations::OnDrop;
use crate::store::scheduler::{Signals, Slot, Slots};
use crate::store::timeout::Timeout;

/// Hands out [`Locker`]s, which lock against each other. Clones share the locks.
#[derive(Clone)]
pub struct LockManager(Arc<Mutex<Shared>>, Handle);

struct Shared {
    table: LockTable<u64>,
    lockers: Slots<LockerState>,
    born: u64,
}

#[derive(Default)]
struct LockerState {
    waker: Option<Waker>,
    aborted: Option<Error>,
}

impl LockManager {
    /// A manager that escalates when an owner has more than 4,096 locks.
    pub fn new(policy: Policy) -> Self {
        Self::with_escalation(policy, DEFAULT_ESCALATION)
    }

    /// A manager that escalates when an owner has more than `locks` locks.
    pub fn with_escalation(policy: Policy, locks: usize) -> Self {
        let state = Shared { table: LockTable::new(policy, locks), lockers: Slots::default(), born: 0 };
        Self(Arc::new(Mutex::new(state)), Handle::new(Threads::default()))
    }

    /// A new owner, younger than all before it.
    pub fn locker(&self) -> Locker {
        let mut state = self.0.lock();
        state.born += 1;
        let (slot, standing) = (state.lockers.insert(LockerState::default()), Standing::new(state.born));
        state.table.begin(slot, standing.born, standing);
        Locker { manager: self.clone(), slot, standing, timeout: Timeout::new(None) }
    }

    /// Runs `work` under the mutex. Then, outside the mutex, wakes the owners that were granted a lock or
    /// aborted.
    fn with<R>(&self, work: impl FnOnce(&mut Shared, &mut Signals) -> R) -> R {
        let (mut signals, mut state) = (Signals::default(), self.0.lock());
        let result = work(&mut state, &mut signals);
        for (victim, conflict) in signals.victims {
            state.lockers[victim].aborted = Some(conflict.into());
            signals.woken.push(victim);
        }
        let wakers: Vec<Waker> =
            signals.woken.iter().filter_map(|&slot| state.lockers[slot].waker.take()).collect();
        drop(state);
        wakers.into_iter().for_each(wake);
        result
    }
}

impl fmt::Debug for LockManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockManager").finish_non_exhaustive()
    }
}

/// One owner of locks. Dropping it releases them all.
///
/// A lock is never taken away. An owner that the policy aborts keeps what it holds, and gets an
/// [`Error::Conflict`] from each request until it is dropped or [restarted](Self::restart).
#[derive(Debug)]
pub struct Locker {
    manager: LockManager,
    slot: Slot,
    standing: Standing,
    timeout: Timeout,
}

impl Locker {
    /// Waits until `resource` is held in at least `mode`. Asking for more than is held upgrades.
    pub fn lock(&mut self, resource: &Resource, mode: Mode) -> Result<(), Error> {
        block_on(self.lock_async(resource, mode))
    }

    /// [`lock`](Self::lock) as a future. Dropping it gives up its place in the queue.
    pub async fn lock_async(&mut self, resource: &Resource, mode: Mode) -> Result<(), Error> {
        let waiting = OnDrop::new(self, |locker| {
            locker.timeout.stop();
            locker.manager.with(|state, signals| state.table.cancel(locker.slot, signals));
        });
        poll_fn(|cx| waiting.owner.poll_lock(cx, resource, mode)).await?;
        waiting.disarm();
        self.timeout.stop();
        Ok(())
    }

    fn poll_lock(
        &mut self,
        cx: &mut Context<'_>,
        resource: &Resource,
        mode: Mode,
    ) -> Poll<Result<(), Error>> {
        let (slot, waker) = (self.slot, cx.waker().clone());
        let (_replaced, granted) = self.manager.with(|state, signals| {
            if let Some(aborted) = &state.lockers[slot].aborted {
                return (Some(waker), Err(aborted.clone()));
            }
            let granted = state.table.acquire(slot, &resource.0, mode, signals);
            match signals.victims.iter().find(|(victim, _)| *victim == slot) {
                Some((_, conflict)) => (Some(waker), Err(conflict.clone().into())),
                None if matches!(granted, Ok(false)) => (state.lockers[slot].waker.replace(waker), granted),
                None => (Some(waker), granted),
            }
        });
        if granted? { Poll::Ready(Ok(())) } else { self.timeout.poll(cx, &self.manager.1).map(Err) }
    }

    /// Makes each wait fail with [`Error::TimedOut`] after this long. The owner keeps what it holds.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = Timeout::new(timeout);
    }

    /// Releases `resource` and all that is held below it. No lock can be taken after this.
    pub fn release(&mut self, resource: &Resource) {
        self.manager.with(|state, signals| state.table.release(self.slot, &resource.0, |_, _| true, signals));
    }

    /// Releases everything and starts again at the same age, so that an owner that keeps being aborted
    /// becomes the oldest, and then gets through.
    pub fn restart(&mut self) {
        self.standing.aborts = self.standing.aborts.saturating_add(1);
        self.manager.with(|state, signals| {
            state.table.finish(self.slot, signals);
            state.table.begin(self.slot, self.standing.born, self.standing);
            state.lockers[self.slot].aborted = None;
        });
    }

    /// The mode in which `resource` itself is held. A lock above it may cover it all the same.
    pub fn mode(&self, resource: &Resource) -> Option<Mode> {
        self.manager.0.lock().table.mode_of(self.slot, &resource.0)
    }
}

impl Drop for Locker {
    fn drop(&mut self) {
        let _locker = self.manager.with(|state, signals| {
            state.table.finish(self.slot, signals);
            state.lockers.remove(self.slot)
        });
    }
}
