//! Asking for a lock, and waiting for it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use entente_core::internal::measure::Stopwatch;
use entente_core::wait::Answer;
use entente_election::views::Request as ViewRequest;
use entente_mutex_algos::locks::{ALGORITHM_SETTING, Acquire, Failure, Request, Ticket};
use entente_mutex_algos::{Mode, Name, NameError};
use parking_lot::Mutex;

use super::detector::{self, Profile};
use super::grant::Grant;
use super::guard::Guard;
use super::host::{Outcome, Refusal};
use super::kind::LockKind;
use crate::error::Error;
use crate::node::Node;
use crate::node::host::Stack;

/// An owner's age, priority and label, which decide whether it is the victim of a deadlock.
pub(super) type SharedProfile = Arc<Mutex<Profile>>;

const WAITS: &str = "entente_lock_wait_seconds";

/// Locks.
impl Node {
    /// Blocks until this call holds the lock called `name`, through any faults, for as long as it takes.
    ///
    /// A name is any text of 1 to 1,024 bytes. Locks aren't re-entrant: to be told of asking twice,
    /// and of deadlocks, use an [`owner`](Self::owner).
    #[inline]
    pub fn lock(&self, name: &str) -> Result<Guard, Error> {
        let name = match Name::in_space(LockKind::Lock as u8, name) {
            Ok(name) => name,
            invalid => return LockRequest::of(self, invalid).wait(),
        };
        let stopwatch = Stopwatch::start();
        match self.borrow(&name) {
            Some((grant, ticket)) => {
                stopwatch.record_as(WAITS, "granted");
                Ok(Guard::new(grant, self.clone(), name, ticket))
            }
            None => LockRequest::of(self, Ok(name)).wait(),
        }
    }

    /// Takes a lock that is lent to this node's callers, if it is free and the lease holds.
    #[inline(always)]
    fn borrow(&self, name: &Name) -> Option<(Grant, Ticket)> {
        let (ticket, token, lease) = self.parts().loans.take(name, |lease| lease.check())?;
        Some((Grant::new(token, lease, ticket), ticket))
    }

    /// Takes the lock unless it is [busy](LockRequest::unless_busy).
    pub fn try_lock(&self, name: &str) -> Result<Guard, Error> {
        self.request(name).unless_busy().wait()
    }

    /// Like [`lock`](Self::lock), but gives up after a [`timeout`](LockRequest::timeout) with an error that says why.
    pub fn lock_timeout(&self, name: &str, timeout: Duration) -> Result<Guard, Error> {
        self.request(name).timeout(timeout).wait()
    }

    /// [`lock`](Self::lock) as a future.
    pub fn lock_async(&self, name: &str) -> Acquiring {
        self.request(name).into_future()
    }

    /// [`try_lock`](Self::try_lock) as a future.
    pub fn try_lock_async(&self, name: &str) -> Acquiring {
        self.request(name).unless_busy().into_future()
    }

    /// [`lock_timeout`](Self::lock_timeout) as a future. It needs no timer from the executor.
    pub fn lock_timeout_async(&self, name: &str, timeout: Duration) -> Acquiring {
        self.request(name).timeout(timeout).into_future()
    }

    /// A request for a lock, to give options to: shared, a priority, a timeout, an owner.
    #[inline]
    pub fn request(&self, name: &str) -> LockRequest {
        LockRequest::new(self, LockKind::Lock, name)
    }
}

/// A request for a lock, with its options. Finish it with [`wait`](Self::wait) or `.await`.
///
/// ```
/// # use std::time::Duration;
/// # let cluster = entente::Node::local_cluster(1)?;
/// # let node = &cluster[0];
/// let reading = node.request("catalogue").shared().timeout(Duration::from_secs(30)).wait()?;
/// let also_reading = node.request("catalogue").shared().unless_busy().wait()?;
/// # Ok::<(), entente::Error>(())
/// ```
#[must_use = "a request does nothing until it is waited for or awaited"]
pub struct LockRequest {
    pub(super) node: Node,
    pub(crate) acquire: Result<Acquire, Error>,
    pub(super) profile: Option<SharedProfile>,
}

impl LockRequest {
    #[inline]
    pub(crate) fn new(node: &Node, kind: LockKind, name: &str) -> Self {
        Self::of(node, Name::in_space(kind as u8, name))
    }

    #[inline]
    pub(super) fn of(node: &Node, name: Result<Name, NameError>) -> Self {
        let acquire = name.map(|name| Acquire::new(name, Ticket(0)));
        Self { node: node.clone(), acquire: acquire.map_err(Error::from), profile: None }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Acquire)) -> Self {
        if let Ok(acquire) = &mut self.acquire {
            change(acquire);
        }
        self
    }

    pub(crate) fn refuse(self, why: String) -> Self {
        Self { acquire: Err(Error::Invalid(why)), ..self }
    }

    /// Holds the lock beside other shared holders, and apart from any exclusive one. Nobody overtakes
    /// a writer whose turn it is. It needs the centralized algorithm, and does nothing to a request
    /// for a semaphore's permits.
    pub fn shared(self) -> Self {
        self.with(|it| {
            if it.name.space() == LockKind::Lock as u8 {
                it.mode = Mode::SHARED;
            }
        })
    }

    /// Gives up after this long, with [`Error::Timeout`] if another holds the lock or waits for it.
    ///
    /// A free lock is granted however short the timeout is, so the call may take a round trip longer.
    /// If the leader or the holder is silent it takes up to a second longer, and fails with [`Error::NoLeader`] or
    /// [`Error::NoMajority`].
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|it| it.timeout = Some(timeout))
    }

    /// Fails with [`Error::Busy`] if another holds the lock or waits for it.
    ///
    /// Finding that out takes a round trip, and a working cluster: unless a
    /// [`timeout`](Self::timeout) is set, it waits up to three leases for one.
    pub fn unless_busy(self) -> Self {
        let timeout = 3 * self.node.longest_lease();
        self.with(|it| (it.unless_busy, it.timeout) = (true, it.timeout.or(Some(timeout))))
    }

    /// Goes ahead of other nodes' requests of lower priority, if the algorithm orders by priority. The
    /// default is 0. Waiters at one node are always served in their order of arrival.
    pub fn priority(self, priority: u8) -> Self {
        self.with(|it| it.priority = priority)
    }

    /// Blocks until the lock is granted or the request fails.
    pub fn wait(self) -> Result<Guard, Error> {
        let mut acquiring = Acquiring(State::Done, Stopwatch::start());
        if let Poll::Ready(result) = acquiring.ask(self, true) {
            return acquiring.record(result);
        }
        let State::Waiting(node, ..) = &acquiring.0 else { unreachable!("it has just begun to wait") };
        let node = node.clone();
        let result = node.runner().block_on(acquiring);
        node.drop_without_waiting();
        result
    }
}

impl IntoFuture for LockRequest {
    type Output = Result<Guard, Error>;
    type IntoFuture = Acquiring;

    #[inline]
    fn into_future(self) -> Acquiring {
        Acquiring(State::New(self), Stopwatch::start())
    }
}

/// A future of a [`Guard`].
///
/// It joins the queue when it is first polled. Dropping it at any point leaves the queue, and passes
/// the lock on if it had been granted.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Acquiring(State, Stopwatch);

enum State {
    New(LockRequest),
    Waiting(Node, Name, Ticket, Option<SharedProfile>, Answer<Outcome>),
    Done,
}

/// Where an [`Acquiring`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// It hasn't been polled yet.
    NotAsked,
    /// It is queued in a working cluster.
    Queued,
    /// The leader is gone or was never there, or the same of a member that the algorithm needs, or this client
    /// has no session yet. It is asked for again as soon as that is mended.
    NoLeader,
    /// Its outcome is there, or has been taken.
    Over,
}

impl Acquiring {
    /// Where it stands.
    pub fn progress(&self) -> Progress {
        match &self.0 {
            State::New(_) => Progress::NotAsked,
            State::Waiting(node, _, ticket, ..) => node.runner().turn(|turn| {
                let stack = turn.protocol();
                match stack.is_whole(node.id()) && stack.service().is_running() {
                    _ if !turn.host().locks.waiting.contains(ticket) => Progress::Over,
                    true => Progress::Queued,
                    false => Progress::NoLeader,
                }
            }),
            State::Done => Progress::Over,
        }
    }

    /// Makes the request. A lock that is cached here is granted at once. If it has to wait and the caller `blocks`,
    /// the request is left for [`Runner::block_on`](entente_core::Runner::block_on) to send.
    #[inline]
    fn ask(&mut self, request: LockRequest, blocks: bool) -> Poll<Result<Guard, Error>> {
        let LockRequest { node, acquire, profile } = request;
        let mut acquire = acquire?;
        let name = acquire.name.clone();
        let is_plain = acquire.mode.is_exclusive() && acquire.owner.is_none() && acquire.announce.is_none();
        if let Some((grant, ticket)) = is_plain.then(|| node.borrow(&name)).flatten() {
            return Poll::Ready(Ok(Guard::new(grant, node, name, ticket)));
        }
        let snapshot = profile.as_ref().map(|profile| Box::new(profile.lock().clone()));
        let (ticket, answer) = node.runner().turn(|turn| {
            let ticket = turn.host().locks.new_ticket();
            // The protocol of a node that is stopping still runs, and would queue the request for ever.
            if turn.host().stopped.is_some() {
                return (ticket, Ok(None));
            }
            acquire.ticket = ticket;
            turn.host().locks.at_once = None;
            turn.request(ViewRequest::Service(match snapshot {
                Some(profile) => detector::Request::Owned(acquire, profile),
                None => detector::Request::Locks(Request::Acquire(acquire)),
            }));
            let at_once = turn.host().locks.at_once.take();
            if at_once.is_some() {
                return (ticket, Ok(at_once));
            }
            if blocks {
                turn.send_when_blocked();
            }
            let (host, after) = turn.host_and_after();
            (ticket, Err(host.locks.waiting.insert(ticket, after)))
        });
        match answer {
            Ok(outcome) => Poll::Ready(finish(node, name, ticket, outcome)),
            Err(answer) => {
                self.0 = State::Waiting(node, name, ticket, profile, answer);
                Poll::Pending
            }
        }
    }
}

#[inline]
fn finish(node: Node, name: Name, ticket: Ticket, outcome: Option<Outcome>) -> Result<Guard, Error> {
    match outcome {
        Some(Ok(grant)) => Ok(Guard::new(grant, node, name, ticket)),
        Some(Err(Refusal::Failed(failure))) => Err(explain(&node, name.to_string(), failure)),
        Some(Err(Refusal::Deadlock(cycle))) => Err(Error::Deadlock(cycle)),
        None => Err(node.why_stopped().unwrap_or(Error::ShutDown)),
    }
}

#[cold]
fn explain(node: &Node, name: String, failure: Failure) -> Error {
    node.runner().turn(|turn| refusal(turn.protocol(), name, failure)).unwrap_or_else(|| node.why_no_view())
}

/// The error for a failure, unless that came of the cluster not answering.
pub(super) fn refusal(stack: &Stack, name: String, failure: Failure) -> Option<Error> {
    Some(match failure {
        Failure::Busy => Error::Busy { name },
        Failure::TimedOut => Error::Timeout { name },
        Failure::AlreadyHeld => Error::AlreadyHeld { name },
        Failure::TooManyWaiters => Error::TooManyWaiters { name },
        Failure::SessionFull => Error::SessionFull { name },
        Failure::TooManyClients => Error::TooManyClients,
        Failure::Unsupported => {
            Error::Unsupported { algorithm: stack.settings().named().get(ALGORITHM_SETTING)?.into() }
        }
        _ => return None,
    })
}

impl Future for Acquiring {
    type Output = Result<Guard, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.advance(cx));
        Poll::Ready(self.record(result))
    }
}

impl Acquiring {
    #[inline]
    fn record(&self, result: Result<Guard, Error>) -> Result<Guard, Error> {
        self.1.record_as(WAITS, result.as_ref().map_or_else(Error::label, |_| "granted"));
        result
    }

    #[inline]
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<Guard, Error>> {
        match std::mem::replace(&mut self.0, State::Done) {
            State::New(request) => {
                if let ready @ Poll::Ready(_) = self.ask(request, false) {
                    return ready;
                }
            }
            waiting => self.0 = waiting,
        }
        let State::Waiting(.., answer) = &mut self.0 else {
            panic!("`Acquiring` was polled after it was ready")
        };
        let outcome = ready!(Pin::new(answer).poll(cx));
        let State::Waiting(node, name, ticket, profile, _) = std::mem::replace(&mut self.0, State::Done)
        else {
            unreachable!("it was waiting just now")
        };
        node.runner().resumed();
        if let (Some(Err(Refusal::Deadlock(_))), Some(profile)) = (&outcome, profile) {
            let aborts = &mut profile.lock().standing.aborts;
            *aborts = aborts.saturating_add(1);
        }
        Poll::Ready(finish(node, name, ticket, outcome))
    }
}

impl Drop for Acquiring {
    #[inline]
    fn drop(&mut self) {
        if let State::Waiting(node, name, ticket, _, answer) = std::mem::replace(&mut self.0, State::Done) {
            // First, so that dropping the reply has nobody to wake.
            drop(answer);
            node.end_ticket(name, ticket);
            node.drop_without_waiting();
        }
    }
}

impl fmt::Debug for LockRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockRequest").field(&self.acquire).finish()
    }
}

impl fmt::Debug for Acquiring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquiring").finish_non_exhaustive()
    }
}
