//! The rules of a [`Participant`].

use entente_core::wait::block_on;
use entente_io::MemoryStorage;
use entente_txn::commit::{Coordinator, Fault, Heuristic, Outcome, Participant, Transaction};
use entente_txn::{TransactionId, Vote};

use super::{Broken, Checked, Run, supervise};

/// Checks a [`Participant`], by calling it as a coordinator would through commits, aborts and restarts.
///
/// - `open` makes an instance, on the same data each time. The last one has been dropped, as in a restart.
/// - `work` makes it take part in the transaction, and writes the number there. No number comes twice.
/// - `has` says whether that number has been committed. It must not wait for work that hasn't.
pub fn check_participant<P: Participant>(
    open: impl Fn() -> Result<P, Fault> + Send + 'static,
    work: impl Fn(&P, &mut Transaction, u64) -> Result<(), Fault> + Send + 'static,
    has: impl Fn(&P, u64) -> Result<bool, Fault> + Send + 'static,
) -> Result<(), Broken> {
    supervise("", move |run| {
        let participant = run.ok(open())?;
        let name = participant.name().to_owned();
        let coordinator =
            Coordinator::builder().participant(StandIn(name.clone())).open(MemoryStorage::new());
        let mut suite = ParticipantSuite {
            coordinator: run.ok(coordinator)?,
            participant,
            work: &work,
            has: &has,
            numbers: 0,
        };
        suite.decisions(run)?;
        suite.one_phase(run)?;
        let ended = [suite.ended(run, true)?, suite.ended(run, false)?];

        run.rule("prepared work survives a restart, under the same name, and other work doesn't commit");
        let (kept, undone, open_work) = (suite.prepared(run)?, suite.prepared(run)?, suite.worked(run)?);
        let ParticipantSuite { coordinator, participant, numbers, .. } = suite;
        drop(participant);
        let suite =
            ParticipantSuite { coordinator, participant: run.ok(open())?, work: &work, has: &has, numbers };
        run.ensure(
            suite.participant.name() == name,
            format!("{name:?} is now {:?}", suite.participant.name()),
        )?;
        [kept, undone].iter().try_for_each(|&job| suite.expect(run, job, JobState::Prepared))?;
        suite.decide(run, kept, true, JobState::Committed)?;
        suite.decide(run, undone, false, JobState::Absent)?;
        suite.decide(run, open_work, false, JobState::Absent)?;

        run.rule(
            "after a restart, a local id still tells work that committed from work that was rolled back",
        );
        ended.into_iter().flatten().try_for_each(|ended| suite.commit_checked(run, ended))
    })
}

/// Is registered with the coordinator under the participant's name. Transactions can then enlist that name,
/// while only the suite calls the real participant.
struct StandIn(String);

impl Participant for StandIn {
    fn name(&self) -> &str {
        &self.0
    }

    async fn prepare(&self, _: TransactionId) -> Result<Vote, Fault> {
        Ok(Vote::ReadOnly)
    }

    async fn commit(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn abort(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(Vec::new())
    }
}

/// A transaction, and the number that it writes.
type Job = (TransactionId, u64);
/// Work that has ended, with its local id and whether it committed.
type Ended = (Job, String, bool);
type DoWork<'a, P> = &'a dyn Fn(&P, &mut Transaction, u64) -> Result<(), Fault>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum JobState {
    Absent,
    Prepared,
    Committed,
    CommittedYetListed,
}

struct ParticipantSuite<'a, P> {
    coordinator: Coordinator,
    participant: P,
    work: DoWork<'a, P>,
    has: &'a dyn Fn(&P, u64) -> Result<bool, Fault>,
    numbers: u64,
}

impl<P: Participant> ParticipantSuite<'_, P> {
    fn worked(&mut self, run: &Run) -> Checked<Job> {
        self.numbers += 1;
        let mut txn = self.coordinator.begin();
        let job = (txn.id(), self.numbers);
        run.ok((self.work)(&self.participant, &mut txn, self.numbers))?;
        run.ok(txn.commit())?;
        self.expect(run, job, JobState::Absent).map(|()| job)
    }

    fn prepared(&mut self, run: &Run) -> Checked<Job> {
        let job = self.worked(run)?;
        let vote = run.ok(block_on(self.participant.prepare(job.0)))?;
        run.ensure(vote == Vote::Prepared, "it voted read-only for work that writes")?;
        self.expect(run, job, JobState::Prepared).map(|()| job)
    }

    fn expect(&self, run: &Run, (id, number): Job, expected: JobState) -> Checked {
        let listed = run.ok(block_on(self.participant.prepared()))?.contains(&id);
        let state = match (run.ok((self.has)(&self.participant, number))?, listed) {
            (false, false) => JobState::Absent,
            (false, true) => JobState::Prepared,
            (true, false) => JobState::Committed,
            (true, true) => JobState::CommittedYetListed,
        };
        run.ensure(state == expected, format!("the work is {state:?}, and should be {expected:?}"))
    }

    fn decide(&self, run: &Run, job: Job, commit: bool, expected: JobState) -> Checked {
        let participant = &self.participant;
        let result =
            if commit { block_on(participant.commit(job.0)) } else { block_on(participant.abort(job.0)) };
        // The participant may report a heuristic outcome here, but only if the work did end the other way.
        let truth =
            if expected == JobState::Committed { Heuristic::Committed } else { Heuristic::RolledBack };
        let is_true = |fault: &Fault| job.1 > 0 && fault.downcast_ref() == Some(&truth);
        run.ok(result.or_else(|fault| if is_true(&fault) { Ok(()) } else { Err(fault) }))?;
        self.expect(run, job, expected)
    }

    /// Prepares work and ends it. Returns `None` if the participant gives no local ids.
    fn ended(&mut self, run: &mut Run, commit: bool) -> Checked<Option<Ended>> {
        run.rule("prepared work with a local id is committed under that id");
        let job = self.prepared(run)?;
        let ended = self.participant.local_id(job.0).map(|local_id| (job, local_id, commit));
        match &ended {
            Some(ended) if commit => self.commit_checked(run, ended.clone())?,
            _ => self.decide(run, job, false, JobState::Absent)?,
        }
        Ok(ended)
    }

    fn commit_checked(&self, run: &Run, (job, local_id, commits): Ended) -> Checked {
        let result = block_on(self.participant.commit_checked(job.0, &local_id));
        let found = result
            .as_ref()
            .map_or_else(|fault| fault.downcast_ref().copied(), |()| Some(Heuristic::Committed));
        let truth = if commits { Heuristic::Committed } else { Heuristic::RolledBack };
        run.ensure(found == Some(truth), format!("it answered {result:?} for work that is {truth:?}"))?;
        self.expect(run, job, if commits { JobState::Committed } else { JobState::Absent })
    }

    fn decisions(&mut self, run: &mut Run) -> Checked {
        run.rule("prepared work is listed, and can't be seen");
        let (first, second) = (self.prepared(run)?, self.prepared(run)?);
        run.rule("a decision takes effect on its own transaction, and on no other");
        self.decide(run, second, true, JobState::Committed)?;
        self.expect(run, first, JobState::Prepared)?;
        self.decide(run, first, false, JobState::Absent)?;

        run.rule("a decision for what isn't prepared succeeds, and changes nothing");
        let unknown = (self.coordinator.begin().id(), 0);
        for commit in [true, false] {
            self.decide(run, second, commit, JobState::Committed)?;
            self.decide(run, first, commit, JobState::Absent)?;
            self.decide(run, unknown, commit, JobState::Absent)?;
        }

        run.rule("work that was aborted can't be prepared");
        let overtaken = self.worked(run)?;
        self.decide(run, overtaken, false, JobState::Absent)?;
        let vote = block_on(self.participant.prepare(overtaken.0));
        run.ensure(vote.is_err(), format!("it answered {vote:?}"))?;
        self.expect(run, overtaken, JobState::Absent)
    }

    fn one_phase(&mut self, run: &mut Run) -> Checked {
        if !self.participant.commits_alone() {
            return Ok(());
        }
        run.rule("a commit in one phase is recalled, and can't follow a recall that denied it");
        let (done, denied) = (self.worked(run)?, self.worked(run)?);
        run.ok(block_on(self.participant.commit_alone(done.0)))?;
        self.expect(run, done, JobState::Committed)?;
        let [one, other] = [done, denied].map(|job| block_on(self.participant.recall(job.0)));
        let recalled = (run.ok(one)?, run.ok(other)?);
        run.ensure(
            recalled.0 == Outcome::Committed && recalled.1 != Outcome::Committed,
            format!("{recalled:?}"),
        )?;
        if recalled.1 == Outcome::Aborted {
            run.ensure(block_on(self.participant.commit_alone(denied.0)).is_err(), "it committed after all")?;
        }
        self.decide(run, denied, false, JobState::Absent)
    }
}
