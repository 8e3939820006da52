//! Who holds and waits.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::claim::{Asking, Claim};
use crate::{Acquire, Discipline, Standing};

/// Gives out ids, and is the clock by which owners are born. Taking a lock only reads it.
static COUNTER: AtomicU64 = AtomicU64::new(0);

/// Something with a name to show, which is told from others of that name by a number.
pub(super) struct Named<T>(Arc<(u64, String, T)>);

impl<T> Named<T> {
    pub(super) fn new(name: String, rest: impl FnOnce(u64) -> T) -> Self {
        let id = COUNTER.fetch_add(1, Relaxed);
        Self(Arc::new((id, name, rest(id))))
    }
}

impl<T> Clone for Named<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> PartialEq for Named<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl<T> Eq for Named<T> {}

impl<T> PartialOrd for Named<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Named<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.0.cmp(&other.0.0)
    }
}

impl<T> Hash for Named<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.0.hash(state);
    }
}

impl<T> fmt::Display for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.1.fmt(f)
    }
}

impl<T> fmt::Debug for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.1.fmt(f)
    }
}

/// The name of a lock.
pub(super) type Name = Named<()>;

/// One job that holds locks and waits for them, on whatever thread or task it runs.
///
/// It is taken to release nothing while it waits, so tasks that run independently need an owner each.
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
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) standing: Standing,
    pub(super) discipline: Discipline<Name>,
    /// It has been aborted, so what it begins next is the same job again.
    retrying: bool,
}

impl Owner {
    /// A new owner, younger than all before it, that reports call `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self::make(name.into(), false)
    }

    /// An owner that is refused whenever it asks while it holds something. It may still take several
    /// locks at once.
    pub fn one_at_a_time(name: impl Into<String>) -> Self {
        Self::make(name.into(), true)
    }

    /// Asks for a lock, or for all of a tuple or `Vec` of them at once: see [`Claim`].
    #[track_caller]
    pub fn lock<'a, C: Claim + Send + 'a>(&self, claim: C) -> Acquire<'a, C::Guard> {
        Acquire::new(Asking::new(self.clone(), claim, Location::caller()))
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
            state: Mutex::new(State { standing: Standing::new(born), discipline, retrying: false }),
        }))
    }

    /// The calling thread. It begins a new job whenever it asks while it holds nothing, unless it was
    /// aborted in the last.
    pub(super) fn thread() -> Self {
        fn fresh() -> Owner {
            let thread = std::thread::current();
            Owner::new(thread.name().map_or_else(|| format!("{:?}", thread.id()), str::to_owned))
        }
        thread_local!(static OWNER: Owner = fresh());
        let known = OWNER.try_with(|owner| {
            if Arc::strong_count(&owner.0.0) == 1 {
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
        // Jobs that begin from now on are younger.
        COUNTER.fetch_add(1, Relaxed);
        let mut state = self.state();
        state.standing.aborts = state.standing.aborts.saturating_add(1);
        state.retrying = true;
    }

    pub(super) fn takes_one_at_a_time(&self) -> bool {
        self.0.0.2.one_at_a_time
    }

    pub(super) fn state(&self) -> parking_lot::MutexGuard<'_, State> {
        self.0.0.2.state.lock()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
