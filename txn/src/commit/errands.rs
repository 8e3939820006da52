//! Calling outside participants and the shared log, each call on a thread of the pool.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use entente_core::wait::{After, Answer, block_on, oneshot};
use parking_lot::Mutex;

use super::desk::Line;
use super::message::{Failure, Finding, Reply};
use super::pool::Pool;
use super::protocol::{Call, Proposal, Request, Returned};
use super::{DecisionLog, Fault, Heuristic, Outcome, Participant, Site};
use crate::{Error, TransactionId, Vote};

/// The pause before a call to the shared log is repeated.
const PAUSE: Duration = Duration::from_millis(50);

/// The most bytes in a participant's local id.
const MAX_LOCAL_ID: usize = 256;

/// A [`Participant`] of any type.
pub(super) trait Outside: Send + Sync {
    fn serve(&self, call: &Call) -> Result<Returned, Fault>;
}

impl<P: Participant> Outside for P {
    fn serve(&self, call: &Call) -> Result<Returned, Fault> {
        Ok(match *call {
            Call::Prepare(id) => match block_on(self.prepare(id))? {
                Vote::Prepared => match self.local_id(id) {
                    None => Returned::Reply(id, Reply::Prepared),
                    Some(local_id) if local_id.len() <= MAX_LOCAL_ID => Returned::Prepared(id, local_id),
                    Some(_) => return Err(format!("its local id has more than {MAX_LOCAL_ID} bytes").into()),
                },
                Vote::ReadOnly => Returned::Reply(id, Reply::ReadOnly),
            },
            Call::CommitAlone(id) => {
                block_on(self.commit_alone(id)).map(|()| Returned::Reply(id, Reply::Committed))?
            }
            Call::Decide(id, true) => decided(id, true, block_on(self.commit(id)))?,
            Call::Decide(id, false) => decided(id, false, block_on(self.abort(id)))?,
            Call::CommitChecked(id, ref local_id) => {
                decided(id, true, block_on(self.commit_checked(id, local_id)))?
            }
            Call::Recall(id) => Returned::Recalled(id, block_on(self.recall(id))?),
            Call::List => Returned::Listed(Some(block_on(self.prepared())?)),
        })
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

/// A [`DecisionLog`] of any type.
pub(super) trait Shared: Send + Sync {
    fn propose(&self, proposal: &Proposal) -> Result<Option<Request>, Fault>;
    fn find(&self, id: TransactionId, finding: Finding) -> Result<Outcome, Fault>;
}

impl<L: DecisionLog> Shared for L {
    fn propose(&self, proposal: &Proposal) -> Result<Option<Request>, Fault> {
        Ok(Some(match proposal {
            Proposal::Enrol(life) => block_on(self.enrol(*life)).map(|()| Request::Enrolled)?,
            Proposal::Commit(id, decision) => match block_on(self.commit(*id, &decision.to_note()))? {
                Outcome::Unknown => Request::Forgotten(*id),
                outcome => Request::Stands(*id, outcome),
            },
            Proposal::Abort(id) => Request::Stands(*id, block_on(self.abort(*id))?),
            Proposal::Finish(id) => {
                drop(guarded(*id, || block_on(self.finish(*id))));
                return Ok(None);
            }
        }))
    }

    /// The answer to a proposal would do, but for an id that the log has forgotten.
    fn find(&self, id: TransactionId, finding: Finding) -> Result<Outcome, Fault> {
        if finding == Finding::UpToTheLog {
            block_on(self.abort(id))?;
        }
        block_on(self.look_up(id))
    }
}

pub(super) struct Errands {
    /// Each with whether its last call failed, so that a lasting failure is traced once.
    pub(super) participants: BTreeMap<String, (Box<dyn Outside>, AtomicBool)>,
    /// Work that participants have been handed, and no call about it. No recovery would find it.
    pub(super) sealed: Mutex<BTreeSet<(TransactionId, String)>>,
    pub(super) log: Option<Box<dyn Shared>>,
    pub(super) line: Line,
    pub(super) pool: Pool,
}

/// A panic may have come before or after the call took effect.
fn guarded<T>(id: TransactionId, call: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    let panicked = |_| Err(Error::Unknown { id, cause: "the call panicked".into() }.into());
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(panicked)
}

impl Errands {
    pub(super) fn call(self: Arc<Self>, name: String, call: Call) {
        self.pool.clone().run(move || {
            if !self.is_due(&name, &call) {
                return;
            }
            let served = self.serve(&name, &call);
            let refused = served.is_err();
            let returned = served.unwrap_or_else(|fault| failed(&name, &call, fault));
            let heard = self.line.request([Request::Outside(name.clone(), returned)]);
            if let (Call::Prepare(id), true, false) = (call, refused, heard) {
                self.call(name, Call::Decide(id, false));
            }
        });
    }

    /// Whether a call is still to be made. Once the protocol has stopped, only decisions are carried out.
    fn is_due(&self, name: &str, call: &Call) -> bool {
        let claim = |id| self.sealed.lock().remove(&(id, name.to_owned()));
        match *call {
            Call::Prepare(id) | Call::CommitAlone(id) => claim(id),
            Call::Decide(id, _) | Call::CommitChecked(id, _) => {
                claim(id);
                true
            }
            Call::Recall(_) | Call::List => self.line.request([]),
        }
    }

    /// The protocol has stopped, so work that it never asked about is aborted.
    pub(super) fn abandon(self: &Arc<Self>) {
        let sealed = std::mem::take(&mut *self.sealed.lock());
        sealed.into_iter().for_each(|(id, name)| self.clone().call(name, Call::Decide(id, false)));
    }

    fn serve(&self, name: &str, call: &Call) -> Result<Returned, Fault> {
        let (participant, failing) = self.participants.get(name).ok_or("it isn't registered")?;
        let id = if let Call::CommitAlone(id) = *call { id } else { TransactionId::ZERO };
        let result = guarded(id, || participant.serve(call));
        if matches!(call, Call::Decide(..) | Call::CommitChecked(..) | Call::List)
            && !failing.swap(result.is_err(), Ordering::Relaxed)
            && let Err(fault) = &result
        {
            tracing::warn!(
                participant = name,
                ?call,
                fault = fault.to_string(),
                "a participant failed, and will be tried again"
            );
        }
        result
    }

    #[expect(clippy::disallowed_methods, reason = "it pauses a thread of the pool")]
    pub(super) fn propose(self: Arc<Self>, proposal: Proposal) {
        self.pool.clone().run(move || {
            while let Some(log) = self.log.as_ref().filter(|_| self.line.request([])) {
                match guarded(TransactionId::ZERO, || log.propose(&proposal)) {
                    Ok(request) => {
                        self.line.request(request);
                        return;
                    }
                    Err(fault) => {
                        let fault = fault.to_string();
                        tracing::debug!(?proposal, fault, "the log of decisions will be tried again");
                        let id = if let Proposal::Commit(id, _) = proposal { Some(id) } else { None };
                        self.line.request([Request::LogFailed(id, fault)]);
                    }
                }
                std::thread::sleep(PAUSE);
            }
        });
    }

    /// Asks the shared log what a coordinator couldn't say.
    pub(super) fn find(self: Arc<Self>, id: TransactionId, finding: Finding) -> Answer<Outcome> {
        let (reply, answer) = oneshot();
        if self.log.is_some() {
            self.pool.clone().run(move || {
                if let Some(Ok(outcome)) = self.log.as_ref().map(|log| guarded(id, || log.find(id, finding)))
                {
                    let _ = reply.send(outcome, &mut After::new());
                }
            });
        }
        answer
    }
}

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
