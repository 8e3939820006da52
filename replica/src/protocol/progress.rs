//! How far this node's copy has come, for the node that it is part of.

use entente_core::Time;

use crate::raft::{Applied, Consensus};

/// For how many failover times good news stands, so that neither an election nor load makes it flap.
const STANDS_FOR: u32 = 3;

/// What a node needs to know of its copy, to found a cluster, change its voters and say whether it is ready.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Whether its log has ever had an entry.
    pub has_data: bool,
    /// The minutes from the backup's revision to the restore, by this node's wall clock. It is set once every
    /// voter is blank and agrees on the backup and the time, and then stays.
    pub restore_minutes: Option<u64>,
    /// Whether it is a member of the Raft group with its present storage, and has all that was committed up to
    /// three failover times ago.
    pub caught_up: bool,
    /// The version of the roster that it has applied, if the Raft voters are exactly that roster's, and no
    /// change of voters is half made.
    pub follows: Option<u64>,
    /// Whether it has a copy, and within the last three failover times had a leader with a majority.
    pub available: bool,
}

/// Works out the [`Progress`].
#[derive(Default)]
pub(super) struct Tracker {
    /// What the host was last told.
    pub(super) reported: Progress,
    /// When the store was last known to be serving this node.
    served: Option<Time>,
    /// The copy has all that was committed up to this time.
    current_at: Option<Time>,
    /// The commit index at some time, which the copy is yet to reach.
    target: Option<(Time, u64)>,
}

/// When this node, as the leader, last heard from a majority.
fn majority_heard(consensus: &Consensus, now: Time) -> Option<Time> {
    consensus.term_as_leader()?;
    let is_alone =
        consensus.metrics(|it| it.membership_config.voter_ids().all(|voter| voter == consensus.me));
    if is_alone { Some(now) } else { consensus.majority_acknowledged(now) }
}

fn followed_version(applied: &Applied) -> Option<u64> {
    let roster = applied.state.data.roster.as_ref()?;
    let [voters] = &applied.membership.get_joint_config()[..] else { return None };
    voters.iter().map(|voter| &voter.node).eq(&roster.voters).then_some(roster.version)
}

impl Tracker {
    /// Whether the copy had all that was committed a moment ago, under a leader with a majority.
    pub(super) fn is_current(&self, consensus: &Consensus, now: Time) -> bool {
        self.current_at.is_some_and(|at| now - at <= consensus.tuning.failover / 2)
    }

    /// Looks at the replica, and gives the progress if it has changed. While `disk_works` is false this node can
    /// neither lead nor keep its copy current.
    pub(super) fn update(
        &mut self,
        consensus: &Consensus,
        restore_minutes: Option<u64>,
        disk_works: bool,
        now: Time,
    ) -> Option<Progress> {
        let failover = consensus.tuning.failover;
        let as_leader = majority_heard(consensus, now).filter(|_| disk_works);
        consensus.network.set_serving(as_leader.is_some_and(|at| now - at <= failover / 2));
        let leader = consensus.leader().map(|leader| leader.node);
        let contact = consensus.contact.filter(|it| it.serving && disk_works && Some(it.from) == leader);
        self.served = self.served.max(as_leader).max(contact.map(|contact| contact.at));

        let committed = consensus.metrics(|metrics| metrics.cluster_committed.map(|id| id.index));
        let applied = consensus.applied();
        let has_reached =
            |(_, index): &mut (Time, u64)| applied.last.is_some_and(|last| last.index >= *index);
        let mut latest = self.served.zip(committed);
        if let Some((at, _)) = latest.take_if(has_reached).or_else(|| self.target.take_if(has_reached)) {
            (self.current_at, self.target) = (Some(at), None);
        }
        self.target = self.target.or(latest);

        let is_recent = |at: Option<Time>| at.is_some_and(|at| now - at <= STANDS_FOR * failover);
        let progress = Progress {
            has_data: !consensus.log().is_blank(),
            restore_minutes,
            caught_up: applied.membership.get_node(&consensus.me).is_some() && is_recent(self.current_at),
            follows: followed_version(&applied),
            available: applied.last.is_some() && is_recent(self.served),
        };
        (progress != self.reported).then(|| {
            self.reported = progress.clone();
            progress
        })
    }
}
