//! The protocol's calls to outside participants. Each call is a task.
//!
//! A user's participant may block, and the pool of threads for that is bounded. A prepare may block on a lock
//! that only another transaction's commit will free, so prepares must never fill the pool. Each participant
//! therefore has one share of the threads for its votes, and another for its other calls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use entente_core::runtime::{Handle, TaskKind, Threads};
use parking_lot::Mutex;

use super::heuristic::Heuristic;
use super::message::{Failure, Reply};
use super::outcome::{Outcome, Site};
use super::participant::{Fault, Participant};
use super::protocol::{Call, Request, Returned};
use super::requester::Requester;
use super::tasks::{BoxedCall, catching, spawn};
use super::thread_limit::ThreadLimit;
use crate::{Conflict, Error, TransactionId, Vote};

/// The most bytes in a participant's name.
const MAX_NAME: usize = 64;
/// The most bytes in a participant's local id.
const MAX_LOCAL_ID: usize = 256;
/// A participant that has this many calls unanswered is asked for no more votes.
const MAX_CALLS: usize = 1 << 14;
/// The threads that all participants' votes may occupy, and those for their other calls. The rest of the pool
/// is left for the store's constraints and long scans.
const VOTE_THREADS: usize = Threads::MAX_BLOCKING / 2;
const OTHER_THREADS: usize = Threads::MAX_BLOCKING * 3 / 8;

/// A [`Participant`] of any type.
pub(super) trait AnyParticipant: Send + Sync {
    fn name(&self) -> &str;
    fn commits_alone(&self) -> bool;
    fn serve<'a>(&'a self, call: &'a Call) -> BoxedCall<'a, Returned>;
}

impl<P: Participant> AnyParticipant for P {
    fn name(&self) -> &str {
        Participant::name(self)
    }

    fn commits_alone(&self) -> bool {
        Participant::commits_alone(self)
    }

    fn serve<'a>(&'a self, call: &'a Call) -> BoxedCall<'a, Returned> {
        Box::pin(async move {
            match *call {
                Call::Prepare(id) => match self.prepare(id).await? {
                    Vote::Prepared => prepared(id, self.local_id(id)),
                    Vote::ReadOnly => Ok(Returned::Reply(id, Reply::ReadOnly)),
                },
                Call::CommitAlone(id) => {
                    self.commit_alone(id).await.map(|()| Returned::Reply(id, Reply::Committed))
                }
                Call::Decide(id, true) => decided(id, true, self.commit(id).await),
                Call::Decide(id, false) => decided(id, false, self.abort(id).await),
                Call::CommitChecked(id, ref local_id) => {
                    decided(id, true, self.commit_checked(id, local_id).await)
                }
                Call::Recall(id) => Ok(Returned::Recalled(id, self.recall(id).await?)),
                Call::List => Ok(Returned::Listed(Some(self.prepared().await?))),
            }
        })
    }
}

fn prepared(id: TransactionId, local_id: Option<String>) -> Result<Returned, Fault> {
    match local_id {
        None => Ok(Returned::Reply(id, Reply::Prepared)),
        Some(local_id) if local_id.len() <= MAX_LOCAL_ID => Ok(Returned::Prepared(id, local_id)),
        Some(_) => Err(format!("its local id has more than {MAX_LOCAL_ID} bytes").into()),
    }
}

/// Reads the result of a commit or an abort. A [`Heuristic`] is an answer, and no reason to repeat the call.
fn decided(id: TransactionId, commit: bool, result: Result<(), Fault>) -> Result<Returned, Fault> {
    match result.err().map(|fault| fault.downcast::<Heuristic>()).transpose()? {
        Some(found) if *found != Heuristic::of(commit) => {
            Ok(Returned::Heuristic { id, commit, found: *found })
        }
        _ => Ok(Returned::Decided { id, commit, done: true }),
    }
}

/// What the protocol is told of a call that has failed.
fn failed(name: &str, call: &Call, fault: Fault) -> Returned {
    match *call {
        Call::Prepare(id) | Call::CommitAlone(id) => {
            let site = Site::Outside(name.to_owned());
            let reply = match fault.downcast::<Error>() {
                Ok(error) => Reply::of(site, *error),
                Err(fault) => Failure::at(site, &fault.to_string()).into(),
            };
            Returned::Reply(id, reply)
        }
        Call::Decide(id, commit) => Returned::Decided { id, commit, done: false },
        Call::CommitChecked(id, _) => Returned::Decided { id, commit: true, done: false },
        Call::Recall(id) => Returned::Recalled(id, Outcome::Unknown),
        Call::List => Returned::Listed(None),
    }
}

struct Registered {
    participant: Arc<dyn AnyParticipant>,
    /// Whether its calls may block, or never do.
    kind: TaskKind,
    vote_threads: ThreadLimit,
    other_threads: ThreadLimit,
    /// How many of its calls are unanswered.
    calls: AtomicUsize,
    /// Whether its last call failed, so that a lasting failure is traced once.
    failing: AtomicBool,
}

pub(super) struct OutsideCalls {
    participants: BTreeMap<String, Registered>,
    /// The work that participants were handed at a commit, and have had no call about yet. It isn't prepared,
    /// so no recovery would find it, and it has to be aborted if the protocol stops.
    sealed: Mutex<BTreeSet<(TransactionId, String)>>,
    /// How long a vote waits for a thread.
    timeout: Duration,
    requester: Requester,
    runtime: Handle,
}

impl OutsideCalls {
    /// Takes each participant with the kind of task that its calls need. It fails if a name won't do.
    pub(super) fn new(
        all: Vec<(Arc<dyn AnyParticipant>, TaskKind)>,
        timeout: Duration,
        requester: Requester,
        runtime: Handle,
    ) -> Result<Self, Error> {
        let sharers = all.iter().filter(|(_, kind)| *kind == TaskKind::Blocking).count().max(1);
        let mut participants = BTreeMap::new();
        for (participant, kind) in all {
            let name = participant.name().to_owned();
            if !(1..=MAX_NAME).contains(&name.len()) {
                return Err(Error::Invalid(format!(
                    "the participant {name:?} needs a name of 1 to {MAX_NAME} bytes"
                )));
            } else if participants.contains_key(&name) {
                return Err(Error::Invalid(format!("two participants are called {name:?}")));
            }
            let [vote_threads, other_threads] =
                [VOTE_THREADS, OTHER_THREADS].map(|all| ThreadLimit::new(all / sharers));
            let (calls, failing) = Default::default();
            participants
                .insert(name, Registered { participant, kind, vote_threads, other_threads, calls, failing });
        }
        Ok(Self { participants, sealed: Mutex::default(), timeout, requester, runtime })
    }

    /// Each participant's name, and whether it can commit in one phase.
    pub(super) fn names(&self) -> BTreeMap<String, bool> {
        self.participants.iter().map(|(name, it)| (name.clone(), it.participant.commits_alone())).collect()
    }

    pub(super) fn is_registered(&self, name: &str) -> bool {
        self.participants.contains_key(name)
    }

    /// Notes that a participant has been handed a transaction's work.
    pub(super) fn seal(&self, id: TransactionId, name: String) {
        self.sealed.lock().insert((id, name));
    }

    /// Aborts the sealed work that has had no call, since the protocol has stopped.
    pub(super) fn abort_sealed(self: &Arc<Self>) {
        let sealed = std::mem::take(&mut *self.sealed.lock());
        sealed.into_iter().for_each(|(id, name)| self.clone().call(name, Call::Decide(id, false)));
    }

    /// Starts a call, whose result goes to the protocol.
    pub(super) fn call(self: Arc<Self>, name: String, call: Call) {
        let kind = self.participants.get(&name).map_or(TaskKind::Quick, |it| it.kind.clone());
        spawn(&self.runtime.clone(), kind, async move {
            if !self.is_still_wanted(&name, &call) {
                return;
            }
            let served = self.serve(&name, &call).await;
            let refused = served.is_err();
            let returned = served.unwrap_or_else(|fault| failed(&name, &call, fault));
            let heard = self.requester.request([Request::Outside(name.clone(), returned)]);
            // A vote against is followed by an abort, which a protocol that has stopped won't order.
            if let (Call::Prepare(id), true, false) = (call, refused, heard) {
                self.call(name, Call::Decide(id, false));
            }
        });
    }

    /// A commit or an abort is always carried out. A vote is skipped if its work was aborted meanwhile, and
    /// a question is skipped if the protocol has stopped.
    fn is_still_wanted(&self, name: &str, call: &Call) -> bool {
        let unseal = |id| self.sealed.lock().remove(&(id, name.to_owned()));
        match *call {
            Call::Prepare(id) | Call::CommitAlone(id) => unseal(id),
            Call::Decide(id, _) | Call::CommitChecked(id, _) => {
                unseal(id);
                true
            }
            Call::Recall(_) | Call::List => self.requester.is_running(),
        }
    }

    async fn serve(&self, name: &str, call: &Call) -> Result<Returned, Fault> {
        let registered = self.participants.get(name).ok_or("it isn't registered")?;
        let unanswered = registered.calls.fetch_add(1, Ordering::Relaxed);
        let result = self.serve_within_limits(registered, call, unanswered).await;
        registered.calls.fetch_sub(1, Ordering::Relaxed);
        if matches!(call, Call::Decide(..) | Call::CommitChecked(..) | Call::List)
            && !registered.failing.swap(result.is_err(), Ordering::Relaxed)
            && let Err(fault) = &result
        {
            let fault = fault.to_string();
            tracing::warn!(participant = name, ?call, fault, "a participant failed, and will be tried again");
        }
        result
    }

    async fn serve_within_limits(
        &self,
        to: &Registered,
        call: &Call,
        unanswered: usize,
    ) -> Result<Returned, Fault> {
        let is_vote = matches!(call, Call::Prepare(_) | Call::CommitAlone(_));
        if is_vote && unanswered >= MAX_CALLS {
            return Err(format!("it has {MAX_CALLS} calls unanswered, which is the limit").into());
        }
        // The votes that have all the threads may be waiting for this very transaction's locks. So its vote
        // gives way after a while, which aborts it and frees those.
        let (threads, deadline) = match is_vote {
            true => (&to.vote_threads, Some(self.runtime.sleep(self.timeout))),
            false => (&to.other_threads, None),
        };
        let id = if let Call::CommitAlone(id) = *call { id } else { TransactionId::ZERO };
        threads.run(catching(id, to.participant.serve(call)), deadline).await.unwrap_or_else(|| {
            let why = format!("other votes at {:?} have kept all of its threads busy", to.participant.name());
            Err(Error::from(Conflict::Outside(why)).into())
        })
    }
}
