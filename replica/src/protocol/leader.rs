//! Serving proposals and reads, as the leader.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Time};
use openraft::ReadPolicy;
use parking_lot::Mutex;

use super::message::{Message, Reply};
use crate::raft::{CallId, Consensus};
use crate::state::{Command, Proposal};

#[derive(Default)]
pub(super) struct Leader {
    /// The term of this node's last proposal, and the time up to which it has moved the state's clock on.
    counted: Option<(u64, Time)>,
    /// The replies that are ready to be sent. Tasks add to them.
    replies: Arc<Mutex<Vec<(NodeId, Message)>>>,
}

impl Leader {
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
        mut commands: Vec<Arc<Command>>,
        now: Time,
    ) {
        let has_room = !consensus.log().journal.is_congested() && !consensus.log().is_full();
        let Some(term) = consensus.term_as_leader().filter(|_| has_room) else {
            return self.decline(from, id);
        };
        // The count begins afresh in each term, since another leader may have counted the time in between.
        let since = self.counted.filter(|(of, _)| *of == term).map_or(now, |(_, until)| until);
        let elapsed = (now - since).as_millis() as u64;
        self.counted = Some((term, since + Duration::from_millis(elapsed)));
        // Every node must refuse the same commits, so the quota goes through the log.
        let quota = consensus.tuning.quota;
        let sets_quota = consensus.applied().state.data.quota != Some(quota);
        if sets_quota {
            commands.insert(0, Arc::new(Command::SetQuota(quota)));
        }
        let reply = self.replier(from, id);
        consensus.spawn(async move |raft| {
            let written = raft.client_write(Arc::new(Proposal { elapsed, commands })).await;
            let verdicts = written.map(|written| written.data.into_iter().skip(sets_quota.into()).collect());
            reply(verdicts.map_or(Reply::Deposed, Reply::Verdicts));
        });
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
