//! What a guard stands on: a token and a lease.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use entente_core::internal::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use entente_core::runtime::Handle;
use entente_core::wait::{After, Watch, Watcher, block_on};
use entente_core::{FencingToken, Time};

/// One unbroken stretch of a node's lease. Once it has ended it is never extended.
pub(crate) struct Lease {
    clock: Handle,
    until: AtomicU64,
    ended: Arc<Watch<bool>>,
}

impl Lease {
    pub(crate) fn new(clock: Handle, until: Time) -> Arc<Self> {
        Arc::new(Self { clock, until: AtomicU64::new(until.as_nanos()), ended: Arc::new(Watch::new(false)) })
    }

    pub(crate) fn until(&self) -> Time {
        Time::from_nanos(self.until.load(Ordering::Acquire))
    }

    pub(crate) fn extend(&self, until: Time) {
        self.until.store(until.as_nanos(), Ordering::Release);
    }

    pub(crate) fn end(&self, after: &mut After) {
        self.until.store(0, Ordering::Release);
        self.ended.set(true, after);
    }
}

/// A token, and the lease that it stands on.
pub(crate) struct Grant {
    pub(super) token: FencingToken,
    lease: Arc<Lease>,
    /// Keeps a guard invalid once a check has found it so, since a renewal may be stored just after that check.
    seen_lost: AtomicBool,
    /// Is set when this guard ends while the lease goes on. The first call of `lost` makes it, since most
    /// guards never need it.
    ended: OnceLock<Arc<Watch<bool>>>,
}

impl Grant {
    pub(crate) fn new(token: FencingToken, lease: Arc<Lease>) -> Self {
        Self { token, lease, seen_lost: AtomicBool::new(false), ended: OnceLock::new() }
    }

    #[inline]
    pub(super) fn announce_end(&self) {
        if let Some(ended) = self.ended.get() {
            ended.set(true, &mut After::new());
        }
    }

    /// Ends it while its guard lives on.
    pub(super) fn end(&self) {
        self.seen_lost.store(true, Ordering::SeqCst);
        self.ended.get_or_init(|| Arc::new(Watch::new(false))).set(true, &mut After::new());
    }

    /// Its token as the fence called `name`, unless it is lost.
    pub(super) fn fence(&self, name: String) -> Result<(String, FencingToken), entente_txn::Error> {
        match self.remaining().is_zero() {
            true => Err(entente_txn::Error::Fenced { name, token: self.token }),
            false => Ok((name, self.token)),
        }
    }

    pub(super) fn lost(&self) -> Lost {
        let own = self.ended.get_or_init(|| Arc::new(Watch::new(false)));
        if self.remaining().is_zero() {
            self.announce_end();
        }
        Lost([own, &self.lease.ended].map(|ended| Watcher::new(ended.clone())))
    }

    pub(super) fn remaining(&self) -> Duration {
        // The clock is read last, so a pause in between can only shorten the answer.
        let until = self.lease.until();
        let remaining = until - self.lease.clock.now();
        if remaining.is_zero() {
            self.seen_lost.store(true, Ordering::Relaxed);
            self.announce_end();
        }
        if self.seen_lost.load(Ordering::SeqCst) { Duration::ZERO } else { remaining }
    }
}

/// A future that is ready once a [`Guard`](crate::Guard) has been lost or released, or a
/// [`Leadership`](crate::Leadership) has ended.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Lost([Watcher<bool>; 2]);

impl Lost {
    /// Blocks until then.
    pub fn wait(self) {
        block_on(self);
    }
}

impl Future for Lost {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let over = self.0.iter().any(|ended| ended.poll(cx, |ended| ended.then_some(())).is_ready());
        if over { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl fmt::Debug for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lost").finish_non_exhaustive()
    }
}

/// A future that is ready once another waits for a [`Guard`](crate::Guard)'s lock, or the guard is no longer held.
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Wanted(Watcher<bool>, Lost);

impl Wanted {
    pub(super) fn new(is_wanted: Arc<Watch<bool>>, lost: Lost) -> Self {
        Self(Watcher::new(is_wanted), lost)
    }

    /// Blocks until then.
    pub fn wait(self) {
        block_on(self);
    }
}

impl Future for Wanted {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match self.0.poll(cx, |is_wanted| is_wanted.then_some(())) {
            Poll::Pending => Pin::new(&mut self.1).poll(cx),
            wanted => wanted,
        }
    }
}
