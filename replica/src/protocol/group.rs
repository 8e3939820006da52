//! Who is there, and the founding of the Raft group.
//!
//! A group is founded only when every voter says that it has never had an entry, so a node that was
//! wiped can't found it again. To restore a backup they must also have the same one, and agree on the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Time};
use futures_channel::oneshot;
use openraft::async_runtime::WatchReceiver;

use super::{Cx, Here, Message, Running};
use crate::Status;
use crate::raft::{Identity, LogId, Membership, Snapshot, SnapshotMeta, StoredMembership, Vote};
use crate::restore::{MAX_SKEW, Restore};
use crate::state::{Command, Roster};

/// A learner that is silent for this many failover times is dropped, until it is heard again.
pub(super) const GRACE: u32 = 10;

/// How a group is to begin, if it hasn't yet.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    pub(crate) roster: Roster,
    /// Nodes to make contact with, besides the voters.
    pub(crate) peers: BTreeSet<NodeId>,
    pub(crate) bootstrap: bool,
    pub(crate) restore: Option<Restore>,
    /// Whether the node's fencing tokens show that its cluster was once restored.
    pub(crate) was_restored: bool,
}

pub(super) struct Group {
    plan: Plan,
    /// The checksum of the plan's backup.
    seed: u32,
    started: Time,
    /// Whether this node's identity is durable, and so may be told.
    announced: bool,
    /// What the present life of each node last said, and when.
    pub(super) present: BTreeMap<NodeId, (Here, Time)>,
    /// Whether some node has been known to have an entry.
    founded: bool,
    /// When a leader last spoke to this node.
    pub(super) led: Option<Time>,
    /// When this node was last seen not to be the leader.
    pub(super) followed: Time,
    /// When the roster may next be proposed.
    proposes: Time,
    /// When [`Command::Renumber`] may next be proposed.
    renumbers: Time,
    /// The change that is under way.
    pub(super) change: Option<oneshot::Receiver<()>>,
}

impl Group {
    pub(super) fn new(plan: Plan, now: Time) -> Self {
        let (present, led, change) = (BTreeMap::new(), None, None);
        let seed = plan.restore.as_ref().map_or(0, |restore| restore.backup.checksum());
        Self {
            plan,
            seed,
            started: now,
            announced: false,
            present,
            founded: false,
            led,
            followed: now,
            proposes: now,
            renumbers: now,
            change,
        }
    }

    fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new_with_initial(self.seed);
        self.plan.roster.voters.iter().for_each(|voter| sum.update(&voter.0.to_le_bytes()));
        sum.finalize()
    }

    /// This node's wall clock at a reading of its own clock, while it has a backup to restore.
    fn wall_clock(&self, at: Time) -> Option<Duration> {
        self.plan.restore.as_ref().map(|restore| restore.time(at - self.started))
    }

    /// Whether a node's wall clock was too far from this node's when it was last heard.
    fn is_skewed(&self, (here, at): &(Here, Time)) -> bool {
        here.clock.zip(self.wall_clock(*at)).is_some_and(|(theirs, ours)| theirs.abs_diff(ours) > MAX_SKEW)
    }

    pub(super) fn identity(&self, node: NodeId) -> Option<Identity> {
        self.present.get(&node).map(|(here, _)| Identity { node, disk: here.disk })
    }
}

impl Running {
    fn here(&self, now: Time) -> Here {
        let blank = self.machine.log.is_blank().then(|| self.group.checksum());
        Here { disk: self.me.disk, blank, clock: self.group.wall_clock(now) }
    }

    fn announce(&self, to: NodeId, cx: Cx<'_, '_>) {
        if self.group.announced && to != self.me.node {
            cx.signal(to, Message::Here(self.here(cx.now())));
        }
    }

    pub(super) fn on_met(&mut self, peer: NodeId, cx: Cx<'_, '_>) {
        self.group.present.remove(&peer);
        self.announce(peer, cx);
    }

    pub(super) fn on_here(&mut self, from: NodeId, here: Here, cx: Cx<'_, '_>) {
        self.group.founded |= here.blank.is_none();
        let first = self.group.present.insert(from, (here, cx.now())).is_none();
        if here.blank.is_some() && (first || !self.machine.log.is_blank()) {
            self.announce(from, cx);
        }
        self.found(cx);
    }

    /// Takes note of a roster, and gives back its version.
    pub(super) fn learn(&mut self, roster: Roster, cx: Cx<'_, '_>) -> u64 {
        let (version, known) = (roster.version, &mut self.group.plan.roster);
        if version > known.version || known.voters.is_empty() {
            *known = roster;
            self.group.proposes = cx.now();
        }
        self.propose_roster(cx.now());
        version
    }

    /// The roster goes through the log, since the leader's own node may be the last to hear of it.
    fn propose_roster(&mut self, now: Time) {
        let Group { plan: Plan { roster, .. }, proposes, .. } = &mut self.group;
        let logged = self.machine.applied().state.data.roster.as_ref().map(|logged| logged.version);
        if logged < Some(roster.version) && !roster.voters.is_empty() && *proposes <= now {
            *proposes = now + self.tuning.failover;
            self.client.submit(None, now + self.tuning.timeout, Command::Follow(roster.clone()));
        }
    }

    /// Asks for revisions of its own, if this store was restored in format 1 and still shares them.
    fn propose_origin(&mut self, cx: Cx<'_, '_>) {
        if self.machine.applied().needs_origin() && self.group.renumbers <= cx.now() {
            self.group.renumbers = cx.now() + self.tuning.failover;
            self.client.submit(
                None,
                cx.now() + self.tuning.timeout,
                Command::Renumber(cx.me().incarnation.0),
            );
        }
    }

    pub(super) fn tend_group(&mut self, cx: Cx<'_, '_>) {
        let (now, metrics) = (cx.now(), self.raft.metrics().borrow_watched().clone());
        self.group.announced = true;
        self.group.present.retain(|_, (_, at)| now - *at < GRACE * self.tuning.failover);
        self.found(cx);
        if metrics.last_applied.is_some() {
            self.group.plan.restore = None;
            self.propose_roster(now);
            self.propose_origin(cx);
        }
        if self.term_as_leader().is_some() {
            return self.change_members(&metrics, now);
        }
        self.group.followed = now;
        let (Plan { roster, peers, .. }, members) = (&self.group.plan, &metrics.membership_config);
        let led = self.group.led.is_some_and(|led| now - led < self.tuning.failover / 2);
        match self.route().filter(|_| led) {
            Some(_) if members.voter_ids().any(|voter| voter == self.me) => {}
            Some((leader, _)) => self.announce(leader, cx),
            None => {
                let mut all = &roster.voters | peers;
                all.extend(members.voter_ids().map(|voter| voter.node));
                all.into_iter().for_each(|peer| self.announce(peer, cx));
            }
        }
    }

    /// Founds the group, if that falls to this node and the time has come.
    fn found(&mut self, cx: Cx<'_, '_>) {
        let (group, elapsed) = (&self.group, cx.now() - self.group.started);
        if group.founded || !group.announced || !self.machine.log.is_blank() {
            return;
        }
        let (Plan { roster: Roster { voters, .. }, bootstrap, restore, .. }, me) = (&group.plan, self.me);
        let agrees = |node: &NodeId| {
            group
                .present
                .get(node)
                .is_some_and(|it| it.0.blank == Some(group.checksum()) && !group.is_skewed(it))
        };
        let ready = 1 + voters.iter().filter(|voter| agrees(voter)).count();
        let may = if ready == voters.len() && voters.first() == Some(&me.node) {
            true
        } else {
            // The wait is for word from any node that has entries.
            let waited = elapsed >= self.tuning.failover;
            *bootstrap && restore.is_none() && waited && voters.contains(&me.node) && 2 * ready > voters.len()
        };
        if !may {
            return;
        }
        let identity = |&node: &NodeId| if node == me.node { Some(me) } else { group.identity(node) };
        let members: BTreeSet<_> = voters.iter().map(|it| identity(it).unwrap_or(it.0.into())).collect();
        let state = restore.as_ref().map(|restore| restore.state(elapsed, cx.me().incarnation.0));
        let raft = self.raft.clone();
        self.group.founded = true;
        self.executor.spawn(async move {
            match state {
                None => drop(raft.initialize(members).await),
                // As if an earlier leader, which no node can be, had left it as a snapshot.
                Some(state) => {
                    let term = raft.metrics().borrow_watched().current_term + 1;
                    let vote = Vote::new_committed(term, Identity { disk: 0, ..me });
                    let last = Some(LogId::new(vote.leader_id, 0));
                    let members =
                        StoredMembership::new(last, Membership::new_with_defaults(vec![members], []));
                    let meta = SnapshotMeta { last_log_id: last, last_membership: members };
                    drop(
                        raft.install_full_snapshot(vote, Snapshot { meta, snapshot: Arc::new(state) }).await,
                    );
                }
            }
            drop(raft.trigger().elect(false).await);
        });
    }

    /// Asks the voter with the longest log to take over, and gives the term that this ends.
    pub(super) fn resign(&self) -> Option<u64> {
        let (term, metrics) = (self.term_as_leader()?, self.raft.metrics().borrow_watched().clone());
        let heirs = metrics.membership_config.voter_ids().filter(|voter| self.network.hears(voter.node));
        let heir = heirs.max_by_key(|heir| metrics.replication.as_ref().and_then(|all| *all.get(heir)?))?;
        let raft = self.raft.clone();
        self.executor.spawn(async move { drop(raft.trigger().transfer_leader(heir).await) });
        Some(term)
    }

    pub(crate) fn status(&self) -> Status {
        let (group, metrics) = (&self.group, self.raft.metrics().borrow_watched().clone());
        let members = metrics.membership_config.membership();
        let mut voters: BTreeSet<_> = members.voter_ids().map(|voter| voter.node).collect();
        let founded = !voters.is_empty() || group.founded;
        if voters.is_empty() {
            voters.clone_from(&group.plan.roster.voters);
        }
        let holding_up = |test: &dyn Fn(&(Here, Time)) -> bool| {
            group.present.iter().filter(|(_, it)| !founded && test(it)).map(|(node, _)| *node).collect()
        };
        let leader = self.route().map(|(leader, _)| leader);
        // A follower hears only its leader.
        let listens = leader.is_none_or(|leader| leader == self.me.node);
        let is_silent = |node: &NodeId| listens && *node != self.me.node && !self.network.hears(*node);
        Status {
            founded,
            leader,
            votes: members.voter_ids().any(|voter| voter == self.me),
            learners: members.non_write_voter_ids().map(|learner| learner.node).collect(),
            silent: voters.iter().copied().filter(is_silent).collect(),
            dissenting: holding_up(&|(here, _)| here.blank != Some(group.checksum())),
            skewed: holding_up(&|it| group.is_skewed(it)),
            voters,
            revision: self.machine.applied().state.data.revision,
        }
    }
}
