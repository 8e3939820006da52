//! The transactions that a thread is inside of.
//!
//! An outer transaction can't end while its thread waits in an inner one. No lock table sees that wait, so if the
//! inner also waits for the outer, both would hang. An inner transaction that has to wait therefore asks this
//! module what encloses it, and its store looks for the cycle.
//!
//! | The outer transaction | Encloses | From |
//! |---|---|---|
//! | Runs in `transact` or `read` | Every call that its closure makes | The start |
//! | Was begun by hand, and last used on this thread | This thread's blocking calls | [`GRACE`] into the wait, since it may have been sent to another thread |

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::Context;
use std::time::Duration;

use entente_core::internal::sync::thread_local;
use entente_core::runtime::{Handle, Sleep};
use entente_core::wait::block_on;
use entente_deadlock::{Deadlock, Wait};

use crate::{Conflict, Error, TransactionId};

/// How long a transaction that was begun by hand may lie unused before it counts as enclosing a call.
const GRACE: Duration = Duration::from_secs(2);
/// The pause before each look for a cycle. It doubles from the first to the longest.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(256));

/// What an outer transaction waits for, in the report of a deadlock.
pub(crate) const INNER: &str = "a transaction that was begun inside it, and not with `nested`";

/// A transaction whose closure is running, with the ages under which it may have made reservations.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    pub(crate) id: TransactionId,
    pub(crate) ages: [Option<TransactionId>; 2],
}

#[derive(Default)]
struct Thread {
    /// The transactions whose closures are running, outermost first.
    closures: RefCell<Vec<Running>>,
    /// The transactions that were begun here by hand. Some may have ended.
    by_hand: RefCell<Vec<Weak<(TransactionId, AtomicUsize)>>>,
    /// Whether a transaction's blocking method is running.
    is_blocking: Cell<bool>,
}

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no `const` block")]
    static THREAD: Thread = Thread::default();
}

/// A thread that is being torn down is inside of nothing.
#[inline]
fn with_thread<T: Default>(work: impl FnOnce(&Thread) -> T) -> T {
    THREAD.try_with(work).unwrap_or_default()
}

impl Thread {
    /// A number that no other living thread has.
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// Puts the thread back as it was, after a panic too.
struct Scope {
    was_blocking: bool,
    is_closure: bool,
}

impl Scope {
    #[inline]
    fn enter(is_blocking: bool, closure: Option<Running>) -> Self {
        let was_blocking = with_thread(|thread| {
            closure.into_iter().for_each(|it| thread.closures.borrow_mut().push(it));
            thread.is_blocking.replace(is_blocking)
        });
        Self { was_blocking, is_closure: closure.is_some() }
    }
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        with_thread(|thread| {
            thread.is_blocking.set(self.was_blocking);
            self.is_closure.then(|| thread.closures.borrow_mut().pop());
        });
    }
}

/// Runs one call of a transaction to its end, on this thread.
#[inline]
pub fn blocking<F: Future>(call: F) -> F::Output {
    let _scope = Scope::enter(true, None);
    block_on(call)
}

/// Runs the closure of a transaction.
#[inline]
pub(crate) async fn within<F: Future>(running: Running, closure: F) -> F::Output {
    let mut closure = pin!(closure);
    poll_fn(|cx| {
        let _scope = Scope::enter(false, Some(running));
        closure.as_mut().poll(cx)
    })
    .await
}

/// The transactions, other than `me`, whose closures this call is made from.
pub fn enclosing_closures(me: TransactionId) -> Vec<TransactionId> {
    with_thread(|thread| thread.closures.borrow().iter().map(|it| it.id).filter(|id| *id != me).collect())
}

/// Whether a transaction that begins now may be inside another.
pub(crate) fn is_enclosed() -> bool {
    with_thread(|thread| !thread.closures.borrow().is_empty())
        || !held_by_hand(TransactionId::ZERO).is_empty()
}

/// The error that ends the retries of `inner`, if it gave way to the reservation of a transaction that encloses it. That one would
/// be in its way every time.
pub(crate) fn futile_retry(inner: TransactionId, conflict: &Conflict) -> Option<Error> {
    let Conflict::Reserved { key, by } = conflict else { return None };
    let is_it = |outer: &&Running| outer.id != inner && (outer.id == *by || outer.ages.contains(&Some(*by)));
    let outer = with_thread(|thread| thread.closures.borrow().iter().find(is_it).map(|outer| outer.id))?;
    deadlock_with(vec![Wait::new(inner.to_string(), key.clone())], outer)
}

/// The error for a path of waits from an inner transaction to `outer`.
pub(crate) fn deadlock_with(mut path: Vec<Wait<String, String>>, outer: TransactionId) -> Option<Error> {
    path.push(Wait::new(outer.to_string(), INNER.into()));
    Deadlock::new(path).map(Error::Deadlock)
}

/// Marks a transaction that was begun by hand, with the thread that used it last.
#[derive(Debug)]
pub(crate) struct ByHand(Arc<(TransactionId, AtomicUsize)>);

impl ByHand {
    pub(crate) fn new(id: TransactionId) -> Self {
        let mark = Arc::new((id, AtomicUsize::new(with_thread(Thread::id))));
        with_thread(|thread| {
            let mut marks = thread.by_hand.borrow_mut();
            if marks.len() == marks.capacity() {
                marks.retain(|mark| mark.strong_count() > 0);
                let room = marks.len();
                marks.reserve(room);
            }
            marks.push(Arc::downgrade(&mark));
        });
        Self(mark)
    }

    /// Notes that this thread is using the transaction.
    #[inline]
    pub(crate) fn touch(&self) {
        self.0.1.store(with_thread(Thread::id), Ordering::Relaxed);
    }
}

/// The transactions, other than `me`, that this thread began by hand and used last, if it is in a blocking call.
fn held_by_hand(me: TransactionId) -> Vec<TransactionId> {
    with_thread(|thread| {
        let marks = thread.by_hand.borrow();
        let open = marks.iter().take_while(|_| thread.is_blocking.get()).filter_map(Weak::upgrade);
        let here = open.filter(|mark| mark.0 != me && mark.1.load(Ordering::Relaxed) == thread.id());
        here.map(|mark| mark.0).collect()
    })
}

/// Says when one call that waits should look for a cycle through the transactions that enclose it.
#[derive(Debug, Default)]
pub(crate) struct NestingCheck {
    pause: Option<Sleep>,
    /// How long the call will have waited at the end of `pause`.
    waited: Duration,
}

impl NestingCheck {
    /// Call it whenever the call is left waiting. It gives the enclosing transactions if a look is due, and has
    /// the call polled again for the next. With none around it, it sets no timer.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        runtime: &Handle,
        me: TransactionId,
    ) -> Vec<TransactionId> {
        let (mut enclosing, by_hand) = (enclosing_closures(me), held_by_hand(me));
        let mut waited = None;
        while !(enclosing.is_empty() && by_hand.is_empty()) {
            let pause = self.pause.get_or_insert_with(|| {
                let span = self.waited.clamp(PAUSES.0, PAUSES.1);
                self.waited += span;
                runtime.sleep(span)
            });
            if Pin::new(pause).poll(cx).is_pending() {
                break;
            }
            (self.pause, waited) = (None, Some(self.waited));
        }
        let Some(waited) = waited else { return Vec::new() };
        enclosing.extend(by_hand.into_iter().filter(|_| waited >= GRACE));
        enclosing
    }

    /// Call it when the call has ended.
    #[inline]
    pub(crate) fn stop(&mut self) {
        *self = Self::default();
    }
}
