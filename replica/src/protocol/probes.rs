//! What tests need to see and do from inside.

use openraft::async_runtime::WatchReceiver;

use super::Running;

impl Running {
    /// Whether the group has taken this node in, and has dropped whatever voter it was before a wipe.
    pub(crate) fn is_settled(&self) -> bool {
        let members = &self.machine.applied().membership;
        members.get_node(&self.me).is_some()
            && members.get_joint_config().len() == 1
            && members.voter_ids().all(|voter| voter.node != self.me.node || voter == self.me)
    }

    /// Has a leader begin a change of voters with no roster behind it.
    pub(crate) fn change_alone(&self, voters: [u64; 2]) {
        let (raft, members) =
            (self.raft.clone(), self.raft.metrics().borrow_watched().membership_config.clone());
        let voters: Vec<_> =
            members.nodes().map(|(it, ())| *it).filter(|it| voters.contains(&it.node.0)).collect();
        self.executor.spawn(async move { drop(raft.change_membership(voters, true).await) });
    }
}
