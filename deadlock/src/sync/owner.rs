//! The jobs that hold locks and wait for them.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::name::{COUNTER, Name, Named};
use crate::{Discipline, Standing};

/// One job that holds locks and waits for them, on whatever thread or task it runs.
///
/// Detection assumes that it releases nothing while it waits, so independent tasks need an owner each.
/// Make one for each job and keep it across retries: it then keeps its age and its count of aborts,
/// which is what stops it from being the victim for ever. A clone is the same owner.
///
/// ```
/// use entente_deadlock::sync::{Mutex, Owner, RwLock};
///
/// let (prices, till) = (RwLock::new("prices", 3), Mutex::new("till", 0));
/// let sale = async {
///     let owner = Owner::new("sale 17");
///     let (price, mut till) = owner.lock((prices.shared(), &till)).await?;
///     *till += *price;
///     Ok::<(), entente_deadlock::Error>(())
/// };
/// # entente_core::wait::block_on(sale).unwrap();
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner(Named<Profile>);

struct Profile {
    one_at_a_time: bool,
    state: Mutex<OwnerState>,
}

pub(super) struct OwnerState {
    pub(super) standing: Standing,
    pub(super) discipline: Discipline<Name>,
    /// Whether its last request was aborted. A thread's next request is then a retry, and keeps its age.
    retrying: bool,
}

impl Owner {
    /// A new owner, which is younger than all before it. Deadlock reports show it as `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self::make(name.into(), false)
    }

    /// An owner that is refused whenever it asks while it holds something. It may still take several
    /// locks at once.
    pub fn one_at_a_time(name: impl Into<String>) -> Self {
        Self::make(name.into(), true)
    }

    /// Sets what [`Victim::LowestPriority`](crate::Victim::LowestPriority) compares. It starts at zero.
    pub fn set_priority(&self, priority: i32) {
        self.state().standing.priority = priority;
    }

    /// Sets what [`Victim::LeastWork`](crate::Victim::LeastWork) compares. It starts at zero.
    pub fn set_work(&self, work: u64) {
        self.state().standing.work = work;
    }

    fn make(name: String, one_at_a_time: bool) -> Self {
        let discipline = if one_at_a_time { Discipline::one_at_a_time() } else { Discipline::new() };
        Self(Named::new(name, |born| Profile {
            one_at_a_time,
            state: Mutex::new(OwnerState { standing: Standing::new(born), discipline, retrying: false }),
        }))
    }

    /// The owner that stands for the calling thread. A request that it makes while it holds nothing counts as
    /// a new job, with a new age, unless its last job was aborted.
    pub(super) fn thread() -> Self {
        fn fresh() -> Owner {
            let thread = std::thread::current();
            Owner::new(thread.name().map_or_else(|| format!("{:?}", thread.id()), str::to_owned))
        }
        thread_local!(static OWNER: Owner = fresh());
        let known = OWNER.try_with(|owner| {
            // Every guard and every request has a clone of its owner.
            if !owner.0.has_clones() {
                let mut state = owner.state();
                if !std::mem::take(&mut state.retrying) {
                    state.standing = Standing::new(COUNTER.load(Relaxed));
                }
            }
            owner.clone()
        });
        // Another thread-local's destructor may take a lock after ours has gone.
        known.unwrap_or_else(|_| fresh())
    }

    pub(super) fn note_abort(&self) {
        // Advance the clock, so that jobs that begin from now on are younger than this one.
        COUNTER.fetch_add(1, Relaxed);
        let mut state = self.state();
        state.standing.aborts = state.standing.aborts.saturating_add(1);
        state.retrying = true;
    }

    pub(super) fn takes_one_at_a_time(&self) -> bool {
        self.0.value().one_at_a_time
    }

    pub(super) fn state(&self) -> parking_lot::MutexGuard<'_, OwnerState> {
        self.0.value().state.lock()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
