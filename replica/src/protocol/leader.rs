//! Serving proposals and reads, and expiring keys, as the leader.

use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use entente_core::{NodeId, Time};
use openraft::ReadPolicy;
use parking_lot::Mutex;

use super::message::{Message, Reply};
use crate::raft::{CallId, Consensus};
use crate::state::{Command, Proposal, Reading};

/// While it waits for a deadline, the leader leaves at most this fraction of the wait out of the log.
const READINGS_PER_WAIT: u32 = 16;
/// Nor does it leave out more than this many failover times, or a far deadline would never come nearer while leaders
/// change often.
const LONGEST_INTERVAL: u32 = 60;

pub(super) struct Leader {
    /// A number that is drawn at each start of this node.
    run: u64,
    /// The term of the deletion of expired keys that is under way, and once that has ended whether it was applied.
    expiring: Option<(u64, Arc<OnceLock<bool>>)>,
    /// The term of this node's last proposal, and the time up to which it has moved the state's clock on.
    counted: Option<(u64, Time)>,
    /// The replies that are ready to be sent. Tasks add to them.
    replies: Arc<Mutex<Vec<(NodeId, Message)>>>,
}

impl Leader {
    pub(super) fn new(run: u64) -> Self {
        Self { run, expiring: None, counted: None, replies: Arc::default() }
    }

    /// Takes out the replies that are to be sent.
    pub(super) fn outgoing(&self) -> Vec<(NodeId, Message)> {
        mem::take(&mut self.replies.lock())
    }

    /// A function that sends the reply to a call.
    fn replier(&self, to: NodeId, id: CallId) -> impl FnOnce(Reply) + Send + use<> {
        let replies = self.replies.clone();
        move |reply| replies.lock().push((to, Message::Reply(id, reply)))
    }

    /// Says that nothing was done about a call.
    pub(super) fn decline(&self, from: NodeId, id: CallId) {
        self.replier(from, id)(Reply::Declined);
    }

    pub(super) fn on_propose(
        &mut self,
        consensus: &Consensus,
        (from, id): (NodeId, CallId),
        commands: Vec<Arc<Command>>,
        now: Time,
    ) {
        self.propose(consensus, commands, now, self.replier(from, id));
    }

    fn propose(
        &mut self,
        consensus: &Consensus,
        commands: Vec<Arc<Command>>,
        now: Time,
        reply: impl FnOnce(Reply) + Send + 'static,
    ) {
        let has_room = !consensus.log().journal.is_congested() && !consensus.log().is_full();
        let Some(term) = consensus.term_as_leader().filter(|_| has_room) else {
            return reply(Reply::Declined);
        };
        // The count begins afresh in each term, since another leader may have counted the time in between.
        let since = self.counted.filter(|(of, _)| *of == term).map_or(now, |(_, until)| until);
        let elapsed = (now - since).as_millis() as u64;
        self.counted = Some((term, since + Duration::from_millis(elapsed)));
        let mut own = vec![Arc::new(Command::Reading(self.reading(term, now)))];
        // Every node must refuse the same commits, so the quota goes through the log.
        let quota = consensus.tuning.quota;
        if consensus.applied().state.data.quota != Some(quota) {
            own.push(Arc::new(Command::SetQuota(quota)));
        }
        let skipped = own.len();
        own.extend(commands);
        consensus.spawn(async move |raft| {
            let written = raft.client_write(Arc::new(Proposal { elapsed, commands: own })).await;
            let verdicts = written.map(|written| written.data.into_iter().skip(skipped).collect());
            reply(verdicts.map_or(Reply::Deposed, Reply::Verdicts));
        });
    }

    fn reading(&self, term: u64, now: Time) -> Reading {
        Reading { term, run: self.run, millis: (now - Time::ZERO).as_millis() as u64 }
    }

    /// Proposes to delete the keys whose time is up, if there are any and no such proposal is under way.
    ///
    /// It also does so now and then before a deadline. That puts the time that has passed into the log, where the
    /// next leader finds it, so that a failover doesn't begin the wait again.
    pub(super) fn expire_keys(&mut self, consensus: &Consensus, now: Time) {
        let next = consensus.applied().state.data.next_expiry();
        let Some(((left, last), term)) = next.zip(consensus.term_as_leader()) else { return };
        let reading = self.reading(term, now);
        let uncounted = Duration::from_millis(reading.millis.saturating_sub(last.millis));
        let failover = consensus.tuning.failover;
        let interval = (left / READINGS_PER_WAIT).clamp(failover, LONGEST_INTERVAL * failover);
        let is_due = (last.term, last.run) != (term, self.run) || uncounted >= left.min(interval);
        if is_due && self.expiring.as_ref().is_none_or(|(of, _)| *of != term) {
            let is_applied = Arc::new(OnceLock::new());
            self.expiring = Some((term, is_applied.clone()));
            // Each key takes about four steps of work.
            let command = Command::Expire((consensus.tuning.slice / 4) as u32);
            let reply = move |reply| _ = is_applied.set(matches!(reply, Reply::Verdicts(_)));
            self.propose(consensus, vec![Arc::new(command)], now, reply);
        }
    }

    /// Whether a deletion of expired keys has just been applied, and has left more that are due.
    #[inline]
    pub(super) fn has_more_to_expire(&mut self, consensus: &Consensus) -> bool {
        let answered = self.expiring.take_if(|(_, is_applied)| is_applied.get().is_some());
        answered.is_some_and(|(_, is_applied)| is_applied.get() == Some(&true))
            && consensus.applied().state.data.next_expiry().is_some_and(|(left, _)| left.is_zero())
    }

    /// A majority confirms the lead after the request has come, so reads rest on no clock.
    pub(super) fn on_read_index(&self, consensus: &Consensus, from: NodeId, id: CallId) {
        if consensus.term_as_leader().is_none() {
            return self.decline(from, id);
        }
        let reply = self.replier(from, id);
        consensus.spawn(async move |raft| {
            let confirmed = raft.get_read_linearizer(ReadPolicy::ReadIndex).await;
            reply(
                confirmed.map_or(Reply::Declined, |it| Reply::ReadFrom((*it.read_log_id().log_id()).into())),
            );
        });
    }
}
