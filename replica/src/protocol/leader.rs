//! Proposals and reads, at the leader.

use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Time};
use openraft::ReadPolicy;

use super::{Message, Reply, Running, Serial};
use crate::raft::Post;
use crate::state::{Command, Proposal};

impl Running {
    /// The term in which this node leads.
    pub(super) fn term_as_leader(&self) -> Option<u64> {
        self.route()
            .filter(|(leader, _)| *leader == self.me.node && self.raft.is_leader())
            .map(|route| route.1)
    }

    fn reply(&self, to: NodeId, serial: Serial, reply: impl Future<Output = Reply> + Send + 'static) {
        let network = self.network.clone();
        self.executor
            .spawn(async move { network.post(to, Message::Reply(serial, reply.await), Post::Ordered) });
    }

    pub(super) fn on_propose(
        &mut self,
        from: NodeId,
        serial: Serial,
        commands: Vec<Arc<Command>>,
        now: Time,
    ) {
        let Some(term) = self.term_as_leader().filter(|_| !self.machine.log.journal.is_congested()) else {
            return self.network.post(from, Message::Reply(serial, Reply::Declined), Post::Ordered);
        };
        // Another leader may have counted the time since this one's last term.
        let since = if self.stamped.0 == term { self.stamped.1 } else { now };
        let elapsed = (now - since).as_millis() as u64;
        self.stamped = (term, since + Duration::from_millis(elapsed));
        let raft = self.raft.clone();
        self.reply(from, serial, async move {
            let written = raft.client_write(Arc::new(Proposal { elapsed, commands })).await;
            written.map_or(Reply::Deposed, |written| Reply::Verdicts(written.data))
        });
    }

    /// A majority confirms the lead after the read has come, so reads rest on no clock.
    pub(super) fn on_read_index(&self, from: NodeId, serial: Serial) {
        let raft = self.raft.clone();
        self.reply(from, serial, async move {
            let confirmed = raft.get_read_linearizer(ReadPolicy::ReadIndex).await;
            confirmed.map_or(Reply::Declined, |confirmed| {
                Reply::ReadFrom((*confirmed.read_log_id().log_id()).into())
            })
        });
    }
}
