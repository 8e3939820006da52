//! What a guard stands on: a token and a lease.

use std::collections::BTreeSet;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use entente_core::internal::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use entente_core::runtime::Handle;
use entente_core::wait::{After, Watch, Watcher, block_on};
use entente_core::{FencingToken, Time};
use entente_mutex_algos::locks::Ticket;

/// One unbroken stretch of a node's lease. Once it has ended it is never extended.
pub(crate) struct Lease {
    clock: Handle,
    until: AtomicU64,
    ended: Arc<Watch<Ended>>,
    /// Whether any hold is in `ended`, so that checking a guard takes no mutex while none is.
    has_revoked: AtomicBool,
}

/// Which of the holds under a lease are over.
#[derive(Default)]
struct Ended {
    all: bool,
    /// Those that were revoked, until their guards are dropped.
    revoked: BTreeSet<Ticket>,
}

impl Ended {
    fn covers(&self, ticket: Ticket) -> bool {
        self.all || self.revoked.contains(&ticket)
    }
}

impl Lease {
    pub(crate) fn new(clock: Handle, until: Time) -> Arc<Self> {
        let (until, ended) = (AtomicU64::new(until.as_nanos()), Arc::new(Watch::new(Ended::default())));
        Arc::new(Self { clock, until, ended, has_revoked: AtomicBool::new(false) })
    }

    #[inline]
    pub(crate) fn until(&self) -> Time {
        Time::from_nanos(self.until.load(Ordering::Acquire))
    }

    /// The time, unless the lease has run out. The clock is read last, so a pause in between can't hide that.
    #[inline]
    pub(super) fn check(&self) -> Option<Time> {
        let until = self.until();
        Some(self.clock.now()).filter(|now| *now < until)
    }

    pub(crate) fn extend(&self, until: Time) {
        self.until.store(until.as_nanos(), Ordering::Release);
    }

    pub(crate) fn end(&self, after: &mut After) {
        self.until.store(0, Ordering::Release);
        self.ended.update(after, |ended| ended.all = true);
    }

    /// Ends one hold, while the others go on.
    pub(crate) fn revoke(&self, ticket: Ticket, after: &mut After) {
        self.has_revoked.store(true, Ordering::SeqCst);
        self.ended.update(after, |ended| ended.revoked.insert(ticket));
    }

    /// Forgets that a hold was revoked, if it was, since its guard is gone or knows by itself that it has ended.
    #[inline]
    pub(crate) fn forget(&self, ticket: Ticket, after: &mut After) {
        if self.is_revoked(ticket) {
            let any = self.ended.update(after, |it| it.revoked.remove(&ticket) && !it.revoked.is_empty());
            self.has_revoked.store(any, Ordering::SeqCst);
        }
    }

    #[inline]
    fn is_revoked(&self, ticket: Ticket) -> bool {
        self.has_revoked.load(Ordering::SeqCst) && self.ended.read(|ended| ended.revoked.contains(&ticket))
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.until()).finish()
    }
}

/// A token, and the lease that it stands on.
pub(crate) struct Grant {
    pub(super) token: FencingToken,
    lease: Arc<Lease>,
    ticket: Ticket,
    /// Keeps a guard invalid once a check has found it so, since a renewal may be stored just after that check.
    seen_lost: AtomicBool,
    /// Is set when this guard ends while the lease goes on. The first call of `lost` makes it, since most
    /// guards never need it.
    ended: OnceLock<Arc<Watch<bool>>>,
}

impl Grant {
    #[inline]
    pub(crate) fn new(token: FencingToken, lease: Arc<Lease>, ticket: Ticket) -> Self {
        Self { token, lease, ticket, seen_lost: AtomicBool::new(false), ended: OnceLock::new() }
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
        Lost {
            own: Watcher::new(own.clone()),
            lease: Watcher::new(self.lease.ended.clone()),
            ticket: self.ticket,
        }
    }

    pub(super) fn remaining(&self) -> Duration {
        // The clock is read last, so a pause in between can only shorten the answer.
        let until = self.lease.until();
        let remaining = until - self.lease.clock.now();
        if remaining.is_zero() || self.lease.is_revoked(self.ticket) {
            self.seen_lost.store(true, Ordering::Relaxed);
            self.announce_end();
        }
        if self.seen_lost.load(Ordering::SeqCst) { Duration::ZERO } else { remaining }
    }
}

/// A future that is ready once a [`Guard`](crate::Guard) has been lost or released, or a
/// [`Leadership`](crate::Leadership) has ended.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Lost {
    own: Watcher<bool>,
    lease: Watcher<Ended>,
    ticket: Ticket,
}

impl Lost {
    /// Blocks until then.
    pub fn wait(self) {
        block_on(self);
    }
}

impl Future for Lost {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // A revoked hold is forgotten only after its guard's own end is set, so that is looked at last.
        match self.lease.poll(cx, |ended| ended.covers(self.ticket).then_some(())) {
            Poll::Pending => self.own.poll(cx, |ended| ended.then_some(())),
            over => over,
        }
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
